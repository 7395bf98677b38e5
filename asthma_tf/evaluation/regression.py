"""The checks of --task=regression: errors against baselines, agreement, subgroups and confounding."""

import dataclasses
import enum
from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy import special

from asthma_tf.evaluation import baselines, confounding, embeddings, longitudinal, subgroups
from asthma_tf.evaluation.adjustment import Contrast
from asthma_tf.evaluation.baselines import BaselineScores
from asthma_tf.evaluation.confounding import ConfoundingChecks
from asthma_tf.evaluation.evidence import Evidence
from asthma_tf.evaluation.findings import CHANCE_AU_ROC, USEFUL_GAIN, Finding, Remedy, Severity, TaskChecks
from asthma_tf.metrics import intervals
from asthma_tf.metrics.intervals import Interval, Scale
from asthma_tf.metrics.registry import MAE, RMSE
from asthma_tf.metrics.variance import Sample
from asthma_tf.tasks.regression import NOMINAL_COVERAGE, get_median_cutoff

_AGREEMENT_QUANTILE = 1.96  # the limits of agreement, in standard deviations


class Kind(enum.Enum):
    TOO_FEW_PEOPLE = enum.auto()  # subject: the test set
    # estimates: mae, rmse, mean_mae, BASELINE_rmse and BASELINE_gain (if it is claimed);
    # columns: those that only "all_metadata" has, if they remove the gain over "metadata"
    ERROR = enum.auto()
    COVERAGE = enum.auto()  # estimates: coverage
    CONFOUNDING_UNCHECKED = enum.auto()
    MEDIAN_SPLIT = enum.auto()  # estimates: median, au_roc
    TEST_SET = enum.auto()  # subject: the test set


@dataclasses.dataclass(frozen=True)
class ErrorBaseline:
    """A gain is the reduction in error from using the audio."""

    mae: Interval
    rmse: Interval
    mae_gain: Interval
    rmse_gain: Interval


@dataclasses.dataclass(frozen=True)
class Agreement:
    """Bland and Altman's limits of agreement, of the estimate minus the label."""

    bias: Interval
    lower_limit: float
    upper_limit: float


@dataclasses.dataclass(frozen=True)
class ErrorSubgroup:
    column: str
    answer: str  # the value of `column`
    people: int
    mae: Interval
    bias: Interval


@dataclasses.dataclass(frozen=True)
class RegressionChecks(TaskChecks):
    intervals: dict[str, Interval]
    baselines: dict[str, ErrorBaseline]  # "mean", and those of `BaselineScores`
    agreement: Agreement
    median: float
    halves: ConfoundingChecks  # of the labels above the median against the rest
    within_person: longitudinal.WithinPersonChecks | None
    subgroups: list[ErrorSubgroup]
    probes: dict[str, float]

    def collect_findings(self, test_set: str, expected_scores: Mapping[str, float]) -> list[Finding]:
        """Compares squared errors, which every baseline was fitted to minimise."""
        if not self.intervals["mae"].has_bounds:
            remedy = Remedy.DO_NOT_QUOTE
            return [Finding(Kind.TOO_FEW_PEOPLE, Severity.CRITICAL, subject=test_set, remedy=remedy)]
        # One finding, since a gain over the mean baseline is uninformative without the metadata baseline.
        estimates = {name: self.intervals[name] for name in ("mae", "rmse")}
        estimates["mean_mae"] = self.baselines["mean"].mae
        for name, baseline in self.baselines.items():
            estimates |= {f"{name}_rmse": baseline.rmse, f"{name}_gain": baseline.rmse_gain}
        omitted_columns = tuple(self.halves.omitted_columns) if self._depends_on_omitted_columns else ()
        is_explained = self.halves.au_roc.is_above(CHANCE_AU_ROC) and not self.halves.has_unexplained_score
        if omitted_columns or is_explained:
            estimates.pop("metadata_gain", None)
        findings = [Finding(Kind.ERROR, columns=omitted_columns, estimates=estimates)]
        if self.within_person:
            findings += longitudinal.find_identity_effect(self.halves.au_roc, self.within_person.au_roc)
            findings += longitudinal.collect_findings(self.within_person)
        if (coverage := self.intervals["coverage"]).has_bounds:
            severity = Severity.WARNING if coverage.is_below(NOMINAL_COVERAGE) else Severity.INFO
            findings.append(Finding(Kind.COVERAGE, severity, estimates={"coverage": coverage}))
        if self.baselines["mean"].rmse_gain.is_above(0) or self.halves.au_roc.is_above(CHANCE_AU_ROC):
            findings += self._collect_confounding_findings()
        return [*findings, Finding(Kind.TEST_SET, subject=test_set)]

    @property
    def _depends_on_omitted_columns(self) -> bool:
        """Whether the columns that the metadata baseline omits improve it, and match the model."""
        if not (all_metadata := self.baselines.get("all_metadata")):
            return False
        rmse = self.baselines.get("metadata", self.baselines["mean"]).rmse.value
        return all_metadata.rmse.value < (1 - USEFUL_GAIN) * rmse and not all_metadata.rmse_gain.is_above(0)

    def _collect_confounding_findings(self) -> list[Finding]:
        if not self.halves.au_roc.has_bounds:
            return [Finding(Kind.CONFOUNDING_UNCHECKED, Severity.WARNING)]
        estimates = {"median": Interval(self.median), "au_roc": self.halves.au_roc}
        findings = confounding.collect_findings(self.halves, include_metadata=False)
        return [Finding(Kind.MEDIAN_SPLIT, estimates=estimates), *findings]


