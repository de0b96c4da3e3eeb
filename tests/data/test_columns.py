"""What a column says reaches the model (F8), and what is odd about a table is pointed out."""

import datetime
import json
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from harness import assert_equal_runs
from hypothesis import given
from hypothesis import strategies as st
from samples import read_csv, write_csv
from sklearn import metrics as sk

import trainer
from trainer.data.readers.table.columns import infer
from trainer.data.readers.table.in_memory import InMemory
from trainer.data.readers.table.labels import in_one_spelling
from trainer.data.readers.table.layout import Format
from trainer.data.readers.table.shards import Shards
from trainer.data.readers.table.store import Selection, stores_in_passing
from trainer.errors import Refused

TABLE = "config=table data.path=t.csv data.target=y"
BRIEF = f"{TABLE} train.steps=4"
N = range(60)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def write(path="t.csv", **columns):
    write_csv(path, zip(*columns.values(), strict=True), list(columns))


def pretend_terminal():
    sys.stdout.isatty = lambda: True


def read(name, cells):
    """The kind of a column, and its numbers."""
    table = Shards([InMemory(pa.table({name: cells, "a": [1.5] * len(cells), "b": [2.5] * len(cells)}))], Format())
    columns = infer(table, [name], {}, features=[name])
    if columns[0].kind == "identifier":
        return "identifier", None
    (store,) = stores_in_passing(Selection(table, columns, []))
    return columns[0].kind, store.arrays["numbers"]


@pytest.mark.parametrize(
    ("name", "cells", "kind"),
    [
        ("zip", [f"{n % 20 * 700:05}" for n in N], "category"),
        ("amount", [f"{n * 7:06}" for n in N], "number"),
        ("ticket", [f"T{n % 45}" for n in N], "category"),
        ("ticket", [f"T{n}" for n in N], "identifier"),
        ("customerId", [str(500 + n % 30) for n in N], "category"),
        ("order_id", [str(500 + 3 * n) for n in N], "identifier"),
        ("NO", [str(n * n % 47) for n in N], "number"),
        ("line", [str(n) for n in N], "identifier"),
        ("week", [str(n) for n in N], "number"),
        ("product", [f"{'red blue pink'.split()[n % 3]} item{n // 3}" for n in N], "text"),
        ("full name", [f"Ann Lee{n}" for n in N], "identifier"),
        ("seat", [f"{n % 9}{'ACDEF'[n % 5]}" for n in N], "category"),
        ("revenue", [str(20200101 + n % 25) for n in N], "number"),
        ("time", [str(1000 + 7 * n) for n in N], "number"),
        ("date", [str(20200101 + n) for n in N], "number"),
        ("range", [f"[{n % 4}0-{n % 4}9]" for n in N], "category"),
    ],
)
def test_a_columns_kind_follows_from_its_name_and_values(name, cells, kind):
    assert read(name, cells)[0] == kind


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,200 sqft", "850 Sq. Ft.", "NA", "9.5sqft"], [1200, 850, np.nan, 9.5]),
        (["1 year", "2 years", "6 months", "0"], [1, 2, 0.5, 0]),
        (["1,5 kg", "2 kg", "250 g"], [1.5, 2, 0.25]),
        (["-3 °C", "20.5°C"], [-3, 20.5]),
        (["NA", "5E3", "2E3"], [np.nan, 5000, 2000]),
        (["NA", "5E3", "$2E3"], [np.nan, 5000, 2000]),
        (["1.5M", "300k", "$2k", "500"], [1500, 300, 2, 0.5]),
        (["1.5", "2,25", "7", "0,5", "3.75"], [1.5, 2.25, 7, 0.5, 3.75]),
        (
            ["[1, 2.5]", "", "[ 3.  -4e1]", "[null, 6]", "[7]"],
            [[1, 2.5], [np.nan] * 2, [3, -40], [np.nan, 6], [7, np.nan]],
        ),
        ([[1, 2], None, [3]], [[1, 2], [np.nan] * 2, [3, np.nan]]),
    ],
)
def test_quantities_and_lists_are_numbers(cells, expected):
    np.testing.assert_allclose(read("x", cells)[1], np.reshape(expected, (len(cells), -1)))


