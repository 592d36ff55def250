"""Reads tools, tool calls and tool results in OpenAI's request format. Invalid input raises UserError."""

import json
from dataclasses import replace
from typing import Any

from megaplato.data.utterances import Utterance
from megaplato.errors import UserError
from megaplato.text.message import ToolCall

_MOST_LEVELS = 64  # of nesting in a JSON value, since rendering one is recursive


def as_dict(value: Any) -> Any:
    """Returns an object of OpenAI's SDK as a dict, and anything else as it is."""
    return value.model_dump() if hasattr(value, "model_dump") else value


def encodable(text: object) -> str:
    """Replaces lone surrogates, which no tokenizer accepts. A terminal's undecodable bytes arrive as those."""
    if not isinstance(text, str):
        raise TypeError(f"A turn is a string or a (speaker, text) tuple, and a sentence is a string; not {text!r:.60}.")
    return text.encode(errors="replace").decode()


def offering(request: Utterance, tools: Any = (), choice: Any = None, parallel: bool | None = None) -> Utterance:
    """Returns the request with OpenAI's `tools`, `tool_choice` and `parallel_tool_calls` applied."""
    if choice == "none":
        return request
    if not isinstance(tools, list | tuple | None):
        raise UserError("tools must be a list.")
    names = tuple(_function_of(tool, "A tool")["name"] for tool in tools or ())
    if isinstance(choice, dict):
        must_call: tuple[str, ...] = (_function_of(choice, "A tool_choice that is an object")["name"],)
    elif choice in (None, "auto", "required"):
        must_call = names if choice == "required" else ()
    else:
        raise UserError(f"tool_choice is {choice!r:.40}, and must be auto, none, required or a function.")
    if not names and choice not in (None, "auto"):
        raise UserError("The request has no tools, so tool_choice can only be auto or none.")
    if not set(must_call) <= set(names):
        raise UserError(f"tool_choice names {must_call[0]!r:.80}, which is not among the tools.")
    definitions = tuple(_json_text(tool) for tool in tools or ())
    return replace(request, tools=definitions, must_call=must_call, has_parallel_calls=parallel is not False)


def calls_of(message: dict[str, Any]) -> tuple[ToolCall, ...]:
    """Returns the tool calls of an assistant's message, from `tool_calls` or the older `function_call`."""
    older = as_dict(message.get("function_call"))
    calls = message.get("tool_calls") or ([{"function": older}] if older else [])
    if not isinstance(calls, list | tuple):
        raise UserError("tool_calls must be a list.")
    return tuple(_call_of(as_dict(call)) for call in calls)


def result_of(message: dict[str, Any]) -> ToolCall:
    """Returns the call that a tool's message refers to."""
    return ToolCall(encodable(str(message.get("name") or "")), id=_id_of(message.get("tool_call_id")))


def _call_of(call: Any) -> ToolCall:
    function = _function_of(call, "A call")
    name, arguments = encodable(function["name"]), function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise UserError(f"The arguments of a call of {name!r:.80} must be a JSON object.")
    return ToolCall(name, _json_text(arguments), _id_of(call.get("id")))


def _function_of(value: Any, what: str) -> dict[str, Any]:
    function = value.get("function") if isinstance(value, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"]):
        raise UserError(f'{what} must be like {{"type": "function", "function": {{"name": "look_up", ...}}}}.')
    return function


def _id_of(value: Any) -> str | None:
    return encodable(str(value)) if value else None


def _json_text(value: Any) -> str:
    level = [value]
    for _ in range(_MOST_LEVELS):
        containers = (
            each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)
        )
        level = [item for items in containers for item in items]
    if level:
        raise UserError(f"A tool or a call is nested over {_MOST_LEVELS} levels deep.")
    return encodable(json.dumps(value, ensure_ascii=False))
