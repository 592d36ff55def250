"""Parses the tokens that a model generates into text, reasoning and tool calls.

A reply is parsed a token at a time whether it is streamed or not, so both ways give the same result. Tool calls are
accepted only if the reply has ended and all of them are well formed. Otherwise everything from the first call on is
returned as text.
"""

import json
import re
import secrets
import string
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property, lru_cache
from itertools import filterfalse
from typing import Any, NamedTuple

import tokenizers

from megaplato.config import SampleLayout
from megaplato.data.layouts import style_of
from megaplato.data.layouts.chat import template_of
from megaplato.inference.response_templates import (
    CALLS,
    REASONING,
    ResponseTemplate,
    rendered_examples,
    response_template,
)
from megaplato.inference.stopping import final_text, settled
from megaplato.text.message import ToolCall
from megaplato.text.templates.template import ChatTemplate
from megaplato.text.tokenizers import Tokenizer
from megaplato.text.tokenizers.chat import ChatTokenizer
from megaplato.text.tokenizers.hugging_face import DESCRIPTION_FILE

_PROMPT_END = 256  # the parser sees this many of a prompt's last tokens, which may open a reasoning block
_CALLS_AS_TEXT = "calls_as_text"  # a field that runs from the first call to the end
_ID_CHARACTERS, _ID_LENGTH = string.ascii_letters + string.digits, 9  # Mistral's templates take no other id


class ParsedReply(NamedTuple):
    """The text, reasoning and tool calls of a whole reply, or of a streamed delta."""

    text: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()


class ReplyFormat:
    """The markup with which one model sets off reasoning and tool calls in its replies."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate | None) -> None:
        self._tokenizer = tokenizer
        self._chat: ChatTokenizer | None = None
        self._response_template: ResponseTemplate | None = None
        if template and isinstance(tokenizer, ChatTokenizer):
            self._chat, self._jinja = tokenizer, template.jinja
            self._response_template = response_template(template, tokenizer)
            self._is_framing = _framing_test(template, tokenizer, self._response_template is not None)
        fields = self._response_template["fields"] if self._response_template else {}
        self.has_calls = CALLS in fields
        self.has_reasoning = not fields.keys().isdisjoint(REASONING)

    @cached_property
    def _transformers_tokenizer(self) -> Any:
        """The tokenizer as a transformers object. It lets the parser tell special tokens from text that spells them."""
        from transformers import PreTrainedTokenizerFast  # a slow import

        inner = tokenizers.Tokenizer.from_buffer(self._tokenizer.files[DESCRIPTION_FILE])
        return PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=self._jinja)

    def without_framing(self, token_ids: Sequence[int]) -> list[int]:
        return list(filterfalse(self._is_framing, token_ids))

    def decode(self, token_ids: Sequence[int]) -> str:
        """Returns the generated text, including any markup of reasoning and tool calls."""
        return (
            self._chat.decode_reply(self.without_framing(token_ids))
            if self._chat
            else self._tokenizer.decode(token_ids)
        )

    def parser(self, prompt: Sequence[int], tools: Sequence[str]) -> Any:
        """Returns transformers' parser, or None if replies are plain text. With no `tools`, calls are left as text."""
        if self._response_template is None or not (tools or self.has_reasoning):
            return None
        from transformers.utils.chat_parsing import ResponseParser

        return ResponseParser(
            self._response_template if tools else _with_calls_as_text(self._response_template),
            list(prompt[-_PROMPT_END:]),
            tools=[json.loads(tool) for tool in tools],
            tokenizer=self._transformers_tokenizer,
        )


_cached_format = lru_cache(4)(ReplyFormat)  # building one renders and parses several examples


def reply_format_of(layout: SampleLayout, tokenizer: Tokenizer) -> ReplyFormat:
    return _cached_format(tokenizer, template_of(layout, tokenizer) if style_of(layout).is_templated else None)


