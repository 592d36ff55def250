"""The JSON lines that `score` and `generate` print."""

import logging
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from megaplato.data.sample import Sample
from megaplato.data.utterances import next_turn
from megaplato.errors import UserError
from megaplato.evaluation.dialogues import NO_REPLIES, Entry
from megaplato.inference.loading import load
from megaplato.inference.responder import Responder, best
from megaplato.inference.scoring import scores
from megaplato.model.weights import StoredModel
from megaplato.text.tokenizers import Tokenizer

log = logging.getLogger(__name__)

Record = dict[str, Any]

SKIPPED = "the turn before it is longer than the model's context"


def heading(entry: Entry) -> Record:
    return {"thread": entry.thread, "id": entry.id, "text": entry.utterance.text}


def scored(model: StoredModel, entries: list[Entry], device: str | None, dtype: str | None) -> Iterator[Record]:
    """For each reply, what the model and its evaluator make of it."""
    # A last message that is no target is a false pair, which is worth a score too.
    replies = [entry for entry in entries if entry.utterance.before and (entry.is_target or not entry.is_answered)]
    if not replies:
        raise UserError(NO_REPLIES)
    columns = []
    for stored in filter(None, [model, model.evaluator]):
        samples = [entry.utterance.sample(stored.spec.sample_layout, stored.tokenizer) for entry in replies]
        columns.append(_with_tokens(scores(load(stored, device, dtype), samples), samples, stored.tokenizer))
    for entry, *found in zip(replies, *columns, strict=True):
        merged = {key: value for part in found for key, value in part.items()}
        yield heading(entry) | (merged or {"skipped": SKIPPED})


def _with_tokens(found: Iterator[Record], samples: list[Sample | None], tokenizer: Tokenizer) -> Iterator[Record]:
    for record, sample in zip(found, samples, strict=True):
        if sample and "token_logprobs" in record:
            yield {"tokens": [tokenizer.spelling(id_) for id_ in sample.targets], **record}
        else:
            yield record


def generated(responder: Responder, entries: list[Entry], answers_last: bool) -> Iterator[Record]:
    """The model's reply in place of each of the entries'.

    With `answers_last`, or if there are no replies, it answers each dialogue's last message instead.
    """
    replies = [entry for entry in entries if entry.utterance.before and entry.is_target]
    if answers_last or not replies:
        id_key = "after"
        last = (entry for entry in entries if entry.utterance.text.strip() and not entry.is_answered)
        replies = [replace(entry, utterance=next_turn(entry.utterance)) for entry in last]
    else:
        id_key = "id"
        if silent := {entry.thread for entry in entries} - {entry.thread for entry in replies}:
            log.warning(
                "%d dialogue(s) have no reply, and get no line. --next answers their last messages.", len(silent)
            )
    if not replies:
        raise UserError("There is no message to answer. `megaplato convert FILE` shows how a file is read.")
    for entry, found in zip(replies, responder.candidates(entry.utterance for entry in replies), strict=True):
        yield {
            "thread": entry.thread,
            id_key: entry.id,
            "last_turn": next(entry.utterance.history()).text,
            "reference": entry.utterance.text or None,
            "response": best(found).text,
            "candidates": [{key: value for key, value in asdict(each).items() if value is not None} for each in found],
        }
