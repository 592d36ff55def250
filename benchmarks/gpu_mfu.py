"""Measures PLATO-XL's MFU on one GPU, against a rehearsal's estimate of the same step. gpu.py runs it.

No card holds all 72 layers with their optimiser state, so both figures are for as many layers as this one holds.
"""

import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from scale import planned
from stepping import StepSetup

from megaplato.config import GB
from megaplato.engine.hardware import peak_memory
from megaplato.engine.job import joined_job
from megaplato.ingest.chitchat import read_chitchat
from megaplato.ingest.preparing.prepare import prepare
from megaplato.planner.gpus import GPUS, known_gpu
from megaplato.tracking.speed import named_peak, peak_flops
from megaplato.training.compose import compose_runs

WARM_UP, STEPS = 2, 5
GB_PER_LAYER = 4.8  # Its state and activations take about 3.3. The rest is left for the runtime and the update.
# A micro-batch is about what the planner chooses for the whole model on H100s.
KEYS = ["train.batch_tokens=65536", "train.micro_tokens=4096"]
TINY = ["model.layers=2", "model.hidden=64", "model.heads=2", "model.ffn=128"]
TINY += ["train.batch_tokens=1024", "train.micro_tokens=1024"]


def print_row(name: str, seconds: float, tokens: float, mfu: float, peak_gb: float) -> None:
    print(f"  {name:12}{seconds:9.3f}{tokens / seconds:11,.0f}{mfu:8.1%}{peak_gb:9.1f}")


def compare_mfu(is_tiny: bool) -> None:
    with tempfile.TemporaryDirectory() as scratch, joined_job(600) as job:
        corpus = Path(scratch, "corpus")
        prepare({"train": islice(read_chitchat(), 2000 if is_tiny else 30_000)}, corpus, 1001 if is_tiny else None)
        keys = ["+experiment=plato_xl", "train.recompute=false", f"data.path={corpus}"]
        if is_tiny:
            keys += TINY
        else:
            layers = max(1, int(torch.cuda.get_device_properties(job.device).total_memory / GB / GB_PER_LAYER))
            keys += [f"model.layers={layers}", *KEYS]
        setup = StepSetup(compose_runs(keys).whole, job)

        name = torch.cuda.get_device_name() if job.device.type == "cuda" else "CPU"
        card = known_gpu(name)
        peak = named_peak(name) or (card.peak if card else peak_flops(job.device, setup.dtype))
        card = card or GPUS["H100"]

        steps = setup.engine_steps()
        list(islice(steps, WARM_UP))
        started = time.perf_counter()
        tokens, flops = np.mean(list(islice(steps, STEPS)), axis=0)  # a step ends by reading its loss, which syncs
        seconds = (time.perf_counter() - started) / STEPS

        model = setup.config.model
        print(f"PLATO-XL with {model.layers} layers of width {model.hidden}, on the built-in chats")
        print(f"  {'':12}{'s a step':>9}{'tokens/s':>11}{'MFU':>8}{'peak GB':>9}")
        print_row("measured", seconds, tokens, flops / seconds / peak, peak_memory(job.device) / GB)
        found = planned(*keys, "--gpus=1", f"--gpu={card.name}")["rehearsal"]
        print_row("estimated", found["step_seconds"], found["tokens"], found["mfu"], found["peak_memory_gb"])
        print(f"Measured on the {name}, against {peak / 1e12:.3g} TFLOP/s, with the memory that torch has reserved.")
        print(f"Estimated for the {card.name}, against {card.peak / 1e12:.3g} TFLOP/s, with the memory of tensors.")
