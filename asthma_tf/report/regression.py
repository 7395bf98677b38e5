"""The figures and the text of a report that are specific to --task=regression."""

from collections.abc import Mapping

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from asthma_tf.config.settings import Settings
from asthma_tf.evaluation.assessment import Assessment
from asthma_tf.evaluation.confounding import ConfoundingChecks
from asthma_tf.evaluation.findings import Finding, Severity
from asthma_tf.evaluation.regression import Kind, RegressionChecks
from asthma_tf.metrics.intervals import MIN_PEOPLE, Interval
from asthma_tf.metrics.units import Unit
from asthma_tf.report import TaskReport, findings, references
from asthma_tf.report.figures import BLUE, LEGEND, ORANGE, REFERENCE_LINE, Trajectories, create_axes
from asthma_tf.tasks.base import Task
from asthma_tf.tasks.regression import (
    MISSING_ESTIMATE,
    NOMINAL_COVERAGE,
    RegressionCalibration,
    RegressionTask,
)

_MAX_VECTOR_POINTS = 2000
# A gain is reported as negligible only if its interval excludes a reduction in RMSE of this fraction.
_USEFUL_REDUCTION = 0.02


def draw_estimates(units: pd.DataFrame, checks: RegressionChecks) -> Figure:
    figure, axes = create_axes("True value", "Estimate")
    _draw_points(axes, units["label"], units["estimate"])
    limits = units[["label", "estimate"]].stack().agg(["min", "max"])
    axes.plot(limits, limits, label="Perfect agreement", **REFERENCE_LINE)
    axes.legend(title=f"MAE {checks.intervals['mae'].format()}", loc="upper left", **LEGEND)
    return figure


def draw_bland_altman_plot(units: pd.DataFrame, checks: RegressionChecks) -> Figure:
    figure, axes = create_axes("Mean of the estimate and the true value", "Estimate minus true value")
    _draw_points(axes, (units["estimate"] + units["label"]) / 2, units["estimate"] - units["label"])
    agreement = checks.agreement
    axes.axhline(agreement.bias.value, color=ORANGE, label=f"Bias {agreement.bias.format(signed=True)}")
    label = f"95% limits {agreement.lower_limit:+.2f} and {agreement.upper_limit:+.2f}"
    axes.axhline(agreement.lower_limit, label=label, **REFERENCE_LINE)
    axes.axhline(agreement.upper_limit, **REFERENCE_LINE)
    low, high = axes.get_ylim()
    axes.set_ylim(low, high + 0.15 * (high - low))  # adds a margin for the legend
    axes.legend(loc="upper left", **LEGEND)
    return figure


def _draw_points(axes: Axes, x: pd.Series, y: pd.Series) -> None:
    axes.scatter(x, y, 12, BLUE, alpha=0.4, linewidths=0, rasterized=len(x) > _MAX_VECTOR_POINTS)


def _compare_with_mean(estimates: Mapping[str, Interval]) -> str:
    gain = estimates["mean_gain"]
    if gain.is_above(0):
        verdict = "The model is better than always guessing the mean"
    elif gain.is_below(0):
        verdict = "The model is worse than always guessing the mean"
    elif gain.is_below(_USEFUL_REDUCTION * estimates["mean_rmse"].value):
        verdict = "The model gains nothing useful over always guessing the mean"
    else:
        verdict = "Cannot tell whether the model beats always guessing the mean"
    mae, rmse = (
        f"{estimates[name].format()} against {Interval(estimates[f'mean_{name}'].value).format()}"
        for name in ("mae", "rmse")
    )
    return f"{verdict}: MAE {mae}, and RMSE {rmse}."


def _render_error(finding: Finding) -> str:
    sentences = [_compare_with_mean(finding.estimates), _compare_with_metadata(finding.estimates)]
    if finding.columns:
        sentences.append(
            findings.describe_omitted_columns(
                finding.columns, f"an RMSE of {finding.estimates['all_metadata_rmse'].format()}"
            )
        )
    return " ".join(sentences)


