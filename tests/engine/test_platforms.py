"""Macs and Windows, by stand-ins in a process of their own."""

import os
import subprocess
import sys

import pytest

AS_WINDOWS = "import sys; sys.platform = 'win32'; sys.modules['resource'] = sys.modules['fcntl'] = None\n"
# DeepSpeed chooses Metal if it can ask for Metal's memory. Libraries would take the platform's name at its word, so
# only the engine's package sees it.
AS_APPLE_SILICON = """
import sys, torch
from unittest import mock
torch.mps.current_allocated_memory = lambda: 0
with mock.patch.object(sys, "platform", "darwin"):
    import megaplato.engine
"""


def python(code, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "DS_ACCELERATOR"}
    return subprocess.run([sys.executable, "-c", code, *arguments], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("arguments", [[], ["--help"], ["finetune", "chats.csv"]])
def test_on_windows_a_command_says_that_it_needs_wsl(arguments):
    ended = python(AS_WINDOWS + "from megaplato.cli import main; main()", *arguments)
    assert ended.returncode == 1 and "needs WSL" in ended.stderr and len(ended.stderr.splitlines()) == 1


def test_on_windows_importing_chatbot_says_so_too():
    assert "needs WSL" in python(AS_WINDOWS + "from megaplato import Chatbot").stderr


def test_apple_silicon_trains_on_its_cpu_with_no_variable_set():
    ended = python(AS_APPLE_SILICON + "from megaplato.engine.job import local_device; print(local_device())")
    assert ended.stdout.strip() == "cpu", ended.stderr


def test_deepspeed_does_not_warn_that_it_has_found_no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    ended = python("from megaplato.engine.job import local_device; print(local_device())")
    assert ended.stdout.strip() == "cpu" and "accelerator" not in ended.stderr, ended.stderr
