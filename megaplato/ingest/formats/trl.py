"""TRL's `prompt` with a `completion` or a `chosen` that is a list of turns. What was rejected is never learnt."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from megaplato.ingest.containers.file import Record
from megaplato.ingest.containers.records import Records
from megaplato.ingest.formats import chats
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.roles import ASKS, role_of
from megaplato.ingest.values import as_list, as_object, first_of, list_in_cell
from megaplato.text.message import Message

_PROMPT = ("prompt", "instruction", "question")
_ANSWER = ("completion", "chosen", "chosen_messages")


def recognises(record: Record) -> bool:
    turns = list_in_cell(first_of(record.value, _ANSWER)) if isinstance(record.value, dict) else None
    return isinstance(turns, list) and any(isinstance(turn, dict) and chats.is_turn(turn) for turn in turns)


def read(file: DialogueFile, records: Records) -> Iterator[Message]:
    return chats.threads(file, records, partial(_parse, file))


def _parse(file: DialogueFile, record: Record) -> list[Message]:
    fields = as_object("each record", record.value)
    answer = as_list("the completion", list_in_cell(first_of(fields, _ANSWER)))
    prompt: Any = list_in_cell(first_of(fields, _PROMPT)) or []
    if isinstance(prompt, str):
        # Such a prompt only repeats the question, if the answer is the whole conversation.
        is_whole = any(role_of(turn) in ASKS for turn in answer)
        prompt = [] if is_whole else [{"role": "user", "content": prompt}]
    prompt = as_list("the prompt", prompt)
    answer = chats.without_opening(answer, prompt)
    turns = [{"weight": 0} | as_object("a turn", turn) for turn in prompt] + answer
    others = {key: value for key, value in fields.items() if key not in _ANSWER}
    return chats.parse(file, record._replace(value=others | {"messages": turns}))
