from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from megaplato.cli.groups import named_values
from megaplato.terminal import console, printable

if TYPE_CHECKING:
    from megaplato.model.weights import StoredModel

app = typer.Typer(
    help="Make a model folder from another project's weights.", no_args_is_help=True, rich_markup_mode=None
)

Out = Annotated[Path, Option(metavar="MODEL", help="The model folder to write.")]
Template = Annotated[
    str | None,
    Option(metavar="NAME|FILE", help="A chat template in place of the model's own: chatml, plain or a .jinja file."),
]
System = Annotated[
    str | None,
    Option(
        metavar="TEXT",
        help="The system prompt of conversations that have none, which the model keeps. '' leaves it to the chat "
        "template. Default: the starting model's, or 'You are NAME.' if all replies are one person's.",
    ),
]


@app.command()
def knover(
    folder: Annotated[Path, Argument(metavar="DIR", help="The checkpoint, which has a file for each tensor.")],
    config: Annotated[Path, Option(metavar="JSON", help="Knover's config, such as 24L.json.")],
    spm: Annotated[Path, Option(metavar="FILE", help="spm.model")],
    vocab: Annotated[Path, Option(metavar="FILE", help="vocab.txt")],
    out: Out,
    preset: Annotated[str | None, Option(help="plato2, plato2-32l or plato-xl. Default: by the model.")] = None,
    option: Annotated[list[str] | None, Option(metavar="NAME=VALUE", help="One of Knover's run options.")] = None,
) -> None:
    """Import a PLATO-2 or PLATO-XL checkpoint of Knover's."""
    from megaplato.interop.knover import open_knover

    given = dict(named_values("--option", option))
    _write(open_knover(folder, config, spm, vocab, given, preset), out)


@app.command()
def hf(
    name: Annotated[str, Argument(metavar="NAME", help="A model or PEFT's adapter: a hub name, or a folder.")],
    out: Out,
    evaluator: Annotated[bool, Option("--evaluator", help="Keep BERT's next-sentence head, to rank replies.")] = False,
    style: Annotated[
        str | None, Option(help="thread, in a chat template, or plato2. Default: plato2 for BERT and GPT-2.")
    ] = None,
    template: Template = None,
) -> None:
    """Import any causal model that transformers has, a LoRA adapter on one, or BERT, to start training from."""
    from megaplato.folders import expand_home
    from megaplato.interop.hugging_face import open_hugging_face

    _write(open_hugging_face(expand_home(name), evaluator, [style] if style else [], template), out)


def _write(model: "StoredModel", out: Path) -> None:
    from megaplato.objectives import objective_of
    from megaplato.storage.model_folder import check_unedited, write_model

    out = out.expanduser()
    check_unedited(out, model)
    write_model(model, out)
    spec, layout = model.spec, model.spec.sample_layout
    parameters = objective_of(spec).parameter_count()
    form = f"{layout.position_style} positions and {layout.max_context} + {layout.max_response} tokens"
    if spec.style.is_templated:
        form = f"a chat template and a context of {layout.longest:,} tokens"
    kind = f"a {spec.objective.name} model of {parameters:,} parameters"
    if model.base:
        kind = f"an adapter of rank {spec.lora.rank} on {model.base.place}, which is not copied and must stay available"
    console.print(printable(f"Wrote {out}: {kind}, with {form}."))
    if spec.wrapped:
        console.print("It runs in transformers' own layers, which do not support parallel.tp or parallel.pp.")
