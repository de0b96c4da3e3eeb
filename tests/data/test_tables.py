"""Tables, with guarantees F1 to F3 and F5 to F7."""

import csv
import datetime
import gzip
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from harness import assert_equal_runs
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import HEADER, people, read_csv, write_csv
from sklearn import metrics as sk

from trainer.data.readers import decoding
from trainer.data.readers.table import delimited, pieces, plain_numbers
from trainer.data.readers.table.cells import as_text
from trainer.data.readers.table.columns import Column, infer
from trainer.data.readers.table.layout import Format
from trainer.data.readers.table.shards import Shards
from trainer.data.readers.table.spellings import READERS
from trainer.data.readers.table.store import Selection, stores_in_passing
from trainer.errors import Refused

TABLE = "config=table data.path=t.csv data.target=outcome train.steps=6"

JSON_VALUES = st.sampled_from(
    [None, True, 7, -2.5, 3.0, -0.0, 1e-7, 10**15, 10**25, "", " é ", "2020-01-02", "{", [1], {"k": 1}]
)


def spelling(number=str, date=str, missing="", truth=str):
    kinds = {float: number, datetime.date: date, bool: truth, type(None): lambda _: missing}
    return lambda cell: kinds.get(type(cell), str)(cell)


def columns(out):
    """The printed table of columns, as {name: (kind, use)}."""
    lines = out.partition("\ncolumn ")[2].partition("\n\n")[0].splitlines()[1:]
    return {line.split()[0]: tuple(line.split()[1:3]) for line in lines}


def all_rows(table):
    chunks = table.chunks(table.names)
    return [row for chunk in chunks for row in zip(*(column.to_pylist() for column in chunk), strict=True)]


def in_tiny_blocks(size):
    return mock.patch.multiple(delimited, _FEWEST_BYTES=size, _MOST_BYTES=size)


def test_kinds_are_inferred_printed_and_can_be_forced(cli):
    write_csv("t.csv", [[*row, None, "same"] for row in people()], [*HEADER, "nothing", "always"])
    out = cli("fit", TABLE).out
    assert columns(out) == {
        "id": ("identifier", "left"),
        "joined": ("date", "input"),
        "città": ("category", "input"),
        "height": ("number", "input"),
        "spent": ("number", "input"),
        "member": ("boolean", "input"),
        "note": ("text", "input"),
        "outcome": ("category", "target"),
        "nothing": ("empty", "left"),
        "always": ("constant", "left"),
    }
    assert "binary classification" in out and "baseline" in out
    forced = columns(cli("check", TABLE, "data.types={id:number,height:category} data.ignore=[note,1]").out)
    assert (forced["id"], forced["height"][0]) == (("number", "input"), "category") and not {"note", "joined"} & set(
        forced
    )


def decimal_comma(value):
    return f"{value:,.2f}".translate(str.maketrans(",.", ".,"))


SAVED_AS = {
    "semicolons and decimal commas": {"delimiter": ";", "spell": spelling(decimal_comma, lambda d: f"{d:%d.%m.%Y}")},
    "tabs in UTF-16": {"delimiter": "\t", "encoding": "utf-16"},
    "pipes with a byte-order mark": {"delimiter": "|", "encoding": "utf-8-sig", "lineterminator": "\n"},
    "Windows": {"encoding": "cp1252", "spell": spelling(lambda v: f"${v:,.2f}", lambda d: f"{d:%m/%d/%y}", "N/A")},
    "old Mac line ends": {"lineterminator": "\r"},
    "titles": {"above": "Members, by outcome\r\n\r\nexported today,,,,,,,\r\n"},
    "padding": {"spell": lambda cell: f"  {spelling(missing='?')(cell)} "},
    "words": {"spell": spelling(date=lambda d: f"{d:%B %d, %Y}", missing="null", truth=lambda t: "yes" if t else "No")},
    "shouted header": {"header": [name.upper() for name in HEADER], "spell": spelling(date=lambda d: f"{d:%d/%m/%Y}")},
}


