"""The weights that a new run starts from."""

import hashlib
import logging
from collections.abc import Iterable
from pathlib import Path

import torch

from megaplato.config import Config, changes
from megaplato.data.mixture import Mixture
from megaplato.engine.job import Job
from megaplato.errors import UserError
from megaplato.model.spec import SIZE_KEYS, ModelSpec
from megaplato.model.weights import StoredModel, Weights, fresh_weights, parameter_shapes
from megaplato.storage.locate import open_model, stored_spec

log = logging.getLogger(__name__)

_GROWABLE = ("types.weight", "positions.weight", "roles.weight")


def starting_weights(config: Config, spec: ModelSpec, corpus: Mixture, job: Job) -> Weights:
    """Tensors of the model at init.path carry over by name. The rest are fresh."""
    fresh = fresh_weights(spec, config.model.init_std, config.seed, job.device)
    if config.init.path is None:
        if spec.objective.name in ("latent", "coherence"):
            log.warning("Stage 2 is starting from nothing. It should start from stage 1's model: set init.path.")
        return fresh
    model = open_model(Path(config.init.path), job.ranks)
    _check(model, config.init.path, spec, corpus)
    stored, needed = parameter_shapes(model.spec), parameter_shapes(spec)
    log.info("Loaded from %s: %s.", config.init.path, _parts(name for name in needed if name in stored))
    log.info("Fresh: %s.", _parts(needed.keys() - stored.keys()))
    if unused := stored.keys() - needed.keys():
        log.info("Not used: %s.", _parts(unused))
    for name in _GROWABLE:
        if name in stored and name in needed and stored[name] != needed[name]:
            log.info("%s goes from %d rows to %d. Any new ones are fresh.", name, stored[name][0], needed[name][0])

    def read(name: str) -> torch.Tensor:
        if name not in stored:
            return fresh(name)
        tensor = model.read(name, stored[name])
        if stored[name] == needed[name]:
            return tensor
        resized = fresh(name)
        resized[: len(tensor)] = tensor[: len(resized)]
        return resized

    return read


def origin_of(config: Config, job: Job) -> str | None:
    """Tells the weights at init.path from others, by a tensor that every model has and every step changes."""
    if config.init.path is None or not stored_spec(Path(config.init.path)):
        return None
    tensor = open_model(Path(config.init.path), job.ranks).weights("blocks.0.up.bias")
    return hashlib.blake2b(tensor.float().numpy().tobytes(), digest_size=8).hexdigest()


def _check(model: StoredModel, path: str, spec: ModelSpec, corpus: Mixture) -> None:
    if model.tokenizer.fingerprint != corpus.tokenizer.fingerprint:
        raise UserError(
            f"{path} has another tokenizer than {corpus.name}. Build the corpus with `megaplato prepare --tokenizer` "
            "and that model."
        )
    old, new = model.spec.as_keys(), spec.as_keys()
    fixed = [*SIZE_KEYS]
    if (model.spec.traits.pre_norm, model.spec.traits.gelu) != (spec.traits.pre_norm, spec.traits.gelu):
        fixed.append("model.architecture")
    if model.spec.objective.has_latent and spec.objective.has_latent:
        fixed.append("objective.latents")
    if problems := changes(old, new, fixed):
        raise UserError(f"The model at {path} has another shape than this run's: {'; '.join(problems)}.")
    if different := [change for change in changes(old, new) if change.startswith("data.")]:
        log.info("Samples are laid out otherwise than for that model: %s.", "; ".join(different))


def _parts(names: Iterable[str]) -> str:
    return ", ".join(sorted({name.partition(".")[0] for name in names})) or "nothing"
