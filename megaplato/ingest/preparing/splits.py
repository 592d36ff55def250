"""Decides which threads are held out, which belong to a part, and which held-out samples are in training too.

A thread is hashed by its longest message, and goes to validation if that hash is in the lowest 5% of the range. Its
split thus depends on its own content alone, not on the other files, and copies of a dialogue share a split. Threads
with the same hash are a group, which is never divided. `finetune` takes the next 5% as its test split.

A thread with a rejected reply is hashed by its prompt instead, so that all pairs with one prompt share a split.
"""

import logging
import re
from collections.abc import Iterable
from typing import NamedTuple, Self

from megaplato.errors import UserError
from megaplato.ingest.database import Database

log = logging.getLogger(__name__)

IS_REPLY = "(target AND parent IS NOT NULL)"  # SQL, of a row of `messages`: some objective trains on it
IS_SAMPLE = f"({IS_REPLY} AND NOT is_bad)"  # a reply that supervised training uses too
VALID_SHARE = 0.05
_MAX_VALID_THREADS = 5000  # and as many for the test split
# A test split is filled up to as many groups as a confidence interval needs, but to no more than a tenth of all.
_ENOUGH_TO_TEST, _GROUPS_TO_SPARE_ONE = 5, 10
_BAD_GROUPS_TO_SHARE = 10  # with this many groups that have a bad reply, each held-out split gets one
_HAS_SAMPLE_AMONG = "has_sample AND hash IN (SELECT unnest(?::UBIGINT[]))"  # SQL, of a row of `hash_groups`
_MAY_MOVE = "With other files added, such a thread and its duplicates may move to another split."

# The longest message is the greatest pair of a size and a digest, packed into one number.
# That is signed, since DuckDB is far slower to turn a UHUGEINT into text.
_THREADS = f"""
WITH contested AS (
    SELECT thread, min(parent) AS question, min(knowledge_hash) AS instructions
    FROM rated JOIN (SELECT row, knowledge_hash FROM as_read) USING (row) WHERE rejected GROUP BY thread
)
SELECT thread, bool_or({IS_SAMPLE}) AS has_sample, bool_or({IS_REPLY} AND is_bad) AS has_bad, digest(coalesce(
    sum(text_digest) FILTER (row <= question)::VARCHAR || concat(' ', min(instructions)),
    max((size::HUGEINT << 64) + text_digest)::VARCHAR
)) AS hash
FROM messages LEFT JOIN contested USING (thread) WHERE split = 'train' GROUP BY thread HAVING bool_or({IS_REPLY})
"""


