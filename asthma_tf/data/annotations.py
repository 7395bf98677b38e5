"""Derives each row's participant, label, date and metadata from the cells of a table."""

import dataclasses
import math
import re
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from asthma_tf.data import blanks, columns, metadata, participants, visits
from asthma_tf.data.blanks import BlankFiller
from asthma_tf.data.corpus import ColumnRole, Corpus
from asthma_tf.data.metadata import ColumnDisplay, Metadata
from asthma_tf.errors import DataError, SettingsError
from asthma_tf.metrics.units import Unit
from asthma_tf.tables import column_names, dates, table_io, value_parsing
from asthma_tf.tables.dates import RecordingTimes
from asthma_tf.tables.table_io import SourceColumn, Table
from asthma_tf.tasks.base import ParsedLabels, Target, Task

_CUTOFF = re.compile(r"(?P<column>[^=<>]+)(?P<comparison>[<>]=?)(?P<cutoff>.*)")
_COMPARISON_WORDS = {"<": "below", "<=": "up to", ">": "above", ">=": "of at least"}
# The header of a REDCap checkbox, in a raw export and in an export with labels.
_CHECKBOX_HEADER = re.compile(r"(.+)(___\w+| \(choice=.*\))")
_COMPLETED_STATES = ("1", "2", "unverified", "complete")
_FORM_STATES = ("", "0", "incomplete", *_COMPLETED_STATES)
_UNUSED_COLUMN_REASON = "It is not among this corpus's metadata. --metadata can name it."


@dataclasses.dataclass(frozen=True)
class Annotations:
    """`rows` has a row for each recording, with the columns of `_Labels.rows`, `unit_id`, and `date` in days.
    Under --unit=visit it also has those of `Visits.rows`.
    """

    rows: pd.DataFrame
    task: Task
    metadata: Metadata
    ids: pd.DataFrame  # by recording, the keys in each column that links participants into groups
    roles: tuple[ColumnRole, ...]
    label_description: str  # a sentence
    target_description: str  # the target in words
    notes: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class _Labels:
    """`rows` has a row for each row of the table, with these columns:

    label               a number, or NaN
    label_value         the cell that a binary label came from, such as a diagnosis
    has_label_conflict  whether the row's unit has rows of different classes
    """

    rows: pd.DataFrame
    is_filled: pd.Series  # whether the label came from another row
    task: Task
    description: str  # a sentence on how the column was parsed
    notes: list[str]


def read_annotations(
    corpus: Corpus,
    target_flag: str,
    metadata_flag: Sequence[str] | None,
    match_on_flag: Sequence[str] | None,
    task: Task,
    unit: Unit,
) -> Annotations:
    recordings, target = corpus.recordings, _parse_target(target_flag, corpus)
    cells = corpus.cells.drop(columns=target.column)
    headers = {name: header for name, header in corpus.headers.items() if name != target.column}
    table = Table(cells, headers, corpus.source, corpus.options)
    times, people = dates.read_recording_times(table), corpus.get_row_ids()["participant"]
    options = _resolve_column_options(corpus, target.column, times.column, metadata_flag, match_on_flag)
    label_column = SourceColumn(
        corpus.cells[target.column], corpus.source, corpus.is_user_table, corpus.options, people
    )
    parsed_labels = task.parse_labels(label_column, target)
    unit_rows, visit_notes = _find_units(corpus, table, times, parsed_labels.labels, unit)
    unit_ids = unit_rows["unit_id"]
    filler = _create_filler(corpus, unit_ids, times.times, unit)
    labels = _fill_labels(corpus, target, parsed_labels, unit, unit_ids, filler)

    selected_columns = [*(options.metadata or ()), *(options.match_on or ()), times.column]
    corpus_columns = [*selected_columns, *corpus.default_metadata]
    names = cells.columns if corpus.is_user_table else cells.columns.intersection(corpus_columns)
    row_indices = cells.index.get_indexer(recordings.index)
    parsed = {name: metadata.read_column(table.get_column(name), filler, row_indices) for name in names}
    days = np.floor(times.times)
    id_notes = _check_ids(corpus, table, days, labels, unit_ids, unit)
    date_sources = filler.find_label_sources(blanks.encode_values(days), days.notna().to_numpy())
    rows = labels.rows.assign(date=days.to_numpy()[date_sources])
    rows = rows.loc[recordings.index].assign(**unit_rows)

    id_keys = {
        name: blanks.fill_blanks(participants.parse_id_keys(cells[name]), people).iloc[row_indices]
        for name in names
        if participants.is_id_column_name(name)
        or (name not in selected_columns and participants.has_id_values(name, cells[name], people))
    }
    unit_labels = _get_non_test_labels(recordings, rows)
    assignment = columns.assign_roles(
        parsed, id_keys, recordings["participant"], rows["unit_id"], unit_labels, labels.task, options
    )
    label_role = ColumnRole(target.column, "label", "It is the target.")
    displays = {
        name: ColumnDisplay(corpus.get_header(name), parsed[name].display_values, parsed[name].is_date)
        for name in assignment.metadata.categories
    }
    return Annotations(
        rows=rows,
        task=labels.task,
        metadata=dataclasses.replace(assignment.metadata, displays=displays),
        ids=assignment.ids,
        roles=tuple(_complete_roles(corpus, [*corpus.roles, *assignment.roles, label_role])),
        label_description=labels.description,
        target_description=_describe_target(target, corpus),
        notes=(*corpus.notes, *labels.notes, *id_notes, *assignment.notes, *times.notes, *visit_notes),
    )


