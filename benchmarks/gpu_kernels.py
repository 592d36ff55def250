"""Times our attention and bag-of-words kernels against PyTorch's alternatives. gpu.py runs it."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.utils.rnn import pad_sequence

from megaplato.engine.hardware import choose_dtype
from megaplato_kernels.attention import attention
from megaplato_kernels.attention.packing import Packing
from megaplato_kernels.bow import bag_terms
from megaplato_kernels.bow.bags import Bags

ROUNDS = 20
# For each attention benchmark: the number of heads, their size, and the mean and maximum length of a sample.
ATTENTIONS = [(16, 64, 85, 256), (32, 96, 85, 256), (32, 96, 500, 1024)]
Work = Callable[[], object]


def milliseconds(work: Work, device: torch.device) -> float:
    """Returns the median time of `work`, after three rounds that compile and warm up."""
    times = []
    for _ in range(3 + ROUNDS):
        started = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times[3:])


def compare(title: str, sides: dict[str, Callable[[], Work]], device: torch.device) -> dict[str, float]:
    """Times and prints each side.

    An alternative that cannot run on this GPU or at this size is reported and skipped.
    """
    print(f"\n{title}")
    found: dict[str, float] = {}
    for name, set_up in sides.items():
        try:
            found[name] = milliseconds(set_up(), device)
            print(f"  {name:32}{found[name]:9.3f} ms {found[name] / next(iter(found.values())):7.2f} x")
        except Exception as error:
            if not found:
                raise
            print(f"  {name:32}failed: {error!r:.120}")
    return found


def with_gradients(function: Callable[..., Tensor], *inputs: Tensor) -> Work:
    leaves = [each.detach().contiguous().requires_grad_() for each in inputs]
    return lambda: torch.autograd.grad(out := function(*leaves), leaves, torch.ones_like(out))


def prefixed(lengths: list[int]) -> Packing:
    """Returns a packing of prefix-LM samples, in which each sample's last fifth is its response."""
    return Packing.of(lengths, [length * 4 // 5 for length in lengths])


def trees(lengths: list[int]) -> Packing:
    """Returns a packing of trees of 16-token messages. Three in four answer the previous one, the rest an ancestor."""
    random, ends = np.random.default_rng(0), np.empty(sum(lengths), np.int64)
    for start, stop in pairwise(np.cumsum([0, *lengths]).tolist()):
        path: list[slice] = []
        for row in range(start, stop, 16):
            if path and random.random() < 0.25:
                del path[1 + random.integers(len(path)) :]
            path.append(slice(row, min(row + 16, stop)))
            for message in path:
                ends[message] = path[-1].stop
    return Packing.of_trees(ends)


def attention_sides(packing: Packing, like: Tensor, heads: int, size: int) -> dict[str, Callable[[], Work]]:
    device, lengths = like.device, [span.keys for span in packing.spans]
    q, k, v = like.new_empty(3, sum(lengths), heads, size).normal_()
    packing = packing.to(device)
    first, end = packing.query_ranges.T.contiguous()

    def ours() -> Work:
        return with_gradients(partial(attention, packing=packing), q, k, v)

    def padded(x: Tensor) -> Tensor:
        return pad_sequence(list(x.split(lengths)), batch_first=True)

    def padded_sdpa() -> Work:
        rows = padded(torch.arange(len(q), device=device)).cummax(1).values[:, :, None]  # padding repeats the last
        sees = (padded(first)[:, None] <= rows) & (rows < padded(end)[:, None])
        inputs = (padded(x).transpose(1, 2) for x in (q, k, v))
        return with_gradients(partial(F.scaled_dot_product_attention, attn_mask=sees[:, None]), *inputs)

    def flex() -> Work:
        def sees(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (first[key] <= query) & (query < end[key])

        mask = create_block_mask(sees, None, None, len(q), len(q), device=device)
        compiled = partial(torch.compile(flex_attention, dynamic=False), block_mask=mask)
        return with_gradients(compiled, *(x.transpose(0, 1)[None] for x in (q, k, v)))

    return {"megaplato": ours, "SDPA, padded with a mask": padded_sdpa, "FlexAttention, packed": flex}


def bow_sides(sizes: list[int], like: Tensor, vocabulary: int) -> dict[str, Callable[[], Work]]:
    random = np.random.default_rng(0)
    bags = Bags.of([random.integers(vocabulary, size=size).tolist() for size in sizes]).to(like.device)
    logits, counts = like.new_empty(len(sizes), vocabulary).normal_(), bags.offsets.diff()

    def ours(logits: Tensor) -> Tensor:
        log_sums, picked = bag_terms(logits, bags)
        return (counts * log_sums - picked).sum()

    forms = {
        "megaplato": ours,
        "PyTorch, a row a sample": lambda x: -x.float().log_softmax(1)[bags.rows, bags.ids].sum(),
        "PyTorch, a row a token": lambda x: F.cross_entropy(x[bags.rows].float(), bags.ids, reduction="sum"),
    }
    return {name: partial(with_gradients, form, logits) for name, form in forms.items()}


def lengths_filling(tokens: int, mean: int, longest: int) -> list[int]:
    drawn = np.random.default_rng(0).gamma(3, mean / 3, tokens).astype(int).clip(5, longest)
    lengths = drawn[drawn.cumsum() < tokens].tolist()
    return [*lengths, tokens - sum(lengths)]


def compare_kernels(is_tiny: bool) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    like = torch.empty(0, device=device, dtype=choose_dtype("auto", device))
    tokens, shapes = (128, [(2, 32, 30, 64)]) if is_tiny else (8192, ATTENTIONS)
    print(f"Forward and backward, in {like.dtype}.")
    for heads, size, mean, longest in shapes:
        for kind, packing_of in ("samples", prefixed), ("trees", trees):
            title = f"Attention: {heads} heads of {size}, {tokens:,} tokens in {kind} of about {mean}"
            packing = packing_of(lengths_filling(tokens, mean, longest))
            compare(title, attention_sides(packing, like, heads, size), device)
    for vocabulary in 8001, 30_000:
        title = f"BOW loss: replies of about 17 tokens, {tokens:,} in all, over {vocabulary:,} ids"
        compare(title, bow_sides(lengths_filling(tokens, 17, 128), like, vocabulary), device)
