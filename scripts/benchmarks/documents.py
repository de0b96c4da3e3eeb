"""`config=text` on labelled documents, against scikit-learn's TF-IDF with logistic regression.

`python scripts/benchmarks/documents.py TRAIN.csv TEST.csv [key=value ...]` takes files with the columns `text` and
`label`, and prints each side's test accuracy. Seconds are processor time; scikit-learn's leave out starting Python.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

PEERS = {
    "scikit-learn's defaults": make_pipeline(TfidfVectorizer(), LogisticRegression()),
    "with sublinear counts and C=30": make_pipeline(TfidfVectorizer(sublinear_tf=True), LogisticRegression(C=30)),
}


def measure_trainer(train_path, test_path, keys):
    with tempfile.TemporaryDirectory() as scratch:
        data = [f"data.path={train_path}", f"data.test_path={test_path}", "data.target=label"]
        command = [sys.executable, "-m", "trainer", "fit", "config=text", *data, f"run.dir={scratch}/run", *keys]
        subprocess.run(["env", f"TRAINER_CACHE={scratch}/cache", *command], check=True, stdout=subprocess.DEVNULL)
        result = json.loads(Path(scratch, "run/result.json").read_text())
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return result["metrics"]["test/accuracy"], usage.ru_utime + usage.ru_stime


def measure_peer(peer, train_path, test_path):
    began = time.process_time()
    train, test = (pandas.read_csv(path, keep_default_na=False) for path in (train_path, test_path))
    accuracy = peer.fit(train.text, train.label).score(test.text, test.label)
    return accuracy, time.process_time() - began


if __name__ == "__main__":
    train_path, test_path, *keys = sys.argv[1:]
    figures = {"trainer": measure_trainer(train_path, test_path, keys)}
    figures |= {name: measure_peer(peer, train_path, test_path) for name, peer in PEERS.items()}
    for name, (accuracy, seconds) in figures.items():
        print(f"{name:32} {accuracy:.2%} in {seconds:.1f} s")
