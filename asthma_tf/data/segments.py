"""Reads the columns of a manifest that select a segment or a channel of each file."""

import math
import re

import numpy as np
import pandas as pd

from asthma_tf.audio import MEAN_CHANNEL
from asthma_tf.tables import dates, table_io, value_parsing
from asthma_tf.tables.table_io import Table

_UNIT_SUFFIX = r"(_?time)?(_(in_)?(s|secs?|seconds|ms|msec|milliseconds))?"
_HEADER_STEMS = {
    "start": "start|begin|onset|tmin|offset",
    "end": "end|stop|tmax|offset",  # an offset is the end only beside an onset
    "duration": "duration",
}
# Seconds, m:ss or h:mm:ss, after the days with which pandas saves a duration.
_TIME = re.compile(
    r"(?:(\d+) days? ?)?(?:(?:(\d+):)?(\d+):)?(\d*[.,]?\d+(?:e[-+]?\d)?)? ?(ms|s|secs?|seconds)?"
)
_CHANNEL_ALIASES = {"left": "0", "l": "0", "right": "1", "r": "1"}
# Two numeric columns with these words in their names may be bounds, in an unknown unit.
_BOUND_WORDS = {"start": {"start", "begin", "from", "xmin"}, "end": {"end", "stop", "to", "xmax"}}


def find_segment_columns(table: Table) -> dict[str, str]:
    """Maps the roles `start`, `end`, `duration` and `channel` to the columns that have them."""
    patterns = {role: f"((segment|clip)_)?({stem}){_UNIT_SUFFIX}" for role, stem in _HEADER_STEMS.items()}
    assigned = {role: table.get_assigned_columns(role) for role in [*patterns, "channel"]}
    columns = {role: names[0] for role, names in assigned.items() if names}
    for role, pattern in (patterns | {"channel": "(audio_)?channel(_(index|idx))?"}).items():
        names = [name for name in table.cells if re.fullmatch(pattern, name) and name not in columns.values()]
        for name in sorted(names, key=lambda name: ("offset" in name, name)):
            cells = table.cells[name]
            # Survey tools give these names to timestamps.
            if assigned[role] is None and not dates.is_date_column(cells[cells != ""]):
                columns.setdefault(role, name)
    if assigned["start"] is None and "onset" in columns.get("start", "") and "end" not in columns:
        del columns["start"]  # it may be the age at the onset of a disease
    if "end" in columns and assigned["duration"] is None:
        columns.pop("duration", None)
    return columns


def parse_segments(table: Table) -> pd.DataFrame:
    """Returns `start` and `end` in seconds, with NaN for an end of the file, and `channel` as text or NaN."""
    columns = find_segment_columns(table)
    _reject_single_bound(table, columns)
    if not columns.keys() & _HEADER_STEMS.keys() and table.options.get_headers("start") is None:
        _reject_unrecognised_bounds(table)
    times = pd.DataFrame(
        {role: _parse_times(table, role, columns.get(role)) for role in _HEADER_STEMS}, table.cells.index
    )
    starts = times["start"].fillna(0)
    ends = times["end"].fillna((starts + times["duration"]).round(9))
    if name := columns.get("end", columns.get("duration")):
        table_io.raise_on_invalid_row(
            ends <= starts, table.cells, table.source, name, "is not after the start"
        )
    return times[["start"]].assign(end=ends, channel=_parse_channels(table, columns.get("channel")))


def _reject_single_bound(table: Table, columns: dict[str, str]) -> None:
    """Raises DataError if the other bound may be in a column that was not recognised."""
    roles = [role for role in _HEADER_STEMS if role in columns]
    if not roles or ("start" in roles and len(roles) > 1):
        return
    role, format_flag = roles[0], table.options.format_columns_flag
    other_role = "end" if role == "start" else "start"
    if table.options.get_headers(other_role) is None:
        column = table.get_column(columns[role])
        column.raise_on_invalid_row(
            ~column.is_missing(),
            f"and no column gives that segment's {other_role}. Name it with "
            f"{format_flag(other_role, 'COLUMN')}, or pass {format_flag(other_role)} to use the file's "
            f"{other_role}. If {column.name} selects no segment, pass {format_flag(role)}.",
        )


def _reject_unrecognised_bounds(table: Table) -> None:
    def find_numeric_column(words: set[str]) -> str | None:
        names = (name for name in table.cells if words & set(name.split("_")))
        return next(
            (name for name in names if value_parsing.parse_numbers(table.cells[name]).notna().mean() > 0.5),
            None,
        )

    start, end = map(find_numeric_column, _BOUND_WORDS.values())
    if start and end and start != end:
        format_flag = table.options.format_columns_flag
        table.get_column(start).raise_on_invalid_row(
            table.cells[start] != "",
            f"and with {end} it may select a segment. If both are in seconds, pass "
            f"{format_flag('start', start)},end:{end}. If they select no segment, pass "
            f"{format_flag('start')}.",
        )


def _parse_times(table: Table, role: str, name: str | None) -> pd.Series | float:
    if name is None:
        return math.nan
    values = value_parsing.normalise_values(table.cells[name])
    default_unit = "ms" if re.search("(^|_)(ms|msec|milliseconds)$", name) else "s"
    seconds = value_parsing.map_unique(values, lambda value: _parse_seconds(value, default_unit)).astype(
        float
    )
    message = (
        "is not a time in the file. Write seconds or h:mm:ss. If the column selects no segment, "
        f"pass {table.options.format_columns_flag(role)}"
    )
    table_io.raise_on_invalid_row(seconds.isna() & (values != ""), table.cells, table.source, name, message)
    return seconds


def _parse_seconds(value: str, default_unit: str) -> float:
    if not (match := _TIME.fullmatch(value)) or not (match[1] or match[4]):
        return np.nan
    days, hours, minutes, number = (value_parsing.parse_number(text or "0") for text in match.groups()[:4])
    scale = 1000 if (match[5] or default_unit) == "ms" and not match[3] else 1
    return 60 * (60 * (24 * days + hours) + minutes) + number / scale


def _parse_channels(table: Table, name: str | None) -> pd.Series | float:
    if name is None:
        return math.nan
    values = value_parsing.map_unique(table.cells[name], value_parsing.canonicalise_value).replace(
        _CHANNEL_ALIASES
    )
    message = (
        f"is not a channel's index from 0, left, right or {MEAN_CHANNEL}. If the column selects no channel, "
        f"pass {table.options.format_columns_flag('channel')}"
    )
    is_invalid = ~values.str.fullmatch(rf"\d{{0,3}}|{MEAN_CHANNEL}")
    table_io.raise_on_invalid_row(is_invalid, table.cells, table.source, name, message)
    return values.mask(values == "")
