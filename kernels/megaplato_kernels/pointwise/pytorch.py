"""The pointwise functions in PyTorch. `__init__.py` describes them."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ..dropout import Mask, keep_mask


def parts(rows: int) -> int:
    """How many rows the gradient of a vector has."""
    return 1


def _dropped(x: Tensor, mask: Mask) -> Tensor:
    if not mask.rate:
        return x
    return keep_mask(x.shape, mask.rate, mask.seed, x).mul_(1 / (1 - mask.rate)).mul_(x)


def add(residual: Tensor, branch: Tensor, mask: Mask) -> Tensor:
    if not mask.rate:
        return residual + branch
    kept = keep_mask(branch.shape, mask.rate, mask.seed, branch)
    return torch.addcmul(residual, branch, kept, value=1 / (1 - mask.rate), out=kept)


def add_backward(grad: Tensor, mask: Mask, d_bias: Tensor | None) -> Tensor:
    """The branch's gradient. The residual's is `grad` itself."""
    d_branch = _dropped(grad, mask)
    if d_bias is not None:
        torch.sum(d_branch, 0, out=d_bias[0])
    return d_branch


def gelu(x: Tensor, approximate: str, mask: Mask) -> Tensor:
    return _dropped(F.gelu(x, approximate=approximate), mask)


def gelu_backward(grad: Tensor, x: Tensor, approximate: str, mask: Mask, d_bias: Tensor | None) -> Tensor:
    """It overwrites `grad`."""
    torch.ops.aten.gelu_backward.grad_input(grad, x, approximate=approximate, grad_input=grad)
    return add_backward(grad, mask, d_bias)


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, 1)
    return F.silu(gate).mul_(up)


def swiglu_backward(grad: Tensor, x: Tensor) -> Tensor:
    """It overwrites `x`, and returns that."""
    gate, up = x.chunk(2, 1)
    d_gate = grad * up
    torch.mul(F.silu(gate), grad, out=up)
    torch.ops.aten.silu_backward.grad_input(d_gate, gate, grad_input=gate)
    return x


def rotate(x: Tensor, cos: Tensor, sin: Tensor, sign: int = 1) -> None:
    """Turns each pair of columns i and i + size / 2 by its row's angle. `cos` and `sin` are [rows, size / 2]."""
    left, right = x.chunk(2, 2)
    cos, sin = cos[:, None], sin[:, None]
    turned_left = (left * cos).addcmul_(right, sin, value=-sign)
    torch.addcmul(right * cos, left, sin, value=sign, out=right)
    left.copy_(turned_left)


def rotate_backward(grad: Tensor, cos: Tensor, sin: Tensor) -> None:
    rotate(grad, cos, sin, sign=-1)


def norm(
    x: Tensor, branch: Tensor | None, mask: Mask, gain: Tensor, shift: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    """The sum, its norm, and each row's mean and inverse deviation. RMSNorm takes no mean."""
    total = x if branch is None else add(x, branch, mask)
    if shift is not None:
        return total, *torch.native_layer_norm(total, total.shape[1:], gain, shift, eps)
    lengths = torch.linalg.vector_norm(total, dim=1, keepdim=True, dtype=torch.float32)
    inverses = lengths.square_().div_(total.size(1)).add_(eps).rsqrt_()
    return total, (total * inverses).to(total.dtype).mul_(gain), None, inverses


def norm_backward(
    d_normed: Tensor,
    d_total: Tensor | None,
    saved: tuple[Tensor, Tensor | None, Tensor],
    gain: Tensor,
    mask: Mask,
    d_vectors: tuple[Tensor, Tensor | None, Tensor | None],
) -> tuple[Tensor, Tensor]:
    """The gradients of `x` and of any branch, given those of the norm and, if it was used too, of the sum.

    `saved` is the sum, the means and the inverse deviations. `d_vectors` receives the gradients of the gain, the shift
    and the branch's bias, as far as those exist.
    """
    total, means, inverses = saved
    d_gain, d_shift, d_bias = d_vectors
    if d_shift is None:
        dx = _rms_norm_backward(d_normed, total, inverses, gain, d_gain)
    else:  # the shift does not enter any gradient, so the gain stands in for it
        dx, d_gain[0], d_shift[0] = torch.ops.aten.native_layer_norm_backward.default(
            d_normed, total, total.shape[1:], means, inverses, gain, gain, [True, True, True]
        )
    if d_total is not None:
        dx += d_total
    return dx, add_backward(dx, mask, d_bias)


def _rms_norm_backward(d_normed: Tensor, total: Tensor, inverses: Tensor, gain: Tensor, d_gain: Tensor) -> Tensor:
    standard = total * inverses  # in float32
    products = standard * d_normed
    d_gain[0] = products.sum(0)
    # The norm's output does not change along itself, so that part leaves the gradient.
    along_itself = (products @ gain.float())[:, None].div_(-total.size(1))
    return standard.mul_(along_itself).addcmul_(d_normed, gain).mul_(inverses).to(total.dtype)
