"""A message, as every reader gives it and as the native format stores it."""

import json
import math
from dataclasses import dataclass, field

MAX_ROLE = 2**15 - 1
SPLITS = ("train", "valid", "test")
SPLIT_NAMES = dict.fromkeys(("validation", "val", "dev", "eval"), "valid") | {split: split for split in SPLITS}
UNTIMED = -math.inf


@dataclass(slots=True)
class Message:
    """A reader may leave `thread` empty, or give an `order` in place of a parent. `ordering` fills those in."""

    thread: str
    id: str
    parent: str | None
    speaker: str | None
    text: str
    knowledge: tuple[str, ...] = ()
    target: bool = True
    role: int | None = None
    forum: str | None = None
    split: str | None = None  # for a file that holds several
    order: float | None = None  # a time, or UNTIMED
    turn: float = 0  # breaks ties of order, before the row does
    source: str = field(default="", compare=False)  # file and line, for error messages

    @property
    def is_loose(self) -> bool:
        return not self.thread or self.order is not None

    def to_json(self) -> str:
        record: dict[str, object] = {key: getattr(self, key) for key in ("thread", "id", "parent", "speaker", "text")}
        if self.knowledge:
            record["knowledge"] = self.knowledge
        if not self.target:
            record["target"] = False
        record |= {key: getattr(self, key) for key in ("role", "forum", "split") if getattr(self, key) is not None}
        return json.dumps(record, ensure_ascii=False)