@pytest.mark.parametrize("cells", [["45322", "45323"], ["20,240,131", "20,240,201"]])
def test_dates_as_a_spreadsheet_counts_or_groups_them(cells):
    assert read("due date", cells)[1][:, 0].astype("datetime64[s]").tolist() == [
        datetime.datetime(2024, 1, 31),
        datetime.datetime(2024, 2, 1),
    ]
    assert read("revenue", [*cells, "1,000,000"])[0] == "number"


@pytest.mark.parametrize("pattern", ["{month}/1/{year}", "1/{month}/{year}"])
def test_the_first_of_each_month_needs_no_key_once_it_spans_a_year(pattern):
    months = np.arange("2020-01", "2021-03", dtype="datetime64[M]")
    cells = [pattern.format(month=month.month, year=month.year) for month in months.tolist()]
    assert (read("when", cells)[1][:, 0].astype("datetime64[s]") == months).all()
    with pytest.raises(Refused, match=r"data\.dates"):
        read("when", cells[:12])


@pytest.mark.parametrize(("good", "odd"), [("{} kg", "7 cats"), ("[{}, 1]", "[a, b]")])
def test_a_cell_in_another_unit_or_form_is_named(good, odd):
    with pytest.raises(Refused, match=r"Row 61, column x"):
        read("x", [*map(good.format, N), odd])


@given(
    st.integers(10**9, 2 * 10**9 - 10**8), st.sampled_from(["%Y%m%d", "%Y%m%d%H%M", "%Y%m%d%H%M%S", "s", "ms", "ns"])
)
def test_dates_in_whole_numbers_are_read_as_python_wrote_them(second, form):
    moments = [datetime.datetime.fromtimestamp(second + later, datetime.UTC) for later in (0, 9_000_000, 70_000_013)]
    if form[0] == "%":
        cells = [int(moment.strftime(form)) for moment in moments]
        moments = [datetime.datetime.strptime(f"{cell}Z", f"{form}%z") for cell in cells]
    else:
        cells = [int(moment.timestamp()) * {"s": 1, "ms": 10**3, "ns": 10**9}[form] for moment in moments]
    for column in (cells, list(map(str, cells))):
        kind, numbers = read("createdAt", column)
        assert kind == "date" and numbers[:, 0] == pytest.approx([moment.timestamp() for moment in moments], abs=1e-3)


@pytest.mark.parametrize(
    ("spellings", "classes"),
    [
        (["yes.", "Yes", "'yes'", "Y", "TRUE", "no", "n"], ["Yes"] * 5 + ["no"] * 2),
        (["not spam", "Not_Spam", "not-spam", "not  spam;", "spam"], ["not spam"] * 4 + ["spam"]),
        (["don't know", "Don\N{RIGHT SINGLE QUOTATION MARK}t know", "know"], ["don't know"] * 2 + ["know"]),
        *[(apart, apart) for apart in ("C C++ C# c".split(), "A A+ A- 1-2 1.2".split(), "y n t f ? .".split())],
    ],
)
def test_spellings_of_one_label_are_one_class_and_others_stay_apart(spellings, classes):
    assert in_one_spelling(spellings) == classes
    assert in_one_spelling(spellings, known=spellings) == spellings


def test_thousands_of_categories_are_learnt_without_a_row_seeing_its_own_target(cli, rng):
    effect, product, noise = rng.normal(size=3000), rng.integers(0, 3000, 20_000), rng.integers(0, 5000, 20_000)
    write(
        product=[f"p{n}" for n in product],
        noise=[f"n{n}" for n in noise],
        y=effect[product] + rng.normal(0, 0.1, 20_000),
    )
    options = f"{TABLE} model=mlp model.hidden=[8] train.steps=150 optim.lr=0.01"
    whole, paused = cli.fit("whole", options), cli.fit("paused", options, "train.stop_at=70")
    assert whole.metrics["test/r2"] > 0.85 and whole.record["schema"]["inputs"]["input"]["shape"][0] < 300
    cli("resume paused")
    assert_equal_runs(whole, paused)
    train = trainer.load("whole").training_data().splits["train"]
    means, targets = train.vectors(train.rows[:4000])[:, :2], train.targets(train.rows[:4000])
    assert np.corrcoef(means[:, 0], targets)[0, 1] > 0.85 and abs(np.corrcoef(means[:, 1], targets)[0, 1]) < 0.06


