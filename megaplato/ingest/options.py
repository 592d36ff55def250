"""The options that say how to read files. The command line imports this, so it must stay quick to import."""

import codecs
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from megaplato.errors import UserError
from megaplato.ingest.conditions import Condition
from megaplato.ingest.formats import FORMATS

if TYPE_CHECKING:
    from megaplato.text.tokenizers import Tokenizer

# What --column can name: the fields of each kind of table, in the order in which they get to choose a column.
OF_MESSAGES = (
    *("text", "speaker", "thread", "id", "parent", "quote", "time", "date", "turn"),
    *("knowledge", "target", "rating", "rejected", "private", "role", "forum", "split"),
)
OF_PAIRS = ("context", "history", "input", "response", "rejected", "knowledge", "label", "rating", "split")
FIELDS = tuple(dict.fromkeys((*OF_MESSAGES, *OF_PAIRS, "records")))


@dataclass(frozen=True)
class ReadOptions:
    """The user's options for reading files. Whatever is None is detected."""

    format: str | None = None  # one of FORMATS
    encoding: str | None = None  # for files that have no byte-order mark
    columns: dict[str, str] = field(default_factory=dict)  # for a field, its column; or "" for none
    records: str | None = None  # the dotted path of the list of records
    drop_if: tuple[Condition, ...] = ()  # a record of which any of these holds is left out
    is_html: bool = False  # whether the texts are HTML
    time_format: str | None = None  # for strptime
    session_gap: float | None = None  # the minutes of silence that end a thread, or 0 for never
    redact: bool | None = None  # True masks details, links and handles. None replaces details, but only in a corpus
    keep: tuple[str, ...] = ()  # details that are never replaced
    merge_turns: bool | None = None  # whether to join consecutive messages of one speaker. None does so in logs
    merges_with_spaces: bool = False  # whether to join them as release 232cdf5 did, for a run that it began
    target_speaker: str | None = None  # a regular expression for the speakers whose replies are trained on
    target_if: tuple[Condition, ...] = ()  # what must all hold of the replies that are trained on
    skip_malformed: bool = False  # whether a malformed record is skipped and counted, or stops the command
    tokenizer: "Tokenizer | None" = None  # whose ids a numerical file holds
    strips_texts: bool = False  # whether a chat's turns lose their indentation, as for PLATO's own tokenizers
    needs_replies: bool = True  # if not, a file may hold contexts alone

    def __post_init__(self) -> None:
        if self.format not in (None, *FORMATS):
            raise UserError(f"There is no format named {self.format}. The formats are: {', '.join(FORMATS)}.")
        if unknown := self.columns.keys() - {*FIELDS}:
            raise UserError(
                f"--column takes FIELD=NAME, and {min(unknown)} is no field. They are: {', '.join(FIELDS)}."
            )
        if self.session_gap is not None and not self.session_gap >= 0:
            raise UserError(f"--session-gap takes a number of minutes, or 0 for no cuts, not {self.session_gap:g}.")
        try:
            codecs.decode(b"", self.encoding or "utf-8") + ""  # the + fails for a codec that gives bytes, such as hex
        except (LookupError, TypeError):
            raise UserError(f"There is no text encoding named {self.encoding}.") from None
        try:
            re.compile(self.target_speaker or "")
        except re.error as error:
            raise UserError(f"--target-speaker is no regular expression: {error}.") from None
