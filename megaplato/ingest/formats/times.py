"""Times, which put a thread's messages in order and show where people fell silent."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, date, datetime
from functools import lru_cache, partial
from itertools import pairwise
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
_DAY = 86_400  # seconds
_EARLIEST = 10**8  # a smaller number is no date, but may be how long an answer took
_TIME_OF_DAY = re.compile(
    r"(?P<before>[^\W\d]{0,4}) ?(?P<hour>\d\d?)(?::|시 )(?P<minute>\d\d?)(?::\d\d)?(?P<after>\s?[\w.]*)"
)
_MORNING = {"am", "vorm", "morgens", "vormittags", "damanhã", "öö", "上午", "早上", "清晨", "凌晨", "午前", "오전", "ص"}
_AFTERNOON = {"pm", "nachm", "mittags", "nachmittags", "abends", "datarde", "danoite", "ös", "م"}
_AFTERNOON |= {"intheafternoon", "intheevening", "noon", "中午", "下午", "傍晚", "晚上", "午後", "오후"}
_MORNING |= {"inthemorning", "midnight"}
_NIGHT = {"atnight", "nachts", "半夜"}

Dates = dict[str, dict[str, date]]  # for each date as it is written, its readings


@lru_cache(1024)
def _readings_of(text: str) -> dict[str, date]:
    """Returns each day that a date such as 01/02/24 may be, by the order of its parts."""
    numbers = " ".join(str(int(part)).zfill(2) for part in re.findall(r"\d+", text))
    days = {}
    for order in _ORDERS:
        with suppress(ValueError):
            days[order.lower()] = datetime.strptime(numbers, order).date()
    return days


class Clock:
    """Turns the times of one file into seconds."""

    def __init__(
        self, file: InputFile, opening: Iterable[Any], *, is_optional: bool = True, is_in_order: bool = False
    ) -> None:
        """Tells from the file's first times what their numbers count, and whether 01/02/2024 is in January.

        If the times are known to be in order, the reading of their dates under which the least time passes counts.
        """
        texts = [str(value).strip() for value in opening]
        self._format = None if is_in_order else file.reading.time_format
        self._or_by_row = ", or order by row with --column time=" if is_optional else ""
        self._unknown_zones: set[str] = set()
        self._ticks_a_second = 1
        largest = max(filter(None, map(_number, texts)), default=0)
        while largest / self._ticks_a_second > _MOST_SECONDS:
            self._ticks_a_second *= 1000
        dates = {found[0]: _readings_of(found[0]) for text in texts if (found := _NUMERIC_DATE.search(text))}
        orders = _fitting_orders(dates)
        self._order = min(orders, key=partial(_steps, dates)) if is_in_order else orders[0]
        by_distance = bool(file.reading.session_gap)
        if not (self._format or is_in_order) and len({_outcome(dates, order, by_distance) for order in orders}) > 1:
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
            return _timestamp(moment)
        except (ValueError, OverflowError, KeyError):
            remedy = f"Give --time-format{self._or_by_row}"
            raise ValueError(f"{shown(value)} is no time in the form of the others. {remedy}") from None

    def _moment(self, text: str) -> datetime:
        with suppress(ValueError):
            if not text.isdecimal():
                return datetime.fromisoformat(text)  # far faster than dateutil
        text = re.sub("[年月]", "-", text).replace("日", " ")
        text = _NUMERIC_DATE.sub(lambda found: str(_readings_of(found[0])[self._order]), text, count=1)
        text = _DOTTED_CLOCK.sub(lambda found: found[0].replace(".", ":"), text)
        return parser.parse(text, default=_ANY_DAY, tzinfos=self._offset)

    def _offset(self, zone: str | None, seconds: int | None) -> int:
        """Returns a zone's offset in seconds. A second unknown zone is refused, since it could change the order."""
        if zone and seconds is None and zone not in _HOURS:
            self._unknown_zones.add(zone)
        if len(self._unknown_zones) > 1:
            raise ValueError(zone)
        return seconds or 3600 * _HOURS.get(zone or "", 0)


