"""Defines every path inside a run folder, and the rules for writing there. Only rank 0 writes."""

import logging
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from megaplato.config import Config
from megaplato.errors import UserError
from megaplato.folders import (
    RUN_CHECKPOINTS,
    RUN_MODEL,
    FolderFormat,
    check_usable_as_folder,
    exclusive_lock,
    required,
    stored_kind,
    write_atomically,
)
from megaplato.parallel.ranks import ALONE, Ranks
from megaplato.storage.model_folder import MODEL
from megaplato.storage.series import CheckpointSeries

log = logging.getLogger(__name__)

_CONFIG, _METRICS, _CURVES, _LOCK = "config.yaml", "metrics.jsonl", "curves.png", ".lock"
_HEALTH, _INCIDENTS, _SKIPPED = "health.json", "incidents.jsonl", "skipped"
_OVERWRITTEN = (_CONFIG, _METRICS, RUN_MODEL, _CURVES, _HEALTH, _INCIDENTS, "profile/rank-*.json.gz")
RUN = FolderFormat("run", 1, "run.json", (f"{RUN_CHECKPOINTS}/step-*", *_OVERWRITTEN))
RESERVED_NAMES = (RUN_CHECKPOINTS, RUN_MODEL, _SKIPPED, "profile", "wandb")  # folder names that no phase may take


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    @property
    def model(self) -> Path:
        """The model folder, which is there once the run has finished."""
        return self.path / RUN_MODEL

    @property
    def corpus(self) -> Path:
        """The folder in which `finetune` prepares its corpus."""
        return self.path / "corpus"

    @property
    def replay(self) -> Path:
        """The corpus in which `finetune` keeps the starting model's own answers."""
        return self.path / "replay"

    @property
    def reference(self) -> Path:
        """The folder in which a preference run keeps its reference model's log-probabilities."""
        return self.path / "reference"

    @property
    def imported_model(self) -> Path:
        """The folder in which `finetune` keeps its starting model, if that was imported."""
        return self.path / "start"

    @property
    def metrics(self) -> Path:
        return self.path / _METRICS

    @property
    def curves(self) -> Path:
        return self.path / _CURVES

    @property
    def health(self) -> Path:
        return self.path / _HEALTH

    @property
    def incidents(self) -> Path:
        return self.path / _INCIDENTS

    @property
    def skipped(self) -> Path:
        return self.path / _SKIPPED

    def skipped_samples(self, step: int, position: int) -> Path:
        """Returns the file for a skipped step's samples. `position` tells apart a step's attempts after rollbacks."""
        return self.skipped / f"step-{step:08}-at-{position}.jsonl"

    @property
    def offline_wandb_runs(self) -> str:
        """A shell pattern, relative to the run folder, for the offline W&B runs. Each job of the run leaves one."""
        return "wandb/offline-run-*"

    def checkpoints(self, ranks: Ranks = ALONE) -> CheckpointSeries:
        return CheckpointSeries(self.path / RUN_CHECKPOINTS, ranks)

    def profile(self, rank: int) -> Path:
        return self.path / "profile" / f"rank-{rank}.json.gz"

    def sample_losses(self, key: int) -> Path:
        """Returns the file of a curriculum's loss for each training sample. `key` identifies the model and corpus."""
        return self.path / f"losses-{key:x}.bin"

    def phase(self, name: str) -> "RunFolder":
        return RunFolder(self.path / name)

    def phases(self) -> list["RunFolder"]:
        """Returns the runs directly inside this folder that have a checkpoint or a model."""
        found = [*self.path.glob(f"*/{RUN_CHECKPOINTS}"), *self.path.glob(f"*/{RUN_MODEL}")]
        return [RunFolder(folder) for folder in sorted({each.parent for each in found})]

    def begun_runs(self) -> list["RunFolder"]:
        """Returns the runs that have begun to train, from this folder down to the depth of runs/SWEEP/VALUES/PHASE."""
        found = (file.parent for depth in range(4) for file in sorted(self.path.glob("*/" * depth + _METRICS)))
        return [RunFolder(folder) for folder in found if RUN.holds(folder)]

    @contextmanager
    def claimed(self) -> Iterator[str]:
        """Makes this a run folder, and keeps other jobs out. Yields the run's id, which a resume keeps.

        If the block leaves nothing in a folder that was not a run's before, that folder is left as it was found.
        """
        check_usable_as_folder(self.path)
        if not RUN.holds(self.path):
            self._refuse_to_take_over()
        existed = self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        refusal = f"Another job is training in {self}. Stop it, or choose another run.dir."
        with exclusive_lock(self.path / _LOCK, refusal):
            found = {*self.path.iterdir()}
            if not (self.path / RUN.manifest).exists():
                RUN.write_manifest(self.path, {"id": secrets.token_hex(6)})
            with RUN.parsing(self.path) as manifest:
                run_id = required(manifest, "id", str)
            try:
                if not MODEL.resembles(self.model):  # a model is set aside whole, with any file that the user added
                    MODEL.check_replaceable(self.model)
                yield run_id
            finally:
                with suppress(OSError):  # an error here must not hide the one that ended the block
                    if {*self.path.iterdir()} - found == {self.path / RUN.manifest}:
                        self._give_up(existed)

    def _give_up(self, existed: bool) -> None:
        (self.path / RUN.manifest).unlink()
        (self.path / _LOCK).unlink()
        if not existed:
            self.path.rmdir()

    @property
    def has_begun(self) -> bool:
        """Whether any job has begun to train here."""
        return (self.path / _CONFIG).exists()

    def record_inputs(self, digest: str) -> None:
        """Stores a digest of the inputs from which `finetune` made the corpus."""
        with RUN.parsing(self.path) as manifest:
            RUN.write_manifest(self.path, manifest | {"inputs": digest})

    def recorded_inputs(self) -> str | None:
        with RUN.parsing(self.path) as manifest:
            return manifest.get("inputs")

    def replace_corpus(self, new: Path) -> None:
        """Moves a corpus into its place. Whatever was there is kept under another name."""
        if self.corpus.exists():
            log.info("What was in %s is now %s.", self.corpus, self._set_aside(self.corpus))
        new.rename(self.corpus)

    def _refuse_to_take_over(self) -> None:
        if (kind := stored_kind(self.path)) in ("model", "checkpoint"):
            raise UserError(
                f"run.dir, {self}, is a {kind}, and a run needs a folder of its own. Choose another run.dir. To start "
                f"from this {kind}, give it as init.path."
            )
        for pattern in RUN.manifest, *_OVERWRITTEN:
            for taken in self.path.glob(pattern):
                if RUN.resembles(self.path):
                    raise UserError(
                        f"{self} has checkpoints, but no {RUN.manifest} to show that its other files are a run's. To "
                        f"resume, move {RUN_CHECKPOINTS}/ into an empty folder, and give that as run.dir."
                    )
                raise UserError(
                    f"{self} is not a run folder, and its {taken.relative_to(self.path)} would be lost. "
                    "Choose another run.dir."
                )

    def refuse_to_start_over(self) -> None:
        """Refuses to train where there is a finished model. It is called for a run that has no checkpoint."""
        if MODEL.resembles(self.model):
            raise UserError(
                f"{self} has a finished model but no checkpoint, so training there would start over and replace it. "
                "Choose another run.dir, with this one as init.path if you want to go on from its weights."
            )

    def set_model_aside(self) -> None:
        """Renames the model folder, if there is one. A resumed run must not serve its old weights."""
        if MODEL.resembles(self.model):
            log.info("The model that was in %s is now %s.", self.model, self._set_aside(self.model))

    def set_phase_aside(self, name: str) -> Path:
        """Renames a phase's folder, unless a job is training in it, and returns the new path."""
        with self.phase(name).claimed():
            return self._set_aside(self.phase(name).path)

    def _set_aside(self, entry: Path) -> Path:
        names = (self.path / f"earlier-{entry.name}-{number}" for number in count(1))
        return entry.rename(next(path for path in names if not path.exists()))

    def write_config(self, config: Config) -> None:
        write_atomically(self.path / _CONFIG, yaml.safe_dump(asdict(config), sort_keys=False, allow_unicode=True))

    def read_config(self) -> dict[str, Any]:
        """Returns the config as the run's last job wrote it."""
        path = self.path / _CONFIG
        try:
            config = yaml.safe_load(path.read_bytes())
        except yaml.YAMLError:
            config = None
        if not (isinstance(config, dict) and isinstance(config.get("data"), dict)):
            raise UserError(f"{path} is no longer a run's config. Undo any edit to it, or leave this run out.")
        return config
