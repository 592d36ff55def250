"""Warns of personal details that a corpus keeps, since a model that learns them may repeat them."""

import logging
from collections import Counter

from megaplato.ingest.database import Database
from megaplato.ingest.redacting import CLUE, KINDS, masked

log = logging.getLogger(__name__)

_SURVEYED = 20_000  # messages
_LIKELY = """SELECT left(text, 10000), source FROM spooled SEMI JOIN messages USING (row)
WHERE CASE WHEN row % ? = 0 THEN regexp_matches(text, ?) END ORDER BY row"""


def warn_of_details(db: Database) -> None:
    """In a large corpus, it looks at messages that are evenly spread through it."""
    step = db.value("SELECT count(*) FROM messages") // _SURVEYED + 1
    likely = db.run(_LIKELY, step, CLUE)
    found: Counter[str] = Counter()
    first = None
    for text, source in likely:
        found += masked(text)[1]
        if found and first is None:
            first = source
    if found:
        log.warning(
            "The texts hold %s%s, which a model may repeat. --redact masks them. The first: %s.",
            "at least " if step > 1 else "",
            ", ".join(f"{count:,} {KINDS[kind]}" for kind, count in found.most_common()),
            first,
        )
