"""Merges each burst (the messages that one speaker sends in a row) into one turn, with a line for each message.

time   speaker  message       turn
09:00  Ana      omg yes       1
09:00  Ana      at six?       1
09:01  Ben      ok            2
11:00  Ben      running late  3     after a pause
"""

from collections.abc import Iterable, Iterator
from operator import attrgetter

from megaplato.ingest.notes import Notes
from megaplato.ingest.options import ReadOptions
from megaplato.text.message import NO_EXTRAS, UNTIMED, Message

_LONGEST_PAUSE = 15 * 60  # seconds between two messages of a burst
_shared_fields = attrgetter("speaker", "target", "thumb", "rejected", "extras")  # equal throughout a burst


def merged(messages: Iterable[Message], reading: ReadOptions, notes: Notes) -> Iterator[Message]:
    """Yields one conversation with its bursts merged. A reply to any message of a burst then answers the whole turn."""
    burst: list[Message] = []
    blanks: list[Message] = []  # held back until the burst ends, since they may answer it
    joined_to: dict[str | None, str] = {}  # from a merged message's id to the id of its burst's first message
    for message in messages:
        message.parent = joined_to.get(message.parent, message.parent)
        is_open = burst and (reading.needs_replies or not blanks)  # a reply to generate must not see later text
        if message.is_blank:
            blanks.append(message)
        elif is_open and message.parent == burst[0].id and _continues(burst[-1], message, reading):
            joined_to[message.id] = burst[0].id
            burst.append(message)
        else:
            yield from _as_one(burst, reading, notes) + blanks
            burst, blanks = [message], []
    yield from _as_one(burst, reading, notes) + blanks


def _continues(last: Message, message: Message, reading: ReadOptions) -> bool:
    """Returns whether `message` joins the burst of `last`. Tool calls, results and replies with reasoning never do."""
    if not message.speaker or message.extras != NO_EXTRAS or _shared_fields(message) != _shared_fields(last):
        return False
    if reading.merges_with_spaces or (reading.merge_turns and not message.is_from_messenger):
        return True
    return message.in_log and message.is_aside == last.is_aside and _pause(last, message) <= _LONGEST_PAUSE


def _pause(last: Message, message: Message) -> float:
    """Returns the seconds between two messages, or 0 if either has no time."""
    before, after = last.order, message.order
    return 0 if before is None or after is None or UNTIMED in (before, after) else after - before


def _as_one(burst: list[Message], reading: ReadOptions, notes: Notes) -> list[Message]:
    if len(burst) > 1:
        first, second, *_ = burst
        note = "message(s) follow one from the same speaker, and join its turn (--no-merge-turns keeps them apart)"
        notes.add_routine(note, second.source, len(burst) - 1)
        first.is_burst = not reading.merges_with_spaces
        first.text = ("\n" if first.is_burst else " ").join(message.text for message in burst)
        first.knowledge = tuple(dict.fromkeys(sentence for message in burst for sentence in message.knowledge))
    return burst[:1]
