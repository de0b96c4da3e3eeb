"""Models, losses and tasks as users write them."""

import json
import os
import signal
import time

import torch
from torch import nn

import trainer


class Mlp(nn.Module):
    def __init__(self, in_features, out_features, hidden=16, dropout=0.0, norm=False, pause=0.0):
        super().__init__()
        self.pause = pause
        self.body = nn.Sequential(
            nn.Linear(in_features, hidden),
            nn.BatchNorm1d(hidden) if norm else nn.Identity(),
            nn.Tanh(),
            nn.Dropout(dropout),
        )
        self.head = nn.Linear(hidden, out_features)

    def forward(self, x):
        if self.training and self.pause:
            time.sleep(self.pause)
        return self.head(self.body(x.flatten(1)))


class Ending(Mlp):
    def __init__(self, ending, **kwargs):
        super().__init__(**kwargs)
        self.ending = ending

    def forward(self, x):
        scores = super().forward(x)
        return {
            "softmax": lambda: scores.softmax(1),
            "log_softmax": lambda: scores.log_softmax(1),
            "sigmoid": lambda: scores[:, :1].sigmoid().squeeze(1),
            "squeeze": lambda: scores[:, :1].squeeze(),
            "dict": lambda: {"logits": scores, "extra": x},
            "bug": lambda: 1 / 0,
        }[self.ending]()


class Recorder(Mlp):
    """Notes the samples of each training step, which it knows by their first feature."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.register_buffer("step", torch.tensor(0))
        self.original = id(self)

    def forward(self, x):
        if self.training and id(self) == self.original:
            with open(f"{os.environ.get('SEEN', 'seen')}-{os.environ.get('RANK', 0)}.jsonl", "a") as file:
                print(json.dumps([self.step.item(), x[:, 0].tolist()]), file=file)
            self.step += 1
        return super().forward(x / 50)


class Troubled(Mlp):
    """Does what $TROUBLE says ("kind step [rank]") at that training step."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.register_buffer("step", torch.tensor(0))

    def forward(self, x):
        scores = super().forward(x)
        self.step += self.training
        kind, step, *rank = os.environ.get("TROUBLE", "none 0").split()
        if self.training and self.step == int(step) and rank in ([], [os.environ.get("RANK", "0")]):
            if kind == "nan":
                return scores * float("nan")
            if kind == "nan_gradient":
                return scores + (scores * 0).abs().sqrt()
            if kind == "raise":
                raise KeyError("trouble in forward")
            if kind == "hang":
                open("hanging", "w").close()
                time.sleep(600)
            os.kill(os.getpid(), getattr(signal, kind))
        return scores


class Compiled(Mlp):
    def forward(self, x):
        assert not self.training or len(x) < 16 or torch.compiler.is_compiling() == ("COMPILED" in os.environ)
        return super().forward(x)


class Greedy(Mlp):
    def forward(self, x):
        scores = super().forward(x)
        if len(x) > 5 and self.training:
            torch.empty(2**60, dtype=torch.uint8)  # a real out-of-memory error
        return scores


class Branching(Mlp):
    """One layer is never used, and another only for some samples."""

    def __init__(self, in_features, out_features):
        super().__init__(in_features, out_features)
        self.never = nn.Linear(2, 2)
        self.rarely = nn.Linear(in_features, out_features)

    def forward(self, x):
        rare = x[:, 0] > 3
        return super().forward(x) + (self.rarely(x) * rare[:, None] if rare.any() else 0)


class Viewing(nn.Module):
    def __init__(self, num_classes, view=True):
        super().__init__()
        self.view = view
        self.first, self.second = nn.Conv2d(1, 4, 3), nn.Conv2d(4, 4, 3)
        self.head = nn.LazyLinear(num_classes)

    def forward(self, x):
        x = self.second(self.first(x.sub_(0.5)).relu())
        return self.head(x.view(len(x), -1) if self.view else x.flatten(1))


class Tagger(nn.Module):
    def __init__(self, vocab_size=10, pooled=False):
        super().__init__()
        self.pooled = pooled
        self.embedding = nn.Embedding(vocab_size, 8, sparse=True)
        self.head = nn.Linear(8, 3)

    def forward(self, tokens, mask=None):
        mask = torch.ones_like(tokens, dtype=torch.bool) if mask is None else mask
        vectors = self.embedding(tokens)
        mean = (vectors * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return self.head(mean if self.pooled else vectors + mean[:, None])


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Bilinear(3, 5, 3)

    def forward(self, left, right):
        return self.layer(left, right)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 3)
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.head(self.second(self.first(x).tanh()))


class Squared(trainer.Task):
    def __init__(self, scale=1.0):
        self.scale = scale

    def loss(self, output, batch):
        return self.scale * (output[:, 0] - batch.target).square().sum(), batch.size


def make_mlp(in_features, num_classes):
    return Mlp(in_features, num_classes)


def per_sample_loss(output, target):
    return nn.functional.cross_entropy(output, target, reduction="none")


def mean_loss(output, target, scale=1.0):
    return scale * nn.functional.cross_entropy(output, target)


def top2(output, target):
    return (output.topk(2).indices == target[:, None]).any(1).float()


def halving(step, total):
    return 0.5**step


class Picky(Mlp):
    """Fails in its own way for some values of `fate`, after the trial batch."""

    def __init__(self, fate="fine", **kwargs):
        super().__init__(**kwargs)
        self.fate, self.calls = fate, 0
        assert not hasattr(torch, "left_by_a_trial")

    def forward(self, x):
        torch.left_by_a_trial = True
        self.calls += 1
        if self.calls > 6 and self.fate == "raise":
            raise KeyError("picky")
        if self.calls > 6 and self.fate == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        return super().forward(x) * (float("nan") if self.calls > 6 and self.fate == "diverge" else 1)


class BrokenLogger:
    def __init__(self, crash):
        self.crash = crash

    def open(self, folder, config, step):
        pass

    def log(self, step, values):
        os.kill(os.getpid(), signal.SIGKILL) if self.crash else 1 / 0


def any_arguments(in_features, out_features, **unused):
    return nn.Linear(in_features, out_features)
