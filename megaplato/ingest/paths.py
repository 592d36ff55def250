"""Expands the paths that the user gives into files: folders, globs, archives and Knover's file lists.

Two kinds of file are never read, however they were reached: those that this command's output is redirected into, and
those of a corpus, model, run or checkpoint. Each is skipped with a warning.
"""

import glob
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatch
from functools import cache
from itertools import chain, takewhile
from pathlib import Path
from typing import NamedTuple

from megaplato.data.corpus import CORPUS
from megaplato.errors import UserError
from megaplato.folders import stored_kind
from megaplato.ingest.companions import companions_among
from megaplato.ingest.containers.archives import Archive, Workbook, archive_at
from megaplato.ingest.containers.file import InputFile
from megaplato.ingest.notes import Notes
from megaplato.ingest.options import ReadOptions
from megaplato.ingest.unpacked import copy_of

_LONGEST_LIST = 2**24  # bytes


class InputPath(NamedTuple):
    path: Path
    root: Path  # where the search began: the given folder, a glob's fixed part, or a named file's own folder
    is_named: bool  # False for a file that was merely in a folder, and so may be a README
    size: int | None  # when it was found; None for a pipe, or a file that is missing
    archive: Archive | None = None  # the zip or workbook that it is in


def find_files(given: Iterable[Path], are_lists: bool) -> list[InputPath]:
    """Returns each file once, in the order given. Unless `are_lists`, a list of files is recognised by its content."""
    finder = _FileFinder()
    found: dict[str, InputPath] = {}
    for each in given:
        for file in finder.files_of(each):
            listed = _listed(file.path, are_lists) if (file.is_named or are_lists) and not file.archive else None
            finals = [final for path in listed for final in finder.named(path)] if listed else [file]
            for member in chain.from_iterable(map(finder.unpacked, finals)):
                found.setdefault(os.path.realpath(member.path), member)
    if not found and finder.skipped.events:
        _, reason = next(iter(finder.skipped.events.values()))
        raise UserError(f"There is no dialogue file to read: {reason}. Name the files that hold the dialogue.")
    if companions := companions_among([file.path for file in found.values()]):
        note = "file(s) of an export hold none of its conversations"
        finder.skipped.add_routine(note, str(min(companions)), len(companions))
    finder.skipped.log_all()
    return [file for file in found.values() if file.path not in companions]


