"""How far a text is worded like the true replies: the share of its character n-grams that they have too.

Case and punctuation count, since they are much of a voice. A text is never matched with its own conversation, so
echoing the context gains nothing, and a true reply can be measured in the same way.
"""

from collections.abc import Sequence

from megaplato.evaluation.comparison.tasks import Reply, is_chinese

_SIZE, _CHINESE_SIZE = 4, 2  # characters
_MOST_CHARACTERS = 50_000  # of the true replies. Many more would hold nearly every n-gram of their language


class Wording:
    def __init__(self, replies: Sequence[Reply]) -> None:
        self._size = _CHINESE_SIZE if is_chinese(replies) else _SIZE
        self._conversations: dict[str, set[str]] = {}  # in which each n-gram stands
        stride = 1 + sum(len(each.utterance.text) for each in replies) // _MOST_CHARACTERS
        for conversation, utterance in replies[::stride]:
            for ngram in self._ngrams(utterance.text):
                self._conversations.setdefault(ngram, set()).add(conversation)

    def likeness(self, text: str, conversation: str) -> float:
        """Returns a share from 0 to 1. Each n-gram counts once, so repeating a favourite word does not raise it."""
        ngrams = self._ngrams(text)
        known = sum(any(each != conversation for each in self._conversations.get(ngram, ())) for ngram in ngrams)
        return known / len(ngrams)

    def _ngrams(self, text: str) -> set[str]:
        """The text is framed, so that how it begins and ends counts too."""
        framed = f"\n{text.strip()}\n"
        return {framed[at : at + self._size] for at in range(max(1, len(framed) - self._size + 1))}
