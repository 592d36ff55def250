"""The sample style of a chat template, for data.labels. The token ids are those that the model's own template gives.

Whoever replies is the assistant and everyone else the user, unless names are shown. The system prompt is the
knowledge, or else data.system. Only whole turns are ever left out, from the oldest on. data/chats/ merges what the
samples have in common.
"""

from __future__ import annotations

import json
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, count, groupby, islice
from typing import TYPE_CHECKING, Any, NamedTuple

from megaplato.config import ModelConfig, SampleLayout
from megaplato.data.layouts.thread import ThreadStyle
from megaplato.data.sample import RESPONSE, Sample, TextTurn
from megaplato.errors import UserError
from megaplato.text.message import ToolCall
from megaplato.text.templates.constraints import ASSISTANT, SYSTEM, TOOL, USER, ChatMessage
from megaplato.text.templates.encoding import Ids
from megaplato.text.templates.template import ChatTemplate, TemplateRefusalError
from megaplato.text.tokenizers import Tokenizer
from megaplato.text.tokenizers.chat import ChatTokenizer

if TYPE_CHECKING:  # these modules import the styles
    from megaplato.data.corpus import Corpus
    from megaplato.data.mixture import Mixture
    from megaplato.data.utterances import Utterance

_LONGEST_NAME = 128  # characters


class ChatStyle(ThreadStyle):
    """What the thread style becomes when data.labels is set. It reads a turn's text, and not its stored token ids."""

    is_templated = True

    @property
    def token_types(self) -> int:
        return 0

    @property
    def shows_names(self) -> bool:
        return self.layout.labels == "names"

    def defaults(self, model: ModelConfig, fixed: set[str], corpora: Iterable[Corpus]) -> dict[str, Any]:
        """The template itself tells the speakers apart, and places the system prompt."""
        return super().defaults(model, fixed | {"model.roles", "data.knowledge_position"}, corpora)

    def training_mixture(self, mixture: Mixture, start: float) -> Mixture:
        from megaplato.data.chats.mixture import ChatMixture  # which imports this file

        return ChatMixture(mixture, self.layout, start)

    def corpus_sample(self, corpus: Corpus, reply: int, token_ids: list[int] | None) -> Sample | None:
        above = list(islice(corpus.ancestors(reply), self.layout.longest))
        return corpus.chat(reply, [*map(corpus.text_turn, reversed(above))], self.layout).sample()

    def text_sample(self, reply: Utterance, tokenizer: Tokenizer) -> Sample | None:
        return reply.chat(self.layout, tokenizer).sample()

    def fitted_sample(self, reply: Utterance, tokenizer: Tokenizer, token_ids: list[int] | None) -> Sample:
        token_ids = token_ids or []
        prompt, _ = reply.prompt(self.layout, tokenizer, len(token_ids) + 1, in_steps=False)
        return prompt.with_reply(token_ids[: self.layout.longest - prompt.prefix - 2], tokenizer.closing)


def template_of(layout: SampleLayout, tokenizer: Tokenizer) -> ChatTemplate:
    if not isinstance(tokenizer, ChatTokenizer):
        raise UserError(
            "data.labels needs a tokenizer with a chat template, as `megaplato import hf NAME --style thread` "
            "makes. Prepare the corpus with that model, or set data.labels=null."
        )
    return tokenizer.group_template if ChatStyle(layout).shows_names else tokenizer.template


def shown_name(speaker: Hashable, tokenizer: Tokenizer) -> str | None:
    """Returns a speaker's name on one line, or None if they have none.

    A file's reader puts the role before the name. A request has the name alone, so the role is dropped.
    """
    if not isinstance(speaker, str):
        return None
    words = speaker.split()
    was_trained_with_roles = isinstance(tokenizer, ChatTokenizer) and tokenizer.is_of_format_2
    if len(words) > 1 and words[0] in (USER, ASSISTANT) and not was_trained_with_roles:
        del words[0]
    return " ".join(words)[:_LONGEST_NAME].rstrip() or None


