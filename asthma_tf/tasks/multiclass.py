"""--task=classes: one of several named classes, a probability for each, and a decision.

The decision weights the classes equally, which maximises macro recall.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import numpy as np
import pandas as pd
from scipy import optimize, special

from asthma_tf import console
from asthma_tf.errors import DataError
from asthma_tf.metrics import registry, units
from asthma_tf.metrics.registry import ACCURACY, MACRO_AU_ROC, MACRO_RECALL, MACRO_WITHIN_PERSON_AU_ROC
from asthma_tf.metrics.units import Unit
from asthma_tf.tables import value_parsing
from asthma_tf.tables.table_io import SourceColumn, Table
from asthma_tf.tasks import base
from asthma_tf.tasks.base import MAX_CLASSES, Calibration, ParsedLabels, ReferenceOutput, Target, Task
from asthma_tf.tasks.binary import BinaryTask

if TYPE_CHECKING:
    import tensorflow as tf

_PROBABILITY_PREFIX = "probability_"
_MIN_PROBABILITY = 1e-300
_MAX_OFFSET = 20.0
_DECISIVE_LOGIT = 1e4  # exceeds any difference between two logits
_MAX_ROUNDING_ERROR = 0.005  # of a probability that was saved with two decimals


@dataclasses.dataclass(frozen=True)
class MulticlassCalibration(Calibration):
    scale: Annotated[float, msgspec.Meta(gt=0)]
    shifts: list[float]
    shares: list[float]  # each class's fraction of the validation set

    is_balanced: bool = False  # a model from before format version 4 predicts the most probable class

    @property
    def decision_offsets(self) -> np.ndarray:
        """[classes] values to add to the logits before their argmax."""
        return -np.log(self.shares, dtype=np.float32) * self.is_balanced

    def apply(self, raw: Any) -> Any:
        return self.scale * raw + np.array(self.shifts, np.float32)

    def build_output_tensors(self, raw: "tf.Tensor", is_scored: "tf.Tensor") -> "dict[str, tf.Tensor]":
        import tensorflow as tf

        logits = self.apply(raw)
        return {
            "probabilities": tf.where(is_scored[:, None], tf.nn.softmax(logits), -1.0),
            "prediction": tf.where(
                is_scored, tf.argmax(logits + self.decision_offsets, axis=1, output_type=tf.int32), -1
            ),
        }

    def compute_reference_output(self, raw: np.ndarray) -> ReferenceOutput:
        return ReferenceOutput("probabilities", special.softmax(self.apply(raw), axis=-1))


class MulticlassTask(Task):
    name = "classes"
    calibration_type = MulticlassCalibration
    metrics = (MACRO_RECALL, ACCURACY, MACRO_AU_ROC)
    compared_metrics = (MACRO_RECALL, MACRO_AU_ROC)
    ranking_metric = MACRO_AU_ROC
    within_person_metric = MACRO_WITHIN_PERSON_AU_ROC
    score_table_columns = "probability_NAME for each class"

    def parse_labels(self, column: SourceColumn, target: Target) -> ParsedLabels:
        """If the task has no classes yet, they are those that `target` names, or else all in `column`."""
        if target.comparison or target.negative:
            self._reject_binary_target(target)
        named_classes = [name for text in target.positive for name in text.split(",")]
        task = self if self.classes else MulticlassTask(_find_classes(column, named_classes))
        labels, names = task._encode_classes(column.cells), console.format_list(task.classes, MAX_CLASSES)
        if self.classes and not named_classes:
            keys = value_parsing.map_unique(column.cells, value_parsing.canonicalise_value)
            is_missing = _find_missing_cells(column, keys)
            message = f"and the model's classes are {names}. Use those names, or leave the cell empty."
            column.raise_on_invalid_row(labels.isna() & ~is_missing, message)
        return ParsedLabels(labels, task, f". Classes: {names}.")

    def format_labels(self, labels: pd.Series) -> pd.Series:
        return labels.map(dict(enumerate(self.classes)))

    def parse_formatted_labels(self, labels: pd.Series) -> pd.Series:
        return self._encode_classes(labels.astype(str).str.removeprefix("'")).astype(int)

    def get_class_masks(self, labels: pd.Series) -> dict[str, pd.Series]:
        return {name: labels == index for index, name in enumerate(self.classes)}

    def get_contrasts(self, labels: pd.Series) -> pd.DataFrame:
        return pd.DataFrame(self.get_class_masks(labels), dtype=int)

    @property
    def raw_shape(self) -> tuple[int, ...]:
        return (len(self.classes),)

    def get_probe_targets(self, labels: np.ndarray) -> np.ndarray:
        return np.eye(len(self.classes))[labels.astype(int)]

    def get_loss_weights(self, labels: np.ndarray, positive_weight: Callable[[float], float]) -> np.ndarray:
        """Gives each class the same total weight."""
        counts = self.get_probe_targets(labels).sum(axis=0)
        return len(labels) / len(counts) / np.maximum(counts, 1)

    def compute_loss(self, labels: "tf.Tensor", raw: "tf.Tensor", weights: "tf.Tensor") -> "tf.Tensor":
        import tensorflow as tf

        targets = tf.one_hot(tf.cast(labels, tf.int32), len(self.classes)) * weights
        return -tf.reduce_mean(tf.reduce_sum(targets * tf.nn.log_softmax(raw), axis=1))

    def fit_loss_scale(self, rows: pd.DataFrame, unit: Unit) -> tuple[float, np.ndarray]:
        calibration = self.fit_calibration(rows, unit)
        return calibration.scale, calibration.shifts - np.log(calibration.shares)

    def fit_calibration(
        self, rows: pd.DataFrame, unit: Unit, sensitivity: float | None = None, threshold_rule: str = ""
    ) -> MulticlassCalibration:
        """Fits one shrunken slope, and an intercept for each class."""
        raw, one_hot = base.get_raw_scores(rows), self.get_probe_targets(rows["label"].to_numpy())
        weights = base.compute_calibration_weights(rows, unit)
        # As Platt's targets do, label smoothing keeps the fit finite for perfectly separated classes.
        smoothing = 1 / (one_hot @ (weights @ one_hot) + 2)[:, None]
        targets = one_hot * (1 - smoothing) + (1 - one_hot) * smoothing / (len(self.classes) - 1)
        centre = np.average(raw, axis=0, weights=weights)
        deviation = float((raw - centre).std()) or 1.0
        inputs = ((raw - centre) / deviation, targets, weights)

        slope, _, loss = _fit_softmax_regression(*inputs, base.SLOPE_BOUNDS)
        null_loss = _fit_softmax_regression(*inputs, (0, 0))[2]
        slope = max(slope * base.compute_shrinkage(2 * (null_loss - loss)), base.SLOPE_BOUNDS[0])
        shifts = _fit_softmax_regression(*inputs, (slope, slope))[1] - slope * centre / deviation
        fractions = np.average(targets, axis=0, weights=weights)
        return MulticlassCalibration(slope / deviation, shifts.tolist(), fractions.tolist(), is_balanced=True)

    @property
    def score_columns(self) -> tuple[str, ...]:
        return tuple(f"logit_{name}" for name in self.classes)

    @property
    def probability_columns(self) -> list[str]:
        return [_PROBABILITY_PREFIX + name for name in self.classes]

    @property
    def output_columns(self) -> tuple[str, ...]:
        return ("prediction", *self.probability_columns)

    @property
    def stored_columns(self) -> tuple[str, ...]:
        return self.score_columns

    @property
    def change_columns(self) -> list[str]:
        return [f"change_{name}" for name in self.classes]

    def compute_outputs(self, raw: np.ndarray, calibration: MulticlassCalibration) -> dict[str, np.ndarray]:
        return self._compute_columns(calibration.apply(raw), calibration.decision_offsets)

    def get_score_fields(self, outputs: dict[str, Any]) -> dict[str, Any]:
        probabilities = {name: outputs[_PROBABILITY_PREFIX + name] for name in self.classes}
        return {"prediction": outputs["prediction"], "probabilities": probabilities}

    def restore_outputs(
        self, rows: pd.DataFrame, calibration: MulticlassCalibration | None = None
    ) -> pd.DataFrame:
        offsets = calibration.decision_offsets if calibration else 0.0
        return rows.assign(**self._compute_columns(self.get_scores(rows), offsets))

    def add_scores(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Keeps any `prediction` that names a class. The default is the most probable class."""
        logits = np.log(np.maximum(rows[self.probability_columns].to_numpy(float), _MIN_PROBABILITY))
        return rows.assign(**self._compute_columns(logits, _DECISIVE_LOGIT * self._encode_predictions(rows)))

    def aggregate_scores(
        self, rows: pd.DataFrame, calibration: MulticlassCalibration | None = None
    ) -> pd.DataFrame:
        """Without `calibration`, the decision rule is inferred from the column `prediction`."""
        table = units.aggregate_by_unit(rows, self.score_columns)
        if calibration:
            return self.restore_outputs(table, calibration)
        predictions = self._encode_predictions(rows)
        votes = units.compute_group_means(predictions, pd.factorize(rows["unit_id"])[0])
        is_unanimous = np.isclose(votes, 1, atol=1e-3)
        offsets = _infer_decision_offsets(self.get_scores(rows), predictions) + _DECISIVE_LOGIT * is_unanimous
        return table.assign(**self._compute_columns(self.get_scores(table), offsets))

    def convert_to_one_vs_rest(self, rows: pd.DataFrame, class_index: int) -> pd.DataFrame:
        """Returns `rows` as those of a binary task whose positive class is `class_index`."""
        binary_rows = rows.assign(label=(rows["label"] == class_index).astype(int))
        if "prediction" not in rows:
            return binary_rows
        logits = self.get_scores(rows)
        logit = registry.compute_one_vs_rest_logit(logits, class_index)
        prediction = (rows["prediction"] == self.classes[class_index]).astype(int)
        return binary_rows.assign(logit=logit, probability=special.expit(logit), prediction=prediction)

    @classmethod
    def find_score_columns(cls, table: Table) -> list[str]:
        columns = [name for name in table.cells if name.startswith(_PROBABILITY_PREFIX)]
        return columns if len(columns) > 1 else []

    @classmethod
    def from_score_table(cls, table: Table) -> MulticlassTask:
        headers = (table.headers[name].strip() for name in cls.find_score_columns(table))
        return cls(tuple(header[len(_PROBABILITY_PREFIX) :] for header in headers))

    def parse_scores(self, rows: pd.DataFrame, table: Table) -> tuple[pd.DataFrame, list[str]]:
        columns = [table.get_column(name).parse_numbers(0, 1) for name in self.find_score_columns(table)]
        is_unnormalised = np.abs(sum(columns) - 1) > _MAX_ROUNDING_ERROR * len(columns) + 1e-9
        message = "and its probabilities do not add up to 1."
        table.get_column("participant").raise_on_invalid_row(is_unnormalised, message)
        rows = rows.assign(**dict(zip(self.probability_columns, columns, strict=True)))
        if "prediction" in table.cells:
            column = table.get_column("prediction")
            message = "which is not a class. Write the classes' names, or remove this column."
            column.raise_on_invalid_row(self._encode_classes(column.cells).isna(), message)
            rows["prediction"] = column.cells
        return self.add_scores(rows), []

    def compute_raw_metrics(self, rows: pd.DataFrame, unit: Unit) -> dict[str, float]:
        """Returns one-vs-rest metrics, averaged over the classes that occur."""
        rows = rows.assign(**self._compute_columns(base.get_raw_scores(rows)))
        by_class = []
        for index in np.unique(rows["label"]).astype(int):
            contrast = self.convert_to_one_vs_rest(rows, index)
            by_class.append(BinaryTask().compute_raw_metrics(contrast.assign(raw=contrast["logit"]), unit))
        names = ("au_pr", "au_roc", "loss")
        return {name: float(np.mean([scores[name] for scores in by_class])) for name in names}

    def compute_disagreement(self, rows: pd.DataFrame) -> np.ndarray:
        logits = self.get_scores(rows)
        errors = logits.max(axis=1) - logits[np.arange(len(rows)), rows["label"]]
        return errors * (registry.get_predicted_classes(rows) != rows["label"].to_numpy())

    def _encode_predictions(self, rows: pd.DataFrame) -> np.ndarray:
        """Returns [rows, classes] indicators, which are all 0 without a `prediction`."""
        cells = rows.get("prediction", pd.Series("", rows.index)).astype(str).str.removeprefix("'")
        return (self._encode_classes(cells).to_numpy()[:, None] == np.arange(len(self.classes))).astype(float)

    def _compute_columns(
        self, logits: np.ndarray, decision_offsets: np.ndarray | float = 0.0
    ) -> dict[str, np.ndarray]:
        logits = logits - logits.mean(axis=1, keepdims=True)  # so that those of two visits are comparable
        return {
            **dict(zip(self.score_columns, logits.T, strict=True)),
            "prediction": np.array(self.classes, object)[(logits + decision_offsets).argmax(axis=1)],
            **dict(zip(self.probability_columns, special.softmax(logits, axis=1).T, strict=True)),
        }

    def _encode_classes(self, cells: pd.Series) -> pd.Series:
        """Returns each cell's index among the classes, or NaN."""
        indices = {
            value_parsing.canonicalise_value(name): float(index) for index, name in enumerate(self.classes)
        }
        return value_parsing.map_unique(cells, value_parsing.canonicalise_value).map(indices).astype(float)


