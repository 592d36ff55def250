"""Builds a corpus: reads, links, splits, cleans, encodes and reports."""

import json
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from megaplato.data.corpus import CORPUS, REPORT, Corpus
from megaplato.errors import UserError
from megaplato.ingest import linking as forest
from megaplato.ingest.database import Database, database
from megaplato.ingest.notes import Notes
from megaplato.ingest.options import Reading
from megaplato.ingest.preparing import cleaning, splits
from megaplato.ingest.preparing.report import count_overlap, describe, make_report
from megaplato.ingest.preparing.rules import Rules
from megaplato.ingest.preparing.splits import Part
from megaplato.ingest.preparing.spooling import spool_sources
from megaplato.ingest.preparing.vocabulary import trained_tokenizer
from megaplato.ingest.preparing.writing import write_store
from megaplato.terminal import progress
from megaplato.text.message import Message
from megaplato.text.tokenizers import Tokenizer
from megaplato.text.tokenizers.lossless import MAX_SIZE, MIN_SIZE


@dataclass(frozen=True)
class Recipe:
    reading: Reading = Reading()  # noqa: RUF009  (frozen)
    rules: Rules | None = None
    drop_overlap: bool = False
    part: Part | None = None
    scratch: Path | None = None  # by default, beside the corpus


def prepare(
    sources: Mapping[str, Iterable[Message]],
    folder: Path,
    vocabulary: Tokenizer | int | None,
    recipe: Recipe = Recipe(),
) -> str:
    """`sources` maps splits to their messages; `vocabulary` is a tokenizer or the size of a new one. Gives a report."""
    if isinstance(vocabulary, int) and not MIN_SIZE <= vocabulary <= MAX_SIZE:
        raise UserError(f"A vocabulary has from {MIN_SIZE} to {MAX_SIZE:,} ids, not {vocabulary}. 260 are fixed.")
    _refuse_to_replace_other_part(folder, recipe.part)
    notes = Notes()
    with CORPUS.writing(folder) as partial, tempfile.TemporaryDirectory(dir=recipe.scratch or partial) as scratch:
        spools = spool_sources(sources, recipe.reading, Path(scratch), notes)
        with database(Path(scratch, "corpus.duckdb"), spools) as db:
            try:
                _link(db, sources, recipe)
                tokenizer = _select(db, vocabulary, recipe)
            finally:  # they may explain an error
                if db.run("FROM duckdb_tables WHERE table_name = 'remarks'"):
                    forest.note_remarks(db, notes)
                notes.warn()
            overlap = {"overlap": count_overlap(db), "overlap_dropped": recipe.drop_overlap}
            if recipe.drop_overlap:
                db.create("messages", "SELECT * REPLACE (target AND row NOT IN (FROM overlap) AS target) FROM messages")
            CORPUS.write_manifest(partial, write_store(db, partial, tokenizer) | {"part": recipe.part})
            report = make_report(db, Corpus(partial), notes) | overlap
        (partial / REPORT).write_text(json.dumps(report, indent=1) + "\n")
    return describe(report, str(folder))


def _refuse_to_replace_other_part(folder: Path, part: Part | None) -> None:
    if part and CORPUS.holds(folder.parent):
        raise UserError(f"{folder.parent} is a corpus, so it cannot hold parts. Choose another --out.")
    if part and CORPUS.holds(folder) and (other := Corpus(folder).part) and other[1] == part.parts and other != part:
        raise UserError(
            f"{folder} holds part {other[0]}/{other[1]}, which would be lost. Give each part its own --out."
        )


def _link(db: Database, given: Iterable[str], recipe: Recipe) -> None:
    """All that depends on the whole input, so that the parts agree on it."""
    with progress("Linking", None):
        forest.link(db, recipe.reading.skip_malformed)
        cause = "no message has text and a parent, and is a target. `megaplato convert FILE` shows how a file is read."
        if recipe.reading.target_speaker or recipe.reading.target_if:
            seen = db.run("SELECT speaker FROM spooled WHERE speaker NOTNULL GROUP BY 1 ORDER BY count(*) DESC LIMIT 8")
            cause = f"--target-speaker or --target-if chose none. Some speakers: {', '.join(name for (name,) in seen)}."
        splits.refuse_empty_splits(db, given, cause)
        splits.hold_out(db)
        splits.find_overlap(db)
        db.run("CREATE TABLE dropped (row BIGINT, rule VARCHAR)")
        if recipe.rules:
            cleaning.find_repeated(db, recipe.rules)


def _select(db: Database, vocabulary: Tokenizer | int | None, recipe: Recipe) -> Tokenizer:
    """Leaves the messages of this part that cleaning keeps. A new tokenizer learns from all parts."""
    if isinstance(vocabulary, Tokenizer):
        splits.keep_part(db, recipe.part)
    if recipe.rules:
        with progress("Cleaning", None):
            cleaning.apply_text_rules(db, recipe.rules)
    if not isinstance(vocabulary, Tokenizer):
        vocabulary = trained_tokenizer(db, vocabulary)
        splits.keep_part(db, recipe.part)
    if recipe.rules:
        cleaning.apply_piece_rules(db, recipe.rules, vocabulary)
        cleaning.drop_subtrees(db)
        if not recipe.part:
            dropped = ", ".join(f"{rule} {n:,}" for rule, n in db.run("SELECT rule, count(*) FROM dropped GROUP BY 1"))
            splits.refuse_empty_splits(db, ["train"], f"cleaning has dropped them all ({dropped}). See --rule.")
    return vocabulary
