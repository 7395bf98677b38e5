"""The checks of --task=classes: the overall metrics, and the binary checks of each class against the rest."""

import dataclasses
import enum
import functools
import math
from collections.abc import Mapping

import numpy as np

from asthma_tf.evaluation import baselines, binary, confounding, embeddings, longitudinal
from asthma_tf.evaluation.binary import BinaryChecks
from asthma_tf.evaluation.evidence import Evidence
from asthma_tf.evaluation.findings import Finding, Remedy, Severity, TaskChecks
from asthma_tf.metrics.intervals import SMALL_SAMPLE_SIZE, Interval
from asthma_tf.metrics.registry import WITHIN_PERSON_AU_ROC, get_predicted_classes
from asthma_tf.tasks.multiclass import MulticlassTask


class Kind(enum.Enum):
    TOO_FEW_PEOPLE = enum.auto()  # subject: the test set
    RECALL = enum.auto()  # estimates: recall, chance
    ABSENT_CLASSES = enum.auto()  # counts: by class
    WITHIN_PERSON = enum.auto()  # estimates: au_roc
    AU_ROC_BY_CLASS = enum.auto()  # estimates: by class
    NO_GAIN_OVER_METADATA = enum.auto()  # estimates: the gain by class
    UNCHECKED_CLASSES = enum.auto()  # counts: by class
    TEST_SET = enum.auto()  # subject: the test set


@dataclasses.dataclass(frozen=True)
class MulticlassChecks(TaskChecks):
    intervals: dict[str, Interval]
    classes: tuple[str, ...]
    confusion: list[list[int]]  # by true class, then by predicted class
    against_rest: dict[str, BinaryChecks]  # for the classes that occur in the test set
    probes: dict[str, float]

    def collect_findings(self, test_set: str, expected_scores: Mapping[str, float]) -> list[Finding]:
        if not self.intervals["recall"].has_bounds:
            remedy = Remedy.DO_NOT_QUOTE
            return [Finding(Kind.TOO_FEW_PEOPLE, Severity.CRITICAL, subject=test_set, remedy=remedy)]
        # A prediction of a class that is absent from the test set is always incorrect.
        is_present = np.isin(self.classes, list(self.against_rest))
        predicted_counts = np.sum(self.confusion, axis=0)
        chance = predicted_counts[is_present].sum() / predicted_counts.sum() / is_present.sum()
        estimates = {"recall": self.intervals["recall"], "chance": Interval(chance)}
        findings = [Finding(Kind.RECALL, estimates=estimates)]
        if absent_classes := {name: 0 for name in self.classes if name not in self.against_rest}:
            findings.append(Finding(Kind.ABSENT_CLASSES, counts=absent_classes))
        if (interval := self.intervals.get(WITHIN_PERSON_AU_ROC.name)) and not math.isnan(interval.value):
            within_person = Finding(Kind.WITHIN_PERSON, estimates={"au_roc": interval})
            findings += longitudinal.find_identity_effect(self.intervals["au_roc"], interval) or [
                within_person
            ]
        au_rocs = {name: checks.au_roc for name, checks in self.against_rest.items()}
        findings.append(Finding(Kind.AU_ROC_BY_CLASS, estimates=au_rocs))
        is_small_sample = (
            min(checks.people.positive for checks in self.against_rest.values()) < SMALL_SAMPLE_SIZE
        )
        size_finding = Finding(
            Kind.TEST_SET, Severity.WARNING if is_small_sample else Severity.INFO, subject=test_set
        )
        return [*findings, *self._collect_class_warnings(), size_finding]

    def _collect_class_warnings(self) -> list[Finding]:
        """Returns each class's findings above INFO. The report shows INFO findings in the class's section."""
        warnings, unchecked_classes, metadata_gains = [], {}, {}
        for name, checks in self.against_rest.items():
            within_person = checks.within_person
            findings = longitudinal.collect_column_findings(within_person) if within_person else []
            if checks.has_too_few_people:
                unchecked_classes[name] = checks.people.positive
            else:
                findings += confounding.collect_findings(checks)
                gains = [
                    checks.baselines[key].au_roc_gain
                    for key in ("metadata", "all_metadata")
                    if key in checks.baselines
                ]
                if gains and not all(gain.is_above(0) for gain in gains):
                    metadata_gains[name] = min(gains, key=lambda gain: gain.value)
            severe_findings = [finding for finding in findings if finding.severity > Severity.INFO]
            warnings += [dataclasses.replace(finding, class_name=name) for finding in severe_findings]
        if metadata_gains:
            warnings.append(Finding(Kind.NO_GAIN_OVER_METADATA, Severity.WARNING, estimates=metadata_gains))
        if unchecked_classes:
            warnings.append(Finding(Kind.UNCHECKED_CLASSES, Severity.WARNING, counts=unchecked_classes))
        return warnings


def run_checks(evidence: Evidence, baseline_scores: None = None) -> MulticlassChecks:
    """Ignores `baseline_scores`, and fits the baselines once for each class."""
    task, units = evidence.task, evidence.units
    assert isinstance(task, MulticlassTask)
    confusion = np.zeros(task.raw_shape * 2, int)
    np.add.at(confusion, (units["label"], get_predicted_classes(units)), 1)
    against_rest = {}
    for index in np.unique(units["label"]):
        convert = functools.partial(task.convert_to_one_vs_rest, class_index=index)
        contrast = evidence.convert_to_binary(convert)
        against_rest[task.classes[index]] = binary.run_checks(contrast, baselines.fit_baselines(contrast))
    intervals, probes = evidence.compute_intervals(), embeddings.probe_traits(evidence)
    return MulticlassChecks(intervals, task.classes, confusion.tolist(), against_rest, probes)
