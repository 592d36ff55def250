"""Saves and loads shards through torch.distributed.checkpoint.

ZeRO gives a rank a flat run of a tensor, and that library wants rectangles. So each shard is described to it as up to
three boxes of the whole tensor, under the name KIND/PARAMETER. A rank then reads and writes its own memory in place,
nothing is gathered, and any parallel layout can load what any other saved.
"""

import pickle
import resource
import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, Metadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from megaplato.errors import UserError
from megaplato.model.weights import Shapes
from megaplato.parallel.ranks import Ranks
from megaplato.parallel.shards import Shard

Shards = Mapping[tuple[str, str], Shard]  # by parameter name and kind: "weight", or one of Adam's moments

warnings.filterwarnings("ignore", "torch.distributed is disabled", UserWarning)  # it says so even when asked to


def _boxes(shards: Shards) -> dict[MetadataIndex, tuple[torch.Size, Tensor]]:
    """By the tensor's name and the box's corner: the whole tensor's shape, and a view of the box."""
    return {
        MetadataIndex(f"{kind}/{name}", corner): (torch.Size(shard.placement.whole), view)
        for (name, kind), shard in shards.items()
        for corner, view in shard.boxes()
    }


def _chunk(index: MetadataIndex, view: Tensor) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(index.offset or ()), view.shape)


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, shards: Shards) -> None:
        super().__init__(flatten_state_dict=False)
        self._boxes = _boxes(shards)

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for index, (whole, view) in self._boxes.items():
            data = TensorWriteData(_chunk(index, view), TensorProperties(view.dtype), whole)
            items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return dcp.SavePlan(items)

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        view = self._boxes[index][1]
        # The writer clones a view of a larger buffer, and keeps every clone. Through NumPy it sees a buffer of its own.
        return torch.from_numpy(view.numpy()) if view.is_cpu else view


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, shards: Shards) -> None:
        super().__init__(flatten_state_dict=False)
        self._boxes = _boxes(shards)

    def create_local_plan(self) -> dcp.LoadPlan:
        stored: Any = self.metadata and self.metadata.state_dict_metadata
        items = []
        for index, (_, view) in self._boxes.items():
            items += create_read_items_for_chunk_list(index.fqn, stored[index.fqn], [_chunk(index, view)])
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._boxes[index][1]


class _IndexUnpickler(pickle.Unpickler):
    """torch stores its index as a pickle. Only the index's own classes are let through, so it can run no code."""

    _ALLOWED = frozenset(
        [
            *(f"torch.distributed.checkpoint.metadata.{name}" for name in (
                "Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "ChunkStorageMetadata",
                "TensorProperties", "_MEM_FORMAT_ENCODING",
            )),
            "torch.distributed.checkpoint.filesystem._StorageInfo",
            "torch.serialization._get_layout",
            "torch.Size",
            "torch.float32",
        ]
    )  # fmt: skip

    def find_class(self, module: str, name: str) -> Any:
        # The index notes where it was written. That class's module depends on the Python that wrote it.
        if module.partition(".")[0] == "pathlib" and name == "PosixPath":
            return PurePosixPath
        if f"{module}.{name}" not in self._ALLOWED:
            raise pickle.UnpicklingError(f"{module}.{name} has no place in a checkpoint")
        return super().find_class(module, name)


class _HeldFiles(FileSystem):
    """Reads through files that stay open, and so outlive their deletion."""

    def __init__(self, paths: list[Path]) -> None:
        with suppress(ValueError):  # there is a file for each rank that saved, and the usual soft limit is 1,024
            _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        closing = ExitStack()
        weakref.finalize(self, closing.close)
        self._files = {path.name: closing.enter_context(path.open("rb")) for path in paths}

    @contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[Any]:
        yield self._files[Path(path).name]


class TensorReader(dcp.FileSystemReader):
    """Reads any part of a checkpoint's tensors, with no other rank."""

    @cached_property
    def _index(self) -> Metadata:
        path = Path(self.path, ".metadata")
        with path.open("rb") as file:
            try:
                return _IndexUnpickler(file).load()
            except pickle.UnpicklingError as error:
                raise UserError(f"{path} cannot be read: {error}.") from None

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._index

    def shapes(self, kind: str) -> Shapes:
        stored: dict[str, Any] = self._index.state_dict_metadata
        names = sorted(key.removeprefix(f"{kind}/") for key in stored if key.startswith(f"{kind}/"))
        return {name: tuple(stored[f"{kind}/{name}"].size) for name in names}

    def hold_files(self) -> None:
        names = {place.relative_path for place in self._index.storage_data.values()}
        self.fs = _HeldFiles([Path(self.path, name) for name in names])

    def load(self, shards: Shards) -> None:
        for shard in shards.values():
            shard.values.zero_()  # no box covers the padding
        try:
            dcp.load({}, storage_reader=self, planner=_LoadPlanner(shards), no_dist=True)
        except dcp.CheckpointException as failure:
            raise OSError(f"{self.path} cannot be read: {_cause(failure)}") from None


class _Writer(dcp.FileSystemWriter):
    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:
            # torch.save hides a full disk behind a complaint of its own.
            raise error.__context__ or error from None


def save_tensors(shards: Shards, folder: Path, ranks: Ranks) -> None:
    """All ranks call it, and all raise if one fails."""
    try:
        dcp.save({}, storage_writer=_Writer(str(folder)), planner=_SavePlanner(shards), no_dist=ranks.size == 1)
    except dcp.CheckpointException as failure:
        raise OSError(_cause(failure)) from None


def _cause(failure: dcp.CheckpointException) -> str:
    error, _ = next(iter(failure.failures.values()))
    return str(error)
