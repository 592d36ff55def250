"""Reports what a corpus holds and what was left out of it, as a dictionary for report.json and as text."""

import re
import shlex
from collections.abc import Iterator
from typing import Any

import numpy as np

from megaplato.data.corpus import Corpus
from megaplato.data.shuffle import shuffled
from megaplato.data.trees import Indices
from megaplato.ingest.database import Database
from megaplato.ingest.notes import Notes
from megaplato.ingest.preparing.splits import IS_SAMPLE
from megaplato.text.message import SPLITS
from megaplato.text.tokenizers.chat import ChatTokenizer

CorpusReport = dict[str, Any]

_SURVEY_SAMPLES = 65_536
_LIMITS = (32, 64, 128, 256, 896)  # in tokens; the report says how much each would truncate
_DELIMITERS = 2  # the ids that open and close an utterance
_PERCENTILES = {"median": 50, "90%": 90, "99%": 99, "longest": 100}
_MANY_SPEAKERS = 5
_MAIN_SPEAKERS = 8
_SHOWN_SPEAKERS = 5


def count_overlap(db: Database) -> dict[str, dict[str, int]]:
    """Returns each held-out split's number of samples, and how many of them are in the training split too."""
    found = db.run(
        f"""SELECT split, count(*), count(*) FILTER (row IN (FROM overlap)) FROM messages
        WHERE split <> 'train' AND {IS_SAMPLE} GROUP BY split ORDER BY split DESC"""
    )
    return {split: {"samples": samples, "also_in_training": seen} for split, samples, seen in found}


def make_report(db: Database, corpus: Corpus, notes: Notes) -> CorpusReport:
    counts = {
        split: {"threads": threads, "messages": messages, "samples": len(corpus.replies[split])}
        for split, threads, messages in db.run(
            "SELECT split, count(DISTINCT thread), count(*) FROM messages GROUP BY 1"
        )
    }
    return {
        "tokens": len(corpus.tokens),
        "vocab_size": corpus.tokenizer.size,
        "splits": {split: counts[split] for split in SPLITS if split in counts},
        "threads_by_speakers": _threads_by_speakers(db),
        "replies_by_speaker": _replies_by_speaker(db),
        **_survey(corpus),
        "dropped_by_rule": dict(db.run("SELECT rule, count(*) FROM dropped GROUP BY 1 ORDER BY 2 DESC, 1")),
        "notes": [{"what": what, "count": count, "first": where} for what, (count, where) in notes.events.items()],
    }


def _threads_by_speakers(db: Database) -> dict[str, int]:
    # All unnamed speakers have the number -1. If they wrote several messages, they are taken to be two people.
    speakers = "count(DISTINCT speaker) + if(count(*) FILTER (speaker < 0) > 1, 1, 0)"
    spoken = "messages WHERE row NOT IN (SELECT row FROM spooled WHERE is_result)"  # a tool is no speaker
    threads = f"SELECT least({speakers}, {_MANY_SPEAKERS}) AS speakers FROM {spoken} GROUP BY thread"
    return {
        f"{number}+" if number == _MANY_SPEAKERS else str(number): count
        for number, count in db.run(f"SELECT speakers, count(*) FROM ({threads}) GROUP BY 1 ORDER BY 1")
    }


def _replies_by_speaker(db: Database) -> dict[str, int]:
    """Returns the named speakers with the most training replies, and how many each has."""
    main = f"""SELECT min(row) AS row, count(*) AS replies FROM messages
        WHERE split = 'train' AND {IS_SAMPLE} AND speaker >= 0
        GROUP BY speaker ORDER BY replies DESC, row LIMIT {_MAIN_SPEAKERS}"""
    return dict(db.run(f"SELECT speaker, replies FROM ({main}) JOIN spooled USING (row) ORDER BY replies DESC, row"))


def _survey(corpus: Corpus) -> CorpusReport:
    """Returns token lengths, and what each limit would truncate, over a fixed random subset of training samples."""
    everything = corpus.replies["train"]
    if not len(everything):  # a part may have none
        return {"surveyed_samples": 0, "lengths": {}, "truncation": {}}
    replies = everything[shuffled(np.arange(min(len(everything), _SURVEY_SAMPLES)), len(everything), 0)]
    reply_lengths = corpus.nodes["length"][replies]
    last_turn_lengths = corpus.nodes["length"][corpus.nodes["parent"][replies]]
    has_template = isinstance(corpus.tokenizer, ChatTokenizer)  # a chat model's limits are fitted to the data
    return {
        "surveyed_samples": len(replies),
        "lengths": {"reply": _percentiles(reply_lengths), "turn before": _percentiles(last_turn_lengths)},
        "truncation": {} if has_template else _truncation(corpus, replies, reply_lengths, last_turn_lengths),
    }


