"""Measures how fast this rank computes, so that slow ranks can be found by comparison.

Every rank's step takes the same time, since each waits for the slowest. So only the forward pass of the layers is
timed, in a step's first micro-batch. ZeRO's gathers and a pipeline's sends lie outside the layers, and the stopwatch is
paused for the sums of tensor parallelism. The model's last layer is left out, because it computes only some tokens.
"""

from collections.abc import Iterable
from typing import Any

from torch import nn

from megaplato.parallel.stopwatch import Stopwatch


class ForwardTimer:
    """Times the forward pass of some layers, by hooks."""

    def __init__(self, layers: Iterable[nn.Module], stopwatch: Stopwatch) -> None:
        """Registers the hooks. Call it after DeepSpeed's set-up, so that they run inside its gather and release."""
        self._stopwatch = stopwatch
        self._layers_left = self._outputs = 0
        self._layers = list(layers)
        self._hooks = [layer.register_forward_pre_hook(self._start) for layer in self._layers]
        self._hooks += [layer.register_forward_hook(self._stop, prepend=True) for layer in self._layers]

    def begin_step(self) -> None:
        self._layers_left, self._outputs = len(self._layers), 0

    def _start(self, *_: Any) -> None:
        if self._layers_left:
            self._stopwatch.toggle()

    def _stop(self, _layer: nn.Module, _inputs: Any, output: Any) -> None:
        if self._layers_left:
            self._stopwatch.toggle()
            self._layers_left -= 1
            self._outputs += (output[0] if isinstance(output, tuple) else output).numel()

    def end_step(self) -> float:
        """Returns the timed layers' seconds for each element of their output, or 0 if they had no output."""
        self._layers_left, seconds = 0, self._stopwatch.read()
        return seconds / self._outputs if self._outputs else 0

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