def run_checks(evidence: Evidence, baseline_scores: BaselineScores) -> RegressionChecks:
    units, sample = evidence.units, evidence.sample
    median = get_median_cutoff(units["label"])
    binary_evidence = evidence.convert_to_binary(
        lambda rows: _split_at_median(rows, median, units["label"].std())
    )
    contrast = Contrast(
        binary_evidence.sample, units["estimate"].to_numpy(float), measurements=units["label"].to_numpy()
    )
    bias = _compute_bias(sample, units)
    error_variance = np.cov(units["estimate"] - units["label"], aweights=sample.weights)
    half_width = _AGREEMENT_QUANTILE * float(np.sqrt(error_variance))
    return RegressionChecks(
        intervals=evidence.compute_intervals(),
        baselines=_compare_with_baselines(evidence, baseline_scores),
        agreement=Agreement(bias, bias.value - half_width, bias.value + half_width),
        median=median,
        halves=confounding.check_confounding(
            binary_evidence, baselines.fit_baselines(binary_evidence), contrast
        ),
        within_person=longitudinal.check_within_person(evidence, baseline_scores, RMSE),
        subgroups=[_evaluate_subgroup(evidence, *group) for group in subgroups.iterate_subgroups(evidence)],
        probes=embeddings.probe_traits(evidence),
    )


def _split_at_median(rows: pd.DataFrame, median: float, deviation: float) -> pd.DataFrame:
    binary_rows = rows.assign(label=(rows["label"] > median).astype(int))
    if "estimate" not in rows:
        return binary_rows
    logit = (rows["estimate"] - median) / deviation
    prediction = (logit > 0).astype(int)
    return binary_rows.assign(logit=logit, probability=special.expit(logit), prediction=prediction)


def _compare_with_baselines(evidence: Evidence, baseline_scores: BaselineScores) -> dict[str, ErrorBaseline]:
    """Centres each baseline on its training labels or on the test labels, whichever gives the lower error.

    If the folds differ in their labels, even a constant would outperform the means of their training sets.
    """
    sample, tables = evidence.sample, {}
    centres = [baseline_scores.means, np.full(len(sample.labels), sample.estimate_mean(sample.labels).value)]
    scores = {"mean": np.zeros(len(sample.labels)), **baseline_scores.baselines}
    for name, centred in scores.items():
        residuals = sample.labels - scores["metadata" if name == "combined" else name]
        errors = [sample.weights @ (residuals - centre) ** 2 for centre in centres]
        tables[name] = evidence.units.assign(estimate=centres[np.argmin(errors)] + centred)
    model_estimates = {metric: metric.estimate(evidence.sample, evidence.units) for metric in (MAE, RMSE)}
    comparisons = baselines.compare_with_model(model_estimates, evidence.baseline_sample, tables)
    return {name: ErrorBaseline(**fields) for name, fields in comparisons.items()}


def _evaluate_subgroup(evidence: Evidence, column: str, value: str, indices: np.ndarray) -> ErrorSubgroup:
    sample, units = evidence.sample.select(indices), evidence.units.iloc[indices]
    mae = MAE.compute_interval(sample, units)
    return ErrorSubgroup(column, value, len(indices), mae, _compute_bias(sample, units))


def _compute_bias(sample: Sample, units: pd.DataFrame) -> Interval:
    errors = (units["estimate"] - units["label"]).to_numpy()
    return intervals.compute_interval(sample.estimate_mean(errors), Scale.LINEAR)
