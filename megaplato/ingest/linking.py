"""Links the spooled messages into trees.

`link` leaves two tables. `messages` has the row of each message that stays, its parent's row, and digests of what later
steps compare. `remarks` has a row for each message that was left out or linked otherwise than it said.
"""

from megaplato.errors import UserError
from megaplato.ingest.database import Database
from megaplato.ingest.notes import Notes

# Ids mean nothing outside their thread, nor threads outside their split.
_KEYED = r"""
SELECT row, split, target, is_blank(text) AS is_blank, strlen(text) AS size, parent = thread AS answers_post,
    digest(scope) AS thread, md5_number(scope || id) AS key, md5_number(scope || parent) AS parent_key,
    hash(parent, speaker, text, knowledge, target, role) AS content, digest(text) AS text_digest,
    digest(coalesce(nullif(regexp_replace(lower(text), '[^\pL\pN]+', '', 'g'), ''), text)) AS wording,
    coalesce(digest(speaker) >> 33, -1)::INTEGER AS speaker, coalesce(role, -1) AS role
FROM (SELECT *, concat(split, chr(0), thread, chr(0)) AS scope FROM spooled)
"""
_REPEATS = """
SELECT row, thread, first, content <> first_content AS differs FROM keyed JOIN (
    SELECT key, min(row) AS first, arg_min(content, row) AS first_content FROM keyed GROUP BY key HAVING count(*) > 1
) USING (key) WHERE row > first
"""
_LINKED = """
WITH kept AS (FROM keyed ANTI JOIN repeats USING (row))
SELECT child.* EXCLUDE (parent_key, content, answers_post), if(parent.is_blank, NULL, parent.row) AS parent, CASE
    WHEN parent.is_blank THEN 'message(s) answer an empty or deleted one, and become roots'
    WHEN parent.row IS NOT NULL OR child.parent_key IS NULL THEN NULL
    WHEN child.answers_post THEN 'message(s) answer an opening post that is not in the files, and become roots'
    ELSE 'message(s) have a parent that is not in their thread, and become roots'
END AS remark
FROM kept AS child LEFT JOIN kept AS parent ON parent.key = child.parent_key
"""
_REMARKS = """
SELECT row, thread, remark FROM linked WHERE remark IS NOT NULL UNION ALL
SELECT row, thread, 'message(s) are empty or deleted, and are left out' FROM linked WHERE is_blank UNION ALL
SELECT row, thread, if(
    differs, 'message(s) have the id of an earlier, different one, and are skipped',
    'message(s) repeat an earlier one exactly, id included, and are kept once'
) FROM repeats
"""


def link(db: Database, skip_malformed: bool) -> None:
    db.create("keyed", _KEYED)
    db.create("repeats", _REPEATS)
    if not skip_malformed:
        _refuse_shared_ids(db)
    db.create("linked", _LINKED)
    db.create("remarks", _REMARKS)
    db.create("cuts", "SELECT row FROM linked LIMIT 0")
    if db.value("SELECT bool_or(parent >= row) FROM linked"):  # or there can be no cycle
        climb(db, "SELECT row, parent FROM linked")
        db.create("cuts", "SELECT DISTINCT lowest AS row FROM tops WHERE row IN (SELECT top FROM tops WHERE NOT done)")
        remark = "cycle(s) of parents are cut at their first message, which becomes a root"
        db.run("INSERT INTO remarks SELECT row, thread, ? FROM linked SEMI JOIN cuts USING (row)", remark)
    db.create(
        "messages",
        """SELECT * EXCLUDE (remark, is_blank) REPLACE (if(row IN (FROM cuts), NULL, parent) AS parent)
        FROM linked WHERE NOT is_blank""",
    )
    db.run("DROP TABLE keyed; DROP TABLE linked")


def _refuse_shared_ids(db: Database) -> None:
    for row, first in db.run("SELECT row, first FROM repeats WHERE differs ORDER BY row LIMIT 1"):
        ((thread, id_, source),) = db.run("SELECT thread, id, source FROM spooled WHERE row = ?", row)
        raise UserError(
            f"{source}: {f'thread {thread}' if thread else 'the table'} already has another message with the id "
            f"{id_} ({db.source_of(first)}). Ids must be unique in a thread, across all files. If the column names "
            "conversations, give --column thread=NAME. To keep the first of each, give --skip-malformed."
        )


def climb(db: Database, links: str) -> None:
    """From a query of rows and parents, makes `tops`: each row's root, as `top`, if it is `done`.

    Each round goes twice as far up, so a chain of 100,000 takes 17. A row that is not done leads into a cycle: its
    `top` is in the cycle, and that one's `lowest` is the cycle's first row.
    """
    db.create("tops", f"SELECT row, coalesce(parent, row) AS top, parent IS NULL AS done, row AS lowest FROM ({links})")
    for _ in range(db.value("SELECT count(*) FROM tops").bit_length()):
        if db.value("SELECT bool_and(done) FROM tops"):
            break
        db.create(
            "tops",
            """SELECT below.row, above.top, above.done, least(below.lowest, above.lowest) AS lowest
            FROM tops AS below JOIN tops AS above ON above.row = below.top""",
        )


def note_remarks(db: Database, notes: Notes) -> None:
    for remark, count, row in db.run("SELECT remark, count(*), min(row) FROM remarks GROUP BY remark ORDER BY remark"):
        notes.add(remark, db.source_of(row), count)
