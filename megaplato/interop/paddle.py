"""Reads one tensor file of a Paddle checkpoint, without Paddle.

The file has three parts: a fixed header, a protobuf message with the tensor's type and dimensions, and the values.
"""

import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from megaplato.errors import UserError

# A version, the number of offset tables, a second version, and the length of the protobuf that describes the tensor.
_HEADER = struct.Struct("<IQIi")
# The message is a run of (tag, value) pairs of varints: one for the type, and one for each dimension.
_TYPE_TAG = 0x08
_DIMENSION_TAG = 0x10
_TYPES = {4: "<f2", 5: "<f4"}  # Paddle's codes for float16 and float32


def read_tensor(path: Path) -> torch.Tensor:
    """Returns the tensor in `path`, with its stored shape and type. A missing or damaged file is a UserError."""
    try:
        with path.open("rb") as file:
            *zeros, length = _HEADER.unpack(file.read(_HEADER.size))
            if any(zeros):
                raise ValueError("its header is not a parameter's")
            numbers = [*_varints(file.read(length))]
            fields = [*zip(numbers[::2], numbers[1::2], strict=True)]
            values = np.fromfile(file, _TYPES[dict(fields)[_TYPE_TAG]])
        return torch.from_numpy(values.reshape([value for tag, value in fields if tag == _DIMENSION_TAG]))
    except FileNotFoundError:
        raise UserError(f"The checkpoint has no tensor {path.name}: {path} does not exist.") from None
    except (struct.error, ValueError, KeyError) as error:
        raise UserError(f"{path} is not a whole float32 or float16 Paddle tensor ({error}).") from None


def _varints(data: bytes) -> Iterator[int]:
    """Yields protobuf's varints: 7 bits a byte, lowest first, with the top bit set on all but the last byte."""
    value = 0
    shift = 0
    for byte in data:
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            yield value
            value = 0
            shift = 0
