"""The built wheel, in a new environment outside the checkout."""

import shutil
import subprocess
import sys

import pytest

from fixtures import ROOT


@pytest.mark.install
@pytest.mark.timeout(1200)
def test_the_wheel_trains_and_chats(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # or each command would compile torch anew

    def run(*command, **options):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True, **options).stdout

    # From a copy, so that nothing stale in build/ can fill a gap in the list of packages.
    leftovers = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "tests")
    for name in "megaplato", "kernels", "hydra_conf":
        shutil.copytree(ROOT / name, tmp_path / "source" / name, ignore=leftovers)
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, tmp_path / "source")
    run(sys.executable, "-m", "venv", "environment")
    pip, megaplato = (tmp_path / "environment/bin" / name for name in ("pip", "megaplato"))
    run(pip, "wheel", "--quiet", "--no-deps", "./source")
    modules = {path.relative_to(tmp_path / "source") for path in (tmp_path / "source/megaplato").rglob("*.*")}
    shutil.rmtree(tmp_path / "source")
    run(pip, "install", "--quiet", "--no-compile", "--constraint", ROOT / "constraints.txt", *tmp_path.glob("*.whl"))
    (packages,) = tmp_path.glob("environment/lib/*/site-packages")
    assert not [module for module in modules if not (packages / module).exists()]

    run(megaplato, "train", "+experiment=quickstart", "train.steps=20", "valid.samples=50")
    assert run(megaplato, "chat", "runs/quickstart", input="Hi!\nHow are you?\n").count("\n") == 2
    assert (tmp_path / "runs/quickstart/curves.png").exists()
    assert "perplexity" in run(megaplato, "evaluate", "runs/quickstart", "data/quickstart", "--limit", "2")
