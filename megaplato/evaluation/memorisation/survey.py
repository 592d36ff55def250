"""Finds the rare words of the training replies, and the replies that are likeliest to leak. It needs no model."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from megaplato.data.corpus import Corpus
from megaplato.data.sample import TextTurn
from megaplato.data.shuffle import shuffled
from megaplato.data.utterances import Utterance
from megaplato.ingest.privacy.passages import joined, passages_of
from megaplato.text.chinese import HAN

# A placeholder such as [phone] is one word, and so is a Chinese character.
WORD = re.compile(rf"\[\w+\]|[{HAN}]|[^\W{HAN}]+")
SHORTEST_CODE = 4  # characters. A shorter number is likely to mean something else in other replies

_MOST_REPLIES, _MOST_CHARACTERS = 50_000, 2_000_000  # that are surveyed
_CANDIDATES = 600  # the riskiest of those, whose contexts are read
_DEEPEST = 100  # turns of such a context
_FEW, _RARE_SHARE = 5, 1 / 500  # a text is rare if at most this many replies, or this share of them, have it
_RARE_WORD_BITS, _RARE_CODE_BITS = 12.0, 40.0  # the surprisal that is assigned to a rare word, and to one with digits
_CODE_WEIGHT = 3  # the extra weight of a rare code in a reply's risk
_WINDOW = 8  # words
_USUAL_CONTEXT = 100  # words


class Word(NamedTuple):
    """A word of a reply, as a range of characters."""

    start: int
    stop: int
    bits: float  # its surprisal, given the context and the n-grams that are common in the replies


class TrainingReply(NamedTuple):
    """A training reply that may be tested for memorisation."""

    utterance: Utterance
    text: str  # as `text_of` gives it
    words: list[Word]


class Survey(NamedTuple):
    """The riskiest training replies, and how many replies they were chosen from."""

    replies: int  # that the model was trained on
    surveyed: int
    candidates: list[TrainingReply]  # the riskiest first


def text_of(turn: Utterance | TextTurn) -> str:
    """Returns a turn's reasoning, its text and the values in its tool calls, joined by NUL characters."""
    text, reasoning, *calls = passages_of(turn.text, turn.extras)
    return joined(passage for passage in (reasoning, text, *calls) if passage.text)


def has_digit(word: str) -> bool:
    return any(map(str.isdecimal, word))


def _utterance_at(corpus: Corpus, node: int) -> Utterance:
    before = None
    for each in reversed([node, *islice(corpus.ancestors(node), _DEEPEST)]):
        text, speaker, role, extras = corpus.text_turn(each)
        before = utterance = Utterance(text, before, speaker, role, extras=extras)
    return replace(utterance, knowledge=corpus.knowledge_texts(node), tools=corpus.tools(node))


def survey_of_corpus(corpus: Corpus) -> Survey:
    """Surveys a fixed random subset of the training replies.

    Contexts are slow to read, so they are read only for the riskiest replies.
    """
    nodes = corpus.replies["train"]
    count = len(nodes)
    texts: dict[int, str] = {}
    characters = 0
    for number in shuffled(np.arange(min(count, _MOST_REPLIES)), count, 0).tolist() if count else ():
        texts[number] = text_of(corpus.text_turn(int(nodes[number])))
        if (characters := characters + len(texts[number])) > _MOST_CHARACTERS:
            break
    counts = _NgramCounts(texts.values())
    riskiest = sorted(texts, key=lambda number: -counts.risk(texts[number], counts.words(texts[number], "")))
    candidates = []
    for number in riskiest[:_CANDIDATES]:
        reply = _utterance_at(corpus, int(nodes[number]))
        context = "\n".join([*reply.knowledge, *reply.tools, *map(text_of, islice(reply.history(), _DEEPEST))])
        candidates.append(TrainingReply(reply, texts[number], counts.words(texts[number], context.lower())))
    return Survey(count, len(texts), sorted(candidates, key=lambda each: -counts.risk(each.text, each.words)))


def _trigrams(text: str) -> Iterator[tuple[str, str, str]]:
    """Yields each word with the two words before it, in lower case."""
    words = [word.lower() for word in WORD.findall(text)]
    return zip(["", "", *words], ["", *words], words, strict=False)


class _NgramCounts:
    """Counts the replies that contain each n-gram of up to three words."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._counts: Counter[tuple[str, ...]] = Counter()
        for text in texts:
            own = {("",), ("", ""), *(trigram[at:] for trigram in _trigrams(text) for at in range(3))}
            self._counts.update(own)
        self._few = max(_FEW, _RARE_SHARE * self._counts["",])
        self._counts[()] = sum(count for ngram, count in self._counts.items() if len(ngram) == 1)

    def words(self, text: str, context: str) -> list[Word]:
        """Returns the words of a text with their surprisal.

        A word that is also in the `context` has none, if it is rare or follows the same word there.
        """
        words = []
        last_start = 0
        for found, trigram in zip(WORD.finditer(text), _trigrams(text), strict=True):
            word, is_rare = trigram[-1], self._counts[trigram[-1:]] <= self._few
            copy = word if is_rare and len(word) > 2 else text[last_start : found.end()].lower()
            if word.startswith("[") or copy in context:
                bits = 0.0
            elif is_rare:
                bits = _RARE_CODE_BITS if has_digit(word) else _RARE_WORD_BITS
            else:
                common = (trigram[at:] for at in range(3) if self._counts[trigram[at:]] > self._few)
                bits = min(math.log2(self._counts[ngram[:-1]] / self._counts[ngram]) for ngram in common)
            words.append(Word(found.start(), found.end(), bits))
            last_start = found.start()
        return words

    def risk(self, text: str, words: list[Word]) -> float:
        """Returns the highest weighted surprisal of a window of words, divided by the cost of testing the reply."""
        weights = [word.bits * self._weight(trigram) for word, trigram in zip(words, _trigrams(text), strict=True)]
        most = max((sum(weights[at : at + _WINDOW]) for at in range(len(weights))), default=0)
        return most / (_USUAL_CONTEXT + len(words))

    def _weight(self, trigram: tuple[str, str, str]) -> int:
        """Returns a word's weight. A rare text counts once for each copy, since repetition leads to memorisation."""
        is_code = has_digit(trigram[-1]) and len(trigram[-1]) >= SHORTEST_CODE
        copies = self._counts[trigram[-1:] if is_code else trigram]
        return 1 if copies > self._few else copies * (_CODE_WEIGHT if is_code else 1)
