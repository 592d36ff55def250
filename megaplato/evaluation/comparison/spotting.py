"""Measures a model's style by how often a simple classifier can tell a model's reply from the true one.

This is a classifier two-sample test. The classifier is given both replies to a context, and must say which is the
model's. It is right half of the time if the model writes like the people, and always if the model has habits of its
own, be they an assistant's phrases, capitals and full stops, or one favourite word.

It represents a text as the set of its character n-grams, and learns the mean difference between the two kinds from the
other conversations. Plain n-gram overlap would not do, since an assistant's common words overlap more than slang does.
"""

from collections import defaultdict
from collections.abc import Sequence

_SIZES = 1, 2, 3

Vector = defaultdict[str, float]


def spotted(generated: Sequence[str], true: Sequence[str], conversations: Sequence[str]) -> list[float]:
    """Returns, for each pair, 1 if the classifier picks the generated reply, 0 if the true one, and 0.5 for a tie."""
    differences = [*map(_difference, generated, true)]
    total: Vector = defaultdict(float)
    by_conversation: dict[str, Vector] = {name: defaultdict(float) for name in conversations}
    for difference, name in zip(differences, conversations, strict=True):
        for ngram, value in difference.items():
            total[ngram] += value
            by_conversation[name][ngram] += value
    scores = (
        sum(value * (total[ngram] - by_conversation[name][ngram]) for ngram, value in difference.items())
        for difference, name in zip(differences, conversations, strict=True)
    )
    return [float(score > 0) if score else 0.5 for score in scores]


def _difference(generated: str, true: str) -> Vector:
    """Returns the difference of the texts' unit-length n-gram vectors. Boundary marks make their ends count too."""
    difference: Vector = defaultdict(float)
    for text, sign in (generated, 1), (true, -1):
        framed = f"\0{text.strip()}\0"
        ngrams = dict.fromkeys(framed[at : at + size] for size in _SIZES for at in range(len(framed) - size + 1))
        for ngram in ngrams:
            difference[ngram] += sign / len(ngrams) ** 0.5
    return difference
