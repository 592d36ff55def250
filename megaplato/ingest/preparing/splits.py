"""Which threads validate, which belong to a part, and which held-out samples training has seen."""

import logging
import re
from collections.abc import Iterable
from typing import NamedTuple, Self

from megaplato.errors import UserError
from megaplato.ingest.database import Database

log = logging.getLogger(__name__)

IS_SAMPLE = "(target AND parent IS NOT NULL)"
_VALID_SHARE = 0.05
_MAX_VALID_THREADS = 5000


class Part(NamedTuple):
    number: int  # from 1
    parts: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """0 is the same part as N, so that a Slurm array may count from either 0 or 1."""
        found = re.fullmatch(r"(\d{1,9})/([1-9]\d{0,8})", text)
        if not found or int(found[1]) > int(found[2]):
            raise UserError(f"--part takes I/N with I from 1 to N, such as 3/8, not {text}.")
        return cls(int(found[1]) or int(found[2]), int(found[2]))


def keep_part(db: Database, part: Part | None) -> None:
    for table in ("messages", "remarks") if part else ():
        db.create(table, f"FROM {table} WHERE thread % $2 = $1 - 1", *part or ())


def refuse_empty_splits(db: Database, splits: Iterable[str], cause: str) -> None:
    found = {split for (split,) in db.run(f"SELECT DISTINCT split FROM messages WHERE {IS_SAMPLE}")}
    for split in splits:
        if split not in found:
            raise UserError(f"The {split} files hold no reply: {cause}")


def hold_out(db: Database) -> None:
    """Threads are chosen by a digest of their longest text, so that copies of a dialogue stay together."""
    if db.value("SELECT bool_or(split = 'valid') FROM messages"):
        return
    db.create(
        "threads",
        f"""SELECT thread, digest(max((size::UHUGEINT << 64) + text_digest)::VARCHAR) AS hash
        FROM messages WHERE split = 'train' GROUP BY thread HAVING bool_or({IS_SAMPLE})""",
    )
    if (threads := db.value("SELECT count(*) FROM threads")) < 2:
        log.warning("All replies are in one thread, so none is held out. Give --valid FILE to validate.")
        return
    count = min(max(1, round(threads * _VALID_SHARE)), _MAX_VALID_THREADS)
    db.create("threads", "SELECT thread FROM threads ORDER BY hash, thread LIMIT ?", count)
    db.create("messages", "SELECT * REPLACE (if(thread IN (FROM threads), 'valid', split) AS split) FROM messages")


def find_overlap(db: Database) -> None:
    """Makes `overlap`: the held-out samples whose reply and last turn are also a pair in training, but for spelling."""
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