def _find_missing_cells(column: SourceColumn, keys: pd.Series) -> pd.Series:
    return column.is_missing(keys.isin(value_parsing.find_missing_codes(column.name, set(keys))))


def _find_classes(column: SourceColumn, named_classes: Sequence[str]) -> tuple[str, ...]:
    """Returns the classes in order, each in its most frequent spelling. `named_classes` may select some."""
    name, keys = column.name, value_parsing.map_unique(column.cells, value_parsing.canonicalise_value)
    present = set(keys) - {""} if named_classes else set(keys[~_find_missing_cells(column, keys)])
    if absent := [value for value in named_classes if value_parsing.canonicalise_value(value) not in present]:
        raise DataError(
            f"--target: no row has {name} = {absent[0]!r}. Its values: {', '.join(sorted(present))}."
        )
    selected = pd.Series(
        sorted(set(map(value_parsing.canonicalise_value, named_classes)) or present), dtype=str
    )
    numbers = value_parsing.parse_numbers(selected)
    if not 2 <= len(selected) <= MAX_CLASSES:
        is_numeric = len(selected) > 1 and numbers.notna().all()
        advice = " For a number, use --task=regression." if is_numeric else ""
        raise DataError(
            f"--task=classes needs 2 to {MAX_CLASSES} classes, and {name} has {len(selected)}.{advice}"
        )
    ordered = selected[numbers.sort_values(kind="stable").index]
    return tuple(value_parsing.normalise_unicode(column.cells[keys == key].mode()[0]) for key in ordered)


