"""The figures and the text of a report that are specific to --task=binary."""

import dataclasses
import math

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from asthma_tf.config.settings import Settings
from asthma_tf.console import format_list
from asthma_tf.evaluation import binary
from asthma_tf.evaluation.assessment import Assessment
from asthma_tf.evaluation.baselines import BaselineScores
from asthma_tf.evaluation.binary import BinaryChecks, Kind
from asthma_tf.evaluation.evidence import Evidence
from asthma_tf.evaluation.findings import Finding, Severity
from asthma_tf.metrics import ranking
from asthma_tf.metrics.intervals import MIN_PEOPLE
from asthma_tf.metrics.units import Unit
from asthma_tf.metrics.variance import Sample
from asthma_tf.report import TaskReport, figures, findings, methods, references
from asthma_tf.report.figures import BLUE, GREEN, GREY, LEGEND, ORANGE, PURPLE, REFERENCE_LINE
from asthma_tf.tasks.binary import BinaryCalibration, BinaryTask, shift_predictive_interval

_BASELINE_STYLES = {
    "metadata": ("Metadata", GREEN, "-"),
    "recording": ("Recording facts", PURPLE, "-."),
    "background": ("Background", GREY, ":"),
}
_AXIS_LIMITS = (-0.02, 1.02)
_RATE_GRID = np.linspace(0, 1, 501)
_RESAMPLE_COUNT = 200


def draw_roc_curve(evidence: Evidence, checks: BinaryChecks, baseline_scores: BaselineScores) -> Figure:
    figure, axes = _create_unit_square_axes("1 − specificity", "Sensitivity")
    sample, scores = evidence.sample, evidence.units["probability"].to_numpy()
    if checks.au_roc.has_bounds:
        axes.fill_between(_RATE_GRID, *compute_roc_band(sample, scores), color=BLUE, alpha=0.15, linewidth=0)
    rates = np.append(0, _RATE_GRID)  # each curve starts at the origin
    curve = np.append(0, compute_roc_curve(sample, scores))
    axes.plot(rates, curve, label=f"Model {checks.au_roc.format()}", color=BLUE, linewidth=2, zorder=4)
    baseline_sample = dataclasses.replace(sample, folds=baseline_scores.fit_indices)
    for name, (title, colour, style) in _BASELINE_STYLES.items():
        if not math.isnan(au_roc := checks.get_baseline_au_roc(name)):
            curve = np.append(0, compute_roc_curve(baseline_sample, baseline_scores.baselines[name]))
            axes.plot(rates, curve, style, label=f"{title} {au_roc:.2f}", color=colour, linewidth=1.2)
    axes.plot([0, 1], [0, 1], label="Chance 0.50", **REFERENCE_LINE)
    _mark_threshold(axes, 1 - checks.intervals["specificity"].value, checks.intervals["sensitivity"].value)
    axes.legend(title="Pooled AU-ROC" if checks.within_person else "AU-ROC", loc="lower right", **LEGEND)
    return figure


def draw_precision_recall_curve(evidence: Evidence, checks: BinaryChecks) -> Figure:
    figure, axes = _create_unit_square_axes("Sensitivity (recall)", "Precision in the test set")
    curve = compute_precision_curve(evidence.sample, evidence.units["probability"].to_numpy())
    axes.plot(_RATE_GRID, curve, color=BLUE, linewidth=2, label=f"Model {checks.intervals['au_pr'].format()}")
    axes.axhline(checks.chance_au_pr, label=f"Chance {checks.chance_au_pr:.2f}", **REFERENCE_LINE)
    # The curve is for the test set's prevalence, and not for any stated one.
    precision = shift_predictive_interval("ppv", checks.intervals["ppv"], -evidence.prior_shift)
    _mark_threshold(axes, checks.intervals["sensitivity"].value, precision.value)
    axes.legend(title="AU-PR", **LEGEND)
    return figure


