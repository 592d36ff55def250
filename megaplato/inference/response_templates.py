"""Finds a model's response template, which tells transformers' parser where a reply's reasoning, text and calls are.

A chat template only says how to render a reply. So example replies are rendered with it, and the first response
template that parses them back is chosen. The tokenizer's own is tried first, and then those below.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from megaplato.text.templates.constraints import ASSISTANT, USER, ChatMessage
from megaplato.text.templates.template import ChatTemplate, TemplateRefusalError
from megaplato.text.tokenizers.chat import CONFIG_FILE, ChatTokenizer

ResponseTemplate = dict[str, Any]
Field = dict[str, Any]

CALLS = "tool_calls"
REASONING = "reasoning_content", "thinking", "reasoning"  # the names that models' makers give this field


def _reasoning_field(opening: str, closing: str) -> Field:
    return {"open": opening, "close": closing}


def _calls_field(name: str, arguments: str, **field: Any) -> Field:
    """Returns a template's field for tool calls. `name` and `arguments` are paths into what the parser captures."""
    call = {"type": "function", "function": {"name": f"{{{name}}}", "arguments": f"{{{arguments}}}"}}
    return {"content": "json", "repeats": "transform_each" not in field, "transform": call} | field


def _tagged_calls_field(opening: str, closing: str, argument: str) -> Field:
    """Returns the field for tool calls whose arguments are in XML-like tags.

    Stray text matches the pattern without a key, which is an error. Otherwise a malformed argument would be skipped.
    """
    content = {"content": "xml-inline", "content_args": {"tag_pattern": argument + r"|\S"}}
    return _calls_field("name", "content", open_pattern=opening, close_pattern=closing, **content)


