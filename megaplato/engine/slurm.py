"""Makes a task of `srun` look like a rank of any other launcher, and tells the batch script of progress and faults."""

import logging
import os
import re
from collections.abc import Iterable, Mapping

from megaplato.parallel.hosts import Host

log = logging.getLogger(__name__)

_FIRST_HOST = re.compile(r"\[(\d+)[^\]]*\]")
_PORT_WEIGHTS = {"JOB_ID": 1, "STEP_ID": 101, "RESTART_COUNT": 1009}


def rank_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Returns the environment variables that torch.distributed reads, derived from Slurm's.

    There are none outside a job step of several tasks, in an interactive shell, or under a launcher that srun started.
    """
    tasks = int(environment.get("SLURM_STEP_NUM_TASKS", 1))
    if tasks == 1 or "SLURM_PTY_PORT" in environment or "RANK" in environment:
        return {}
    first_host = _FIRST_HOST.sub(r"\1", environment["SLURM_STEP_NODELIST"]).partition(",")[0]
    # Jobs may share a node, and a requeued one may find its old port still closing.
    number = sum(int(environment.get(f"SLURM_{name}", 0)) * weight for name, weight in _PORT_WEIGHTS.items())
    is_bound = re.fullmatch("[^,]+", environment.get("CUDA_VISIBLE_DEVICES", ""))  # it sees only its own GPU
    return {
        "RANK": environment["SLURM_PROCID"],
        "WORLD_SIZE": str(tasks),
        "LOCAL_RANK": "0" if is_bound else environment["SLURM_LOCALID"],
        "MASTER_ADDR": environment.get("MASTER_ADDR") or first_host,
        "MASTER_PORT": environment.get("MASTER_PORT") or str(20_000 + number % 10_000),
    }


def report_save(step: int) -> None:
    """Tells launchers/pretrain.sbatch that a step is saved. It requeues a job that has made progress."""
    _tell_script("MEGAPLATO_SAVED_FILE", [str(step)])


def report_fault(hosts: Iterable[Host]) -> None:
    """Tells the batch script that a restart may help. It then requeues the job, and avoids these hosts."""
    _tell_script("MEGAPLATO_FAULT_FILE", ["retry"])
    report_suspects(hosts)


def report_suspects(hosts: Iterable[Host]) -> None:
    _tell_script("MEGAPLATO_FAULT_FILE", dict.fromkeys(f"avoid {host.node}" for host in hosts if host.node))


def report_divergence() -> None:
    """Tells the batch script that the run has diverged, so that no restart helps, however far the job has got."""
    _tell_script("MEGAPLATO_FAULT_FILE", ["diverged"])


def _tell_script(variable: str, lines: Iterable[str]) -> None:
    """Appends to a file that the script has named."""
    if name := os.environ.get(variable):
        try:
            # It is never made anew, since the script would not see that one.
            with os.fdopen(os.open(name, os.O_WRONLY | os.O_APPEND), "w") as file:
                file.writelines(f"{line}\n" for line in lines)
        except OSError as error:
            log.warning("The batch script cannot be told of this, and may not requeue the job: %s", error)
