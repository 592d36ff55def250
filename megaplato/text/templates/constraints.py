"""Adapts a dialogue to a template that demands more than OpenAI's rules, as Gemma's and Mistral's do.

A dialogue is changed only where the template would refuse it, or lose a part of it.
"""

from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple

SYSTEM, USER, ASSISTANT, TOOL = "system", "user", "assistant", "tool"

# In OpenAI's form, except that a call's arguments are an object. Only a first message is the system's.
ChatMessage = dict[str, Any]

_FILLER: ChatMessage = {"role": USER, "content": "..."}


class TemplateConstraints(NamedTuple):
    """Holds the constraints that one template puts on a dialogue."""

    no_system: bool  # the system prompt then opens the user's first turn
    a_user: bool  # some turn must be a user's
    user_first: bool
    single_user_turns: bool  # two in a row are then joined
    single_assistant_turns: bool  # a user's "..." then stands between two, as it does wherever one is lacking
    short_ids: bool  # a call's id must have nine letters or digits

    def met_by(self, messages: Sequence[ChatMessage]) -> list[ChatMessage]:
        """Returns the dialogue in a form that the template takes."""
        if self.no_system and messages and messages[0]["role"] == SYSTEM:
            messages = _with_system_as_user(messages)
        lacks_user = self.a_user and not any(message["role"] == USER for message in messages)
        needs_user_after = {SYSTEM: self.user_first or lacks_user, ASSISTANT: self.single_assistant_turns}
        turns: list[ChatMessage] = []
        last = SYSTEM
        for message in _with_short_ids(messages) if self.short_ids else messages:
            if message["role"] == ASSISTANT and needs_user_after.get(last):
                turns.append(_FILLER)
            if self.single_user_turns and message["role"] == last == USER:
                message = _joined(turns.pop(), message)
            turns.append(message)
            last = message["role"]
        return [*turns, _FILLER] if lacks_user and last == SYSTEM else turns


def _joined(first: ChatMessage, second: ChatMessage) -> ChatMessage:
    return second | {"content": f"{first['content']}\n\n{second['content']}"}


def _with_system_as_user(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    system, *turns = messages
    if turns and turns[0]["role"] == USER:
        return [_joined(system, turns[0]), *turns[1:]]
    return [system | {"role": USER}, *turns]


def _with_short_ids(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    numbers = count(1)
    ids: dict[str, str] = {}
    changed = []
    for message in messages:
        if calls := message.get("tool_calls"):
            given = (call["id"] for call in calls)
            ids = {id_: f"{next(numbers):09}" for id_ in given if not (len(id_) == 9 and id_.isalnum())}
            message = message | {"tool_calls": [call | {"id": ids.get(call["id"], call["id"])} for call in calls]}
        if message.get("tool_call_id") in ids:
            message = message | {"tool_call_id": ids[message["tool_call_id"]]}
        changed.append(message)
    return changed
