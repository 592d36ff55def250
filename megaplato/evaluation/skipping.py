"""Explains why a model has to skip a reply, and warns of how many were skipped."""

import logging
from collections import Counter

from megaplato.config import SampleLayout
from megaplato.data.layouts import style_of
from megaplato.data.utterances import ContextTooLongError, Utterance
from megaplato.model.weights import StoredModel
from megaplato.text.templates.template import TemplateRefusalError
from megaplato.text.tokenizers import Tokenizer

log = logging.getLogger(__name__)


def why_no_sample(reply: Utterance, layout: SampleLayout, tokenizer: Tokenizer) -> str:
    """Returns a clause that says why the reply's `sample` is None."""
    if not style_of(layout).is_templated:
        return "the turn before it is longer than the model's context"
    chat = reply.chat(layout, tokenizer)
    try:
        chat.fitted(chat.exchange, layout.longest)
    except TemplateRefusalError as error:
        return f"the chat template refuses it: {error}"
    return f"with the message before and any system prompt and tools, it is over the limit of {layout.longest:,} tokens"


def why_no_prompt(request: Utterance, model: StoredModel) -> str | None:
    """Returns a clause that says why no prompt can be built for this request, or None if one can."""
    layout = model.spec.reading_layout
    if style_of(layout).is_templated:
        try:
            request.prompt(layout, model.tokenizer, in_steps=False)
        except (ContextTooLongError, TemplateRefusalError):
            return why_no_sample(request, layout, model.tokenizer)
    return None


def warn_of_skipped(reasons: Counter[str], total: int) -> None:
    for reason, count in reasons.most_common():
        log.warning("%s of %s replies are skipped. For each, %s.", f"{count:,}", f"{total:,}", reason.removesuffix("."))
