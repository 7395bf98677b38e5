"""A run's summary: its scores and sentences, as metrics.json stores them and the console shows them."""

import math
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from asthma_tf import console
from asthma_tf.evaluation.assessment import Assessment
from asthma_tf.evaluation.embeddings import compute_embedding_diagnostics
from asthma_tf.evaluation.evidence import ValidationSource
from asthma_tf.metrics.intervals import Interval
from asthma_tf.metrics.registry import WITHIN_PERSON_AU_ROC
from asthma_tf.metrics.units import Unit
from asthma_tf.tasks import Task, create_task
from asthma_tf.tasks.base import Calibration

type MetricValues = dict[str, float]


class Summary(msgspec.Struct, frozen=True):
    """The part of metrics.json that is read back from a stored run."""

    task_name: str = msgspec.field(name="task")
    classes: tuple[str, ...]
    unit: Unit
    tested: str  # describes the test set
    test: MetricValues  # per recording
    people: MetricValues  # per person or visit
    validation_source: ValidationSource | None
    target_sensitivity: float | None
    unfamiliar_share: float | None
    repeats: list[str]  # sentences on repeatability
    fine_tuning: list[str]  # sentences on the change from the starting probe
    failures: list[str]  # of the threshold or the probabilities; `findings` covers them
    notices: list[str]  # any reasons why the scores must not be used
    notes: list[str]
    findings: list[str]  # metrics.json has this field and the next five under "checks"
    intervals: dict[str, Interval]
    test_people: dict[str, int]  # by class
    too_few_people: bool
    matched_au_roc: float
    probes: MetricValues
    dev: MetricValues = {}  # this and `dev_people` are empty without validation scores
    dev_people: MetricValues = {}
    cautions: list[str] = []  # the findings that qualify the verdict
    balanced_verdict: str = ""  # the first finding, if it is that of --adjust_for
    stated_prevalence: float | None = None  # that of PPV and NPV, if it is not the test set's

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Summary:
        """Raises KeyError, TypeError or ValueError if `stored` is corrupt."""
        checks = _replace_null_with_nan(stored["checks"])
        scores = {name: stored[name] for name in ("test", "people", "dev", "dev_people") if name in stored}
        fields = {**checks, **stored, **_replace_null_with_nan(scores), "test_people": checks["people"]}
        return msgspec.convert(fields, cls)

    @property
    def task(self) -> Task:
        return create_task(self.task_name, self.classes)

    @property
    def metric_titles(self) -> dict[str, str]:
        """The title of each metric, the headline first."""
        return {metric.name: metric.title for metric in self.task.get_metrics(self.unit)}


def build_metrics_json(
    summary: Summary, assessment: Assessment, calibration: Calibration | None, is_synthetic: bool
) -> dict[str, Any]:
    """Returns the content of metrics.json. `calibration` is the exported model's."""
    checks: dict[str, Any] = {"findings": summary.findings, "too_few_people": summary.too_few_people}
    if within_person := summary.intervals.get(WITHIN_PERSON_AU_ROC.name):
        checks[WITHIN_PERSON_AU_ROC.name] = within_person.value
    checks |= assessment.checks.get_headline_values()
    checks |= {"matched_au_roc": summary.matched_au_roc, "people": summary.test_people}
    checks |= vars(assessment.checks)
    for name in ("starting_probe", "adjustment", "repeatability", "sounds", "learning_curve", "sample_sizes"):
        checks[name] = getattr(assessment, name)
    checks["combination"] = assessment.combination and assessment.combination.coefficients
    scalar_fields = (
        "target_sensitivity",
        "unfamiliar_share",
        "validation_source",
        "stated_prevalence",
        "balanced_verdict",
    )
    sentence_fields = ("repeats", "fine_tuning", "failures", "cautions", "notices", "notes")
    return {
        "synthetic": is_synthetic,
        "task": summary.task_name,
        "classes": summary.classes,
        "unit": summary.unit,
        "tested": summary.tested,
        "test_folds": len(assessment.evidence.folds),
        **(calibration.get_operating_point() if calibration else {}),
        **{name: getattr(summary, name) for name in scalar_fields},
        **assessment.scores,
        "checks": msgspec.to_builtins(checks, enc_hook=lambda numpy_scalar: numpy_scalar.item()),
        **{name: getattr(summary, name) for name in sentence_fields},
    }


def format_summary(summary: Summary) -> str:
    """Returns the table and the sentences for the console."""
    columns = format_score_columns(summary)
    titles = summary.metric_titles | ({"prevalence": "Prevalence"} if "prevalence" in summary.people else {})
    rows = [[titles[name], *(column.get(name, "none") for column in columns.values())] for name in titles]
    sentences = [*summary.findings, *list_supplementary_notes(summary), *summary.notices]
    return console.format_table(["", *columns], rows) + "\n\n" + "\n".join(sentences)


