"""Saves checkpoints while training goes on.

Training waits only while each rank copies its shards to host memory. A thread on each rank then writes that copy, and
rank 0's completes the checkpoint and prunes the old ones. The threads use a process group of their own, since their
collectives come in no fixed order with the training's. There is one host buffer, so a save first waits for the one
before.

    training   step  copy  step  step  step  wait  copy  step  step
    saving                 write, rename and prune       write ...

With checkpoint.background=false, or if its host has no room for the copy, a rank writes the shards themselves and waits
until that is done. Nor does the last step need a copy, since nothing changes its shards.

Before that copy, the ranks compare the replicas of each shard (replicas.py).

A full disk on one rank fails the threads of all. The loop learns of it from `has_failed`, and `wait` raises the error.
"""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path

import torch

from megaplato.engine.engine import Engine
from megaplato.engine.hardware import peak_memory
from megaplato.engine.job import Job
from megaplato.engine.slurm import report_save
from megaplato.host import host_memory
from megaplato.parallel.hosts import Host
from megaplato.parallel.ranks import Ranks
from megaplato.storage.checkpoint import CheckpointState, write_checkpoint
from megaplato.storage.metrics_file import MetricsFile
from megaplato.storage.run_folder import RunFolder
from megaplato.storage.tensors import ShardFileContent
from megaplato.text.tokenizers import Tokenizer
from megaplato.training.replicas import compare_replicas

log = logging.getLogger(__name__)

_USABLE = 0.75  # the share of a host's memory that may be used


class CheckpointSaver:
    """Writes checkpoints in a thread. All ranks must `prepare` and `start` the same saves. It owns `ranks`."""

    def __init__(
        self, folder: RunFolder, tokenizer: Tokenizer, ranks: Ranks, hosts: Sequence[Host], memory: float
    ) -> None:
        """Makes an idle saver. `memory` is this rank's share of host memory in bytes. With 0, no copy is made."""
        self._folder = folder
        self._tokenizer = tokenizer
        self._ranks = ranks
        self._hosts = hosts
        self._memory = memory
        self._has_room: bool | None = None  # whether the host copy fits. The first save finds out
        self._content = ShardFileContent()
        self._prepared_step: int | None = None  # the step whose shards `_content` has
        self._is_copy = False
        self._thread: threading.Thread | None = None  # the thread of a save that has not been waited for
        self._error: Exception | None = None  # that thread's error

    @property
    def has_failed(self) -> bool:
        """Whether a background save has failed. The ranks do not all find out at the same moment."""
        return self._error is not None

    def prepare(self, step: int, engine: Engine, *, is_last: bool = False) -> None:
        """Does the part of a save that needs the device, unless it has been done for this step."""
        if step == self._prepared_step:
            return
        self.wait()
        compare_replicas(self._ranks.each(engine.checksums), self._hosts, step)
        self._content.take(engine.shards(with_replicas=False))
        if self._has_room is None:
            self._has_room = peak_memory(torch.device("cpu")) + self._content.size <= _USABLE * self._memory
        self._is_copy = self._has_room and not is_last
        if self._is_copy:
            self._content.copy_to_host()
        self._prepared_step = step

    def start(self, state: CheckpointState, keep: int | None) -> None:
        """Writes what has been prepared, and returns once `state` and the shards may change.

        Older checkpoints are pruned to `keep`, if that is given.
        """
        # The thread is a daemon, since otherwise a write that hangs would keep the process from ending.
        self._thread = threading.Thread(target=self._run, args=(deepcopy(state), keep), name="save", daemon=True)
        self._thread.start()
        if not self._is_copy:
            self._thread.join()

    def wait(self) -> None:
        """Returns once the save in flight, if there is one, is complete. Raises its error if it has failed."""
        thread = self._thread
        if thread is None:
            return
        self._thread = None
        thread.join()  # If that hangs in a job of several ranks, the watchdog ends it.
        if self._error:
            raise self._error

    def _run(self, state: CheckpointState, keep: int | None) -> None:
        try:
            self._save(state, keep)
        except Exception as error:
            self._error = error

    def _save(self, state: CheckpointState, keep: int | None) -> None:
        ranks, progress = self._ranks, state.progress
        checkpoints = self._folder.checkpoints(ranks)

        def write(folder: Path) -> None:
            ranks.first(MetricsFile(self._folder.metrics).sync)  # a resume does not log these steps again
            write_checkpoint(folder, state, self._content, self._tokenizer, ranks)

        checkpoints.add(progress.step, write)
        if ranks.is_first:
            report_save(progress.step)
        if keep is not None:
            healthy = progress.spikes.healthy[0] if state.config["spikes"]["skip"] else None
            ranks.first(lambda: checkpoints.prune(keep, progress.best_step, healthy))
        log.info("Saved step %d.", progress.step)


@contextmanager
def saving(folder: RunFolder, tokenizer: Tokenizer, job: Job, *, in_background: bool) -> Iterator[CheckpointSaver]:
    """Yields a Saver. All ranks enter together, and however the block ends, the save in flight is waited for."""
    ranks = Ranks.connect(job.timeout)
    saver = CheckpointSaver(folder, tokenizer, ranks, job.hosts, host_memory() / job.on_host if in_background else 0)
    try:
        yield saver
    except BaseException:
        try:
            saver.wait()
        except Exception as error:  # it must not hide the error that ended the run
            log.warning("The last save has failed too: %s", error)
        raise
    saver.wait()
    job.ranks.each(lambda: None)  # no rank disconnects while another's thread is still listening
    ranks.disconnect()
