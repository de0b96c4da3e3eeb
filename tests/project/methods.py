"""Research code as users write it. Each dataset fits in one batch, so a hand-written loop takes the same steps."""

import copy
import json
import os
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import trainer


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def classes(size=22, seed=0):
    x = noise(size, 4, seed=seed)
    return TensorDataset(x, x[:, :3].argmax(1))


def vectors(size=22, seed=0):
    x = noise(size, 4, seed=seed)
    return TensorDataset(x, x[:, :3] + 0.1 * noise(size, 3, seed=seed + 1))


def pictures(size=4):
    return TensorDataset(3 * noise(size, 1, 5, 5) + 2, torch.arange(size) % 3)


def sequences(lengths):
    inputs = [noise(length, 4, seed=index) for index, length in enumerate(lengths * 8)]
    return [(x, x[:, :3].argmax(1)) for x in inputs]


def utterances():
    return [(3 * noise(4 + index % 5, 4, seed=index), torch.tensor([1, 2])) for index in range(20)]


# Models


class Net(nn.Sequential):
    def __init__(self, hidden=(6,), activation="Tanh", norm=False, dropout=0.0):
        torch.manual_seed(0)
        layers = []
        for inputs, outputs in zip((4, *hidden), hidden, strict=False):
            layers += [nn.Linear(inputs, outputs), getattr(nn, activation)()]
            layers += [nn.LayerNorm(outputs)] * norm + [nn.Dropout(dropout)] * bool(dropout)
        super().__init__(*layers, nn.Linear((4, *hidden)[-1], 3))


