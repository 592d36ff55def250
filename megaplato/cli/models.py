"""Commands that run a model over files, and `export`."""

import json
import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from megaplato.cli.decoding import Device, Dtype, Inference, Model, inference_options
from megaplato.cli.groups import print_json, print_line, with_options
from megaplato.cli.reading import Paths, reading_options
from megaplato.errors import UserError
from megaplato.ingest.options import Reading
from megaplato.terminal import console, printable

if TYPE_CHECKING:
    from megaplato.data.utterances import Entry

log = logging.getLogger(__name__)

_NO_REPLIES = (
    "There is no reply here: no message has text and a parent. `megaplato convert FILE` shows how a file is read."
)


def _entries(paths: list[Path], reading: Reading, model: Path) -> list["Entry"]:
    """Of dialogue files, or of a corpus's test split or else its validation split."""
    from megaplato.data.corpus import Corpus
    from megaplato.data.mixture import stored_folders
    from megaplato.data.utterances import entries_in, entries_of
    from megaplato.ingest.files import Files
    from megaplato.storage.locate import open_model

    stored = open_model(model)
    if not (corpora := [*map(Corpus, stored_folders([*map(str, paths)]))]):
        entries = entries_in(Files(paths, replace(reading, tokenizer=stored.tokenizer)))
    elif all(stored_folders(str(path)) for path in paths):
        split = "test" if any(len(corpus.replies["test"]) for corpus in corpora) else "valid"
        log.info("Reading the %s split of the corpus.", split)
        entries = [entry for corpus in corpora for entry in entries_of(corpus, split)]
    else:
        raise UserError("Name either corpora or dialogue files, not both.")
    if not stored.spec.sample_layout.max_knowledge and any(entry.utterance.knowledge for entry in entries):
        log.warning("The model was trained with no place for knowledge, so it does not see that of these dialogues.")
    return entries


@with_options(reading=reading_options)
def score(model: Model, files: Paths, reading: Reading, device: Device = None, dtype: Dtype = None) -> None:
    """Print a JSON line for each reply in dialogue files, with what the model makes of it."""
    from megaplato.inference.loading import load
    from megaplato.inference.scoring import scores
    from megaplato.storage.locate import open_evaluator, open_model

    # A last message that is no target is a false pair, which is worth a score too.
    entries = [e for e in _entries(files, reading, model) if e.utterance.before and (e.is_target or not e.is_answered)]
    if not entries:
        raise UserError(_NO_REPLIES)
    columns = []
    for stored in filter(None, [open_model(model), open_evaluator(model)]):
        samples = [entry.utterance.sample(stored.spec.sample_layout, stored.tokenizer) for entry in entries]
        columns.append(scores(load(stored, device, dtype).model, stored.tokenizer.mask, samples))
    for entry, *found in zip(entries, *columns, strict=True):
        merged = {key: value for part in found for key, value in part.items()}
        line = {"thread": entry.thread, "id": entry.id, "text": entry.utterance.text}
        print_json(line | (merged or {"skipped": "the turn before it is longer than the model's context"}))


@with_options(inference=inference_options, reading=reading_options)
def generate(
    model: Model,
    files: Paths,
    inference: Inference,
    reading: Reading,
    go_on: Annotated[bool, Option("--next", help="Answer each dialogue's last message instead.")] = False,
) -> None:
    """Print a JSON line for each context in dialogue files, with the model's reply in place of the file's."""
    from megaplato.data.utterances import next_turn
    from megaplato.inference.responder import best

    entries = _entries(files, replace(reading, needs_replies=False), model)
    replies = [entry for entry in entries if entry.utterance.before and entry.is_target]
    answered = {entry.thread for entry in replies}
    if go_on := go_on or not replies:
        last = (entry for entry in entries if entry.utterance.text.strip() and not entry.is_answered)
        replies = [replace(entry, utterance=next_turn(entry.utterance)) for entry in last]
    elif unanswered := {entry.thread for entry in entries} - answered:
        log.warning(
            "%d dialogue(s) have no reply, and get no line. --next answers their last messages.", len(unanswered)
        )
    if not replies:
        raise UserError("There is no message to answer. `megaplato convert FILE` shows how a file is read.")
    written = inference.open(model).candidates(entry.utterance for entry in replies)
    for entry, found in zip(replies, written, strict=True):
        candidates = [{key: value for key, value in asdict(each).items() if value is not None} for each in found]
        line = {
            "thread": entry.thread,
            "after" if go_on else "id": entry.id,
            "last_turn": next(entry.utterance.history()).text,
        }
        print_json(
            line | {"reference": entry.utterance.text or None, "response": best(found).text, "candidates": candidates}
        )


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
    import numpy as np

    from megaplato.data.shuffle import shuffled
    from megaplato.evaluation import measures
    from megaplato.evaluation.stop_words import STOP_WORDS
    from megaplato.inference.responder import load_ranker
    from megaplato.ingest.containers.encodings import listed_in
    from megaplato.storage.locate import open_model

    ignored = {word.lower() for word in listed_in(stop_words)} if stop_words else STOP_WORDS
    targets = (entry.utterance for entry in _entries(files, reading, model) if entry.is_target)
    if not (pool := [reply for reply in targets if reply.before and reply.text.strip()]):
        raise UserError(_NO_REPLIES)
    replies = [pool[at] for at in sorted(shuffled(np.arange(min(limit or len(pool), len(pool))), len(pool), 0))]
    seed = inference.decoding["seed"] or 0  # a measurement should repeat
    found: dict[str, float] = {"samples": len(replies)}
    if open_model(model).spec.objective.name == "coherence":
        if inference.ranker or any(value is not None for name, value in inference.decoding.items() if name != "seed"):
            raise UserError(f"{model} is an evaluator, and writes no replies, so decoding options do not apply.")
        found |= measures.selection(load_ranker(model, inference.device, inference.dtype), replies, pool, seed)
    else:
        responder = replace(inference, decoding=inference.decoding | {"seed": seed}).open(model)
        found |= measures.likelihood(responder.generator, replies) | measures.written_replies(
            responder, replies, ignored
        )
        if responder.ranker and not inference.ranker:
            found |= measures.selection(responder.ranker, replies, pool, seed)
    if as_json:
        print_line(json.dumps(found, indent=1))
        return
    for key, value in found.items():
        print_line(f"{value:>10{',' if isinstance(value, int) else '.4g'}}  {measures.LABELS[key]}")


def export(
    run: Annotated[Path, Argument(metavar="RUN", help="A run folder, for its newest checkpoint, or a checkpoint.")],
    out: Annotated[Path, Option(metavar="MODEL", help="The model folder to write.")],
) -> None:
    """Make a model folder from a checkpoint of any layout."""
    from megaplato.storage.locate import open_checkpoint
    from megaplato.storage.model_folder import write_model

    write_model(open_checkpoint(run), out)
    console.print(printable(f"Wrote {out}."))
