"""Turns the ratings of sibling replies into pairs, and gives single replies their labels.

    rated      each reply that has a rating, or a rejected sibling
    judged     the same once `messages` is final, with the `fault` that keeps a reply out of all pairs
    grouped    the replies with no fault, each assigned to a group of its family
    candidates every two replies of a group, with the `fault` that keeps them from being a pair
    pairs      the `chosen` and the `rejected` row of each pair
    labels     whether a `row` `is_good`

A family is the rated replies to one message. A large one is split into groups round-robin, best first. So each group
spans the whole range of ratings, and the pairs grow only linearly with the family.
"""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from megaplato.data.preferences import GROUP_SIZE, LABEL, LABELS, PAIR, PAIRS
from megaplato.ingest.database import Database
from megaplato.text.message import SPLITS

_MIN_VOTES = 2  # as in SHP. A comment starts with its author's own vote

# The faults of single replies, in the order in which they are counted.
_DROPPED = "a reply is blank or dropped"
_OVERLAPS = "a reply is also in training"
_CONTEXT = "a reply is only context"
_FEW_VOTES = f"a reply has fewer than {_MIN_VOTES} votes"
_ACROSS_GROUPS = f"in different groups of {GROUP_SIZE}"

_HAS_RATING = "rejected OR thumb NOTNULL OR rank NOTNULL OR score NOTNULL"  # SQL, of a row of `as_read`
_RATED = f"""
WITH replies AS (
    SELECT reply.row, reply.parent, above.thread, rejected, thumb, rank, score, time, {_HAS_RATING} AS has_rating
    FROM (SELECT row, parent FROM messages UNION ALL FROM blanks) AS reply
    JOIN messages AS above ON above.row = reply.parent JOIN as_read ON as_read.row = reply.row
)
SELECT *, parent IN (SELECT parent FROM replies WHERE rejected) AS is_contested
FROM replies WHERE has_rating OR is_contested
"""
_JUDGED = f"""
SELECT rated.*, split, CASE
    WHEN messages.parent ISNULL THEN '{_DROPPED}'
    WHEN ? AND row IN (FROM overlap) THEN '{_OVERLAPS}'
    WHEN NOT target THEN '{_CONTEXT}'
    WHEN time NOTNULL AND score < {_MIN_VOTES} AND thumb ISNULL AND rank ISNULL AND NOT is_contested THEN '{_FEW_VOTES}'
END AS fault FROM rated LEFT JOIN messages USING (row)
"""
_BY_RATING = "rejected, thumb DESC NULLS LAST, rank NULLS LAST, score DESC NULLS LAST, row"
# Texts are compared as they will be stored, since redaction can make two the same.
_GROUPED = f"""
SELECT judged.*, reply_hash, prompt, min(row) OVER (PARTITION BY thread) AS opening,
    (row_number() OVER (family ORDER BY {_BY_RATING}) - 1) % ceil(count(*) OVER family / {GROUP_SIZE})::BIGINT AS bucket
FROM judged JOIN (
    SELECT row, hash(text, called, if(?, extras ->> 'reasoning', NULL)) AS reply_hash,
        hash(knowledge_hash, if(?, tools_hash, NULL)) AS prompt
    FROM spooled
) USING (row) WHERE fault ISNULL WINDOW family AS (PARTITION BY parent)
"""
# `lead` is positive if `a` is the better. The first kind of rating that both have, and in which they differ, decides.
_CANDIDATES = f"""
SELECT split, opening, parent, bucket, if(lead > 0, a, b) AS chosen, if(lead > 0, b, a) AS rejected, CASE
    WHEN NOT has_one_prompt THEN 'different system prompts or tools'
    WHEN is_same THEN 'the same text'
    WHEN lead ISNULL THEN 'a tie'
    WHEN marked ISNULL AND has_few_votes THEN '{_FEW_VOTES}'
    WHEN marked ISNULL AND sign(lead) * later < 0 THEN 'the reply with more votes is the earlier'
END AS fault FROM (
    SELECT a.split, a.opening, parent, bucket, a.row AS a, b.row AS b,
        a.prompt = b.prompt AS has_one_prompt, a.reply_hash = b.reply_hash AS is_same,
        coalesce(
            nullif(b.rejected::INT - a.rejected::INT, 0), nullif(a.thumb::INT - b.thumb::INT, 0),
            nullif(b.rank - a.rank, 0)
        ) AS marked,
        coalesce(marked, nullif(a.score - b.score, 0)) AS lead,
        a.time - b.time AS later,
        later NOTNULL AND least(a.score, b.score) < {_MIN_VOTES} AS has_few_votes
    FROM grouped AS a JOIN grouped AS b USING (parent, bucket) WHERE a.row < b.row
)
"""
_LABELS = """
SELECT split, opening, parent, bucket, row, coalesce(thumb, balance > 0) AS is_good FROM grouped LEFT JOIN (
    SELECT row, sum(gain) AS balance
    FROM (SELECT chosen AS row, 1 AS gain FROM pairs UNION ALL SELECT rejected, -1 FROM pairs) GROUP BY row
) USING (row) WHERE thumb NOTNULL OR balance <> 0
"""
_ORDER = "ORDER BY opening, parent, bucket"
_PAIRS_OF_NODES = f"""
SELECT better.node, worse.node FROM pairs
JOIN (SELECT row, node FROM nodes) AS better ON better.row = chosen
JOIN (SELECT row, node FROM nodes) AS worse ON worse.row = rejected WHERE split = ? {_ORDER}, chosen, rejected
"""
_LABELS_OF_NODES = f"""
SELECT node, is_good FROM labels JOIN (SELECT row, node FROM nodes) USING (row) WHERE split = ? {_ORDER}, row
"""


