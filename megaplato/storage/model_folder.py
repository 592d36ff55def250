"""Reads and writes the portable model folder. It fully describes its model, and loading it never unpickles.

    config.json                 the spec, the history, each tensor's file and CRC-32, and an adapter's base
    weights-00001.safetensors   whole tensors in float32 or half precision, in as many files as they need
    tokenizer/
    evaluator/                  optionally, a second model folder, whose model ranks this one's replies

A tensor is checked when it is read, so the check costs no further reading. Folders from before there were checksums
have only coarser checks. Version 1 has only float32, no history, and none of the spec's keys for Llama and Qwen.
"""

import json
import math
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from megaplato.config import changes
from megaplato.errors import UserError
from megaplato.folders import TOKENIZER_FILES, FolderFormat, required, sync
from megaplato.model.spec import ModelSpec
from megaplato.model.weights import DTYPES, BaseRef, Shapes, StoredModel
from megaplato.parallel.ranks import ALONE, Ranks
from megaplato.text.tokenizers import Tokenizer, load_tokenizer

_EVALUATOR = "evaluator"
_WEIGHTS = "weights-[0-9][0-9][0-9][0-9][0-9].safetensors"
MODEL = FolderFormat("model", 3, "config.json", (_WEIGHTS, *TOKENIZER_FILES), nested=(_EVALUATOR,))
FILE_BYTES = 256 * 2**20  # one file's tensors are in memory together
# The keys that give the weights their meaning. The others limit a sample's length, and a user may edit those.
_FIXED_KEYS = ("model.", "lora.rank", "objective.", "data.style", "data.position_style", "data.labels")


def write_model(model: StoredModel, folder: Path, ranks: Ranks = ALONE) -> None:
    """Writes a model folder. An evaluator that is already there stays, unless `model` has its own.

    All `ranks` call it. They divide the weight files among them, and rank 0 writes the rest.
    """
    with ExitStack() as writing:
        new = ranks.first(lambda: writing.enter_context(MODEL.writing(folder)))
        _fill(new, model, ranks, folder)
        if model.evaluator:
            ranks.first((new / _EVALUATOR).mkdir)
            _fill(new / _EVALUATOR, model.evaluator, ranks, folder)
        ranks.first(writing.close)


def _fill(folder: Path, model: StoredModel, ranks: Ranks, destination: Path) -> None:
    """Writes a model's files into `folder`. Errors name `destination`, where the user will look for them."""
    spec = model.spec.to_json()
    files = {f"weights-{number:05}.safetensors": names for number, names in enumerate(names_by_file(model.shapes), 1)}

    def write_file(file: str) -> dict[str, int]:
        tensors = {name: _as_stored(model.read(name)) for name in files[file]}
        save_tensors(tensors, folder / file, {"spec": json.dumps(spec)}, destination)
        return {name: checksum_of(tensor) for name, tensor in tensors.items()}

    parts = ranks.each(lambda: {file: write_file(file) for file in ranks.share(list(files))})
    checksums = {file: found for part in parts for file, found in part.items()}

    def write_the_rest() -> None:
        model.tokenizer.save(folder)
        weights = {name: file for file, names in files.items() for name in names}
        crc32 = {name: checksums[file][name] for name, file in weights.items()}
        manifest = {"spec": spec, "tokenizer": model.tokenizer.fingerprint, "weights": weights, "crc32": crc32}
        base = {"base": asdict(model.base)} if model.base else {}
        MODEL.write_manifest(folder, manifest | {"history": model.history} | base)

    ranks.first(write_the_rest)


def add_report(folder: Path, report: dict[str, Any]) -> None:
    """Stores `finetune`'s evaluation of the folder's weights, in the last entry of their history."""
    with MODEL.parsing(folder) as manifest:
        manifest["history"][-1]["report"] = report
    MODEL.write_manifest(folder, manifest)


def _as_stored(tensor: Tensor) -> Tensor:
    return (
        tensor.float() if tensor.is_floating_point() and tensor.dtype not in DTYPES.values() else tensor
    ).contiguous()


def save_tensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str], destination: Path) -> None:
    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:
        raise UserError(f"{destination} could not be written: {error}.") from None
    # Safetensors ignores the umask, and would keep colleagues from reading it.
    path.chmod(path.parent.stat().st_mode & 0o666)
    sync(path)  # rank 0 cannot flush another node's cache


def names_by_file(shapes: Shapes) -> list[list[str]]:
    """Returns the names of the tensors that go into each weight file."""
    files: list[list[str]] = []
    room = 0
    for name, shape in shapes.items():
        size = 4 * math.prod(shape)
        if size > room:
            files.append([])
            room = FILE_BYTES
        files[-1].append(name)
        room -= size
    return files


def checksum_of(tensor: Tensor) -> int:
    return zlib.crc32(tensor.detach().reshape(-1).view(torch.uint8).numpy().data)


