"""Times, which put a thread's messages in order and show where people fell silent."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, date, datetime
from functools import lru_cache
from typing import Any

from dateutil import parser

from megaplato.errors import UserError
from megaplato.ingest.containers.file import InputFile
from megaplato.ingest.values import says_nothing, shown

CLOCK = re.compile(r"\d\d?:\d\d(:\d\d([.,]\d+)?)?\s*([ap]m)?", re.IGNORECASE)
_NUMERIC_DATE = re.compile(r"(?<![\d:./-])\d\d?([/.-])\d\d?\1(\d{4}|\d\d)(?!\d)")
_ORDERS = ("%m %d %Y", "%m %d %y", "%d %m %Y", "%d %m %y", "%Y %m %d", "%y %m %d")
_ANY_DAY = datetime(2000, 1, 1)
_HOURS = {"PST": -8, "PDT": -7, "MST": -7, "MDT": -6, "CST": -6, "CDT": -5, "EST": -5, "EDT": -4, "CET": 1, "CEST": 2}
_MOST_SECONDS = 10**11  # a larger number counts milliseconds, or something finer


@lru_cache(1024)
def readings_of(text: str) -> dict[str, date]:
    """Each day that a date such as 01/02/24 may be, by the order of its parts."""
    numbers = " ".join(str(int(part)).zfill(2) for part in re.findall(r"\d+", text))
    days = {}
    for order in _ORDERS:
        with suppress(ValueError):
            days[order.lower()] = datetime.strptime(numbers, order).date()
    return days


class Clock:
    """Turns the times of one file into seconds."""

    def __init__(self, file: InputFile, opening: Iterable[Any]) -> None:
        """Tells from the file's first times what their numbers count, and whether 01/02/2024 is in January."""
        texts = [str(value).strip() for value in opening]
        self._format = file.reading.time_format
        self._unknown_zones: set[str] = set()
        self._ticks_a_second = 1
        largest = max(filter(None, map(_number, texts)), default=0)
        while largest / self._ticks_a_second > _MOST_SECONDS:
            self._ticks_a_second *= 1000
        dates = {found[0]: readings_of(found[0]) for text in texts if (found := _NUMERIC_DATE.search(text))}
        self._order = "" if self._format else _order_of({text: days for text, days in dates.items() if days}, file)

    def seconds(self, value: Any) -> float:
        if says_nothing(value):
            raise ValueError("the time is empty. To order messages by row, give --column time=")
        text = str(value).strip()
        try:
            if self._format and not isinstance(value, date):
                moment = datetime.strptime(text, self._format)
            elif (number := _number(text)) is not None:
                return number / self._ticks_a_second
            else:
                moment = self._moment(text)
            return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
        except (ValueError, OverflowError, KeyError):
            raise ValueError(
                f"{shown(value)} is no time in the form of the others. Give --time-format, or order by row with "
                "--column time="
            ) from None

    def _moment(self, text: str) -> datetime:
        with suppress(ValueError):
            return datetime.fromisoformat(text)  # 100 times as fast as dateutil
        text = re.sub("[年月]", "-", text).replace("日", " ")
        text = _NUMERIC_DATE.sub(lambda found: str(readings_of(found[0])[self._order]), text)
        return parser.parse(text, default=_ANY_DAY, tzinfos=self._offset)

    def _offset(self, zone: str | None, seconds: int | None) -> int:
        """A zone's offset in seconds. One unknown zone does not change the order. A second would, so it is refused."""
        if zone and seconds is None and zone not in _HOURS:
            self._unknown_zones.add(zone)
        if len(self._unknown_zones) > 1:
            raise ValueError(zone)
        return seconds or 3600 * _HOURS.get(zone or "", 0)


def _number(text: str) -> float | None:
    with suppress(ValueError):
        if math.isfinite(number := float(text.replace(",", "."))):
            return number
    return None


def _order_of(dates: dict[str, dict[str, date]], file: InputFile) -> str:
    """The order of day, month and year that fits all these dates. If several do, they must give the same result."""
    orders = list(dict.fromkeys(order.lower() for order in _ORDERS))
    if any("." in text for text in dates):
        orders.remove("%m %d %y")  # nobody writes that with dots
    fitting = [order for order in orders if all(order in days for days in dates.values())]
    results = set()
    for order in fitting:
        days = [each[order] for each in dates.values()]
        if file.reading.session_gap:  # then their distances count too
            results.add(tuple((day - days[0]).days for day in days))
        else:
            results.add(tuple(sorted(range(len(days)), key=days.__getitem__)))
    if len(results) > 1:
        raise UserError(
            f"{file.name}: {next(iter(dates))} could begin with the day, the month or the year, and the result depends "
            "on it. Give --time-format, such as '%d/%m/%Y %H:%M', or order by row with --column time=."
        )
    return (fitting or orders)[0]
