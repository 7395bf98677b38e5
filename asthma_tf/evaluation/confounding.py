"""Tests whether a ranking of two groups is explained by the metadata or the recording conditions.

Every task uses these checks: for each class against the rest, or for a measurement split at its median.
"""

import dataclasses
import enum
import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from asthma_tf.audio.quality import QUALITY_TITLES
from asthma_tf.data.columns import GROUP
from asthma_tf.data.metadata import Metadata
from asthma_tf.evaluation import baselines, matching
from asthma_tf.evaluation.adjustment import AdjustedScore, Contrast
from asthma_tf.evaluation.association import PERMUTATION_COUNT, Stratification, StratificationSet
from asthma_tf.evaluation.baselines import BaselineScores
from asthma_tf.evaluation.evidence import Evidence
from asthma_tf.evaluation.findings import CHANCE_AU_ROC, USEFUL_GAIN, Finding, Remedy, Severity, is_useful
from asthma_tf.evaluation.matching import Balance, Covariates
from asthma_tf.metrics import intervals, variance
from asthma_tf.metrics.intervals import Interval, Scale
from asthma_tf.metrics.ranking import Ranking
from asthma_tf.metrics.registry import AU_PR, AU_ROC
from asthma_tf.metrics.variance import Sample

_MIN_SEPARATING_AU_ROC = 0.93
# By baseline, the name under which it is a cause. A normalised column name has no brackets.
_BASELINE_CAUSES = {"recording": "(recording)", "background": "(background)"}


class Kind(enum.Enum):
    # The estimates `adjusted`, `change` and `explained` are those of an `AdjustedScore`.
    CONFOUNDING_COLUMN = enum.auto()  # columns: one; estimates: adjusted, change, explained
    UNTESTABLE_COLUMN = enum.auto()  # columns: one
    NON_CONFOUNDING_COLUMNS = enum.auto()  # columns
    NO_METADATA = enum.auto()
    METADATA_BASELINE = enum.auto()  # estimates: baseline, and where they apply gain and combined_gain
    OMITTED_METADATA = enum.auto()  # columns; estimates: all_metadata, and any baseline without them
    # subject: "recording" or "background"; estimates: baseline, and above chance adjusted, change, explained
    RECORDING_BASELINE = enum.auto()
    NO_MATCHING = enum.auto()
    TOO_FEW_MATCHED = enum.auto()  # columns; counts: positive, negative, effective
    MATCHED_SCORE = enum.auto()  # columns; estimates: adjusted, and the others if `has_unexplained_score`


COLUMN_KINDS = (Kind.CONFOUNDING_COLUMN, Kind.UNTESTABLE_COLUMN)


@dataclasses.dataclass(frozen=True)
class ClassCounts:
    positive: int
    negative: int

    @classmethod
    def from_labels(cls, labels: np.ndarray) -> ClassCounts:
        return cls(int(np.sum(labels == 1)), int(np.sum(labels == 0)))

    @property
    def minority_count(self) -> int:
        return min(self.positive, self.negative)


@dataclasses.dataclass(frozen=True)
class BaselineComparison:
    au_pr: Interval
    au_roc: Interval
    au_pr_gain: Interval
    au_roc_gain: Interval


@dataclasses.dataclass(frozen=True)
class MatchedScore(AdjustedScore):
    columns: list[str]
    people: ClassCounts
    effective_people: float  # Kish's effective sample size of the minority class
    balance: list[Balance]


