"""config=text on labelled documents, against scikit-learn's TF-IDF with logistic regression."""

import numpy as np
import onnxruntime
import pytest
from harness import ROOT, assert_equal_runs
from samples import read_csv, write_csv, write_documents
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import trainer
from trainer.data.encoders.terms import TermEncoder, learn_terms

SMS = ROOT.parent / "shared/data/text/sms.tsv"


def topics(count, length, classes):
    """Common words by Zipf's law, of which each class favours a few."""
    generator = np.random.default_rng(0)
    words = ["".join(generator.choice(list("abcdefghijklmnop"), 6)) for _ in range(2000)]
    odds = np.where(generator.random((classes, 2000)) < 0.05, 3, 1) / np.arange(20, 2020)
    labels = generator.integers(classes, size=count)
    return [
        (" ".join(generator.choice(words, length, p=odds[label] / odds[label].sum())), f"c{label}") for label in labels
    ]


def messages():
    if not SMS.exists():
        pytest.skip("needs ../shared/data")
    return [line.split("\t", 1)[::-1] for line in SMS.read_text().splitlines()[:1300]]


@pytest.mark.parametrize(
    ("rows", "count"),
    [(lambda: topics(360, 600, 4), 60), (lambda: topics(900, 60, 2), 400), (messages, 300)],
    ids=["few-and-long", "short", "sms"],
)
def test_the_default_is_no_worse_than_tf_idf_with_logistic_regression(cli, rows, count):
    rows = rows()
    write_csv("train.csv", rows[:count], ["text", "label"])
    write_csv("test.csv", rows[count:], ["text", "label"])
    run = cli.fit("run", "config=text data.path=train.csv data.test_path=test.csv data.target=label")
    peer = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(*zip(*rows[:count], strict=True))
    assert run.metrics["test/accuracy"] >= peer.score(*zip(*rows[count:], strict=True))


def test_the_end_of_a_long_document_counts_and_the_same_command_resumes(cli):
    write_documents("documents")
    for name, word in (("glad", "fine"), ("sad", "grim")):
        (cli.folder / f"{name}.txt").write_text("zzz " * 70_000 + word)
    whole = cli.fit("whole", "config=text data.path=documents")
    paused = cli.fit("paused", "config=text data.path=documents train.stop_at=7")
    cli.fit("paused", "config=text data.path=documents run.resume=true")
    assert_equal_runs(whole, paused)
    cli("predict whole glad.txt sad.txt out=p.csv")
    assert [row["prediction"] for row in read_csv("p.csv")] == ["glad", "sad"]


def test_a_number_can_be_the_target(cli):
    rows = [(f"day {day % 7} was {'very ' * (day % 2)}{('grim', 'fine')[day % 3 > 0]}", day) for day in range(200)]
    write_csv("t.csv", [(text, 1000.5 + 50 * (day % 3 > 0) + day % 2 * 7.25) for text, day in rows], ["text", "score"])
    assert cli.fit("run", "config=text data.path=t.csv data.target=score task=regression").metrics["test/r2"] > 0.95


def test_a_key_of_the_transformer_keeps_the_transformer(cli):
    write_documents("documents")
    for key in ("model=transformer", "model.depth=1", "data.context=16", "data.vocab_size=300"):
        assert "Transformer" in cli("check config=text data.path=documents", key).out
    printed = cli("check config=text data.path=documents optim=adam").out
    assert "BagOfWords" in printed and "torch.optim.Adam" in printed


def test_scripts_without_spaces_and_other_spellings_give_the_same_terms():
    encoder = TermEncoder(target=None, **learn_terms(["很好 Café", "很好 नमस्ते"], [0, 1]))
    assert {"很", "很 好", "café", "नमस्ते"} <= set(encoder.terms)
    terms, weights = encoder.encode(["CAFE\N{COMBINING ACUTE ACCENT}", "café", "unknown"]).values()
    assert terms.values[0].tolist() == terms.values[1].tolist() and weights.values.sum(1).tolist() == [1, 1, 0]


def test_the_onnx_graph_gives_the_same_scores(cli):
    write_documents("documents")
    cli.fit("run", "config=text data.path=documents train.steps=20")
    cli("export run out=model.onnx")
    trained = trainer.load("run")
    inputs = trained.encoder.encode(["so fine", "day 3 was so grim so grim"])
    given = {"terms": inputs["terms"].values, "terms_mask": inputs["terms"].mask, "weights": inputs["weights"].values}
    given["weights_mask"] = inputs["weights"].mask
    session = onnxruntime.InferenceSession("model.onnx")
    (output,) = session.run(None, {node.name: given[node.name].numpy() for node in session.get_inputs()})
    np.testing.assert_allclose(output, trained.outputs(inputs), rtol=1e-4, atol=1e-5)