class Halves(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.backbone, self.head = nn.Linear(4, 6), nn.Linear(6, 3)

    def forward(self, x):
        features = self.backbone(x)
        return self.head(features)


class Clamping(Halves):
    def forward(self, x):
        return self.head(self.backbone(x.clamp(max=2.5)))  # which few samples reach


class Thawing(Halves):
    def __init__(self):
        super().__init__()
        self.backbone.requires_grad_(False)
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.calls += self.training
        self.backbone.requires_grad_(bool(self.calls > 3))
        return super().forward(x)


class FixedNorm(nn.Sequential):
    def __init__(self, whole=False):
        torch.manual_seed(0)
        super().__init__(nn.BatchNorm1d(4), nn.Linear(4, 3))
        self[0].running_mean.fill_(2.0)
        (self if whole else self[0]).eval()


class Recurrent(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.lstm, self.head = nn.LSTM(2, 5, batch_first=batch_first), nn.Linear(5, 3)

    def forward(self, x):
        return self.head(self.lstm(x.view(-1, 2, 2))[0][:, -1])


class Tagger(nn.Conv1d):
    def __init__(self):
        super().__init__(4, 3, 1)

    def forward(self, x):
        return super().forward(x.transpose(1, 2))


class OddBuffers(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("links", torch.eye(4).to_sparse())
        self.register_buffer("turn", torch.full((4,), 1 + 1j, dtype=torch.complex128))
        self.gain = nn.Parameter(torch.full((4,), 1 + 1j))

    def forward(self, x):
        return super().forward((torch.sparse.mm(self.links, x.T).T * self.turn * self.gain).imag.float())


class Noisy(Net):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(1)

    def forward(self, x):
        return super().forward(x + self.training * torch.randn(x.shape, generator=self.generator))


class Scaled(Net):
    """Returns its learnt scale beside the embeddings, as CLIP does."""

    def __init__(self):
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        assert len(x) <= int(os.environ.get("MOST_ROWS", 99))
        return {"embedding": super().forward(x), "scale": self.log_scale.exp()}


def normed_convolution():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Tanh(), nn.Flatten(), nn.Linear(18, 3))


def pretrained_inside():
    from transformers import BertConfig, BertModel

    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            config = BertConfig(hidden_size=4, num_hidden_layers=1, num_attention_heads=1, vocab_size=9)
            self.parts = nn.ModuleList([BertModel(config).eval(), nn.Linear(4, 3)])

        def forward(self, x):
            assert all(module.training == self.training for module in self.modules())
            return self.parts[1](self.parts[0](inputs_embeds=x[:, None]).pooler_output)

    return Classifier()


# Losses


def info_nce(queries, keys):
    return F.cross_entropy(queries @ keys.T, torch.arange(len(keys)))


def summed(output, target):
    return F.cross_entropy(output, target, reduction="sum")


def class_weighted(output, target):
    return F.cross_entropy(output, target, weight=torch.tensor([1.0, 4.0, 0.5]))


def per_sample(output, target):
    return F.cross_entropy(output, target, reduction="none")


def mean_squared(output, target):
    return (output - target).square().mean()


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(1.5))

    def forward(self, output, target):
        return F.cross_entropy(output * self.log_scale.exp(), target)


class Normalised(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("typical", torch.tensor(4.0))

    def forward(self, output, target):
        losses = per_sample(output, target)
        if self.training:
            self.typical = self.typical.lerp(losses.detach().mean(), 0.3)
        return losses / self.typical


# Tasks


class WithHead(trainer.Task):
    def __init__(self):
        torch.manual_seed(1)
        self.head, self.loss = nn.Linear(3, 3), nn.CrossEntropyLoss()
        self.register_buffer("step", torch.tensor(0.25))
        self.phase, self.training, self.log = "mine", "mine", "mine"

    def compute_loss(self, model, batch):
        assert (self.phase, self.training, self.log) == ("mine",) * 3
        return self.loss(self.head(model(batch.input)) + self.step, batch.target)

    def predict(self, output):
        return {"prediction": self.head(output).detach()}


class TwoTerms(trainer.Task):
    def loss(self, output, batch):
        chosen = batch.target == 0
        self.log("mean_score", output.mean())
        return {"labels": F.cross_entropy(output, batch.target), "first": (output[chosen].square().sum(), chosen.sum())}


class Occasional(trainer.Task):
    def compute_loss(self, model, batch):
        x = batch.input.requires_grad_()
        terms = {"labels": F.cross_entropy(model(x), batch.target) * (1 - self.step / self.total_steps)}
        if self.step % 2 or not self.training:
            (slopes,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            terms["penalty"] = slopes.square().sum(1).mean()
        return terms


class Clip(trainer.Task):
    def __init__(self):
        self.bias = nn.Parameter(torch.zeros(3))

    def loss(self, output, batch):
        return info_nce(output["embedding"] * output["scale"] + self.bias, batch.target)


class CoupledInOne(trainer.Task):
    def __init__(self, jitter=0.0):
        self.jitter = jitter

    def compute_loss(self, model, batch):
        x = batch.input + self.jitter * torch.randn_like(batch.input) if self.jitter else batch.input
        return info_nce(model(x), batch.target)


class Centred(trainer.Task):
    centre = 0.0

    def loss(self, output, batch):
        if self.training:
            self.centre = 0.5 * self.centre + 0.5 * batch.target.max().item()
        return (output + self.centre - batch.target).square().mean()

    def predict(self, output):
        return {"prediction": output + self.centre}

    def state_dict(self):
        return {"centre": self.centre}

    def load_state_dict(self, state):
        self.centre = state["centre"]


class Alternating(trainer.Task):
    def compute_loss(self, model, batch):
        features = model.backbone(batch.input)
        output = model.head(features)
        with open("dtypes.txt", "a") as file:
            print(features.dtype, (features @ features.T).dtype, file=file)
        loss = F.cross_entropy(output, batch.target)
        return loss if self.phase == "head" else {"labels": loss, "size": features.square().mean()}


class FirstColumn(trainer.Task):
    def loss(self, output, batch):
        return (output[:, 0] - batch.target[:, 0]).square().mean()

    def compared(self, output, batch):
        return output[:, :1], batch.target[:, 0]


class Hits:
    def reset(self):
        self.hits = self.count = 0

    def update(self, output, target):
        with open("updates.txt", "a") as file:
            print(len(output), file=file)
        self.hits += int((output.argmax(1) == target).sum())
        self.count += len(target)

    def compute(self):
        return self.hits / self.count


# Callbacks


class Diary(trainer.Callback):
    def __init__(self, stop_at=None):
        self.stop_at, self.entries = stop_at, []

    def before_update(self, run):
        run.log("squared_gradient", sum(parameter.grad.square().sum() for parameter in run.model.parameters()))

    def after_step(self, run):
        self.entries.append(f"step {run.step} epoch {run.epoch}")
        if run.step == self.stop_at and os.environ.get("RANK", "1") == "1":
            run.stop()

    def after_evaluation(self, run, metrics):
        self.entries.append(f"loss {metrics['val/loss']}")

    def on_end(self, run):
        if run.is_leader:
            Path(run.dir, "diary.json").write_text(json.dumps(self.entries))

    def state_dict(self):
        return {"entries": self.entries}

    def load_state_dict(self, state):
        self.entries = state["entries"]


class ThawAndSlow(trainer.Callback):
    def after_step(self, run):
        if run.step == 3:
            run.model.backbone.requires_grad_(True)
            for group in run.optimizer.param_groups:
                group["lr"] /= 2


class ClipWeights(trainer.Callback):
    def on_start(self, run):
        run.optimizer.register_step_post_hook(lambda *_: [p.data.clamp_(-0.1, 0.1) for p in run.model.parameters()])


class FromLightning:
    def on_train_epoch_end(self, trainer, module):
        pass


# Odd but legal


def graphs():
    return [(noise(2 + index % 3, 4, seed=index), index % 3) for index in range(22)]


def join_graphs(samples):
    """All nodes in one tensor, as graph libraries batch them, so no cut by rows is possible."""
    owners = torch.cat([torch.full((len(nodes),), index) for index, (nodes, _) in enumerate(samples)])
    return (torch.cat([nodes for nodes, _ in samples]), owners), torch.tensor([label for _, label in samples])


class Pooling(Net):
    def forward(self, nodes, owners):
        return super().forward(torch.zeros(int(owners.max()) + 1, 4).index_add(0, owners, nodes))


class NeedsClosure(torch.optim.SGD):
    def step(self, closure=None):
        assert closure is not None, "it takes two gradients"


class Sliced(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(noise(4, 6)[:, :3])

    def forward(self, x):
        return x @ self.weight


class InitialisedFromData(Net):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(4))
        self.register_buffer("is_ready", torch.tensor(False))

    def forward(self, x):
        if not self.is_ready:
            self.shift.data.copy_(x.mean(0))
            self.is_ready.fill_(True)
        with open(f"shift-{os.environ.get('RANK')}.json", "w") as file:
            json.dump(self.shift.tolist(), file)
        return super().forward(x - self.shift)


class Particular(Net):
    """It takes only whole groups of samples, reads a hook's notes, and has a buffer that cannot be written to."""

    def __init__(self):
        super().__init__()
        self.register_buffer("ones", torch.ones(1).expand(3))
        self.notes = {}
        self[0].register_forward_hook(lambda _, __, output: self.notes.update(hidden=output))

    def forward(self, x):
        return (super().forward(x) * self.ones + self.notes.pop("hidden")[:, :3]).view(-1, 11, 3).flatten(0, 1)


class WithAuxiliary(Net):
    def forward(self, x):
        scores = super().forward(x)
        return (scores, scores.tanh()) if self.training else scores


class Taught(trainer.Task):
    def __init__(self):
        self.teacher = Net(hidden=[5], dropout=0.5).eval()

    def forward(self, model, batch):
        self.model = model
        return model(batch.input)

    def loss(self, output, batch):
        scores = sum(output) if self.training else output
        return F.mse_loss(scores, self.teacher(batch.input)) + self.model[0].weight.square().mean()


class Physics(trainer.Task):
    def forward(self, model, batch):
        return model(batch.input.requires_grad_())

    def loss(self, output, batch):
        (slopes,) = torch.autograd.grad(output.sum(), batch.input, create_graph=True)
        return {"slopes": ((slopes - 1).square().sum(), slopes.numel())}


class Penalised(trainer.Task):
    def compute_loss(self, model, batch):
        features = model.backbone(batch.input)
        if self.phase == "head":
            (slopes,) = torch.autograd.grad(model.head(features).tanh().sum(), features, create_graph=True)
            return slopes.square().mean()
        return features.square().mean() if self.step >= 3 else 0.0


class Collective(trainer.Task):
    def loss(self, output, batch):
        if torch.distributed.is_initialized():
            torch.distributed.all_reduce(torch.ones(1))
        return F.cross_entropy(output, batch.target)


class Rearranging(trainer.Callback):
    def on_start(self, run):
        run.optimizer.param_groups[0]["lr"] = 0.5

    def after_step(self, run):
        run.task.eval().train()
        if run.step == 2:
            run.model[2].eval()  # the dropout

    def after_evaluation(self, run, metrics):
        assert run.task.training and run.model[2].training == (run.step < 2)


class Ramped(trainer.Task):
    """Its coupled term has no weight at the first step. It logs in both of its methods."""

    def forward(self, model, batch):
        self.log("first_input", batch.input[:, 0])
        return model(batch.input)

    def loss(self, output, batch):
        self.log("first_target", batch.target[:, 0])
        return F.mse_loss(output, batch.target) + self.step / self.total_steps * info_nce(output, batch.target)


class TwoMeans(trainer.Task):
    def __init__(self, logs=None):
        self.logs = logs

    def loss(self, output, batch):
        if self.logs:
            self.log(self.logs, 1.0)
        return {"labels": F.cross_entropy(output, batch.target), "size": output.square().mean()}


class Anchored(trainer.Task):
    """Stays near the model that it starts from, and keeps a count in torch's own way."""

    calls = 0

    def bind(self, schema, config, model):
        super().bind(schema, config, model)
        self.reference = copy.deepcopy(model).eval()

    def loss(self, output, batch):
        self.calls += self.training
        drift = F.mse_loss(output, self.reference(batch.input))
        return {"labels": F.cross_entropy(output, batch.target) / (1 + self.calls), "drift": drift}

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, calls):
        self.calls = calls


class Transposing(trainer.Callback):
    """Changes no value, only how the gradients and weights lie in memory."""

    def before_update(self, run):
        first, last = run.model[0].weight, run.model[-1].weight
        first.grad = first.grad.T.contiguous().T
        if run.step == 3:
            last.data = last.data.T.contiguous().T


class TransposingItself(Net):
    calls = 0

    def forward(self, x):
        self.calls += 1
        if self.calls == 4:
            self[0].weight.data = self[0].weight.data.T.contiguous().T
        return super().forward(x)


class FrozenNorm(nn.Module):
    def __init__(self, in_eval_mode):
        super().__init__()
        torch.manual_seed(0)
        self.backbone = nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6)).requires_grad_(False)
        self.backbone.train(not in_eval_mode)
        self.head = nn.Linear(6, 3)

    def forward(self, x):
        return self.head(self.backbone(x))


