"""The bag-of-words terms and their gradient. Each program owns what it writes, so there are no atomics.

`logits` is [samples, width], with its rows `stride` elements apart, and its column c is the id `first_id` + c.
`d_logits` has the same shape and stride. `ids` and `offsets` are those of `Bags`. `lse`, `sums` and their
gradients are [samples], in float32.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["first_id"])
def forward(logits, ids, offsets, lse, sums, stride, width, first_id, TILE: tl.constexpr, BAG_TILE: tl.constexpr):
    """Writes both terms. Each program handles one row, which it reads once."""
    row = tl.program_id(0)
    at = logits + row.to(tl.int64) * stride
    # The log-sum-exp, online: `row_sum` sums exp(logit - row_max), and is rescaled whenever that maximum rises.
    row_max = tl.load(at).to(tl.float32)
    row_sum = tl.zeros([TILE], tl.float32)
    for first in range(0, width, TILE):
        columns = first + tl.arange(0, TILE)
        tile = tl.load(at + columns, mask=columns < width, other=float("-inf")).to(tl.float32)
        new_max = tl.maximum(row_max, tl.max(tile, 0))
        row_sum = row_sum * tl.exp(row_max - new_max) + tl.exp(tile - new_max)
        row_max = new_max
    tl.store(lse + row, row_max + tl.log(tl.sum(row_sum, 0)))

    # The sum of the logits at the bag's ids, leaving out the ids that have no column here.
    end = tl.load(offsets + row + 1)
    picked = tl.zeros([BAG_TILE], tl.float32)
    for start in range(tl.load(offsets + row), end, BAG_TILE):
        places = start + tl.arange(0, BAG_TILE)
        bag = tl.load(ids + places, mask=places < end, other=-1) - first_id
        picked += tl.load(at + bag, mask=(bag >= 0) & (bag < width), other=0.0).to(tl.float32)
    tl.store(sums + row, tl.sum(picked, 0))


@triton.jit(do_not_specialize=["first_id"])
def backward(logits, ids, offsets, lse, d_lse, d_sums, d_logits, stride, width, first_id, TILE: tl.constexpr):
    """Writes d_lse x softmax + d_sum x how often each id is in the bag. Each program handles one tile of one row."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    # How often each of this tile's ids is in the bag.
    counts = tl.zeros([TILE], tl.float32)
    for place in range(tl.load(offsets + row), tl.load(offsets + row + 1)):
        counts += (columns == (tl.load(ids + place) - first_id).to(tl.int32)).to(tl.float32)
    tile = tl.load(logits + row * stride + columns, mask=columns < width, other=float("-inf")).to(tl.float32)
    softmax = tl.exp(tile - tl.load(lse + row))
    gradient = tl.load(d_lse + row) * softmax + tl.load(d_sums + row) * counts
    tl.store(d_logits + row * stride + columns, gradient.to(d_logits.dtype.element_ty), mask=columns < width)
