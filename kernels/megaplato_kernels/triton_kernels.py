"""Dropout's mask inside a Triton kernel. It is a hash, so the backward pass computes it again and nothing is stored."""

import triton
import triton.language as tl


@triton.jit
def mix(x):
    """Hashes `x` with MurmurHash3's 32-bit finaliser."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def kept(key, rows, columns, rate):
    """Returns whether dropout keeps each element. That depends on the unsigned `key` and its index, not the tiling."""
    bits = mix(mix(mix(key) ^ rows.to(tl.uint32)) + columns.to(tl.uint32) * 0x9E3779B9)
    return (bits >> 8).to(tl.int32) >= tl.cast(rate * 16777216.0, tl.int32)
