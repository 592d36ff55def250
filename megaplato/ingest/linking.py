"""Links spooled messages into trees. Every command's trees are linked here.

A message names its parent by id, which may be missing, repeated, blank or part of a cycle. `link` turns ids into rows,
fixes those cases, and makes these tables:

- `messages`: each message that stays, with its `row`, its `parent`'s row or null, and what later steps compare.
- `blanks`: the `row` and `parent` of each blank message. No message has one as its parent.
- `repeats`: the `row` of each message whose id was seen before, with the `first` row that had it.
- `remarks`: a `remark` for each `row` that was left out, or linked otherwise than it said.
"""

from megaplato.errors import UserError
from megaplato.ingest import duplicates
from megaplato.ingest.database import Database, database_of
from megaplato.ingest.notes import Notes
from megaplato.ingest.options import ReadOptions
from megaplato.text.message import Message

_BLANK = "message(s) are empty or deleted, and are left out"

# Replaces each string by its hash. An id means nothing outside its thread, nor a thread outside its split.
_KEYED = r"""
SELECT row, split, target, rejected OR thumb IS false AS is_bad,
    digest(scope) AS thread,
    md5_number(scope || id) AS key,
    md5_number(scope || parent) AS parent_key,
    parent = thread AS answers_post,  -- on Reddit, a thread has the id of its opening post
    hash(parent, speaker, text, extras, knowledge_hash, tools_hash, target, role) AS content,
    is_blank(text) AND called IS NULL AND is_result IS NULL AS is_blank,
    if(is_result, 0, strlen(said)) AS size,  -- unrelated threads may share a long result
    digest(said) AS text_digest,
    -- The same for texts that differ only in case, spacing and punctuation. `replace` removes spaces much faster.
    digest(coalesce(nullif(regexp_replace(replace(lower(said), ' ', ''), '[^\pL\pN]+', '', 'g'), ''), said))
        AS wording,
    speaker_number(speaker) AS speaker,
    coalesce(role, -1) AS role
FROM (SELECT *, concat(split, chr(0), thread, chr(0)) AS scope, coalesce(text || called, text) AS said FROM spooled)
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
_REMARKS = f"""
SELECT row, thread, remark FROM linked WHERE remark IS NOT NULL UNION ALL
SELECT row, thread, '{_BLANK}' FROM linked WHERE is_blank UNION ALL
SELECT row, thread, '{duplicates.NOTE}' FROM copied UNION ALL
SELECT row, thread, if(
    differs, 'message(s) have the id of an earlier, different one, and are skipped',
    'message(s) repeat an earlier one exactly, id included, and are kept once'
) FROM repeats
"""


def link(db: Database, skip_malformed: bool) -> None:
    """Makes the tables listed above. Two different messages with one id are an error, unless `skip_malformed`."""
    db.create("keyed", _KEYED)
    duplicates.find_copied_dialogues(db)
    db.create("copied", "SELECT row, thread FROM keyed SEMI JOIN copied_rows USING (row)")
    db.run("DELETE FROM keyed WHERE row IN (FROM copied_rows)")
    db.create("repeats", _REPEATS)
    if not skip_malformed:
        _refuse_shared_ids(db)
    db.create("linked", _LINKED)
    db.create("remarks", _REMARKS)
    _cut_cycles(db)
    db.create("blanks", "SELECT row, parent FROM linked WHERE is_blank")
    db.run("DELETE FROM linked WHERE is_blank")
    db.run("ALTER TABLE linked DROP remark; ALTER TABLE linked DROP is_blank; ALTER TABLE linked RENAME TO messages")
    db.run("DROP TABLE keyed")


def _refuse_shared_ids(db: Database) -> None:
    for row, first in db.run("SELECT row, first FROM repeats WHERE differs ORDER BY row LIMIT 1"):
        ((thread, id_, source),) = db.run("SELECT thread, id, source FROM spooled WHERE row = ?", row)
        owner = f"thread {thread}" if thread else "the table"
        raise UserError(
            f"{source}: {owner} already has another message with the id {id_} ({db.source_of(first)}). Ids must be "
            "unique in a thread. If the column names conversations, give --column thread=NAME. To "
            "keep the first of each, give --skip-malformed."
        )


def _cut_cycles(db: Database) -> None:
    """Makes a root of the first row of each cycle of parents in `linked`."""
    if not db.value("SELECT bool_or(parent >= row) FROM linked"):
        return  # where every parent comes before its reply, there can be no cycle
    find_roots(db, "SELECT row, parent FROM linked")
    db.create("cuts", "SELECT DISTINCT lowest AS row FROM tops WHERE row IN (SELECT top FROM tops WHERE NOT done)")
    db.run("UPDATE linked SET parent = NULL WHERE row IN (FROM cuts)")
    remark = "cycle(s) of parents are cut at their first message, which becomes a root"
    db.run("INSERT INTO remarks SELECT row, thread, ? FROM linked SEMI JOIN cuts USING (row)", remark)


def find_roots(db: Database, links: str) -> None:
    """Finds every row's root by pointer jumping. `links` is a query of `row` and `parent`, and the result is `tops`.

    Each row points to an ancestor, its `top`, which at first is its parent. A round moves every pointer to where its
    target points. That doubles the distance, so a chain of 100,000 takes 17 rounds. `done` says that `top` is a root.

    A row that is never done leads into a cycle, and its `top` ends up inside it. `lowest` is the least row that a
    pointer has passed, so for a row inside a cycle it is the cycle's first row.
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


def linked_in_memory(messages: list[Message], reading: ReadOptions) -> list[Message]:
    """Runs `link` on a list and logs its remarks. Returns the messages without duplicates, with parents fixed."""
    if any(message.split == "train" for message in messages):
        for message in messages:
            message.split = message.split or "train"  # as in `prepare`, so that the two kinds can answer each other
    notes = Notes()
    with database_of(messages) as db:
        link(db, reading.skip_malformed)
        if not reading.needs_replies:  # a blank message is then a reply to generate, and is not left out
            db.run("DELETE FROM remarks WHERE remark = ?", _BLANK)
        note_remarks(db, notes)
        links = db.run("SELECT row, parent FROM messages UNION ALL SELECT row, parent FROM blanks ORDER BY row")
    notes.log_all()
    for row, parent in links:
        if parent is None:
            messages[row].parent = None
    return [messages[row] for row, _ in links]
