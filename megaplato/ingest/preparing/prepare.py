"""Builds a corpus. These are the steps, and the modules that do them:

1. `spooling` reads every source into the scratch folder.
2. `linking` makes the table `messages`, which the next steps narrow down. `tool_use` is the first of them.
3. `splits` holds out some threads, and chooses this part's threads.
4. `privacy.replacing` redacts personal data, and `privacy.masking` masks the texts that the user names.
5. `cleaning` drops messages, and `vocabulary` trains a tokenizer unless one is given.
6. `pairing` finds which of the rated replies are preferred to which.
7. `writing` encodes what is left, and `report` describes it.

The corpus is written beside its folder, and takes that folder's place only when it is whole.
"""

import errno
import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from megaplato.data.corpus import CORPUS, REPORT, Corpus
from megaplato.errors import UserError
from megaplato.ingest import chitchat, linking
from megaplato.ingest.database import Database, database
from megaplato.ingest.files import DialogueFiles
from megaplato.ingest.notes import Notes
from megaplato.ingest.options import ReadOptions
from megaplato.ingest.preparing import cleaning, pairing, splits, tool_use
from megaplato.ingest.preparing.assistants import keep_assistant_loss_only
from megaplato.ingest.preparing.report import CorpusReport, count_overlap, describe, make_report
from megaplato.ingest.preparing.rules import CleaningRules
from megaplato.ingest.preparing.splits import CorpusPart
from megaplato.ingest.preparing.spooling import spool_sources
from megaplato.ingest.preparing.vocabulary import trained_tokenizer
from megaplato.ingest.preparing.writing import write_corpus
from megaplato.ingest.privacy.masking import mask_texts
from megaplato.ingest.privacy.replacing import redact_spooled
from megaplato.permissions import bits_denied_by_files, bits_denied_by_folders, withholding
from megaplato.terminal import progress
from megaplato.text.message import Message
from megaplato.text.tokenizers import Tokenizer
from megaplato.text.tokenizers.chat import ChatTokenizer
from megaplato.text.tokenizers.lossless import MAX_SIZE, MIN_SIZE

_DEFAULT_FOLDER = Path("data/corpus")


@dataclass(frozen=True)
class CorpusRecipe:
    """The options for building a corpus, apart from its sources and its tokenizer."""

    reading: ReadOptions = ReadOptions()  # noqa: RUF009  (frozen)
    rules: CleaningRules | None = None  # for cleaning; None for no cleaning
    drop_overlap: bool = False  # whether to drop the held-out samples that training has too
    masks: tuple[str, ...] = ()  # texts that are replaced wherever a message has them
    part: CorpusPart | None = None  # the partition of the threads to build; None for all
    scratch: Path | None = None  # where the working files go; by default, in the corpus's own work folder
    valid_share: float = splits.VALID_SHARE  # the fraction of threads to hold out, if no validation data is given
    test_share: float = 0  # likewise, if neither validation nor test data is given


def prepare_files(
    paths: Mapping[str, Sequence[Path]], folder: Path | None, vocab_size: int | None, recipe: CorpusRecipe
) -> str:
    """Runs `prepare` and returns its report. `paths` has each split's files, and `recipe` any given tokenizer."""
    tokenizer = recipe.reading.tokenizer
    if tokenizer and vocab_size is not None:
        raise UserError("--vocab-size is for a new tokenizer, so it cannot go with --tokenizer.")
    if folder is None:
        folder = _DEFAULT_FOLDER / f"part-{recipe.part.number}" if recipe.part else _DEFAULT_FOLDER
    reading = replace(recipe.reading, strips_texts=not isinstance(tokenizer, ChatTokenizer))
    training = DialogueFiles(paths["train"], reading)
    sources = {"train": training}
    for split in "valid", "test":
        if paths.get(split):
            sources[split] = DialogueFiles(paths[split], reading, named_splits=False)
            training.leave_out(split, sources[split])
    training.announce_splits()
    return prepare(sources, folder, tokenizer or vocab_size, recipe)


