"""Flash attention for packed samples, under the mask of a Packing.

q, k, v, out and their gradients are [rows, heads, size]. The rows of q and dq lie Q_STRIDE elements apart, and those of
k, v, dk and dv KV_STRIDE. `lse` (each softmax's log-sum-exp) and `deltas` are [queries, heads], in float32. `spans` and
`query_ranges` are the packing's tensors, and `visit_offsets` and `first_keys` are tiles.py's list of the tiles that are
not empty.

`depths` and `limits` are the packing's Window, and `sinks` has the shape of `lse`. They and `cap` may be None, which
Triton knows when it compiles, so a kernel holds no code for what a model lacks.

The grid is (samples, tiles, HEADS): a program works on one tile of one head of k of one sample. It owns what it writes,
so there are no atomics and results are deterministic. q has GROUP heads for each of those, and a row of q counts as
GROUP queries: query i is head i % GROUP of the group, in row i // GROUP.

`tl.arange` takes powers of two only, so a head is handled as WIDE + NARROW columns: 96 is 64 + 32, and for a power of
two NARROW is 0. Scores are multiplied by log2(e), so that the softmax can use the faster `exp2`.
"""

import triton
import triton.language as tl

from ..triton_kernels import kept, mix

LOG2_E = tl.constexpr(1.4426950408889634)


# Returns the four fields of the SampleSpan of this program's sample.
@triton.jit
def _span(spans):
    entry = spans + tl.program_id(0) * 4
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)


@triton.jit
def _origin(start, STRIDE: tl.constexpr, SIZE: tl.constexpr):
    """Returns the offset of this program's head in the row `start`, if a head has SIZE elements."""
    return start.to(tl.int64) * STRIDE + tl.program_id(2) * SIZE


@triton.jit
def _offsets(rows, STRIDE: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr):
    """Returns the offset of each of a sample's queries from its origin. For keys, pass a GROUP of 1."""
    offsets = rows * STRIDE
    if GROUP > 1:
        offsets = rows // GROUP * STRIDE + rows % GROUP * SIZE
    return offsets


# Loads the wide and narrow parts of one head of `rows`. Rows from `count` on are outside the sample, and load as zeros.
@triton.jit
def _load(base, rows, count, STRIDE: tl.constexpr, GROUP: tl.constexpr, WIDE: tl.constexpr, NARROW: tl.constexpr):
    at = base + _offsets(rows, STRIDE, GROUP, WIDE + NARROW)[:, None]
    in_bounds = rows[:, None] < count
    wide = tl.load(at + tl.arange(0, WIDE)[None, :], mask=in_bounds, other=0.0)
    narrow = wide  # never read when NARROW is 0
    if NARROW > 0:
        narrow = tl.load(at + WIDE + tl.arange(0, NARROW)[None, :], mask=in_bounds, other=0.0)
    return wide, narrow


# Stores what `_load` loads. Rows from `count` on are not written.
@triton.jit
def _store(
    base, rows, count, wide, narrow, STRIDE: tl.constexpr, GROUP: tl.constexpr, WIDE: tl.constexpr, NARROW: tl.constexpr
):
    at = base + _offsets(rows, STRIDE, GROUP, WIDE + NARROW)[:, None]
    in_bounds = rows[:, None] < count
    tl.store(at + tl.arange(0, WIDE)[None, :], wide.to(base.dtype.element_ty), mask=in_bounds)
    if NARROW > 0:
        tl.store(at + WIDE + tl.arange(0, NARROW)[None, :], narrow.to(base.dtype.element_ty), mask=in_bounds)


# Returns zeroed accumulators for the wide and narrow parts of a tile.
@triton.jit
def _zeros(ROWS: tl.constexpr, WIDE: tl.constexpr, NARROW: tl.constexpr):
    return tl.zeros([ROWS, WIDE], tl.float32), tl.zeros([ROWS, NARROW if NARROW > 0 else 1], tl.float32)