def read_spec(folder: Path) -> ModelSpec:
    with MODEL.parsing(folder) as manifest:
        return ModelSpec.from_json(manifest["spec"])


def check_unedited(folder: Path, model: StoredModel) -> None:
    """Refuses to overwrite a model whose config.json the user has edited, unless `model` has the same edits."""
    if model.evaluator:
        check_unedited(folder / _EVALUATOR, model.evaluator)
    try:
        with MODEL.parsing(folder) as manifest:
            spec = ModelSpec.from_json(manifest["spec"])
            first = folder / Path(min(required(manifest, "weights", dict).values())).name
            has_own_weights = manifest["version"] >= 2 and "crc32" not in manifest  # as `read_model` advises
        with _opened(first) as file:
            has_own_spec = _written_spec(file) not in (None, spec) and spec != model.spec
    except (UserError, OSError):  # there is no model, or a damaged one, which may be replaced
        return
    if has_own_spec or (has_own_weights and Path(model.name).resolve() != folder.resolve()):
        raise UserError(
            f"You have edited {folder / MODEL.manifest}, and writing a model there would lose that. Move or delete the "
            "folder, or choose another."
        )


def _written_spec(file: Any) -> ModelSpec | None:
    """Returns the spec that an open file of weights was written with, if it says."""
    written = (file.metadata() or {}).get("spec")
    return ModelSpec.from_json(json.loads(written)) if written else None


def read_model(folder: Path) -> StoredModel:
    """Opens the model, and its evaluator if it has one. No tensor is read yet."""
    if re.search("[\ud800-\udfff]", str(folder)):  # how Python holds the bytes of a name that is not UTF-8
        raise UserError(f"The path {folder} is not UTF-8, which safetensors needs. Rename the folder, or link to it.")
    with MODEL.parsing(folder) as manifest:
        spec = ModelSpec.from_json(manifest["spec"])
        files = {name: folder / Path(file).name for name, file in required(manifest, "weights", dict).items()}
        checksums = {name: manifest["crc32"][name] for name in files} if "crc32" in manifest else {}
        history = tuple(map(dict, manifest.get("history", ())))
        if history and not checksums:  # the user may have changed the weights, and the report would not describe those
            history[-1].pop("report", None)
        base = BaseRef(**manifest["base"]) if spec.lora.rank else None
    tokenizer = load_tokenizer(folder)
    _check_tokenizer(folder, tokenizer, manifest, spec)

    shapes: Shapes = {}
    for path in dict.fromkeys(files.values()):
        with _opened(path) as file:
            shapes |= {name: tuple(file.get_slice(name).get_shape()) for name in files if files[name] == path}
            if written := _written_spec(file):
                _check_not_edited(folder, written, spec)

    def read(name: str) -> Tensor:
        with _opened(files[name]) as file:
            tensor = file.get_tensor(name)
        if checksums and checksum_of(tensor) != checksums[name]:
            raise UserError(
                f"{files[name]} is damaged: the tensor {name} does not match its checksum. Copy or export the model "
                f'again. If you changed the weights on purpose, delete "crc32" from {MODEL.manifest}.'
            )
        if not (checksums or spec.wrapped) and _is_wiped(name, tensor):
            raise UserError(f"{files[name]} is damaged: the tensor {name} is all zeros. Copy or export it again.")
        return tensor

    home = BaseRef(str(folder.resolve()))
    model = StoredModel(spec, tokenizer, shapes, read, name=str(folder), history=history, base=base, home=home)
    evaluator = folder / _EVALUATOR
    if MODEL.resembles(evaluator):
        return replace(model, evaluator=read_model(evaluator))
    return model


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged or missing ({error}). Copy or export the model again.") from None


def _check_tokenizer(folder: Path, tokenizer: Tokenizer, manifest: dict[str, Any], spec: ModelSpec) -> None:
    # An imported model may have spare embedding rows, unless it is from before manifests named their tokenizer.
    if tokenizer.size > spec.vocab_size or (tokenizer.size < spec.vocab_size and "tokenizer" not in manifest):
        difference = f": it has {tokenizer.size:,} ids, and the model {spec.vocab_size:,}"
    elif manifest.get("tokenizer", tokenizer.fingerprint) != tokenizer.fingerprint:
        difference = ""
    else:
        return
    raise UserError(f"The tokenizer in {folder} is not the model's own{difference}. Copy or export the model again.")


def _check_not_edited(folder: Path, written: ModelSpec, spec: ModelSpec) -> None:
    fixed = [key for key in written.as_keys() if key.startswith(_FIXED_KEYS)]
    if edits := changes(written.as_keys(), spec.as_keys(), fixed):
        raise UserError(f"{folder / MODEL.manifest} does not describe its weights: {'; '.join(edits)}. Undo that edit.")


def _is_wiped(name: str, tensor: Tensor) -> bool:
    """Returns whether a weight is all zeros. In a working model, only GPT-2's added token type embedding may be."""
    return name.endswith(".weight") and name != "types.weight" and not tensor.any()