class _FileFinder:
    """Expands paths into files, and counts the files that it skips."""

    def __init__(self) -> None:
        self.skipped = Notes()
        self._outputs = _output_files()
        self._stored: set[Path] = set()  # the folders that have been counted
        self._kind_of = cache(stored_kind)  # a glob may match many files of one folder

    def files_of(self, given: Path) -> Iterator[InputPath]:
        if given.exists() and self._is_part_of_corpus(given):
            self._skip(given.parent)
        elif given.is_dir():
            yield from self._in_folder(given, root=given)
        elif not given.exists() and (holder := next(filter(Path.is_file, given.parents), None)):
            yield from self._in_archive(given, holder)
        elif not given.exists() and glob.has_magic(str(given)):
            yield from self._matching(given)
        else:
            yield from self.named(given)

    def named(self, path: Path) -> Iterator[InputPath]:
        # A shell's * also names the output file, which > has just emptied. With content in it, it may be a real input.
        if self._is_output(path) and path.stat().st_size:
            raise UserError(f"{path} is an input, and also this command's own output. Redirect that to another file.")
        yield from self._file(path, path.parent, is_named=True)

    def _in_archive(self, given: Path, holder: Path) -> Iterator[InputPath]:
        """Returns the files for a path inside the file `holder`: a sheet, or a file or folder of a zip."""
        members = list(self.unpacked(InputPath(holder, holder, True, holder.stat().st_size)))
        chosen = [member for member in members if member.path.is_relative_to(given)]
        if not chosen:
            names = ", ".join(str(member.path.relative_to(holder)) for member in members[:10])
            raise UserError(f"{holder} has no {given.relative_to(holder)}. It has: {names}.")
        return (member._replace(is_named=member.path == given) for member in chosen)

    def unpacked(self, file: InputPath) -> Iterator[InputPath]:
        """Yields the members of a zip or the sheets of a workbook, or else the file itself."""
        try:
            archive = archive_at(file.path, file.archive) if file.size else None
        except UserError as error:
            if file.is_named:
                raise
            self.skipped.add("file(s) are not read", str(error))
            return
        if archive is None:
            yield file
            return
        if not archive.sizes:
            self.skipped.add("file(s) are not read", f"{file.path} is empty")
        for path, size in sorted(archive.sizes.items()):
            member = InputPath(path, file.root, False, size, archive)
            if any(part.startswith((".", "__MACOSX")) for part in path.relative_to(file.path).parts):
                continue
            if not file.is_named and not file.archive and (copy := copy_of(path, archive)):
                self.skipped.add_routine("file(s) in archives are read from their unpacked copies", str(copy))
            else:
                yield from self.unpacked(member)
        for sheet in archive.hidden if isinstance(archive, Workbook) else ():
            self.skipped.add("hidden sheet(s) are not read", str(sheet))

    def _matching(self, pattern: Path) -> Iterator[InputPath]:
        matches = sorted(glob.glob(str(pattern), recursive=True))  # noqa: PTH207  (it may be absolute)
        if not matches:
            raise UserError(f"No file matches {pattern}.")
        root = Path(*takewhile(lambda part: not glob.has_magic(part), pattern.parts))
        for match in filter(Path.exists, map(Path, matches)):
            below_root = [folder for folder in match.parents if len(folder.parts) > len(root.parts)]
            if stored := [folder for folder in below_root if self._kind_of(folder)]:
                self._skip(stored[-1])
            elif self._is_part_of_corpus(match):
                self._skip(match.parent)
            elif match.is_dir():
                yield from self._in_folder(match, root)
            else:
                yield from self._file(match, root, is_named=True)

    def _in_folder(self, folder: Path, root: Path) -> Iterator[InputPath]:
        """Yields every file at any depth, except hidden ones. Links to folders are not followed."""
        paths: list[Path] = []
        has_stored = False
        for parent, folders, names in os.walk(folder):
            if self._kind_of(Path(parent)):
                self._skip(Path(parent))
                has_stored = True
                folders.clear()
            else:
                folders[:] = sorted(name for name in folders if not name.startswith("."))
                paths += (Path(parent, name) for name in names if not name.startswith("."))
        files = sorted(filter(Path.is_file, paths))
        if not files and not has_stored:
            raise UserError(f"The folder {folder} holds no files.")
        for path in files:
            yield from self._file(path, root, is_named=False)

    def _file(self, path: Path, root: Path, is_named: bool) -> Iterator[InputPath]:
        if self._is_output(path):
            advice = "Move it away afterwards, or the next command will read it as an input too"
            self.skipped.add("file(s) are not read", f"{path} is this command's own output. {advice}")
        else:
            yield InputPath(path, root, is_named, path.stat().st_size if path.is_file() else None)

    def _is_output(self, path: Path) -> bool:
        return path.is_file() and any(os.path.samestat(path.stat(), output) for output in self._outputs)

    def _is_part_of_corpus(self, path: Path) -> bool:
        """Returns whether the path is one of a corpus's own files, and not one that a user put in its folder."""
        is_named_so = any(fnmatch(path.name, pattern) for pattern in (CORPUS.manifest, *CORPUS.contents))
        return is_named_so and self._kind_of(path.parent) == "corpus"

    def _skip(self, stored: Path) -> None:
        if stored not in self._stored:
            self._stored.add(stored)
            self.skipped.add("folder(s) are not read", f"{stored} is a megaplato {self._kind_of(stored)}")


def _output_files() -> list[os.stat_result]:
    """Returns the status of the files that standard output and standard error are redirected into."""
    outputs = []
    for descriptor in 1, 2:
        with suppress(OSError):  # it is closed
            outputs.append(os.fstat(descriptor))
    return [output for output in outputs if stat.S_ISREG(output.st_mode)]


def _listed(path: Path, is_list: bool) -> list[Path] | None:
    """Returns the files that a file list names, or None for another file. Unless `is_list`, its first lines decide."""

    def located(text: str) -> Path | None:
        """Returns the file at a path relative to the working directory, as in Knover, or else to the list's folder."""
        with suppress(OSError, ValueError):  # far too long for a name, say
            return next(filter(Path.is_file, (Path(text.strip()), path.parent / text.strip())), None)
        return None

    if not is_list and not (path.is_file() and path.stat().st_size < _LONGEST_LIST):  # a pipe can be read only once
        return None
    if not is_list and archive_at(path, None):
        return None
    file = InputFile(path, ReadOptions(encoding="utf-8"), Notes())
    with file.opened():
        if not is_list and (file.is_parquet or not any(located(line.text) for line in file.opening[:3])):
            return None
        paths = []
        for line in file.lines():
            if (target := located(line.text)) is None:
                raise UserError(f"{line.source}: this is a list of files, and there is no file {line.text.strip()}.")
            paths.append(target)
    return paths