@triton.jit
def _dot_rows(a_wide, a_narrow, b_wide, b_narrow, NARROW: tl.constexpr):
    """Returns a @ b.T. "ieee" affects only float32, which would otherwise be rounded to tf32."""
    result = tl.dot(a_wide, tl.trans(b_wide), input_precision="ieee")
    if NARROW > 0:
        result = tl.dot(a_narrow, tl.trans(b_narrow), result, input_precision="ieee")
    return result


# Adds weights @ tile to the accumulators, for both parts of the tile.
@triton.jit
def _accumulate(sum_wide, sum_narrow, weights, wide, narrow, NARROW: tl.constexpr):
    weights = weights.to(wide.dtype)
    sum_wide = tl.dot(weights, wide, sum_wide, input_precision="ieee")
    if NARROW > 0:
        sum_narrow = tl.dot(weights, narrow, sum_narrow, input_precision="ieee")
    return sum_wide, sum_narrow


# Returns, for each key in `columns`, the first of the sample's queries that sees it, and how many do.
@triton.jit
def _query_ranges(query_ranges, query_start, key_start, columns, keys):
    entries = query_ranges + (key_start + columns) * 2
    first = tl.load(entries, mask=columns < keys, other=0)
    return first - query_start, tl.load(entries + 1, mask=columns < keys, other=0) - first


# Computes the mask in one comparison: as an unsigned number, the distance of a row before `first` is huge.
@triton.jit
def _is_visible(rows, first, count):
    return (rows - first).to(tl.uint32) < count.to(tl.uint32)


# Loads the depths or the limits of `rows`, in a sample that starts at `start` and has `count` rows.
@triton.jit
def _load_per_row(values, start, rows, count):
    return tl.load(values + start + rows, mask=rows < count, other=0)


# Triton's own tanh does not run in its interpreter. From 10 on, tanh is 1 in float32.
@triton.jit
def _tanh(x):
    power = tl.exp2(tl.minimum(x, 10.0) * (2.0 * LOG2_E))
    return (power - 1.0) / (power + 1.0)


# Turns the dot products of q and k into scores, times log2(e). Also returns the soft cap's derivative at each.
@triton.jit
def _scores(dots, scale, cap):
    if cap is None:
        scores = dots * (scale * LOG2_E)
        slopes = dots  # never read
    else:
        tanh = _tanh(dots * (scale / cap))
        scores = tanh * (cap * LOG2_E)
        slopes = 1.0 - tanh * tanh
    return scores, slopes


# Returns the range of `first_keys` that this program's tile of queries visits.
@triton.jit
def _visits(visit_offsets):
    entry = visit_offsets + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    return tl.load(entry), tl.load(entry + 1)


@triton.jit
def _kept(seed, rows, columns, rate):
    """Returns the dropout mask of this program's head."""
    return kept(mix(seed.to(tl.uint32)) + tl.program_id(2).to(tl.uint32), rows, columns, rate)


