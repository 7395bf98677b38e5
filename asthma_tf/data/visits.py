"""--unit=visit: assigns recordings to visits, orders the visits, and aggregates over earlier visits.

Where the table contradicts an inferred visit or order, or allows another, DataError names the flag to pass.
"""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from asthma_tf.data import participants
from asthma_tf.tables import dates, table_io, value_parsing
from asthma_tf.tables.dates import RecordingTimes
from asthma_tf.tables.table_io import Table

_ROW_ORDER = "their rows in the table"
_MAX_SESSION_GAP_MINUTES = 90
_SESSION_DEFINITION = f"a session, which ends after {_MAX_SESSION_GAP_MINUTES} minutes without a recording"
_VISIT_NAME = re.compile(r"submission|(redcap_)?event_name|visit(_(id|no|nr|num|number|name|code|index))?")
_INSTANCE_NAME = re.compile(r"(redcap_)?repeat_instance")
_MAX_DIVIDING_VALUES = 10  # of a column that may divide visits, as am and pm do


@dataclasses.dataclass(frozen=True)
class Visits:
    """`rows` has a row for each row of the table, with these columns:

    unit_id     a unique id of the visit
    submission  its name, as the user wrote it
    time        in days, or else any number that orders a person's visits; NaN if unknown
    """

    rows: pd.DataFrame
    note: str  # how visits are identified and ordered


def read_row_ids(table: Table) -> pd.DataFrame:
    """Returns each row's `participant`, and its `visit` key and `visit_name`, which are empty if unnamed."""
    row_ids = participants.read_participants(table.cells, table.source).to_frame()
    keys = names = pd.Series("", row_ids.index)
    for name in _find_visit_columns(table):
        keys = keys + "\t" + participants.normalise_ids(table.cells[name])
        names = names + " " + table.cells[name]
    return row_ids.assign(visit=keys.str.strip(), visit_name=names.str.strip())


def find_visits(
    table: Table,
    row_ids: pd.DataFrame,
    times: RecordingTimes,
    submissions: pd.Series,
    labels: pd.Series | None = None,
) -> Visits:
    """Identifies a visit by its name if the table has any, else by its date and time, else by its recording.

    `submissions` covers the rows that have a recording, and the other arguments cover the whole table.
    """
    assigned_columns, people = table.get_assigned_columns("visit"), row_ids["participant"]
    is_recorded = pd.Series(people.index.isin(submissions.index), people.index)
    keys, names, definitions = row_ids["visit"], row_ids["visit_name"], []
    if has_names := (keys != "").any():
        table_io.raise_on_invalid_row(is_recorded & (keys == ""), row_ids, table.source, "visit", "is empty")
        definitions.append(
            f"one value of the column {' with '.join(_find_visit_columns(table) or ['submission'])}"
        )
    if times.column and (not has_names if assigned_columns is None else times.column in assigned_columns):
        _reject_undated_rows(table, times.column, is_recorded & times.times.isna())
        keys = keys + _find_session_starts(times.times, people + "\n" + keys).map(str)
        session_names = _name_sessions(table.cells[times.column], times.times, people + "\n" + keys)
        names = (names + " " + session_names).str.strip()
        definitions.append(_SESSION_DEFINITION if times.has_time_of_day else "a date")
    if not definitions:
        keys = names = submissions.reindex(people.index, fill_value="")

    visit_ids = (people + "\n" + keys).rename("visit")
    rows = pd.DataFrame({"participant": people, "visit": visit_ids, "label": labels}, people.index)
    if has_names:
        _reject_conflicting_dates(table, rows, times)
    if assigned_columns is None:
        _reject_other_definitions(table, rows[is_recorded], times, has_names)
    names = names.groupby(visit_ids).transform("first")
    visit_times = times.times.groupby(visit_ids).transform("min")
    if table.get_assigned_columns("date") and times.column and visit_times.isna().all():
        _reject_undated_rows(table, times.column, is_recorded)
    if table.get_assigned_columns("date") or visit_times[is_recorded].notna().mean() > 0.5:
        ordering = "their dates"
    else:
        # The reader numbers unnamed submissions in the order of the rows.
        visit_times, ordering = _infer_order(names, visit_ids, is_recorded)
        ordering = ordering if definitions else _ROW_ORDER
        _reject_contradicted_order(table, rows.assign(time=visit_times)[is_recorded], ordering)
    note = f"A visit is {' and '.join(definitions) or 'one recording'}. Visits are ordered by {ordering}."
    if undated_count := visit_ids[is_recorded & visit_times.isna()].nunique():
        note += f" {undated_count} have no date, so they come neither before nor after any other."
    return Visits(pd.DataFrame({"unit_id": visit_ids, "submission": names, "time": visit_times}), note)


