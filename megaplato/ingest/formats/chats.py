"""A conversation in each record, as a list of turns: OpenAI, ShareGPT, KdConv, Molweni, LCCC and their kin.

System prompts become knowledge rather than turns, so that a long context never pushes them out.
"""

import json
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
    list_in_cell,
    plain,
    shown,
)
from megaplato.text.message import Message

log = logging.getLogger(__name__)

# The keys that may hold each thing, as `plain` spells them, the likeliest first.
_TURNS = (
    "messages",
    "conversations",
    "conversation",
    "edus",
    "dialogue",
    "dialog",
    "turns",
    "utterances",
    "chat",
    "chatmessages",
)
_RARE_TURNS = {"content": "message", "log": "text"}  # Topical-Chat's and MultiWOZ's, known by a key of their turns
_TEXT = ("content", "value", "text", "message", "utterance", "body")
_SPEAKER = ("name", "speaker", "from", "author", "sender", "sendername", "user", "username", "role", "agent", "creator")
_REPLY = ("response", "completion", "reply", "answer", "output", "chosen")  # a last turn that is kept apart
_OTHERS = ("id", "system", "knowledge", "persona", "relations", "label", "ktotag", "attrs", "weight", "lossweight")
# The two sides of an item that is a whole exchange, as in Firefly and XTuner.
_QUESTION = ("human", "user", "input", "question", "query", "prompt", "instruction")
_ANSWER = ("assistant", "bot", "gpt", "output", "answer", "response")
# Roles.
_INSTRUCTS = ("system", "developer")
ASKS = ("user", "human")
MACHINES = (
    "tool",
    "function",
    "functioncall",
    "observation",
    "functionresponse",
    "toolcall",
    "toolresponse",
    "ipython",
    "environment",
)


def recognises(record: Record) -> bool:
    if isinstance(record.value, dict) and _is_row_of_table(record.value):
        return False
    turns = _turns_of(record.value)
    return isinstance(turns, list) and any(is_turn(turn) or _is_exchange(turn) for turn in turns)


def read(file: DialogueFile, records: Records) -> Iterator[Message]:
    if unused := [key for key in _unknown_keys(records) if not file.is_target_column(key)]:
        log.info("%s: reading each record as a conversation, in order; not using %s.", file.name, ", ".join(unused))
    messages = threads_of_dialogues(file.each(records, partial(parse, file)), file.reading.merge_turns)
    return unspaced_if_lccc(messages, file.reading.format, (str(record.value) for record in records.opening))


def turns_key(fields: dict[str, Any]) -> str | None:
    """The key under which a record would have its list of turns."""
    keys = {plain(key): key for key, value in fields.items() if value is not None}
    for name in _TURNS:
        if name in keys:
            return keys[name]
    if fields.keys() == {"id", "data"} and isinstance(fields["data"], list):  # UltraChat
        return "data"
    for name, text in _RARE_TURNS.items():
        turns = fields.get(name)
        if isinstance(turns, list) and turns and isinstance(turns[0], dict) and text in turns[0]:
            return name
    return None


def without_opening(turns: list[Any], opening: list[Any]) -> list[Any]:
    """The turns that go beyond the opening, which preference data often repeats."""
    is_repeated = [*map(_wording, turns[: len(opening)])] == [*map(_wording, opening)]
    return turns[len(opening) :] if is_repeated else turns


def _wording(turn: Any) -> str:
    return str(first_of(_plain_keys(turn), _TEXT) if isinstance(turn, dict) else turn).strip()


def role_of(turn: Any) -> str:
    return plain(str(first_of(turn, ("role", "from")))) if isinstance(turn, dict) else ""


def _is_row_of_table(fields: dict[str, Any]) -> bool:
    """Whether it is a message or a pair itself, beside a history in a cell, or a list under an unusual key."""
    if (key := turns_key(fields)) is None or (plain(key) in _TURNS and isinstance(fields[key], list)):
        return False
    others = recognised(fields.keys() - {key})
    return "text" in others or others >= {"context", "response"}


