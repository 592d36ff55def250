"""Makes surrogates: random values that replace the PII that a conversation repeats.

If both places held the same mask, a model would learn to answer a real address with "[email]". A random value of the
same shape can be predicted only by copying it, so that is what the model learns.
"""

import random
import re
import string

from megaplato.ingest.privacy.pii import to_ascii, value_of

_SYMBOLS = "!#$%&*+?@^"
_TOP_DOMAIN = re.compile(r"\.[A-Za-z]+$")


def surrogate(kind: str, written: str, seed: str) -> str:
    """Replaces each letter and digit of the PII's secret part by a random one. Spacing and case stay.

    One seed gives one value, however it is spaced. Nothing of the real value may go into the seed, or a guess at that
    value could be checked against its surrogate.
    """
    characters = list(to_ascii(written))
    indices = [index for index, each in enumerate(characters) if each.isalnum()]
    if kind == "email":
        indices = [index for index in indices if index < len(_TOP_DOMAIN.sub("", written))]
    elif kind == "password":
        indices = sorted(indices + [index for index, each in enumerate(characters) if each in _SYMBOLS])
    else:
        indices = indices[-len(value_of(kind, written)) :]
    rng = random.Random(seed)
    for index in reversed(indices):
        alphabet = _alphabet_of(characters[index])
        characters[index] = alphabet[int(rng.random() * len(alphabet))]  # only `random()` is stable across Pythons
    return "".join(characters)


def _alphabet_of(character: str) -> str:
    if character.isdigit():
        return string.digits
    if character.isalpha():
        return string.ascii_uppercase if character.isupper() else string.ascii_lowercase
    return _SYMBOLS
