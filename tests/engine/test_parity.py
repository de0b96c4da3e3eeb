"""The same numbers as a hand-written PyTorch loop and as scikit-learn."""

import copy
import math
import re

import numpy as np
import pytest
import torch
from harness import Run, assert_close_runs, assert_equal_runs, seen
from project import nets
from sklearn import metrics as sk
from torch import nn

import trainer
from trainer.config.component import Component
from trainer.config.settings import OptimConfig
from trainer.engine.shortcuts.convolutions import pool_before_relu
from trainer.optim.groups import NamedParameters
from trainer.optim.optimizer import Optimizer

WHOLE = "config=blobs.yaml data.val_fraction=0 data.test_fraction=0"


def numbered_blobs():
    """Blobs whose first feature is the row's number, so that `Recorder` tells which rows each step held."""
    arrays = dict(np.load("blobs.npz"))
    arrays["x"][:, 0] = np.arange(len(arrays["x"]))
    np.savez("blobs.npz", **arrays)
    return torch.from_numpy(arrays["x"]), torch.from_numpy(arrays["y"])


def by_hand(make_optimizer, batches, x, y, after_step=lambda model: None, clip=None, loss=None):
    torch.manual_seed(0)
    model = nets.Mlp(8, 3)
    optimizer, losses = make_optimizer(model), []
    for rows in batches:
        rows = torch.tensor(rows).long()
        optimizer.zero_grad()
        value = (loss or nn.CrossEntropyLoss())(model(x[rows] / 50), y[rows])
        value.backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        after_step(model)
        losses.append(value.item())
    return model, losses


def assert_same_weights(run, model, part="model"):
    saved = {name: value for name, value in run.weights(part=part).items() if name != "step"}
    torch.testing.assert_close(saved, model.state_dict(), rtol=1e-4, atol=1e-5)


def decay_groups(model):
    biases = [model.body[0].bias, model.head.bias]
    return [{"params": [model.body[0].weight, model.head.weight]}, {"params": biases, "weight_decay": 0}]


@pytest.mark.parametrize(
    "name",
    [
        "ASGD",
        "Adadelta",
        "Adafactor",
        "Adagrad",
        "Adam",
        "AdamW",
        "Adamax",
        "NAdam",
        "RAdam",
        "RMSprop",
        "Rprop",
        "SGD",
    ],
)
def test_each_optimizer_matches_a_hand_written_loop_across_a_resume(cli, name):
    x, y = numbered_blobs()
    decay = {} if name == "Rprop" else {"weight_decay": 0.1}
    options = f"model._target_=nets.Recorder optim={name.lower()} optim.lr=0.01" + " optim.weight_decay=0.1" * len(
        decay
    )
    run = cli.fit("run", WHOLE, options, "train.stop_at=20")
    cli("resume run")
    kind = getattr(torch.optim, name)
    model, losses = by_hand(
        lambda m: kind(decay_groups(m) if decay else m.parameters(), 0.01, **decay), seen("."), x, y
    )
    assert len(losses) == 48
    assert run.losses == pytest.approx(losses, rel=1e-4)
    assert_same_weights(run, model)


def test_clipping_class_weights_micro_batches_and_averaging_match(cli):
    x, y = numbered_blobs()
    options = "optim=sgd optim.lr=0.1 optim.momentum=0.9 optim.nesterov=true train.clip_norm=0.2 train.ema=0.9"
    loss = "task.loss={_target_:torch.nn.CrossEntropyLoss,weight:[1,5,0.2]}"
    run = cli.fit("run", WHOLE, "model._target_=nets.Recorder", options, loss)
    averaging = torch.optim.swa_utils
    average = averaging.AveragedModel(nets.Mlp(8, 3), multi_avg_fn=averaging.get_ema_multi_avg_fn(0.9))
    model, losses = by_hand(
        lambda m: torch.optim.SGD(m.parameters(), 0.1, momentum=0.9, nesterov=True),
        *(seen("."), x, y, average.update_parameters, 0.2, nn.CrossEntropyLoss(torch.tensor([1, 5, 0.2]))),
    )
    assert run.losses == pytest.approx(losses, rel=1e-4)
    assert_same_weights(run, average.module, "ema")
    torch.testing.assert_close(trainer.load("run").model.head.weight, average.module.head.weight)
    assert_same_weights(
        cli.fit("micro", WHOLE, "model._target_=nets.Recorder train.micro_batch_size=3", options, loss), model
    )


