"""Units of analysis: their weights, and the aggregation of recordings into people or visits.

Every table of recordings has three ids. `participant` is the person. `unit_id` is the key of a label and a
score: the person, or the visit. `group_id` identifies linked people, who form one independent sample.
"""

import enum
from collections.abc import Iterable

import numpy as np
import pandas as pd
from scipy import sparse

BALANCING_WEIGHT = "balancing_weight"  # an optional column, which multiplies each row's weight
_UNIT_COLUMNS = ["participant", "unit_id", "group_id", "submission", "time", "split", "fold", "label"]
_UNIT_COLUMNS.append(BALANCING_WEIGHT)


class Unit(enum.StrEnum):
    """The values of --unit. Under RECORDING, labels are still per person, but each recording has weight 1."""

    PERSON = "person"
    VISIT = "visit"
    RECORDING = "recording"

    @property
    def is_longitudinal(self) -> bool:
        """Whether a person has several units, each with its own label, `submission` and `time`."""
        return self is Unit.VISIT

    @property
    def noun(self) -> str:
        return "visit" if self.is_longitudinal else "person"

    @property
    def plural(self) -> str:
        return "visits" if self.is_longitudinal else "people"

    @property
    def id_columns(self) -> list[str]:
        """The columns that identify a unit in the user's files."""
        return ["participant", "submission"] if self.is_longitudinal else ["participant"]

    def compute_weights(self, rows: pd.DataFrame) -> np.ndarray:
        """Returns [rows] weights, which sum to 1 per person or, under RECORDING, are all 1."""
        weights = np.ones(len(rows)) if self is Unit.RECORDING else compute_person_weights(rows)
        return weights * np.asarray(rows.get(BALANCING_WEIGHT, 1.0))


def compute_person_weights(rows: pd.DataFrame) -> np.ndarray:
    """Returns [rows] weights that sum to 1 for each participant, divided equally among their units."""
    person_indices, unit_indices = pd.factorize(rows["participant"])[0], pd.factorize(rows["unit_id"])[0]
    first_rows = np.unique(unit_indices, return_index=True)[1]
    units_per_person = np.bincount(person_indices[first_rows])
    return 1 / (np.bincount(unit_indices)[unit_indices] * units_per_person[person_indices])


def aggregate_by_unit(rows: pd.DataFrame, columns: Iterable[str]) -> pd.DataFrame:
    """Returns a row for each unit, in order of appearance, with its ids and the means of `columns`."""
    table = rows.loc[~rows["unit_id"].duplicated(), rows.columns.intersection(_UNIT_COLUMNS)]
    unit_indices = pd.factorize(rows["unit_id"])[0]
    by_unit = rows[list(columns)].astype(float).groupby(unit_indices)
    # Clipping prevents rounding error from breaking a tie between units whose scores are all equal.
    means = by_unit.mean().clip(by_unit.min(), by_unit.max())
    return table.reset_index(drop=True).assign(**means, recordings=np.bincount(unit_indices))


def compute_group_means(values: np.ndarray, group_indices: np.ndarray) -> np.ndarray:
    """Averages [rows, features] into [groups, features]. `group_indices` is zero-based."""
    weights = (1 / np.bincount(group_indices)[group_indices]).astype(np.float32)
    return sparse.csr_array((weights, (group_indices, np.arange(len(group_indices))))) @ values
