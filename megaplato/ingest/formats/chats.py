"""A conversation in each record, as a list of turns: OpenAI, ShareGPT, KdConv, Molweni, LCCC and their kin.

System prompts become knowledge rather than turns, so that a long context never pushes them out.
"""

import logging
from collections.abc import Iterator
from functools import partial
from typing import Any

from megaplato.ingest.containers.file import Record
from megaplato.ingest.containers.records import Records
from megaplato.ingest.formats.columns import recognised
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.dialogues import threads_of_dialogues, utterance
from megaplato.ingest.formats.lccc import unspaced_if_lccc
from megaplato.ingest.values import (
    as_cell_text,
    as_knowledge,
    as_list,
    as_object,
    as_speaker,
    first_of,
    plain,
    shown,
)
from megaplato.text.message import Message

log = logging.getLogger(__name__)

# The keys that may hold each thing, as `plain` spells them, the likeliest first.
_TURNS = ("messages", "conversations", "conversation", "edus", "dialogue", "dialog", "turns", "utterances", "chat")
_TEXT = ("content", "value", "text", "message", "utterance", "body")
_SPEAKER = ("name", "speaker", "from", "author", "sender", "sendername", "user", "username", "role")
_REPLY = ("response", "completion", "reply", "answer", "output", "chosen")  # a last turn that is kept apart
_OTHERS = ("id", "system", "knowledge", "persona", "relations", "label", "attrs", "weight", "lossweight")
# Roles.
_INSTRUCTS = ("system", "developer")
ASKS = ("user", "human")
MACHINES = ("tool", "function", "functioncall", "observation")


def recognises(record: Record) -> bool:
    turns = turns_of(record.value)
    return isinstance(turns, list) and any(map(_is_turn, turns))


def read(file: DialogueFile, records: Records) -> Iterator[Message]:
    if unused := [key for key in _unknown_keys(records) if not file.is_target_column(key)]:
        log.info("%s: reading each record as a conversation, in order; not using %s.", file.name, ", ".join(unused))
    messages = threads_of_dialogues(file.each(records, partial(_parse, file)), file.reading.merge_turns)
    return unspaced_if_lccc(messages, file.reading.format, (str(record.value) for record in records.opening))


def turns_of(value: Any) -> Any:
    """What a record has where a list of turns would be. A record may also be that list itself."""
    return first_of(_plain_keys(value), _TURNS) if isinstance(value, dict) else value


def is_messenger_export(chat: Any) -> bool:
    """Whether the turns have times, threads or parents, and so need not answer each other in the order given."""
    keys = {key for turn in turns_of(chat) if isinstance(turn, dict) for key in turn}
    return bool(recognised(keys) & {"time", "thread", "parent"})


def _plain_keys(fields: dict[str, Any]) -> dict[str, Any]:
    return {plain(key): value for key, value in fields.items()}


def _is_turn(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, dict) and any(plain(key) in _TEXT for key in value))


def _unknown_keys(records: Records) -> list[str]:
    """The keys of the first conversations, and of their turns, that mean nothing here."""
    turns = [turn for record in records.opening if recognises(record) for turn in turns_of(record.value)]
    keys = dict.fromkeys([*records.names, *(key for turn in turns if isinstance(turn, dict) for key in turn)])
    return [key for key in keys if plain(key) not in (*_TURNS, *_TEXT, *_SPEAKER, *_REPLY, *_OTHERS)]


def _parse(file: DialogueFile, record: Record) -> list[Message]:
    whole = _plain_keys(record.value) if isinstance(record.value, dict) else {"messages": record.value}
    turns = as_list("the conversation", first_of(whole, _TURNS))
    if reply := first_of(whole, _REPLY):
        turns = turns + (reply if isinstance(reply, list) else [reply])
    prompts = as_knowledge(whole.get("system")) + as_knowledge(first_of(whole, ("knowledge", "persona")))
    parents = _parents(whole["relations"], len(turns)) if "relations" in whole else None
    messages: list[Message] = []
    for number, turn in enumerate(turns):
        fields = {"text": turn} if isinstance(turn, str) else _plain_keys(as_object("a turn", turn))
        role = plain(str(first_of(fields, ("role", "from"))))
        text = _text(file, fields, record.source)
        if role in _INSTRUCTS:
            if text.strip():
                prompts += (text.strip(),)
        elif parents is None and not text.strip() and first_of(fields, _SPEAKER):
            file.notes.add("turn(s) have no text, as tool calls do, and are left out", record.source)
        else:
            # A turn that names no speaker is by whoever spoke two turns ago.
            speaker = _speaker(fields) or (messages[-2].speaker if len(messages) > 1 else None)
            message = utterance(text, record, speaker)
            message.knowledge = (() if role in ASKS else prompts) + _facts(fields.get("attrs") or [])
            is_weightless = 0 in (fields.get("weight"), fields.get("lossweight"))
            message.target = file.chooses(whole | fields) and not is_weightless and role not in MACHINES
            if parents is not None:
                message.id = str(number + 1)
                message.parent = parents.get(number)
            messages.append(message)
    if not messages:
        file.notes.add("conversation(s) have no turns", record.source)
    elif whole.get("label") is False:  # the last reply was rejected
        messages[-1].target = False
    return messages


def _speaker(fields: dict[str, Any]) -> str | None:
    """The turn's role and its speaker's name, so that --target-speaker finds either."""
    role = as_speaker(fields.get("role"))
    name = as_speaker(first_of(fields, _SPEAKER))
    if role and name and role != name:
        return f"{role} {name}"
    return role or name or None


def _text(file: DialogueFile, fields: dict[str, Any], source: str) -> str:
    if not fields.keys() & {*_TEXT, "toolcalls", "functioncall"}:
        raise ValueError(f"a turn has no text. Its keys are: {', '.join(fields) or 'none'}")
    return file.text_of(first_of(fields, _TEXT), source)


def _facts(attributes: Any) -> tuple[str, ...]:
    """KdConv's triples, each as a sentence of knowledge."""
    triples = (as_object("each of attrs", each) for each in as_list("attrs", attributes))
    return tuple(
        " ".join(as_cell_text(key, each.get(key)) for key in ("name", "attrname", "attrvalue")) for each in triples
    )


def _parents(relations: Any, turns: int) -> dict[int, str]:
    """From Molweni's links, the id of each turn's parent. Turn y answers turn x, and of several the latest counts."""
    links: list[Any] = []
    for relation in as_list("relations", relations):
        link = as_object("a relation", relation).get("x"), relation.get("y")
        if not all(isinstance(end, int) and end in range(turns) for end in link):
            raise ValueError(f"the relation {shown(link)} does not link two of the {turns} turns")
        links.append(link)
    return {child: str(parent + 1) for parent, child in sorted(links)}
