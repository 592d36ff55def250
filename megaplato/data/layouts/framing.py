"""What stands round each text of a thread: two delimiters, or a chat template.

    Delimiters   <s> text </s>
    Template     <|im_start|> user \\n text <|im_end|> \\n

The last token of a header opens the response, and the first of `closing` ends it. Only that one is learnt.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar

from megaplato.config import SampleLayout
from megaplato.data.layouts.knowledge import knowledge_block
from megaplato.errors import UserError
from megaplato.text.tokenizers import Tokenizer
from megaplato.text.tokenizers.chat import ASSISTANT, USER, ChatTokenizer

Text = TypeVar("Text")  # a turn's pieces, or the node of a corpus that has them

_LONGEST_NAME = 16  # tokens
# In a template, a turn's role says which header it has.
_AS_USER, _AS_ASSISTANT, _BY_NAME, _BEING_WRITTEN = 0, 1, 2, 4


class Said(NamedTuple, Generic[Text]):
    """A turn as it stands in a context."""

    text: Text
    kept: int  # how many of its pieces are there. They are its last ones
    speaker: Hashable  # which is inferred if the source gives none
    role: int  # numbers the speakers of its context
    name: Hashable | None  # the source's own. Only a string is ever shown
    frame: int  # the most tokens that stand round it


class Delimiters:
    """Only the role table tells the speakers apart."""

    def __init__(self, layout: SampleLayout, tokenizer: Tokenizer) -> None:
        self.limits = layout  # with the room that the turns of a context have
        self.closing = [tokenizer.closing]
        self.has_knowledge_first = layout.knowledge_position == "before_context"
        self._tokenizer = tokenizer

    def frame(self, name: Hashable) -> int:
        return 2

    def roles(self, turns: Sequence[Said[Text]], reply: Said[Text]) -> list[int]:
        """Of the turns of a context, and then of their reply."""
        return [*(turn.role for turn in turns), reply.role]

    def view(self, reply: Said[Text]) -> int:
        """Replies with the same view see the turns before them alike."""
        return 0

    def header(self, role: int, name: Hashable) -> list[int]:
        return [self._tokenizer.opening]

    def knowledge(self, sentences: Sequence[list[int]]) -> list[int]:
        return knowledge_block(sentences, self.limits, self._tokenizer)


class Template:
    """Whoever replies is the assistant, and everyone else the user, unless names are shown.

    Knowledge is the system prompt. The methods are those of `Delimiters`.
    """

    has_knowledge_first = True

    def __init__(self, layout: SampleLayout, tokenizer: Tokenizer) -> None:
        if not isinstance(tokenizer, ChatTokenizer):
            raise UserError(
                "data.labels needs a tokenizer with a chat template, as `megaplato import hf NAME --style thread` "
                "makes. Prepare the corpus with that model, or set data.labels=null."
            )
        self._tokenizer = tokenizer
        self._template = template = tokenizer.template
        self._shows_names = layout.shows_names
        self.closing = tokenizer.framed(template.end + template.separator)
        self._role_header = max(len(self.header(role, None)) for role in (_AS_USER, _AS_ASSISTANT))

        # The context also pays for what precedes it, and for the reply's header.
        start = max(len(self._system_prompt("")), len(tokenizer.framed(template.start)))
        longest_header = self._role_header + (_LONGEST_NAME if self._shows_names else 0)
        reserved = start + longest_header + len(tokenizer.framed(template.before_reply))
        least = reserved + 2 * (longest_header + len(self.closing) + 1)
        if layout.max_context < least:
            raise UserError(f"data.max_context is {layout.max_context}, and this chat template needs at least {least}.")
        self.limits = replace(layout, max_context=layout.max_context - reserved)

    def _is_named(self, name: Hashable) -> bool:
        return self._shows_names and isinstance(name, str) and bool(name.strip())

    def frame(self, name: Hashable) -> int:
        header = len(self.header(_BY_NAME, name)) if self._is_named(name) else self._role_header
        return header + len(self.closing)

    def roles(self, turns: Sequence[Said[Text]], reply: Said[Text]) -> list[int]:
        roles = [self._role(turn, reply) for turn in (*turns, reply)]
        if self._template.before_reply:  # so the reply is no beginning of the same turn in later contexts
            roles[-1] |= _BEING_WRITTEN
        return roles

    def _role(self, turn: Said[Text], reply: Said[Text]) -> int:
        if self._is_named(turn.name):
            return _BY_NAME
        return _AS_ASSISTANT if turn.speaker == reply.speaker else _AS_USER

    def view(self, reply: Said[Text]) -> int:
        return -1 if self._is_named(reply.name) else reply.role

    def header(self, role: int, name: Hashable) -> list[int]:
        template = self._template
        label = ASSISTANT if role & _AS_ASSISTANT else USER
        if role & _BY_NAME:
            label = self.label_of(str(name))
        after = template.after_label + (template.before_reply if role & _BEING_WRITTEN else "")
        return self._tokenizer.framed(template.before_label, label, after)

    def label_of(self, name: str) -> str:
        """On one line, and cut if it is very long."""
        name = " ".join(name.split())[: 8 * _LONGEST_NAME]
        while (excess := len(self._tokenizer.framed("", name)) - _LONGEST_NAME) > 0:
            name = name[: -max(1, excess // 8)].rstrip()  # a character is 4 tokens at most, so this cuts no more
        return name

    def _system_prompt(self, text: str) -> list[int]:
        return self._tokenizer.framed(self._template.before_system, text, self._template.after_system)

    def knowledge(self, sentences: Sequence[list[int]]) -> list[int]:
        """A line for each sentence. They are encoded anew, since a line's end may merge with its line feed."""
        limit = self.limits.max_knowledge
        if not (limit and sentences):
            return self._tokenizer.framed(self._template.start)
        ordered = reversed(sentences) if self.limits.knowledge_order == "reversed" else sentences
        block = self._system_prompt("\n".join(map(self._tokenizer.decode, ordered)))
        excess = len(block) - len(self._system_prompt("")) - limit
        if excess > 0:
            cut = len(self._tokenizer.framed(self._template.before_system))
            if self.limits.knowledge_truncate == "right":
                cut += limit
            del block[cut : cut + excess]
        return block


Framing = Delimiters | Template


def framing_of(layout: SampleLayout, tokenizer: Tokenizer) -> Framing:
    return Template(layout, tokenizer) if layout.is_templated else Delimiters(layout, tokenizer)