def prepare_chitchat(folder: Path) -> str:
    """Writes the quick start's corpus."""
    recipe = CorpusRecipe(valid_share=chitchat.VALID_SHARE)
    return prepare({"train": chitchat.read_chitchat()}, folder, chitchat.VOCAB_SIZE, recipe)


def prepare(
    sources: Mapping[str, Iterable[Message]],
    folder: Path,
    vocabulary: Tokenizer | int | None,
    recipe: CorpusRecipe = CorpusRecipe(),
) -> str:
    """Writes a corpus to `folder`, and returns its report as text.

    `sources` has each split's messages. `vocabulary` is a tokenizer, or the size of a new one, or None for the default.
    """
    if isinstance(vocabulary, int) and not MIN_SIZE <= vocabulary <= MAX_SIZE:
        raise UserError(f"A vocabulary has from {MIN_SIZE} to {MAX_SIZE:,} ids, not {vocabulary}. 260 are fixed.")
    _refuse_to_replace_other_part(folder, recipe.part)
    paths = [file.path for source in sources.values() if isinstance(source, DialogueFiles) for file in source.inputs]
    shut_out = bits_denied_by_files(paths) | bits_denied_by_folders(paths, folder)
    with withholding(shut_out), _explaining_full_disk(folder), CORPUS.writing(folder) as partial:
        # The scratch folder is hidden, so that it is never read as input, even if it is left behind.
        with tempfile.TemporaryDirectory(prefix=".megaplato-", dir=recipe.scratch or partial) as scratch:
            report = _build(sources, vocabulary, recipe, Path(scratch), partial)
        (partial / REPORT).write_text(json.dumps(report, indent=1) + "\n")
    has_chosen = bool(recipe.reading.target_speaker or recipe.reading.target_if)
    return describe(report, str(folder), has_chosen, has_options=bool(paths))


def _build(
    sources: Mapping[str, Iterable[Message]],
    vocabulary: Tokenizer | int | None,
    recipe: CorpusRecipe,
    scratch: Path,
    folder: Path,
) -> CorpusReport:
    """Fills an empty folder with all of the corpus but its report."""
    notes = Notes()
    spools = spool_sources(sources, recipe.reading, scratch, notes)
    with database(scratch / "corpus.duckdb", spools) as db:
        try:
            kept = _link(db, sources, vocabulary if isinstance(vocabulary, Tokenizer) else None, recipe)
            if recipe.reading.redact is not False:
                _redact(db, recipe.reading, notes)
            if recipe.masks:
                mask_texts(db, recipe.masks, notes)
            tokenizer = _select(db, vocabulary, recipe)
        finally:  # the notes may explain an error, so they are shown even then
            if db.run("FROM duckdb_tables WHERE table_name = 'remarks'"):
                linking.note_remarks(db, notes)
            notes.log_all()
        overlap = {"overlap": count_overlap(db), "overlap_dropped": recipe.drop_overlap}
        if recipe.drop_overlap:
            db.run("UPDATE messages SET target = false WHERE row IN (FROM overlap)")
        preferences = pairing.find_preferences(db, recipe.drop_overlap, kept.tools, kept.reasoning)
        write_corpus(db, folder, tokenizer, kept, recipe.part)
        return make_report(db, Corpus(folder), notes) | tool_use.count_tool_use(db, kept) | overlap | preferences