def test_a_table_gives_the_same_run_however_it_was_saved(cli):
    rows = people()
    write_csv("t.csv", rows)
    clean = cli.fit("clean", TABLE)
    for index, options in enumerate(SAVED_AS.values()):
        write_csv(f"{index}.csv", rows, **options)
    write_csv("gaps.csv", [line for row in rows for line in (row, [], [""] * 8)])
    write_csv("bare.csv", rows, header=None)
    Path("t.csv.gz").write_bytes(gzip.compress(Path("t.csv").read_bytes()))
    records = [dict(zip(HEADER, row, strict=True)) for row in rows]
    Path("t.jsonl").write_text("".join(json.dumps(record, default=str) + "\n" for record in records))
    pyarrow.parquet.write_table(pa.Table.from_pylist(records), "t.parquet")
    os.mkdir("parts")
    write_csv("parts/9.csv", rows[:50])
    write_csv("parts/10.csv", [row[::-1] for row in rows[50:]], HEADER[::-1], delimiter=";")
    others = "gaps.csv t.csv.gz t.jsonl t.parquet parts/*.csv".split()
    for index, path in enumerate([*(f"{n}.csv" for n in range(len(SAVED_AS))), *others, "bare.csv data.target=-1"]):
        assert_equal_runs(clean, cli.fit(f"run{index}", TABLE, f"data.path={path}"))


@given(
    st.datetimes(datetime.datetime(1970, 1, 1), datetime.datetime(2068, 1, 1)).map(
        lambda d: d.replace(second=0, microsecond=0)
    ),
    st.sampled_from(
        ["%Y-%m-%dT%H:%M", "%d/%m/%Y %H:%M", "%d %b %y %I:%M %p", "%a, %d %B %Y %H:%M:%S +0000", "%Y/%m/%d %H.%M"]
    ),
)
def test_dates_read_as_python_wrote_them(moment, pattern):
    (read,) = READERS["dmy"][1](pa.array([moment.strftime(pattern)]))
    assert read == moment.replace(tzinfo=datetime.UTC).timestamp()


@given(st.integers(-(10**11), 10**11), st.sampled_from(["{:,.2f}", "€ {:.2f}", "{:+.2f}", "{:.13e}", "{:_.2f}"]))
def test_numbers_read_as_python_wrote_them(cents, pattern):
    text = pattern.format(cents / 100).replace("_", "\N{NARROW NO-BREAK SPACE}")
    assert READERS["point"][1](pa.array([text]))[0] == pytest.approx(cents / 100, rel=1e-12)
    assert READERS["comma"][1](pa.array([text.translate(str.maketrans(",.", ".,"))]))[0] == pytest.approx(
        cents / 100, rel=1e-12
    )


@pytest.mark.parametrize(
    ("text", "key", "settled"),
    [
        ("a;outcome\n" + "".join(f"{n},{n}00;{n % 2}\n" for n in range(1, 9)), "data.decimal", "comma"),
        ("a,outcome\n" + "".join(f"0{n}/0{9 - n}/2020,{n % 2}\n" for n in range(1, 9)), "data.dates", "mdy"),
    ],
)
def test_what_is_ambiguous_names_the_key_that_settles_it(cli, text, key, settled):
    Path("t.csv").write_text(text)
    message = cli.refused("fit", TABLE)
    assert key in message and "line 2, column a" in message
    cli("fit", TABLE, f"{key}={settled}")


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        ("x,17o,1", "line 150002, column height: '17o'"),
        ("x,1,1,9", "line 150002 has 4 cells"),
        ('x,1,"open', "line 150002: a quote opens"),
    ],
)
def test_a_bad_cell_far_into_the_file_is_named(cli, damage, expected):
    good = "".join(f"{'k' * 20}{n % 7},{n % 977}.5,{n % 2}\n" for n in range(150_000))
    Path("t.csv").write_text(f"kind,height,outcome\n{good}{damage}\n{good[:5000].rpartition(chr(10))[0]}\n")
    assert expected in cli.refused("fit", TABLE)


