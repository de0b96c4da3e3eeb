"""Config trees compose to what Hydra composes them to."""

import random
import shutil
import time
import warnings
from pathlib import Path

import hydra
import pytest
import yaml
from harness import ROOT, Run, Sweep
from hydra.errors import HydraException
from omegaconf import OmegaConf

from trainer.config import overrides
from trainer.config.compose import compose
from trainer.config.validate import validate
from trainer.errors import Refused
from trainer.sweep.plan import Plan

NET = "_target_: nets.Mlp"
GROUPS = ["model", "model/head", "part", "part/inner", "paths", "experiment"]
OPTIONS = ["x", "y", "z"]


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(files, folder="configs"):
    for name, text in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, f"{name}.yaml").write_text(text + "\n")


def draft_of(*words):
    return compose([overrides.parse(word) for word in words])


def composed(*words):
    draft = draft_of("config=main", *words)
    return validate(draft.resolved(), draft.origins)


class TreeMaker:
    """Draws a tree and a command line from the forms in Hydra's documentation."""

    def __init__(self, seed):
        self.random = random.Random(seed)

    def chance(self, share):
        return self.random.random() < share

    def body(self, label, depth=0):
        values = [label, f"{label}-2", [label], None, "???"]
        names = self.random.sample(["a", "b", "head", "inner"], self.random.randint(0, 3))
        nests = {"head", "inner"} if depth < 2 else set()
        return {name: self.body(label, depth + 1) if name in nests else self.random.choice(values) for name in names}

    def option(self):
        return self.random.choice([*OPTIONS, *OPTIONS, None, ["x", "y"]])

    def package(self):
        return self.random.choice([""] * 6 + ["@a_place", "@model.other", "@_global_.kept", "@_here_", "@_group_"])

    def file(self, label, entries, header="", **keys):
        entries = [entry for entry in entries if entry]
        if self.chance(0.6):
            entries.insert(self.random.randint(0, len(entries)), "_self_")
        entries.sort(key=lambda entry: "override" in str(entry))
        return header + yaml.safe_dump({"defaults": entries} | (keys or self.body(label)))

    def maybe(self, share, entry):
        return entry if self.chance(share) else None

    def files(self):
        files = {"common": self.file("common", [], paths=self.body("common"))}
        for option in OPTIONS:
            for group in ("model/head", "part/inner", "paths"):
                header = self.random.choice([""] * 5 + ["# @package elsewhere\n", "# @package _global_.model.deep\n"])
                files[f"{group}/{option}"] = self.file(f"{group}/{option}", [], header)
            for group, nested in (("model", "head"), ("part", "inner")):
                entries = [self.maybe(0.6, {nested + self.package(): self.option()})]
                entries.append(self.maybe(0.3 * (option != "x"), "x" + self.package()))
                entries.append(self.maybe(0.2, {"/paths@where": self.option()}))
                own = self.body(f"{group}/{option}") | {"_target_": "nets.Mlp"}
                files[f"{group}/{option}"] = self.file("", entries, **own)
            changes = [self.maybe(0.4, {f"override /{group}": self.option()}) for group in GROUPS[:3]]
            label = f"experiment/{option}"
            own = {"model": self.body(label), "tags": [option]}
            files[label] = self.file(label, changes, "# @package _global_\n", **own)
        entries = [{"model": self.random.choice(OPTIONS)}, {"part": self.option()}, self.maybe(0.3, "common")]
        entries.append(self.maybe(0.4, {"part@model.second": self.option()}))
        entries.append(self.maybe(0.5, {"optional paths": self.random.choice(["x", "absent", "${model}"])}))
        entries.append(self.maybe(0.2, "part/inner/y" + self.package()))
        self.random.shuffle(entries)
        entries.append(self.maybe(0.7, {"experiment": self.random.choice([None, None, "x"])}))
        return files | {"main": self.file("main", entries, model=self.body("main"), part=self.body("main"))}

    def words(self):
        groups = [*GROUPS, "part@model.second", "+part/inner@more"]
        groups = [f"+{group}" if group in ("experiment", "paths") and self.chance(0.4) else group for group in groups]
        words = [f"{group}={self.random.choice(OPTIONS)}" for group in self.random.sample(groups, 2)]
        words += ["part=[y,z]", "~part", "++model.a=7", "++part.inner.b=[1,2]", "+extra={a:1}", "~model.head"]
        return [word for word in words[:2] if self.chance(0.6)] + [word for word in words[2:] if self.chance(0.12)]


def test_generated_trees_compose_as_in_hydra():
    compared = 0
    for seed in range(120):
        maker, folder = TreeMaker(seed), Path(f"tree{seed}").absolute()
        write(maker.files(), folder)
        words = maker.words()
        try:
            with warnings.catch_warnings(action="ignore"), hydra.initialize_config_dir(str(folder), version_base="1.3"):
                expected = OmegaConf.to_container(hydra.compose("main", words))
        except (HydraException, AssertionError):  # it asserts on a null interpolated into a defaults list
            continue
        values = draft_of(f"config={folder}/main.yaml", *words).values
        if "_target_" not in expected["model"]:
            del values["model"]["_target_"]
        ours = {key: value for key, value in values.items() if key not in ("run", "data", "task", "optim", "schedule")}
        assert ours == expected, (seed, words)
        compared += 1
    assert compared >= 40


