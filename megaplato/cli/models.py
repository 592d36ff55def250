import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from megaplato.cli.groups import print_json, with_options
from megaplato.cli.reading import Paths, reading_options
from megaplato.data.readers.options import Reading
from megaplato.errors import UserError
from megaplato.terminal import console, printable

Model = Annotated[Path, Argument(metavar="MODEL", help="A model folder, a run folder or a checkpoint.")]


def chat(
    model: Model,
    top_k: Annotated[int, Option(min=1, help="Draw each token from this many of the likeliest. 1 is greedy.")] = 10,
    max_tokens: Annotated[int, Option(min=1, help="The longest reply, within the model's own limit.")] = 64,
    seed: Annotated[int | None, Option(help="Makes the replies repeatable.")] = None,
) -> None:
    """Talk to a model. Each line of input gets one line in reply."""
    from megaplato.checkpoints.locate import open_model
    from megaplato.inference.chatbot import Chatbot

    bot = Chatbot(open_model(model), top_k, max_tokens, seed)
    dialogue = []
    for line in _input_lines():
        # Bytes that are not text arrive as lone surrogates, which no tokenizer takes.
        dialogue.append(line.encode(errors="replace").decode().strip())
        dialogue.append(bot.reply(dialogue))
        print("bot> " * sys.stdin.isatty() + printable(" ".join(dialogue[-1].split())), flush=True)


def _input_lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from (line.decode(errors="replace") for line in sys.stdin.buffer)
        return
    import readline  # noqa: F401  (gives `input` line editing)

    console.print("Ctrl-D ends the chat.")
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            yield input("you> ")
    console.print()


@with_options(reading=reading_options)
def score(model: Model, files: Paths, reading: Reading) -> None:
    """Print a JSON line for each reply in dialogue files, with what the model makes of it."""
    from megaplato.checkpoints.locate import open_evaluator, open_model
    from megaplato.data.pairs import replies_in
    from megaplato.data.preparing.files import Files
    from megaplato.inference.scoring import scores

    messages, columns = list(Files(files, reading)), []
    for stored in filter(None, [open_model(model), open_evaluator(model)]):
        replies = list(replies_in(messages, stored.spec.layout, stored.tokenizer))
        columns.append(scores(stored.build(), stored.tokenizer.mask, [sample for _, sample in replies]))
    if not replies:
        raise UserError("There is no reply to score: no message has a parent.")
    for (reply, _), *found in zip(replies, *columns, strict=True):
        merged = {key: value for part in found for key, value in part.items()}
        line = {"thread": reply.thread, "id": reply.id, "text": reply.text}
        line |= merged or {"skipped": "the turn before it is longer than the model's context"}
        print_json(line)


def export(
    run: Annotated[Path, Argument(metavar="RUN", help="A run folder, for its newest checkpoint, or a checkpoint.")],
    out: Annotated[Path, Option(metavar="MODEL", help="The model folder to write.")],
) -> None:
    """Make a model folder from a checkpoint of any layout."""
    from megaplato.checkpoints.locate import open_checkpoint
    from megaplato.model.folder import write_model

    write_model(open_checkpoint(run), out)
    console.print(printable(f"Wrote {out}."))