@dataclasses.dataclass(frozen=True)
class ConfoundingChecks:
    """The checks that apply to any ranking of two groups."""

    people: ClassCounts
    au_roc: Interval
    baselines: dict[str, BaselineComparison]
    recording_facts: list[str]  # the inputs of the "recording" baseline
    columns: dict[str, float]  # the AU-ROC of each metadata column alone, in descending order
    matching: MatchedScore | None
    checked_columns: int
    confounders: dict[str, AdjustedScore]  # for each column that predicts the label, the most severe first
    matched_on_baselines: dict[str, AdjustedScore]  # for "recording" and "background", where they predict it
    omitted_columns: list[str]  # those that only the "all_metadata" baseline has

    @property
    def has_unexplained_score(self) -> bool:
        """A confounder that leaves no useful signal may also explain every other apparent gain."""
        scores = [*self.confounders.values(), *self.matched_on_baselines.values()]
        return self.au_roc.is_above(CHANCE_AU_ROC) and not any(score.is_fully_confounded for score in scores)

    def get_baseline_au_roc(self, baseline: str) -> float:
        return self.baselines[baseline].au_roc.value if baseline in self.baselines else math.nan


def check_confounding(
    evidence: Evidence, baseline_scores: BaselineScores, contrast: Contrast | None = None
) -> ConfoundingChecks:
    """`contrast` defaults to the test units' probabilities."""
    sample, scores = evidence.sample, evidence.units["probability"].to_numpy()
    contrast = contrast or Contrast(sample, scores)
    baseline_sample = dataclasses.replace(evidence.baseline_sample, folds=baseline_scores.fit_indices)
    comparisons = _compare_with_baselines(baseline_sample, baseline_scores.baselines, scores)
    column_au_rocs = {
        name: variance.estimate_au_roc(baseline_sample, column_scores).value
        for name, column_scores in baseline_scores.columns.items()
    }
    baseline_names = [
        name
        for name in _BASELINE_CAUSES
        if name in comparisons and comparisons[name].au_roc.is_above(CHANCE_AU_ROC)
    ]
    adjusted_scores = _adjust_for_covariates(evidence, contrast, baseline_scores, baseline_names)
    matched_on_baselines = {name: adjusted_scores.pop(_BASELINE_CAUSES[name]) for name in baseline_names}
    return ConfoundingChecks(
        people=ClassCounts.from_labels(sample.labels),
        au_roc=intervals.compute_interval(contrast.au_roc, Scale.AU_ROC),
        baselines=comparisons,
        recording_facts=baselines.list_recording_properties(evidence.units),
        columns=dict(sorted(column_au_rocs.items(), key=lambda item: -item[1])),
        matching=_match_on_columns(evidence, contrast) if evidence.metadata.match_on else None,
        checked_columns=len(evidence.metadata.values.columns),
        confounders=adjusted_scores,
        matched_on_baselines=matched_on_baselines,
        omitted_columns=list(evidence.metadata.omitted),
    )


def collect_findings(checks: ConfoundingChecks, include_metadata: bool = True) -> list[Finding]:
    """Reports a gain over a baseline, or confounding, only for a model whose AU-ROC is above chance."""
    is_above_chance = checks.au_roc.is_above(CHANCE_AU_ROC)
    findings = collect_column_findings(checks.confounders) if is_above_chance else []
    if include_metadata:
        findings.append(_create_metadata_finding(checks))
    for name, score in checks.matched_on_baselines.items():
        columns = tuple(checks.recording_facts if name == "recording" else ())
        estimates = {"baseline": checks.baselines[name].au_roc}
        finding = Finding(Kind.RECORDING_BASELINE, columns=columns, estimates=estimates, subject=name)
        if is_above_chance:
            finding = _add_adjusted_score(finding, score, _BASELINE_CAUSES[name])
        findings.append(finding)
    return [*findings, _create_matching_finding(checks)]


def collect_column_findings(confounders: Mapping[str, AdjustedScore]) -> list[Finding]:
    findings, negligible = [], []
    for name, score in confounders.items():
        if score.explains_much or not score.is_testable:
            kind = Kind.CONFOUNDING_COLUMN if score.explains_much else Kind.UNTESTABLE_COLUMN
            findings.append(_add_adjusted_score(Finding(kind, columns=(name,)), score, name))
        elif not score.cause:
            negligible.append(name)
    if negligible:
        findings.append(Finding(Kind.NON_CONFOUNDING_COLUMNS, columns=tuple(negligible)))
    return findings


