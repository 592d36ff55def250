"""The prompt and the sampling that a model was trained for, which every other program must be told."""

from typing import NamedTuple

from megaplato.data.layouts.chat import shown_name, template_of
from megaplato.errors import UserError
from megaplato.inference.options import Decoding
from megaplato.inference.responder import default_decoding
from megaplato.model.weights import StoredModel
from megaplato.terminal import excerpt
from megaplato.text.templates.template import ASSISTANT
from megaplato.text.templates.writing import literal, with_defaults
from megaplato.text.tokenizers.chat import ChatTokenizer
from megaplato.text.tokenizers.hugging_face import HuggingFaceTokenizer


class ChatSettings(NamedTuple):
    jinja: str
    named: dict[str, str]  # bos_token and the like, which the template may read
    ends: list[int]  # the tokens that end a reply
    temperature: float
    top_k: int
    min_tokens: int
    max_tokens: int  # of a reply
    context_tokens: int  # of a prompt and its reply


def chat_settings(model: StoredModel, tokenizer: HuggingFaceTokenizer) -> ChatSettings:
    layout = model.spec.reading_layout
    if layout.is_templated and isinstance(tokenizer, ChatTokenizer):
        defaults: dict[str, str | bool] = {"enable_thinking": layout.reasoning, "thinking": layout.reasoning}
        if layout.shows_names:
            defaults["default_speaker"] = _speaker(model, tokenizer)
        jinja = with_defaults(template_of(layout, tokenizer).jinja, defaults)
        named, ends = tokenizer.named, tokenizer.ends
    else:
        jinja, named, ends = _between_delimiters(tokenizer), {}, [tokenizer.closing]
    decoding = Decoding.of(default_decoding(model.spec))
    return ChatSettings(
        jinja=jinja,
        named=named,
        ends=ends,
        temperature=decoding.temperature,
        top_k=decoding.top_k,
        min_tokens=decoding.min_tokens,
        max_tokens=min(decoding.max_tokens, layout.max_response - 1),
        context_tokens=layout.longest,
    )


def _speaker(model: StoredModel, tokenizer: ChatTokenizer) -> str:
    name = shown_name(model.spec.sample_layout.speaker) or ASSISTANT
    if any(token.special and token.content in name for token in tokenizer._inner.get_added_tokens_decoder().values()):
        raise UserError(
            f"{model.name} speaks as {excerpt(name)}, which other programs would read as a special token. "
            "Choose another of its speakers with --speaker NAME."
        )
    return name


def _between_delimiters(tokenizer: HuggingFaceTokenizer) -> str:
    """Returns the template of a model that has none: two delimiters stand round each turn, which has no label."""
    opening, closing = (literal(tokenizer.token(id_)) for id_ in (tokenizer.opening, tokenizer.closing))
    return (
        f"{{% for message in messages %}}{{{{ {opening} + message.content | trim + {closing} }}}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{{{ {opening} }}}}{{% endif %}}"
    )
