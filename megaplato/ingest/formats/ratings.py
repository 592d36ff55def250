"""Reads the ratings in a table's column or under a chat's key: thumbs, scores or ranks.

Only a thumb down keeps a reply from plain training. So a number is a thumb only where it can hardly be anything else.
"""

import logging
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from megaplato.errors import UserError
from megaplato.ingest.formats.columns import recognised
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.values import flag_of, number_of, plain, says_nothing
from megaplato.text.message import Message

log = logging.getLogger(__name__)

Rate = Callable[[Message, dict[str, Any]], None]  # gives a message the rating that its row has

_UP = re.compile(r"(thumbs?)?up(voted?)?|liked?|good|positive|helpful|赞|点赞|好|好评|满意")
_DOWN = re.compile(r"(thumbs?)?down(voted?)?|disliked?|bad|negative|(un|not)helpful|踩|点踩|差|差评|不满意")
_INVERTED = re.compile(rf"(is|was|has|user|human)?({_DOWN.pattern})s?(count)?")  # a column's name
_SENTIMENTS = ("positive", "negative", "好评", "差评")
_THUMB_NUMBERS = {-1, 0, 1}
_NEITHER = ("neutral", "ok", "okay", "unrated", "notrated", "一般")


def _thumb_of(cell: Any) -> bool | None:
    text = str(cell)
    if "👍" in text or "👎" in text:
        return "👎" not in text
    if _UP.fullmatch(word := plain(text)) or _DOWN.fullmatch(word):
        return bool(_UP.fullmatch(word))
    return flag_of(cell) if number_of(cell) is None else None


def _is_unrated(cell: Any) -> bool:
    return says_nothing(cell) or plain(str(cell)) in _NEITHER


def is_inverted(name: str) -> bool:
    """Returns whether a column says that a reply is bad, as `thumbs_down` does, so that 1 or true is a thumb down."""
    return bool(_INVERTED.fullmatch(plain(name)))


def _thumb_in(name: str, cell: Any) -> bool | None:
    """Returns the thumb that a word or a flag stands for under this name."""
    thumb = _thumb_of(cell)
    return not thumb if thumb is not None and flag_of(cell) is not None and is_inverted(name) else thumb


def has_worded_thumbs(column: str, rows: list[dict[str, Any]]) -> bool:
    """Returns whether a `label` mostly holds words such as good and bad. Those of a sentiment are classes."""
    cells = [cell for row in rows if not _is_unrated(cell := row.get(column))]
    words = [plain(str(cell)) for cell in cells if _thumb_of(cell) is not None and flag_of(cell) is None]
    return 2 * sum(word not in _SENTIMENTS for word in words) > len(cells)


def verdict_of(cell: Any) -> bool | None:
    """Returns the thumb that a chat's `label` is, as a flag or as a word such as good."""
    if (flag := flag_of(cell)) is not None:
        return flag
    return None if cell is None or plain(str(cell)) in _SENTIMENTS else _thumb_of(cell)


