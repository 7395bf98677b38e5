"""Fills blank cells from other rows of the same visit, or of the same person."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd

BLANK_CODE = -1
# A column belongs to visits if it varies within over this fraction of the people. Fewer are typos.
_MAX_VARYING_FRACTION = 0.05


@dataclasses.dataclass(frozen=True)
class BlankFiller:
    """Each array has shape [rows]. The indices count from 0, in order of appearance."""

    visit_indices: np.ndarray
    person_indices: np.ndarray
    is_recorded: np.ndarray
    is_longitudinal: bool

    def find_label_sources(self, codes: np.ndarray, is_known: np.ndarray) -> np.ndarray:
        """As `find_fill_sources`, for a label or date. `is_known` is false for a blank and for "unknown"."""
        groupings = [self.visit_indices]
        if not self.is_longitudinal and self._is_person_level(np.where(is_known, codes, BLANK_CODE)):
            groupings.append(self.person_indices)
        return find_fill_sources(codes, groupings)

    def find_sources(self, codes: np.ndarray, is_trait: bool = False) -> np.ndarray:
        """As `find_fill_sources`. `is_trait` means that the column describes the person, as sex does."""
        groupings = [self.visit_indices]
        if (codes == BLANK_CODE).any() and (is_trait or self._is_person_level(codes)):
            groupings.append(self.person_indices)
        return find_fill_sources(codes, groupings)

    def _is_person_level(self, codes: np.ndarray) -> bool:
        rows = pd.DataFrame({"code": codes, "visit": self.visit_indices, "person": self.person_indices})
        is_first_visit = rows["visit"] == rows.groupby("person")["visit"].transform("first")
        has_value = codes != BLANK_CODE
        if self.is_longitudinal:
            # A single value among blanks is a checkbox of the visit, unless it has a row of its own.
            is_checkbox = len(set(codes[has_value])) == 1 and self.is_recorded[has_value].any()
            return bool(is_first_visit[has_value].all() and not is_checkbox)
        counts = rows[has_value].groupby("person")["code"].agg(["size", "nunique"])
        max_count = max(1, _MAX_VARYING_FRACTION * (counts["size"] > 1).sum())
        return bool((counts["nunique"] > 1).sum() <= max_count)


def encode_values(values: pd.Series) -> np.ndarray:
    """Returns the `codes` of `find_fill_sources`, for `values` in which a blank is "" or NaN."""
    return pd.factorize(values.mask(values == ""))[0]


def fill_blanks(values: pd.Series, groups: pd.Series) -> pd.Series:
    """Fills the blanks of `values` within `groups`, by the rules of `find_fill_sources`."""
    sources = find_fill_sources(encode_values(values), [pd.factorize(groups)[0]])
    return values.iloc[sources].set_axis(values.index)


def find_fill_sources(codes: np.ndarray, groupings: Sequence[np.ndarray]) -> np.ndarray:
    """Returns [rows] indices of the row that supplies each row's value: the row itself, unless it is blank.

    `codes` numbers the values from 0, with BLANK_CODE for an empty cell. An explicit "unknown" is a value,
    so it is never filled. Each grouping numbers the rows' groups from 0, and they are applied in order.
    A blank is filled only if all the non-blank rows of its group have the same value.
    """
    sources = np.arange(len(codes))
    for groups in groupings:
        filled_codes = codes[sources]
        non_blank = np.flatnonzero(filled_codes != BLANK_CODE)
        if len(non_blank) == len(codes):
            break
        group_sources = np.full(groups.max() + 1, BLANK_CODE)
        group_sources[groups[non_blank]] = non_blank
        conflicting = non_blank[filled_codes[non_blank] != filled_codes[group_sources[groups[non_blank]]]]
        group_sources[groups[conflicting]] = BLANK_CODE
        is_fillable = (filled_codes == BLANK_CODE) & (group_sources[groups] != BLANK_CODE)
        sources = np.where(is_fillable, sources[group_sources[groups]], sources)
    return sources
