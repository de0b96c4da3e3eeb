"""Callbacks, several validation sets, and the profiler."""

import json

import pytest
import torch
from hand_loop import OWN, SGD, VAL, assert_trained_as, by_hand
from harness import Run, assert_equal_runs
from project import methods
from torch.nn import functional as F

import trainer


def diary(run):
    return json.loads((run.path / "diary.json").read_text())


@pytest.mark.parametrize("keys", ["runner.replicas=2", "runner.precision=fp16"])
def test_a_callback_sees_each_moment_and_resumes_with_its_state(cli, keys):
    options = f"{SGD} {VAL} {keys} callbacks.diary._target_=methods.Diary train.eval_every=4"
    whole = cli.assert_resumes_equal(options, stop_at=5)
    steps = [f"step {step} epoch {step}" for step in range(1, 9)]
    losses = [f"loss {row['val/loss']}" for row in whole.rows if "val/loss" in row]
    assert diary(whole) == diary(Run("paused")) == [*steps[:4], losses[0], *steps[4:], losses[1]]
    for row in whole.rows:  # so the gradients were reduced and unscaled
        assert row["train/squared_gradient"] == pytest.approx(row["train/grad_norm"] ** 2, rel=1e-4)


def test_a_callback_on_one_replica_stops_all_for_good(cli):
    options = "callbacks=[{_target_:methods.Diary,stop_at:3}] runner.replicas=2 train.eval_every=100"
    run = cli.fit("run", SGD, VAL, options)
    cli("resume run")
    assert (run.result["status"], run.result["steps"], run.result["best_step"]) == ("stopped_early", 3, 3)


def test_a_stop_at_the_end_of_an_epoch_reaches_all_replicas_without_a_validation_split(cli):
    run = cli.fit("run", SGD, "callbacks=[{_target_:methods.Diary,stop_at:3}] runner.replicas=2")
    assert (run.result["status"], run.result["steps"]) == ("stopped_early", 3)


def test_a_callback_may_unfreeze_and_set_the_rate_across_a_resume(cli):
    options = "model._target_=methods.Halves optim.freeze=[backbone] callbacks.thaw._target_=methods.ThawAndSlow"
    run, model = cli.fit("run", SGD, options, "train.stop_at=3"), methods.Halves()
    cli("resume run")

    def thaw(step, optimizer):
        if step == 3:
            model.backbone.requires_grad_(True)
            optimizer.param_groups[0]["lr"] /= 2

    model.backbone.requires_grad_(False)
    by_hand(model, methods.classes(), after_step=thaw)
    assert_trained_as(run, model)
    assert [row["lr"] for row in run.rows] == [0.1] * 3 + [0.05] * 5


def test_a_hook_that_a_callback_gives_the_optimizer_fires(cli):
    run = cli.fit("run", OWN, "optim.lr=0.1 callbacks.clip._target_=methods.ClipWeights")
    assert max(weight.abs().max() for weight in run.weights().values()) == pytest.approx(0.1)


def test_a_callback_that_would_never_be_called_is_refused(cli):
    assert "on_train_epoch_end" in cli.refused("fit", SGD, "callbacks.old._target_=methods.FromLightning")


def test_several_validation_sets_are_logged_by_name_and_as_their_mean(cli):
    sets = "data.val={near:{_target_:methods.classes,size:9},far:{_target_:methods.classes,size:30,seed:3}}"
    run = cli.fit("run", SGD, sets, "train.monitor=val/far/accuracy runner.replicas=2")
    model, losses = trainer.load("run").model, []
    for name, (x, y) in {"near": methods.classes(9).tensors, "far": methods.classes(30, seed=3).tensors}.items():
        with torch.no_grad():
            losses.append(F.cross_entropy(model(x), y).item())
        assert (run.metrics[f"val/{name}/loss"], run.metrics[f"val/{name}/count"]) == pytest.approx(
            (losses[-1], len(x))
        )
    assert run.metrics["val/loss"] == pytest.approx(sum(losses) / 2)
    assert run.metrics["val/far/accuracy"] == max(row["val/far/accuracy"] for row in run.rows)


def test_a_profile_names_the_costly_operations_and_changes_nothing(cli):
    profiled = cli.fit("profiled", SGD, "train.profile=true")
    assert "aten::addmm" in cli.jobs[-1].out and "USDT" not in cli.jobs[-1].err
    assert json.loads((profiled.path / "profile.json").read_text())["traceEvents"]
    assert_equal_runs(profiled, cli.fit("plain", SGD))


def test_a_callbacks_first_rate_and_modes_stand_across_a_resume(cli):
    options = f"{SGD} {VAL} model.dropout=0.5 schedule=linear callbacks.one._target_=methods.Rearranging"
    whole = cli.assert_resumes_equal(options, stop_at=4)
    assert [row["lr"] for row in whole.rows] == pytest.approx([0.5 * (1 - step / 8) for step in range(8)])


def test_a_rate_given_on_resume_outranks_a_callbacks(cli):
    options = "model._target_=methods.Halves callbacks.thaw._target_=methods.ThawAndSlow train.stop_at=5"
    run = cli.fit("run", SGD, options)
    cli("resume run optim.lr=0.02")
    assert [row["lr"] for row in run.rows] == [0.1] * 3 + [0.05] * 2 + [0.02] * 3


@pytest.mark.parametrize("in_eval_mode", [False, True])
def test_a_part_that_a_callback_thaws_stays_in_train_mode_across_a_resume(cli, in_eval_mode):
    options = f"model._target_=methods.FrozenNorm model.in_eval_mode={in_eval_mode} train.stop_at=5"
    run = cli.fit("run", SGD, VAL, options, "callbacks.thaw._target_=methods.ThawingForAWhile")
    cli("resume run")
    model = methods.FrozenNorm(in_eval_mode=True)

    def thaw(step, optimizer):
        model.backbone.requires_grad_(2 <= step < 4).train(step >= 2)

    by_hand(model, methods.classes(), after_step=thaw)
    assert_trained_as(run, model)
    assert run.weights()["backbone.1.num_batches_tracked"] == 6


def test_the_end_is_called_again_on_resume_and_does_not_move_the_test_score(cli):
    options = f"{SGD} data.test._target_=methods.classes"
    run = cli.fit("run", options, "callbacks.last._target_=methods.Finishing")
    assert run.metrics == cli.fit("plain", options).metrics
    cli("resume run")
    assert run.rows[8:] == [{"step": 8, "train/ended": 2}]


def test_a_callback_may_not_log_into_the_loss(cli):
    job = cli("fit", SGD, "callbacks.last={_target_:methods.Finishing,logs:loss}", status=2)
    assert "logs its own loss" in job.err


def test_a_callback_may_replace_the_optimizers_state(cli):
    run, model = cli.fit("run", OWN, "optim=adam optim.lr=0.1 callbacks.one._target_=methods.Meddling"), methods.Net()
    by_hand(model, methods.classes(), optimizer=torch.optim.Adam(model.parameters(), 0.1), after_step=methods.meddle)
    assert_trained_as(run, model)
