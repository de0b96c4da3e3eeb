"""Composition, and guarantees C1 to C5."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from harness import assert_equal_runs
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf
from project import nets

import trainer
from trainer.config import overrides
from trainer.config.compose import compose
from trainer.config.validate import validate
from trainer.data.sources.chat import Chat
from trainer.errors import Refused


def composed(*arguments):
    draft = compose([overrides.parse(argument) for argument in arguments])
    return validate(draft.resolved(), draft.origins)


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("train.epoch=3", ["train.epoch", "command line", "train.epochs?"]),
        ("+train.epoch=3", ["train.epochs?"]),
        ("epochs=3", ["train.epochs?"]),
        ("trian.epochs=3", ["trian", "train?"]),
        ("train.epochs=many", ["train.epochs", "whole number", "'many'"]),
        ("train.epochs=2.5", ["whole number"]),
        ("train.epochs=0", ["at least 1"]),
        ("train.epochs=3 train.steps=5", ["both set"]),
        ("train=3", ["train", "keys and values"]),
        ("runner.precision=fp23", ["fp32?"]),
        ("runner.device=gpu", ["runner.device", "cuda"]),
        ("optim=adamx", ["adamax?"]),
        ("optim.lrr=1", ["optim.lrr", "optim.lr?"]),
        ("optim.lr=fast", ["optim.lr", "a number"]),
        ("optim.lr=-1", ["optim.lr", "learning rate"]),
        ("optim.betas=[0.9]", ["optim.betas", "list of 2"]),
        ("optim=sgd optim.betas=[0.9,0.99]", ["optim.betas", "SGD"]),
        ("optim.lr=1,2", ["trainer sweep"]),
        ("optim.lr=???", ["optim.lr", "needs a value"]),
        ("optim.lr=${nowhere}", ["optim.lr", "nowhere"]),
        ("data.batch_sze=4", ["data.batch_size?"]),
        ("data.path=blob.npz", ["data.path", "blobs.npz?"]),
        ("data.path=null", ["data.path needs a value"]),
        ("model.hiden=3", ["model.hidden?"]),
        ("model.hidden=wide", ["model.hidden", "number"]),
        ("model._target_=nets.Mpl", ["model._target_", "Mlp?"]),
        ("model._target_=nest.Mlp", ["no module nest"]),
        ("model._target_=nets.Ending", ["model.ending"]),
        ("model._target_=builtins.dict", ["nn.Module", "dict"]),
        ("task.loss=cross_entrpy", ["CrossEntropyLoss?"]),
        ("task.metrics=[acuracy]", ["accuracy?"]),
        ("train.monitor=val/acc", ["val/accuracy?"]),
        ("train.monitor=test/loss", ["train.monitor", "validation"]),
        ("task.metrics=[nets.top2] train.monitor=top2", ["monitor_mode"]),
        ("train.patience=2 data.val_fraction=0", ["train.patience", "validation"]),
        ("config=mnsit", ["config=mnist?"]),
        ("--epochs", ["key=value"]),
        ("blobs.npz", ["data.path=blobs.npz?"]),
        ("mnist", ["config=mnist?"]),
        ("trainer.max_epochs=3", ["train.epochs?"]),
        ("train.time_limit=1-12:00", ["a duration"]),
    ],
)
def test_a_wrong_key_or_value_is_refused_and_writes_nothing(cli, argument, expected):
    message = cli.refused("fit config=blobs.yaml", argument)
    assert [part for part in expected if part not in message] == [], message
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("defaults: [blobs]\ntrain:\n  epocs: 1\n", "train.epocs (bad.yaml, line 3)"),
        ("defaults: [blobs]\noptim:\n  lr: 1\n  momentum: 1\n", "optim.momentum (bad.yaml, line 4)"),
        ("defaults:\n  - optim: sdg\n", "(bad.yaml, line 2)"),
        ("defaults: [bad]\n", "includes itself"),
        ("train: [1\nseed: 2", "line 2"),
        ("seed: 1\nseed: 2", "duplicate key"),
        ("- 1", "keys and values"),
        ("a: " + "[" * 5000, "limit"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)), "limits"),
    ],
    ids=range(9),
)
def test_a_wrong_file_is_refused_with_the_place(cli, text, expected):
    Path("bad.yaml").write_text(text)
    assert expected in cli.refused("fit config=bad.yaml")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("model.in_features=7", ["body.0", "in_features=7", "[5, 8]"]),
        ("model.out_features=2", ["[5, 2]", "[5, 3]"]),
        ("model.out_features=4", ["[5, 4]", "[5, 3]"]),
        ("model=cnn", ["images", "features=8"]),
        ("data.path=line.npz", ["whole numbers", "task=regression"]),
        ("data.path=line.npz task=regression model.out_features=2", ["[5, 2]", "[5]"]),
        ("data.path=line.npz task=regression task.loss=cross_entropy", ["class labels"]),
        ("model._target_=nets.Ending model.ending=softmax", ["ends in a softmax"]),
        ("model._target_=nets.Ending model.ending=dict", ["task.output", "logits"]),
        ("task.loss=nll", ["log-softmax"]),
        ("data.path=two.npz model._target_=nets.Ending model.ending=sigmoid task.loss=bce_with_logits", ["sigmoid"]),
        ("data.test_path=narrow.npz", ["narrow.npz", "[7]", "[8]"]),
    ],
)
def test_a_model_or_loss_that_does_not_fit_is_refused(cli, options, expected):
    x, y = np.load("blobs.npz").values()
    np.savez("two.npz", x=x, y=y % 2)
    np.savez("narrow.npz", x=x[:, :7], y=y)
    message = cli.refused("fit config=blobs.yaml", options)
    assert [part for part in expected if part not in message] == [], message
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "options",
    [
        "model.ending=log_softmax task.loss=nll",
        "model.ending=dict task.output=logits",
        "model.ending=sigmoid task.loss=bce",
        "model.ending=squeeze data.batch_size=199",
        "model.ending=squeeze task.loss=BCEWithLogitsLoss",
    ],
)
def test_other_sound_endings_train(cli, options):
    x, y = np.load("blobs.npz").values()
    np.savez("blobs.npz", x=x, y=y == 0)
    run = cli.fit("run", "config=blobs.yaml model._target_=nets.Ending train.steps=60 data.val_path=blobs.npz", options)
    assert run.metrics["val/auroc"] > 0.85 and run.metrics["val/accuracy"] > 0.75


def test_the_trial_batch_leaves_no_trace(cli):
    run = cli.fit("run", "config=blobs.yaml model.norm=true optim=sgd optim.lr=0 train.steps=1")
    torch.manual_seed(0)
    assert torch.equal(run.weights()["head.weight"], nets.Mlp(8, 3, norm=True).head.weight)
    assert run.weights()["body.1.num_batches_tracked"] == 1


@pytest.mark.parametrize(
    ("options", "line"),
    [
        ("model._target_=nets.Ending model.ending=bug", "1 / 0"),
        ("model._target_=nets.Troubled", 'raise KeyError("trouble in forward")'),
        ("model._target_=broken.Net", "import not_installed"),
    ],
)
def test_an_error_in_the_users_code_shows_their_frames_only(cli, options, line):
    Path("broken.py").write_text("import not_installed\n")
    message = cli("fit config=blobs.yaml", options, status=1, env={"TROUBLE": "raise 7"}).err
    assert line in message and "site-packages" not in message and "/trainer/" not in message


def test_numbers_are_numbers(cli):
    Path("c.yaml").write_text("optim:\n  lr: 1e-3\n  eps: 1E-8\ntrain:\n  steps: 2e2\nseed: 7\n")
    assert composed("config=c.yaml").optim.component.args == {"lr": 0.001, "eps": 1e-8}
    config = composed("config=c.yaml", "train.steps=1e4", "seed=0", "train.time_limit=1h30m")
    assert (config.train.steps, type(config.train.steps), config.seed) == (10_000, int, 0)
    assert config.train.time_limit == 5400


@given(st.from_regex(r"[019]{1,3}(\.[05]{1,2})?(e-?[02]{1,2})?|[aeE][a_.1]{0,3}|True|false|null|inf", fullmatch=True))
def test_plain_numbers_and_words_are_read_as_hydra_reads_them(text):
    expected = OverridesParser.create().parse_overrides([f"key={text}"])[0].value()
    assert repr(overrides.parse(f"key={text}").value) == repr(expected)


@pytest.mark.parametrize("key", ["target", "id", "known", "prompt"])
def test_a_column_is_taken_as_typed(key):
    assert overrides.parse(f"data.{key}=price (EUR, net)").value == "price (EUR, net)"
    assert overrides.parse(f"data.{key}=[price (EUR), 1e3]").value == ["price (EUR)", "1e3"]


def test_a_column_of_chat_data_may_be_given_by_its_position(cli):
    Path("pairs.csv").write_text("sky,blue\ncoal,black\n")
    source = Chat(**composed("data=chat", "data.prompt=0", "data.target=-1", "data.header=false").data.component.args)
    answers = [conversation.messages[-1]["content"] for conversation in source.read([Path("pairs.csv")])]
    assert answers == ["blue", "black"]


def test_a_run_opens_without_the_library_of_its_logger(cli, monkeypatch):
    cli.fit("run", "config=blobs.yaml train.steps=1")
    stored = Path("run/config.yaml")
    stored.write_text(stored.read_text().replace("loggers: []", "loggers: [wandb]"))
    monkeypatch.setattr("trainer.errors.find_spec", lambda name: None)
    assert trainer.load("run", trust=True).model.head.out_features == 3
    with pytest.raises(Refused, match="pip install wandb"):
        composed("loggers=[wandb]")
    with pytest.raises(Refused, match="pip install transformers peft"):
        composed("config=finetune_chat")


def test_redirected_output_is_plain_and_bounded(cli):
    job = cli("fit config=blobs.yaml train.steps=600 train.eval_every=1 checkpoint.keep=1", env={"FORCE_COLOR": "1"})
    assert "\x1b" not in job.out + job.err and "\r" not in job.out
    assert len(job.out.splitlines()) < 60


def test_layers_and_replacement(cli):
    Path("configs/optim").mkdir(parents=True)
    Path("configs/experiment").mkdir()
    Path("configs/mnist.yaml").write_text("defaults: [mnist]\noptim:\n  betas: [0.8, 0.9]\ntrain:\n  steps: 5\n")
    Path("configs/optim/fast.yaml").write_text("defaults: [sgd]\nlr: ${train.clip_norm}\n")
    Path("configs/experiment/long.yaml").write_text(
        "# @package _global_\ndefaults:\n  - override /model: mlp\ntrain:\n  epochs: 9\n"
    )
    config = composed("config=mnist")
    assert (config.train.epochs, config.train.steps, config.data.batch_size) == (None, 5, 128)
    assert config.optim.component.args == {"lr": 0.01, "betas": [0.8, 0.9]}
    config = composed("optim.momentum=0.5", "config=mnist", "optim=fast", "train.clip_norm=2", "+experiment=long")
    assert (config.optim.component.name, config.optim.component.args) == ("SGD", {"lr": 2, "momentum": 0.5})
    assert (config.train.epochs, config.train.steps, config.model.component.name) == (9, None, "Mlp")
    assert composed("config=mnist", "data=arrays").data.batch_size == 128
    assert composed("config=mnist", "~optim.betas").optim.component.args == {"lr": 0.01}
    assert "optim=sgd dropped optim.lr (blobs.yaml, line 12)" in cli("check config=blobs.yaml optim=sgd").out
    assert compose([overrides.parse(word) for word in ("config=blobs.yaml", "optim=sgd", "optim.lr=1")]).notices == []


@pytest.mark.parametrize("name", ["a,b.npz", "[1] (x)=y.npz", "données *.npz", "${HOME}.npz", "it's \\${x}.npz"])
def test_a_path_is_taken_literally_and_survives_the_saved_config(cli, name):
    os.rename("blobs.npz", name)
    first = cli.fit("first", "config=blobs.yaml train.steps=3 train.stop_at=1", [f"data.path={name}"])
    os.mkdir("elsewhere")
    cli("resume ../first", cwd="elsewhere")
    assert_equal_runs(first, cli.fit("again", "config=../first/config.yaml run.dir=../again", cwd="elsewhere"))


@given(st.text(alphabet="\\${}a: "))
def test_escaped_text_resolves_to_itself(text):
    assert OmegaConf.create({"key": overrides.escape(text)}).key == text == overrides.unescape(overrides.escape(text))


@given(
    st.sampled_from(
        ["seed", "train.ema", "data.path", "runner.device", "optim.groups", "task.loss", "model", "run.code.0"]
    ),
    st.text("a1-.,[]{}():'$", max_size=8),
)
def test_any_override_gives_a_config_or_a_refusal(key, text):
    try:
        assert composed("config=mnist", f"{key}={text}").train.epochs == 2
    except Refused as refusal:
        assert key.partition(".")[0] in str(refusal)


def test_check_prints_config_schema_and_layers_and_writes_no_run(cli):
    out = cli("check config=mnist").out
    assert yaml.safe_load(out[out.index("data:") :].partition("\n\n")[0])["model"]["channels"] == [16, 32, 64]
    assert "channel=1, height=28, width=28" in out
    assert ["blocks.0", "Conv2d", "float32", "[5,", "16,", "14,", "14]", "400"] in map(str.split, out.splitlines())
    assert not Path("runs").exists()


def test_init_writes_a_config_that_trains_and_overwrites_nothing(cli):
    cli("init my-digits")
    assert cli.fit("run", "config=my-digits train.steps=200").metrics["test/accuracy"] > 0.8
    assert "config=my-digits" in cli("list").out
    assert "overwritten" in cli.refused("init my-digits")


@pytest.mark.parametrize(
    ("arguments", "status"), [("--help", 0), ("--version", 0), ("list", 0), ("fit config=mnist train.epoch=1", 2)]
)
def test_light_commands_never_import_torch(arguments, status):
    command = [sys.executable, "-X", "importtime", "-m", "trainer", *arguments.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status and "trainer.cli" in done.stderr and " torch" not in done.stderr


def test_optimizers_and_schedulers_may_be_marked_partial_as_in_hydra(cli):
    scheduler = "schedule._target_=torch.optim.lr_scheduler.ExponentialLR schedule.gamma=0.9"
    scheduler += " schedule.interval=step"
    plain = cli.fit("plain", "config=blobs.yaml", scheduler)
    marked = cli.fit("marked", "config=blobs.yaml", scheduler, "optim._partial_=true schedule._partial_=true")
    assert_equal_runs(plain, marked)
