"""The checks of --unit=visit: discrimination within each person, against baselines from their history."""

import dataclasses
import enum
import functools
import itertools

import numpy as np
import pandas as pd

from asthma_tf.data import visits
from asthma_tf.evaluation import confounding
from asthma_tf.evaluation.adjustment import AdjustedScore, Contrast
from asthma_tf.evaluation.association import PERMUTATION_COUNT, StratificationSet
from asthma_tf.evaluation.baselines import BaselineScores
from asthma_tf.evaluation.evidence import Evidence
from asthma_tf.evaluation.findings import CHANCE_AU_ROC, Finding, Remedy, Severity, is_useful
from asthma_tf.metrics import intervals, ranking, variance
from asthma_tf.metrics.intervals import Interval, Scale
from asthma_tf.metrics.registry import WITHIN_PERSON_AU_ROC, Metric
from asthma_tf.metrics.variance import Estimate, Sample

TIME_COLUMN = "time in the study"
_MAX_LOGIT = 10.0  # a few probabilities of 0 or 1 must not dominate a least-squares fit


class Kind(enum.Enum):
    TOO_FEW_PEOPLE = enum.auto()  # counts: people
    DISCRIMINATION = enum.auto()  # estimates: au_roc; counts: people
    IDENTITY = enum.auto()  # estimates: pooled, within_person
    # subject: the pooled metric; estimates: NAME, NAME_pooled_gain and, above chance, NAME_gain
    HISTORY_BASELINES = enum.auto()
    PERSONAL_REFERENCE = enum.auto()  # subject: the pooled metric; estimates: without, with, gain
    FALSE_POSITIVES = enum.auto()  # estimates: per_person, sensitivity


@dataclasses.dataclass(frozen=True)
class HistoryBaseline:
    """A prediction without audio, on the visits where it is defined. A gain above 0 favours the model."""

    within_person: Interval
    within_person_gain: Interval
    pooled: Interval
    pooled_gain: Interval


@dataclasses.dataclass(frozen=True)
class FalsePositives:
    per_person: Interval  # negative visits that were predicted positive
    people_with_any: float  # as a fraction
    sensitivity: float


@dataclasses.dataclass(frozen=True)
class PersonalReference:
    """Each visit's change from the mean of the person's earlier scores, used instead of the score."""

    pooled_without: Interval
    pooled_with: Interval
    gain: Interval
    threshold: float | None  # of the change, as a mean over the folds; None without validation people
    false_alarms: FalsePositives | None


@dataclasses.dataclass(frozen=True)
class WithinPersonChecks:
    au_roc: Interval
    people: int  # whose label changes
    confounders: dict[str, AdjustedScore]  # the columns that change with the label, the most severe first
    pooled_score: str  # the name of the pooled metric: au_roc or rmse
    later_visits: int  # that have an earlier one
    baselines: dict[str, HistoryBaseline]  # mean_so_far, last_label and time
    reference: PersonalReference | None
    false_alarms: FalsePositives | None  # over all visits, at the model's threshold


def check_within_person(
    evidence: Evidence, baseline_scores: BaselineScores, pooled_metric: Metric
) -> WithinPersonChecks | None:
    """Returns None unless the units are visits. `pooled_metric` compares scores across people."""
    if not evidence.unit.is_longitudinal:
        return None
    rows, task = evidence.units, evidence.task
    au_roc = task.within_person_metric.estimate(evidence.sample, rows)
    rows = rows.assign(
        score=task.get_scores(rows),
        mean_so_far=visits.compute_prior_mean(rows["label"], rows),
        last_label=visits.get_previous_value(rows["label"], rows),
        by_time=baseline_scores.means + baseline_scores.baselines["time"],
    )
    rows["change"] = rows["score"] - visits.compute_prior_mean(rows["score"], rows)
    follow_ups = _VisitComparison(rows[rows["change"].notna()], evidence, pooled_metric)
    can_compare = follow_ups.rows["label"].nunique() > 1
    baselines = {name: follow_ups.compare_with(name) for name in ("mean_so_far", "last_label") if can_compare}
    all_visits = _VisitComparison(rows, evidence, pooled_metric)
    baselines["time"] = all_visits.compare_with("by_time")
    return WithinPersonChecks(
        au_roc=intervals.compute_interval(au_roc, WITHIN_PERSON_AU_ROC.scale),
        people=int((rows.groupby("participant")["label"].nunique() > 1).sum()),
        confounders=_find_confounders(evidence, rows) if au_roc.sample_size else {},
        pooled_score=pooled_metric.name,
        later_visits=len(follow_ups.rows),
        baselines=baselines,
        reference=follow_ups.evaluate_reference() if can_compare else None,
        false_alarms=all_visits.count_false_positives(rows["prediction"])
        if task.has_positive_class
        else None,
    )


