"""The values of a record, as exporters and spreadsheets write them. A wrong one raises ValueError."""

import ast
import json
import math
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from megaplato.data.message import MAX_ROLE

_SEPARATOR = re.compile(r"\[SEP\]|__eou__(?:\s*__eot__)?")
_LIST = re.compile(r"""(?s)\[(\s*["'].*["']\s*)?\]""")
_WHOLE = re.compile(r"(-?\d+)[.,]0{1,2}")
_ROUNDED = re.compile(r"\d([.,]\d+)?[eE]\+\d\d")
_NOTHING = {"", "na", "n/a", "#n/a", "<na>", "nan", "none", "null", "nil", "\\n", "-"}
_FLAGS = dict.fromkeys(("true", "1", "yes", "y", "t"), True) | dict.fromkeys(("false", "0", "no", "n", "f"), False)


@lru_cache(1024)
def plain(column: str) -> str:
    """A column's name, whatever its case, spacing and punctuation."""
    return re.sub(r"[\W_]", "", column.lower())


def shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)[:60]


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_text(key: str, value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{key} must be a string, not {shown(value)}")
    return value


def as_name(key: str, value: Any) -> str | None:
    """12, 12.0 and "12" are one name: exporters turn a column of numbers with gaps into floats."""
    if isinstance(value, str):
        return value or None
    if is_missing(value):
        return None
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    if isinstance(value, bool | float | list | dict | bytes):
        raise ValueError(f"{key} must be a string or a whole number, not {shown(value)}")
    return str(value)


def required_name(key: str, value: Any) -> str:
    if (name := as_name(key, value)) is None:
        raise ValueError(f"{key} is missing or empty")
    return name


def unspoilt(key: str, value: Any) -> Any:
    """A table's id as it was before a spreadsheet took it for a number."""
    if not isinstance(value, str):
        return value
    if _ROUNDED.fullmatch(value := value.strip()):
        raise ValueError(f"a spreadsheet has rounded the {key} to {value}. Export the column again, as text")
    return whole[1] if (whole := _WHOLE.fullmatch(value)) else value


def says_nothing(value: Any) -> bool:
    """Never ask this of a text: someone may well have written NA."""
    return is_missing(value) or (isinstance(value, str) and value.strip().lower() in _NOTHING)


def same_value(value: Any, wanted: str) -> bool:
    found, wanted = (_WHOLE.sub(r"\1", str(each).strip().lower()) for each in (value, wanted))
    return found == wanted or _FLAGS.get(found, found) == _FLAGS.get(wanted, wanted)


def as_flag(key: str, value: Any) -> bool:
    if says_nothing(value):
        return True
    if not (same_value(value, "true") or same_value(value, "false")):
        raise ValueError(f"{key} must be true or false, or 1 or 0, not {shown(value)}")
    return same_value(value, "true")


def as_role(key: str, value: Any) -> int | None:
    if says_nothing(value):
        return None
    digits = _WHOLE.sub(r"\1", str(value).strip())
    if not (digits.isdecimal() and len(digits) < 9 and int(digits) <= MAX_ROLE):
        raise ValueError(f"{key} must be a whole number from 0 to {MAX_ROLE}, not {shown(value)}")
    return int(digits)


def as_list(key: str, value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise ValueError(f"{key} must be a list, not {shown(value)}")
    return value


def as_object(key: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{key} must be an object, not {shown(value)}")
    return value


def as_cell_text(key: str, value: Any) -> str:
    """A message that reads 42 may have been exported as a number, and an empty one as null."""
    if is_missing(value):
        return ""
    return str(value) if isinstance(value, int | float) else as_text(key, value)


def as_sentences(key: str, value: Any) -> list[str]:
    """A list; or a cell that holds one, as JSON or Python writes it, or with [SEP] or __eou__ between its items."""
    if isinstance(value, str) and _LIST.fullmatch(value.strip()):
        value = _parsed(value.strip())
    if isinstance(value, list):
        return [as_cell_text(key, item).strip() for item in value]
    *sentences, last = (piece.strip() for piece in _SEPARATOR.split(as_cell_text(key, value)))
    return [*sentences, last] if last or not sentences else sentences


def _parsed(cell: str) -> Any:
    for parse in json.loads, ast.literal_eval:
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            return parse(cell)
    return cell


def as_knowledge(value: Any) -> tuple[str, ...]:
    return tuple(filter(None, as_sentences("knowledge", value)))