def test_lbfgs_reaches_the_least_squares_solution(cli):
    options = "model=mlp model.hidden=[] optim=lbfgs data.batch_size=1000 data.val_fraction=0 data.test_fraction=0"
    run = cli.fit("run", "data.path=line.npz train.epochs=3 train.micro_batch_size=100", options)
    data = np.load("line.npz")
    solution = np.linalg.lstsq(np.c_[data["x"], np.ones(250)], data["y"], rcond=None)[0]
    assert run.weights()["0.weight"][0].numpy() == pytest.approx(solution[:8], abs=2e-3)


@pytest.mark.parametrize("optim", ["optim=muon optim.lr=0.02", "optim=lbfgs optim.max_iter=3 optim.lr=0.1"])
def test_optimizers_with_unusual_state_learn_and_resume(cli, optim):
    whole = cli.assert_resumes_equal("config=blobs.yaml", optim, stop_at=9)
    assert whole.metrics["val/accuracy"] > 0.6


def test_every_dense_torch_optimizer_has_a_config(cli):
    listed = cli("list").out
    kinds = [name for name, kind in vars(torch.optim).items() if isinstance(kind, type) and kind.__base__ is not object]
    assert [name for name in kinds if f"optim={name.lower()} " not in listed] == ["SparseAdam"]


def test_groups_set_rates_and_freezing_holds_weights_and_statistics(cli):
    base = "config=blobs.yaml model.norm=true optim=sgd optim.lr=0.1"
    torch.manual_seed(0)
    start = nets.Mlp(8, 3, norm=True).state_dict()
    frozen = cli.fit("frozen", base, "optim.freeze=[body]").weights()
    assert [name for name in start if not torch.equal(start[name], frozen[name])] == ["head.weight", "head.bias"]
    plain = cli.fit("plain", base, "train.steps=1").weights()
    grouped = cli.fit("grouped", base, "train.steps=1 optim.groups=[{match:head.*,lr:0.3}]").weights()
    moved = {name: [each[name] - start[name] for each in (plain, grouped)] for name in ("head.bias", "body.0.weight")}
    torch.testing.assert_close(moved["head.bias"][0] * 3, moved["head.bias"][1])
    torch.testing.assert_close(*moved["body.0.weight"])
    assert "matches no parameter" in cli.refused("fit", base, "optim.freeze=[backbone]")


@pytest.mark.parametrize(
    ("options", "factor"),
    [
        ("schedule=linear", lambda s: 1 - s / 39),
        ("schedule=cosine schedule.final=0.1", lambda s: 0.1 + 0.45 * (1 + math.cos(math.pi * s / 39))),
        ("schedule=linear schedule.warmup=4", lambda s: (s + 1) / 4 if s < 4 else 1 - (s - 4) / 35),
        ("schedule.warmup=0.5", lambda s: min(1, (s + 1) / 20)),
        ("schedule=step schedule.every=2", lambda s: 1 if s < 26 else 0.1),
        ("schedule._target_=nets.halving", lambda s: 0.5**s),
        (
            "schedule._target_=torch.optim.lr_scheduler.CosineAnnealingLR",
            lambda s: (1 + math.cos(math.pi * s / 39)) / 2,
        ),
        (
            "schedule={_target_:torch.optim.lr_scheduler.MultiStepLR,milestones:[1],interval:epoch}",
            lambda s: 1 if s < 13 else 0.1,
        ),
    ],
)
def test_schedules_across_a_resume(cli, options, factor):
    run = cli.fit("run", "config=blobs.yaml train.stop_at=7", options)
    cli("resume run")
    assert [row["lr"] for row in run.rows] == pytest.approx([0.01 * factor(step) for step in range(39)], rel=1e-6)


