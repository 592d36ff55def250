"""Commands that hold a conversation."""

import contextlib
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

from rich.cells import cell_len
from typer import Argument, Option

from megaplato.cli.decoding import Model, inference_options
from megaplato.cli.groups import print_line, with_options
from megaplato.errors import UserError
from megaplato.inference.settings import InferenceSettings
from megaplato.terminal import console, printable

if TYPE_CHECKING:
    from megaplato.inference.parsing import ParsedReply
    from megaplato.inference.responder import Candidate, Responder

_COMMANDS = """\
/undo        take back your last turn, and any reply to it
/reset       start a new dialogue
/candidates  show the last reply's candidates, with their scores
/as NAME     speak as someone else, in a dialogue of several
/bot NAME    have the bot speak as someone else, if it was trained on a group
/add TEXT    say something and get no reply
/quit        or Ctrl-D. To begin a turn with /, type //"""
_YOU = "you"


class _TerminalTurn(NamedTuple):
    speaker: str
    text: str
    is_bots: bool = False


def _one_line(text: str) -> str:
    """Returns a reply with ⏎ in place of each line break, so that a burst's messages stay apart."""
    return " ⏎ ".join(" ".join(line.split()) for line in text.splitlines() if line.strip())


def _under(label: str, text: str) -> str:
    """Returns a reply after its label, with its later lines under the first."""
    return label + text.strip().replace("\r", "").replace("\n", "\n" + " " * cell_len(label))


def _print_as_written(label: str, parts: Iterable["ParsedReply"]) -> None:
    """Prints the reply after any reasoning, which goes to standard error. In a pipeline, it takes one line."""
    is_piped = not (sys.stdin.isatty() or sys.stdout.isatty())
    text = shown = ""
    for is_reasoning, run in groupby(parts, key=lambda part: not part.text):
        if is_reasoning:
            _print_reasoning(part.reasoning for part in run)
            continue
        for part in run:
            if part.reasoning:
                _print_reasoning([part.reasoning])
            text += part.text
            whole = _one_line(text) if is_piped else _under(label, text)
            print_line(whole[len(shown) :], end="")
            shown = whole
            sys.stdout.flush()
    print_line("" if text else label)


def _print_reasoning(parts: Iterable[str]) -> None:
    for part in parts:
        console.print(printable(part), style="dim", end="")
    console.print()


def _show(candidates: list["Candidate"]) -> None:
    if not candidates:
        console.print("There is no reply yet.")
    for candidate in candidates:
        z = "" if candidate.z is None else f"  z={candidate.z:<2}"
        print_line(f"{candidate.score:10.3f}{z}  {_one_line(candidate.text)}")


