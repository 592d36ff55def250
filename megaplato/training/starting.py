"""The weights that a new run starts from: those of the model at init.path, and fresh ones for the rest."""

import hashlib
import logging
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

import torch

from megaplato.config import Config, changes
from megaplato.data.mixture import Mixture
from megaplato.errors import UserError
from megaplato.interop.endings import untrained_end_token
from megaplato.model.spec import SIZE_KEYS, ModelSpec, Traits
from megaplato.model.weights import BaseRef, StoredModel, Weights, initial_weights
from megaplato.objectives import objective_of
from megaplato.objectives.building import check_tensors
from megaplato.parallel.ranks import ALONE, Ranks
from megaplato.storage.bases import merged, with_adapter
from megaplato.storage.locate import open_model, stored_spec
from megaplato.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

_GROWABLE = ("types.weight", "positions.weight", "roles.weight")  # embeddings that may be resized
_OLD_DIGEST_BYTES = 8


def open_starting_model(config: Config, ranks: Ranks) -> StoredModel | None:
    if config.init.path is None:
        return None
    model = open_model(Path(config.init.path), ranks)
    check_tensors(model)
    return model


def spec_of(config: Config, corpus: Mixture) -> ModelSpec:
    """Returns the spec of a run. What no key sets comes from its checkpoint, or else from its starting model."""
    state = RunFolder(Path(config.run.dir)).checkpoints().newest_state()
    start = state.spec if state else stored_spec(Path(config.init.path)) if config.init.path else None
    return ModelSpec.of_run(config, start, corpus.tokenizer.size)


def as_trained(model: StoredModel, spec: ModelSpec, seed: int, ranks: Ranks) -> StoredModel:
    """Returns the starting model with the tensors that `spec` trains: it may gain an adapter, or have one merged."""
    if not spec.lora.rank:
        return merged(model) if spec.wrapped else model
    if not model.base:
        return with_adapter(model, spec.lora, seed, ranks)
    if problems := changes(model.spec.as_keys(), spec.as_keys(), ["lora.rank", "lora.alpha"]):
        raise UserError(
            f"{model.name} is an adapter, which keeps its shape: {'; '.join(problems)}. Leave that key out. Or merge "
            "the adapter with `megaplato export`, and start from the result."
        )
    return model


def base_of_resumed(config: Config, saved: BaseRef, ranks: Ranks) -> BaseRef:
    """Returns where the run's base is today. If it has moved, the starting model may say where."""
    with suppress(UserError):
        if model := open_starting_model(config, ranks):
            base = model.base or model.home
            if base and (base.crc32 == saved.crc32 if model.base else not Path(saved.place).exists()):
                return replace(base, crc32=saved.crc32)
    return saved


def origin_of(model: StoredModel | None, ranks: Ranks = ALONE) -> str | None:
    """Returns a digest of all the weights, which tells one starting model from another. `ranks` share the reading."""
    if model is None:
        return None

    def checksum(name: str) -> int:
        return zlib.crc32(model.read(name).float().contiguous().numpy().data)

    parts = ranks.each(lambda: [(name, checksum(name)) for name in ranks.share(list(model.shapes))])
    parts.append(list(model.base.crc32.items()) if model.base else [])
    return hashlib.blake2b(repr(sorted(chain(*parts))).encode(), digest_size=16).hexdigest()


def origin_like(saved: str | None, model: StoredModel | None, ranks: Ranks = ALONE) -> str | None:
    """Returns the origin of `model` in the form of the `saved` one, so that the two can be compared.

    Checkpoints of release 232cdf5 and before hold a shorter digest, of one tensor.
    """
    if model is None or saved is None or len(saved) != 2 * _OLD_DIGEST_BYTES:
        return origin_of(model, ranks)
    name = "blocks.0.up.bias" if "blocks.0.up.bias" in model.shapes else "blocks.0.key.weight"
    return hashlib.blake2b(model.read(name).float().numpy().tobytes(), digest_size=_OLD_DIGEST_BYTES).hexdigest()


def current_origin(config: Config, ranks: Ranks, saved: str | None) -> str | None:
    """Returns the origin of a resumed run's starting model, or None if that is gone or damaged, which is allowed."""
    with suppress(UserError):
        return origin_like(saved, open_starting_model(config, ranks), ranks)
    return None


def starting_weights(
    config: Config, spec: ModelSpec, corpus: Mixture, model: StoredModel | None, device: torch.device
) -> Weights:
    """Returns the run's initial weights: each tensor of `model` that has the right name, and random ones otherwise."""
    objective = objective_of(spec)
    needed = objective.parameter_shapes()
    fresh = initial_weights(needed, config.model.init_std, config.seed, device)
    if model is None:
        if objective.needs_starting_model:
            log.warning(
                "This objective is starting from random weights. It should start from a generator: set init.path."
            )
        return fresh

    _check_fit(model, spec, corpus)
    if ending := untrained_end_token(model):
        log.warning(
            "The base was not trained on %s, and LoRA cannot teach it that token, so replies may not end. Give "
            "finetune the Hugging Face model itself and no --template, or import it with --template plain, or set "
            "lora.rank=0.",
            ending,
        )
    stored = model.shapes
    if spec.wrapped and stored == needed:
        return model.read
    log.info("Loaded from %s: %s.", config.init.path, _parts(needed.keys() & stored.keys()))
    log.info("Fresh: %s.", _parts(needed.keys() - stored.keys()))
    if unused := stored.keys() - needed.keys():
        log.info("Not used: %s.", _parts(unused))
    for name in _GROWABLE:
        if name in stored and name in needed and stored[name] != needed[name]:
            log.info("%s goes from %d rows to %d. Any new ones are fresh.", name, stored[name][0], needed[name][0])

    def read(name: str) -> torch.Tensor:
        if name not in stored:
            return fresh(name)
        tensor = model.read(name)
        if stored[name] == needed[name]:
            return tensor
        resized = fresh(name)
        resized[: len(tensor)] = tensor[: len(resized)]
        return resized

    return read


def _check_fit(model: StoredModel, spec: ModelSpec, corpus: Mixture) -> None:
    if not model.tokenizer.gives_ids_of(corpus.tokenizer):
        raise UserError(
            f"{model.name} has another tokenizer than {corpus.name}. Build the corpus with `megaplato prepare "
            "--tokenizer` and that model."
        )
    old, new = model.spec.as_keys(), spec.as_keys()
    fixed = [*SIZE_KEYS, "model.tied_head"]
    if _block_traits(model.spec) != _block_traits(spec):
        fixed.append("model.architecture")
    if objective_of(model.spec).latents and objective_of(spec).latents:
        fixed.append("objective.latents")
    if problems := changes(old, new, fixed):
        raise UserError(f"The model at {model.name} has another shape than this run's: {'; '.join(problems)}.")
    if different := changes(old, new, [key for key in old | new if key.startswith("data.") and key != "data.system"]):
        log.info("The sample layout differs from that model's: %s.", "; ".join(different))


def _block_traits(spec: ModelSpec) -> Traits:
    """Returns the architecture's traits, except those that may differ between models with the same block weights."""
    return spec.traits._replace(eps=0, head_transform=False, inner_dropout=False)


def _parts(names: Iterable[str]) -> str:
    return ", ".join(sorted({name.partition(".")[0] for name in names})) or "nothing"
