"""The interface of a task and of its calibration.

A model outputs a *raw* score. A calibration maps it to a logit, an estimate, or a logit for each class.
The score of a person or a visit is the mean of those over its recordings. Methods that take tensors import
TensorFlow when they are called, so that reading data and evaluating scores do not load it.
"""

import abc
import copy
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd

from asthma_tf import console
from asthma_tf.config import registry
from asthma_tf.errors import SettingsError
from asthma_tf.metrics.registry import Metric
from asthma_tf.metrics.units import Unit
from asthma_tf.metrics.variance import Sample
from asthma_tf.tables.table_io import SourceColumn, Table

if TYPE_CHECKING:
    import tensorflow as tf

MAX_CLASSES = 20
# In logits per standard deviation of the raw scores. The minimum still preserves their order in float32.
SLOPE_BOUNDS = (0.02, 30.0)
# The validation set selects the slope and, before it, the ridge strength or the epoch.
_VALIDATION_DEGREES_OF_FREEDOM = 2


@dataclasses.dataclass(frozen=True)
class Target:
    """--target: `COLUMN`, `COLUMN<NUMBER`, or `COLUMN=VALUE` and any further `:yes=VALUE` or `:no=VALUE`."""

    column: str
    positive: tuple[str, ...] = ()
    negative: tuple[str, ...] = ()
    comparison: str = ""  # such as "<", where a number is compared with `cutoff`
    cutoff: float = math.nan


class ParsedLabels(NamedTuple):
    labels: pd.Series  # floats: 0 or 1, a measurement or a class index; NaN for no label
    task: Task  # with its classes, if the column determined them
    description: str  # completes a sentence that starts "Label: COLUMN"
    has_subtypes: bool = False  # whether the column's values, such as diagnoses, subdivide the labels


class ReferenceOutput(NamedTuple):
    """An export's main output as NumPy computes it, against which the export is verified."""

    name: str
    values: np.ndarray
    magnitude: float = 1.0

    def compute_relative_error(self, outputs: Mapping[str, Any]) -> float:
        return float(np.abs(outputs[self.name] - self.values).max() / self.magnitude)


