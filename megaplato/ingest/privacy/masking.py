"""Replaces the texts that the user names with --mask, in messages' texts, reasoning and tool calls."""

import logging
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence

from megaplato.errors import UserError
from megaplato.ingest.database import Database
from megaplato.ingest.notes import Notes
from megaplato.ingest.privacy.passages import joined, passages_of, with_replacements
from megaplato.ingest.privacy.pii import without_overlaps
from megaplato.ingest.privacy.replacing import CHANGES
from megaplato.ingest.privacy.span import PiiSpan
from megaplato.ingest.spool import decoded_extras, encoded_extras

log = logging.getLogger(__name__)

# Spaces, control characters and direction marks. Any run of them matches any other. NUL separates passages.
GAP = r"[\s\x01-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]+"

_MASK = "[private]"


def mask_texts(db: Database, texts: Sequence[str], notes: Notes) -> None:
    """Masks each of `texts`. This runs after redaction, so it matches a passage as a model was trained on it."""
    patterns = {text: _pattern(text) for text in texts}
    found: Counter[str] = Counter()

    def changes() -> Iterator[tuple[int, str, str | None]]:
        for row, text, encoded in db.rows("SELECT row, text, extras FROM spooled"):
            extras = decoded_extras(encoded)
            whole = joined(passages_of(text, extras)) if encoded else text
            spans = {each: [match.span() for match in pattern.finditer(whole)] for each, pattern in patterns.items()}
            if any(spans.values()):
                found.update(each for each, own in spans.items() if own)
                merged = without_overlaps(PiiSpan("private", *span) for own in spans.values() for span in own)
                text, extras = with_replacements(text, extras, [(span.start, span.end, _MASK) for span in merged])
                yield row, text, encoded_extras(extras)

    db.create_from("masked", CHANGES, changes())
    db.overlay("masked")
    ((count, first),) = db.run("SELECT count(*), min(row) FROM masked")
    if count:
        notes.add_routine(f"message(s) have a text of --mask, which becomes {_MASK}", db.source_of(first), count)
    for text in texts:
        if not found[text]:
            log.warning("--mask %s matches no message, once personal data is redacted.", shlex.quote(text))


def _pattern(text: str) -> re.Pattern[str]:
    """Returns a pattern that matches the text in any case, but not inside a longer word or number."""
    words = [word for word in re.split(GAP, text) if word]
    if not words:
        raise UserError("--mask takes a text that is not blank.")
    before = "(?<![a-z0-9])" if re.match("(?i)[a-z0-9]", words[0][0]) else ""
    after = "(?![a-z0-9])" if re.match("(?i)[a-z0-9]", words[-1][-1]) else ""
    return re.compile(before + GAP.join(map(re.escape, words)) + after, re.IGNORECASE)
