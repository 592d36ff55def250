"""The Cornell Movie-Dialogs Corpus: movie_lines.txt has the texts, and movie_conversations.txt lists their ids."""

import re
from collections.abc import Iterator

from megaplato.ingest.containers.file import Line, UnknownFormatError
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.dialogues import threads_of_dialogues, utterance
from megaplato.text.message import Message

_SEPARATOR = " +++$+++"

Lines = dict[str, tuple[str, str]]  # by its id, each line's speaker and text


def recognises(file: DialogueFile) -> bool:
    return _SEPARATOR in file.opening[0].text


def read(file: DialogueFile) -> Iterator[Message]:
    """Reads both files, given either. If both are given, they are read when the one of conversations is."""
    fields = file.opening[0].text.split(_SEPARATOR)
    has_lines = len(fields) == 5 and bool(re.fullmatch(r"L\d+", fields[0]))
    if not has_lines and not (len(fields) == 4 and "[" in fields[3]):
        file.notes.add_routine("file(s) of an export hold none of its conversations", file.name)
        return iter(())
    own, other = ("lines", "conversations") if has_lines else ("conversations", "lines")
    path = file.path.with_name(file.path.name.replace(own, other))
    if path == file.path or not file.has_neighbour(path):
        raise UnknownFormatError(
            f"{file.name} is half of a Cornell corpus. Put movie_{own}.txt and movie_{other}.txt side by side."
        )
    if not has_lines:
        return _dialogues(file, file.loaded(path, _lines))
    if path in file.shared.paths:
        return iter(())
    lines = _lines(file)
    return iter(file.loaded(path, lambda conversations: list(_dialogues(conversations, lines))))


def _lines(file: DialogueFile) -> Lines:
    lines = {}
    for line in file.lines():
        fields = [field.strip() for field in line.text.split(_SEPARATOR, 4)]
        if len(fields) == 5:
            lines[fields[0]] = fields[3] or fields[1], fields[4]
        else:
            file.malformed(line.source, f"this line has {len(fields)} field(s), not 5")
    return lines


def _dialogues(file: DialogueFile, lines: Lines) -> Iterator[Message]:
    def parse(line: Line) -> list[Message]:
        ids = re.findall(r"\w+", line.text.rpartition(_SEPARATOR)[2])
        if missing := [id_ for id_ in ids if id_ not in lines]:
            raise ValueError(f"the file of lines has no {missing[0]}")
        return [utterance(lines[id_][1], line, lines[id_][0]) for id_ in ids]

    return threads_of_dialogues(file.each(file.lines(), parse))
