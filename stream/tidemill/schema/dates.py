"""Conversion of dates in locale formats to ISO 8601."""

import datetime
import re

_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_MONTH_NAME = rf"(?P<month>{'|'.join(_MONTHS)})[a-z]{{0,6}}\.?"
_TIME = (
    r"(?:(?:[T:]|,? +)(?P<hour>\d\d?)(?P<minutes_seconds>:\d\d(?::\d\d(?:[.,]\d+)?)?)"
    r" ?(?P<meridiem>[ap]m)? ?(?P<zone>Z|UTC|GMT|[-+]\d\d(?::?\d\d)?)?)?"
)
_DATE_PATTERNS = [
    re.compile(date + _TIME, re.IGNORECASE | re.ASCII)
    for date in (
        r"(?P<year>\d{4})([-/.])(?P<month>\d\d?)\2(?P<day>\d\d?)",
        # Dotted dates are day-first in every locale. A short one could be a version number.
        r"(?P<day>\d\d?)\.(?P<month>\d\d?)\.(?P<year>\d{4}|(?<=\d\d\.\d\d\.)\d\d)",
        r"(?P<first>\d\d?)([-/])(?P<second>\d\d?)\2(?P<year>\d{4}|(?<=/)\d\d)",
        rf"(?:[a-z]{{3,9}}, )?(?P<day>\d\d?)\.?[-/ ]{_MONTH_NAME}[-/ ](?P<year>\d{{4}}|\d\d)",
        rf"(?:[a-z]{{3,9}}, )?{_MONTH_NAME} (?P<day>\d\d?),? (?P<year>\d{{4}})",
    )
]


def parse_date_candidates(cell: str) -> dict[str, str]:
    """Return the ISO 8601 form of `cell` under each `input.date_order` value for which it is a date."""
    cell = cell.strip()
    match = next(filter(None, (pattern.fullmatch(cell) for pattern in _DATE_PATTERNS)), None)
    if not match:
        return {}
    if "first" in match.re.groupindex:
        orders = {"day-first": ("second", "first"), "month-first": ("first", "second")}
    else:
        orders = dict.fromkeys(("day-first", "month-first"), ("month", "day"))
    dates = {order: _format_date(*match.group("year", *groups)) for order, groups in orders.items()}
    return {order: date + _format_time(match) for order, date in dates.items() if date}


def _format_date(year: str, month: str, day: str) -> str | None:
    # As in POSIX, two-digit years range from 1969 to 2068.
    century = 0 if len(year) == 4 else 1900 if int(year) >= 69 else 2000
    month_number = int(month) if month.isdigit() else _MONTHS.index(month.lower()) + 1
    try:
        return datetime.date(century + int(year), month_number, int(day)).isoformat()
    except ValueError:
        return None


def _format_time(match: re.Match[str]) -> str:
    if not match["hour"]:
        return ""
    hour, zone = int(match["hour"]), match["zone"] or ""
    if match["meridiem"]:
        hour = hour % 12 + (12 if match["meridiem"].lower() == "pm" else 0)
    return f"T{hour:02}{match['minutes_seconds'].replace(',', '.')}{'Z' if zone.isalpha() else zone}"