class SpeakerTracker(NamedTuple):
    """Tells the speakers of a dialogue apart, a turn at a time."""

    last: Hashable = None
    other: Hashable = None  # who spoke before them
    is_after_result: bool = False

    def after(self, turn: TextTurn) -> SpeakerTracker:
        """Returns the state after this turn.

        A speaker who is not given is the last but one. A tool's result, and the turn after it, are its caller's.
        """
        speaker = ("role", turn.role) if turn.speaker is None and turn.role is not None else turn.speaker
        is_result = turn.extras.result_of is not None
        if is_result or (speaker is None and self.is_after_result):
            speaker = self.last
        elif speaker is None:
            speaker = ("unnamed", self.last is None) if self.other is None else self.other
        return SpeakerTracker(speaker, self.other if speaker == self.last else self.last, is_result)


def speakers_of(turns: Sequence[TextTurn]) -> list[Hashable]:
    return [each.last for each in accumulate(turns, SpeakerTracker.after, initial=SpeakerTracker())][1:]


class Exchange(NamedTuple):
    """Holds the token ids of a rendered prompt and of its reply."""

    prompt: Ids
    reply: Ids  # with its end token. It is empty if the reply is yet to be written
    dropped: int  # how many of the oldest turns the prompt leaves out

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.reply)


def sample_of(prompt: Sequence[int], reply: Sequence[int]) -> Sample:
    """Returns the sample of a prompt and its reply. The prompt's last token opens the response."""
    length = len(prompt) + len(reply)
    zeros = [0] * length
    return Sample([*prompt, *reply], [RESPONSE] * length, list(range(length)), zeros, zeros, len(prompt) - 1, True)


