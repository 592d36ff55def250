"""The frozen base model of a LoRA adapter. It is never copied: an adapter stores its place and its checksums."""

import shlex
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

from torch import Tensor

from megaplato.config import LoraConfig
from megaplato.errors import UserError
from megaplato.model.llama_terms import MODULES, hf_name
from megaplato.model.spec import ModelSpec
from megaplato.model.weights import BaseRef, StoredModel, Weights
from megaplato.model.wrapped.adapters import adapter_shapes, initial_adapter, merge_adapter
from megaplato.model.wrapped.conversion import module_tensors
from megaplato.model.wrapped.frozen import store_quantised
from megaplato.model.wrapped.quantising import BYTES_PER_ELEMENT
from megaplato.parallel.ranks import ALONE, Ranks
from megaplato.storage.hub import ModelFiles
from megaplato.storage.model_folder import MODEL, checksum_of, read_model

_REMEDY = (
    f'Put it back, or give its new folder as "place" in the model\'s {MODEL.manifest}. An unfinished run takes that '
    "folder as init.path."
)


def as_wrapped(model: StoredModel) -> StoredModel:
    """Returns the same weights under the parameter names of transformers' backbone."""
    if model.spec.wrapped:
        return model
    spec = model.spec.as_wrapped()
    ours = {hf_name(name, MODULES): name for name in model.shapes}
    shapes = {theirs: model.shapes[name] for theirs, name in ours.items()}
    return replace(model, spec=spec, shapes=shapes, weights=lambda name: model.weights(ours[name]))


def with_adapter(model: StoredModel, lora: LoraConfig, seed: int, ranks: Ranks = ALONE) -> StoredModel:
    """Returns a fresh adapter whose base is `model`. The `ranks` share the reading of its weights."""
    if (home := model.home) is None:
        raise UserError(
            f"An adapter always needs its base, and {model.name} is a checkpoint, which its run may delete. Start "
            f"from the folder that this writes: megaplato export {shlex.quote(model.name)} --out MODEL"
        )
    spec, model = model.spec.with_lora(lora), as_wrapped(model)
    assert spec.lora.rank
    parts = ranks.each(lambda: {name: checksum_of(model.read(name)) for name in ranks.share(list(model.shapes))})
    base = replace(home, crc32={name: checksum for part in parts for name, checksum in part.items()})
    shapes = adapter_shapes(spec.structure, spec.lora.rank)
    return replace(model, spec=spec, shapes=shapes, weights=initial_adapter(shapes, seed), base=base, home=None)


def base_weights(spec: ModelSpec, base: BaseRef, owner: str) -> Weights:
    """Returns the base's weights for the adapter in the folder `owner`. Each is verified when it is first read."""
    assert spec.wrapped
    place = base.place if base.revision else next((str(each) for each in _places(base, owner) if each.is_dir()), None)
    if place is None:
        raise UserError(f"{owner} is an adapter, and its base is no longer at {base.place}. {_REMEDY}")
    if MODEL.holds(Path(place)):
        stored = as_wrapped(read_model(Path(place)))
        if stored.shapes.keys() != base.crc32.keys():
            raise UserError(f"{owner} is an adapter, and {place} is no longer its base. {_REMEDY}")
        weights = stored.weights
    else:
        readers = module_tensors(spec.wrapped.config, ModelFiles(place, revision=base.revision).tensors())
        weights = lambda name: readers[name]()  # noqa: E731

    @cache
    def check(name: str) -> None:
        if checksum_of(weights(name)) != base.crc32.get(name):
            raise UserError(f"{owner} is an adapter, and {place} is no longer its base: {name} has changed. {_REMEDY}")

    def read(name: str) -> Tensor:
        check(name)
        return weights(name)

    return read


def _places(base: BaseRef, owner: str) -> Iterator[Path]:
    """Yields the base's recorded place, then where it would be if a folder with both base and adapter had moved."""
    place = Path(base.place).expanduser()
    yield place
    for count in range(len(place.parts) - 1, 0, -1):
        for parent in Path(owner).resolve().parents:
            if (moved := parent.joinpath(*place.parts[-count:])).joinpath(MODEL.manifest).is_file():
                yield moved


def frozen_weights(model: StoredModel) -> Weights:
    """Returns the weights without any adapter: an adapter's base, or a full model's own weights."""
    return base_weights(model.spec, model.base, model.name) if model.base else model.read


def merged(model: StoredModel) -> StoredModel:
    """Returns the model with its adapter merged in. The adapted matrices are in float32, and the rest as stored.

    A quantised base keeps its rounding errors, since the adapter was trained and validated with them.
    """
    spec = model.spec
    if not model.base:
        return model
    structure, base, kind = spec.structure, frozen_weights(model), spec.lora.base or ""

    def read(name: str) -> Tensor:
        tensor, module = base(name), name.removesuffix(".weight")
        if name in structure.matrices and kind in BYTES_PER_ELEMENT:
            tensor = store_quantised(tensor, kind, tensor.device, None)()
        return (
            merge_adapter(tensor, module, model.read, structure, spec.lora) if module in structure.adapted else tensor
        )

    whole = spec.with_lora(LoraConfig(rank=0))
    return replace(model, spec=whole, shapes=structure.shapes, weights=read, base=None, home=None)
