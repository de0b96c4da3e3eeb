"""The door that old formats come through. test_stored.py shows that whole runs open and resume."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import yaml
from harness import ROOT, Run
from stored.make import COMMON, RUNS

from trainer.config.component import Component
from trainer.config.imports import is_stock, locate
from trainer.config.options import class_path, our_classes
from trainer.store import migrate, trust
from trainer.store.folder import FORMAT, RunFolder

STORED = ROOT / "tests/stored"
STEP_LR = {"_target_": "torch.optim.lr_scheduler.StepLR", "step_size": 2, "gamma": 0.5}


def unpack(version):
    with tarfile.open(STORED / f"format-{version}.tar.gz") as archive:
        archive.extractall(filter="data")


def edit_config(folder, **sections):
    file = Path(folder, "config.yaml")
    file.write_text(yaml.safe_dump(yaml.safe_load(file.read_text()) | sections))
    return file


def test_every_format_has_an_archive():
    assert [version for version in range(1, FORMAT + 1) if not (STORED / f"format-{version}.tar.gz").exists()] == []


def test_a_stored_config_names_options_and_no_module_of_ours(cli):
    text = (cli.fit("run", "config=blobs.yaml model=mlp train.steps=2").path / "config.yaml").read_text()
    assert "_target_: model/mlp" in text and "_target_: data/arrays" in text and "trainer." not in text
    cli("resume run model._target_=trainer.models.mlp.Mlp")


def test_every_option_and_every_path_that_a_release_wrote_names_a_stock_class():
    former = "arrays.Arrays custom.Custom images.Images mnist.Mnist series.Series table.source.Table text.Text".split()
    names = [*our_classes(), *(f"trainer.data.{name}" for name in former), "trainer.training.distillation.Distillation"]
    for name in names:
        component = Component(class_path(name))
        assert isinstance(locate(component), type) and is_stock(component)
    for name in ("trainer.inference.predictor.Predictor", "trainer.data.source.Source", "trainer.models.mlp.nn.Linear"):
        assert not is_stock(Component(name))


def test_an_old_config_trains_afresh(cli):
    unpack(2)
    run = cli.fit("again", "config=runs/table/config.yaml data.path=people.csv train.steps=2")
    assert "_target_: data/table" in (run.path / "config.yaml").read_text()


def test_the_signature_of_an_old_run_still_vouches_for_its_own_code(cli):
    unpack(2)
    Path("rates.py").write_text("def flat(step, total):\n    return 1.0\n")
    file = edit_config("runs/table", schedule={"_target_": "rates.flat"}, run={"code": [str(Path.cwd())]})
    assert "trust=true" in cli.refused("predict runs/table people.csv")
    run = Run("runs/table")
    (run.path / "run.json").write_text(json.dumps(run.record | {"signatures": [trust.sign(file.read_text())]}))
    cli("predict runs/table people.csv")


def test_a_kill_while_an_old_run_is_rewritten_leaves_each_file_in_its_own_format(cli):
    unpack(1)
    old = edit_config("runs/table", schedule=STEP_LR).read_text()
    folder = RunFolder(Path("runs/table"))
    encoder, old_record = folder.encoder(), folder.preprocessing_file.read_text()
    folder.write(folder.saved_config(), folder.record(), encoder)
    assert folder.record().format == FORMAT and folder.encoder().to_json() == encoder.to_json()
    folder.config_file.write_text(old)
    folder.preprocessing_file.write_text(old_record)
    assert folder.saved_config().schedule.interval == "step" and folder.encoder().to_json() == encoder.to_json()


@pytest.mark.parametrize(("monitor", "mode"), [("val/loss", "min"), ("val/accuracy", None)])
def test_a_plateau_of_format_1_keeps_its_mode_only_if_that_agrees_with_the_monitor(monitor, mode):
    schedule = {"_target_": "torch.optim.lr_scheduler.ReduceLROnPlateau", "mode": "min"}
    stored = migrate.config({"schedule": schedule, "train": {"monitor": monitor}}, 1)
    assert stored.get("schedule.mode") == mode and bool(stored.notices) == (mode is None)


def test_the_command_that_began_an_old_run_resumes_it(cli):
    unpack(2)
    cli(
        "fit", RUNS["table"][1], "data.path=people.csv", COMMON, "train.stop_at=null run.dir=runs/table run.resume=true"
    )
    assert Run("runs/table").result["status"] == "finished"
    assert RunFolder(Path("runs/table")).saved_config().data.split_by_class_names


def test_an_old_sweep_refuses_other_data(cli):
    unpack(2)
    x, y = np.load("blobs.npz").values()
    np.savez("blobs.npz", x=-x, y=y)
    assert "other data" in cli.refused("resume runs/sweep trust=true")


@pytest.mark.parametrize(
    ("values", "announced"),
    [
        ({"data": {"_target_": "trainer.data.custom.Custom"}}, "generator"),
        ({"model": {"_target_": "nets.Mlp"}}, "eval mode"),
        ({"task": {"_target_": "trainer.tasks.auto.Auto", "loss": "nets.mean_loss"}}, "whole step"),
    ],
)
def test_an_old_run_with_code_of_its_own_is_told_of_the_fixes_that_may_change_it(values, announced):
    assert [announced in notice for notice in migrate.config(values, 2).notices] == [True]
    assert migrate.config({"model": {"_target_": "trainer.models.mlp.Mlp"}}, 2).notices == []
