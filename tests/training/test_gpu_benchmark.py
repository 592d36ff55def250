"""`make bench-gpu` is seldom run, so its code is kept working on a tiny shape."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks/gpu.py"


@pytest.mark.parallel
@pytest.mark.parametrize("peer, parts", [("TRL", ["0.6B", "kernels"]), ("transformers", ["mfu", "8B"])])
def test_every_part_runs_and_both_sides_are_fed_the_same_chats(tmp_path, peer, parts):
    if peer == "TRL":
        pytest.importorskip("trl")
    else:
        (tmp_path / "trl.py").write_text("raise ImportError")
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    printed = subprocess.check_output([sys.executable, SCRIPT, "--tiny", *parts], env=env, text=True).replace(",", "")
    ours, theirs = (int(re.search(rf"^{side} +(\d+) tokens", printed, re.M)[1]) for side in ("megaplato", peer))
    assert 0.99 * theirs < ours < theirs  # A chat's last token is not fed, and a step's chats share their first few.
