"""One run at tp2 x pp2 x dp2 on two hosts, under the `deepspeed` launcher, through one fault after another."""

import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest

from jobs import HOLDING, assert_identical, free_port, is_alive, wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(1800)]

TIMEOUT = 45
# The first host has the pipeline's first stage, as ranks 0 to 3. The replicas hold copies, so all state has a twin.
GRID = "parallel.tp=2", "parallel.pp=2", "parallel.shard=1", HOLDING, "model.dropout=0.1", "spikes.skip=true"
GRID += "train.steps=8", "checkpoint.every=2", "valid.every=8"


class Launchers:
    """`deepspeed --no_ssh` on each of two hosts."""

    def __init__(self, network, run, folder, stack, fault, timeout):
        self.cue, self._logs, self._processes = folder / "cue", [folder / "n1.log", folder / "n2.log"], []
        (folder / "hosts").write_text("n1 slots=4\nn2 slots=4\n")
        deepspeed = Path(sys.executable).with_name("deepspeed"), "--hostfile", folder / "hosts", "--no_ssh"
        meeting = "--master_addr=n1", f"--master_port={free_port()}"
        training = Path(__file__).with_name("faulty.py"), *run.arguments, *GRID, f"parallel.timeout={timeout}"
        environment = network.environment | {"OMP_NUM_THREADS": "1", "FAULT": fault, "CUE": str(self.cue)}
        for node, log in enumerate(self._logs):
            command = [*network.on(log.stem), *deepspeed, f"--node_rank={node}", *meeting, *training]
            output = stack.enter_context(log.open("w"))
            self._processes.append(psutil.Popen(command, env=environment, stdout=output, stderr=subprocess.STDOUT))
        stack.callback(self._kill)

    def _kill(self):
        for launcher in filter(is_alive, self._processes):
            for process in *launcher.children(recursive=True), launcher:
                process.kill()

    def logs(self):
        return [log.read_text() for log in self._logs]

    def await_cue(self):
        wait_until(lambda: self.cue.exists() or not all(map(is_alive, self._processes)), 300, 0.1)
        assert self.cue.exists(), self.logs()

    def errors(self):
        """Waits for each host's error, and then for its launcher to fail."""
        wait_until(lambda: all("error: " in log for log in self.logs()), 400, 0.1)
        assert 0 not in self.wait() and "Traceback" not in "".join(self.logs()), self.logs()
        return [log[log.index("error: ") :].partition("\n")[0] for log in self.logs()]

    def wait(self):
        return [launcher.wait(600) for launcher in self._processes]


def test_a_run_goes_through_every_fault_and_ends_as_if_uninterrupted(network, new_run, tmp_path):
    expected, run = new_run().train(*GRID, ranks=8), new_run()

    @contextmanager
    def launched(fault, timeout=TIMEOUT):
        started = time.monotonic()
        with ExitStack() as stack:
            yield Launchers(network, run, tmp_path, stack, fault, timeout)
        print(f"{fault}: the job took {time.monotonic() - started:.0f} s")

    for fault, activity in ("a cue in step 3", "training step 3"), ("a cue in a save", "with a save in flight"):
        with launched(fault) as job:
            job.await_cue()
            with network.losing("n2", 100):
                job.cue.unlink()
                first, second = job.errors()
        print(first, second, sep="\n")
        assert "Ranks 4-7 on n2 fell silent" in first and "between it and n1 is cut" in first and activity in first
        assert "Ranks 0-3 on n1 fell silent" in second and run.checkpoints.steps() == [2]

    with launched("rank 6 freezes in step 5") as job:
        assert all("Rank 6 on n2 fell silent while training step 5." in error for error in job.errors())
    assert run.checkpoints.steps() == [2, 4]

    with launched("rank 5 flips a bit") as job:
        assert all("Rank 5 on n2 had other weights than ranks 4, 6-7 on n2" in error for error in job.errors())
    assert run.checkpoints.steps() == [2, 4, 6]

    # TCP doubles its wait at each loss of the same packet, so a short time-out would sometimes be reached.
    with launched("a cue in step 7", timeout=300) as job:
        job.await_cue()
        with network.losing("n2", 20):
            job.cue.unlink()
            assert job.wait() == [0, 0], job.logs()
    assert network.dropped > 20
    assert_identical(run, expected)
