"""Makes surrogates: random values that replace the PII that a conversation repeats.

If both places held the same mask, a model would learn to answer a real address with "[email]". A random value of the
same shape can be predicted only by copying it, so that is what the model learns.
"""

import random
import re
import string

from megaplato.ingest.privacy.details import in_ascii, value_of

_SIGNS = "!#$%&*+?@^"
_TOP_DOMAIN = re.compile(r"\.[A-Za-z]+$")


def stand_in(kind: str, written: str, seed: str) -> str:
    """Replaces each letter and digit of the PII's secret part by a random one. Spacing and case stay.

    One seed gives one value, however it is spaced. Nothing of the real value may go into the seed, or a guess at that
    value could be checked against its surrogate.
    """
    characters = list(in_ascii(written))
    places = [place for place, each in enumerate(characters) if each.isalnum()]
    if kind == "email":
        places = [place for place in places if place < len(_TOP_DOMAIN.sub("", written))]
    elif kind == "password":
        places = sorted(places + [place for place, each in enumerate(characters) if each in _SIGNS])
    else:
        places = places[-len(value_of(kind, written)) :]
    draw = random.Random(seed)
    for place in reversed(places):
        alphabet = _alphabet_of(characters[place])
        characters[place] = alphabet[int(draw.random() * len(alphabet))]  # only `random()` is stable across Pythons
    return "".join(characters)


def _alphabet_of(character: str) -> str:
    if character.isdigit():
        return string.digits
    if character.isalpha():
        return string.ascii_uppercase if character.isupper() else string.ascii_lowercase
    return _SIGNS
