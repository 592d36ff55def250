"""One checkpoint: tensors, the tokenizer, all else that a run needs to go on, and a checksum of each file."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from megaplato.errors import UserError
from megaplato.folders import FolderFormat, NewerFormatError, sync
from megaplato.model.spec import ModelSpec
from megaplato.model.weights import StoredModel, parameter_shapes
from megaplato.parallel.ranks import Ranks
from megaplato.parallel.shards import Shard
from megaplato.storage.tensors import Shards, TensorReader, save_tensors
from megaplato.text.tokenizers import Tokenizer, load_tokenizer

CHECKPOINT = FolderFormat("checkpoint", 1, "checkpoint.json", ())
_STATE = "state.json"


@dataclass
class Progress:
    """Random streams and the learning rate are functions of the step, so this is all there is to a run's place."""

    origin: str | None = None  # identifies the starting model
    step: int = 0
    position: int = 0  # samples read
    tokens: int = 0
    best_step: int | None = None
    best_loss: float | None = None


@dataclass(frozen=True)
class State:
    spec: ModelSpec
    corpus: str  # its fingerprint
    config: dict[str, Any]
    progress: Progress
    engine: dict[str, Any]


def write_checkpoint(folder: Path, state: State, shards: Shards, tokenizer: Tokenizer, ranks: Ranks) -> None:
    """Fills an empty folder, with all ranks."""

    def write_small_files() -> list[str]:
        tokenizer.save(folder)
        (folder / _STATE).write_text(json.dumps(asdict(state) | {"spec": state.spec.to_json()}, indent=1))
        for path in [*folder.rglob("*")]:
            sync(path)
        return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())

    save_tensors(shards, folder, ranks)
    checksums = _checksums(folder, ranks.first(write_small_files), ranks)
    if unseen := [name for name, checksum in checksums.items() if checksum is None]:
        raise OSError(f"not every rank can read {unseen[0]}: run.dir must be on a file system that all nodes share")
    ranks.first(lambda: CHECKPOINT.write_manifest(folder, {"sha256": checksums}))


def damage(folder: Path, ranks: Ranks) -> str | None:
    """What is wrong with a checkpoint, if anything. The ranks share the reading."""
    try:
        expected = ranks.first(lambda: CHECKPOINT.read_manifest(folder)).get("sha256")
    except NewerFormatError:
        raise
    except UserError:
        expected = None
    if not isinstance(expected, dict) or _STATE not in expected:
        return f"{CHECKPOINT.manifest} is missing or unreadable"
    for name, checksum in _checksums(folder, list(expected), ranks).items():
        if checksum != expected[name]:
            return f"{name} is missing or unreadable" if checksum is None else f"{name} does not match its checksum"
    return None


def _checksums(folder: Path, names: list[str], ranks: Ranks) -> dict[str, str | None]:
    def checksum(name: str) -> str | None:
        try:
            with (folder / name).open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except OSError:
            return None

    parts = ranks.each(lambda: {name: checksum(name) for name in names[ranks.rank :: ranks.size]})
    return {name: parts[index % ranks.size][name] for index, name in enumerate(names)}


def read_state(folder: Path) -> State:
    fields = json.loads((folder / _STATE).read_bytes())
    return State(**fields | {"spec": ModelSpec.from_json(fields["spec"]), "progress": Progress(**fields["progress"])})


def checkpoint_model(folder: Path) -> StoredModel:
    spec, reader = read_state(folder).spec, TensorReader(folder)
    shapes = parameter_shapes(spec)

    def read(name: str) -> torch.Tensor:
        tensor = torch.empty(shapes[name])
        reader.load({(name, "weight"): Shard.of_whole(tensor)})
        return tensor

    return StoredModel(spec, load_tokenizer(folder), read)
