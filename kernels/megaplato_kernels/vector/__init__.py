"""The CPU's kernels: short C files, which gcc builds for the machine's vector instructions at first use.

As with Triton on a GPU, a kernel does in one pass over memory what takes torch's operators several. Each file takes a
second or two to compile, and is then cached. Where that fails, `kernels` returns None, and callers use PyTorch.

    numbers.h    float32 or bf16 as `number`, exp, and dropout's hash
    attention.c  attention over packed samples
    pointwise.c  the operations between a block's matmuls
    bow.c        the softmax over the vocabulary, for every loss
    adam.c       a fused AdamW step

Inference has matmul.c, which streams a layer's weights, and cached_attention.c. Both use the tiles of dots.h.

Their threads are torch's own, since both use GNU's OpenMP library. clang would bring a second one, and is refused.
"""

import ctypes
import hashlib
import logging
import os
import platform
import re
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
# The flags for each of torch's CPU capabilities. With -march=native, different machines could not share a home folder.
_INSTRUCTIONS = {"AVX512": ["-march=skylake-avx512", "-mprefer-vector-width=512"], "AVX2": ["-march=haswell"]}
_NUMBERS = {torch.float32: [], torch.bfloat16: ["-DBF16"]}
_SCALARS: dict[str, Callable[[Any], Any]] = {"count": ctypes.c_int64, "float": ctypes.c_float}
_causes: list[str] = []  # why each failed build has failed


class Kernels:
    """Exposes the functions of one C file as attributes. Their declarations decide how arguments are passed.

    A tensor is passed as the address of its first element, and None as NULL. Its type is checked, but not its strides.
    """

    def __init__(self, source: Path, dtype: torch.dtype) -> None:
        self._source = source.read_text()
        self._library = ctypes.CDLL(str(_built(source, _NUMBERS[dtype])))
        self._elements = {"number": dtype, "float": torch.float32, "count": torch.int64, "int64_t": torch.int64}

    def __getattr__(self, name: str) -> Callable[..., None]:
        function = getattr(self._library, name)
        (declaration,) = re.findall(rf"void {name}\((.*?)\)", self._source, re.DOTALL)
        converters = [self._converter(name, parameter.strip()) for parameter in declaration.split(",")]

        def call(*arguments: Any) -> None:
            function(*[convert(each) for convert, each in zip(converters, arguments, strict=True)])

        setattr(self, name, call)
        return call

    def _converter(self, function: str, parameter: str) -> Callable[[Any], Any]:
        kind = parameter.removeprefix("const ").split()[0]
        if "*" not in parameter:
            return _SCALARS.get(kind, lambda structure: structure)
        dtype = self._elements.get(kind)

        def address(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if dtype and value.dtype != dtype:
                raise TypeError(f"the kernel {function} takes {dtype} as `{parameter}`, not {value.dtype}")
            return ctypes.c_void_p(value.data_ptr())

        return address


@cache
def kernels(name: str, dtype: torch.dtype) -> Kernels | None:
    """Returns the functions of NAME.c for `dtype`, or None if that dtype has none or they cannot be built here."""
    if dtype not in _NUMBERS:
        return None
    try:
        return Kernels(Path(__file__).with_name(f"{name}.c"), dtype)
    except subprocess.CalledProcessError as error:
        reason = next((line for line in error.stderr.splitlines() if "error" in line), f"status {error.returncode}")
        _warn_once(f"the compiler failed ({reason})")
    except OSError as error:
        _warn_once(f"they need gcc, and a cache folder to write to ({error})")
    return None


def _warn_once(cause: str) -> None:
    _causes.append(cause)
    if len(_causes) == 1:
        log.warning("Some CPU kernels are off, because %s. Using PyTorch's own operators, which is slower.", cause)


def _built(source: Path, definitions: list[str]) -> Path:
    """Returns the path of the compiled library, and builds it if it is not cached.

    Its name has a hash of its sources and flags, and one of its content, since loading a damaged library would crash.
    """
    flags = [*_FLAGS, *_INSTRUCTIONS.get(torch.backends.cpu.get_cpu_capability(), []), *definitions]
    texts = [file.read_text() for file in (source, *sorted(source.parent.glob("*.h")))]
    name = f"{source.stem}-{_hash(repr((texts, flags, platform.machine(), platform.system())).encode())}"
    folder = user_cache_path("megaplato") / "kernels"
    for library in folder.glob(f"{name}-*.so"):
        if library.stem == f"{name}-{_hash(library.read_bytes())}":
            return library
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:  # several ranks may be building it at once
        built = Path(scratch, "library.so")
        command = [*shlex.split(os.environ.get("CC") or "gcc"), *flags, str(source), "-o", str(built), "-lm"]
        subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
        return built.replace(folder / f"{name}-{_hash(built.read_bytes())}.so")


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
