"""Building the CPU's kernels, its update of the weights, and their rounding."""

from pathlib import Path

import pytest
import torch
from kernel_devices import using_threads

from jobs import assert_close
from megaplato.engine import optimizer
from megaplato_kernels import vector
from megaplato_kernels.dropout import DropoutMask
from megaplato_kernels.pointwise import pointwise_kernels
from megaplato_kernels.rounding import dithered_bf16

build = vector.kernels.__wrapped__  # without the process's own cache


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_file_builds(dtype):
    """Or the other tests would pass on PyTorch's operators."""
    names = [path.stem for path in Path(vector.__file__).parent.glob("*.c")]
    assert len(names) >= 4 and all(vector.kernels(name, dtype) for name in names)


@pytest.mark.parametrize(("compiler", "cause"), [("no-such-compiler", "need gcc"), ("gcc -fno-such", "-fno-such")])
def test_a_failed_build_is_told_once_and_leaves_nothing(monkeypatch, tmp_path, compiler, cause):
    warnings = []
    monkeypatch.setattr(vector, "user_cache_path", lambda _: tmp_path)
    monkeypatch.setattr(vector, "_causes", [])
    monkeypatch.setattr(vector.log, "warning", lambda text, value: warnings.append(text % value))
    with monkeypatch.context() as without:
        without.setenv("CC", compiler)
        assert build("adam", torch.float32) is None and build("bow", torch.float32) is None
    assert len(warnings) == 1 and cause in warnings[0] and not any((tmp_path / "kernels").iterdir())
    assert build("adam", torch.float32)
    monkeypatch.setenv("CC", compiler)
    assert build("adam", torch.float32)  # from the cache


@pytest.mark.parametrize("kept", [0, 5000])
def test_a_damaged_library_is_built_again(monkeypatch, tmp_path, kept):
    monkeypatch.setattr(vector, "user_cache_path", lambda _: tmp_path)
    source = Path(vector.__file__).with_name("adam.c")
    library = vector._built(source, [])
    whole = library.read_bytes()
    library.write_bytes(whole[:kept])
    assert vector._built(source, []).read_bytes() == whole


def test_a_tensor_of_another_type_is_refused():
    x = torch.ones(2, 8)
    with pytest.raises(TypeError, match=r"takes torch\.float32 as `const number \*x`, not torch\.bfloat16"):
        pointwise_kernels("cpu", torch.float32).add(x, x.bfloat16(), DropoutMask())


def without_kernels(monkeypatch, rank):
    monkeypatch.setattr(vector, "_NUMBERS", {})


def test_a_run_without_kernels_equals_one_with_them(new_run, single):
    assert_close(new_run().train(patch=without_kernels), single)


@pytest.mark.parallel
@pytest.mark.parametrize("layout", ["parallel.tp=2", "parallel.pp=2", "train.recompute=true"])
def test_the_plain_block_takes_any_layout(new_run, single, layout):
    assert_close(new_run().train(layout, ranks=4, patch=without_kernels), single)


def without_kernels_on_rank_1(monkeypatch, rank):
    if rank == 1:
        without_kernels(monkeypatch, rank)


@pytest.mark.parallel
def test_a_tensor_group_works_though_one_rank_has_no_compiler(new_run, single):
    assert_close(new_run().train("parallel.tp=2", ranks=2, patch=without_kernels_on_rank_1), single)


@pytest.mark.parametrize("has_kernel", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_update_equals_adamw(dtype, has_kernel):
    kernel = optimizer.kernels("adam", dtype) if has_kernel else None
    torch.manual_seed(0)
    start = torch.randn(40_001)
    ours, theirs = (torch.nn.Parameter(start.clone()) for _ in range(2))
    adam, reference = (torch.optim.AdamW([each], lr=0.01, weight_decay=0.3, eps=1e-3) for each in (ours, theirs))
    adam.state[ours] = {"step": torch.zeros(()), "exp_avg": 0 * start, "exp_avg_sq": 0 * start}
    working = torch.empty_like(start, dtype=dtype)
    for factor in 0.5, 1.0, 0.01:
        ours.grad = torch.randn_like(start)
        theirs.grad = factor * ours.grad
        with using_threads(3):
            optimizer.update_on_cpu(adam, kernel, 0, ours, factor, working)
        reference.step()
    torch.testing.assert_close([ours, adam.state[ours]], [theirs, reference.state[theirs]], rtol=1e-6, atol=1e-6)
    assert torch.equal(working, dithered_bf16(ours) if dtype == torch.bfloat16 else ours)


@pytest.mark.parametrize("size", [1e-5, 1e-4])
def test_rounding_keeps_a_change_that_is_smaller_than_the_spacing(size):
    start, change = torch.randn(2, 10**6, generator=torch.Generator().manual_seed(0))
    start, change = (0.2 * start).bfloat16().float(), size * change
    assert torch.equal(dithered_bf16(start).float(), start)
    moved = start + change
    rounded = dithered_bf16(moved).float()
    assert ((rounded - moved).abs() <= moved.abs() / 128).all()
    kept, by_nearest = ((each - start) @ change / (change @ change) for each in (rounded, moved.bfloat16().float()))
    assert kept == pytest.approx(1, abs=0.05) and by_nearest < 0.3
