"""Norms, activations, RoPE, dropout and the residual sum, in float32 whatever the tensors' type.

Activations are contiguous [count, width], and a program works on tiles of ROWS x COLUMNS. A tensor that is None is left
out when the kernel is compiled. In the backward kernels, program i takes every n-th tile of rows, and writes its column
sums to row i of a vector's gradient, whose rows lie `stride` apart. So there are no atomics, and results are
deterministic.
"""

import triton
import triton.language as tl

from ..triton_kernels import kept

EXACT_GELU = tl.constexpr(1)
TANH_GELU = tl.constexpr(2)


@triton.jit
def _tile(first_row, columns, count, width, ROWS: tl.constexpr):
    """Returns a tile's rows, [ROWS, 1], its elements' offsets, and which are in bounds. `columns` is [1, COLUMNS]."""
    rows = first_row + tl.arange(0, ROWS)[:, None]
    return rows, rows.to(tl.int64) * width + columns, (rows < count) & (columns < width)


@triton.jit
def _load(pointers, in_bounds):
    return tl.load(pointers, mask=in_bounds, other=0.0).to(tl.float32)


@triton.jit
def _store(pointers, values, in_bounds):
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask=in_bounds)


@triton.jit
def _store_sums(gradient, stride, columns, width, sums):
    """Adds up the rows of `sums`, as this program's part of a vector's gradient."""
    _store(gradient + tl.program_id(0) * stride + columns, tl.sum(sums, 0)[None, :], columns < width)


@triton.jit
def _dropped(x, seed, rows, columns, rate, DROPOUT: tl.constexpr):
    if DROPOUT:
        x = tl.where(kept(seed.to(tl.uint32), rows, columns, rate), x * (1.0 / (1.0 - rate)), 0.0)
    return x


@triton.jit
def _gate(x, GELU: tl.constexpr):
    """Returns the gate g(x) for which gelu(x) = x g(x), and the gate's derivative."""
    if GELU == EXACT_GELU:
        gate = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        slope = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    else:  # (1 + tanh(u)) / 2 is sigmoid(2u), and 1.5957... is 2 sqrt(2 / pi)
        gate = tl.sigmoid(1.5957691216057308 * x * (1.0 + 0.044715 * x * x))
        slope = gate * (1.0 - gate) * 1.5957691216057308 * (1.0 + 0.134145 * x * x)
    return gate, slope


