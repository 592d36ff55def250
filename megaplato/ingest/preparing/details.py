"""Warns of personal details that a corpus keeps, since a model that learns them may repeat them."""

import logging
from collections import Counter

from megaplato.ingest.database import Database
from megaplato.ingest.redacting import CLUE, KINDS, masked

log = logging.getLogger(__name__)

_MOST_TEXTS = 10_000
_LIKELY = f"""SELECT left(text, 10000), source FROM spooled SEMI JOIN messages USING (row)
WHERE regexp_matches(text, ?) ORDER BY row LIMIT {_MOST_TEXTS}"""


def warn_of_details(db: Database) -> None:
    """Looks closely at the first texts that may have any."""
    likely = db.run(_LIKELY, CLUE)
    found: Counter[str] = Counter()
    first = None
    for text, source in likely:
        found += masked(text)[1]
        if found and first is None:
            first = source
    if found:
        log.warning(
            "The texts hold %s%s, which a model may repeat. --redact masks them. The first: %s.",
            "at least " if len(likely) == _MOST_TEXTS else "",
            ", ".join(f"{count:,} {KINDS[kind]}" for kind, count in found.most_common()),
            first,
        )
