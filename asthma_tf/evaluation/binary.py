"""The checks of --task=binary: discrimination, calibration, thresholds and subgroups."""

import copy
import dataclasses
import enum
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from asthma_tf.evaluation import confounding, embeddings, longitudinal, subgroups
from asthma_tf.evaluation.baselines import BaselineScores
from asthma_tf.evaluation.confounding import ClassCounts, ConfoundingChecks
from asthma_tf.evaluation.evidence import Evidence
from asthma_tf.evaluation.findings import CHANCE_AU_ROC, Finding, Remedy, Severity, TaskChecks
from asthma_tf.metrics import intervals
from asthma_tf.metrics.intervals import MIN_PEOPLE, SMALL_SAMPLE_SIZE, Interval, Scale
from asthma_tf.metrics.ranking import ConfusionMatrix, compute_chance_au_pr, rank_by_fold
from asthma_tf.metrics.registry import AU_ROC, centre_by_fold
from asthma_tf.metrics.variance import Estimate, Sample
from asthma_tf.tasks.binary import fit_logistic_intercept, fit_logistic_slope

_THRESHOLDS = (0.01, 0.02, *(step / 20 for step in range(1, 20)))
_MAX_BINS, _PEOPLE_PER_BIN = 10, 20
_MAX_SLOPE = 50
# Sensitivity or specificity fails if its whole interval is this far below the expected value or, if there
# is none, below `_DEFAULT_MIN_SCORE`.
_SCORE_TOLERANCE, _DEFAULT_MIN_SCORE = 0.1, 0.5
_BRIER_TOLERANCE = 0.01  # the constant baseline is fitted to the test set, so its Brier score is optimistic
_MEAN_TOLERANCE = 0.1  # between the mean probability and the prevalence


class Kind(enum.Enum):
    TOO_FEW_PEOPLE = enum.auto()  # counts: positive, negative, groups
    DISCRIMINATION = enum.auto()  # estimates: au_roc
    POOLED_DISCRIMINATION = enum.auto()  # estimates: au_roc
    # estimates: sensitivity or specificity, any expected; for a subgroup, columns, subject, counts
    THRESHOLD_FAILURE = enum.auto()
    MISCALIBRATION = enum.auto()  # estimates: brier and constant_brier, or mean and prevalence, or all
    LEAVE_ONE_OUT = enum.auto()  # columns: one; estimates: by its values
    NEGATIVE_SUBTYPES = enum.auto()  # counts and estimates: by subtype
    TEST_PEOPLE = enum.auto()  # counts: positive, negative, groups
    TEST_VISITS = enum.auto()  # subject: the test set


@dataclasses.dataclass(frozen=True)
class NegativeSubtype:
    """The negatives with one value of the target's column, such as a diagnosis."""

    value: str
    people: int
    au_roc: Interval | None  # of all positives against this subtype


@dataclasses.dataclass(frozen=True)
class Subgroup:
    column: str
    answer: str  # the value of `column`
    positive: int
    negative: int
    au_roc: Interval | None
    sensitivity: Interval
    specificity: Interval
    mean_probability: float
    brier: float
    brier_of_prevalence: float


@dataclasses.dataclass(frozen=True)
class ReliabilityBins:
    predicted: list[float]
    observed: list[float]
    low: list[float]  # with `high`, a 95% interval of `observed`
    high: list[float]
    counts: list[int]


@dataclasses.dataclass(frozen=True)
class CalibrationChecks:
    prevalence: float
    brier: float
    brier_of_prevalence: float
    excess: Interval  # the mean probability minus the prevalence
    slope: float
    intercept: float
    intervals: dict[str, Interval]  # of brier, slope and intercept
    moved_from_prevalence: float | None  # `Evidence.stated_prevalence`
    reliability: ReliabilityBins


@dataclasses.dataclass(frozen=True)
class ThresholdScores:
    """The scores if every probability of at least `threshold` is predicted positive."""

    threshold: float
    sensitivity: float
    specificity: float
    ppv: float
    npv: float
    net_benefit: float  # per person, true positives minus false positives times the threshold's odds


