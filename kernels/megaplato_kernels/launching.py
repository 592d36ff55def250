"""The one place where Triton kernels are launched.

Triton is absent from CPU installs, so it is imported only here, on first use. A rehearsal replaces `launch`, and so
counts the kernels of a GPU run on any machine.
"""

from functools import cache
from importlib import import_module
from typing import Any


@cache
def kernel_named(name: str) -> Any:
    """Imports a kernel by name. For example, "bow.forward" is the function `forward` in bow/triton_kernels.py."""
    package, function = name.split(".")
    return getattr(import_module(f".{package}.triton_kernels", __package__), function)


def launch(name: str, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    kernel_named(name)[grid](*arguments, **constants)


def tiles(count: int, tile: int) -> int:
    """Returns how many tiles of size `tile` cover `count` elements."""
    return -(-count // tile)