@dataclass
class _TerminalChat:
    """The state of a chat in a terminal."""

    responder: "Responder"
    persona: list[str]
    knowledge: list[str]
    shows_candidates: bool
    bot: str  # whom the model speaks as. If the model shows no names it is empty, so that /as cannot clash with it
    speaker: str = _YOU
    turns: list[_TerminalTurn] = field(default_factory=list)
    candidates: list["Candidate"] = field(default_factory=list)
    dropped_turns: int = 0  # how many turns the last reply's prompt left out

    def take(self, line: str) -> None:
        """Answers a turn, or carries out a command."""
        command, _, rest = line.partition(" ")
        if not re.fullmatch("/[a-z]+", command):
            self._reply_to(_TerminalTurn(self.speaker, line[1:] if line.startswith("//") else line))
        elif command == "/add" and rest.strip():
            self.turns.append(_TerminalTurn(self.speaker, rest.strip()))
        elif command == "/as" and rest.strip():
            self.speaker = rest.strip()
        elif command == "/bot" and rest.strip():
            self.speak_as(rest.strip())
        elif line == "/undo":
            self._keep_turns(max((at for at, turn in enumerate(self.turns) if not turn.is_bots), default=0))
        elif line == "/reset":
            self._keep_turns(0)
        elif line == "/candidates":
            _show(self.candidates)
        elif line == "/help":
            console.print(_COMMANDS)
        else:
            console.print(f"{printable(line)} is not a command. The commands are:\n{_COMMANDS}")

    def speak_as(self, name: str) -> None:
        if self.responder.usual_speaker:
            self.bot = name
        else:
            console.print("This model was not trained with the names of speakers, so it cannot speak as one.")

    def _keep_turns(self, count: int) -> None:
        self.turns = self.turns[:count]
        self.candidates = []
        console.print(f"The dialogue has {len(self.turns)} turn(s).")

    def _reply_to(self, turn: _TerminalTurn) -> None:
        from megaplato.data.utterances import ContextTooLongError
        from megaplato.inference.requests import request_for
        from megaplato.inference.sequence_group import SequenceGroup
        from megaplato.text.templates.writing import STRANGER

        usual = self.responder.usual_speaker
        turns = [(STRANGER if usual and speaker == _YOU else speaker, text) for speaker, text, _ in [*self.turns, turn]]
        try:
            group = SequenceGroup(self.responder, request_for(turns, self.bot, self.persona, self.knowledge, usual))
        except ContextTooLongError as error:
            if not sys.stdin.isatty():
                raise
            console.print(str(error))  # and the chat goes on without that turn
            return
        self.turns.append(turn)
        if group.dropped_turns and group.dropped_turns != self.dropped_turns:
            console.print(
                f"The model's context is full, so it no longer reads the first {group.dropped_turns} turn(s)."
            )
        self.dropped_turns = group.dropped_turns or 0
        parts: Iterable[ParsedReply] = group.stream()
        if self.shows_candidates:
            parts = list(parts)
            _show(group.candidates)
        _print_as_written(f"{self.bot or 'bot'}> " if sys.stdin.isatty() else "", parts)
        self.candidates = group.candidates
        self.turns.append(_TerminalTurn(self.bot, self.candidates[0].text, is_bots=True))

    def lines(self) -> Iterator[str]:
        if not sys.stdin.isatty():
            yield from (line.decode("utf-8-sig", errors="replace") for line in sys.stdin.buffer)
            return
        import readline  # noqa: F401  (gives `input` history and line editing)

        console.print("/help lists the commands, and Ctrl-D ends the chat.")
        with contextlib.suppress(EOFError, KeyboardInterrupt):
            while True:
                yield input(f"{printable(self.speaker)}> ")
        console.print()


@with_options(inference=inference_options)
def chat(
    model: Model,
    inference: InferenceSettings,
    persona: Annotated[list[str] | None, Option(metavar="TEXT", help="A sentence about the bot. Repeatable.")] = None,
    knowledge: Annotated[list[str] | None, Option(metavar="TEXT", help="A fact for it to use. Repeatable.")] = None,
    speaker: Annotated[
        str | None, Option(metavar="NAME", help="Who the bot speaks as, if it was trained on a group chat.")
    ] = None,
    show_candidates: Annotated[
        bool, Option("--show-candidates", help="Print the candidates before each reply.")
    ] = False,
) -> None:
    """Talk to a model. Each line of input gets a reply."""
    from megaplato.storage.locate import open_model

    responder = inference.responder(open_model(model))
    session = _TerminalChat(responder, persona or [], knowledge or [], show_candidates, responder.usual_speaker or "")
    if speaker:
        session.speak_as(speaker)
    spec = responder.generator.spec
    if (persona or knowledge) and not (spec.sample_layout.max_knowledge or spec.style.is_templated):
        console.print(
            "This model was trained without knowledge, so the sentences open its context, and get up to half of it."
        )
    for line in map(str.strip, session.lines()):
        if line == "/quit":
            return
        session.take(line)
        sys.stdout.flush()


@with_options(inference=inference_options)
def self_chat(
    model: Model,
    inference: InferenceSettings,
    topic: Annotated[list[str] | None, Argument(metavar="[TOPIC]...", help="Opening lines. Default: Hi!")] = None,
    topics: Annotated[Path | None, Option(metavar="FILE", help="A file with an opening line on each line.")] = None,
    rounds: Annotated[int, Option(min=1, help="The number of rounds after the opening, each of two turns.")] = 5,
    as_json: Annotated[bool, Option("--json", help="Print the native format.")] = False,
) -> None:
    """Let a model talk to itself."""
    from megaplato.inference.self_chat import self_chats
    from megaplato.ingest.containers.encodings import listed_in
    from megaplato.storage.locate import open_model

    openings = [*(topic or ()), *(listed_in(topics) if topics else ())]
    if topics and not openings:
        raise UserError(f"{topics} has no topics.")
    dialogues = self_chats(inference.responder(open_model(model)), openings or ["Hi!"], rounds)
    if as_json:
        print_line("\n".join(message.to_json() for dialogue in dialogues for message in dialogue))
    else:
        transcripts = ("\n".join(_under(f"{each.speaker}: ", each.text) for each in turns) for turns in dialogues)
        print_line("\n\n".join(transcripts))