def _parse_target(text: str, corpus: Corpus) -> Target:
    is_header = text.strip().casefold() in [header.strip().casefold() for header in corpus.headers.values()]
    if (match := _CUTOFF.fullmatch(text)) and not is_header:
        if math.isnan(cutoff := value_parsing.parse_number(match["cutoff"].strip())):
            raise SettingsError(f"--target={text}: a plain number must follow {match['comparison']}.")
        column = _find_column(corpus, match["column"], "--target")
        return Target(column, comparison=match["comparison"], cutoff=cutoff)
    name, separator, values = (text, "", "") if is_header else text.partition("=")
    column = _find_column(corpus, name, "--target")
    if not separator:
        return Target(column)
    first_positive, *tokens = re.split(r":(yes|no)=", values)
    pairs = list(zip(tokens[0::2], tokens[1::2], strict=True))
    positive, negative = ([value for key, value in pairs if key == side] for side in ("yes", "no"))
    return Target(column, (first_positive, *positive), tuple(negative))


def _describe_target(target: Target, corpus: Corpus) -> str:
    header = corpus.get_header(target.column)
    if target.comparison:
        return f"{header} {_COMPARISON_WORDS[target.comparison]} {target.cutoff:g}"
    return f"{header} ({' or '.join(target.positive)})" if target.positive else header


def _find_column(corpus: Corpus, header: str, flag: str) -> str:
    return table_io.find_column(list(corpus.cells), header, flag, corpus.source)


def _resolve_column_options(
    corpus: Corpus,
    label_column: str,
    date_column: str | None,
    metadata_flag: Sequence[str] | None,
    match_on_flag: Sequence[str] | None,
) -> columns.ColumnOptions:
    def find_columns(headers: Sequence[str] | None, flag: str) -> list[str] | None:
        if headers is None:
            return None
        names = [_find_column(corpus, header, flag) for header in headers]
        if label_column in names:
            raise DataError(f"{flag} includes {label_column}, which is the label. Remove it from the list.")
        return list(dict.fromkeys(names))

    names, match_on = find_columns(metadata_flag, "--metadata"), find_columns(match_on_flag, "--match_on")
    if names is not None or corpus.is_user_table:
        return columns.ColumnOptions(names, match_on, date_column, label_column)
    names = [name for name in corpus.default_metadata if name != label_column]
    return columns.ColumnOptions(names, match_on, date_column, label_column, "This corpus's list of metadata")


def _find_units(
    corpus: Corpus, table: Table, times: RecordingTimes, labels: pd.Series, unit: Unit
) -> tuple[pd.DataFrame, list[str]]:
    """Returns each row's `unit_id`. For visits, also returns the rest of `Visits.rows`, and their note."""
    row_ids = corpus.get_row_ids()
    if not unit.is_longitudinal:
        return row_ids["participant"].to_frame("unit_id"), []
    corpus_visits = visits.find_visits(table, row_ids, times, corpus.recordings["submission"], labels)
    return corpus_visits.rows, [corpus_visits.note]


def _create_filler(corpus: Corpus, unit_ids: pd.Series, times: pd.Series, unit: Unit) -> BlankFiller:
    row_ids = corpus.get_row_ids()
    row_keys = pd.Series(row_ids.index, row_ids.index).map("row {}".format)
    if not corpus.is_user_table:
        visit_ids = person_ids = row_keys  # a public corpus's blanks are never filled
    elif unit.is_longitudinal:
        visit_ids, person_ids = unit_ids, row_ids["participant"]
    else:
        keys = (
            row_ids["visit"].replace("", None).fillna(times.map(str, "ignore").astype(str)).fillna(row_keys)
        )
        visit_ids, person_ids = unit_ids + "\n" + keys, unit_ids
    is_recorded = row_ids.index.isin(corpus.recordings.index)
    return BlankFiller(
        pd.factorize(visit_ids)[0], pd.factorize(person_ids)[0], is_recorded, unit.is_longitudinal
    )


def _check_ids(
    corpus: Corpus, table: Table, days: pd.Series, labels: _Labels, unit_ids: pd.Series, unit: Unit
) -> list[str]:
    """Checks every row of a user's table for id conflicts, without filling blanks. Returns notes."""
    if corpus.row_ids is None:
        return []
    unfilled_columns = {
        name: metadata.read_column(table.get_column(name), None, np.arange(len(table.cells)))
        for name in column_names.get_matching_columns(sorted(table.cells))
    }
    rows = corpus.row_ids.assign(
        unit_id=unit_ids, day=days, label=labels.rows["label"], is_filled=labels.is_filled
    )
    return participants.check_id_conflicts(table, rows, unfilled_columns, unit.is_longitudinal)


