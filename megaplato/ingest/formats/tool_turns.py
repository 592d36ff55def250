"""Rewrites the turns of a chat with tools or reasoning, however its layout puts those, into one form.

An assistant's turn then has its reasoning, its text and all the calls that it makes at once. Each result is a turn of
its own. A turn is a dictionary whose keys are spelt as `plain` spells them, and `EXTRAS` is added to those.
"""

import json
from collections.abc import Iterator
from typing import Any

from megaplato.ingest.formats import hermes
from megaplato.ingest.formats.roles import ANSWERS, ASKS, CALLS, INSTRUCTS, MACHINES, RESULTS, TEXT, role_of
from megaplato.ingest.formats.tool_results import LOST_RESULT, MALFORMED_CALL
from megaplato.ingest.formats.tools import MalformedCallError, as_calls
from megaplato.ingest.formats.turn_order import Parents, Turn
from megaplato.ingest.values import as_list, as_message_text, as_name, first_of, parsed, says_nothing
from megaplato.text.message import NO_EXTRAS, Extras, ToolCall

EXTRAS = "_extras"  # no plain key has an underscore

CALL_KEYS = ("toolcalls", "functioncall")
_REASONING_KEYS = ("reasoningcontent", "reasoning", "thinking")
_ID_KEYS = ("toolcallid", "callid", "tooluseid")
KEYS = frozenset((*CALL_KEYS, *_REASONING_KEYS, *_ID_KEYS))
# The types of content blocks, and of the items of OpenAI's Responses.
_CALL_TYPES = ("tool_use", "server_tool_use", "mcp_tool_use", "tool_call", "function_call")
_RESULT_TYPES = ("tool_result", "function_call_output")  # also as the ends of longer names
# The keys under which a block of Bedrock's or Gemini's holds its call or its result.
_CALL_HOLDERS = ("toolUse", "functionCall", "function_call")
_RESULT_HOLDERS = ("toolResult", "functionResponse", "function_response")
_REASONING_TYPES = ("thinking", "reasoning")
_THOUGHT_KEYS = ("thinking", "text", "value", "content", "summary")  # in a block of those types
_TEXT_TYPES = ("text", "input_text", "output_text")
# What a result may hold that is no text, or whose text an export leaves out.
_OPAQUE_TYPES = (
    *("image", "image_url", "input_image", "audio", "input_audio", "document", "file", "input_file"),
    *("web_search_result", "knowledge"),
)


def needs_rewriting(turn: Turn) -> bool:
    content = first_of(turn, TEXT)
    if not KEYS.isdisjoint(turn) or role_of(turn) in MACHINES or ("type" in turn and _is_item(turn)):
        return True
    return "<tool" in content if isinstance(content, str) else isinstance(content, list) and any(map(_kind, content))


def rewritten(turns: list[Turn], parents: Parents | None, has_tools: bool) -> tuple[list[Turn], Parents | None]:
    """Returns the new turns, and their parents if the old ones had any."""
    assistant = _assistant_of(turns)
    new: list[Turn] = []
    spans = []  # the places of the new turns that each old one has become
    for place, turn in enumerate(turns):
        is_answered = place + 1 < len(turns) and _is_result(turns[place + 1])
        parts = list(_parts(turn, assistant, has_tools or is_answered))
        if new and len(parts) == 1 and _is_result(turn) and not is_answered:
            parts = _one_for_each_call(parts[0], new[-1].get(EXTRAS, NO_EXTRAS).calls)
        if parents is None and new and _continues(new[-1], turn, parts[0]):
            new[-1] = _joined(new[-1], parts.pop(0))
        spans.append(range(len(new), len(new) + len(parts)))
        new += parts
    if parents is None:
        return new, None
    within = {place: place - 1 for span in spans for place in span[1:]}
    return new, within | {spans[child][0]: spans[parent][-1] for child, parent in parents.items()}


def _assistant_of(turns: list[Turn]) -> Turn:
    """Returns the keys that name this chat's assistant, for the turns that have a role of their own in its place."""
    for turn in turns:
        if role_of(turn) in ANSWERS:
            return {key: turn.get(key) for key in ("role", "from", "name")}
    role = "gpt" if any(role_of(turn) == "human" for turn in turns) else "assistant"
    return {"role": role, "from": None, "name": None}


def _is_item(turn: Turn) -> bool:
    """Returns whether it is a call, a result or a thought with no role, as in OpenAI's Responses."""
    return not first_of(turn, ("role", "from")) and bool(_kind(turn))


def _is_result(turn: Turn) -> bool:
    return role_of(turn) in RESULTS or bool(hermes.results_in(first_of(turn, TEXT)))


def _kind(block: Any) -> str | None:
    """Returns whether a block is a "call", a "result" or a "thought". Some are known by their keys."""
    if not isinstance(block, dict):
        return None
    type_ = str(block.get("type"))
    if type_ in _CALL_TYPES or first_of(block, _CALL_HOLDERS):
        return "call"
    if type_.endswith(_RESULT_TYPES) or isinstance(first_of(block, _RESULT_HOLDERS), dict):
        return "result"
    return "thought" if type_ in _REASONING_TYPES or block.get("thought") is True else None


