"""A prepared corpus: every message once, as token ids in memory-mapped reply trees.

    tokens.bin       [tokens]   the ids of all messages and sentences of knowledge, end to end
    nodes.bin        [nodes]    a record for each of those, as trees.py describes
    SPLIT.samples    [samples]  the nodes that are replies to train on
    SPLIT.pairs, SPLIT.labels   which replies people preferred, if any are rated: see preferences.py
    records.*                   the exact texts, calls and tools of the nodes that need them: see records.py
    checksums.bin    [pages]    a CRC-32 for each page of the files above, in that order
    threads-KEY/                an index for data.style=thread, which a run adds: see threads/index.py
    .run-KEY.lock               a note of an unfinished run that needs it: see unfinished_runs.py

If its tokenizer has a chat template, the last nodes are the speakers' names, in the order of their hashes.

No sample is stored. One is assembled by climbing from its reply to the root, so any sample layout can be applied later.
A small corpus is checked whole when it is opened. A large one is checked page by page, as its samples are read.
"""

import hashlib
import json
import os
import shlex
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from megaplato.config import SampleLayout
from megaplato.data.checked_files import CHECKSUMS, REMEDY, CheckedFile, attach_checksums, write_checksums
from megaplato.data.layouts import style_of
from megaplato.data.layouts.chat import Chat
from megaplato.data.preferences import LABEL, LABELS, PAIR, PAIRS, PREFERENCE_FILES
from megaplato.data.records import ENTRY, RECORD_INDEX, RECORDS, NodeRecord, NodeRecords
from megaplato.data.sample import Sample, TextTurn, Turn
from megaplato.data.trees import INDEX, NODE, NONE, Indices, climb
from megaplato.data.unfinished_runs import unfinished_run_on
from megaplato.errors import UserError
from megaplato.folders import TOKENIZER_FILES, WORK, FolderFormat, required
from megaplato.text.message import NO_EXTRAS, SPLITS
from megaplato.text.tokenizers import Tokenizer, load_tokenizer

TOKENS, NODES, REPORT = "tokens.bin", "nodes.bin", "report.json"
SAMPLES = {split: f"{split}.samples" for split in SPLITS}
_DATA_FILES = (TOKENS, NODES, *SAMPLES.values())
_RECORD_FILES = (RECORD_INDEX, RECORDS)
INDEX_FILES = "index.json", "segments.bin", "excerpts.bin"
_INDEX_FOLDER = "threads-" + "[0-9a-f]" * 16
_INDEXES = (
    _INDEX_FOLDER,
    *(f"{_INDEX_FOLDER}/{name}" for name in (*INDEX_FILES, TOKENS, *SAMPLES.values(), CHECKSUMS)),
    *(f".{_INDEX_FOLDER}{ending}" for ending in (".lock", WORK)),  # what building one leaves, if it is killed
)
_CONTENTS = (*_DATA_FILES, *PREFERENCE_FILES, *_RECORD_FILES, CHECKSUMS, REPORT, *TOKENIZER_FILES, *_INDEXES)

BYTES_CHECKED_AT_ONCE = 2**26
_SPOT_CHECKS = 16  # pages of each file of a large corpus, so that widespread damage shows before training starts


def _stored_fingerprint(folder: Path) -> str | None:
    with suppress(UserError), CORPUS.parsing(folder) as manifest:
        return required(manifest, "fingerprint", str)
    return None


def _refuse_to_strand_a_run(folder: Path, new: Path) -> None:
    """Refuses to replace a corpus that an unfinished run needs.

    The same corpus may be written again, as by a script that prepares and then resumes.
    """
    old = _stored_fingerprint(folder)
    if old and old != _stored_fingerprint(new) and (run := unfinished_run_on(folder, old)):
        raise UserError(
            f"The run in {run} has not finished, and can go on only with the corpus that is in {folder}, so that is "
            "not replaced. Choose another --out, or first finish or delete the run."
        )


CORPUS = FolderFormat("corpus", 2, "corpus.json", _CONTENTS, guard=_refuse_to_strand_a_run)


def token_type(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 2**16 else "<u4")


