"""`megaplato train`, with the fault that the variable FAULT names. The test and the ranks meet at the file CUE."""

import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[1]))

from jobs import wait_until
from megaplato.cli import main
from megaplato.storage.tensors import ShardFileContent
from probes import flip_a_bit, in_mid_step, signal_self


def wait_for_the_test():
    """The test removes the file once it has done something to the network."""
    cue = Path(os.environ["CUE"])
    cue.touch()
    wait_until(lambda: not cue.exists(), pause=0.1)


def in_mid_save(culprit, monkeypatch, rank):
    write = ShardFileContent.write

    def interrupted(content, path):
        checksum = write(content, path)
        time.sleep(1)  # for its watchdog to report the save
        wait_for_the_test()
        return checksum

    if rank == culprit:
        monkeypatch.setattr(ShardFileContent, "write", interrupted)


FAULTS = {
    "none": lambda *_: None,
    "a cue in step 3": partial(in_mid_step, 5, 3, wait_for_the_test),
    "a cue in a save": partial(in_mid_save, 4),
    "rank 6 freezes in step 5": partial(in_mid_step, 6, 5, partial(signal_self, signal.SIGSTOP)),
    "rank 5 flips a bit": partial(flip_a_bit, 5, 8, "blocks.2.ffn_norm.weight"),
    "a cue in step 7": partial(in_mid_step, 5, 7, wait_for_the_test),
    "rank 1 freezes on n2": partial(
        in_mid_step, 1 if os.uname().nodename == "n2" else None, 3, partial(signal_self, signal.SIGSTOP)
    ),
}

if __name__ == "__main__":
    FAULTS[os.environ["FAULT"]](pytest.MonkeyPatch(), int(os.environ.get("RANK") or os.environ["SLURM_PROCID"]))
    if sys.argv[1:3] == ["megaplato", "train"]:  # as the batch script's container
        del sys.argv[1:3]
    sys.argv.insert(1, "train")
    main()