def _add_adjusted_score(finding: Finding, score: AdjustedScore, name: str) -> Finding:
    """Returns `finding` with the severity, estimates and cause of `score`, which adjusts for `name`."""
    severity = Severity.WARNING if score.explains_much or not score.is_testable else Severity.INFO
    return dataclasses.replace(
        finding,
        severity=Severity.CRITICAL if score.is_confounded else severity,
        estimates={
            **finding.estimates,
            "adjusted": score.au_roc,
            "change": score.change,
            "explained": score.explained,
        },
        remedy=Remedy.BALANCE_DATA if score.is_confounded or not score.is_testable else None,
        cause=score.cause or name,
    )


def _compare_with_baselines(
    sample: Sample, baseline_scores: dict[str, np.ndarray], model_scores: np.ndarray
) -> dict[str, BaselineComparison]:
    tables = {name: pd.DataFrame({"probability": scores}) for name, scores in baseline_scores.items()}
    model_table = pd.DataFrame({"probability": model_scores})
    model_estimates = {metric: metric.estimate(sample, model_table) for metric in (AU_PR, AU_ROC)}
    comparisons = baselines.compare_with_model(model_estimates, sample, tables)
    return {name: BaselineComparison(**fields) for name, fields in comparisons.items()}


def _match_on_columns(evidence: Evidence, contrast: Contrast) -> MatchedScore:
    columns, sample = list(evidence.metadata.match_on), evidence.sample
    metadata = evidence.metadata.select(evidence.units["unit_id"])
    covariates = Covariates.from_columns(metadata, columns, sample.group_indices)
    factors = matching.compute_overlap_weights(sample, covariates)
    return MatchedScore(
        **vars(contrast.compute_adjusted_score(covariates)),
        columns=columns,
        people=ClassCounts.from_labels(sample.labels[factors > 0]),
        effective_people=matching.estimate_balanced_au_roc(sample, contrast.scores, covariates).sample_size,
        balance=matching.compute_balance(evidence.categories[columns], sample, factors),
    )


def _adjust_for_covariates(
    evidence: Evidence, contrast: Contrast, baseline_scores: BaselineScores, baseline_names: Sequence[str]
) -> dict[str, AdjustedScore]:
    """Returns a score for each column that predicts the label, and for each baseline under its cause."""
    metadata, sample = evidence.metadata.select(evidence.units["unit_id"]), evidence.sample
    is_above_chance = intervals.compute_interval(contrast.au_roc, Scale.AU_ROC).is_above(CHANCE_AU_ROC)
    results = contrast.adjust_for_columns(_select_predictors(metadata, evidence))
    # The user's columns come first, since they name a cause of which the audio's quality is an effect.
    for name in [name for name in results if name in QUALITY_TITLES.values()]:
        score, covariates = results.pop(name)
        # A metadata column that separates the classes may derive from the label. A quality measure cannot.
        if is_above_chance and not score.is_testable and _is_separating(name, metadata, sample):
            score = dataclasses.replace(score, explains_much=True, is_confounded=True)
        results[name] = score, covariates
    for name in baseline_names:
        ranks = pd.Series(baseline_scores.baselines[name]).groupby(baseline_scores.fit_indices).rank(pct=True)
        covariates = Covariates.from_numbers(ranks.to_numpy(), sample.group_indices)
        results[_BASELINE_CAUSES[name]] = contrast.compute_adjusted_score(covariates), covariates
    return contrast.assign_causes(results)


