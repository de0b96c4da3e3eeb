"""Public files as they were published. They are not part of the project: these tests skip without ../shared/data."""

import json
import re
import tarfile
from pathlib import Path

import pytest
from harness import ROOT
from samples import read_csv

DATA = ROOT.parent / "shared" / "data"
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="the public data in ../shared/data is not here")


def samples(out):
    return sum(
        int(count.replace(",", ""))
        for count in re.findall(r"([\d,]+) (?:train|val|test)", out.partition("data    ")[2].splitlines()[0])
    )


@pytest.mark.parametrize(
    ("file", "target", "rows"),
    [
        ("tables/titanic.csv", "Survived", 891),
        ("tables/adult.data", "-1", 32_561),
        ("tables/california_housing.csv", "median_house_value", 20_640),
        ("tables/penguins.csv", "species", 344),
        ("tables/winequality-red.csv", "quality", 1_599),
        ("tables/AirQualityUCI.csv", "C6H6(GT)", 9_357),
        ("tables/AirQualityUCI.xlsx", "C6H6(GT)", 9_357),
        ("tables/montreal_bikes.csv", "Berri 1", 310),
        ("tables/nasa_gistemp.csv", "J-D", 143),
        ("tables/chipotle.tsv", "item_price", 4_622),
        ("tables/athletes.parquet", "sex", 11_538),
        ("text/sms.tsv", "0", 5_574),
    ],
)
def test_each_table_trains_and_predicts(cli, file, target, rows):
    cli.fit("run", "config=table train.steps=3", [f"data.path={DATA / file}", f"data.target={target}"])
    assert samples(cli.jobs[-1].out) == rows and "data.split=group" not in cli.jobs[-1].out
    assert "training" not in cli("predict run out=p.csv", [DATA / file]).out
    assert len(read_csv("p.csv")) == rows


def test_the_labels_of_the_adult_test_file_match_despite_their_full_stop(cli):
    options = [
        "config=table",
        "train.steps=3",
        "data.target=-1",
        f"data.path={DATA}/tables/adult.data",
        f"data.test_path={DATA}/tables/adult.test",
    ]
    assert cli.fit("run", options).metrics["test/count"] == 16_281
    assert "'>50K.' as '>50K'" in cli.jobs[-1].out and "training" not in cli.jobs[-1].out


def test_the_air_quality_table_is_the_same_as_csv_and_as_a_spreadsheet(cli):
    options = "config=table train.steps=1 data.target=C6H6(GT) data.missing=[-200]"
    runs = [cli.fit(kind, options, [f"data.path={DATA}/tables/AirQualityUCI.{kind}"]) for kind in ("csv", "xlsx")]
    fitted = [json.loads((run.path / "preprocessing.json").read_text())["features"] for run in runs]
    assert [[(each["name"], each["kind"]) for each in features] for features in fitted[:1]] == [
        [(each["name"], each["kind"]) for each in fitted[1]]
    ]
    assert [each["mean"] for each in fitted[0]] == pytest.approx([each["mean"] for each in fitted[1]], rel=1e-3)
    assert runs[0].record["schema"]["inputs"]["input"]["shape"] == runs[1].record["schema"]["inputs"]["input"]["shape"]
    assert samples(cli.jobs[0].out) == samples(cli.jobs[1].out) == 9_357 - 366


@pytest.mark.parametrize(
    ("file", "first"), [("ETTh1.csv", "2018-06-26 20:00:00"), ("airline-passengers.csv", "1961-01-01")]
)
def test_each_series_trains_and_forecasts(cli, file, first):
    cli.fit("run", "config=series train.steps=3", [f"data.path={DATA}/series/{file}"])
    cli("predict run out=p.csv", [DATA / "series" / file])
    assert next(iter(read_csv("p.csv")[0].values())) == first


def test_shakespeare_trains_and_generates(cli):
    cli.fit("run", "config=text train.steps=3 model.depth=1", [f"data.path={DATA}/text/tinyshakespeare.txt"])
    assert len(json.loads(Path("run/preprocessing.json").read_text())["characters"]) == 65
    assert len(cli("predict run prompt=ROMEO: length=20").out) == 27


def test_the_photos_train_and_predict(cli):
    with tarfile.open(DATA / "images/ants_bees.tar.gz") as archive:
        archive.extractall(filter="data")
    cli.fit("run", "config=images data.path=ants_bees train.steps=2 data.test_fraction=0")
    assert "244 train, 153 val" in cli.jobs[-1].out
    cli("predict run ants_bees/val out=p.csv")
    assert len(read_csv("p.csv")) == 153