@dataclasses.dataclass(frozen=True)
class BinaryChecks(ConfoundingChecks, TaskChecks):
    groups: int  # the number of independent samples, each a group of linked people
    intervals: dict[str, Interval]  # by metric
    confusion: ConfusionMatrix
    chance_au_pr: float
    within_person: longitudinal.WithinPersonChecks | None
    negatives: list[NegativeSubtype]  # empty if there is only one subtype
    subgroups: list[Subgroup]
    fold_column: str  # under --folds=COLUMN; its values are the first subgroups
    probes: dict[str, float]
    calibration: CalibrationChecks
    thresholds: list[ThresholdScores]

    @property
    def has_too_few_people(self) -> bool:
        """Whether the sample is too small for the pooled scores."""
        return not self.au_roc.has_bounds or self.people.minority_count < MIN_PEOPLE

    @property
    def is_small_sample(self) -> bool:
        return min(self.people.minority_count, self.groups) < SMALL_SAMPLE_SIZE

    def get_headline_values(self) -> dict[str, Any]:
        au_rocs = {f"{name}_au_roc": self.get_baseline_au_roc(name) for name in ("metadata", "background")}
        matched_au_roc = self.matching.au_roc.value if self.matching else math.nan
        return {"small_sample": self.is_small_sample, **au_rocs, "matched_au_roc": matched_au_roc}

    def collect_findings(self, test_set: str, expected_scores: Mapping[str, float]) -> list[Finding]:
        counts = vars(self.people) | {"groups": self.groups}
        size_severity = Severity.WARNING if self.is_small_sample else Severity.INFO
        if self.within_person:
            verdict, *findings = longitudinal.collect_findings(self.within_person)
            severity = Severity.WARNING if self.has_too_few_people else Severity.INFO
            pooled = Finding(Kind.POOLED_DISCRIMINATION, severity, estimates={"au_roc": self.au_roc})
            findings += longitudinal.find_identity_effect(self.au_roc, self.within_person.au_roc) or [pooled]
            size_finding = Finding(Kind.TEST_VISITS, size_severity, subject=test_set)
        elif self.has_too_few_people:
            remedy = Remedy.DO_NOT_QUOTE
            return [Finding(Kind.TOO_FEW_PEOPLE, Severity.CRITICAL, counts=counts, remedy=remedy)]
        else:
            verdict, findings = Finding(Kind.DISCRIMINATION, estimates={"au_roc": self.au_roc}), []
            size_finding = Finding(Kind.TEST_PEOPLE, size_severity, counts=counts)
        if self.has_too_few_people:
            return [verdict, *findings, size_finding]
        failures = [*self._find_threshold_failures(expected_scores), *self._find_miscalibration()]
        findings += [*self._collect_breakdowns(), *confounding.collect_findings(self)]
        return [verdict, *failures, *findings, size_finding]

    def _collect_breakdowns(self) -> Iterator[Finding]:
        if column := self.fold_column:
            folds = [subgroup for subgroup in self.subgroups if subgroup.column == column]
            estimates = {fold.answer: fold.au_roc or Interval(math.nan) for fold in folds}
            yield Finding(Kind.LEAVE_ONE_OUT, columns=(column,), estimates=estimates)
        if self.negatives:
            estimates = {subtype.value: subtype.au_roc for subtype in self.negatives if subtype.au_roc}
            counts = {subtype.value: subtype.people for subtype in self.negatives}
            yield Finding(Kind.NEGATIVE_SUBTYPES, estimates=estimates, counts=counts)

    def _find_threshold_failures(self, expected_scores: Mapping[str, float]) -> Iterator[Finding]:
        """Checks the whole test set and, if that passes, its subgroups."""
        for name in ("sensitivity", "specificity") if self.au_roc.is_above(CHANCE_AU_ROC) else ():
            expected = {"expected": Interval(expected_scores[name])} if name in expected_scores else {}
            minimum = expected_scores[name] - _SCORE_TOLERANCE if expected else _DEFAULT_MIN_SCORE
            if self.intervals[name].is_below(minimum):
                yield _create_failure(Kind.THRESHOLD_FAILURE, {name: self.intervals[name], **expected})
            elif failing := [group for group in self.subgroups if getattr(group, name).is_below(minimum)]:
                worst = min(failing, key=lambda group: getattr(group, name).high)
                estimates, counts = (
                    {name: getattr(worst, name), **expected},
                    {"other_count": len(failing) - 1},
                )
                failure = _create_failure(Kind.THRESHOLD_FAILURE, estimates)
                yield copy.replace(failure, columns=(worst.column,), counts=counts, subject=worst.answer)

    def _find_miscalibration(self) -> Iterator[Finding]:
        calibration = self.calibration
        values: dict[str, float] = {}
        if calibration.brier > calibration.brier_of_prevalence + _BRIER_TOLERANCE:
            values |= {"brier": calibration.brier, "constant_brier": calibration.brier_of_prevalence}
        if calibration.excess.is_above(_MEAN_TOLERANCE) or calibration.excess.is_below(-_MEAN_TOLERANCE):
            mean_probability = calibration.prevalence + calibration.excess.value
            values |= {"mean": mean_probability, "prevalence": calibration.prevalence}
        if values:
            estimates = {name: Interval(value) for name, value in values.items()}
            yield _create_failure(Kind.MISCALIBRATION, estimates)


