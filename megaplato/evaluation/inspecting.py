"""Implements `megaplato inspect`, which shows a reply's sample token by token, and what was truncated to make it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, islice
from typing import NamedTuple, Self

from megaplato.data.layouts import style_of
from megaplato.data.sample import KNOWLEDGE, Sample, Turn
from megaplato.data.utterances import Utterance
from megaplato.errors import UserError
from megaplato.evaluation.dialogues import NO_REPLIES, DialogueEntry
from megaplato.evaluation.records import Record, heading
from megaplato.evaluation.skipping import why_no_sample
from megaplato.evaluation.tools import spelt_out
from megaplato.evaluation.transcript import transcript
from megaplato.model.spec import ModelSpec
from megaplato.model.weights import StoredModel
from megaplato.objectives import objective_of
from megaplato.terminal import snippet, table
from megaplato.text.tokenizers import Tokenizer
from megaplato.text.tokenizers.chat import ChatTokenizer

_SHOWN_CUTS = 5
_HELD_OUT = {"valid": "for validation", "test": "for testing"}


class InspectedReply(NamedTuple):
    """One reply to show, with its sample and the split that it belongs to."""

    entry: DialogueEntry
    sample: Sample | None  # None if training skips it
    split: str | None = None


@dataclass(frozen=True)
class Inspection:
    """The samples of the first few replies, as a model would be trained on them, and counts over all the replies."""

    spec: ModelSpec
    tokenizer: Tokenizer
    shown: list[InspectedReply]
    replies: dict[str, int] = field(default_factory=dict)  # how many each split has in all
    surveyed: int = 0  # how many of the first replies were laid out
    left_out: Counter[str] = field(default_factory=Counter)  # how many of those training skips, by reason
    lacking_tools: int = 0  # further replies, left out because they use tools and the model supports none

    @classmethod
    def of(cls, model: StoredModel, entries: list[DialogueEntry], limit: int) -> Self:
        """Lays out the first `limit` replies, each alone, in the model's own sample layout."""
        if not (replies := [entry for entry in entries if entry.is_in_loss][:limit]):
            raise UserError(NO_REPLIES)
        shown = [
            InspectedReply(entry, entry.utterance.sample(model.spec.sample_layout, model.tokenizer))
            for entry in replies
        ]
        return cls(model.spec, model.tokenizer, shown)


def records(inspection: Inspection) -> Iterator[Record]:
    layout = inspection.spec.sample_layout
    for entry, sample, split in inspection.shown:
        record = heading(entry) | ({"split": split} if split else {})
        if sample:
            cuts = _dropped_turns if style_of(layout).is_templated else _cuts
            yield record | {"rows": _rows(inspection, sample), "cut": cuts(inspection, entry.utterance, sample)}
        else:
            yield record | {"skipped": why_no_sample(entry.utterance, layout, inspection.tokenizer)}


def _rows(inspection: Inspection, sample: Sample) -> list[Record]:
    spec, objective = inspection.spec, objective_of(inspection.spec)
    rows = []
    for place, (id_, token_type, position, role, turn) in enumerate(zip(*sample.ids, strict=True)):
        row = {"token": inspection.tokenizer.spelling(id_), "id": id_, "type": token_type}
        row |= {"role": min(role, spec.roles - 1) if spec.roles else role, "position": position}
        if spec.style.turn_ids:
            row["turn"] = turn
        rows.append(row | {"learnt": objective.writes_replies and place > sample.prefix})
    if objective.latents:  # z's position has no input ids, only the latent vector
        rows.insert(sample.prefix, dict.fromkeys(rows[0]) | {"token": "[z]", "learnt": False})
    return rows


def _dropped_turns(inspection: Inspection, reply: Utterance, sample: Sample) -> list[Record]:
    """Returns the turns that a sample in a chat template leaves out, newest first. It never truncates a turn."""
    chat = reply.chat(inspection.spec.sample_layout, inspection.tokenizer)
    kept = len(chat.turns) - chat.fitted(chat.exchange, len(sample.tokens)).dropped
    texts = [spelt_out(turn.text, turn.extras.calls) for turn in islice(reply.history(), kept, None)]
    return [
        {"part": f"turn -{distance}", "tokens": len(token_ids), "of": len(token_ids), "text": text}
        for distance, text, token_ids in zip(
            count(kept + 1), texts, inspection.tokenizer.encode(texts) if texts else ()
        )
    ]


