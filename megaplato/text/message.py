"""A message, as every reader gives it and as the native format stores it."""

import json
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

MAX_ROLE = 2**15 - 1
SPLITS = ("train", "valid", "test")
# The split that each word means, in a record or in a file's name.
SPLIT_NAMES = dict.fromkeys(("validation", "val", "dev", "eval"), "valid") | {split: split for split in SPLITS}
ORDERING_FIELDS = ("order", "turn", "is_from_messenger", "is_aside")  # only a loose message uses them
RATINGS = ("rank", "score", "time", "thumb")  # the fields of a message that are None unless it is rated
UNTIMED = -math.inf  # the `order` of a message that has no time, and follows by turn and row


class ToolCall(NamedTuple):
    """An assistant's call of a tool."""

    name: str
    arguments: str = "{}"  # a JSON object, as text
    id: str | None = None  # which the call's result refers to

    def to_openai(self) -> dict[str, Any]:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


class Extras(NamedTuple):
    """Holds what a turn can have beside its text: an assistant's reasoning or tool calls, or a tool's result."""

    reasoning: str = ""  # what the assistant thought before it answered
    calls: tuple[ToolCall, ...] = ()
    result_of: ToolCall | None = None  # set if the text is a tool's result. Only its name and id count

    def to_fields(self) -> dict[str, Any]:
        """Returns the keys that these have in the native format and in a corpus. Empty ones are left out."""
        fields = {
            "reasoning": self.reasoning,
            "tool_calls": [call._asdict() for call in self.calls],
            "result_of": self.result_of and {"name": self.result_of.name, "id": self.result_of.id},
        }
        return {key: value for key, value in fields.items() if value}

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        """Undoes `to_fields`, and checks nothing."""
        calls = tuple(ToolCall(**call) for call in fields.get("tool_calls", ()))
        result_of = ToolCall(**fields["result_of"]) if "result_of" in fields else None
        return cls(fields.get("reasoning", ""), calls, result_of)


NO_EXTRAS = Extras()


@dataclass(slots=True)
class Message:
    """One utterance, and its place in a tree of replies.

    A reader may leave `thread` empty, or give an `order` in place of a parent. Such a message is loose, until
    `ingest.ordering` fills those in. Beside an `order`, a `parent` is the message that this one quotes.
    """

    thread: str  # names the conversation
    id: str  # unique in the thread
    parent: str | None  # the id of the message that this one answers; None at a root
    speaker: str | None  # where it is None, two people are taken to alternate
    text: str
    knowledge: tuple[str, ...] = ()  # sentences, such as a persona or a system prompt, in the context of this message
    target: bool = True  # whether it is in the loss, or only context. Plain training skips one that `is_bad`
    role: int | None = None  # a role id to use in place of the one that is numbered from the speakers
    forum: str | None = None  # its subreddit, for cleaning
    split: str | None = None  # one of SPLITS, if its record or its file's name says so
    in_log: bool = False  # whether it is part of a running chat, where dropping it does not drop later messages
    is_burst: bool = False  # whether its lines were messages of their own, which one speaker sent in a row
    order: float | None = None  # a time in seconds, or UNTIMED
    turn: float = 0  # among messages of the same order, the lower turn comes first
    is_from_messenger: bool = False  # then its id is its own in every export, and silences cut its chat by default
    is_aside: bool = False  # whether it is in a side thread under its `parent`, which the rest of the chat passes by
    extras: Extras = NO_EXTRAS
    tools: tuple[str, ...] = ()  # the tools on offer when this message is written, as JSON in OpenAI's form
    rank: float | None = None  # its place among its siblings, of which the lowest is the best
    score: float | None = None  # among siblings, the higher is the better
    time: float | None = None  # when it was written, in seconds. With this, its `score` is a count of votes
    thumb: bool | None = None  # whether it was called good or bad, whatever its siblings are
    rejected: bool = False  # whether it was passed over for its siblings that are not, as by a retry
    source: str = field(default="", compare=False)  # file and line, for error messages

    @property
    def is_loose(self) -> bool:
        return not self.thread or self.order is not None

    @property
    def is_blank(self) -> bool:
        """Whether it says nothing. A call needs no text, and a tool may return none."""
        return not (self.text.strip() or self.extras.calls or self.extras.result_of)

    @property
    def is_rated(self) -> bool:
        return self.rejected or not (self.thumb is None and self.score is None and self.rank is None)

    @property
    def is_bad(self) -> bool:
        """Whether it must never be taken for a true reply. A low rank or score does not make it so."""
        return self.rejected or self.thumb is False

    def to_json(self) -> str:
        """Returns its line in the native format. Optional keys are left out where they have their defaults."""
        record: dict[str, object] = {key: getattr(self, key) for key in ("thread", "id", "parent", "speaker", "text")}
        if self.extras is not NO_EXTRAS:
            record |= self.extras.to_fields()
        if self.knowledge:
            record["knowledge"] = self.knowledge
        if not self.target:
            record["target"] = False
        record |= {key: getattr(self, key) for key in ("role", "forum", "split") if getattr(self, key) is not None}
        if self.in_log:
            record["log"] = True
        if self.is_burst:
            record["burst"] = True
        if self.is_rated:
            record |= {key: value for key in RATINGS if (value := getattr(self, key)) is not None}
        if self.rejected:
            record["rejected"] = True
        line = json.dumps(record, ensure_ascii=False)
        return f'{line[:-1]}, "tools": [{", ".join(self.tools)}]}}' if self.tools else line  # they are JSON already
