"""Estimates with per-group influence values, from which their variance is computed.

This is the infinitesimal jackknife, which for an unweighted AU-ROC is DeLong's method. The independent
samples are groups of linked people, and not recordings. The influences of two estimates on the same groups
subtract to give the variance of their paired difference.
"""

import dataclasses
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from asthma_tf.metrics.ranking import Ranking, rank_by_fold
from asthma_tf.metrics.units import BALANCING_WEIGHT, Unit

# Under cross-validation each person is also in the other folds' training sets, which adds variance that fixed
# predictions omit. Near chance the two variance components are equal; above it this factor is conservative.
CROSS_VALIDATION_INFLATION = 2.0

# Maps [columns, ...] weighted means to [...] values of a statistic.
type Statistic = Callable[[np.ndarray], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Estimate:
    value: float
    influence: np.ndarray  # [groups]; its squares sum to the variance
    positives: float  # with `negatives`, the effective sample size of each class
    negatives: float
    inflation: float = 1.0  # the variance multiplier

    @property
    def sample_size(self) -> float:
        return min(self.positives, self.negatives)

    @property
    def variance(self) -> float:
        return float(self.influence @ self.influence)


@dataclasses.dataclass(frozen=True)
class Sample:
    """The rows that are scored. Every array has an entry for each row."""

    labels: np.ndarray
    folds: np.ndarray
    weights: np.ndarray
    group_indices: np.ndarray  # from 0
    group_count: int
    is_cross_validated: bool
    is_longitudinal: bool  # whether a group's label may change

    @classmethod
    def from_rows(
        cls, rows: pd.DataFrame, unit: Unit, is_cross_validated: bool = False, groups: pd.Index | None = None
    ) -> Sample:
        """Estimates are paired if their samples have the same `groups`, which lists every `group_id`."""
        groups = pd.Index(rows["group_id"].unique()) if groups is None else groups
        weights, ids = np.empty(len(rows)), rows.filter(["participant", "unit_id", BALANCING_WEIGHT])
        for indices in rows.groupby("fold").indices.values():  # a person can be in several folds
            weights[indices] = unit.compute_weights(ids.iloc[indices])
        labels, folds = rows["label"].to_numpy(), pd.factorize(rows["fold"])[0]
        arrays = labels, folds, weights, groups.get_indexer(rows["group_id"])
        return cls(*arrays, len(groups), is_cross_validated, unit.is_longitudinal)

    @property
    def inflation(self) -> float:
        return CROSS_VALIDATION_INFLATION if self.is_cross_validated else 1.0

    def select(self, indices: np.ndarray) -> Sample:
        groups, group_indices = np.unique(self.group_indices[indices], return_inverse=True)
        arrays = {name: getattr(self, name)[indices] for name in ("labels", "folds", "weights")}
        return dataclasses.replace(self, **arrays, group_indices=group_indices, group_count=len(groups))

    def estimate_by_jackknife(self, statistic: Statistic, values: np.ndarray) -> Estimate:
        """Estimates a statistic of the weighted means of `values` [rows, columns], leaving out each group."""
        group_weights = np.bincount(self.group_indices, self.weights, self.group_count)
        sums = np.array(
            [np.bincount(self.group_indices, self.weights * column, self.group_count) for column in values.T]
        )
        is_present, influence = group_weights > 0, np.zeros(self.group_count)
        count, totals = int(is_present.sum()), sums.sum(axis=1)
        if count > 1:
            remaining_weights = group_weights.sum() - group_weights[is_present]
            replicates = statistic((totals[:, None] - sums[:, is_present]) / remaining_weights)
            influence[is_present] = (replicates.mean() - replicates) * math.sqrt((count - 1) / count)
        value = float(statistic(totals / group_weights.sum())) if count else math.nan
        return Estimate(value, influence, count, count, self.inflation)

    def estimate_mean(self, values: np.ndarray) -> Estimate:
        return self.estimate_by_jackknife(operator.itemgetter(0), values[:, None])

    def build_estimate(self, value: float, row_influence: np.ndarray, weights: np.ndarray) -> Estimate:
        """Sums `row_influence` by group, for a design that fixes the size of each class in each fold."""
        influence = np.bincount(self.group_indices, row_influence, self.group_count)
        is_present = np.bincount(self.group_indices, weights, self.group_count) > 0
        strata = np.zeros(self.group_count, int)
        strata[self.group_indices] = 2 * self.folds + (0 if self.is_longitudinal else self.labels)
        strata = strata[is_present]
        sizes = np.bincount(strata)[strata]
        centred = influence[is_present] - np.bincount(strata, influence[is_present])[strata] / sizes
        influence[is_present] = np.where(sizes > 1, centred * np.sqrt(sizes / np.maximum(sizes - 1, 1)), 0)
        return Estimate(value, influence, *self.compute_effective_sizes(weights), self.inflation)

    def compute_effective_sizes(self, weights: np.ndarray) -> tuple[float, float]:
        """Returns Kish's effective sample size of the positive groups, and of the negative ones."""
        positive, negative = (
            np.bincount(self.group_indices, weights * (self.labels == label)) for label in (1, 0)
        )
        return _compute_effective_size(positive), _compute_effective_size(negative)


def estimate_au_roc(sample: Sample, scores: np.ndarray) -> Estimate:
    return _estimate_area(sample, scores, lambda ranking: (ranking.au_roc, ranking.compute_au_roc_gradient()))


def estimate_au_pr(sample: Sample, scores: np.ndarray) -> Estimate:
    return _estimate_area(sample, scores, lambda ranking: (ranking.au_pr, ranking.compute_au_pr_gradient()))


def _estimate_area(
    sample: Sample, scores: np.ndarray, compute_area: Callable[[Ranking], tuple[float, np.ndarray]]
) -> Estimate:
    """Returns the mean over the folds that have both classes. `compute_area` also gives the gradient."""
    weights, influence = np.zeros((2, len(scores)))
    rankings, areas = rank_by_fold(sample.labels, scores, sample.weights, sample.folds), []
    for indices, ranking in rankings:
        class_totals = np.where(sample.labels[indices] == 1, ranking.positives, ranking.negatives)
        weights[indices] = sample.weights[indices] / class_totals
        area, gradient = compute_area(ranking)
        areas.append(area)
        influence[indices] = sample.weights[indices] * gradient / len(rankings)
    return sample.build_estimate(float(np.mean(areas)) if areas else math.nan, influence, weights)


def estimate_within_person_au_roc(
    sample: Sample, participants: pd.Series, scores: np.ndarray, strata: np.ndarray | None = None
) -> Estimate:
    """Returns the mean over people of the concordant fraction of their pairs of visits with unequal labels.

    With `strata`, only pairs within one stratum are included.
    """
    person_indices, names = pd.factorize(participants)
    concordant, pair_counts = np.zeros((2, len(names)))
    block_ids = person_indices if strata is None else person_indices * (strata.max() + 1) + strata
    order = np.argsort(block_ids, kind="stable")
    block_ids, labels, scores = block_ids[order], sample.labels[order].astype(float), scores[order]
    # Each step pairs every visit with the one that is `lag` later in its block.
    block_ends, first = np.searchsorted(block_ids, block_ids, "right"), np.arange(len(order))
    for lag in range(1, int((block_ends - first).max(initial=0))):
        first = first[first + lag < block_ends[first]]
        label_signs, score_signs = (
            np.sign(values[first + lag] - values[first]) for values in (labels, scores)
        )
        pair_people = person_indices[order[first]]
        pair_counts += np.bincount(pair_people, np.abs(label_signs), len(names))
        concordant += np.bincount(
            pair_people, np.where(label_signs, 1 + label_signs * score_signs, 0) / 2, len(names)
        )
    group_indices = sample.group_indices[np.unique(person_indices, return_index=True)[1]]
    people = dataclasses.replace(sample, group_indices=group_indices, weights=pair_counts > 0)
    return people.estimate_mean(concordant / np.maximum(pair_counts, 1))


def average_estimates(estimates: Sequence[Estimate]) -> Estimate:
    """Returns the mean of several trials, or classes, on the same groups."""
    return Estimate(
        float(np.mean([estimate.value for estimate in estimates])),
        np.mean([estimate.influence for estimate in estimates], axis=0),
        min(estimate.positives for estimate in estimates),
        min(estimate.negatives for estimate in estimates),
        estimates[0].inflation,
    )


def _compute_effective_size(weights: np.ndarray) -> float:
    """Rounds, so that ten equal weights give 10 and not 9.999."""
    return round(float(weights.sum() ** 2 / (weights @ weights)), 6) if weights.any() else 0.0