def draw_reliability_plot(checks: BinaryChecks) -> Figure:
    figure, axes = _create_unit_square_axes("Predicted probability", "Observed fraction of positives")
    axes.plot([0, 1], [0, 1], label="Perfect calibration", **REFERENCE_LINE)
    bins = checks.calibration.reliability
    min_count, max_count = min(bins.counts), max(bins.counts)
    bin_size = f"{min_count} to {max_count}" if max_count > min_count else min_count
    label = f"{len(bins.counts)} bins of {bin_size} (95% intervals)"
    x, y = bins.predicted, np.array(bins.observed)
    errors = [y - bins.low, bins.high - y]
    axes.errorbar(x, y, errors, fmt="o-", color=BLUE, capsize=2, linewidth=1, markersize=4, label=label)
    axes.legend(loc="upper left", **LEGEND)
    return figure


def draw_distributions(evidence: Evidence) -> Figure:
    figure, axes = figures.create_axes("Predicted probability", "Fraction of the class")
    probabilities = evidence.units["probability"].to_numpy()
    edges = np.linspace(0, min(1, 1.05 * probabilities.max() + 0.01), 21)
    for label, title, colour, style in [(0, "Negative", BLUE, "-"), (1, "Positive", ORANGE, "--")]:
        is_member = evidence.sample.labels == label
        weights = evidence.sample.weights[is_member]
        fractions = np.histogram(probabilities[is_member], edges, weights=weights)[0] / weights.sum()
        legend_label = f"{title} ({is_member.sum()} {evidence.unit.plural})"
        axes.stairs(fractions, edges, fill=True, color=colour, alpha=0.25)
        axes.stairs(fractions, edges, color=colour, linestyle=style, linewidth=1.5, label=legend_label)
    axes.set_ylim(0, 1.2 * axes.get_ylim()[1])
    axes.legend(loc="upper center", **LEGEND)
    return figure


def draw_decision_curve(evidence: Evidence, checks: BinaryChecks) -> Figure:
    figure, axes = figures.create_axes("Threshold probability", "Net benefit")
    probabilities = evidence.units["probability"].to_numpy()
    prevalence = evidence.stated_prevalence or checks.calibration.prevalence
    thresholds = np.linspace(0, min(0.95, max(probabilities.max(), 2 * prevalence)), 96)
    rows = [binary.evaluate_threshold(evidence, threshold) for threshold in thresholds]
    net_benefits = [row.net_benefit for row in rows]
    axes.plot(thresholds, net_benefits, color=BLUE, linewidth=2, label="Act on the model")
    treat_all_benefits = prevalence - (1 - prevalence) * thresholds / (1 - thresholds)
    axes.plot(thresholds, treat_all_benefits, color=GREEN, linewidth=1, label="Act on everyone")
    axes.axhline(0, label="Act on nobody", **REFERENCE_LINE)
    axes.set_ylim(-0.25 * prevalence, 1.15 * prevalence)
    axes.legend(loc="upper right", **LEGEND)
    return figure


def compute_roc_curve(sample: Sample, scores: np.ndarray) -> np.ndarray:
    """Returns the sensitivity at each false positive rate in `_RATE_GRID`."""
    return _compute_roc_curves(sample, scores, sample.weights[None])[0]


def compute_roc_band(sample: Sample, scores: np.ndarray) -> np.ndarray:
    """Returns [2, rates] bounds of a pointwise 95% band, from a Bayesian bootstrap of the groups."""
    group_weights = np.random.default_rng(0).exponential(size=(_RESAMPLE_COUNT, sample.group_count))
    resampled = _compute_roc_curves(sample, scores, group_weights[:, sample.group_indices] * sample.weights)
    bounds, curve = np.quantile(resampled, [0.025, 0.975], axis=0), compute_roc_curve(sample, scores)
    return np.clip(curve + (bounds - curve) * math.sqrt(sample.inflation), 0, 1)


