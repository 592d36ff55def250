"""Checks the corpus of a fine-tune of release 232cdf5, which recorded neither its files' content nor its options.

Where today's readers and rules no longer give the same corpus, what that release did store must decide: the first
files' names, the time at which the corpus was made, its report, and the replies in it.
"""

from collections.abc import Iterator

from megaplato.data.corpus import CORPUS, Corpus, read_report
from megaplato.data.trees import NONE
from megaplato.ingest.options import ReadOptions
from megaplato.ingest.privacy.replacing import redacted_messages
from megaplato.storage.checkpoint import CheckpointState
from megaplato.terminal import printable
from megaplato.text.message import Message
from megaplato.training.finetuning.inputs import CorpusInputs

_NAMED_FILES = 10  # the most that such a run names
_MIN_SHARED = 0.5  # the share of exchanges that must match. A reader that has been fixed still gives most of them


def is_made_from(old: Corpus, state: CheckpointState, inputs: CorpusInputs, new: Corpus) -> bool:
    """Returns whether these inputs, which give the `new` corpus today, are those that gave the `old` one."""
    return (
        not inputs.recipe.masks  # that release had no --mask
        and _has_same_names(state.progress.facts.get("files", []), inputs)
        and _are_untouched_since(old, inputs)
        and _has_same_filters(old, new, bool(inputs.recipe.reading.redact))
        and _has_same_replies(old, new, inputs)
    )


def _has_same_names(recorded: list[str], inputs: CorpusInputs) -> bool:
    """Returns whether the file names match those recorded. A file added to a folder is caught by its time instead."""
    names = {file: printable(file.path.name.encode(errors="replace").decode()) for file in inputs.all_files}
    named = {names[file] for file in inputs.files["train"] if file.is_named}
    return {*recorded} <= {*names.values()} and (len(recorded) == _NAMED_FILES or named <= {*recorded})


def _are_untouched_since(corpus: Corpus, inputs: CorpusInputs) -> bool:
    """Returns whether no input has changed since the corpus was made. ctime also catches a swap for an older file."""
    made = (corpus.folder / CORPUS.manifest).stat().st_mtime_ns
    return all(path.is_file() and path.stat().st_ctime_ns <= made for path in inputs.paths_on_disk())


def _has_same_filters(old: Corpus, new: Corpus, redacts: bool) -> bool:
    """Compares the marks that --drop-overlap, --clean and --redact leave in a report."""
    then, now = read_report(old.folder), read_report(new.folder)
    if any(bool(then.get(key)) != bool(now.get(key)) for key in ("overlap_dropped", "dropped_by_rule")):
        return False
    if any(note["what"].endswith(("are masked", "is renamed")) for note in then.get("notes", ())):
        return redacts
    # Either --redact was not given, or it found nothing. It would have found an e-mail address.
    return not (redacts and any(note["what"].startswith("e-mail") for note in now.get("notes", ())))


def _has_same_replies(old: Corpus, new: Corpus, inputs: CorpusInputs) -> bool:
    """Returns whether both corpora train on the same replies, allowing for changed defaults.

    Today's defaults put fewer replies in the loss than that release's, never more. The user's own choices mean the
    same.
    """
    then, now = _splits_by_exchange(old), _splits_by_exchange(new)
    shared = [(then[key], now[key]) for key in then.keys() & now.keys()]
    reading = inputs.recipe.reading
    chooses_replies, chooses_splits = reading.target_speaker or reading.target_if, len(inputs.files) > 1
    return len(shared) >= _MIN_SHARED * len(then) and not any(
        (after and not before)
        or (chooses_replies and before and not after)
        or (chooses_splits and after and after != before)
        for before, after in shared
    )


def _splits_by_exchange(corpus: Corpus) -> dict[int, frozenset[str]]:
    """Maps the hash of each message and its parent to the splits in which it is a reply to train on."""
    texts = [hash(tuple(corpus.token_ids(node))) for node in range(len(corpus.nodes))]
    parents = corpus.nodes["parent"].tolist()
    keys = {node: hash((texts[parent], texts[node])) for node, parent in enumerate(parents) if parent != NONE}
    splits: dict[int, frozenset[str]] = dict.fromkeys(keys.values(), frozenset())
    for split, replies in corpus.replies.items():
        for node in replies.tolist():
            splits[keys[node]] |= {split}
    return splits


def holds_pii(corpus: Corpus, reading: ReadOptions) -> bool:
    """Returns whether `prepare` would now redact anything in the corpus's messages or its speakers' names."""
    replaced = redacted_messages(_messages(corpus), reading)
    pairs = zip(_messages(corpus), replaced, strict=True)
    return any((old.text, old.speaker) != (new.text, new.speaker) for old, new in pairs)


def _messages(corpus: Corpus) -> Iterator[Message]:
    """Yields the corpus's messages as one thread. The nodes after them are system prompts, which are not redacted."""
    count = sum(split["messages"] for split in read_report(corpus.folder).get("splits", {}).values())
    for node in range(count or len(corpus.nodes)):
        turn, parent = next(corpus.path_to_root(node)), int(corpus.nodes["parent"][node])
        speaker = turn.speaker if isinstance(turn.speaker, str) else None
        yield Message(
            "", str(node), None if parent == NONE else str(parent), speaker, corpus.tokenizer.decode(turn.token_ids)
        )
