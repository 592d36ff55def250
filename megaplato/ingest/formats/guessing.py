"""The checks that keep formats with few marks of their own from taking in files that are no dialogue."""

import re
from collections.abc import Iterable, Sequence

from megaplato.ingest.formats.contract import DialogueFile

_ABOUT_FILES = re.compile(r"(?i)readme|about|licen[cs]e|copying|notice|change|todo|notes")
_TEXT_SUFFIXES = ("", ".txt", ".gz", ".bz2", ".xz", ".zst", ".train", ".valid", ".test")
_LOG_LEVEL = re.compile(r"\b(?:DEBUG|INFO|WARN|WARNING|ERROR)\b")
_LABEL = re.compile(r"(?:[\w-]+(?:[ &/]+[\w-]+){0,3}[\t,;|]? ?)*+")  # a few words with no full stop, perhaps in columns


def may_be_guessed(file: DialogueFile) -> bool:
    """Returns whether the user named the file, or its name suits dialogue. A README may look like a transcript."""
    is_text = file.path.suffix.lower() in _TEXT_SUFFIXES and not _ABOUT_FILES.match(file.path.name)
    return file.is_named or is_text


def holds_labels(cells: Sequence[str]) -> bool:
    """Returns whether a column holds classes, such as emotions: they are short, and on average each comes twice."""
    return 2 * len({*cells}) <= len(cells) and all(_LABEL.fullmatch(cell) and len(cell) < 200 for cell in cells)


def has_log_levels(speakers: Iterable[str]) -> bool:
    """Returns whether these are the speakers of a program's log, which has times, names and colons too."""
    return any(map(_LOG_LEVEL.search, speakers))
