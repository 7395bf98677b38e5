"""Measures how much of a score a covariate explains. This one test serves every task and unit."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from scipy import special

from asthma_tf.evaluation import matching
from asthma_tf.evaluation.association import Stratification, stratify_by_quantile
from asthma_tf.evaluation.findings import CHANCE_AU_ROC, is_useful
from asthma_tf.evaluation.matching import Covariates
from asthma_tf.metrics import intervals, variance
from asthma_tf.metrics.intervals import Interval, Scale
from asthma_tf.metrics.variance import Estimate, Sample

# `explains_much` is set if adjustment removes this fraction of AU-ROC's excess over chance, or of a slope.
MIN_EXPLAINED_FRACTION = 0.2
_MIN_RESIDUAL_FRACTION = 0.005  # of the label's variance; below it, a covariate and the label are collinear
_WITHIN_PERSON_BIN_COUNT = 4  # with more, a person would seldom have two visits in one bin
_SCORE_RESOLUTION = 0.02  # in standard deviations; a smaller residual is an error of approximation
# Two covariates have one cause if their predictions of the label correlate: overall, or given the label.
_MIN_CORRELATIONS = (0.9, 0.4)


@dataclasses.dataclass(frozen=True)
class AdjustedScore:
    """The AU-ROC with a covariate balanced across the labels. It is NaN if that leaves too few people."""

    au_roc: Interval
    change: Interval
    explains_much: bool  # the decrease is large, but may not be significant
    is_confounded: bool  # it is large and significant
    _: dataclasses.KW_ONLY
    # For a numeric label, the fraction of the estimate's slope on it that the covariate explains.
    explained: Interval = Interval(math.nan)
    cause: str = ""  # the name of a more severe covariate that this one correlates with, if there is one

    @property
    def is_testable(self) -> bool:
        return self.au_roc.has_bounds or self.explained.has_bounds

    @property
    def is_fully_confounded(self) -> bool:
        """Whether the covariate is a confounder, and no useful part of the score is known to remain."""
        if self.explained.has_bounds:
            is_partial = self.explained.is_below(1) and self.explained.value < 1 - MIN_EXPLAINED_FRACTION
            return self.is_confounded and not is_partial
        return self.is_confounded and not is_useful(self.au_roc)


@dataclasses.dataclass(frozen=True)
class Contrast:
    """A ranking of units by their `scores`: within each fold or, given `participants`, within each person."""

    sample: Sample
    scores: np.ndarray
    participants: pd.Series | None = None
    measurements: np.ndarray | None = None  # the labels, if they are numbers; `scores` must be estimates

    @functools.cached_property
    def au_roc(self) -> Estimate:
        if self.participants is None:
            return variance.estimate_au_roc(self.sample, self.scores)
        return variance.estimate_within_person_au_roc(self.sample, self.participants, self.scores)

    def adjust_for_columns(
        self, predictors: Sequence[Stratification]
    ) -> dict[str, tuple[AdjustedScore, Covariates]]:
        """Returns each column's most severe score, with the covariates that gave it."""
        results = []
        for item in predictors:
            covariates = Covariates.from_strata(item.strata)
            if item.numbers is not None:
                covariates = Covariates.from_numbers(item.numbers, self.sample.group_indices)
            results.append(
                (item.column, self.compute_adjusted_score(covariates, len(predictors)), covariates)
            )
        # If no score is flagged, a number's spline decides, since its strata by value pool the unique values.
        results.sort(key=lambda result: _get_sort_key(result[1]))
        results.sort(key=lambda result: not (result[1].explains_much or result[2].terms.size))
        worst_results: dict[str, tuple[AdjustedScore, Covariates]] = {}
        for column, score, covariates in results:
            worst_results.setdefault(column, (score, covariates))
        return worst_results

    def compute_adjusted_score(self, covariates: Covariates, comparison_count: int = 1) -> AdjustedScore:
        """Tests the decrease in the score, with Bonferroni's correction for `comparison_count` tests."""
        scale = Scale.AU_ROC if self.participants is None else Scale.PROPORTION
        adjusted = self._estimate_adjusted_au_roc(covariates)
        au_roc = intervals.compute_interval(adjusted, scale)
        change = intervals.compute_mover_interval(adjusted, self.au_roc, scale)
        if not au_roc.has_bounds:
            au_roc = change = Interval(math.nan)  # the sample is too small for a point estimate too
        explained, total = Interval(math.nan), self.au_roc.value - CHANCE_AU_ROC
        decrease, margin = -change.value, change.high - change.value
        if self.measurements is not None:
            # Balancing selects similar labels. If those are numbers, it lowers the AU-ROC of any estimate.
            explained = self._compute_attenuation(covariates)
            decrease, margin, total = explained.value, explained.value - explained.low, 1.0
        is_large = bool(decrease >= MIN_EXPLAINED_FRACTION * total > 0)
        is_significant = decrease > margin * special.ndtri(0.025 / comparison_count) / special.ndtri(0.025)
        is_above_chance = intervals.compute_interval(self.au_roc, scale).is_above(CHANCE_AU_ROC)
        is_confounded = bool(is_above_chance and is_large and is_significant)
        return AdjustedScore(au_roc, change, is_large, is_confounded, explained=explained)

    def assign_causes(
        self, results: Mapping[str, tuple[AdjustedScore, Covariates]]
    ) -> dict[str, AdjustedScore]:
        """Links each covariate to the first in `results` that is flagged and correlates with it, if any.

        Returns the scores in descending order of severity.
        """
        labels = self._compute_residuals(self._labels, self._blocks)
        on_labels = Covariates(np.zeros(len(labels), int), labels[:, None])
        causes: dict[str, np.ndarray] = {}
        scores = {}
        for name in sorted(results, key=lambda name: not results[name][0].is_confounded):
            score, covariates = results[name]
            fitted = covariates.fit_least_squares(labels, self._weights)
            vectors = np.stack([fitted - fitted.mean(), self._compute_residuals(fitted, on_labels)])
            vectors /= np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-3 * np.linalg.norm(fitted) + 1e-12
            similar = (
                key for key, other in causes.items() if (np.vecdot(vectors, other) > _MIN_CORRELATIONS).any()
            )
            cause = next(similar, "")
            if not cause and (score.explains_much or not score.is_testable):
                causes[name] = vectors
            scores[name] = dataclasses.replace(score, cause=cause)
        return dict(sorted(scores.items(), key=lambda item: _get_sort_key(item[1])))

    @property
    def _labels(self) -> np.ndarray:
        return np.asarray(self.sample.labels if self.measurements is None else self.measurements, float)

    @property
    def _weights(self) -> np.ndarray:
        return self.sample.weights / self.sample.weights.mean()

    @functools.cached_property
    def _blocks(self) -> Covariates:
        """The sets of units whose scores are compared."""
        block_ids = self.sample.folds if self.participants is None else self.participants.to_numpy()
        return Covariates.from_strata(block_ids)

    def _compute_residuals(self, values: np.ndarray, covariates: Covariates) -> np.ndarray:
        return values - covariates.fit_least_squares(values, self._weights)

    def _regress_on_labels(self, covariates: Covariates) -> tuple[float, np.ndarray, np.ndarray]:
        """Returns the scores' slope within blocks, and the residuals of the labels and of the scores."""
        design = covariates.cross_with(self._blocks.strata)
        labels, scores = (self._compute_residuals(values, design) for values in (self._labels, self.scores))
        total = self._weights @ self._compute_residuals(self._labels, self._blocks) ** 2
        is_identified = self._weights @ labels**2 > _MIN_RESIDUAL_FRACTION * total
        slope = (self._weights * labels) @ scores / (self._weights @ labels**2) if is_identified else math.nan
        return slope, labels, scores - slope * labels

    def _estimate_adjusted_au_roc(self, covariates: Covariates) -> Estimate:
        if self.participants is None:
            return matching.estimate_balanced_au_roc(self.sample, self.scores, covariates)
        scores, strata = self.scores, covariates.strata
        if covariates.terms.size:
            # Only visits in one wide bin are compared, after the number's effect on the score is subtracted.
            slope, _, errors = self._regress_on_labels(covariates)
            if math.isnan(slope):
                return dataclasses.replace(self.au_roc, value=math.nan)
            resolution = _SCORE_RESOLUTION * self._compute_residuals(self.scores, self._blocks).std() or 1
            scores = np.round(
                (slope * self._compute_residuals(self._labels, self._blocks) + errors) / resolution
            )
            bins = stratify_by_quantile(covariates.terms[:, 0])
            strata = bins * _WITHIN_PERSON_BIN_COUNT // (bins.max() + 1)
        return variance.estimate_within_person_au_roc(self.sample, self.participants, scores, strata)

    def _compute_attenuation(self, covariates: Covariates) -> Interval:
        """Returns 1 minus the ratio of the adjusted slope to the unadjusted one, with a sandwich interval."""
        sample, slopes, influences = self.sample, [], []
        for design in (covariates, self._blocks):
            slope, labels, errors = self._regress_on_labels(design)
            stratum_count = design.cross_with(self._blocks.strata).strata.max() + 1
            dof = len(labels) - stratum_count - design.terms.shape[1] - 1
            if dof < intervals.MIN_PEOPLE or math.isnan(slope):
                return Interval(math.nan)
            row_influence = self._weights * labels * errors / (self._weights @ labels**2)
            slopes.append(slope)
            influences.append(np.bincount(sample.group_indices, row_influence) * math.sqrt(len(labels) / dof))
        if slopes[1] <= 0:
            return Interval(math.nan)
        ratio, size = slopes[0] / slopes[1], sample.group_count
        influence = (influences[0] - ratio * influences[1]) / slopes[1]
        estimate = Estimate(1 - ratio, influence, size, size, sample.inflation)
        return intervals.compute_interval(estimate, Scale.LINEAR)


def _get_sort_key(score: AdjustedScore) -> tuple[bool, float]:
    """Sorts the most severe score first."""
    decrease = score.explained.value if score.explained.has_bounds else -score.change.value
    return not score.is_confounded, -decrease if score.is_testable else math.inf