def _infer_decision_offsets(logits: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """Returns the [classes] offsets whose argmax gives the one-hot `predictions` with the largest margin."""
    identity = np.eye(logits.shape[1])
    if not (predictions * (1 - identity[logits.argmax(axis=1)])).any():
        return np.zeros(len(identity))
    constraints, limits = [], []
    for winner, loser in itertools.permutations(range(len(identity)), 2):
        if len(rows := logits[predictions[:, winner] > 0]):
            constraints.append([*(identity[loser] - identity[winner]), 1])
            limits.append(np.min(rows[:, winner] - rows[:, loser]))
    bounds = [*[(-_MAX_OFFSET, _MAX_OFFSET)] * len(identity), (None, 1)]  # the last variable is the margin
    return optimize.linprog([*np.zeros(len(identity)), -1], constraints, limits, bounds=bounds).x[:-1]


def _fit_softmax_regression(
    scores: np.ndarray, targets: np.ndarray, weights: np.ndarray, slope_bounds: tuple[float, float]
) -> tuple[float, np.ndarray, float]:
    """Returns the slope, the intercepts and the summed log loss."""

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        log_probabilities = special.log_softmax(parameters[0] * scores + parameters[1:], axis=1)
        residuals = weights[:, None] * (np.exp(log_probabilities) - targets)
        loss = -weights @ (targets * log_probabilities).sum(axis=1)
        return loss, np.append((residuals * scores).sum(), residuals.sum(axis=0))

    initial_parameters = np.append(slope_bounds[0], np.zeros(scores.shape[1]))
    bounds = [slope_bounds, *[(None, None)] * scores.shape[1]]
    result = optimize.minimize(compute_loss_and_gradient, initial_parameters, jac=True, bounds=bounds)
    return float(result.x[0]), result.x[1:], float(result.fun)
