"""Turns pydantic's validation errors into sentences for users."""

import re
from collections.abc import Iterator

from pydantic import ValidationError

_BOUNDS = {"ge": "at least", "le": "at most", "gt": "above", "lt": "below"}


def describe_invalid(error: ValidationError, prefix: str = "") -> Iterator[str]:
    """Yields a sentence for each invalid value, such as "top_k is 0, and must be at least 1."

    `prefix` goes before the name of each field.
    """
    for each in error.errors():
        key = prefix + ".".join(map(str, each["loc"]))
        requirement = re.sub(r"^\w+ should ", "must ", each["msg"])
        for name, bound in each.get("ctx", {}).items():
            if name in _BOUNDS:
                requirement = f"must be {_BOUNDS[name]} {bound:,.12g}"
        yield f"{key} is {each['input']!r:.80}, and {requirement}."
