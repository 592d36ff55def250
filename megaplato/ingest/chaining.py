"""Gives each message of a sorted conversation a parent, and cuts the conversation into threads at long silences.

time   message               its parent   its thread
09:00  a                     none         a
09:01  b                     a            a
09:02  c, aside under a      a            a
09:03  d                     b            a    the main chat skips the side thread
20:00  e                     none         e    after a silence
20:01  f, which quotes b     b            a
"""

from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from megaplato.ingest.notes import Notes
from megaplato.text.message import UNTIMED, Message

_MESSENGERS_GAP = 360  # minutes; a night's sleep is longer, and an afternoon's work is not


class _ReplyLink(NamedTuple):
    """The thread and the parent that a reply to some message gets."""

    thread: str
    parent: str | None


def chained(
    messages: Iterable[Message], quoted: Container[str], session_gap: float | None, notes: Notes
) -> Iterator[Message]:
    """Yields each message as a reply to the one that it quotes, or else to the last one that is not blank.

    After a silence, a message is the root of a new thread. A quote joins the thread of the message that it quotes,
    however old that is. `quoted` has the ids that any message quotes, so that only those need remembering.
    """
    latest: _ReplyLink | None = None
    latest_time = UNTIMED
    links: dict[str, _ReplyLink] = {}  # by a quoted id; for a side thread, it leads to that thread's latest message
    for message in messages:
        usual_gap = _MESSENGERS_GAP if message.is_from_messenger else 0
        minutes = usual_gap if session_gap is None else session_gap
        time = UNTIMED if message.order is None else message.order
        is_cut = minutes > 0 and time != UNTIMED
        quote = message.parent
        if quote in links:
            link = links[quote]
        elif latest and not message.is_aside and not (is_cut and time - latest_time > 60 * minutes):
            link = latest
        else:
            link = _ReplyLink(f"{message.thread}/{message.id}" if is_cut else message.thread, None)
        if quote and quote not in links:
            notes.add_routine("message(s) quote one that has no text or is not in the files", message.source)
        if not message.is_blank:
            own = _ReplyLink(link.thread, message.id)
            if message.id in quoted:
                links[message.id] = own
            if quote and message.is_aside:
                links[quote] = own
            else:
                latest = own
                latest_time = time
        message.thread, message.parent = link
        yield message
