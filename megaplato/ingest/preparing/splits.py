"""Which threads validate, which belong to a part, and which held-out samples training has seen.

Each thread has a hash of its longest message, and validates if that hash is in the lowest 5% of all possible ones. Its
side thus depends on its own content alone, not on the other files, and copies of a dialogue are on the same side.
Threads with the same hash are a group, which is never parted.
"""

import logging
import re
from collections.abc import Iterable
from typing import NamedTuple, Self

from megaplato.errors import UserError
from megaplato.ingest.database import Database

log = logging.getLogger(__name__)

IS_SAMPLE = "(target AND parent IS NOT NULL)"  # SQL, of a row of `messages`
VALID_SHARE = 0.05
_MAX_VALID_THREADS = 5000
_MAY_MOVE_BACK = "Its copies go with it. With other files added, it may change sides."

# The longest message is the greatest pair of a size and a digest, packed into one number.
_THREADS = f"""
SELECT thread, digest(max((size::UHUGEINT << 64) + text_digest)::VARCHAR) AS hash
FROM messages WHERE split = 'train' GROUP BY thread HAVING bool_or({IS_SAMPLE})
"""


class Part(NamedTuple):
    """One of several shares of the threads, each of which becomes a corpus of its own."""

    number: int  # from 1
    parts: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads I/N. Part 0 is the same as part N, so that a Slurm array may count from either 0 or 1."""
        found = re.fullmatch(r"(\d{1,9})/([1-9]\d{0,8})", text)
        if not found or int(found[1]) > int(found[2]):
            raise UserError(f"--part takes I/N with I from 1 to N, such as 3/8, not {text}.")
        return cls(int(found[1]) or int(found[2]), int(found[2]))


def keep_part(db: Database, part: Part | None) -> None:
    """Drops the threads of all other parts."""
    if part:
        for table in "messages", "remarks":
            db.create(table, f"FROM {table} WHERE thread % ? = ?", part.parts, part.number - 1)


def refuse_empty_splits(db: Database, splits: Iterable[str], cause: str) -> None:
    """Stops if one of these splits has no sample."""
    found = {split for (split,) in db.run(f"SELECT DISTINCT split FROM messages WHERE {IS_SAMPLE}")}
    for split in splits:
        if split not in found:
            raise UserError(f"The {split} files hold no reply: {cause}")


def hold_out(db: Database, share: float) -> None:
    """Moves about a `share` of the training threads to the validation split, unless that has samples already."""
    if db.value(f"SELECT bool_or(split = 'valid' AND {IS_SAMPLE}) FROM messages"):
        return
    db.create("threads", _THREADS)
    db.create("hash_groups", "SELECT hash, count(*) AS threads FROM threads GROUP BY hash")
    groups = db.value("SELECT count(*) FROM hash_groups")
    if groups < 2:
        log.warning(
            "All replies are in one thread, or in threads with the same longest message, so none is held out. Give "
            "--valid FILE to validate or, for a log with times, a --session-gap that cuts it."
        )
        return
    held = _groups_below_threshold(db, int(share * 2**64))
    if not held:
        # The lowest group that fits under the cap, or else the lowest.
        held = [db.value("SELECT hash FROM hash_groups ORDER BY threads > ?, hash LIMIT 1", _MAX_VALID_THREADS)]
        log.info("No thread falls in the validation split by its content, so one is moved there. %s", _MAY_MOVE_BACK)
    elif len(held) == groups:
        held.pop()
        log.info("Every thread falls in the validation split by its content, so one trains. %s", _MAY_MOVE_BACK)
    db.create("threads", "SELECT thread FROM threads WHERE hash IN (SELECT unnest(?::UBIGINT[]))", held)
    db.create("messages", "SELECT * REPLACE (if(thread IN (FROM threads), 'valid', split) AS split) FROM messages")


def _groups_below_threshold(db: Database, threshold: int) -> list[int]:
    """Their hashes, from the lowest up. A group that would take the split past its cap is left in training."""
    candidates = db.run(
        "SELECT hash, threads FROM hash_groups WHERE hash < ? AND threads <= ? ORDER BY hash LIMIT ?",
        threshold,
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
    """Makes `overlap`: the held-out samples whose reply and last turn have the same wording as a pair in training."""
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
