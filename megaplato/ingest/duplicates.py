"""Finds the conversations that are in several files, as in a.csv and its copy, so that each is trained on once.

`linking` and `ordering` deduplicate messages by their ids or times. Where they have neither, whole conversations are
compared here. Duplicates within one file may be intended, and stay, as do those in different splits.
"""

from megaplato.ingest.database import Database
from megaplato.ingest.spool import FILE_SHIFT

NOTE = "message(s) are of a conversation that another file has too, which is kept once"

_FILE = f"row >> {FILE_SHIFT}"
_CONTENT = "speaker, text, extras, knowledge_hash, tools_hash, target, role, rank, score, thumb, rejected"

# The threads whose names `formats/dialogues.py` made from their position in their file and a hash.
_IS_DIALOGUE = "contains(thread, '-') AND regexp_full_match(thread, '[0-9]+-[0-9a-f]{8}')"
_DIALOGUES = f"""
WITH copies AS (
    SELECT * FROM (
        SELECT split, thread, {_FILE} AS file, sum(hash(id, parent, {_CONTENT})) AS content
        FROM spooled WHERE {_IS_DIALOGUE} GROUP BY ALL
    ) QUALIFY file > min(file) OVER (PARTITION BY split, content)
)
SELECT row FROM spooled SEMI JOIN copies
    ON spooled.split IS NOT DISTINCT FROM copies.split AND spooled.thread = copies.thread AND {_FILE} = file
"""

# The conversations of tables that have no times, or no threads. One of the latter is named "file N".
_IS_CHAIN = """isinf("order") OR ("order" IS NOT NULL AND starts_with(thread, 'file '))"""
# `content` is a hash of a conversation's messages so far, so it also shows where one has grown in another file.
_CHAINS = rf"""
WITH placed AS (
    SELECT *, row_number() OVER (PARTITION BY split, thread, file ORDER BY "order", turn, row) AS place FROM (
        SELECT row, coalesce(split, '') AS split, thread, {_FILE} AS file, "order", turn, hash(id) AS id,
            hash(regexp_replace(thread, '^file \d+| \(file \d+\)$', '', 'g')) AS name, hash("order", {_CONTENT}) AS said
        FROM spooled WHERE {_IS_CHAIN}
    )
), summed AS MATERIALIZED (
    SELECT *, sum(hash(place, said)) OVER (chain ORDER BY place) AS content, place = count(*) OVER chain AS is_last
    FROM placed WINDOW chain AS (PARTITION BY split, thread, file)
), repeated AS (
    SELECT split, thread, file FROM summed WHERE is_last AND place > 1
    QUALIFY file > min(file) OVER (PARTITION BY split, content)
), outgrown AS (
    SELECT split, thread, file FROM summed AS short SEMI JOIN summed AS long
    ON (short.split, short.name, short.content) = (long.split, long.name, long.content)
        AND short.is_last AND NOT long.is_last AND short.file <> long.file AND short.id <> long.id
)
SELECT row FROM summed SEMI JOIN (FROM repeated UNION FROM outgrown) USING (split, thread, file)
"""


def find_copied_dialogues(db: Database) -> None:
    """Makes the table `copied_rows`: the duplicates among messages that already have their threads and parents."""
    _find(db, _IS_DIALOGUE, _DIALOGUES)


def find_copied_chains(db: Database) -> None:
    """Makes the table `copied_rows`: the duplicates among messages that have yet to be ordered."""
    _find(db, _IS_CHAIN, _CHAINS)


def _find(db: Database, is_compared: str, query: str) -> None:
    """Runs the query, which reads every text, only if several files have rows that match `is_compared`."""
    are_several = db.value(f"SELECT min({_FILE}) < max({_FILE}) FROM spooled WHERE {is_compared}")
    db.create("copied_rows", query if are_several else "SELECT row FROM spooled LIMIT 0")
