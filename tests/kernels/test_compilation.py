"""The interpreter accepts code that the compiler rejects, so the kernels are compiled too."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

LEAST_SHARED_MEMORY = 99 * 1024  # per block, on sm_86 and sm_89


def compile_all(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_kernels.py")
    output = subprocess.check_output([sys.executable, script, *arguments], env=environment, text=True)
    return [json.loads(line) for line in output.splitlines()]


def compiled(*arguments):
    kernels = compile_all(*arguments)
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


@pytest.mark.parallel
@pytest.mark.parametrize("architecture", ["80", "89", "90"])
@pytest.mark.parametrize(
    ("dtype", "dropout", "which", "count"),
    [("bfloat16", "plain", "wide", 12), ("bfloat16", "plain", "scored", 24), ("float16", "dropout", "scored", 24)],
)
def test_wide_heads_and_every_scoring_fit_and_spill_little(architecture, dtype, dropout, which, count):
    kernels = compile_all(architecture, dtype, dropout, which)
    assert len(kernels) == count
    for kernel in kernels:
        assert kernel["tensor_cores"] and kernel["shared"] <= LEAST_SHARED_MEMORY and kernel["spilled"] <= 128, kernel


@pytest.mark.parallel
def test_float32_fits_in_shared_memory_with_every_scoring():
    kernels = compile_all("89", "float32", "plain", "scored")
    assert len(kernels) == 15 and max(kernel["shared"] for kernel in kernels) <= LEAST_SHARED_MEMORY