@lru_cache(1024)
def rating_keys(names: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the keys of a chat or of a turn that may hold a thumb."""
    return tuple(name for name in names if "rating" in recognised([name]))


def thumb_of_turn(file: DialogueFile, turn: dict[str, Any]) -> bool | None:
    """Returns the thumb that a turn has among its own keys. A 1 or a 0 is one only under a name that says so."""
    thumbs = set()
    for key in rating_keys(tuple(turn)):
        if file.is_target_column(key):
            continue
        if (number := number_of(turn[key])) is None:
            thumbs.add(_thumb_in(key, turn[key]))
        elif number == -1 or "thumb" in key:
            thumbs.add(_as_thumbs(key, {number}, True).get(number))
    return False if False in thumbs else True if True in thumbs else None


def _as_thumbs(column: str, numbers: set[float], is_binary: bool) -> dict[float, bool | None]:
    """Returns what each number means if these are thumbs, or nothing. `is_binary` lets 0 be a thumb down."""
    name = plain(column)
    if "rank" in name or not numbers <= _THUMB_NUMBERS:
        return {}
    if is_inverted(column):
        return {1: False, 0: True}
    if -1 in numbers:
        return {1: True, 0: None, -1: False}
    if len(numbers) < 2 and ("score" in name or "star" in name):
        return {}
    return {1: True, 0: False} if is_binary or "thumb" in name or 0 not in numbers else {}


def rater(file: DialogueFile, column: str, rows: list[dict[str, Any]], in_chat: bool = False) -> Rate | None:
    """Returns what reads the column, or None if it was chosen by its name and holds something else."""
    cells = [cell for row in rows if not _is_unrated(cell := row.get(column))]
    strange = [cell for cell in cells if _thumb_of(cell) is None and number_of(cell) is None]
    if 2 * len(strange) > len(cells):
        if "rating" in file.reading.columns:
            raise UserError(
                f"{file.name}: {column} must hold numbers, or thumbs such as up and down, not {strange[0]!r}."
            )
        return None
    return _Rater(file, column, cells, in_chat).rate


class _Rater:
    """Reads a column by the numbers that it has held so far, and stops if a later one changes what those meant.

    Of a chat's key, only thumbs are used.
    """

    def __init__(self, file: DialogueFile, column: str, cells: list[Any], in_chat: bool) -> None:
        self._file, self._column, self._in_chat = file, column, in_chat
        self._is_binary = in_chat or "rating" in file.reading.columns
        self._is_rank = "rank" in plain(column) or is_inverted(column)  # the fewer thumbs down, the better
        self._numbers = {number for cell in cells if (number := number_of(cell)) is not None}
        self._thumbs = _as_thumbs(column, self._numbers, self._is_binary)
        if cells:
            self._announce()

    def rate(self, message: Message, row: dict[str, Any]) -> None:
        cell = row.get(self._column)
        if is_inverted(self._column) and (says_nothing(cell) or flag_of(cell) is False):
            # Beside a column of thumbs up, a reply with neither is unrated.
            for name in rating_keys(tuple(row)):
                if re.fullmatch(r"(user|human)?thumbs?up", plain(name)):
                    self._give(message, True if flag_of(row[name]) else None)
                    return
        number = number_of(cell)
        if number is not None and number not in self._numbers and self._numbers <= _THUMB_NUMBERS:
            self._meet(number, message.source)
        if number is not None and number in self._thumbs:
            self._give(message, self._thumbs[number])
        elif number is not None and not self._thumbs:
            if not self._in_chat:
                message.rank, message.score = (number, None) if self._is_rank else (None, number)
        elif (thumb := _thumb_in(self._column, cell)) is not None:
            self._give(message, thumb)
        elif not _is_unrated(cell):
            note = f"row(s) have a {self._column} that is not understood, and count as unrated"
            self._file.notes.add(note, message.source)

    @staticmethod
    def _give(message: Message, thumb: bool | None) -> None:
        if thumb is not None and message.thumb is not False:
            message.thumb = thumb

    def _meet(self, number: float, source: str) -> None:
        """Takes in a number that the first rows did not have."""
        if self._thumbs and len(self._numbers) > 1 and number not in _THUMB_NUMBERS:
            return  # it is a stray value among thumbs
        thumbs = _as_thumbs(self._column, self._numbers | {number}, self._is_binary)
        if any(thumbs.get(each, each) is not self._thumbs.get(each, each) for each in self._numbers):
            earlier = " and ".join(f"{each:g}" for each in sorted(self._numbers))
            raise UserError(
                f"{source}: {self._column} is {number:g} here, which changes the meaning of the {earlier} that earlier "
                f"rows have. Those were read as {'thumbs' if self._thumbs else 'scores'}, since the first rows decide "
                "what kind of rating it is. Move a row with each value to the top of the file."
            )
        is_first = not self._numbers
        self._numbers.add(number)
        self._thumbs = thumbs
        if is_first:
            self._announce()

    def _announce(self) -> None:
        if self._thumbs or not self._numbers:
            meaning = "thumbs, and a reply with a thumb down is a bad one"
            meaning += ". There, 1 or true is a thumb down" if is_inverted(self._column) else ""
        elif self._in_chat:
            meaning = "scores, which are not used in a chat"
        else:
            meaning = "ranks, of which the lowest is best" if self._is_rank else "scores, of which the highest is best"
        hint = "" if self._in_chat else " --column rating= ignores it."
        if self._numbers == {0, 1} and not (self._thumbs or self._is_binary):
            hint += f" If 0 is a thumb down, give --column rating={self._column}."
        log.info("%s: %s holds %s.%s", self._file.name, self._column, meaning, hint)
