"""Finds who answers whom in a record's list of turns, where the turns say so by links, parents or times.

The turns' keys are spelt as `plain` spells them.
"""

from functools import lru_cache
from itertools import pairwise
from typing import Any

from megaplato.ingest.formats.columns import candidates
from megaplato.ingest.formats.times import seconds
from megaplato.ingest.values import as_list, as_object, says_nothing, shown
from megaplato.text.message import Message

Turn = dict[str, Any]
Parents = dict[int, int]  # the place of each turn's parent, by its own place in the list


def linked(relations: Any, turns: int) -> Parents:
    """Returns the parents that Molweni's links give. Turn y answers turn x, and of several the latest counts."""
    links: list[Any] = []
    for relation in as_list("relations", relations):
        link = as_object("a relation", relation).get("x"), relation.get("y")
        if not all(isinstance(end, int) and end in range(turns) for end in link):
            raise ValueError(f"the relation {shown(link)} does not link two of the {turns} turns")
        links.append(link)
    return {child: parent for parent, child in sorted(links)}


def named_parents(turns: list[Turn]) -> Parents | None:
    """Returns the parents that most turns name by id, or None if they name none, or only the turn before."""
    parent_key, id_key = _link_keys(tuple(turns[-1])) if turns else (None, None)
    if not parent_key or not id_key:
        return None
    places = {str(turn[id_key]): place for place, turn in enumerate(turns) if turn.get(id_key) is not None}
    named = [turn.get(parent_key) for turn in turns]
    parents = {place: places[str(parent)] for place, parent in enumerate(named) if str(parent) in places}
    is_chain = parents == {place: place - 1 for place in range(1, len(turns))}
    are_quotes = 2 * sum(not says_nothing(parent) for parent in named) < len(turns) - 1
    return None if not parents or is_chain or are_quotes else parents


def link(messages: dict[int, Message], parents: Parents) -> None:
    """Gives ids and parents to the messages, which are keyed by place. A turn that gave none is stepped over."""
    for place, message in messages.items():
        parent = parents.get(place)
        skipped = set()
        while parent is not None and parent not in messages:
            if parent in skipped:
                raise ValueError("the parents of its turns form a cycle")
            skipped.add(parent)
            parent = parents.get(parent)
        message.id = str(place + 1)
        message.parent = None if parent is None else str(parent + 1)


def in_time_order(turns: list[Turn]) -> list[Turn]:
    """Turns the list round if the newest comes first. Other disorder is refused, since a clock may be wrong."""
    if len(turns) < 2 or not (key := _time_key(tuple(turns[-1]))):
        return turns
    times = [time for turn in turns if (time := seconds(turn.get(key))) is not None]
    if all(earlier <= later for earlier, later in pairwise(times)):
        return turns
    if len(times) == len(turns) and all(later > earlier for later, earlier in pairwise(times)):
        return turns[::-1]
    raise ValueError(
        "the turns are not in the order of their times. Sort them or, if they are right as listed, give --format openai"
    )


@lru_cache(256)
def _link_keys(keys: tuple[str, ...]) -> tuple[str | None, str | None]:
    return min(candidates("parent", keys), default=None), min(candidates("id", keys), default=None)


@lru_cache(256)
def _time_key(keys: tuple[str, ...]) -> str | None:
    return min(candidates("time", keys), default=None)
