import json
from typing import Annotated

from typer import Argument, Option

from megaplato.terminal import console


def plan(
    gpus: Annotated[int, Option(min=1, help="GPUs in all.")],
    gpu_memory: Annotated[float, Option(min=0, metavar="GB", help="The memory of each.")],
    overrides: Annotated[list[str] | None, Argument(help="As for train.")] = None,
    gpus_per_node: Annotated[int, Option(min=1, help="Tensor parallelism stays inside a node.")] = 8,
    vocab_size: Annotated[int | None, Option(min=1, help="Default: the corpus's if there is one, else 8001.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Count a model's parameters, and find the layouts that fit."""
    from megaplato.data.mixture import stored_folders
    from megaplato.planner.plan import describe, make_plan
    from megaplato.text.tokenizers import load_tokenizer
    from megaplato.text.tokenizers.lossless import DEFAULT_SIZE
    from megaplato.training.phases import runs_of

    config, stages = runs_of(overrides or [])
    if stages:
        name, config = max(stages.items(), key=lambda stage: stage[1].objective.laps)
        console.print(f"Planning the stage that needs most memory: {name}.")
    if vocab_size is None:
        corpora = stored_folders(config.data.path)
        vocab_size = load_tokenizer(corpora[0]).size if corpora else DEFAULT_SIZE
    found = make_plan(config, vocab_size, gpus, gpus_per_node, gpu_memory)
    print(json.dumps(found, indent=1) if as_json else describe(found, config))
