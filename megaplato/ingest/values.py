"""The values of a record, as exporters and spreadsheets write them.

Each `as_...` function gives a value in the form that a message needs, or raises ValueError, which makes the record
malformed. Its `key` is only what the error calls the value.
"""

import ast
import hashlib
import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from typing import Any, TypeVar

from megaplato.text.message import MAX_ROLE, SPLIT_NAMES

Value = TypeVar("Value")

_SEPARATOR = re.compile(r"\[SEP\]|__eou__")  # between the turns of a context
# A list of strings, lists or objects, as JSON or Python prints it, and one string of such a list.
_LIST = re.compile(r"""(?s)\[(\s*["'{\[].*["'}\]]\s*)?\]""")
_STRING = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")
_BETWEEN_OBJECTS = re.compile(r"}\n \{")  # as NumPy prints them
_ROLES = {"user", "assistant", "human", "gpt", "system", "tool"}
_WHOLE = re.compile(r"(-?\d+)[.,]0{1,2}")  # a whole number that became 12.0 or 12,00
_DECIMAL_COMMA = re.compile(r",(?=\d\d?\Z)")
_ROUNDED = re.compile(r"\d([.,]\d+)?[eE]\+\d\d")  # a long one that became 1.19E+17
_NOTHING = {"", "na", "n/a", "#n/a", "<na>", "nan", "none", "null", "nil", "\\n", "-"}
_FLAGS = dict.fromkeys(("true", "1", "yes", "y", "t"), True) | dict.fromkeys(("false", "0", "no", "n", "f"), False)


@lru_cache(1024)
def plain(column: str) -> str:
    """Returns a column's name, whatever its case, spacing and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", column).lower())


def shown(value: Any) -> str:
    """Returns the beginning of a value, for an error message."""
    return json.dumps(value, ensure_ascii=False, default=str)[:60]


def fingerprint(opening: Iterable[object]) -> str:
    """Names a chat that has no id, by its first 20 items. A later export of the same chat gets the same name."""
    return hashlib.blake2b("".join(map(ascii, islice(opening, 20))).encode(), digest_size=4).hexdigest()


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _of_type(type_: type[Value], name: str, key: str, value: Any) -> Value:
    if not isinstance(value, type_):
        raise ValueError(f"{key} must be {name}, not {shown(value)}")
    return value


as_text: Callable[[str, Any], str] = partial(_of_type, str, "a string")
as_list: Callable[[str, Any], list[Any]] = partial(_of_type, list, "a list")
as_object: Callable[[str, Any], dict[str, Any]] = partial(_of_type, dict, "an object")


def as_name(key: str, value: Any) -> str | None:
    """Returns an id or a name, or None. 12.0 is the same as 12, since exporters turn numbers with gaps into floats."""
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


def restored_id(key: str, value: Any) -> Any:
    """Returns a table's id as it was before a spreadsheet took it for a number."""
    if not isinstance(value, str):
        return value
    value = value.strip()
    if value.isascii() and "." not in value and "," not in value and "+" not in value:  # as most are
        return value
    if _ROUNDED.fullmatch(value):
        raise ValueError(f"a spreadsheet has rounded the {key} to {value}. Export the column again, as text")
    if value.isdecimal():  # typed in full width
        value = unicodedata.normalize("NFKC", value)
    return _without_zero_fraction(value)


def _without_zero_fraction(text: str) -> str:
    """Turns 12.0 and 12,00 into 12. Any other text stays as it is."""
    return whole[1] if (whole := _WHOLE.fullmatch(text)) else text


def says_nothing(value: Any) -> bool:
    """Returns whether a cell is empty, or has a word for that, such as NA. A message's text may really be NA."""
    return is_missing(value) or (isinstance(value, str) and value.strip().lower() in _NOTHING)


def same_value(value: Any, wanted: str) -> bool:
    """Compares as text, in any case. But 12.0 is the same as 12, and true is the same as 1 and yes."""
    found = _without_zero_fraction(str(value).strip().lower())
    wanted = _without_zero_fraction(wanted.strip().lower())
    return found == wanted or _FLAGS.get(found, found) == _FLAGS.get(wanted, wanted)


def flag_of(value: Any) -> bool | None:
    """Returns true or false, however it is spelt, and None for any other value."""
    return _FLAGS.get(_without_zero_fraction(str(value).strip().lower()))


def as_flag(key: str, value: Any) -> bool:
    """Returns true or false. An empty cell is true."""
    if says_nothing(value):
        return True
    if (flag := flag_of(value)) is None:
        raise ValueError(f"{key} must be true or false, or 1 or 0, not {shown(value)}")
    return flag


def as_role(key: str, value: Any) -> int | None:
    if value is None or says_nothing(value):
        return None
    digits = _without_zero_fraction(str(value).strip())
    if not (digits.isdecimal() and len(digits) < 9 and int(digits) <= MAX_ROLE):
        raise ValueError(f"{key} must be a whole number from 0 to {MAX_ROLE}, not {shown(value)}")
    return int(digits)


def as_cell_text(key: str, value: Any) -> str:
    """Returns a text. One that reads 42 may have been exported as a number, and an empty one as null."""
    if is_missing(value):
        return ""
    return str(value) if isinstance(value, int | float) else as_text(key, value)


