"""A corpus's comparisons as excerpts. The files are those of chats/index.py, and only a chat template has tokens."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import ClassVar

import numpy as np

from megaplato.data.chats.index import ChatIndex
from megaplato.data.chats.trie import SEQUENCE, Trie
from megaplato.data.comparisons.cutting import COMPARED_REPLY, Comparison, ComparisonCutter
from megaplato.data.corpus import TOKENS, Corpus
from megaplato.data.layouts import style_of
from megaplato.data.sample import Sample
from megaplato.data.threads.cutting import StoredExcerpt
from megaplato.data.trees import NONE
from megaplato.text.message import SPLITS


class ComparisonIndex(ChatIndex):
    segment = COMPARED_REPLY
    joins_families: ClassVar[bool] = True

    @staticmethod
    @abstractmethod
    def _comparisons(corpus: Corpus, split: str) -> Iterator[Comparison]: ...

    def _settings(self) -> dict[str, object]:
        layout = super()._settings() if style_of(self._layout).is_templated else asdict(self._layout)
        return layout | {"comparisons": self.unit, "joins_families": self.joins_families}

    def _cuts(self, folder: Path, scratch: Path) -> Iterator[StoredExcerpt]:
        with (folder / TOKENS).open("wb") as tokens:
            cutter = ComparisonCutter(self._corpus, self._layout, tokens, joins_families=self.joins_families)
            for split in SPLITS:
                yield from cutter.excerpts(split, self._comparisons(self._corpus, split))
        self.facts = vars(cutter.stats)

    def trie(self, number: int) -> Trie:
        trie = super().trie(number)
        return Trie(trie.sequences[list(SEQUENCE.names or ())], trie.tokens)

    def reply_records(self, number: int) -> np.ndarray:
        """Returns an excerpt's records, of COMPARED_REPLY."""
        return self._segments_of(number)

    def samples(self, number: int) -> list[Sample]:
        if style_of(self._layout).is_templated:
            return super().samples(number)
        return [*filter(None, (self._corpus.sample(node, self._layout) for node in self.replies_in(number).tolist()))]

    @property
    def places(self) -> int:
        """The number of the reference's scores: each excerpt has one for each reply, and one for a mismatched reply."""
        return len(self._segments.values) + len(self._excerpts.values)

    def places_of(self, number: int) -> range:
        start, count, _, _ = self._excerpts.at(np.array([number]))[0].item()
        return range(start + number, start + number + count + 1)


class PairIndex(ComparisonIndex):
    unit = "pairs"

    @staticmethod
    def count(corpus: Corpus, split: str) -> int:
        return len(corpus.pairs[split])

    @staticmethod
    def _comparisons(corpus: Corpus, split: str) -> Iterator[Comparison]:
        return ((int(pair["chosen"]), int(pair["rejected"])) for pair in corpus.pairs[split])


class FamilyIndex(PairIndex):
    """An index of pairs in which each excerpt has only one context."""

    joins_families = False


class LabelIndex(ComparisonIndex):
    unit = "labelled replies"

    @staticmethod
    def count(corpus: Corpus, split: str) -> int:
        return len(corpus.labels[split])

    @staticmethod
    def _comparisons(corpus: Corpus, split: str) -> Iterator[Comparison]:
        labels = (label.item() for label in corpus.labels[split])
        return ((node, NONE) if is_good else (NONE, node) for node, is_good in labels)