def _select_predictors(metadata: Metadata, evidence: Evidence) -> list[Stratification]:
    """Returns the stratifications of the test units' `metadata` that predict the label."""
    sample, rng = evidence.sample, np.random.default_rng(0)
    # Scores are compared within folds, so they show nothing about a column that defines the folds.
    varies_in_fold = (metadata.values != metadata.values.groupby(sample.folds).transform("first")).any()
    candidates = StratificationSet.from_columns(metadata, list(metadata.values.columns[varies_in_fold]))
    if not candidates.items:
        return []
    if sample.is_longitudinal:
        # People differ in their number of visits, so each group's labels are negated instead of permuted.
        indices = np.arange(len(sample.labels))
        labels = sample.weights * (sample.labels - sample.estimate_mean(sample.labels).value)
        signs = rng.choice([-1, 1], (PERMUTATION_COUNT, sample.group_count))
        permutations = np.multiply(labels, signs[:, sample.group_indices], dtype=np.float32)
    else:
        indices = np.flatnonzero(~pd.Index(sample.group_indices).duplicated())  # one per linked group
        labels = sample.labels[indices].astype(np.int8)
        permutations = rng.permuted(np.tile(labels, (PERMUTATION_COUNT, 1)), axis=1)
    is_significant = candidates.select_predictors(indices, np.vstack([labels, permutations]).T)
    # These columns have the GROUP role because they predict the label, which one row per group cannot test.
    group_columns = {role.column for role in evidence.roles if role.role == GROUP}
    is_group = [item.column in group_columns and item.numbers is None for item in candidates.items]
    return list(itertools.compress(candidates.items, is_significant | is_group))


def _is_separating(column: str, metadata: Metadata, sample: Sample) -> bool:
    """Tests for near-perfect separation. In a small sample, a weaker `column` is untestable too."""
    if column in metadata.numbers:
        values = metadata.numbers[column].fillna(metadata.numbers[column].max() + 1)
    else:
        values = pd.Series(sample.labels).groupby(metadata.values[column].to_numpy()).transform("mean")
    au_roc = Ranking(sample.labels, values.to_numpy(), np.ones(len(values))).au_roc
    return max(au_roc, 1 - au_roc) >= _MIN_SEPARATING_AU_ROC


def _create_metadata_finding(checks: ConfoundingChecks) -> Finding:
    metadata, all_metadata = checks.baselines.get("metadata"), checks.baselines.get("all_metadata")
    estimates = {"baseline": metadata.au_roc} if metadata else {}
    min_au_roc = metadata.au_roc.value + USEFUL_GAIN if metadata else 0
    is_stronger = all_metadata and is_useful(all_metadata.au_roc) and all_metadata.au_roc.value > min_au_roc
    if all_metadata and is_stronger and not all_metadata.au_roc_gain.is_above(0):
        estimates["all_metadata"] = all_metadata.au_roc
        return Finding(Kind.OMITTED_METADATA, columns=tuple(checks.omitted_columns), estimates=estimates)
    if not metadata:
        return Finding(Kind.NO_METADATA)
    is_worse = metadata.au_roc_gain.is_below(0) and metadata.au_roc.is_above(CHANCE_AU_ROC)
    if checks.has_unexplained_score or is_worse:
        estimates["gain"] = metadata.au_roc_gain
    if checks.has_unexplained_score and (combined := checks.baselines.get("combined")):
        estimates["combined_gain"] = combined.au_roc_gain
    return Finding(Kind.METADATA_BASELINE, estimates=estimates)


def _create_matching_finding(checks: ConfoundingChecks) -> Finding:
    if (matched := checks.matching) is None:
        return Finding(Kind.NO_MATCHING)
    columns = tuple(matched.columns)
    # Matching repeats the result of a confounder that is among its columns.
    causes = [
        score.cause or name
        for name, score in checks.confounders.items()
        if name in columns and (score.explains_much or not score.is_testable)
    ]
    cause = causes[0] if causes else "(matching)"
    if not (matched.au_roc.has_bounds or (matched.is_testable and checks.has_unexplained_score)):
        counts = vars(matched.people) | {"effective": int(matched.effective_people)}
        return Finding(Kind.TOO_FEW_MATCHED, Severity.WARNING, columns, counts=counts, cause=cause)
    finding = Finding(
        Kind.MATCHED_SCORE, columns=columns, estimates={"adjusted": matched.au_roc}, cause=cause
    )
    return _add_adjusted_score(finding, matched, cause) if checks.has_unexplained_score else finding