def _truncation(corpus: Corpus, replies: Indices, reply_lengths: Indices, last_turn_lengths: Indices) -> CorpusReport:
    context_lengths = corpus.context_lengths(replies, _LIMITS[-1])
    truncation = {}
    for limit in _LIMITS:
        is_skipped = last_turn_lengths + _DELIMITERS > limit
        truncation[str(limit)] = {
            "replies_cut": float(np.mean(reply_lengths + _DELIMITERS > limit)),
            "contexts_cut": float(np.mean((context_lengths > limit) & ~is_skipped)),
            "samples_skipped": float(np.mean(is_skipped)),
        }
    return truncation


def _percentiles(lengths: np.ndarray) -> dict[str, int]:
    lengths = lengths[lengths > 0] if lengths.any() else lengths  # a call may have no text
    return {name: int(np.percentile(lengths, percent, method="higher")) for name, percent in _PERCENTILES.items()}


def describe(report: CorpusReport, name: str, has_chosen: bool, *, has_options: bool) -> str:
    """Returns the report as text. It suggests options only if `has_options`, and no speaker if the user chose one."""
    speakers = _speaker_lines(report, suggests_speaker=has_options and not has_chosen)
    return "\n".join([*_lines(report, name, has_options), *speakers, *_preference_lines(report)])


def _preference_lines(report: CorpusReport) -> Iterator[str]:
    if not (found := report.get("preferences")):
        return
    pairs, good, bad = (sum(found[key].values()) for key in ("pairs", "good", "bad"))
    yield f"Preferences: {pairs:,} pair(s), and {good:,} good and {bad:,} bad reply(s)."
    for split in SPLITS:
        if any(counts := [found[key][split] for key in ("pairs", "good", "bad")]):
            yield "  {}: {:,} pair(s), {:,} good, {:,} bad".format(split, *counts)
    if left_out := found["left_out"]:
        yield f"Left out {sum(left_out.values()):,} pair(s) of rated replies:"
        yield from (f"  {reason}: {count:,}" for reason, count in left_out.items())
    uses = ["objective.name=dpo trains on the pairs."] if pairs else []
    uses += ["objective.name=kto trains on the good and bad replies."] if good and bad else []
    yield " ".join([*uses, "Supervised training uses each reply that is neither rejected nor given a thumb down."])


def _speaker_lines(report: CorpusReport, suggests_speaker: bool) -> Iterator[str]:
    replies = report["splits"].get("train", {}).get("samples")
    if not replies:  # a part may have none
        return
    main = dict(list(report["replies_by_speaker"].items())[:_SHOWN_SPEAKERS])
    shares = [f"{name} {count / replies:.0%}" for name, count in main.items()]
    if rest := replies - sum(main.values()):
        shares.append(f"{'others' if main else 'unnamed speakers'} {rest / replies:.0%}")
    yield f"Training on {replies:,} {'reply' if replies == 1 else 'replies'}, by {', '.join(shares)}."
    calls, reasoned = report["tool_calls"], report["replies_with_reasoning"]
    if calls or reasoned:
        yield f"Those replies make {calls:,} tool call(s), and {reasoned:,} have reasoning."
    if main.keys() & {"A", "B"}:
        yield "Where a file names no speakers, they are called A and B."
    # --target-speaker sees the names that the files have, and not those that replaced them.
    example = next((name for name in main if not re.fullmatch(r"person \d+", name)), None)
    if len(main) > 1 and example and suggests_speaker:
        pattern = "^" + re.escape(example).replace("\\ ", " ") + "$"
        yield f"To train on only one speaker's replies, give --target-speaker {shlex.quote(pattern)}."


def _lines(report: CorpusReport, name: str, has_options: bool) -> Iterator[str]:
    messages = sum(split["messages"] for split in report["splits"].values())
    yield f"{name}: {messages:,} messages, {report['tokens']:,} tokens, {report['vocab_size']:,} ids"
    for split, found in report["splits"].items():
        yield f"  {split}: {found['samples']:,} samples in {found['threads']:,} threads"
    yield "Threads by number of speakers: " + ", ".join(f"{k}: {n:,}" for k, n in report["threads_by_speakers"].items())
    for what, lengths in report["lengths"].items():
        yield f"Tokens in the {what}: " + ", ".join(f"{key} {value:,}" for key, value in lengths.items())
    if cuts := report["truncation"].values():
        yield f"{'At a limit of':<48}" + "".join(f"{limit:>8}" for limit in report["truncation"])
        for key, label in (
            ("replies_cut", "replies cut by data.max_response"),
            ("contexts_cut", "contexts shortened by data.max_context"),
            ("samples_skipped", "samples skipped, as no turn fits the context"),
        ):
            yield f"  {label:<46}" + "".join(f"{cut[key]:>8.1%}" for cut in cuts)
    if dropped := report["dropped_by_rule"]:
        yield f"Cleaning dropped {sum(dropped.values()):,} messages:"
        yield from (f"  {rule}: {count:,}" for rule, count in dropped.items())
    for split, found in report["overlap"].items():
        seen = found["also_in_training"]
        line = f"Also in training: {seen:,} of {found['samples']:,} {split} samples ({seen / found['samples']:.1%})."
        remark = " They are dropped." if report["overlap_dropped"] else " --drop-overlap drops them."
        yield line + remark if seen and has_options else line
