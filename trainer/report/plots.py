"""The report's figures, drawn by matplotlib as SVG images."""

import base64
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image

from trainer.report.text import harmless, value

THUMBNAIL_SIDE = 160
_STYLE = {
    "text.parse_math": False,  # a $ in a user's label is a dollar
    "axes.formatter.use_mathtext": False,
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_MOST_NAMED, _MOST_POINTS, _MOST_DOTS, _MOST_CLASSES = 8, 1_000, 5_000, 30


class Plots:
    """A row of figures, each kept as (title, data URL)."""

    def __init__(self) -> None:
        self.images: list[tuple[str, str]] = []

    @contextmanager
    def _axes(self, title: str, height: float = 3.0) -> Iterator[Axes]:
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):  # type: ignore[arg-type]
            figure = Figure(figsize=(4.6, height), layout="constrained")
            yield figure.subplots()
            figure.savefig(content := io.BytesIO(), format="svg", dpi=150)
        self.images.append((title, data_url("image/svg+xml", content.getvalue())))

    def curves(self, title: str, lines: Mapping[str, Sequence[tuple[float, float]]]) -> None:
        """The first few lines get a colour and a name; the rest stand behind them in grey."""
        with self._axes(title) as axes:
            named: dict[Any, str] = {}
            for index, (name, points) in enumerate(lines.items()):
                shown = [*points[: -1 : 1 + len(points) // _MOST_POINTS], points[-1]]
                style: dict[str, Any] = {} if index < _MOST_NAMED else {"color": "0.85", "zorder": 1}
                marker = "." if len(shown) < 30 else ""
                (line,) = axes.plot(*zip(*shown, strict=True), marker=marker, linewidth=1.2, **style)
                if index < _MOST_NAMED:
                    named[line] = _label(name)
            axes.set_xlabel("step")
            _log_if_wide(axes, "y", [y for points in lines.values() for _, y in points])
            if list(lines) != [title]:
                axes.legend(list(named), list(named.values()), frameon=False, fontsize=8)

    def bars(self, title: str, amounts: Mapping[str, float], unit: str) -> None:
        with self._axes(title, height=0.8 + 0.24 * len(amounts)) as axes:
            axes.barh(range(len(amounts)), list(amounts.values()))
            for row, amount in enumerate(amounts.values()):
                axes.text(max(0, amount), row, f" {amount:.3g}", va="center")
            axes.set_yticks(range(len(amounts)), list(map(_label, amounts)))
            axes.invert_yaxis()
            axes.margins(x=0.15, y=0.02)
            axes.set_xlabel(unit)

    def against(self, key: str, metric: str, points: Sequence[tuple[Any, float]]) -> None:
        settings, scores = zip(*points, strict=True)
        with self._axes(f"{metric} against {key}") as axes:
            if all(map(is_number, settings)):
                axes.scatter(settings, scores, s=18)
                _log_if_wide(axes, "x", settings)
            else:
                axes.scatter([_label(value(setting)) for setting in settings], scores, s=18)
                axes.margins(x=0.2)
            _log_if_wide(axes, "y", scores)
            axes.set(xlabel=_label(key), ylabel=_label(metric))

    def confusion(self, classes: Sequence[int | str], actual: NDArray[Any], predicted: NDArray[Any]) -> None:
        shown = np.sort(np.argsort(-np.bincount(actual, minlength=len(classes)), kind="stable")[:_MOST_CLASSES])
        counts = np.array([np.bincount(predicted[actual == row], minlength=len(classes))[shown] for row in shown])
        which = f" of the {len(shown)} commonest classes" if len(shown) < len(classes) else ""
        with self._axes(f"Confusion matrix{which}", height=4.2) as axes:
            axes.imshow(np.log1p(counts), cmap="Blues", vmin=0, interpolation="none")
            names = [_label(classes[index]) for index in shown]
            axes.set_xticks(range(len(shown)), names, rotation=90 if max(map(len, names)) > 3 else 0)
            axes.set_yticks(range(len(shown)), names)
            axes.set(xlabel="predicted", ylabel="actual")
            for (row, column), count in np.ndenumerate(counts):
                if count and len(shown) <= 15:
                    colour = "white" if np.log1p(count) > 0.6 * np.log1p(counts.max()) else "black"
                    axes.text(column, row, str(count), ha="center", va="center", color=colour, fontsize=8)

    def shares(self, title: str, lines: Mapping[str, tuple[Any, Any]], x: str, y: str, diagonal: bool = False) -> None:
        """Curves within the unit square, such as ROC curves."""
        with self._axes(title, height=3.6) as axes:
            if diagonal:
                axes.plot([0, 1], [0, 1], color="0.7", linewidth=0.8, linestyle="--")
            drawn = []
            for xs, ys in lines.values():
                shown = np.unique(np.linspace(0, len(xs) - 1, _MOST_POINTS).round().astype(int))
                marker = "." if len(xs) <= 10 else ""
                drawn += axes.plot(np.take(xs, shown), np.take(ys, shown), marker=marker, linewidth=1.2)
            axes.set(xlabel=x, ylabel=y, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
            axes.legend(drawn, list(map(_label, lines)), frameon=False, fontsize=8)

    def forecast(self, title: str, times: list[str], actual: NDArray[Any], lines: Mapping[str, NDArray[Any]]) -> None:
        """`actual` starts at the first time. `lines`, the prediction and any quantiles, end at the last."""
        prediction, *quantiles = lines.values()
        ahead = np.arange(len(times) - len(prediction), len(times))
        with self._axes(title) as axes:
            axes.plot(actual, color="0.35", linewidth=1, marker="." if len(actual) < 60 else "", label="actual")
            axes.plot(ahead, prediction, color="C1", linewidth=1.5, marker="." * (len(ahead) < 15), label="forecast")
            if quantiles:
                low, high = quantiles[0], quantiles[-1] if len(quantiles) > 1 else prediction
                levels = [name.removeprefix("prediction_") for name in list(lines)[1:]]
                label = " to ".join(dict.fromkeys([levels[0], levels[-1]]))
                axes.fill_between(ahead, low, high, color="C1", alpha=0.2, linewidth=0, label=label)
            axes.axvline(ahead[0] - 0.5, color="0.7", linewidth=0.8, linestyle="--")
            ticks = (np.array([0.12, 0.5, 0.88]) * (len(times) - 1)).round().astype(int)
            axes.set_xticks(ticks, [_label(times[tick]) for tick in ticks], fontsize=8)
            axes.legend(frameon=False, fontsize=8, loc="lower left", bbox_to_anchor=(0, 1), ncols=3, borderaxespad=0)

    def predicted_against_actual(self, actual: NDArray[Any], predicted: NDArray[Any]) -> None:
        stride = 1 + len(actual) // _MOST_DOTS
        with self._axes("Predicted against actual") as axes:
            axes.scatter(actual[::stride], predicted[::stride], s=6, alpha=0.5, rasterized=True)
            axes.plot(*[[actual.min(), actual.max()]] * 2, color="black", linewidth=0.8)
            axes.set(xlabel="actual", ylabel="predicted")

    def residuals(self, actual: NDArray[Any], predicted: NDArray[Any]) -> None:
        stride = 1 + len(actual) // _MOST_DOTS
        with self._axes("Residuals") as axes:
            axes.scatter(predicted[::stride], (actual - predicted)[::stride], s=6, alpha=0.5, rasterized=True)
            axes.axhline(0, color="black", linewidth=0.8)
            axes.set(xlabel="predicted", ylabel="actual less predicted")


def thumbnail(image: NDArray[Any]) -> str:
    """A data URL of (height, width) or (height, width, channel). Values beyond 0 to 1 are brought within that."""
    low, high = (0, 255) if image.dtype == np.uint8 else (min(0, image.min()), max(1, image.max()))
    pixels = (255 * (np.atleast_3d(image).astype(float) - low) / (high - low)).round().astype(np.uint8)
    picture = Image.fromarray(pixels if pixels.shape[2] in (3, 4) else pixels[..., 0])
    picture.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    picture.save(content := io.BytesIO(), "PNG")
    return data_url("image/png", content.getvalue())


def data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def is_number(setting: Any) -> bool:
    return isinstance(setting, int | float) and not isinstance(setting, bool)


def _label(text: object) -> str:
    label = harmless(text)
    return label if len(label) <= 32 else f"…{label[-31:]}"


def _log_if_wide(axes: Axes, which: str, values: Sequence[float]) -> None:
    if min(values) > 0 and max(values) > 30 * min(values):
        axes.set(**{f"{which}scale": "log"})
        axis = getattr(axes, f"{which}axis")
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")
