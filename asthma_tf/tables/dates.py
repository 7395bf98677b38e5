"""Parses dates and times into days since 1970, and finds the columns that hold each recording's."""

import re
import time
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pandas as pd

from asthma_tf.tables import value_parsing
from asthma_tf.tables.table_io import Table

SECONDS_PER_DAY = 86_400
_DATE = re.compile(r"\d{4}[-/.]\w{1,3}[-/.]\d|\d{1,2}[-/.]\w{1,3}[-/.]\d\d")
_YEAR_FIRST = r"^((?:19|20)\d\d)[-/.]?(\d\d?)[-/.]?(\d\d?)(?:$|[^\d.,])"
_YEAR_LAST = r"^(\d\d?)[-/.] ?(\d\d?)[-/.] ?(\d{4}|\d\d)(?!\d)"
_MONTH_NAME = r"jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_CLOCK = (
    r"(?P<hour>\d\d?)?[:.h-]?(?P<minute>\d\d)?(?:[:.-]?(?P<second>\d\d(?:[.,]\d+)?))?"
    r" ?(?:(?P<meridiem>[ap])\.?m\.?)? ?(?:gmt|utc)?"
    r"(?:(?P<sign>[-+])(?P<zone_hour>\d\d?):?(?P<zone_minute>\d\d)?)?"
)
_DATE_PREFIX = r"^(?:\d{8}|\d+[-/.] ?\d+[-/.] ?\d+)(?:\W|_|at|t)*"
# A number's encoding is the first in which it lies between these days: 1980 to 2089.
MIN_DAY, _MAX_DAY = 3652, 43_829
# A recording's date is a placeholder before MIN_DAY, as 1970-01-01 is, and an error this far in the future.
_MAX_FUTURE_DAYS = 5 * 365
_MONTH_AND_YEAR = r"(0?[1-9]|1[0-2])\.(19|20)\d\d"
_UNIX_EPOCH_EXCEL_DAY = 25_569
# Units per day, and the value of 1970 in days: Excel, SPSS, and Unix time in s, ms, µs and ns.
_NUMBER_ENCODINGS = [
    (1, _UNIX_EPOCH_EXCEL_DAY),
    (SECONDS_PER_DAY, 141_428),
    *((SECONDS_PER_DAY * 1e3**power, 0) for power in range(4)),
]

# A column is the recording's date only if its name consists of these words, which excludes `birth_date`.
_RECORDING_WORDS = {"recording", "recorded", "record", "rec", "audio"}
_VISIT_WORDS = {"visit", "session", "submission", "collection", "collected", "assessment", "exam", "created"}
_DATE_WORDS = {"date", "datetime", "timestamp"}
_STUDY_DAY_NAME = re.compile(r"(study_)?days?|days?_(of|in|since|from)_(study|start|baseline|enrol+ment)")
_STOP_WORDS = {"of", "at", "on", "time", "utc", "local", "unix", "epoch", "s", "ms", "dd", "mm", "yy", "yyyy"}
_TIME_NAME = re.compile(r"((recording|visit|session|local|clock)_)?time(_of_day)?")


# A column with one of these in its name may identify visits.
_OCCASION_WORDS = re.compile(
    r"visit(?!s)|date|time_?(stamp|point|of)|(^|_)(session|event|instance|occasion|appointment|follow_?up|wave|round"
    r"|period|phase|month|week|day)(_|$)|^time$"
)


class RecordingTimes(NamedTuple):
    column: str | None
    times: pd.Series  # in days, with the time of day as a fraction; NaN for no date
    notes: list[str]  # on any cells that were not parsed

    @property
    def has_time_of_day(self) -> bool:
        return bool((self.times % 1).any())


def has_visit_word(name: str) -> bool:
    return bool(_OCCASION_WORDS.search(name))


def is_date_column(non_empty_cells: Collection[str]) -> bool:
    return sum(_DATE.match(cell) is not None for cell in non_empty_cells) > len(non_empty_cells) / 2


def parse_times(values: pd.Series, is_day_first: bool | None = None) -> pd.Series:
    """Converts normalised `values` to fractional days since 1970, or to NaN if they are not dates.

    `is_day_first` applies to dates such as 01/02/2024 if no value shows the order. By default they are NaN.
    """
    days = _convert_date_parts(values.str.extract(_YEAR_FIRST))
    days = days.fillna(_parse_year_last_dates(values, is_day_first))
    times = days + _parse_clock_times(values[days.notna()], _DATE_PREFIX).reindex(values.index).fillna(0)
    return times.fillna(_parse_month_name_dates(values)).fillna(_parse_numeric_dates(values))


def format_day(day: float) -> str:
    return str(np.datetime64(int(day), "D"))


def read_recording_times(table: Table) -> RecordingTimes:
    assigned_columns = table.get_assigned_columns("date")
    name = _find_date_column(table.cells) if assigned_columns is None else next(iter(assigned_columns), None)
    if name is None:
        return RecordingTimes(None, pd.Series(np.nan, table.cells.index), [])
    column = table.get_column(name)
    values = value_parsing.normalise_values(column.cells).mask(column.is_missing(), "")
    times = parse_times(values)
    times = times.where(times.between(MIN_DAY, time.time() / SECONDS_PER_DAY + _MAX_FUTURE_DAYS))
    if times.isna().all() and not values[values != ""].str.fullmatch(_MONTH_AND_YEAR).all():
        # Anonymised corpora count days from the start of their study.
        missing_codes = value_parsing.find_missing_codes(name, set(values))
        times = value_parsing.parse_numbers(values.mask(values.isin(missing_codes), ""))
        times = times.where(times.abs() < _UNIX_EPOCH_EXCEL_DAY)
    if not (times % 1).any():
        times += _read_times_of_day(table)
    is_missing = value_parsing.map_unique(values, value_parsing.is_missing_label).astype(bool)
    if (unparsed := values[times.isna() & ~is_missing]).empty:
        return RecordingTimes(name, times, [])
    note = (
        f"{len(unparsed)} cells of {name} are not used as dates, such as {unparsed.iloc[0]!r}. Write dates "
        "from 1980 to the present as 2024-03-31, which shows whether the day or the month comes first."
    )
    return RecordingTimes(name, times, [note])