def compute_precision_curve(sample: Sample, scores: np.ndarray) -> np.ndarray:
    """Returns the precision at the highest threshold that reaches each recall in `_RATE_GRID`."""
    recalls, curves = np.clip(_RATE_GRID, 1e-9, 1 - 1e-9), []
    for _, ranked in ranking.rank_by_fold(sample.labels, scores, sample.weights, sample.folds):
        curves.append(ranked.precision[np.searchsorted(ranked.true_positives / ranked.positives, recalls)])
    return np.mean(curves, axis=0)


def _compute_roc_curves(sample: Sample, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns [curves, rates] sensitivities for [curves, rows] `weights`. Each fold is sorted only once."""
    folds = ranking.rank_by_fold(sample.labels, scores, sample.weights, sample.folds)
    curves = np.zeros((len(weights), len(_RATE_GRID)))
    for indices, _ in folds:
        order = indices[np.argsort(-scores[indices])]
        labels, level_ends = sample.labels[order], np.flatnonzero(np.diff(scores[order], append=np.inf))
        for curve, row_weights in zip(curves, weights[:, order], strict=True):
            totals = (np.cumsum(row_weights * (labels == label))[level_ends] for label in (0, 1))
            false_positive_rates, true_positive_rates = (np.append(0, total / total[-1]) for total in totals)
            curve += np.interp(_RATE_GRID, false_positive_rates, true_positive_rates) / len(folds)
    return curves


def _create_unit_square_axes(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure, axes = figures.create_axes(x_label, y_label)
    axes.set(xlim=_AXIS_LIMITS, ylim=_AXIS_LIMITS)
    return figure, axes


def _mark_threshold(axes: Axes, x: float, y: float) -> None:
    axes.plot(x, y, "o", color=ORANGE, label="At the threshold", zorder=5)


def _describe_class_counts(finding: Finding) -> str:
    text = "{positive} positive and {negative} negative"
    if finding.counts["groups"] < finding.counts["positive"] + finding.counts["negative"]:
        text += ", linked into {groups} independent groups"
    return text.format(**finding.counts)


def _render_discrimination(finding: Finding) -> str:
    au_roc = finding.estimates["au_roc"]
    return f"{findings.describe_discrimination(au_roc)}: AU-ROC {au_roc.format()} per person."


def _render_pooled_discrimination(finding: Finding) -> str:
    text = f"Pooled over people, AU-ROC is {finding.estimates['au_roc'].format()}."
    if finding.severity > Severity.INFO:
        return f"{text} There are too few people for its interval, or for the checks between people."
    return f"{text} The checks between people are about this score."


def _render_threshold_failure(finding: Finding) -> str:
    name = "sensitivity" if "sensitivity" in finding.estimates else "specificity"
    score = f"{name} is {finding.estimates[name].format()}"
    if expected := finding.estimates.get("expected"):
        score += f", where {expected.value:.2f} was expected"
    if not finding.columns:
        return f"The threshold fails on these people: {score}."
    text = f"The threshold fails where {finding.columns[0]} is {finding.subject or 'not given'}: {score}."
    other_count = finding.counts["other_count"]
    return f"{text} The table of subgroups shows {other_count} more like it." if other_count else text


def _render_miscalibration(finding: Finding) -> str:
    values = {name: estimate.value for name, estimate in finding.estimates.items()}
    templates = {
        "brier": "their Brier score of {brier:.3f} is worse than a constant's {constant_brier:.3f}",
        "mean": "they average {mean:.0%} where {prevalence:.0%} are positive",
    }
    clauses = [template.format(**values) for name, template in templates.items() if name in values]
    return f"The probabilities are not calibrated for these people: {', and '.join(clauses)}."


def _render_leave_one_out(finding: Finding) -> str:
    (column,) = finding.columns
    scores = [
        f"{au_roc.format() if au_roc.has_bounds else 'not known (too few people)'} for {value}"
        for value, au_roc in finding.estimates.items()
    ]
    return (
        f"Each {column} was tested by a model that was trained on the "
        f"others. AU-ROC is {format_list(scores)}."
    )


def _render_negative_subtypes(finding: Finding) -> str:
    subtypes = methods.describe_subtypes(finding.counts)
    if scores := [f'{au_roc.format()} against "{value}"' for value, au_roc in finding.estimates.items()]:
        return f"The negatives are {subtypes}. AU-ROC is {format_list(scores)}."
    return f"The negatives are {subtypes}. Each kind is too rare for a score of its own."


class BinaryReport(TaskReport):
    renderers = {
        Kind.TOO_FEW_PEOPLE: lambda finding: (
            f"Cannot tell whether the model works: the test people are {_describe_class_counts(finding)}, "
            f"and an interval needs {MIN_PEOPLE} of each, evenly spread over any folds."
        ),
        Kind.DISCRIMINATION: _render_discrimination,
        Kind.POOLED_DISCRIMINATION: _render_pooled_discrimination,
        Kind.THRESHOLD_FAILURE: _render_threshold_failure,
        Kind.MISCALIBRATION: _render_miscalibration,
        Kind.LEAVE_ONE_OUT: _render_leave_one_out,
        Kind.NEGATIVE_SUBTYPES: _render_negative_subtypes,
        Kind.TEST_PEOPLE: lambda finding: (
            f"The test people are {_describe_class_counts(finding)}"
            f"{': a small sample' if finding.severity > Severity.INFO else ''}."
        ),
        Kind.TEST_VISITS: findings.render_test_set,
    }
    metrics_sentence = (
        "Discrimination was measured by the areas under the ROC and precision-recall curves (AU-ROC "
        "and AU-PR), calibration by the Brier score and the calibration slope and intercept, and clinical "
        f"utility by a decision curve ({references.DECISION_CURVE.citation})."
    )

    intervals_sentence = (
        "Those of areas under curves were score intervals, with an influence-function "
        f"variance ({references.DELONG.citation}) "
        "shrunk towards a parametric one. Those of proportions used Jeffreys' prior, and "
        "the others a jackknife or sandwich variance."
    )

    def draw_figures(self, assessment: Assessment) -> dict[str, Figure]:
        evidence, checks = assessment.evidence, assessment.checks
        assert isinstance(checks, BinaryChecks)
        assert assessment.baseline_scores
        return {
            "roc": draw_roc_curve(evidence, checks, assessment.baseline_scores),
            "precision_recall": draw_precision_recall_curve(evidence, checks),
            "reliability": draw_reliability_plot(checks),
            "distributions": draw_distributions(evidence),
            "decision_curve": draw_decision_curve(evidence, checks),
        }

    def build_trajectories(self, visits: pd.DataFrame, task: BinaryTask) -> figures.Trajectories:
        heights, is_positive = visits["probability"], visits["label"] == 1
        markers = {"Negative visit": heights.mask(is_positive), "Positive visit": heights.where(is_positive)}
        return figures.Trajectories("Each band shows the probability, from 0 to 1.", heights, markers)

    def get_confounding_checks(self, checks: BinaryChecks) -> BinaryChecks:
        return checks

    def describe_calibration(self, settings: Settings, dev_set: str) -> str:
        criterion = methods.describe_threshold_criterion(settings.sensitivity, settings.threshold_rule)
        return f"A logistic calibration and a threshold, selected for {criterion}, were fitted to {dev_set}."

    def describe_outputs(
        self, calibration: BinaryCalibration, task: BinaryTask, unit: Unit, source: str, criterion: str
    ) -> str:
        return (
            f"`probability` was fitted on {source}, "
            f"for a population where {calibration.prevalence:.1%} are positive.\n"
            f"`prediction` is 1 from a probability of {calibration.threshold:.4f},\n"
            f"the threshold that was set on them {criterion}.\n"
            "Both are -1 where `status` is not `ok`.\n"
            f"A {unit.noun}'s score is the mean of the recordings' logits."
        )
