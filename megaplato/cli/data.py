"""The commands that turn dialogue files into the native format, or into a corpus."""

import signal
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from megaplato.cli.groups import named_values, print_line, with_options
from megaplato.cli.reading import Paths, reading_options
from megaplato.ingest.options import Reading


@with_options(reading=reading_options)
def convert(
    files: Paths,
    reading: Reading,
    tokenizer: Annotated[Path | None, Option(help="The model whose ids a numerical Knover file holds.")] = None,
) -> None:
    """Print what is understood of dialogue files, in the native format."""
    from megaplato.ingest.files import Files

    for message in Files(files, _with_tokenizer(reading, tokenizer)):
        print_line(message.to_json())


@with_options(reading=reading_options)
def prepare(
    files: Paths,
    reading: Reading,
    valid: Annotated[
        list[Path] | None, Option(help="A validation file. Default: files named so, or 5% of the threads.")
    ] = None,
    test: Annotated[list[Path] | None, Option(help="A test file.")] = None,
    out: Annotated[Path | None, Option(help="The folder to write. Default: data/corpus, or a part inside it.")] = None,
    vocab_size: Annotated[
        int | None, Option(help="Ids in the new tokenizer, special ones too. Default: 8001; 30000 for much Chinese.")
    ] = None,
    tokenizer: Annotated[Path | None, Option(help="Use the tokenizer of this corpus, model or run.")] = None,
    clean: Annotated[str | None, Option(metavar="reddit", help="Drop messages by PLATO-2's rules for Reddit.")] = None,
    rule: Annotated[list[str] | None, Option(metavar="NAME=VALUE", help="Adjust a rule of --clean.")] = None,
    drop_overlap: Annotated[bool, Option("--drop-overlap", help="Drop held-out samples that training has.")] = False,
    part: Annotated[str | None, Option(metavar="I/N", help="Build only this part of the threads.")] = None,
    scratch: Annotated[
        Path | None, Option(exists=True, file_okay=False, help="A folder for working files. Default: where --out is.")
    ] = None,
) -> None:
    """Build a corpus to train on, and report on it."""
    from megaplato.ingest.preparing.prepare import Recipe, prepare_files
    from megaplato.ingest.preparing.rules import Rules
    from megaplato.ingest.preparing.splits import Part

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the working files are cleared away
    recipe = Recipe(
        reading=_with_tokenizer(reading, tokenizer),
        rules=Rules.from_options(clean, named_values("--rule", rule)),
        drop_overlap=drop_overlap,
        part=None if part is None else Part.parse(part),
        scratch=scratch,
    )
    print_line(prepare_files({"train": files, "valid": valid or [], "test": test or []}, out, vocab_size, recipe))


def _with_tokenizer(reading: Reading, owner: Path | None) -> Reading:
    from megaplato.storage.tokenizers import open_tokenizer

    return replace(reading, tokenizer=open_tokenizer(owner)) if owner else reading