class CorpusPart(NamedTuple):
    """One of several partitions of the threads, each of which becomes a corpus of its own."""

    number: int  # from 1
    parts: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads I/N. Part 0 is the same as part N, so that a Slurm array may count from either 0 or 1."""
        found = re.fullmatch(r"(\d{1,9})/([1-9]\d{0,8})", text)
        if not found or int(found[1]) > int(found[2]):
            raise UserError(f"--part takes I/N with I from 1 to N, such as 3/8, not {text}.")
        return cls(int(found[1]) or int(found[2]), int(found[2]))


def keep_part(db: Database, part: CorpusPart | None) -> None:
    """Drops the threads of all other parts."""
    if part:
        for table in "messages", "remarks", "rated":
            db.create(table, f"FROM {table} WHERE thread % ? = ?", part.parts, part.number - 1)


def _splits_with_replies(db: Database) -> set[str]:
    return {split for (split,) in db.run(f"SELECT DISTINCT split FROM messages WHERE {IS_REPLY}")}


def refuse_empty_splits(db: Database, splits: Iterable[str], cause: str) -> None:
    """Raises a UserError if one of these splits has no reply, or if training has no good one."""
    found = _splits_with_replies(db)
    for split in splits:
        if split not in found:
            raise UserError(f"The {split} files hold no reply: {cause}")
        if split == "train" and not db.run(f"FROM messages WHERE {IS_SAMPLE} AND split = 'train' LIMIT 1"):
            raise UserError(
                "The train files hold no good reply: each that is left is rejected or has a thumb down. If a table's "
                "column means something else, --column label= or --column rating= ignores it."
            )


def hold_out(db: Database, valid_share: float, test_share: float) -> None:
    """Moves about these shares of the training threads to the validation and test splits.

    A split that has replies already gets none, and with validation data given, nothing is held out.
    """
    given = _splits_with_replies(db)
    if "valid" in given:
        return
    db.create("threads", _THREADS)
    db.create(
        "hash_groups",
        "SELECT hash, count(*) AS threads, bool_or(has_sample) AS has_sample, bool_or(has_bad) AS has_bad "
        "FROM threads GROUP BY hash",
    )
    groups = db.value("SELECT count(*) FROM hash_groups")
    if groups < 2:
        log.warning(
            "All replies are in one thread, or in threads with the same longest message, so none is held out. Give "
            "--valid FILE to validate or, for a log with times, a --session-gap that cuts it."
        )
        return
    valid = _groups_between(db, 0, valid_share) or _lowest_groups(db, "validation", 1, [])
    test = []
    if test_share and "test" not in given:
        test = [each for each in _groups_between(db, valid_share, valid_share + test_share) if each not in valid]
        if (lacking := min(_ENOUGH_TO_TEST, groups // _GROUPS_TO_SPARE_ONE) - len(test)) > 0:
            test += _lowest_groups(db, "test", lacking, valid + test)
    _share_bad_replies(db, valid, test)
    with_samples = db.run(f"SELECT hash FROM hash_groups WHERE {_HAS_SAMPLE_AMONG}", valid + test)
    if with_samples and len(with_samples) == db.value("SELECT count(*) FROM hash_groups WHERE has_sample"):
        spared = next(each for each in reversed(valid + test) if (each,) in with_samples)
        (test if spared in test else valid).remove(spared)
        log.info("Every thread falls in a held-out split by its content, so one trains. %s", _MAY_MOVE)
    _add_samples(db, valid, test)
    for split, hashes in ("valid", valid), ("test", test):
        held = "SELECT thread FROM threads WHERE hash IN (SELECT unnest(?::UBIGINT[]))"
        db.run(f"UPDATE messages SET split = ? WHERE thread IN ({held})", split, hashes)


def _share_bad_replies(db: Database, valid: list[int], test: list[int]) -> None:
    """Leaves training a group with a bad reply and, if there are enough of them, gives one to each held-out split."""
    # The limit is more than both splits can hold.
    lowest = "SELECT hash FROM hash_groups WHERE has_bad ORDER BY threads > ?, hash LIMIT ?"
    bad = [hash_ for (hash_,) in db.run(lowest, _MAX_VALID_THREADS, 2 * _MAX_VALID_THREADS + _BAD_GROUPS_TO_SHARE)]
    taken = {*valid, *test}
    free = [each for each in bad if each not in taken]
    if bad and not free:
        name, held = ("test", test) if bad[-1] in test else ("validation", valid)
        held.remove(bad[-1])
        log.info("Every thread with a bad reply falls in a held-out split, so one trains. %s", _MAY_MOVE)
        if not held:
            held += _lowest_groups(db, name, 1, [bad[-1], *valid, *test])
        if not valid:
            valid.append(test.pop())
    if len(bad) < _BAD_GROUPS_TO_SHARE:
        return
    among = "FROM hash_groups WHERE has_bad AND hash IN (SELECT unnest(?::UBIGINT[])) LIMIT 1"
    for name, held in ("validation", valid), ("test", test):
        if held and len(free) > 1 and not db.run(among, held):
            held.append(free.pop(0))
            log.info("No bad reply falls in the %s split, so it gets a thread that has one. %s", name, _MAY_MOVE)


def _add_samples(db: Database, valid: list[int], test: list[int]) -> None:
    """Gives one more group to a held-out split that has only bad replies, if training can spare one."""
    for held in valid, test:
        if held and not db.run(f"FROM hash_groups WHERE {_HAS_SAMPLE_AMONG} LIMIT 1", held):
            free = f"SELECT hash FROM hash_groups WHERE has_sample AND NOT ({_HAS_SAMPLE_AMONG})"
            held += [hash_ for (hash_,) in db.run(f"{free} ORDER BY has_bad, hash LIMIT 2", valid + test)[:-1]]


def _lowest_groups(db: Database, split: str, count: int, taken: list[int]) -> list[int]:
    """Returns the free groups with the lowest hashes, for a split that is too small. Oversized groups come last."""
    log.info("Too few threads fall in the %s split by their content, so it gets %d more. %s", split, count, _MAY_MOVE)
    free = "SELECT hash FROM hash_groups WHERE hash NOT IN (SELECT unnest(?::UBIGINT[]))"
    return [row[0] for row in db.run(f"{free} ORDER BY threads > ?, hash LIMIT ?", taken, _MAX_VALID_THREADS, count)]


def _groups_between(db: Database, low: float, high: float) -> list[int]:
    """Returns the hashes in this fraction of the range, in order, except groups that would overfill a split."""
    candidates = db.run(
        "SELECT hash, threads FROM hash_groups WHERE hash >= ? AND hash < ? AND threads <= ? ORDER BY hash LIMIT ?",
        int(low * 2**64),
        int(high * 2**64),
        _MAX_VALID_THREADS,
        _MAX_VALID_THREADS,
    )
    held = []
    room = _MAX_VALID_THREADS
    for hash_, threads in candidates:
        if threads <= room:
            held.append(hash_)
            room -= threads
    return held


def find_overlap(db: Database) -> None:
    """Makes `overlap`: the held-out samples whose reply and previous turn are worded like a training sample's."""
    db.create(
        "overlap",
        """WITH held AS (
            SELECT reply.row, reply.wording AS said, before.wording AS heard
            FROM messages AS reply JOIN messages AS before ON before.row = reply.parent
            WHERE reply.split <> 'train' AND before.split <> 'train' AND reply.target
        ), trained AS (
            SELECT reply.wording AS said, before.wording AS heard
            FROM messages AS reply JOIN messages AS before ON before.row = reply.parent
            WHERE reply.split = 'train' AND reply.wording IN (SELECT said FROM held)
        ) SELECT row FROM held SEMI JOIN trained USING (said, heard)""",
    )