class Calibration(abc.ABC):
    """Each subclass is a dataclass whose fields are stored with a model."""

    scale: float

    def get_operating_point(self) -> dict[str, float]:
        """Returns `threshold` and `calibrated_prevalence`, if the task has a positive class."""
        return {}

    @property
    def baseline_score(self) -> float:
        """The calibrated score of an average example, if the score is a scalar."""
        raise NotImplementedError

    @abc.abstractmethod
    def apply(self, raw: Any) -> Any:
        """Returns the calibrated score of a number, an array or a tensor."""

    @abc.abstractmethod
    def build_output_tensors(self, raw: "tf.Tensor", is_scored: "tf.Tensor") -> "dict[str, tf.Tensor]":
        """Returns an export's outputs by name, with a placeholder where `is_scored` [batch] is false."""

    @abc.abstractmethod
    def compute_reference_output(self, raw: np.ndarray) -> ReferenceOutput: ...

    def replace_scale(self, scale: float) -> Self:
        """Returns a calibration with this `scale`, for verifying an export whose outputs are saturated."""
        return copy.replace(self, scale=scale)  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class Task(abc.ABC):
    """Tables named `rows` have `label` and the ids that `metrics.units` describes."""

    name: ClassVar[str]  # the value of --task
    calibration_type: ClassVar[type[Calibration]]
    metrics: ClassVar[tuple[Metric, ...]]  # the headline first
    compared_metrics: ClassVar[tuple[Metric, ...]]  # those for which two models get a paired difference
    ranking_metric: ClassVar[Metric]  # one that calibration does not change
    within_person_metric: ClassVar[Metric]
    score_table_columns: ClassVar[str]  # what a table of another tool's scores needs, for error messages

    classes: tuple[str, ...] = ()

    @property
    def has_classes(self) -> bool:
        return registry.TASKS[self.name].has_classes

    @property
    def has_positive_class(self) -> bool:
        return registry.TASKS[self.name].has_positive_class

    # Labels

    @property
    def label_dtype(self) -> type:
        return int if self.has_classes else float

    @abc.abstractmethod
    def parse_labels(self, column: SourceColumn, target: Target) -> ParsedLabels:
        """Raises DataError or SettingsError if `column` or `target` does not suit the task."""

    def format_labels(self, labels: pd.Series) -> pd.Series:
        """Returns the labels as the output files show them."""
        return labels.astype(self.label_dtype)

    def parse_formatted_labels(self, labels: pd.Series) -> pd.Series:
        return labels

    @abc.abstractmethod
    def get_class_masks(self, labels: pd.Series) -> dict[str, pd.Series]:
        """Returns a mask for each subset of the rows that is counted, and that every partition needs."""

    @abc.abstractmethod
    def get_contrasts(self, labels: pd.Series) -> pd.DataFrame:
        """Returns the labels as columns of 0 and 1, for the checks that compare two groups."""

    def count_by_class(self, rows: pd.DataFrame, id_column: str = "participant") -> dict[str, int]:
        """Counts distinct ids. An id whose label changes counts in each of its classes."""
        masks = self.get_class_masks(rows["label"])
        return {name: rows.loc[mask, id_column].nunique() for name, mask in masks.items()}

    def describe_counts(self, rows: pd.DataFrame, unit: Unit) -> str:
        """Returns text such as "12 positive and 30 negative visits of 9 people"."""
        counts = self.count_by_class(rows, "unit_id")
        parts = [f"{count} {name}" if len(counts) > 1 else str(count) for name, count in counts.items()]
        suffix = f" of {rows['participant'].nunique()} people" if unit.is_longitudinal else ""
        return f"{console.format_list(parts, MAX_CLASSES)} {unit.plural}{suffix}"

    def count_partition(self, rows: pd.DataFrame) -> dict[str, object]:
        """Returns the cells of one row of partitions.md, by heading."""
        return {"Recordings": len(rows), "People": rows["participant"].nunique()}

    # Training

    @property
    def raw_shape(self) -> tuple[int, ...]:
        """The shape of one example's raw score."""
        return ()

    def get_probe_targets(self, labels: np.ndarray) -> np.ndarray:
        """Returns the [examples, *raw_shape] targets of a least-squares probe."""
        return self.get_loss_labels(labels)

    def get_loss_labels(self, labels: np.ndarray) -> np.ndarray:
        """Returns the [examples] labels that `compute_loss` takes."""
        return labels

    def get_loss_weights(self, labels: np.ndarray, positive_weight: Callable[[float], float]) -> np.ndarray:
        """Returns [*raw_shape] weights for an epoch of `labels`. `positive_weight` takes the prevalence."""
        return np.ones(self.raw_shape)

    @abc.abstractmethod
    def compute_loss(self, labels: "tf.Tensor", raw: "tf.Tensor", weights: "tf.Tensor") -> "tf.Tensor":
        """Returns the supervised loss of a batch."""

    @abc.abstractmethod
    def fit_loss_scale(self, rows: pd.DataFrame, unit: Unit) -> tuple[float, Any]:
        """Returns the scale and the shift that bring the column `raw` to the scale of `compute_loss`."""

    @abc.abstractmethod
    def fit_calibration(
        self,
        rows: pd.DataFrame,
        unit: Unit,
        sensitivity: float | None = None,
        threshold_rule: str = "balanced",
    ) -> Any:
        """Fits a `calibration_type` to the validation scores in the column `raw`."""

    def fit_local_calibration(self, rows: pd.DataFrame, unit: Unit, sensitivity: float | None) -> Any:
        """As `fit_calibration`, for the few people of --calibrate_on."""
        return self.fit_calibration(rows, unit)

    # Outputs

    @property
    @abc.abstractmethod
    def score_columns(self) -> tuple[str, ...]:
        """The calibrated scores, which are averaged over a unit's recordings."""

    @property
    @abc.abstractmethod
    def output_columns(self) -> tuple[str, ...]:
        """The columns of the user-facing output."""

    @property
    def stored_columns(self) -> tuple[str, ...]:
        """The numeric columns from which `restore_outputs` gives every score and output."""
        return self.output_columns

    @property
    def change_columns(self) -> list[str]:
        """For `predict --by=visit`, the name of the change in each of the `score_columns`."""
        return ["change"]

    @abc.abstractmethod
    def compute_outputs(self, raw: np.ndarray, calibration: Any) -> dict[str, np.ndarray]:
        """Returns the `score_columns` and the `output_columns`."""

    def get_score_fields(self, outputs: dict[str, Any]) -> dict[str, Any]:
        """Returns one row of `compute_outputs` as the fields of a predictor's `Score`."""
        return outputs

    def format_score(self, score: float) -> str:
        """Describes a scalar calibrated score, for the title of a figure."""
        return f"{self.score_columns[0]} {score:.3g}"

    def restore_outputs(self, rows: pd.DataFrame, calibration: Any = None) -> pd.DataFrame:
        return rows

    def add_scores(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Adds the `score_columns` to rows that have the `output_columns`."""
        return rows

    def get_scores(self, rows: pd.DataFrame) -> np.ndarray:
        """Returns the `score_columns` as [rows, *raw_shape]."""
        return rows[list(self.score_columns)].to_numpy(float).reshape(len(rows), *self.raw_shape)

    @abc.abstractmethod
    def aggregate_scores(self, rows: pd.DataFrame, calibration: Any = None) -> pd.DataFrame:
        """Returns a row with scores and outputs for each unit of one model's `rows`."""

    @classmethod
    @abc.abstractmethod
    def find_score_columns(cls, table: Table) -> list[str]:
        """Returns the columns of `table` that hold another tool's scores for this task, if it has any."""

    @classmethod
    def from_score_table(cls, table: Table) -> Task:
        return cls()

    @abc.abstractmethod
    def parse_scores(self, rows: pd.DataFrame, table: Table) -> tuple[pd.DataFrame, list[str]]:
        """Returns `rows` with the scores and outputs in `table`, which has the same index, and any notes."""

    def infer_calibration(self, rows: pd.DataFrame, table: Table) -> Calibration | None:
        """Returns a calibration that leaves the parsed scores unchanged, if `aggregate_scores` needs one."""
        return None

    # Metrics

    def get_metrics(self, unit: Unit) -> tuple[Metric, ...]:
        """Returns the metrics of units, the headline first."""
        return (*self.metrics, self.within_person_metric) if unit.is_longitudinal else self.metrics

    def compute_metrics(
        self, rows: pd.DataFrame, unit: Unit, metrics: tuple[Metric, ...] | None = None
    ) -> dict[str, float]:
        """Returns the value of each of `metrics`, by default the task's. `rows` also needs `fold`."""
        sample = Sample.from_rows(rows, unit)
        return {metric.name: metric.estimate(sample, rows).value for metric in metrics or self.metrics}

    @abc.abstractmethod
    def compute_raw_metrics(self, rows: pd.DataFrame, unit: Unit) -> dict[str, float]:
        """Returns `loss` and the metrics of the column `raw` that select an epoch or a variant."""

    @abc.abstractmethod
    def compute_disagreement(self, rows: pd.DataFrame) -> np.ndarray:
        """Returns how far each row's score lies from its label. It is above 0 where the two disagree."""

    def _reject_binary_target(self, target: Target) -> None:
        raise SettingsError(
            f"--target defines a binary label, which --task={self.name} does not support. "
            f"Remove --task, or name the column alone: --target={target.column}."
        )


def get_raw_scores(rows: pd.DataFrame) -> np.ndarray:
    """Returns the column `raw` as [rows, *raw_shape]."""
    return np.array(rows["raw"].tolist(), float)


def compute_calibration_weights(rows: pd.DataFrame, unit: Unit) -> np.ndarray:
    """Returns weights that sum to the number of labels, since more recordings add no independent evidence."""
    weights = unit.compute_weights(rows)
    return weights * rows["unit_id"].nunique() / weights.sum()


def compute_shrinkage(chi_squared: float) -> float:
    """Returns van Houwelingen's factor for a slope, which removes the part of the fit due to chance."""
    return 1 - _VALIDATION_DEGREES_OF_FREEDOM / max(chi_squared, _VALIDATION_DEGREES_OF_FREEDOM)


def compute_label_strata(labels: np.ndarray) -> np.ndarray:
    """Returns what a split balances, counted from 0: the classes, or the quartiles of float labels."""
    if labels.dtype.kind == "f":
        labels = np.searchsorted(np.quantile(labels, [0.25, 0.5, 0.75]), labels)
    return np.unique(labels, return_inverse=True)[1]
