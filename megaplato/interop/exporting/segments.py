"""Splits a chat template into segments, for Ollama, which cannot run Jinja.

Probe dialogues are rendered with a marker in place of each text. A prompt is then a sequence of *parts*, such as a
user's text or a tool call, and a *segment* is what the template writes from the end of one part to the end of the next:

    <|im_start|>user\\n USER  <|im_end|>\\n<|im_start|>assistant\\n REPLY  <|im_end|>\\n ...
    ---- start, user -------  -------------- user, reply ----------------

If two probes disagree about a segment, the template depends on something that Ollama's template cannot know.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple

from megaplato.text.templates.constraints import ASSISTANT, SYSTEM, TOOL, USER, ChatMessage
from megaplato.text.templates.template import ChatTemplate, TemplateRefusalError

# The kinds of part, besides USER. A preface is the text of a message that also calls tools, and GENERATION_PROMPT ends
# every prompt.
START, GENERATION_PROMPT = "start", "asking"
REPLY, PREFACE, THOUGHT, CALL, RESULT = "reply", "preface", "thought", "call", "result"
NAME, TOOLS = "name", "tools"  # like SYSTEM, these can occur inside a segment

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Zq"}}, "required": ["key"]}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Zq", "parameters": _PARAMETERS}}
    for name in ("Zq_one", "Zq_two")
]
_ARGUMENTS = {"Zq": 1, "key": "Zq"}
_INDENTS = None, 2, 4
_TEXT = "|".join([SYSTEM, USER, REPLY, PREFACE, RESULT])
_MARKERS = re.compile(
    "|".join(
        [
            rf'"\\tZq(?P<json>{_TEXT})\\"\\t"',
            rf'\tZq(?P<verbatim>{_TEXT})"\t',
            rf'\t?Zq(?P<trimmed>{_TEXT}|{THOUGHT})"\t?',
            rf"Zq(?P<plain>{NAME})",
            f"(?P<{CALL}>{re.escape(json.dumps(_ARGUMENTS))})",
            *(
                f"{re.escape(first)}(?P<indent{indent or 0}>[^Z]*?){re.escape(second)}"
                for indent in _INDENTS
                for first, second in [[json.dumps(tool, indent=indent) for tool in _TOOLS]]
            ),
        ]
    )
)
# A letter for each message: a User's, a Reply, a Call, two Parallel calls, a call with a preFace, and a Tool's result.
# The usual ones come first, since the first segment that is found is the one that is kept.
_CHATS = "U", "URU", "URURU", "UR", "RU", "RURU", "R", "", "UU", "UURU"
_CHATS_WITH_TOOLS = tuple(
    chat.format(call)
    for call in ("CT", "FT", "PTT")
    for chat in ("U{0}", "U{0}R", "U{0}U", "U{0}{0}", "U{0}RU", "URU{0}", "U{0}{0}RU{0}")
)


class TextSlot(NamedTuple):
    """A place where a template writes one of the request's texts."""

    kind: str  # a part, or NAME, SYSTEM or TOOLS
    form: str  # verbatim, trimmed or json; for tools, the separator between two
    indent: int = 0  # of the tools' JSON


class SegmentContext(NamedTuple):
    """Everything that Ollama's template knows when it writes a segment."""

    before: str  # the part that it follows
    is_current: bool  # whether it belongs to the user's last message or follows that
    has_system: bool
    has_tools: bool
    thinks: bool


TemplateSegment = tuple[str | TextSlot, ...]


@dataclass
class TemplateSegments:
    by_part: dict[str, dict[SegmentContext, TemplateSegment]] = field(
        default_factory=dict
    )  # keyed by the part that ends each
    faults: list[str] = field(default_factory=list)  # the cases in which they do not reproduce the template's prompt


