"""--task=regression: a measurement, and an estimate in its unit with a 90% prediction interval."""

import dataclasses
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import numpy as np
import pandas as pd

from asthma_tf.errors import DataError
from asthma_tf.metrics import units
from asthma_tf.metrics.registry import COVERAGE, MAE, PEARSON, R2, RMSE, define_within_person_metric
from asthma_tf.metrics.units import Unit
from asthma_tf.metrics.variance import Sample
from asthma_tf.tables import measurements
from asthma_tf.tables.table_io import SourceColumn, Table
from asthma_tf.tasks import base
from asthma_tf.tasks.base import Calibration, ParsedLabels, ReferenceOutput, Target, Task

if TYPE_CHECKING:
    import tensorflow as tf

NOMINAL_COVERAGE = 0.9
# An export's estimate for an item without a score. TF Serving would write NaN as invalid JSON.
MISSING_ESTIMATE = -1e30
_MIN_CORRELATION = 0.001  # keeps `scale` positive, so that calibration preserves the ranking


@dataclasses.dataclass(frozen=True)
class RegressionCalibration(Calibration):
    scale: Annotated[float, msgspec.Meta(gt=0)]
    shift: float
    mean: float  # of the validation labels
    margin: float  # half the width of one recording's prediction interval
    unit_margin: float  # the same, for the mean over a unit's recordings

    @property
    def baseline_score(self) -> float:
        return self.mean

    def apply(self, raw: Any) -> Any:
        return self.scale * raw + self.shift

    def build_output_tensors(self, raw: "tf.Tensor", is_scored: "tf.Tensor") -> "dict[str, tf.Tensor]":
        import tensorflow as tf

        return _add_bounds(tf.where(is_scored, self.apply(raw), MISSING_ESTIMATE), self.margin)

    def compute_reference_output(self, raw: np.ndarray) -> ReferenceOutput:
        estimates = self.apply(raw)
        magnitude = float(np.abs(estimates).max() + 10 * self.margin) or 1.0
        return ReferenceOutput("estimate", estimates, magnitude)


