"""Times, which only put a thread's messages in order."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, date, datetime
from operator import itemgetter
from typing import Any

from dateutil import parser

from megaplato.errors import UserError
from megaplato.ingest.values import says_nothing, shown

_NUMERIC_DATE = re.compile(r"(?<![\d:./-])(\d\d?)([/.-])(\d\d?)\2(\d{4}|\d\d)(?!\d)")
_ANY_DAY = datetime(2000, 1, 1)
_HOURS = {"PST": -8, "PDT": -7, "MST": -7, "MDT": -6, "CST": -6, "CDT": -5, "EST": -5, "EDT": -4, "CET": 1, "CEST": 2}
CLOCK = re.compile(r"\d\d?:\d\d(:\d\d([.,]\d+)?)?\s*([ap]m)?", re.IGNORECASE)


class Clock:
    """Turns the times of one file into seconds."""

    def __init__(self, opening: Iterable[Any], time_format: str | None, source: str) -> None:
        """Tells from a file's first times whether 01/02/2024 is in January."""
        self._format = time_format
        self._unknown_zones: set[str] = set()
        dates = [found for value in opening if (found := _NUMERIC_DATE.search(str(value)))]
        self._day_first = any(int(found[1]) > 12 or found[2] == "." for found in dates)
        days = {(int(found[1]), int(found[3]), int(found[4])) for found in dates}
        # Each reading that the dates allow, as the places of the year, the month and the day.
        orders = []
        if all(second <= 12 for _, second, _ in days):
            orders.append((2, 1, 0))
        if not self._day_first:
            orders.append((2, 0, 1))
        if all(second <= 12 and third <= 31 for _, second, third in days):
            orders.append((0, 1, 2))
        if time_format is None and len({tuple(sorted(days, key=itemgetter(*order))) for order in orders}) > 1:
            raise UserError(
                f"{source}: {dates[0][0]} could begin with the day, the month or the year, and the messages' order "
                "depends on it. Give --time-format, such as '%d/%m/%Y %H:%M', or order by row with --column time=."
            )

    def seconds(self, value: Any) -> float:
        if says_nothing(value):
            raise ValueError("the time is empty. To order messages by row, give --column time=")
        try:
            return self._seconds(value)
        except (ValueError, OverflowError):
            raise ValueError(
                f"{shown(value)} is no time in the form of the others. Give --time-format, or order by row with "
                "--column time="
            ) from None

    def _seconds(self, value: Any) -> float:
        text = str(value).strip()
        if self._format and not isinstance(value, date):
            moment = datetime.strptime(text, self._format)
        else:
            with suppress(ValueError):
                if math.isfinite(number := float(text.replace(",", "."))):
                    return number
            moment = self._moment(re.sub("[年月]", "-", text).replace("日", " "))
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()

    def _moment(self, text: str) -> datetime:
        with suppress(ValueError):
            return datetime.fromisoformat(text)
        numeric = _NUMERIC_DATE.search(text)
        if numeric and int(numeric[3 if self._day_first else 1]) > 12:  # dateutil would silently swap them
            raise ValueError(text)
        return parser.parse(text, dayfirst=bool(numeric) and self._day_first, default=_ANY_DAY, tzinfos=self._offset)

    def _offset(self, zone: str | None, seconds: int | None) -> int:
        """A zone's offset in seconds. One unknown zone does not change the order. A second would, so it is refused."""
        if zone and seconds is None and zone not in _HOURS:
            self._unknown_zones.add(zone)
        if len(self._unknown_zones) > 1:
            raise ValueError(zone)
        return seconds or 3600 * _HOURS.get(zone or "", 0)