def run_checks(evidence: Evidence, baseline_scores: BaselineScores) -> BinaryChecks:
    units, sample = evidence.units, evidence.sample
    probabilities = special.expit(get_test_logits(evidence))
    return BinaryChecks(
        **vars(confounding.check_confounding(evidence, baseline_scores)),
        groups=sample.group_count,
        intervals=evidence.compute_intervals(),
        confusion=ConfusionMatrix.from_decisions(sample.labels, units["prediction"].to_numpy()),
        chance_au_pr=_compute_mean_chance_au_pr(sample, units["probability"].to_numpy()),
        within_person=longitudinal.check_within_person(evidence, baseline_scores, AU_ROC),
        negatives=list(_evaluate_negative_subtypes(units, sample)),
        subgroups=list(_evaluate_subgroups(evidence, probabilities)),
        fold_column=evidence.fold_column,
        probes=embeddings.probe_traits(evidence),
        calibration=check_calibration(evidence),
        thresholds=[evaluate_threshold(evidence, threshold) for threshold in _THRESHOLDS],
    )


def get_test_logits(evidence: Evidence) -> np.ndarray:
    """Returns the test units' logits, shifted from any `stated_prevalence` to the test set's prevalence."""
    return evidence.units["logit"].to_numpy() - evidence.prior_shift


def evaluate_threshold(evidence: Evidence, threshold: float) -> ThresholdScores:
    """Uses the model's own probabilities, and a population with any `stated_prevalence`."""
    sample, weights = evidence.sample, evidence.sample.weights
    if evidence.stated_prevalence:
        weights = weights * np.exp(sample.labels * evidence.prior_shift)
    # The tolerance keeps a probability that equals `threshold` positive after a round trip through its logit.
    counts = ConfusionMatrix.from_decisions(
        sample.labels, evidence.units["probability"].to_numpy() >= threshold - 1e-12, weights
    )
    names = ("sensitivity", "specificity", "ppv", "npv")
    scores = {name: float(counts.compute_scores()[name]) for name in names}
    benefit = counts.true_positive - counts.false_positive * threshold / (1 - threshold)
    return ThresholdScores(threshold, **scores, net_benefit=benefit / counts.to_array().sum())


def check_calibration(evidence: Evidence) -> CalibrationChecks:
    sample, logits = evidence.sample, get_test_logits(evidence)
    labels, probabilities = sample.labels, special.expit(logits)
    prevalence = sample.estimate_mean(labels).value
    excess = dataclasses.replace(sample, is_cross_validated=False).estimate_mean(probabilities - labels)
    brier = intervals.compute_interval(sample.estimate_mean((probabilities - labels) ** 2), Scale.LOG)
    slope, intercept = _estimate_slope(sample, logits), _estimate_intercept(sample, logits)
    return CalibrationChecks(
        prevalence=prevalence,
        brier=brier.value,
        brier_of_prevalence=prevalence * (1 - prevalence),
        excess=intervals.compute_interval(excess, Scale.LINEAR),
        slope=slope.value,
        intercept=intercept.value,
        intervals={"brier": brier, "slope": slope, "intercept": intercept},
        moved_from_prevalence=evidence.stated_prevalence,
        reliability=_compute_reliability_bins(sample, probabilities),
    )


def _create_failure(kind: Kind, estimates: Mapping[str, Interval]) -> Finding:
    return Finding(kind, Severity.CRITICAL, estimates=estimates, remedy=Remedy.RECALIBRATE)


def _estimate_slope(sample: Sample, logits: np.ndarray) -> Interval:
    """Centres each fold's logits, since the difference between two models' intercepts is no slope."""
    logits = centre_by_fold(sample, logits)
    if np.ptp(logits) < 1e-9:
        return Interval(math.nan)
    slope = fit_logistic_slope(sample.labels, logits, (-_MAX_SLOPE, _MAX_SLOPE), sample.weights)
    positives, negatives = logits[sample.labels == 1], logits[sample.labels == 0]
    if max(negatives.min(), positives.min()) >= min(negatives.max(), positives.max()):
        return Interval(slope)  # the classes do not overlap, so the slope is unbounded
    fitted = slope * logits + fit_logistic_intercept(sample.labels, slope * logits, sample.weights)
    return _compute_robust_interval(sample, slope, np.column_stack([logits, np.ones(len(logits))]), fitted)


