"""Renders an assessment as text, tables, figures and an HTML page."""

import abc
import enum
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from asthma_tf.config.settings import Settings
    from asthma_tf.evaluation.assessment import Assessment
    from asthma_tf.evaluation.confounding import ConfoundingChecks
    from asthma_tf.evaluation.findings import Finding
    from asthma_tf.metrics.units import Unit
    from asthma_tf.report.figures import Trajectories


class TaskReport(abc.ABC):
    """The task-specific part of a report. Its HTML template is templates/TASK.html.jinja."""

    renderers: ClassVar[Mapping[enum.Enum, Callable[[Finding], str]]]  # by task-specific kind of finding
    # For the methods paragraph:
    score_noun: ClassVar[str] = "logits"
    metrics_sentence: ClassVar[str]
    intervals_sentence: ClassVar[str]
    confounding_sentence: ClassVar[str] = ""

    @abc.abstractmethod
    def draw_figures(self, assessment: Assessment) -> dict[str, Figure]:
        """Returns the figures by file name."""

    @abc.abstractmethod
    def build_trajectories(self, visits: pd.DataFrame, task: Any) -> Trajectories: ...

    @abc.abstractmethod
    def get_confounding_checks(self, checks: Any) -> ConfoundingChecks:
        """Returns the checks from which the methods paragraph lists the baselines."""

    @abc.abstractmethod
    def describe_calibration(self, settings: Settings, dev_set: str) -> str:
        """Returns the methods paragraph's sentence on the calibration, which was fitted on `dev_set`."""

    @abc.abstractmethod
    def describe_outputs(self, calibration: Any, task: Any, unit: Unit, source: str, criterion: str) -> str:
        """Returns the model card's Markdown on the outputs.

        `source` names the calibration data, and `criterion` states how any threshold was selected.
        """
