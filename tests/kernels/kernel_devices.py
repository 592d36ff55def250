"""Where the kernels' tests run, and in which precisions.

The Triton kernels and the "batched" backend run on DEVICE: a GPU if there is one. With none, conftest.py turns on
Triton's interpreter, which runs the kernels on the CPU. The other backends are for the CPU, and always run there.
"""

import importlib.util
from contextlib import contextmanager

import pytest
import torch

CPU = torch.device("cpu")
DEVICE = torch.device("cuda") if torch.cuda.is_available() else CPU

DTYPES = [torch.float32, torch.float16]
# Only on a GPU: the interpreter computes bfloat16 wrongly.
if DEVICE.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
    DTYPES.append(torch.bfloat16)

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")


@contextmanager
def using_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
