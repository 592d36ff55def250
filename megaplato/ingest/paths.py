"""From what the user names to the files that it means: folders, globs and Knover's file lists."""

import glob
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from megaplato.errors import UserError
from megaplato.ingest.containers.file import InputFile
from megaplato.ingest.notes import Notes
from megaplato.ingest.options import Reading

_LONGEST_LIST = 2**24  # bytes


class Found(NamedTuple):
    path: Path
    is_named: bool  # False for a file of a folder, which may be a README


def find_files(given: Iterable[Path], are_lists: bool) -> list[Found]:
    """Each file once, in the order given."""
    found: dict[Path, Found] = {}
    for each in given:
        for file in _expanded(each):
            listed = _listed(file.path, are_lists) if file.is_named or are_lists else None
            for final in listed or [file]:
                found.setdefault(final.path.resolve(), final)
    return list(found.values())


def _expanded(path: Path) -> Iterator[Found]:
    if path.is_dir():
        inside = (each for each in path.rglob("*") if not re.search(r"(^|/)\.", each.relative_to(path).as_posix()))
        if not (files := sorted(filter(Path.is_file, inside))):
            raise UserError(f"The folder {path} holds no files.")
        yield from (Found(file, False) for file in files)
    elif not path.exists() and glob.has_magic(str(path)):
        if not (matches := sorted(glob.glob(str(path), recursive=True))):  # noqa: PTH207  (it may be absolute)
            raise UserError(f"No file matches {path}.")
        for match in filter(Path.exists, map(Path, matches)):
            yield from _expanded(match)
    else:
        yield Found(path, True)


def _listed(path: Path, is_list: bool) -> list[Found] | None:
    """A list's paths start at the working directory, as in Knover, or else at the list."""

    def located(text: str) -> Path | None:
        with suppress(OSError, ValueError):  # far too long for a name, say
            return next(filter(Path.is_file, (Path(text.strip()), path.parent / text.strip())), None)
        return None

    file = InputFile(path, Reading(encoding="utf-8"), Notes())
    if not is_list and not (path.is_file() and path.stat().st_size < _LONGEST_LIST):  # a pipe can be read only once
        return None
    with file.opened():
        if not is_list and (file.is_parquet or not any(located(line.text) for line in file.opening[:3])):
            return None
        files = []
        for line in file.lines():
            if (target := located(line.text)) is None:
                raise UserError(f"{line.source}: this is a list of files, and there is no file {line.text.strip()}.")
            files.append(Found(target, True))
    return files
