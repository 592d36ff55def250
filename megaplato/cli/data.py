import signal
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from megaplato.cli.groups import named_values, print_line, with_options
from megaplato.cli.reading import Paths, reading_options, tokenizer_at
from megaplato.errors import UserError
from megaplato.ingest.options import Reading

_DEFAULT_OUT = Path("data/corpus")


@with_options(reading=reading_options)
def convert(
    files: Paths,
    reading: Reading,
    tokenizer: Annotated[Path | None, Option(help="The model whose ids a numerical Knover file holds.")] = None,
) -> None:
    """Print what is understood of dialogue files, in the native format."""
    from megaplato.ingest.files import Files

    for message in Files(files, replace(reading, tokenizer=tokenizer_at(tokenizer) if tokenizer else None)):
        print_line(message.to_json())


@with_options(reading=reading_options)
def prepare(
    files: Paths,
    reading: Reading,
    valid: Annotated[list[Path] | None, Option(help="A validation file. Default: 5% of the threads.")] = None,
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
        Path | None, Option(exists=True, file_okay=False, help="A folder for working files. Default: beside --out.")
    ] = None,
) -> None:
    """Build a corpus to train on, and report on it."""
    from megaplato.ingest.files import Files
    from megaplato.ingest.preparing import prepare as preparing
    from megaplato.ingest.preparing.rules import Rules
    from megaplato.ingest.preparing.splits import Part

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the working files are cleared away
    if tokenizer and vocab_size is not None:
        raise UserError("--vocab-size is for a new tokenizer, so it cannot go with --tokenizer.")
    if clean not in (None, "reddit") or (rule and not clean):
        raise UserError("The one set of rules is --clean reddit, and --rule adjusts it.")
    reading = replace(reading, tokenizer=tokenizer_at(tokenizer) if tokenizer else None)
    rules = Rules.of(named_values("--rule", rule)) if clean else None
    recipe = preparing.Recipe(reading, rules, drop_overlap, None if part is None else Part.parse(part), scratch)
    out = out or (_DEFAULT_OUT / f"part-{recipe.part.number}" if recipe.part else _DEFAULT_OUT)
    paths = {"train": files, "valid": valid, "test": test}
    sources = {split: Files(given, reading) for split, given in paths.items() if given}
    for split in sources.keys() - {"train"}:
        sources["train"].leave_out(sources[split])
    print_line(preparing.prepare(sources, out, reading.tokenizer or vocab_size, recipe))
