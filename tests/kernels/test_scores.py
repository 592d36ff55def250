import torch
from hypothesis import given
from hypothesis import strategies as st

from megaplato_kernels.scores import SlabLinear


@given(rows=st.integers(0, 5), vocab_size=st.integers(1, 40), has_bias=st.booleans())
def test_slabs_equal_a_plain_linear_layer(rows, vocab_size, has_bias):
    generator = torch.Generator().manual_seed(0)
    shapes = (rows, 6), (vocab_size, 6), (vocab_size,), (rows, vocab_size)
    x, table, bias, grad = (torch.randn(shape, generator=generator, requires_grad=True) for shape in shapes)
    results = []
    for linear in SlabLinear.apply, torch.nn.functional.linear:
        scores = linear(x, table, bias if has_bias else None)
        results.append([scores, *torch.autograd.grad(scores, [x, table] + [bias] * has_bias, grad)])
    torch.testing.assert_close(*results)