def compute_prior_mean(values: pd.Series, rows: pd.DataFrame) -> pd.Series:
    """Returns the mean of `values` over the same `participant`'s `rows` with an earlier `time`, or NaN."""
    by_time = values.groupby([rows["participant"], rows["time"]]).agg(["sum", "count"])
    prior_totals = by_time.groupby(level=0).cumsum().groupby(level=0).shift()
    return _broadcast_to_rows(prior_totals["sum"] / prior_totals["count"].replace(0, np.nan), rows)


def get_previous_value(values: pd.Series, rows: pd.DataFrame) -> pd.Series:
    """Returns the mean as `compute_prior_mean` does, but over the latest earlier `time` only."""
    by_time = values.groupby([rows["participant"], rows["time"]]).mean()
    return _broadcast_to_rows(by_time.groupby(level=0).shift(), rows)


def compute_time_in_study(rows: pd.DataFrame) -> pd.Series:
    return rows["time"] - rows.groupby("participant")["time"].transform("min")


def _find_visit_columns(table: Table) -> list[str]:
    """Returns the columns that name a visit. The date column is excluded, since it is grouped in sessions."""
    if (assigned_columns := table.get_assigned_columns("visit")) is not None:
        date_column = dates.read_recording_times(table).column
        return [name for name in assigned_columns if name != date_column]
    if "submission" in table.headers:
        return ["submission"]
    visit_columns = list(filter(_VISIT_NAME.fullmatch, table.headers))
    return [*visit_columns[:1], *filter(_INSTANCE_NAME.fullmatch, table.headers)]


def _find_session_starts(times: pd.Series, group_ids: pd.Series) -> pd.Series:
    """Returns the first time of each row's session, within its group."""
    ordered = times.sort_values()
    gap_seconds = (ordered.groupby(group_ids).diff() * dates.SECONDS_PER_DAY).round()
    starts = ordered.mask(gap_seconds <= 60 * _MAX_SESSION_GAP_MINUTES).groupby(group_ids).ffill()
    return starts.reindex(times.index).where(times.notna())


def _name_sessions(cells: pd.Series, times: pd.Series, session_ids: pd.Series) -> pd.Series:
    """Returns the date cells, followed by the time of day if that came from another column."""
    if (times.groupby(cells).nunique() <= 1).all():
        return cells
    starts = pd.to_datetime(
        (times.groupby(session_ids).transform("min") * dates.SECONDS_PER_DAY).round(), unit="s"
    )
    return cells + starts.dt.strftime(" %H:%M").fillna("")


def _reject_undated_rows(table: Table, date_column: str, is_undated: pd.Series) -> None:
    table.get_column(date_column).raise_on_invalid_row(
        is_undated,
        "which is not a date from 1980 to the present, or may have the day or the month first. "
        "--unit=visit needs dates such as 2024-03-31.",
    )


def _reject_conflicting_dates(table: Table, rows: pd.DataFrame, times: RecordingTimes) -> None:
    if times.column:
        is_later = times.times - times.times.groupby(rows["visit"]).transform("min") >= 1
        columns, format_flag = _find_visit_columns(table), table.options.format_columns_flag
        table.get_column(times.column).raise_on_invalid_row(
            is_later,
            f"but another row of this person's {' and '.join(columns)} has an earlier date. Correct it. "
            f"To make each date a visit, pass {format_flag('visit', *columns, times.column)}. To ignore the "
            f"dates, pass {format_flag('date')}.",
        )


def _reject_other_definitions(
    table: Table, rows: pd.DataFrame, times: RecordingTimes, has_names: bool
) -> None:
    """Raises DataError if another column could identify the visits, or one session has several labels."""
    format_flag, date_column = table.options.format_columns_flag, times.column
    current_columns = _find_visit_columns(table) if has_names else [date_column] if date_column else []
    # A blank label counts as a value, since it would be filled from another row of its visit.
    label_codes = pd.Series(pd.factorize(rows["label"])[0], rows.index)
    is_divisible = label_codes.groupby(rows["visit"]).nunique().max() > 1 and current_columns != [
        "submission"
    ]
    for name in table.cells.columns.difference(current_columns, sort=False):
        is_alternative = not current_columns or (has_names and _VISIT_NAME.fullmatch(name))
        if has_names and not (is_alternative or is_divisible):
            continue
        values = value_parsing.map_unique(table.cells[name][rows.index], value_parsing.canonicalise_value)
        if (values == "").mean() > 0.1 or values.groupby(rows["participant"]).nunique().max() == 1:
            continue
        keys = rows["participant" if is_alternative else "visit"] + "\n" + values
        has_visit_word = dates.has_visit_word(name)
        if is_alternative:
            is_candidate = has_visit_word or _has_constant_labels(rows, keys, values)
        else:
            is_candidate = is_divisible and (has_visit_word or values.nunique() <= _MAX_DIVIDING_VALUES)
            is_candidate = is_candidate and label_codes.groupby(keys).nunique().max() == 1
            is_candidate |= has_visit_word and not (has_names or times.has_time_of_day)
        if is_candidate:
            flag = format_flag("visit", *([] if is_alternative else current_columns), name)
            if not has_names and dates.is_date_column(values.unique()):
                flag = format_flag("date", name)
            table.get_column(name).raise_on_invalid_row(
                pd.Series(pd.factorize(keys)[0] != pd.factorize(rows["visit"])[0], rows.index),
                f"so this column may identify the visits. If it does, pass {flag}. If a visit is one "
                f"{' and '.join(current_columns) or 'recording'}, pass "
                f"{format_flag('visit', *current_columns)}.",
            )
    if date_column and not has_names:
        table.get_column(date_column).raise_on_invalid_row(
            rows.groupby("visit")["label"].transform("nunique") > 1,
            "and this person has different labels at that time. If they belong to one visit, pass "
            f"{format_flag('visit', date_column)}. If each row is a visit, pass {format_flag('visit')}.",
        )


