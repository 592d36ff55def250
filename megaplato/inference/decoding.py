import torch
from torch import Tensor

from megaplato.data.layout import Sample, marks
from megaplato.data.tokenizers import Tokenizer
from megaplato.errors import UserError
from megaplato.inference.cache import KVCache
from megaplato.model.dropout import NO_DROPOUT
from megaplato.model.transformer import Transformer


@torch.inference_mode()
def sample_reply(
    model: Transformer, tokenizer: Tokenizer, prompt: Sample, top_k: int, max_tokens: int, generator: torch.Generator
) -> list[int]:
    """Top-k sampling after a `prompt` whose response is empty. Gives the pieces, without the closing token.

    A latent model writes from a z that is drawn at random.
    """
    slot = None
    if model.spec.objective.has_latent:
        latents = model.spec.objective.latents
        z = torch.eye(latents)[torch.randint(latents, [1], generator=generator)]
        slot, prompt = (torch.tensor([prompt.prefix]), model.latents(z)), prompt.with_slot(tokenizer.mask)
    ids, (_, closing) = torch.tensor(prompt.rows), marks(model.spec.layout, tokenizer)
    max_tokens = min(max_tokens, model.spec.layout.max_response - 1)
    cache = KVCache(model.spec, prompt.prefix + max_tokens)

    def read(ids: Tensor, rows: Tensor, slot: tuple[Tensor, Tensor] | None = None) -> Tensor:
        return model.transform(model.embed(ids, NO_DROPOUT, slot), range(model.spec.layers), cache, rows, NO_DROPOUT)

    read(ids[:, : prompt.prefix], torch.arange(0), slot)
    current, pieces = ids[:, prompt.prefix, None].clone(), []
    for step in range(max_tokens):
        logits = model.logits(read(current, rows=torch.arange(1)))[0]
        if not logits.isfinite().all():
            raise UserError("The model's output is not finite: its training has diverged.")
        logits[[tokenizer.unknown, tokenizer.mask] + [closing] * (step == 0)] = -torch.inf
        # Ties with the k-th stay in.
        logits[logits < logits.topk(min(top_k, len(logits))).values[-1]] = -torch.inf
        token = int(torch.multinomial(logits.softmax(0), 1, generator=generator))
        if token == closing:
            break
        pieces.append(token)
        current[0] = token
        current[2] += 1  # in every layout, a response counts up
    return pieces
