"""Encodes the table `messages`, and writes it as a corpus, a batch at a time.

tokens.bin gets the ids of every text. nodes.bin gets a node for each message, in the order of their rows, and then one
for each sentence of knowledge. For a chat template, which may show them, the speakers' names follow. Each split's
.samples file gets the numbers of the nodes that are replies to train on. A node that its tokens do not fully describe
also gets a record.
"""

import logging
import shutil
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from megaplato.data.corpus import NODES, SAMPLES, TOKENS, seal_corpus, token_type
from megaplato.data.records import ENTRY, RECORD_INDEX, RECORDS, NodeRecord, json_line
from megaplato.data.trees import INDEX, NODE, NONE
from megaplato.ingest.database import Database
from megaplato.ingest.preparing.pairing import write_preferences
from megaplato.ingest.preparing.splits import IS_REPLY, IS_SAMPLE, CorpusPart
from megaplato.ingest.preparing.tool_use import KeptExtras
from megaplato.ingest.spool import decoded_extras
from megaplato.terminal import progress
from megaplato.text.message import NO_EXTRAS, SPLITS, Extras
from megaplato.text.tokenizers import Tokenizer
from megaplato.text.tokenizers.chat import ChatTokenizer

log = logging.getLogger(__name__)

# Rows become node numbers. `sample_of` is the index in SPLITS of the split that has the message as a sample.
_NUMBERED = f"""
WITH numbered AS (SELECT row, row_number() OVER (ORDER BY row) - 1 AS node FROM messages)
SELECT messages.row, own.node, coalesce(above.node, {NONE}) AS parent, speaker, role,
    if({IS_SAMPLE}, list_position({list(SPLITS)}, split) - 1, {NONE}) AS sample_of
FROM messages JOIN numbered AS own ON own.row = messages.row LEFT JOIN numbered AS above ON above.row = messages.parent
ORDER BY messages.row
"""
_NAMES = """
WITH speakers AS (SELECT min(row) AS row, speaker AS hash FROM messages WHERE speaker >= 0 GROUP BY speaker)
SELECT hash, speaker FROM speakers JOIN spooled USING (row) ORDER BY hash
"""
# Temporary files for the nodes of knowledge and names, and their records' entries, which go after the messages'.
_SENTENCES, _SENTENCE_INDEX = "sentences.bin", "sentences.index"

ExtrasByIndex = dict[int, tuple[Extras, tuple[str, ...]]]  # extras and tools, by index in a batch, where there are any