def test_rows_without_a_target_are_counted_and_words_for_missing_may_be_classes(cli):
    rows = [[*row[:-1], ["NA", "None", "?", ""][index % 4]] for index, row in enumerate(people())]
    write_csv("t.csv", rows)
    run = cli.fit("run", TABLE)
    assert "Left out 30 of 120 rows" in cli.jobs[-1].out
    assert run.record["schema"]["target"]["classes"] == ["?", "NA", "None"]


def test_declared_missing_values_are_missing(cli):
    write_csv("t.csv", people())
    write_csv("coded.csv", people(), spell=spelling(missing="-200.0"))
    assert_equal_runs(cli.fit("a", TABLE), cli.fit("b", TABLE, "data.path=coded.csv data.missing=[-200]"))


def test_test_labels_that_match_none_are_an_error_until_mapped(cli):
    write_csv("t.csv", people())
    write_csv("test.csv", [[*row[:-1], f"{row[-1]}ish"][::-1] for row in people(30)], HEADER[::-1])
    message = cli.refused("fit", TABLE, "data.test_path=test.csv")
    assert all(part in message for part in ("'tallish'", "'tall'", "data.labels"))
    assert (
        cli.fit("run", TABLE, "data.test_path=test.csv data.labels={tallish:tall,shortish:short}").metrics["test/count"]
        == 30
    )


def test_predictions_match_by_name_alone_or_in_a_file_and_agree_with_eval(cli):
    write_csv("t.csv", people(400))
    cli.fit("run", TABLE, "train.steps=150")
    new = people(460)[400:]
    new[0][2], new[1][0] = "Atlantis", "=HYPERLINK(1)"
    write_csv("new.csv", [row[::-1] for row in new], HEADER[::-1], delimiter=";", spell=spelling(decimal_comma))
    write_csv("one.csv", [new[5][1:-1]], HEADER[1:-1])
    os.remove("t.csv")
    shutil.move("run", "moved")
    cli("predict moved new.csv out=p.csv keep=[height]")
    predicted = read_csv("p.csv")
    assert list(predicted[0]) == ["id", "height", "prediction", "probability_short", "probability_tall"]
    assert [row["id"] for row in predicted[:3]] == ["401", "'=HYPERLINK(1)", "403"]
    alone = cli("predict moved one.csv").out.splitlines()[1].split(",")
    assert float(alone[-1]) == pytest.approx(float(predicted[5]["probability_tall"]), abs=1e-5)

    cli("eval moved data.test_path=new.csv out=scores.json")
    scores, actual = json.loads(Path("scores.json").read_text()), [row[-1] for row in new]
    assert scores["test/accuracy"] == sk.accuracy_score(actual, [row["prediction"] for row in predicted]) > 0.85
    assert scores["test/auroc"] == pytest.approx(
        sk.roc_auc_score(actual, [float(row["probability_tall"]) for row in predicted])
    )
    assert scores["baseline/accuracy"] in (actual.count("tall") / 60, actual.count("short") / 60)

    cli("predict moved new.csv out=p.parquet")
    cli("predict moved new.csv out=p.jsonl")
    assert (
        pyarrow.parquet.read_table("p.parquet").to_pylist()[1]["id"]
        == json.loads(Path("p.jsonl").read_text().splitlines()[1])["id"]
    )
    assert "one of the inputs" in cli.refused("predict moved new.csv out=./new.csv")
    write_csv("few.csv", [row[:3] for row in new], HEADER[:3])
    assert (
        "lacks the columns height" in cli.refused("predict moved few.csv out=p.csv") and read_csv("p.csv") == predicted
    )


def test_only_a_proven_habit_settles_a_doubt_in_a_new_file(cli):
    write_csv("new.csv", [["01/02/2020"]], ["joined"])
    for name, pattern in (("iso", "%Y-%m-%d"), ("american", "%m/%d/%Y")):
        write_csv("t.csv", [[row[1].strftime(pattern), row[-1]] for row in people()], ["joined", "outcome"])
        cli.fit(name, TABLE)
    assert "data.dates" in cli.refused("predict iso new.csv")
    assert cli("predict american new.csv").out == cli("predict iso new.csv data.dates=mdy").out


