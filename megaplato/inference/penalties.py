"""Applies the logit bias and the penalties that a request asks for, before the temperature.

`logit_bias`, `presence_penalty` and `frequency_penalty` are OpenAI's. The last two count the reply's tokens:

    logit + bias - presence_penalty * (count > 0) - frequency_penalty * count

`repeat_penalty` is what transformers calls `repetition_penalty`. For each token of the prompt or the reply, it divides
a positive logit and multiplies a negative one.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from megaplato.inference.options import DecodingOptions


class Penalties:
    def __init__(self, decoding: DecodingOptions, prompts: Sequence[Sequence[int]]) -> None:
        """`prompts` has the token ids that precede each prompt's reply."""
        self._decoding = decoding
        self._prompts = [torch.tensor(tokens) for tokens in prompts] if decoding.repeat_penalty != 1 else []
        self._biased = torch.tensor(list(decoding.logit_bias), dtype=torch.long)
        self._biases = torch.tensor(list(decoding.logit_bias.values()), dtype=torch.float32)

    def apply(self, logits: Tensor, prompts: Sequence[int], replies: Sequence[Sequence[int]]) -> None:
        """Changes `logits` in place.

        For each row of `logits`, `prompts` has the index of its prompt, and `replies` its token ids so far. All replies
        have the same length.
        """
        decoding, device = self._decoding, logits.device
        if decoding.logit_bias:
            logits[:, self._biased.to(device)] += self._biases.to(device)
        if decoding.repeat_penalty != 1:
            for row, prompt, reply in zip(logits, prompts, replies, strict=True):
                seen = torch.cat([self._prompts[prompt], torch.tensor(reply, dtype=torch.long)]).to(device)
                old = row[seen]
                row[seen] = torch.where(old > 0, old / decoding.repeat_penalty, old * decoding.repeat_penalty)
        if decoding.presence_penalty or decoding.frequency_penalty:
            ids = torch.tensor(replies, dtype=torch.long, device=device)  # [rows, steps so far]
            logits.scatter_(1, ids, logits.gather(1, ids) - decoding.presence_penalty)  # once for each token
            logits.scatter_add_(1, ids, logits.new_full(ids.shape, -decoding.frequency_penalty))
