"""Assigns each column of a table its role, which columns.csv records.

Every column whose values repeat across people is checked for confounding, whatever its name. Names only
select the columns that are matched on by default. Label proxies and record numbers are kept out of the
metadata baseline, where they would score perfectly and mask the effect of the other columns. A second
baseline includes each omitted column that is not known to restate the label.
"""

import dataclasses
import re
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from scipy import special

from asthma_tf.data import metadata, participants
from asthma_tf.data.corpus import ColumnRole
from asthma_tf.data.metadata import Metadata, MetadataColumn
from asthma_tf.errors import DataError
from asthma_tf.tables import column_names
from asthma_tf.tasks.base import Task

MATCHED, METADATA, CHECKED, GROUP, LEFT_OUT = "matched", "metadata", "checked", "group", "left out"
_NAMED_ID_REASON = "It holds ids, so people who share a value stay on one side of every split."
_IMPLICIT_ID_REASON = (
    "Small sets of people share a value and their label, as one person does under several ids. "
    "They stay on one side of every split."
)
_MAX_ID_CORRELATION = 0.5  # with the label, for an implicit id that is a number
_MIN_GROUPS_PER_CLASS = 4  # for a split
_MIN_FREE_TEXT_VALUES = 11  # a column with fewer distinct values is always categorical
_RECORD_NUMBER_NAME = re.compile(
    r"(.*_)?(id|record|rec|no|nr|num|number|index|idx|row|serial|seq|sequence|order|code|mrn|key)"
)
_MIN_RECORD_NUMBERS = 12
# A label proxy separates the classes with at least this balanced accuracy.
_MIN_PROXY_ACCURACY = 0.97
# In a small sample, any column may correlate with the label by chance.
_MAX_PROXY_P_VALUE = 0.01
_MIN_PROXY_CORRELATION = 0.995  # of ranks, with a numeric label
_RESTATED_REASON = (
    "It restates the label: it separates the classes, and a value names the label or one class is blank."
)
_FREE_TEXT_REASON = "Most of its values belong to one person each, as free text does."


@dataclasses.dataclass(frozen=True)
class ColumnOptions:
    """The selections that do not depend on the columns' content. None selects the default."""

    metadata: Sequence[str] | None
    match_on: Sequence[str] | None
    date_column: str | None
    label_column: str
    metadata_source: str = "--metadata"


@dataclasses.dataclass(frozen=True)
class RoleAssignment:
    roles: list[ColumnRole]
    metadata: Metadata
    ids: pd.DataFrame  # by recording, the keys in each column whose role is GROUP
    notes: list[str]


def assign_roles(
    columns: Mapping[str, MetadataColumn],
    id_keys: Mapping[str, pd.Series],
    participant_ids: pd.Series,
    unit_ids: pd.Series,
    unit_labels: pd.Series,
    task: Task,
    options: ColumnOptions,
) -> RoleAssignment:
    """Assigns the roles, and builds the metadata. `id_keys` covers the columns that look like ids.

    `unit_labels` is by unit, and has only the units whose labels may affect the selection of columns.
    The other arguments are by recording.
    """
    contrasts = task.get_contrasts(unit_labels)
    recording_metadata = metadata.build_metadata(columns, participant_ids)
    unit_metadata = recording_metadata.aggregate_by_unit(unit_ids)
    match_on, notes = _resolve_match_on(unit_metadata, options)
    # An id belongs to a person, so id detection uses each person's first visit and predominant label.
    unit_participants = participant_ids.groupby(unit_ids).first()[contrasts.index]
    first_visits = unit_metadata.select(unit_participants.drop_duplicates().index)
    positive_fractions = contrasts.iloc[:, 0].groupby(unit_participants, sort=False).mean()
    labels = (positive_fractions > positive_fractions.mean()).astype(int)
    targets = contrasts if task.has_classes else unit_labels.rank().to_frame()
    person_targets = targets.groupby(unit_participants, sort=False).mean()

    roles, ids = [], {}
    for name, column in columns.items():
        keys = None
        if name == participants.GROUP_COLUMN:
            keys = _validate_group_keys(id_keys[name], participant_ids, labels)
        elif name in id_keys:
            keys = participants.drop_placeholder_ids(id_keys[name], participant_ids)
        elif (
            name not in match_on
            and not column.is_date
            and _has_implicit_ids(name, first_visits, person_targets)
        ):
            keys = pd.Series(column.values, participant_ids.index)
        if keys is None:
            role, reason = _infer_role(name, column, unit_metadata, unit_labels, task, match_on, options)
        else:
            role, reason = GROUP, _NAMED_ID_REASON if name in id_keys else _IMPLICIT_ID_REASON
            ids[name] = keys
        roles.append(ColumnRole(name, role, reason + _describe_replaced_cells(column)))

    baseline_columns = options.metadata
    if baseline_columns is None:
        # Sorted, so that the order of the columns changes neither the partitions nor the model.
        baseline_columns = sorted(role.column for role in roles if role.role in (MATCHED, METADATA))
    category_columns = list(dict.fromkeys([*baseline_columns, *match_on]))
    check_only_columns = [role.column for role in roles if role.role in (CHECKED, "date")]
    inferred_ids = [name for name in ids if not participants.is_id_column_name(name)]
    checked_columns = sorted({*category_columns, *check_only_columns, *inferred_ids})
    harmless_reasons = (_RESTATED_REASON, _FREE_TEXT_REASON)
    omitted_columns = [
        role.column for role in roles if role.role == CHECKED and not role.reason.startswith(harmless_reasons)
    ]
    selected_metadata = Metadata(
        recording_metadata.values[checked_columns],
        recording_metadata.numbers[[name for name in checked_columns if name in recording_metadata.numbers]],
        recording_metadata.categories[category_columns],
        tuple(baseline_columns),
        tuple(match_on),
        omitted=tuple(sorted(omitted_columns)),
    )
    return RoleAssignment(roles, selected_metadata, pd.DataFrame(ids, participant_ids.index), notes)


