import hashlib


def derive_seed(*parts: int | str) -> int:
    """Returns a 63-bit seed that depends on `parts` alone, so that there is no random state to save."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1
