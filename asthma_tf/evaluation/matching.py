"""Balances covariates between two classes with overlap weights (Li, Morgan and Zaslavsky, JASA 2018).

Each person is weighted by their modelled probability of being in the other class. That equalises the classes'
means of every term of the model, and keeps the most information where a covariate nearly separates them.
The weights span all folds, which retains more people; scores are still compared only within a fold.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import sparse, special

from asthma_tf.data.metadata import Metadata
from asthma_tf.metrics.ranking import rank_by_fold
from asthma_tf.metrics.variance import Estimate, Sample
from asthma_tf.tables import column_names

_VALUES_PER_KNOT, _MIN_KNOTS, _MAX_KNOTS = 25, 3, 12
_RIDGE_STRENGTH = 1e-3  # keeps the coefficients finite if a term separates the classes
_MAX_NEWTON_STEPS, _MAX_LOGIT = 30, 15.0
_EPSILON = 1e-12
MIN_PROBABILITY = 0.005  # a stratum that lacks one of several classes keeps a little weight


@dataclasses.dataclass(frozen=True)
class Covariates:
    """The design of a regression that has an intercept for each stratum, and a coefficient for each term."""

    strata: np.ndarray  # [rows], numbered from 0
    terms: np.ndarray  # [rows, terms]

    @classmethod
    def from_strata(cls, strata: np.ndarray) -> Covariates:
        return cls(pd.factorize(strata)[0], np.zeros((len(strata), 0)))

    @classmethod
    def from_numbers(cls, numbers: np.ndarray, group_indices: np.ndarray) -> Covariates:
        """Counts a person's equal values once, since a spline with too many knots would identify people."""
        value_count = len(pd.DataFrame({"group": group_indices, "number": numbers}).drop_duplicates())
        knot_count = np.clip(value_count // _VALUES_PER_KNOT, _MIN_KNOTS, _MAX_KNOTS)
        return cls(
            np.zeros(len(numbers), int), build_spline_terms(numbers, np.arange(len(numbers)), knot_count)
        )

    @classmethod
    def from_columns(
        cls, metadata: Metadata, columns: Sequence[str], group_indices: np.ndarray
    ) -> Covariates:
        """Crosses the categorical `columns`. Each number's spline may differ by each two-valued column."""
        numeric = [
            name for name in columns if name in metadata.numbers and not column_names.is_site_or_device(name)
        ]
        design, factors = cls.from_strata(np.zeros(len(group_indices))), [np.ones(len(group_indices))]
        for name in (name for name in columns if name not in numeric):
            codes = pd.factorize(metadata.categories.get(name, metadata.values[name]))[0]
            design = design.cross_with(codes)
            factors += [codes - 0.5] if codes.max() == 1 else []
        splines = [
            cls.from_numbers(metadata.numbers[name].to_numpy(float), group_indices).terms for name in numeric
        ]
        terms = [spline * factor[:, None] for spline in splines for factor in factors]
        return cls(design.strata, np.hstack([design.terms, *terms]))

    def cross_with(self, codes: np.ndarray) -> Covariates:
        """Divides each stratum by the non-negative integers `codes`."""
        return Covariates(pd.factorize(self.strata * (codes.max() + 1) + codes)[0], self.terms)

    def build_design_matrix(self) -> np.ndarray:
        return np.hstack([self.strata[:, None] == np.unique(self.strata), self.terms])

    def fit_least_squares(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Returns the fitted `values` [rows]."""
        membership = sparse.csr_array((weights, (self.strata, np.arange(len(values)))))
        columns = np.column_stack([values, self.terms])
        means = (membership @ columns / np.maximum(membership.sum(axis=1), _EPSILON)[:, None])[self.strata]
        centred = columns - means
        moments = (centred.T * weights) @ centred
        coefficients = np.linalg.solve(
            moments[1:, 1:] + _RIDGE_STRENGTH * np.eye(len(moments) - 1), moments[1:, 0]
        )
        return means[:, 0] + centred[:, 1:] @ coefficients

    def fit_probabilities(self, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Returns the fit of a logistic regression. In a stratum with one class, that equals `labels`."""
        prevalences = (np.bincount(self.strata, weights * labels) / np.bincount(self.strata, weights))[
            self.strata
        ]
        is_mixed = (prevalences > 0) & (prevalences < 1)
        logits = special.logit(np.where(is_mixed, prevalences, 0.5))
        for _ in range(_MAX_NEWTON_STEPS if self.terms.size else 0):
            probabilities = special.expit(logits.clip(-_MAX_LOGIT, _MAX_LOGIT))
            variances = probabilities * (1 - probabilities)
            working_response = logits + (labels - probabilities) / variances
            step = self.fit_least_squares(working_response, weights * variances * is_mixed) - logits
            # A full Newton step can overshoot if the classes are nearly separated.
            logits += step / max(1, np.sqrt(np.average(step**2, weights=variances * is_mixed + _EPSILON)) / 2)
            if np.abs(step * variances * is_mixed).max() < 1e-6:
                break
        return np.where(is_mixed, special.expit(logits), labels)

    def fit_class_probabilities(self, classes: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Returns [rows, classes], from a logistic regression of each class against the rest."""
        one_hot = np.eye(classes.max() + 1)[classes]
        probabilities = np.column_stack(
            [self.fit_probabilities(labels, weights / weights.mean()) for labels in one_hot.T]
        )
        return probabilities / probabilities.sum(axis=1, keepdims=True)


@dataclasses.dataclass(frozen=True)
class Balance:
    """The fractions of the positives and of the negatives that have one value, before and after matching."""

    column: str
    answer: str  # the value of `column`
    positive_before: float
    negative_before: float
    positive_after: float
    negative_after: float


def build_spline_terms(numbers: np.ndarray, train: np.ndarray, knot_count: int = _MAX_KNOTS) -> np.ndarray:
    """Returns a linear term, a ramp between each two adjacent quantiles, and a missing-value indicator.

    A ridge penalty on the ramps limits each change of slope, which makes the sum smooth.
    """
    is_known = np.isfinite(numbers)
    observed = numbers[train][is_known[train]]
    if not len(observed) or not np.ptp(observed):
        return ~is_known[:, None] * 1.0
    imputed = np.where(is_known, numbers, np.median(observed))
    knots = np.unique(np.quantile(observed, np.linspace(0, 1, knot_count)))
    ramps = np.clip((imputed[:, None] - knots[:-1]) / np.diff(knots), 0, 1)
    linear_term = np.clip((imputed - observed.mean()) / observed.std(), -4, 4)
    return np.column_stack([linear_term, ramps / 2, ~is_known])


def compute_overlap_weights(sample: Sample, covariates: Covariates) -> np.ndarray:
    """Returns [rows] factors of `sample.weights`, which are 0 in a stratum that lacks a class."""
    return np.abs(
        sample.labels - covariates.fit_probabilities(sample.labels, sample.weights / sample.weights.mean())
    )


def compute_balancing_weights(
    classes: np.ndarray, probabilities: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Generalises the overlap weights to [rows, classes] `probabilities`. Each class keeps its total."""
    inverses = 1 / probabilities.clip(MIN_PROBABILITY)
    factors = inverses[np.arange(len(classes)), classes] / inverses.sum(axis=1)
    return factors * (np.bincount(classes, weights) / np.bincount(classes, weights * factors))[classes]


def estimate_balanced_au_roc(sample: Sample, scores: np.ndarray, covariates: Covariates) -> Estimate:
    """Estimates AU-ROC under the overlap weights."""
    factors, sign = compute_overlap_weights(sample, covariates), 2 * sample.labels - 1
    weights, relative_weights = sample.weights * factors, sample.weights / sample.weights.mean()
    value, gradient = _compute_weighted_au_roc(sample, scores, weights)
    # A row also changes the fitted model, and thereby the weights of similar rows.
    fitted_gradient = covariates.fit_least_squares(
        sign * gradient, relative_weights * factors * (1 - factors)
    )
    # As in any regression, the residuals understate the variance by the fraction of fitted parameters.
    row_count = np.count_nonzero(factors)
    parameter_count = len(np.unique(covariates.strata[factors > 0])) + covariates.terms.shape[1]
    correction = math.sqrt(row_count / max(row_count - parameter_count, 1))
    influence = correction * weights * (gradient - sign * fitted_gradient)
    estimate = sample.build_estimate(value, influence, weights)
    # If a number separates the classes, every weight is near 0, which Kish's sample size ignores.
    max_size = 2 * float(relative_weights @ factors)
    return dataclasses.replace(
        estimate, positives=min(estimate.positives, max_size), negatives=min(estimate.negatives, max_size)
    )


def compute_balance(rows: pd.DataFrame, sample: Sample, factors: np.ndarray) -> list[Balance]:
    """Returns an entry for each value of each column of `rows`. `factors` are the overlap weights."""
    class_weights = np.column_stack([sample.labels, 1 - sample.labels]) * sample.weights[:, None]
    weights = pd.DataFrame(
        np.hstack([class_weights, class_weights * factors[:, None]]), rows.index, dtype=float
    )
    fractions = {column: weights.groupby(rows[column]).sum() / weights.sum() for column in rows}
    return [Balance(column, *row) for column, table in fractions.items() for row in table.itertuples()]


def _compute_weighted_au_roc(
    sample: Sample, scores: np.ndarray, weights: np.ndarray
) -> tuple[float, np.ndarray]:
    """Returns the concordant fraction of within-fold positive-negative pairs, and its weight gradient."""
    gradient = np.zeros(len(scores))
    rankings = rank_by_fold(sample.labels, scores, weights, sample.folds)
    if not rankings:
        return math.nan, gradient
    pair_weights = np.array([ranking.positives * ranking.negatives for _, ranking in rankings])
    value = float(np.average([ranking.au_roc for _, ranking in rankings], weights=pair_weights))
    for indices, ranking in rankings:
        opposite_totals = np.where(sample.labels[indices] == 1, ranking.negatives, ranking.positives)
        gradient[indices] = (ranking.compute_placements() - value) * opposite_totals / pair_weights.sum()
    return value, gradient
