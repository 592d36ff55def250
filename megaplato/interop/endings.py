"""Lets an adapter end its replies, on a base model that has never been trained on its chat template.

Such a model's end of a turn has the same output row as hundreds of other unused tokens. LoRA leaves that row frozen, so
the model could never single it out, and its replies would not end.
"""

import logging
from dataclasses import replace

import torch

from megaplato.model.weights import StoredModel
from megaplato.model.wrapped.anatomy import anatomy_of
from megaplato.storage.bases import frozen_weights
from megaplato.text.tokenizers.base import SETTINGS_FILE
from megaplato.text.tokenizers.chat import TEMPLATE_FILE, ChatTokenizer

log = logging.getLogger(__name__)

# From the nearest other row, relative to a usual row's length. SmolLM2-135M has 0.015, and its chat model 0.14.
_LEAST_DISTANCE = 0.05
_ROWS_AT_ONCE = 4096


def untrained_ending(model: StoredModel) -> str | None:
    """Returns the token that ends an adapter's replies, if its base cannot tell that from others."""
    tokenizer = model.tokenizer
    if not (model.spec.wrapped and model.base and isinstance(tokenizer, ChatTokenizer)):
        return None
    ending = tokenizer.token(tokenizer.closing)
    if tokenizer.named.get("eos_token", ending) == ending:
        return None
    head = frozen_weights(model)(anatomy_of(model.spec.wrapped.config).head)
    parts, own = head.split(_ROWS_AT_ONCE), head[tokenizer.closing].float()
    distances = torch.cat([(part.float() - own).norm(dim=1) for part in parts])
    lengths = torch.cat([part.float().norm(dim=1) for part in parts])
    return ending if distances.kthvalue(2).values < _LEAST_DISTANCE * lengths.median() else None


def with_trained_ending(model: StoredModel) -> StoredModel:
    """Puts the model's end of text in the place of such a token, throughout its template."""
    if (ending := untrained_ending(model)) is None:
        return model
    tokenizer = model.tokenizer
    assert isinstance(tokenizer, ChatTokenizer)
    end_of_text = tokenizer.named["eos_token"]
    files = {name: content for name, content in tokenizer.files.items() if name != SETTINGS_FILE}
    files[TEMPLATE_FILE] = files[TEMPLATE_FILE].replace(ending.encode(), end_of_text.encode())
    log.info("This model has not learnt %s, and LoRA cannot teach it. So a turn ends with %s.", ending, end_of_text)
    return replace(model, tokenizer=ChatTokenizer.of(files, tokenizer.named, [end_of_text]))
