"""Reads the metrics that a run has logged so far."""

from dataclasses import dataclass
from typing import Self

from megaplato.storage.metrics_file import MetricsFile


@dataclass(frozen=True)
class MetricHistory:
    series: dict[str, dict[int, float]]  # by metric and step

    @classmethod
    def read(cls, metrics: MetricsFile) -> Self:
        series: dict[str, dict[int, float]] = {}
        for record in metrics.records():
            for key, value in record.items():
                series.setdefault(key, {})[int(record["step"])] = value
        return cls(series)

    @property
    def last_step(self) -> int:
        return max(self.series.get("step", ()), default=0)

    @property
    def best_step(self) -> int | None:
        """The step with the lowest validation loss. Step 0 does not count, since it has no checkpoint."""
        losses = self.series.get("valid/loss", {})
        return min((step for step in losses if step), key=losses.__getitem__, default=None)

    def at_best_step(self) -> dict[str, float]:
        """Returns the validation metrics of the best step."""
        best = self.best_step
        return {key: values[best] for key, values in self.series.items() if key.startswith("valid/") and best in values}
