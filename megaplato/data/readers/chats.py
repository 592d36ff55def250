"""A conversation in each record, as a list of turns: OpenAI, ShareGPT, KdConv, Molweni, LCCC and their kin."""

from typing import Any

from megaplato.data.message import Message
from megaplato.data.readers.dialogues import utterance
from megaplato.data.readers.file import InputFile, Record
from megaplato.data.readers.values import as_cell_text, as_knowledge, as_list, as_name, as_object, plain, shown

_TURNS = ("messages", "conversations", "conversation", "edus", "dialogue", "dialog", "turns", "utterances", "chat")
_TEXT = ("content", "value", "text", "message", "utterance", "body")
_SPEAKER = ("name", "speaker", "from", "author", "sender", "user", "role")
_INSTRUCTS = ("system", "developer")
_ASKS = ("user", "human")
_MACHINES = ("tool", "function", "functioncall", "observation")


def _plain_keys(fields: dict[str, Any]) -> dict[str, Any]:
    return {plain(key): value for key, value in fields.items()}


def _first(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def is_chat(value: Any) -> bool:
    turns = _first(_plain_keys(value), _TURNS) if isinstance(value, dict) else value
    return isinstance(turns, list) and any(
        isinstance(turn, str) or (isinstance(turn, dict) and _plain_keys(turn).keys() & {*_TEXT}) for turn in turns
    )


def chat(file: InputFile, record: Record) -> list[Message]:
    """System prompts become knowledge, so that a long context never pushes them out."""
    whole = _plain_keys(record.value) if isinstance(record.value, dict) else {"messages": record.value}
    turns = as_list("the conversation", _first(whole, _TURNS))
    prompts = as_knowledge(whole.get("system")) + as_knowledge(_first(whole, ("knowledge", "persona")))
    parents = _parents(whole["relations"], len(turns)) if "relations" in whole else None
    messages = []
    for number, turn in enumerate(turns):
        fields = {"text": turn} if isinstance(turn, str) else _plain_keys(as_object("a turn", turn))
        role, text = plain(str(_first(fields, ("role", "from")))), _text(file, fields, record.source)
        if role in _INSTRUCTS:
            prompts += (text.strip(),) if text.strip() else ()
        elif parents is None and not text.strip() and _first(fields, _SPEAKER):
            file.notes.add("turn(s) have no text, as tool calls do, and are left out", record.source)
        else:
            message = utterance(text, record, _speaker(fields))
            message.knowledge = (() if role in _ASKS else prompts) + _facts(fields.get("attrs") or [])
            is_weightless = 0 in (fields.get("weight"), fields.get("lossweight"))
            message.target = file.chooses(whole | fields) and not is_weightless and role not in _MACHINES
            if parents is not None:
                message.id, message.parent = str(number + 1), parents.get(number)
            messages.append(message)
    if not messages:
        file.notes.add("conversation(s) have no turns", record.source)
    elif whole.get("label") is False:  # the last reply was rejected
        messages[-1].target = False
    return messages


def _speaker(fields: dict[str, Any]) -> str | None:
    speaker = _first(fields, _SPEAKER)
    return as_name("the speaker", _first(speaker, ("id", "name", "role")) if isinstance(speaker, dict) else speaker)


def _text(file: InputFile, fields: dict[str, Any], source: str) -> str:
    if not fields.keys() & {*_TEXT, "toolcalls", "functioncall"}:
        raise ValueError(f"a turn has no text. Its keys are: {', '.join(fields) or 'none'}")
    content = _first(fields, _TEXT)
    if not isinstance(content, list):
        return as_cell_text("a turn's text", content)
    texts = []
    for part in content:
        if isinstance(part, dict) and ("text" in part or part.get("type") == "text"):
            part = _first(part, ("text", "value", "content"))
        if isinstance(part, str):
            texts.append(part)
        else:
            file.notes.add("part(s) of messages are not text, and are left out", source)
    return "\n".join(texts)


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