class RunningClock:
    """Counts the seconds through a log that is in order, but whose dates may be missing or in unknown words."""

    def __init__(self, file: InputFile, opening: Iterable[str]) -> None:
        self._clock = Clock(file, dict.fromkeys(_date_in(stamp) for stamp in opening), is_in_order=True)
        self._midnight = lru_cache(4)(self._midnight_of)
        self.restart()

    def restart(self) -> None:
        """Begins another chat of the same file, whose dates are written in the same way."""
        self._seconds = 0.0
        self._latest: tuple[str, int] = "", 0  # the date and the time of day of the entry before
        self.date = ""  # of the entries that have none of their own

    def at_stamp(self, stamp: str) -> float:
        """Returns the seconds at a time of day that may follow a date. With no time, none passes."""
        found = _TIME_OF_DAY.search(stamp)
        return self.at(stamp[: found.start()].strip() or self.date, found) if found else self._seconds

    def at(self, day: str, time: re.Match[str]) -> float:
        """Returns the seconds at a match of an `hour` and a `minute`, with the words `before` and `after` them."""
        time_of_day = 3600 * _hour(int(time["hour"]), time["before"], time["after"]) + 60 * int(time["minute"])
        passed: float = time_of_day - self._latest[1]
        before, now = self._midnight(self._latest[0]), self._midnight(day)
        if before is not None and now is not None:
            passed += now - before
        elif day != self._latest[0] or passed < -3600:  # midnight has come, and not just the end of summer time
            passed += _DAY
        self._latest = day, time_of_day
        self._seconds += max(0, passed)
        return self._seconds

    def _midnight_of(self, day: str) -> float | None:
        with suppress(ValueError):
            return self._clock.seconds(_date_in(day))
        return None


def seconds(value: Any) -> float | None:
    """Returns the seconds of a time in ISO 8601, or of a count since 1970. Anything else gives None."""
    with suppress(ValueError, TypeError, OverflowError):
        return float(value) if float(value) > _EARLIEST else None
    with suppress(ValueError):
        return _timestamp(datetime.fromisoformat(str(value)))
    return None


def _timestamp(moment: datetime) -> float:
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def _date_in(stamp: str) -> str:
    """Returns a date of three numbers as 3/8/2025, without its weekday, and any other date as it is."""
    day = stamp[: found.start()] if (found := _TIME_OF_DAY.search(stamp)) else stamp
    numbers = re.findall(r"\d{1,4}", day)
    return "/".join(str(int(number)).zfill(2) for number in numbers) if len(numbers) == 3 else day


@lru_cache(256)
def _hour(hour: int, *around: str) -> int:
    """Returns the hour on a clock of 24, by the words around it."""
    words = {re.sub(r"\W", "", each).lower() for each in around}
    is_afternoon = 6 < hour < 12 if words & _NIGHT else bool(words & _AFTERNOON)
    return hour % 12 + 12 * is_afternoon if words & (_MORNING | _AFTERNOON | _NIGHT) else hour


def _steps(dates: Dates, order: str) -> tuple[int, int]:
    """Returns how often the dates go backwards if they are read in this order, and how many days they move."""
    steps = [after - before for before, after in pairwise(_outcome(dates, order, by_distance=True))]
    return sum(step < 0 for step in steps), sum(map(abs, steps))


def _number(text: str) -> float | None:
    with suppress(ValueError):
        if math.isfinite(number := float(text.replace(",", "."))) and not _RUN_TOGETHER.fullmatch(text):
            return number
    return None


def _fitting_orders(dates: Dates) -> list[str]:
    """Returns the orders of day, month and year that fit the most dates."""
    fits = {order.lower(): sum(order.lower() in days for days in dates.values()) for order in _ORDERS}
    if any("." in text for text in dates):
        del fits["%m %d %y"]  # nobody writes that with dots
    return [order for order, count in fits.items() if count == max(fits.values())]


def _outcome(dates: Dates, order: str, by_distance: bool) -> tuple[int, ...]:
    """Returns what depends on the order: how the dates are sorted or, to find silences, how far apart they are."""
    days = [each[order] for each in dates.values() if order in each]
    if by_distance:
        return tuple((day - days[0]).days for day in days)
    return tuple(sorted(range(len(days)), key=days.__getitem__))
