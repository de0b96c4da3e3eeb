"""Odd configs, overrides and tables end in a result or a clear refusal: never a traceback, and never a hang.

For a longer search: `scripts/test tests/cli/test_odd_input.py --hypothesis-profile=thorough`.
"""

import json
import shutil
from dataclasses import is_dataclass
from pathlib import Path
from typing import get_type_hints

import pytest
import samples
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from trainer.config.fields import setting_names
from trainer.config.settings import Config

in_one_folder = settings(
    max_examples=settings().max_examples // 2,  # each is a whole command
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)

# For each kind of data: a command that works, and the arguments of the classes that it selects.
BASES = {
    "config=blobs.yaml model=mlp": "data.input data.target model.hidden model.dropout optim.lr optim.betas optim.eps",
    "config=table data.path=people.csv data.target=outcome": "data.target data.ignore data.types data.split data.names "
    "data.header data.separator data.encoding data.missing data.labels model.width model.members",
    "config=images data.path=pictures": "data.size data.channels data.shift data.mixup data.crop data.column "
    "data.target model.stem model.channels model.blocks",
    "config=text data.path=letters data.vocab_size=270": "data.context data.vocab_size data.target data.encoding "
    "model.heads model.causal model.positions",
    "config=series data.path=load.csv": "data.time data.context data.horizon data.split_rows data.target "
    "data.id data.known data.frequency data.season data.refit task.quantiles model.learning model.width",
    "config=own.yaml": "data.train data.val data.collate data.classes data.sharded data.variable_length",
}
# Left out: what would write outside the test's folder, start a crowd of processes, or call on another machine.
LEFT_OUT = ("run.dir", "run.name", "runner.replicas", "runner.compile", "data.workers", "sweep.storage")
SECTIONS = {name: kind for name, kind in get_type_hints(Config).items() if is_dataclass(kind)}
KEYS = [f"{name}.{key}" for name, kind in SECTIONS.items() for key in setting_names(kind)]
KEYS = [key for key in (*KEYS, *setting_names(Config), "defaults", "model._target_") if key not in LEFT_OUT]
WORDS = "auto val/loss accuracy mse L1Loss mlp cnn sgd lbfgs regression ctc similarity language_model reconstruction"
WORDS += " step plateau tabm forecaster recurrent table images text series outcome height when id time:joined group:id"
WORDS += " people.csv blobs.npz pictures nets.Mlp torch.nn.Linear os.getcwd fp16 bf16 fp64 number category date"
SCALARS = st.one_of(
    st.sampled_from([None, True, False, 0, 1, 2, 3, -1, 17, 0.5, 0.999, 1e-30, 1.5, float("inf"), float("nan")]),
    st.sampled_from(WORDS.split()),
    st.sampled_from(["", " ", "é", "${seed}", "${nothing}", "${", "???", "*", "a,b", "\0", "\n", "'", '"', "[", "1MB"]),
)
VALUES = st.one_of(
    SCALARS,
    SCALARS,
    st.lists(SCALARS, max_size=3),
    st.dictionaries(st.sampled_from(["_target_", "match", "height", "lr", "_args_", "_partial_"]), SCALARS, max_size=2),
)


@st.composite
def changes(draw):
    base = draw(st.sampled_from(list(BASES)))
    keys = st.sampled_from(KEYS) | st.sampled_from([*BASES[base].split(), "data", "model", "task", "optim", "schedule"])
    return base, draw(st.dictionaries(keys, VALUES, min_size=1, max_size=2))


@pytest.fixture
def files(cli):
    samples.write_csv("people.csv", samples.people(60))
    samples.write_images("pictures", 8)
    samples.write_documents("letters", 8)
    samples.write_series("load.csv", 100)


def ends_clearly(cli, *arguments):
    """Whether it gave a result. A run may also fail, for a reason that it can name."""
    job = cli.start(*arguments).wait(timeout=60)
    assert job.status in (0, 1, 2) and "Traceback" not in job.err, job.err
    assert job.status == 0 or "Refused: " in job.err or "Failed: " in job.err or "failed" in job.out, job.err
    return job.status == 0


def spelt(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{spelt(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(spelt, value))}]"
    return value.replace("\0", "") if isinstance(value, str) else json.dumps(value).lower().replace("infinity", "inf")


@in_one_folder
@given(changes())
def test_odd_overrides(cli, files, change):
    base, values = change
    ends_clearly(cli, "fit train.stop_at=2", base, [f"{key}={spelt(value)}" for key, value in values.items()])


@in_one_folder
@given(changes())
def test_odd_config_files(cli, files, change):
    base, values = change
    name, *overrides = base.removeprefix("config=").split()
    config = {"defaults": [name]}
    for key, value in values.items():
        section, _, setting = key.partition(".")
        config[section] = {setting: value} if setting else value
    Path("odd.yaml").write_text(yaml.safe_dump(config))
    kept = [word for word in overrides if word.partition("=")[0] not in values]
    ends_clearly(cli, "fit config=odd.yaml train.stop_at=2", kept)


