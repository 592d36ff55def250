"""Writes files and folders atomically, and never destroys a file of the user's.

Every stored thing is a folder with a JSON manifest, which names its format and version. A new folder is filled under
another name and then renamed. An existing one must stay the same directory, since it may be the working directory, a
mount point or private. So it is filled in a hidden work folder inside it, and its entries are then swapped:

    .megaplato-writing/new/       being filled; a failure throws it away, and the old content is untouched
    .megaplato-writing/ready/     complete and synced; whoever finds it, even after a crash, completes the swap
    .megaplato-writing/leaving/   the old content, while it is being moved out
    .megaplato-writing/old/       the same once all of it is out, until it is deleted
"""

import errno
import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar

from filelock import AcquireReturnProxy, FileLock, SoftFileLease, Timeout

from megaplato.errors import UserError
from megaplato.permissions import copy_mode

log = logging.getLogger(__name__)
T = TypeVar("T")

TOKENIZER_FILES = (
    "tokenizer",
    "tokenizer/settings.json",
    "tokenizer/spm.model",
    "tokenizer/vocab.txt",
    "tokenizer/tokenizer.json",
    "tokenizer/tokenizer_config.json",
    "tokenizer/special_tokens_map.json",
    "tokenizer/chat_template.jinja",
)
_MANIFESTS = ("run.json", "corpus.json", "config.json", "checkpoint.json")
RUN_CHECKPOINTS, RUN_MODEL = "checkpoints", "model"  # folders in a run; the model appears when the run finishes
WORK = ".megaplato-writing"
_IGNORED = (".DS_Store", ".nfs*", ".*.lock", f"*{WORK}")  # names that do not show who wrote a folder
_LEASE_SECONDS = 60  # filelock refuses a lease of any other length, so every version of megaplato must keep this
_WAIT_SECONDS = 75  # how long to wait for a dead holder's lease to expire


class NewerFormatError(UserError):
    """The folder is in a newer format. It is not damaged: a later megaplato can read it."""


def expand_home(path: str) -> str:
    """Expands a leading ~ or ~USER. Unlike Path.expanduser, it leaves a name such as ~draft as it is."""
    return os.path.expanduser(path)  # noqa: PTH111


def sync(path: Path) -> None:
    """Flushes a file's content, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replaces a file atomically, and keeps its mode."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(content.encode() if isinstance(content, str) else content)
    if path.exists():
        copy_mode(path, partial)
    sync(partial)
    partial.replace(path)
    sync(path.parent)


def _acquired_lock(path: Path, *, wait: bool) -> AcquireReturnProxy:
    """Acquires a lock that is released when this process dies.

    Raises Timeout if another process has it, unless told to `wait`.

    Without flock, as on some Lustre mounts, it is a lease: a file that a thread keeps touching, and that others take
    over once that stops. filelock's own fallback is a file that no other node would ever take over.
    """
    try:
        return FileLock(path, blocking=wait, fallback_to_soft=False).acquire()
    except OSError as error:
        if error.errno != errno.ENOSYS:
            raise
    lease = path.with_name(".lease.lock")
    if lease.exists():
        log.info("Waiting up to %d seconds to see whether the holder of %s is alive.", _WAIT_SECONDS, lease)
    return SoftFileLease(lease, lease_duration=_LEASE_SECONDS, timeout=-1 if wait else _WAIT_SECONDS).acquire()


@contextmanager
def exclusive_lock(path: Path, refusal: str) -> Iterator[None]:
    """Holds a lock that is released if this process dies. Raises `refusal` if another process has it."""
    try:
        lock = _acquired_lock(path, wait=False)
    except Timeout:
        raise UserError(refusal) from None
    with lock:
        yield


def wait_for_lock(path: Path) -> AcquireReturnProxy:
    """Waits until no other process has the lock, and acquires it."""
    return _acquired_lock(path, wait=True)


def check_usable_as_folder(folder: Path) -> None:
    """Refuses a path that neither is a folder nor can become one: a file, or a loop of symbolic links."""
    try:
        folder.stat()
    except FileNotFoundError:
        return
    except OSError as error:
        raise UserError(f"{folder} cannot be used as a folder: {error.strerror}.") from None
    if not folder.is_dir():
        raise UserError(f"{folder} is a file. Choose a folder.")


def stored_kind(folder: Path) -> str | None:
    """Returns what megaplato stored in the folder: "run", "corpus", "model", "checkpoint" or None."""
    return next(filter(None, (_declared_kind(folder / name) for name in _MANIFESTS)), None)


def _declared_kind(manifest: Path) -> str | None:
    """Returns the kind that a manifest names. Only its start is read, as a user's file of that name may be huge."""
    with suppress(OSError):
        if manifest.is_file():
            with manifest.open("rb") as file:
                if found := re.match(rb'\s*\{\s*"format"\s*:\s*"megaplato (\w+)"', file.read(100)):
                    return found[1].decode()
    return None


