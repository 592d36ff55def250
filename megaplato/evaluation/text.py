"""Word-level metrics of replies. Each Chinese character counts as a word."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from statistics import fmean

from sacrebleu import BLEU

from megaplato.text.chinese import HAN, han_count

Words = Sequence[str]

_LETTERS = f"[^\\W{HAN}]+"
_WORD = re.compile(f"{_LETTERS}(?:[-']{_LETTERS})*|\\S")
_SPLIT_CONTRACTION = re.compile(r" ?' ?(?=(?:s|t|m|d|re|ve|ll)\b)")


def words_of(text: str) -> list[str]:
    """Splits a text as PLATO's scripts do: in lower case, with punctuation apart except hyphens and contractions."""
    return _WORD.findall(_SPLIT_CONTRACTION.sub("'", text.lower().replace("’", "'")))


def _ngrams(words: Words, size: int) -> list[tuple[str, ...]]:
    return [tuple(words[at : at + size]) for at in range(len(words) - size + 1)]


def bleu(replies: Sequence[str], references: Sequence[str], order: int) -> float:
    """Returns sacreBLEU's corpus score, from 0 to 100, ignoring case."""
    tokenize = "zh" if any(map(han_count, references)) else "13a"
    metric = BLEU(lowercase=True, force=True, tokenize=tokenize, max_ngram_order=order)
    return metric.corpus_score(replies, [references]).score


def inflated_bleu(reply: Words, reference: Words) -> tuple[float, float]:
    """Returns one reply's BLEU-1 and BLEU-2 as in PLATO's tables, with NLTK 3.4's smoothing method 7.

    That method inflates the scores: a copy of the reference gets 1.33.
    """
    precisions = []
    for size in 1, 2, 3:
        ours, theirs = Counter(_ngrams(reply, size)), Counter(_ngrams(reference, size))
        precisions.append((ours & theirs).total() / max(1, ours.total()))
    if not precisions[0] or len(reply) == 1:
        return 0.0, 0.0
    # The method replaces a precision of 0, and then averages each precision with its neighbours.
    p1, p2, p3 = (found or 1 / (n + 5 / math.log(len(reply))) for n, found in enumerate(precisions))
    first = (2 * p1 + 1 + p2) / 3
    second = (first + p2 + p3) / 3
    brevity = min(1.0, math.exp(1 - len(reference) / len(reply)))
    return brevity * first, brevity * math.sqrt(first * second)


def word_f1(reply: Words, reference: Words) -> float:
    """Returns the F1 of the words that the two share, counted as multisets."""
    return _f1((Counter(reply) & Counter(reference)).total(), reply, reference)


def rouge_l(reply: Words, reference: Words) -> float:
    """Returns the F1 of the longest common subsequence."""
    longest = [0] * (len(reference) + 1)  # for each prefix of the reference, against the reply so far
    for word in reply:
        before = longest.copy()
        for at, other in enumerate(reference):
            longest[at + 1] = before[at] + 1 if word == other else max(longest[at], before[at + 1])
    return _f1(longest[-1], reply, reference)


def _f1(shared: int, reply: Words, reference: Words) -> float:
    return 2 * shared / (len(reply) + len(reference)) if shared else 0.0


def without_punctuation(words: Words) -> list[str]:
    return [word for word in words if any(character.isalnum() for character in word)]


def distinct(replies: Sequence[Words], size: int) -> float:
    """Returns Distinct-n: the share of distinct n-grams among those of all replies."""
    ngrams = [ngram for words in replies for ngram in _ngrams(words, size)]
    return len(set(ngrams)) / (len(ngrams) + 1e-5)


def knowledge_overlap(replies: Sequence[Words], knowledge: Sequence[Words], stop_words: Collection[str]) -> list[float]:
    """Returns the mean recall, precision and F1 of each reply's set of words against that of its knowledge."""
    rows = []
    for reply, known in zip(replies, knowledge, strict=True):
        ours = set(reply).difference(stop_words)
        theirs = set(known).difference(stop_words)
        shared = len(ours & theirs)
        if shared:
            rows.append((shared / len(theirs), shared / len(ours), 2 * shared / (len(ours) + len(theirs))))
        else:
            rows.append((0.0, 0.0, 0.0))
    return [fmean(column) for column in zip(*rows, strict=True)]