def _get_non_test_labels(recordings: pd.DataFrame, rows: pd.DataFrame) -> pd.Series:
    """Returns labels by unit, except those of the user's test set, which must not affect column selection."""
    is_included = rows["label"].notna() & ~rows["has_label_conflict"]
    if "split" in recordings and (recordings["split"] != "test").any():
        test_participants = recordings.loc[recordings["split"] == "test", "participant"]
        is_included &= ~recordings["participant"].isin(test_participants)
    return rows[is_included].groupby("unit_id")["label"].first()


def _complete_roles(corpus: Corpus, roles: Sequence[ColumnRole]) -> Iterator[ColumnRole]:
    """Yields a role for every column in table order. A reason quotes the header if that was normalised."""
    roles_by_name = {role.column: role for role in roles}
    for name in corpus.headers or corpus.cells.columns:
        role = roles_by_name.get(name, ColumnRole(name, columns.LEFT_OUT, _UNUSED_COLUMN_REASON))
        header = corpus.get_header(name)
        suffix = "" if header.lower() in ("", name) else f" Its header is {header!r}."
        yield ColumnRole(name, role.role, role.reason + suffix)


def _fill_labels(
    corpus: Corpus, target: Target, parsed: ParsedLabels, unit: Unit, unit_ids: pd.Series, filler: BlankFiller
) -> _Labels:
    """Fills blank labels, and detects conflicting ones. `unit_ids` covers every row of the table."""
    cells, task = corpus.cells[target.column], parsed.task
    description = f"Label: {target.column}{parsed.description}"
    if unlabelled := value_parsing.format_values(cells[parsed.labels.isna()]):
        description += f" No label: {unlabelled}."
    is_unopened, notes = _find_unopened_forms(corpus, target.column)
    labels = parsed.labels.mask(is_unopened)

    is_blank = value_parsing.map_unique(cells, value_parsing.is_blank).astype(bool) | is_unopened
    codes = np.where(is_blank, blanks.BLANK_CODE, pd.factorize(labels, use_na_sentinel=False)[0])
    sources = filler.find_label_sources(codes, labels.notna().to_numpy())
    rows = pd.DataFrame({"label": labels.to_numpy()[sources], "label_value": ""}, cells.index)
    if parsed.has_subtypes:
        rows["label_value"] = np.array(value_parsing.normalise_column(target.column, cells), object)[sources]
    is_filled = labels.isna() & rows["label"].notna()
    if filled_count := is_filled[corpus.recordings.index].sum():
        notes.append(f"{filled_count} blank labels were filled from other rows of the same {unit.noun}.")

    is_varying = labels.groupby(unit_ids).transform("nunique") > 1
    rows["has_label_conflict"] = is_varying & task.has_classes
    if is_varying.any() and not task.has_classes:
        advice = "" if unit.is_longitudinal else " To score each visit by itself, add --unit=visit."
        notes.append(
            f"For {unit_ids[is_varying].nunique()} of the {unit.plural}, the rows differ in "
            f"their label, so the mean estimate is compared with the mean label.{advice}"
        )
    return _Labels(rows, is_filled, parsed.task, description, notes)


def _find_unopened_forms(corpus: Corpus, column: str) -> tuple[pd.Series, list[str]]:
    """Returns a mask of the rows in which the REDCap checkbox `column` has no response, and any note.

    REDCap exports 0 for an unchecked box, and also for a box whose form was never opened.
    """
    table = corpus.cells
    question, state_column = _get_checkbox_question(corpus, column), _find_state_column(table, column)
    if question is None or state_column is None:
        return pd.Series(False, table.index), []
    checkboxes = [name for name in table if _get_checkbox_question(corpus, name) == question]
    has_checked_box = table[checkboxes].map(value_parsing.parse_yes_no).isin(["yes", "checked"]).any(axis=1)
    is_completed = table[state_column].str.lower().isin(_COMPLETED_STATES)
    # Some studies never mark a form as complete, and then its state is uninformative.
    is_unopened = ~is_completed & ~has_checked_box & (table[column] != "") & is_completed.any()
    note = (
        f"{is_unopened.sum()} rows give no label, because {state_column} says that the form of {column} was "
        f"not filled in and none of its boxes is ticked. If they are negatives, remove {state_column}."
    )
    return is_unopened, [note] if is_unopened.any() else []


def _get_checkbox_question(corpus: Corpus, column: str) -> str | None:
    match = _CHECKBOX_HEADER.fullmatch(corpus.get_header(column))
    return match[1] if match else None


def _find_state_column(table: pd.DataFrame, column: str) -> str | None:
    """Returns the column FORM_complete that follows the fields of each form in a REDCap export."""
    for name in table.columns[table.columns.get_loc(column) + 1 :]:
        if "complete" in name.split("_") and table[name].str.lower().isin(_FORM_STATES).all():
            return str(name)
    return None
