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
_DOTTED_CLOCK = re.compile(r" \d\d?(\.\d\d){1,2}$")
_RUN_TOGETHER = re.compile(r"20\d\d(0[1-9]|1[0-2])[0-3]\d[0-2]\d([0-5]\d){1,2}")  # as in 20240325100000
_ORDERS = ("%m %d %Y", "%m %d %y", "%d %m %Y", "%d %m %y", "%Y %m %d", "%y %m %d")
_ANY_DAY = datetime(2000, 1, 1)
_HOURS = {"PST": -8, "PDT": -7, "MST": -7, "MDT": -6, "CST": -6, "CDT": -5, "EST": -5, "EDT": -4, "CET": 1, "CEST": 2}
_MOST_SECONDS = 10**11  # a larger number counts milliseconds, or something finer

Dates = dict[str, dict[str, date]]  # for each date as it is written, its readings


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

    def __init__(self, file: InputFile, opening: Iterable[Any], *, is_optional: bool = True) -> None:
        """Tells from the file's first times what their numbers count, and whether 01/02/2024 is in January."""
        texts = [str(value).strip() for value in opening]
        self._format = file.reading.time_format
        self._or_by_row = ", or order by row with --column time=" if is_optional else ""
        self._unknown_zones: set[str] = set()
        self._ticks_a_second = 1
        largest = max(filter(None, map(_number, texts)), default=0)
        while largest / self._ticks_a_second > _MOST_SECONDS:
            self._ticks_a_second *= 1000
        dates = {found[0]: readings_of(found[0]) for text in texts if (found := _NUMERIC_DATE.search(text))}
        orders = _fitting_orders(dates)
        self._order = orders[0]
        by_distance = bool(file.reading.session_gap)
        if not self._format and len({_outcome(dates, order, by_distance) for order in orders}) > 1:
            example = "%m/%d/%Y %I:%M %p" if re.search("(?i)[ap]m", texts[0]) else "%d/%m/%Y %H:%M"
            raise UserError(
                f"{file.name}: {next(iter(dates))} could begin with the day, the month or the year, and the result "
                f"depends on it. Give --time-format, such as '{example}'{self._or_by_row}."
            )

    def seconds(self, value: Any) -> float:
        if says_nothing(value):
            raise ValueError(f"the time is empty. Fill it in{self._or_by_row}")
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
            remedy = f"Give --time-format{self._or_by_row}"
            raise ValueError(f"{shown(value)} is no time in the form of the others. {remedy}") from None

    def _moment(self, text: str) -> datetime:
        with suppress(ValueError):
            if not text.isdecimal():
                return datetime.fromisoformat(text)  # far faster than dateutil
        text = re.sub("[年月]", "-", text).replace("日", " ")
        text = _NUMERIC_DATE.sub(lambda found: str(readings_of(found[0])[self._order]), text, count=1)
        text = _DOTTED_CLOCK.sub(lambda found: found[0].replace(".", ":"), text)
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
        if math.isfinite(number := float(text.replace(",", "."))) and not _RUN_TOGETHER.fullmatch(text):
            return number
    return None


def _fitting_orders(dates: Dates) -> list[str]:
    """The orders of day, month and year that fit the most dates."""
    fits = {order.lower(): sum(order.lower() in days for days in dates.values()) for order in _ORDERS}
    if any("." in text for text in dates):
        del fits["%m %d %y"]  # nobody writes that with dots
    return [order for order, count in fits.items() if count == max(fits.values())]


def _outcome(dates: Dates, order: str, by_distance: bool) -> tuple[int, ...]:
    """All that depends on the order: how the dates are sorted or, to find silences, how far apart they are."""
    days = [each[order] for each in dates.values() if order in each]
    if by_distance:
        return tuple((day - days[0]).days for day in days)
    return tuple(sorted(range(len(days)), key=days.__getitem__))
