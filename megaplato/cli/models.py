"""Commands that run a model over files, and `export`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from megaplato.cli.decoding import Device, Dtype, Model, inference_options
from megaplato.cli.groups import print_json, print_line, with_options
from megaplato.cli.importing import System, Template
from megaplato.cli.reading import Paths, reading_options
from megaplato.errors import UserError
from megaplato.inference.settings import InferenceSettings
from megaplato.ingest.options import ReadOptions
from megaplato.permissions import bits_denied_by_files, withholding
from megaplato.terminal import console, printable


@with_options(reading=reading_options)
def inspect(
    model: Annotated[str, Argument(metavar="MODEL", help="Any model that finetune accepts as --from.")],
    files: Paths,
    reading: ReadOptions,
    limit: Annotated[int, Option(min=1, metavar="N", help="Show the first N replies.")] = 3,
    template: Template = None,
    system: System = None,
    whole: Annotated[bool, Option("--whole", help="In a chat template, show long contexts in full.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print a JSON line for each reply, with every token.")] = False,
) -> None:
    """Show the tokens that finetune would train on for replies in dialogue files, what is cut, and the loss mask."""
    from megaplato.data.mixture import stored_folders
    from megaplato.evaluation.dialogues import read_entries
    from megaplato.evaluation.inspecting import Inspection, describe, records
    from megaplato.training.finetuning.preview import open_start, preview

    start = open_start(model, template)
    if stored_folders([*map(str, files)]):
        if system is not None:
            raise UserError("--system goes with dialogue files, as in finetune, and not with a corpus.")
        inspection = Inspection.of(start, read_entries(files, reading, start), limit)
    else:
        inspection = preview(start, files, reading, limit, system)
    if as_json:
        for record in records(inspection):
            print_json(record)
    else:
        print_line(describe(inspection, is_whole=whole))


@with_options(reading=reading_options)
def score(model: Model, files: Paths, reading: ReadOptions, device: Device = None, dtype: Dtype = None) -> None:
    """Print a JSON line for each reply in dialogue files, with the model's scores for it."""
    from megaplato.evaluation.dialogues import read_entries
    from megaplato.evaluation.records import scored
    from megaplato.storage.locate import open_model

    stored = open_model(model)
    for record in scored(stored, read_entries(files, reading, stored, with_users=True), device, dtype):
        print_json(record)


@with_options(inference=inference_options, reading=reading_options)
def generate(
    model: Model,
    files: Paths,
    inference: InferenceSettings,
    reading: ReadOptions,
    answers_last: Annotated[bool, Option("--next", help="Answer each dialogue's last message instead.")] = False,
) -> None:
    """Print a JSON line for each context in dialogue files, with the model's reply in place of the file's."""
    from megaplato.evaluation.dialogues import read_entries
    from megaplato.evaluation.records import generated
    from megaplato.storage.locate import open_model

    stored = open_model(model)
    entries = read_entries(files, replace(reading, needs_replies=False), stored)
    for record in generated(stored, inference.responder(stored), entries, answers_last):
        print_json(record)


@with_options(inference=inference_options, reading=reading_options)
def evaluate(
    model: Annotated[Path, Argument(metavar="MODEL", help="Any model that finetune accepts as --from.")],
    files: Paths,
    inference: InferenceSettings,
    reading: ReadOptions,
    against: Annotated[
        Path | None, Option(metavar="MODEL", help="Compare with this model, such as the one that it started from.")
    ] = None,
    limit: Annotated[int | None, Option(min=1, metavar="N", help="Measure a fixed random N of the samples.")] = None,
    stop_words: Annotated[
        Path | None, Option(metavar="FILE", help="Stop words for knowledge F1, one on each line.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Measure a model, or compare two, on dialogue files or on a corpus's test split."""
    from megaplato.evaluation.against import compare_models
    from megaplato.evaluation.dialogues import read_entries
    from megaplato.evaluation.measures import describe, measure
    from megaplato.training.finetuning.importing import open_any

    if against and stop_words:
        raise UserError("--stop-words is for knowledge F1, which --against does not measure. Leave one of them out.")
    stored = open_any(model)
    if against:
        found, text = compare_models(open_any(against), stored, files, reading, inference, limit)
    else:
        found = measure(stored, read_entries(files, reading, stored), inference, limit, stop_words)
        text = describe(found)
    print_line(json.dumps(found, indent=1, ensure_ascii=False) if as_json else text)


def export(
    model: Annotated[Path, Argument(metavar="MODEL", help="A run folder, a checkpoint or a model folder.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder to write.")],
    best: Annotated[
        bool, Option("--best", help="Export the run's checkpoint with the lowest validation loss.")
    ] = False,
    format_: Annotated[
        Literal["megaplato", "hf", "gguf", "peft"],
        Option("--format", help="gguf is for Ollama and llama.cpp, hf for transformers, and peft an adapter alone."),
    ] = "megaplato",
    dtype: Annotated[
        str | None,
        Option(help="fp32, bf16 or fp16; for gguf, also q8_0, its default. Otherwise as stored, or fp32 if merged."),
    ] = None,
    speaker: Annotated[
        str | None, Option(metavar="NAME", help="The default speaker, for a model of a group chat.")
    ] = None,
) -> None:
    """Make a model folder from a checkpoint of any parallel layout, or one for other programs."""
    from megaplato.interop.exporting.export import export_model
    from megaplato.storage.locate import open_for_export

    stored = open_for_export(model, best)
    with withholding(bits_denied_by_files(model.rglob("*.json"))):
        export_model(stored, out, format_, dtype, speaker)
    console.print(printable(f"Wrote {out}, from {stored.name}."))
    if stored.is_worse_for_training:
        console.print("On the validation split, these weights are no better than those that their run started from.")
