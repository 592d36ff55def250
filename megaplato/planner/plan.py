"""Builds the report of `megaplato plan`: a model's size, and the memory and speed of its layouts on a given cluster."""

import logging
import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from megaplato.config import GB, Config, ParallelConfig
from megaplato.data.loader import Epoch, Loader, ReplicaShare
from megaplato.data.mixture import Mixture, stored_folders
from megaplato.errors import UserError
from megaplato.model.spec import ModelSpec
from megaplato.objectives import objective_class
from megaplato.planner.gpus import Gpu
from megaplato.planner.layouts import LayoutEstimate, Planner
from megaplato.planner.measuring import measure_samples
from megaplato.planner.speed import Cluster
from megaplato.planner.step_size import step_size_warnings
from megaplato.planner.workload import Workload
from megaplato.storage.locate import stored_spec
from megaplato.text.tokenizers import load_tokenizer
from megaplato.text.tokenizers.lossless import DEFAULT_SIZE
from megaplato_kernels.attention.fused import head_sizes

log = logging.getLogger(__name__)

Plan = dict[str, Any]  # what `plan --json` prints


def largest_phase(phases: dict[str, Config]) -> Config:
    name = max(phases, key=lambda name: objective_class(phases[name].objective.name).passes)
    log.info("Planning the phase that needs most memory: %s. The times are that phase's alone.", name)
    return phases[name]


def planner_for(config: Config, vocab_size: int | None, gpus: int, gpu: Gpu, per_node: int) -> Planner:
    """Returns a planner for a config. With no `vocab_size`, it takes the starting model's, or else the corpus's."""
    start = stored_spec(Path(config.init.path)) if config.init.path else None
    if vocab_size is None:
        corpora = stored_folders(config.data.path)
        vocab_size = start.vocab_size if start else load_tokenizer(corpora[0]).size if corpora else DEFAULT_SIZE
    spec = ModelSpec.of_run(config, start and replace(start, vocab_size=vocab_size), vocab_size)
    return planner_on(config, spec, gpus, gpu, per_node)


def planner_on(config: Config, spec: ModelSpec, gpus: int, gpu: Gpu, per_node: int) -> Planner:
    work = Workload(config, spec, gpu.dtype_for(config.train.precision), "cuda")
    # The consecutive ranks of a node, as a real job counts them if its last node is only partly used.
    consecutive = gpus if gpus <= per_node else math.gcd(gpus, per_node)
    return Planner(work, Cluster(gpu.computing_in(work.dtype), consecutive), gpus, gpu.memory_gb * GB)


def make_plan(planner: Planner, per_node: int) -> Plan:
    """Returns the plan. It tries every tp, pp, shard and ZeRO stage, whatever the config sets for those."""
    work, config = planner.work, planner.work.config
    own, other = (
        ParallelConfig(tp=None, pp=None, chunks=config.parallel.chunks, zero=zero)
        for zero in sorted((3, 1), key=lambda zero: zero != config.parallel.zero)
    )
    epoch = _epoch(work)  # first, since it sets `config.step_shape`
    found = planner.ranked([*planner.candidates(own), *planner.candidates(other)])
    rows = [_row(each, planner, epoch) for each in found]
    plan: Plan = {
        "parameters": work.objective.parameter_count(),
        "vocab_size": work.spec.vocab_size,
        "gpu": planner.cluster.gpu.name,
        "gpus": planner.ranks,
        "gpu_memory_gb": planner.cluster.gpu.memory_gb,
        "epoch": epoch and asdict(epoch),
        "warnings": list(step_size_warnings(config, epoch, planner.ranks)),
        "recommended": rows[0] if found[0].fits else None,
        "configured": None,
        "layouts": rows,
    }
    if not planner.cluster.gpu.has_bf16:
        plan["warnings"].append("This card has no fused attention. So a run needs more time than the table says.")
    elif work.spec.head_size not in (sizes := head_sizes(work.dtype)):
        rehearsing = "" if work.spec.wrapped else " --rehearse estimates how much."
        plan["warnings"].append(
            f"The fused attention takes heads of size {', '.join(map(str, sizes))}, and these have "
            f"{work.spec.head_size}. So a run needs more time than the table says.{rehearsing}"
        )
    try:
        plan["configured"] = _row(planner.configured(), planner, epoch)
    except UserError as error:
        plan["warnings"].append(f"As it stands, this config cannot run there: {error}")
    if not found[0].fits:
        plan["enough_gpus"] = planner.enough_ranks(replace(own, zero=3), per_node)
        plan["ways_to_save_memory"] = planner.ways_to_save_memory(replace(own, zero=3))
    return plan


def _epoch(work: Workload) -> Epoch | None:
    config = work.config
    if not stored_folders(config.data.path):
        return None
    sizes = config.train.batch_tokens, config.train.batch_tokens
    corpus = measure_samples(config, Mixture.open(config.data.path))
    loader = Loader(corpus, "train", config.data.sample_layout, config.seed, work.objective, *sizes, ReplicaShare())
    return loader.epoch() if loader.epoch_size else None


def _row(candidate: LayoutEstimate, planner: Planner, epoch: Epoch | None) -> dict[str, Any]:
    layout, memory, speed, fits = candidate
    hours = epoch and epoch.steps * speed.step_seconds / 3600
    return {
        **asdict(layout),
        "micro_batches": planner.work.micro_batches(layout),
        "memory_gb": round(memory.total / GB, 2),
        **{f"{part}_gb": round(size / GB, 2) for part, size in asdict(memory).items()},
        "fits": fits,
        "step_seconds": round(speed.step_seconds, 4),
        "mfu": round(speed.mfu, 4),
        "epoch_hours": hours and round(hours, 4),
        "epoch_gpu_hours": hours and round(hours * planner.ranks, 4),
    }
