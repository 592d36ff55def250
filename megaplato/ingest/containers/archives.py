"""Zips and workbooks, which are read as folders: export.zip/_chat.txt is a file, and so is book.xlsx/Sheet1.

Nothing is unpacked to disk. A zip's member is bytes, and a sheet is rows of cells.
"""

import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PureWindowsPath
from typing import IO

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from megaplato.errors import UserError

# An archive may expand to the larger of these two sizes.
MAX_EXPANSION = 200  # times its own size
ALWAYS_ALLOWED = 100_000_000  # bytes
MAX_WORKBOOK = 500_000_000  # bytes once expanded, since a sheet is in memory whole

ZIP = (b"PK\x03\x04", b"PK\x05\x06")
OLD_WORKBOOK = b"\xd0\xcf\x11\xe0"
_WORKBOOK_PARTS = {"xl/workbook.xml", "xl/workbook.bin"}
_OPEN_DOCUMENT_SHEET = b"mimetypeapplication/vnd.oasis.opendocument.spreadsheet"
_DOCUMENT_PARTS = {"[Content_Types].xml", "mimetype"}  # of any office document


class MergedCell(str):
    """The text of a cell that is merged over several rows, as it is repeated in those below its first."""


@dataclass(frozen=True, eq=False)
class Zip:
    """A zip's list of files. It holds no open file, so that it can be sent to a worker."""

    path: Path
    sizes: dict[Path, int]  # of its members, by their paths below its own
    names: dict[Path, str]  # each member's name in the zip

    def open(self, member: Path) -> IO[bytes]:
        with _explained(member):
            return _zip_file(self).open(self.names[member])


@dataclass(frozen=True, eq=False)
class Workbook:
    """A workbook's list of sheets."""

    path: Path
    sizes: dict[Path, int]  # of its visible sheets, which are taken to be equally large
    within: Zip | None
    hidden: list[Path]

    def rows(self, member: Path) -> Iterator[list[str]]:
        """Yields a sheet's rows."""
        size = 0
        with _explained(member):
            for cells in _rows_of(_sheet(self, member.name)):
                if (size := size + sum(map(len, cells))) > MAX_WORKBOOK:  # one long string may be shared by many cells
                    raise _too_large(self.path, MAX_WORKBOOK)
                yield cells


Archive = Zip | Workbook


def archive_at(path: Path, within: Archive | None) -> Archive | None:
    """Returns the zip or workbook that this file is, if it is one. An archive that is unsafe or damaged is refused."""
    if isinstance(within, Workbook):
        return None
    with _explained(path), open_stored(path, within) as stream:
        head = stream.read(100)
        if head.startswith(OLD_WORKBOOK):
            return _as_workbook(path, within, stream)
        if not head.startswith(ZIP):
            return None
        with zipfile.ZipFile(stream) as packed:
            names = set(packed.namelist())
            is_workbook = bool(names & _WORKBOOK_PARTS) or _OPEN_DOCUMENT_SHEET in head
            _refuse_unsafe(path, packed, _size(path, within), is_workbook)
            if is_workbook:
                if damaged := packed.testzip():  # calamine would not stop at the sizes that were checked
                    raise zipfile.BadZipFile(f"its part {damaged} is damaged")
                return _as_workbook(path, within, stream)
            if within or names & _DOCUMENT_PARTS:
                return None
            files = {path / each.filename.replace("\\", "/"): each for each in packed.infolist() if not each.is_dir()}
            sizes = {member: each.file_size for member, each in files.items()}
            return Zip(path, sizes, {member: each.filename for member, each in files.items()})


def _as_workbook(path: Path, within: Zip | None, stream: IO[bytes]) -> Workbook:
    size = _size(path, within)
    if size > MAX_WORKBOOK:
        raise _too_large(path, MAX_WORKBOOK)
    stream.seek(0)
    sheets = CalamineWorkbook.from_filelike(stream).sheets_metadata
    shown = [s.name for s in sheets if s.visible == SheetVisibleEnum.Visible and s.typ == SheetTypeEnum.WorkSheet]
    hidden = [path / sheet.name for sheet in sheets if sheet.visible != SheetVisibleEnum.Visible]
    return Workbook(path, {path / name: size // len(shown) for name in shown}, within, hidden)


def _rows_of(sheet: CalamineSheet) -> Iterator[list[str]]:
    """Yields rows as a spreadsheet shows them: 12 for 12.0, and a rounded id as 1.19e+17."""
    if not sheet.height or not sheet.start:
        return
    # calamine's rows begin at the top of the sheet, but at its first column that is used.
    bottoms = {(top, left - sheet.start[1]): bottom for (top, left), (bottom, _) in sheet.merged_cell_ranges or ()}
    merged: dict[int, tuple[int, str]] = {}  # by column, the last row and the text of the latest merged cell
    for number, row in enumerate(sheet.iter_rows()):
        cells = [f"{cell:.15g}" if isinstance(cell, float) else str(cell) for cell in row]
        if bottoms and any(cells):
            for column, text in enumerate(cells):
                if (number, column) in bottoms:
                    merged[column] = bottoms[number, column], text
                elif column in merged and number <= merged[column][0]:
                    cells[column] = MergedCell(merged[column][1])
        yield cells


def _refuse_unsafe(path: Path, packed: zipfile.ZipFile, size: int, is_workbook: bool) -> None:
    """Looks only at the list of members. zipfile never gives more of one than that list says."""
    seen = set()
    for name in packed.namelist():
        member = PureWindowsPath(name)  # which knows both kinds of slash, and drives
        if member.anchor or ".." in member.parts:
            raise UserError(f"{path} names a path outside itself, {name}, and is not read.")
        if member.parts in seen and not name.endswith("/"):
            raise UserError(f"{path} holds two files named {name}. Unpack it, and choose one.")
        seen.add(member.parts)
    limit = max(ALWAYS_ALLOWED, MAX_EXPANSION * size)
    if is_workbook:
        limit = min(limit, MAX_WORKBOOK)
    if sum(each.file_size for each in packed.infolist()) > limit:
        raise _too_large(path, limit)


def _too_large(path: Path, limit: int) -> UserError:
    return UserError(
        f"{path} expands past its limit of {limit:,} bytes. If you trust it, unpack a zip, or save a workbook as CSV."
    )


def _size(path: Path, within: Zip | None) -> int:
    return within.sizes[path] if within else path.stat().st_size


def open_stored(path: Path, within: Archive | None) -> IO[bytes]:
    """Opens a file on disk or in a zip, without decompressing or decoding it."""
    return within.open(path) if isinstance(within, Zip) else path.open("rb")


# Members are read one after another, so the latest archive stays open.
@lru_cache(1)
def _zip_file(archive: Zip) -> zipfile.ZipFile:
    return zipfile.ZipFile(archive.path)


@lru_cache(1)
def _workbook(archive: Workbook) -> CalamineWorkbook:
    with open_stored(archive.path, archive.within) as stream:
        return CalamineWorkbook.from_filelike(stream)


@lru_cache(1)
def _sheet(archive: Workbook, name: str) -> CalamineSheet:
    return _workbook(archive).get_sheet_by_name(name)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except RuntimeError:  # zipfile's, for a password or a method that it lacks
        raise UserError(f"{path} has a password, or is packed in an unusual way. Unpack the zip first.") from None
    except (zipfile.BadZipFile, CalamineError, zlib.error, lzma.LZMAError, EOFError, ValueError) as error:
        raise UserError(f"{path} cannot be read as a zip or a workbook: {str(error).removesuffix('.')}.") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror or error}.") from None
