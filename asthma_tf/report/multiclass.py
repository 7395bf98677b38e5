"""The figures and the text of a report that are specific to --task=classes."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from asthma_tf.config.settings import Settings
from asthma_tf.console import escape_markdown, format_list
from asthma_tf.evaluation.assessment import Assessment
from asthma_tf.evaluation.confounding import ConfoundingChecks
from asthma_tf.evaluation.findings import Finding
from asthma_tf.evaluation.multiclass import Kind, MulticlassChecks
from asthma_tf.metrics.intervals import MIN_PEOPLE
from asthma_tf.metrics.registry import MIN_PEOPLE_PER_CLASS
from asthma_tf.metrics.units import Unit
from asthma_tf.report import TaskReport, findings, references
from asthma_tf.report.figures import Trajectories, format_label
from asthma_tf.tasks.base import MAX_CLASSES, Task
from asthma_tf.tasks.multiclass import MulticlassCalibration, MulticlassTask


def draw_confusion_matrix(checks: MulticlassChecks) -> Figure:
    """Draws each cell's count, shaded by its fraction of the row total."""
    counts, names = np.array(checks.confusion), list(map(format_label, checks.classes))
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    size = max(4.2, 1.5 + 0.4 * len(names))
    figure = Figure(figsize=(size, size), layout="constrained")
    axes = figure.add_subplot(xlabel="Predicted class", ylabel="True class", aspect="equal")
    axes.pcolormesh(fractions, cmap="Blues", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(counts):
        colour = "white" if fractions[row, column] > 0.55 else "black"
        axes.text(column + 0.5, row + 0.5, str(count), ha="center", va="center", color=colour, fontsize=9)
    centres = np.arange(len(names)) + 0.5
    axes.set_xticks(centres, names, rotation=45, ha="right", rotation_mode="anchor", parse_math=False)
    axes.set_yticks(centres, names, parse_math=False)
    axes.invert_yaxis()
    return figure


def _format_classes(items: Iterable[str]) -> str:
    return format_list(list(items), MAX_CLASSES)


def _render_recall(finding: Finding) -> str:
    recall, chance = finding.estimates["recall"], finding.estimates["chance"].value
    if recall.is_above(chance):
        verdict = "The model is better than chance"
    elif recall.is_below(chance):
        verdict = "The model is worse than chance"
    else:
        verdict = "Cannot tell whether the model's decisions beat chance"
    return f"{verdict}: macro recall {recall.format()}, where chance is {chance:.2f}."


def _render_within_person(finding: Finding) -> str:
    au_roc = finding.estimates["au_roc"]
    caveat = "" if au_roc.has_bounds else " Too few people change to or from some class for an interval."
    return f"Within people, AU-ROC is {au_roc.format()}, as a mean over the classes that change.{caveat}"


def _render_au_roc_by_class(finding: Finding) -> str:
    scores = (f"{au_roc.format()} for {name}" for name, au_roc in finding.estimates.items())
    return f"Against the rest, AU-ROC is {_format_classes(scores)}."


class MulticlassReport(TaskReport):
    renderers = {
        Kind.TOO_FEW_PEOPLE: lambda finding: (
            f"Cannot tell whether the model works: the test has {finding.subject}, and an interval needs "
            f"{MIN_PEOPLE} people, and {MIN_PEOPLE} labels of each class from {MIN_PEOPLE_PER_CLASS} of them."
        ),
        Kind.RECALL: _render_recall,
        Kind.ABSENT_CLASSES: lambda finding: (
            f"No test person has {_format_classes(finding.counts)}, so the means are over the others."
        ),
        Kind.WITHIN_PERSON: _render_within_person,
        Kind.AU_ROC_BY_CLASS: _render_au_roc_by_class,
        Kind.NO_GAIN_OVER_METADATA: lambda finding: (
            f"For {_format_classes(finding.estimates)}, the model is not clearly above the metadata alone."
        ),
        Kind.UNCHECKED_CLASSES: lambda finding: (
            f"For {_format_classes(finding.counts)}, there are too few people to check for confounding "
            "between people."
        ),
        Kind.TEST_SET: findings.render_test_set,
    }
    metrics_sentence = (
        "Performance was measured by macro recall, accuracy, and each class's area under "
        "the ROC curve (AU-ROC) against the rest."
    )
    intervals_sentence = (
        "Those of AU-ROC were score intervals, with an influence-function "
        f"variance ({references.DELONG.citation}) "
        "shrunk towards a parametric one. Those of recall and accuracy were "
        "Wilson intervals with a jackknife variance."
    )
    confounding_sentence = "These analyses were made for each class against the rest."

    def draw_figures(self, assessment: Assessment) -> dict[str, Figure]:
        assert isinstance(assessment.checks, MulticlassChecks)
        return {"confusion": draw_confusion_matrix(assessment.checks)}

    def build_trajectories(self, visits: pd.DataFrame, task: MulticlassTask) -> Trajectories:
        probabilities = visits[task.probability_columns].to_numpy()
        heights = pd.Series(probabilities[np.arange(len(visits)), visits["label"]], visits.index)
        is_correct = visits["prediction"] == task.format_labels(visits["label"])
        markers = {"Right": heights.where(is_correct), "Wrong": heights.mask(is_correct)}
        caption = "Each band shows the probability of the true class, from 0 to 1."
        return Trajectories(caption, heights, markers)

    def get_confounding_checks(self, checks: MulticlassChecks) -> ConfoundingChecks:
        return next(iter(checks.against_rest.values()))

    def describe_calibration(self, settings: Settings, dev_set: str) -> str:
        return (
            f"A softmax calibration was fitted to {dev_set}. The predicted class was the one with the "
            "highest ratio of its probability to its prevalence, which weights the classes equally."
        )

    def describe_outputs(
        self, calibration: MulticlassCalibration, task: Task, unit: Unit, source: str, criterion: str
    ) -> str:
        names = ", ".join(f"{index} for {name}" for index, name in enumerate(task.classes))
        rule = (
            "the class whose probability is highest relative to its prevalence"
            if calibration.is_balanced
            else "the most probable class"
        )
        return (
            f"`probabilities` has one for each class. They add up to 1, and were fitted on {source}.\n"
            f"`prediction` is the index of {rule}: {escape_markdown(names)}.\n"
            "Both are -1 where `status` is not `ok`.\n"
            f"A {unit.noun}'s probabilities come from the mean of the recordings' log probabilities."
        )
