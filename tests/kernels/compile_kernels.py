"""Compiles the kernels for one CUDA architecture, which needs no GPU, and prints a JSON line for each.

    compile_kernels.py ARCHITECTURE DTYPE dropout|plain [wide|scored]

"wide" compiles only attention, at its other sizes of head. "scored" compiles it at all sizes, with a window, a cap and
sinks.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from megaplato_kernels.attention.fused import head_sizes, launch_options
from megaplato_kernels.bow import fused as bow
from megaplato_kernels.dropout import DropoutMask
from megaplato_kernels.launching import kernel_named
from megaplato_kernels.pointwise import GELUS
from megaplato_kernels.pointwise.fused import TILE, elementwise_options, norm_options, rotate_options

TYPES = {
    **dict.fromkeys(("lse", "deltas", "sums", "d_lse", "d_sums", "means", "rstd", "cos", "sin"), "*fp32"),
    **dict.fromkeys(("seed", "stride", "width", "first_id", "count"), "i32"),
    **dict.fromkeys(("spans", "query_ranges", "depths", "limits", "visit_offsets", "first_keys"), "*i32"),
    **{"sinks": "*fp32", "cap": "fp32"},
    **{"ids": "*i64", "offsets": "*i64", "scale": "fp32", "rate": "fp32", "eps": "fp32", "sign": "fp32"},
}
POINTERS = {torch.bfloat16: "*bf16", torch.float16: "*fp16", torch.float32: "*fp32"}
COMMON_SIZES = 32, 64, 96, 128


def compile_kernel(kernel, architecture, dtype, constants):
    options = {name: constants.pop(name) for name in ("num_warps", "num_stages", "maxnreg") if name in constants}
    signature = {
        name: "constexpr" if name in constants else TYPES.get(name, POINTERS[dtype]) for name in kernel.arg_names
    }
    # A real launch finds torch's tensors aligned, and a block's widths multiples of 16, and tells the compiler so.
    widths = ("width", "stride") if "ROWS" in constants else ()
    is_aligned = [kind.startswith("*") or name in widths for name, kind in signature.items()]
    aligned = {(i,): [["tt.divisibility", 16]] for i, is_so in enumerate(is_aligned) if is_so}
    source = ASTSource(kernel, signature, constants, aligned)
    return triton.compile(source, target=GPUTarget("cuda", architecture, 32), options=options)


def resources(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": compiled.metadata.shared,
        "tensor_cores": next((op for op in ("tcgen05.mma", "wgmma", "mma.sync") if op in compiled.asm["ptx"]), None),
    }


def attention_kernels(architecture, dtype, mask, heads, is_scored=False):
    """`heads` has pairs of a size and a group."""
    for name, (size, group) in itertools.product(("forward", "backward_queries", "backward_keys"), heads):
        constants = launch_options(name, 32, group, size, dtype, mask.rate > 0, architecture == 90 and not is_scored)
        constants |= dict.fromkeys(("Q_STRIDE", "KV_STRIDE"), 3 * 32 * size)
        if not is_scored:
            constants |= dict.fromkeys(["depths", "limits", "cap", *(["sinks"] if name == "forward" else [])])
        yield f"attention.{name}", size, constants


def wide_kernels(architecture, dtype, mask):
    heads = [(size, 2) for size in head_sizes(dtype) if size not in COMMON_SIZES]
    return attention_kernels(architecture, dtype, mask, heads)


def scored_kernels(architecture, dtype, mask):
    return attention_kernels(architecture, dtype, mask, [(size, 2) for size in head_sizes(dtype)], is_scored=True)


def kernels(architecture, dtype, mask):
    """Each kernel's name, the size that it is compiled for, and its constants."""
    yield from attention_kernels(architecture, dtype, mask, [*((size, 1) for size in COMMON_SIZES), (64, 3), (128, 4)])
    yield "bow.forward", None, {"TILE": bow.TILE, "BAG_TILE": bow.BAG_TILE}
    yield "bow.backward", None, {"TILE": bow.TILE}
    yield "pointwise.forward", None, elementwise_options(GELUS[None], mask.rate)
    yield "pointwise.forward", None, elementwise_options(GELUS["none"], mask.rate) | {"residual": None}
    yield "pointwise.backward", None, elementwise_options(GELUS[None], mask.rate) | {"x": None, "dx": None}
    yield "pointwise.backward", None, elementwise_options(GELUS["tanh"], mask.rate)
    for width in 768, 3072:
        yield "pointwise.norm_forward", width, norm_options(width, mask.rate)
        yield "pointwise.norm_backward", width, norm_options(width, mask.rate)
    yield "pointwise.norm_forward", 4096, norm_options(4096, mask.rate) | dict.fromkeys(("bias", "means"))
    yield (
        "pointwise.norm_backward",
        4096,
        norm_options(4096, mask.rate) | dict.fromkeys(("means", "d_bias", "d_branch_bias")),
    )
    yield "pointwise.swiglu_forward", None, dict(TILE)
    yield "pointwise.swiglu_backward", None, dict(TILE)
    yield "pointwise.rotate", 128, rotate_options(128)


if __name__ == "__main__":
    architecture, dtype = int(sys.argv[1]), getattr(torch, sys.argv[2])
    chosen = {"wide": wide_kernels, "scored": scored_kernels}[sys.argv[4]] if sys.argv[4:] else kernels
    for name, size, constants in chosen(architecture, dtype, DropoutMask(0.1 if sys.argv[3] == "dropout" else 0)):
        found = resources(compile_kernel(kernel_named(name), architecture, dtype, constants))
        print(json.dumps({"kernel": name, "size": size} | found), flush=True)
