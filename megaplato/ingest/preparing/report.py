"""What a corpus holds and what was left out of it, as a dictionary for report.json and as text."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from megaplato.data.corpus import Corpus
from megaplato.data.shuffle import shuffled
from megaplato.ingest.database import Database
from megaplato.ingest.notes import Notes
from megaplato.ingest.preparing.splits import IS_SAMPLE
from megaplato.text.message import SPLITS

Report = dict[str, Any]

_SURVEY_SAMPLES = 65_536
_LIMITS = (32, 64, 128, 256, 896)
_PERCENTILES = {"median": 50, "90%": 90, "99%": 99, "longest": 100}
_MANY_SPEAKERS = 5


def count_overlap(db: Database) -> dict[str, dict[str, int]]:
    found = db.run(
        f"""SELECT split, count(*), count(*) FILTER (row IN (FROM overlap)) FROM messages
        WHERE split <> 'train' AND {IS_SAMPLE} GROUP BY split ORDER BY split DESC"""
    )
    return {split: {"samples": samples, "also_in_training": seen} for split, samples, seen in found}


def make_report(db: Database, corpus: Corpus, notes: Notes) -> Report:
    counts = {
        split: {"threads": threads, "messages": messages, "samples": len(corpus.replies[split])}
        for split, threads, messages in db.run(
            "SELECT split, count(DISTINCT thread), count(*) FROM messages GROUP BY 1"
        )
    }
    # Unnamed speakers are taken to be two.
    speakers = "count(DISTINCT speaker) + (count(*) FILTER (speaker < 0) > 1)::INTEGER"
    speakers = f"SELECT least({speakers}, {_MANY_SPEAKERS}) AS speakers FROM messages GROUP BY thread"
    return {
        "tokens": len(corpus.tokens),
        "vocab_size": corpus.tokenizer.size,
        "splits": {split: counts[split] for split in SPLITS if split in counts},
        "threads_by_speakers": {
            f"{number}{'+' * (number == _MANY_SPEAKERS)}": threads
            for number, threads in db.run(f"SELECT speakers, count(*) FROM ({speakers}) GROUP BY 1 ORDER BY 1")
        },
        **_survey(corpus),
        "dropped_by_rule": dict(db.run("SELECT rule, count(*) FROM dropped GROUP BY 1 ORDER BY 2 DESC, 1")),
        "notes": [{"what": what, "count": count, "first": where} for what, (count, where) in notes.found.items()],
    }


def _survey(corpus: Corpus) -> Report:
    everything = corpus.replies["train"]
    if not len(everything):  # a part may be
        return {"surveyed_samples": 0, "lengths": {}, "truncation": {}}
    replies = everything[shuffled(np.arange(min(len(everything), _SURVEY_SAMPLES)), len(everything), 0)]

    said, heard = (corpus.nodes["length"][nodes] for nodes in (replies, corpus.nodes["parent"][replies]))
    whole = corpus.context_lengths(replies, _LIMITS[-1])
    return {
        "surveyed_samples": len(replies),
        "lengths": {
            name: dict(
                zip(_PERCENTILES, np.percentile(x, [*_PERCENTILES.values()], method="higher").tolist(), strict=True)
            )
            for name, x in (("reply", said), ("turn before", heard))
        },
        "truncation": {
            str(limit): {
                "replies_cut": float(np.mean(said + 2 > limit)),
                "contexts_cut": float(np.mean((whole > limit) & (heard + 2 <= limit))),
                "samples_skipped": float(np.mean(heard + 2 > limit)),
            }
            for limit in _LIMITS
        },
    }


def describe(report: Report, name: str) -> str:
    return "\n".join(_lines(report, name))


def _lines(report: Report, name: str) -> Iterator[str]:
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
        seen, samples = found["also_in_training"], found["samples"]
        fate = " They are dropped." if report["overlap_dropped"] else " --drop-overlap drops them."
        yield f"Also in training: {seen:,} of {samples:,} {split} samples ({seen / samples:.1%}).{fate * bool(seen)}"
