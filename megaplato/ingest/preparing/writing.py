"""Encodes the table `messages`, and writes it as a corpus, a batch at a time.

tokens.bin gets the ids of every text. nodes.bin gets a node for each message, in the order of their rows, and then one
for each sentence of knowledge. For a chat template, which may show them, the speakers' names follow. Each split's
.samples file gets the numbers of the nodes that are replies to learn.
"""

import logging
import shutil
from pathlib import Path

import numpy as np

from megaplato.data.corpus import NODES, SAMPLES, TOKENS, seal_corpus, token_type
from megaplato.data.trees import INDEX, NODE, NONE
from megaplato.ingest.database import Database
from megaplato.ingest.preparing.splits import IS_SAMPLE, Part
from megaplato.ingest.spool import BATCH_ROWS
from megaplato.terminal import progress
from megaplato.text.message import SPLITS
from megaplato.text.tokenizers import Tokenizer
from megaplato.text.tokenizers.chat import ChatTokenizer

log = logging.getLogger(__name__)

# Rows become node numbers. `sample_of` is the place in SPLITS of the split that has the message as a sample.
_NUMBERED = f"""
WITH numbered AS (SELECT row, row_number() OVER (ORDER BY row) - 1 AS node FROM messages)
SELECT messages.row, own.node, coalesce(above.node, {NONE}) AS parent, speaker, role,
    if({IS_SAMPLE}, list_position({list(SPLITS)}, split) - 1, {NONE}) AS sample_of
FROM messages JOIN numbered AS own ON own.row = messages.row LEFT JOIN numbered AS above ON above.row = messages.parent
ORDER BY messages.row
"""
_NAMES = """
SELECT speakers.speaker AS hash, spooled.speaker AS name, row_number() OVER (ORDER BY speakers.speaker) - 1 AS place
FROM speakers JOIN spooled USING (row) ORDER BY place
"""
_SENTENCES = "sentences.bin"  # the nodes of knowledge and of names, until they can follow those of the messages


class _Store:
    def __init__(self, folder: Path, tokenizer: Tokenizer, messages: int) -> None:
        self._folder = folder
        self._tokenizer = tokenizer
        self._messages = messages  # how many there will be
        for name in TOKENS, NODES, *SAMPLES.values(), _SENTENCES:
            (folder / name).touch()
        self._tokens = 0  # written so far
        self._sentences = 0
        self._names = 0
        self._lossy = 0  # texts that have the unknown id
        self._highest_role = NONE

    def add(self, links: dict[str, np.ndarray], texts: list[str], knowledge: list[tuple[str, ...]]) -> None:
        """Writes a batch of messages. `links` has their columns of the table `nodes`."""
        nodes = self._nodes(texts)
        for name in "parent", "speaker", "role":
            nodes[name] = links[name]
        if any(knowledge):
            nodes["knowledge"] = self._add_knowledge(knowledge)
        self._append(NODES, nodes)
        for number, split in enumerate(SPLITS):
            self._append(SAMPLES[split], links["node"][links["sample_of"] == number].astype(INDEX))
        self._highest_role = max(self._highest_role, int(nodes["role"].max()))

    def _add_knowledge(self, knowledge: list[tuple[str, ...]]) -> list[int]:
        """Writes the sentences, and gives the node of each message's last one.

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
        nodes = self._nodes([sentence for _, sentence in known])
        nodes["parent"] = [parent for parent, _ in known]
        self._append(_SENTENCES, nodes)
        self._sentences += len(known)
        return lasts

    def _nodes(self, texts: list[str]) -> np.ndarray:
        """Writes the texts' tokens, and gives their nodes, with no links yet."""
        tokens, lengths = self._tokenizer.encode_joined(texts)
        nodes = np.full(len(texts), NONE, NODE)
        nodes["length"] = lengths
        ends = np.cumsum(nodes["length"], dtype=np.int64)
        nodes["start"] = self._tokens + ends - nodes["length"]
        self._append(TOKENS, tokens.astype(token_type(self._tokenizer.size)))
        self._tokens += len(tokens)
        texts_of_unknowns = np.searchsorted(ends, np.flatnonzero(tokens == self._tokenizer.unknown), "right")
        self._lossy += len(np.unique(texts_of_unknowns))
        return nodes

    def _append(self, name: str, values: np.ndarray) -> None:
        with (self._folder / name).open("ab") as file:
            file.write(values.tobytes())

    def add_names(self, hashes: np.ndarray, names: list[str]) -> None:
        nodes = self._nodes(names)
        nodes["speaker"] = hashes
        self._append(_SENTENCES, nodes)
        self._names += len(names)

    def finish(self, part: Part | None) -> None:
        folder = self._folder
        nodes = self._messages + self._sentences
        with (folder / NODES).open("ab") as file, (folder / _SENTENCES).open("rb") as sentences:
            shutil.copyfileobj(sentences, file)
        (folder / _SENTENCES).unlink()
        if self._lossy:
            log.warning(
                "%s of %s texts lose characters that this tokenizer does not know.", f"{self._lossy:,}", f"{nodes:,}"
            )
        fields = {"highest_role": self._highest_role, "has_knowledge": self._sentences > 0, "part": part}
        seal_corpus(folder, self._tokenizer, fields | {"names": self._names})


def write_store(db: Database, folder: Path, tokenizer: Tokenizer, part: Part | None) -> None:
    """Fills the folder with all of the corpus but its report."""
    db.create("nodes", _NUMBERED)
    count = db.value("SELECT count(*) FROM nodes")
    store = _Store(folder, tokenizer, count)
    with progress("Encoding", count) as advance:
        for links, spooled in db.beside_texts("nodes", ["text", "knowledge"]):
            addresses = spooled["knowledge"].to_pylist()
            # Each list is loaded once, and the messages that have it share it.
            loaded = {address: db.knowledge_at(address) if address else () for address in set(addresses)}
            store.add(links, spooled["text"].to_pylist(), [loaded[address] for address in addresses])
            advance(len(spooled))
    if isinstance(tokenizer, ChatTokenizer):
        db.create("speakers", "SELECT min(row) AS row, speaker FROM messages WHERE speaker >= 0 GROUP BY speaker")
        db.create("names", _NAMES)
        for start in range(0, db.value("SELECT count(*) FROM names"), BATCH_ROWS):
            found = db.run(
                "SELECT hash, name FROM names WHERE place >= ? AND place < ? ORDER BY place", start, start + BATCH_ROWS
            )
            store.add_names(np.array([hash_ for hash_, _ in found]), [name for _, name in found])
    store.finish(part)
