"""Guarantees U1, U2 and U5: a user's model and optimizer train as in a hand-written loop, whatever the shortcuts."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import schedulefree
import torch
from hand_loop import CUTS, OWN, SGD, STEPS, VAL, assert_trained_as, by_hand
from project import methods
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import trainer


@pytest.mark.parametrize(("name", "is_cached"), [("Halves", True), ("Clamping", False)])
def test_features_are_cached_only_for_a_forward_that_does_nothing_else(cli, name, is_cached):
    x, y = methods.classes().tensors
    x[-1, 0] = 9
    np.savez("x.npz", x=x, y=y)
    data = "data.path=x.npz data.val_fraction=0 data.test_fraction=0"
    options = f"model._target_=methods.{name} optim=sgd optim.lr=0.1 optim.freeze=[backbone] train.steps={STEPS}"
    run, model = cli.fit("run", data, options), getattr(methods, name)()
    assert ("computed once" in cli.jobs[-1].out) == is_cached
    model.backbone.requires_grad_(False)
    by_hand(model, TensorDataset(x, y))
    assert_trained_as(run, model)


def test_batch_norm_uses_a_single_images_own_statistics(cli):
    options = "data.train._target_=methods.pictures model._target_=methods.normed_convolution train.micro_batch_size=1"
    run, model = cli.fit("run", SGD, options), methods.normed_convolution()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(STEPS):
        optimizer.zero_grad()
        for x, y in methods.pictures():
            (F.cross_entropy(model(x[None]), y[None]) / 4).backward()
        optimizer.step()
    assert_trained_as(run, model)


def test_a_layer_stays_in_the_eval_mode_that_the_constructor_chose(cli):
    run, model = cli.fit("run", SGD, VAL, "model._target_=methods.FixedNorm"), methods.FixedNorm()
    assert "Staying in eval mode, as the constructor left them: 0." in cli.jobs[-1].out
    assert run.weights()["0.running_mean"].tolist() == [2.0] * 4
    by_hand(model, methods.classes())
    assert_trained_as(run, model)


def test_a_model_that_a_loader_left_in_eval_mode_trains_in_train_mode(cli):
    run, model = cli.fit("run", SGD, "model._target_=methods.FixedNorm model.whole=true"), methods.FixedNorm().train()
    by_hand(model, methods.classes())
    assert_trained_as(run, model)
    cli.fit("inside", SGD, VAL, "model._target_=methods.pretrained_inside")  # whose forward checks the modes
    assert "Staying" not in cli.jobs[-1].out


@pytest.mark.parametrize("keys", ["optim=sgd optim.momentum=0.9", "optim=adam runner.replicas=2"])
def test_parameters_that_the_model_unfreezes_are_trained(cli, keys):
    run = cli.fit("run", OWN, keys, "model._target_=methods.Thawing optim.lr=0.1 train.stop_at=2")
    cli("resume run")
    model = methods.Thawing()
    is_adam = "adam" in keys
    optimizer = torch.optim.Adam(model.parameters(), 0.1) if is_adam else torch.optim.SGD(model.parameters(), 0.1, 0.9)
    by_hand(model, methods.classes(), optimizer=optimizer)
    assert_trained_as(run, model)


@pytest.mark.parametrize("batch_first", [True, False])
def test_a_model_that_mixes_the_samples_is_pointed_out(cli, batch_first):
    cli("check", SGD, f"model._target_=methods.Recurrent model.batch_first={batch_first}")
    assert ("depends on the other samples" in cli.jobs[-1].out) != batch_first


@pytest.mark.parametrize("keys", ["model._target_=methods.OddBuffers train.ema=0.5", "model._target_=methods.Noisy"])
def test_sparse_and_complex_tensors_and_own_generators_resume_equal(cli, keys):
    options = f"{SGD} {VAL} {keys} runner.replicas=2"
    whole = cli.assert_resumes_equal(options, stop_at=4)
    cli("eval whole out=scores.json")
    assert json.loads(Path("scores.json").read_text())["val/loss"] == pytest.approx(whole.metrics["val/loss"])
    if "ema" in keys:
        assert not torch.equal(whole.weights(part="ema")["gain"], whole.weights()["gain"])


def test_lbfgs_takes_a_convolution(cli):
    options = "data.train._target_=methods.pictures model._target_=methods.normed_convolution"
    run = cli.fit("run", OWN, options, "optim=lbfgs optim.max_iter=2 train.log_every=1")
    assert run.losses[-1] < run.losses[0] / 2


def test_a_global_optimizer_hook_fires(cli):
    Path("hooked.py").write_text(
        "from methods import Net\n"
        "from torch.optim.optimizer import register_optimizer_step_post_hook\n"
        "def clip(optimizer, *_):\n"
        "    for group in optimizer.param_groups:\n"
        "        for parameter in group['params']:\n"
        "            parameter.data.clamp_(-0.125, 0.125)\n"
        "register_optimizer_step_post_hook(clip)\n"
    )
    run = cli.fit("run", OWN, "model._target_=hooked.Net optim.lr=0.1")
    assert max(weight.abs().max() for weight in run.weights().values()) == 0.125


def test_a_schedule_free_optimizer_is_scored_at_its_evaluation_weights(cli):
    options = f"{OWN} {VAL} optim._target_=schedulefree.AdamWScheduleFree optim.lr=0.1 train.eval_every=4"
    whole = cli.assert_resumes_equal(options, stop_at=3)
    model, (x, y) = methods.Net(), methods.classes(13, seed=5).tensors
    optimizer = schedulefree.AdamWScheduleFree(model.parameters(), lr=0.1)
    optimizer.train()
    by_hand(model, methods.classes(), optimizer=optimizer)
    optimizer.eval()
    assert whole.rows[-1]["val/loss"] == pytest.approx(F.cross_entropy(model(x), y).item(), rel=1e-4)
    torch.testing.assert_close(trainer.load("whole", checkpoint="last")(x), model(x).detach(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("cut", CUTS[::2])
def test_the_logged_norm_is_that_of_the_gradient_before_clipping(cli, cut):
    run, model = cli.fit("run", SGD, "train.steps=1 train.clip_norm=0.01", cut), methods.Net()
    x, y = methods.classes().tensors
    F.cross_entropy(model(x), y).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    assert run.rows[0]["train/grad_norm"] == pytest.approx(norm.item(), rel=1e-5)


def test_calls_from_python_leave_the_callers_generators_and_settings_alone(cli):
    def after(action):
        random.seed(7), np.random.seed(7), torch.manual_seed(7)
        with torch.no_grad():
            action()
            return random.random(), np.random.rand(), torch.rand(()), torch.is_grad_enabled(), torch.get_num_threads()

    def use():
        trainer.fit(None, *SGD.split(), "run.dir=run", "runner.threads=3", quiet=True)
        trainer.load("run").predict(methods.classes())

    assert after(use) == after(lambda: None)


def test_an_optimizer_that_wants_more_than_a_step_gives_is_refused(cli):
    assert "it takes two gradients" in cli.refused("fit", OWN, "optim._target_=methods.NeedsClosure")


@pytest.mark.parametrize("name", ["Sliced", "Particular"])
def test_a_model_with_odd_tensors_hooks_or_demands_trains_as_by_hand(cli, name):
    run, model = cli.fit("run", OWN, f"model._target_=methods.{name} optim=adam optim.lr=0.1"), getattr(methods, name)()
    by_hand(model, methods.classes(), optimizer=torch.optim.Adam(model.parameters(), 0.1))
    assert_trained_as(run, model)


def test_replicas_agree_on_a_parameter_that_forward_writes(cli):
    cli.fit("run", SGD, "model._target_=methods.InitialisedFromData runner.replicas=2")
    assert Path("shift-0.json").read_text() == Path("shift-1.json").read_text()


@pytest.mark.parametrize(
    "keys", ["callbacks.one._target_=methods.Transposing", "model._target_=methods.TransposingItself"]
)
def test_fused_adam_takes_tensors_in_any_layout(cli, keys):
    run, model = cli.fit("run", OWN, "optim=adam optim.lr=0.1", keys), methods.Net()
    by_hand(model, methods.classes(), optimizer=torch.optim.Adam(model.parameters(), 0.1))
    assert_trained_as(run, model)