def _new_fingerprint(tokenizer: Tokenizer) -> "hashlib.blake2b":
    """Returns the hash that becomes a corpus's fingerprint once it has been updated with each data file in turn."""
    return hashlib.blake2b(tokenizer.fingerprint.encode(), digest_size=8)


def seal_corpus(folder: Path, tokenizer: Tokenizer, fields: dict[str, Any]) -> None:
    """Completes a corpus whose data files are in `folder`: adds the tokenizer, the checksums and the manifest."""
    tokenizer.save(folder)
    fingerprint = _new_fingerprint(tokenizer)
    has_records = (folder / RECORDS).exists()
    has_preferences = (folder / PAIRS["train"]).exists()
    names = _DATA_FILES + (PREFERENCE_FILES if has_preferences else ()) + (_RECORD_FILES if has_records else ())
    write_checksums(folder, names, fingerprint.update)

    def count(name: str, dtype: np.dtype) -> int:
        return (folder / name).stat().st_size // dtype.itemsize

    measured = {
        "fingerprint": fingerprint.hexdigest(),
        "tokenizer": tokenizer.fingerprint,
        "checksums": CHECKSUMS,
        "tokens": count(TOKENS, token_type(tokenizer.size)),
        "nodes": count(NODES, NODE),
        "samples": {split: count(name, INDEX) for split, name in SAMPLES.items()},
    }
    if has_preferences:
        measured["pairs"] = {split: count(name, PAIR) for split, name in PAIRS.items()}
        measured["labels"] = {split: count(name, LABEL) for split, name in LABELS.items()}
    if has_records:
        measured |= {"records": count(RECORD_INDEX, ENTRY), "record_bytes": count(RECORDS, np.dtype("u1"))}
    CORPUS.write_manifest(folder, measured | fields)


