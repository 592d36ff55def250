"""The commands that print dialogue in the native format, or turn it into a corpus."""

import signal
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

from typer import Option

from megaplato.cli.groups import named_values, print_line, with_options
from megaplato.cli.reading import Paths, reading_options
from megaplato.ingest.options import ReadOptions

if TYPE_CHECKING:
    from megaplato.ingest.preparing.prepare import CorpusRecipe


@with_options(reading=reading_options)
def convert(
    files: Paths,
    reading: ReadOptions,
    tokenizer: Annotated[Path | None, Option(help="The model whose ids a numerical Knover file holds.")] = None,
) -> None:
    """Print what is understood of dialogue files, in the native format."""
    from megaplato.ingest.files import DialogueFiles

    reading = replace(reading, merge_turns=bool(reading.merge_turns))  # it shows a file as it is
    for message in DialogueFiles(files, _with_tokenizer(reading, tokenizer)):
        print_line(message.to_json())


def example() -> None:
    """Print a few real chats to try fine-tuning on, in the native format."""
    from megaplato.ingest.chitchat import example_chats

    for message in example_chats():
        print_line(message.to_json())


class PrepareOptions(NamedTuple):
    """The options that `prepare` and `finetune` share."""

    valid: list[Path]
    test: list[Path]
    clean: str | None
    rules: list[tuple[str, str]]
    drop_overlap: bool
    masks: tuple[str, ...]
    scratch: Path | None

    def paths(self, files: list[Path]) -> dict[str, list[Path]]:
        return {"train": files, "valid": self.valid, "test": self.test}

    def recipe(self, reading: ReadOptions) -> "CorpusRecipe":
        from megaplato.ingest.preparing.prepare import CorpusRecipe
        from megaplato.ingest.preparing.rules import CleaningRules

        rules = CleaningRules.from_options(self.clean, self.rules)
        return CorpusRecipe(reading, rules, self.drop_overlap, self.masks, scratch=self.scratch)


def preparing_options(
    valid: Annotated[
        list[Path] | None, Option(help="A validation file. Default: files named so, or some of the threads.")
    ] = None,
    test: Annotated[list[Path] | None, Option(help="A test file.")] = None,
    clean: Annotated[str | None, Option(metavar="reddit", help="Drop messages by PLATO-2's rules for Reddit.")] = None,
    rule: Annotated[list[str] | None, Option(metavar="NAME=VALUE", help="Adjust a rule of --clean.")] = None,
    drop_overlap: Annotated[bool, Option("--drop-overlap", help="Drop held-out samples that training has.")] = False,
    mask: Annotated[
        list[str] | None, Option(metavar="TEXT", help="A text to replace with [private] in every message.")
    ] = None,
    scratch: Annotated[
        Path | None, Option(exists=True, file_okay=False, help="A folder for working files. Default: where --out is.")
    ] = None,
) -> PrepareOptions:
    rules = named_values("--rule", rule)
    return PrepareOptions(valid or [], test or [], clean, rules, drop_overlap, tuple(mask or ()), scratch)


@with_options(preparing=preparing_options, reading=reading_options)
def prepare(
    files: Paths,
    reading: ReadOptions,
    preparing: PrepareOptions,
    out: Annotated[Path | None, Option(help="The folder to write. Default: data/corpus, or a part inside it.")] = None,
    vocab_size: Annotated[
        int | None, Option(help="Ids in the new tokenizer, special ones too. Default: 8001; 30000 for much Chinese.")
    ] = None,
    tokenizer: Annotated[Path | None, Option(help="Use the tokenizer of this corpus, model or run.")] = None,
    part: Annotated[str | None, Option(metavar="I/N", help="Build only this part of the threads.")] = None,
) -> None:
    """Build a corpus to train on, and report on it."""
    from megaplato.ingest.preparing.prepare import prepare_files
    from megaplato.ingest.preparing.splits import CorpusPart

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the working files are cleared away
    recipe = preparing.recipe(_with_tokenizer(reading, tokenizer))
    recipe = replace(recipe, part=None if part is None else CorpusPart.parse(part))
    print_line(prepare_files(preparing.paths(files), out, vocab_size, recipe))


def _with_tokenizer(reading: ReadOptions, owner: Path | None) -> ReadOptions:
    from megaplato.storage.tokenizers import open_tokenizer

    return replace(reading, tokenizer=open_tokenizer(owner)) if owner else reading
