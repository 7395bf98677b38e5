"""Runs every check on an `Evidence`, and measures the effects of fine-tuning, modality and sample size."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from asthma_tf.evaluation import (
    baselines,
    binary,
    comparison,
    confounding,
    embeddings,
    multiclass,
    regression,
    verdict,
)
from asthma_tf.evaluation.baselines import BaselineScores
from asthma_tf.evaluation.evidence import Evidence, LearningPoint
from asthma_tf.evaluation.findings import Finding, Remedy, TaskChecks
from asthma_tf.metrics import intervals
from asthma_tf.metrics.intervals import MIN_PEOPLE, Interval, Scale
from asthma_tf.metrics.registry import Metric

_TARGET_WIDTHS = (0.2, 0.1, 0.05, 0.02)
_CHECKS_BY_TASK: dict[str, Callable[[Evidence, Any], TaskChecks]] = {
    "binary": binary.run_checks,
    "regression": regression.run_checks,
    "classes": multiclass.run_checks,
}


@dataclasses.dataclass(frozen=True)
class ModalityScore:
    people: int  # or visits, that were tested with this modality
    score: Interval  # the task's `ranking_metric`, from this modality alone
    weight: float  # its fraction of the probe's total weight; NaN without one


@dataclasses.dataclass(frozen=True)
class SampleSize:
    width: float  # of the 95% interval
    people: int


@dataclasses.dataclass(frozen=True)
class Repeatability:
    people: int  # or visits, with several recordings
    icc: Interval  # of one recording's score; with several classes, the mean over them
    differing_pairs: float | None  # the probability that two of a person's recordings get different decisions
    people_with_differing: int | None


@dataclasses.dataclass(frozen=True)
class Assessment:
    evidence: Evidence
    scores: dict[str, dict[str, float]]  # as `Evidence.compute_metrics` returns them
    checks: TaskChecks
    findings: list[Finding]  # the verdict first
    baseline_scores: BaselineScores | None  # None if the model gives several scores
    starting_probe: dict[str, Interval] | None
    adjustment: comparison.AdjustmentCheck | None
    repeatability: Repeatability | None
    sounds: dict[str, ModalityScore]  # empty with one modality
    learning_curve: list[LearningPoint]
    sample_sizes: list[SampleSize]

    @property
    def combination(self) -> baselines.Combination | None:
        return self.baseline_scores.combination if self.baseline_scores else None


def assess_evidence(evidence: Evidence, expected_scores: Mapping[str, float] | None = None) -> Assessment:
    """Runs all checks. `expected_scores` has the threshold's earlier scores, by default from validation."""
    scores = evidence.compute_metrics()
    expected_scores = expected_scores or scores.get("dev_people", {})
    baseline_scores, checks = _run_checks(evidence)
    findings = checks.collect_findings(evidence.describe_test_set(), expected_scores)
    findings = [
        _suggest_adjustment(finding, evidence) for finding in [*findings, *_check_exported_fit(evidence)]
    ]
    findings += embeddings.check_gradient_reversal(evidence)
    if (adjustment := comparison.check_adjustment(evidence)) and not findings[0].is_caution:
        # The balanced score is pooled over people, so it must not replace the verdict within people.
        findings.insert(int(evidence.unit.is_longitudinal), adjustment.create_finding(evidence))
    metric = evidence.task.get_metrics(evidence.unit)[0]
    person_count = evidence.test_recordings["participant"].nunique()
    return Assessment(
        evidence=evidence,
        scores=scores,
        checks=checks,
        findings=verdict.merge_findings(findings),
        adjustment=adjustment,
        baseline_scores=baseline_scores,
        starting_probe=compare_with_starting_probe(evidence),
        repeatability=measure_repeatability(evidence),
        sounds=score_modalities(evidence),
        learning_curve=average_learning_curves(evidence),
        sample_sizes=estimate_sample_sizes(metric, checks.intervals[metric.name], person_count),
    )


def _run_checks(evidence: Evidence) -> tuple[BaselineScores | None, TaskChecks]:
    baseline_scores = None if evidence.task.raw_shape else baselines.fit_baselines(evidence)
    return baseline_scores, _CHECKS_BY_TASK[evidence.task.name](evidence, baseline_scores)


def _suggest_adjustment(finding: Finding, evidence: Evidence) -> Finding:
    """Sets the remedy of a confounder that is one of the user's columns, unless it was adjusted for."""
    if finding.kind is not confounding.Kind.CONFOUNDING_COLUMN or not (
        finding.is_caution and evidence.has_training_people
    ):
        return finding
    (column,), adjusted_columns = finding.columns, evidence.exported_columns
    if column in adjusted_columns or column not in {role.column for role in evidence.roles}:
        return finding
    return dataclasses.replace(
        finding, remedy=Remedy.ADJUST_TRAINING, subject=",".join([*adjusted_columns, column])
    )


def _check_exported_fit(evidence: Evidence) -> list[Finding]:
    """Returns the cautions on the exported model, which alone was fitted on every value of --folds=COLUMN."""
    if not evidence.exported_fit:
        return []
    exported = dataclasses.replace(evidence, folds=[evidence.exported_fit], is_pooled=True)
    findings = _run_checks(exported)[1].collect_findings("", exported.compute_metrics()["people"])
    return [
        dataclasses.replace(finding, concerns_export=True)
        for finding in findings
        if finding.is_caution and (finding.cause or finding.columns == (evidence.fold_column,))
    ]