def _estimate_intercept(sample: Sample, logits: np.ndarray) -> Interval:
    intercept = fit_logistic_intercept(sample.labels, logits, sample.weights)
    return _compute_robust_interval(sample, intercept, np.ones((len(logits), 1)), logits + intercept)


def _compute_robust_interval(sample: Sample, value: float, terms: np.ndarray, logits: np.ndarray) -> Interval:
    """Returns the sandwich interval of `value`, the first coefficient of a logistic fit on `terms`."""
    probabilities = special.expit(logits)
    information = (terms.T * (sample.weights * probabilities * (1 - probabilities))) @ terms
    row_influence = terms @ np.linalg.pinv(information)[0] * sample.weights * (sample.labels - probabilities)
    influence = np.bincount(sample.group_indices, row_influence, sample.group_count)
    estimate = Estimate(value, influence, *sample.compute_effective_sizes(sample.weights), sample.inflation)
    return intervals.compute_interval(estimate, Scale.LINEAR)


def _compute_reliability_bins(sample: Sample, probabilities: np.ndarray) -> ReliabilityBins:
    bin_count = np.clip(len(probabilities) // _PEOPLE_PER_BIN, 2, _MAX_BINS)
    # Tied probabilities are assigned to one bin, since their row order would create a spurious trend.
    bin_indices = (pd.Series(probabilities).rank(method="min") - 1) * bin_count // len(probabilities)
    bins = []
    for _, indices in sorted(bin_indices.groupby(bin_indices).indices.items()):
        weights = sample.weights[indices]
        predicted = float(np.average(probabilities[indices], weights=weights))
        observed = float(np.average(sample.labels[indices], weights=weights))
        group_weights = np.bincount(sample.group_indices[indices], weights)
        effective_size = group_weights.sum() ** 2 / (group_weights @ group_weights)
        low, high = intervals.compute_jeffreys_bounds(observed, effective_size)
        bins.append((predicted, observed, low, high, len(indices)))
    return ReliabilityBins(*map(list, zip(*bins, strict=True)))


def _compute_mean_chance_au_pr(sample: Sample, scores: np.ndarray) -> float:
    au_prs = []
    for indices, ranking in rank_by_fold(sample.labels, scores, sample.weights, sample.folds):
        positives = len(indices) * ranking.positives / (ranking.positives + ranking.negatives)
        au_prs.append(compute_chance_au_pr(positives, len(indices)))
    return float(np.mean(au_prs))


def _evaluate_negative_subtypes(units: pd.DataFrame, sample: Sample) -> Iterator[NegativeSubtype]:
    is_positive = sample.labels == 1
    if "label_value" in units and len(counts := units.loc[~is_positive, "label_value"].value_counts()) > 1:
        for value, count in counts.items():
            indices = np.flatnonzero(is_positive | (units["label_value"] == value))
            yield NegativeSubtype(value, count, _compute_subset_au_roc(indices, units, sample))


def _evaluate_subgroups(evidence: Evidence, probabilities: np.ndarray) -> Iterator[Subgroup]:
    """`probabilities` has an entry for each unit, at the test set's prevalence."""
    units, sample = evidence.units, evidence.sample
    is_correct = units["prediction"].to_numpy() == sample.labels

    def compute_accuracy(indices: np.ndarray) -> Interval:
        if not len(indices):
            return Interval(math.nan)
        return intervals.compute_proportion_interval(is_correct[indices], sample.select(indices))

    for column, value, indices in subgroups.iterate_subgroups(evidence):
        labels, weights = sample.labels[indices], sample.weights[indices]
        prevalence = np.average(labels, weights=weights)
        yield Subgroup(
            column=column,
            answer=value,
            **vars(ClassCounts.from_labels(labels)),
            au_roc=_compute_subset_au_roc(indices, units, sample),
            sensitivity=compute_accuracy(indices[labels == 1]),
            specificity=compute_accuracy(indices[labels == 0]),
            mean_probability=float(np.average(probabilities[indices], weights=weights)),
            brier=float(np.average((probabilities[indices] - labels) ** 2, weights=weights)),
            brier_of_prevalence=float(prevalence * (1 - prevalence)),
        )


def _compute_subset_au_roc(indices: np.ndarray, units: pd.DataFrame, sample: Sample) -> Interval | None:
    """Returns None if the units at `indices` are too few for an interval."""
    if ClassCounts.from_labels(sample.labels[indices]).minority_count < MIN_PEOPLE:
        return None
    au_roc = AU_ROC.compute_interval(sample.select(indices), units.iloc[indices])
    return au_roc if au_roc.has_bounds else None
