"""A corpus's excerpts in a chat template. Beside the files of threads/index.py it has their tokens, in tokens.bin.

So a template is rendered only while this is built, and never while a model waits for its next step.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from megaplato.data.chats.cutting import ChatCutter, CuttingStats
from megaplato.data.chats.trie import SEQUENCE, Trie
from megaplato.data.checked_files import CHECKSUMS
from megaplato.data.corpus import TOKENS
from megaplato.data.layouts.chat import sample_of
from megaplato.data.sample import Sample
from megaplato.data.threads.cutting import StoredExcerpt
from megaplato.data.threads.index import DATA_FILES, MANIFEST, ExcerptIndex
from megaplato.data.trees import Indices
from megaplato.folders import FolderFormat

CHAT_INDEX = FolderFormat("chat index", 1, MANIFEST, (*DATA_FILES, TOKENS, CHECKSUMS))


class ChatIndex(ExcerptIndex):
    format = CHAT_INDEX
    segment = SEQUENCE
    own_files: ClassVar[dict[str, str]] = {TOKENS: "<i4"}

    def _settings(self) -> dict[str, object]:
        layout = self._layout
        shown = {name: getattr(layout, name) for name in ("labels", "reasoning", "max_turns", "knowledge_order")}
        if layout.system:  # an index with none keeps the name that it had before there was such a key
            shown["system"] = layout.system
        return shown | {"has_knowledge": layout.max_knowledge > 0, "limit": layout.longest}

    def _cuts(self, folder: Path, scratch: Path) -> Iterator[StoredExcerpt]:
        with (folder / TOKENS).open("wb") as tokens:
            cutter = ChatCutter(self._corpus, self._layout, scratch, tokens)
            yield from cutter.excerpts()
        self.facts = vars(cutter.stats)

    @property
    def stats(self) -> CuttingStats:
        return replace(CuttingStats(**self.facts), refused=Counter(self.facts["refused"]))

    def trie(self, number: int) -> Trie:
        sequences, tokens = self._segments_of(number), self._own[TOKENS]
        start = int(sequences["start"][0])
        stop = start + int((sequences["length"] - sequences["shared"]).sum())
        tokens.check_values(start, stop)
        return Trie(sequences, tokens.values[start:stop])

    def samples(self, number: int) -> list[Sample]:
        """Returns each of an excerpt's replies alone, in its context."""
        return [sample_of(ids[:prompt].tolist(), ids[prompt:].tolist()) for ids, _, prompt in self.trie(number)]

    def replies_in(self, number: int) -> Indices:
        return self._segments_of(number)["node"]