def test_codes_units_and_whole_number_dates_are_learnt_and_read_again_as_a_spreadsheet_saves_them(cli, rng):
    codes, area = rng.integers(0, 30, 600) * 317, rng.integers(400, 4000, 600)
    days = np.datetime64("2021-01-01") + rng.integers(0, 1500, 600).astype("timedelta64[D]")
    y = codes % 7 / 2 + area / 1000 + 2 * ~np.is_busday(days)
    write(
        zip=[f"{n:05}" for n in codes],
        area=[f"{n} sqft" for n in area],
        date=[str(d).replace("-", "") for d in days],
        y=y,
    )
    assert cli.fit("run", TABLE, "train.steps=200").metrics["test/r2"] > 0.9
    write("saved.csv", zip=codes, area=area, date=days)
    trained = trainer.load("run")
    assert torch.equal(trained.preprocess("saved.csv"), trained.preprocess("t.csv"))


def test_lists_and_formats_are_known_by_their_content(cli, rng):
    vectors = rng.normal(size=(200, 3)).round(3).tolist()
    rows = [{"y": "up" if sum(vector) > 0 else "down", "v": vector} for vector in vectors]
    write_csv("t.csv", [row.values() for row in rows], ["y", "v"])
    Path("fenced.csv").write_text(f"```csv\n{Path('t.csv').read_text()}```\n")
    Path("lines.txt").write_text("".join(json.dumps(row) + "\n" for row in rows))
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), "t.bin")
    first = cli.fit("first", TABLE, "train.steps=60")
    assert first.metrics["test/accuracy"] > 0.85
    for path in ("fenced.csv", "lines.txt", "t.bin"):
        assert_equal_runs(first, cli.fit(path.replace(".", "_"), TABLE, f"train.steps=60 data.path={path}"))
    trained = trainer.load("first")
    assert torch.equal(trained.encoder.encode(pa.Table.from_pylist(rows)), trained.preprocess("t.csv"))
    write("long.csv", v=[[1, 2, 3, 4]])
    assert "v has longer lists" in cli("predict first long.csv out=p.csv").out


def test_a_run_goes_on_reading_its_columns_in_the_kinds_that_it_began_with(cli):
    write(zip=[f"{n % 9:05}" for n in N], y=[("yes", "yes.", "no")[n % 3] for n in N])
    cli.fit("first", BRIEF, "data.types={zip:number}")
    assert "'yes.' as 'yes'" in cli.jobs[-1].out
    second = cli.fit("second", BRIEF, "model.weights=first")
    assert second.record["schema"]["inputs"]["input"]["shape"] == [1]
    assert second.record["schema"]["target"]["classes"] == ["no", "yes"]


def test_a_column_that_is_unlike_training_is_named(cli, rng):
    usual = {
        "mass": rng.uniform(0, 5000, 200),
        "price": rng.lognormal(3, 1, 200),
        "region": rng.choice(list("nse"), 200),
    }
    write(**usual, y=rng.normal(size=200))
    cli.fit("run", BRIEF)
    write("more.csv", mass=rng.uniform(0, 5000, 50), price=rng.lognormal(3, 1, 50), region=["s"] * 50)
    assert cli("predict run more.csv out=p.csv").out.startswith("Wrote")
    write("odd.csv", mass=usual["mass"] / 1000, price=usual["price"] * 100, region=["R1"] * 200)
    said = cli("predict run odd.csv out=p.csv").out
    assert all(part in said for part in ("mass runs", "price runs", "region has", "'R1'"))
    on_screen = cli("predict run odd.csv", prepare=pretend_terminal)
    assert "Those are the first rows" in on_screen.out and "mass runs" in on_screen.err


@pytest.mark.parametrize("options", ["", "data.ignore=[customer_id]"])
def test_rows_that_repeat_an_entity_with_one_target_are_pointed_out(cli, rng, options):
    customer = rng.integers(0, 100, 300)
    write(customer_id=customer, x=rng.normal(size=300), y=rng.integers(0, 2, 100)[customer])
    assert "data.split=group:customer_id" in cli("check", BRIEF, options).out
    assert "twins" not in cli("check", BRIEF, options, "data.split=group:customer_id").out
    write(customer_id=customer, x=rng.normal(size=300), y=rng.random(300) < 0.02)
    assert "twins" not in cli("check", BRIEF, options).out