def collect_findings(checks: WithinPersonChecks) -> list[Finding]:
    counts = {"people": checks.people}
    if not checks.au_roc.has_bounds:
        remedy = Remedy.DO_NOT_QUOTE_WITHIN_PERSON
        return [Finding(Kind.TOO_FEW_PEOPLE, Severity.WARNING, counts=counts, remedy=remedy)]
    is_above_chance = checks.au_roc.is_above(CHANCE_AU_ROC)
    findings = [Finding(Kind.DISCRIMINATION, estimates={"au_roc": checks.au_roc}, counts=counts)]
    findings += collect_column_findings(checks)
    estimates: dict[str, Interval] = {}
    for name, baseline in checks.baselines.items():
        estimates |= {name: baseline.within_person, f"{name}_pooled_gain": baseline.pooled_gain}
        if is_above_chance and not any(score.is_fully_confounded for score in checks.confounders.values()):
            estimates[f"{name}_gain"] = baseline.within_person_gain
    findings.append(Finding(Kind.HISTORY_BASELINES, estimates=estimates, subject=checks.pooled_score))
    if reference := checks.reference:
        estimates = {"without": reference.pooled_without, "with": reference.pooled_with}
        estimates["gain"] = reference.gain
        findings.append(Finding(Kind.PERSONAL_REFERENCE, estimates=estimates, subject=checks.pooled_score))
    if false_positives := checks.false_alarms:
        estimates = {
            "per_person": false_positives.per_person,
            "sensitivity": Interval(false_positives.sensitivity),
        }
        findings.append(Finding(Kind.FALSE_POSITIVES, estimates=estimates))
    return findings


def find_identity_effect(pooled: Interval, within_person: Interval) -> list[Finding]:
    """Returns a finding if the pooled AU-ROC loses over half of its excess over chance within people."""
    is_attenuated = within_person.value - CHANCE_AU_ROC < (pooled.value - CHANCE_AU_ROC) / 2
    if not (pooled.is_above(CHANCE_AU_ROC) and is_attenuated) or is_useful(within_person):
        return []
    severity = Severity.CRITICAL if within_person.is_below(pooled.low) else Severity.WARNING
    estimates = {"pooled": pooled, "within_person": within_person}
    return [Finding(Kind.IDENTITY, severity, estimates=estimates, remedy=Remedy.QUOTE_WITHIN_PERSON)]


def collect_column_findings(checks: WithinPersonChecks) -> list[Finding]:
    is_above_chance = checks.au_roc.is_above(CHANCE_AU_ROC)
    findings = confounding.collect_column_findings(checks.confounders) if is_above_chance else []
    return [dataclasses.replace(finding, is_within_person=True) for finding in findings]


