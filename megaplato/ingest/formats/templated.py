"""A whole conversation in one string of each record, with a mark before each turn.

Guanaco has `### Human:`, hh-rlhf has `Human:` after an empty line, and DialogSum has a name on each line. The
templates of ChatML, Gemma, Llama, Zephyr and Alpaca are undone too.
"""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from megaplato.ingest.containers.file import Record
from megaplato.ingest.containers.records import Records
from megaplato.ingest.formats import chats
from megaplato.ingest.formats.columns import recognised
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.transcript import LABEL
from megaplato.ingest.values import as_object, as_text, plain
from megaplato.text.message import Message

TRANSCRIPTS = ("dialogue", "dialog", "conversation", "transcript", "chat")  # keys whose turns may have any names
KEYS = (*TRANSCRIPTS, "chosen", "text")

# Each template's marks, of which a text must open with one. The first to find two turns counts.
# The group is the role.
_TEMPLATES = [
    re.compile(marks)
    for marks in (
        r"### ?(Human|User|Assistant|System|Instruction|Input|Response):",
        r"(?:\A|\n\n)(Human|Assistant):",
        r"<\|im_start\|>(\w+)\n",
        r"<start_of_turn>(\w+)\n",
        r"<\|start_header_id\|>(\w+)<\|end_header_id\|>",
        r"<\|(system|user|assistant)\|>",
        r"(?m)^<(human|bot)>:",
        r"(\[/?INST\]|<</?SYS>>)",
        r"(?im)^(Human|User|Assistant|Bot|System|Function response):",
    )
]
_NAMES = re.compile(rf"(?m)^{LABEL}")
_ALPACA_PREAMBLE = re.compile(r"\ABelow is [^#]*")
_ENDS = re.compile(r"(?:</s>\s?<s>|</s>|<\|im_end\|>|<\|endoftext\|>|<\|eot_id\|>|<end_of_turn>(?:\s*<eos>)?)\Z")
_START = re.compile(r"\A\s*(?:<s>|<bos>|<\|begin_of_text\|>)*\s*")
_ROLES = {
    **dict.fromkeys(("Instruction", "[INST]", "<</SYS>>"), "user"),
    **dict.fromkeys(("Response", "[/INST]"), "assistant"),
    "<<SYS>>": "system",
}


def recognises(record: Record) -> bool:
    """Returns whether a text has marked turns. A table of messages or pairs may have one too, and does not count."""
    if not isinstance(record.value, dict) or not (key := _key(record.value)):
        return False
    others = recognised(record.value.keys() - {key})
    if others & {"speaker", "parent", "text", "response"} or (key == "text" and others & {"thread", "turn", "time"}):
        return False
    return len(marked_turns(record.value, key)) > 1


def read(file: DialogueFile, records: Records) -> Iterator[Message]:
    return chats.threads(file, records, partial(_parse, file))


def _key(fields: dict[str, Any]) -> str | None:
    keys = {plain(key): key for key, value in fields.items() if isinstance(value, str)}
    return next((keys[key] for key in KEYS if key in keys), None)


def _parse(file: DialogueFile, record: Record) -> list[Message]:
    fields = as_object("each record", record.value)
    key = _key(fields)
    if not key or not (turns := marked_turns(fields, key)):
        raise ValueError("this record has no conversation whose turns are marked, as by Human: and Assistant:")
    others = {name: value for name, value in fields.items() if name != key}
    return chats.parse(file, record._replace(value=others | {"messages": turns}))


def marked_turns(fields: dict[str, Any], key: str) -> list[dict[str, str]]:
    text = as_text(key, fields[key])
    if key == "chosen" and isinstance(prompt := fields.get("prompt"), str) and not text.startswith(prompt):
        text = prompt + text
    text = _ALPACA_PREAMBLE.sub("", _START.sub("", text.replace("\r\n", "\n").rstrip()))
    templates = [*_TEMPLATES, _NAMES] if plain(key) in TRANSCRIPTS else _TEMPLATES
    readings = [marks.split(text)[1:] for marks in templates if marks.match(text)]  # each a mark, a text, a mark...
    parts = next((parts for parts in readings if len(parts) > 2), readings[0] if readings else [])
    turns: list[dict[str, str]] = []
    for mark, said in zip(parts[::2], parts[1::2], strict=True):
        said = _ENDS.sub("", said.strip()).strip()
        if mark == "Input" and turns:
            turns[-1]["content"] += f"\n{said}"
        elif said:
            turns.append({"role": _ROLES.get(mark, mark.strip()), "content": said})
    return turns
