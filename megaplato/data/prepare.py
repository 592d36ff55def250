"""Builds a corpus: links the messages, splits them, trains a tokenizer and writes the store."""

import hashlib
import logging
import tempfile
from collections.abc import Iterable, Mapping
from itertools import compress, islice
from pathlib import Path

import numpy as np

from megaplato.data.corpus import CORPUS, INDEX, NONE, SPLITS, Indices, token_type
from megaplato.data.forest import Forest
from megaplato.data.message import Message
from megaplato.data.tokenizers import Tokenizer
from megaplato.data.tokenizers.lossless import MAX_SIZE, MIN_SIZE, LosslessTokenizer
from megaplato.errors import UserError
from megaplato.seeds import derive_seed

log = logging.getLogger(__name__)

DEFAULT_VOCAB_SIZE = 8001
_VALID_SHARE = 0.05
_MAX_VALID_THREADS = 5000
_MAX_TOKENIZER_TEXTS = 1_000_000


def prepare(sources: Mapping[str, Iterable[Message]], folder: Path, vocabulary: Tokenizer | int) -> str:
    """`sources` maps splits to their messages; `vocabulary` is a tokenizer or the size of a new one. Gives a report."""
    if isinstance(vocabulary, int) and not MIN_SIZE <= vocabulary <= MAX_SIZE:
        raise UserError(f"A vocabulary has from {MIN_SIZE} to {MAX_SIZE:,} ids, not {vocabulary}. 260 are fixed.")
    with CORPUS.writing(folder) as partial, tempfile.TemporaryFile("w+", encoding="ascii", dir=partial) as spool:
        forest = Forest(spool)
        for split, messages in sources.items():
            forest.add(split, messages)
        threads = forest.column("thread")
        is_reply = (forest.column("target") == 1) & (forest.column("parent") != NONE)
        thread_splits = np.array([SPLITS.index(split) for split, _ in forest.threads], np.int64)
        for split in sources:
            if not (is_reply & (thread_splits[threads] == SPLITS.index(split))).any():
                raise UserError(
                    f"The {split} files hold no reply: no message has text and a parent, and is a target. "
                    "`megaplato convert FILE` shows how a file is read."
                )
        if "valid" not in sources:
            thread_splits[_validation_threads(forest, np.unique(threads[is_reply]))] = SPLITS.index("valid")
        in_split = {split: thread_splits[threads] == number for number, split in enumerate(SPLITS)}
        replies = {split: np.flatnonzero(is_reply & in_split[split]) for split in SPLITS}

        tokenizer = _trained(forest, in_split["train"], vocabulary) if isinstance(vocabulary, int) else vocabulary
        tokens = _write(partial, forest, replies, tokenizer)

    counts = np.bincount(thread_splits, minlength=len(SPLITS))
    rows = [
        f"  {split}: {len(replies[split]):,} samples in {n:,} threads"
        for split, n in zip(SPLITS, counts, strict=True)
        if n
    ]
    return "\n".join([f"{folder}: {forest.messages:,} messages, {tokens:,} tokens, {tokenizer.size:,} ids", *rows])


def _validation_threads(forest: Forest, with_replies: Indices) -> list[int]:
    """Chosen by a hash of their longest texts, so that copies of a dialogue stay together whatever their names."""
    candidates = [thread for thread in with_replies.tolist() if forest.threads[thread][0] == "train"]
    if len(candidates) < 2:
        log.warning("All replies are in one thread, so none is held out. Give --valid FILE to validate.")
        return []
    longest = [(0, 0)] * len(forest.threads)
    is_message = forest.column("target") != NONE
    for thread, text in compress(zip(forest.column("thread"), forest.texts(), strict=True), is_message):
        if len(text) >= longest[thread][0]:
            longest[thread] = max(longest[thread], (len(text), derive_seed(text)))
    candidates.sort(key=lambda thread: (derive_seed(*longest[thread]), forest.threads[thread][1]))
    return candidates[: min(max(1, round(len(candidates) * _VALID_SHARE)), _MAX_VALID_THREADS)]


def _trained(forest: Forest, in_training: np.ndarray, size: int) -> Tokenizer:
    drawn = np.random.default_rng(0).random(len(forest)) < _MAX_TOKENIZER_TEXTS / in_training.sum()
    texts = list(compress(forest.texts(), in_training & drawn))
    log.info("Training a tokenizer on %s texts.", f"{len(texts):,}")
    tokenizer = LosslessTokenizer.train(texts, size)
    if tokenizer.size < size:
        log.info("The text is too small for %s ids, so the vocabulary has %s.", f"{size:,}", f"{tokenizer.size:,}")
    return tokenizer


def _write(folder: Path, forest: Forest, replies: dict[str, Indices], tokenizer: Tokenizer) -> int:
    """Gives the number of tokens."""
    digest = hashlib.blake2b(tokenizer.fingerprint.encode(), digest_size=8)

    def append(name: str, values: np.ndarray) -> None:
        digest.update(content := values.tobytes())
        with (folder / name).open("ab") as file:
            file.write(content)

    nodes, texts, done, lossy = forest.nodes(), forest.texts(), 0, 0
    while encoded := tokenizer.encode(list(islice(texts, 10_000))):
        append("tokens.bin", np.array([id_ for ids in encoded for id_ in ids], token_type(tokenizer.size)))
        nodes["length"][done : done + len(encoded)] = [len(ids) for ids in encoded]
        done += len(encoded)
        lossy += sum(tokenizer.unknown in ids for ids in encoded)
    if lossy:
        log.warning("%s of %s texts lose characters that this tokenizer does not know.", f"{lossy:,}", f"{done:,}")
    ends = np.cumsum(nodes["length"], dtype=np.int64)
    nodes["start"] = ends - nodes["length"]
    append("nodes.bin", nodes)
    for split in SPLITS:
        append(f"{split}.samples", replies[split].astype(INDEX))
    tokenizer.save(folder)
    manifest = {
        "fingerprint": digest.hexdigest(),
        "tokens": int(ends[-1]),
        "nodes": len(nodes),
        "samples": {split: len(replies[split]) for split in SPLITS},
        "highest_role": int(nodes["role"].max()),
        "has_knowledge": bool((nodes["knowledge"] != NONE).any()),
    }
    CORPUS.write_manifest(folder, manifest)
    return int(ends[-1])
