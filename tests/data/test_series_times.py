"""The times and ids of a series file, in the forms that people write them."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainer.config.component import Component
from trainer.config.settings import DataConfig
from trainer.data.readers.series.frequency import Frequency
from trainer.data.source import Request
from trainer.data.sources.series import Series
from trainer.errors import Refused

DAY = pd.Timedelta(days=1)
RANDOM = np.random.default_rng(0)


@pytest.fixture
def read(tmp_path):
    """The encoder of a table, the last context of each series, and the columns that go beside its forecast."""

    def read(rows, **keys):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.csv"
        rows.to_csv(path, index=False)
        config = DataConfig(Component("series"), path=(path,))
        request = Request(config, 0, "values", print, lambda *_: None, model_arguments=("past", "observed"))
        source = Series(target=["y"], horizon=2, context=12, **keys)
        data = source.load(request)
        (inputs,) = source.unlabelled([path], data.schema, data.encoder, request)
        return data.encoder, inputs.batch.input["past"][..., 0].tolist(), inputs.beside

    return read


def digits(pattern):
    return lambda times: {"when": times.strftime(pattern).astype(int)}


def weeks(times):
    return {"Year": times.isocalendar().year.to_numpy(), "Week": times.isocalendar().week.to_numpy()}


SPELLINGS = {
    "yyyymmdd": ("D", digits("%Y%m%d")),
    "yyyymmddhh": ("h", digits("%Y%m%d%H")),
    "yyyymm": ("MS", lambda times: {"period": times.year * 100 + times.month}),
    "unix": ("15min", lambda times: {"timestamp": times.as_unit("s").astype(int)}),
    "parts": ("D", lambda times: {"day": times.day, "month": times.month, "year": times.year}),
    "hours": ("h", lambda times: {"Year": times.year, "Month": times.month, "Day": times.day, "Hour": times.hour}),
    "quarters": ("QS", lambda times: {"year": times.year, "quarter": times.quarter}),
    "weeks": ("W-MON", weeks),
    "days of the year": ("D", lambda times: {"year": times.year, "day": times.day_of_year}),
    "seconds of the day": ("D", lambda times: {"time": 34_200 + (times - times[0]).days / 2}),
    "years": ("YS", lambda times: {"year": times.year}),
    "steps": ("D", lambda times: {"t": (times - times[0]).days * 5}),
}
AS_DATES = {
    "date and hour": ("h", lambda times: {"when": times.strftime("%d.%m.%Y"), "hr": times.hour}),
    "after a constant date": ("D", lambda times: {"exported": "2030-01-13", "when": times}),
    "one day": ("min", lambda times: {"when": times.strftime("%Y-%m-%d"), "clock": times.strftime("%H:%M")}),
    "2024Q1": ("QS", lambda times: {"when": times.to_period("Q").astype(str)}),
    "2024-W01": ("W-MON", lambda times: {"when": times.strftime("%G-W%V")}),
    "serial days": ("MS", lambda times: {"Month": (times - pd.Timestamp("1899-12-30")).days}),
    "serial hours": ("h", lambda times: {"time": np.round((times - pd.Timestamp("1899-12-30")) / DAY, 6)}),
    "month ends": ("ME", lambda times: {"when": times}),
    "weekdays": ("B", lambda times: {"when": times}),
    "four weeks": ("28D", lambda times: {"when": times}),
}


@pytest.mark.parametrize("name", SPELLINGS | AS_DATES)
def test_times_set_the_order_and_the_gaps_and_go_on(read, name):
    frequency, spell = (SPELLINGS | AS_DATES)[name]
    times = pd.date_range("2019-12-30", periods=62, freq=frequency)
    rows = pd.DataFrame(spell(times)).assign(y=np.arange(62) + 0.5)
    _, past, beside = read(rows[:60].drop(index=55).sample(frac=1, random_state=0))
    assert past == [[step + 0.5 - (step == 55) for step in range(48, 60)]]
    if name in SPELLINGS:
        assert beside == rows[60:].drop(columns="y").to_dict("list")
    else:
        (written,) = beside.values()
        assert list(pd.to_datetime(written)) == list(times[60:])


def test_months_by_name_and_a_season_without_dates(read):
    times = pd.date_range("2019-01", periods=59, freq="MS")
    rows = pd.DataFrame({"Year": times.year, "Month": times.month_name(), "y": np.arange(59.0) + 0.5})
    assert read(rows[::-1])[2] == {"Year": [2023, 2024], "Month": [12, 1]}
    noise = RANDOM.normal(size=200)
    assert read(pd.DataFrame({"y": noise + np.resize([5, 0, 1, -4, 2], 200)}))[0].target.season == 5
    assert read(pd.DataFrame({"y": noise.cumsum()}))[0].target.season == 1


def test_rows_in_one_step_are_averaged(read):
    rows = pd.DataFrame({"when": pd.date_range("2024-01-01", periods=48, freq="12h"), "y": np.arange(48.0) + 0.25})
    _, past, beside = read(rows, frequency="day")
    assert past == [[2 * day + 0.75 for day in range(12, 24)]] and beside == {"when": ["2024-01-25", "2024-01-26"]}


def sensors(column, offsets, jitter=0):
    hours = pd.date_range("2024-01-01", periods=200, freq="h")
    return pd.concat(
        pd.DataFrame(
            {
                column: name,
                "when": hours + pd.to_timedelta(offset * 60 + RANDOM.integers(0, jitter + 1, 200), "s"),
                "y": 100.0 * len(name) + RANDOM.random(200),
            }
        )
        for name, offset in offsets.items()
    )


def test_series_that_report_at_different_moments_are_never_merged(read):
    for rows in (
        sensors("sensor", {"a": 0, "bb": 30}).sort_values("when"),
        sensors("what", {"a": 0, "bb": 30}),
        sensors("what", {"Oslo": 0, "Monaco": 30}),  # which begins as Monday does
        sensors("what", {"a": 0, "bb": 7, "ccc": 20}, jitter=50).sort_values("when"),
        sensors("what", {"a": 0, "bb": 0}, jitter=3_000).sort_values("when"),
    ):
        encoder, past, _ = read(rows)
        assert encoder.layout.ids == [rows.columns[0]] and encoder.layout.frequency == Frequency("seconds", 3_600)
        assert np.ptp(past, axis=1).max() < 1
    in_doubt = sensors("what", {"a": 0, "bb": 30}).sort_values("when")
    with pytest.raises(Refused, match=r"set data\.id=what"):
        read(in_doubt)
    assert read(in_doubt, id=[])[0].layout.frequency == Frequency("seconds", 1_800)


@pytest.mark.parametrize(
    ("names", "slip", "count", "notice"),
    [
        (["north", "south"], "NORTH", 40, None),
        (["north", "south"], "nroth", 1, "very few rows: 'nroth' (1)"),
        (["north", "south"], "", 2, "very few rows: '' (2)"),
        (["A", "B"], "a", 40, "different series: 'A' and 'a'"),
        (["Café 07", "Café 70"], "cafe-7", 40, "different series: 'Café 07' and 'cafe-7'"),
    ],
)
def test_an_id_that_is_spelt_another_way_is_matched_or_pointed_out(read, capsys, names, slip, count, notice):
    days = pd.date_range("2024-01-01", periods=90)
    rows = pd.DataFrame({"store": np.repeat(names, 90), "when": np.tile(days, 2), "y": RANDOM.random(180)})
    rows.loc[10 : 9 + count, "store"] = slip
    encoder, _, _ = read(rows)
    printed = capsys.readouterr().out
    if notice:
        assert len(encoder.series) == 3 and notice in printed
    else:
        assert len(encoder.series) == 2 and "taken as" not in printed


def test_ids_are_told_from_other_columns(read):
    days = pd.date_range("2024-01-01", periods=90)
    one = pd.DataFrame({"when": days, "name": days.day_name(), "sky": RANDOM.choice(["wet", "dry"], 90)})
    assert read(one.assign(y=RANDOM.random(90)))[0].layout.ids == []
    rows = pd.concat(
        one.assign(outlet=outlet, kind=kind, area=f"r{outlet // 2}") for outlet in (1, 2, 3) for kind in "xy"
    )
    rows = rows.assign(visitors=RANDOM.integers(0, 150, len(rows)), y=RANDOM.random(len(rows)))
    encoder, _, beside = read(rows)
    assert encoder.layout.ids == ["outlet", "kind"] and beside["outlet"] == [1] * 4 + [2] * 4 + [3] * 4
    with pytest.raises(Refused, match="not one series"):
        read(rows.drop(columns=["outlet", "area"]))


@given(
    st.sampled_from(["min", "15min", "h", "D", "B", "W", "MS", "ME", "QS", "QE", "YS", "YE"]),
    st.dates(pd.Timestamp("1900").date(), pd.Timestamp("2100").date()),
    st.sets(st.integers(1, 38), max_size=15),
)
def test_the_grid_is_that_of_pandas_whichever_rows_are_absent(name, start, absent):
    every = pd.date_range(start, periods=45, freq=name).as_unit("s").astype(int).to_numpy(float)
    steps = np.array([step for step in range(40) if step not in absent])
    frequency = Frequency.of(every[steps], np.diff(every[steps]), are_dates=True)
    assert frequency.steps_between(every[:1], every[steps]).tolist() == steps.tolist()
    assert frequency.shift(every[39:40], np.arange(1, 6)).tolist() == every[40:].tolist()