@triton.jit(do_not_specialize=["count", "seed"])
def forward(
    x, residual, out, count, width, seed, rate,
    GELU: tl.constexpr, DROPOUT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Writes out = residual + dropout(gelu(x))."""
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    rows, at, in_bounds = _tile(tl.program_id(0) * ROWS, columns, count, width, ROWS)
    values = _load(x + at, in_bounds)
    if GELU > 0:
        gate, _ = _gate(values, GELU)
        values *= gate
    values = _dropped(values, seed, rows, columns, rate, DROPOUT)
    if residual is not None:
        values += _load(residual + at, in_bounds)
    _store(out + at, values, in_bounds)


@triton.jit(do_not_specialize=["count", "seed"])
def backward(
    grad, x, dx, d_bias, stride, count, width, seed, rate,
    GELU: tl.constexpr, DROPOUT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Writes the gradient of `forward`'s x to `dx`, and its column sums to `d_bias`."""
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first_row in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        rows, at, in_bounds = _tile(first_row, columns, count, width, ROWS)
        values = _dropped(_load(grad + at, in_bounds), seed, rows, columns, rate, DROPOUT)
        if GELU > 0:
            inputs = _load(x + at, in_bounds)
            gate, slope = _gate(inputs, GELU)
            values *= gate + inputs * slope
        if dx is not None:
            _store(dx + at, values, in_bounds)
        sums += values
    if d_bias is not None:
        _store_sums(d_bias, stride, columns, width, sums)


@triton.jit(do_not_specialize=["count"])
def swiglu_forward(x, out, count, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Writes out = silu(gate) * up, where a row of x has `width` gates and then `width` values of `up`."""
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    rows, at, in_bounds = _tile(tl.program_id(0) * ROWS, columns, count, width, ROWS)
    gates = x + at + rows.to(tl.int64) * width
    gate = _load(gates, in_bounds)
    _store(out + at, gate * tl.sigmoid(gate) * _load(gates + width, in_bounds), in_bounds)


@triton.jit(do_not_specialize=["count"])
def swiglu_backward(x, grad, count, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Overwrites x with its gradient."""
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    rows, at, in_bounds = _tile(tl.program_id(0) * ROWS, columns, count, width, ROWS)
    gates = x + at + rows.to(tl.int64) * width
    gate, up = _load(gates, in_bounds), _load(gates + width, in_bounds)
    sigmoid = tl.sigmoid(gate)
    values = _load(grad + at, in_bounds) * sigmoid
    _store(gates, values * up * (1.0 + gate * (1.0 - sigmoid)), in_bounds)
    _store(gates + width, values * gate, in_bounds)


@triton.jit(do_not_specialize=["count"])
def rotate(x, cos, sin, stride, count, sign, HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Applies RoPE in place. The rows of x are `stride` apart, and `cos` and `sin` are [count, HALF]."""
    columns = tl.arange(0, COLUMNS)[None, :]
    rows, angles, in_bounds = _tile(tl.program_id(0) * ROWS, columns, count, HALF, ROWS)
    lefts = x + rows.to(tl.int64) * stride + tl.program_id(1) * 2 * HALF + columns
    left, right = _load(lefts, in_bounds), _load(lefts + HALF, in_bounds)
    cosines, sines = _load(cos + angles, in_bounds), _load(sin + angles, in_bounds) * sign
    _store(lefts, left * cosines - right * sines, in_bounds)
    _store(lefts + HALF, right * cosines + left * sines, in_bounds)


@triton.jit(do_not_specialize=["count", "seed"])
def norm_forward(
    x, branch, weight, bias, total, normed, means, rstd, eps, count, width, seed, rate,
    DROPOUT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Writes total = x + dropout(branch), and its norm. `means` and `rstd` are saved for the backward pass."""
    columns = tl.arange(0, COLUMNS)[None, :]
    rows, at, in_bounds = _tile(tl.program_id(0) * ROWS, columns, count, width, ROWS)
    values = _load(x + at, in_bounds)
    if branch is not None:
        values += _dropped(_load(branch + at, in_bounds), seed, rows, columns, rate, DROPOUT)
        values = values.to(total.dtype.element_ty).to(tl.float32)  # as the backward will read it
        _store(total + at, values, in_bounds)
    if means is not None:  # RMSNorm has neither means nor a bias
        mean = tl.sum(values, 1)[:, None] / width
        values = tl.where(in_bounds, values - mean, 0.0)
        _store(means + rows, mean, rows < count)
    row_rstd = 1.0 / tl.sqrt(tl.sum(values * values, 1)[:, None] / width + eps)
    _store(rstd + rows, row_rstd, rows < count)
    values = values * row_rstd * _load(weight + columns, columns < width)
    if bias is not None:
        values += _load(bias + columns, columns < width)
    _store(normed + at, values, in_bounds)


@triton.jit(do_not_specialize=["count", "seed"])
def norm_backward(
    d_normed, d_total, total, means, rstd, weight, dx, d_branch, d_weight, d_bias, d_branch_bias,
    stride, count, width, seed, rate, DROPOUT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Writes the gradients of `norm_forward`'s x and branch, of its weight and bias, and of the branch's bias."""
    columns = tl.arange(0, COLUMNS)[None, :]
    weight_sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    bias_sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    branch_bias_sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first_row in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        rows, at, in_bounds = _tile(first_row, columns, count, width, ROWS)
        row_rstd = _load(rstd + rows, rows < count)
        standard = _load(total + at, in_bounds)
        if means is not None:
            standard = tl.where(in_bounds, standard - _load(means + rows, rows < count), 0.0)
        standard *= row_rstd
        grad = _load(d_normed + at, in_bounds)
        weight_sums += grad * standard
        bias_sums += grad

        # A norm ignores its input's scale and, if centred, its mean, so those components leave the gradient.
        grad *= _load(weight + columns, columns < width)
        along_itself = tl.sum(grad * standard, 1)[:, None] / width
        if means is not None:
            grad -= tl.sum(grad, 1)[:, None] / width
        grad = (grad - standard * along_itself) * row_rstd
        if d_total is not None:
            grad += _load(d_total + at, in_bounds)
        _store(dx + at, grad, in_bounds)

        grad = _dropped(grad, seed, rows, columns, rate, DROPOUT)
        branch_bias_sums += grad
        if d_branch is not None:
            _store(d_branch + at, grad, in_bounds)
    _store_sums(d_weight, stride, columns, width, weight_sums)
    if d_bias is not None:
        _store_sums(d_bias, stride, columns, width, bias_sums)
    if d_branch_bias is not None:
        _store_sums(d_branch_bias, stride, columns, width, branch_bias_sums)
