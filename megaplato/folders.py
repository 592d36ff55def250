"""Stored things are whole or absent, and each names its format and version."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from megaplato.errors import UserError


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_whole(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    sync(partial)
    partial.replace(path)
    sync(path.parent)


@dataclass(frozen=True)
class FolderFormat:
    """A kind of folder: a JSON manifest, and files whose names match `contents`."""

    name: str
    version: int
    manifest: str
    contents: tuple[str, ...]
    kept: tuple[str, ...] = ()  # folders inside it that outlive a replacement, unless that brings its own

    def holds(self, folder: Path) -> bool:
        return (folder / self.manifest).is_file()

    def write_manifest(self, folder: Path, fields: dict[str, Any]) -> None:
        manifest = {"format": f"megaplato {self.name}", "version": self.version, **fields}
        write_whole(folder / self.manifest, json.dumps(manifest, indent=1) + "\n")

    def read_manifest(self, folder: Path) -> dict[str, Any]:
        path = folder / self.manifest
        try:
            manifest = json.loads(path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            raise UserError(f"{folder} is not a {self.name}: it has no {self.manifest}.") from None
        except ValueError as error:
            raise UserError(f"{path} is damaged: {error}.") from None
        if not isinstance(manifest, dict) or manifest.get("format") != f"megaplato {self.name}":
            raise UserError(f"{folder} is not a megaplato {self.name}: {self.manifest} is something else's.")
        if not isinstance(manifest.get("version"), int) or manifest["version"] < 1:
            raise UserError(f"{path} is damaged: it has no valid version.")
        if manifest["version"] > self.version:
            raise NewerFormatError(
                f"{folder} is a {self.name} of format version {manifest.get('version')}, and this megaplato reads "
                f"version {self.version}. Upgrade megaplato."
            )
        return manifest

    def check_replaceable(self, folder: Path) -> None:
        """Refuses a folder that holds anything but an earlier one of this kind."""
        if folder.exists() and not folder.is_dir():
            raise UserError(f"{folder} is a file. Choose a folder for the {self.name}.")
        names = sorted(path.name for path in folder.glob("*"))
        ours = (".DS_Store", ".*.lock", *self.kept) + (self.manifest, *self.contents) * self.holds(folder)
        if foreign := [name for name in names if not any(fnmatch(name, pattern) for pattern in ours)]:
            raise UserError(
                f"{folder} holds {foreign[0]}, which is no part of a {self.name} and would be lost. "
                "Move it, or choose another folder."
            )

    @contextmanager
    def writing(self, folder: Path) -> Iterator[Path]:
        """Yields an empty folder, which takes the place of `folder` once the block has filled it."""
        self.check_replaceable(folder)
        folder = folder.resolve()
        partial, previous, lock = (folder.with_name(f".{folder.name}.{end}") for end in ("partial", "old", "lock"))
        folder.parent.mkdir(parents=True, exist_ok=True)
        with exclusive(lock, f"Another process is writing {folder}. Wait for it, or choose another folder."):
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                yield partial
                for name in self.kept:
                    if (folder / name).exists() and not (partial / name).exists():
                        shutil.copytree(folder / name, partial / name)
                for path in [*partial.rglob("*"), partial]:
                    sync(path)
                if folder.exists():
                    shutil.rmtree(previous, ignore_errors=True)
                    folder.rename(previous)
                partial.rename(folder)
                sync(folder.parent)
                shutil.rmtree(previous, ignore_errors=True)
            finally:
                shutil.rmtree(partial, ignore_errors=True)


class NewerFormatError(UserError):
    """Not damage: a later megaplato can read it."""


@contextmanager
def exclusive(path: Path, refusal: str) -> Iterator[None]:
    """Holds a lock that the system releases if this process dies."""
    lock = FileLock(path, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(refusal) from None
    try:
        yield
    finally:
        lock.release()
