"""Tests which columns are associated with a label, as categories or as ordered quantile bins."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import sparse

from asthma_tf.data.metadata import Metadata

# Narrower bins would contain only one class. Wider bins would hide a local effect.
_PEOPLE_PER_BIN, _MIN_BINS, _MAX_BINS = 15, 4, 20
_TARGET_BATCH_SIZE = 50  # bounds the memory
PERMUTATION_COUNT = 399
# The probability that any column that is independent of the label is reported as a predictor.
_FAMILY_WISE_ERROR_RATE = 0.02


@dataclasses.dataclass(frozen=True)
class Stratification:
    """A column's strata. Numbers are stratified by value and by quantile: 1 to 40 may be clinics or ages."""

    column: str
    strata: np.ndarray  # [people], numbered from 0
    numbers: np.ndarray | None = None  # [people], if the strata are bins of these


@dataclasses.dataclass(frozen=True)
class StratificationSet:
    items: list[Stratification]

    @classmethod
    def from_columns(cls, metadata: Metadata, columns: Sequence[str]) -> StratificationSet:
        items = []
        for name in columns:
            items.append(Stratification(name, stratify_by_value(metadata.values[name].to_numpy())))
            if name in metadata.numbers:
                numbers = metadata.numbers[name].to_numpy()
                items.append(Stratification(name, stratify_by_quantile(numbers), numbers))
        return cls([item for item in items if item.strata.any()])

    def compute_association(self, indices: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Returns [items, targets] z-scores among the people at `indices`, for `targets` [indices, targets].

        Each is the larger of those of the chi-squared test across the strata and the test for a trend.
        """
        membership, offsets = self._membership[:, indices], self._stratum_offsets
        sizes = membership.sum(axis=1)[:, None]
        dof = np.maximum(np.add.reduceat(sizes > 0, offsets, dtype=int) - 1, 1)
        ranks, z_scores = _standardise_columns(self._ranks[indices]), []
        for start in range(0, targets.shape[1], _TARGET_BATCH_SIZE):
            batch = _standardise_columns(targets[:, start : start + _TARGET_BATCH_SIZE])
            chi_squared = np.add.reduceat((membership @ batch) ** 2 / np.maximum(sizes, 1), offsets)
            trend = (ranks.T @ batch) ** 2 / len(indices)
            z_scores.append(np.maximum(_compute_z_score(chi_squared, dof), _compute_z_score(trend, 1)))
        return np.hstack(z_scores)

    def select_predictors(self, indices: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Returns whether each item predicts the label, by a max-T permutation test.

        `labels` is [indices, 1 + permutations], with the true labels first.
        """
        z_scores = self.compute_association(indices, labels)
        # Repeated visits inflate the statistic of a column that is constant within people.
        z_scores -= z_scores.mean(axis=1, keepdims=True).clip(min=0)
        z_scores /= z_scores.std(axis=1, keepdims=True).clip(min=1)
        null_maxima = z_scores[:, 1:].max(axis=0)
        critical_value = np.quantile(null_maxima, 1 - _FAMILY_WISE_ERROR_RATE, method="higher")
        return z_scores[:, 0] > critical_value + 1e-4  # rounding must not make a tie significant

    @functools.cached_property
    def _stratum_offsets(self) -> np.ndarray:
        counts = np.array([item.strata.max() + 1 for item in self.items])
        return np.cumsum(counts) - counts

    @functools.cached_property
    def _membership(self) -> sparse.csc_array:
        """[strata of all items, people] indicators."""
        strata = np.column_stack([item.strata for item in self.items]) + self._stratum_offsets
        starts = np.arange(len(strata) + 1) * len(self.items)
        return sparse.csc_array((np.ones(strata.size, np.float32), strata.ravel(), starts))

    @functools.cached_property
    def _ranks(self) -> np.ndarray:
        """[people, items] centred bin indices, with 0 where there is no number."""
        ranks = np.zeros((len(self.items[0].strata), len(self.items)), np.float32)
        for index, item in enumerate(self.items):
            if item.numbers is not None:
                is_known = ~np.isnan(item.numbers)
                ranks[is_known, index] = item.strata[is_known] - item.strata[is_known].mean()
        return ranks


def stratify_by_value(values: np.ndarray) -> np.ndarray:
    """Returns a stratum for each distinct value. The values that occur only once form a single stratum."""
    codes = pd.factorize(values, use_na_sentinel=False)[0]
    return pd.factorize(np.where(np.bincount(codes)[codes] > 1, codes, -1))[0]


def stratify_by_quantile(numbers: np.ndarray) -> np.ndarray:
    """Returns bin indices in ascending order, with a last bin for NaN."""
    is_known = ~np.isnan(numbers)
    if not is_known.any():
        return np.zeros(len(numbers), int)
    bin_count = np.clip(is_known.sum() // _PEOPLE_PER_BIN, _MIN_BINS, _MAX_BINS)
    edges = np.quantile(numbers[is_known], np.arange(1, bin_count) / bin_count)
    # A value that spans a whole quantile, such as 0 cigarettes, gets a separate bin.
    bin_indices = np.searchsorted(edges, numbers, "left") + np.searchsorted(edges, numbers, "right")
    is_single_edge = np.count_nonzero(edges == numbers[:, None], axis=1) == 1
    return np.unique(np.where(is_known, bin_indices - is_single_edge, 2 * bin_count), return_inverse=True)[1]


def _standardise_columns(columns: np.ndarray) -> np.ndarray:
    centred = columns - columns.mean(axis=0)
    return (centred / np.maximum(centred.std(axis=0), 1e-9)).astype(np.float32)


def _compute_z_score(chi_squared: np.ndarray, dof: np.ndarray | int) -> np.ndarray:
    """Applies the Wilson-Hilferty approximation, which makes tests with any degrees of freedom comparable."""
    variance = 2 / (9 * dof)
    return (np.cbrt(chi_squared / dof) - 1 + variance) / np.sqrt(variance)