@dataclasses.dataclass(frozen=True)
class _VisitComparison:
    """Compares the column `score` of the test visits in `rows` with other predictors of their labels."""

    rows: pd.DataFrame
    evidence: Evidence
    pooled_metric: Metric

    def compare_with(self, column: str) -> HistoryBaseline:
        model_within, baseline_within = (self._estimate_within_person(name) for name in ("score", column))
        model, baseline = (self._estimate_pooled(self.rows[name]) for name in ("score", column))
        return HistoryBaseline(
            within_person=intervals.compute_interval(baseline_within, WITHIN_PERSON_AU_ROC.scale),
            within_person_gain=WITHIN_PERSON_AU_ROC.compute_gain(model_within, baseline_within),
            pooled=intervals.compute_interval(baseline, self.pooled_metric.scale),
            pooled_gain=self.pooled_metric.compute_gain(model, baseline),
        )

    def evaluate_reference(self) -> PersonalReference:
        rows, metric = self.rows, self.pooled_metric
        if self.evidence.task.has_positive_class:
            relative_scores, thresholds = rows["change"], self._fit_thresholds()
        else:
            relative_scores, thresholds = rows["mean_so_far"] + rows["change"], None
        is_predicted_positive = None if thresholds is None else rows["change"] >= rows["fold"].map(thresholds)
        absolute, relative = self._estimate_pooled(rows["score"]), self._estimate_pooled(relative_scores)
        return PersonalReference(
            pooled_without=intervals.compute_interval(absolute, metric.scale),
            pooled_with=intervals.compute_interval(relative, metric.scale),
            gain=metric.compute_gain(relative, absolute),
            threshold=None if thresholds is None else float(np.mean(list(thresholds.values()))),
            false_alarms=None
            if is_predicted_positive is None
            else self.count_false_positives(is_predicted_positive),
        )

    def count_false_positives(self, decisions: pd.Series) -> FalsePositives:
        rows, sample = self.rows, self._sample
        is_false_positive = (decisions == 1) & (rows["label"] == 0)
        counts = is_false_positive.groupby(rows["participant"]).transform("sum").to_numpy(float)
        return FalsePositives(
            per_person=intervals.compute_interval(sample.estimate_mean(counts), Scale.LOG),
            people_with_any=sample.estimate_mean(counts > 0).value,
            sensitivity=float(np.average(decisions, weights=sample.weights * sample.labels)),
        )

    @functools.cached_property
    def _sample(self) -> Sample:
        return self.evidence.create_sample(self.rows)

    def _estimate_within_person(self, column: str) -> Estimate:
        scores = self.rows[column].to_numpy()
        return variance.estimate_within_person_au_roc(self._sample, self.rows["participant"], scores)

    def _estimate_pooled(self, scores: pd.Series) -> Estimate:
        rows = self.rows.assign(estimate=scores, probability=scores)  # AU-ROC needs only their order
        return self.pooled_metric.estimate(self._sample, rows)

    def _fit_thresholds(self) -> dict[object, float] | None:
        """Returns each fold's threshold of the change, or None if any lacks validation visits of a class."""
        thresholds = {}
        for fold, rows in zip(self.evidence.folds, self.evidence.aggregate_by_fold("dev"), strict=False):
            changes = (rows["logit"] - visits.compute_prior_mean(rows["logit"], rows)).dropna()
            if (labels := rows["label"][changes.index]).nunique() > 1:
                threshold = ranking.find_best_threshold(labels.to_numpy(), changes.to_numpy())
                thresholds[fold.test.rows["fold"].iloc[0]] = threshold
        return thresholds if len(thresholds) == len(self.evidence.folds) else None


def _find_confounders(evidence: Evidence, rows: pd.DataFrame) -> dict[str, AdjustedScore]:
    """Returns the adjusted within-person AU-ROC for each column that changes with a person's label."""
    metadata = evidence.metadata.select(rows["unit_id"])
    values = metadata.values.assign(**{TIME_COLUMN: ""})
    numbers = metadata.numbers.assign(**{TIME_COLUMN: visits.compute_time_in_study(rows).to_numpy()})
    metadata = dataclasses.replace(metadata, values=values, numbers=numbers)
    candidates = StratificationSet.from_columns(metadata, list(values))
    if not candidates.items:
        return {}
    is_significant = candidates.select_predictors(np.arange(len(rows)), _rotate_labels(rows))
    scores, measurements = rows["score"].to_numpy(), rows["label"].to_numpy()
    contrast = Contrast(evidence.sample, scores, rows["participant"], measurements)
    if evidence.task.has_classes:
        contrast = Contrast(evidence.sample, scores.clip(-_MAX_LOGIT, _MAX_LOGIT), rows["participant"])
    predictors = list(itertools.compress(candidates.items, is_significant))
    return contrast.assign_causes(contrast.adjust_for_columns(predictors))


def _rotate_labels(rows: pd.DataFrame) -> np.ndarray:
    """Returns [visits, 1 + permutations] labels minus their person's mean: unchanged, then rotated in time.

    Each person's labels are rotated and not shuffled, since a flare-up lasts for several visits.
    """
    person_indices = pd.factorize(rows["participant"])[0]
    order = np.lexsort([rows["time"], person_indices])
    centred = (rows["label"] - rows.groupby("participant")["label"].transform("mean")).to_numpy(np.float32)
    counts = np.bincount(person_indices)
    starts, sizes = np.repeat(np.cumsum(counts) - counts, counts)[:, None], np.repeat(counts, counts)[:, None]
    shifts = np.random.default_rng(0).integers(counts[:, None], size=(len(counts), 1 + PERMUTATION_COUNT))
    shifts[:, 0] = 0
    source_indices = starts + (np.arange(len(rows))[:, None] - starts + shifts[person_indices[order]]) % sizes
    return centred[order][source_indices][np.argsort(order)]
