"""Guarantees P1 to P4 and R1 under ddp and fsdp, and `runner.recompute`, in real processes over gloo."""

import resource
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from harness import Run, assert_close_runs, assert_equal_runs
from project import blocks

from trainer.shards import LazyTensor
from trainer.store import tensor_files

# 200 samples in batches of 66 leave a last batch of 2, so a third replica gets none.
STACK = "config=blobs.yaml model._target_=blocks.Stack data.batch_size=66 train.epochs=2 optim.weight_decay=0.5"
TWO_TERMS = "task._target_=blocks.TwoTerms model.out_features=3"
PHASES = ["optim.phases={body:{match:[stem,blocks]},rest:{match:[head,never,rarely,temperature],repeat:2}}"]


def fit_on(cli, strategy, replicas, *work):
    run = cli.fit(strategy, *work, f"runner.strategy={strategy} runner.replicas={replicas}")
    assert run.result["hardware"]["strategy"] == strategy
    return run


def assert_close_but_for_passes(first, second):
    """`Stack.passes` counts micro-batches."""
    weights = [{name: tensor for name, tensor in run.weights().items() if name != "passes"} for run in (first, second)]
    torch.testing.assert_close(*weights, rtol=1e-3, atol=2e-5)
    torch.testing.assert_close((first.rows, first.metrics), (second.rows, second.metrics), rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize(
    ("work", "replicas"),
    [
        # Shares of 17, 17, 16 and 16 take unequal numbers of passes.
        ([STACK, "train.clip_norm=0.5 train.ema=0.8 train.micro_batch_size=8"], 4),
        ([STACK, TWO_TERMS, "runner.precision=fp64 runner.recompute=auto optim=sgd optim.momentum=0.9"], 3),
        ([STACK, PHASES, "model.habit=peeks train.epochs=1"], 3),
        ([STACK, "optim.freeze=[stem] callbacks=[{_target_:blocks.Sampler}] model.habit=routes"], 2),
        (["config=own.yaml model._target_=nets.Tagger data.train._target_=sets.Sentences data.val_fraction=0.06"], 2),
    ],
    ids=["clipped_and_averaged", "own_task", "phases", "callback_and_routing", "tokens"],
)
def test_each_strategy_is_close_to_one_replica(cli, work, replicas):
    one = cli.fit("one", *work)
    for strategy in ("ddp", "fsdp"):
        assert_close_but_for_passes(one, fit_on(cli, strategy, replicas, *work))


def test_fsdp_takes_a_block_whose_output_is_changed_in_place(cli):
    work = "config=blobs.yaml model._target_=blocks.in_place train.steps=5"
    assert_close_runs(cli.fit("one", work), fit_on(cli, "fsdp", 2, work))


def test_under_fsdp_an_overflow_in_fp16_skips_the_step_on_every_replica(cli):
    np.savez("skewed.npz", x=np.ones((40, 8), np.float32), y=np.tile(np.float32([0, 0, 0, 9]), (40, 1)))
    work = "data.path=skewed.npz model._target_=blocks.in_place task._target_=blocks.Squared model.out_features=4"
    work += " runner.precision=fp16 optim=sgd optim.lr=0.01 train.steps=8 train.log_every=1 data.batch_size=2"
    whole, sharded = (fit_on(cli, strategy, 2, work) for strategy in ("allreduce", "fsdp"))
    assert sharded.losses[0] == sharded.losses[1] > sharded.losses[-1]
    assert_close_runs(whole, sharded)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_resumed_run_is_equal(cli, strategy):
    work = f"{STACK} model.norm=true model.dropout=0.2 train.ema=0.9 train.clip_norm=1 runner.precision=bf16"
    work += (
        " train.eval_every=1 train.monitor_mode=max"  # so that the best checkpoint, which is tested, is not the last
    )
    paused = cli.fit("paused", work, f"runner.strategy={strategy} runner.replicas=3 train.stop_at=3")
    cli("resume paused")
    assert_equal_runs(fit_on(cli, strategy, 3, work), paused)
    assert paused.result["best_step"] < paused.result["steps"]


def test_a_checkpoint_moves_between_strategies_and_counts_and_opens_on_one_cpu(cli):
    work = f"{STACK} train.ema=0.8"
    moved = cli.fit("moved", work, "runner.strategy=fsdp runner.replicas=2 train.stop_at=2")
    blocks.Stack(8, 3).load_state_dict(moved.weights())
    cli("resume moved runner.strategy=ddp train.stop_at=3")
    cli("resume moved runner.strategy=auto runner.replicas=1 train.stop_at=5")
    cli("resume moved runner.strategy=fsdp runner.replicas=3")
    assert_close_runs(cli.fit("one", work), moved)
    cli("predict moved blobs.npz out=out.csv")
    assert len(Path("out.csv").read_text().splitlines()) == 251


def test_under_fsdp_one_replica_may_run_out_of_memory_in_evaluation(cli):
    run = fit_on(cli, "fsdp", 2, STACK, "train.epochs=1 model.habit=runs_short")
    assert_close_runs(cli.fit("one", STACK, "train.epochs=1"), run)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_an_error_on_one_replica_ends_all_with_one_message(cli, strategy):
    work = f"config=blobs.yaml model._target_=nets.Troubled runner.strategy={strategy} runner.replicas=2"
    job = cli("fit run.dir=run", work, env={"TROUBLE": "raise 17 1"}, status=1)
    assert "trouble in forward" in job.err and job.err.count("Failed") == 1 and job.family() == []


def test_fsdp_stops_where_replicas_part_ways(cli):
    work = f"{STACK} data.batch_size=8 model.habit=strays runner.strategy=fsdp runner.replicas=2"
    job = cli("fit run.dir=run", work, status=1)
    assert "came to blocks.1 while another came to blocks.2" in job.err and job.family() == []
    cli("resume run runner.strategy=ddp")


def forbid_large_files():
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


def test_a_sharded_save_that_fails_ends_all(cli):
    work = "config=blobs.yaml model.hidden=1000 train.steps=1 runner.strategy=fsdp runner.replicas=2"
    job = cli("fit run.dir=run", work, prepare=forbid_large_files, status=1)
    assert "step-00000001" in job.err and "Traceback" not in job.err and job.family() == []


@pytest.mark.parametrize(
    ("option", "reason"),
    [
        ("optim=muon", "Muon does not update each weight on its own"),
        ("optim=lbfgs", "LBFGS does not update each weight on its own"),
        ("task.whole_batch=true", "couples"),
        ("model.habit=clamps", "changes head.weight"),
        ("train.micro_batch_size=auto", "start a step again"),
        ("runner.precision=fp16", "temperature has no dimension"),
    ],
)
def test_fsdp_refuses_what_it_would_get_wrong(cli, option, reason):
    work = "config=blobs.yaml model._target_=blocks.Stack runner.strategy=fsdp runner.replicas=2"
    assert reason in cli.refused("check", work, option)


@pytest.mark.parametrize("option", ["task.whole_batch=true", "model.habit=checkpoints"])
def test_ddp_gives_way_to_one_message_where_it_cannot_overlap(cli, option):
    job = cli("fit run.dir=run runner.strategy=ddp runner.replicas=2", STACK, option)
    assert "ddp cannot overlap" in job.out + job.err and Run("run").result["hardware"]["strategy"] == "allreduce"
    assert_close_runs(cli.fit("one", STACK, option), Run("run"))


def shrink_memory():
    from trainer.runner.strategies import auto

    auto.available_memory = lambda: 4000


def test_auto_shards_what_would_not_fit_and_says_why(cli):
    def choice(*options, **how):
        job = cli("check", STACK, "runner.replicas=2", *options, **how)
        return " ".join((job.out + job.err).split())

    assert "runner.strategy is allreduce, since CPUs" in choice()
    assert "cannot be sharded, since Muon" in choice("optim=muon", prepare=shrink_memory)
    job = cli("fit run.dir=run runner.replicas=2 train.stop_at=2", STACK, prepare=shrink_memory)
    assert "runner.strategy is fsdp, since weights" in job.out + job.err
    cli("resume run")
    assert Run("run").result["hardware"]["strategy"] == "fsdp"


@pytest.mark.parametrize(("modules", "repeats"), [("auto", 3), ("[blocks.1*,head]", 1)])
def test_recomputing_is_equal_to_keeping(cli, modules, repeats):
    work = f"{STACK} model.norm=true model.dropout=0.3 runner.precision=bf16"
    kept = cli.fit("kept", work, env={"CALLS": "kept.txt"})
    assert_equal_runs(kept, cli.fit("again", work, [f"runner.recompute={modules}"], env={"CALLS": "again.txt"}))
    backward_passes = kept.result["steps"] + 1  # with that of the dry run
    assert Path("again.txt").stat().st_size - Path("kept.txt").stat().st_size == repeats * backward_passes


def test_recompute_names_the_modules_when_it_finds_none(cli):
    assert "blocks.0" in cli.refused("check", STACK, "runner.recompute=[layers.*]")
    assert "body" in cli.refused("check config=blobs.yaml runner.recompute=auto")


def test_a_file_written_a_tensor_at_a_time_is_one_that_the_library_reads(tmp_path):
    kinds = (torch.bool, torch.float64, torch.bfloat16, torch.int64, torch.float32)
    tensors = {str(dtype): torch.arange(15).view(3, 5).to(dtype).T for dtype in kinds}
    tensors |= {"scalar": torch.tensor(3), "empty": torch.zeros(0, 2), "größe": torch.rand(3)}
    lazy = LazyTensor(torch.Size([3]), torch.float32, lambda: tensors["größe"])
    tensor_files.write(tmp_path / "file", tensors | {"größe": lazy})
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "file"), tensors, rtol=0, atol=0)
