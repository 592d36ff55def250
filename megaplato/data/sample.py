"""A sample: one reply in its context, as the ids that the model reads."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from megaplato.text.message import NO_EXTRAS, Extras

CONTEXT, RESPONSE, KNOWLEDGE = range(3)  # the token types


class Turn(NamedTuple):
    token_ids: list[int]  # the tokens of its text, with no delimiters
    speaker: Hashable | None = None
    role: int | None = None  # given by the source; otherwise numbered from the speakers


class TextTurn(NamedTuple):
    """A turn as a chat template takes it."""

    text: str
    speaker: Hashable | None = None
    role: int | None = None
    extras: Extras = NO_EXTRAS


class Sample(NamedTuple):
    """Holds five lists of ids of one length, each of which indexes an embedding.

    The first `prefix` tokens are context and knowledge, and the rest are the response. Its last token is only a label.
    """

    tokens: list[int]
    types: list[int]
    positions: list[int]
    roles: list[int]
    turns: list[int]
    prefix: int
    is_causal: bool = False  # whether even the prefix's tokens see only those before them

    @staticmethod
    def of(ids: Iterable[list[int]], prefix: int) -> "Sample":
        tokens, types, positions, roles, turns = ids
        return Sample(tokens, types, positions, roles, turns, prefix)

    @property
    def ids(self) -> tuple[list[int], ...]:
        return self.tokens, self.types, self.positions, self.roles, self.turns

    @property
    def targets(self) -> list[int]:
        """The tokens to predict: all of the response but the one that opens it."""
        return self.tokens[self.prefix + 1 :]

    def without_last(self) -> "Sample":
        tokens, types, positions, roles, turns, prefix, is_causal = self
        return Sample(tokens[:-1], types[:-1], positions[:-1], roles[:-1], turns[:-1], prefix, is_causal)

    def with_reply(self, token_ids: Sequence[int], label: int = 0) -> "Sample":
        """Returns the same context with `token_ids` as the reply so far, followed by one more token, `label`."""
        opening = self.prefix
        added = len(token_ids) + 1
        tokens, types, positions, roles, turns = (ids[: opening + 1] for ids in self.ids)
        return Sample(
            tokens=[*tokens, *token_ids, label],
            types=types + [types[opening]] * added,
            positions=positions + [positions[opening] + step for step in range(1, added + 1)],
            roles=roles + [roles[opening]] * added,
            turns=turns + [turns[opening]] * added,
            prefix=opening,
            is_causal=self.is_causal,
        )

    def with_slot(self, token: int) -> "Sample":
        """Adds a slot at the end of the prefix: a token whose embedding the objective supplies, such as the latent z.

        The papers put it first. It has no position and attention in the prefix is bidirectional, so last is equivalent.
        There it lies next to the response, with the other output tokens.
        """
        at = self.prefix
        slot = token, 0, 0, 0, 0
        return Sample.of(([*ids[:at], value, *ids[at:]] for ids, value in zip(self.ids, slot, strict=True)), at + 1)
