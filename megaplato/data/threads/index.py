"""A corpus's excerpts, which are cut once for each set of limits and kept in a folder of the corpus.

segments.bin     [segments]   those of all excerpts, end to end
excerpts.bin     [excerpts]   where each one's segments lie, and its counts
SPLIT.samples    [samples]    the numbers of that split's excerpts
checksums.bin    [pages]      a CRC-32 for each page of the files above, in that order

Deleting an index loses nothing. `ThreadIndex` holds no token, and chats/index.py has the one for chat templates.
"""

import hashlib
import logging
import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from platformdirs import user_cache_path

from megaplato.config import SampleLayout
from megaplato.data.checked_files import CHECKSUMS, CheckedFile, attach_checksums, write_checksums
from megaplato.data.corpus import INDEX_FILES, SAMPLES, TOKENS, Corpus, forget_cached_misses
from megaplato.data.threads.cutting import StoredExcerpt, ThreadCutter
from megaplato.data.threads.excerpts import SEGMENT, Excerpt, excerpt_of
from megaplato.data.trees import INDEX, Indices
from megaplato.errors import UserError
from megaplato.folders import FolderFormat, required, wait_for_lock
from megaplato.permissions import bits_denied_by_files, withholding
from megaplato.terminal import progress
from megaplato.text.message import SPLITS

log = logging.getLogger(__name__)

MANIFEST, _SEGMENTS, _EXCERPTS = INDEX_FILES
DATA_FILES = (_SEGMENTS, _EXCERPTS, *SAMPLES.values())
THREAD_INDEX = FolderFormat("index", 1, MANIFEST, (*DATA_FILES, CHECKSUMS))
_EXCERPT = np.dtype([("start", INDEX), ("segments", "<i4"), ("rows", "<i4"), ("targets", "<i4")])


def _folder_of(corpus: Corpus, version: int, settings: dict[str, object]) -> Path:
    """Returns an index's folder: inside the corpus or, if that is read-only and lacks it, in the user's cache."""
    identity = repr([version, corpus.fingerprint, settings])
    name = "threads-" + hashlib.blake2b(identity.encode(), digest_size=8).hexdigest()
    if (corpus.folder / name).exists() or os.access(corpus.folder, os.W_OK):
        return corpus.folder / name
    return user_cache_path("megaplato", ensure_exists=True) / name


def _limits(layout: SampleLayout) -> dict[str, object]:
    names = "max_context", "max_response", "max_knowledge", "max_turns", "knowledge_position", "labels"
    return {name: getattr(layout, name) for name in names}


def stored_size(corpus: Corpus, layout: SampleLayout) -> int | None:
    """Returns how many training excerpts the corpus's ThreadIndex for this layout has, or None if it is absent."""
    with (
        suppress(UserError),
        THREAD_INDEX.parsing(_folder_of(corpus, THREAD_INDEX.version, _limits(layout))) as manifest,
    ):
        return required(manifest["samples"], "train", int)
    return None