def _find_date_column(cells: pd.DataFrame) -> str | None:
    for topic_words in (_RECORDING_WORDS, set(), _VISIT_WORDS):
        for name in sorted(cells.columns):
            words = set(name.split("_"))
            other_words = words - topic_words - _DATE_WORDS - _STOP_WORDS - {"recorded"}
            if other_words or (topic_words and not words & topic_words):
                continue
            non_empty_cells = cells.loc[cells[name] != "", name]
            if len(non_empty_cells) and (
                words & _DATE_WORDS or parse_times(non_empty_cells.str.lower()).notna().mean() > 0.5
            ):
                return name
    for name in filter(_STUDY_DAY_NAME.fullmatch, cells.columns):
        if "month" not in cells and value_parsing.parse_numbers(cells[name]).notna().mean() > 0.5:
            return str(name)
    return None


def _read_times_of_day(table: Table) -> pd.Series | float:
    """Returns fractions of a day from a separate column of clock times, with 0 where there is none."""
    assigned_columns = table.get_assigned_columns("time")
    for name in filter(_TIME_NAME.fullmatch, table.cells) if assigned_columns is None else assigned_columns:
        values = value_parsing.normalise_values(table.cells[name])
        numbers = value_parsing.parse_numbers(values)
        # A spreadsheet stores a time as a fraction. Other numbers may be durations.
        is_fraction = numbers.notna().any() and numbers.dropna().between(0, 1, "left").all()
        fractions = numbers if is_fraction else _parse_clock_times(values, "^")
        if assigned_columns:
            table.get_column(name).raise_on_invalid_row(
                fractions.isna() & (values != ""), "which is not a time such as 19:30."
            )
        if assigned_columns or is_fraction or numbers.isna().all():
            return fractions.fillna(0)
    return 0.0


def _parse_clock_times(values: pd.Series, prefix: str) -> pd.Series:
    """Returns the time that follows the pattern `prefix` in days, as UTC if it has an offset."""
    parts = values.str.extract(prefix + _CLOCK)
    numbers = parts.drop(columns=["meridiem", "sign"]).replace(",", ".", regex=True).astype(float)
    numbers["hour"] = numbers["hour"].mask(parts["meridiem"].notna() & numbers["hour"].isna(), 0)
    hours = numbers["hour"].mask(
        parts["meridiem"].notna(), numbers["hour"] % 12 + 12 * (parts["meridiem"] == "p")
    )
    numbers = numbers.fillna(0)
    offset_minutes = (60 * numbers["zone_hour"] + numbers["zone_minute"]) * np.where(
        parts["sign"] == "-", -1, 1
    )
    minutes = 60 * hours.where(hours <= 24) + numbers["minute"] - offset_minutes
    return (60 * minutes + numbers["second"]) / SECONDS_PER_DAY


def _parse_year_last_dates(values: pd.Series, default_is_day_first: bool | None) -> pd.Series:
    """Parses 31/03/2024 or 03/31/2024."""
    parts = values.str.extract(_YEAR_LAST).astype(float)
    first, second, year = parts[0], parts[1], parts[2]
    year = year.mask(year < 100, 1969 + (year - 69) % 100)  # the POSIX rule for a two-digit year
    # Dates with dots always have the day first.
    is_day_first = (first > 12).any() or values[first.notna()].str.match(r"\d+\.").any()
    is_month_first = (second > 12).any()
    if is_day_first == is_month_first and (first - second).abs().max() > 0:
        if default_is_day_first is None:
            return pd.Series(np.nan, values.index)
        is_month_first = not default_is_day_first
    month, day = (first, second) if is_month_first else (second, first)
    return _convert_date_parts(pd.concat([year, month, day], axis=1))


def _parse_month_name_dates(values: pd.Series) -> pd.Series:
    candidates = values[values.str.contains(_MONTH_NAME) & values.str.contains(re.compile(r"\d\D+\d"))]
    return _convert_to_days(candidates, date_format="mixed").reindex(values.index)


def _parse_numeric_dates(values: pd.Series) -> pd.Series:
    numbers, times = value_parsing.parse_numbers(values), pd.Series(np.nan, values.index)
    for units_per_day, epoch_day in _NUMBER_ENCODINGS:
        days = numbers / units_per_day - epoch_day
        times = times.fillna(days.where(days.between(MIN_DAY, _MAX_DAY)))
    return times


def _convert_date_parts(year_month_day: pd.DataFrame) -> pd.Series:
    parts = year_month_day.astype(float).set_axis(["year", "month", "day"], axis=1)
    return _convert_to_days(parts.dropna()).reindex(parts.index)


def _convert_to_days(dates: pd.Series | pd.DataFrame, date_format: str | None = None) -> pd.Series:
    timestamps = pd.to_datetime(dates, format=date_format, errors="coerce", utc=True)
    return (timestamps - pd.Timestamp(0, tz="UTC").as_unit("s")).dt.total_seconds() / SECONDS_PER_DAY
