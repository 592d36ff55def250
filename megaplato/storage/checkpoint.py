"""Reads and writes one checkpoint: all that a run needs to resume, in a form that any parallel layout can load.

    shards-RANK.bin, shards.json   float32 weights and Adam's moments, as pieces of whole tensors (tensors.py)
    state.json                     the spec, the config, the data position, and the engine's counters
    tokenizer/
    checkpoint.json                a SHA-256 for each of those files

Version 1 has torch.distributed.checkpoint's files in place of the first line's (tensors_v1.py), and is only read.

A save has four steps, which all ranks take together:

1. series.py makes an empty hidden folder.
2. Each rank that has shards writes its file there, and hashes it from memory.
3. Rank 0 checks that it sees those files, and adds the index, the small files and checkpoint.json.
4. series.py renames the folder. Until then, a crash leaves no checkpoint at all.
"""

import hashlib
import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from megaplato.errors import UserError
from megaplato.folders import TOKENIZER_FILES, FolderFormat, NewerFormatError, required, sync
from megaplato.model.spec import ModelSpec
from megaplato.model.weights import BaseRef, StoredModel
from megaplato.parallel.ranks import ALONE, Ranks
from megaplato.parallel.shards import Shard
from megaplato.storage.tensors import (
    INDEX,
    SHARD_FILES,
    ShardFileContent,
    ShardFilePlan,
    Shards,
    TensorReader,
    index_of,
    shard_file,
)
from megaplato.text.tokenizers import Tokenizer, load_tokenizer

if TYPE_CHECKING:
    from megaplato.storage.tensors_v1 import TensorReaderV1

_STATE = "state.json"
_INDEX_V1 = ".metadata"
_CONTENTS = (SHARD_FILES, "__*.distcp", INDEX, _INDEX_V1, _STATE, *TOKENIZER_FILES)
CHECKPOINT = FolderFormat("checkpoint", 3, "checkpoint.json", _CONTENTS, distinctive=2)
_NOT_SHARED = "run.dir must be on a file system that all nodes share"


@dataclass
class SpikeState:
    """The state of the spike detector in training/spikes.py. A mark is a step, with the data position after it."""

    healthy: list[int] = field(default_factory=lambda: [0, 0])  # the last mark that the run may roll back to
    kept: list[list[int]] = field(default_factory=list)  # the marks of the last steps that were not skipped
    losses: list[float] = field(default_factory=list)  # recent ones, oldest first
    norms: list[float] = field(default_factory=list)
    strikes: int = 0
    first_saved: int | None = None  # the step of the run's first checkpoint


@dataclass
class RunProgress:
    """How far a run has got. Everything random, and the learning rate, follows from this and the config."""

    origin: str | None = None  # identifies the starting model
    step: int = 0
    position: int = 0  # samples read
    tokens: int = 0
    best_step: int | None = None  # the step with the lowest validation loss
    best_loss: float | None = None
    history: tuple[dict[str, Any], ...] = ()  # the starting model's
    # This run's entry in its models' history: its count of "replies", the "precisions" that it has computed in and,
    # once there are any, the validation's metrics "before" the first step and "after" the "validated_step". `as_best`
    # adds "chose_step". A run on "preferences" has their objective, count and unit there.
    facts: dict[str, Any] = field(default_factory=dict)

    epoch_size: int | None = None  # the samples of an epoch, as `position` counts them. Version 2 lacks it
    base: dict[str, Any] | None = None  # under LoRA, the fields of its `BaseRef`
    skipped_steps: int = 0
    kept_seconds: float = field(default=0, compare=False)  # time spent on the steps that were not skipped
    spikes: SpikeState = field(default_factory=SpikeState)

    def model_history(self) -> tuple[dict[str, Any], ...]:
        """Returns the starting model's history with this run's entry. A run that release b8d82fb began has none."""
        own = self.facts | {"steps": self.step, "tokens": self.tokens}
        return (*self.history, own) if "replies" in own else ()


@dataclass(frozen=True)
class CheckpointState:
    """Everything in a checkpoint except its tensors and tokenizer."""

    spec: ModelSpec
    corpus: str  # the corpus's fingerprint
    config: dict[str, Any]
    progress: RunProgress
    engine: dict[str, Any]  # Adam's count of updates, and the loss scale


