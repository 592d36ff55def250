"""The definitions of tools, and calls of them, as OpenAI, Anthropic, LLaMA-Factory and Hermes write them."""

import json
from contextlib import suppress
from functools import lru_cache
from typing import Any

from megaplato.ingest.containers.dotted import values_at
from megaplato.ingest.values import as_list, as_name, as_object, first_of, parsed, says_nothing, shown
from megaplato.text.message import Message, ToolCall

_ARGUMENTS = ("arguments", "input", "parameters", "args")
_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_SCHEMA_NAMES = {"input_schema": "parameters", "inputSchema": "parameters"}  # Anthropic's and MCP's


class MalformedCallError(ValueError):
    """The error for a call that cannot be read. The turns before it are still sound."""


def json_text(value: Any) -> str:
    """Returns the value as JSON. Parquet's times and decimals become strings."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False, default=str)


def without_nulls(value: Any) -> Any:
    """Returns the value without the keys that Arrow has filled in, so that all objects of a column have the same."""
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    if value and isinstance(value, list) and isinstance(value[0], tuple):  # Arrow's map
        return without_nulls(dict(value))
    return [without_nulls(each) for each in value] if isinstance(value, list) else value


def has_filled_nulls(tools: Any) -> bool:
    """Returns whether these definitions have passed through Arrow, as those that `datasets` writes as JSON have.

    No schema allows null as the description of a property.
    """
    for tool in tools if isinstance(tools, list) else ():
        with suppress(AttributeError, KeyError, TypeError):
            function = tool.get("function") or tool
            if None in (function.get("parameters") or function["input_schema"])["properties"].values():
                return True
    return False


def as_tools(value: Any) -> tuple[str, ...]:
    """Returns each definition in OpenAI's form, as JSON. The list, or each of its items, may be JSON text."""
    if says_nothing(value) or value == []:
        return ()
    return _tools_in(value if isinstance(value, str) else json_text(value))


@lru_cache(16)  # most files repeat a few lists, whose messages then share one tuple
def _tools_in(text: str) -> tuple[str, ...]:
    listed = parsed(text)
    listed = [listed] if isinstance(listed, dict) else as_list("tools", listed)
    declared = values_at(listed, "functionDeclarations")  # Gemini's tools each hold a list of functions
    listed = [tool for each in declared for tool in as_list("functionDeclarations", each)] or listed
    return tuple(_definition(as_object("each tool", parsed(tool))) for tool in listed)


def _definition(tool: dict[str, Any]) -> str:
    function = parsed(tool.get("function"))
    if not isinstance(function, dict):
        function = {key: value for key, value in tool.items() if key not in ("type", "function", "cache_control")}
        if "name" not in function and tool.get("type") not in (None, "function"):  # built in, as web_search is
            function = {"name": tool["type"]}
    if not isinstance(function.get("name"), str) or not function["name"]:
        raise ValueError(f"each tool must have a name, and {shown(tool)} has none")
    function = {_SCHEMA_NAMES.get(key, key): value for key, value in function.items()}
    if "parameters" in function:
        function["parameters"] = parsed(function["parameters"])
    return json_text({"type": "function", "function": function})


def offer_called_tools(messages: list[Message]) -> list[Message]:
    """Gives the assistant's messages a definition of each tool that is called, with the arguments that it is given.

    An export has no definitions. Without any, a model would learn to call tools when it is offered none.
    """
    properties: dict[str, dict[str, Any]] = {}
    for call in (call for message in messages for call in message.extras.calls):
        typed = {
            key: {"type": _TYPES.get(type(value), "string"), "description": ""}
            for key, value in json.loads(call.arguments).items()
        }
        properties.setdefault(call.name, {}).update(typed)
    tools = tuple(
        _definition({"name": name, "description": "", "parameters": {"type": "object", "properties": own}})
        for name, own in properties.items()
    )
    for message in messages:
        message.tools = tools if message.speaker == "assistant" else ()
    return messages


def as_calls(value: Any) -> tuple[ToolCall, ...]:
    """Returns the calls of a list, or the one call. Either may be JSON text."""
    value = parsed(value)
    try:
        return tuple(_call(parsed(each)) for each in (value if isinstance(value, list) else [value]))
    except ValueError as problem:
        raise MalformedCallError(problem) from None


def _call(value: Any) -> ToolCall:
    call = as_object("a call", value)
    function = as_object("a call's function", parsed(call.get("function") or call))
    if not isinstance(name := function.get("name"), str) or not name:
        raise ValueError(f"the call {shown(call)} names no tool")
    given = first_of(function, _ARGUMENTS)
    arguments = {} if says_nothing(given) else parsed(parsed(given))  # some exporters encode them twice
    text = json_text(as_object(f"the arguments of {name}", arguments))
    return ToolCall(name, text, as_name("a call's id", first_of(call, ("call_id", "id", "toolUseId"))))
