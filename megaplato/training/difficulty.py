"""How hard each training sample is, for the curriculum."""

import logging
import shutil
from pathlib import Path

import numpy as np

from megaplato.config import Config
from megaplato.data.corpus import Indices
from megaplato.data.curriculum import Difficulty
from megaplato.data.mixture import Mixture
from megaplato.errors import UserError
from megaplato.folders import sync
from megaplato.inference.scoring import scores
from megaplato.parallel.ranks import Ranks
from megaplato.seeds import derive_seed
from megaplato.storage.locate import open_model

log = logging.getLogger(__name__)


def difficulty_of(config: Config, corpus: Mixture, ranks: Ranks) -> Difficulty:
    def length(indices: Indices) -> np.ndarray:
        lengths = corpus.lengths(corpus.replies("train", indices), config.data.sample_layout)
        return np.where(lengths > 0, lengths, np.nan)

    if config.curriculum.model is None:
        return length
    # Kept with the run, so that a resume neither repeats the work nor needs the model.
    path = Path(config.run.dir, f"losses-{derive_seed(config.curriculum.model, corpus.fingerprint):x}.bin")
    if not ranks.first(path.exists):
        _write_losses(path, Path(config.curriculum.model), corpus, ranks)
    return np.memmap(path, "<f4", mode="r").__getitem__


def _write_losses(path: Path, model_path: Path, corpus: Mixture, ranks: Ranks) -> None:
    """Each reply's mean loss a token. The ranks score a part each, on their CPUs."""
    stored, size = open_model(model_path, ranks), corpus.size("train")
    if stored.tokenizer.fingerprint != corpus.tokenizer.fingerprint or stored.spec.objective.name == "coherence":
        raise UserError(f"curriculum.model, {model_path}, must be a generator with the tokenizer of {corpus.name}.")
    log.info("Scoring %s samples with %s, for the curriculum.", f"{size:,}", model_path)
    parts = [path.with_suffix(f".part{rank}") for rank in range(ranks.size)]

    def score_part() -> None:
        mine = range(size * ranks.rank // ranks.size, size * (ranks.rank + 1) // ranks.size)
        replies = (corpus.replies("train", np.array(mine[at : at + 4096])) for at in range(0, len(mine), 4096))
        samples = (corpus.sample(reply, stored.spec.sample_layout) for chunk in replies for reply in chunk.tolist())
        with parts[ranks.rank].open("wb") as file:
            for found in scores(stored.build(), stored.tokenizer.mask, samples):
                file.write(np.array(-np.mean(found.get("token_logprobs", np.nan)), "<f4").tobytes())

    def join_parts() -> None:
        with parts[0].open("ab") as whole:
            for part in parts[1:]:
                with part.open("rb") as file:
                    shutil.copyfileobj(file, whole)
                part.unlink()
        sync(parts[0])
        parts[0].rename(path)

    ranks.each(score_part)
    ranks.first(join_parts)
