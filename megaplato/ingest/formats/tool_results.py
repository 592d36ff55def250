"""Matches each tool's result with its call, and ends a conversation where a call or a result is missing.

An answer that rests on a result which the model is not shown would teach it to invent such results.
"""

from typing import Any

from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.roles import CALLS, RESULTS
from megaplato.ingest.formats.tools import as_calls, as_tools
from megaplato.ingest.values import plain, says_nothing
from megaplato.text.message import Extras, Message, ToolCall

# A reader gives these extras to a turn that it cannot represent.
MALFORMED_CALL = Extras(calls=(ToolCall(""),))
LOST_RESULT = Extras(result_of=ToolCall("", ""))
_UNKNOWN_TOOL = ToolCall("tool")  # what a result answers, if it follows no call and names none

TOOL_COLUMNS = "tool_calls", "tool_call_id", "reasoning_content", "tools"
_ENDS_THERE = "They are left out, with all that follows them"


def read_by_role(message: Message) -> None:
    """Makes a call or a result of a message whose speaker is such a role, in a format that has no more to say of it."""
    role = plain(message.speaker or "")
    if role in CALLS:
        message.speaker, message.text, message.extras = "assistant", "", Extras(calls=as_calls(message.text))
    elif role in RESULTS:
        message.speaker, message.target, message.extras = "tool", False, Extras(result_of=_UNKNOWN_TOOL)
    elif role == "system":
        message.target = False


def read_tool_columns(message: Message, row: dict[str, Any]) -> None:
    """Adds what a table of OpenAI's messages has in its TOOL_COLUMNS."""
    calls, id_, reasoning, tools = (None if says_nothing(row.get(name)) else row[name] for name in TOOL_COLUMNS)
    if result_of := message.extras.result_of:
        message.extras = Extras(result_of=result_of._replace(id=id_ and str(id_)))
    elif calls or reasoning:
        message.extras = Extras(str(reasoning or ""), as_calls(calls) if calls else message.extras.calls)
    message.tools = as_tools(tools)


def with_results_matched(file: DialogueFile, messages: list[Message]) -> list[Message]:
    """Returns the messages of one conversation that stay. Those with no ids each answer the one before."""
    places = {message.id: place for place, message in enumerate(messages)}
    children: dict[int | None, list[int]] = {}
    for place, message in enumerate(messages):
        parent = places.get(message.parent or "") if message.id else place - 1 if place else None
        children.setdefault(parent, []).append(place)
    left_out = set()
    # Each place, with the speaker of the calls above it that await results, those calls, and whether it is left out.
    waiting: list[tuple[int, str | None, tuple[ToolCall, ...], bool]] = [
        (place, None, (), False) for place in children.get(None, ())
    ]
    while waiting:
        place, caller, calls, is_left_out = waiting.pop()
        message = messages[place]
        if not is_left_out and (fault := _fault(message, caller, calls)):
            file.notes.add(f"{fault}. {_ENDS_THERE}", message.source)
            is_left_out = True
        if is_left_out:
            left_out.add(place)
        elif message.extras.result_of:
            calls = _match(message, message.extras.result_of, calls)
        else:
            caller, calls = message.speaker, message.extras.calls
        waiting += [(child, caller, calls, is_left_out) for child in children.get(place, ())]
    return [message for place, message in enumerate(messages) if place not in left_out]


def _fault(message: Message, caller: str | None, calls: tuple[ToolCall, ...]) -> str | None:
    if message.extras.calls == MALFORMED_CALL.calls:
        return "call(s) name no tool, or have arguments that are no JSON object"
    if message.extras == LOST_RESULT:
        return "result(s) of tools are not text, or are not in the file"
    if calls and not message.extras.result_of and message.speaker == caller:
        return "reply(s) follow a call whose result is missing"
    return None


def _match(result: Message, named: ToolCall, calls: tuple[ToolCall, ...]) -> tuple[ToolCall, ...]:
    """Makes the result name its call, which is found by id, by name or by order. Returns the calls that are left."""
    if not calls:
        result.extras = Extras(result_of=named._replace(name=named.name or _UNKNOWN_TOOL.name))
        return ()
    place = max(
        range(len(calls)), key=lambda at: (bool(named.id) and calls[at].id == named.id, calls[at].name == named.name)
    )
    result.extras = Extras(result_of=ToolCall(calls[place].name, id=calls[place].id))
    return calls[:place] + calls[place + 1 :]