class _CorpusWriter:
    def __init__(self, folder: Path, tokenizer: Tokenizer, messages: int) -> None:
        self._folder = folder
        self._tokenizer = tokenizer
        self._messages = messages  # how many there will be
        for name in TOKENS, NODES, *SAMPLES.values(), RECORDS, RECORD_INDEX, _SENTENCES, _SENTENCE_INDEX:
            (folder / name).touch()
        self._tokens = 0  # written so far
        self._record_bytes = 0
        self._sentences = 0
        self._names = 0
        self._lossy = 0  # texts that have the unknown id
        self._highest_role = NONE

    def add(
        self, links: dict[str, np.ndarray], texts: list[str], knowledge: list[tuple[str, ...]], extras_at: ExtrasByIndex
    ) -> None:
        """Writes a batch of messages. `links` has their columns of the table `nodes`."""
        nodes = self._nodes(int(links["node"][0]), texts, extras_at)
        for name in "parent", "speaker", "role":
            nodes[name] = links[name]
        if any(knowledge):
            nodes["knowledge"] = self._add_knowledge(knowledge)
        self._append(NODES, nodes)
        for number, split in enumerate(SPLITS):
            self._append(SAMPLES[split], links["node"][links["sample_of"] == number].astype(INDEX))
        self._highest_role = max(self._highest_role, int(nodes["role"].max()))

    def _add_knowledge(self, knowledge: list[tuple[str, ...]]) -> list[int]:
        """Writes the sentences, and returns the node of each message's last one.

        The lists of a batch form a trie: those that begin alike, such as one persona on every turn, share nodes.
        """
        first = self._messages + self._sentences
        known: dict[tuple[int, str], int] = {}  # a sentence's node, by the node before it and its text
        lasts = []
        for sentences in knowledge:
            node = NONE
            for sentence in sentences:
                node = known.setdefault((node, sentence), first + len(known))
            lasts.append(node)
        nodes = self._nodes(first, [sentence for _, sentence in known], {})
        nodes["parent"] = [parent for parent, _ in known]
        self._append(_SENTENCES, nodes)
        self._sentences += len(known)
        return lasts

    def _nodes(self, first: int, texts: list[str], extras_at: ExtrasByIndex) -> np.ndarray:
        """Writes the texts' tokens and records, and returns their nodes, numbered from `first`, with no links yet."""
        tokens, lengths = self._tokenizer.encode_joined(texts)
        nodes = np.full(len(texts), NONE, NODE)
        nodes["length"] = lengths
        ends = np.cumsum(nodes["length"], dtype=np.int64)
        nodes["start"] = self._tokens + ends - nodes["length"]
        self._append(TOKENS, tokens.astype(token_type(self._tokenizer.size)))
        self._tokens += len(tokens)
        texts_of_unknowns = np.searchsorted(ends, np.flatnonzero(tokens == self._tokenizer.unknown), "right")
        self._lossy += len(np.unique(texts_of_unknowns))
        if isinstance(self._tokenizer, ChatTokenizer):
            self._add_records(
                first, texts, dict.fromkeys(self._altered(texts, tokens, ends), (NO_EXTRAS, ())) | extras_at
            )
        return nodes

    def _altered(self, texts: list[str], tokens: np.ndarray, ends: np.ndarray) -> Iterator[int]:
        """Yields the index of each text that does not survive encoding and decoding exactly."""
        for place, (start, stop) in enumerate(pairwise([0, *ends.tolist()])):
            if self._tokenizer.decode(tokens[start:stop].tolist()) != texts[place]:
                yield place

    def _add_records(self, first: int, texts: list[str], extras_at: ExtrasByIndex) -> None:
        """Writes a record for each index in `extras_at`, and each distinct list of tools once."""
        tools_at: dict[tuple[str, ...], tuple[int, ...]] = {(): ()}
        entries = []
        with (self._folder / RECORDS).open("ab") as file:

            def written(line: bytes) -> tuple[int, int]:
                self._record_bytes += file.write(line)
                return self._record_bytes - len(line), self._record_bytes

            for place, (extras, tools) in sorted(extras_at.items()):
                if tools not in tools_at:
                    tools_at[tools] = written(json_line(tools))
                entries.append((first + place, *written(NodeRecord(texts[place], extras, tools_at[tools]).to_line())))
        self._append(RECORD_INDEX if first < self._messages else _SENTENCE_INDEX, np.array(entries, ENTRY))

    def _append(self, name: str, values: np.ndarray) -> None:
        with (self._folder / name).open("ab") as file:
            file.write(values.tobytes())

    def add_names(self, hashes: np.ndarray, names: list[str]) -> None:
        nodes = self._nodes(self._messages + self._sentences + self._names, names, {})
        nodes["speaker"] = hashes
        self._append(_SENTENCES, nodes)
        self._names += len(names)

    def finish(self, part: CorpusPart | None, has_tool_calls: bool) -> None:
        folder = self._folder
        nodes = self._messages + self._sentences
        for name, rest in (NODES, _SENTENCES), (RECORD_INDEX, _SENTENCE_INDEX):
            with (folder / name).open("ab") as file, (folder / rest).open("rb") as sentences:
                shutil.copyfileobj(sentences, file)
            (folder / rest).unlink()
        if not self._record_bytes:
            (folder / RECORDS).unlink()
            (folder / RECORD_INDEX).unlink()
        if self._lossy:
            log.warning(
                "%s of %s texts lose characters that this tokenizer does not know.", f"{self._lossy:,}", f"{nodes:,}"
            )
        fields = {"highest_role": self._highest_role, "has_knowledge": self._sentences > 0, "part": part}
        seal_corpus(folder, self._tokenizer, fields | {"names": self._names, "has_tool_calls": has_tool_calls})


def _lists(db: Database, column: pa.ChunkedArray) -> list[tuple[str, ...]]:
    """Returns the list at each address. Each is loaded once, and the messages that have it share it."""
    addresses = column.to_pylist()
    loaded = {address: db.list_at(address) for address in set(addresses)}
    return [loaded[address] for address in addresses]


def _extras(db: Database, spooled: pa.Table, kept: KeptExtras) -> ExtrasByIndex:
    if not any(kept):
        return {}
    extras = list(map(decoded_extras, spooled["extras"].to_pylist()))
    if not kept.reasoning:
        extras = [each._replace(reasoning="") for each in extras]
    tools = _lists(db, spooled["tools"]) if kept.tools else [()] * len(extras)
    return {place: pair for place, pair in enumerate(zip(extras, tools, strict=True)) if pair != (NO_EXTRAS, ())}


def write_corpus(db: Database, folder: Path, tokenizer: Tokenizer, kept: KeptExtras, part: CorpusPart | None) -> None:
    """Fills the folder with all of the corpus but its report."""
    db.create("nodes", _NUMBERED)
    count = db.value("SELECT count(*) FROM nodes")
    writer = _CorpusWriter(folder, tokenizer, count)
    with progress("Encoding", count) as advance:
        for links, spooled in db.with_spool_columns("nodes", ["text", "knowledge", "tools", "extras"]):
            writer.add(links, spooled["text"].to_pylist(), _lists(db, spooled["knowledge"]), _extras(db, spooled, kept))
            advance(len(spooled))
    if isinstance(tokenizer, ChatTokenizer):
        for found in db.batches(_NAMES):
            writer.add_names(np.array([hash_ for hash_, _ in found]), [name for _, name in found])
    write_preferences(db, folder)
    writer.finish(part, db.value(f"SELECT count(*) > 0 FROM messages WHERE {IS_REPLY} AND row IN (FROM tool_use)"))