def write_checkpoint(
    folder: Path, state: CheckpointState, content: ShardFileContent, tokenizer: Tokenizer, ranks: Ranks
) -> None:
    """Fills an empty folder, which rank 0 has made. All ranks call it, and all raise OSError if one fails."""

    def write_own_file() -> tuple[ShardFilePlan, dict[str, str]]:
        if not folder.is_dir():  # a rank with no shards checks too, since it must be able to load them
            raise OSError(f"rank {ranks.rank} cannot see {folder.name}: {_NOT_SHARED}")
        if not content.plan.length:
            return content.plan, {}
        name = shard_file(ranks.rank)
        return content.plan, {name: content.write(folder / name)}

    written = ranks.each(write_own_file)

    def write_the_rest() -> None:
        checksums = {name: checksum for _, own in written for name, checksum in own.items()}
        if unseen := [name for name in checksums if not (folder / name).exists()]:
            raise OSError(f"rank 0 cannot see {unseen[0]}: {_NOT_SHARED}")
        (folder / INDEX).write_bytes(index_of([plan for plan, _ in written]))
        (folder / _STATE).write_text(json.dumps(asdict(state) | {"spec": state.spec.to_json()}, indent=1))
        tokenizer.save(folder)
        for path in sorted(folder.rglob("*")):
            name = str(path.relative_to(folder))
            if name not in checksums:
                sync(path)
                if path.is_file():
                    checksums[name] = _sha256(path)
        CHECKPOINT.write_manifest(folder, {"sha256": checksums})

    ranks.first(write_the_rest)


def find_damage(folder: Path, ranks: Ranks) -> str | None:
    """Returns what is wrong with a checkpoint, or None. The ranks divide the files' checksums among them."""
    expected = ranks.first(lambda: _stored_checksums(folder))
    if _STATE not in expected:
        return f"{CHECKPOINT.manifest} is missing or unreadable"
    for name, checksum in _checksums(folder, list(expected), ranks).items():
        if checksum is None:
            return f"{name} is missing or unreadable"
        if checksum != expected[name]:
            return f"{name} does not match its checksum"
    return None


def has_intact_state(folder: Path) -> bool:
    """Returns whether `read_state` can be trusted, even if the tensors are damaged."""
    expected = _stored_checksums(folder)
    return _STATE in expected and _checksums(folder, [_STATE], ALONE)[_STATE] == expected[_STATE]


def _stored_checksums(folder: Path) -> dict[str, str]:
    try:
        with CHECKPOINT.parsing(folder) as manifest:
            return required(manifest, "sha256", dict)
    except NewerFormatError:
        raise
    except (UserError, FileNotFoundError):
        return {}


def _checksums(folder: Path, names: list[str], ranks: Ranks) -> dict[str, str | None]:
    """Returns each file's SHA-256, or None for a file that its rank cannot read."""

    def checksum(name: str) -> str | None:
        try:
            return _sha256(folder / name)
        except (OSError, ValueError):
            return None

    parts = ranks.each(lambda: {name: checksum(name) for name in ranks.share(names)})
    return {name: found for part in parts for name, found in part.items()}


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_state(folder: Path) -> CheckpointState:
    stored = json.loads((folder / _STATE).read_bytes())
    spikes = SpikeState(**stored["progress"].get("spikes", {}))
    progress = RunProgress(**stored["progress"] | {"spikes": spikes})
    return CheckpointState(**stored | {"spec": ModelSpec.from_json(stored["spec"]), "progress": progress})


def _reader(folder: Path) -> "TensorReader | TensorReaderV1":
    if not (folder / _INDEX_V1).exists():
        return TensorReader(folder)
    from megaplato.storage.tensors_v1 import TensorReaderV1  # torch's checkpoint library takes a second to import

    return TensorReaderV1(folder)


def load_shards(folder: Path, shards: Shards) -> None:
    """Fills this rank's shards in place. It needs no other rank."""
    _reader(folder).load(shards)


def checkpoint_model(folder: Path, *, may_be_pruned: bool = True) -> StoredModel:
    """Returns the checkpoint's model. If a live run may prune it meanwhile, all its files are opened now."""
    reader = _reader(folder)
    if may_be_pruned:
        reader.hold_files()
    shapes = reader.shapes

    def read(name: str) -> torch.Tensor:
        tensor = torch.empty(shapes[name])
        reader.load({(name, "weight"): Shard.of_whole(tensor)})
        return tensor

    state = read_state(folder)
    history, base = state.progress.model_history(), BaseRef(**state.progress.base) if state.progress.base else None
    return StoredModel(state.spec, load_tokenizer(folder), shapes, read, str(folder), history=history, base=base)


def as_best(model: StoredModel) -> StoredModel:
    """Notes in a model's history that its validation loss selected it, which makes that loss optimistic."""
    if not model.history:
        return model
    return replace(model, history=(*model.history[:-1], model.history[-1] | {"chose_step": True}))
