"""What `megaplato plan` reports: a model's size, and its memory in each layout on a given cluster."""

import logging
from dataclasses import asdict
from typing import Any

import torch

from megaplato.config import GB, Config
from megaplato.data.mixture import stored_folders
from megaplato.model.spec import ModelSpec
from megaplato.model.weights import DTYPES
from megaplato.objectives import objective_class, objective_of
from megaplato.planner.layouts import layouts, ways_to_save_memory
from megaplato.planner.memory import estimate_memory
from megaplato.text.tokenizers import load_tokenizer
from megaplato.text.tokenizers.lossless import DEFAULT_SIZE

log = logging.getLogger(__name__)

_PARTS = ("state", "activations", "buffers", "runtime")


def largest_phase(phases: dict[str, Config]) -> Config:
    name = max(phases, key=lambda name: objective_class(phases[name].objective.name).passes)
    log.info("Planning the phase that needs most memory: %s.", name)
    return phases[name]


def make_plan(config: Config, vocab_size: int | None, gpus: int, per_node: int, gpu_memory: float) -> dict[str, Any]:
    """What `plan --json` prints. With no `vocab_size`, the corpus's counts if there is one."""
    if vocab_size is None:
        corpora = stored_folders(config.data.path)
        vocab_size = load_tokenizer(corpora[0]).size if corpora else DEFAULT_SIZE
    spec = ModelSpec.of(config.model, config.data.sample_layout, vocab_size, config.objective)
    dtype = DTYPES.get(config.train.precision, torch.bfloat16)
    rows = []
    for zero in sorted((3, 1), key=lambda zero: zero != config.parallel.zero):
        for layout in layouts(spec, gpus, per_node, zero, config.parallel.chunks):
            memory = estimate_memory(config, spec, layout, "cuda", dtype)
            parts = {f"{part}_gb": round(getattr(memory, part) / GB, 2) for part in _PARTS}
            fits = memory.total <= gpu_memory * GB
            rows.append({**asdict(layout), "memory_gb": round(memory.total / GB, 2), **parts, "fits": fits})
    recommended = next((row for row in rows if row["fits"]), None)
    return {
        "parameters": objective_of(spec).parameter_count(),
        "vocab_size": vocab_size,
        "recommended": recommended,
        "layouts": rows,
    }


def describe(plan: dict[str, Any], config: Config) -> str:
    lines = [
        f"{plan['parameters']:,} parameters, with a vocabulary of {plan['vocab_size']:,}. GB on the fullest rank:",
        "",
        "  tp   pp     dp  zero" + "".join(f"{part:>13}" for part in (*_PARTS, "total")),
    ]
    for row in plan["layouts"]:
        sizes = "".join(f"{row[f'{part}_gb']:13.1f}" for part in (*_PARTS, "memory"))
        verdict = "  fits" if row["fits"] else ""
        lines.append(f"{row['tp']:4}{row['pp']:5}{row['dp']:7}{row['zero']:6}{sizes}{verdict}")
    return "\n".join([*lines, "", *_advice(plan["recommended"], plan["layouts"], config)])


def _advice(best: dict[str, Any] | None, rows: list[dict[str, Any]], config: Config) -> list[str]:
    def overrides(row: dict[str, Any]) -> str:
        return " ".join(f"parallel.{key}={row[key]}" for key in ("tp", "pp", "zero"))

    if best is None:
        return [f"No layout fits. Use more GPUs, {ways_to_save_memory(config)}."]
    advice = [f"Recommended: {overrides(best)}"]
    tp, pp = config.parallel.tp, config.parallel.pp
    if tp not in (None, best["tp"]) or pp not in (None, best["pp"]):
        advice.append(f"Without those overrides, this config trains with parallel.tp={tp} parallel.pp={pp}.")
    lighter = next((row for row in rows if row["fits"] and row["zero"] == 1), None)
    if best["zero"] == 3 and best["dp"] > 1 and lighter:
        advice.append(
            f"Worth timing too: {overrides(lighter)}. ZeRO-1 talks to other replicas once a step and ZeRO-3 for every "
            "micro-batch, which costs most under a pipeline or on a slow network."
        )
    return advice
