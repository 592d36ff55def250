"""A corpus's excerpts, which are cut once for each set of limits and kept in a folder of the corpus.

segments.bin     [segments]   those of all excerpts, end to end, as excerpts.py describes
excerpts.bin     [excerpts]   where each one's segments lie, and its counts
SPLIT.samples    [samples]    the numbers of that split's excerpts
checksums.bin    [pages]      a CRC-32 for each page of the files above, in that order

It holds no token, and deleting it loses nothing.
"""

import hashlib
import logging
import os
import tempfile
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from megaplato.config import SampleLayout
from megaplato.data.checked_files import CHECKSUMS, CheckedFile, attach_checksums, write_checksums
from megaplato.data.corpus import INDEX_FILES, SAMPLES, TOKENS, Corpus, forget_cached_misses
from megaplato.data.threads.cutting import Cutter
from megaplato.data.threads.excerpts import SEGMENT, Excerpt, excerpt_of
from megaplato.data.trees import INDEX, Indices
from megaplato.errors import UserError
from megaplato.folders import FolderFormat, required, waited_for
from megaplato.permissions import shut_out_of, withholding
from megaplato.terminal import progress
from megaplato.text.message import SPLITS

log = logging.getLogger(__name__)

_MANIFEST, _SEGMENTS, _EXCERPTS = INDEX_FILES
_DATA_FILES = (_SEGMENTS, _EXCERPTS, *SAMPLES.values())
THREAD_INDEX = FolderFormat("index", 1, _MANIFEST, (*_DATA_FILES, CHECKSUMS))
_EXCERPT = np.dtype([("start", INDEX), ("segments", "<i4"), ("rows", "<i4"), ("targets", "<i4")])
_EXCERPTS_AT_ONCE = 256


def _limits(layout: SampleLayout) -> dict[str, object]:
    """All of a layout that the cutting depends on."""
    names = "max_context", "max_response", "max_knowledge", "max_turns", "knowledge_position", "labels"
    return {name: getattr(layout, name) for name in names}


def _folder_for(corpus: Corpus, layout: SampleLayout) -> Path:
    """Inside the corpus, unless that is read-only and has none."""
    identity = repr([THREAD_INDEX.version, corpus.fingerprint, _limits(layout)])
    name = "threads-" + hashlib.blake2b(identity.encode(), digest_size=8).hexdigest()
    if (corpus.folder / name).exists() or os.access(corpus.folder, os.W_OK):
        return corpus.folder / name
    return user_cache_path("megaplato", ensure_exists=True) / name


def _build(corpus: Corpus, layout: SampleLayout, folder: Path) -> None:
    corpus.check_trees()
    replies = sum(map(len, corpus.replies.values()))
    segments = excerpts = 0
    samples = dict.fromkeys(SPLITS, 0)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=folder)))
        files = {name: stack.enter_context((folder / name).open("wb")) for name in _DATA_FILES}
        advance = stack.enter_context(progress("Indexing threads", replies))
        coming = Cutter(corpus, layout, scratch).excerpts()
        while cuts := list(islice(coming, _EXCERPTS_AT_ONCE)):
            for cut in cuts:
                files[_SEGMENTS].write(np.array(cut.segments, SEGMENT).tobytes())
                files[_EXCERPTS].write(
                    np.array((segments, len(cut.segments), cut.rows, cut.targets), _EXCERPT).tobytes()
                )
                files[SAMPLES[cut.split]].write(np.array(excerpts, INDEX).tobytes())
                segments += len(cut.segments)
                excerpts += 1
                samples[cut.split] += 1
                replies -= cut.replies
            advance(sum(cut.replies for cut in cuts))
    if replies:  # which no root leads to
        raise corpus.damaged_nodes()
    write_checksums(folder, _DATA_FILES)
    counts = {"segments": segments, "excerpts": excerpts, "samples": samples}
    THREAD_INDEX.write_manifest(folder, {"corpus": corpus.fingerprint, **_limits(layout), **counts})


class ThreadIndex:
    def __init__(self, corpus: Corpus, layout: SampleLayout) -> None:
        """Builds it if it is not there. Of several processes, one does that and the others wait."""
        self._corpus = corpus
        self._layout = layout
        self.folder = folder = _folder_for(corpus, layout)
        if not folder.exists():
            with waited_for(folder.with_name(f".{folder.name}.lock")):
                forget_cached_misses(folder)
                if not folder.exists():
                    log.info(
                        "Indexing the threads of %s, once for these data.max_* limits, in %s.", corpus.folder, folder
                    )
                    with withholding(shut_out_of([corpus.folder / TOKENS])), THREAD_INDEX.writing(folder) as new:
                        _build(corpus, layout, new)

        remedy = f"Delete {folder}, which is then built again."
        try:
            with THREAD_INDEX.parsing(folder) as manifest:
                if not manifest.items() >= {"corpus": corpus.fingerprint, **_limits(layout)}.items():
                    raise ValueError("it was made for something else")
                counts = required(manifest, "samples", dict)
                self._segments = CheckedFile(folder / _SEGMENTS, SEGMENT, required(manifest, "segments", int), remedy)
                self._excerpts = CheckedFile(folder / _EXCERPTS, _EXCERPT, required(manifest, "excerpts", int), remedy)
                self._samples = {
                    split: CheckedFile(folder / name, INDEX, required(counts, split, int), remedy)
                    for split, name in SAMPLES.items()
                }
        except UserError:
            raise UserError(f"The index of threads in {folder} is damaged. {remedy}") from None
        attach_checksums(folder, [self._segments, self._excerpts, *self._samples.values()])

    def size(self, split: str) -> int:
        return len(self._samples[split].values)

    def samples_at(self, split: str, indices: Indices) -> Indices:
        """The numbers of a split's excerpts with these indices."""
        return self._samples[split].at(indices)

    def lengths(self, excerpts: Indices) -> Indices:
        return self._excerpts.at(excerpts)["rows"].astype(np.int64)

    def target_counts(self, excerpts: Indices) -> Indices:
        return self._excerpts.at(excerpts)["targets"].astype(np.int64)

    def excerpt(self, number: int) -> Excerpt:
        return excerpt_of(self._segments_of(number), self._corpus, self._layout)

    def replies_in(self, number: int) -> Indices:
        """The nodes that an excerpt learns."""
        segments = self._segments_of(number)
        return segments["node"][segments["targets"] > 0]

    def _segments_of(self, number: int) -> np.ndarray:
        self._excerpts.check_values(number, number + 1)
        start, count, _, _ = self._excerpts.values[number].item()
        self._segments.check_values(start, start + count)
        return self._segments.values[start : start + count]
