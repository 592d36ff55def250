"""The objective that docs/architecture.md shows, taken from the page itself."""

import re
import sys
from functools import partial
from types import ModuleType

import pytest

from fixtures import ROOT
from megaplato.objectives import OBJECTIVES

(EXAMPLE,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)
SETTINGS = "objective.name=mine", "train.steps=3", "valid.replies=2"


def register(source, monkeypatch, rank):
    module = ModuleType("megaplato.objectives.mine")
    exec(source, vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(OBJECTIVES, "mine", "mine.Mine")


def test_it_trains_and_writes_sample_replies_alike_on_a_pipeline(new_run):
    """Its loss needs `extras`, which the batches of sample replies lack."""
    one = new_run().train(*SETTINGS, patch=partial(register, EXAMPLE))
    two = new_run().train(*SETTINGS, "parallel.pp=2", ranks=2, patch=partial(register, EXAMPLE))
    for ours, theirs in zip(two.metrics(), one.metrics(), strict=True):
        for key in "train/loss", "train/length_loss", "train/grad_norm":
            assert ours[key] == pytest.approx(theirs[key], rel=1e-5)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("= Linear(", "= torch.nn.Linear(", "length.bias must come from a layer of parallel/layers.py"),
        (
            '"error", "samples"]',
            '"error"]',
            "samples is added to the metric sums, so the objective's `sums` must list it",
        ),
    ],
)
def test_a_natural_mistake_is_named(new_run, right, wrong, message):
    job = new_run().start(*SETTINGS, patch=partial(register, EXAMPLE.replace(right, wrong)))
    assert job.wait() == [1] and message in job.output, job.output