def _has_constant_labels(rows: pd.DataFrame, keys: pd.Series, values: pd.Series) -> bool:
    """Returns whether repeated `keys` have one label each, which varies within people and within `values`."""
    by_key, by_person, by_value = (
        rows["label"].groupby(groups).nunique().max() for groups in (keys, rows["participant"], values)
    )
    return bool(keys.duplicated(keep=False).mean() > 0.5 and by_key == 1 < min(by_person, by_value))


def _infer_order(names: pd.Series, visit_ids: pd.Series, is_recorded: pd.Series) -> tuple[pd.Series, str]:
    """Returns each row's `time` in a table without dates, and a phrase that names its source."""
    names = value_parsing.normalise_values(names)
    if dates.is_date_column(names[is_recorded]):
        times = dates.parse_times(names)
        if times[is_recorded].notna().all():
            return times, "the dates in their names"
    # "Day 10" follows "day 9", but "week 2" and "month 1" are not comparable.
    names = names.str.removesuffix("_arm_1")  # as REDCap names its events
    is_baseline = names == "baseline"
    parts = names[is_recorded & ~is_baseline].str.extract(r"^(\D*?)(-?\d+(?:[.,]\d+)?)(\D*)$")
    prefixes, numbers, suffixes = parts[0], value_parsing.parse_numbers(parts[1].fillna("")), parts[2]
    if numbers.notna().all() and prefixes.nunique() == suffixes.nunique() == 1:
        is_signed = prefixes.iloc[0] == "" or prefixes.iloc[0].endswith(" ")  # "v-2" is the second visit
        numbers = numbers if is_signed else numbers.abs()
        return numbers.reindex(names.index).mask(
            is_baseline, min(0, numbers.min() - 1)
        ), "the numbers in their names"
    return pd.Series(pd.factorize(visit_ids)[0], visit_ids.index, float), _ROW_ORDER


def _reject_contradicted_order(table: Table, rows: pd.DataFrame, ordering: str) -> None:
    """Raises DataError if a column of dates or visit numbers decreases in the order of `rows["time"]`."""
    if table.get_assigned_columns("date") is not None:
        return
    rows, format_flag = rows.sort_values("time", kind="stable"), table.options.format_columns_flag
    for name in table.cells.columns.difference(_find_visit_columns(table), sort=False):
        values = value_parsing.normalise_values(table.cells[name][rows.index])
        masks = [
            times.groupby(rows["visit"]).transform("min").dropna().groupby(rows["participant"]).diff() < 0
            for times in _parse_as_times(name, values, ordering == _ROW_ORDER)
        ]
        if masks and all(mask.any() for mask in masks):
            table.get_column(name).raise_on_invalid_row(
                masks[0],
                f"which is before this person's previous visit in the order of {ordering}. To order the "
                f"visits by {name}, pass {format_flag('date', name)}. To keep their order, pass "
                f"{format_flag('date')}.",
            )


def _parse_as_times(name: str, values: pd.Series, includes_counts: bool) -> Sequence[pd.Series]:
    """Returns each possible reading of a column as times: with the day or the month first, or as a count."""
    numbers, has_visit_word = value_parsing.parse_numbers(values), dates.has_visit_word(name)
    if has_visit_word or numbers.isna().all():
        readings = [dates.parse_times(values, is_day_first) for is_day_first in (True, False)]
        if readings[0].notna().any():
            return readings
    return [numbers] if includes_counts and has_visit_word else []


def _broadcast_to_rows(by_time: pd.Series, rows: pd.DataFrame) -> pd.Series:
    return by_time.reindex(pd.MultiIndex.from_frame(rows[["participant", "time"]])).set_axis(rows.index)