OTHER_VERBS = {
    "eval run": "checkpoint out data.test_path data.batch_size task.metrics data.target data.header runner.precision",
    "predict run people.csv": "checkpoint out keep prompt length data.names data.separator data.encoding data.missing",
    "export run": "checkpoint out format trust",
    "resume run": "train.epochs train.steps optim.lr train.stop_at checkpoint.keep data.path model run.code loggers",
    "sweep config=blobs.yaml train.steps=2 model.hidden=1,2": "seed sweep.trials sweep.folds sweep.metric sweep.space "
    "sweep.sampler sweep.time_limit sweep.prune optim optim.lr data.path",
}


@in_one_folder
@given(st.data())
def test_odd_overrides_to_other_verbs(cli, files, data):
    if not Path("first").exists():
        cli.fit("first", "config=table data.path=people.csv data.target=outcome train.steps=3 train.stop_at=2")
    shutil.rmtree("run", ignore_errors=True)
    shutil.copytree("first", "run")
    verb = data.draw(st.sampled_from(list(OTHER_VERBS)))
    key, value = data.draw(st.sampled_from(OTHER_VERBS[verb].split())), data.draw(VALUES)
    ends_clearly(cli, verb, [f"{key}={spelt(value)}"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("config=own.yaml data.train=null", "data.train (on the command line): expected a `_target_`, got null"),
        ("config=own.yaml data.collate={lr:1}", "expected text or a `_target_`"),
        ("config=blobs.yaml model=mlp model.dropout=null", "expected a number, got null"),
        ("config=blobs.yaml data.input=[]", "at least one array"),
        ("config=blobs.yaml optim.amsgrad=null", "expected true or false, got null"),
        ("config=blobs.yaml schedule._partial_=x", "expected true or false"),
        ("config=blobs.yaml train.steps=1e30", "at least 1 or null, got 1e+30. That is too large."),
    ],
)
def test_a_value_of_the_wrong_shape_is_refused_by_key(cli, arguments, message):
    assert message in cli.refused("check", arguments)


def test_a_held_out_split_is_scored_only_as_it_was_read(cli, files):
    cli.fit("run", "config=table data.path=people.csv data.target=outcome train.steps=2")
    assert "how to read another file" in cli.refused("eval run data.target=member")


def test_whole_numbers_too_large_for_labels_are_values(cli):
    samples.write_csv("t.csv", [[n, 10**18 * (n % 2)] for n in range(2, 40)], ["x", "y"])
    assert "regression" in cli("check config=table data.path=t.csv data.target=y").out


CELLS = {
    "whole": st.integers(-3, 3).map(str),
    "number": st.floats(-1e6, 1e6).map(str),
    "huge": st.sampled_from(["1e308", "-1e308", "1e-320", "9" * 30, "1e39", "inf", "0"]),
    "money": st.sampled_from(["$1,200.50", "1.234,5", "12%", "(7)", "1,234", "NA"]),
    "date": st.sampled_from(["2020-01-31", "2021-02-03 04:05", "1/2/2020", "31.12.99", "0001-01-01", "12:30", "May 5"]),
    "word": st.sampled_from(["a", "A", "yes", "no", "None", "", "Total", "=1+1", "雪", "-100"]),
    "text": st.text("ab ,;\"'\n\té1", max_size=12),
    "empty": st.just(""),
}


@st.composite
def tables(draw):
    """The text of a file, and its ending."""
    kinds = draw(st.lists(st.sampled_from(list(CELLS)), min_size=1, max_size=4))
    names = [*draw(st.lists(st.sampled_from(["a", "A", "", "id", "1", "b c"]), min_size=3, max_size=3)), "y"]
    names, row = names[-len(kinds) :], st.tuples(*(CELLS[kind] for kind in kinds))
    rows = draw(st.lists(row, max_size=6)) * draw(st.sampled_from([1, 8]))
    rows += draw(st.lists(st.lists(st.one_of(*CELLS.values()), max_size=5), max_size=1))
    if (separator := draw(st.sampled_from([",", ",", ";", "\t", " ", None]))) is None:
        return "".join(json.dumps(dict(zip(names, row, strict=False))) + "\n" for row in rows), "jsonl"
    quote = draw(st.sampled_from([str, lambda cell: '"' + cell.replace('"', '""') + '"']))
    return "".join(separator.join(map(quote, row)) + "\n" for row in [names, *rows]), "csv"


@in_one_folder
@given(tables(), st.sampled_from(["table", "table", "series", "text"]))
def test_odd_tables(cli, table, kind):
    text, ending = table
    Path(f"odd.{ending}").write_text(text)
    shutil.rmtree("run", ignore_errors=True)
    if ends_clearly(cli, f"fit config={kind} data.path=odd.{ending} data.target=y train.steps=2 run.dir=run"):
        ends_clearly(cli, f"predict run odd.{ending}")
