"""One checkpoint: all that a run needs to go on, in a form that any parallel layout can load.

    __RANK_0.distcp, .metadata   float32 weights and Adam's moments, as boxes of whole tensors (tensors.py)
    state.json                   the spec, the config, the place in the data, and the engine's counters
    tokenizer/
    checkpoint.json              a SHA-256 for each of those files

A save has four steps, which all ranks take together:

1. series.py makes an empty hidden folder.
2. Each rank writes its own shards there. Nothing is gathered. Rank 0 adds the small files.
3. The ranks share out the files and hash them. That also proves that they all see the same folder.
4. Rank 0 writes checkpoint.json, and series.py renames the folder. Until then, a crash leaves no checkpoint at all.
"""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from megaplato.errors import UserError
from megaplato.folders import TOKENIZER_FILES, FolderFormat, NewerFormatError, required, sync
from megaplato.model.spec import ModelSpec
from megaplato.model.weights import StoredModel
from megaplato.parallel.ranks import Ranks
from megaplato.parallel.shards import Shard
from megaplato.text.tokenizers import Tokenizer, load_tokenizer

if TYPE_CHECKING:  # torch's checkpoint library takes a second to import, and chatting with a finished model needs none
    from megaplato.storage.tensors import Shards

_STATE = "state.json"
CHECKPOINT = FolderFormat("checkpoint", 1, "checkpoint.json", ("__*.distcp", ".metadata", _STATE, *TOKENIZER_FILES))


@dataclass
class Progress:
    """Where a run is. Everything random, and the learning rate, follows from this and the config."""

    origin: str | None = None  # identifies the starting model
    step: int = 0
    position: int = 0  # samples read
    tokens: int = 0
    best_step: int | None = None  # of the least validation loss
    best_loss: float | None = None


@dataclass(frozen=True)
class State:
    """All of a checkpoint but its tensors and tokenizer."""

    spec: ModelSpec
    corpus: str  # its fingerprint
    config: dict[str, Any]
    progress: Progress
    engine: dict[str, Any]  # Adam's count of updates, and the loss scale


def write_checkpoint(folder: Path, state: State, shards: "Shards", tokenizer: Tokenizer, ranks: Ranks) -> None:
    """Fills an empty folder. All ranks call it, and all raise OSError if one fails."""
    from megaplato.storage.tensors import save_tensors

    def write_small_files() -> list[str]:
        tokenizer.save(folder)
        (folder / _STATE).write_text(json.dumps(asdict(state) | {"spec": state.spec.to_json()}, indent=1))
        for path in folder.rglob("*"):
            sync(path)
        return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())

    save_tensors(shards, folder, ranks)
    checksums = _checksums(folder, ranks.first(write_small_files), ranks)
    if unseen := [name for name, checksum in checksums.items() if checksum is None]:
        raise OSError(f"not every rank can read {unseen[0]}: run.dir must be on a file system that all nodes share")
    ranks.first(lambda: CHECKPOINT.write_manifest(folder, {"sha256": checksums}))


def damage(folder: Path, ranks: Ranks) -> str | None:
    """What is wrong with a checkpoint, if anything. The ranks share the reading."""
    expected = ranks.first(lambda: _stored_checksums(folder))
    if _STATE not in expected:
        return f"{CHECKPOINT.manifest} is missing or unreadable"
    for name, checksum in _checksums(folder, list(expected), ranks).items():
        if checksum is None:
            return f"{name} is missing or unreadable"
        if checksum != expected[name]:
            return f"{name} does not match its checksum"
    return None


def _stored_checksums(folder: Path) -> dict[str, str]:
    try:
        with CHECKPOINT.parsing(folder) as manifest:
            return required(manifest, "sha256", dict)
    except NewerFormatError:
        raise
    except (UserError, FileNotFoundError):
        return {}


def _checksums(folder: Path, names: list[str], ranks: Ranks) -> dict[str, str | None]:
    """None for a file that its rank cannot read."""

    def checksum(name: str) -> str | None:
        try:
            with (folder / name).open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except (OSError, ValueError):
            return None

    parts = ranks.each(lambda: {name: checksum(name) for name in names[ranks.rank :: ranks.size]})
    return {name: parts[index % ranks.size][name] for index, name in enumerate(names)}


def read_state(folder: Path) -> State:
    stored = json.loads((folder / _STATE).read_bytes())
    return State(**stored | {"spec": ModelSpec.from_json(stored["spec"]), "progress": Progress(**stored["progress"])})


def load_shards(folder: Path, shards: "Shards") -> None:
    """Fills this rank's shards in place. It needs no other rank."""
    from megaplato.storage.tensors import TensorReader

    TensorReader(folder).load(shards)


def checkpoint_model(folder: Path) -> StoredModel:
    """The checkpoint's weights. Its files are held open, so a live run may prune it while they are being read."""
    from megaplato.storage.tensors import TensorReader

    reader = TensorReader(folder)
    reader.hold_files()
    shapes = reader.shapes("weight")

    def read(name: str) -> torch.Tensor:
        tensor = torch.empty(shapes[name])
        reader.load({(name, "weight"): Shard.of_whole(tensor)})
        return tensor

    return StoredModel(read_state(folder).spec, load_tokenizer(folder), shapes, read, name=str(folder))