def test_an_encoding_other_than_utf8_is_printed(cli):
    write_csv("t.csv", [[("Łódź", "Kraków")[n % 2], n % 3] for n in N], ["city", "y"], encoding="cp1250")
    assert "Read t.csv as Windows-1252" in cli("check", BRIEF).out
    assert "Read t.csv" not in cli("check", BRIEF, "data.encoding=cp1250").out


def test_a_column_of_weights_weighs_the_training_rows_and_is_no_input(cli):
    write(x=[n % 2 for n in range(200)], w=[1, 1, 3, 3] * 50, y=[0.5, 0.5, 4.5, 4.5] * 50)
    write("new.csv", x=[0, 1])
    cli.fit("run", TABLE, "data.weights=w data.val_fraction=0 data.test_fraction=0 train.steps=150 model=mlp")
    cli("predict run new.csv out=p.csv")
    assert [float(row["prediction"]) for row in read_csv("p.csv")] == pytest.approx([3.5, 3.5], abs=0.2)
    assert "data.weights" in cli.refused("fit", BRIEF, "data.weights=z")


def test_several_validation_files_are_scored_apart(cli):
    for name, count in (("t", 60), ("near", 7), ("far", 9)):
        write(f"{name}.csv", x=[n % 5 for n in range(count)], y=[n % 2 for n in range(count)])
    run = cli.fit("run", BRIEF, "data.val_path={near:near.csv,far:far.csv}")
    assert (run.metrics["val/near/count"], run.metrics["val/far/count"]) == (7, 9)


def predictions(cli, *options):
    run = cli.fit("run", TABLE, "data.test_path=t.csv", *options)
    cli("predict run t.csv out=p.csv")
    return run.metrics, read_csv("p.csv")


def test_a_long_tailed_target_is_learnt_at_both_ends(cli, rng):
    x = rng.normal(size=(1000, 3))
    y = np.exp(3 + x.sum(1) + 0.1 * rng.normal(size=1000))
    write(a=x[:, 0], b=x[:, 1], c=x[:, 2], y=y)
    metrics, rows = predictions(cli, "model=mlp model.hidden=[32] train.steps=300")
    predicted = np.array([float(row["prediction"]) for row in rows])
    assert np.median(abs(np.log(predicted / y))[y < np.median(y)]) < 0.15 and sk.r2_score(y, predicted) > 0.9
    assert metrics["test/rmse"] == pytest.approx(sk.root_mean_squared_error(y, predicted), rel=1e-4)
    assert metrics["test/loss"] == pytest.approx(sk.mean_poisson_deviance(y, predicted) / y.mean(), rel=0.15)


def test_only_a_target_that_is_never_negative_gets_no_negative_prediction(cli):
    write(x=[2 * n for n in N], y=[n + 0.5 for n in N], z=[n - 0.5 for n in N])
    write("far.csv", x=[-120])
    linear = "model=mlp model.hidden=[] train.steps=100 optim.lr=0.1"
    cli.fit("run", TABLE, linear, "data.target=[y,z] data.test_fraction=0 data.val_fraction=0")
    cli("predict run far.csv out=p.csv")
    (row,) = read_csv("p.csv")
    assert float(row["prediction_y"]) == 0 and float(row["prediction_z"]) < -20


def test_whole_number_classes_get_errors_in_their_units_and_rare_ones_average_precision(cli, rng):
    x = rng.uniform(0, 3, 300).round(1)
    y = 10 * (x + rng.normal(0, 0.5, 300)).round().clip(0, 3).astype(int) + 5
    write(x=x, y=y)
    metrics, rows = predictions(cli, "model=mlp train.steps=30 task.metrics=[mae,rmse,average_precision]")
    predicted = [int(row["prediction"]) for row in rows]
    assert metrics["test/mae"] == pytest.approx(sk.mean_absolute_error(y, predicted))
    assert metrics["test/rmse"] == pytest.approx(sk.root_mean_squared_error(y, predicted))
    probabilities = [[float(row[f"probability_{label}"]) for label in (5, 15, 25, 35)] for row in rows]
    assert metrics["test/average_precision"] == pytest.approx(
        sk.average_precision_score(y, np.array(probabilities)), abs=1e-3
    )
    assert {"test/accuracy", "test/mae", "test/rmse"} < cli.fit("default", BRIEF).metrics.keys()
