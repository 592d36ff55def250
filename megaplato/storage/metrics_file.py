"""Stores a run's metrics as JSON Lines. Users open this file, so it may hold lines that megaplato did not write."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megaplato.folders import sync, write_atomically


@dataclass(frozen=True)
class MetricsFile:
    path: Path

    def rewind(self, step: int) -> None:
        """Drops the steps after `step`, which a resumed run will log again. Every other line that has text stays."""
        lines = self.path.read_bytes().splitlines(keepends=True) if self.path.exists() else []
        if lines and _is_truncated(lines[-1]):
            lines.pop()
        last = step or -1  # a run that starts over also logs its step 0 again
        kept = [line.rstrip() + b"\n" for line in lines if line.strip() and _record(line).get("step", -1) <= last]
        write_atomically(self.path, b"".join(kept))

    def add(self, metrics: Mapping[str, float]) -> None:
        # JSON has no NaN or infinity.
        line = json.dumps({key: value if math.isfinite(value) else None for key, value in metrics.items()})
        with self.path.open("a") as file:
            file.write(line + "\n")

    def sync(self) -> None:
        if self.path.exists():
            sync(self.path)

    def records(self) -> Iterator[dict[str, float]]:
        """Yields the numbers of each line that has a step."""
        for record in filter(None, map(_record, self.path.read_bytes().splitlines())):
            yield {key: value for key, value in record.items() if isinstance(value, int | float)}


def _record(line: bytes) -> dict[str, Any]:
    """Returns the line's JSON object if it has a step, and otherwise an empty one."""
    try:
        record = json.loads(line)
    except ValueError:
        return {}
    return record if isinstance(record, dict) and isinstance(record.get("step"), int | float) else {}


def _is_truncated(line: bytes) -> bool:
    """Returns whether the line is incomplete, as a crash may leave the last one."""
    return not line.endswith(b"\n") and line.startswith((b"{", b"\0")) and not line.rstrip().endswith(b"}")