def find_rated(db: Database) -> None:
    """Makes the table `rated`. It runs straight after linking, so that replies dropped later can be counted."""
    has_ratings = db.value(f"SELECT bool_or({_HAS_RATING}) FROM as_read")
    db.create("rated", _RATED if has_ratings else f"{_RATED} LIMIT 0")


def find_preferences(db: Database, drops_overlap: bool, keeps_tools: bool, keeps_reasoning: bool) -> dict[str, Any]:
    """Makes the other tables if any reply is rated, and returns what the report says of them."""
    if not db.value("SELECT count(*) FROM rated"):
        return {}
    db.create("judged", _JUDGED, drops_overlap)
    db.create("grouped", _GROUPED, keeps_reasoning, keeps_tools)
    db.create("candidates", _CANDIDATES)
    db.create("pairs", "FROM candidates WHERE fault ISNULL")
    db.create("labels", _LABELS)
    found = {
        "pairs": _count_by_split(db, "pairs"),
        "good": _count_by_split(db, "labels WHERE is_good"),
        "bad": _count_by_split(db, "labels WHERE NOT is_good"),
        "left_out": dict(_left_out(db).most_common()),
    }
    return {"preferences": found} if found["left_out"] or _has_preferences(db) else {}


def _has_preferences(db: Database) -> bool:
    return bool(db.value("SELECT count(*) FROM rated") and db.run("(SELECT 1 FROM pairs UNION SELECT 1 FROM labels)"))


def _count_by_split(db: Database, rows: str) -> dict[str, int]:
    return dict.fromkeys(SPLITS, 0) | dict(db.run(f"SELECT split, count(*) FROM {rows} GROUP BY split"))


def _left_out(db: Database) -> Counter[str]:
    """Returns how many candidate pairs each fault excludes. Those across groups are counted without being listed."""
    faults = [_DROPPED, _OVERLAPS, _CONTEXT, _FEW_VOTES]
    remaining = [_count_candidates(db, faults[:count]) for count in range(len(faults) + 1)]
    left_out = Counter({fault: remaining[place] - remaining[place + 1] for place, fault in enumerate(faults)})
    left_out[_ACROSS_GROUPS] = remaining[-1] - db.value("SELECT count(*) FROM candidates")
    within_groups = db.run("SELECT fault, count(*) FROM candidates WHERE fault NOTNULL GROUP BY fault ORDER BY fault")
    return left_out + Counter(dict(within_groups))  # which leaves out the zeros


def _count_candidates(db: Database, faults: list[str]) -> int:
    """Returns the number of pairs of rated siblings in which neither has one of these faults."""
    sizes = "SELECT count(*) AS n FROM judged WHERE fault ISNULL OR NOT list_contains(?::TEXT[], fault) GROUP BY parent"
    return db.value(f"SELECT coalesce(sum(n * (n - 1) // 2), 0) FROM ({sizes})", faults)


def write_preferences(db: Database, folder: Path) -> None:
    """Writes the pairs and the labels, if there are any. The table `nodes` gives each row's node."""
    if not _has_preferences(db):
        return
    for names, query, dtype in (PAIRS, _PAIRS_OF_NODES, PAIR), (LABELS, _LABELS_OF_NODES, LABEL):
        for split, name in names.items():
            with (folder / name).open("wb") as file:
                file.writelines(np.array(batch, dtype).tobytes() for batch in db.batches(query, split))
