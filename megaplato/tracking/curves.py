"""Plots the metrics of one run, or of several together, to a PNG file. This needs no W&B account."""

import io
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from megaplato.folders import write_atomically
from megaplato.storage.metrics_file import MetricsFile
from megaplato.terminal import printable
from megaplato.tracking.history import MetricHistory
from megaplato.tracking.panels import HEALTHY_VALUES, PANELS

if TYPE_CHECKING:  # matplotlib is slow to import, and only rank 0 needs it
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_COLUMNS = 3
_WIDE_RANGE = 30  # values that span this factor get a logarithmic axis
_SMOOTHING = 40  # a smoothed point is the mean of those within 1/40 of the run on either side
_UNSMOOTHED = ("valid/", "train/lr", "train/loss_scale", "perf/peak_memory_gb", "perf/goodput", *HEALTHY_VALUES)
_CHINESE_FONTS = ("Noto Sans CJK", "Source Han Sans", "WenQuanYi", "PingFang", "Microsoft YaHei")
_SOFTWARE = "megaplato"


class Chart(NamedTuple):
    title: str
    keys: Sequence[str]  # the names of its metrics
    runs: Sequence[str]  # the labels of its runs


def draw_curves(metrics: MetricsFile, picture: Path) -> None:
    history = MetricHistory.read(metrics)
    title = str(picture.parent)
    if (best := history.best_step) is not None:
        title += f": the lowest validation loss is {history.series['valid/loss'][best]:.4g}, at step {best:,}"
    draw(title, {"": history}, picture, {"": ""})


def draw(title: str, runs: Mapping[str, MetricHistory], picture: Path, objectives: Mapping[str, str]) -> bool:
    """Writes the picture. `runs` and `objectives` are keyed by label. Returns False if there is nothing to plot."""
    import matplotlib
    from matplotlib.font_manager import get_font_names

    charts = [
        chart for chart in _charts(objectives) if any(_is_informative(runs[label], chart) for label in chart.runs)
    ]
    if not charts:
        return False
    # A folder's name may be Chinese.
    fonts = ["DejaVu Sans", *sorted(name for name in get_font_names() if name.startswith(_CHINESE_FONTS))]
    content = io.BytesIO()
    with matplotlib.rc_context({"font.family": fonts}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = _figure(printable(title), runs, charts)
        figure.savefig(content, format="png", dpi=80, metadata={"Software": _SOFTWARE})
    write_atomically(picture, content.getvalue())
    return True


def _is_informative(history: MetricHistory, chart: Chart) -> bool:
    """Returns whether the run has logged anything for this chart, other than the constant of a healthy run."""
    return any(value != HEALTHY_VALUES.get(key) for key in chart.keys for value in history.series.get(key, {}).values())


def _charts(objectives: Mapping[str, str]) -> Iterator[Chart]:
    """Yields the charts. Different objectives' losses are not comparable, so each gets a loss chart of its own."""
    names = dict.fromkeys(objectives.values())
    for section in PANELS.values():
        for title, keys in section.items():
            if "train/loss" in keys and len(names) > 1:
                for name in names:
                    yield Chart(f"{title}: {name}", keys, [label for label in objectives if objectives[label] == name])
            else:
                yield Chart(title, keys, list(objectives))


def is_our_picture(path: Path) -> bool:
    with path.open("rb") as file:
        return f"tEXtSoftware\0{_SOFTWARE}".encode() in file.read(1024)


def _figure(title: str, runs: Mapping[str, MetricHistory], charts: Sequence[Chart]) -> "Figure":
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    rows = math.ceil(len(charts) / _COLUMNS)
    legend_rows = len(runs) if len(runs) > 1 else 0
    head = 1.0 + 0.24 * legend_rows  # inches above the charts
    height = head + 3 * rows
    figure = Figure((4.5 * _COLUMNS, height))
    figure.subplots_adjust(left=0.06, right=0.98, bottom=0.5 / height, top=1 - head / height, wspace=0.25, hspace=0.45)
    figure.suptitle(title, y=1 - 0.1 / height, fontsize="x-large", parse_math=False)
    key = "Lines are training, smoothed over its faint raw values. Dots are validation, and a star is the best step."
    figure.text(0.5, 1 - 0.55 / height, key, ha="center", color="dimgray")
    if legend_rows:
        lines = [Line2D([], [], color=colour) for colour in _colours(len(runs))]
        place = 0.5, 1 - 0.6 / height
        legend = figure.legend(lines, [*map(printable, runs)], loc="upper center", bbox_to_anchor=place, frameon=False)
        for label in legend.get_texts():
            label.set_parse_math(False)
    for number, chart in enumerate(charts, 1):
        _chart(figure.add_subplot(rows, _COLUMNS, number, title=chart.title, xlabel="step"), chart, runs)
    return figure


def _colours(count: int) -> list[str]:
    """Returns `count` distinct colours. Matplotlib's default ones repeat after ten."""
    from matplotlib import colormaps, colors

    if count <= 10:
        return [f"C{number}" for number in range(count)]
    return [colors.to_hex(colormaps["turbo"](place)) for place in np.linspace(0, 1, count)]


def _chart(axes: "Axes", chart: Chart, runs: Mapping[str, MetricHistory]) -> None:
    """Draws one chart. A colour stands for a run or, if there is only one run, for a metric."""
    shown: list[float] = []
    for (label, history), colour in zip(runs.items(), _colours(len(runs)), strict=True):
        own = [key for key in chart.keys if key in history.series and label in chart.runs]
        for number, key in enumerate(own):
            _plot(axes, history, key, colour if len(runs) > 1 else f"C{number}")
            shown += history.series[key].values()
        if len(runs) == 1 and len(own) > 1:
            axes.legend(fontsize="small")
    if min(shown) > 0 and max(shown) > _WIDE_RANGE * min(shown) and "train/lr" not in chart.keys:
        axes.set_yscale("log")


def _plot(axes: "Axes", history: MetricHistory, key: str, colour: str) -> None:
    series = history.series[key]
    steps, values = list(series), np.array(list(series.values()), float)
    if key.startswith("valid/") or len(steps) == 1:
        axes.plot(steps, values, "o:", color=colour, markersize=3.5, linewidth=1, label=key)
    elif key.startswith(_UNSMOOTHED):
        axes.plot(steps, values, color=colour, linewidth=1.2, label=key)
    else:
        axes.plot(steps, values, color=colour, linewidth=0.8, alpha=0.25)
        axes.plot(steps, smoothed(values), color=colour, linewidth=1.2, label=key)
    if key.startswith("valid/") and (best := history.best_step) in series:
        axes.plot(best, series[best], "*", color=colour, markersize=13, markeredgecolor="black", markeredgewidth=0.5)


def smoothed(values: np.ndarray) -> np.ndarray:
    """Returns a moving average that is centred, so that it does not lag. Its window narrows towards either end."""
    widest = math.ceil(len(values) / _SMOOTHING)
    reaches = (min(widest, at, len(values) - 1 - at) for at in range(len(values)))
    return np.array([values[at - reach : at + reach + 1].mean() for at, reach in enumerate(reaches)])
