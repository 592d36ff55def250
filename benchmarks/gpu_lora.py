"""A LoRA step of a random model of Llama 3.1 8B's shape, beside transformers with PEFT. gpu.py runs it.

Both sides take the same sequences, which have one length, so nothing is padded and no row is shared. Half of the
tokens are learnt. A step includes the clipping and AdamW's update.
"""

import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from megaplato.config import GB, Config, LoraConfig, ModelConfig, RopeConfig, SampleLayout
from megaplato.data.batch import Batch, Pass
from megaplato.data.loader import Step
from megaplato.data.threads.excerpts import Excerpt
from megaplato.engine.engine import Engine
from megaplato.engine.job import Job
from megaplato.model.dropout import NO_DROPOUT
from megaplato.model.spec import ModelSpec
from megaplato.model.wrapped.adapters import fresh_adapter
from megaplato.model.wrapped.quantising import has_bitsandbytes
from megaplato.model.wrapped.skeleton import config_of
from megaplato.model.wrapped.trial import run_trial
from megaplato.objectives import objective_of
from megaplato.objectives.objective import Backends
from megaplato.parallel.grid import Grid, ParallelLayout
from megaplato_kernels.bow.bags import Bags

LLAMA_8B = ModelConfig(
    layers=32, hidden=4096, heads=32, kv_heads=8, ffn=14336, positions=8192, architecture="llama", tied_head=False,
    rope=RopeConfig(theta=500_000.0),
)  # fmt: skip
VOCABULARY, LENGTH, SEQUENCES, ROUNDS, RATE = 128_256, 512, (2, 8), 5, 1e-4
TakeStep = Callable[[Tensor], object]  # from the tokens, [sequences, LENGTH + 1]


def our_step(spec: ModelSpec, job: Job, dtype: torch.dtype) -> TakeStep:
    shapes = spec.anatomy.shapes

    def base(name: str) -> Tensor:
        tensor = torch.ones(shapes[name], dtype=dtype, device=job.device)
        generator = torch.Generator(job.device).manual_seed(list(shapes).index(name))
        return tensor.normal_(std=0.02, generator=generator) if tensor.ndim > 1 else tensor

    spec = run_trial(spec, base, job.device).spec
    assert spec.wrapped and spec.wrapped.takes_trees
    layout = ParallelLayout(tp=1, pp=1, dp=1, shard=1, zero=3, chunks=1, held=True, micro_tokens=0, recomputed=0)
    objective = objective_of(spec, Backends())
    engine = Engine(Config(), objective, Grid(layout, job.device, job.timeout), dtype, None, base)
    engine.set_weights(fresh_adapter(objective.parameter_shapes(), 0))

    def step(tokens: Tensor) -> object:
        rows, unused = np.arange(LENGTH), np.zeros(LENGTH, np.int64)
        excerpts = [
            Excerpt(np.stack([ids[:-1], unused, rows, unused, unused]), unused + LENGTH, rows[::2], ids[1::2].tolist())
            for ids in tokens.numpy()
        ]
        batch = Batch((Pass.of_excerpts(excerpts),), Bags.of([each.targets for each in excerpts]))
        return engine.train(Step({0: batch}, 0, 0, 0), RATE, NO_DROPOUT)

    return step


def their_step(spec: ModelSpec, job: Job, dtype: torch.dtype) -> TakeStep:
    """With SDPA, adapters in the base's precision, which is their fastest, and logits for the learnt tokens only."""
    import peft
    from transformers import AutoModelForCausalLM

    assert spec.wrapped and spec.lora.rank and spec.lora.alpha
    with job.device:
        model = AutoModelForCausalLM.from_config(config_of(spec.wrapped.config), dtype=dtype)
        config = peft.LoraConfig(r=spec.lora.rank, lora_alpha=spec.lora.alpha, target_modules="all-linear")
        model = peft.get_peft_model(model, config, autocast_adapter_dtype=False).train()
    trained = [each for each in model.parameters() if each.requires_grad]
    adam = torch.optim.AdamW(trained, RATE, fused=True)

    def step(tokens: Tensor) -> object:
        tokens, learnt = tokens.to(job.device), torch.arange(0, LENGTH, 2, device=job.device)
        logits = model(tokens[:, :-1], use_cache=False, logits_to_keep=learnt).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1::2].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        adam.step()
        adam.zero_grad()
        return loss.item()

    return step


def measure(name: str, set_up: Callable[[], TakeStep], vocabulary: int) -> None:
    gc.collect()
    before = torch.cuda.memory_allocated()
    step, figures = set_up(), ""
    for sequences in SEQUENCES:
        torch.cuda.reset_peak_memory_stats()
        seconds = []
        for _ in range(2 + ROUNDS):
            tokens, started = torch.randint(vocabulary, (sequences, LENGTH + 1)), time.perf_counter()
            step(tokens)  # which ends by reading its loss, and so waits
            seconds.append(time.perf_counter() - started)
        peak = (torch.cuda.max_memory_allocated() - before) / GB
        figures += f"{1000 * statistics.median(seconds[2:]):9.0f} ms{peak:6.1f} GB"
    print(f"  {name:32}{figures}", flush=True)


def lora_steps(job: Job, dtype: torch.dtype, size: ModelConfig = LLAMA_8B, vocabulary: int = VOCABULARY) -> None:
    layout = SampleLayout(style="thread", labels="roles")
    spec = ModelSpec.of(size, layout, vocabulary, Config().objective).with_lora(LoraConfig(rank=16))
    print(f"\n{'A LoRA step of Llama 3.1 8B':34}" + "".join(f"{each * LENGTH:14,} tokens" for each in SEQUENCES))
    measure("transformers and PEFT", lambda: their_step(spec, job, dtype), vocabulary)
    measure("megaplato", lambda: our_step(spec, job, dtype), vocabulary)
    if has_bitsandbytes():
        quantised = replace(spec, lora=replace(spec.lora, base="nf4"))
        measure("megaplato, on a base in 4 bits", lambda: our_step(quantised, job, dtype), vocabulary)
