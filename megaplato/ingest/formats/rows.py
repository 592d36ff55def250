"""The formats that are rows of data in `rows.yaml`. `exports.py` reads an `Export`, and `logs.py` a `Log`.

An export's row speaks of a record's values by selectors. PATH is a dotted path, as `containers/dotted.py` describes it.
Where a list of selectors stands for one, the first that gives something counts.

PATH          the value there. As a condition, it holds if the record has that path
PATH=REGEX    the value, if the whole of it matches; or what the match's groups hold
PATH!=REGEX   as a condition, it holds if the value does not match
"""

import re
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, BeforeValidator, ValidationError

from megaplato.errors import UserError
from megaplato.ingest.formats import ROWS
from megaplato.validation import describe_invalid

# A message answers the one before, unless it has another's id as its `quote`, that message's text as its `quoted_text`,
# or the id of the message that opened its side thread as its `root`. With no `thread`, a file is one chat.
Field = Literal["text", "html", "speaker", "thread", "id", "time", "turn", "quote", "quoted_text", "root"]


class Alternative(NamedTuple):
    path: str
    is_negated: bool
    pattern: re.Pattern[str] | None


def _expanded(pattern: str) -> str:
    return re.sub(r"<([A-Z_]+)>", lambda name: f"(?:{_expanded(ROWS['patterns'][name[1]])})", pattern)


def _alternatives(written: Any) -> list[Alternative]:
    parts = (each.partition("=") for each in ([written] if isinstance(written, str) else written))
    return [
        Alternative(path.rstrip("!"), path.endswith("!"), re.compile(f"(?is){_expanded(regex)}") if sign else None)
        for path, sign, regex in parts
    ]


Selector = Annotated[list[Alternative], BeforeValidator(_alternatives)]
LinePattern = Annotated[re.Pattern[str], BeforeValidator(lambda regex: f"(?m){_expanded(regex)}")]


class Export(BaseModel, extra="forbid"):
    """An export with a record for each message: how to recognise it, and where its fields are."""

    name: str  # for --format
    signs: list[Selector]  # conditions that all hold of one of its first messages, and of no other format's
    columns: dict[Field, Selector]
    records: str = ""  # the path of the list of messages, where something wraps them
    replies: str = ""  # the key under which a message may hold further ones
    notices: Selector = []  # the condition for what nobody typed, or what was never sent
    media: Selector = []  # the condition for a picture or a file whose text is only its name
    speakers: dict[str, Selector] = {}  # names, each with its condition. {} stands for the name in `columns`
    is_messenger: bool = True  # whether silences cut its chats by default
    is_in_order: bool = False  # whether the records are, so that a time in unknown words does no harm
    has_local_threads: bool = False  # whether another file may use the same `thread` for another chat
    has_spare_cells: bool = False  # whether a row of its CSV may go on beyond the header
    has_only_signs: bool = False  # whether a table with any further column is something else


class Log(BaseModel, extra="forbid"):
    """A chat log in plain text: how to recognise it, and how its entries begin."""

    name: str  # for --format
    sign: LinePattern  # is found in its first lines, without the empty ones
    # The beginnings of its entries, of which the first that matches counts. With a `speaker`, the rest of the entry is
    # the text. `stamp` is a time, perhaps after a date; `date` is that of the entries that follow; and `chat` is a line
    # of another chat's heading. An entry with neither a speaker, a date nor a heading is a notice.
    openers: list[LinePattern]
    not_typed: list[LinePattern] = []  # what is removed from a text, such as the placeholder of a picture
    has_long_entries: bool = True  # whether a line that opens no entry continues the one before
    quotes_long_texts: bool = False  # whether a text of several lines is in double quotes, as in CSV


Row = TypeVar("Row", Export, Log)


def _validated(kind: type[Row], row: dict[str, Any]) -> Row:
    try:
        return kind(**row)
    except re.error as error:
        problem = f"{error.pattern!r} is no regular expression: {error}."
    except ValidationError as error:
        problem = next(describe_invalid(error))
    raise UserError(f"rows.yaml, in the row {row.get('name')}: {problem}")


EXPORTS = [_validated(Export, row) for row in ROWS["exports"]]
LOGS = [_validated(Log, row) for row in ROWS["logs"]]
