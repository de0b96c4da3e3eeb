"""Each loss against torch's own mean, and the tasks beyond classification and regression."""

import numpy as np
import pytest
import torch
from harness import assert_close_runs
from project import methods
from torch import nn

import trainer

GENERATOR = np.random.default_rng(0)
X = GENERATOR.normal(size=(23, 6)).astype(np.float32)
LABELS, VALUES = np.arange(23) % 3, GENERATOR.uniform(size=(23, 3)).astype(np.float32)
SIGNS, SHARES = np.sign(VALUES - 0.5), VALUES / VALUES.sum(1, keepdims=True)
PIXELS = np.where(GENERATOR.uniform(size=(23, 2, 2)) < 0.3, -100, GENERATOR.integers(0, 3, (23, 2, 2)))
PER_PIXEL = "{Linear: 12}, {unflatten: {dim: 1, sizes: [3, 2, 2]}}, {LogSoftmax: 1}"
WEIGHTS = torch.tensor([1.0, 3.0, 0.5])
CASES = {
    "CrossEntropyLoss,weight:[1,3,0.5],ignore_index:1": (
        LABELS,
        "Linear",
        nn.CrossEntropyLoss(WEIGHTS, ignore_index=1),
    ),
    "CrossEntropyLoss,label_smoothing:0.1": (LABELS, "Linear", nn.CrossEntropyLoss(label_smoothing=0.1)),
    "CrossEntropyLoss": (SHARES, "Linear", nn.CrossEntropyLoss()),
    "NLLLoss,weight:[1,3,0.5]": (PIXELS, PER_PIXEL, nn.NLLLoss(WEIGHTS)),
    "BCELoss": (VALUES, "Linear, Sigmoid", nn.BCELoss()),
    "BCEWithLogitsLoss,pos_weight:[1,3,0.5]": (VALUES.round(), "Linear", nn.BCEWithLogitsLoss(pos_weight=WEIGHTS)),
    "L1Loss": (VALUES, "Linear", nn.L1Loss()),
    "MSELoss": (VALUES, "Linear", nn.MSELoss()),
    "SmoothL1Loss,beta:0.2": (VALUES, "Linear", nn.SmoothL1Loss(beta=0.2)),
    "HuberLoss": (VALUES, "Linear", nn.HuberLoss()),
    "PoissonNLLLoss": ((VALUES * 5).round(), "Linear", nn.PoissonNLLLoss()),
    "KLDivLoss": (SHARES, "Linear, {LogSoftmax: 1}", nn.KLDivLoss(reduction="batchmean")),
    "MultiMarginLoss": (LABELS, "Linear", nn.MultiMarginLoss()),
    "SoftMarginLoss": (SIGNS, "Linear", nn.SoftMarginLoss()),
    "HingeEmbeddingLoss": (SIGNS, "Linear", nn.HingeEmbeddingLoss()),
    "MultiLabelSoftMarginLoss": (VALUES.round(), "Linear", nn.MultiLabelSoftMarginLoss()),
}
# With a rate of zero, one batch of every sample and passes of 5, the logged loss must be torch's own mean.
ONE_STEP = "data.path=x.npz data.val_fraction=0 data.test_fraction=0 train.steps=1 "
ONE_STEP += "train.micro_batch_size=5 optim=sgd optim.lr=0"


def sequential(layers):
    with open("c.yaml", "w") as file:
        file.write(f"defaults: [model: sequential]\nmodel:\n  layers: [{layers}]\n")
    return "config=c.yaml"


@pytest.mark.parametrize("loss", CASES)
def test_each_loss_has_torchs_own_mean(cli, loss):
    target, layers, reference = CASES[loss]
    np.savez("x.npz", x=X, y=target)
    run = cli.fit("run", sequential(layers), ONE_STEP, f"task.loss={{_target_:torch.nn.{loss}}}")
    expected = reference(trainer.load("run")(X), torch.from_numpy(target))
    assert run.losses == pytest.approx([expected.item()], rel=1e-5)


def test_the_multi_label_margin_loss_takes_its_labels_as_yes_or_no(cli):
    np.savez("x.npz", x=X, y=VALUES.round())
    run = cli.fit("run", sequential("Linear"), ONE_STEP, "task.loss=multi_label_margin")
    listed = torch.tensor([[*np.flatnonzero(row), -1, -1, -1][:3] for row in VALUES.round()])
    assert run.losses == pytest.approx([nn.MultiLabelMarginLoss()(trainer.load("run")(X), listed).item()], rel=1e-5)


@pytest.mark.parametrize(
    ("loss", "target", "expected"),
    [
        ("bce_with_logits", VALUES * 9, "from 0 to 1"),
        ("poisson_nll", VALUES - 0.5, "at least 0"),
        ("soft_margin", VALUES, "-1 or 1"),
        ("kl_div", VALUES, "add up to 1"),
        ("ctc", LABELS, "task=ctc"),
        ("cosine_embedding", LABELS % 2, "task=similarity"),
    ],
)
def test_a_target_that_the_loss_does_not_take_is_refused(cli, loss, target, expected):
    np.savez("x.npz", x=X, y=target)
    assert expected in cli.refused("fit data.path=x.npz", f"task.loss={loss}")