def _compare_with_metadata(estimates: Mapping[str, Interval]) -> str:
    if not (rmse := estimates.get("metadata_rmse")):
        return "There is no metadata, such as age, sex or height, to compare the model with."
    if not (gain := estimates.get("metadata_gain")):
        return f"The metadata alone has an RMSE of {rmse.format()}, and no gain over it is claimed."
    is_better_than_mean = estimates["mean_gain"].is_above(0)
    comparison = findings.describe_gain(gain) if is_better_than_mean or gain.is_below(0) else ""
    sentence = f"The metadata alone has an RMSE of {rmse.format()}{comparison}."
    if not (is_better_than_mean and (combined_gain := estimates.get("combined_gain"))):
        return sentence
    if combined_gain.is_above(0):
        return f"{sentence} Adding the audio to the metadata lowers RMSE by {combined_gain.format()}."
    useful_gain = _USEFUL_REDUCTION * rmse.value
    return f"{sentence} {findings.describe_nonsignificant_gain(combined_gain, useful_gain)}"


def _render_coverage(finding: Finding) -> str:
    coverage = finding.estimates["coverage"]
    warning = " They are too narrow for these people." if finding.severity > Severity.INFO else ""
    return (
        f"The {NOMINAL_COVERAGE:.0%} prediction intervals hold {coverage.value:.0%} ({coverage.low:.0%} to "
        f"{coverage.high:.0%}) of the true values.{warning}"
    )


class RegressionReport(TaskReport):
    renderers = {
        Kind.TOO_FEW_PEOPLE: lambda finding: (
            f"Cannot tell whether the model works: the test has {finding.subject}, and an interval needs "
            f"{MIN_PEOPLE} people."
        ),
        Kind.ERROR: _render_error,
        Kind.COVERAGE: _render_coverage,
        Kind.CONFOUNDING_UNCHECKED: lambda _: "There are too few people to check for confounding.",
        Kind.MEDIAN_SPLIT: lambda finding: (
            "To check for confounding, the labels are cut at their median of "
            f"{finding.estimates['median'].value:g}. The estimates tell the two halves apart with an AU-ROC "
            f"of {finding.estimates['au_roc'].format()}."
        ),
        Kind.TEST_SET: findings.render_test_set,
    }
    score_noun = "estimates"
    metrics_sentence = (
        "Accuracy was measured by the mean absolute error, the root mean squared error, R² "
        f"and Pearson's correlation, and agreement by its 95% limits ({references.AGREEMENT.citation})."
    )
    intervals_sentence = (
        "They used a jackknife variance, on a log scale with an allowance for skewness for the errors."
    )
    confounding_sentence = (
        "The outcome was dichotomised at its median to test for associations, and confounding was "
        "measured as the attenuation of the slope of the estimates on the outcome after adjustment."
    )

    def draw_figures(self, assessment: Assessment) -> dict[str, Figure]:
        units, checks = assessment.evidence.units, assessment.checks
        assert isinstance(checks, RegressionChecks)
        return {
            "estimates": draw_estimates(units, checks),
            "bland_altman": draw_bland_altman_plot(units, checks),
        }

    def build_trajectories(self, visits: pd.DataFrame, task: RegressionTask) -> Trajectories:
        low, high = visits[["label", "estimate"]].stack().agg(["min", "max"])
        heights = (visits[["estimate", "label"]] - low) / (high - low)
        markers = {"Estimate": heights["estimate"], "True value": heights["label"]}
        return Trajectories(f"Each band runs from {low:.3g} to {high:.3g}.", heights["estimate"], markers)

    def get_confounding_checks(self, checks: RegressionChecks) -> ConfoundingChecks:
        return checks.halves

    def describe_calibration(self, settings: Settings, dev_set: str) -> str:
        fit = f"A linear calibration was fitted to {dev_set}"
        return f"{fit}, and its leave-one-participant-out residuals gave 90% prediction intervals."

    def describe_outputs(
        self, calibration: RegressionCalibration, task: Task, unit: Unit, source: str, criterion: str
    ) -> str:
        return (
            f"`estimate` is in the label's own unit, and was calibrated on {source}.\n"
            f"`estimate_low` and `estimate_high` lie {calibration.margin:.3g} on either side, which held 90% "
            "of the errors on them.\n"
            f"All three are {MISSING_ESTIMATE:g} where `status` is not `ok`.\n"
            f"A {unit.noun}'s estimate is the mean over the recordings, and its margin is "
            f"{calibration.unit_margin:.3g}."
        )
