"""Builds the JSON lines that `score` and `generate` print."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from itertools import tee
from typing import Any

from megaplato.data.utterances import Utterance, next_turn
from megaplato.errors import UserError
from megaplato.evaluation.dialogues import NO_REPLIES, DialogueEntry
from megaplato.evaluation.skipping import warn_of_skipped, why_no_prompt, why_no_sample
from megaplato.inference.loading import LoadedModel, load
from megaplato.inference.responder import Candidate, Responder, best
from megaplato.inference.scoring import scores
from megaplato.model.weights import StoredModel
from megaplato.text.message import ToolCall

log = logging.getLogger(__name__)

Record = dict[str, Any]


def heading(entry: DialogueEntry) -> Record:
    reply = entry.utterance
    named = {"thread": entry.thread, "id": entry.id, "text": reply.text}
    return named | _reasoning_and_calls(reply.extras.reasoning, reply.extras.calls)


def _reasoning_and_calls(reasoning: str, calls: Sequence[ToolCall], prefix: str = "") -> Record:
    """Returns the fields for any reasoning and tool calls, in OpenAI's format."""
    listed = [call.to_openai() for call in calls]
    return {prefix + key: value for key, value in (("reasoning_content", reasoning), ("tool_calls", listed)) if value}


def scored(model: StoredModel, entries: list[DialogueEntry], device: str | None, dtype: str | None) -> Iterator[Record]:
    """Yields a record for each reply, with the scores of the model and of its evaluator."""
    # A last message that is not a target is a negative, which is worth scoring too.
    replies = [entry for entry in entries if entry.is_reply and (entry.is_target or not entry.is_answered)]
    if not replies:
        raise UserError(NO_REPLIES)
    columns = [_scores(load(stored, device, dtype), replies) for stored in filter(None, [model, model.evaluator])]
    skipped: Counter[str] = Counter()
    for entry, *found in zip(replies, *columns, strict=True):
        merged = {key: value for part in found for key, value in part.items()}
        if not merged:
            merged["skipped"] = why_no_sample(entry.utterance, model.spec.reading_layout, model.tokenizer)
            skipped[merged["skipped"]] += 1
        yield heading(entry) | merged
    warn_of_skipped(skipped, len(replies))


def _scores(loaded: LoadedModel, replies: list[DialogueEntry]) -> Iterator[Record]:
    inputs, samples = tee(entry.utterance.sample(loaded.layout, loaded.tokenizer) for entry in replies)
    for record, sample in zip(scores(loaded, inputs), samples, strict=True):
        if sample and "token_logprobs" in record:
            yield {"tokens": [loaded.tokenizer.spelling(id_) for id_ in sample.targets], **record}
        else:
            yield record


def generated(
    model: StoredModel, responder: Responder, entries: list[DialogueEntry], answers_last: bool
) -> Iterator[Record]:
    """Yields a record with a generated reply in place of each true reply.

    With `answers_last`, or if there are no replies, it answers each dialogue's last message instead.
    """
    replies = [entry for entry in entries if entry.is_reply and entry.is_target]
    if answers_last or not replies:
        id_key, replies = "after", _next_turns(entries)
    else:
        id_key = "id"
        if silent := {entry.thread for entry in entries} - {entry.thread for entry in replies}:
            log.warning(
                "%d dialogue(s) have no reply, and get no line. --next answers their last messages.", len(silent)
            )
    if not replies:
        raise UserError("There is no message to answer. `megaplato convert FILE` shows how a file is read.")
    if any(entry.utterance.tools for entry in replies) and not responder.reply_format.has_calls:
        log.warning("This model's template writes calls in a form that is not known, so they are left in the text.")

    ahead, checked = tee((entry, why_no_prompt(entry.utterance, model)) for entry in replies)
    written = responder.candidates(entry.utterance for entry, reason in ahead if not reason)
    skipped: Counter[str] = Counter()
    for entry, reason in checked:
        true = entry.utterance
        record: Record = {"thread": entry.thread, id_key: entry.id, "last_turn": next(true.history()).text}
        record["reference"] = true.text or None
        record |= _reasoning_and_calls(true.extras.reasoning, true.extras.calls, "reference_")
        if reason:
            skipped[reason] += 1
            yield record | {"skipped": reason}
        else:
            found = next(written)
            chosen = best(found)
            record |= {"response": chosen.text} | _reasoning_and_calls(chosen.reasoning, chosen.tool_calls)
            yield record | {"candidates": [*map(_candidate_record, found)]}
    warn_of_skipped(skipped, len(replies))


def _next_turns(entries: list[DialogueEntry]) -> list[DialogueEntry]:
    """Returns a request for a reply to each dialogue's last message, unless that is a tool call."""
    last = [entry for entry in entries if not (entry.is_blank or entry.is_answered)]
    if waiting := sum(bool(entry.utterance.extras.calls) for entry in last):
        log.warning("%d dialogue(s) end in a call that has no result, and get no line.", waiting)
    return [replace(entry, utterance=_answer_to(entry.utterance)) for entry in last if not entry.utterance.extras.calls]


def _answer_to(last: Utterance) -> Utterance:
    """Returns a request for the next turn, with the tools that its speaker had in their previous turn."""
    reply = next_turn(last)
    own = next((each for each in last.history() if each.speaker == reply.speaker), last)
    return replace(reply, tools=own.tools)


def _candidate_record(candidate: Candidate) -> Record:
    fields = asdict(candidate) | {"reasoning": None, "tool_calls": None}
    given = {key: value for key, value in fields.items() if value is not None}
    return given | _reasoning_and_calls(candidate.reasoning, candidate.tool_calls)
