"""The conditions of --target-if and --drop-if, such as rating!=down or score>=4."""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Self

from megaplato.errors import UserError
from megaplato.ingest.values import is_missing, plain, same_value, says_nothing, shown

_ORDERINGS: dict[str, Callable[[Decimal, Decimal], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_SIGN = r"!=|[<>=]=|[<>=]"
# Punctuation in a column's name is ignored, so marks that may be meant as part of the comparison must not get into it.
_CONDITION = re.compile(rf"(?s)([^!<>=~^*¬！＜＞＝≠≤≥]+)({_SIGN})(.*)")
_QUOTED = re.compile(r"""(?s)(["'])((?:(?!\1).)*)\1""")
_SECOND_SIGN = re.compile(rf"^[!~=]|^[<>][^>]*$|(?:[,;|]|&&| & | (?i:and|or) )[\w ]+(?:{_SIGN})")
# 1,000 may be one or a thousand, so it is no number here.
_NUMBER = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+|[0-9]+,(?![0-9]{3}$)[0-9]+)(?:[eE][-+]?[0-9]{1,3})?")


@dataclass(frozen=True)
class Condition:
    """A comparison of a record's column or key with a value."""

    column: str
    sign: str  # =, != or one of _ORDERINGS
    value: str

    @classmethod
    def parse(cls, text: str, option: str = "--target-if") -> Self:
        """Refuses whatever may have been meant otherwise than it would be read."""
        found = _CONDITION.fullmatch(text)
        if not found or not plain(found[1]):
            raise UserError(
                f"{option} takes a column, one of = != < <= > >=, and a value, not {text}. Put it in quotes, as in "
                "'score>=4', since a shell takes < and > for itself."
            )
        sign = found[2].replace("==", "=")
        value = found[3].strip()
        if quoted := _QUOTED.fullmatch(value):
            value = quoted[2]
        elif _SECOND_SIGN.search(value) or (sign == "!=" and re.search("[,|*]| or | and ", value)):
            raise UserError(
                f"{option} {text} is not one comparison by = != < <= > or >= with one value. Repeat the option for "
                f'each condition. If the value really is {value}, write it in double quotes: "{value}".'
            )
        if sign in _ORDERINGS and _number(value) is None:
            raise UserError(f"{option} {text}: {sign} compares numbers, such as 4, 0.5 or 1000, not {shown(value)}.")
        return cls(found[1].strip(), sign, value)

    def holds(self, cell: Any) -> bool:
        """Returns whether a cell meets it. An empty cell equals no value, and is neither below nor above one."""
        if self.sign not in _ORDERINGS:
            return self._equals(cell) == (self.sign == "=")
        if says_nothing(cell):
            return False
        if (number := _number(cell)) is None:
            raise ValueError(f"{self.column} is compared with a number, but here it is {shown(cell)}")
        return _ORDERINGS[self.sign](number, Decimal(self.value.replace(",", ".")))

    def _equals(self, cell: Any) -> bool:
        if isinstance(cell, list | dict):
            raise ValueError(f"{self.column} is compared with one value, but here it is {shown(cell)}")
        if same_value(cell, self.value) or (is_missing(cell) and not self.value):
            return True
        return (wanted := _number(self.value)) is not None and _number(cell) == wanted


def _number(value: Any) -> Decimal | None:
    """Reads a number exactly, since a float would round a long id."""
    text = str(value).strip()
    return Decimal(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None
