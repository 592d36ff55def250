"""Drops each message that breaks a rule, and all replies beneath it. In a log, those replies become roots instead.

Each step adds to the table `dropped`, which has a `row` and the `rule` that it broke. `drop_subtrees` comes last, and
removes them from `messages`.

A burst (consecutive messages merged into one) is not dropped for one bad line. The rules on length and on forbidden
content remove only the lines that break them. The other rules judge it as a whole.

Chinese has no spaces and packs a word into a character or two, so a character counts as a word wherever words count.
The rules on a text's form are for prose, so they skip a tool's result and a call that has no text.
"""

import logging
import re
from collections.abc import Iterable, Iterator

import pyarrow as pa

from megaplato.ingest.database import Database
from megaplato.ingest.linking import find_roots
from megaplato.ingest.preparing.rules import CleaningRules
from megaplato.ingest.spool import BURST_LINES
from megaplato.terminal import progress
from megaplato.text.chinese import han_count
from megaplato.text.tokenizers import Tokenizer

log = logging.getLogger(__name__)

BENEATH = "beneath a dropped message"
_BY_LINE = ("max_characters", "urls", "max_word", "strings", "words")  # and max_pieces, in a burst
_BAD_LINES = pa.schema({"row": pa.int64(), "place": pa.int64(), "rule": pa.string()})
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\x{3000}-\x{303f}\x{30fc}\x{ff00}-\x{ffef}"
_LETTERS_IN_A_CHARACTER = 4  # about as many as in the English word for it
_URL = r"(?i)https?://|ftp://|\bwww\.|\b[a-z0-9-]+\.(com|org|net|edu|gov|io|cn|co|ly)/"
_IS_PROSE = "is_result IS NULL AND (called IS NULL OR NOT is_blank(text))"
# SQL for a message's text and extras together. An escaped line feed in the extras' JSON must not join two words.
_CONTENT = r"concat(text, ' ', regexp_replace(extras, '\\+[nrt]', ' ', 'g'))"
_WORD_EDGE = rf"[^\pL\pN]|[{_UNSPACED}]"


def _count_without(characters: str) -> str:
    """Returns SQL for the length of the text once a class of characters is removed from it."""
    return f"length(regexp_replace(text, '{characters}+', '', 'g'))"


# SQL expressions, each a number for a row of `spooled`.
_LETTERS = _count_without(r"[^\pL\pM]")
_NON_SPACES = _count_without(r"[\s\pZ]")
_HAN = _count_without(r"\P{Han}")
_EXTRA_FOR_HAN = f"{_LETTERS_IN_A_CHARACTER - 1} * {_HAN}"
_LETTER_SHARE = f"({_LETTERS} + {_EXTRA_FOR_HAN}) / ({_NON_SPACES} + {_EXTRA_FOR_HAN})"
_LONGEST_WORD = (
    rf"list_max(list_transform(regexp_extract_all(text, '[^\s\pZ{_UNSPACED}]+'), lambda word: length(word)))"
)
# The hashes of each message's pairs of adjacent words. An empty word stands at each end, so that a short answer that
# borrows the question's words does not count as a copy of it.
_WORD_PAIRS = rf"""
SELECT row, parent,
    list_distinct(list_transform(list_zip([''] || words, words || ['']), lambda pair: hash(pair))) AS pairs
FROM (
    SELECT row, messages.parent, regexp_extract_all(lower(text), '\p{{Han}}|[^\PL\p{{Han}}]+|\pN+') AS words
    FROM spooled JOIN messages USING (row) ANTI JOIN dropped USING (row) WHERE {_IS_PROSE}
) WHERE len(words) > 0
"""


def find_repeated(db: Database, rules: CleaningRules) -> None:
    """Makes `repeated`: the texts that occur too often. It must see the whole input, before a part is chosen."""
    repeated = "SELECT text_digest FROM messages GROUP BY text_digest HAVING count(*) > ?"
    db.create("repeated", repeated, rules.max_repeats)


