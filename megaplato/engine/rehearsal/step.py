"""Sets the engine up as rank 0 of an imaginary job, and records one training step."""

import gc
import math
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from itertools import islice
from typing import Any

import torch

from megaplato.config import Config
from megaplato.data.mixture import Mixture
from megaplato.engine.engine import Engine
from megaplato.engine.rehearsal.events import Recording
from megaplato.engine.rehearsal.mocks import join_fake_job
from megaplato.engine.rehearsal.recorder import Recorder
from megaplato.engine.rounds import training_loader
from megaplato.model.dropout import Dropout
from megaplato.model.spec import ModelSpec
from megaplato.objectives import objective_of
from megaplato.objectives.objective import Backends, MicroBatch
from megaplato.parallel.grid import Grid, ParallelLayout
from megaplato_kernels.attention.fused import head_sizes


class _WatchedEngine(Engine):
    """Extends the engine to note which of the recorder's events belong to a step's micro-batches."""

    recorder: Recorder
    micro_batches: slice

    def _run_micro_batches(self, micros: Sequence[MicroBatch]) -> None:
        start = len(self.recorder.events)
        super()._run_micro_batches(micros)
        self.micro_batches = slice(start, len(self.recorder.events))


def record_step(
    config: Config, spec: ModelSpec, layout: ParallelLayout, dtype: torch.dtype, corpus: Mixture, per_node: int
) -> Recording:
    """Records one training step. The process is then unfit for anything else that uses DeepSpeed."""
    recorder = Recorder()
    axes: dict[Any, str] = {None: "world"}
    join_fake_job(recorder, layout.tp * layout.pp * layout.dp, per_node, lambda group: axes.get(group, "world"))
    grid = Grid(layout, torch.device("meta"), timedelta(seconds=config.parallel.timeout))
    axes |= grid.axes()
    is_fused = spec.head_size in head_sizes(dtype)
    objective = objective_of(spec, Backends("fused" if is_fused else "batched", "fused", "fused"))
    loader = training_loader(config, corpus, objective, grid)
    step = next(loader.steps(0, None))
    short = replace(step, batches=dict(islice(step.batches.items(), loader.share.multiple)))
    should_skip = (lambda *_: False) if config.spikes.skip else None
    settings = config.train.lr, Dropout(config.model.dropout), should_skip

    with recorder:
        engine = _WatchedEngine(config, objective, grid, dtype, apex=None)
        engine.recorder = recorder
        engine.train(short, *settings)  # from which DeepSpeed learns what to prefetch
        recorder.restart()
        with recorder.counting_calls():
            engine.train(short, *settings)
        counted_calls = recorder.events
        gc.collect()
        recorder.restart()
        engine.train(step, *settings)

    boxes = [placement.size for tensors in engine.model.placements().values() for placement in tensors.values()]
    return Recording(
        events=recorder.events,
        micro_batches=engine.micro_batches,
        micro_batch_count=len(step.batches),
        tokens=step.tokens,
        flops=engine.flops(step),
        parameters=sum(map(math.prod, boxes)),
        peak_bytes=recorder.peak_bytes,
        counted_calls=counted_calls,
    )
