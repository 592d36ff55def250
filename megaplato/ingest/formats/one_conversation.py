"""Decides whether a table with no column of threads or parents is one conversation. If in doubt, it is refused.

It is one if two named people speak, or if it is a JSON object's own list of turns, or if its turns are numbered. But
no id or turn's number may come twice, and no unused column may part its rows into groups.
"""

import logging
from collections.abc import Iterator

from megaplato.errors import UserError
from megaplato.ingest.containers.dotted import values_of
from megaplato.ingest.containers.file import OPENING, Record, UnknownFormatError
from megaplato.ingest.containers.records import Records
from megaplato.ingest.formats import chats, marks
from megaplato.ingest.formats.columns import Columns, recognised
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.roles import ANY_ROLE
from megaplato.ingest.values import folded, plain, says_nothing, shown

log = logging.getLogger(__name__)

_CUT = " To cut it where people fell silent, give --session-gap MINUTES."


def checked(file: DialogueFile, columns: Columns, records: Records) -> Iterator[Record]:
    """Gives the records, and stops at the first that may belong to another conversation."""
    is_vouched_for = _is_said_to_be_one(file, columns, records)
    if not is_vouched_for and len(records.rows) > 1 and not columns.keys() & {"speaker", "turn"}:
        unrelated = "it has no speakers either, so its rows may be unrelated"
        raise _refusal(file, columns, records, unrelated, is_dialogue="time" in columns)
    check = _ConversationCheck(columns, _grouping_columns(file, columns, records), counts_speakers=not is_vouched_for)
    for record in records.opening:  # before any message is given, so that the whole file can be skipped
        if reason := check.doubt(record):
            raise _refusal(file, columns, records, reason)
    if file.reading.session_gap is None:
        log.info("%s is read as one conversation.%s", file.name, _CUT if "time" in columns else "")
    for number, record in enumerate(records):
        if number >= len(records.opening) and (reason := check.doubt(record)):
            raise UserError(str(_refusal(file, columns, records, reason)))
        yield record


def _is_said_to_be_one(file: DialogueFile, columns: Columns, records: Records) -> bool:
    """Returns whether --session-gap, which is for a running log, or the key of its list says that it is one."""
    if "time" in columns and file.reading.session_gap is not None:
        return True
    key = records.opening[0].key or ""
    is_ticket = key == "comments" and "public" in records.names
    return "speaker" in columns and (is_ticket or chats.turns_key({key: []}) is not None)


def _grouping_columns(file: DialogueFile, columns: Columns, records: Records) -> list[str]:
    """Returns the unused columns that could name conversations: they are filled, and their values repeat."""
    known = {*columns.values(), *marks.note_keys(tuple(records.names))}
    names = []
    for name in records.names:
        cells = [row.get(name) for row in records.rows]
        is_used = name in known or file.is_target_column(name) or "time" in recognised([name])
        if not is_used and not says_nothing(cells[0]) and not isinstance(cells[0], bool | list | dict):
            names += [name] if 3 * len({*map(str, cells)}) <= 2 * max(len(cells), 2) else []
    return names


class _ConversationCheck:
    """Looks at each row for a sign of a second conversation."""

    def __init__(self, columns: Columns, grouping: list[str], counts_speakers: bool) -> None:
        self._columns = columns
        self._grouping = grouping
        self._counts_speakers = counts_speakers and "speaker" in columns
        self._first_cells: dict[str, dict[str, str]] = {}  # for each speaker, the first value in each grouping column
        self._has_turns = "turn" in columns and "time" not in columns
        self._numbered = [field for field in ("id", "turn") if field in columns and (field == "id" or self._has_turns)]
        self._lists: set[str] = set()  # those that the rows came from
        self._texts: dict[tuple[str, str, str], object] = {}  # of the first rows, by their numbers

    def doubt(self, record: Record) -> str | None:
        """Returns in words how this row shows a second conversation, or None."""
        if not isinstance(row := record.value, dict):
            return None
        self._lists.update(values_of(record, ".."))
        if len(self._lists) > 1:
            return f"its rows are in several lists ({record.source}), which --column thread=.. would keep apart"
        speaker = folded(str(row.get(self._columns.get("speaker", "")) or ""))
        first_cells = self._first_cells.setdefault(speaker, {})
        for name in self._grouping:  # one that goes with the speaker, such as their address, parts nothing
            if not says_nothing(cell := row.get(name)) and first_cells.setdefault(name, str(cell)) != str(cell):
                return f"its column {name} may tell conversations apart, since it changes ({record.source})"
        text = row.get(self._columns["text"])
        for field in self._numbered:  # a question and its answer may share a turn's number
            number = field, str(row.get(self._columns[field])), speaker if field == "turn" else ""
            if self._texts.get(number, text) != text:
                return f"its {self._columns[field]} comes again ({record.source}) for another message"
            if len(self._texts) < OPENING:
                self._texts[number] = text
        if self._counts_speakers and not self._has_turns and len(self._first_cells) > 1:
            if len(self._first_cells) > 2:
                return f"it has more than two speakers ({record.source}), who may be in different conversations"
            for name in self._first_cells:
                if not name or ANY_ROLE.fullmatch(plain(name)):
                    return f"the speaker {shown(name)} may be a different person in each of several conversations"
        return None


def _refusal(
    file: DialogueFile, columns: Columns, records: Records, reason: str, is_dialogue: bool = True
) -> UserError:
    """Returns the error. One for a list of texts, or for JSON in an account's zip, lets a folder skip the file."""
    is_in_export = file.archive is not None and records.opening[0].is_typed
    cut = _CUT if "time" in columns else ""
    return (UserError if is_dialogue and not is_in_export else UnknownFormatError)(
        f"{file.name} has no known column of threads, and {reason}. If a column tells conversations apart, give "
        f"--column thread=NAME. If it is all one conversation, give --column thread= (with no name).{cut} Its columns "
        f"are: {', '.join(records.names[:30])}."
    )
