"""Gives a parent to each message of a conversation that is in order, and cuts it into threads at long silences.

time   message               its parent   its thread
09:00  a                     none         a
09:01  b                     a            a
09:02  c, aside under a      a            a
09:03  d                     b            a    the chat passes the side thread by
20:00  e                     none         e    after a silence
20:01  f, which quotes b     b            a
"""

from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from megaplato.ingest.notes import Notes
from megaplato.text.message import NO_EXTRAS, UNTIMED, Message

_MESSENGERS_GAP = 360  # minutes; a night's sleep is longer, and an afternoon's work is not


class _Link(NamedTuple):
    """What a message needs in order to answer another."""

    thread: str
    parent: str | None


def chained(
    messages: Iterable[Message], quoted: Container[str], session_gap: float | None, notes: Notes
) -> Iterator[Message]:
    """Makes each message answer the one that it quotes, or else the one before. One with no text is stepped over.

    After a silence, a message is the root of a new thread. A quote joins the thread of the message that it quotes,
    however old that is. `quoted` has the ids that any message quotes, so that only those need remembering.
    """
    latest: _Link | None = None
    latest_time = UNTIMED
    links: dict[str, _Link] = {}  # by a quoted id; for a side thread, it leads to that thread's latest message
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
            link = _Link(f"{message.thread}/{message.id}" if is_cut else message.thread, None)
        if quote and quote not in links:
            notes.add_routine("message(s) quote one that has no text or is not in the files", message.source)
        if not message.is_blank:
            own = _Link(link.thread, message.id)
            if message.id in quoted:
                links[message.id] = own
            if quote and message.is_aside:
                links[quote] = own
            else:
                latest = own
                latest_time = time
        message.thread, message.parent = link
        # It is loose no longer.
        message.order = None
        message.turn = 0
        message.is_from_messenger = False
        message.is_aside = False
        yield message


def merged(messages: Iterable[Message], notes: Notes) -> Iterator[Message]:
    """Joins each run of chained messages from one named speaker, if all of them are targets or none is."""
    run: list[Message] = []
    joined_to: dict[str | None, str] = {}  # for the id of a message that was joined to another, that other's id
    for message in messages:
        parent = joined_to.get(message.parent, message.parent)
        answers_run = bool(run) and parent == run[0].id
        message.parent = parent
        if message.is_blank:  # it is given at once, and so comes before the run
            message.parent = run[0].parent if answers_run else parent
            yield message
        elif answers_run and _may_join(run[0], message):
            joined_to[message.id] = run[0].id
            run.append(message)
        else:
            if run:
                yield _joined(run, notes)
            run = [message]
    if run:
        yield _joined(run, notes)


def _may_join(first: Message, later: Message) -> bool:
    """A call, a result or a reply with reasoning stays a turn of its own."""
    is_same_speaker = bool(later.speaker) and (later.speaker, later.target) == (first.speaker, first.target)
    return is_same_speaker and first.extras == later.extras == NO_EXTRAS


def _joined(run: list[Message], notes: Notes) -> Message:
    first, *rest = run
    if rest:
        notes.add_routine("message(s) are merged into the one before, from the same speaker", rest[0].source, len(rest))
        first.text = " ".join(message.text for message in run)
        first.knowledge = tuple(dict.fromkeys(sentence for message in run for sentence in message.knowledge))
    return first