@pytest.mark.parametrize(
    ("loss", "reference"),
    [
        ("cosine_embedding", nn.CosineEmbeddingLoss()),
        ("{_target_:torch.nn.CosineEmbeddingLoss,reduction:sum}", nn.CosineEmbeddingLoss(reduction="sum")),
        ("margin_ranking", lambda a, b, y: nn.MarginRankingLoss()(a.mean(1), b.mean(1), y)),
        ("hinge_embedding", lambda a, b, y: nn.HingeEmbeddingLoss()(nn.functional.pairwise_distance(a, b), y)),
        ("triplet_margin", lambda a, b, c, y: nn.TripletMarginLoss()(a, b, c)),
    ],
)
def test_pairs_go_through_one_model(cli, loss, reference):
    np.savez("x.npz", a=X, b=X[::-1], c=X**2, y=LABELS % 2)
    inputs = "abc" if loss == "triplet_margin" else "ab"
    run = cli.fit(
        "run", ONE_STEP, f"task=similarity task.loss={loss} data.input=[{','.join(inputs)}] data.test_path=x.npz"
    )
    embeddings = trainer.load("run")({name: np.load("x.npz")[name] for name in inputs})
    assert run.losses == pytest.approx([reference(*embeddings, torch.tensor(2.0 * (LABELS % 2) - 1)).item()], rel=1e-5)
    assert 0 <= run.metrics["test/auroc"] <= 1


def test_ctc_has_torchs_loss_and_learns_unaligned_labels(cli):
    labels = GENERATOR.integers(1, 4, (200, 3)) * (np.arange(3) < GENERATOR.integers(1, 4, (200, 1)))
    frames = np.eye(4, dtype=np.float32)[np.stack([labels, labels, 0 * labels], 2).reshape(200, 9)]
    np.savez("x.npz", x=frames, y=labels)
    options = "task=ctc model=recurrent model.width=16 model.bidirectional=true data.batch_size=200"
    first = cli.fit("first", options, ONE_STEP)
    scores, lengths = trainer.load("first")(frames).log_softmax(2).transpose(0, 1), torch.tensor((labels > 0).sum(1))
    assert first.losses == pytest.approx(
        [nn.CTCLoss()(scores, torch.tensor(labels), torch.full((200,), 9), lengths).item()], rel=1e-5
    )
    run = cli.fit("run", options, "data.path=x.npz train.steps=100 train.eval_every=100 optim.lr=0.03")
    assert (run.metrics["test/cer"], run.metrics["test/accuracy"]) == (0, 1)
    assert trainer.load("run").predict(frames[:3]) == [[label for label in row if label] for row in labels[:3].tolist()]


def test_ctc_reads_no_labels_from_padding(cli):
    options = "data=custom data.train._target_=methods.utterances model._target_=methods.Net task=ctc train.steps=1"
    cli.fit("run", options)
    trained, frames = trainer.load("run"), [frames for frames, _ in methods.utterances()]
    trained.model[-1].bias.data[1] += 0.5  # so that a frame of zeros is not blank
    assert trained.predict(frames) == [trained.predict([one])[0] for one in frames]


def test_autoencoders_need_no_target_and_a_vae_adds_its_divergence(cli):
    np.savez("x.npz", x=X)
    options = "task=reconstruction model=autoencoder data.path=x.npz data.test_path=x.npz "
    options += "optim.lr=0.01 train.steps=100 train.eval_every=100"
    assert cli.fit("plain", options).metrics["test/mse"] < 0.05
    run = cli.fit("vae", options, "model.variational=true task.beta=0.5")
    rebuilt, mean, log_variance = trainer.load("vae")(X)
    code, prior = torch.distributions.Normal(mean, (log_variance / 2).exp()), torch.distributions.Normal(0, 1)
    total = (rebuilt - torch.tensor(X)).square().sum() + 0.5 * torch.distributions.kl_divergence(code, prior).sum()
    assert run.metrics["test/loss"] == pytest.approx(total.item() / X.size, rel=1e-4)


def test_a_vae_with_a_summed_loss_sums_its_divergence_too(cli):
    np.savez("x.npz", x=X)
    options = "task=reconstruction model=autoencoder model.variational=true data.test_path=x.npz"
    run = cli.fit(
        "run", ONE_STEP, options, "train.micro_batch_size=null task.loss={_target_:torch.nn.MSELoss,reduction:sum}"
    )
    rebuilt, mean, log_variance = trainer.load("run")(X)
    divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum() / 2
    assert run.metrics["test/loss"] == pytest.approx(((rebuilt - torch.tensor(X)).square().sum() + divergence).item())


def test_distillation_mixes_the_teachers_scores_into_the_loss(cli):
    cli.fit("teacher", "config=blobs.yaml")
    x, y = np.load("blobs.npz").values()
    np.savez("x.npz", x=x[:23], y=y[:23])
    run = cli.fit("run", ONE_STEP, "task=distillation task.teacher=teacher task.alpha=0.25 task.temperature=3")
    student, teacher = (trainer.load(name)(x[:23]) for name in ("run", "teacher"))
    soft = nn.functional.kl_div((student / 3).log_softmax(1), (teacher / 3).softmax(1), reduction="batchmean")
    hard = nn.functional.cross_entropy(student, torch.tensor(y[:23]))
    assert run.losses == pytest.approx([(0.75 * hard + 0.25 * 9 * soft).item()], rel=1e-5)
    np.savez("x.npz", x=X, y=LABELS)
    assert "task.teacher was trained on" in cli.refused("fit data.path=x.npz task=distillation task.teacher=teacher")


def test_an_ensemble_trains_each_member_on_its_own_loss(cli):
    options = "config=blobs.yaml model=tabm model.dropout=0 optim=sgd optim.lr=0.1"
    whole = cli.fit("whole", options)
    assert_close_runs(whole, cli.fit("parts", options, "train.micro_batch_size=3"))
    assert whole.losses[0] == pytest.approx(np.log(3), abs=0.1)
