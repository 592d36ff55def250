"""Dotted paths into a record, such as from.user.displayName.

Keys are matched whatever their case and punctuation. A path goes through a list into each of its items, and
parts[type:text].text keeps to the items whose `type` is text. A path that begins with ../ starts at the object that
holds the record's list, and .. alone names that list.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from megaplato.ingest.containers.file import Record
from megaplato.ingest.values import fingerprint, plain

EACH_VALUE = "*"  # a step to every value of an object
_FILTER = re.compile(r"(.+)\[(.+):(.+)\]\.(.+)")


def values_at(value: Any, path: str) -> list[Any]:
    """Returns every value that the path leads to. A key may itself hold dots, as in a flattened table."""
    if isinstance(value, list):
        return [found for item in value for found in values_at(item, path)]
    if not isinstance(value, dict):
        return []
    if path in value:
        return [value[path]]
    if "[" in path and (parts := _FILTER.fullmatch(path)):
        before, key, wanted, after = parts.groups()
        items = _flattened(values_at(value, before))
        return values_at([item for item in items if values_at(item, key) == [wanted]], after)
    holders = [key for key in value if path.lower().startswith(f"{key.lower()}.")] if "." in path else ()
    inside = [found for key in holders for found in values_at(value[key], path[len(key) + 1 :])]
    return inside or [inner for key, inner in value.items() if plain(key) == plain(path)]


def values_of(record: Record, path: str) -> list[Any]:
    """Returns every value that the path leads to. Unlike in `values_at`, it may lead out of the record."""
    if path == "..":
        return [record.holder]
    return values_at(record.outer, path[3:]) if path.startswith("../") else values_at(record.value, path)


def records_at(record: Record, steps: Sequence[str]) -> Iterator[Record]:
    """Yields the records that this one holds under these keys, one inside the other."""
    if not steps:
        yield record
        return
    is_each = steps[0] == EACH_VALUE and isinstance(record.value, dict)
    found = [[*record.value.values()]] if is_each else values_at(record.value, steps[0])
    if not (items := _flattened(filter(None, found))):
        return
    place = record._replace(outer=record.value, key=steps[0], holder=fingerprint(items))
    for number, item in enumerate(items, 1):
        inner = place._replace(source=f"{record.source}, item {number}", value=item)
        yield from records_at(inner, steps[1:])


def _flattened(values: Iterable[Any]) -> list[Any]:
    """Returns the values, with the items of each list in its place."""
    return [item for each in values for item in (each if isinstance(each, list) else [each])]


def paths_in(value: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields the path and the value of everything in an object that is no object itself."""
    for key, inner in value.items():
        if isinstance(inner, dict):
            yield from ((f"{key}.{path}", each) for path, each in paths_in(inner))
        else:
            yield key, inner
