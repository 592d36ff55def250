"""Compiles the kernels for one CUDA architecture, which needs no GPU, and prints a JSON line for each."""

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

from megaplato_kernels.attention import triton_kernels
from megaplato_kernels.attention.fused import HEAD_PARTS, launch_options
from megaplato_kernels.bow import fused as bow

KERNELS = [triton_kernels.forward, triton_kernels.backward_queries, triton_kernels.backward_keys]
TYPES = {
    **dict.fromkeys(("log_sums", "deltas", "sums", "d_log_sums", "d_sums"), "*fp32"),
    **dict.fromkeys(("seed", "stride", "width", "first_id"), "i32"),
    **{"table": "*i32", "ids": "*i64", "offsets": "*i64", "scale": "fp32", "rate": "fp32"},
}
POINTERS = {torch.bfloat16: "*bf16", torch.float16: "*fp16", torch.float32: "*fp32"}


def compile_kernel(kernel, architecture, dtype, constants):
    options = {name: constants.pop(name) for name in ("num_warps", "num_stages") if name in constants}
    signature = {
        name: "constexpr" if name in constants else TYPES.get(name, POINTERS[dtype]) for name in kernel.arg_names
    }
    # A real launch finds torch's tensors aligned, and tells the compiler so.
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(signature.values()) if kind.startswith("*")}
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
        "tensor_cores": next((op for op in ("wgmma", "mma.sync") if op in compiled.asm["ptx"]), None),
    }


if __name__ == "__main__":
    architecture, dtype, dropout = int(sys.argv[1]), getattr(torch, sys.argv[2]), sys.argv[3] == "dropout"
    jobs = [
        ({"kernel": kernel.__name__, "size": size}, kernel, launch_options(kernel, 32, size, dtype, dropout))
        for kernel, size in itertools.product(KERNELS, HEAD_PARTS)
    ]
    jobs.append(({"kernel": "bow forward"}, bow.triton_kernels.forward, {"TILE": bow.TILE, "BAG_TILE": bow.BAG_TILE}))
    jobs.append(({"kernel": "bow backward"}, bow.triton_kernels.backward, {"TILE": bow.TILE}))
    for label, kernel, constants in jobs:
        print(json.dumps(label | resources(compile_kernel(kernel, architecture, dtype, constants))), flush=True)
