"""Caches the states of convolution and delta-rule layers. Unlike keys and values, these do not grow with the sequence.

    a convolution   [paths, channels, taps - 1]             its last inputs
    a delta rule    [paths, heads, key size, value size]    in float32

A path is a prompt during prefill, and a live candidate while decoding. No state is changed in place.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from megaplato.inference.padding import padding_by_device
from megaplato.inference.prefix_cache import States
from megaplato.inference.search import Hypothesis
from megaplato_kernels.recurrence import continue_delta_rule


class RecurrentCache:
    def __init__(self, counts: list[int], known: States, snapshot_tokens: int = 0) -> None:
        """Prepares a prefill of `counts` tokens of each prompt. A single prompt may continue from `known` states.

        That prompt's states after the first `snapshot_tokens` of those tokens are saved in `snapshot`.
        """
        self.states = dict(known)
        self.snapshot = dict(known)
        self._snapshot_tokens = snapshot_tokens
        self._counts = counts
        self._padding = padding_by_device(counts)

    @property
    def token_count(self) -> int:
        """The number of its tokens in the next forward pass."""
        return sum(self._counts)

    def prepare_step(self, live: Sequence[Hypothesis]) -> None:
        """Gives each candidate the states of its parent or, in the first step, those of its prompt."""
        sources = [each.parent if each.token_ids else each.prompt for each in live]
        if sources != list(range(len(self._counts))):
            for key, state in self.states.items():
                self.states[key] = state[sources]
        self._counts, self.snapshot, self._snapshot_tokens = [1] * len(live), {}, 0

    def convolve(self, site: int, x: Tensor, weight: Tensor) -> Tensor:
        return self._run(("convolve", site), partial(self._convolve, weight), x[:, :, None])[:, :, 0]

    def recur(self, site: int, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        """Runs the gated delta rule. Padding is harmless, since zero inputs neither decay a state nor write to it."""
        inputs = q, k, v, log_decay[:, :, None], beta[:, :, None]
        return self._run(("recur", site), continue_delta_rule, *inputs)

    def _run(self, key: tuple[str, int], layer: Callable[..., tuple[Tensor, Tensor]], *inputs: Tensor) -> Tensor:
        """Runs one layer on packed `inputs`, and updates its state.

        `layer` takes the state or None, and the inputs as [paths, heads, tokens, size]. It returns the outputs and the
        new state.
        """
        if max(self._counts) == 1 == min(self._counts):
            out, self.states[key] = layer(self.states.get(key), *(each[:, :, None] for each in inputs))
            return out[:, :, 0]
        padding = self._padding(inputs[0].device)
        padded, outputs = [padding.padded(each) for each in inputs], []
        if length := self._snapshot_tokens:
            out, self.states[key] = layer(self.states.get(key), *(each[:, :, :length] for each in padded))
            self.snapshot[key] = self.states[key]
            outputs.append(out)
        out, self.states[key] = layer(self.states.get(key), *(each[:, :, length:] for each in padded))
        return padding.packed(torch.cat([*outputs, out], 2))

    def _convolve(self, weight: Tensor, tails: Tensor | None, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the output and the new state. `x` and the output are [paths, channels, tokens, 1].

        As in training, the sum is taken in float32.
        """
        paths, channels, length, _ = x.shape
        kept = weight.size(1) - 1
        inputs = torch.cat([x.new_zeros(paths, channels, kept) if tails is None else tails, x[..., 0]], 2)
        out = x.new_zeros(paths, channels, length, dtype=torch.float32)
        for start, tap in enumerate(weight.float().T):
            out.addcmul_(inputs[:, :, start : start + length], tap[:, None])
        longest = max(self._counts)
        gaps = [longest - count for count in self._counts]  # the padding at the end of each path
        if any(gaps):
            tails = torch.stack([own.narrow(1, length - gap, kept) for own, gap in zip(inputs, gaps, strict=True)])
        else:
            tails = inputs[:, :, length:].clone()  # a view would keep all of `inputs` alive
        return out.to(x.dtype)[..., None], tails
