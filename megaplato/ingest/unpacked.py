"""Whether a member of a zip, or a sheet of a workbook, also lies beside it as a file. It would then be read twice.

A name alone does not say so: every chat that WhatsApp exports on iOS is a _chat.txt.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

from megaplato.errors import UserError
from megaplato.ingest.containers.archives import Archive, Workbook
from megaplato.ingest.containers.encodings import decoded

_COMPARED = 2**20  # bytes
_COMPARED_ROWS = 1000


def copy_of(member: Path, archive: Archive) -> Path | None:
    """The file that has the member's content, if any. One that has most of it is another version, and is refused."""
    path = archive.path
    inner = member.relative_to(path)
    namesakes = [path.parent / inner, path.with_suffix("") / inner, *map(path.with_suffix, (".csv", ".tsv", ".txt"))]
    for namesake in namesakes:
        if namesake == path or not os.path.isfile(namesake):  # noqa: PTH113  (a name may be too long)
            continue
        with suppress(OSError), archive.open(member) as packed, namesake.open("rb") as unpacked:
            own, other = packed.read(_COMPARED), unpacked.read(_COMPARED)
            is_sheet = isinstance(archive, Workbook)
            if own == other and archive.sizes[member] == namesake.stat().st_size:
                return namesake
            own_lines, other_lines = (
                _rows(each, namesake) if is_sheet else {*each.splitlines()} for each in (own, other)
            )
            if is_sheet and own_lines <= other_lines:
                return namesake
            if len(own_lines & other_lines) > max(1, min(len(own_lines), len(other_lines)) * 3 // 4):
                raise UserError(
                    f"{member} and {namesake} seem to be two versions of one file. Name the one to read, or both."
                )
    return None


def _rows(content: bytes, source: Path) -> set[str]:
    """The letters of each of the first rows, since a saved sheet has other separators, and spells numbers otherwise."""
    lines = "".join(decoded(iter([content]), None, str(source))).split("\n")
    rows = (re.sub(r"[\W\d_]", "", line).lower() for line in lines[:_COMPARED_ROWS])
    return set(filter(None, rows))