def _turns_of(value: Any) -> Any:
    """What a record has where a list of turns would be. A record may also be that list itself."""
    if not isinstance(value, dict):
        return value
    return list_in_cell(value[key]) if (key := turns_key(value)) else None


def _is_exchange(item: Any) -> bool:
    if not isinstance(item, dict) or is_turn(item):
        return False
    keys = _plain_keys(item).keys()
    return not keys.isdisjoint(_QUESTION) and not keys.isdisjoint(_ANSWER)


def _turns_in(item: Any) -> list[Any]:
    if not _is_exchange(item):
        return [item]
    fields = _plain_keys(item)
    question = first_of(fields, _QUESTION)
    if fields.get("instruction") and "input" in fields:
        question = f"{fields['instruction']}\n{fields['input'] or ''}"
    said = {"system": fields.get("system"), "user": question, "assistant": first_of(fields, _ANSWER)}
    return [{"role": role, "content": text} for role, text in said.items() if text not in (None, "")]


def wraps_table(chat: Any) -> bool:
    """Whether a file's only record holds rows that need not answer each other in the order given.

    Messages with times, threads or parents are such rows. So are exchanges, but for those of one `conversation`.
    """
    turns = _turns_of(chat)
    if any(map(_is_exchange, turns)):
        return not (isinstance(chat, dict) and turns_key(chat) == "conversation")
    keys = {key for turn in turns if isinstance(turn, dict) for key in turn}
    is_rare = isinstance(chat, dict) and turns_key(chat) in _RARE_TURNS
    return bool(recognised(keys) & {"time", "thread", "parent"}) or (is_rare and "turn" in recognised(keys))


def _plain_keys(fields: dict[str, Any]) -> dict[str, Any]:
    return {plain(key): value for key, value in fields.items()}


def is_turn(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, dict) and any(plain(key) in _TEXT for key in value))


def _unknown_keys(records: Records) -> list[str]:
    """The keys of the first conversations, and of their turns, that mean nothing here."""
    turns = [turn for record in records.opening if recognises(record) for turn in _turns_of(record.value)]
    keys = dict.fromkeys([*records.names, *(key for turn in turns if isinstance(turn, dict) for key in turn)])
    known = (*_TURNS, *_RARE_TURNS, *_TEXT, *_SPEAKER, *_REPLY, *_QUESTION, *_ANSWER, *_OTHERS)
    return [key for key in keys if plain(key) not in known]


def parse(file: DialogueFile, record: Record) -> list[Message]:
    whole = _plain_keys(record.value) if isinstance(record.value, dict) else {}
    turns = [turn for item in as_list("the conversation", _turns_of(record.value)) for turn in _turns_in(item)]
    if reply := first_of(whole, _REPLY):
        listed = list_in_cell(reply) if not record.is_typed else reply
        turns += without_opening(listed, turns) if isinstance(listed, list) else [reply]
    prompts = as_knowledge(whole.get("system")) + as_knowledge(first_of(whole, ("knowledge", "persona")))
    parents = _parents(whole["relations"], len(turns)) if "relations" in whole else None
    messages: list[Message] = []
    for number, turn in enumerate(turns):
        fields = {"text": turn} if isinstance(turn, str) else _plain_keys(as_object("a turn", turn))
        role = role_of(fields)
        text = _text(file, fields, record.source)
        if role in _INSTRUCTS:
            if text.strip():
                prompts += (text.strip(),)
        elif parents is None and not text.strip() and first_of(fields, _SPEAKER):
            file.notes.add_routine("turn(s) have no text, as tool calls do, and are left out", record.source)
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
    label = first_of(whole, ("label", "ktotag"))
    is_rejected = label is False if record.is_typed else str(label).lower() == "false"
    if not messages:
        file.notes.add("conversation(s) have no turns", record.source)
    elif is_rejected:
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
    text = first_of(fields, _TEXT)
    if isinstance(text, dict) and role_of(fields) in MACHINES:  # a tool's result
        return json.dumps(text, ensure_ascii=False, default=str)
    return file.text_of(text, source)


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
