"""Reads the tensors of a checkpoint of version 1, which torch.distributed.checkpoint wrote.

That library stores rectangles of whole tensors, under the names KIND/PARAMETER. So each shard that is to be filled is
described to it as up to three boxes.
"""

import pickle
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, Metadata, MetadataIndex
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from megaplato.errors import UserError
from megaplato.model.weights import Shapes
from megaplato.storage.open_files import OpenFiles
from megaplato.storage.tensors import Shards

warnings.filterwarnings("ignore", "torch.distributed is disabled", UserWarning)  # torch warns even with no_dist=True


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, shards: Shards) -> None:
        super().__init__(flatten_state_dict=False)
        self._views: dict[MetadataIndex, Tensor] = {}  # by the tensor's name and the box's corner
        for (name, kind), shard in shards.items():
            for box, view in shard.boxes():
                if len(shard.placement.full_shape) == 1:
                    self._views[MetadataIndex(f"{kind}/{name}", [box.columns.start])] = view[0]
                else:
                    self._views[MetadataIndex(f"{kind}/{name}", [box.rows.start, box.columns.start])] = view

    def create_local_plan(self) -> dcp.LoadPlan:
        stored: Any = self.metadata and self.metadata.state_dict_metadata
        items = []
        for index, view in self._views.items():
            chunk = ChunkStorageMetadata(torch.Size(index.offset or ()), view.shape)
            items += create_read_items_for_chunk_list(index.fqn, stored[index.fqn], [chunk])
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._views[index]


class _IndexUnpickler(pickle.Unpickler):
    """Unpickles torch's index. Only the index's own classes are allowed, so that it can run no code."""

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
        # The index records the path that it was written to. That path's class has a module that depends on Python's
        # version.
        if module.partition(".")[0] == "pathlib" and name == "PosixPath":
            return PurePosixPath
        if f"{module}.{name}" not in self._ALLOWED:
            raise pickle.UnpicklingError(f"{module}.{name} has no place in a checkpoint")
        return super().find_class(module, name)


class _OpenFileSystem(FileSystem):
    def __init__(self, files: OpenFiles) -> None:
        self._files = files

    @contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[Any]:
        yield self._files.open(Path(path).name)


class TensorReaderV1(dcp.FileSystemReader):
    """Reads a version 1 checkpoint, with the same interface as `TensorReader`."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._files = OpenFiles(folder)
        self.fs = _OpenFileSystem(self._files)
        path = folder / ".metadata"
        with path.open("rb") as file:
            try:
                self._index: Metadata = _IndexUnpickler(file).load()
            except pickle.UnpicklingError as error:
                raise UserError(f"{path} cannot be read: {error}.") from None
        stored: dict[str, Any] = self._index.state_dict_metadata
        names = sorted(key.removeprefix("weight/") for key in stored if key.startswith("weight/"))
        self.shapes: Shapes = {name: tuple(stored[f"weight/{name}"].size) for name in names}

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._index

    def hold_files(self) -> None:
        for place in self._index.storage_data.values():
            self._files.open(Path(place.relative_path).name)

    def load(self, shards: Shards) -> None:
        for shard in shards.values():
            shard.values.zero_()  # no box covers the padding
        try:
            dcp.load({}, storage_reader=self, planner=_LoadPlanner(shards), no_dist=True)
        except dcp.CheckpointException as failure:
            error, _ = next(iter(failure.failures.values()))
            raise OSError(f"{self.path} cannot be read: {error}") from None
