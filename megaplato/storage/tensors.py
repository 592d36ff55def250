"""Saves and loads shards through torch.distributed.checkpoint.

Each shard is described to it as boxes of the whole tensor. So a rank reads and writes its own memory in place, nothing
is gathered, and any layout can load what any other saved.
"""

import pickle
import warnings
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, Metadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from megaplato.parallel.ranks import Ranks
from megaplato.parallel.shards import Shard

Shards = Mapping[tuple[str, str], Shard]  # by parameter name and kind: weight, or one of Adam's moments

warnings.filterwarnings("ignore", "torch.distributed is disabled", UserWarning)  # it says so even when asked to


def _boxes(shards: Shards) -> dict[MetadataIndex, tuple[torch.Size, Tensor]]:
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
            "pathlib.PosixPath",
        ]
    )  # fmt: skip

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in self._ALLOWED:
            raise pickle.UnpicklingError(f"{module}.{name} has no place in a checkpoint")
        return super().find_class(module, name)


class TensorReader(dcp.FileSystemReader):
    """Needs no other rank."""

    @cached_property
    def _index(self) -> Metadata:
        with Path(self.path, ".metadata").open("rb") as file:
            return _IndexUnpickler(file).load()

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._index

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
