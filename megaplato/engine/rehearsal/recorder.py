"""Notes every operator that torch runs on the `meta` device, as the kernel that a GPU would launch for it."""

import math
import sys
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._library import simple_registry
from torch.utils._python_dispatch import TorchDispatchMode  # torch's manual documents it under this name

from megaplato.engine.rehearsal.events import Event, HostWork, Kernel, Matmul, Sync

_LAUNCH_NOTHING = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "set_"}
_DO_NOT_READ_THEIR_TARGET = {"copy_", "fill_", "zero_", "bernoulli_"}
# These read no more of their inputs than they write.
_READ_LITTLE = {"embedding", "index_select", "gather", "nll_loss_forward", "zeros_like", "ones_like", "new_zeros"}
# The calls that these files make are the recording's own: this one, the mocks, and torch's search for a rule.
_RECORDING_FILES = {__file__, str(Path(__file__).with_name("mocks.py")), simple_registry.__file__}


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.events: list[Event] = []
        self.stream = 0  # the current one
        self.names = count(1)  # for streams and marks
        self.live_bytes = 0
        self.peak_bytes = 0
        self._storages: set[int] = set()
        self._calls = 0
        self._is_recording = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Stops torch from wrapping `__torch_dispatch__` in calls of its own, which would be counted."""
        return False

    def restart(self) -> None:
        self.events = []
        self.peak_bytes = self.live_bytes

    def launch(self, name: str, size: int, matmul: Matmul | None = None, attention_flops: int = 0) -> None:
        if size:
            self.events.append(Kernel(name, self.stream, size, matmul, attention_flops, self._calls))

    @contextmanager
    def counting_calls(self) -> Iterator[None]:
        """Counts calls as cProfile does, to Python's functions and to C's, but not those that recording makes."""

        def count_call(frame: Any, event: str, _argument: object) -> None:
            if (
                event in ("call", "c_call")
                and not self._is_recording
                and frame.f_code.co_filename not in _RECORDING_FILES
            ):
                self._calls += 1

        sys.setprofile(count_call)
        try:
            yield
        finally:
            sys.setprofile(None)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._is_recording = True
        try:
            return self._run(operator, args, kwargs or {})
        finally:
            self._is_recording = False

    def _run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if operator.is_view:
            if self.stream:
                self.events.append(HostWork("view"))
            return operator(*args, **kwargs)
        if operator.namespace == "c10d":
            raise NotImplementedError(f"mocks.py has nothing in place of {operator}")
        name = operator.overloadpacket.__name__
        inputs = list(tensors_in([*args, *kwargs.values()]))
        is_on_gpu = any(each.is_meta for each in inputs)
        if name == "_local_scalar_dense" and is_on_gpu:
            self.events.append(Sync(self.stream))
            return 1.0 if inputs[0].is_floating_point() else 0  # a finite norm, and no overflow
        if name == "_fused_adamw_" and is_on_gpu:  # it reads the weights, gradients and moments, and writes three
            self.launch(name, 7 * sum(each.nbytes for each in args[0]))
            return None
        if name == "isinf" and is_on_gpu:  # which torch computes through a copy of its input
            magnitudes = self._run(torch.ops.aten.abs.default, args, {})
            return self._run(torch.ops.aten.eq.Scalar, (magnitudes, math.inf), {})

        result = operator(*args, **kwargs)
        outputs = [each for each in tensors_in([result]) if each.is_meta]
        for output in outputs:
            self._allocate(output)
        if outputs and name not in _LAUNCH_NOTHING:
            written = sum(each.nbytes for each in outputs)
            read = written if name in _READ_LITTLE else sum(each.nbytes for each in inputs)
            if name in _DO_NOT_READ_THEIR_TARGET or "out" in kwargs:
                read -= written
            self.launch(
                name, read + written, _matmul_shape(args[-2], args[-1], result) if name in ("mm", "addmm") else None
            )
        return result

    def _allocate(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if id(storage) not in self._storages:
            self._storages.add(id(storage))
            self.live_bytes += storage.nbytes()
            self.peak_bytes = max(self.peak_bytes, self.live_bytes)
            weakref.finalize(storage, self._free, id(storage), storage.nbytes())

    def _free(self, storage: int, size: int) -> None:
        self._storages.remove(storage)
        self.live_bytes -= size


def _matmul_shape(left: Tensor, right: Tensor, result: Tensor) -> Matmul:
    aligned = all(max(each.stride()) * each.itemsize % 16 == 0 for each in (left, right, result))
    return Matmul(left.size(0), right.size(1), left.size(1), aligned)
