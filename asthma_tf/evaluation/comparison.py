"""Compares a model that --adjust_for trained with the unadjusted one, on the same test people."""

import dataclasses
import enum
import math

import numpy as np
import pandas as pd
from scipy import special

from asthma_tf.evaluation import matching
from asthma_tf.evaluation.evidence import Evidence
from asthma_tf.evaluation.findings import CHANCE_AU_ROC, Finding
from asthma_tf.evaluation.matching import Covariates
from asthma_tf.metrics import intervals
from asthma_tf.metrics.intervals import Interval
from asthma_tf.tasks.base import compute_label_strata

# A score is correlated with a column if their partial correlation reaches this value, and is significant.
_MIN_CORRELATION, _MAX_P_VALUE = 0.2, 0.01


class Kind(enum.Enum):
    # columns; subject: the metric's title; counts: the folds, and those that were adjusted;
    # estimates: chance, gain, and balanced, collected and correlation, each also with the prefix unadjusted_
    CORRELATED = enum.auto()
    UNCORRELATED = enum.auto()


@dataclasses.dataclass(frozen=True)
class ModelScores:
    balanced: Interval  # with the test people reweighted so that the columns do not predict the label
    as_collected: Interval
    correlation: float  # of the score with the columns, among people with the same label
    is_correlated: bool


@dataclasses.dataclass(frozen=True)
class AdjustmentCheck:
    columns: list[str]  # of any tested model
    adjusted_folds: int
    metric: str  # the name of the task's `ranking_metric`
    adjusted: ModelScores
    unadjusted: ModelScores
    gain: Interval  # in the balanced score

    def create_finding(self, evidence: Evidence) -> Finding:
        estimates = {"gain": self.gain, "chance": Interval(CHANCE_AU_ROC if evidence.task.has_classes else 0)}
        for prefix, scores in [("", self.adjusted), ("unadjusted_", self.unadjusted)]:
            values = {
                "balanced": scores.balanced,
                "collected": scores.as_collected,
                "correlation": Interval(scores.correlation),
            }
            estimates |= {prefix + name: value for name, value in values.items()}
        kind = Kind.CORRELATED if self.adjusted.is_correlated else Kind.UNCORRELATED
        counts = {"adjusted": self.adjusted_folds, "folds": len(evidence.folds)}
        subject = evidence.task.ranking_metric.title + ", pooled over people," * evidence.unit.is_longitudinal
        return Finding(kind, columns=tuple(self.columns), estimates=estimates, counts=counts, subject=subject)


def check_adjustment(evidence: Evidence) -> AdjustmentCheck | None:
    """Returns None if no tested model was adjusted. A fold without adjustment counts on both sides."""
    if not (columns := sorted({name for fold in evidence.folds for name in fold.adjusted_columns})):
        return None
    sample, metric = evidence.sample, evidence.task.ranking_metric
    metadata, strata = (
        evidence.metadata.select(evidence.units["unit_id"]),
        compute_label_strata(sample.labels),
    )
    covariates = Covariates.from_columns(metadata, columns, sample.group_indices)
    probabilities = covariates.fit_class_probabilities(strata, sample.weights)
    factors = matching.compute_balancing_weights(strata, probabilities, sample.weights)
    balanced_sample = dataclasses.replace(sample, weights=sample.weights * factors)
    unadjusted_units = pd.concat(
        evidence.task.aggregate_scores((fold.unadjusted or fold.test).rows) for fold in evidence.folds
    )
    tables = evidence.units, unadjusted_units
    estimates = [metric.estimate(balanced_sample, units) for units in tables]
    scores = [
        ModelScores(
            intervals.compute_interval(estimate, metric.scale),
            metric.compute_interval(sample, units),
            *_correlate_with_covariates(evidence, units, covariates),
        )
        for estimate, units in zip(estimates, tables, strict=True)
    ]
    adjusted_count = sum(bool(fold.adjusted_columns) for fold in evidence.folds)
    return AdjustmentCheck(
        columns, adjusted_count, metric.name, scores[0], scores[1], metric.compute_gain(*estimates)
    )


def _correlate_with_covariates(
    evidence: Evidence, units: pd.DataFrame, covariates: Covariates
) -> tuple[float, bool]:
    """Returns the multiple correlation given the label and the fold, and whether it is material."""
    sample, task = evidence.sample, evidence.task
    labels = task.get_probe_targets(sample.labels).reshape(len(units), -1)
    terms = np.hstack([labels, np.eye(sample.folds.max() + 1)[sample.folds]])
    reduced = Covariates(np.zeros(len(units), int), terms)
    full = Covariates(covariates.strata, np.hstack([terms, covariates.terms]))
    scores = task.get_scores(units).reshape(len(units), -1).T
    reduced_error, full_error = (
        sum(
            sample.weights @ (column - design.fit_least_squares(column, sample.weights)) ** 2
            for column in scores
        )
        for design in (reduced, full)
    )
    # A column that defines the folds adds no rank, and its correlation cannot be measured.
    reduced_rank, full_rank = (
        np.linalg.matrix_rank(design.build_design_matrix()) for design in (reduced, full)
    )
    dof, residual_dof = full_rank - reduced_rank, len(units) - full_rank
    if min(dof, residual_dof, reduced_error) <= 0:
        return math.nan, False
    # As the adjusted R² does, this subtracts the part that any `dof` terms would explain by chance.
    correlation = math.sqrt(max(1 - full_error / reduced_error * (1 + dof / residual_dof), 0))
    p_value = special.betainc(residual_dof / 2, dof / 2, min(full_error / reduced_error, 1))  # of the F-test
    return correlation, bool(correlation >= _MIN_CORRELATION and p_value < _MAX_P_VALUE)
