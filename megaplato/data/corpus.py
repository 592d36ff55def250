"""The memory-mapped tree store. Each message is kept once, and a sample is assembled by walking up from its reply."""

import shlex
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike, NDArray

from megaplato.config import PLATO_TURNS, SampleLayout
from megaplato.data.layout import Sample, Turn, lay_out
from megaplato.errors import UserError
from megaplato.folders import FolderFormat
from megaplato.text.message import SPLITS
from megaplato.text.tokenizers import load_tokenizer

REPORT = "report.json"
CORPUS = FolderFormat("corpus", 1, "corpus.json", ("tokenizer", "tokens.bin", "nodes.bin", "*.samples", REPORT))
NONE = -1
_UNLIMITED = 2**31 - 1
INDEX = np.dtype("<i8")
# A node is a message or a sentence of knowledge. A message points to the last sentence of its knowledge, and each
# sentence has the one before as its parent.
NODE = np.dtype(
    [("start", INDEX), ("parent", INDEX), ("knowledge", INDEX), ("length", "<i4"), ("speaker", "<i4"), ("role", "<i2")]
)

Indices = NDArray[np.int64]


def token_type(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 2**16 else "<u4")


class Corpus:
    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise UserError(
                f"There is no corpus at {folder}. Build one with `megaplato prepare FILE"
                f"{'' if folder.exists() else ' --out ' + shlex.quote(str(folder))}`, and give its folder as data.path."
                + " Several are written data.path=[a,b]."
                * ("," in str(folder))
            )
        self.folder = folder
        manifest = CORPUS.read_manifest(folder)
        self.fingerprint: str = manifest["fingerprint"]
        self.highest_role: int = manifest["highest_role"]
        self.has_knowledge: bool = manifest["has_knowledge"]
        self.part: tuple[int, ...] = tuple(manifest.get("part") or ())  # its number, and how many there are
        self.tokenizer = load_tokenizer(folder)
        self.tokens = self._map("tokens.bin", token_type(self.tokenizer.size), manifest["tokens"])
        self.nodes = self._map("nodes.bin", NODE, manifest["nodes"])
        # Per split, the nodes that are replies to learn.
        self.replies = {split: self._map(f"{split}.samples", INDEX, manifest["samples"][split]) for split in SPLITS}

    def _map(self, name: str, dtype: DTypeLike, count: int) -> np.ndarray:
        path = self.folder / name
        if not path.is_file() or path.stat().st_size != count * np.dtype(dtype).itemsize:
            raise UserError(f"{path} is missing or has the wrong size. Copy or prepare the corpus again.")
        return np.asarray(np.memmap(path, dtype, mode="r")) if count else np.empty(0, dtype)

    def path_to_root(self, node: int) -> Iterator[Turn]:
        while node != NONE:
            start, node, _, length, speaker, role = self.nodes[node].item()
            pieces = self.tokens[start : start + length].tolist()
            yield Turn(pieces, None if speaker == NONE else speaker, None if role == NONE else role)

    def pieces(self, node: int) -> list[int]:
        return next(self.path_to_root(node)).pieces

    def sample(self, reply: int, layout: SampleLayout, pieces: list[int] | None = None) -> Sample | None:
        """With `pieces`, a false pair: the same speaker says those instead."""
        path = self.path_to_root(reply)
        response = next(path)
        if pieces is not None:
            response = response._replace(pieces=pieces)
        sentences = self.path_to_root(self.nodes["knowledge"][reply]) if layout.max_knowledge else ()
        return lay_out(path, response, [sentence.pieces for sentence in sentences][::-1], layout, self.tokenizer)

    def lengths(self, replies: Indices, layout: SampleLayout) -> Indices:
        """How many tokens of each `sample` the model is fed, which is all but the last; 0 for a skipped sample.

        Every rank needs these for a whole step, so they come from lengths alone, for all samples at once.
        """
        prefixes = (self._plato_prefixes if layout.style == "plato" else self._prefixes)(replies, layout)
        return (prefixes + self.target_counts(replies, layout)) * (prefixes > 0)

    def target_counts(self, replies: Indices, layout: SampleLayout) -> Indices:
        return np.minimum(self.nodes["length"][replies].astype(np.int64) + 1, layout.max_response - 1)

    def context_lengths(self, replies: Indices, limit: int) -> Indices:
        """The tokens of each whole context, or `limit` + 1 for a longer one."""
        used, misfit = self._climb(self.nodes["parent"][replies], np.full(len(replies), limit - 1), None)
        return np.where(misfit == NONE, used, limit) + 1

    def _prefixes(self, replies: Indices, layout: SampleLayout) -> Indices:
        known = np.zeros(len(replies), np.int64)
        if layout.max_knowledge:
            known, _ = self._climb(self.nodes["knowledge"][replies], np.full(len(replies), _UNLIMITED), None)
            known = np.minimum(known + (known > 0), layout.max_knowledge)
        room = layout.max_context + layout.max_knowledge - known - 1
        context, misfit = self._climb(self.nodes["parent"][replies], room, layout.max_turns)
        if layout.truncate_first_turn:
            cut = (misfit != NONE) & (self.nodes["parent"][misfit] == NONE) & (room - context >= 2)
            context = np.where(cut, room, context)
        return (1 + context + known) * (context > 0)

    def _plato_prefixes(self, replies: Indices, layout: SampleLayout) -> Indices:
        room = np.full(len(replies), _UNLIMITED)
        context, _ = self._climb(self.nodes["parent"][replies], room, layout.max_turns, layout.max_utterance)
        known, _ = self._climb(self.nodes["knowledge"][replies], room, PLATO_TURNS, layout.max_sentence)
        return np.minimum(context, layout.max_context) + np.minimum(known, layout.max_knowledge)

    def _climb(
        self, starts: Indices, room: Indices, max_nodes: int | None, max_length: int = _UNLIMITED
    ) -> tuple[Indices, Indices]:
        """From each start towards the root: the tokens of the whole nodes that fit, and the first that does not."""
        used, misfit = np.zeros_like(room), np.full_like(room, NONE)
        climbing = np.flatnonzero(starts != NONE)
        at, depth = starts[climbing], 0
        while len(climbing) and depth != max_nodes:
            nodes = self.nodes[at]
            needed = used[climbing] + np.minimum(nodes["length"], max_length) + 1
            fits = needed <= room[climbing]
            used[climbing[fits]] = needed[fits]
            misfit[climbing[~fits]] = at[~fits]
            goes_on = fits & (nodes["parent"] != NONE)
            climbing, at, depth = climbing[goes_on], nodes["parent"][goes_on], depth + 1
        return used, misfit