def _resolve_match_on(unit_metadata: Metadata, options: ColumnOptions) -> tuple[Sequence[str], list[str]]:
    """Returns the columns to match on, and a note for each default column that is too sparse."""
    if options.match_on is not None:
        return options.match_on, []
    names, notes = [], []
    for name in column_names.get_matching_columns(sorted(unit_metadata.categories)):
        values = unit_metadata.categories[name]
        value_count = int((values != "").sum())
        if values.nunique() < 2 or not value_count:
            continue
        if value_count < len(values) / 2:
            notes.append(
                f"The column {name} is not matched on: only {value_count} of {len(values)} people have a "
                "value. If a value is meant to hold for the rows below it, write it in each of them."
            )
        else:
            names.append(name)
    return names, notes


def _has_implicit_ids(name: str, person_metadata: Metadata, targets: pd.DataFrame) -> bool:
    """`targets` has each person's class indicators, or the rank of their numeric label."""
    if not participants.is_implicit_id(person_metadata.values[name].to_numpy(), targets.to_numpy()):
        return False
    if (numbers := person_metadata.numbers.get(name)) is None:
        return True
    # Equal values of a measurement also have equal labels, if it is correlated with the label.
    correlations = targets.corrwith(numbers.rank().set_axis(targets.index))
    return not (numbers % 1).any() and not (correlations.abs() > _MAX_ID_CORRELATION).any()


def _validate_group_keys(keys: pd.Series, participant_ids: pd.Series, labels: pd.Series) -> pd.Series | None:
    """Returns `keys`, or None if the column `group` only restates the classes, as patient and control do."""
    group_ids = participants.link_by_ids(participant_ids, keys.to_frame())
    group_ids = group_ids.groupby(participant_ids).first()[labels.index]
    if group_ids.groupby(labels).nunique().min() >= _MIN_GROUPS_PER_CLASS or group_ids.is_unique:
        return keys
    if (labels.groupby(group_ids).nunique() == 1).all():
        return None
    raise DataError(
        f"The column group names people who must be in the same partition, and {group_ids.nunique()} "
        "groups are too few to split. If it means something else, such as the arm of a trial, rename it."
    )


