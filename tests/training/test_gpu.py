"""Whole runs on GPUs, against the same run on a CPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fixtures import ROOT
from jobs import differences, free_port

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")

WIDE = ["model.hidden=128", "model.init_std=0.02"]  # heads of 32, which the kernels take


@pytest.mark.parametrize(
    ("precision", "ranks", "layout", "tolerance"),
    [
        ("fp32", 1, "", 1e-3),
        ("bf16", 1, "", 3e-2),
        ("fp16", 1, "", 3e-2),
        ("bf16", 2, "parallel.zero=1", 3e-2),
        ("bf16", 2, "parallel.tp=2", 3e-2),
        ("bf16", 4, "parallel.pp=2", 3e-2),
    ],
)
def test_a_gpu_run_equals_a_cpu_run(new_run, precision, ranks, layout, tolerance):
    if torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    # A GPU draws other initial weights, so both start from a stored model.
    start = f"init.path={new_run().train(*WIDE, 'train.steps=1').folder}"
    expected, run = new_run().train(*WIDE, start), new_run()
    launcher = [Path(sys.executable).with_name("deepspeed"), f"--num_gpus={ranks}", f"--master_port={free_port()}"]
    overrides = [*run.arguments, *WIDE, start, f"train.precision={precision}", *layout.split()]
    environment = os.environ | {"DS_ACCELERATOR": "cuda", "NCCL_SOCKET_IFNAME": "lo"}
    result = subprocess.run(
        [*launcher, ROOT / "launchers/pretrain.py", *overrides],
        env=environment,
        capture_output=True,
        text=True,
        timeout=250,
    )
    assert result.returncode == 0 and "kernels are off" not in result.stderr, result.stderr
    assert differences(run, expected)["train/loss"] < tolerance
