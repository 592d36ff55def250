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

KERNELS = [triton_kernels.forward, triton_kernels.backward_queries, triton_kernels.backward_keys]
TYPES = {"log_sums": "*fp32", "deltas": "*fp32", "table": "*i32", "seed": "i32", "scale": "fp32", "rate": "fp32"}
POINTERS = {torch.bfloat16: "*bf16", torch.float16: "*fp16", torch.float32: "*fp32"}


def compile_kernel(kernel, architecture, size, dtype, dropout):
    constants = launch_options(kernel, 32, size, dtype, dropout)
    options = {name: constants.pop(name) for name in ("num_warps", "num_stages")}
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
    for kernel, size in itertools.product(KERNELS, HEAD_PARTS):
        found = resources(compile_kernel(kernel, architecture, size, dtype, dropout))
        print(json.dumps({"kernel": kernel.__name__, "size": size, **found}), flush=True)
