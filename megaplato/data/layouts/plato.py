"""The sample style of the first PLATO.

Positions restart in each utterance, turns are numbered back from the response, and the token type tells the two
speakers apart. Whatever is too long is cut, so no sample is skipped.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np

from megaplato.data.layouts.style import SampleStyle
from megaplato.data.sample import KNOWLEDGE, Sample, Turn
from megaplato.data.trees import Indices, climb
from megaplato.text.tokenizers import Tokenizer

_TokenIds = tuple[int, int, int, int, int]  # a token, with its type, position, role and turn


class PlatoStyle(SampleStyle):
    turn_ids = 16  # they also number the sentences of knowledge
    position_keys = ("max_utterance", "max_sentence")

    @property
    def positions(self) -> int:
        return max(self.layout.max_utterance + 1, self.layout.max_sentence + 1, self.layout.max_response)

    def conflicts(self) -> Iterator[str]:
        if not (self.layout.max_turns and self.layout.max_turns < self.turn_ids):
            yield f"data.style=plato needs a data.max_turns below {self.turn_ids}, the size of its turn embedding."

    def delimiters(self, tokenizer: Tokenizer) -> tuple[int, int]:
        return tokenizer.plato_delimiters

    def lay_out(
        self, history: Iterable[Turn], reply: Turn, knowledge: Sequence[list[int]], tokenizer: Tokenizer
    ) -> Sample:
        layout = self.layout
        opening, closing = self.delimiters(tokenizer)
        context: list[_TokenIds] = []
        for distance, turn in enumerate(islice(history, layout.max_turns), 1):
            context = _with_ids([*turn.token_ids[-layout.max_utterance :], closing], distance % 2, distance) + context
        prefix = context[-layout.max_context :]
        if layout.max_knowledge:
            known = []
            for number, sentence in enumerate(knowledge[-self.turn_ids :]):
                known += _with_ids([*sentence[: layout.max_sentence], closing], KNOWLEDGE, number)
            prefix += known[-layout.max_knowledge :]
        response = _with_ids([opening, *reply.token_ids, closing][: layout.max_response], token_type=0, turn=0)
        return Sample.of(map(list, zip(*prefix, *response, strict=True)), len(prefix))

    def prefix_lengths(self, nodes: np.ndarray, replies: Indices) -> Indices:
        layout = self.layout
        unlimited = np.full(len(replies), np.iinfo(np.int64).max)
        context, _ = climb(nodes, nodes["parent"][replies], unlimited, layout.max_turns, layout.max_utterance)
        known, _ = climb(nodes, nodes["knowledge"][replies], unlimited, self.turn_ids, layout.max_sentence)
        return np.minimum(context, layout.max_context) + np.minimum(known, layout.max_knowledge)

    def _share_turns(self, preamble: list[list[int]]) -> tuple[list[list[int]], int | None]:
        """The preamble and the history share the turn ids, of which the preamble gets up to half."""
        preamble = preamble[: self.turn_ids // 2]
        return preamble, min(self.layout.max_turns or self.turn_ids, self.turn_ids - 1 - len(preamble))


def _with_ids(tokens: list[int], token_type: int, turn: int) -> list[_TokenIds]:
    return [(token, token_type, position, 0, turn) for position, token in enumerate(tokens)]
