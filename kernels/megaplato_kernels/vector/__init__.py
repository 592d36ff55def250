"""The CPU's kernels: short C files, which the machine's compiler builds for its vector instructions at first use.

As with Triton on a GPU, a kernel does in one pass over memory what takes torch's operators several. Each file takes a
second or two to compile, and is then cached. Where that fails, `kernels` returns None, and callers use PyTorch.

    numbers.h    float32 or bf16 as `number`, exp, and dropout's hash
    attention.c  attention over packed samples
    pointwise.c  what lies between a block's matrix products
    bow.c        the softmax over the vocabulary, for every loss
    adam.c       a whole update of the weights

Inference has product.c, which streams a layer's weights, and cached_attention.c. Both multiply by the tiles of dots.h.

Their OpenMP threads are torch's own, since a process loads that library only once.
"""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from platformdirs import user_cache_path
from torch import Tensor

log = logging.getLogger(__name__)

_FLAGS = ["-O3", "-shared", "-fPIC", "-fopenmp", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast"]
# By torch's name for the CPU's kind. With -march=native, unlike machines could not share a home folder.
_INSTRUCTIONS = {"AVX512": ["-march=skylake-avx512", "-mprefer-vector-width=512"], "AVX2": ["-march=haswell"]}
_NUMBERS = {torch.float32: [], torch.bfloat16: ["-DBF16"]}
_causes: list[str] = []  # of the builds that have failed


class Kernels:
    """Each attribute calls the C function of that name.

    A tensor is passed as the address of its first element, None as NULL, an int as int64_t and a float as float.
    Nothing checks the tensors' types or strides, so the caller must.
    """

    def __init__(self, library: Path) -> None:
        self._library = ctypes.CDLL(str(library))

    def __getattr__(self, name: str) -> Callable[..., None]:
        function = getattr(self._library, name)
        setattr(self, name, lambda *arguments: function(*map(_for_c, arguments)))
        return getattr(self, name)


def _for_c(value: Any) -> Any:
    if isinstance(value, Tensor):
        return ctypes.c_void_p(value.data_ptr())
    if isinstance(value, int):
        return ctypes.c_int64(value)
    return ctypes.c_float(value) if isinstance(value, float) else value


@cache
def kernels(name: str, dtype: torch.dtype) -> Kernels | None:
    """The functions of NAME.c, for tensors of `dtype`. None if that type has none, or they cannot be built here."""
    if dtype not in _NUMBERS:
        return None
    try:
        return Kernels(_built(Path(__file__).with_name(f"{name}.c"), _NUMBERS[dtype]))
    except subprocess.CalledProcessError as error:
        reason = next((line for line in error.stderr.splitlines() if "error" in line), f"status {error.returncode}")
        _warn_once(f"the C compiler failed, or has no OpenMP ({reason})")
    except OSError as error:
        _warn_once(f"they need a C compiler, and a cache folder to write to ({error})")
    return None


def _warn_once(cause: str) -> None:
    _causes.append(cause)
    if len(_causes) == 1:
        log.warning("The CPU's kernels are off, because %s. Using PyTorch's own operators, which is slower.", cause)


def _built(source: Path, definitions: list[str]) -> Path:
    flags = [*_FLAGS, *_INSTRUCTIONS.get(torch.backends.cpu.get_cpu_capability(), []), *definitions]
    texts = [file.read_text() for file in (source, *sorted(source.parent.glob("*.h")))]
    recipe = texts, flags, platform.machine(), platform.system()
    folder = user_cache_path("megaplato") / "kernels"
    library = folder / f"{source.stem}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:16]}.so"
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:  # several ranks may be building it at once
            built = Path(scratch, library.name)
            command = [*shlex.split(os.environ.get("CC") or "cc"), *flags, str(source), "-o", str(built), "-lm"]
            subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
            built.replace(library)
    return library
