"""Finds a model's response template, which tells transformers' parser where a reply's reasoning, text and calls are.

A chat template only says how to render a reply. So example replies are rendered with it, and the first response
template that parses them back is chosen. The tokenizer's own is tried first, and then those below.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from megaplato.text.templates.demands import ASSISTANT, USER, ChatMessage
from megaplato.text.templates.template import ChatTemplate, TemplateRefusalError
from megaplato.text.tokenizers.chat import CONFIG_FILE, ChatTokenizer

ResponseTemplate = dict[str, Any]
Field = dict[str, Any]

CALLS = "tool_calls"
REASONING = "reasoning_content", "thinking", "reasoning"  # the names that models' makers give this field


def _thought(opening: str, closing: str) -> Field:
    return {"open": opening, "close": closing}


def _calls(name: str, arguments: str, **field: Any) -> Field:
    """Returns a template's field for tool calls. `name` and `arguments` are paths into what the parser captures."""
    call = {"type": "function", "function": {"name": f"{{{name}}}", "arguments": f"{{{arguments}}}"}}
    return {"content": "json", "repeats": "transform_each" not in field, "transform": call} | field


def _tagged_calls(opening: str, closing: str, argument: str) -> Field:
    """Returns the field for tool calls whose arguments are in XML-like tags.

    Stray text matches the pattern without a key, which is an error. Otherwise a malformed argument would be skipped.
    """
    content = {"content": "xml-inline", "content_args": {"tag_pattern": argument + r"|\S"}}
    return _calls("name", "content", open_pattern=opening, close_pattern=closing, **content)


