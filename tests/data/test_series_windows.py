"""Drawn files of series, read and put through the default forecaster in this process."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from hypothesis import given
from hypothesis import strategies as st

from trainer.config.component import Component
from trainer.config.settings import DataConfig
from trainer.data.batch import Padded
from trainer.data.source import Epoch, Request
from trainer.data.sources.series import Series
from trainer.errors import Refused
from trainer.models.hybrid import Hybrid
from trainer.runner.group import Group

SHAPES = {
    "zeros": lambda generator, length: np.zeros(length),
    "counts": lambda generator, length: generator.poisson(0.2, length),
    "huge": lambda generator, length: 1e15 * generator.lognormal(0, 2, length),
    "tiny": lambda generator, length: 1e-12 * generator.normal(size=length).cumsum(),
    "level": lambda generator, length: np.full(length, -3.5),
}


def load(rows, **keys):
    with tempfile.TemporaryDirectory() as folder:
        rows.to_csv(path := Path(folder, "rows.csv"), index=False)
        config = DataConfig(Component("series"), path=(path,))
        arguments = ("past", "observed", "known", "calendar", "series")
        request = Request(config, 0, "values", print, lambda *_: None, model_arguments=arguments)
        return Series(target=["y"], id=["id"], **keys).load(request)


def batches(data, split):
    return [step.batch for step in data.splits[split].steps(Epoch(data.schema, Group(), batch_size=500))]


@st.composite
def panels(draw):
    """Series that end together, with rows and cells missing, in no order."""
    generator = np.random.default_rng(draw(st.integers(0, 99)))
    times = pd.date_range("2001-01-01", periods=60, freq=draw(st.sampled_from(["h", "D", "W", "MS", "YS"])))
    lengths = [draw(st.integers(8, 60)), *draw(st.lists(st.integers(1, 60), max_size=3))]
    rows = pd.concat(
        pd.DataFrame({"id": f"s{number}", "when": times[-length:], "step": np.arange(60 - length, 60)})
        for number, length in enumerate(lengths)
    )
    share = draw(st.sampled_from([0, 0.2]))
    rows = rows[(generator.random(len(rows)) >= share) | (rows.step == 59)]
    rows["is_blank"] = (generator.random(len(rows)) < share) & (rows.step < 59)
    return rows.sample(frac=1, random_state=0), generator


@given(panels(), st.integers(1, 20), st.integers(2, 40))
def test_a_window_holds_its_own_series_past_and_no_split_is_scored_on_an_earlier_ones_steps(panel, horizon, context):
    rows, _ = panel
    rows["y"] = (rows.id.str[1].astype(int) * 100 + rows.step + 1).mask(rows.is_blank)
    try:
        data = load(rows[["id", "when", "y"]], horizon=horizon, context=context)
    except Refused as refusal:
        assert "too few" in str(refusal) and (rows.is_blank.any() or len(rows) < 12)
        return
    latest = -1
    for split in data.splits:
        scored = []
        for batch in batches(data, split):
            target = batch.target if isinstance(batch.target, Padded) else (batch.target, batch.target > 0)
            values, mask = (part[..., 0] for part in target)
            origins = (values - torch.arange(horizon)).where(mask, -np.inf).amax(1, keepdim=True)
            assert (values == origins + torch.arange(horizon))[mask].all()
            observed = batch.input["observed"][:, :-1]
            assert (batch.input["past"][:, :-1, 0] == origins + torch.arange(-context, -1))[observed].all()
            scored += (values[mask] % 100).tolist()
        assert min(scored) > latest
        latest = max(scored)


@given(panels(), st.sampled_from(list(SHAPES)), st.sampled_from(list(SHAPES)), st.integers(1, 20), st.booleans())
def test_forecasts_and_gradients_are_finite_whatever_the_values(panel, target, other, horizon, is_known):
    rows, generator = panel
    rows["y"] = np.where(rows.is_blank, np.nan, SHAPES[target](generator, len(rows)))
    rows["x"] = np.where(generator.random(len(rows)) < 0.2, np.nan, SHAPES[other](generator, len(rows)))
    try:
        data = load(rows[["id", "when", "x", "y"]], horizon=horizon, known=["x"] * is_known)
    except Refused as refusal:
        assert "too few" in str(refusal)
        return
    model = Hybrid(data.schema, quantiles=(0.1, 0.9), width=8)
    torch.manual_seed(0)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    (batch,) = batches(data, "train")
    assert (batch.error_scales > 0).all()
    scaled = model(**batch.input) / batch.error_scales[..., :1]
    scaled.abs().mean().backward()
    assert scaled.isfinite().all() and all(parameter.grad.isfinite().all() for parameter in model.parameters())
