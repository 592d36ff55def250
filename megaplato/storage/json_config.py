"""Reads another project's JSON config. People edit these by hand, so every value is checked as it is read."""

import json
from copy import copy
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, StrictBool, TypeAdapter, ValidationError

from megaplato.errors import UserError
from megaplato.validation import describe_invalid

# Far beyond any real model. They stop a typo from overflowing a shape or filling the memory.
_LARGEST_SIZE = 2**24
_MOST_LAYERS = 4096


class JsonConfig:
    """A file that holds one JSON object. A missing or bad value raises a UserError with the file and the key."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            values = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path} is not valid JSON ({error}). Correct it, or download it again.") from None
        if not isinstance(values, dict):
            raise UserError(f"{path} is not a config: it must hold a JSON object, in braces.")
        self._values: dict[str, Any] = values

    def get(self, key: str, default: Any = None) -> Any:
        """Returns the value at `key`, unchecked."""
        return self._values.get(key, default)

    def items(self) -> list[tuple[str, Any]]:
        """Returns all keys and their values, unchecked."""
        return list(self._values.items())

    def required(self, key: str) -> Any:
        """Returns the value at `key`, unchecked, and raises if the key is absent."""
        if key not in self._values:
            raise UserError(f"{self.path} has no {key}, which this model needs. Is it the model's own config?")
        return self._values[key]

    def checked(self, key: str, kind: Any, default: Any = None) -> Any:
        """Returns the value at `key`, which pydantic validates as the type `kind`. Without a default it is required."""
        value = self.required(key) if default is None else self.get(key, default)
        try:
            return TypeAdapter(dict[str, kind]).validate_python({key: value})[key]
        except ValidationError as error:
            raise UserError(f"In {self.path}, {next(describe_invalid(error))}") from None

    def flag(self, key: str, default: bool) -> bool:
        return self.checked(key, StrictBool, default)

    def section(self, key: str) -> Self:
        """Returns the nested object at `key`, which is empty if the key is absent or null."""
        section = copy(self)
        section._values = self.checked(key, dict) if self.get(key) else {}
        return section

    def number(self, key: str, default: float | None = None) -> float:
        return self.checked(key, float, default)

    def size(self, key: str, least: int = 1, most: int = _LARGEST_SIZE) -> int:
        """Returns an integer from `least` to `most`. The file may write it as 24, 24.0 or "24"."""
        return self.checked(key, Annotated[int, Field(ge=least, le=most)])

    def optional_size(self, key: str) -> int | None:
        """Returns a positive integer, or None if the key is absent, null or 0."""
        return self.size(key) if self.get(key) else None

    def layers(self, key: str) -> int:
        """Returns the number of Transformer layers."""
        return self.size(key, most=_MOST_LAYERS)

    def heads(self, key: str, hidden_key: str) -> int:
        """Returns the number of attention heads, which must divide the hidden size."""
        heads = self.size(key)
        if self.size(hidden_key) % heads:
            raise UserError(f"In {self.path}, {key} must divide {hidden_key}.")
        return heads