_THINK, _MISTRAL_THINK = _reasoning_field("<think>", "</think>"), _reasoning_field("[THINK]", "[/THINK]")
_HERMES = _calls_field("content.name", "content.arguments", open="<tool_call>", close="</tool_call>")
_QWEN3_CODER = _tagged_calls_field(
    r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
    r"</function>\s*</tool_call>",
    r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
)
_GLM = _tagged_calls_field(
    r"<tool_call>(?P<name>[\w.:/-]+)",
    "</tool_call>",
    r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
)
_LLAMA3 = _calls_field(
    "content.name",
    "content.parameters",
    open_pattern=r'(?:<\|python_tag\|>)?(?=\{\s*(?:"type": "function",\s*)?"name": "[^"]+",\s*"parameters")',
)
_MISTRAL = _calls_field(
    "name", "content", open_pattern=r"\[TOOL_CALLS\](?P<name>[^\[\s]+)\[ARGS\]", close_pattern=r"(?=\[TOOL_CALLS\])"
)
_MISTRAL_LIST = _calls_field("name", "arguments", open="[TOOL_CALLS]", transform_each=True)
_LFM2 = _calls_field(
    "name",
    "arguments",
    open="<|tool_call_start|>",
    close="<|tool_call_end|>",
    content="python-call-list",
    transform_each=True,
)
_GEMMA4 = _calls_field(
    "name",
    "content",
    open_pattern=r"<\|tool_call>call:(?P<name>[^{\s]+)",
    close="<tool_call|>",
    content_args={"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
)
_GPT_OSS = _calls_field(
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
    (_reasoning_field("<|channel>thought", "<channel|>"), _GEMMA4, []),
    (_reasoning_field("<|channel|>analysis<|message|>", "<|end|>"), _GPT_OSS, _GPT_OSS_MARKUP),
]

_QUESTION: ChatMessage = {"role": USER, "content": "Zq1"}
_TEXT, _REASONING = "Zq2", "Zq3"
_ARGUMENTS = {"text": "7", "count": 7, "texts": ["a b"]}
_TYPES = {"text": {"type": "string"}, "count": {"type": "integer"}, "texts": {"type": "array"}}
_PARAMETERS = {"type": "object", "properties": {key: kind | {"description": key} for key, kind in _TYPES.items()}}
_TOOL = {"type": "function", "function": {"name": "zq", "description": "Zq4", "parameters": _PARAMETERS}}


class RenderedExample(NamedTuple):
    """An example reply, and the token ids that a chat template renders for it."""

    message: ChatMessage
    prompt: list[int]
    reply: list[int]  # without the end token


def _render_example(
    template: ChatTemplate, content: str, reasoning: str, *calls: tuple[str, dict[str, Any]]
) -> RenderedExample:
    message: ChatMessage = {"role": ASSISTANT, "content": content}
    if reasoning:
        message[REASONING[0]] = reasoning
    if calls:
        message[CALLS] = [
            {"id": f"{number:09}", "type": "function", "function": {"name": name, "arguments": arguments}}
            for number, (name, arguments) in enumerate(calls)
        ]
    prompt, reply = template.exchange([_QUESTION, message], (json.dumps(_TOOL),) if calls else ())
    return RenderedExample(message, prompt.tolist(), reply[:-1].tolist())


def rendered_examples(template: ChatTemplate) -> list[RenderedExample]:
    """Renders example replies with and without reasoning and tool calls. It skips those that the template refuses."""
    call, bare_call = ("zq", _ARGUMENTS), ("zq", dict[str, Any]())
    examples = []
    for reply in (_TEXT, ""), (_TEXT, _REASONING), ("", _REASONING, call), ("", "", call), ("", "", call, bare_call):
        with suppress(TemplateRefusalError):
            examples.append(_render_example(template, *reply))
    return examples


def opening_of_call(template: ChatTemplate, names: tuple[str, ...]) -> tuple[int, ...]:
    """Returns the token ids with which any call of one of these tools begins, if the model does not reason first."""
    ends = {min(names), max(names)}  # the common prefix of these two is that of all the names
    calls = [
        _render_example(template, "", "", (name, arguments)).reply for name in ends for arguments in ({}, _ARGUMENTS)
    ]
    common = next((at for at, ids in enumerate(zip(*calls, strict=False)) if len(set(ids)) > 1), min(map(len, calls)))
    return tuple(calls[0][:common])


def response_template(template: ChatTemplate, tokenizer: ChatTokenizer) -> ResponseTemplate | None:
    """Returns the response template that parses this chat template's replies, or None if they are only text.

    It lacks the field `tool_calls` if the chat template has no tool calls, or renders them in an unknown format.
    """
    examples = rendered_examples(template)
    without_calls = [example for example in examples if CALLS not in example.message]
    for tried in examples, without_calls:
        for candidate in _candidates(template, tokenizer):
            fields = dict(candidate["fields"])
            if not any(CALLS in example.message for example in tried):
                fields.pop(CALLS, None)
            found = candidate | {"fields": fields}
            if fields.keys() & {CALLS, *REASONING} and all(_parses(found, example, tokenizer) for example in tried):
                return found
    return None


def _candidates(template: ChatTemplate, tokenizer: ChatTokenizer) -> Iterator[ResponseTemplate]:
    own = json.loads(tokenizer.files.get(CONFIG_FILE, b"{}").decode("utf-8-sig")).get("response_template")
    if isinstance(own, dict) and isinstance(own.get("fields"), dict):
        yield own
    for reasoning, calls, markup in _FORMATS:
        text = {"close": [*markup, *dict.fromkeys([template.end, template.call_end])], "repeats": True, "join": ""}
        is_known = reasoning["open"] in template.jinja or (reasoning is _THINK and "</think>" in template.jinja)
        yield {
            "defaults": {"role": ASSISTANT},
            # A reply begins where its prompt ends, or at a reasoning block that the prompt has opened.
            "start_anchor_pattern": rf"\A.*?(?=(?:{re.escape(reasoning['open'])}\s*)?\Z)",
            "fields": ({REASONING[0]: reasoning} if is_known else {}) | {CALLS: calls, "content": text},
        }


def _parses(candidate: ResponseTemplate, example: RenderedExample, tokenizer: ChatTokenizer) -> bool:
    from transformers.utils.chat_parsing import parse_response  # a slow import

    generated = tokenizer.decode_reply(example.reply)
    try:
        found = parse_response(generated, candidate, prefix=tokenizer.decode_reply(example.prompt), tools=[_TOOL])
        calls = [each["function"] for each in found.get(CALLS, ())]
    except (ValueError, LookupError, TypeError):
        return False
    reasoning = next((found[name] for name in REASONING if name in found), "")
    return bool(
        found.get("content", "") == example.message["content"]
        and reasoning == (_REASONING if _REASONING in generated else "")
        and calls == [each["function"] for each in example.message.get(CALLS, ())]
    )
