"""The interpreter accepts code that the compiler rejects, so the kernels are compiled too."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

LEAST_SHARED_MEMORY = 99 * 1024  # per block, on sm_86 and sm_89


def compiled(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_kernels.py")
    output = subprocess.check_output([sys.executable, script, *arguments], env=environment, text=True)
    kernels = [json.loads(line) for line in output.splitlines()]
    assert len(kernels) == 33 and not any(kernel["spilled"] for kernel in kernels[18:])  # attention's come first
    return kernels[:18]


@pytest.mark.parametrize(("dtype", "dropout"), [("bfloat16", "dropout"), ("bfloat16", "plain"), ("float16", "dropout")])
def test_sm_90_uses_tensor_cores_and_does_not_spill(dtype, dropout):
    for kernel in compiled("90", dtype, dropout):
        assert (kernel["tensor_cores"], kernel["spilled"]) == ("wgmma", 0), kernel
        if kernel["kernel"] == "attention.forward":  # how many programs of 128 threads fit in an SM's registers
            assert 65_536 // (128 * kernel["registers"]) >= {32: 4, 64: 4, 96: 3, 128: 2}[kernel["size"]], kernel


def test_sm_100_uses_tensor_cores_and_spills_at_most_a_few_registers():
    for kernel in compiled("100", "bfloat16", "dropout"):
        assert kernel["tensor_cores"] == "tcgen05.mma" and kernel["spilled"] <= 64, kernel


def test_sm_80_uses_tensor_cores_and_fits_in_shared_memory():
    for kernel in compiled("80", "bfloat16", "dropout"):
        assert kernel["tensor_cores"] == "mma.sync" and kernel["shared"] <= LEAST_SHARED_MEMORY, kernel