def _framing_test(template: ChatTemplate, tokenizer: ChatTokenizer, is_parsed: bool) -> Callable[[int], bool]:
    """Returns a predicate for the template's special tokens that the parser does not need. These are never shown."""
    examples = rendered_examples(template)
    known = "".join([template.jinja, *tokenizer.named.values(), tokenizer.decode_reply(examples[0].prompt)])
    parsed = {id_ for example in examples for id_ in example.reply} if is_parsed else set()

    @cache
    def is_framing(id_: int) -> bool:
        spelling = tokenizer.decode_reply([id_])
        is_special = bool(spelling) and not tokenizer.decode([id_])
        return is_special and id_ not in parsed and spelling in known

    return is_framing


def _with_calls_as_text(template: ResponseTemplate) -> ResponseTemplate:
    fields = dict(template["fields"])
    if calls := fields.pop(CALLS, None):
        literals = [calls["open"]] if isinstance(calls.get("open"), str) else calls.get("open", ())
        opening = calls.get("open_pattern") or "|".join(map(re.escape, literals))
        fields[_CALLS_AS_TEXT] = {"open_pattern": f"(?={opening})", "transform": "{content}"}
    return template | {"fields": fields}


class ReplyParser:
    """Parses one reply incrementally. Each call takes all the token ids generated so far."""

    def __init__(self, form: ReplyFormat, prompt: Sequence[int], tools: Sequence[str], stops: Sequence[str]) -> None:
        self._form, self._prompt, self._tools, self._stops = form, prompt, tools, stops
        self._parser = form.parser(prompt, tools)
        self._consumed = 0  # how many tokens the parser has been given
        self._text = self._reasoning = ""
        self._calls: list[Any] | None = None  # in the parser's format. None until a call has begun
        self._final = ParsedReply()
        self._is_malformed = False

    def so_far(self, token_ids: Sequence[int]) -> ParsedReply:
        """Returns the part of the reply that later tokens cannot change. It stops growing when a tool call begins."""
        if self._parser is None:
            return ParsedReply(settled(self._form.decode(token_ids), self._stops))
        self._consume(token_ids)
        return self._final

    def whole(self, token_ids: Sequence[int], has_ended: bool) -> ParsedReply:
        """Returns the complete reply, once it has ended or has been cut off."""
        generated = self._form.decode(token_ids)
        if self._parser is None:
            return ParsedReply(final_text(generated, self._stops))
        self._consume(token_ids)
        with self._noting_failure():
            self._handle_events(self._parser.finalize()[1])
            calls = tuple(map(_call_of, self._calls or ()))
        is_cut = not has_ended or any(stop in generated for stop in self._stops)
        if self._tools and (self._is_malformed or (self._calls is not None and (is_cut or not calls))):
            return ReplyParser(self._form, self._prompt, (), self._stops).whole(token_ids, has_ended)
        if self._is_malformed:
            return ParsedReply(final_text(generated, self._stops))
        text, reasoning = (final_text(each, self._stops) for each in self._parts())
        return ParsedReply(text.rstrip() if calls else text, reasoning.rstrip(), calls)

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception:  # a model can write anything, and the parser and the decoder raise errors of many kinds
            self._is_malformed = True

    def _consume(self, token_ids: Sequence[int]) -> None:
        if not self._is_malformed:
            with self._noting_failure():
                for token_id in self._form.without_framing(token_ids[self._consumed :]):
                    self._handle_events(self._parser.feed([token_id]))
        self._consumed = len(token_ids)

    def _handle_events(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            if event["field"] == CALLS:
                value = event.get("value", [])
                self._calls = [*(self._calls or ()), *(value if isinstance(value, list) else [value])]
            elif event["field"] in REASONING:
                self._reasoning += event.get("text", "")
            else:
                self._text += event.get("text", "")
            if self._calls is None and not self._is_malformed:
                text, reasoning = (settled(each, self._stops).rstrip() for each in self._parts())
                self._final = ParsedReply(text, reasoning)

    def _parts(self) -> tuple[str, str]:
        """Returns the text and the reasoning, without the newlines that separate them from the preceding markup."""
        return self._text.lstrip("\n"), self._reasoning.lstrip("\n")


def _call_of(parsed: Any) -> ToolCall:
    name, arguments = parsed["function"]["name"], parsed["function"]["arguments"]
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise TypeError("a call has a name and an object of arguments")
    id_ = "".join(secrets.choice(_ID_CHARACTERS) for _ in range(_ID_LENGTH))
    return ToolCall(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False), id_)
