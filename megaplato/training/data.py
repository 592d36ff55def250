"""Opens a run's corpus, and checks it against the config."""

import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from megaplato.config import Config
from megaplato.data import chitchat
from megaplato.data.corpus import CORPUS, Corpus
from megaplato.data.loader import Loader, Share
from megaplato.data.prepare import prepare
from megaplato.errors import UserError

log = logging.getLogger(__name__)


def prepare_builtin(config: Config) -> None:
    folder = Path(config.data.path)
    if config.data.builtin and not CORPUS.holds(folder):
        log.info("%s", prepare({"train": chitchat.read_chitchat()}, folder, chitchat.VOCAB_SIZE))


@dataclass(frozen=True)
class RunData:
    corpus: Corpus
    train: Loader
    valid: Loader
    valid_samples: int
    steps: int  # an estimate, if the run is counted in epochs
    end: int | None  # the position at which such a run ends

    @classmethod
    def of(cls, config: Config, corpus: Corpus, share: Share) -> Self:
        data, budgets = config.data, (config.train.batch_tokens, config.train.micro_tokens)
        if 0 < config.model.roles <= corpus.highest_role:
            raise UserError(f"The corpus uses role {corpus.highest_role}, so model.roles must be above that.")
        if corpus.has_knowledge and not data.max_knowledge:
            log.warning("The corpus has knowledge, which the model will not see unless you set data.max_knowledge.")
        train = Loader(corpus, "train", data.layout, *budgets, config.seed, share)
        valid = replace(train, split="valid", seed=0)  # the same samples in every run
        steps_per_epoch = train.survey()
        if valid.epoch_size:
            valid.survey()
        else:
            log.warning("The corpus has no validation samples, so this run is not validated.")
        valid_samples = min(valid.epoch_size, config.valid.samples or valid.epoch_size)
        if config.train.steps:
            return cls(corpus, train, valid, valid_samples, config.train.steps, None)
        epochs = config.train.epochs
        end = math.ceil(epochs * train.epoch_size)
        return cls(corpus, train, valid, valid_samples, math.ceil(epochs * steps_per_epoch), end)
