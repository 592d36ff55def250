"""A picture of a run's metrics, for those with no W&B account."""

import io
import math
from pathlib import Path

from megaplato.folders import write_whole
from megaplato.storage.metrics_file import MetricsFile
from megaplato.tracking.panels import PANELS

_COLUMNS = 3
_WIDE_RANGE = 30  # values that span this factor get a logarithmic axis


def draw_curves(metrics: MetricsFile, picture: Path) -> None:
    from matplotlib.figure import Figure  # slow, and only rank 0 needs it

    series: dict[str, dict[float, float]] = {}  # by metric and step
    for record in metrics.records():
        for key, value in record.items():
            series.setdefault(key, {})[record["step"]] = value
    charts = {title: keys for section in PANELS.values() for title, keys in section.items() if series.keys() & {*keys}}
    if not charts:
        return
    rows = math.ceil(len(charts) / _COLUMNS)
    figure = Figure((4.5 * _COLUMNS, 3 * rows))
    figure.subplots_adjust(left=0.06, right=0.98, bottom=0.15 / rows, top=1 - 0.12 / rows, wspace=0.25, hspace=0.45)
    for place, (title, keys) in enumerate(charts.items(), 1):
        axes = figure.add_subplot(rows, _COLUMNS, place, title=title, xlabel="step")
        shown = [key for key in keys if key in series]
        for key in shown:
            style = "o-" if key.startswith("valid/") or len(series[key]) == 1 else "-"
            axes.plot([*series[key]], [*series[key].values()], style, markersize=3, linewidth=1, label=key)
        values = [value for key in shown for value in series[key].values()]
        if "perplexity" in title.lower() and max(values) > _WIDE_RANGE * min(values):
            axes.set_yscale("log")
        if len(shown) > 1:
            axes.legend(fontsize="small")
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=80)
    write_whole(picture, content.getvalue())
