"""Commands that run a model over files, and `export`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from megaplato.cli.decoding import Device, Dtype, Model, inference_options
from megaplato.cli.groups import print_json, print_line, with_options
from megaplato.cli.reading import Paths, reading_options
from megaplato.inference.settings import Inference
from megaplato.ingest.options import Reading
from megaplato.terminal import console, printable


@with_options(reading=reading_options)
def score(model: Model, files: Paths, reading: Reading, device: Device = None, dtype: Dtype = None) -> None:
    """Print a JSON line for each reply in dialogue files, with what the model makes of it."""
    from megaplato.evaluation.dialogues import read_entries
    from megaplato.evaluation.records import scored
    from megaplato.storage.locate import open_model

    stored = open_model(model)
    for record in scored(stored, read_entries(files, reading, stored), device, dtype):
        print_json(record)


@with_options(inference=inference_options, reading=reading_options)
def generate(
    model: Model,
    files: Paths,
    inference: Inference,
    reading: Reading,
    answers_last: Annotated[bool, Option("--next", help="Answer each dialogue's last message instead.")] = False,
) -> None:
    """Print a JSON line for each context in dialogue files, with the model's reply in place of the file's."""
    from megaplato.evaluation.dialogues import read_entries
    from megaplato.evaluation.records import generated
    from megaplato.storage.locate import open_model

    stored = open_model(model)
    entries = read_entries(files, replace(reading, needs_replies=False), stored)
    for record in generated(inference.responder(stored), entries, answers_last):
        print_json(record)


@with_options(inference=inference_options, reading=reading_options)
def evaluate(
    model: Model,
    files: Paths,
    inference: Inference,
    reading: Reading,
    limit: Annotated[int | None, Option(min=1, metavar="N", help="Measure a fixed random N of the samples.")] = None,
    stop_words: Annotated[Path | None, Option(metavar="FILE", help="For knowledge F1, a word on each line.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Measure a model on dialogue files, or on a corpus's test split."""
    from megaplato.evaluation.dialogues import read_entries
    from megaplato.evaluation.measures import describe, measure
    from megaplato.storage.locate import open_model

    stored = open_model(model)
    found = measure(stored, read_entries(files, reading, stored), inference, limit, stop_words)
    print_line(json.dumps(found, indent=1) if as_json else describe(found))


def export(
    run: Annotated[Path, Argument(metavar="RUN", help="A run folder, for its newest checkpoint, or a checkpoint.")],
    out: Annotated[Path, Option(metavar="MODEL", help="The model folder to write.")],
) -> None:
    """Make a model folder from a checkpoint of any parallel layout."""
    from megaplato.storage.locate import open_checkpoint
    from megaplato.storage.model_folder import write_model

    write_model(open_checkpoint(run), out)
    console.print(printable(f"Wrote {out}."))
