"""Typed findings. Each check sets a finding's kind and severity, and `report` renders the text."""

import abc
import dataclasses
import enum
from collections.abc import Mapping
from typing import Any

from asthma_tf.metrics.intervals import Interval

CHANCE_AU_ROC = 0.5
# An AU-ROC, or a gain in AU-ROC, is reported as negligible only if its whole interval is below these limits.
USEFUL_AU_ROC = 0.6
USEFUL_GAIN = 0.02


class Severity(enum.IntEnum):
    INFO = enum.auto()
    WARNING = enum.auto()  # a defect cannot be ruled out
    CRITICAL = enum.auto()  # the score, the threshold or the probabilities are invalid without correction


class Remedy(enum.Enum):
    DO_NOT_QUOTE = enum.auto()
    DO_NOT_QUOTE_WITHIN_PERSON = enum.auto()
    RECALIBRATE = enum.auto()
    BALANCE_DATA = enum.auto()
    ADJUST_TRAINING = enum.auto()  # the finding's subject is the value for --adjust_for
    QUOTE_WITHIN_PERSON = enum.auto()


@dataclasses.dataclass(frozen=True)
class Finding:
    """Each module of checks declares its own enum of kinds, whose comments list the keys that they use."""

    kind: enum.Enum
    severity: Severity = Severity.INFO
    columns: tuple[str, ...] = ()
    estimates: Mapping[str, Interval] = dataclasses.field(default_factory=dict)
    counts: Mapping[str, int] = dataclasses.field(default_factory=dict)
    subject: str = ""  # such as a baseline's name, a subgroup's value or the test set's description
    remedy: Remedy | None = None
    is_within_person: bool = False
    class_name: str = ""  # if it concerns one class against the rest
    concerns_export: bool = False  # whether it concerns the exported model, and not the tested ones
    cause: str = ""  # findings with the same cause are merged
    related: tuple[Finding, ...] = ()  # those that were merged into this one

    @property
    def is_caution(self) -> bool:
        """Whether the verdict and the top of the model card must show it."""
        return self.remedy is not None


class TaskChecks(abc.ABC):
    """The results of one task's checks. A subclass is a dataclass whose fields are keys in metrics.json."""

    intervals: dict[str, Interval]  # by metric
    probes: dict[str, float]  # by trait, the AU-ROC of a linear probe on the embedding

    @abc.abstractmethod
    def collect_findings(self, test_set: str, expected_scores: Mapping[str, float]) -> list[Finding]:
        """Returns the findings, with the verdict first.

        `test_set` describes the test people. `expected_scores` has the threshold's earlier scores.
        """

    def get_headline_values(self) -> dict[str, Any]:
        """Returns values that metrics.json repeats at the top of `checks`."""
        return {}


def is_useful(au_roc: Interval) -> bool:
    return au_roc.is_above(CHANCE_AU_ROC) and au_roc.value >= USEFUL_AU_ROC
