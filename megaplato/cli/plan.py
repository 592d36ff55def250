import json
from typing import Annotated

from typer import Argument, Option


def plan(
    gpus: Annotated[int, Option(min=1, help="GPUs in all.")],
    gpu_memory: Annotated[float, Option(min=0, metavar="GB", help="The memory of each.")],
    overrides: Annotated[list[str] | None, Argument(help="As for train.")] = None,
    gpus_per_node: Annotated[int, Option(min=1, help="Tensor parallelism stays inside a node.")] = 8,
    vocab_size: Annotated[int | None, Option(min=1, help="Default: the corpus's if there is one, else 8001.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Count a model's parameters, and find the layouts that fit."""
    from megaplato.planner.plan import describe, largest_phase, make_plan
    from megaplato.training.compose import compose_runs

    runs = compose_runs(overrides or [])
    config = largest_phase(runs.phases) if runs.phases else runs.whole
    found = make_plan(config, vocab_size, gpus, gpus_per_node, gpu_memory)
    print(json.dumps(found, indent=1) if as_json else describe(found, config))
