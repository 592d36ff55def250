"""Scores how hard each training sample is, for the curriculum."""

import logging
from collections.abc import Iterable
from itertools import islice, tee
from pathlib import Path

import numpy as np

from megaplato.config import Config
from megaplato.data.curriculum import Difficulty
from megaplato.data.mixture import Mixture
from megaplato.data.trees import Indices
from megaplato.errors import UserError
from megaplato.inference.loading import load
from megaplato.inference.scoring import scores
from megaplato.objectives import objective_of
from megaplato.objectives.objective import Scores
from megaplato.parallel.ranks import Ranks
from megaplato.seeds import derive_seed
from megaplato.storage.locate import open_model
from megaplato.storage.run_folder import RunFolder
from megaplato.storage.sample_losses import read_losses, write_losses

log = logging.getLogger(__name__)

_SAMPLES_AT_ONCE = 4096


def difficulty_of(config: Config, corpus: Mixture, ranks: Ranks) -> Difficulty:
    def length(indices: Indices) -> np.ndarray:
        lengths = corpus.lengths(corpus.keys("train", indices), config.data.sample_layout)
        return np.where(lengths > 0, lengths, np.nan)

    if config.curriculum.model is None:
        return length
    # Kept with the run, so that a resume neither repeats the work nor needs the model.
    path = RunFolder(Path(config.run.dir)).sample_losses(derive_seed(config.curriculum.model, corpus.fingerprint))
    if not ranks.first(path.exists):
        _score_corpus(path, Path(config.curriculum.model), corpus, ranks)
    losses = read_losses(path)
    return lambda indices: losses[indices]


def _score_corpus(path: Path, model_path: Path, corpus: Mixture, ranks: Ranks) -> None:
    """Stores each sample's mean loss per token, or NaN if the model skips it. Each rank scores a part, on its CPU."""
    stored = open_model(model_path, ranks)
    if stored.tokenizer.fingerprint != corpus.tokenizer.fingerprint or not objective_of(stored.spec).writes_replies:
        raise UserError(f"curriculum.model, {model_path}, must be a generator with the tokenizer of {corpus.name}.")
    size = corpus.size("train")
    log.info("Scoring %s samples with %s, for the curriculum.", f"{size:,}", model_path)
    mine = range(size * ranks.rank // ranks.size, size * (ranks.rank + 1) // ranks.size)
    chunks = (np.array(mine[at : at + _SAMPLES_AT_ONCE]) for at in range(0, len(mine), _SAMPLES_AT_ONCE))
    keys = (key for indices in chunks for key in corpus.keys("train", indices).tolist())
    to_score, to_count = tee(map(corpus.replies_in, keys))
    samples = (corpus.sample(reply, stored.spec.sample_layout) for replies in to_score for reply in replies)
    scored = scores(load(stored, "cpu", "fp32"), samples)
    write_losses(path, (_mean_loss(islice(scored, len(replies))) for replies in to_count), ranks)


def _mean_loss(scored: Iterable[Scores]) -> float:
    values = [value for found in scored for value in found.get("token_logprobs", ())]
    return -float(np.mean(values or np.nan))
