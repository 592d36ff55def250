"""A message, as every reader gives it and as the native format stores it."""

import json
from dataclasses import dataclass, field

MAX_ROLE = 2**15 - 1


@dataclass(frozen=True, slots=True)
class Message:
    thread: str
    id: str
    parent: str | None
    speaker: str | None
    text: str
    knowledge: tuple[str, ...] = ()
    target: bool = True
    role: int | None = None
    source: str = field(default="", compare=False)  # file and line, for error messages

    def to_json(self) -> str:
        record: dict[str, object] = {key: getattr(self, key) for key in ("thread", "id", "parent", "speaker", "text")}
        if self.knowledge:
            record["knowledge"] = self.knowledge
        if not self.target:
            record["target"] = False
        if self.role is not None:
            record["role"] = self.role
        return json.dumps(record, ensure_ascii=False)
