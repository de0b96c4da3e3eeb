"""`config=series` against statsforecast's AutoETS and AutoTheta, on values that none of them was given.

`python scripts/benchmarks/series.py [SET ...] [key=value ...]` prints MASE, its ratio to the better peer's, and how
much the 80% interval covers if `task.quantiles=[0.1,0.9]` is among the keys. Seconds are those of whole processes on
one thread, to fit and to predict. The peers' figures come from series_peers.json; `--peers` measures them anew.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas
from series_sets import REPORTED, problems

PEERS = Path(__file__).with_name("series_peers.json")


def cpu_seconds(whose):
    usage = resource.getrusage(whose)
    return usage.ru_utime + usage.ru_stime


def measure_peers(problem):
    """Their seconds leave out starting Python and importing."""
    from statsforecast.models import AutoETS, AutoTheta

    figures = {}
    for peer in (AutoETS, AutoTheta):
        began, model = cpu_seconds(resource.RUSAGE_SELF), peer(season_length=problem.season)
        forecasts = [model.forecast(values[: -problem.horizon], problem.horizon)["mean"] for values in problem.series]
        seconds = cpu_seconds(resource.RUSAGE_SELF) - began
        figures[peer.__name__] = {"mase": round(problem.mase(np.stack(forecasts)), 4), "seconds": round(seconds, 1)}
    return figures


def forecast(problem, keys):
    with tempfile.TemporaryDirectory() as scratch:
        problem.history().to_csv(Path(scratch, "history.csv"), index=False)
        fit = f"fit config=series data.path=history.csv data.horizon={problem.horizon} run.dir=run runner.threads=1"
        for words in ([*fit.split(), *keys], ["predict", "run", "history.csv", "out=forecast.csv"]):
            environment = os.environ | {"TRAINER_CACHE": f"{scratch}/cache", "OMP_NUM_THREADS": "1"}
            command = [sys.executable, "-m", "trainer", *words]
            subprocess.run(command, cwd=scratch, env=environment, check=True, stdout=subprocess.DEVNULL)
        return pandas.read_csv(Path(scratch, "forecast.csv"))


def report(name, keys, peers):
    ratios = []
    for problem in problems(name):
        began = cpu_seconds(resource.RUSAGE_CHILDREN)
        table = forecast(problem, keys)
        seconds = cpu_seconds(resource.RUSAGE_CHILDREN) - began
        mase, ets, theta = problem.mase(table["prediction"].to_numpy()), *peers[problem.name].values()
        ratios.append(mase / min(ets["mase"], theta["mase"]))
        line = f"{problem.name:16} {len(problem.series):4} series  MASE {mase:.3f}  ratio {ratios[-1]:.3f}  "
        line += f"{seconds:5.1f} s  (AutoETS {ets['mase']:.3f} in {ets['seconds']} s, AutoTheta {theta['mase']:.3f})"
        if "prediction_q0.1" in table:
            actual = problem.actual().ravel()
            line += (
                f"  covers {((table['prediction_q0.1'] <= actual) & (actual <= table['prediction_q0.9'])).mean():.1%}"
            )
        print(line, flush=True)
    if len(ratios) > 1:
        print(f"{name:16} mean ratio {np.mean(ratios):.3f}")


if __name__ == "__main__":
    known = json.loads(PEERS.read_text()) if PEERS.exists() else {}
    for chosen in [word for word in sys.argv[1:] if "=" not in word and word != "--peers"] or REPORTED:
        if "--peers" in sys.argv:
            known |= {problem.name: measure_peers(problem) for problem in problems(chosen)}
            PEERS.write_text("{\n" + ",\n".join(f'  "{name}": {json.dumps(known[name])}' for name in known) + "\n}\n")
        else:
            report(chosen, [word for word in sys.argv[1:] if "=" in word], known)