@pytest.mark.parametrize("header", [None, ["outcome", "note"]])
def test_a_lone_column_of_text_keeps_its_commas(cli, header):
    rows = [[row[-1], row[-2].replace('"', "")] for row in people()]
    write_csv("t.tsv", rows, header, delimiter="\t")
    cli.fit("run", TABLE, "data.path=t.tsv data.target=0")
    Path("new.txt").write_text("note\n" * bool(header) + "slow, maybe, late\n")
    write_csv("full.tsv", [["tall", "slow, maybe, late"]], header, delimiter="\t")
    assert cli("predict run new.txt").out == cli("predict run full.tsv").out


def test_regression_is_scored_in_the_targets_units_beside_the_mean(cli):
    rows = [[n % 13, n % 7, 1e6 + 1000 * (n % 13) + 0.5, n % 7 * 0.01] for n in range(300)]
    write_csv("t.csv", rows, ["a", "b", "big", "small"])
    run = cli.fit(
        "run", "config=table data.path=t.csv data.target=[big,small] data.test_path=t.csv data.val_fraction=0"
    )
    cli("predict run t.csv out=p.csv")
    actual = np.array(rows)[:, 2:]
    predicted = np.array([[float(row[f"prediction_{name}"]) for name in ("big", "small")] for row in read_csv("p.csv")])
    assert (
        run.metrics["test/r2"] == pytest.approx(sk.r2_score(actual, predicted), abs=1e-3)
        and run.metrics["test/r2"] > 0.9
    )
    assert run.metrics["test/mae"] == pytest.approx(sk.mean_absolute_error(actual, predicted), rel=1e-2)
    assert run.result["baseline"]["test/mae"] == pytest.approx(np.abs(actual - actual.mean(0)).mean(), rel=1e-3)


def test_several_yes_or_no_targets_are_labels(cli):
    write_csv(
        "t.csv", [[n % 13, "yes" if n % 13 > 5 else "no", int(n % 13 > 9)] for n in range(200)], ["a", "mid", "top"]
    )
    cli.fit("run", "config=table data.path=t.csv data.target=[mid,top]")
    assert "multi-label" in cli.jobs[-1].out
    assert read_csv(cli("predict run t.csv out=p.csv") and "p.csv")[12]["prediction"] == '["mid", "top"]'


@pytest.mark.parametrize("options", ["data.split=time:day", "data.split=auto"])
def test_nothing_from_held_out_rows_is_fitted(cli, options):
    def fitted(name, later):
        days = [datetime.date(2020, 1, 1) + datetime.timedelta(n) for n in range(100)]
        rows = [[day, n % 7 + 0.5, "ab"[n % 2], f"one two {n % 9} {n}x", n * 1.5] for n, day in enumerate(days)]
        write_csv(
            "t.csv", rows[:80] + [[row[0], *later(row)] for row in rows[80:]], ["day", "x", "c", "words", "outcome"]
        )
        return cli.fit(name, TABLE, options)

    plain, odd = (
        fitted("plain", lambda row: row[1:]),
        fitted("odd", lambda row: [1e9, "new", f"other words here {row[4]}", -1e9]),
    )
    assert (plain.path / "preprocessing.json").read_text() == (odd.path / "preprocessing.json").read_text()
    assert plain.record["schema"] == odd.record["schema"] and plain.losses == odd.losses
    assert ("ordered by day" in cli.jobs[-1].out) == (options == "data.split=auto")


def test_a_group_stays_in_one_split(cli):
    write_csv("t.csv", [[f"p{n % 20}", n % 20 + 0.5, n % 2] for n in range(140)], ["patient", "x", "outcome"])
    run = cli.fit("run", TABLE, "data.split=group:patient")
    assert (run.metrics["val/count"], run.metrics["test/count"]) == (14, 14)
    mean = json.loads((run.path / "preprocessing.json").read_text())["features"][0]["mean"]
    assert (mean * 16) % 1 == pytest.approx(0, abs=1e-6) and columns(cli.jobs[-1].out)["patient"][1] == "split"


