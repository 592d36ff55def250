"""A chat template: what the model is given before a reply, and what it should then write.

The prompt is the dialogue, rendered with a request for a reply. The reply is what the dialogue's rendering gains when
the reply is added to it. What a template supports is found by rendering probes.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from os.path import commonprefix
from typing import Any

import numpy as np

from megaplato.errors import UserError
from megaplato.text.templates.constraints import ASSISTANT, SYSTEM, TOOL, USER, ChatMessage, TemplateConstraints
from megaplato.text.templates.encoding import Ids, TemplateEncoder
from megaplato.text.templates.writing import with_fixed_date, with_names_as_roles, with_names_as_turns

_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
_OPEN_THOUGHT = re.compile(r"<think>(\s*)$")
_UNWRITABLE = re.compile("[\0\ud800-\udfff]")  # a surrogate stands for a byte that was not UTF-8

# The texts of the probes, which no template contains.
_ASKED, _ANSWERED, _TOLD, _THOUGHT_OF, _RESULT, _NAME = "Zq1", "Zq2", "Zq3", "Zq4", "Zq5", "Zq6"
_QUESTION: ChatMessage = {"role": USER, "content": _ASKED}
_ANSWER: ChatMessage = {"role": ASSISTANT, "content": _ANSWERED}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}
_TOOLS = (
    json.dumps({"type": "function", "function": {"name": "zq", "description": _TOLD, "parameters": _PARAMETERS}}),
)


def _calling(*keys: str, id_length: int = 9) -> list[ChatMessage]:
    """Returns a probe's message with a call for each key, and then the results."""
    calls = [
        {"id": f"{number:0{id_length}}", "type": "function", "function": {"name": "zq", "arguments": {"key": key}}}
        for number, key in enumerate(keys)
    ]
    results = [{"role": TOOL, "name": "zq", "tool_call_id": call["id"], "content": _RESULT} for call in calls]
    return [{"role": ASSISTANT, "content": "", "tool_calls": calls}, *results]


class TemplateRefusalError(UserError):
    """The template cannot hold a dialogue. The message is the reason, as a clause that begins with "it"."""


def split_thought(text: str) -> tuple[str, str]:
    """Returns the reasoning in a <think> block that opens a text, or an empty one, and the rest of the text."""
    thought = _THOUGHT.match(text)
    return (thought[1].strip("\n"), text[thought.end() :]) if thought else ("", text)