def compare_with_starting_probe(evidence: Evidence) -> dict[str, Interval] | None:
    """Returns the starting probe's metrics and, as NAME_gain, the fine-tuned model's minus each.

    A selected run may mix recipes. A fold whose model is a probe uses that model as the starting probe.
    """
    folds, task = evidence.folds, evidence.task
    if not any(fold.starting_probe for fold in folds) or not all(fold.probe_diagnostics for fold in folds):
        return None
    probe_units = pd.concat(task.aggregate_scores((fold.starting_probe or fold.test).rows) for fold in folds)
    results = {}
    for metric in task.compared_metrics:
        model, probe = (metric.estimate(evidence.sample, units) for units in (evidence.units, probe_units))
        results[metric.name] = intervals.compute_interval(probe, metric.scale)
        results[f"{metric.name}_gain"] = intervals.compute_difference_interval(model, probe, metric.scale)
    return results


def score_modalities(evidence: Evidence) -> dict[str, ModalityScore]:
    task, scores = evidence.task, {}
    diagnostics = [fold.probe_diagnostics for fold in evidence.folds if fold.probe_diagnostics]
    weights = pd.DataFrame([probe.modality_weights for probe in diagnostics]).mean()
    for name in dict.fromkeys(name for fold in evidence.folds for name in fold.by_modality):
        by_fold = [fold.by_modality[name] for fold in evidence.folds if name in fold.by_modality]
        units = pd.concat([task.aggregate_scores(scored.rows) for scored in by_fold], ignore_index=True)
        interval = task.ranking_metric.compute_interval(evidence.create_sample(units), units)
        scores[name] = ModalityScore(len(units), interval, float(weights.get(name, math.nan)))
    return scores


def average_learning_curves(evidence: Evidence) -> list[LearningPoint]:
    curves = [fold.probe_diagnostics.learning_curve for fold in evidence.folds if fold.probe_diagnostics]
    means = [
        np.mean([(point.people, point.score) for point in points], axis=0).tolist()
        for points in zip(*filter(None, curves), strict=True)
    ]
    return [LearningPoint(round(person_count), score) for person_count, score in means]


def estimate_sample_sizes(metric: Metric, interval: Interval, person_count: int) -> list[SampleSize]:
    """Assumes a width proportional to 1 / sqrt(people). For MAE, the widths are fractions of the score."""
    if not interval.has_bounds:
        return []
    widths = [width * (interval.value if metric.scale is Scale.LOG else 1) for width in _TARGET_WIDTHS]
    ratios = {width: (interval.high - interval.low) / width for width in widths if width}
    return [SampleSize(width, math.ceil(person_count * ratio**2)) for width, ratio in ratios.items()]


def measure_repeatability(evidence: Evidence) -> Repeatability | None:
    """Returns None if fewer than MIN_PEOPLE units have several recordings."""
    rows = evidence.test_recordings[evidence.test_recordings["unit_id"].duplicated(keep=False)]
    rows = rows.assign(fold=rows.get("unpooled_fold", rows["fold"]))
    rows = rows[rows.groupby("fold")["unit_id"].transform("nunique") > 1]
    unit_indices, unit_ids = pd.factorize(rows["unit_id"])
    if len(unit_ids) < MIN_PEOPLE:
        return None
    # Each fold's model is another instrument, with its own offset and scale.
    scores = rows[list(evidence.task.score_columns)].astype(float)
    by_fold = scores.groupby(rows["fold"])
    deviations = by_fold.transform("std").where(by_fold.transform("nunique") > 1, np.inf)
    scores = (scores - by_fold.transform("mean")) / deviations
    iccs = [_compute_icc(scores[name].to_numpy(), unit_indices, by_fold.ngroups) for name in scores]
    icc = Interval(*np.mean(iccs, axis=0).tolist())
    if "prediction" not in rows:
        return Repeatability(len(unit_ids), icc, None, None)
    decision_counts = pd.crosstab(unit_indices, rows["prediction"].to_numpy()).to_numpy()
    counts = decision_counts.sum(axis=1)
    discordance = 1 - (decision_counts * (decision_counts - 1)).sum(axis=1) / (counts * (counts - 1))
    return Repeatability(len(unit_ids), icc, float(discordance.mean()), int(np.count_nonzero(discordance)))


def _compute_icc(scores: np.ndarray, unit_indices: np.ndarray, fold_count: int) -> np.ndarray:
    """Returns the one-way ICC(1,1) and its 95% bounds from the F distribution, for unequal unit sizes."""
    counts = np.bincount(unit_indices)
    means = np.bincount(unit_indices, scores) / counts
    between_dof, within_dof = max(len(counts) - fold_count, 1), len(scores) - len(counts)
    between_variance = counts @ (means - scores.mean()) ** 2 / between_dof
    within_variance = np.sum((scores - means[unit_indices]) ** 2) / within_dof
    effective_count = (len(scores) - counts @ counts / len(scores)) / (len(counts) - 1)
    between_values = between_variance / np.append(1, special.fdtri(between_dof, within_dof, [0.975, 0.025]))
    with np.errstate(invalid="ignore"):  # if all scores are equal
        return (between_values - within_variance) / (between_values + (effective_count - 1) * within_variance)
