import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def plan(
    gpus: Annotated[int, Option(min=1, max=2**20, help="GPUs in all.")],
    overrides: Annotated[list[str] | None, Argument(help="As for train.")] = None,
    config_dir: Annotated[Path | None, Option("--config-dir", "-cd", metavar="DIR", help="As for train.")] = None,
    gpu: Annotated[str, Option(metavar="NAME", help="The card: H100, H200, B200, A100 or L40S.")] = "H100",
    gpu_memory: Annotated[float | None, Option(min=0, metavar="GB", help="Of each. Default: the card's.")] = None,
    gpus_per_node: Annotated[int, Option(min=1, help="Those that share a fast link.")] = 8,
    vocab_size: Annotated[int | None, Option(min=1, help="Default: the corpus's or init.path's, else 8001.")] = None,
    everything: Annotated[bool, Option("--all", help="Show every layout, and not only the best few.")] = False,
    rehearse: Annotated[bool, Option("--rehearse", help="Run one rank of a step with no GPU, and count.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Find the fastest layout that fits, and estimate its time."""
    from megaplato.planner import rehearsal
    from megaplato.planner.describing import describe
    from megaplato.planner.gpus import gpu_named
    from megaplato.planner.plan import largest_phase, make_plan, planner_for
    from megaplato.training.compose import compose_runs

    card = gpu_named(gpu)
    if gpu_memory is not None:
        card = replace(card, memory_gb=gpu_memory)
    runs = compose_runs(overrides or [], config_dir)
    config = largest_phase(runs.phases) if runs.phases else runs.whole
    planner = planner_for(config, vocab_size, gpus, card, gpus_per_node)
    found = make_plan(planner, gpus_per_node)
    if rehearse:
        found["rehearsal"] = rehearsal.rehearse(planner.work, planner.configured().layout, planner.cluster)
    print(json.dumps(found, indent=1) if as_json else describe(found, config, everything=everything))
