"""Reads all of `prepare`'s sources into spools, the Parquet files in which messages wait on disk.

Reading a file is one task. Where there is much to read, tasks run side by side in worker processes. Messages that come
with their thread and parent go straight to their final spool. Loose ones wait in spools of their own, and a last task
orders them.
"""

import gc
import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from megaplato.errors import UserError
from megaplato.ingest.database import cores
from megaplato.ingest.files import Advance, DialogueFiles, FileReader
from megaplato.ingest.notes import Notes
from megaplato.ingest.options import ReadOptions
from megaplato.ingest.ordering import ordered
from megaplato.ingest.spool import FILE_SHIFT, Spool
from megaplato.terminal import progress, start_logging
from megaplato.text.message import Message

BYTES_FOR_WORKERS = 2**23  # less than this is read in less time than workers take to start
_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # by default, the garbage collector walks each batch of messages many times
_BYTES_PER_WORKER = 2.5 * 2**30  # a Pushshift dump's zstd window is 2 GB


class _ReadTask(NamedTuple):
    split: str  # for the messages that name none
    read: FileReader
    number: int  # the high bits of its messages' rows
    size: int | None  # in bytes; None for a pipe or an iterator, which only this process can read


class _SpoolFiles(NamedTuple):
    linked: list[Path]  # spools of messages that have their threads and parents
    loose: list[Path]
    notes: Notes


def spool_sources(
    sources: Mapping[str, Iterable[Message]], reading: ReadOptions, scratch: Path, notes: Notes
) -> list[Path]:
    """Returns the spools, in the order of their rows. Every message in them has its split, thread and parent."""
    tasks: list[_ReadTask] = []
    for split, source in sources.items():
        if isinstance(source, DialogueFiles):
            for file, read in zip(source.inputs, source.readers(), strict=True):
                tasks.append(_ReadTask(split, read, len(tasks), file.size))
        else:
            tasks.append(_ReadTask(split, partial(_given, source), len(tasks), None))
    sizes = [task.size for task in tasks if task.size is not None]
    total = sum(sizes) if len(sizes) == len(tasks) else None
    workers = min(len(tasks), cores(), int(psutil.virtual_memory().available // _BYTES_PER_WORKER))
    with progress("Reading", total) as advance:
        if total and total > BYTES_FOR_WORKERS and workers > 1:
            results = _in_workers(_grouped(tasks), scratch, workers, advance)
        else:
            results = [_spool(tasks, scratch, advance)]
    for result in results:
        notes.update(result.notes)
    if not any(result.linked or result.loose for result in results):
        notes.log_all()
        raise UserError("The files hold no messages.")
    if loose := [path for result in results for path in result.loose]:
        last = _ReadTask("train", lambda found, _: ordered(loose, scratch, reading, found), len(tasks), None)
        with progress("Ordering", None) as advance:
            results.append(_spool([last], scratch, advance))
        notes.update(results[-1].notes)
    return [path for result in results for path in result.linked]


def _given(messages: Iterable[Message], *_: object) -> Iterable[Message]:
    """Returns the messages unchanged. This is the `read` of a source that is not a file."""
    return messages


def _grouped(tasks: list[_ReadTask]) -> list[list[_ReadTask]]:
    """Puts small files together, so that they share one job of a worker and one spool."""
    groups: list[list[_ReadTask]] = []
    room = 0
    for task in tasks:
        if room <= 0:
            groups.append([])
            room = BYTES_FOR_WORKERS // 8
        groups[-1].append(task)
        room -= task.size or 0
    return groups


def _spool(tasks: Sequence[_ReadTask], scratch: Path, advance: Advance) -> _SpoolFiles:
    linked = Spool(scratch / f"linked-{tasks[0].number}.parquet")
    loose = Spool(scratch / f"loose-{tasks[0].number}.parquet", is_loose=True)
    notes = Notes()
    for task in tasks:
        for row, message in enumerate(task.read(notes, advance), task.number << FILE_SHIFT):
            own_split = message.split
            if task.split != "train" and own_split not in (None, task.split):
                note = f"message(s) of the --{task.split} files say that they belong to another split"
                notes.add(note, message.source)
                continue
            message.split = own_split or task.split
            spool = loose if message.is_loose else linked
            spool.add(row, message)
            message.split = own_split  # the caller may give the same messages again, for another split
    return _SpoolFiles(linked.close(), loose.close(), notes)


def _in_workers(groups: list[list[_ReadTask]], scratch: Path, workers: int, advance: Advance) -> list[_SpoolFiles]:
    context = multiprocessing.get_context("spawn")
    done = context.Value("q", 0)  # bytes that the workers have read
    shown = 0  # how many of those the progress bar shows
    # Each worker watches `lifeline`, and exits when `held` closes: on an error, on Ctrl-C, or if this process dies.
    lifeline, held = context.Pipe(duplex=False)
    level = logging.getLogger("megaplato").level
    with ProcessPoolExecutor(workers, context, _start_worker, (done, lifeline, level)) as pool:
        try:
            futures = [pool.submit(_spool, group, scratch, _count_bytes) for group in groups]
            while True:
                finished, waiting = wait(futures, 0.2, FIRST_EXCEPTION)
                read = done.value
                advance(read - shown)
                shown = read
                results = [future.result() for future in futures if future in finished]
                if not waiting:
                    return results
        except BaseException as error:
            held.close()
            if isinstance(error, BrokenProcessPool):
                raise UserError("A process that was reading the files has died, perhaps for lack of memory.") from None
            raise


_bytes_done: Any = None  # in a worker, the counter that all share


def _start_worker(done: Any, lifeline: Any, level: int) -> None:
    global _bytes_done
    _bytes_done = done
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    start_logging(level)
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)

    def end_with_parent() -> None:
        lifeline.poll(None)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def _count_bytes(count: int) -> None:
    with _bytes_done.get_lock():
        _bytes_done.value += count
