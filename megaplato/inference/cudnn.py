"""Disables cuDNN's attention backend while decoding.

On sm_90 and sm_100 torch prefers that backend. It builds a plan for each new shape, and every decode step has one.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def without_cudnn_attention(device: torch.device) -> Iterator[None]:
    """Disables cuDNN's attention for one forward pass, and leaves torch's other backends as they are.

    The switch is global to the process, so only a thread that found it on turns it back on. `sdpa_kernel` could leave
    it off for good when two threads overlap.
    """
    if device.type != "cuda" or not torch.backends.cuda.cudnn_sdp_enabled():
        yield
        return
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(True)
