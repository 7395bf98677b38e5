"""--task=binary: a label of yes or no, a calibrated probability, and a decision at a threshold."""

import dataclasses
import math
import operator
import re
import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import numpy as np
import pandas as pd
from scipy import optimize, special

from asthma_tf.errors import DataError
from asthma_tf.metrics import units
from asthma_tf.metrics.intervals import Interval
from asthma_tf.metrics.ranking import ConfusionMatrix, Ranking, find_best_threshold
from asthma_tf.metrics.registry import (
    AU_PR,
    AU_ROC,
    F1,
    NPV,
    PPV,
    RECALL,
    SENSITIVITY,
    SPECIFICITY,
    WITHIN_PERSON_AU_ROC,
    Metric,
)
from asthma_tf.metrics.units import Unit
from asthma_tf.metrics.variance import Sample
from asthma_tf.tables import measurements, value_parsing
from asthma_tf.tables.table_io import SourceColumn, Table
from asthma_tf.tasks import base
from asthma_tf.tasks.base import MAX_CLASSES, Calibration, ParsedLabels, ReferenceOutput, Target, Task

if TYPE_CHECKING:
    import tensorflow as tf

DEFAULT_THRESHOLD = 0.5  # for another tool's probabilities
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_CHECKBOX_VALUES = {"checked": "yes", "unchecked": "no"}
_MIN_PROBABILITY, _MAX_PROBABILITY = 1e-300, 1 - 1e-16


@dataclasses.dataclass(frozen=True)
class BinaryCalibration(Calibration):
    scale: Annotated[float, msgspec.Meta(gt=0)]
    shift: float
    prevalence: Annotated[float, msgspec.Meta(gt=0, lt=1)]
    raw_threshold: float  # decisions use the raw score, so calibration changes none

    @property
    def threshold(self) -> float:
        return float(self.compute_probability(self.raw_threshold))

    def get_operating_point(self) -> dict[str, float]:
        return {"threshold": self.threshold, "calibrated_prevalence": self.prevalence}

    @property
    def baseline_score(self) -> float:
        return float(special.logit(self.prevalence))

    def apply(self, raw: Any) -> Any:
        return self.scale * raw + self.shift

    def compute_probability(self, raw: Any) -> np.ndarray:
        return special.expit(self.apply(np.asarray(raw, np.float64)))

    def build_output_tensors(self, raw: "tf.Tensor", is_scored: "tf.Tensor") -> "dict[str, tf.Tensor]":
        import tensorflow as tf

        return {
            "probability": tf.where(is_scored, tf.sigmoid(self.apply(raw)), -1.0),
            "prediction": tf.where(is_scored, tf.cast(raw >= self.raw_threshold, tf.int32), -1),
        }

    def compute_reference_output(self, raw: np.ndarray) -> ReferenceOutput:
        return ReferenceOutput("probability", self.compute_probability(raw))

    def replace_scale(self, scale: float) -> BinaryCalibration:
        return dataclasses.replace(self, scale=scale, shift=0.0, raw_threshold=0.0)

    def shift_to_prevalence(self, prevalence: float) -> BinaryCalibration:
        shift = self.shift + compute_prior_shift(self.prevalence, prevalence)
        return dataclasses.replace(self, shift=shift, prevalence=prevalence)

    def fit_threshold(self, sensitivity: float, rows: pd.DataFrame, unit: Unit) -> BinaryCalibration:
        """Sets the threshold from validation `rows`, to find on average at least this fraction of positives.

        A new positive falls below the k-th lowest of n others with probability k / (n + 1). So n positives
        cannot guarantee more than n / (n + 1).
        """
        table = rows if unit is Unit.RECORDING else units.aggregate_by_unit(rows, ["raw"])
        positives = table[table["label"] == 1].sort_values("raw")
        weights = np.ones(len(positives)) * np.asarray(positives.get(units.BALANCING_WEIGHT, 1.0))
        max_rank = (1 - sensitivity) * (len(positives) + 1) + 1e-9
        rank = int(np.searchsorted(np.cumsum(weights / weights.mean()), max_rank, "right"))
        return dataclasses.replace(self, raw_threshold=float(positives["raw"].iloc[max(rank, 1) - 1]))