def segments_of(
    template: ChatTemplate, with_tools: bool, may_think: bool, always_has_system: bool = False
) -> TemplateSegments:
    """Returns the template's segments in every situation. `may_think` is whether a request can ask for reasoning."""
    segments = TemplateSegments()
    chats = _CHATS + _CHATS_WITH_TOOLS * with_tools
    systems = [True] if always_has_system else _up_to(True)
    for has_tools, chat, has_system, thinks, has_thoughts in product(
        _up_to(with_tools), chats, systems, _up_to(may_think), _up_to(template.holds_reasoning)
    ):
        parts = _parts(chat, has_thoughts)
        messages = [{"role": SYSTEM, "content": _marker(SYSTEM)}] * has_system + _messages(chat, has_thoughts)
        try:
            text = template.text_of(messages, tuple(map(json.dumps, _TOOLS)) * has_tools, enable_thinking=thinks)
        except TemplateRefusalError:
            continue
        before = START
        for segment, part in _split(text):
            while parts[0][0] != part and parts[0][0] in (THOUGHT, PREFACE):  # a template may leave these out
                parts.pop(0)
            expected, is_current = parts.pop(0)
            if part != expected or any(isinstance(each, str) and "Zq" in each for each in segment):
                segments.faults.append(f"it writes {_described(segment)}, which Ollama cannot fill in")
                break
            context = SegmentContext(before, is_current, has_system, has_tools, thinks)
            known = segments.by_part.setdefault(part, {}).setdefault(context, segment)
            if known != segment and "UU" not in chat:  # Ollama merges consecutive user messages
                segments.faults.append(f"it may write {_described(segment)} where Ollama writes {_described(known)}")
            before = part
    return segments


def _up_to(flag: bool) -> list[bool]:
    return sorted({False, flag})


def _marker(kind: str) -> str:
    """Returns a marker. Its tabs show whether a template trims the text, and its quote whether it writes JSON."""
    return f'\tZq{kind}"\t'


def _messages(chat: str, has_thoughts: bool) -> list[ChatMessage]:
    messages: list[ChatMessage] = []
    ids: list[str] = []  # of the calls that have no result yet
    for number, letter in enumerate(chat):
        message: dict[str, Any] = {"role": ASSISTANT, "content": _marker(REPLY)}
        if letter == "U":
            message = {"role": USER, "content": _marker(USER)}
        elif letter == "T":
            message = {"role": TOOL, "name": "Zq_one", "tool_call_id": ids.pop(0), "content": _marker(RESULT)}
        elif letter != "R":
            ids = [f"Zq{number:06}{each}" for each in range(1 + (letter == "P"))]
            function = {"name": f"Zq{NAME}", "arguments": _ARGUMENTS}
            calls = [{"id": id_, "type": "function", "function": function} for id_ in ids]
            message |= {"content": _marker(PREFACE) * (letter == "F"), "tool_calls": calls}
        if has_thoughts and message["role"] == ASSISTANT:
            message["reasoning_content"] = _marker(THOUGHT).strip()
        messages.append(message)
    return messages


def _parts(chat: str, has_thoughts: bool) -> list[tuple[str, bool]]:
    """Returns the parts that a prompt may have, each with whether it is current."""
    thought = [THOUGHT] * has_thoughts
    calls = {"R": [REPLY], "C": [CALL], "F": [PREFACE, CALL], "P": [CALL, CALL]}
    of_letter = {"U": [USER], "T": [RESULT]} | {letter: thought + parts for letter, parts in calls.items()}
    parts = [(part, number >= chat.rfind("U")) for number, letter in enumerate(chat) for part in of_letter[letter]]
    return [*parts, (GENERATION_PROMPT, True)]


def _split(text: str) -> Iterator[tuple[TemplateSegment, str]]:
    """Yields a prompt's segments, each with the part that ends it."""
    segment: list[str | TextSlot] = []
    position = 0
    for found in _MARKERS.finditer(text):
        group = found.lastgroup or ""
        if group.startswith("indent"):
            slot = TextSlot(TOOLS, found[group], int(group.removeprefix("indent")))
        else:
            slot = TextSlot(CALL, "json") if group == CALL else TextSlot(found[group], group)
        segment += text[position : found.start()], slot
        position = found.end()
        if slot.kind not in (NAME, SYSTEM, TOOLS):
            yield tuple(segment), slot.kind
            segment = []
    yield (*segment, text[position:]), GENERATION_PROMPT


def _described(segment: TemplateSegment) -> str:
    text = "".join(each if isinstance(each, str) else each.kind.upper() for each in segment)
    return json.dumps(text if len(text) < 120 else f"{text[:60]}…{text[-60:]}", ensure_ascii=False)
