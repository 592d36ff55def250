import torch
from torch import Tensor

from megaplato.data.layout import Sample
from megaplato.data.tokenizers import Tokenizer
from megaplato.inference.cache import KVCache
from megaplato.model.dropout import NO_DROPOUT
from megaplato.model.transformer import Transformer


@torch.inference_mode()
def sample_reply(
    model: Transformer, tokenizer: Tokenizer, prompt: Sample, top_k: int, max_tokens: int, generator: torch.Generator
) -> list[int]:
    """Top-k sampling after a `prompt` whose response is empty. Gives the pieces, without the closing token."""
    ids = torch.tensor([prompt.tokens, prompt.types, prompt.positions, prompt.roles])
    max_tokens = min(max_tokens, model.spec.layout.max_response - 1)
    cache = KVCache(model.spec, prompt.prefix + max_tokens)

    def read(ids: Tensor, rows: Tensor) -> Tensor:
        return model.transform(model.embed(ids, NO_DROPOUT), range(model.spec.layers), cache, rows, NO_DROPOUT)

    read(ids[:, : prompt.prefix], rows=torch.arange(0))
    current, pieces = ids[:, prompt.prefix, None].clone(), []
    for step in range(max_tokens):
        logits = model.logits(read(current, rows=torch.arange(1)))[0]
        logits[[tokenizer.unknown, tokenizer.mask] + [tokenizer.closing] * (step == 0)] = -torch.inf
        # Ties with the k-th stay in.
        logits[logits < logits.topk(min(top_k, len(logits))).values[-1]] = -torch.inf
        token = int(torch.multinomial(logits.softmax(0), 1, generator=generator))
        if token == tokenizer.closing:
            break
        pieces.append(token)
        current[0] = token
        current[2] += 1  # in both position styles, a response counts up
    return pieces