def format_score_columns(summary: Summary) -> dict[str, dict[str, str]]:
    """Returns formatted scores by heading, then by metric. The test units come first, with intervals."""
    intervals = {name: interval.format() for name, interval in summary.intervals.items()}
    columns = {f"Test {summary.unit.plural} (95% interval)": _format_values(summary.people) | intervals}
    if summary.dev_people:
        columns[f"Validation ({summary.validation_source})"] = _format_values(summary.dev_people)
    if _has_distinct_recording_scores(summary):
        columns["Test recordings"] = _format_values(summary.test)
        if summary.unit is Unit.RECORDING and summary.dev:
            columns["Validation recordings"] = _format_values(summary.dev)
    return columns


def list_supplementary_notes(summary: Summary) -> list[str]:
    """Returns the sentences that follow the findings."""
    sentences = [*summary.repeats, *summary.fine_tuning]
    if summary.validation_source == ValidationSource.STARTING_PROBE:
        sentences.append(
            "The validation scores are the starting probe's, converted to this model's scale. They set the "
            "calibration, and do not measure the subsequent fine-tuning."
        )
    if summary.target_sensitivity:
        sensitivity = summary.intervals["sensitivity"].format()
        if _has_distinct_recording_scores(summary):
            sensitivity += f", and on their single recordings {summary.test['sensitivity']:.2f}"
        noun = "recordings" if summary.unit is Unit.RECORDING else summary.unit.plural
        sentences.append(
            f"The threshold was chosen on validation {noun} for a sensitivity of "
            f"{summary.target_sensitivity:g}. On the test {summary.unit.plural} it is {sensitivity}."
        )
    if summary.stated_prevalence:
        sentences.append(
            "The probabilities, PPV, NPV and net benefit are for a prevalence "
            f"of {summary.stated_prevalence:.1%}."
        )
    if summary.unfamiliar_share is not None:
        sentences.append(
            f"{summary.unfamiliar_share:.1%} of the recordings are unlike those that the model was trained "
            "on. They are scored here, but predict would give them the status unfamiliar."
        )
    return [*sentences, *summary.notes]


def describe_starting_probe(assessment: Assessment) -> list[str]:
    """Returns sentences that compare the fine-tuned model with its starting probe, if it has one."""
    if (probe := assessment.starting_probe) is None:
        return []
    metric = assessment.evidence.task.metrics[0]
    sentences = [
        f"On the same test people, {metric.title} is {probe[metric.name].value:.3f} for the starting probe "
        f"and {assessment.checks.intervals[metric.name].value:.3f} for this model: a change of "
        f"{probe[f'{metric.name}_gain'].format(signed=True, digits=3)}."
    ]
    ranks = [
        [compute_embedding_diagnostics(values)["effective_rank"] for values in (before, after)]
        for fold in assessment.evidence.folds
        if fold.starting_probe
        and (before := fold.starting_probe.embeddings) is not None
        and (after := fold.test.embeddings) is not None
    ]
    if ranks:
        template = "The effective rank of their embeddings went from {:.0f} to {:.0f}."
        sentences.append(template.format(*np.mean(ranks, axis=0)))
    return [" ".join(sentences)]


def describe_repeatability(assessment: Assessment) -> list[str]:
    if (repeatability := assessment.repeatability) is None:
        return []
    unit = assessment.evidence.unit
    text = (
        f"Among the {repeatability.people} test {unit.plural} with several recordings, a single recording's "
        f"score has an intraclass correlation (ICC) of {repeatability.icc.format()}."
    )
    if repeatability.differing_pairs == 0:
        text += f" The recordings of one {unit.noun} always got the same decision."
    elif repeatability.differing_pairs is not None:
        text += (
            f" Two recordings of one {unit.noun} get different decisions {repeatability.differing_pairs:.0%} "
            f"of the time, and that happened in {repeatability.people_with_differing} of these {unit.plural}."
        )
    return [text]


def _has_distinct_recording_scores(summary: Summary) -> bool:
    return not _format_values(summary.test).items() <= _format_values(summary.people).items()


def _format_values(values: MetricValues) -> dict[str, str]:
    return {name: Interval(value).format() for name, value in values.items()}


def _replace_null_with_nan(value: Any) -> Any:
    """Restores each NaN score, which JSON stores as null."""
    if isinstance(value, dict):
        return {key: _replace_null_with_nan(item) for key, item in value.items()}
    return math.nan if value is None else value