class ExcerptIndex(ABC):
    """Stores and reads one corpus's excerpts. A subclass says how they are cut."""

    format: ClassVar[FolderFormat]
    segment: ClassVar[np.dtype]
    own_files: ClassVar[dict[str, str]] = {}  # the type of each further file's values, which `_cuts` writes
    unit: ClassVar[str] = "replies"  # what its excerpts are cut from

    @staticmethod
    def count(corpus: Corpus, split: str) -> int:
        """Returns how many of its `unit` a split has."""
        return len(corpus.replies[split])

    def __init__(self, corpus: Corpus, layout: SampleLayout) -> None:
        """Opens the index, and builds it if it is absent. Of several processes, one builds it and the others wait."""
        self._corpus = corpus
        self._layout = layout
        self.facts: dict[str, Any] = {}  # what `_cuts` has found
        self.folder = folder = _folder_of(corpus, self.format.version, self._settings())
        if not folder.exists():
            with wait_for_lock(folder.with_name(f".{folder.name}.lock")):
                forget_cached_misses(folder)
                if not folder.exists():
                    log.info(
                        "Indexing the threads of %s, once for these data.max_* limits, in %s.", corpus.folder, folder
                    )
                    with (
                        withholding(bits_denied_by_files([corpus.folder / TOKENS])),
                        self.format.writing(folder) as new,
                    ):
                        self._build(new)

        remedy = f"Delete {folder}, which is then built again."
        try:
            with self.format.parsing(folder) as manifest:
                if not manifest.items() >= {"corpus": corpus.fingerprint, **self._settings()}.items():
                    raise ValueError("it was made for something else")
                self.facts = manifest.get("facts", {})
                counts = required(manifest, "samples", dict)
                self._segments = CheckedFile(
                    folder / _SEGMENTS, self.segment, required(manifest, "segments", int), remedy
                )
                self._excerpts = CheckedFile(folder / _EXCERPTS, _EXCERPT, required(manifest, "excerpts", int), remedy)
                self._samples = {
                    split: CheckedFile(folder / name, INDEX, required(counts, split, int), remedy)
                    for split, name in SAMPLES.items()
                }
                self._own = {
                    name: CheckedFile(folder / name, dtype, required(manifest, name, int), remedy)
                    for name, dtype in self.own_files.items()
                }
        except UserError:
            raise UserError(f"The index of threads in {folder} is damaged. {remedy}") from None
        attach_checksums(folder, [self._segments, self._excerpts, *self._samples.values(), *self._own.values()])

    @abstractmethod
    def _settings(self) -> dict[str, object]:
        """Returns the settings that the cutting depends on. Their hash names the index's folder."""

    @abstractmethod
    def _cuts(self, folder: Path, scratch: Path) -> Iterator[StoredExcerpt]:
        """Yields the excerpts. One with no segments stands for replies that are left out."""

    @abstractmethod
    def replies_in(self, number: int) -> Indices:
        """Returns the nodes of the replies that an excerpt trains on."""

    def _build(self, folder: Path) -> None:
        corpus = self._corpus
        corpus.check_trees()
        replies = sum(self.count(corpus, split) for split in SPLITS)
        segments = excerpts = 0
        samples = dict.fromkeys(SPLITS, 0)
        with ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=folder)))
            files = {name: stack.enter_context((folder / name).open("wb")) for name in DATA_FILES}
            advance = stack.enter_context(progress("Indexing threads", replies))
            for cut in self._cuts(folder, scratch):
                replies -= cut.replies
                advance(cut.replies)
                if not cut.segments:
                    continue
                files[_SEGMENTS].write(np.array(cut.segments, self.segment).tobytes())
                files[_EXCERPTS].write(
                    np.array((segments, len(cut.segments), cut.length, cut.targets), _EXCERPT).tobytes()
                )
                files[SAMPLES[cut.split]].write(np.array(excerpts, INDEX).tobytes())
                segments += len(cut.segments)
                excerpts += 1
                samples[cut.split] += 1
        if replies:  # which no root leads to
            raise corpus.damaged_nodes()
        write_checksums(folder, (*DATA_FILES, *self.own_files))
        counts = {"segments": segments, "excerpts": excerpts, "samples": samples, "facts": self.facts}
        for name, dtype in self.own_files.items():
            counts[name] = (folder / name).stat().st_size // np.dtype(dtype).itemsize
        self.format.write_manifest(folder, {"corpus": corpus.fingerprint, **self._settings(), **counts})

    def size(self, split: str) -> int:
        return len(self._samples[split].values)

    def samples_at(self, split: str, indices: Indices) -> Indices:
        """Returns the numbers of the split's excerpts at these indices."""
        return self._samples[split].at(indices)

    def lengths(self, excerpts: Indices) -> Indices:
        return self._excerpts.at(excerpts)["rows"].astype(np.int64)

    def target_counts(self, excerpts: Indices) -> Indices:
        return self._excerpts.at(excerpts)["targets"].astype(np.int64)

    def _segments_of(self, number: int) -> np.ndarray:
        self._excerpts.check_values(number, number + 1)
        start, count, _, _ = self._excerpts.values[number].item()
        self._segments.check_values(start, start + count)
        return self._segments.values[start : start + count]


class ThreadIndex(ExcerptIndex):
    format = THREAD_INDEX
    segment = SEGMENT

    def _settings(self) -> dict[str, object]:
        return _limits(self._layout)

    def _cuts(self, folder: Path, scratch: Path) -> Iterator[StoredExcerpt]:
        return ThreadCutter(self._corpus, self._layout, scratch).excerpts()

    def excerpt(self, number: int) -> Excerpt:
        return excerpt_of(self._segments_of(number), self._corpus, self._layout)

    def replies_in(self, number: int) -> Indices:
        segments = self._segments_of(number)
        return segments["node"][segments["targets"] > 0]