class BinaryTask(Task):
    name = "binary"
    calibration_type = BinaryCalibration
    metrics = (AU_ROC, AU_PR, SENSITIVITY, SPECIFICITY, PPV, NPV, F1, RECALL)
    compared_metrics = (AU_PR, AU_ROC)
    ranking_metric = AU_ROC
    within_person_metric = WITHIN_PERSON_AU_ROC
    score_table_columns = "probability"
    score_columns = ("logit",)
    output_columns = ("probability", "prediction")
    stored_columns = ("logit", "prediction")

    def parse_labels(self, column: SourceColumn, target: Target) -> ParsedLabels:
        if target.comparison:
            values = measurements.parse_measurements(column)
            is_positive = _COMPARISONS[target.comparison](values, target.cutoff)
            labels = is_positive.astype(float).where(values.notna())
            positive = f"{target.comparison} {target.cutoff:g}"
            return ParsedLabels(
                labels, self, f", {measurements.describe_range(values)}. Positive: {positive}."
            )
        labels = _parse_named_values(column, target) if target.positive else _parse_yes_no_values(column)
        positive, negative = (value_parsing.format_values(column.cells[labels == label]) for label in (1, 0))
        return ParsedLabels(labels, self, f". Positive: {positive}. Negative: {negative}.", has_subtypes=True)

    def get_class_masks(self, labels: pd.Series) -> dict[str, pd.Series]:
        return {"positive": labels == 1, "negative": labels == 0}

    def get_contrasts(self, labels: pd.Series) -> pd.DataFrame:
        return pd.DataFrame({"positive": labels == 1}, dtype=int)

    def count_partition(self, rows: pd.DataFrame) -> dict[str, object]:
        positive_count = int(rows["label"].sum())
        people = " + ".join(map(str, self.count_by_class(rows).values()))
        recordings = {"Positives": positive_count, "Negatives": len(rows) - positive_count, "All": len(rows)}
        return {**recordings, "People (pos + neg)": people}

    def get_loss_weights(self, labels: np.ndarray, positive_weight: Callable[[float], float]) -> np.ndarray:
        return np.array(positive_weight(float(labels.mean())))

    def compute_loss(self, labels: "tf.Tensor", raw: "tf.Tensor", weights: "tf.Tensor") -> "tf.Tensor":
        import tensorflow as tf

        return tf.reduce_mean(tf.nn.weighted_cross_entropy_with_logits(labels, raw, weights))

    def fit_loss_scale(self, rows: pd.DataFrame, unit: Unit) -> tuple[float, float]:
        balanced = self.fit_calibration(rows, unit).shift_to_prevalence(0.5)
        return balanced.scale, balanced.shift

    def fit_calibration(
        self,
        rows: pd.DataFrame,
        unit: Unit,
        sensitivity: float | None = None,
        threshold_rule: str = "balanced",
    ) -> BinaryCalibration:
        """Fits a shrunken logistic regression, for the prevalence of `rows`."""
        labels, raw = rows["label"].to_numpy(int), rows["raw"].to_numpy(float)
        weights = base.compute_calibration_weights(rows, unit)
        centred = raw - np.average(raw, weights=weights)
        deviation = math.sqrt(np.average(centred**2, weights=weights)) if np.ptp(raw) else 1.0
        scale = _fit_shrunken_slope(labels, centred / deviation, weights) / deviation
        calibration = BinaryCalibration(
            scale=scale,
            shift=fit_logistic_intercept(labels, scale * raw, weights),
            prevalence=float(np.average(labels, weights=weights)),
            raw_threshold=find_best_threshold(*_get_threshold_inputs(rows, unit), threshold_rule),
        )
        return calibration.fit_threshold(sensitivity, rows, unit) if sensitivity else calibration

    def fit_local_calibration(
        self, rows: pd.DataFrame, unit: Unit, sensitivity: float | None
    ) -> BinaryCalibration:
        """Sets the threshold midway between the class means, since on few people the best one is unstable."""
        calibration = self.fit_calibration(rows, unit, sensitivity)
        labels, raw, _ = _get_threshold_inputs(rows, unit)
        midpoint = float(raw[labels == 0].mean() + raw[labels == 1].mean()) / 2
        return calibration if sensitivity else dataclasses.replace(calibration, raw_threshold=midpoint)

    def compute_outputs(self, raw: np.ndarray, calibration: BinaryCalibration) -> dict[str, np.ndarray]:
        return {
            "logit": calibration.apply(raw),
            "probability": calibration.compute_probability(raw),
            "prediction": (raw >= calibration.raw_threshold).astype(int),
        }

    def format_score(self, score: float) -> str:
        return f"probability {special.expit(score):.2f}"

    def restore_outputs(self, rows: pd.DataFrame, calibration: Any = None) -> pd.DataFrame:
        return rows.assign(probability=special.expit(rows["logit"]))

    def add_scores(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Probabilities of 0 and 1 get finite logits, at least as extreme as any other."""
        is_above_zero = rows["probability"] > 0
        logits = special.logit(rows["probability"].clip(_MIN_PROBABILITY, _MAX_PROBABILITY))
        min_logit = min(logits.where(is_above_zero, 0).min() - 1, -special.logit(_MAX_PROBABILITY))
        return rows.assign(logit=logits.where(is_above_zero, min_logit))

    def aggregate_scores(
        self, rows: pd.DataFrame, calibration: BinaryCalibration | None = None
    ) -> pd.DataFrame:
        """Without `calibration`, the threshold is inferred from the column `prediction`."""
        table = units.aggregate_by_unit(rows, ["logit"])
        threshold = calibration.apply(calibration.raw_threshold) if calibration else _infer_threshold(rows)
        is_positive = table["logit"] >= threshold
        if "prediction" in rows:
            # Rounding must not reverse a decision that all of a unit's recordings share.
            votes = np.bincount(pd.factorize(rows["unit_id"])[0], rows["prediction"].to_numpy(float))
            is_positive = (votes == table["recordings"]) | (is_positive & (votes > 0))
        return self.restore_outputs(table).assign(prediction=is_positive.astype(int))

    @classmethod
    def find_score_columns(cls, table: Table) -> list[str]:
        return ["probability"] if "probability" in table.cells else []

    def parse_scores(self, rows: pd.DataFrame, table: Table) -> tuple[pd.DataFrame, list[str]]:
        probabilities = table.get_column("probability").parse_numbers(0, 1)
        if "prediction" in table.cells:
            column = table.get_column("prediction")
            decisions = value_parsing.map_unique(column.cells, value_parsing.parse_yes_no)
            column.raise_on_invalid_row(~decisions.isin(["yes", "no"]), "which is neither 1 nor 0.")
            is_positive, notes = decisions == "yes", []
        else:
            is_positive = probabilities >= DEFAULT_THRESHOLD
            notes = [f"The table has no prediction column, so the threshold is {DEFAULT_THRESHOLD}."]
        rows = rows.assign(probability=probabilities, prediction=is_positive.astype(int))
        return self.add_scores(rows), notes

    def infer_calibration(self, rows: pd.DataFrame, table: Table) -> BinaryCalibration:
        threshold = _infer_threshold(rows) if "prediction" in table.cells else 0.0
        return BinaryCalibration(scale=1.0, shift=0.0, prevalence=math.nan, raw_threshold=threshold)

    def get_metrics(self, unit: Unit) -> tuple[Metric, ...]:
        if not unit.is_longitudinal:
            return self.metrics
        return (WITHIN_PERSON_AU_ROC, dataclasses.replace(AU_ROC, title="AU-ROC, pooled"), *self.metrics[1:])

    def compute_metrics(
        self, rows: pd.DataFrame, unit: Unit, metrics: tuple[Metric, ...] | None = None
    ) -> dict[str, float]:
        prevalence = np.average(rows["label"], weights=Sample.from_rows(rows, unit).weights)
        return super().compute_metrics(rows, unit, metrics) | {"prevalence": float(prevalence)}

    def compute_raw_metrics(self, rows: pd.DataFrame, unit: Unit) -> dict[str, float]:
        """Returns the paper's four metrics at the best threshold, and the class-balanced log loss."""
        labels, raw, weights = rows["label"].to_numpy(int), rows["raw"].to_numpy(), unit.compute_weights(rows)
        ranking = Ranking(labels, raw, weights)
        decisions = raw >= find_best_threshold(labels, raw, weights, "f1")
        scores = ConfusionMatrix.from_decisions(labels, decisions, weights).compute_scores()
        losses = np.logaddexp(0, np.where(labels == 1, -raw, raw))
        return {
            "au_pr": ranking.au_pr,
            "au_roc": ranking.au_roc,
            "f1": float(scores["f1"]),
            "recall": float(scores["recall"]),
            "loss": float(np.mean(np.bincount(labels, weights * losses) / np.bincount(labels, weights))),
        }

    def compute_disagreement(self, rows: pd.DataFrame) -> np.ndarray:
        errors = (rows["probability"] - rows["label"]).abs()
        return (errors * (rows["prediction"] != rows["label"])).to_numpy()


def compute_prior_shift(prevalence: float, target_prevalence: float) -> float:
    return float(special.logit(target_prevalence) - special.logit(prevalence))


def shift_predictive_interval(name: str, interval: Interval, prior_shift: float) -> Interval:
    """Returns PPV or NPV after the prevalence's log odds rise by `prior_shift`. Others are unchanged."""
    if not (shift := {"ppv": prior_shift, "npv": -prior_shift}.get(name)):
        return interval
    return Interval(*special.expit(special.logit(dataclasses.astuple(interval)) + shift).tolist())


def fit_logistic_slope(
    targets: np.ndarray, logits: np.ndarray, bounds: tuple[float, float], weights: np.ndarray | None = None
) -> float:
    """Returns the slope of a logistic regression of `targets` on `logits`."""
    arguments = (targets, logits, weights)
    result = optimize.minimize_scalar(_compute_log_loss, bounds=bounds, args=arguments, method="bounded")
    return float(result.x)


def fit_logistic_intercept(
    targets: np.ndarray, logits: np.ndarray, weights: np.ndarray | None = None
) -> float:
    """Returns the shift of `logits` that makes the mean probability equal the mean target."""
    mean = np.average(targets, weights=weights)
    centre = math.log(mean / (1 - mean))

    def compute_excess(shift: float) -> float:
        return np.average(special.expit(logits + shift), weights=weights) - mean

    return float(optimize.brentq(compute_excess, centre - logits.max() - 1, centre - logits.min() + 1))


def _compute_log_loss(
    slope: float, targets: np.ndarray, logits: np.ndarray, weights: np.ndarray | None
) -> float:
    fitted = slope * logits + fit_logistic_intercept(targets, slope * logits, weights)
    return float(np.average(np.logaddexp(0, fitted) - targets * fitted, weights=weights))


def _fit_shrunken_slope(labels: np.ndarray, standardised: np.ndarray, weights: np.ndarray) -> float:
    positives, negatives = weights[labels == 1].sum(), weights[labels == 0].sum()
    # Platt's targets keep the fit finite when the classes are perfectly separated.
    targets = np.where(labels == 1, 1 - 1 / (positives + 2), 1 / (negatives + 2))
    slope = fit_logistic_slope(targets, standardised, base.SLOPE_BOUNDS, weights)
    null_loss, loss = (_compute_log_loss(value, labels, standardised, weights) for value in (0, slope))
    shrinkage = base.compute_shrinkage(2 * weights.sum() * (null_loss - loss))
    return float(max(slope * shrinkage, base.SLOPE_BOUNDS[0]))


def _get_threshold_inputs(rows: pd.DataFrame, unit: Unit) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the labels, raw scores and weights that a threshold separates: of units, or of recordings."""
    table = rows if unit is Unit.RECORDING else units.aggregate_by_unit(rows, ["raw"])
    return table["label"].to_numpy(int), table["raw"].to_numpy(float), unit.compute_weights(table)


def _infer_threshold(rows: pd.DataFrame) -> float:
    """Returns the logit that makes as many recordings positive as the column `prediction` does."""
    logits = np.sort(rows["logit"].to_numpy(float))
    padded = np.concatenate([[logits[0] - 1], logits, [logits[-1] + 1]])
    negative_count = int((rows["prediction"] == 0).sum())
    return float(padded[negative_count : negative_count + 2].mean())


def _parse_yes_no_values(column: SourceColumn) -> pd.Series:
    name = column.name
    values = value_parsing.map_unique(column.cells, value_parsing.parse_yes_no).replace(_CHECKBOX_VALUES)
    is_missing = column.is_missing(
        value_parsing.map_unique(values, value_parsing.is_missing_label).astype(bool)
    )
    message = (
        "which is neither yes nor no. Use 1/0, yes/no or true/false, or name the values with "
        f"--target={name}=VALUE or --target={name}=VALUE:no=VALUE. For no label, add --missing_values."
    )
    present = values[~is_missing]
    if present.nunique() > 2 and present.str.match(r"[-+]?[.,]?\d|yes$|no$").mean() > 0.9:
        message += (
            f" To predict the number, add --task=regression, or set a cutoff: --target='{name}<NUMBER'."
        )
    if 2 < present.nunique() <= MAX_CLASSES:
        message += " To predict each value as a class, add --task=classes."
    column.raise_on_invalid_row(~values.isin(["yes", "no"]) & ~is_missing, message)
    return values.map({"yes": 1.0, "no": 0.0}).astype(float).mask(is_missing)


def _parse_named_values(column: SourceColumn, target: Target) -> pd.Series:
    """Returns 1.0, 0.0 or NaN for each cell, by the values that --target names."""
    name, cells = column.name, column.cells
    named_values = [*target.positive, *target.negative]
    normalised = pd.Series(value_parsing.normalise_column(name, [*named_values, *cells]))
    all_keys = value_parsing.map_unique(normalised, _get_value_key)
    key_by_value = dict(zip(named_values, all_keys, strict=False))
    keys = all_keys[len(named_values) :].set_axis(cells.index)
    present = set(keys) - {""}
    for value in named_values:
        if key_by_value[value] not in present:
            raise DataError(
                f"--target: no row has {name} = {value!r}. Its values: {value_parsing.format_values(cells)}."
            )

    positive = {key_by_value[value] for value in target.positive}
    negative = {key_by_value[value] for value in target.negative}
    if conflicts := positive & negative:
        raise DataError(
            f"--target names {name} = {min(conflicts)!r} as both positive and negative. Remove one."
        )
    if not negative:
        is_usual_code = value_parsing.map_unique(keys, value_parsing.is_missing_label).astype(bool)
        negative = set(keys[~column.is_missing(is_usual_code)]) - positive
        _reject_multiple_answers(column, target, keys.isin(negative))
        if column.options.missing_values is None and _may_include_missing_code(positive, negative):
            other_values, first = cells[keys.isin(negative)], ":yes=".join(target.positive)
            raise DataError(
                f"--target: besides the positives, {name} holds {value_parsing.format_values(other_values)}, "
                "which may include a missing-value code. Name the negatives, as in "
                f"--target={name}={first}:no={other_values.mode()[0]} (repeat :no= for more). The rest "
                "then have no label."
            )
    return keys.map(dict.fromkeys(positive, 1.0) | dict.fromkeys(negative, 0.0)).astype(float)


def _reject_multiple_answers(column: SourceColumn, target: Target, is_negative: pd.Series) -> None:
    """Raises DataError for a negative cell that has a positive value among other words, unless negated."""
    names = "|".join(re.escape(value_parsing.normalise_value(value)) for value in target.positive)
    # A word of four letters is also found at the start of another, such as asthmatic.
    mention = rf"(?<![^\W_])(?:{names})(?:(?<=[^\W\d]{{4}})|(?![^\W_]))"
    values = value_parsing.normalise_values(column.cells).astype(object)
    values = values.str.replace(rf"\b(?:no|non|not|never|without)[ _-]{mention}", "", regex=True)
    has_other_word = values.str.replace(mention, "", regex=True).str.contains(r"[^\W_]|\?")
    is_ambiguous = is_negative & values.str.contains(mention) & has_other_word
    flag = f"{column.name}={':yes='.join([*target.positive, *column.cells[is_ambiguous].unique()])}"
    column.raise_on_invalid_row(
        is_ambiguous,
        "which may include a positive answer. To count all such cells as positive, pass "
        f"--target={shlex.quote(flag)}. Otherwise name the negatives with :no=VALUE, and the remaining cells "
        "have no label.",
    )


def _get_value_key(value: str) -> str:
    # Among other values, a single t or f is more likely an initial than true or false.
    return value if value in ("t", "f") else value_parsing.parse_yes_no(value_parsing.normalise_number(value))


def _may_include_missing_code(positive: set[str], other_values: set[str]) -> bool:
    """Tests for a number, or a third word beside yes and no. Words such as diagnoses are unambiguous."""
    if len(other_values) < 2:
        return "yes" in positive and bool(other_values & {"7", "8", "9"})
    has_number = any(not np.isnan(value_parsing.parse_number(value)) for value in other_values)
    return has_number or (
        "yes" in positive and any(value != "no" and " " not in value for value in other_values)
    )