class ChatTemplate:
    """Renders dialogues with a model's Jinja template, and encodes them."""

    def __init__(
        self,
        jinja: str,
        description: bytes,
        named: Mapping[str, str],
        stops: Sequence[str],
        reserved: Sequence[str] = (),
    ) -> None:
        """Raises TemplateRefusalError if the template is unusable.

        `description` is a `tokenizers.Tokenizer` as JSON, and `named` has its bos_token and the like. Of several tokens
        that could end a reply, the first that is among `stops` does. No reply holds a `reserved` token.
        """
        from transformers.utils.chat_template_utils import render_jinja_template  # a slow import

        self._render_jinja = render_jinja_template
        self.jinja = with_fixed_date(jinja)
        self._description, self._named, self._stops = description, named, stops
        self._encoder = TemplateEncoder(description, jinja, [*named.values(), *stops, *reserved])
        self._definitions = lru_cache(8)(lambda tools: [self._encoder.marked(json.loads(each)) for each in tools])
        probe = self._render([_QUESTION, _ANSWER, _QUESTION], asks=True)
        if probe.count(_ASKED) != 2 or probe.count(_ANSWERED) != 1:
            raise TemplateRefusalError("it does not write each message's text once")
        self.end = self._find_end()  # the token that ends a reply
        self._encoder.reserve([self.end, *(token for token in self._encoder.special if token in probe)])
        self._encoder.split_at(self.end)

    def prompt(self, messages: Sequence[ChatMessage], tools: tuple[str, ...] = (), **variables: Any) -> Ids:
        """Returns the ids that ask for a reply to the messages. `tools` are JSON texts."""
        turns, variables = self._prepared(messages, tools), self._encoder.marked(variables)
        return self._encoder.encode(self._render(turns, tools, True, variables))

    def text_of(self, messages: Sequence[ChatMessage], tools: tuple[str, ...] = (), **variables: Any) -> str:
        """Returns the text that `prompt` encodes."""
        return self._encoder.unmarked(self._render(self._prepared(messages, tools), tools, True, variables))

    def is_plain_text(self, text: str) -> bool:
        """Returns whether other programs give this text the same ids. They would obey a control token in it."""
        return self._encoder.marked(text) == self._encoder.unmarked(text) and not _UNWRITABLE.search(text)

    def exchange(
        self, messages: Sequence[ChatMessage], tools: tuple[str, ...] = (), **variables: Any
    ) -> tuple[Ids, Ids]:
        """Returns the ids of the last message's prompt, and those that the model writes for it, up to its end token.

        Unless the variables say, the model is asked to think exactly if it then writes reasoning.
        """
        (*history, last), variables = self._prepared(messages, tools), self._encoder.marked(variables)
        prompt, reply = self._texts([*history, last], tools, variables)
        if last.get("reasoning_content", "").strip() not in reply:  # Gemma 4 writes it only before a call
            prompt, reply = self._texts([*history, last | {"reasoning_content": ""}], tools, variables)
        prompt_ids = self._encoder.encode(prompt)
        reply_ids = self._encoder.encode_after(prompt, prompt_ids, reply)
        end = self._encoder.ids[self.call_end if last.get("tool_calls") else self.end]
        # The end token may close a part of the reply too, or be left to the next turn.
        ends = np.flatnonzero(reply_ids == end)
        return prompt_ids, reply_ids[: ends[-1] + 1] if len(ends) else np.append(reply_ids, np.int32(end))

    def _prepared(self, messages: Sequence[ChatMessage], tools: tuple[str, ...]) -> list[ChatMessage]:
        """Returns the messages as the template takes them, with their control tokens marked."""
        calls = max((len(message.get("tool_calls", ())) for message in messages), default=0)
        if (calls or tools or any(message["role"] == TOOL for message in messages)) and not self.holds_tools:
            raise TemplateRefusalError("it does not support tools")
        if calls > 1 and not self._holds_parallel_calls:
            raise TemplateRefusalError("it does not support several calls in one turn")
        return self._constraints.met_by([self._marked(message) for message in messages])

    def _marked(self, message: ChatMessage) -> ChatMessage:
        is_reply = message["role"] == ASSISTANT and "name" not in message
        if message["role"] == ASSISTANT and "</think>" in message["content"] and self.holds_reasoning:
            reasoning, content = split_thought(message["content"])
            message = {"reasoning_content": reasoning} | message | {"content": content}
        return {key: self._encoder.marked(value, is_reply=is_reply) for key, value in message.items()}

    def _render(
        self,
        messages: Sequence[ChatMessage],
        tools: tuple[str, ...] = (),
        asks: bool = False,
        variables: Mapping[str, Any] = {},
    ) -> str:
        thinks = variables.get("enable_thinking", False)
        variables = {**self._named, "enable_thinking": thinks, "thinking": thinks, **variables}
        try:
            (text,), _ = self._render_jinja(
                [messages], self._definitions(tools) or None, None, self.jinja, add_generation_prompt=asks, **variables
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise TemplateRefusalError(f"it stops with: {self._encoder.unmarked(str(error))[:200]}") from None
        return str(text)

    def _texts(
        self, messages: Sequence[ChatMessage], tools: tuple[str, ...], variables: Mapping[str, Any]
    ) -> tuple[str, str]:
        """Returns the last message's prompt, and the text that follows it."""
        *history, reply = messages
        reasoning = reply.get("reasoning_content") or ""
        variables = {"enable_thinking": bool(reasoning.strip()), **variables}
        prompt = self._render(history, tools, True, variables)
        whole = self._render(messages, tools, False, variables)
        thought = _OPEN_THOUGHT.search(prompt[-64:])
        if whole.startswith(prompt) and (not thought or "</think>" in whole[len(prompt) :]):
            return prompt, whole[len(prompt) :]

        # The prompt has what the finished dialogue lacks, such as the start of a thought. The reply then begins where a
        # plain answer would, and the thought is closed here.
        plain = self._render([*history, _ANSWER], tools, False, variables)
        if thought:
            whole = self._render([*history, reply | {"reasoning_content": ""}], tools, False, variables)
        written = whole[len(commonprefix([plain[: plain.rfind(_ANSWERED)], whole])) :]  # noqa: RUF071
        if reply["content"].strip() not in written and not reply.get("tool_calls"):
            raise TemplateRefusalError("it does not write this reply as it is")
        return prompt, f"{reasoning}{thought[1]}</think>{thought[1] * 2}{written}" if thought else written

    def _special_tokens_at_start(self, text: str) -> list[str]:
        tokens = []
        text = text.lstrip()
        while token := max((each for each in self._encoder.special if text.startswith(each)), key=len, default=""):
            tokens.append(token)
            text = text.removeprefix(token)
        return tokens

    def _find_end(self) -> str:
        """Returns a special token that follows a reply: one of the stops, or else the last that follows every reply."""
        dialogues = [_QUESTION, _ANSWER], [_QUESTION, _ANSWER, _QUESTION]
        last, earlier = (
            self._special_tokens_at_start(self._render(each).partition(_ANSWERED)[2]) for each in dialogues
        )
        always = [token for token, other in zip(last, earlier, strict=False) if token == other]
        stops = [token for token in always or last or earlier if token in self._stops]
        if found := stops or always[-1:] or last or earlier:  # in GLM's, the next turn's first token ends a reply
            return found[0]
        raise TemplateRefusalError("it ends a reply with no special token, so a model could not learn to stop")

    @cached_property
    def call_end(self) -> str:
        """The token that ends a reply which calls a tool."""
        if not self.holds_tools:
            return self.end
        call, result = _calling(_ANSWERED)
        written = self._texts([_QUESTION, call], _TOOLS, {})[1].partition(_ANSWERED)[2]
        if self.end in written:
            return self.end
        if self.end in self._texts([_QUESTION, _ANSWER], _TOOLS, {})[1]:
            own = (token for token in self._encoder.special if written.rstrip().endswith(token))
            return max(own, key=len, default=self.end)
        following = self._render([_QUESTION, call, result], _TOOLS).partition(_ANSWERED)[2].removeprefix(written)
        return next(iter(self._special_tokens_at_start(following)), self.end)

    def _writes(self, texts: Sequence[str], write: Callable[[], str]) -> bool:
        with suppress(TemplateRefusalError):
            written = write()
            return all(text in written for text in texts)
        return False

    @cached_property
    def _constraints(self) -> TemplateConstraints:
        def refuses(*messages: ChatMessage, tools: tuple[str, ...] = ()) -> bool:
            texts = [message["content"] for message in messages]
            return not self._writes(texts, lambda: self._render(messages, tools, asks=True))

        asked_again, answered_again = _QUESTION | {"content": _TOLD}, _ANSWER | {"content": _TOLD}
        return TemplateConstraints(
            no_system=not self.holds_system,
            a_user=refuses(_ANSWER),
            user_first=refuses(_ANSWER, _QUESTION),
            single_user_turns=refuses(_QUESTION, asked_again),
            single_assistant_turns=refuses(_QUESTION, _ANSWER, answered_again, _QUESTION),
            short_ids=self.holds_tools and refuses(_QUESTION, *_calling(_ANSWERED, id_length=12), tools=_TOOLS),
        )

    @cached_property
    def holds_system(self) -> bool:
        return self._writes([_TOLD], lambda: self._render([{"role": SYSTEM, "content": _TOLD}, _QUESTION], asks=True))

    @cached_property
    def holds_reasoning(self) -> bool:
        reply = _ANSWER | {"reasoning_content": _THOUGHT_OF}
        return self._writes([_THOUGHT_OF], lambda: self._texts([_QUESTION, reply], (), {})[1])

    @cached_property
    def holds_tools(self) -> bool:
        """Whether the template renders the definitions of tools, a call and its result."""
        dialogue = [_QUESTION, *_calling(_ANSWERED)]
        return self._writes([_TOLD, _ANSWERED, _RESULT], lambda: self._render(dialogue, _TOOLS, asks=True))

    @cached_property
    def _holds_parallel_calls(self) -> bool:
        dialogue = [_QUESTION, *_calling(_ANSWERED, _NAME)]
        return self._writes([_ANSWERED, _NAME], lambda: self._render(dialogue, _TOOLS, asks=True))

    @cached_property
    def shows_names(self) -> bool:
        """Whether the template already shows speakers' names, as that of an exported group chat model does."""
        return self._writes([_NAME], lambda: self._render([_QUESTION], (), True, {"speaker": _NAME}))

    def for_groups(self) -> "ChatTemplate":
        """Returns the template in which each message shows its `name`, and the variable `speaker` replies."""
        if self.shows_names:
            return self
        if header := self._reply_header():
            jinja = with_names_as_roles(self.jinja, *header)
        else:
            jinja = with_names_as_turns(self.jinja, self.holds_system)
        return ChatTemplate(jinja, self._description, self._named, [self.end, *self._stops])

    def _reply_header(self) -> tuple[str, str] | None:
        """Returns the text before and after the role in a generation prompt, or None unless any name can be a role."""
        with suppress(TemplateRefusalError):
            by_roles = self._render([_QUESTION, _ANSWER])
            by_names = self._render([_QUESTION | {"role": _NAME}, _ANSWER | {"role": _RESULT}])
            is_verbatim = _NAME in by_names and by_names.replace(_NAME, USER).replace(_RESULT, ASSISTANT) == by_roles
            tokens = [token for token in self._encoder.added if token in by_roles]
            has_same_tokens = all(by_names.count(token) == by_roles.count(token) for token in tokens)
            asked, asking = self._render([_QUESTION]), self._render([_QUESTION], asks=True)
            before, role, after = asking.removeprefix(asked).partition(ASSISTANT)
            if is_verbatim and has_same_tokens and self.holds_system and asking.startswith(asked) and role:
                return before, after
        return None
