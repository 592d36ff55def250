"""A conversation in each record, as a list of turns: OpenAI, ShareGPT, KdConv, Molweni, LCCC and their kin."""

from typing import Any

from megaplato.ingest.containers.file import InputFile, Record
from megaplato.ingest.formats.dialogues import utterance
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

_TURNS = ("messages", "conversations", "conversation", "edus", "dialogue", "dialog", "turns", "utterances", "chat")
_TEXT = ("content", "value", "text", "message", "utterance", "body")
_SPEAKER = ("name", "speaker", "from", "author", "sender", "sendername", "user", "username", "role")
_REPLY = ("response", "completion", "reply", "answer", "output", "chosen")  # a last turn that is kept apart
_OTHERS = ("id", "system", "knowledge", "persona", "relations", "label", "attrs", "weight", "lossweight")
_INSTRUCTS = ("system", "developer")
_ASKS = ("user", "human")
MACHINES = ("tool", "function", "functioncall", "observation")


def _plain_keys(fields: dict[str, Any]) -> dict[str, Any]:
    return {plain(key): value for key, value in fields.items()}


def turns_of(value: Any) -> Any:
    return first_of(_plain_keys(value), _TURNS) if isinstance(value, dict) else value


def unused_keys(values: list[Any]) -> list[str]:
    """Of the conversations and their turns."""
    turns = [turn for value in values if is_chat(value) for turn in turns_of(value)]
    keys = {key: None for each in (*values, *turns) if isinstance(each, dict) for key in each}
    return [key for key in keys if plain(key) not in (*_TURNS, *_TEXT, *_SPEAKER, *_REPLY, *_OTHERS)]


def is_chat(value: Any) -> bool:
    turns = turns_of(value)
    return isinstance(turns, list) and any(
        isinstance(turn, str) or (isinstance(turn, dict) and _plain_keys(turn).keys() & {*_TEXT}) for turn in turns
    )


def chat(file: InputFile, record: Record) -> list[Message]:
    """System prompts become knowledge, so that a long context never pushes them out."""
    whole = _plain_keys(record.value) if isinstance(record.value, dict) else {"messages": record.value}
    turns = as_list("the conversation", first_of(whole, _TURNS))
    if reply := first_of(whole, _REPLY):
        turns = [*turns, *(reply if isinstance(reply, list) else [reply])]
    prompts = as_knowledge(whole.get("system")) + as_knowledge(first_of(whole, ("knowledge", "persona")))
    parents = _parents(whole["relations"], len(turns)) if "relations" in whole else None
    messages: list[Message] = []
    for number, turn in enumerate(turns):
        fields = {"text": turn} if isinstance(turn, str) else _plain_keys(as_object("a turn", turn))
        role, text = plain(str(first_of(fields, ("role", "from")))), _text(file, fields, record.source)
        if role in _INSTRUCTS:
            prompts += (text.strip(),) if text.strip() else ()
        elif parents is None and not text.strip() and first_of(fields, _SPEAKER):
            file.notes.add("turn(s) have no text, as tool calls do, and are left out", record.source)
        else:
            speaker = _speaker(fields) or (messages[-2].speaker if len(messages) > 1 else None)
            message = utterance(text, record, speaker)
            message.knowledge = (() if role in _ASKS else prompts) + _facts(fields.get("attrs") or [])
            is_weightless = 0 in (fields.get("weight"), fields.get("lossweight"))
            message.target = file.chooses(whole | fields) and not is_weightless and role not in MACHINES
            if parents is not None:
                message.id, message.parent = str(number + 1), parents.get(number)
            messages.append(message)
    if not messages:
        file.notes.add("conversation(s) have no turns", record.source)
    elif whole.get("label") is False:  # the last reply was rejected
        messages[-1].target = False
    return messages


def _speaker(fields: dict[str, Any]) -> str | None:
    """With the role, if there is one beside the name, so that --target-speaker finds either."""
    return (
        " ".join(dict.fromkeys(filter(None, map(as_speaker, (fields.get("role"), first_of(fields, _SPEAKER)))))) or None
    )


def _text(file: InputFile, fields: dict[str, Any], source: str) -> str:
    if not fields.keys() & {*_TEXT, "toolcalls", "functioncall"}:
        raise ValueError(f"a turn has no text. Its keys are: {', '.join(fields) or 'none'}")
    return file.text_of(first_of(fields, _TEXT), source)


def _facts(attributes: Any) -> tuple[str, ...]:
    """KdConv's triples."""
    triples = (as_object("each of attrs", each) for each in as_list("attrs", attributes))
    return tuple(
        " ".join(as_cell_text(key, each.get(key)) for key in ("name", "attrname", "attrvalue")) for each in triples
    )


def _parents(relations: Any, turns: int) -> dict[int, str]:
    """Molweni's links. Of several parents, the latest counts."""
    links: list[Any] = [
        (as_object("a relation", each).get("x"), each.get("y")) for each in as_list("relations", relations)
    ]
    if broken := [link for link in links if not all(isinstance(end, int) and 0 <= end < turns for end in link)]:
        raise ValueError(f"the relation {shown(broken[0])} does not link two of the {turns} turns")
    return {child: str(parent + 1) for parent, child in sorted(links)}
