"""A user's own losses, tasks, phases and metrics, beside a hand-written loop, however the batch is cut."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from hand_loop import CUTS, OWN, SGD, STEPS, VAL, VECTORS, assert_trained_as, by_hand
from harness import assert_close_runs
from project import methods
from torch import nn
from torch.nn import functional as F

import trainer

# For each `task.loss`: its data, and the same loss as a hand-written loop has it.
LOSSES = {
    "cross_entropy": ("classes", F.cross_entropy),
    "{_target_:torch.nn.CrossEntropyLoss,reduction:sum}": ("classes", methods.summed),
    "methods.summed": ("classes", methods.summed),
    "methods.class_weighted": ("classes", methods.class_weighted),
    "methods.per_sample": ("classes", F.cross_entropy),
    "methods.info_nce": ("vectors", methods.info_nce),
    "methods.mean_squared": ("vectors", F.mse_loss),
    "huber": ("vectors", F.huber_loss),
}
OPTIMIZERS = [
    ("SGD", {"lr": 0.02}),
    ("SGD", {"lr": 0.01, "momentum": 0.9, "nesterov": True}),
    ("Adam", {"lr": 0.01, "eps": 0.001}),
    ("RMSprop", {"lr": 0.005, "eps": 0.001}),
    ("Adagrad", {"lr": 0.05, "eps": 0.001}),
]


@pytest.mark.parametrize("seed", range(16))
def test_any_model_loss_optimizer_and_cut_trains_as_by_hand(cli, seed):
    draw = random.Random(seed)
    # A layer norm over only two values would blow up differences in rounding.
    sizes = {"hidden": [draw.randint(3, 10) for _ in range(draw.randint(0, 2))], "norm": draw.random() < 0.5}
    sizes["activation"] = draw.choice(["Tanh", "GELU", "SiLU"])
    loss, (data, reference) = list(LOSSES.items())[seed % len(LOSSES)]
    (optimizer, options), samples = draw.choice(OPTIMIZERS), draw.randint(9, 30)
    keys = [f"model.{name}={json.dumps(value, separators=',:')}" for name, value in sizes.items()]
    keys += [f"optim={optimizer.lower()}", *(f"optim.{name}={value}" for name, value in options.items())]
    keys += [f"runner.replicas={draw.choice([1, 1, 2, 3])}", f"train.micro_batch_size={draw.randint(1, 12)}"]
    keys += [f"data.train={{_target_:methods.{data},size:{samples}}}", f"train.stop_at={draw.randint(1, 7)}"]
    run = cli.fit("run", OWN, f"task.loss={loss} train.log_every=1", *keys)
    cli("resume run runner.replicas=1", f"train.micro_batch_size={draw.randint(2, 40)}")
    model = methods.Net(**sizes)
    stepping = getattr(torch.optim, optimizer)(model.parameters(), **options)
    losses = by_hand(model, getattr(methods, data)(samples), reference, optimizer=stepping)
    assert run.losses == pytest.approx(losses, rel=1e-4)
    assert_trained_as(run, model)


@pytest.mark.parametrize("cut", [*CUTS, "runner.replicas=2 runner.strategy=ddp"])
def test_each_named_term_is_divided_by_its_own_count(cli, cut):
    run = cli.fit("run", SGD, VAL, "task._target_=methods.TwoTerms train.monitor=first", cut)
    model, terms = methods.Net(), []

    def loss(output, target):
        terms.append([F.cross_entropy(output, target), output[target == 0].square().sum(1).mean(), output.mean()])
        return terms[-1][0] + terms[-1][1]

    losses = by_hand(model, methods.classes(), loss)
    x, y = methods.classes(13, seed=5).tensors
    assert (run.losses, run.rows[-1]["val/loss"]) == (pytest.approx(losses), pytest.approx(loss(model(x), y).item()))
    logged = [[row[f"train/{name}"] for name in ("labels", "first", "mean_score")] for row in run.rows]
    logged.append([run.rows[-1][f"val/{name}"] for name in ("labels", "first", "mean_score")])
    torch.testing.assert_close(torch.tensor(logged), torch.stack(list(map(torch.stack, terms))))
    assert_trained_as(run, model)


@pytest.mark.parametrize("cut", CUTS[::2])
def test_a_term_may_come_and_go_and_take_gradients_in_validation(cli, cut):
    run = cli.fit("run", SGD, VAL, "task._target_=methods.Occasional train.monitor=penalty", cut)
    model, (x, _) = methods.Net(), methods.classes().tensors
    steps = iter(range(STEPS))

    def loss(output, target):
        step = next(steps)
        (slopes,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        return F.cross_entropy(output, target) * (1 - step / STEPS) + step % 2 * slopes.square().sum(1).mean()

    assert run.losses == pytest.approx(by_hand(model, methods.classes(), loss), rel=1e-5)
    assert ["train/penalty" in row for row in run.rows] == [False, True] * 4 and run.metrics["val/penalty"] > 0
    assert_trained_as(run, model)


@pytest.mark.parametrize("cut", CUTS[::2])
def test_a_losss_parameter_is_trained_saved_and_restored(cli, cut):
    run = cli.fit("run", SGD, VAL, "task.loss._target_=methods.Tempered train.stop_at=4", cut)
    cli("resume run")
    model, loss = methods.Net(), methods.Tempered()
    by_hand(model, methods.classes(), loss, also=loss.parameters())
    assert_trained_as(run, model)
    cli("eval run checkpoint=last out=scores.json")
    x, y = methods.classes(13, seed=5).tensors
    assert json.loads(Path("scores.json").read_text())["val/loss"] == pytest.approx(loss(model(x), y).item(), rel=1e-5)


def test_a_task_owns_modules_and_keeps_the_attributes_that_it_sets(cli):
    run = cli.fit("run", SGD, "task._target_=methods.WithHead runner.replicas=2")
    model, task = methods.Net(), methods.WithHead()
    by_hand(model, methods.classes(), lambda output, y: F.cross_entropy(task.head(output), y), also=task.parameters())
    assert_trained_as(run, model)
    assert_trained_as(run, task, part="task_tensors")
    x = methods.noise(5, 4)
    torch.testing.assert_close(trainer.load("run").predict(x), task.head(model(x)).detach())


def test_a_losss_running_statistic_follows_the_training_steps_alone(cli):
    options = f"{SGD} {VAL} task.loss._target_=methods.Normalised train.eval_every=8"
    plain, changed = cli.fit("plain", options), cli.fit("changed", options, "train.eval_every=1 train.stop_at=4")
    cli("resume changed")
    torch.testing.assert_close(plain.weights(), changed.weights(), rtol=0, atol=0)


def test_a_tasks_own_state_resumes_on_each_replica_and_comes_back_with_the_model(cli):
    options = f"{SGD} {VECTORS} task._target_=methods.Centred task.whole_batch=false runner.replicas=2"
    cli.assert_resumes_equal(options, stop_at=4)
    opened, x = trainer.load("whole"), methods.noise(3, 4)
    assert opened.task.centre > 0.5
    torch.testing.assert_close(opened.predict(x), opened(x) + opened.task.centre)


@pytest.mark.parametrize("cut", [*CUTS, "runner.replicas=2"])
def test_a_whole_batch_loss_sees_every_sample_while_the_model_sees_few(cli, cut):
    options = "model._target_=methods.Scaled task._target_=methods.Clip data.val={_target_:methods.vectors,seed:7}"
    run = cli.fit("run", SGD, VECTORS, options, cut, env={"MOST_ROWS": "5" if "micro" in cut else "22"})
    model, task = methods.Scaled(), methods.Clip()

    def loss(output, target):
        return task.loss(output, trainer.Batch(None, target, len(target)))

    assert run.losses == pytest.approx(by_hand(model, methods.vectors(), loss, also=task.parameters()), rel=1e-5)
    assert_trained_as(run, model)
    assert_trained_as(run, task, part="task_tensors")
    x, y = methods.vectors(seed=7).tensors
    assert run.rows[-1]["val/loss"] == pytest.approx(loss(model(x), y).item(), rel=1e-5)


def test_both_passes_of_a_whole_batch_loss_draw_the_same_dropout(cli):
    """With any other draws, the gradient would not be that of the logged loss."""
    options = f"{SGD} {VECTORS} model.dropout=0.5 train.micro_batch_size=5 task.loss=methods.mean_squared"
    assert_close_runs(cli.fit("once", options), cli.fit("twice", options, "task.whole_batch=true"))


@pytest.mark.parametrize("jitter", [0, 0.1])
def test_a_coupled_compute_loss_trains_whole_and_is_refused_when_cut(cli, jitter):
    options = f"{SGD} {VECTORS} task._target_=methods.CoupledInOne task.jitter={jitter}"
    assert "task.whole_batch=false" in cli.refused("fit", options, "train.micro_batch_size=4")
    if not jitter:
        losses = by_hand(methods.Net(), methods.vectors(), methods.info_nce)
        assert cli.fit("run", options).losses == pytest.approx(losses, rel=1e-5)


PHASES = "model._target_=methods.Halves task._target_=methods.Alternating "
PHASES += (
    "optim.phases={head:{match:head,repeat:2,_target_:torch.optim.Adam,eps:0.001},body:{match:backbone.*,lr:0.05}}"
)


@pytest.mark.parametrize("cut", CUTS)
def test_phases_take_turns_with_their_own_optimizers(cli, cut):
    run = cli.fit("run", SGD, VAL, PHASES, cut, "train.stop_at=3 train.eval_every=8")
    cli("resume run")
    model, (x, y) = methods.Halves(), methods.classes().tensors
    head = torch.optim.Adam(model.head.parameters(), 0.1, eps=0.001)
    body = torch.optim.SGD(model.backbone.parameters(), 0.05)
    for _ in range(STEPS):
        for optimizer in (head, head, body):
            model.zero_grad()
            size = model.backbone(x).square().mean()
            (F.cross_entropy(model(x), y) + size * (optimizer is body)).backward()
            optimizer.step()
    assert_trained_as(run, model)
    assert run.rows[-1]["train/body/size"] == pytest.approx(size.item(), rel=1e-4)
    assert {"train/head/loss", "train/body/loss", "train/body/grad_norm", "val/body/labels"} < run.rows[-1].keys()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_phases_in_sixteen_bits_resume_equal_with_their_loss_in_fp32(cli, precision):
    options = f"{SGD} {PHASES} runner.precision={precision}"
    whole = cli.assert_resumes_equal(options, stop_at=3)
    assert set(Path("dtypes.txt").read_text().split()) == {"torch.float32"}
    exact = cli.fit("fp32", options, "runner.precision=fp32").losses[0]
    assert whole.losses[0] == pytest.approx(exact, rel=0.05) and whole.losses[0] != exact


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("optim.phases={one:{match:head}}", "no phase would train backbone.weight"),
        ("optim.phases={one:{match:[head,backbone],repaet:2}}", "Did you mean optim.phases.one.repeat?"),
        ("optim.phases={one:{lr:0.1}}", "optim.phases.one.match"),
    ],
)
def test_phases_that_cannot_be_meant_are_refused(cli, keys, cause):
    assert cause in cli.refused("fit", SGD, "model._target_=methods.Halves", keys)


@pytest.mark.parametrize(
    ("keys", "size", "is_slow"),
    [
        ("task.loss=cross_entropy", 0, False),
        ("task.loss=methods.per_sample", 0, False),
        ("task._target_=methods.TwoMeans", 1, True),
    ],
)
def test_weights_give_the_weighted_mean_under_any_loss(cli, keys, size, is_slow):
    (x, y), weights = methods.classes().tensors, methods.noise(22).abs().round()  # some alike, some zero
    np.savez("weighted.npz", x=x, y=y, w=weights)
    data = "data=arrays data.path=weighted.npz data.weights=w data.val_fraction=0 data.test_fraction=0"
    options = f"model._target_=methods.Net optim=sgd optim.lr=0.1 train.steps={STEPS} {keys}"
    run, model = cli.fit("run", data, options, CUTS[1]), methods.Net()
    assert ("each distinct weight" in cli.jobs[-1].out) == is_slow

    def loss(output, target):
        return (methods.per_sample(output, target) + size * output.square().mean(1)) @ weights / weights.sum()

    by_hand(model, methods.classes(), loss)
    assert_trained_as(run, model)


def test_the_class_axis_stays_put_when_a_length_equals_the_number_of_classes(cli):
    data = "data.train={_target_:methods.sequences,lengths:[6,7]} data.val={_target_:methods.sequences,lengths:[3]}"
    run = cli.fit("run", SGD, data, "model._target_=methods.Tagger optim.lr=2")
    x, y = map(torch.stack, zip(*methods.sequences([3]), strict=True))
    opened = trainer.load("run", checkpoint="last")
    predicted = opened.model(x).argmax(1)
    assert run.rows[-1]["val/accuracy"] == pytest.approx((predicted == y).float().mean().item())
    assert opened.task.predict(opened.model(x))["prediction"] == predicted.tolist()


def test_a_built_in_metric_under_an_own_task_never_broadcasts(cli):
    options = f"{SGD} {VECTORS} data.val._target_=methods.vectors task.metrics=[mse]"
    run, (x, y) = cli.fit("run", options, "task._target_=methods.FirstColumn"), methods.vectors().tensors
    assert run.metrics["val/mse"] == pytest.approx(nn.MSELoss()(trainer.load("run")(x)[:, 0], y[:, 0]).item())
    assert "Define compared" in cli.refused("fit", options, "model._target_=methods.Scaled task._target_=methods.Clip")


def test_metric_objects_are_updated_batch_by_batch_and_count_each_sample_once(cli):
    metrics = "task.metrics=[accuracy,methods.Hits,{_target_:torchmetrics.classification.MulticlassStatScores,"
    metrics += "num_classes:3,average:micro}]"
    run = cli.fit("run", SGD, "data.val={_target_:methods.classes,size:700} train.steps=1 runner.replicas=2", metrics)
    assert run.metrics["val/hits"] == pytest.approx(run.metrics["val/accuracy"])
    assert max(map(int, Path("updates.txt").read_text().split())) == 128
    # The mean of the true and false positives and negatives, which add up to three for each sample, and the support.
    assert run.metrics["val/multiclass_stat_scores"] == pytest.approx(4 * 700 / 5)


def test_a_batch_that_only_its_collate_function_can_cut_trains_on_replicas(cli):
    options = "data.train._target_=methods.graphs data.collate=methods.join_graphs model._target_=methods.Pooling"
    run = cli.fit("run", SGD, options, "task.loss=methods.per_sample runner.replicas=2")
    model, (inputs, labels) = methods.Pooling(), methods.join_graphs(methods.graphs())
    assert run.losses[0] == pytest.approx(F.cross_entropy(model(*inputs), labels).item())


def test_rounding_to_sixteen_bits_is_not_taken_for_coupling(cli):
    cli("check", SGD, PHASES, "runner.precision=bf16 train.micro_batch_size=4")
    assert "whole step" not in cli.jobs[-1].out


def test_a_task_may_hold_a_teacher_and_the_model_whose_output_differs_in_training(cli):
    options = "model._target_=methods.WithAuxiliary task._target_=methods.Taught train.micro_batch_size=8"
    run = cli.fit("run", SGD, VAL, options, "train.stop_at=3")
    cli("resume run")
    model, teacher, (x, _) = methods.WithAuxiliary(), methods.Taught().teacher, methods.classes().tensors
    by_hand(model, methods.classes(), lambda out, _: F.mse_loss(sum(out), teacher(x)) + model[0].weight.square().mean())
    assert_trained_as(run, model)


def test_a_loss_may_differentiate_the_output_by_the_input(cli):
    options = f"{SGD} {VAL} task._target_=methods.Physics"
    assert_close_runs(cli.fit("whole", options), cli.fit("cut", options, "train.micro_batch_size=8"))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_phase_may_need_anothers_graph_or_begin_late(cli, precision):
    run = cli.fit("run", SGD, PHASES, f"task._target_=methods.Penalised runner.precision={precision}")
    assert [row["train/body/loss"] > 0 for row in run.rows] == [False] * 3 + [True] * 5
    assert run.rows[-1]["train/head/loss"] < run.rows[0]["train/head/loss"]


def test_a_collective_in_a_loss_does_not_wait_for_a_replica_without_samples(cli):
    options = f"{SGD} task._target_=methods.Collective data.batch_size=21"
    assert_close_runs(cli.fit("one", options), cli.fit("two", options, "runner.replicas=2"))


def test_a_coupled_term_with_a_warm_up_is_found_and_its_logs_are_kept(cli):
    options = f"{SGD} {VECTORS} data.val._target_=methods.vectors task._target_=methods.Ramped"
    run, model, (x, y) = cli.fit("run", options, CUTS[2]), methods.Net(), methods.vectors().tensors
    steps = iter(range(STEPS))

    def loss(output, target):
        return F.mse_loss(output, target) + next(steps) / STEPS * methods.info_nce(output, target)

    assert run.losses == pytest.approx(by_hand(model, methods.vectors(), loss), rel=1e-5)
    for row in run.rows:
        logged = row["train/first_input"], row["train/first_target"]
        assert logged == pytest.approx((x[:, 0].mean().item(), y[:, 0].mean().item()), abs=1e-6)
    cli("eval run out=scores.json")  # which needs the run's length
    assert json.loads(Path("scores.json").read_text())["val/loss"] == pytest.approx(run.metrics["val/loss"])


def test_a_number_may_not_be_logged_under_a_terms_name(cli):
    assert "logs its own size" in cli.refused("check", SGD, "task._target_=methods.TwoMeans task.logs=size")


def test_a_task_copies_the_starting_weights_and_resumes_with_its_extra_state(cli):
    torch.save({name: 2 * tensor for name, tensor in methods.Net().state_dict().items()}, "start.pt")
    run = cli.assert_resumes_equal(SGD, "task._target_=methods.Anchored model.weights=start.pt", stop_at=3)
    assert run.rows[0]["train/drift"] == 0 and run.rows[1]["train/drift"] > 0
    assert "51 frozen parameters, in eval mode" in cli.jobs[-1].out


def test_metrics_of_one_name_are_all_kept(cli):
    metrics = "task.metrics=[{_target_:methods.Accuracy,k:1},{_target_:methods.Accuracy,k:3},accuracy]"
    scores = cli.fit("run", SGD, VAL, "train.steps=1", metrics).metrics
    assert scores["val/accuracy_2"] == pytest.approx(scores["val/accuracy"])
    assert scores["val/accuracy"] < scores["val/accuracy_3"] == 1


def test_a_replica_that_runs_out_of_memory_after_a_gather_ends_the_run(cli):
    options = "model._target_=methods.ShortOfMemory task.loss=methods.info_nce train.micro_batch_size=auto"
    job = cli("fit", SGD, VECTORS, options, "runner.replicas=2", status=1)
    assert "Give train.micro_batch_size a number" in job.err
