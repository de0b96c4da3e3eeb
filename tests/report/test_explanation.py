"""What a run's report explains: mistakes, columns, thresholds and forecasts."""

import base64
import html
import io
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import samples
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import Image
from sklearn import metrics
from test_report import HOSTILE, figures

from trainer.report.thresholds import Ranking


def section(heading, page="run/report.html"):
    text = Path(page).read_text()
    assert "Left out" not in text, text.partition("Left out")[2][:2000]
    return text.partition(f"<h2>{heading}")[2].partition("<h2>")[0]


def table_in(part):
    names, *rows = (
        list(map(html.unescape, re.findall(r"<t[hd][^>]*>(.*?)</t[hd]>", row))) for row in re.findall("<tr>.*", part)
    )
    return [dict(zip(names, row, strict=True)) for row in rows]


@given(st.lists(st.tuples(st.sampled_from([0, 0.1, 0.5, 0.7, 1]) | st.floats(0, 1), st.booleans()), min_size=2))
def test_the_curves_are_those_of_scikit_learn(pairs):
    scores, positive = map(np.array, zip(*pairs, strict=True))
    ranking = Ranking.of(scores.astype(float), positive)
    assume(ranking.has_both_outcomes)
    assert ranking.area_under_roc() == pytest.approx(metrics.roc_auc_score(positive, scores))
    assert ranking.average_precision() == pytest.approx(metrics.average_precision_score(positive, scores))
    assert ranking.counts_at(0.5) == (positive[scores >= 0.5].sum(), (~positive[scores >= 0.5]).sum())


def test_a_tables_report_shows_the_users_rows_the_column_that_matters_and_true_thresholds(cli):
    people = samples.people(400)
    for row in people[::7]:
        row[-1] = ""  # so that a row's place in the split is not its place in the file
    for row in people[1::5]:
        row[-2:] = HOSTILE, {"tall": "short", "short": "tall", "": ""}[row[-1]]
    samples.write_csv("t.csv", people)
    fit = "config=table model=mlp data.path=t.csv data.target=outcome data.ignore=[note] optim.lr=0.01 train.steps=60"
    cli.fit("run", fit)
    cli("report run")
    mistakes, by_id = table_in(section("The worst mistakes")), {row["id"]: row for row in samples.read_csv("t.csv")}
    assert len(mistakes) > 3 and any(row["note"] == HOSTILE for row in mistakes)
    assert "<script" not in Path("run/report.html").read_text()
    for row in mistakes:
        assert not row.pop("predicted").startswith(row["actual"])
        assert {"outcome": row.pop("actual"), **row} == by_id[row["id"]]
    assert list(mistakes[0])[:2] == ["id", "height"]
    assert ">height<" in figures("run/report.html")["Permutation importance"]

    cli.fit("own", fit, "data.val_path=t.csv")
    cli("report own")
    cli("predict own t.csv keep=[outcome] out=p.csv")
    predicted = [row for row in samples.read_csv("p.csv") if row["outcome"]]
    is_tall, scores = [row["outcome"] == "tall" for row in predicted], [float(r["probability_tall"]) for r in predicted]
    for row in table_in(section("Probabilities", "own/report.html")):
        flagged = np.array(scores) >= float(row["threshold"])
        assert row["recall"] == f"{metrics.recall_score(is_tall, flagged):.1%}"
        assert row["precision"] == (f"{metrics.precision_score(is_tall, flagged):.1%}" if flagged.any() else "-")
    assert f"{metrics.roc_auc_score(is_tall, scores):.3f}" in figures("own/report.html")["ROC"]


def test_a_mislabelled_image_or_text_comes_first_as_it_was_given(cli):
    for split in ("train", "val"):
        samples.write_images(f"photos/{split}", 12)
        samples.write_documents(f"letters/{split}", 12)
    shutil.copy("photos/val/red/3.png", "photos/val/green/wrong.png")
    cli.fit("run", "data=images data.path=photos data.test_fraction=0 optim.lr=0.01 data.size=4")
    cli("report run")
    (image,) = re.findall(r'src="data:image/png;base64,([^"]+)"', part := section("The worst mistakes"))
    shown = np.array(Image.open(io.BytesIO(base64.b64decode(image))))
    assert "green/wrong.png" in part and (shown == np.array(Image.open("photos/val/red/3.png"))).all()

    Path("letters/val/sad/wrong.txt").write_text("day 1 was so fine so fine <b>")
    cli.fit("text", "config=text data.path=letters data.test_fraction=0")
    cli("report text")
    first = section("The worst mistakes", "text/report.html").split('class="card"')[1]
    assert "day 1 was so fine so fine &lt;b&gt;" in first and "sad/wrong.txt" in first


def test_forecasts_are_drawn_over_their_history_beside_the_named_losses(cli):
    rows = [[shop, *row[:2]] for shop in ("north", "south") for row in samples.write_series("s.csv", 120)]
    samples.write_csv("s.csv", rows, ["shop", "when", "load"])
    cli.fit("run", "config=series data.path=s.csv data.horizon=6 task.quantiles=[0.1,0.9] train.steps=3")
    cli("report run")
    drawn = figures("run/report.html")
    assert section("Forecasts on the test split") and {"load, shop north", "grad_norm", "quantiles"} <= drawn.keys()
    assert "q0.1 to q0.9" in drawn["load, shop south"] and "2021-03-05" in drawn["load, shop south"]