def _parts(turn: Turn, assistant: Turn, reads_tags: bool) -> Iterator[Turn]:
    """Yields at least one turn."""
    role = role_of(turn)
    content = first_of(turn, TEXT)
    if _is_item(turn):
        yield from _of_blocks(turn | assistant, [turn | {"call_id": turn.get("callid")}])
    elif role in RESULTS and not (turn.get("parts") and any(map(_kind, as_list("parts", turn["parts"])))):
        content = turn.get("output") if content is None else content
        named: list[tuple[Any, Any]] = hermes.results_in(content) or [(turn.get("name"), content)]
        for name, said in named:
            yield _result(turn, said, name, first_of(turn, _ID_KEYS))
    elif role in CALLS:
        yield _call_turn(turn | assistant, content)
    elif role in ASKS and (results := hermes.results_in(content)):
        yield from (_result(turn, said, name, None) for name, said in results)
    elif isinstance(content, list) and any(map(_kind, content)):
        yield from _of_blocks(turn, content)
    elif role in INSTRUCTS or role in ASKS:
        yield turn
    else:
        content, tagged = hermes.without_calls(content) if reads_tags and isinstance(content, str) else (content, [])
        has_text = not turn.keys().isdisjoint((*TEXT, *KEYS))
        yield _spoken(turn, content, [], tagged) if has_text else turn


def _call_turn(turn: Turn, content: Any) -> Turn:
    """Returns the turn for a role such as function_call. LLaMA-Factory may put a thought and tags round its JSON."""
    text, calls = "", [content]
    if isinstance(content, str):
        text, calls = hermes.without_calls(content)
        if not calls:
            thought, end, rest = content.rpartition("</think>") if content.startswith("<think>") else ("", "", content)
            text, calls = thought + end, [rest]
    return _spoken(turn, text, [], calls)


def _of_blocks(turn: Turn, blocks: list[Any]) -> Iterator[Turn]:
    """Yields the turns in a list of blocks. Each result ends one, since a message may hold many rounds of calls."""
    run: list[Any] = []
    for block in blocks:
        if _kind(block) != "result":
            run.append(block)
            continue
        if run:
            yield _of_run(turn, run)
            run = []
        block = held if isinstance(held := first_of(block, _RESULT_HOLDERS), dict) else block
        id_ = first_of(block, ("tool_use_id", "call_id", "toolUseId")) or (held and block.get("id"))
        yield _result(turn, first_of(block, ("content", "output", "response")), block.get("name"), id_)
    if run:
        yield _of_run(turn, run)


def _of_run(turn: Turn, blocks: list[Any]) -> Turn:
    thoughts = [next(filter(None, map(block.get, _THOUGHT_KEYS)), "") for block in blocks if _kind(block) == "thought"]
    calls = [first_of(block, (*_CALL_HOLDERS, "value")) or block for block in blocks if _kind(block) == "call"]
    return _spoken(turn, [block for block in blocks if not _kind(block)], thoughts, calls)


def _spoken(turn: Turn, content: Any, thoughts: list[Any], calls: list[Any]) -> Turn:
    """Returns a turn with this content, and with these thoughts and calls unless its own keys give some."""
    own = [turn[key] for key in _REASONING_KEYS if isinstance(turn.get(key), str) and turn[key].strip()]
    texts = own[:1] or [as_message_text(thought, lambda: None) for thought in thoughts]
    calls = [turn[key] for key in CALL_KEYS if turn.get(key) and not says_nothing(turn[key])][:1] or calls
    try:
        made = tuple(call for each in calls for call in as_calls(each))
        extras = Extras("\n\n".join(filter(None, map(str.strip, texts))), made)
    except MalformedCallError:
        extras = MALFORMED_CALL
    return turn | {"content": content or "", EXTRAS: extras}


def _result(turn: Turn, content: Any, name: Any, id_: Any) -> Turn:
    text = _result_text(content)
    result_of = ToolCall(as_name("a tool's name", name) or "", id=as_name("a call's id", id_))
    extras = LOST_RESULT if text is None else Extras(result_of=result_of)
    return turn | {"role": "tool", "content": text or "", EXTRAS: extras}


def _result_text(content: Any) -> str | None:
    """Returns None if text cannot say all of the result."""
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and content and all(isinstance(part, dict) for part in content):
        if any(part.get("type") in _OPAQUE_TYPES and not part.get("text") for part in content):
            return None
        if all(part.get("type") in _TEXT_TYPES or part.keys() == {"text"} for part in content):
            return as_message_text(content, lambda: None)
    return json.dumps(content, ensure_ascii=False, default=str)


def _one_for_each_call(result: Turn, calls: tuple[ToolCall, ...]) -> list[Turn]:
    """Splits a result that lists those of several calls, as LLaMA-Factory writes it."""
    listed = parsed(result["content"]) if len(calls) > 1 and not first_of(result, _ID_KEYS) else None
    if isinstance(listed, list) and len(listed) == len(calls):
        return [_result(result, each, None, None) for each in listed]
    return [result]


def _continues(before: Turn, turn: Turn, first: Turn) -> bool:
    """Returns whether a turn, whose first part is `first`, belongs to the assistant's turn before it."""
    if role_of(before) not in ANSWERS or role_of(first) not in ANSWERS:
        return False
    earlier, later = before.get(EXTRAS, NO_EXTRAS), first.get(EXTRAS, NO_EXTRAS)
    if MALFORMED_CALL in (earlier, later):
        return False
    is_only_thought = earlier.reasoning and not earlier.calls and not before["content"]
    is_bare_call = (role_of(turn) in CALLS or _is_item(turn)) and later.calls and not first["content"]
    return bool(is_only_thought or is_bare_call)


def _joined(before: Turn, later: Turn) -> Turn:
    one, other = before.get(EXTRAS, NO_EXTRAS), later.get(EXTRAS, NO_EXTRAS)
    extras = Extras("\n\n".join(filter(None, (one.reasoning, other.reasoning))), one.calls + other.calls)
    return later | before | {"content": first_of(before, TEXT) or first_of(later, TEXT) or "", EXTRAS: extras}