def _cuts(inspection: Inspection, reply: Utterance, sample: Sample) -> list[Record]:
    """Returns what the sample truncates: from the reply, from the earlier turns (newest first), and from knowledge."""
    layout, tokenizer = inspection.spec.sample_layout, inspection.tokenizer
    utterances = [reply, *reply.history()]
    encoded = tokenizer.encode([each.text for each in utterances])
    # A layout depends only on lengths. So giving every token a unique fake id reveals which tokens it keeps.
    numbers = count(tokenizer.size)
    turns = [
        Turn(list(islice(numbers, len(token_ids))), each.speaker, each.role)
        for each, token_ids in zip(utterances, encoded, strict=True)
    ]
    knowledge = tokenizer.encode(reply.knowledge)
    numbered = style_of(layout).lay_out(turns[1:], turns[0], knowledge, tokenizer)
    kept = set(numbered.tokens if numbered else ())

    cuts = []
    for distance, (turn, token_ids) in enumerate(zip(turns, encoded, strict=True)):
        if lost := [id_ for number, id_ in zip(turn.token_ids, token_ids, strict=True) if number not in kept]:
            part = f"turn -{distance}" if distance else "reply"
            cuts.append({"part": part, "tokens": len(lost), "of": len(token_ids), "text": tokenizer.decode(lost)})
    seen = tokenizer.decode([id_ for id_, kind in zip(sample.tokens, sample.types, strict=True) if kind == KNOWLEDGE])
    sentences = map(tokenizer.decode, knowledge)
    return cuts + [{"part": "knowledge", "text": text} for text in sentences if text.strip() not in seen]


def describe(inspection: Inspection, *, is_whole: bool) -> str:
    """Formats the inspection as text. Unless `is_whole`, a long context in a chat template is folded."""
    parts = [" ".join(_remarks(inspection.spec))]
    above: list[int] = []
    for (entry, sample, split), record in zip(inspection.shown, records(inspection), strict=True):
        reply = entry.utterance
        lines = [f"Thread {entry.thread}, reply {entry.id}: {snippet(spelt_out(reply.text, reply.extras.calls))}"]
        if sample is None:
            lines.append(f"Training skips it: {record['skipped'].removesuffix('.')}.")
        elif inspection.spec.style.is_templated and isinstance(inspection.tokenizer, ChatTokenizer):
            prompt = sample.tokens[: sample.prefix + 1]
            lines += [
                transcript(prompt, sample.targets, above, inspection.tokenizer, is_whole=is_whole),
                *_counts(record),
            ]
            above = sample.tokens
        else:
            rows = record["rows"]
            headings = ["in loss" if key == "learnt" else key for key in rows[0]]
            lines += [table([headings, *([*map(_cell, row.values())] for row in rows)]), *_counts(record)]
        if split in _HELD_OUT:
            lines.append(f"finetune would hold out its thread {_HELD_OUT[split]}, and not train on it.")
        parts.append("\n".join(lines))
    return "\n\n".join([*parts, "\n".join(_totals(inspection))]).rstrip()


def _remarks(spec: ModelSpec) -> list[str]:
    """Returns the sentences that apply to all of this model's samples."""
    layout, objective = spec.sample_layout, objective_of(spec)
    if spec.style.is_templated:
        found = [f"In this chat template, a prompt and its reply may take {layout.longest:,} tokens."]
        if spec.style.shows_names:
            found.append("Each turn shows its speaker's name, as in a group.")
        if spec.style.shows_names and layout.speaker:
            found.append(f"The model will speak as {layout.speaker} by default.")
        return found
    found = ["Each token attends to those before it."]
    if not spec.style.is_causal:
        found = ["The context's tokens all attend to each other, and each token of the reply to those before it."]
    if not objective.writes_replies:
        found = [
            "All tokens attend to each other. The model is trained to tell whether the reply is the true one, and to "
            "predict a random 15% of the tokens, which are masked."
        ]
    if unseen := [name for name, rows in {"type": spec.types, "role": spec.roles}.items() if not rows]:
        found.append(
            f"The model has no {' or '.join(unseen)} embedding, so it does not see the ids that are shown for one."
        )
    return found


def _counts(record: Record) -> Iterator[str]:
    """Yields the lines under a sample: its size, and what was cut."""
    rows, cuts = record["rows"], record["cut"]
    in_loss = sum(row["learnt"] for row in rows)
    yield f"{len(rows):,} tokens, of which {in_loss:,} are in the loss." if in_loss else f"{len(rows):,} tokens."
    yield from [_describe_cut(cut) for cut in cuts[:_SHOWN_CUTS]] or ["Nothing was cut."]
    if len(cuts) > _SHOWN_CUTS:
        yield f"And {len(cuts) - _SHOWN_CUTS:,} more, which --json lists."


def _totals(inspection: Inspection) -> Iterator[str]:
    if not (total := sum(inspection.replies.values())):
        return
    has = "The files have"
    if inspection.lacking_tools:
        has = (
            f"Besides {inspection.lacking_tools:,} that are not trained on, as they call a tool or follow a call, the "
            "files have"
        )
    yield f"{has} {total:,} reply(s), of which finetune would hold out {total - inspection.replies['train']:,}."
    some = f"the first {inspection.surveyed:,}" if inspection.surveyed < total else "them"
    for reason, number in inspection.left_out.most_common():
        yield f"Training skips {number:,} of {some}. For each, {reason.removesuffix('.')}."
    if not inspection.left_out:
        yield f"Training skips none of {some}."


def _describe_cut(cut: Record) -> str:
    if cut["part"] == "knowledge":
        return f"A sentence of knowledge that is cut or left out: {snippet(cut['text'])}"
    return f"Cut from {cut['part']}, {cut['tokens']} of its {cut['of']} tokens: {snippet(cut['text'])}"


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else ""
    return "-" if value is None else str(value)