@dataclass(frozen=True)
class Chat:
    """Holds a reply with all that comes before it. Rendering it may raise TemplateRefusalError."""

    turns: Sequence[TextTurn]  # oldest first
    reply: TextTurn
    knowledge: Sequence[str]
    tools: tuple[str, ...]
    layout: SampleLayout
    tokenizer: Tokenizer

    @property
    def _shows_names(self) -> bool:
        return ChatStyle(self.layout).shows_names

    def sample(self) -> Sample | None:
        """Returns the reply with as many turns as fit, or None if it is too long or the template refuses it."""
        try:
            found = self.fitted(self.exchange, self.layout.longest)
        except TemplateRefusalError:
            return None
        return sample_of(found.prompt.tolist(), found.reply.tolist()) if found.length <= self.layout.longest else None

    def exchange(self, dropped: int = 0) -> Exchange:
        """Returns the prompt and the reply, without the `dropped` oldest turns."""
        messages, variables = self._messages(dropped)
        if self.layout.reasoning:  # it is always asked to think, so it must learn when to think nothing
            variables["enable_thinking"] = True
        return Exchange(*template_of(self.layout, self.tokenizer).exchange(messages, self.tools, **variables), dropped)

    def prompt(self, dropped: int = 0, *, thinks: bool) -> Exchange:
        """Returns the prompt of a reply that is yet to be written. `thinks` asks for reasoning first."""
        (*messages, _), variables = self._messages(dropped)
        template = template_of(self.layout, self.tokenizer)
        ids = template.prompt(messages, self.tools, enable_thinking=thinks, **variables)
        return Exchange(ids, ids[:0], dropped)

    def fitted(self, lay_out: Callable[[int], Exchange], limit: int, slack: float = 0) -> Exchange:
        """Drops the fewest turns that bring `lay_out`, which is `exchange` or `prompt`, within `limit` tokens.

        If it must drop any, it also frees the share `slack` of the room that turns have. If nothing will do, it returns
        the shortest, which is over the limit.
        """
        starts = self._starts()
        if (whole := lay_out(starts[0])).length <= limit or len(starts) == 1:
            return whole
        if (shortest := lay_out(starts[-1])).length > limit:
            return shortest
        wanted = limit - slack * (limit - shortest.length)
        found = bisect_left(starts, True, 1, len(starts) - 1, key=lambda start: lay_out(start).length <= wanted)
        return lay_out(starts[found])

    def _starts(self) -> list[int]:
        """Returns the turns with which a context can begin. Here they are marked, if the assistant is to reply:

            user  assistant  user  call  result  assistant  user
            ^                ^                              ^

        So a call, its result and the answer stay with their question.
        """
        *speakers, responder = speakers_of([*self.turns, self.reply])
        turns, is_asked = [*self.turns, self.reply], [speaker != responder for speaker in speakers]

        def can_start(at: int) -> bool:
            extras, before, after = turns[at].extras, turns[max(0, at - 1)].extras, turns[at + 1].extras
            if extras.calls or extras.result_of or before.result_of or (after.calls and not is_asked[at]):
                return False
            is_in_monologue = not any(is_asked[max(0, at - 2) : at + 2])
            return self._shows_names or is_asked[at] or is_in_monologue

        starts = list(filter(can_start, range(len(self.turns))))
        first = max(0, len(self.turns) - (self.layout.max_turns or len(self.turns)))
        if first:
            return [at for at in starts if at >= first] or starts[-1:] or [0]
        return [0, *(at for at in starts if at)]

    def _messages(self, dropped: int) -> tuple[list[ChatMessage], dict[str, Any]]:
        """Returns the messages, of which the last is the reply, and the template's variables."""
        turns = [*self.turns, self.reply]
        speakers = speakers_of(turns)
        messages: list[ChatMessage] = []
        if self.knowledge:
            ordered = reversed(self.knowledge) if self.layout.knowledge_order == "reversed" else self.knowledge
            messages.append({"role": SYSTEM, "content": "\n".join(ordered)})
        elif self.layout.system:
            messages.append({"role": SYSTEM, "content": self.layout.system})
        numbers = count(1)
        unanswered: list[dict[str, Any]] = []
        for turn, speaker in zip(turns[dropped:], speakers[dropped:], strict=True):
            is_own = speaker == speakers[-1]
            message: ChatMessage = {"role": ASSISTANT if is_own else USER, "content": turn.text}
            reasoning, calls, result_of = turn.extras
            if (calls or result_of) and not is_own:  # a user sees nothing of the assistant's tools
                if result_of or not turn.text:
                    continue
            elif result_of:
                message |= _answering(result_of, unanswered)
            elif calls:
                message["tool_calls"] = [_calling(call, next(numbers)) for call in calls]
                unanswered = list(message["tool_calls"])
            if reasoning and is_own:
                message["reasoning_content"] = reasoning
            if self._shows_names:
                message["name"] = shown_name(turn.speaker, self.tokenizer) or message["role"]
            messages.append(message)
        messages = _with_results_in_order(messages)
        return messages, {"speaker": messages[-1]["name"]} if self._shows_names else {}


def _with_results_in_order(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Sorts tool results into the order of their calls. Most templates write no ids, so only the order links them."""
    ordered: list[ChatMessage] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == TOOL):
        calls = ordered[-1].get("tool_calls", ()) if are_results and ordered else ()
        places = {call["id"]: place for place, call in enumerate(calls)}
        ordered += sorted(run, key=lambda message: places.get(message.get("tool_call_id"), len(places)))
    return ordered


def _calling(call: ToolCall, number: int) -> dict[str, Any]:
    """Returns a call in OpenAI's form, except that its arguments are an object, as a template takes them."""
    made = call._replace(id=call.id or f"{number:09}").to_openai()
    made["function"]["arguments"] = json.loads(call.arguments)
    return made


def _answering(result_of: ToolCall, unanswered: list[dict[str, Any]]) -> ChatMessage:
    """Returns the fields of a tool's message, and takes its call off the list. With no id, it answers the first."""
    call = next((each for each in unanswered if each["id"] == result_of.id), unanswered[0] if unanswered else None)
    if call is None:
        return {"role": TOOL, "name": result_of.name, "tool_call_id": result_of.id or ""}
    unanswered.remove(call)
    return {"role": TOOL, "name": call["function"]["name"], "tool_call_id": call["id"]}
