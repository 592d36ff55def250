import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from megaplato.errors import UserError


def plan(
    overrides: Annotated[
        list[str] | None, Argument(help="Config overrides, as for train or, with --from, for finetune.")
    ] = None,
    gpus: Annotated[
        int | None, Option(min=1, max=2**20, help="The total number of GPUs. With --from, the default is 1.")
    ] = None,
    source: Annotated[
        str | None, Option("--from", metavar="MODEL", help="Plan a fine-tune of this model, from its config alone.")
    ] = None,
    config_dir: Annotated[
        Path | None, Option("--config-dir", "-cd", metavar="DIR", help="A folder of your own configs, as for train.")
    ] = None,
    gpu: Annotated[str, Option(metavar="NAME", help="The card, such as H100, A100, L4, T4, 3090 or 4090.")] = "H100",
    gpu_memory: Annotated[
        float | None, Option(min=0, metavar="GB", help="The memory of each GPU. Default: the card's.")
    ] = None,
    gpus_per_node: Annotated[int, Option(min=1, help="The number of GPUs that share a fast link.")] = 8,
    vocab_size: Annotated[
        int | None, Option(min=1, help="The vocabulary size. Default: the corpus's or init.path's, else 8001.")
    ] = None,
    everything: Annotated[bool, Option("--all", help="Show every layout, and not only the best few.")] = False,
    rehearse: Annotated[
        bool, Option("--rehearse", help="Dry-run one rank's step without a GPU, and count what it does.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Find the fastest layout that fits, and estimate its time. Or compare the ways to fine-tune a model."""
    from megaplato.planner import rehearsal
    from megaplato.planner.describing import describe
    from megaplato.planner.gpus import gpu_named
    from megaplato.planner.plan import largest_phase, make_plan, planner_for, planner_on
    from megaplato.training.compose import compose_runs
    from megaplato.training.overrides import parse_command_line

    card = gpu_named(gpu)
    if gpu_memory is not None:
        card = replace(card, memory_gb=gpu_memory)
    if source is not None:
        from megaplato.training.finetuning.comparing import compare_methods, describe_methods
        from megaplato.training.finetuning.method import Methods

        given = parse_command_line(overrides or [])
        if config_dir or vocab_size or everything or rehearse or given.keys() & {"experiment", "model", "init.path"}:
            raise UserError(
                "--from cannot go with +experiment, model, init.path, -cd, --vocab-size, --all or --rehearse."
            )
        on_cards = partial(planner_on, gpus=gpus or 1, gpu=card, per_node=gpus_per_node)
        found = compare_methods(source, Methods(source, given, on_cards))
        print(json.dumps(found, indent=1) if as_json else describe_methods(found))
        return
    if gpus is None:
        raise UserError("Give --gpus N, or --from MODEL to plan a fine-tune.")
    runs = compose_runs(overrides or [], config_dir)
    config = largest_phase(runs.phases) if runs.phases else runs.whole
    planner = planner_for(config, vocab_size, gpus, card, gpus_per_node)
    found = make_plan(planner, gpus_per_node)
    if rehearse:
        found["rehearsal"] = rehearsal.rehearse(planner.work, planner.configured().layout, planner.cluster)
    print(json.dumps(found, indent=1) if as_json else describe(found, config, everything=everything))
