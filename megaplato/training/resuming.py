"""What a run must have in common with the checkpoint or the model that it starts from."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

from megaplato.checkpoints.checkpoint import State
from megaplato.config import Config, dotted
from megaplato.data.corpus import Corpus
from megaplato.errors import UserError
from megaplato.model.spec import ModelSpec
from megaplato.model.weights import StoredModel

log = logging.getLogger(__name__)


def check_resumable(saved: State, config: Config, spec: ModelSpec, corpus: Corpus) -> None:
    """Refuses another corpus or model, and lists the other keys that changed."""
    problems = _changes(_as_keys(saved.spec), _as_keys(spec))
    if saved.corpus != corpus.fingerprint:
        was = f"{saved.config['data']['path']} with the fingerprint {saved.corpus}"
        problems.insert(0, f"its corpus was {was} and is now {corpus.folder} with {corpus.fingerprint}")
    if problems:
        raise UserError(
            f"The run in {config.run.dir} cannot be resumed: {'; '.join(problems)}. "
            "Undo that, or choose another run.dir."
        )
    for change in _changes(dict(dotted(saved.config)), dict(dotted(asdict(config)))):
        log.info("Changed since the checkpoint: %s.", change)


def check_starting_model(model: StoredModel, path: Path, spec: ModelSpec, corpus: Corpus) -> None:
    if model.tokenizer.fingerprint != corpus.tokenizer.fingerprint:
        raise UserError(f"{path} has another tokenizer than {corpus.folder}. Prepare the corpus with its --tokenizer.")
    shape_of = {key: value for key, value in _as_keys(model.spec).items() if not key.startswith("data.")}
    if problems := _changes(shape_of, {key: _as_keys(spec)[key] for key in shape_of}):
        raise UserError(f"The model at {path} has another shape than this run's: {'; '.join(problems)}.")
    for change in _changes(_as_keys(model.spec), _as_keys(spec)):
        log.warning("This run lays samples out otherwise than %s was trained: %s.", path, change)


def _as_keys(spec: ModelSpec) -> dict[str, Any]:
    shape = asdict(spec)
    del shape["vocab_size"]  # the tokenizer's, which is compared itself
    return dict(dotted({"data": shape.pop("layout"), "model": shape}))


def _changes(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return [f"{key} was {old.get(key)} and is now {new.get(key)}" for key in old | new if old.get(key) != new.get(key)]
