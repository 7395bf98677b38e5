"""The user's columns as values, numbers and categories, in separate tables to avoid name collisions."""

import dataclasses
from collections.abc import Mapping

import numpy as np
import pandas as pd

from asthma_tf.data.blanks import BLANK_CODE, BlankFiller
from asthma_tf.tables import column_names, dates, value_parsing
from asthma_tf.tables.table_io import SourceColumn

MAX_CATEGORIES = 30
RARE_CATEGORY = "(rarer)"
# A column with at most this many distinct numbers holds codes, such as 1 to 5, and not measurements.
_MAX_NUMBERED_CATEGORIES = 6
_VALUE_SEPARATOR = " + "
# If a band held a larger fraction of the people, it would neither balance a split nor be a useful subgroup.
_MAX_AGE_BAND_FRACTION = 0.25
_MAX_AGE_YEARS = 120


@dataclasses.dataclass(frozen=True)
class MetadataColumn:
    """A parsed column. Each array has shape [rows]."""

    values: np.ndarray  # canonical text
    valid_values: np.ndarray  # the same, with "" instead of each missing-value code
    numbers: np.ndarray | None  # for measurements and dates, with NaN in any other cell
    is_date: bool
    filled_count: int  # blank cells that were filled from another row
    display_values: Mapping[str, str]  # by canonical value, the text of its first cell


@dataclasses.dataclass(frozen=True)
class ColumnDisplay:
    """A column's header and values as the user wrote them."""

    header: str
    display_values: Mapping[str, str] = dataclasses.field(default_factory=dict)
    is_date: bool = False

    def format_value(self, value: str) -> str:
        parts = value.split(_VALUE_SEPARATOR)
        return _VALUE_SEPARATOR.join(self.display_values.get(part, part) for part in parts)


@dataclasses.dataclass(frozen=True)
class Metadata:
    """Three views of the user's columns. They have a common index, of recordings or of units."""

    values: pd.DataFrame  # text, for every column that is checked for confounding
    numbers: pd.DataFrame  # for those of them that hold measurements or dates
    categories: pd.DataFrame  # text with numbers in bands, for `columns` and `match_on`
    columns: tuple[str, ...]  # those that stratify the split and are predicted by --aux
    match_on: tuple[str, ...]
    displays: Mapping[str, ColumnDisplay] = dataclasses.field(default_factory=dict)  # of `categories`
    # Columns that are left out of the baseline, by --metadata or because they may restate the label.
    omitted: tuple[str, ...] = ()

    @property
    def baseline_columns(self) -> list[str]:
        return list(dict.fromkeys([*self.columns, *self.match_on]))

    def aggregate_by_unit(self, unit_ids: pd.Series) -> Metadata:
        """Aggregates the recordings in the index of `unit_ids`.

        Numbers are averaged. Several text values, such as two phones, are joined into one: `android + ios`.
        """
        return dataclasses.replace(
            self,
            values=join_values_by_unit(self.values.loc[unit_ids.index], unit_ids),
            numbers=self.numbers.loc[unit_ids.index].groupby(unit_ids, sort=False).mean(),
            categories=join_values_by_unit(self.categories.loc[unit_ids.index], unit_ids),
        )

    def select(self, index: pd.Index | pd.Series) -> Metadata:
        tables = {name: getattr(self, name).loc[index] for name in ("values", "numbers", "categories")}
        return dataclasses.replace(self, **tables)


def read_column(column: SourceColumn, filler: BlankFiller | None, row_indices: np.ndarray) -> MetadataColumn:
    """Parses `column`, fills its blanks if there is a `filler`, and returns the rows at `row_indices`."""
    name, sources = column.name, row_indices
    cell_codes, distinct_cells = pd.factorize(column.cells.to_numpy(object))
    values = np.array(value_parsing.normalise_column(name, distinct_cells), object)
    if filler:
        is_blank = [value_parsing.is_blank(cell) for cell in distinct_cells]
        value_codes = np.where(is_blank, BLANK_CODE, pd.factorize(values)[0])
        is_trait = column_names.infer_trait(name) in ("age", "sex")
        sources = filler.find_sources(value_codes[cell_codes], is_trait)[row_indices]
    codes, filled_count = cell_codes[sources], int(np.count_nonzero(sources != row_indices))

    missing_codes = value_parsing.find_missing_codes(name, set(values))
    missing_codes.update(map(value_parsing.canonicalise_value, column.options.missing_values or ()))
    valid_values = np.array(["" if value in missing_codes else value for value in values], object)
    is_date = dates.is_date_column(valid_values[valid_values != ""])
    numbers = _parse_numbers(valid_values, is_date)
    is_measurement = len(np.unique(numbers[~np.isnan(numbers)])) > _MAX_NUMBERED_CATEGORIES
    is_mostly_numeric = np.isfinite(numbers[codes]).sum() > np.count_nonzero(valid_values[codes] != "") / 2
    is_numeric = is_mostly_numeric and (is_measurement or column_names.infer_trait(name) == "age")
    reversed_pairs = zip(valid_values[::-1], distinct_cells[::-1], strict=True)
    originals = {value: cell.strip() for value, cell in reversed_pairs if value}
    measurements = numbers[codes] if is_numeric else None
    return MetadataColumn(values[codes], valid_values[codes], measurements, is_date, filled_count, originals)


