"""The samples of files that are read as they are, with no corpus."""

from collections.abc import Iterable, Iterator

from megaplato.config import SampleLayout
from megaplato.data.layout import Sample, Turn, lay_out
from megaplato.data.message import Message
from megaplato.data.tokenizers import Tokenizer
from megaplato.errors import UserError


def replies_in(
    messages: Iterable[Message], layout: SampleLayout, tokenizer: Tokenizer
) -> Iterator[tuple[Message, Sample | None]]:
    """Each message that has a parent and is not there as context alone, with its sample if its context fits."""
    by_id: dict[tuple[str, str | None], Message] = {}
    for message in messages:
        if by_id.setdefault((message.thread, message.id), message) != message:
            raise UserError(f"{message.source}: thread {message.thread} has another message with the id {message.id}.")
    answered = {(message.thread, message.parent) for message in by_id.values()}

    def path(message: Message | None) -> Iterator[Turn]:
        while message:
            yield Turn(tokenizer.encode([message.text])[0], message.speaker, message.role)
            message = by_id.get((message.thread, message.parent))

    for key, message in by_id.items():
        if (message.thread, message.parent) in by_id and (message.target or key not in answered):
            turns = path(message)
            yield message, lay_out(turns, next(turns), tokenizer.encode(message.knowledge), layout, tokenizer)
