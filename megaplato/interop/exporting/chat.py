"""The prompt and the sampling that a model was trained for, which every other program must be told."""

from collections.abc import Callable
from typing import NamedTuple

from megaplato.data.layouts.framing import Template
from megaplato.errors import UserError
from megaplato.inference.options import Decoding
from megaplato.inference.responder import default_decoding
from megaplato.interop.jinja_writing import jinja_with_labels, literal
from megaplato.model.weights import StoredModel
from megaplato.terminal import excerpt
from megaplato.text.tokenizers.chat import ASSISTANT, USER, ChatTemplate, ChatTokenizer
from megaplato.text.tokenizers.hugging_face import HuggingFaceTokenizer


class ChatSettings(NamedTuple):
    template: ChatTemplate
    user: str  # the label that heads a user's turn
    assistant: str  # the label that heads the model's own
    shows_names: bool  # whether a message's name takes the place of its label
    temperature: float
    top_k: int
    min_tokens: int
    max_tokens: int  # of a reply
    context_tokens: int  # of a prompt and its reply

    def jinja(self, quote: Callable[[str], str] = literal) -> str:
        """Returns a template that builds training's prompt, whatever variables a program passes to it."""
        return jinja_with_labels(self.template, quote(self.user), quote(self.assistant), self.shows_names)


def chat_settings(model: StoredModel, tokenizer: HuggingFaceTokenizer) -> ChatSettings:
    layout = model.spec.sample_layout
    if layout.is_templated and isinstance(tokenizer, ChatTokenizer):
        template, user, assistant = tokenizer.template, USER, ASSISTANT
        if layout.shows_names and layout.speaker:
            assistant = Template(layout, tokenizer).label_of(layout.speaker) or ASSISTANT
            if tokenizer.framed(assistant) != tokenizer.framed("", assistant):
                raise UserError(
                    f"{model.name} speaks as {excerpt(assistant)}, which other programs would read as a special token. "
                    "Choose another of its speakers with --speaker NAME."
                )
    else:  # two delimiters stand round each turn, which has no label
        opening, closing = tokenizer.token(tokenizer.opening), tokenizer.token(tokenizer.closing)
        template, user, assistant = ChatTemplate("", opening, closing, opening, "", "", closing, ""), "", ""
    decoding = Decoding.of(default_decoding(model.spec))
    return ChatSettings(
        template=template,
        user=user,
        assistant=assistant,
        shows_names=layout.shows_names,
        temperature=decoding.temperature,
        top_k=decoding.top_k,
        min_tokens=decoding.min_tokens,
        max_tokens=min(decoding.max_tokens, layout.max_response - 1),
        context_tokens=layout.longest,
    )
