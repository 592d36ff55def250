"""Keeps cuDNN's attention out of decoding.

On sm_90 and sm_100 torch prefers it, and it makes a plan for each new shape. In decoding, every step has a new shape.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def without_cudnn_attention(device: torch.device) -> Iterator[None]:
    """For one pass. torch has one switch for the process, so it is put back afterwards, and no other is touched.

    Only a thread that found it on puts it back. `sdpa_kernel` could leave it off for good when two threads overlap.
    """
    if device.type != "cuda" or not torch.backends.cuda.cudnn_sdp_enabled():
        yield
        return
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(True)
