"""Trains a corpus's own tokenizer."""

import logging

from megaplato.errors import UserError
from megaplato.ingest.database import Database
from megaplato.text.chinese import han_count
from megaplato.text.tokenizers.lossless import CHINESE_SIZE, DEFAULT_SIZE, LosslessTokenizer

log = logging.getLogger(__name__)

LARGE_CHINESE = 5_000_000  # Chinese characters
_MAX_TEXTS, _MAX_BYTES = 1_000_000, 40_000_000  # the trainer holds them all in memory, many times over
_TRAINING = "messages ANTI JOIN dropped USING (row) WHERE split = 'train'"


def trained_tokenizer(db: Database, size: int | None) -> LosslessTokenizer:
    ((count, total),) = db.run(f"SELECT count(*), sum(size) FROM {_TRAINING}")
    if not count:
        raise UserError("Cleaning has dropped every message. Loosen its rules with --rule NAME=VALUE.")
    share = min(1, _MAX_TEXTS / count, _MAX_BYTES / total)
    drawn = f"spooled SEMI JOIN (SELECT row FROM {_TRAINING} AND key % 1000000 < ? * 1000000) USING (row)"
    texts = [text for (text,) in db.run(f"SELECT text FROM {drawn} ORDER BY row", share)]
    sentences = f"SELECT DISTINCT unnest(knowledge) FROM {drawn} ORDER BY 1 LIMIT {len(texts)}"
    texts += [text for (text,) in db.run(sentences, share)]
    if size is None:
        chinese = sum(map(han_count, texts))
        is_chinese = chinese / share >= LARGE_CHINESE and 4 * chinese > sum(map(len, texts))
        size = CHINESE_SIZE if is_chinese else DEFAULT_SIZE
    log.info("Training a tokenizer of %s ids on %s texts.", f"{size:,}", f"{len(texts):,}")
    tokenizer = LosslessTokenizer.train(texts, size)
    if tokenizer.size < size:
        log.info("The text is too small for %s ids, so the vocabulary has %s.", f"{size:,}", f"{tokenizer.size:,}")
    return tokenizer
