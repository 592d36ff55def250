"""Dialogue as text, for a model to read with no corpus in between."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice

from megaplato.config import PLATO_TURNS, SampleLayout
from megaplato.data.corpus import NONE, Corpus
from megaplato.data.layout import Sample, Turn, lay_out
from megaplato.errors import UserError
from megaplato.ingest.notes import Notes
from megaplato.text.message import Message
from megaplato.text.tokenizers import Tokenizer

_FAR = 1000  # turns; a cycle of parents has no end


@dataclass(eq=False, repr=False)
class Utterance:
    """With all that came before it. A reply that is yet to be written has no text."""

    text: str
    before: "Utterance | None" = None
    speaker: Hashable | None = None
    role: int | None = None
    knowledge: tuple[str, ...] = ()
    preamble: tuple[
        str, ...
    ] = ()  # turns that open the context, in place of knowledge, if a model has no place for that

    def history(self) -> Iterator["Utterance"]:
        """Newest first."""
        earlier = self.before
        while earlier:
            yield earlier
            earlier = earlier.before

    def sample(self, layout: SampleLayout, tokenizer: Tokenizer) -> Sample | None:
        """As training would lay it out. None if the turn before does not fit."""
        reply = Turn(tokenizer.encode([self.text])[0], self.speaker, self.role)
        return lay_out(self._turns(tokenizer), reply, tokenizer.encode(self.knowledge), layout, tokenizer)

    def fitted(self, layout: SampleLayout, tokenizer: Tokenizer, pieces: list[int] | None = None) -> Sample:
        """With `pieces` in place of its text. Of a turn before that does not fit, the model reads the end."""
        reply = Turn(tokenizer.encode([self.text])[0] if pieces is None else pieces, self.speaker, self.role)
        knowledge, history = tokenizer.encode(self.knowledge), self._turns(tokenizer)
        if self.preamble and not layout.max_knowledge:
            opening = tokenizer.encode(self.preamble[: PLATO_TURNS // 2 if layout.style == "plato" else None])
            turns = layout.max_turns
            if layout.style == "plato":  # its turn table has no rows to spare
                turns = min(turns or PLATO_TURNS, PLATO_TURNS - 1 - len(opening))
            history = _after(opening, islice(history, turns), reply, layout)
            layout = replace(layout, max_turns=None)
        last = next(history)
        sample = lay_out(chain([last], history), reply, knowledge, layout, tokenizer)
        end = last._replace(pieces=last.pieces[2 - layout.max_context :])
        sample = sample or lay_out([end], reply, knowledge, layout, tokenizer)
        assert sample is not None
        return sample

    def _turns(self, tokenizer: Tokenizer) -> Iterator[Turn]:
        return (Turn(tokenizer.encode([each.text])[0], each.speaker, each.role) for each in self.history())


def _after(preamble: list[list[int]], history: Iterator[Turn], reply: Turn, layout: SampleLayout) -> Iterator[Turn]:
    """The preamble gets up to half of the context, however long the dialogue grows."""
    room, opening = layout.max_context - 1, list[Turn]()
    for pieces in preamble:
        if pieces := pieces[: max(0, room - layout.max_context // 2 - 2)]:
            opening.insert(0, Turn(pieces, reply.speaker, 0))
            room -= len(pieces) + 1
    last = next(history)
    for turn in chain([last._replace(pieces=last.pieces[1 - room :])], history):
        if (room := room - len(turn.pieces) - 1) < 0:
            break
        yield turn
    yield from opening


def next_turn(last: Utterance) -> Utterance:
    """A reply that is yet to be written, by whoever spoke before and with their knowledge."""
    if last.role is not None:  # given roles are relative to the last speaker, so they are numbered afresh
        renumbered = None
        for each in reversed([last, *islice(last.history(), _FAR)]):
            renumbered = Utterance(each.text, renumbered, each.speaker or each.role, knowledge=each.knowledge)
        last = renumbered or last
    other = next((each for each in islice(last.history(), _FAR) if each.speaker != last.speaker), last.before)
    if other is None or (other.speaker is not None and other.speaker == last.speaker):
        return Utterance("", last, knowledge=last.knowledge)
    return Utterance("", last, other.speaker, knowledge=other.knowledge)


@dataclass(frozen=True)
class Entry:
    """A message of a file or corpus, in its dialogue."""

    thread: str | None
    id: str
    utterance: Utterance
    is_target: bool
    is_answered: bool


def entries_in(messages: Iterable[Message]) -> list[Entry]:
    """As in a corpus, an empty message is nobody's context."""
    by_id: dict[tuple[str | None, str, str | None], Message] = {}
    for message in messages:
        if by_id.setdefault((message.split, message.thread, message.id), message) != message:
            raise UserError(f"{message.source}: thread {message.thread} has another message with the id {message.id}.")
    said = {key: Utterance(m.text, None, m.speaker, m.role, m.knowledge) for key, m in by_id.items()}
    notes = Notes()
    for key, message in by_id.items():
        before = said.get((*key[:2], message.parent))
        if before and before.text.strip() and before is not said[key]:
            said[key].before = before
        elif message.parent is not None:
            notes.add("message(s) answer one that is missing or empty, and become roots", message.source)
    notes.warn()
    answered = {utterance.before for utterance in said.values() if utterance.text.strip()}
    return [Entry(m.thread, m.id, said[key], m.target, said[key] in answered) for key, m in by_id.items()]


def entries_of(corpus: Corpus, split: str) -> list[Entry]:
    """A split's samples, decoded. A corpus keeps no names, so an id is a node's number."""
    said: dict[int, Utterance] = {}

    def utterance(reply: int) -> Utterance:
        missing, node = [], reply
        while node != NONE and node not in said:
            missing.append(node)
            node = int(corpus.nodes["parent"][node])
        for below in reversed(missing):
            pieces, speaker, role = next(corpus.path_to_root(below))
            sentences = [
                corpus.tokenizer.decode(x.pieces) for x in corpus.path_to_root(corpus.nodes["knowledge"][below])
            ]
            said[below] = Utterance(
                corpus.tokenizer.decode(pieces), said.get(node), speaker, role, tuple(sentences[::-1])
            )
            node = below
        return said[reply]

    replies = {reply: utterance(reply) for reply in corpus.replies[split].tolist()}
    answered = {each.before for each in said.values()}
    return [Entry(None, str(reply), each, True, each in answered) for reply, each in replies.items()]
