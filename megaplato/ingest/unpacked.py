"""Finds a zip's member or a workbook's sheet that also lies beside it as a file, and so would be read twice.

A name alone does not say so: every chat that WhatsApp exports on iOS is a _chat.txt.
"""

import os
import re
from contextlib import suppress
from itertools import islice
from pathlib import Path

from megaplato.errors import UserError
from megaplato.ingest.containers.archives import Archive, Workbook
from megaplato.ingest.containers.encodings import decoded

_COMPARED = 2**20  # bytes
_COMPARED_ROWS = 1000


def copy_of(member: Path, archive: Archive) -> Path | None:
    """Returns any file that has the member's content. One that has most of it is another version, and is refused."""
    path = archive.path
    inner = member.relative_to(path)
    namesakes = [path.parent / inner, path.with_suffix("") / inner, *map(path.with_suffix, (".csv", ".tsv", ".txt"))]
    for namesake in namesakes:
        if namesake == path or not os.path.isfile(namesake):  # noqa: PTH113  (a name may be too long)
            continue
        with suppress(OSError), namesake.open("rb") as unpacked:
            if _is_copy(member, archive, namesake, unpacked.read(_COMPARED)):
                return namesake
    return None


def _is_copy(member: Path, archive: Archive, namesake: Path, content: bytes) -> bool:
    if isinstance(archive, Workbook):
        own = _letters("\n".join(map(" ".join, islice(archive.rows(member), _COMPARED_ROWS))))
        other = _letters("".join(decoded(iter([content]), None, str(namesake))))
        is_same = own <= other
    else:
        with archive.open(member) as packed:
            own_content = packed.read(_COMPARED)
        own, other = ({*map(str, each.splitlines())} for each in (own_content, content))
        is_same = own_content == content and archive.sizes[member] == namesake.stat().st_size
    if not is_same and len(own & other) > max(1, min(len(own), len(other)) * 3 // 4):
        raise UserError(f"{member} and {namesake} seem to be two versions of one file. Name the one to read, or both.")
    return is_same


def _letters(text: str) -> set[str]:
    """Returns the letters of each of the first lines, since a saved sheet has other separators and numbers."""
    return {re.sub(r"[\W\d_]", "", line).lower() for line in text.split("\n")[:_COMPARED_ROWS]} - {""}
