"""apex needs a GPU, so a stand-in takes its place: the same arithmetic, with its arguments and its layout of state."""

import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F

from jobs import assert_close
from megaplato.engine import apex, hardware
from megaplato.engine.signals import STOPPED
from probes import all_of, stop_after_step_4


class FusedAdam(torch.optim.Optimizer):
    """The step count is in the group, and it counts the steps of an emptied group too, as some versions do."""

    def __init__(self, params, lr, eps=1e-8, adam_w_mode=False, weight_decay=0.0):
        assert adam_w_mode
        super().__init__(params, {"lr": lr, "betas": (0.9, 0.999), "eps": eps, "weight_decay": weight_decay})

    def zero_grad(self):
        super().zero_grad()

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["step"], (first, second) = group.get("step", 0) + 1, group["betas"]
            for parameter in group["params"]:
                state = self.state[parameter]
                if not state:
                    state.update(exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
                assert state.keys() == {"exp_avg", "exp_avg_sq"} and isinstance(group["step"], int)
                mean = state["exp_avg"].lerp_(parameter.grad, 1 - first) / (1 - first ** group["step"])
                square = state["exp_avg_sq"].lerp_(parameter.grad**2, 1 - second) / (1 - second ** group["step"])
                parameter -= group["lr"] * (mean / (square.sqrt() + group["eps"]) + group["weight_decay"] * parameter)


def layer_norm(x, weight, bias, shape, eps):
    assert len(x)
    return F.layer_norm(x, shape, weight, bias, eps)


def install(monkeypatch, rank=0, layer_norm=layer_norm):
    from deepspeed.runtime.zero.utils import ZERO_SUPPORTED_OPTIMIZERS

    modules = SimpleNamespace(FusedAdam=FusedAdam, fused_layer_norm_affine=layer_norm)
    for name in "amp_C", "fused_layer_norm_cuda", "apex.optimizers", "apex.normalization.fused_layer_norm":
        monkeypatch.setitem(sys.modules, name, modules)
    ZERO_SUPPORTED_OPTIMIZERS.append(FusedAdam)  # as DeepSpeed does on finding the real one
    monkeypatch.setattr(hardware, "APEX_DEVICE", "cpu")


@pytest.mark.parametrize("apex_first", [True, False])
def test_a_run_moves_between_apex_and_torch(new_run, single, apex_first):
    run = new_run()
    job = run.start(patch=partial(all_of, [stop_after_step_4] + [install] * apex_first))
    assert job.wait() == [STOPPED], job.output
    run.train(patch=None if apex_first else install)
    assert ["Using apex's" in output for output in (job.output, run.output)] == [apex_first, not apex_first]
    assert_close(run, single)


def test_apex_is_checked_before_it_is_used(monkeypatch):
    check = partial(apex.check_apex, torch.device("cpu"), torch.float32)
    monkeypatch.setitem(sys.modules, "amp_C", None)
    assert "cannot be imported" in check()
    install(monkeypatch, layer_norm=lambda *given: 2 * layer_norm(*given))
    assert "differ from the reference" in check()
    install(monkeypatch)
    assert check() is None and not len(apex.import_apex().layer_norm(torch.empty(0, 2), [2], *torch.ones(2, 2), 1e-5))