@contextmanager
def _explaining_full_disk(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise UserError(
            f"There is too little disk space to prepare {folder}, so nothing there has changed. The working files take "
            "a few times the size of the text. Free some space, or put them on another disk with --scratch."
        ) from None


def _refuse_to_replace_other_part(folder: Path, part: CorpusPart | None) -> None:
    if part is None:
        return
    if CORPUS.holds(folder.parent):
        raise UserError(f"{folder.parent} is a corpus, so it cannot hold parts. Choose another --out.")
    if CORPUS.holds(folder) and (other := Corpus(folder).part):
        number, parts = other
        if parts == part.parts and number != part.number:
            raise UserError(f"{folder} holds part {number}/{parts}, which would be lost. Give each part its own --out.")


def _link(db: Database, given: Iterable[str], tokenizer: Tokenizer | None, recipe: CorpusRecipe) -> tool_use.KeptExtras:
    """Runs every step that depends on the whole input. It comes before a part is chosen, so that all parts agree."""
    with progress("Linking", None):
        linking.link(db, recipe.reading.skip_malformed)
        pairing.find_rated(db)
        cause = "no message has text and a parent, and is a target. `megaplato convert FILE` shows how a file is read."
        if recipe.reading.target_speaker or recipe.reading.target_if:
            seen = db.run("SELECT speaker FROM spooled WHERE speaker NOTNULL GROUP BY 1 ORDER BY count(*) DESC LIMIT 8")
            cause = f"--target-speaker or --target-if chose none. Some speakers: {', '.join(name for (name,) in seen)}."
        elif db.value("SELECT bool_or(is_burst) FROM spooled"):
            cause += " One speaker's messages in a row are one turn, unless you give --no-merge-turns."
        if not recipe.reading.target_speaker and keep_assistant_loss_only(db, bool(recipe.reading.target_if)):
            cause = f"only an assistant's turns are trained on, and {cause}"
        splits.refuse_empty_splits(db, given, cause)
        kept = tool_use.kept_extras(db, tokenizer)
        tool_use.mark_tool_use(db)
        tool_use.exclude_unsupported(db, kept, tokenizer)
        if recipe.valid_share:
            splits.hold_out(db, recipe.valid_share, recipe.test_share)
        if not kept.tools:  # only now, so that a thread is in the same split under every chat template
            db.run("DELETE FROM messages WHERE row IN (FROM tool_use)")
        splits.find_overlap(db)
        db.run("CREATE TABLE dropped (row BIGINT, rule VARCHAR)")
        if recipe.rules:
            cleaning.find_repeated(db, recipe.rules)
    return kept


def _redact(db: Database, reading: ReadOptions, notes: Notes) -> None:
    """Redacts PII. This comes after the splits, so that they depend neither on surrogates nor on --keep."""
    with progress("Redacting personal data", None):
        redact_spooled(db, reading, notes)
    db.run(  # a speaker's number is a hash of their name, from which a phone number could be recovered
        """UPDATE messages SET speaker = speaker_number(name) FROM as_read JOIN new_names USING (speaker)
        WHERE messages.row = as_read.row"""
    )


def _select(db: Database, vocabulary: Tokenizer | int | None, recipe: CorpusRecipe) -> Tokenizer:
    """Narrows `messages` to those of this part that cleaning keeps, and returns the tokenizer.

    A new tokenizer must be trained on all parts, so then the part is chosen only after the text rules and the training.
    """
    if isinstance(vocabulary, Tokenizer):
        splits.keep_part(db, recipe.part)
    if recipe.rules:
        with progress("Cleaning", None):
            cleaning.apply_text_rules(db, recipe.rules)
    if not isinstance(vocabulary, Tokenizer):
        vocabulary = trained_tokenizer(db, vocabulary)
        splits.keep_part(db, recipe.part)
    if recipe.rules:
        cleaning.apply_token_rules(db, recipe.rules, vocabulary)
        cleaning.drop_subtrees(db)
        if not recipe.part:
            dropped = ", ".join(f"{rule} {n:,}" for rule, n in db.run("SELECT rule, count(*) FROM dropped GROUP BY 1"))
            splits.refuse_empty_splits(db, ["train"], f"cleaning has dropped them all ({dropped}). See --rule.")
    return vocabulary