def test_each_fold_fits_its_own_preprocessing(cli):
    write_csv("t.csv", people())
    cli("sweep run.dir=s sweep.folds=3", TABLE)
    assert len({path.read_text() for path in Path("s/trials").glob("*/preprocessing.json")}) == 3


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("", "", "is empty"),
        ("a,outcome\n", "", "no rows"),
        ("a,outcom\n1,2\n2,1\n", "", "outcom?"),
        ("a,outcome\n1,2\n2,2\n", "", "constant"),
        ("a,outcome\n1,2\n1,3\n", "", "no column to learn from"),
        ("a,outcome\n1,2\n2,1\n", "data.target=null", "has a, outcome"),
        ("name,kind\nant,bug\noak,tree\n", "data.target=1", "data.header"),
        ("shop,outcome\na,1\nb,2\nTotal,3\n", "", "line 4 begins with 'Total'"),
        ("shop,a,outcome\nx,4,1\ny,5,2\nTotal,9,3\n", "data.ignore=[shop]", "line 4 begins with 'Total'"),
        ("\0\1\2" * 9, "", "not a text file"),
        (",".join(["1"] * 30_000), "", "limit is 20,000"),
    ],
    ids=range(11),
)
def test_a_table_that_cannot_be_used_is_refused_by_cause(cli, text, options, expected):
    Path("t.csv").write_text(text)
    assert expected in cli.refused("fit", TABLE, options)


def test_a_config_file_may_name_columns_by_position(cli):
    write_csv("t.csv", people(), header=None)
    Path("c.yaml").write_text("defaults: [table]\ndata: {path: t.csv, target: -1, types: {3: category}}\n")
    cli.fit("run", "config=c.yaml train.steps=4 train.stop_at=2")
    assert columns(cli("resume run").out)["column3"] == ("category", "input")


def test_a_column_name_is_taken_literally(cli):
    write_csv("t.csv", [[n % 5, n % 2] for n in range(30)], ["a", "[b], C6H6(GT) ${x}"])
    assert "[b], C6H6(GT) ${x}" in cli("fit", TABLE, ["data.target=[b], C6H6(GT) ${x}"]).out


@given(st.lists(st.dictionaries(st.sampled_from("abc"), JSON_VALUES), min_size=1, max_size=6).filter(any))
def test_json_lines_read_as_the_json_module_reads_them(tmp_path_factory, records):
    path = tmp_path_factory.mktemp("json") / "t.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    table = Shards.open([path], Format(), ())
    spelt = [tuple(as_text(record.get(name)).strip() for name in table.names) for record in records]
    assert all_rows(table) == [row for row in spelt if any(row)]


def test_a_table_too_large_to_keep_is_read_again_to_the_same_end(cli):
    write_csv("t.csv", people())
    kept = cli.fit("kept", TABLE)
    assert_equal_runs(kept, cli.fit("again", TABLE, "data.memory_limit=1KB", env={"TRAINER_CACHE": "other"}))


def test_long_cells_do_not_make_large_chunks(tmp_path):
    write_csv(tmp_path / "t.csv", [[index, "word " * 10_000] for index in range(3_000)], ["y", "text"])
    sizes = [chunk[0].nbytes for chunk in Shards.open([tmp_path / "t.csv"], Format(), ["y"]).chunks(["text"])]
    assert sum(sizes) > 140e6 and max(sizes) < 80e6


