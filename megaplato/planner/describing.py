"""Formats a plan as text."""

from collections.abc import Iterator
from typing import Any

from megaplato.config import GB, Config
from megaplato.data.loader import describe_samples
from megaplato.planner.layouts import USABLE
from megaplato.planner.plan import Plan

Row = dict[str, Any]

_SHOWN = 5
_GRID = ("tp", "pp", "shard", "zero")
# The table's headings, with the key and the format of each.
_COLUMNS = {
    "tp": ("tp", ""),
    "pp": ("pp", ""),
    "dp": ("dp", ""),
    "shard": ("shard", ""),
    "zero": ("zero", ""),
    "micro tokens": ("micro_tokens", ","),
    "recomputed": ("recomputed", ""),
    "state GB": ("state_gb", ".1f"),
    "total GB": ("memory_gb", ".1f"),
    "step s": ("step_seconds", ".3g"),
    "MFU": ("mfu", ".0%"),
}


def describe(plan: Plan, config: Config, *, everything: bool) -> str:
    rows = plan["layouts"] if everything else _distinct(plan["layouts"])[:_SHOWN]
    lines = [
        f"{plan['parameters']:,} parameters, with a vocabulary of {plan['vocab_size']:,}, on {plan['gpus']:,} x "
        f"{plan['gpu']} of {plan['gpu_memory_gb']:g} GB.",
        f"Memory, time and MFU are estimates. A layout fits if its fullest rank leaves {1 - USABLE:.0%} free.",
        "",
        *_table(rows),
    ]
    if len(rows) < len(plan["layouts"]):
        lines.append(f"--all shows all {len(plan['layouts'])} layouts.")
    lines += ["", *(_advice(plan, config) if plan["recommended"] else _shortage(plan)), *plan["warnings"]]
    if "rehearsal" in plan:
        lines += ["", *_rehearsal(plan["rehearsal"], plan["configured"])]
    return "\n".join(lines)


def _distinct(rows: list[Row]) -> list[Row]:
    """Drops duplicate layouts. If ZeRO-3 keeps the weights gathered for the whole step, it equals ZeRO-1."""
    found: dict[tuple[int, ...], Row] = {}
    for row in rows:
        found.setdefault(tuple(row[key] for key in ("tp", "pp", "shard", "held")), row)
    return list(found.values())


def aligned(lines: list[list[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for cells in lines:
        yield "".join(cell.rjust(width + 2) for cell, width in zip(cells, widths, strict=True)).rstrip()


def _table(rows: list[Row]) -> Iterator[str]:
    cells = [
        [*(format(row[key], form) for key, form in _COLUMNS.values()), "fits" if row["fits"] else ""] for row in rows
    ]
    return aligned([[*_COLUMNS, ""], *cells])


def _overrides(row: Row) -> str:
    return " ".join(f"parallel.{key}={row[key]}" for key in _GRID)


def _advice(plan: Plan, config: Config) -> Iterator[str]:
    best, configured, epoch = plan["recommended"], plan["configured"], plan["epoch"]
    no_chunks = " parallel.chunks=1" if best["chunks"] != config.parallel.chunks else ""
    yield f"Recommended: {_overrides(best)}{no_chunks}"
    tokens, seconds = config.input_tokens, best["step_seconds"]
    yield f"A step of {tokens:,} tokens takes an estimated {seconds:.3g} s, at {best['mfu']:.0%} MFU."
    if epoch:
        samples, steps = describe_samples(epoch["samples"], epoch["skipped"]), epoch["steps"]
        yield f"An epoch of {samples} is about {epoch['tokens']:,} tokens, in {steps:,} step(s)."
    else:
        steps = round(1e9 / tokens)
        yield f"There is no corpus at data.path to count an epoch in. A billion tokens would be {steps:,} step(s)."
    hours = steps * seconds / 3600
    yield f"That takes an estimated {_figure(hours)} hours, or {_figure(hours * plan['gpus'])} GPU-hours."
    if configured and _overrides(configured) != _overrides(best):
        outcome = f"an estimated {configured['mfu']:.0%} MFU" if configured["fits"] else "which does not fit"
        yield f"Without those overrides, this config trains with {_overrides(configured)}, {outcome}."


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.2g}"


def _shortage(plan: Plan) -> Iterator[str]:
    yield "No layout fits."
    if ways := plan["ways_to_save_memory"]:
        yield f"To make it fit, set {' '.join(ways)}."
    if plan["enough_gpus"]:
        yield f"As it is, it would fit on {plan['enough_gpus']:,} of these GPUs."
    else:
        yield "More of these GPUs would not help. Use larger ones, or a smaller model."


def _rehearsal(found: dict[str, Any], layout: Row) -> Iterator[str]:
    def listed(counts: dict[str, Any], form: str = ",") -> str:
        pairs = [(name.replace("_", " "), count) for name, count in counts.items() if count is not None]
        return (
            ", ".join(f"{name} {count:{form}}" for name, count in pairs)
            or "not counted, as that needs three layers with fused attention"
        )

    yield f"Rehearsal of rank 0 at {_overrides(layout)}, on samples from {found['corpus']}."
    yield f"Counted in a step of {found['tokens']:,} tokens:"
    yield f"  micro-batches  {found['micro_batches']}"
    yield f"  peak memory    {found['peak_memory_gb']:.1f} GB of tensors; CUDA, NCCL and fragmentation come on top"
    yield f"  operators      {listed(found['operators'])}"
    yield f"  a layer        {listed(found['a_layer'])}"
    yield f"  copies         {found['copied_bytes_a_parameter']:g} bytes a parameter a micro-batch"
    yield f"  syncs          {listed(found['syncs'])}"
    yield f"  between nodes  {found['between_nodes_gb']:.3g} GB"
    if found["collectives"]:
        rows = [
            [
                "replicas" if each["group"] == "copies" else each["group"],  # the ranks that hold the same shard
                each["kind"],
                *(f"{each[key]:,}" for key in ("ranks", "in_node", "count")),
                f"{each['bytes'] / GB:,.3f}",
            ]
            for each in found["collectives"]
        ]
        yield from ["", *aligned([["group", "collective", "ranks", "in the node", "count", "GB"], *rows]), ""]
    yield f"Estimated from those: {found['step_seconds']:.3g} s a step, at {found['mfu']:.1%} MFU."
    yield f"  seconds, which overlap: {listed(found['seconds'], '.3g')}"
