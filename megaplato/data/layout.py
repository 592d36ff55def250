"""Lays a dialogue out as the model reads it: tokens, with a type, a position, a role and a turn for each."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from megaplato.config import PLATO_TURNS, SampleLayout
from megaplato.text.tokenizers import Tokenizer

CONTEXT, RESPONSE, KNOWLEDGE = range(3)


class Turn(NamedTuple):
    pieces: list[int]
    speaker: Hashable | None = None
    role: int | None = None  # given by the source; otherwise numbered from the speakers


class Sample(NamedTuple):
    """The last token is only a label. The `prefix` first tokens are context and knowledge."""

    tokens: list[int]
    types: list[int]
    positions: list[int]
    roles: list[int]
    turns: list[int]
    prefix: int

    @staticmethod
    def of(rows: Iterable[list[int]], prefix: int) -> "Sample":
        tokens, types, positions, roles, turns = rows
        return Sample(tokens, types, positions, roles, turns, prefix)

    @property
    def rows(self) -> tuple[list[int], ...]:
        return self.tokens, self.types, self.positions, self.roles, self.turns

    @property
    def targets(self) -> list[int]:
        return self.tokens[self.prefix + 1 :]

    def without_last(self) -> "Sample":
        return Sample.of((row[:-1] for row in self.rows), self.prefix)

    def with_reply(self, pieces: Sequence[int]) -> "Sample":
        """Its own reply gives way to `pieces`. The token after them is only a place for a label."""
        at, count = self.prefix, len(pieces) + 1
        tokens, types, positions, roles, turns = (row[: at + 1] for row in self.rows)
        later = list(range(positions[at] + 1, positions[at] + 1 + count))
        types, roles, turns = (row + row[at:] * count for row in (types, roles, turns))
        return Sample([*tokens, *pieces, tokens[at]], types, positions + later, roles, turns, at)

    def with_slot(self, token: int) -> "Sample":
        """With one more place in the prefix, for z or [M].

        The papers draw it first. It has no position and the prefix sees all of itself, so last is the same; and there
        it lies next to the response, with the other rows that the last layer keeps.
        """
        at, values = self.prefix, (token, 0, 0, 0, 0)
        rows = ([*row[:at], value, *row[at:]] for row, value in zip(self.rows, values, strict=True))
        return Sample.of(rows, at + 1)


def delimiters(layout: SampleLayout, tokenizer: Tokenizer) -> tuple[int, int]:
    """The ids that open and close a response."""
    return tokenizer.plato_delimiters if layout.style == "plato" else (tokenizer.opening, tokenizer.closing)


def lay_out(
    history: Iterable[Turn], reply: Turn, knowledge: Sequence[list[int]], layout: SampleLayout, tokenizer: Tokenizer
) -> Sample | None:
    """`history` runs from the newest turn backwards, and is read only as far as it fits. None if no turn does."""
    if layout.style == "plato":
        return _lay_out_plato(history, reply, knowledge, layout, tokenizer)
    known = _knowledge_block(knowledge, layout, tokenizer)
    turns = _fitting_turns(history, layout.max_context + layout.max_knowledge - len(known) - 1, layout)
    if not turns:
        return None
    context, context_roles = [tokenizer.opening], [0]
    for turn, role in reversed(list(zip(turns, _roles(turns, reply), strict=True))):
        context += [*turn.pieces, tokenizer.closing]
        context_roles += [role] * (len(turn.pieces) + 1)
    response = [tokenizer.opening, *reply.pieces, tokenizer.closing][: layout.max_response]

    blocks = [(context, CONTEXT, context_roles), (known, KNOWLEDGE, [0] * len(known))]
    if layout.knowledge_position == "before_context":
        blocks.reverse()
    blocks.append((response, RESPONSE, [reply.role or 0] * len(response)))
    tokens, types, roles = [], [], []
    for block, kind, block_roles in blocks:
        tokens += block
        types += [kind] * len(block)
        roles += block_roles

    prefix = len(tokens) - len(response)
    if layout.position_style == "relative":
        positions = [*range(layout.max_response + prefix - 1, layout.max_response - 1, -1), *range(len(response))]
    else:
        positions = list(range(len(tokens)))
    return Sample(tokens, types, positions, roles, [0] * len(tokens), prefix)


def _lay_out_plato(
    history: Iterable[Turn], reply: Turn, knowledge: Sequence[list[int]], layout: SampleLayout, tokenizer: Tokenizer
) -> Sample:
    """The first PLATO's: positions restart in each utterance, turns are numbered, and the type is the role."""
    opening, closing = delimiters(layout, tokenizer)

    def places(tokens: list[int], kind: int, turn: int) -> list[tuple[int, ...]]:
        return [(token, kind, position, 0, turn) for position, token in enumerate(tokens)]

    context: list[tuple[int, ...]] = []
    for distance, turn in enumerate(islice(history, layout.max_turns), 1):
        context[:0] = places([*turn.pieces[-layout.max_utterance :], closing], distance % 2, distance)
    known = []
    for number, sentence in enumerate(knowledge[-PLATO_TURNS:] if layout.max_knowledge else ()):
        known += places([*sentence[: layout.max_sentence], closing], KNOWLEDGE, number)
    prefix = context[-layout.max_context :] + known[-layout.max_knowledge :]
    response = places([opening, *reply.pieces, closing][: layout.max_response], 0, 0)
    return Sample.of(map(list, zip(*prefix, *response, strict=True)), len(prefix))


def _knowledge_block(knowledge: Sequence[list[int]], layout: SampleLayout, tokenizer: Tokenizer) -> list[int]:
    limit = layout.max_knowledge
    if not (limit and knowledge):
        return []
    block = [tokenizer.opening]
    for sentence in reversed(knowledge) if layout.knowledge_order == "reversed" else knowledge:
        block += [*sentence, tokenizer.closing]
    if len(block) <= limit:
        return block
    return block[: limit - 1] + block[-1:] if layout.knowledge_truncate == "right" else block[:1] + block[1 - limit :]


def _fitting_turns(history: Iterable[Turn], room: int, layout: SampleLayout) -> list[Turn]:
    older, turns = iter(history), []
    for turn in islice(older, layout.max_turns):
        if len(turn.pieces) + 1 > room:
            if layout.truncate_first_turn and room >= 2 and next(older, None) is None:
                turns.append(turn._replace(pieces=turn.pieces[: room - 1]))
            break
        turns.append(turn)
        room -= len(turn.pieces) + 1
    return turns


def _roles(turns: list[Turn], reply: Turn) -> list[int]:
    """The responder is 0, and others count up as they appear going back. Unnamed speakers are taken to alternate."""
    numbers: dict[Hashable, int] = {}
    roles = []
    for distance, turn in enumerate([reply, *turns]):
        speaker = ("unnamed", distance % 2) if turn.speaker is None else turn.speaker
        number = numbers.setdefault(speaker, len(numbers))
        roles.append(number if turn.role is None else turn.role)
    return roles[1:]
