"""Inference's product on a CPU, against float64."""

import pytest
import torch

from megaplato_kernels import skinny
from megaplato_kernels.backends import max_relative_error
from megaplato_kernels.skinny import inference_linear
from megaplato_kernels.streaming import can_stream, streamed

FP32, BF16 = torch.float32, torch.bfloat16


def operands(rows, outputs, inputs, x_type, weight_type):
    draws = torch.Generator().manual_seed(0)
    x, weight, bias = (torch.randn(shape, generator=draws) for shape in ((rows, inputs), (outputs, inputs), (outputs,)))
    return x.to(x_type), weight.to(weight_type), bias.to(x_type)


def exact(x, weight, bias):
    return x.to(weight.dtype).double() @ weight.double().T + bias.double()


@pytest.mark.parametrize(("x_type", "weight_type"), [(FP32, FP32), (FP32, BF16), (BF16, BF16)], ids=str)
@pytest.mark.parametrize("shape", [(1, 3, 32), (6, 130, 96), (101, 9, 8192)])  # the last has several blocks of rows
def test_the_sums_are_float32_and_a_row_has_the_same_bits_in_any_batch(shape, x_type, weight_type):
    if not can_stream(weight_type, shape[2]):
        pytest.skip("this CPU has no such kernel")
    x, weight, bias = operands(*shape, x_type, weight_type)
    found = streamed(x, weight, bias)
    assert found.dtype == x_type
    assert max_relative_error([found], [exact(x, weight, bias)]) < (2e-6 if x_type == FP32 else 4e-3)
    assert torch.equal(found, torch.cat([streamed(row, weight, bias) for row in x.split(1)]))
    assert streamed(x[:0], weight, None).shape == (0, len(weight))


@pytest.mark.parametrize("reason", ["no kernel", "an odd width", "AMX"])
@torch.inference_mode()
def test_without_the_kernel_a_layer_still_takes_float32_rows_and_bf16_weights(reason, monkeypatch):
    monkeypatch.setattr(skinny, "streamed", lambda *_: pytest.fail("it was streamed"))
    monkeypatch.setattr(skinny, "has_amx", lambda: reason == "AMX")
    if reason == "no kernel":
        monkeypatch.setattr(skinny, "can_stream", lambda *_: False)
    x, weight, bias = operands(40, 7, 40 if reason == "an odd width" else 64, FP32, BF16)
    found = inference_linear(x, weight, bias)
    assert found.dtype == FP32 and max_relative_error([found], [exact(x, weight, bias)]) < 8e-3
