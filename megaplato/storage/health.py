"""Stores what has gone wrong in a run, over all its jobs. Unlike checkpoints and metrics, it is never rolled back.

health.json       the data that is skipped after spikes, and the seconds that the run's jobs have taken
incidents.jsonl   a line for each incident, for people to read and for the next job to count
"""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, Self

from megaplato.errors import UserError
from megaplato.folders import write_atomically

_VERSION = 1

IncidentKind = Literal["skipped", "rollback", "diverged", "slow", "lost", "mismatch", "failure"]


@dataclass(frozen=True)
class Rollback:
    step: int  # the last healthy step
    start: int  # the data position after that step. The run skips the samples from here
    stop: int  # up to here
    attempt: int  # 1, or more if the run has made little progress since the previous rollback
    order: str  # the corpus and the seed, without which the positions mean nothing


@dataclass
class RunHealth:
    rollbacks: list[Rollback] = field(default_factory=list)
    seconds: float = 0
    announced: int = 0  # how many incidents have been sent to W&B at the start of a job

    @classmethod
    def read(cls, path: Path) -> Self:
        if not path.exists():
            return cls()
        try:
            stored = json.loads(path.read_bytes())
            if stored["version"] > _VERSION:
                raise UserError(f"{path} is of format version {stored['version']}. Upgrade megaplato.")
            return cls([Rollback(**each) for each in stored["rollbacks"]], stored["seconds"], stored["announced"])
        except (KeyError, TypeError, ValueError):
            raise UserError(f"{path} is damaged. Restore it, or delete it to go on without its rollbacks.") from None

    def write(self, path: Path) -> None:
        write_atomically(path, json.dumps({"version": _VERSION, **asdict(self)}, indent=1) + "\n")


@dataclass(frozen=True)
class Incident:
    kind: IncidentKind
    step: int
    text: str  # it may name hosts and paths
    ranks: list[int] = field(default_factory=list)  # the ranks at fault
    time: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))

    def append_to(self, path: Path) -> None:
        with path.open("a") as file:
            file.write(json.dumps(asdict(self)) + "\n")


def read_incidents(path: Path) -> list[Incident]:
    """Returns the incidents. It skips any line that a crash has truncated, or that a user has added."""
    incidents = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(TypeError, ValueError):
            incidents.append(Incident(**json.loads(line)))
    return incidents
