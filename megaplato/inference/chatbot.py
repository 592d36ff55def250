"""The public Python interface."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import torch

from megaplato.data.utterances import Utterance
from megaplato.inference.requests import Turns, request_for
from megaplato.inference.responder import Candidate, Responder, best
from megaplato.inference.sequence_group import SequenceGroup
from megaplato.inference.settings import InferenceSettings
from megaplato.inference.tools import offering
from megaplato.storage.locate import open_model


def _own_precision() -> torch.autocast:
    """Disables any autocast of the caller's. It would change the matmuls' dtype, which the CPU kernels refuse."""
    return torch.autocast("cpu", enabled=False)


def _in_own_precision(texts: Iterator[str]) -> Iterator[str]:
    """Disables autocast while each item is computed, but not while the caller holds it."""
    while True:
        with _own_precision():
            text = next(texts, None)
        if text is None:
            return
        yield text


class Chatbot:
    """A trained model to talk to. It keeps no history: each call takes the whole dialogue."""

    def __init__(self, responder: Responder) -> None:
        """The constructor is internal. Call `Chatbot.load`."""
        self._responder = responder

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        ranker: str | os.PathLike[str] | None = None,
        device: str | None = None,
        dtype: str | None = None,
        **decoding: Any,
    ) -> Self:
        """Loads a model folder, a run folder or a checkpoint. docs/inference.md lists the `decoding` options."""
        ranker_path = None if ranker is None else Path(ranker).expanduser()
        inference = InferenceSettings(ranker_path, str(device) if device else None, dtype, decoding)
        return cls(inference.responder(open_model(Path(path).expanduser())))

    def reply(
        self, turns: Turns, *, speaker: str | None = None, persona: Sequence[str] = (), knowledge: Sequence[str] = ()
    ) -> str:
        """Returns the text of the next turn, as said by `speaker`.

        `turns` are oldest first: texts, if two people alternate, or (speaker, text) tuples, or OpenAI's messages.
        """
        return self.candidates(turns, speaker=speaker, persona=persona, knowledge=knowledge)[0].text

    def message(
        self,
        turns: Turns,
        *,
        tools: Sequence[dict[str, Any]] = (),
        tool_choice: str | dict[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        speaker: str | None = None,
        persona: Sequence[str] = (),
        knowledge: Sequence[str] = (),
    ) -> dict[str, Any]:
        """Returns the next turn as a message in OpenAI's format, with any `tool_calls` and `reasoning_content`.

        The tool arguments follow OpenAI's too. `reply` takes no tools, since a plain text cannot hold a call.
        """
        request = self._request(turns, speaker, persona, knowledge, tools, tool_choice, parallel_tool_calls)
        return best(self._candidates([request])[0]).to_message()

    def candidates(
        self,
        turns: Turns,
        *,
        tools: Sequence[dict[str, Any]] = (),
        speaker: str | None = None,
        persona: Sequence[str] = (),
        knowledge: Sequence[str] = (),
    ) -> list[Candidate]:
        """Returns every candidate that `reply` or `message` would choose from, best first."""
        (found,) = self._candidates([self._request(turns, speaker, persona, knowledge, tools)])
        return sorted(found, key=lambda candidate: -candidate.score)

    def stream(
        self, turns: Turns, *, speaker: str | None = None, persona: Sequence[str] = (), knowledge: Sequence[str] = ()
    ) -> Iterator[str]:
        """Yields the text of `reply` in parts as it is generated. If candidates are ranked, the best comes whole."""
        group = SequenceGroup(self._responder, self._request(turns, speaker, persona, knowledge))
        return _in_own_precision(part.text for part in group.stream() if part.text)

    def replies(
        self,
        dialogues: Iterable[Turns],
        *,
        speaker: str | None = None,
        persona: Sequence[str] = (),
        knowledge: Sequence[str] = (),
    ) -> list[str]:
        """Returns the `reply` to each of `dialogues`. They are generated in batches, which is faster."""
        dialogues = list(dialogues)
        if any(isinstance(turns, str | dict) for turns in dialogues):
            raise TypeError('`replies` takes a list of dialogues, as in [["Hi!"], ["Bye"]]. For one, use `reply`.')
        requests = [self._request(turns, speaker, persona, knowledge) for turns in dialogues]
        return [best(found).text for found in self._candidates(requests)]

    def _candidates(self, requests: list[Utterance]) -> list[list[Candidate]]:
        with _own_precision():
            return list(self._responder.candidates(requests))

    def _request(
        self, turns: Turns, speaker: str | None, persona: Sequence[str], knowledge: Sequence[str], *offer: Any
    ) -> Utterance:
        """Builds and checks a request. `offer` holds any `tools`, `tool_choice` and `parallel_tool_calls`."""
        request = offering(request_for(turns, speaker, persona, knowledge, self._responder.usual_speaker), *offer)
        self._responder.check_tools(request)
        return request
