"""Opens a run's corpus, and checks it against the config."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from megaplato.config import Config
from megaplato.data.corpus import CORPUS, TOKENS
from megaplato.data.curriculum import Curriculum
from megaplato.data.loader import Loader
from megaplato.data.mixture import Mixture
from megaplato.engine.job import Job
from megaplato.engine.rounds import training_loader
from megaplato.errors import UserError
from megaplato.model.spec import ModelSpec
from megaplato.objectives import objective_of
from megaplato.parallel.grid import Grid
from megaplato.parallel.ranks import Ranks
from megaplato.planner.measuring import measure_samples
from megaplato.planner.step_size import step_size_warnings
from megaplato.storage.checkpoint import RunProgress
from megaplato.storage.run_folder import RunFolder
from megaplato.training.difficulty import difficulty_of
from megaplato.training.limits import check_left_out, fit_to_memory

log = logging.getLogger(__name__)

VALID_SEED = 0  # so that every run validates on the same samples
_MAX_POSITIONS = 10**18


def prepare_builtin(config: Config) -> None:
    if config.data.builtin and not CORPUS.holds(folder := Path(config.data.path)):
        from megaplato.ingest.preparing.prepare import prepare_chitchat  # imports DuckDB, which is slow

        log.info("There is no corpus at %s, so the built-in %s chats go there.", folder, config.data.builtin)
        log.info("%s", prepare_chitchat(folder))


def open_corpus(config: Config, job: Job) -> Mixture:
    """Opens the corpus on every rank. Nodes may have copies on their own disks, and those must be identical."""
    ranks = job.ranks
    corpus = ranks.own(lambda: _with_any_replay(Mixture.open(config.data.path), config))
    fingerprints = ranks.each(lambda: corpus.fingerprint)
    if others := [rank for rank, found in enumerate(fingerprints) if found != fingerprints[0]]:
        raise UserError(f"Ranks 0 and {others[0]} see different corpora at data.path. Copy the same one to each node.")
    samples = ranks.own(lambda: measure_samples(config, corpus, ranks.rank / ranks.size))
    return fit_to_memory(config, samples, job)


def _with_any_replay(corpus: Mixture, config: Config) -> Mixture:
    if not config.data.replay:
        return corpus
    folder = RunFolder(Path(config.run.dir))
    if config.data.path != str(folder.corpus):
        raise UserError("data.replay is for `megaplato finetune`, which writes the replay. Leave it out.")
    return corpus.with_replay(folder.replay)


def source_files(config: Config, corpus: Mixture) -> Iterator[Path]:
    """Yields files of the corpora and the starting model. The run's files get permissions as strict as theirs."""
    yield from (each.folder / TOKENS for each in corpus.corpora)
    if config.init.path:
        yield from Path(config.init.path).rglob("*.json")


def _positions(key: str, epochs: float, loader: Loader) -> int:
    if epochs * loader.epoch_size > _MAX_POSITIONS:
        raise UserError(f"{key}={epochs:g} is more than {_MAX_POSITIONS:g} samples, which no run can count. Lower it.")
    return math.ceil(epochs * loader.epoch_size)


@dataclass(frozen=True)
class RunData:
    """Holds a run's training and validation loaders, and decides when the run ends."""

    corpus: Mixture
    train: Loader
    valid: Loader
    valid_samples: int
    steps: int  # an estimate, if the run is counted in epochs
    end: int | None  # the data position at which such a run ends
    patience: int | None  # the steps after the best one at which the run stops early

    @classmethod
    def of(cls, config: Config, spec: ModelSpec, corpus: Mixture, grid: Grid, ranks: Ranks, start: RunProgress) -> Self:
        if 0 < config.model.roles <= corpus.highest_role and spec.style.keeps_source_roles:
            raise UserError(f"The corpus uses role {corpus.highest_role}, so model.roles must be above that.")
        if corpus.has_knowledge and not config.data.max_knowledge:
            log.warning("The corpus has knowledge, which the model will not see, as data.max_knowledge is 0.")
        train = training_loader(config, corpus, objective_of(spec), grid)
        valid = replace(train, split="valid", seed=VALID_SEED)
        check_left_out(config, corpus)
        if not train.epoch_size:
            raise UserError(f"{corpus.name} has no training samples.")
        train.check()
        epoch = train.epoch()
        units = " A sample is a thread, or a part of one." if spec.style.trains_on_trees else ""
        if spec.style.is_templated:
            units += (
                f" Those are the tokens in the loss, and a step processes about {config.input_tokens:,} input tokens."
            )
        log.info("An epoch has %s.%s", epoch, units)
        gpus = ranks.size if grid.device.type == "cuda" else None
        for warning in step_size_warnings(config, epoch, gpus):
            log.warning("%s", warning)
        if valid.epoch_size:
            valid.check()
        else:
            log.warning("The corpus has no validation samples, so this run is not validated.")
        if config.curriculum.by:
            length = _positions("curriculum.epochs", config.curriculum.epochs, train)
            curriculum = Curriculum.of(length, difficulty_of(config, corpus, ranks), train.epoch_size)
            train = replace(train, curriculum=curriculum)

        steps = config.train.steps
        end = None
        if steps is None:
            end = train.first_epoch + _positions("train.epochs", config.train.epochs, train)
            steps = start.step + math.ceil(train.steps_between(start.position, end))
            if not steps:
                raise UserError(f"train.epochs={config.train.epochs} is too little for a single sample.")
        elif train.curriculum and steps < start.step + train.steps_between(start.position, train.first_epoch):
            log.warning("The run ends before its curriculum reaches the hardest samples. Lower curriculum.epochs.")
        valid_samples = min(valid.epoch_size, config.valid.samples or valid.epoch_size)
        patience = config.valid.patience and config.valid.patience * config.valid.every
        return cls(corpus, train, valid, valid_samples, steps, end, patience)

    def has_stalled(self, progress: RunProgress) -> bool:
        return bool(self.patience and progress.best_step and progress.step - progress.best_step >= self.patience)

    def is_done(self, progress: RunProgress) -> bool:
        if self.has_stalled(progress):
            return True
        return progress.step >= self.steps if self.end is None else progress.position >= self.end
