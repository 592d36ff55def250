"""The plain block, and the one whose backward pass is written out, against their formula in float64."""

import pytest
import torch
from kernel_devices import CPU, DEVICE, needs_triton
from torch import nn
from torch.nn import functional as F

from fixtures import tensors_of
from megaplato.config import ModelConfig, ObjectiveConfig, SampleLayout
from megaplato.model.block import Block
from megaplato.model.dropout import Dropout
from megaplato.model.rotary import rope_cos_sin
from megaplato.model.spec import ARCHITECTURES, ModelSpec
from megaplato.parallel.tensor import UNSPLIT
from megaplato_kernels.attention import attention
from megaplato_kernels.attention.packing import Packing
from megaplato_kernels.attention.reference import reference_attention
from megaplato_kernels.pointwise import pointwise_kernels

LENGTHS, PREFIXES = [7, 12], [3, 9]


def formula(x, tensors, traits, packing, rows, drop, angles):
    def linear(name, x):
        return F.linear(x, tensors[f"0.{name}.weight"], tensors.get(f"0.{name}.bias"))

    def norm(name, x):
        if traits.rms_norm:
            return F.rms_norm(x, x.shape[-1:], tensors[f"0.{name}.weight"], traits.eps)
        return F.layer_norm(x, x.shape[1:], tensors[f"0.{name}.weight"], tensors[f"0.{name}.bias"], traits.eps)

    def turned(x):
        cos, sin = angles.repeat(1, 1, 2)[:, :, None]
        return x * cos + torch.cat([-x[..., 16:], x[..., :16]], 2) * sin

    def attend(x):
        q, k, v = (linear(name, x).unflatten(1, (-1, 32)) for name in ("query", "key", "value"))
        if traits.head_norm:
            q, k = norm("query_norm", q), norm("key_norm", k)
        if traits.rotary:
            q, k = turned(q), turned(k)
        return drop(linear("output", reference_attention(q[rows], k, v, packing).flatten(1)), "attention")

    def feed_forward(x):
        if traits.activation == "swiglu":
            inner = F.silu(linear("gate", x)) * linear("up", x)
        else:
            inner = F.gelu(linear("up", x), approximate=traits.activation)
        return drop(linear("down", drop(inner, "inner", 0) if traits.inner_dropout else inner), "ffn")

    if traits.pre_norm:
        x = x[rows] + attend(norm("attention_norm", x))
        return x + feed_forward(norm("ffn_norm", x))
    x = norm("attention_norm", x[rows] + attend(x))
    return norm("ffn_norm", x + feed_forward(x))


@pytest.mark.parametrize("backend", [pytest.param("fused", marks=needs_triton), "cpu", "batched"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(("is_last", "rate"), [(False, 0.2), (True, 0.0)])
def test_the_output_and_every_gradient_equal_autograds(backend, architecture, is_last, rate):
    torch.manual_seed(0)
    device = CPU if backend == "cpu" else DEVICE
    is_rotary = ARCHITECTURES[architecture].rotary
    size = ModelConfig(1, 64, 4 if is_rotary else 2, 48, architecture=architecture, kv_heads=2, head_size=32)
    spec = ModelSpec.of(size, SampleLayout(), 0, ObjectiveConfig())
    angles = rope_cos_sin(torch.arange(19, device=device), spec) if is_rotary else None
    model = nn.Sequential(block := Block(spec, 0, UNSPLIT, backend)).to(device)
    block.recompute = is_last
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    rows = torch.tensor([5, 6, 16, 17, 18] if is_last else range(19), device=device)
    packing = Packing.of(LENGTHS, PREFIXES).for_queries(rows.cpu().numpy()).to(device)
    x = torch.randn(19, 64, device=device, requires_grad=True)
    grad = torch.randn(len(rows), 64, device=device)
    dropout = Dropout(rate, seed=5)

    out = block(
        x, lambda _, *qkv: attention(*qkv, packing, backend=backend), dropout, rows if is_last else None, angles
    )
    out.backward(grad)

    def drop(x, *place):
        ones, own = torch.ones_like(x, dtype=torch.float32), dropout.at(0).at(*place)
        kernels = pointwise_kernels(backend, ones.dtype)
        return x * (kernels.add(0 * ones, ones, own.mask) if kernels else own(ones))

    exact = {name: tensor.double().requires_grad_() for name, tensor in (tensors_of(model) | {"x": x.detach()}).items()}
    expected = formula(exact["x"], exact, spec.traits, packing, rows, drop, angles)
    expected.backward(grad.double())
    found = tensors_of(model, lambda parameter: parameter.grad) | {"x": x.grad, "out": out}
    wanted = {name: tensor.grad for name, tensor in exact.items()} | {"out": expected}
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4, check_dtype=False)