class ThawingForAWhile(trainer.Callback):
    def after_step(self, run):
        if run.step == 1:
            run.model.eval().train()  # as after drawing samples
        if run.step == 2:
            run.model.backbone.requires_grad_(True).train()
        if run.step == 4:
            run.model.backbone.requires_grad_(False)


class Finishing(trainer.Callback):
    def __init__(self, logs="ended"):
        self.logs = logs

    def on_end(self, run):
        run.log(self.logs, torch.tensor([1.0, 3.0]))
        nn.init.zeros_(run.model[-1].weight)


class Accuracy:
    def __init__(self, k):
        self.k = k

    def __call__(self, output, target):
        return (output.topk(self.k).indices == target[:, None]).any(1).float().mean()


class ShortOfMemory(Net):
    """On one replica, and only in the backward pass."""

    def forward(self, x):
        def run_out(_):
            raise torch.OutOfMemoryError

        output = super().forward(x)
        if output.requires_grad and len(x) > 8 and os.environ["RANK"] == "1":
            output.register_hook(run_out)
        return output


def meddle(step, optimizer):
    if step == 2:
        optimizer.state.clear()
    if step == 4:
        for state in optimizer.state.values():
            state["exp_avg"] = -state["exp_avg"]
    if step == 6:
        saved = optimizer.state_dict()
        saved["param_groups"][0]["betas"] = (0.5, 0.9)
        optimizer.load_state_dict(saved)


class Meddling(trainer.Callback):
    def after_step(self, run):
        meddle(run.step, run.optimizer)
