"""Which parallel layouts a job can have, and which it should."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

import psutil
import torch

from megaplato.config import GB, Config
from megaplato.errors import UserError
from megaplato.model.spec import ModelSpec
from megaplato.objectives import objective_of
from megaplato.parallel.grid import ParallelLayout
from megaplato.planner.memory import estimate_memory

if TYPE_CHECKING:  # `megaplato plan` does not import DeepSpeed
    from megaplato.engine.job import Job

log = logging.getLogger(__name__)

# The estimate is good to a quarter, so only a layout that is further over the limit is refused.
_DOUBT = 1.25


def layouts(spec: ModelSpec, ranks: int, per_node: int, zero: int, chunks: int) -> list[ParallelLayout]:
    """All that can work, best first: splitting a model costs speed, and splitting its layers costs most."""
    found = []
    for tp, pp in product(range(1, spec.heads + 1), range(1, spec.layers // chunks + 1)):
        splits_layers_evenly = spec.heads % tp == 0 and spec.ffn % tp == 0
        stays_in_a_node = min(ranks, per_node) % tp == 0
        if splits_layers_evenly and stays_in_a_node and ranks % (tp * pp) == 0:
            found.append(ParallelLayout(tp, pp, ranks // (tp * pp), zero, chunks if pp > 1 else 1))
    return sorted(found, key=lambda layout: (layout.tp * layout.pp, layout.tp))


def choose_layout(config: Config, spec: ModelSpec, job: "Job", dtype: torch.dtype) -> ParallelLayout:
    """The configured layout or, where parallel.tp or parallel.pp is null, the best that fits."""
    available = _memory_per_rank(job.device, job.on_host)
    needs = {}
    for layout in _allowed(config, spec, job.ranks.size, job.per_node):
        needs[layout] = estimate_memory(config, spec, layout, job.device.type, dtype).total
        if needs[layout] <= available:
            return layout
    layout = min(needs, key=needs.__getitem__)
    parameters = objective_of(spec).parameter_count()
    shortage = (
        f"{parameters:,} parameters at {layout} need about {needs[layout] / GB:,.1f} GB on each rank, "
        f"and a rank here has {available / GB:,.1f} GB."
    )
    if needs[layout] > _DOUBT * available:
        raise UserError(
            f"{shortage} {_enough_gpus(config, spec)}Use more ranks, a smaller model (such as model=tiny), "
            f"{ways_to_save_memory(config)}. `megaplato plan` compares layouts."
        )
    log.warning("%s The run may not fit.", shortage)
    return layout


def ways_to_save_memory(config: Config) -> str:
    fewer_tokens = "or fewer train.micro_tokens"
    return fewer_tokens if config.train.recompute else f"train.recompute=true, {fewer_tokens}"


def _allowed(config: Config, spec: ModelSpec, ranks: int, per_node: int) -> Iterator[ParallelLayout]:
    wanted = config.parallel
    tp, pp = wanted.tp or 1, wanted.pp or 1
    if ranks % (tp * pp):
        raise UserError(
            f"parallel.tp={tp} x parallel.pp={pp} needs a multiple of {tp * pp} ranks, and this job has {ranks}. "
            f"Start it with `deepspeed --num_gpus {tp * pp} launchers/pretrain.py ...`, on CPUs too."
        )
    if min(ranks, per_node) % tp:
        raise UserError(
            f"parallel.tp={tp} must divide the {per_node} consecutive rank(s) of a node, to stay inside one."
        )
    for layout in layouts(spec, ranks, per_node, wanted.zero, wanted.chunks):
        if wanted.tp in (None, layout.tp) and wanted.pp in (None, layout.pp):
            yield layout


def _enough_gpus(config: Config, spec: ModelSpec) -> str:
    for gpus in (2**power for power in range(13)):
        if estimate_memory(config, spec, ParallelLayout(dp=gpus), "cuda", torch.bfloat16).total <= 80 * GB:
            return f"It would fit on {gpus} GPU(s) of 80 GB. "
    return ""


def _memory_per_rank(device: torch.device, on_host: int) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # a container's limit, if there is one
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total / on_host