def apply_text_rules(db: Database, rules: CleaningRules) -> None:
    """Applies the rules that need no tokenizer. A message that breaks several is counted under the first."""
    tests = [(name, test, value) for name, test, value in _tests(rules) if value is not None]
    if by_line := [each for each in tests if each[0] in _BY_LINE]:
        cases = " ".join(f"WHEN {test} THEN '{name}'" for name, test, _ in by_line)
        judged = f"SELECT row, place, CASE {cases} END AS rule FROM (SELECT *, true AS is_prose FROM {BURST_LINES})"
        db.create("bad_lines", f"FROM ({judged}) WHERE rule NOTNULL", *(value for _, _, value in by_line))
        _drop_lines(db)
    cases = " ".join(f"WHEN NOT (is_burst AND {name in _BY_LINE}) AND {test} THEN '{name}'" for name, test, _ in tests)
    db.run(
        f"""INSERT INTO dropped FROM (
            SELECT row, CASE {cases}
                WHEN is_prose AND text_digest IN (FROM repeated) THEN 'max_repeats' END AS rule
            FROM (SELECT *, {_IS_PROSE} AS is_prose FROM spooled)
            JOIN (SELECT row, text_digest FROM messages) USING (row) ANTI JOIN dropped USING (row)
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


def _drop_lines(db: Database) -> None:
    """Takes the `bad_lines` out of their bursts, and drops each burst that has no other."""
    db.create("bad_lines", "FROM bad_lines SEMI JOIN messages USING (row) ANTI JOIN dropped USING (row)")
    db.create(
        "shortened",
        f"""SELECT row, trim(string_agg(text, chr(10) ORDER BY place), chr(10)) AS text
        FROM {BURST_LINES} SEMI JOIN bad_lines USING (row) ANTI JOIN bad_lines USING (row, place)
        GROUP BY row HAVING NOT bool_and(is_blank(text))""",
    )
    emptied = "SELECT row, arg_min(rule, place) FROM bad_lines ANTI JOIN shortened USING (row) GROUP BY row"
    db.run(f"INSERT INTO dropped {emptied}")
    if counts := db.run("SELECT rule, count(*) FROM bad_lines SEMI JOIN shortened USING (row) GROUP BY 1 ORDER BY 1"):
        log.info("Cleaning took lines out of bursts: %s.", ", ".join(f"{rule} {count:,}" for rule, count in counts))
        db.overlay("shortened")


def _tests(rules: CleaningRules) -> Iterator[tuple[str, str, object]]:
    """Yields each rule's name, the SQL that is true if it is broken, and that SQL's parameter (None if it is off)."""
    forums = [forum.removeprefix("r/") for forum in rules.forums or ()]
    bots = [bot.removeprefix("u/") for bot in rules.bots or ()]
    yield "forums", "lower(forum) IN (SELECT unnest(?))", forums or None
    yield "bots", "lower(speaker) IN (SELECT unnest(?))", bots or None
    yield "max_characters", "is_prose AND length(text) > ?", rules.max_characters
    yield "urls", "is_prose AND regexp_matches(text, ?)", _URL if rules.urls else None
    yield "max_word", f"is_prose AND {_LONGEST_WORD} > ?", rules.max_word
    yield "min_letters", f"is_prose AND {_LETTER_SHARE} < ?", rules.min_letters
    yield "strings", "is_prose AND regexp_matches(lower(text), ?)", _any_of(rules.strings or ())
    yield "words", f"regexp_matches(lower({_CONTENT}), ?)", _any_of(rules.words or (), whole=True)


def _any_of(strings: Iterable[str], whole: bool = False) -> str | None:
    """Returns a regular expression for any of the strings, or None if there are none.

    A match never begins inside a word, so that r/ is not found in either/or. If `whole`, it never ends inside one.
    """
    groups: dict[tuple[str, str], list[str]] = {}  # keyed by what must come before and after
    for string in strings:
        before = f"(?:^|{_WORD_EDGE})" if _is_in_word(string[0]) else ""
        after = f"(?:$|{_WORD_EDGE})" if whole and _is_in_word(string[-1]) else ""
        escaped = re.sub(
            r"([!-/:-@\[-`{-~])", r"\\\1", string
        )  # ASCII punctuation; DuckDB's RE2 lets no more be escaped
        groups.setdefault((before, after), []).append(escaped)
    patterns = (f"{before}(?:{'|'.join(group)}){after}" for (before, after), group in groups.items())
    return "|".join(patterns) or None


def _is_in_word(character: str) -> bool:
    return character.isalnum() and not han_count(character)


def apply_token_rules(db: Database, rules: CleaningRules, tokenizer: Tokenizer) -> None:
    """Applies the limits on a message's number of tokens."""
    if rules.min_pieces is None and rules.max_pieces is None:
        return
    if rules.max_pieces is not None:
        db.create_from("bad_lines", _BAD_LINES, _long_lines(db, rules.max_pieces, tokenizer))
        _drop_lines(db)
    others = f"SELECT row FROM dropped UNION ALL SELECT row FROM spooled WHERE NOT ({_IS_PROSE})"
    db.create("remaining", f"SELECT row FROM messages ANTI JOIN ({others}) USING (row) ORDER BY row")
    with progress("Counting tokens", db.value("SELECT count(*) FROM remaining")) as advance:
        for found, spooled in db.with_spool_columns("remaining", ["text", "is_burst"]):
            texts, are_bursts = spooled["text"].to_pylist(), spooled["is_burst"].to_pylist()
            breaches: dict[str, list[int]] = {"min_pieces": [], "max_pieces": []}
            encoded = zip(found["row"].tolist(), texts, are_bursts, tokenizer.encode(texts), strict=True)
            for row, text, is_burst, token_ids in encoded:
                if rules.min_pieces is not None and max(len(token_ids), han_count(text)) < rules.min_pieces:
                    breaches["min_pieces"].append(row)
                elif rules.max_pieces is not None and len(token_ids) > rules.max_pieces and not is_burst:
                    breaches["max_pieces"].append(row)
            for rule, rows in breaches.items():
                db.run("INSERT INTO dropped SELECT unnest(?::BIGINT[]), ?", rows, rule)
            advance(len(texts))


def _long_lines(db: Database, most: float, tokenizer: Tokenizer) -> Iterator[tuple[int, int, str]]:
    """Yields a row of `bad_lines` for each line of a burst that has too many tokens."""
    for row, place, text in db.rows(f"SELECT row, place, text FROM {BURST_LINES} SEMI JOIN messages USING (row)"):
        if len(tokenizer.encode([text])[0]) > most:
            yield row, place, "max_pieces"


def drop_subtrees(db: Database) -> None:
    """Removes the dropped messages, and all beneath them, from `messages`."""
    db.create("dropped", "FROM dropped SEMI JOIN messages USING (row)")  # removes those of other parts
    # In a log, all later messages lie beneath a dropped one but hardly depend on it, so its replies become roots.
    is_cut_loose = "parent IN (SELECT row FROM dropped) AND row IN (SELECT row FROM spooled WHERE in_log)"
    db.create("messages", f"SELECT * REPLACE (if({is_cut_loose}, NULL, parent) AS parent) FROM messages")
    # With each dropped message cut from its parent, it is the root of all that lies beneath it.
    find_roots(db, "SELECT row, if(rule IS NULL, parent, NULL) AS parent FROM messages LEFT JOIN dropped USING (row)")
    db.run("INSERT INTO dropped SELECT row, ? FROM tops WHERE row <> top AND top IN (SELECT row FROM dropped)", BENEATH)
    db.create("messages", "FROM messages ANTI JOIN dropped USING (row)")
