"""The first PLATO's layout. Positions restart in each utterance, turns are numbered back from the response, and the
token type tells the two speakers apart. Whatever is too long is cut, so no sample is skipped.
"""

from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np

from megaplato.config import PLATO_TURNS, SampleLayout
from megaplato.data.sample import KNOWLEDGE, Sample, Turn
from megaplato.data.trees import Indices, climb
from megaplato.text.tokenizers import Tokenizer

_Row = tuple[int, int, int, int, int]  # a token, with its type, position, role and turn


def delimiters(tokenizer: Tokenizer) -> tuple[int, int]:
    return tokenizer.plato_delimiters


def lay_out(
    history: Iterable[Turn], reply: Turn, knowledge: Sequence[list[int]], layout: SampleLayout, tokenizer: Tokenizer
) -> Sample:
    opening, closing = delimiters(tokenizer)
    context: list[_Row] = []
    for distance, turn in enumerate(islice(history, layout.max_turns), 1):
        context = _rows([*turn.pieces[-layout.max_utterance :], closing], distance % 2, distance) + context
    prefix = context[-layout.max_context :]
    if layout.max_knowledge:
        known = []
        for number, sentence in enumerate(knowledge[-PLATO_TURNS:]):
            known += _rows([*sentence[: layout.max_sentence], closing], KNOWLEDGE, number)
        prefix += known[-layout.max_knowledge :]
    response = _rows([opening, *reply.pieces, closing][: layout.max_response], token_type=0, turn=0)
    return Sample.of(map(list, zip(*prefix, *response, strict=True)), len(prefix))


def _rows(tokens: list[int], token_type: int, turn: int) -> list[_Row]:
    return [(token, token_type, position, 0, turn) for position, token in enumerate(tokens)]


def prefix_lengths(nodes: np.ndarray, replies: Indices, layout: SampleLayout) -> Indices:
    unlimited = np.full(len(replies), np.iinfo(np.int64).max)
    context, _ = climb(nodes, nodes["parent"][replies], unlimited, layout.max_turns, layout.max_utterance)
    known, _ = climb(nodes, nodes["knowledge"][replies], unlimited, PLATO_TURNS, layout.max_sentence)
    return np.minimum(context, layout.max_context) + np.minimum(known, layout.max_knowledge)
