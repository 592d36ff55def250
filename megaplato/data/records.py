"""What a corpus keeps of a node beside its tokens: its exact text, its reasoning, its calls and its tools.

    records.bin     [bytes]    lines of JSON. Each is a node's record, or a list of tools that records point to
    records.index   [records]  for each node that has a record, in their order, where that record lies

A node has a record only if its tokens do not say everything. A corpus with no such node has neither file.
"""

import json
from bisect import bisect_left
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from megaplato.data.checked_files import CheckedFile
from megaplato.data.trees import INDEX
from megaplato.text.message import Extras

RECORDS, RECORD_INDEX = "records.bin", "records.index"
ENTRY = np.dtype([("node", INDEX), ("start", INDEX), ("stop", INDEX)])  # the last two are offsets in records.bin


class NodeRecord(NamedTuple):
    text: str
    extras: Extras
    tools_at: tuple[int, ...]  # the start and stop of its list of tools, or nothing

    def to_line(self) -> bytes:
        tools = {"tools_at": self.tools_at} if self.tools_at else {}
        return json_line({"text": self.text} | self.extras.to_fields() | tools)


def json_line(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode() + b"\n"


class NodeRecords:
    """Reads the two files, and checks each page that it uses unless all of them have been checked."""

    def __init__(self, index: CheckedFile, lines: CheckedFile, is_checked: bool) -> None:
        self._index = index
        self._nodes = index.values["node"]
        self._lines = lines
        self._is_checked = is_checked
        self._tools_at = lru_cache(64)(lambda place: tuple(self._value(*place)))

    def find(self, node: int) -> NodeRecord | None:
        """Returns the node's record, if it has one."""
        place = bisect_left(self._nodes, node)  # NumPy's own search would copy the column
        if not self._is_checked:  # the answer is right if the entries on both sides of it are intact
            self._index.check_values(max(place - 1, 0), min(place + 1, len(self._nodes)))
        if place == len(self._nodes) or self._nodes[place] != node:
            return None
        _, start, stop = self._index.values[place].item()
        fields = self._value(start, stop)
        return NodeRecord(fields["text"], Extras.from_fields(fields), tuple(fields.get("tools_at", ())))

    def tools(self, record: NodeRecord) -> tuple[str, ...]:
        return self._tools_at(record.tools_at) if record.tools_at else ()

    def _value(self, start: int, stop: int) -> Any:
        if not self._is_checked:
            self._lines.check_values(start, stop)
        return json.loads(bytes(self._lines.bytes[start:stop]))