_THINK, _MISTRAL_THINK = _thought("<think>", "</think>"), _thought("[THINK]", "[/THINK]")
_HERMES = _calls("content.name", "content.arguments", open="<tool_call>", close="</tool_call>")
_QWEN3_CODER = _tagged_calls(
    r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
    r"</function>\s*</tool_call>",
    r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
)
_GLM = _tagged_calls(
    r"<tool_call>(?P<name>[\w.:/-]+)",
    "</tool_call>",
    r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
)
_LLAMA3 = _calls(
    "content.name",
    "content.parameters",
    open_pattern=r'(?:<\|python_tag\|>)?(?=\{\s*(?:"type": "function",\s*)?"name": "[^"]+",\s*"parameters")',
)
_MISTRAL = _calls(
    "name", "content", open_pattern=r"\[TOOL_CALLS\](?P<name>[^\[\s]+)\[ARGS\]", close_pattern=r"(?=\[TOOL_CALLS\])"
)
_MISTRAL_LIST = _calls("name", "arguments", open="[TOOL_CALLS]", transform_each=True)
_LFM2 = _calls(
    "name",
    "arguments",
    open="<|tool_call_start|>",
    close="<|tool_call_end|>",
    content="python-call-list",
    transform_each=True,
)
_GEMMA4 = _calls(
    "name",
    "content",
    open_pattern=r"<\|tool_call>call:(?P<name>[^{\s]+)",
    close="<tool_call|>",
    content_args={"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
)
_GPT_OSS = _calls(
    "name",
    "content",
    open_pattern=r"(?:<\|channel\|>\w+)? to=functions\.(?P<name>[^<\s]+).{0,64}?<\|message\|>",
    close="<|call|>",
)
_GPT_OSS_MARKUP = ["<|start|>assistant", "<|channel|>final<|message|>", "<|channel|>commentary<|message|>", "<|end|>"]
# Each format has a field for reasoning, a field for tool calls, and any markup that surrounds the text.
_FORMATS: list[tuple[Field, Field, list[str]]] = [
    *((_THINK, calls, []) for calls in (_HERMES, _QWEN3_CODER, _GLM, _LLAMA3, _LFM2)),
    *((_MISTRAL_THINK, calls, []) for calls in (_MISTRAL, _MISTRAL_LIST)),
    (_thought("<|channel>thought", "<channel|>"), _GEMMA4, []),
    (_thought("<|channel|>analysis<|message|>", "<|end|>"), _GPT_OSS, _GPT_OSS_MARKUP),
]

_QUESTION: ChatMessage = {"role": USER, "content": "Zq1"}
_TEXT, _REASONING = "Zq2", "Zq3"
_ARGUMENTS = {"text": "7", "count": 7, "texts": ["a b"]}
_TYPES = {"text": {"type": "string"}, "count": {"type": "integer"}, "texts": {"type": "array"}}
_PARAMETERS = {"type": "object", "properties": {key: kind | {"description": key} for key, kind in _TYPES.items()}}
_TOOL = {"type": "function", "function": {"name": "zq", "description": "Zq4", "parameters": _PARAMETERS}}


class Trial(NamedTuple):
    """An example reply, and the token ids that a chat template renders for it."""

    message: ChatMessage
    prompt: list[int]
    written: list[int]  # without the end token


def _trial(template: ChatTemplate, content: str, reasoning: str, *calls: tuple[str, dict[str, Any]]) -> Trial:
    message: ChatMessage = {"role": ASSISTANT, "content": content}
    if reasoning:
        message[REASONING[0]] = reasoning
    if calls:
        message[CALLS] = [
            {"id": f"{number:09}", "type": "function", "function": {"name": name, "arguments": arguments}}
            for number, (name, arguments) in enumerate(calls)
        ]
    prompt, reply = template.exchange([_QUESTION, message], (json.dumps(_TOOL),) if calls else ())
    return Trial(message, prompt.tolist(), reply[:-1].tolist())


def trials_of(template: ChatTemplate) -> list[Trial]:
    """Renders example replies with and without reasoning and tool calls. It skips those that the template refuses."""
    call, bare_call = ("zq", _ARGUMENTS), ("zq", dict[str, Any]())
    trials = []
    for reply in (_TEXT, ""), (_TEXT, _REASONING), ("", _REASONING, call), ("", "", call), ("", "", call, bare_call):
        with suppress(TemplateRefusalError):
            trials.append(_trial(template, *reply))
    return trials


def opening_of_call(template: ChatTemplate, names: tuple[str, ...]) -> tuple[int, ...]:
    """Returns the token ids with which any call of one of these tools begins, if the model does not reason first."""
    ends = {min(names), max(names)}  # the common prefix of these two is that of all the names
    calls = [_trial(template, "", "", (name, arguments)).written for name in ends for arguments in ({}, _ARGUMENTS)]
    common = next((at for at, ids in enumerate(zip(*calls, strict=False)) if len(set(ids)) > 1), min(map(len, calls)))
    return tuple(calls[0][:common])


def response_template(template: ChatTemplate, tokenizer: ChatTokenizer) -> ResponseTemplate | None:
    """Returns the response template that parses this chat template's replies, or None if they are only text.

    It lacks the field `tool_calls` if the chat template has no tool calls, or renders them in an unknown format.
    """
    trials = trials_of(template)
    without_calls = [trial for trial in trials if CALLS not in trial.message]
    for tried in trials, without_calls:
        for candidate in _candidates(template, tokenizer):
            fields = dict(candidate["fields"])
            if not any(CALLS in trial.message for trial in tried):
                fields.pop(CALLS, None)
            found = candidate | {"fields": fields}
            if fields.keys() & {CALLS, *REASONING} and all(_parses(found, trial, tokenizer) for trial in tried):
                return found
    return None


def _candidates(template: ChatTemplate, tokenizer: ChatTokenizer) -> Iterator[ResponseTemplate]:
    own = json.loads(tokenizer.files.get(CONFIG_FILE, b"{}").decode("utf-8-sig")).get("response_template")
    if isinstance(own, dict) and isinstance(own.get("fields"), dict):
        yield own
    for thought, calls, markup in _FORMATS:
        text = {"close": [*markup, *dict.fromkeys([template.end, template.call_end])], "repeats": True, "join": ""}
        is_known = thought["open"] in template.jinja or (thought is _THINK and "</think>" in template.jinja)
        yield {
            "defaults": {"role": ASSISTANT},
            # A reply begins where its prompt ends, or at a reasoning block that the prompt has opened.
            "start_anchor_pattern": rf"\A.*?(?=(?:{re.escape(thought['open'])}\s*)?\Z)",
            "fields": ({REASONING[0]: thought} if is_known else {}) | {CALLS: calls, "content": text},
        }


def _parses(candidate: ResponseTemplate, trial: Trial, tokenizer: ChatTokenizer) -> bool:
    from transformers.utils.chat_parsing import parse_response  # a slow import

    written = tokenizer.decode_reply(trial.written)
    try:
        found = parse_response(written, candidate, prefix=tokenizer.decode_reply(trial.prompt), tools=[_TOOL])
        calls = [each["function"] for each in found.get(CALLS, ())]
    except (ValueError, LookupError, TypeError):
        return False
    reasoning = next((found[name] for name in REASONING if name in found), "")
    return bool(
        found.get("content", "") == trial.message["content"]
        and reasoning == (_REASONING if _REASONING in written else "")
        and calls == [each["function"] for each in trial.message.get(CALLS, ())]
    )