def as_message_text(value: Any, left_out: Callable[[], None]) -> str:
    """Returns a text that may come as a list of parts. `left_out` is called for each part that is no text.

    OpenAI's parts are all objects, and each is a paragraph. Telegram's are styled runs among plain strings.
    """
    if not isinstance(value, list):
        return as_cell_text("the text", value)
    texts = []
    for part in value:
        if isinstance(part, dict) and ("text" in part or part.get("type") == "text"):
            part = first_of(part, ("text", "value", "content"))
        if isinstance(part, str):
            texts.append(part)
        else:
            left_out()
    separator = "" if any(isinstance(part, str) for part in value) else "\n"
    return separator.join(texts)


def first_of(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """Returns the value of the first of these keys that has one, or None."""
    for key in keys:  # a generator would take twice as long, and this runs several times for each turn
        if (value := fields.get(key)) is not None:
            return value
    return None


def as_speaker(value: Any) -> str | None:
    """Returns a speaker's name, from a string or an object. Roles such as User and USER get one spelling."""
    if isinstance(value, dict):
        value = first_of(value, ("name", "id", "role", "username", "nickname", "nick", "displayName", "login"))
    name = as_name("the speaker", value)
    if name is None:
        return None
    return plain(name) if plain(name) in _ROLES else name.strip()


@lru_cache(1024)
def folded(name: str) -> str:
    """Returns one form for all spellings of a name that differ in case, in width, or in how an accent is stored."""
    return unicodedata.normalize("NFKC", name).casefold()


def number_of(value: Any) -> float | None:
    """Returns the number that a value is or spells, perhaps with a decimal comma, or None."""
    if value is not None and not isinstance(value, bool):
        with suppress(ValueError, TypeError, OverflowError):
            number = float(_DECIMAL_COMMA.sub(".", value) if isinstance(value, str) else value)
            return number if math.isfinite(number) else None
    return None


def as_number(key: str, value: Any) -> float:
    if (number := number_of(value)) is None:
        raise ValueError(f"{key} must be a number, not {shown(value)}")
    return number


def as_optional_number(key: str, value: Any) -> float | None:
    return None if says_nothing(value) else as_number(key, value)


def as_optional_flag(key: str, value: Any) -> bool | None:
    return None if says_nothing(value) else as_flag(key, value)


def as_split(key: str, value: Any) -> str | None:
    if value is None:
        return None
    if not says_nothing(value) and plain(str(value)) not in SPLIT_NAMES:
        raise ValueError(f"{key} must be train, valid or test, not {shown(value)}")
    return SPLIT_NAMES.get(plain(str(value)))


def as_sentences(key: str, value: Any) -> list[str]:
    """Returns a list's texts. A cell may hold it as JSON or Python prints it, or with separators between its items."""
    value = list_in_cell(value)
    if isinstance(value, list):  # of texts, of exchanges or of chat turns
        items = (each for item in value for each in (item if isinstance(item, list) else [item]))
        return [as_cell_text(key, _content_of(item)).strip() for item in items]
    text = as_cell_text(key, value)
    if "__eot__" in text:  # the Ubuntu corpus, where __eou__ parts the lines of one turn
        return [without_eou(turn) for turn in text.strip().removesuffix("__eot__").split("__eot__")]
    *sentences, last = (piece.strip() for piece in _SEPARATOR.split(text))
    return [*sentences, last] if last or not sentences else sentences


def _content_of(item: Any) -> Any:
    """Returns the text of a chat turn. Anything else is given back as it is."""
    if isinstance(item, dict):
        return first_of(item, ("content", "value", "text")) or item
    return item


def without_eou(text: str) -> str:
    return " ".join(filter(None, map(str.strip, text.split("__eou__"))))


def list_in_cell(value: Any) -> Any:
    """Returns the list that a cell spells as JSON or Python prints it, or else the value itself."""
    return parsed(value) if isinstance(value, str) and _LIST.fullmatch(value.strip()) else value


def object_in_cell(value: Any) -> Any:
    """Returns the object that a cell spells, if it is a turn or holds `messages`. Any other value is left as it is."""
    if isinstance(value, str) and value.startswith("{") and isinstance(listed := list_in_cell(f"[{value}]"), list):
        keys = listed[0].keys() if isinstance(listed[0], dict) else set()
        if len(listed) == 1 and ("messages" in keys or keys >= {"role", "content"} or keys >= {"from", "value"}):
            return listed[0]
    return value


def parsed(value: Any) -> Any:
    """Returns what a string spells as JSON, or as Python or NumPy prints a list or a dict. Else returns the value."""
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        with suppress(ValueError):
            return json.loads(value, strict=False) if isinstance(value, str) else value
        cell = value.strip()
        if cell[:1] + cell[-1:] == "[]" and not _STRING.sub("", cell[1:-1]).strip():  # NumPy prints no commas
            return [ast.literal_eval(string) for string in _STRING.findall(cell)]
        if cell.startswith(("{", "[")):
            return json.loads(json.dumps(ast.literal_eval(_BETWEEN_OBJECTS.sub("}, {", cell))))
    return value


def as_knowledge(value: Any) -> tuple[str, ...]:
    return tuple(filter(None, as_sentences("knowledge", value)))
