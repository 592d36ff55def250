"""ChatterBot's YAML, whose `conversations` is a list of lists of turns."""

import re
from collections.abc import Iterator

import yaml

from megaplato.errors import UserError
from megaplato.ingest.containers.file import Record
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.dialogues import threads_of_dialogues, utterance
from megaplato.text.message import Message

_KEY = re.compile(r"conversations:\s*(?:#.*|\[.*)?")


def recognises(file: DialogueFile) -> bool:
    return any(_KEY.fullmatch(line.text) for line in file.opening) and bool(re.search(r"-\s+[-\[]|\[\[", file.head))


def read(file: DialogueFile) -> Iterator[Message]:
    whole = file.whole_text()

    def parse(record: Record) -> list[Message]:
        if not isinstance(record.value, yaml.SequenceNode):
            raise ValueError("a conversation must be a list of turns")
        return [utterance(_text(turn, whole), record) for turn in record.value.value]

    records = (Record(file.at(node.start_mark.line + 1), node) for node in _conversations(file, whole))
    return threads_of_dialogues(file.each(records, parse))


def _conversations(file: DialogueFile, text: str) -> list[yaml.Node]:
    """Returns the conversations as YAML nodes, so that `no` and `3.10` stay texts."""
    try:
        root = yaml.compose(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = file.at(mark.line + 1) if mark else file.name
        raise UserError(f"{where}: this is not YAML ({getattr(error, 'problem', None) or error}).") from None
    members = root.value if isinstance(root, yaml.MappingNode) else []
    lists = [value for key, value in members if key.value == "conversations" and isinstance(value, yaml.SequenceNode)]
    if not lists:
        raise UserError(f"{file.name} has no list named conversations.")
    return [node for each in lists for node in each.value]


def _text(turn: yaml.Node, whole: str) -> str:
    """Returns a turn's text. YAML takes an unquoted `Yes: two` for a mapping, so that is cut from the file."""
    if isinstance(turn, yaml.ScalarNode):
        return turn.value
    if isinstance(turn, yaml.MappingNode) and len(turn.value) == 1:
        return whole[turn.start_mark.index : turn.value[0][1].end_mark.index]
    raise ValueError("a turn must be a text")
