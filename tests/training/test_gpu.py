"""Whole runs on GPUs, against the same run on a CPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fixtures import ROOT
from jobs import differences, free_port

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"),
    pytest.mark.timeout(600),
]

WIDE = ["model.hidden=128", "model.init_std=0.02"]  # heads of 32, which the kernels take
QWEN3 = "data.style=thread model.architecture=qwen3 model.kv_heads=2 model.tied_head=false"


@pytest.mark.parametrize(
    ("precision", "ranks", "layout", "tolerance"),
    [
        ("fp32", 1, "", 1e-4),
        ("bf16", 1, "", 3e-3),
        ("fp16", 1, "", 3e-3),
        ("bf16", 2, "parallel.zero=1", 3e-3),
        ("bf16", 2, "parallel.tp=2", 3e-3),
        ("bf16", 4, "parallel.pp=2", 3e-3),
        ("bf16", 2, "parallel.pp=2 parallel.chunks=2", 3e-3),
        ("bf16", 8, "parallel.tp=2 parallel.pp=2", 3e-3),
        ("bf16", 1, "data.style=thread", 3e-3),
        ("bf16", 8, "data.style=thread parallel.tp=2 parallel.pp=2", 3e-3),
        ("bf16", 1, QWEN3, 3e-3),
        ("fp16", 1, QWEN3, 3e-3),
        ("bf16", 8, f"{QWEN3} parallel.tp=2 parallel.pp=2", 3e-3),
        ("bf16", 1, "objective.name=latent", 3e-3),
        ("bf16", 4, "objective.name=latent parallel.pp=2", 3e-3),
    ],
)
def test_a_gpu_run_equals_a_cpu_run(new_run, precision, ranks, layout, tolerance):
    if torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    model = [*WIDE, *(each for each in layout.split() if each.startswith(("objective.", "data.", "model.")))]
    # A GPU draws other initial weights, so both start from a stored model.
    start = f"init.path={new_run().train(*model, 'train.steps=1').folder}"
    expected, run = new_run().train(*model, start), new_run()
    launcher = [Path(sys.executable).with_name("deepspeed"), f"--num_gpus={ranks}", f"--master_port={free_port()}"]
    overrides = [*run.arguments, *WIDE, start, f"train.precision={precision}", *layout.split()]
    environment = os.environ | {"DS_ACCELERATOR": "cuda", "NCCL_SOCKET_IFNAME": "lo"}
    for steps in 3, 6:  # the second job resumes
        command = [*launcher, ROOT / "launchers/pretrain.py", *overrides, f"train.steps={steps}"]
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=140)
        assert result.returncode == 0, result.stderr
        assert "differ from the reference" not in result.stderr and "failed to compile" not in result.stderr
    assert differences(run, expected)["train/loss"] < tolerance
