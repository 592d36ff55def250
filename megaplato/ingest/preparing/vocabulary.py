"""Trains a corpus's own tokenizer."""

import logging
import re

from megaplato.errors import UserError
from megaplato.ingest.database import Database
from megaplato.ingest.privacy.pii import masked
from megaplato.text.chinese import han_count
from megaplato.text.tokenizers.lossless import CHINESE_SIZE, DEFAULT_SIZE, LosslessTokenizer

log = logging.getLogger(__name__)

LARGE_CHINESE = 5_000_000  # Chinese characters
# The tokenizer's trainer holds all its input in memory, many times over.
_MAX_TEXTS = 1_000_000
_MAX_BYTES = 40_000_000
MAX_KNOWLEDGE_CHARACTERS = 10_000_000
_LONG_NUMBER = re.compile(r"\d{5,}")  # with ids to spare, even one that occurs once would become a token
_TRAINING = "messages ANTI JOIN dropped USING (row) WHERE split = 'train'"


def trained_tokenizer(db: Database, size: int | None) -> LosslessTokenizer:
    """Trains a tokenizer on the training messages that cleaning kept, or on a subset chosen by their ids' hashes."""
    ((count, total),) = db.run(f"SELECT count(*), sum(size) FROM {_TRAINING}")
    if not count:
        raise UserError("Cleaning has dropped every message. Loosen its rules with --rule NAME=VALUE.")
    share = min(1, _MAX_TEXTS / count, _MAX_BYTES / total)
    sampled = f"spooled SEMI JOIN (SELECT row FROM {_TRAINING} AND key % 1000000 < ? * 1000000) USING (row)"
    texts = [text for (text,) in db.run(f"SELECT text FROM {sampled} ORDER BY row", share)]
    # System prompts are not redacted in the corpus, but a vocabulary is exported, so no PII may reach it.
    texts += map(masked, _knowledge_of(db, sampled, share)[: len(texts)])
    texts = [_LONG_NUMBER.sub(" ", text) for text in texts]
    if size is None:
        chinese = sum(map(han_count, texts))
        # Much Chinese in the whole corpus, and more than a quarter of the characters.
        is_chinese = chinese / share >= LARGE_CHINESE and 4 * chinese > sum(map(len, texts))
        size = CHINESE_SIZE if is_chinese else DEFAULT_SIZE
    log.info("Training a tokenizer of %s ids on %s texts.", f"{size:,}", f"{len(texts):,}")
    tokenizer = LosslessTokenizer.train(texts, size)
    if tokenizer.size < size:
        log.info("The text is too small for %s ids, so the vocabulary has %s.", f"{size:,}", f"{tokenizer.size:,}")
    return tokenizer


def _knowledge_of(db: Database, sampled: str, share: float) -> list[str]:
    """Returns the distinct sentences of the sampled messages' knowledge, sorted. Past a limit, hashes choose."""
    query = f"""SELECT any_value(knowledge) FROM {sampled} WHERE knowledge IS NOT NULL
        GROUP BY knowledge_hash ORDER BY knowledge_hash"""
    sentences: set[str] = set()
    characters = 0
    for (address,) in db.run(query, share):
        new = set(db.list_at(address)) - sentences
        sentences |= new
        characters += sum(map(len, new))
        if characters > MAX_KNOWLEDGE_CHARACTERS:
            break
    return sorted(sentences)