def required(manifest: dict[str, Any], key: str, kind: type[T]) -> T:
    """Returns a manifest's value, or raises ValueError. It is for use inside `FolderFormat.parsing`."""
    if not isinstance(manifest.get(key), kind):
        raise ValueError(f"its {key} is missing or is no {kind.__name__}")
    return manifest[key]


@dataclass(frozen=True)
class FolderFormat:
    """Recognises, reads and atomically writes one kind of stored folder, such as a corpus or a model."""

    name: str
    version: int
    manifest: str  # the file's name
    contents: tuple[str, ...]  # glob patterns for all else that megaplato writes there, the most distinctive first
    nested: tuple[str, ...] = ()  # subfolders of this same kind, which stay unless the new content has its own
    distinctive: int = 1  # how many of the first `contents` each suffice to recognise a folder of this kind
    # Called with a folder and its new content just before the swap. It raises if the old content is still needed.
    guard: Callable[[Path, Path], None] | None = None

    def holds(self, folder: Path) -> bool:
        """Returns whether the folder is of this kind. If its manifest is damaged, its other content decides.

        It first completes any interrupted swap, and raises if that would destroy a file of the user's.
        """
        self._recover(folder)
        manifest = folder / self.manifest
        return _declared_kind(manifest) == self.name or (manifest.is_file() and self._has_distinctive_content(folder))

    def resembles(self, folder: Path) -> bool:
        """Returns what `holds` does, but accepts a folder with no manifest too, so that an error can name the loss."""
        return self.holds(folder) or self._has_distinctive_content(folder)

    def _has_distinctive_content(self, folder: Path) -> bool:
        return any(any(folder.glob(pattern)) for pattern in self.contents[: self.distinctive])

    def write_manifest(self, folder: Path, fields: dict[str, Any]) -> None:
        manifest = {"format": f"megaplato {self.name}", "version": self.version, **fields}
        write_atomically(folder / self.manifest, json.dumps(manifest, indent=1) + "\n")

    @contextmanager
    def parsing(self, folder: Path) -> Iterator[dict[str, Any]]:
        """Yields the manifest. If the block fails on its content, the user is told that the manifest is damaged."""
        path = folder / self.manifest
        if not (self.holds(folder) or path.exists()):
            raise UserError(f"{folder} is not a {self.name}: it has no {self.manifest}.")
        try:
            manifest = json.loads(path.read_bytes())
            if not isinstance(manifest, dict) or manifest.get("format") != f"megaplato {self.name}":
                raise UserError(f"{folder} is not a megaplato {self.name}: {self.manifest} is something else's.")
            if required(manifest, "version", int) < 1:
                raise ValueError("its version is below 1")
            if manifest["version"] > self.version:
                raise NewerFormatError(
                    f"{folder} is a {self.name} of format version {manifest['version']}, and this megaplato reads "
                    f"version {self.version}. Upgrade megaplato."
                )
            yield manifest
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).removesuffix(".")
            raise UserError(f"{path} is damaged: {reason}. Undo any edit, or restore it from a copy.") from None

    def check_replaceable(self, folder: Path) -> None:
        """Refuses a folder that holds anything but an earlier one of this kind."""
        check_usable_as_folder(folder)
        if not self._has_our_manifest(folder) and self._has_distinctive_content(folder):
            raise UserError(
                f"{folder} looks like a {self.name}, but its {self.manifest} is missing or is not megaplato's, so "
                "nothing there is replaced. Move the folder away, or choose another."
            )
        self._refuse_foreign(folder, self._foreign(folder))

    @contextmanager
    def writing(self, folder: Path) -> Iterator[Path]:
        """Yields an empty folder. Once the block has filled it, its content becomes that of `folder`."""
        self.check_replaceable(folder)
        target = folder.resolve()
        exists = target.is_dir()
        work = target / WORK if exists else target.with_name(f".{target.name}{WORK}")
        work.mkdir(parents=True, exist_ok=True)
        with exclusive_lock(
            work / "lock", f"Another process is writing {folder}. Wait for it, or choose another folder."
        ):
            for leftover in "new", "old":  # left by a writer that was killed
                shutil.rmtree(work / leftover, ignore_errors=True)
            new = work / "new"
            try:
                new.mkdir()
                yield new
                _copy_modes(target, new)
                for path in [*new.rglob("*"), new]:
                    sync(path)
                try:
                    self._check_still_replaceable(folder, new)
                    new.rename(work / "ready" if exists else target)
                except (UserError, OSError) as error:
                    kept = new.rename(tempfile.mkdtemp(prefix=f"new-{self.name}-", dir=work.parent))
                    raise UserError(f"{error}\nThe new {self.name} is complete, and was kept as {kept}.") from None
                if exists:
                    sync(work)
                    self._complete_swap(target)
                else:
                    sync(target.parent)
            finally:
                if not (work / "ready").exists():
                    shutil.rmtree(work, ignore_errors=True)

    def _check_still_replaceable(self, folder: Path, new: Path) -> None:
        """Checks the folder again before the swap, since filling may take hours and files may have appeared."""
        for entry in self._replaced_entries(folder, new):
            if entry.name in self.nested:
                self.check_replaceable(entry)
        self._refuse_to_swap_out(folder, new, self._foreign(folder))
        if self.guard:
            self.guard(folder, new)

    def _refuse_to_swap_out(self, folder: Path, new: Path, foreign: Iterator[str]) -> None:
        """Refuses the swap with `new` if it would remove any of the `foreign` paths."""
        replaced = {entry.name for entry in self._replaced_entries(folder, new)}
        self._refuse_foreign(folder, (name for name in foreign if name.partition("/")[0] in replaced))

    def _foreign(self, folder: Path) -> Iterator[str]:
        """Returns the relative paths in the folder that megaplato did not write."""
        if self._has_our_manifest(folder):
            return self._unknown_names(folder)
        return _names_inside(folder, skipping=self.nested)

    def _unknown_names(self, folder: Path) -> Iterator[str]:
        """Returns the relative paths in the folder that this format has no pattern for."""
        ours = (self.manifest, *self.contents)
        return (name for name in _names_inside(folder, skipping=self.nested) if not _matches(name, ours))

    def _has_our_manifest(self, folder: Path) -> bool:
        """Returns whether megaplato wrote the manifest, even if it is now damaged. A later version's raises."""
        if not self.holds(folder):
            return False
        try:
            with self.parsing(folder):
                return True
        except NewerFormatError:
            raise
        except UserError:
            return _declared_kind(folder / self.manifest) == self.name

    def _refuse_foreign(self, folder: Path, names: Iterator[str]) -> None:
        if name := next(names, None):
            raise UserError(
                f"{folder} holds {name}, which is no part of a megaplato {self.name} and would be lost. "
                "Move it, or choose another folder."
            )

    def _replaced_entries(self, folder: Path, new: Path) -> list[Path]:
        """Returns the entries of `folder` that the content of `new` replaces, the manifest first."""
        entries = sorted(folder.glob("*"), key=lambda entry: entry.name != self.manifest)
        return [entry for entry in entries if _matches(entry.name, self.contents) or (new / entry.name).exists()]

    def _recover(self, folder: Path) -> None:
        """Completes the swap of a writer of this kind that was killed."""
        work = folder / WORK
        ready = work / "ready"
        if not ready.is_dir() or stored_kind(ready) not in (self.name, None):  # None if it is empty
            return
        with wait_for_lock(work / "lock"):  # its writer may still be alive
            if ready.is_dir() and not (work / "old").exists():  # the user may have added files since
                self._refuse_to_swap_out(folder, ready, self._unknown_names(folder))
            self._complete_swap(folder)

    def _complete_swap(self, folder: Path) -> None:
        """Moves the old entries out and the ready ones in. It can be interrupted anywhere, and run again.

        The manifest leaves first and arrives last, so the folder is never taken for complete in between.
        """
        work = folder / WORK
        ready, leaving, old = work / "ready", work / "leaving", work / "old"
        if ready.is_dir():
            if not old.exists():
                leaving.mkdir(exist_ok=True)
                for entry in self._replaced_entries(folder, ready):
                    entry.rename(leaving / entry.name)
                leaving.rename(old)
                sync(work)
            for entry in sorted(ready.iterdir(), key=lambda entry: entry.name == self.manifest):
                entry.rename(folder / entry.name)
            sync(folder)
            ready.rmdir()
        shutil.rmtree(work, ignore_errors=True)


def _copy_modes(old: Path, new: Path) -> None:
    """Gives each entry of `new`, at any depth, the mode of the one that it will replace."""
    for entry in new.rglob("*"):
        replaced = old / entry.relative_to(new)
        if replaced.exists() and replaced.is_dir() == entry.is_dir():
            copy_mode(replaced, entry)


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _names_inside(folder: Path, skipping: tuple[str, ...] = ()) -> Iterator[str]:
    """Yields the relative path of every entry at any depth. Links are not followed."""
    for entry in sorted(folder.glob("*")):
        if entry.name not in skipping and not _matches(entry.name, _IGNORED):
            yield entry.name
            if entry.is_dir() and not entry.is_symlink():
                yield from (f"{entry.name}/{name}" for name in _names_inside(entry))
