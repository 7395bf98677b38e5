"""Parses a column of measurements, and raises DataError for any cell that could be misread."""

import numpy as np
import pandas as pd

from asthma_tf.errors import DataError
from asthma_tf.tables import outliers, value_parsing
from asthma_tf.tables.table_io import SourceColumn

_AMBIGUOUS_COMMA = r"[-+]?[1-9]\d{0,2},\d{3}"


def parse_measurements(column: SourceColumn) -> pd.Series:
    """Returns a number for each cell, or NaN for a missing value or one outside --label_range."""
    texts = value_parsing.normalise_values(column.cells).str.replace("\N{MINUS SIGN}", "-")
    texts = texts.mask(column.is_missing(), "")
    parts = texts.str.extract(f"^{value_parsing.NUMBER_WITH_UNIT.pattern}$")
    is_plain = value_parsing.parse_numbers(texts).notna()
    digits, suffixes = texts.where(is_plain, parts[0].fillna("")), parts[1].mask(is_plain)
    values = value_parsing.parse_numbers(digits)
    is_missing = column.is_missing(
        value_parsing.map_unique(texts, value_parsing.is_missing_label).astype(bool)
    )
    advice = (
        "Give one number, or list it in --missing_values."
        if values.any()
        else "For names, use --task=classes."
    )
    column.raise_on_invalid_row(~np.isfinite(values) & ~is_missing, f"which is not a number. {advice}")
    if suffixes.nunique() > 1:
        modal_suffix = suffixes.mode()[0]
        message = f"but other rows are in {modal_suffix}. Use one unit throughout."
        column.raise_on_invalid_row(suffixes.notna() & (suffixes != modal_suffix), message)
    is_ambiguous = digits.str.fullmatch(_AMBIGUOUS_COMMA)
    if not digits[~is_ambiguous].str.contains(",").any():
        message = "where the comma may mark thousands or decimals. Use a point, or no separator."
        column.raise_on_invalid_row(is_ambiguous, message)

    if bounds := column.options.label_bounds:
        if not values.between(*bounds).any():
            raise DataError(
                f"--label_range={column.options.label_range} excludes every value of {column.name}, which "
                f"runs {describe_range(values)}."
            )
        return values.where(values.between(*bounds))
    keys = values.map("{:.15g}".format)
    usual_codes = value_parsing.find_missing_codes(column.name, set(keys[values.notna()]))
    values = values.mask(column.is_missing(keys.isin(usual_codes)))
    raise_on_outlier(column, values)
    return values


def raise_on_outlier(column: SourceColumn, values: pd.Series, labels: pd.Series | None = None) -> None:
    """Checks the `values` of `column` outside --label_range. Estimates are pooled with their `labels`."""
    pooled = values if labels is None else pd.concat([values, labels])
    people = pooled.index if column.participant_ids is None else column.participant_ids[pooled.index]
    # The rows of one person repeat a label, which would otherwise look like a frequent code.
    sample = (
        pd.DataFrame({"person": people.to_numpy(), "value": pooled.to_numpy()})
        .dropna()
        .drop_duplicates()["value"]
    )
    outlying_values = outliers.find_outliers(sample.to_numpy())
    is_outlier = values.isin(outlying_values)
    if labels is not None and labels.isin(outlying_values).all():
        is_outlier = ~is_outlier  # the estimates are all in another unit
    if bounds := column.options.label_bounds:
        is_outlier &= ~values.between(*bounds)
    if not is_outlier.any():
        return
    inliers, distinct = sample[~sample.isin(values[is_outlier])], values[is_outlier].unique()
    inlier_range, full_range = (f"{part.min():.15g}:{part.max():.15g}" for part in (inliers, sample))
    if len(distinct) <= outliers.MAX_OUTLIER_VALUES:
        codes = ",".join([*(column.options.missing_values or ()), *(f"{code:.15g}" for code in distinct)])
        advice = f"Correct them, or pass --missing_values={codes} to leave them out."
    else:
        advice = "Convert them to the same unit."
    column.raise_on_invalid_row(
        is_outlier,
        f"and the other values run from {inlier_range.replace(':', ' to ')}. Rows that far from them: "
        f"{is_outlier.sum()}. {advice} If they are real, pass --label_range={full_range}.",
    )


def describe_range(values: pd.Series) -> str:
    return f"from {values.min():g} to {values.max():g}, with a median of {values.median():g}"
