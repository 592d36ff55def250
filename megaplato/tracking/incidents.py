"""Records a run's health on rank 0: its incidents, their W&B alerts, and its goodput."""

import time
from collections import Counter

from megaplato.parallel.hosts import named
from megaplato.storage.health import Incident, IncidentKind, Rollback, RunHealth, read_incidents
from megaplato.storage.run_folder import RunFolder
from megaplato.tracking.wandb_log import WandbLog

_SECONDS_BETWEEN_WRITES = 60
_TITLES = {
    "skipped": "A step was skipped",
    "rollback": "The run has gone back",
    "diverged": "The run has diverged",
    "slow": "A rank is slow",
    "lost": "A rank is lost",
    "mismatch": "Replicas differ",
    "failure": "Validation or logging has failed",
}
# These end a job, so W&B may be killed before it has sent them, and rank 0 may be the one that is lost.
_COUNTS: dict[IncidentKind, str] = {
    "lost": "perf/lost_ranks",
    "mismatch": "perf/mismatches",
    "failure": "perf/failures",
}


class IncidentLog:
    def __init__(self, folder: RunFolder, wandb: WandbLog, started: float) -> None:
        """`started` is when the job began to set this run up, by `time.monotonic`."""
        self._folder, self._wandb = folder, wandb
        self._health = RunHealth.read(folder.health)
        self._origin = started - self._health.seconds  # as if the run's jobs had followed each other with no gap
        earlier = read_incidents(folder.incidents)
        self._counts = Counter(each.kind for each in earlier)
        for each in earlier[self._health.announced :]:
            if each.kind in _COUNTS:
                self._alert(each, "The job before has ended")
        self._health.announced = len(earlier)
        self.write()

    def add(self, incident: Incident) -> None:
        self._counts[incident.kind] += 1
        self._alert(incident, _TITLES[incident.kind])
        if incident.kind in _COUNTS:
            self._wandb.add({"step": incident.step, **self._count_metrics()}, [])
        incident.append_to(self._folder.incidents)

    def _alert(self, incident: Incident, title: str) -> None:
        """Sends a W&B alert. It leaves out the incident's own text, which may name hosts and folders."""
        ranks = f" At fault: {named(incident.ranks, capital=False)}." if incident.ranks else ""
        text = f"{_TITLES[incident.kind]} at step {incident.step}.{ranks} The run's incidents.jsonl says more."
        self._wandb.alert(title, text, is_error=incident.kind in (*_COUNTS, "diverged"))

    def keep_rollbacks(self, rollbacks: list[Rollback]) -> None:
        self._health.rollbacks = [*rollbacks]
        self.write()

    def _count_metrics(self) -> dict[str, float]:
        return {metric: self._counts[kind] for kind, metric in _COUNTS.items()}

    def metrics(self, kept_seconds: float) -> dict[str, float]:
        """Returns the goodput and the incident counts. `kept_seconds` is the time of the steps that were kept."""
        seconds = time.monotonic() - self._origin
        if seconds - self._health.seconds > _SECONDS_BETWEEN_WRITES:
            self.write()
        if kept_seconds > seconds:  # a job was killed within a minute of its last write, or the file was deleted
            self._origin -= kept_seconds - seconds
        return {"perf/goodput": min(1, kept_seconds / seconds), **self._count_metrics()}

    def write(self) -> None:
        self._health.seconds = time.monotonic() - self._origin
        self._health.write(self._folder.health)
