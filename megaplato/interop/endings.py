"""Lets a LoRA adapter end its replies, on a base model that was never trained on its chat template.

In such a model, the end-of-turn token has almost the same output embedding as hundreds of other unused tokens. LoRA
leaves that embedding frozen, so the model could never single the token out, and its replies would not end.
"""

import json
import logging
from dataclasses import replace

import torch

from megaplato.model.weights import StoredModel
from megaplato.storage.bases import frozen_weights
from megaplato.text.tokenizers.base import SETTINGS_FILE
from megaplato.text.tokenizers.chat import TEMPLATE_FILE, ChatTokenizer

log = logging.getLogger(__name__)

# An output embedding is untrained if its distance from the nearest other one, over the median norm, is below this. The
# end-of-turn token of SmolLM2-135M has 0.015, and that of its chat model 0.14.
_MIN_DISTANCE = 0.05
_CHUNK_ROWS = 4096


def untrained_end_token(model: StoredModel) -> str | None:
    """Returns an adapter's end-of-turn token if the base model was not trained on it, and otherwise None."""
    tokenizer = model.tokenizer
    if not (model.base and isinstance(tokenizer, ChatTokenizer)) or tokenizer.closing in _config_eos_ids(model):
        return None
    head = frozen_weights(model)(model.spec.structure.head)
    parts, own = head.split(_CHUNK_ROWS), head[tokenizer.closing].float()
    distances = torch.cat([(part.float() - own).norm(dim=1) for part in parts])
    lengths = torch.cat([part.float().norm(dim=1) for part in parts])
    is_untrained = distances.kthvalue(2).values < _MIN_DISTANCE * lengths.median()
    return tokenizer.token(tokenizer.closing) if is_untrained else None


def _config_eos_ids(model: StoredModel) -> list[int]:
    """Returns the EOS ids in config.json, which are assumed to be trained.

    The tokenizer's own EOS token is not trusted, as it may have been changed to suit a template.
    """
    assert model.spec.wrapped
    ends = json.loads(model.spec.wrapped.config).get("eos_token_id")
    return [each for each in (ends if isinstance(ends, list) else [ends]) if each in range(model.tokenizer.size)]


def with_trained_end_token(model: StoredModel) -> StoredModel:
    """Returns the model with its EOS token in place of an untrained end-of-turn token, throughout its template."""
    tokenizer, ends = model.tokenizer, _config_eos_ids(model)
    if not (ends and (ending := untrained_end_token(model))):
        return model
    assert isinstance(tokenizer, ChatTokenizer)
    end_of_text = tokenizer.token(ends[0])
    files = {name: content for name, content in tokenizer.files.items() if name != SETTINGS_FILE}
    files[TEMPLATE_FILE] = files[TEMPLATE_FILE].replace(ending.encode(), end_of_text.encode())
    log.info(
        "This model was not trained on %s, and LoRA cannot teach it that token. So a turn ends with %s.",
        ending,
        end_of_text,
    )
    named = tokenizer.named | {"eos_token": end_of_text}
    return replace(model, tokenizer=ChatTokenizer.of(files, named, [end_of_text]))