def build_metadata(columns: Mapping[str, MetadataColumn], participant_ids: pd.Series) -> Metadata:
    """Returns the metadata by recording with all of `columns`, before any is selected or matched on."""
    index, person_indices = participant_ids.index, pd.factorize(participant_ids)[0]
    values = _build_table({name: column.values for name, column in columns.items()}, index)
    numbers = {name: column.numbers for name, column in columns.items() if column.numbers is not None}
    categories = {name: _categorise_column(name, column, person_indices) for name, column in columns.items()}
    return Metadata(values, _build_table(numbers, index, float), _build_table(categories, index), (), ())


def join_values_by_unit(table: pd.DataFrame, unit_ids: pd.Series) -> pd.DataFrame:
    """Returns a row for each unit, in order of appearance, in which its distinct values are joined."""
    unit_indices, distinct_ids = pd.factorize(unit_ids)
    cells = table.to_numpy(object)
    joined = cells[np.unique(unit_indices, return_index=True)[1]]
    value_sets: dict[tuple[int, int], set[str]] = {}
    for row, column in zip(*np.nonzero(cells != joined[unit_indices]), strict=True):
        index = (unit_indices[row], column)
        value_sets.setdefault(index, {joined[index]}).add(cells[row, column])
    for index, values in value_sets.items():
        joined[index] = _VALUE_SEPARATOR.join(sorted(values - {""}))
    return pd.DataFrame(joined, distinct_ids, table.columns, dtype=object)


def pool_rare_categories(values: pd.Series) -> pd.Series:
    """Pools all but the MAX_CATEGORIES most frequent values, to keep a one-hot encoding small."""
    frequent_values = values.value_counts().index[:MAX_CATEGORIES]
    return values.where(values.isin(frequent_values) | (values == ""), RARE_CATEGORY)


def infer_age_units_per_year(ages: np.ndarray) -> int:
    """Returns 1, 12 or 365 for `ages` in years, months or days."""
    high_age = np.nanquantile(ages, 0.95)
    return 1 if high_age <= _MAX_AGE_YEARS else 12 if high_age <= 12 * _MAX_AGE_YEARS else 365


def _build_table(arrays: Mapping[str, np.ndarray], index: pd.Index, dtype: type = object) -> pd.DataFrame:
    """Builds the table in one block of memory, which is fast even for thousands of columns."""
    block: np.ndarray = np.array(list(arrays.values()), dtype).reshape(len(arrays), len(index))
    return pd.DataFrame(block.T, index, list(arrays), dtype=dtype)


def _parse_numbers(values: np.ndarray, is_date: bool) -> np.ndarray:
    """Parses dates into days, and `34 years` into 34 if no other unit occurs in `values`."""
    if is_date:
        return np.floor(dates.parse_times(pd.Series(values, dtype=str)).to_numpy())
    numbers = np.array([value_parsing.parse_number(value) for value in values])
    unparsed_indices, pattern = np.flatnonzero(np.isnan(numbers)), value_parsing.NUMBER_WITH_UNIT
    matches = {index: match for index in unparsed_indices if (match := pattern.fullmatch(values[index]))}
    if len({match[2] for match in matches.values()}) == 1:
        numbers[list(matches)] = [value_parsing.parse_number(match[1]) for match in matches.values()]
    return numbers


def _categorise_column(name: str, column: MetadataColumn, person_indices: np.ndarray) -> np.ndarray:
    """Returns [rows] categories, with ages in bands and other measurements in quartiles."""
    if column.numbers is None or column_names.is_site_or_device(name):
        return _pool_free_text(column.valid_values, person_indices)
    has_number = ~np.isnan(column.numbers)
    numbers, categories = column.numbers[has_number], column.valid_values.copy()
    medians = _compute_lower_medians(numbers, person_indices[has_number])
    if column_names.infer_trait(name) == "age":
        categories[has_number] = _assign_age_bands(numbers, medians)
    else:
        edges = np.unique(np.quantile(medians, [0.25, 0.5, 0.75], method="lower"))
        edge_texts = [dates.format_day(edge) if column.is_date else f"{edge:.10g}" for edge in edges]
        bin_names = [*(f"up to {text}" for text in edge_texts), f"over {edge_texts[-1]}"]
        categories[has_number] = np.take(bin_names, np.searchsorted(edges, numbers))
    return categories


def _pool_free_text(values: np.ndarray, person_indices: np.ndarray) -> np.ndarray:
    """Pools the values that only one person has, if there are over MAX_CATEGORIES distinct `values`."""
    codes, distinct = pd.factorize(values)
    if len(distinct) <= MAX_CATEGORIES:
        return values
    person_counts = np.bincount(np.unique(person_indices * len(distinct) + codes) % len(distinct))
    return np.where((person_counts[codes] > 1) | (values == ""), values, RARE_CATEGORY)


def _compute_lower_medians(numbers: np.ndarray, person_indices: np.ndarray) -> np.ndarray:
    """Returns [people] medians, so that a person with many recordings does not shift the bands."""
    order = np.lexsort([numbers, person_indices])
    _, starts, counts = np.unique(person_indices[order], return_index=True, return_counts=True)
    return numbers[order][starts + (counts - 1) // 2]


def _assign_age_bands(ages: np.ndarray, medians: np.ndarray) -> list[str]:
    """Returns each age's decade, or a narrower band if the people's `medians` are concentrated."""
    for years in (10, 5, 2, 1):
        width = years * infer_age_units_per_year(medians)
        if np.unique(medians // width, return_counts=True)[1].max() <= _MAX_AGE_BAND_FRACTION * len(medians):
            break
    starts = (ages // width * width).astype(int)
    return [f"{start}-{start + width - 1}" if width > 1 else str(start) for start in starts]
