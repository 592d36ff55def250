"""The tokenizer of a model that chats in a template, as Llama and Qwen do. It keeps Hugging Face's files."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import tokenizers

from megaplato.text.templates.constraints import USER
from megaplato.text.templates.template import ChatTemplate, TemplateRefusalError
from megaplato.text.templates.writing import from_parts
from megaplato.text.tokenizers.base import SETTINGS_FILE, parsing
from megaplato.text.tokenizers.hugging_face import DESCRIPTION_FILE, HuggingFaceTokenizer

CONFIG_FILE, SPECIALS_FILE, TEMPLATE_FILE = "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"
_NO_TEXT = "ÿ", "<0xFF>"  # how vocabularies spell the byte 0xFF, which no UTF-8 text contains


class ChatTokenizer(HuggingFaceTokenizer):
    kind = "chat"

    @classmethod
    def of(cls, files: dict[str, bytes], named: Mapping[str, str], stops: Sequence[str]) -> Self:
        """Builds the tokenizer from Hugging Face's files. Raises TemplateRefusalError if the template is unusable.

        `files` has the tokenizer's description, its template, and any of its settings. `named` has bos_token and the
        like, and `stops` the tokens at which the model's makers have it stop.
        """
        jinja = files[TEMPLATE_FILE].decode()
        template = ChatTemplate(jinja, files[DESCRIPTION_FILE], named, stops)
        inner = tokenizers.Tokenizer.from_buffer(files[DESCRIPTION_FILE])
        special = [token.content for _, token in sorted(inner.get_added_tokens_decoder().items()) if token.special]
        turn = template.text_of([{"role": USER, "content": ""}])
        unused = [token for token in special if token not in jinja + turn + template.end + "".join(stops)]
        # Tokens that a trainer has added come last, and replies may hold them.
        spare = [token for token in (*_NO_TEXT, *unused) if inner.token_to_id(token) is not None]
        if not spare:
            raise TemplateRefusalError("its vocabulary has no spare token")
        settings = {
            "named": dict(named),
            "opening": next((token for token in special if token in turn.rpartition(template.end)[2]), template.end),
            "ends": list(
                dict.fromkeys([template.end, *(token for token in stops if token in special), template.call_end])
            ),
            "spare": spare[0],
        }
        return cls(files | cls.settings_file(**settings))

    def __init__(self, files: dict[str, bytes]) -> None:
        with parsing(files, TEMPLATE_FILE) as content:
            self._jinja = content.decode()
        with parsing(files, SETTINGS_FILE) as content:
            settings = json.loads(content)
            self._parts = settings.get("template")
            self.is_of_format_2 = bool(self._parts)
            if self._parts:
                settings |= _settings_of_format_2(self._parts, files)
            self.named: dict[str, str] = settings["named"]  # bos_token and the like
            self._opening, self._ends, self._spare = settings["opening"], settings["ends"], settings["spare"]
        super().__init__(files)

    def __reduce__(self) -> tuple[type[Self], tuple[dict[str, bytes]]]:
        """Pickles only the files, since a template's caches cannot be pickled."""
        return type(self), (self.files,)

    def _find_special_ids(self) -> None:
        self.ends = [self._id(token) for token in self._ends]  # first a reply's, then its makers' stops and a call's
        self.closing = self.ends[0]
        self.unknown = self.mask = self._id(self._spare)
        added = self._inner.get_added_tokens_decoder().items()
        opening = (id_ for id_, token in added if token.special and self._opening.startswith(token.content))
        self.opening = next(opening, self.closing)  # for PLATO's layouts

    def _rules(self) -> list[object]:
        return [*super()._rules(), self._jinja]

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Encodes texts outside the template, for PLATO's styles and for counting. Each is stripped first."""
        return super().encode([text.strip() for text in texts])

    def decode_reply(self, ids: Sequence[int]) -> str:
        """Returns all that a model has written, with the special tokens that set its reasoning and its calls apart."""
        return str(self._inner.decode(list(ids), skip_special_tokens=False))

    @cached_property
    def template(self) -> ChatTemplate:
        return self._template_of(self._jinja)

    @cached_property
    def group_template(self) -> ChatTemplate:
        """The template that shows the speakers' names."""
        return (self._template_of(from_parts(self._parts)) if self._parts else self.template).for_groups()

    def _template_of(self, jinja: str) -> ChatTemplate:
        return ChatTemplate(jinja, self.files[DESCRIPTION_FILE], self.named, self._ends, reserved=[self._spare])


def _settings_of_format_2(parts: dict[str, str], files: dict[str, bytes]) -> dict[str, Any]:
    """Returns the settings that format 2 of a model lacks.

    That format has its template as eight strings too, and names its tokens only in Hugging Face's files.
    """
    named = {}
    for name in SPECIALS_FILE, CONFIG_FILE:
        for key, token in json.loads(files.get(name, b"{}").decode("utf-8-sig")).items():
            if key in ("bos_token", "eos_token", "pad_token", "unk_token") and token:
                named[key] = token["content"] if isinstance(token, dict) else token
    return {"named": named, "opening": parts["before_label"], "ends": [parts["end"]]}