@triton.jit(do_not_specialize=["seed"])
def forward(
    q, k, v, out, lse, sinks, spans, query_ranges, depths, limits, visit_offsets, first_keys,
    seed, scale, cap, rate,
    HEADS: tl.constexpr, WIDE: tl.constexpr, NARROW: tl.constexpr, Q_STRIDE: tl.constexpr, KV_STRIDE: tl.constexpr,
    GROUP: tl.constexpr, QUERY_TILE: tl.constexpr, KEY_TILE: tl.constexpr, DROPOUT: tl.constexpr,
):  # fmt: skip
    """Writes the output and, for the backward pass, log2 of each row's softmax denominator."""
    query_start, queries, key_start, keys = _span(spans)
    first_row = tl.program_id(1) * QUERY_TILE
    if first_row >= queries:
        return
    OUT_STRIDE: tl.constexpr = HEADS * GROUP * (WIDE + NARROW)
    origin = _origin(query_start, HEADS, 1)
    query_at = _origin(query_start // GROUP, Q_STRIDE, GROUP * (WIDE + NARROW))
    key_at = _origin(key_start, KV_STRIDE, WIDE + NARROW)
    out_at = _origin(query_start // GROUP, OUT_STRIDE, GROUP * (WIDE + NARROW))
    rows = first_row + tl.arange(0, QUERY_TILE)

    q_wide, q_narrow = _load(q + query_at, rows, queries, Q_STRIDE, GROUP, WIDE, NARROW)
    out_wide, out_narrow = _zeros(QUERY_TILE, WIDE, NARROW)
    # The online softmax: `row_max` is each row's largest score so far, and `row_sum` its sum of exp2(score - row_max).
    # When a tile of keys raises the maximum, the earlier sums are multiplied by `rescale`. The maximum starts finite,
    # since a row may see no key of a tile, and -inf minus -inf is NaN.
    row_max = tl.full([QUERY_TILE], -1e30, tl.float32)
    row_sum = tl.zeros([QUERY_TILE], tl.float32)
    if sinks is not None:  # A sink is a first key, whose value is zero.
        row_max = tl.maximum(row_max, tl.load(sinks + origin + rows * HEADS, mask=rows < queries, other=0.0) * LOG2_E)
        row_sum += 1.0
    if depths is not None:
        depth = _load_per_row(depths, query_start, rows, queries)
    first_visit, end_visit = _visits(visit_offsets)
    for visit in range(first_visit, end_visit):
        columns = tl.load(first_keys + visit) + tl.arange(0, KEY_TILE)
        first, count = _query_ranges(query_ranges, query_start, key_start, columns, keys)
        visible = _is_visible(rows[:, None], first[None, :], count[None, :])
        if depths is not None:
            visible &= depth[:, None] < _load_per_row(limits, key_start, columns, keys)[None, :]
        k_wide, k_narrow = _load(k + key_at, columns, keys, KV_STRIDE, 1, WIDE, NARROW)
        scores, _ = _scores(_dot_rows(q_wide, q_narrow, k_wide, k_narrow, NARROW), scale, cap)
        scores = tl.where(visible, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(weights, 1)
        row_max = new_max
        if DROPOUT:
            weights = tl.where(_kept(seed, query_start + rows[:, None], columns[None, :], rate), weights, 0.0)
        v_wide, v_narrow = _load(v + key_at, columns, keys, KV_STRIDE, 1, WIDE, NARROW)
        out_wide, out_narrow = _accumulate(
            out_wide * rescale[:, None], out_narrow * rescale[:, None], weights, v_wide, v_narrow, NARROW
        )

    row_sum = tl.where(rows < queries, row_sum, 1.0)  # rows past the end have seen nothing
    out_scale = (1.0 / (row_sum * (1.0 - rate)))[:, None]
    _store(out + out_at, rows, queries, out_wide * out_scale, out_narrow * out_scale, OUT_STRIDE, GROUP, WIDE, NARROW)
    tl.store(lse + origin + rows * HEADS, row_max + tl.log2(row_sum), mask=rows < queries)


@triton.jit(do_not_specialize=["seed"])
def backward_queries(
    q, k, v, out, d_out, dq, lse, deltas, spans, query_ranges, depths, limits, visit_offsets, first_keys,
    seed, scale, cap, rate,
    HEADS: tl.constexpr, WIDE: tl.constexpr, NARROW: tl.constexpr, Q_STRIDE: tl.constexpr, KV_STRIDE: tl.constexpr,
    GROUP: tl.constexpr, QUERY_TILE: tl.constexpr, KEY_TILE: tl.constexpr, DROPOUT: tl.constexpr,
):  # fmt: skip
    """Writes dq and, for `backward_keys`, each row's sum of out x d_out."""
    query_start, queries, key_start, keys = _span(spans)
    first_row = tl.program_id(1) * QUERY_TILE
    if first_row >= queries:
        return
    OUT_STRIDE: tl.constexpr = HEADS * GROUP * (WIDE + NARROW)
    origin = _origin(query_start, HEADS, 1)
    query_at = _origin(query_start // GROUP, Q_STRIDE, GROUP * (WIDE + NARROW))
    key_at = _origin(key_start, KV_STRIDE, WIDE + NARROW)
    out_at = _origin(query_start // GROUP, OUT_STRIDE, GROUP * (WIDE + NARROW))
    rows = first_row + tl.arange(0, QUERY_TILE)

    q_wide, q_narrow = _load(q + query_at, rows, queries, Q_STRIDE, GROUP, WIDE, NARROW)
    do_wide, do_narrow = _load(d_out + out_at, rows, queries, OUT_STRIDE, GROUP, WIDE, NARROW)
    out_wide, out_narrow = _load(out + out_at, rows, queries, OUT_STRIDE, GROUP, WIDE, NARROW)
    # The softmax's gradient is weights x (d_weights - delta), where delta = sum(weights x d_weights) = out . d_out.
    delta = tl.sum(out_wide.to(tl.float32) * do_wide.to(tl.float32), 1)
    if NARROW > 0:
        delta += tl.sum(out_narrow.to(tl.float32) * do_narrow.to(tl.float32), 1)
    tl.store(deltas + origin + rows * HEADS, delta, mask=rows < queries)
    row_lse = tl.load(lse + origin + rows * HEADS, mask=rows < queries, other=0.0)

    dropout_scale = 1.0 / (1.0 - rate)
    dq_wide, dq_narrow = _zeros(QUERY_TILE, WIDE, NARROW)
    if depths is not None:
        depth = _load_per_row(depths, query_start, rows, queries)
    first_visit, end_visit = _visits(visit_offsets)
    for visit in range(first_visit, end_visit):
        columns = tl.load(first_keys + visit) + tl.arange(0, KEY_TILE)
        first, count = _query_ranges(query_ranges, query_start, key_start, columns, keys)
        visible = _is_visible(rows[:, None], first[None, :], count[None, :])
        if depths is not None:
            visible &= depth[:, None] < _load_per_row(limits, key_start, columns, keys)[None, :]
        k_wide, k_narrow = _load(k + key_at, columns, keys, KV_STRIDE, 1, WIDE, NARROW)
        v_wide, v_narrow = _load(v + key_at, columns, keys, KV_STRIDE, 1, WIDE, NARROW)
        scores, slopes = _scores(_dot_rows(q_wide, q_narrow, k_wide, k_narrow, NARROW), scale, cap)
        weights = tl.exp2(tl.where(visible, scores - row_lse[:, None], float("-inf")))
        d_weights = _dot_rows(do_wide, do_narrow, v_wide, v_narrow, NARROW)
        if DROPOUT:
            is_kept = _kept(seed, query_start + rows[:, None], columns[None, :], rate)
            d_weights = tl.where(is_kept, d_weights * dropout_scale, 0.0)
        d_scores = weights * (d_weights - delta[:, None])
        if cap is not None:
            d_scores *= slopes
        dq_wide, dq_narrow = _accumulate(dq_wide, dq_narrow, d_scores, k_wide, k_narrow, NARROW)

    _store(dq + query_at, rows, queries, dq_wide * scale, dq_narrow * scale, Q_STRIDE, GROUP, WIDE, NARROW)


@triton.jit(do_not_specialize=["seed"])
def backward_keys(
    q, k, v, d_out, dk, dv, lse, deltas, spans, query_ranges, depths, limits, seed, scale, cap, rate,
    HEADS: tl.constexpr, WIDE: tl.constexpr, NARROW: tl.constexpr, Q_STRIDE: tl.constexpr, KV_STRIDE: tl.constexpr,
    GROUP: tl.constexpr, QUERY_TILE: tl.constexpr, KEY_TILE: tl.constexpr, DROPOUT: tl.constexpr,
):  # fmt: skip
    """Writes dk and dv. Its tiles are [keys, queries]."""
    query_start, queries, key_start, keys = _span(spans)
    first_key = tl.program_id(1) * KEY_TILE
    if first_key >= keys:
        return
    OUT_STRIDE: tl.constexpr = HEADS * GROUP * (WIDE + NARROW)
    origin = _origin(query_start, HEADS, 1)
    query_at = _origin(query_start // GROUP, Q_STRIDE, GROUP * (WIDE + NARROW))
    key_at = _origin(key_start, KV_STRIDE, WIDE + NARROW)
    out_at = _origin(query_start // GROUP, OUT_STRIDE, GROUP * (WIDE + NARROW))
    columns = first_key + tl.arange(0, KEY_TILE)
    k_wide, k_narrow = _load(k + key_at, columns, keys, KV_STRIDE, 1, WIDE, NARROW)
    v_wide, v_narrow = _load(v + key_at, columns, keys, KV_STRIDE, 1, WIDE, NARROW)

    dropout_scale = 1.0 / (1.0 - rate)
    dk_wide, dk_narrow = _zeros(KEY_TILE, WIDE, NARROW)
    dv_wide, dv_narrow = _zeros(KEY_TILE, WIDE, NARROW)
    first, count = _query_ranges(query_ranges, query_start, key_start, columns, keys)
    if depths is not None:
        limit = _load_per_row(limits, key_start, columns, keys)
    # The queries that see any key of this tile lie in one range.
    first_query = tl.min(tl.where(count > 0, first, queries))
    for first_row in range(first_query, tl.max(first + count), QUERY_TILE):
        rows = first_row + tl.arange(0, QUERY_TILE)
        # Rows past the end load as zeros, and so add nothing.
        q_wide, q_narrow = _load(q + query_at, rows, queries, Q_STRIDE, GROUP, WIDE, NARROW)
        do_wide, do_narrow = _load(d_out + out_at, rows, queries, OUT_STRIDE, GROUP, WIDE, NARROW)
        row_lse = tl.load(lse + origin + rows * HEADS, mask=rows < queries, other=0.0)
        delta = tl.load(deltas + origin + rows * HEADS, mask=rows < queries, other=0.0)
        visible = _is_visible(rows[None, :], first[:, None], count[:, None])
        if depths is not None:
            visible &= _load_per_row(depths, query_start, rows, queries)[None, :] < limit[:, None]
        scores, slopes = _scores(_dot_rows(k_wide, k_narrow, q_wide, q_narrow, NARROW), scale, cap)
        weights = tl.exp2(tl.where(visible, scores - row_lse[None, :], float("-inf")))
        d_weights = _dot_rows(v_wide, v_narrow, do_wide, do_narrow, NARROW)
        kept_weights = weights
        if DROPOUT:
            is_kept = _kept(seed, query_start + rows[None, :], columns[:, None], rate)
            kept_weights = tl.where(is_kept, weights, 0.0)
            d_weights = tl.where(is_kept, d_weights * dropout_scale, 0.0)
        dv_wide, dv_narrow = _accumulate(dv_wide, dv_narrow, kept_weights, do_wide, do_narrow, NARROW)
        d_scores = weights * (d_weights - delta[None, :])
        if cap is not None:
            d_scores *= slopes
        dk_wide, dk_narrow = _accumulate(dk_wide, dk_narrow, d_scores, q_wide, q_narrow, NARROW)

    _store(dk + key_at, columns, keys, dk_wide * scale, dk_narrow * scale, KV_STRIDE, 1, WIDE, NARROW)
    _store(dv + key_at, columns, keys, dv_wide * dropout_scale, dv_narrow * dropout_scale, KV_STRIDE, 1, WIDE, NARROW)