class RegressionTask(Task):
    name = "regression"
    calibration_type = RegressionCalibration
    metrics = (MAE, RMSE, R2, PEARSON, COVERAGE)
    compared_metrics = (MAE, RMSE)
    ranking_metric = PEARSON
    within_person_metric = define_within_person_metric("estimate")
    score_table_columns = "estimate"
    score_columns = ("estimate",)
    output_columns = ("estimate", "estimate_low", "estimate_high")

    def parse_labels(self, column: SourceColumn, target: Target) -> ParsedLabels:
        if target.comparison or target.positive:
            self._reject_binary_target(target)
        values = measurements.parse_measurements(column)
        if values.nunique() < 3:
            raise DataError(
                f"--task=regression needs at least 3 distinct values, and {column.name} has "
                f"{values.nunique()}. For two, remove --task."
            )
        return ParsedLabels(values, self, f", {measurements.describe_range(values)}.")

    def get_class_masks(self, labels: pd.Series) -> dict[str, pd.Series]:
        return {"labelled": labels.notna()}

    def get_contrasts(self, labels: pd.Series) -> pd.DataFrame:
        return pd.DataFrame({"upper half": labels > get_median_cutoff(labels)}, dtype=int)

    def get_loss_labels(self, labels: np.ndarray) -> np.ndarray:
        """Standardises, so that one learning rate suits any unit."""
        return (labels - labels.mean()) / (labels.std() or 1.0)

    def compute_loss(self, labels: "tf.Tensor", raw: "tf.Tensor", weights: "tf.Tensor") -> "tf.Tensor":
        import tensorflow as tf

        return weights * tf.reduce_mean(tf.square(raw - labels)) / 2

    def fit_loss_scale(self, rows: pd.DataFrame, unit: Unit) -> tuple[float, float]:
        standardised = rows.assign(label=self.get_loss_labels(rows["label"].to_numpy()))
        calibration = self.fit_calibration(standardised, unit)
        return calibration.scale, calibration.shift

    def fit_calibration(
        self, rows: pd.DataFrame, unit: Unit, sensitivity: float | None = None, threshold_rule: str = ""
    ) -> RegressionCalibration:
        """Fits a shrunken least-squares line, and prediction intervals from leave-one-person-out errors."""
        weights, person_indices = unit.compute_weights(rows), pd.factorize(rows["participant"])[0]
        labels, raw = rows["label"].to_numpy(float), rows["raw"].to_numpy(float)
        mean, raw_mean = (float(np.average(values, weights=weights)) for values in (labels, raw))
        x, y, unit_count = raw - raw_mean, labels - mean, rows["unit_id"].nunique()
        sums = np.array(
            [np.bincount(person_indices, weights * term) for term in (1, x, y, x * x, y * y, x * y)]
        )
        totals = sums.sum(axis=1, keepdims=True)
        scale = _fit_lines(totals, unit_count)[0].item() if np.ptp(raw) and np.ptp(labels) else 1.0

        slopes, intercepts = _fit_lines(totals - sums * (sums.shape[1] > 1), unit_count)
        rows = rows.assign(estimate=mean + slopes[person_indices] * x + intercepts[person_indices])
        margins = [_compute_margin(table, unit, unit_count) for table in (rows, self.aggregate_scores(rows))]
        return RegressionCalibration(scale, mean - scale * raw_mean, mean, *margins)

    def compute_outputs(self, raw: np.ndarray, calibration: RegressionCalibration) -> dict[str, np.ndarray]:
        return _add_bounds(calibration.apply(raw), calibration.margin)

    def aggregate_scores(
        self, rows: pd.DataFrame, calibration: RegressionCalibration | None = None
    ) -> pd.DataFrame:
        table = units.aggregate_by_unit(rows, rows.columns.intersection(["label", *self.output_columns]))
        bounds = _add_bounds(table["estimate"], calibration.unit_margin) if calibration else {}
        return table.assign(**bounds)

    @classmethod
    def find_score_columns(cls, table: Table) -> list[str]:
        return list(table.cells.columns.intersection(cls.output_columns)) if "estimate" in table.cells else []

    def parse_scores(self, rows: pd.DataFrame, table: Table) -> tuple[pd.DataFrame, list[str]]:
        scores = {name: table.get_column(name).parse_numbers() for name in self.find_score_columns(table)}
        column = dataclasses.replace(table.get_column("estimate"), participant_ids=rows["participant"])
        measurements.raise_on_outlier(column, scores["estimate"], rows["label"])
        return rows.assign(**scores), []

    def compute_raw_metrics(self, rows: pd.DataFrame, unit: Unit) -> dict[str, float]:
        """Defines `loss` as the fraction of variance that an increasing line on `raw` leaves unexplained."""
        rows = rows.assign(estimate=rows["raw"], fold=1, group_id=rows["participant"])
        correlation = float(np.nan_to_num(PEARSON.estimate(Sample.from_rows(rows, unit), rows).value))
        return {"pearson": correlation, "loss": 1 - correlation * abs(correlation)}

    def compute_disagreement(self, rows: pd.DataFrame) -> np.ndarray:
        return (rows["estimate"] - rows["label"]).abs().to_numpy()


def get_median_cutoff(labels: pd.Series) -> float:
    """Returns the median or, if that is the maximum, the next lower value, so that a label exceeds it."""
    return float(min(labels.median(), labels[labels < labels.max()].max()))


def _fit_lines(sums: np.ndarray, unit_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns shrunken slopes and intercepts, from [6, fits] weighted sums of 1, x, y, x², y² and xy."""
    x, y, x_squared, y_squared, product = sums[1:] / sums[0]
    x_deviation, y_deviation = np.sqrt(np.maximum([x_squared - x**2, y_squared - y**2], 1e-100))
    correlations = np.clip((product - x * y) / x_deviation / y_deviation, 0, 1)
    chi_squared = -unit_count * np.log(np.maximum(1 - correlations**2, 1e-12))
    correlations = np.maximum(correlations * list(map(base.compute_shrinkage, chi_squared)), _MIN_CORRELATION)
    slopes = np.where(x_squared - x**2 > 1e-12 * x_squared, correlations * y_deviation / x_deviation, 0)
    return slopes, y - slopes * x


def _add_bounds(estimates: Any, margin: float) -> dict[str, Any]:
    return {"estimate": estimates, "estimate_low": estimates - margin, "estimate_high": estimates + margin}


def _compute_margin(rows: pd.DataFrame, unit: Unit, unit_count: int) -> float:
    """Returns the conformal quantile: a new error is below the k-th of n with probability k / (n + 1)."""
    errors = (rows["estimate"] - rows["label"]).abs().to_numpy()
    level = min(NOMINAL_COVERAGE * (unit_count + 1) / unit_count, 1.0)
    return float(np.quantile(errors, level, weights=unit.compute_weights(rows), method="inverted_cdf"))