def test_one_cycle_rises_and_falls(cli):
    rates = [row["lr"] for row in cli.fit("run", "config=blobs.yaml schedule=onecycle train.steps=40").rows]
    assert rates[:13] == sorted(rates[:13]) and rates[12:] == sorted(rates[12:], reverse=True)
    assert (rates[0], rates[12]) == pytest.approx((0.0004, 0.01)) and rates[-1] < 1e-4


def test_plateau_cuts_where_torch_does(cli):
    options = "config=blobs.yaml optim.lr=0.3 train.epochs=8 schedule.patience=1 schedule.factor=0.5"
    ours = cli.fit("ours", options, "schedule=plateau")
    torchs = cli.fit(
        "torch", options, "schedule._target_=torch.optim.lr_scheduler.ReduceLROnPlateau schedule.threshold=0"
    )
    assert ours.rows == torchs.rows and ours.rows[-1]["lr"] < 0.3


@pytest.mark.parametrize("classes", [2, 3])
def test_classification_metrics_match_scikit_learn(cli, classes):
    x, y = np.load("blobs.npz")["x"], np.load("blobs.npz")["y"] % classes
    np.savez("blobs.npz", x=x, y=y)
    np.savez("test.npz", x=x[:101].round(), y=y[:101])
    run = cli.fit("run", "config=blobs.yaml data.test_path=test.npz task.metrics=[accuracy,f1,auroc,nets.top2]")
    scores, y = trainer.load("run")(x[:101].round()).double().softmax(1).numpy(), y[:101]
    expected = {
        "test/count": 101,
        "test/loss": sk.log_loss(y, scores),
        "test/accuracy": sk.accuracy_score(y, scores.argmax(1)),
        "test/f1": sk.f1_score(y, scores.argmax(1), average="binary" if classes == 2 else "macro"),
        "test/auroc": sk.roc_auc_score(y, scores[:, 1] if classes == 2 else scores, multi_class="ovr"),
        "test/top2": np.mean(scores[np.arange(101), y] >= np.sort(scores)[:, -2]),
    }
    assert {key: run.metrics[key] for key in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("columns", [1, 2])
def test_regression_metrics_match_scikit_learn(cli, columns):
    x, y = np.load("line.npz").values()
    y = y if columns == 1 else np.c_[y, 1000 + x[:, 0]]
    np.savez("line.npz", x=x, y=y)
    run = cli.fit("run", "data.path=line.npz data.test_path=line.npz optim.lr=0.1 data.batch_size=16")
    predicted = trainer.load("run").predict(x).numpy()
    expected = {
        "test/loss": sk.mean_squared_error(y, predicted),
        "test/rmse": sk.mean_squared_error(y, predicted) ** 0.5,
        "test/mae": sk.mean_absolute_error(y, predicted),
        "test/r2": sk.r2_score(y, predicted),
    }
    assert {key: run.metrics[key] for key in expected} == pytest.approx(expected, rel=1e-4)


def test_multi_label_metrics_match_scikit_learn(cli):
    x = np.load("blobs.npz")["x"]
    np.savez("tags.npz", x=x, y=(y := x[:, :4] > 0.5))
    run = cli.fit("run", "data.path=tags.npz data.test_path=tags.npz")
    logits = trainer.load("run")(x).numpy()
    assert run.metrics["test/f1"] == pytest.approx(sk.f1_score(y, logits > 0, average="macro"))
    assert run.metrics["test/auroc"] == pytest.approx(sk.roc_auc_score(y, logits))


@pytest.mark.parametrize(
    "loss",
    ["nets.per_sample_loss", "{_target_:nets.mean_loss,scale:1}", "torch.nn.functional.cross_entropy", "cross_entropy"],
)
def test_any_form_of_a_loss_gives_the_same_run(cli, loss):
    own = cli.fit("own", f"config=blobs.yaml task.loss={loss} train.micro_batch_size=5")
    assert_close_runs(own, cli.fit("stock", "config=blobs.yaml"))


def test_a_task_of_the_users_own(cli):
    own = cli.fit("own", "data.path=line.npz task._target_=nets.Squared task.scale=1 task.metrics=[]")
    assert_close_runs(own, cli.fit("stock", "data.path=line.npz task.metrics=[]"), tolerance=1e-4)


def test_micro_batches_halve_on_out_of_memory_and_leave_no_trace(cli):
    base = "config=blobs.yaml model._target_=nets.Greedy model.norm=true"
    auto = cli.fit("auto", base, "train.micro_batch_size=auto train.stop_at=5")
    cli("resume auto")
    assert_equal_runs(auto, cli.fit("fixed", base, "train.micro_batch_size=4"))


def test_early_stopping_tests_the_best_checkpoint(cli):
    run = cli.fit("run", "config=blobs.yaml optim.lr=0.2 train.epochs=50 train.patience=3 data.test_path=blobs.npz")
    scored = [row for row in run.rows if "val/loss" in row]
    best = min(scored, key=lambda row: row["val/loss"])
    assert (run.result["status"], run.result["best_step"]) == ("stopped_early", best["step"])
    assert scored[-4] == best and run.metrics["val/loss"] == best["val/loss"]
    model, (x, y) = nets.Mlp(8, 3), map(torch.from_numpy, np.load("blobs.npz").values())
    model.load_state_dict(Run("run").weights(0))
    assert run.metrics["test/loss"] == pytest.approx(nn.functional.cross_entropy(model(x), y).item(), rel=1e-5)


@pytest.mark.parametrize("pool", [nn.MaxPool2d(2), nn.MaxPool2d(3, 2, padding=1, ceil_mode=True), nn.AvgPool2d(2)])
@pytest.mark.parametrize("in_place", [False, True])
def test_pooling_before_relu_changes_no_value_and_no_gradient(pool, in_place):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Conv2d(2, 3, 3), nn.ReLU(in_place), pool, nn.Flatten())
    sped_up, images = copy.deepcopy(plain), torch.randn(4, 2, 11, 11).round()
    pool_before_relu(sped_up)
    assert ("forward" in vars(sped_up)) == isinstance(pool, nn.MaxPool2d) and isinstance(sped_up[1], nn.ReLU)
    outputs = [model(images) for model in (plain, sped_up)]
    for output in outputs:
        output.square().sum().backward()
    assert torch.equal(*outputs) and torch.equal(plain[0].weight.grad, sped_up[0].weight.grad)
    plain[0] = sped_up[0] = nn.Identity()
    for model in (plain, sped_up):
        model[1].register_forward_hook(lambda layer, inputs, output: output - output.mean())
    assert torch.equal(plain(images.clone()), sped_up(images.clone()))


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
@pytest.mark.parametrize("options", [{}, {"amsgrad": True, "maximize": True, "weight_decay": 0.1}])
def test_the_direct_call_of_adam_equals_torchs_own_also_past_unused_parameters(name, options):
    torch.manual_seed(0)
    theirs = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False))
    ours = copy.deepcopy(theirs)
    optimizers = {
        theirs: getattr(torch.optim, name)(theirs.parameters(), fused=True, **options),
        ours: Optimizer(
            OptimConfig(Component(f"torch.optim.{name}", options)),
            NamedParameters(ours, nn.Module()),
            set(ours.parameters()),
        ),
    }
    for step, inputs in enumerate(torch.randn(8, 5, 3)):
        for model, optimizer in optimizers.items():
            optimizer.zero_grad()
            (model[:1] if step in (3, 4) else model)(inputs).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def test_the_range_test_sets_its_own_rates_under_a_torch_scheduler(cli):
    def chosen_rate(*keys):
        return re.search(r"chose optim.lr=\S+", cli("check config=blobs.yaml optim.lr=auto", *keys).out)[0]

    assert chosen_rate("schedule._target_=torch.optim.lr_scheduler.LinearLR schedule.interval=step") == chosen_rate()
