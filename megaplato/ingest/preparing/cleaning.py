"""Drops each message that breaks a rule, and all replies beneath it. `dropped` holds their rows and rules.

Chinese has no spaces and packs a word into a character or two, so a character counts as a word wherever words count.
"""

import re
from collections.abc import Iterable, Iterator

from megaplato.ingest.database import Database
from megaplato.ingest.linking import climb
from megaplato.ingest.preparing.rules import Rules
from megaplato.terminal import progress
from megaplato.text.chinese import han_count
from megaplato.text.tokenizers import Tokenizer

BENEATH = "beneath a dropped message"
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\x{3000}-\x{303f}\x{30fc}\x{ff00}-\x{ffef}"
_LETTERS_IN_A_CHARACTER = 4  # about as many as in the English word for it
_URL = r"(?i)https?://|ftp://|\bwww\.|\b[a-z0-9-]+\.(com|org|net|edu|gov|io|cn|co|ly)/"
_EDGE = rf"[^\pL\pN]|[{_UNSPACED}]"

_COUNT = "length(regexp_replace(text, '{}', '', 'g'))".format
_HAN_BONUS = f"{_LETTERS_IN_A_CHARACTER - 1} * " + _COUNT(r"\P{Han}+")
_LETTER_SHARE = "({0} + {2}) / ({1} + {2})".format(_COUNT(r"[^\pL\pM]+"), _COUNT(r"[\s\pZ]+"), _HAN_BONUS)
_LONGEST_WORD = (
    rf"list_max(list_transform(regexp_extract_all(text, '[^\s\pZ{_UNSPACED}]+'), lambda word: length(word)))"
)
# With an empty word at each end, so that a short answer that borrows the question's words is no copy of it.
_WORD_PAIRS = r"""
SELECT row, parent,
    list_distinct(list_transform(list_zip([''] || words, words || ['']), lambda pair: hash(pair))) AS pairs
FROM (
    SELECT row, messages.parent, regexp_extract_all(lower(text), '\p{Han}|[^\PL\p{Han}]+|\pN+') AS words
    FROM spooled JOIN messages USING (row) ANTI JOIN dropped USING (row)
) WHERE len(words) > 0
"""


def find_repeated(db: Database, rules: Rules) -> None:
    """Over the whole input, before a part is chosen."""
    repeated = "SELECT text_digest FROM messages GROUP BY text_digest HAVING count(*) > ?"
    db.create("repeated", repeated, rules.max_repeats)


def apply_text_rules(db: Database, rules: Rules) -> None:
    """A message that breaks several is counted under the first."""
    tests = [(name, test, value) for name, test, value in _tests(rules) if value is not None]
    cases = " ".join(f"WHEN {test} THEN '{name}'" for name, test, _ in tests)
    db.run(
        f"""INSERT INTO dropped FROM (
            SELECT row, CASE {cases} WHEN text_digest IN (FROM repeated) THEN 'max_repeats' END AS rule
            FROM spooled JOIN (SELECT row, text_digest FROM messages) USING (row)
        ) WHERE rule IS NOT NULL""",
        *(value for _, _, value in tests),
    )
    if rules.max_overlap is not None:
        db.create("worded", _WORD_PAIRS)
        db.run(
            """INSERT INTO dropped SELECT reply.row, 'max_overlap'
            FROM worded AS reply JOIN worded AS before ON before.row = reply.parent
            WHERE len(list_intersect(reply.pairs, before.pairs)) > ? * len(reply.pairs)""",
            rules.max_overlap,
        )


def _tests(rules: Rules) -> Iterator[tuple[str, str, object]]:
    yield "forums", "lower(forum) IN (SELECT unnest(?))", [f.removeprefix("r/") for f in rules.forums or ()] or None
    yield "bots", "lower(speaker) IN (SELECT unnest(?))", [b.removeprefix("u/") for b in rules.bots or ()] or None
    yield "max_characters", "length(text) > ?", rules.max_characters
    yield "urls", "regexp_matches(text, ?)", _URL if rules.urls else None
    yield "max_word", f"{_LONGEST_WORD} > ?", rules.max_word
    yield "min_letters", f"{_LETTER_SHARE} < ?", rules.min_letters
    yield "strings", "regexp_matches(lower(text), ?)", _any_of(rules.strings or ())
    yield "words", "regexp_matches(lower(text), ?)", _any_of(rules.words or (), whole=True)


def _any_of(strings: Iterable[str], whole: bool = False) -> str | None:
    """Never from inside a word, so that r/ is not found in either/or."""
    groups: dict[tuple[bool, bool], list[str]] = {}
    for string in strings:
        opens, closes = (end.isalnum() and not han_count(end) for end in (string[0], string[-1]))
        groups.setdefault((opens, closes and whole), []).append(re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", string))
    patterns = (
        f"(?:^|{_EDGE})" * opens + f"(?:{'|'.join(group)})" + f"(?:$|{_EDGE})" * closes
        for (opens, closes), group in groups.items()
    )
    return "|".join(patterns) or None


def apply_piece_rules(db: Database, rules: Rules, tokenizer: Tokenizer) -> None:
    if rules.min_pieces is None and rules.max_pieces is None:
        return
    db.create("remaining", "SELECT row FROM messages ANTI JOIN dropped USING (row) ORDER BY row")
    with progress("Counting pieces", db.value("SELECT count(*) FROM remaining")) as advance:
        for found, spooled in db.beside_texts("remaining", ["text"]):
            texts, breaches = spooled["text"].to_pylist(), dict[str, list[int]](min_pieces=[], max_pieces=[])
            for row, text, pieces in zip(found["row"].tolist(), texts, tokenizer.encode(texts), strict=True):
                if len(pieces) < (rules.min_pieces or 0) > han_count(text):
                    breaches["min_pieces"].append(row)
                elif rules.max_pieces is not None and len(pieces) > rules.max_pieces:
                    breaches["max_pieces"].append(row)
            for rule, rows in breaches.items():
                db.run("INSERT INTO dropped SELECT unnest(?::BIGINT[]), ?", rows, rule)
            advance(len(texts))


def drop_subtrees(db: Database) -> None:
    db.create("dropped", "FROM dropped SEMI JOIN messages USING (row)")  # without those of other parts
    climb(db, "SELECT row, if(rule IS NULL, parent, NULL) AS parent FROM messages LEFT JOIN dropped USING (row)")
    db.run("INSERT INTO dropped SELECT row, ? FROM tops WHERE row <> top AND top IN (SELECT row FROM dropped)", BENEATH)
    db.create("messages", "FROM messages ANTI JOIN dropped USING (row)")
