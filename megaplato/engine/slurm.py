"""Makes a task of `srun` look like a rank of any other launcher, and tells the batch script of progress."""

import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path

log = logging.getLogger(__name__)

_FIRST_HOST = re.compile(r"\[(\d+)[^\]]*\]")
_PORT_WEIGHTS = {"JOB_ID": 1, "STEP_ID": 101, "RESTART_COUNT": 1009}


def rank_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that torch.distributed reads, from Slurm's.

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
    """launchers/pretrain.sbatch requeues only a job that has got further. It names a file to learn of that by."""
    if name := os.environ.get("MEGAPLATO_SAVED_FILE"):
        try:
            with Path(name).open("r+") as file:  # never a new one, which the script would not see
                file.write(f"{step}\n")
        except OSError as error:
            log.warning("The batch script cannot be told of this save, and may not requeue the job: %s", error)
