"""What lies between a block's matrix products: norms, activations, RoPE, dropout and the residual sum.

Each is a pass over memory, which on a GPU costs more than its arithmetic. So one function does all that can be done in
one pass. Tensors are contiguous [rows, width], and none of the functions is seen by autograd.

    add(residual, branch, mask)              residual + dropout(branch)
    gelu(x, approximate, mask)               dropout(gelu(x))
    swiglu(x)                                silu(the left half of x) * its right half
    norm(x, branch, mask, gain, shift, eps)  the norm of x + dropout(branch), or of x alone. With no shift, RMSNorm
    rotate(x, cos, sin)                      RoPE, in place, on [rows, heads, size] whose rows may lie apart

Each has a `_backward`, which draws any mask again from its seed. `branch` and the GELU's `x` come from a linear layer,
so the backward also sums that layer's bias gradient, if it has a bias. The gradient of a vector is written as
[parts, width], whose rows the caller adds up: a GPU's programs each sum some rows, and the caller then finishes all of
a block's vectors at once.

    pytorch.py  the functions in PyTorch, for any device
    fused.py    the same on a GPU, with one launch each of triton_kernels.py
    check.py    the comparison of a backend with autograd
"""

from types import ModuleType

from ..backends import Backend
from . import fused, pytorch


def functions_of(backend: Backend) -> ModuleType:
    return fused if backend == "fused" else pytorch