def read_report(folder: Path) -> dict[str, Any]:
    """Returns what `prepare` found, or nothing if the file is gone or damaged, since a corpus is whole without it."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / REPORT).read_bytes()))
    return {}


def forget_cached_misses(folder: Path) -> None:
    """Lets this host see a folder that another has just made, such as the quick start's corpus from rank 0.

    NFS remembers for up to a minute that a name was missing, unless the folder above that name is opened.
    """
    for parent in reversed(folder.parents):
        with suppress(OSError):
            os.scandir(parent).close()


def _no_corpus(folder: Path) -> UserError:
    out = "" if folder.exists() else f" --out {shlex.quote(str(folder))}"
    message = (
        f"There is no corpus at {folder}. Build one with `megaplato prepare FILE{out}`, and give its folder as "
        "data.path."
    )
    if "," in str(folder):
        message += " Several are written data.path=[a,b]."
    return UserError(message)


def _split_files(
    folder: Path, names: dict[str, str], dtype: np.dtype, counts: dict[str, Any]
) -> dict[str, CheckedFile]:
    return {split: CheckedFile(folder / name, dtype, required(counts, split, int)) for split, name in names.items()}


class Corpus:
    """Reads one prepared corpus from its memory-mapped files."""

    def __init__(self, folder: Path, bytes_to_check: int = BYTES_CHECKED_AT_ONCE, *, is_replay: bool = False) -> None:
        """Opens a corpus. If its files take no more than `bytes_to_check`, they are checked whole now.

        `is_replay` marks a fine-tune's replay data. That has only the beginnings of a model's own answers, so their end
        tokens are not in the loss.
        """
        forget_cached_misses(folder)
        if not folder.is_dir():
            raise _no_corpus(folder)
        self.folder = folder
        self.is_replay = is_replay
        with CORPUS.parsing(folder) as manifest:
            self.fingerprint = required(manifest, "fingerprint", str)
            self.highest_role = required(manifest, "highest_role", int)
            self.has_knowledge = required(manifest, "has_knowledge", bool)
            self.has_tool_calls = bool(manifest.get("has_tool_calls"))
            self._names = int(manifest.get("names", 0))
            self.part: tuple[int, ...] = ()  # its number and the count of parts, if it is one of several
            if manifest.get("part"):
                number, parts = map(int, required(manifest, "part", list))
                self.part = number, parts
            self.tokenizer = load_tokenizer(folder)
            if manifest.get("tokenizer", self.tokenizer.fingerprint) != self.tokenizer.fingerprint:
                raise UserError(f"The tokenizer in {folder} is not the one that the corpus was made with. {REMEDY}")
            dtype = token_type(self.tokenizer.size)
            self._tokens = CheckedFile(folder / TOKENS, dtype, required(manifest, "tokens", int))
            self._nodes = CheckedFile(folder / NODES, NODE, required(manifest, "nodes", int))
            self._samples = _split_files(folder, SAMPLES, INDEX, required(manifest, "samples", dict))
            pairs, labels = {}, {}
            if "pairs" in manifest:
                pairs = _split_files(folder, PAIRS, PAIR, required(manifest, "pairs", dict))
                labels = _split_files(folder, LABELS, LABEL, required(manifest, "labels", dict))
            record_files = []
            if "records" in manifest:
                record_files.append(CheckedFile(folder / RECORD_INDEX, ENTRY, required(manifest, "records", int)))
                record_files.append(CheckedFile(folder / RECORDS, "u1", required(manifest, "record_bytes", int)))
        self._name_of = lru_cache(2**14)(self._find_name)
        # The replies of a thread ask for the same turns, and most threads for the same system prompt.
        self._record_of = lru_cache(2**10)(self._find_record)
        self._texts_up_to = lru_cache(64)(self._find_texts)
        self.tokens = self._tokens.values
        self.nodes = self._nodes.values
        self.replies = {split: file.values for split, file in self._samples.items()}  # the nodes to train on
        self.pairs = {split: pairs[split].values if pairs else np.empty(0, PAIR) for split in SPLITS}
        self.labels = {split: labels[split].values if labels else np.empty(0, LABEL) for split in SPLITS}

        self._tree_files = [self._nodes, *self._samples.values(), *pairs.values(), *labels.values()]
        files = [self._tokens, *self._tree_files, *record_files]
        self._is_checked = sum(len(file.bytes) for file in files) <= bytes_to_check
        self._records = NodeRecords(record_files[0], record_files[1], self._is_checked) if record_files else None
        if "checksums" in manifest:
            attach_checksums(folder, files)
        elif self._is_checked:
            self._check_fingerprint(files)
        for file in files:
            file.check_pages(range(0, file.pages, 1 if self._is_checked else 1 + file.pages // _SPOT_CHECKS))

    def _check_fingerprint(self, files: list[CheckedFile]) -> None:
        """Checks a corpus that has no checksums, by hashing all of its files."""
        fingerprint = _new_fingerprint(self.tokenizer)
        for file in files:
            fingerprint.update(file.bytes)
        if fingerprint.hexdigest() != self.fingerprint:
            raise UserError(
                f"The corpus in {self.folder} is damaged: its files or its tokenizer do not match its fingerprint. "
                + REMEDY
            )

    def replies_at(self, split: str, indices: Indices) -> Indices:
        """Returns the nodes of the split's replies at these indices."""
        return self.replies[split][indices] if self._is_checked else self._samples[split].at(indices)

    def check_trees(self) -> None:
        """Checks all of `nodes`, `replies`, `pairs` and `labels`, for a caller that is about to read them whole."""
        for file in [] if self._is_checked else self._tree_files:
            file.check_pages(range(file.pages))

    def speaker(self, hashed: int) -> str | int | None:
        """Returns the name of the speaker with this hash, or the hash itself if the corpus stores no names."""
        if hashed == NONE:
            return None
        return self._name_of(hashed) if self._names else hashed

    def _find_name(self, hashed: int) -> str:
        node = bisect_left(self.nodes["speaker"], hashed, lo=len(self.nodes) - self._names)
        if node == len(self.nodes) or self.nodes["speaker"][node] != hashed:
            raise self.damaged_nodes()
        return self._find_record(node).text

    def token_ids(self, node: int) -> list[int]:
        if not self._is_checked:
            self._nodes.check_values(node, node + 1)
        start, _, _, length, _, _ = self.nodes[node].item()
        if not self._is_checked:
            self._tokens.check_values(start, start + length)
        return self.tokens[start : start + length].tolist()

    def path_to_root(self, node: int) -> Iterator[Turn]:
        """Yields the node's own turn, then its parent's, and so on."""
        while node != NONE:
            token_ids = self.token_ids(node)
            _, parent, _, _, speaker, role = self.nodes[node].item()
            if parent == node:  # zeros, in a corpus that has no checksums
                raise self.damaged_nodes()
            yield Turn(token_ids, self.speaker(speaker), None if role == NONE else role)
            node = parent

    def knowledge(self, node: int) -> list[list[int]]:
        """Returns the token ids of each sentence of a message's knowledge, in order."""
        return self.sentences(self.nodes["knowledge"][node])

    def sentences(self, last: int) -> list[list[int]]:
        """Returns the token ids of each sentence of the knowledge that ends at the node `last`."""
        return [sentence.token_ids for sentence in self.path_to_root(last)][::-1]

    def text_turn(self, node: int) -> TextTurn:
        """Returns a message with its exact text."""
        record = self._record_of(node)
        _, _, _, _, speaker, role = self._node(node)
        return TextTurn(record.text, self.speaker(speaker), None if role == NONE else role, record.extras)

    def knowledge_texts(self, node: int) -> tuple[str, ...]:
        """Returns the exact sentences of a message's knowledge, in order."""
        _, _, last, _, _, _ = self._node(node)
        return self._texts_up_to(last)

    def tools(self, node: int) -> tuple[str, ...]:
        """Returns the definitions of the tools that a message is offered."""
        return self._records.tools(self._record_of(node)) if self._records else ()

    def _node(self, node: int) -> tuple[int, ...]:
        if not self._is_checked:
            self._nodes.check_values(node, node + 1)
        return self.nodes[node].item()

    def _find_record(self, node: int) -> NodeRecord:
        stored = self._records and self._records.find(node)
        return stored or NodeRecord(self.tokenizer.decode(self.token_ids(node)), NO_EXTRAS, ())

    def _find_texts(self, last: int) -> tuple[str, ...]:
        """Returns the sentences of the knowledge that ends in this one."""
        nodes = [] if last == NONE else [last, *self.ancestors(last)]
        return tuple(self._find_record(node).text for node in reversed(nodes))

    def ancestors(self, node: int) -> Iterator[int]:
        """Yields the node's parent, then that one's, and so on."""
        while (parent := self._node(node)[1]) != NONE:
            if parent == node:  # zeros, in a corpus that has no checksums
                raise self.damaged_nodes()
            yield (node := parent)

    def chat(self, reply: int, turns: Sequence[TextTurn], layout: SampleLayout) -> Chat:
        """Returns a reply after these turns, as a chat template takes it."""
        knowledge = self.knowledge_texts(reply) if layout.max_knowledge else ()
        tools = () if style_of(layout).shows_names else self.tools(reply)  # a group calls none
        return Chat(turns, self.text_turn(reply), knowledge, tools, layout, self.tokenizer)

    def sample(self, reply: int, layout: SampleLayout, token_ids: list[int] | None = None) -> Sample | None:
        """Returns the reply in its context, or None if it is skipped. Given `token_ids`, they replace its text."""
        return style_of(layout).corpus_sample(self, reply, token_ids)

    def lengths(self, replies: Indices, layout: SampleLayout) -> Indices:
        """Returns the number of input tokens of each `sample`, which is all but its last, or 0 for a skipped one.

        Every rank needs these for a whole step, so they come from the nodes alone, for all samples at once.
        """
        try:
            prefixes = style_of(layout).prefix_lengths(self.nodes, replies)
        except IndexError:  # in pages that no sample has checked yet
            raise self.damaged_nodes() from None
        return np.where(prefixes > 0, prefixes + self.target_counts(replies, layout), 0)

    def target_counts(self, replies: Indices, layout: SampleLayout) -> Indices:
        """Returns how many tokens of each reply are in the loss: its own and the closing one, as far as they fit."""
        return np.minimum(self.nodes["length"][replies].astype(np.int64) + 1, layout.max_response - 1)

    def context_lengths(self, replies: Indices, limit: int) -> Indices:
        """Returns the length of each whole context, or `limit` + 1 for a longer one."""
        used, misfit = climb(self.nodes, self.nodes["parent"][replies], np.full(len(replies), limit - 1))
        return np.where(misfit == NONE, used, limit) + 1

    def damaged_nodes(self) -> UserError:
        return UserError(f"{self.folder / NODES} is damaged: its messages do not form trees. {REMEDY}")
