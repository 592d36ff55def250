"""What `megaplato inspect` shows: a reply as training lays it out, row by row, and what had to be cut for that."""

from collections.abc import Iterator
from itertools import count, islice

from megaplato.data.layouts import lay_out
from megaplato.data.sample import KNOWLEDGE, Sample, Turn
from megaplato.data.utterances import Utterance
from megaplato.errors import UserError
from megaplato.evaluation.dialogues import NO_REPLIES, Entry
from megaplato.evaluation.records import SKIPPED, Record, heading
from megaplato.model.weights import StoredModel
from megaplato.objectives import objective_of
from megaplato.terminal import excerpt, table

_SHOWN_CUTS = 5


def inspected(model: StoredModel, entries: list[Entry], limit: int) -> Iterator[Record]:
    """Of the first `limit` replies that training would take."""
    replies = [each for each in entries if each.is_target and each.utterance.before and each.utterance.text.strip()]
    if not replies:
        raise UserError(NO_REPLIES)
    for entry in replies[:limit]:
        if sample := entry.utterance.sample(model.spec.sample_layout, model.tokenizer):
            yield heading(entry) | {"rows": _rows(model, sample), "cut": _cuts(model, entry.utterance, sample)}
        else:
            yield heading(entry) | {"skipped": SKIPPED}


def _rows(model: StoredModel, sample: Sample) -> list[Record]:
    spec, objective = model.spec, objective_of(model.spec)
    rows = []
    for place, (id_, token_type, position, role, turn) in enumerate(zip(*sample.ids, strict=True)):
        row = {"token": model.tokenizer.spelling(id_), "id": id_, "type": token_type}
        row |= {"role": min(role, spec.roles - 1) if spec.roles else role, "position": position}
        if spec.sample_layout.style == "plato":
            row["turn"] = turn
        rows.append(row | {"learnt": objective.writes_replies and place > sample.prefix})
    if objective.latents:  # its vector is z's alone
        rows.insert(sample.prefix, dict.fromkeys(rows[0]) | {"token": "[z]", "learnt": False})
    return rows


def _cuts(model: StoredModel, reply: Utterance, sample: Sample) -> list[Record]:
    """Each text that is not there whole: the reply, the turns before it from the newest back, and knowledge."""
    layout, tokenizer = model.spec.sample_layout, model.tokenizer
    said = [reply, *reply.history()]
    encoded = tokenizer.encode([each.text for each in said])
    # A layout goes by lengths alone. So with a number of its own in place of each piece, it shows which it keeps.
    numbers = count(tokenizer.size)
    turns = [
        Turn(list(islice(numbers, len(pieces))), each.speaker, each.role)
        for each, pieces in zip(said, encoded, strict=True)
    ]
    knowledge = tokenizer.encode(reply.knowledge)
    numbered = lay_out(turns[1:], turns[0], knowledge, layout, tokenizer)
    kept = set(numbered.tokens if numbered else ())

    cuts = []
    for distance, (turn, pieces) in enumerate(zip(turns, encoded, strict=True)):
        if lost := [piece for number, piece in zip(turn.pieces, pieces, strict=True) if number not in kept]:
            part = f"turn -{distance}" if distance else "reply"
            cuts.append({"part": part, "tokens": len(lost), "of": len(pieces), "text": tokenizer.decode(lost)})
    # A chat template encodes knowledge anew, so its sentences are looked for as text.
    fed = tokenizer.decode([id_ for id_, kind in zip(sample.tokens, sample.types, strict=True) if kind == KNOWLEDGE])
    sentences = map(tokenizer.decode, knowledge)
    return cuts + [{"part": "knowledge", "text": text} for text in sentences if text.strip() not in fed]


def remarks(model: StoredModel) -> list[str]:
    """What holds for all of this model's samples."""
    spec, objective = model.spec, objective_of(model.spec)
    found = ["Each row sees those before it."]
    if not spec.sample_layout.is_threaded:
        found = ["The context's rows all see each other, and each of the reply's sees those before it."]
    if not objective.writes_replies:
        found = [
            "All rows see each other. It learns whether the reply is the true one, and a random 15% of the tokens."
        ]
    if unseen := [name for name, rows in {"type": spec.types, "role": spec.roles}.items() if not rows]:
        found.append(
            f"The model has no {' or '.join(unseen)} table, so it does not see the ids that are shown for one."
        )
    return found


def describe(record: Record) -> str:
    head = f"Thread {record['thread']}, reply {record['id']}: {excerpt(record['text'])}"
    if "skipped" in record:
        return f"{head}\nTraining skips it: {record['skipped']}."
    rows = record["rows"]
    lines = [head, table([list(rows[0]), *([_cell(value) for value in row.values()] for row in rows)])]
    learnt = sum(row["learnt"] for row in rows)
    lines.append(f"{len(rows)} tokens, of which {learnt} are learnt." if learnt else f"{len(rows)} tokens.")
    lines += [_describe_cut(cut) for cut in record["cut"][:_SHOWN_CUTS]] or ["Nothing was cut."]
    if len(record["cut"]) > _SHOWN_CUTS:
        lines.append(f"And {len(record['cut']) - _SHOWN_CUTS} more, which --json lists.")
    return "\n".join(lines)


def _describe_cut(cut: Record) -> str:
    if cut["part"] == "knowledge":
        return f"A sentence of knowledge that is cut or left out: {excerpt(cut['text'])}"
    return f"Cut from {cut['part']}, {cut['tokens']} of its {cut['of']} tokens: {excerpt(cut['text'])}"


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else ""
    return "-" if value is None else str(value)