def _infer_role(
    name: str,
    column: MetadataColumn,
    unit_metadata: Metadata,
    unit_labels: pd.Series,
    task: Task,
    match_on: Sequence[str],
    options: ColumnOptions,
) -> tuple[str, str]:
    """Returns the role of a column that holds no ids, and the reason for it."""
    if name in match_on:
        is_default = options.match_on is None
        return MATCHED, "Its name is that of a usual confounder." if is_default else "--match_on names it."
    if options.metadata is not None and name in options.metadata:
        return METADATA, f"{options.metadata_source} names it."
    if name == options.date_column:
        return "date", "It is the date of the recording."

    values = unit_metadata.values[name].to_numpy()
    codes, distinct = pd.factorize(values)
    if len(distinct) == 1:
        return LEFT_OUT, "Everyone has the same value." if distinct[0] else "It is empty."
    numbers = unit_metadata.numbers.get(name)
    if column.numbers is not None:
        if _is_record_number(name, numbers.to_numpy()) or _is_record_number(name, column.numbers):
            return LEFT_OUT, "It is a record number, which no two people share."
    elif len(distinct) >= _MIN_FREE_TEXT_VALUES:
        is_repeated = np.bincount(codes)[codes] > 1
        if not is_repeated.any():
            return LEFT_OUT, "No two people share a value."
        if is_repeated[values != ""].mean() < 0.5:
            return CHECKED, _FREE_TEXT_REASON

    categories = unit_metadata.categories[name].loc[unit_labels.index].to_numpy()
    labelled_numbers = None if numbers is None else numbers.loc[unit_labels.index].to_numpy()
    if task.has_classes:
        contrasts = task.get_contrasts(unit_labels).to_numpy().T
        separated = [labels for labels in contrasts if _is_label_proxy(categories, labelled_numbers, labels)]
        class_values = [categories[labels == label] for labels in separated for label in (0, 1)]
        label_names = {
            name.casefold() for name in (options.label_column, *task.classes) if name[:1].isalpha()
        }
        if any((values == "").all() or not label_names.isdisjoint(values) for values in class_values):
            return CHECKED, _RESTATED_REASON
        if separated:
            return CHECKED, "It may restate the label: it separates the classes, or varies in only one."
    elif numbers is not None and abs(numbers.rank().corr(unit_labels.rank())) >= _MIN_PROXY_CORRELATION:
        return CHECKED, "It may restate the label, since it ranks the people as the label does."
    if options.metadata is not None:
        return CHECKED, f"{options.metadata_source} does not name it."
    value_type = "categories" if numbers is None else "dates" if column.is_date else "numbers"
    return METADATA, f"It holds {value_type}."


def _describe_replaced_cells(column: MetadataColumn) -> str:
    """Returns sentences to append, about filled blanks and missing-value codes."""
    sentences = ""
    if column.filled_count:
        sentences += f" {column.filled_count} blank cells took their value from the person's other rows."
    if missing_codes := sorted(set(column.values[column.values != column.valid_values])):
        sentences += f" These values count as missing: {', '.join(missing_codes)}."
    return sentences


def _is_record_number(name: str, numbers: np.ndarray) -> bool:
    """Detects integers that are almost all distinct, and either named like an id or mostly consecutive."""
    numbers = numbers[~np.isnan(numbers)]
    distinct = np.unique(numbers)
    if len(distinct) < max(_MIN_RECORD_NUMBERS, 0.95 * len(numbers)) or (distinct % 1 != 0).any():
        return False
    return bool(_RECORD_NUMBER_NAME.fullmatch(name) or np.mean(np.diff(distinct) == 1) >= 0.7)


def _is_label_proxy(categories: np.ndarray, numbers: np.ndarray | None, labels: np.ndarray) -> bool:
    """Detects a proxy from its values, never from its name. Each argument has shape [units]."""
    if len(np.unique(labels)) < 2:
        return False
    counts = _build_contingency_table(categories, labels)
    # All of one class have the same value, as controls do in "age at diagnosis" or "severity".
    is_constant_in_class = (np.count_nonzero(counts, axis=0) == 1).any()
    if (is_constant_in_class or _is_separable(counts)) and _is_significant(counts):
        return True
    return numbers is not None and _is_separable_by_threshold(numbers, labels)


def _is_separable_by_threshold(numbers: np.ndarray, labels: np.ndarray) -> bool:
    """Returns whether one threshold separates the classes, which binning into quartiles could hide."""
    order = np.argsort(numbers)
    class_cdfs = [np.cumsum(labels[order] == label) / np.sum(labels == label) for label in (0, 1)]
    threshold = numbers[order][np.argmax(np.abs(class_cdfs[1] - class_cdfs[0]))]
    counts = _build_contingency_table(np.where(np.isnan(numbers), -1, numbers > threshold), labels)
    return _is_separable(counts) and _is_significant(counts)


def _build_contingency_table(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns counts of shape [distinct values, 2 classes]."""
    codes, distinct = pd.factorize(values)
    return np.bincount(2 * codes + labels, minlength=2 * len(distinct)).reshape(-1, 2)


def _is_separable(counts: np.ndarray) -> bool:
    return bool((counts / counts.sum(axis=0)).max(axis=1).sum() / 2 >= _MIN_PROXY_ACCURACY)


def _is_significant(counts: np.ndarray) -> bool:
    """Applies Pearson's chi-squared test."""
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
    chi_squared = np.sum((counts - expected) ** 2 / expected)
    return bool(special.chdtrc(len(counts) - 1, chi_squared) < _MAX_PROXY_P_VALUE)
