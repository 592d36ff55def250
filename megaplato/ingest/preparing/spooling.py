"""Reads all sources into Parquet files, with a process for each large file."""

import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from megaplato.errors import UserError
from megaplato.ingest.database import cores
from megaplato.ingest.spool import FILE_SHIFT, Spool
from megaplato.ingest.files import Files
from megaplato.ingest.notes import Notes
from megaplato.ingest.options import Reading
from megaplato.ingest.ordering import ordered
from megaplato.terminal import progress, start_logging
from megaplato.text.message import Message

BYTES_FOR_WORKERS = 2**23  # less is read sooner than they start
_BYTES_A_WORKER = 2.5 * 2**30  # a Pushshift dump's window is 2 GB

Advance = Callable[[int], None]


class _Task(NamedTuple):
    split: str
    read: Callable[[Notes, Advance], Iterable[Message]]
    number: int
    size: int | None  # None for what only this process can read


class _Spooled(NamedTuple):
    linked: list[Path]
    loose: list[Path]
    notes: Notes


def spool_sources(
    sources: Mapping[str, Iterable[Message]], reading: Reading, scratch: Path, notes: Notes
) -> list[Path]:
    """The files of all messages, each with its split, thread and parent, in the order of their rows."""
    tasks: list[_Task] = []
    for split, source in sources.items():
        if isinstance(source, Files):
            for number, (path, _) in enumerate(source.found):
                size = path.stat().st_size if path.is_file() else None
                tasks.append(_Task(split, partial(source.read, number), len(tasks), size))
        else:
            tasks.append(_Task(split, partial(_given, source), len(tasks), None))
    sizes = [task.size for task in tasks if task.size is not None]
    total = sum(sizes) if len(sizes) == len(tasks) else None
    workers = min(len(tasks), cores(), int(psutil.virtual_memory().available // _BYTES_A_WORKER))
    with progress("Reading", total) as advance:
        if total and total > BYTES_FOR_WORKERS and workers > 1:
            results = _in_workers(_grouped(tasks), scratch, workers, advance)
        else:
            results = [_spool(tasks, scratch, advance)]
    for result in results:
        notes.update(result.notes)
    if not any(result.linked or result.loose for result in results):
        notes.warn()
        raise UserError("The files hold no messages.")
    if loose := [path for result in results for path in result.loose]:
        last = _Task("train", lambda found, _: ordered(loose, scratch, reading, found), len(tasks), None)
        with progress("Ordering", None) as advance:
            results.append(_spool([last], scratch, advance))
        notes.update(results[-1].notes)
    return [path for result in results for path in result.linked]


def _given(messages: Iterable[Message], *_: object) -> Iterable[Message]:
    return messages


def _grouped(tasks: list[_Task]) -> list[list[_Task]]:
    """Small files share a worker's turn, and its Parquet file."""
    groups, room = list[list[_Task]](), 0
    for task in tasks:
        if room <= 0:
            groups.append([])
            room = BYTES_FOR_WORKERS // 8
        groups[-1].append(task)
        room -= task.size or 0
    return groups


def _spool(tasks: Sequence[_Task], scratch: Path, advance: Advance) -> _Spooled:
    linked, loose = (Spool(scratch / f"{kind}-{tasks[0].number}.parquet") for kind in ("linked", "loose"))
    notes = Notes()
    for task in tasks:
        for row, message in enumerate(task.read(notes, advance), task.number << FILE_SHIFT):
            split = message.split
            if task.split not in ("train", split or task.split):
                notes.add(
                    f"message(s) of the --{task.split} files say that they belong to another split", message.source
                )
                continue
            message.split = split or task.split
            (loose if message.is_loose else linked).add(row, message)
            message.split = split
    return _Spooled(linked.close(), loose.close(), notes)


def _in_workers(groups: list[list[_Task]], scratch: Path, workers: int, advance: Advance) -> list[_Spooled]:
    context = multiprocessing.get_context("spawn")
    done, shown = context.Value("q", 0), 0
    # The workers end at once when this end closes, be it after an error, on Ctrl-C or because this process is killed.
    lifeline, held = context.Pipe(duplex=False)
    level = logging.getLogger("megaplato").level
    with ProcessPoolExecutor(workers, context, _start_worker, (done, lifeline, level)) as pool:
        try:
            futures = [pool.submit(_spool, group, scratch, _count_bytes) for group in groups]
            while True:
                finished, waiting = wait(futures, 0.2, FIRST_EXCEPTION)
                advance(-shown + (shown := done.value))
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

    def end_with_parent() -> None:
        lifeline.poll(None)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def _count_bytes(count: int) -> None:
    with _bytes_done.get_lock():
        _bytes_done.value += count
