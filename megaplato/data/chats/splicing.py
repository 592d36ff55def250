"""Renders a long thread's prompts in parts. To render all of it for each reply would take time quadratic in its depth.

So now and then a prompt is rendered both whole and from its recent turns alone. The two end alike:

    whole    system, older turns | recent turns
    recent   system              | recent turns

For the next replies only the recent turns are rendered, and their beginning is swapped for the whole one's. That is
done only for plain text, and only in a template for which a check shows it to be exact.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from megaplato.config import SampleLayout
from megaplato.data.chats.trie import common_length
from megaplato.data.layouts.chat import Chat, Exchange, speakers_of
from megaplato.data.sample import TextTurn
from megaplato.text.message import NO_EXTRAS
from megaplato.text.templates.encoding import Ids
from megaplato.text.templates.template import TemplateRefusalError
from megaplato.text.tokenizers import Tokenizer

_RECENT_TURNS = 4  # at least
LEAST_TURNS = 16  # of a context that is worth a splice


def _are_plain(turns: Sequence[TextTurn]) -> bool:
    return all(turn.extras == NO_EXTRAS and "</think>" not in turn.text for turn in turns)


@dataclass(frozen=True)
class Splice:
    """Holds the prefix of a whole prompt, and the prefix that it replaces in a prompt of the recent turns alone."""

    start: int  # the first of the recent turns
    turns: Sequence[TextTurn]  # the context that it was made for, which a later one must go on from
    whole_beginning: Ids
    recent_beginning: Ids

    @classmethod
    def of(cls, chat: Chat, whole: Exchange) -> Self | None:
        """Returns the splice for a chat whose own exchange is `whole`, or None if it cannot have one."""
        # Templates treat the turns since the user's last one differently, so the recent ones reach back beyond that.
        *speakers, responder = speakers_of([*chat.turns, chat.reply])
        asked = max((at for at, speaker in enumerate(speakers) if speaker != responder), default=0)
        start = min(len(chat.turns) - _RECENT_TURNS, asked - 1)
        if start < 1 or chat.tools or not _are_plain([*chat.turns, chat.reply]):
            return None
        try:
            recent = replace(chat, turns=chat.turns[start:]).exchange().prompt
        except TemplateRefusalError:
            return None
        alike = common_length(whole.prompt[::-1], recent[::-1])
        return cls(start, chat.turns, whole.prompt[: len(whole.prompt) - alike], recent[: len(recent) - alike])

    def exchange(self, chat: Chat) -> Exchange | None:
        """Returns the exchange of a later reply in the thread, or None if that needs a new splice.

        A splice of n turns serves about the next 2 sqrt(n), which minimises the total rendering.
        """
        last = len(self.turns) - 1
        if not (0 < len(chat.turns) - last <= 2 * math.isqrt(last) and chat.turns[last] is self.turns[last]):
            return None
        recent = replace(chat, turns=chat.turns[self.start :])
        if not _are_plain([*recent.turns, chat.reply]):
            return None
        prompt, reply, _ = recent.exchange()
        if common_length(prompt, self.recent_beginning) < len(self.recent_beginning):
            return None
        return Exchange(np.concatenate([self.whole_beginning, prompt[len(self.recent_beginning) :]]), reply, 0)


def splices_exactly(layout: SampleLayout, tokenizer: Tokenizer) -> bool:
    """Returns whether splicing gives the exact prompts of a test dialogue. It fails if a template numbers its turns."""
    turns = [TextTurn(f"Turn {number}.", speaker) for number, speaker in enumerate("ABABAABABABBABAAB")]
    chats = [Chat(turns[:at], turns[at], ["Rules."], (), layout, tokenizer) for at in (11, 13, 16)]  # all by B
    try:
        splice = Splice.of(chats[0], chats[0].exchange())
        spliced = [(splice and splice.exchange(chat), chat.exchange()) for chat in chats[1:]]
    except TemplateRefusalError:
        return False
    return all(ours and np.array_equal(ours.prompt, whole.prompt) for ours, whole in spliced)
