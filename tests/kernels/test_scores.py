"""The product by slabs against torch's own. It is for the CPU and float32 alone, so this test is, even beside a GPU."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from kernel_devices import CPU

from megaplato_kernels.skinny import SlabLinear


@given(rows=st.integers(0, 5), vocab_size=st.integers(1, 40), has_bias=st.booleans())
def test_slabs_equal_a_plain_linear_layer(rows, vocab_size, has_bias):
    generator = torch.Generator().manual_seed(0)
    shapes = (rows, 6), (vocab_size, 6), (vocab_size,), (rows, vocab_size)
    x, table, bias, grad = (
        torch.randn(shape, generator=generator, dtype=torch.float32, device=CPU, requires_grad=True) for shape in shapes
    )
    leaves = [x, table, bias] if has_bias else [x, table]
    results = []
    for linear in SlabLinear.apply, torch.nn.functional.linear:
        scores = linear(x, table, bias if has_bias else None)
        results.append([scores, *torch.autograd.grad(scores, leaves, grad)])
    torch.testing.assert_close(*results)