@given(
    st.lists(st.tuples(*[st.text('aé,"\n\r', min_size=1, max_size=6).map("x{}x".format)] * 2), min_size=1, max_size=9),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.integers(4, 60),
)
def test_a_file_reads_the_same_wherever_its_blocks_are_cut(tmp_path_factory, rows, line_end, encoding, size):
    path = tmp_path_factory.mktemp("cut") / "t.csv"
    lines = [f'{index}" nail,"{a}","{b}",{index}' for index, (a, b) in enumerate(map(with_doubled_quotes, rows))]
    lines = [line if index % 4 == 3 else line.replace('" nail', "") for index, line in enumerate(lines)]
    path.write_bytes(line_end.join(["größe,a,b,n", *lines]).encode(encoding))
    with open(path, newline="", encoding=encoding) as file:
        expected = list(map(tuple, csv.reader(file)))[1:]
    with in_tiny_blocks(size):
        assert all_rows(Shards.open([path], Format(separator=",", encoding=encoding), ["a", "b"])) == expected


def with_doubled_quotes(cells):
    return [cell.replace('"', '""') for cell in cells]


USUAL_CELLS = [
    st.integers(-3, 3).map(str),
    st.sampled_from(["0", "0", "1.234", "12.500"]),
    st.sampled_from(["0.5", "-1.25", "7", "1e-3", "2E3", "1.234", "3.0"]),
    st.sampled_from(["1.0", "2.0", "", "NA"]),
]
ODD_CELLS = st.sampled_from([*"007 1,5 1,234 $2 ? . -200 -200.0 none inf 1e999 5. +4 0x10 a1 Total".split(), "", " 8 "])


@st.composite
def numeric_columns(draw, rows=24):
    usual = draw(st.sampled_from([*USUAL_CELLS, None]))
    cells = draw(st.lists(usual, min_size=rows, max_size=rows)) if usual is not None else list(map(str, range(rows)))
    for row, cell in draw(st.dictionaries(st.integers(0, rows - 1), ODD_CELLS, max_size=2)).items():
        cells[row] = cell
    return cells


@settings(max_examples=150)
@given(
    st.lists(numeric_columns(), min_size=3, max_size=3),
    st.sampled_from([{}, {}, {"missing": [-200]}, {"missing": ["A1"]}, {"decimal": "point"}, {"decimal": "comma"}]),
    st.sampled_from([{}, {"x": Column("x", "number", "comma")}]),
    st.sampled_from([60, 10_000]),
    st.sampled_from([0, 1 << 20]),
)
def test_plain_numbers_read_as_they_do_without_the_shortcut(tmp_path_factory, cells, keys, known, size, memory):
    path, names = tmp_path_factory.mktemp("plain") / "t.csv", ["x", "y", "z"]
    write_csv(path, zip(*cells, strict=True), names, delimiter=";")

    def read():
        table = Shards.open([path], Format(separator=";", **keys), names, memory)
        try:
            found = infer(table, names, known, features=names)
        except Refused as refusal:
            return str(refusal)
        stores = stores_in_passing(Selection(table, found, [])) if "number" in [column.kind for column in found] else ()
        return found, [(store.arrays["numbers"].tolist(), store.vocabularies) for store in stores]

    with in_tiny_blocks(size), mock.patch.object(pieces, "_MOST_BYTES", 1):
        quick = read()
        with mock.patch.object(plain_numbers, "read", return_value={}):
            np.testing.assert_equal(quick, read())


@pytest.mark.parametrize("decimal", [None, "comma"])
@pytest.mark.parametrize("more", [{}, {"nested": [1]}])
def test_a_json_number_keeps_its_value_among_decimal_commas(tmp_path, decimal, more):
    (tmp_path / "t.jsonl").write_text(json.dumps({"typed": 1.234, "spelt": "2,5", "grouped": "1.234", **more}))
    table = Shards.open([tmp_path / "t.jsonl"], Format(decimal=decimal), ())
    names = ["typed", "spelt", "grouped"]
    found = infer(table, names, {name: Column(name, "number", "comma") for name in names})
    (store,) = stores_in_passing(Selection(table, found, []))
    assert store.arrays["numbers"].tolist() == [[1.234, 2.5, 1234]]


def test_valid_utf8_is_read_as_utf8_however_untidy(tmp_path):
    (tmp_path / "t.csv").write_text("text\n" + "it\x92s £5, don\x92t ask\n" * 40, encoding="utf-8")
    assert decoding.is_utf8(decoding.encoding_of(tmp_path / "t.csv"))
