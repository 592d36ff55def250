"""Joins this process to the job that a launcher started, or makes it a job of one."""

import math
import os
import re
import socket
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from itertools import groupby
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist

from megaplato.engine import internals
from megaplato.engine.watchdog.watchdog import Watchdog
from megaplato.errors import UserError
from megaplato.parallel.hosts import Host
from megaplato.parallel.ranks import Ranks
from megaplato_kernels.linear import has_bf16_matmul

# What gloo and NCCL say of a peer that is gone or silent. Neither has an exception class for that alone.
_LOST_PEER = re.compile(
    "Timed out waiting|Connection (closed|reset) by (remote )?peer|remote process exited|collective operation timeout"
    "|gloo.*(Read error|writev|Broken pipe|No route to host|Connection timed out|Application timeout)"
)


@dataclass(frozen=True)
class Job:
    """Describes all the processes that train together, as one of them sees them."""

    ranks: Ranks
    device: torch.device
    timeout: timedelta
    on_host: int  # the ranks that share this machine's memory and cores
    per_node: int  # each run of this many consecutive ranks is inside one node
    cpus_have_bf16: bool  # whether the CPUs of all ranks have bf16 instructions
    hosts: list[Host]  # by rank
    watchdog: Watchdog

    @contextmanager
    def naming_lost_ranks(self) -> Iterator[None]:
        """Has the watchdog name the lost rank and end the process, if a collective in the block loses a peer."""
        try:
            yield
        except RuntimeError as error:
            if has_lost_peer(error) and self.ranks.size > 1:
                self.watchdog.give_up()
            raise


def has_lost_peer(error: BaseException) -> bool:
    causes = error, error.__cause__  # a pipeline stage wraps its errors
    lost = dist.DistNetworkError | dist.DistStoreError
    return any(isinstance(each, lost) or _LOST_PEER.search(str(each)) for each in causes)


def _count_local_ranks(ranks: Ranks) -> tuple[int, int]:
    """Returns a Job's `on_host` and `per_node`. It heeds the launcher's node numbers, of which a host may have two."""
    numbers = (os.environ.get(name) for name in ("SLURM_NODEID", "CROSS_RANK", "GROUP_RANK"))
    nodes = ranks.each(lambda: (socket.gethostname(), *numbers))
    on_host = sum(node[0] == socket.gethostname() for node in nodes)
    return on_host, math.gcd(*(len(list(run)) for _, run in groupby(nodes)))


def local_device() -> torch.device:
    if deepspeed.get_accelerator().device_name() == "cpu":
        has_gpus = "SLURM_JOB_GPUS" in os.environ and Path("/proc/driver/nvidia").exists()
        if has_gpus and os.environ.get("DS_ACCELERATOR") != "cpu":
            raise UserError(
                f"Slurm gave this job GPUs, but torch {torch.__version__} sees none on {socket.gethostname()}. "
                "Check the driver and the container's GPU option, or set DS_ACCELERATOR=cpu to train on CPUs."
            )
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UserError("megaplato trains on CPUs and CUDA GPUs. Set DS_ACCELERATOR=cpu to use this machine's CPU.")
    index = int(os.environ.get("LOCAL_RANK", 0))
    if index >= torch.cuda.device_count():
        raise UserError(f"This node runs more ranks than its {torch.cuda.device_count()} visible GPU(s).")
    try:
        torch.cuda.set_device(index)  # the first call to start CUDA: DeepSpeed has those above ask only NVML
    except RuntimeError as error:
        raise UserError(
            f"torch {torch.__version__} cannot use GPU {index} of {socket.gethostname()}. Check that the driver "
            f"supports CUDA {torch.version.cuda}, or set DS_ACCELERATOR=cpu to train on CPUs.\n{error}"
        ) from error
    return torch.device("cuda", index)


def _share_cores(job: Job) -> None:
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // job.on_host))


@contextmanager
def _private_triton_cache() -> Iterator[None]:
    """Has Triton compile into a folder that only this rank uses, unless the user has chosen one.

    Its default is in the home folder, and on a network file system the ranks would replace files that others read.
    """
    is_chosen = "TRITON_CACHE_DIR" in os.environ or "TRITON_HOME" in os.environ
    # Triton exists only for Linux. It loads libraries from its cache, which a noexec mount forbids.
    if is_chosen or sys.platform != "linux" or os.statvfs(tempfile.gettempdir()).f_flag & os.ST_NOEXEC:
        yield
        return
    with tempfile.TemporaryDirectory(prefix="megaplato-triton-") as folder:
        os.environ["TRITON_CACHE_DIR"] = folder
        try:
            yield
        finally:
            del os.environ["TRITON_CACHE_DIR"]


@contextmanager
def _explained_failures(rank: int, timeout_seconds: float) -> Iterator[None]:
    """Gives a remedy for a GPU out of memory, and for a rank that is lost before the watchdog runs."""
    try:
        yield
    except RuntimeError as error:
        if any(isinstance(each, torch.OutOfMemoryError) for each in (error, error.__cause__)):
            raise UserError(
                f"Rank {rank} ran out of GPU memory. Lower train.micro_tokens, set train.recompute=true, or find "
                "another layout with `megaplato plan`."
            ) from error
        if has_lost_peer(error):
            raise UserError(
                f"Rank {rank} lost touch with another as the job started: that one has died, cannot be reached, or has "
                f"been silent for parallel.timeout={timeout_seconds:g} seconds. Run the same command again.\n"
                f"{error.__cause__ or error}"
            ) from error
        raise


def _meet(rank: int, size: int, timeout: timedelta, scratch: str) -> None:
    """Initialises the process group. A job of one rank uses a file, so it needs no port and many can run at once."""
    try:
        deepspeed.init_distributed(
            auto_mpi_discovery=False,
            timeout=timeout,
            init_method=f"file://{scratch}/job" if size == 1 else None,
            rank=rank,
            world_size=size,
        )
    except (dist.DistNetworkError, dist.DistStoreError) as error:
        raise UserError(
            f"Rank {rank} could not meet the others. Check that all have started, that they can reach MASTER_ADDR, "
            f"and that MASTER_PORT is free.\n{error}"
        ) from error


@contextmanager
def joined_job(timeout_seconds: float) -> Iterator[Job]:
    """Joins the job for the duration of the block.

    It also turns a lost rank, or a GPU out of memory, into a message with a remedy.
    """
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)  # in DeepSpeed
    device = local_device()
    timeout = timedelta(seconds=timeout_seconds)
    size = int(os.environ.get("WORLD_SIZE", 1))
    if size == 1:
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    rank = int(os.environ["RANK"])
    if device.type == "cpu":
        internals.skip_compiled_extensions()
        internals.count_cpus_once()
    triton_cache = _private_triton_cache() if size > 1 else nullcontext()
    with tempfile.TemporaryDirectory() as scratch, triton_cache:
        with _explained_failures(rank, timeout_seconds):
            _meet(rank, size, timeout, scratch)
            ranks = Ranks.connect(timeout)
            hosts, have_bf16 = ranks.each(Host.here), all(ranks.each(has_bf16_matmul))
            watchdog = Watchdog(ranks, hosts, timeout_seconds)
            job = Job(ranks, device, timeout, *_count_local_ranks(ranks), have_bf16, hosts, watchdog)
            _share_cores(job)
            with watchdog.watching(), job.naming_lost_ranks():
                yield job
        dist.destroy_process_group()  # not after an error, when it could wait for ranks that are gone
