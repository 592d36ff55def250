"""Whole runs on GPUs, against the same run on a CPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fixtures import ROOT
from jobs import differences, free_port
from megaplato.model.wrapped.quantising import has_bitsandbytes
from megaplato.parallel.stopwatch import Stopwatch
from wrapped_models import save_wrapped, wrapped_run

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"),
    pytest.mark.timeout(600),
]

WIDE = ["model.hidden=128", "model.init_std=0.02"]  # heads of 32, which the kernels take
QWEN3 = "data.style=thread model.architecture=qwen3 model.kv_heads=2 model.tied_head=false"


def on_gpus(*command, **options):
    environment = os.environ | {"DS_ACCELERATOR": "cuda", "NCCL_SOCKET_IFNAME": "lo", "WANDB_MODE": "disabled"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=140, **options)
    assert result.returncode == 0, result.stderr
    assert "kernels are off" not in result.stderr or "capability" in result.stderr, result.stderr
    return result


def train_on_gpus(run, ranks, *overrides):
    launcher = [Path(sys.executable).with_name("deepspeed"), f"--num_gpus={ranks}", f"--master_port={free_port()}"]
    for steps in 3, 6:  # the second job resumes
        on_gpus(
            *launcher,
            ROOT / "launchers/pretrain.py",
            *run.arguments,
            *overrides,
            f"train.steps={steps}",
            "spikes.skip=true",
        )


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
    train_on_gpus(run, ranks, *WIDE, start, f"train.precision={precision}", *layout.split())
    assert differences(run, expected)["train/loss"] < tolerance


@pytest.mark.parametrize(
    ("family", "head_size", "precision", "ranks", "settings", "tolerance"),
    [
        ("gemma3", 256, "bf16", 1, "lora.rank=4", 3e-3),
        ("gemma4", 64, "bf16", 1, "train.recompute=true", 3e-3),
        ("qwen3.5", 32, "fp32", 1, "lora.rank=4", 1e-4),
        ("gpt-oss", 64, "bf16", 1, "lora.base=nf4", 3e-3),
        ("mistral", 128, "fp16", 1, "lora.base=int8", 3e-3),
        ("mamba2", 16, "bf16", 1, "lora.rank=4", 3e-3),
        ("gemma3", 64, "bf16", 2, "lora.rank=4 parallel.shard=2", 3e-3),
        ("qwen3.5", 64, "bf16", 2, "parallel.shard=2", 3e-3),
    ],
)
def test_a_wrapped_model_on_gpus_equals_one_on_a_cpu(
    tmp_path, family, head_size, precision, ranks, settings, tolerance
):
    if torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    if "lora.base" in settings and not has_bitsandbytes():
        pytest.skip("needs bitsandbytes")
    source = save_wrapped(family, tmp_path / "hf", noise=0.03, head_dim=head_size)
    expected = wrapped_run(source, tmp_path).train(*(each for each in settings.split() if "parallel." not in each))
    run = wrapped_run(source, tmp_path)
    train_on_gpus(run, ranks, f"train.precision={precision}", *settings.split())
    assert differences(run, expected)["train/loss"] < tolerance


def test_finetune_and_chat_need_no_option_on_a_gpu(tmp_path, chats):
    source, run = save_wrapped("gemma3", tmp_path / "hf", torch.bfloat16, head_dim=64), tmp_path / "run"
    output = on_gpus(sys.executable, "-m", "megaplato", "finetune", chats, "--from", source, "--out", run).stderr
    assert "on cuda" in output and "attention kernels match" in output
    assert on_gpus(sys.executable, "-m", "megaplato", "chat", run, input="Hi!\n").stdout.strip()


def test_a_stopwatch_counts_the_gpus_work_outside_its_pauses():
    """The host is far ahead of the GPU, and its own clock would count next to nothing."""
    stopwatch, whole = (Stopwatch(torch.device("cuda")) for _ in range(2))
    for each in whole, stopwatch:
        each.toggle()
    torch.cuda._sleep(10**8)
    with stopwatch.paused():
        torch.cuda._sleep(10**8)
    for each in stopwatch, whole:
        each.toggle()
    torch.cuda.synchronize()
    assert 0.01 < stopwatch.read() < whole.read() - 0.01