def test_own_keys_and_hydras_resolvers_are_interpolated_and_only_where_used():
    write(
        {
            "main": "defaults: [_self_, model: small, hydra: default]\nlr: 0.5\noptim: {lr: '${lr}'}\ntags: [dev]\n"
            "paths: {logs: kept, unset: '${oc.env:NO_SUCH_VARIABLE}', later: '???'}",
            "hydra/default": "defaults: [override job_logging: colorlog]\nrun: {dir: '${paths.logs}/${now:%Y}'}",
            "model/small": f"{NET}\nout: ${{hydra:runtime.output_dir}}\nchoice: ${{hydra:runtime.choices.model}}\n"
            "cwd: ${hydra:runtime.cwd}\ntext: \\${now:%Y}",
        }
    )
    config, folder = composed("lr=0.25"), Path.cwd() / "kept" / time.strftime("%Y")
    assert config.optim.component.args == {"lr": 0.25} and config.run.dir == folder
    expected = {"out": str(folder), "choice": "small", "cwd": str(Path.cwd()), "text": "${now:%Y}"}
    assert config.model.component.args == expected
    assert composed("run.dir=other").model.component.args["out"] == str(Path("other").absolute())
    assert composed("hydra.run.dir=elsewhere").run.dir == Path("elsewhere").absolute()
    assert Plan.of(list(map(overrides.parse, ["config=main", "model=glob(*)"]))).space[0].choices == ["small"]
    assert [text.partition(":")[0] for text in draft_of("config=main").notices] == ["Nothing reads tags"]


@pytest.mark.parametrize(
    ("text", "word", "expected"),
    [
        ("trainer: {max_epochs: 3}", "seed=0", "trainer (configs/main.yaml, line 1). Did you mean train.epochs?"),
        ("batch_size: 3", "seed=0", "Did you mean data.batch_size?"),
        ("optimizer: {lr: 1}", "seed=0", "Did you mean optim?"),
        ("seed: 1", "note=hello", "Unknown key note (on the command line)"),
        ("seed: 1", "+epochs=3", "Did you mean train.epochs?"),
        ("paths: {logs: a}", "paths.lgos=b", "Did you mean paths.logs?"),
        ("defaults:\n  - optim: ???", "seed=0", "optim (configs/main.yaml, line 2) needs a choice"),
        ("seed: ${hydra:job.num}", "+note=a", "seed (configs/main.yaml, line 1): ${hydra:job.num} has no meaning"),
        ("size: ???\nseed: ${size}", "+note=a", "size"),
        ("seed: 1", "prat@model.a=x", "prat (on the command line) is not a config group"),
    ],
)
def test_a_mistake_is_not_taken_for_a_key_of_the_users_own(text, word, expected):
    write({"main": text})
    with pytest.raises(Refused) as refusal:
        composed(word)
    assert expected in str(refusal.value)


def test_a_packaged_option_still_replaces_the_arguments_of_its_slot():
    write(
        {
            "main": "defaults: [table, _self_, experiment: null]\nmodel: {width: 9}",
            "experiment/sgd": "# @package _global_\ndefaults: [override /optim: sgd]\noptim: {momentum: 0.5}",
            "first": "defaults: [_self_, optim: sgd]\noptim: {lr: 0.5}",
        }
    )
    assert composed("experiment=sgd").optim.component.args == {"momentum": 0.5}
    assert composed("experiment=sgd", "optim=adam", "model=mlp").optim.component.args == {}
    assert composed("model=mlp").model.component.args == {}
    assert draft_of("config=first").get(("optim",)) == {"lr": 0.5, "_target_": "torch.optim.SGD"}


def test_keys_are_laid_over_an_interpolated_mapping_and_an_option_may_be_a_list():
    files = {"main": "defaults: [sizes@model.hidden: wide]\noptim: ${fast}\nfast: {lr: 1, eps: 2, _target_: a.B}"}
    write(files | {"sizes/wide": "[64, 64]"})
    config = composed("optim.eps=3")
    assert config.optim.component.args == {"lr": 1, "eps": 3} and config.model.component.args == {"hidden": [64, 64]}


def test_a_sweep_over_a_tree_resumes_from_the_files_as_they_were(cli):
    write(
        {
            "main": "defaults: [/blobs, part@model: '???', _self_]\nrate: 1\noptim: {lr: '${rate}'}",
            "blobs": Path("blobs.yaml").read_text(),
            "part/thin": "hidden: 3",
            "part/wide": "hidden: 5",
        }
    )
    cli("sweep config=main part@model=thin,wide rate=0.01 train.steps=4 train.stop_at=2 run.dir=sweep")
    write({"part/wide": "hidden: 7"})
    Sweep("sweep").trials[1].path.rename("aside")  # as if it had not begun
    cli("resume sweep")
    assert [len(trial.weights()["body.0.bias"]) for trial in Sweep("sweep").trials] == [3, 5]
    assert Run("sweep/trials/0001").result["steps"] == 4


@pytest.mark.parametrize(
    ("words", "name", "layers"), [("", "spirals", 3), ("experiment=deep model/activation=relu", "five_arms", 4)]
)
def test_the_example_project_learns(cli, words, name, layers):
    shutil.copytree(ROOT / "examples/hydra_template", "project")
    job = cli("fit config=train", words, cwd="project")
    (run,) = map(Run, Path("project/logs", name, "runs").iterdir())
    assert run.metrics["val/accuracy"] > 0.95 and len(run.weights()) == 2 * layers
    assert "Nothing reads" not in job.out + job.err
