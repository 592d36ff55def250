import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from megaplato.errors import UserError
from megaplato.terminal import printable

Files = Annotated[list[Path], Argument(metavar="FILE...", help="Dialogue files, plain or compressed.")]
Encoding = Annotated[str, Option(help="The encoding of files that have no byte-order mark.")]


def convert(files: Files, encoding: Encoding = "utf-8") -> None:
    """Print what is understood of dialogue files, in the native format."""
    from megaplato.data.readers import read_messages

    for message in read_messages(files, encoding):
        sys.stdout.buffer.write(printable(message.to_json()).encode() + b"\n")


def prepare(
    files: Files,
    valid: Annotated[list[Path] | None, Option(help="A validation file. Default: 5% of the threads.")] = None,
    test: Annotated[list[Path] | None, Option(help="A test file.")] = None,
    out: Annotated[Path, Option(help="The folder to write.")] = Path("data/corpus"),
    vocab_size: Annotated[int | None, Option(help="Ids in the new tokenizer, special ones too. Default: 8001.")] = None,
    tokenizer: Annotated[Path | None, Option(help="Use the tokenizer of this corpus, model or run.")] = None,
    encoding: Encoding = "utf-8",
) -> None:
    """Build a corpus to train on."""
    from megaplato.data import prepare as preparing
    from megaplato.data.readers import read_messages
    from megaplato.data.tokenizers import load_tokenizer

    if tokenizer and vocab_size is not None:
        raise UserError("--vocab-size is for a new tokenizer, so it cannot go with --tokenizer.")
    if tokenizer and (tokenizer / "model").is_dir():
        tokenizer /= "model"
    size = preparing.DEFAULT_VOCAB_SIZE if vocab_size is None else vocab_size
    paths = {"train": files, "valid": valid, "test": test}
    sources = {split: read_messages(given, encoding) for split, given in paths.items() if given}
    print(printable(preparing.prepare(sources, out, load_tokenizer(tokenizer) if tokenizer else size)))
