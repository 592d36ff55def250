import codecs
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from megaplato.errors import UserError

if TYPE_CHECKING:
    from megaplato.text.tokenizers import Tokenizer

FORMATS = (
    *("native", "table", "pushshift", "convokit", "oasst", "openai", "sharegpt", "kdconv", "molweni", "personachat"),
    *("lccc", "eou", "pairs", "knover", "knover-tokenized", "knover-numerical", "filelist"),
)
FIELDS = (
    "text",
    "speaker",
    "thread",
    "id",
    "parent",
    "time",
    "turn",
    "split",
    "history",
    "context",
    "response",
    "knowledge",
    "target",
)


@dataclass(frozen=True)
class Reading:
    """What the user says about how to read files. Whatever is None is found out."""

    format: str | None = None
    encoding: str | None = None
    columns: dict[str, str] = field(default_factory=dict)  # for a field, its column; or "" for none
    time_format: str | None = None
    merge_turns: bool = False
    target_speaker: str | None = None
    target_if: tuple[str, str] | None = None  # a column and a value
    skip_malformed: bool = False
    tokenizer: "Tokenizer | None" = None  # whose ids a numerical file holds
    needs_replies: bool = True  # without, a file may hold contexts alone

    def __post_init__(self) -> None:
        if self.format not in (None, *FORMATS):
            raise UserError(f"There is no format named {self.format}. The formats are: {', '.join(FORMATS)}.")
        if unknown := self.columns.keys() - {*FIELDS}:
            raise UserError(
                f"--column takes FIELD=NAME, and {min(unknown)} is no field. They are: {', '.join(FIELDS)}."
            )
        try:
            codecs.decode(b"", self.encoding or "utf-8") + ""
        except (LookupError, TypeError):
            raise UserError(f"There is no text encoding named {self.encoding}.") from None
        try:
            re.compile(self.target_speaker or "")
        except re.error as error:
            raise UserError(f"--target-speaker is no regular expression: {error}.") from None
