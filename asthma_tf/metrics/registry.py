"""Every metric, declared once: its name, title, function, direction and interval scale."""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
from scipy import special

from asthma_tf.metrics import intervals, variance
from asthma_tf.metrics.intervals import MIN_PEOPLE, Interval, Scale
from asthma_tf.metrics.ranking import ConfusionMatrix
from asthma_tf.metrics.variance import Estimate, Sample

MIN_PEOPLE_PER_CLASS = 5  # for an interval of macro recall, where each person has several visits

# `rows` holds a task's score and output columns, with a row for each entry of the sample.
type MetricFunction = Callable[[Sample, pd.DataFrame], Estimate]


@dataclasses.dataclass(frozen=True)
class Metric:
    name: str  # the key in metrics.json
    title: str
    estimate: MetricFunction
    scale: Scale
    higher_is_better: bool = True

    def compute_interval(self, sample: Sample, rows: pd.DataFrame) -> Interval:
        return intervals.compute_interval(self.estimate(sample, rows), self.scale)

    def compute_gain(self, model: Estimate, baseline: Estimate) -> Interval:
        """Returns the paired difference, with the sign that is positive where `model` is better."""
        first, second = (model, baseline) if self.higher_is_better else (baseline, model)
        return intervals.compute_difference_interval(first, second, self.scale)


class ThresholdMetric(Metric):
    """A score of the binary confusion matrix. `name` is a key of `ConfusionMatrix.compute_scores`."""

    def __init__(self, name: str, title: str) -> None:
        super().__init__(name, title, self._estimate_score, Scale.PROPORTION)

    def compute_interval(self, sample: Sample, rows: pd.DataFrame) -> Interval:
        confusion = ConfusionMatrix.from_decisions(sample.labels, rows["prediction"], sample.weights)
        return intervals.compute_posterior_interval(confusion, self.name, sample)

    def _estimate_score(self, sample: Sample, rows: pd.DataFrame) -> Estimate:
        cells = np.eye(4)[2 * sample.labels.astype(int) + rows["prediction"].to_numpy(int)]
        return sample.estimate_by_jackknife(
            lambda means: ConfusionMatrix(*means).compute_scores()[self.name], cells
        )


def _estimate_au_roc(sample: Sample, rows: pd.DataFrame) -> Estimate:
    return variance.estimate_au_roc(sample, rows["probability"].to_numpy())


def _estimate_au_pr(sample: Sample, rows: pd.DataFrame) -> Estimate:
    return variance.estimate_au_pr(sample, rows["probability"].to_numpy())


def define_within_person_metric(score_column: str) -> Metric:
    """Returns the AU-ROC among each person's visits, as ranked by `score_column`."""

    def estimate_au_roc(sample: Sample, rows: pd.DataFrame) -> Estimate:
        scores = rows[score_column].to_numpy(float)
        return variance.estimate_within_person_au_roc(sample, rows["participant"], scores)

    return Metric("within_person_au_roc", "AU-ROC within people", estimate_au_roc, Scale.PROPORTION)


AU_ROC = Metric("au_roc", "AU-ROC", _estimate_au_roc, Scale.AU_ROC)
AU_PR = Metric("au_pr", "AU-PR", _estimate_au_pr, Scale.AU_PR)
WITHIN_PERSON_AU_ROC = define_within_person_metric("logit")
SENSITIVITY = ThresholdMetric("sensitivity", "Sensitivity")
SPECIFICITY = ThresholdMetric("specificity", "Specificity")
PPV = ThresholdMetric("ppv", "PPV")
NPV = ThresholdMetric("npv", "NPV")
F1 = ThresholdMetric("f1", "Macro F1")
RECALL = ThresholdMetric("recall", "Macro recall")


def _compute_errors(sample: Sample, rows: pd.DataFrame) -> np.ndarray:
    return rows["estimate"].to_numpy(float) - sample.labels


def _compute_variance(mean: np.ndarray, mean_square: np.ndarray) -> np.ndarray:
    """Returns NaN for a constant, so that a score which divides by it is NaN too."""
    return np.where(mean_square > mean**2, mean_square - mean**2, np.nan)


def _estimate_mae(sample: Sample, rows: pd.DataFrame) -> Estimate:
    return sample.estimate_mean(np.abs(_compute_errors(sample, rows)))


def _estimate_rmse(sample: Sample, rows: pd.DataFrame) -> Estimate:
    squared_errors = _compute_errors(sample, rows)[:, None] ** 2
    return sample.estimate_by_jackknife(lambda means: np.sqrt(np.maximum(means[0], 0)), squared_errors)


def centre_by_fold(sample: Sample, values: np.ndarray) -> np.ndarray:
    """Each fold has its own model, and its own mean label. A comparison across folds would measure those."""
    folds = pd.factorize(sample.folds)[0]
    centred = (
        values - (np.bincount(folds, sample.weights * values) / np.bincount(folds, sample.weights))[folds]
    )
    return np.where(np.abs(centred) > 1e-12 * np.abs(values), centred, 0)  # a constant must become exactly 0


def _estimate_r2(sample: Sample, rows: pd.DataFrame) -> Estimate:
    labels = centre_by_fold(sample, sample.labels)
    moments = np.column_stack([_compute_errors(sample, rows) ** 2, labels, labels**2])
    return sample.estimate_by_jackknife(
        lambda means: 1 - means[0] / _compute_variance(means[1], means[2]), moments
    )


def _estimate_pearson(sample: Sample, rows: pd.DataFrame) -> Estimate:
    def compute_correlation(means: np.ndarray) -> np.ndarray:
        x, x_squared, y, y_squared, product = means
        return (product - x * y) / np.sqrt(_compute_variance(x, x_squared) * _compute_variance(y, y_squared))

    x, y = (centre_by_fold(sample, values) for values in (sample.labels, rows["estimate"].to_numpy(float)))
    return sample.estimate_by_jackknife(compute_correlation, np.column_stack([x, x**2, y, y**2, x * y]))


def _estimate_coverage(sample: Sample, rows: pd.DataFrame) -> Estimate:
    """Returns NaN if the rows have no prediction intervals."""
    low, high = rows.reindex(columns=["estimate_low", "estimate_high"]).to_numpy(float).T
    is_covered = (low <= sample.labels) & (sample.labels <= high)
    return sample.estimate_mean(np.where(np.isnan(low + high), np.nan, is_covered))


MAE = Metric("mae", "MAE", _estimate_mae, Scale.LOG, higher_is_better=False)
RMSE = Metric("rmse", "RMSE", _estimate_rmse, Scale.LOG, higher_is_better=False)
R2 = Metric("r2", "R²", _estimate_r2, Scale.LOG_COMPLEMENT)
PEARSON = Metric("pearson", "Correlation", _estimate_pearson, Scale.FISHER_Z)
COVERAGE = Metric("coverage", "Coverage of the 90% intervals", _estimate_coverage, Scale.PROPORTION)


def compute_one_vs_rest_logit(logits: np.ndarray, class_index: int) -> np.ndarray:
    """Returns [rows] log odds of one class, from [rows, classes] logits."""
    return logits[:, class_index] - special.logsumexp(np.delete(logits, class_index, axis=1), axis=1)


def _get_class_logits(rows: pd.DataFrame) -> np.ndarray:
    return rows.filter(regex="^logit_").to_numpy(float)


def get_predicted_classes(rows: pd.DataFrame) -> np.ndarray:
    """Returns the index of each row's `prediction` among the classes."""
    return rows.filter(regex="^logit_").columns.get_indexer("logit_" + rows["prediction"])


def _iterate_one_vs_rest(sample: Sample, rows: pd.DataFrame) -> Iterator[tuple[Sample, np.ndarray]]:
    """Yields a binary sample and its logits for each class that occurs."""
    logits = _get_class_logits(rows)
    for index in np.unique(sample.labels).astype(int):
        binary_sample = dataclasses.replace(sample, labels=(sample.labels == index).astype(int))
        yield binary_sample, compute_one_vs_rest_logit(logits, index)


def _estimate_macro_recall(sample: Sample, rows: pd.DataFrame) -> Estimate:
    def compute_macro_recall(means: np.ndarray) -> np.ndarray:
        correct, total = np.split(means, 2)
        return np.mean(correct / np.where(total > 1e-12, total, np.nan), axis=0)

    is_member = sample.labels[:, None] == np.unique(sample.labels)
    is_correct = get_predicted_classes(rows) == sample.labels
    indicators = np.hstack([is_member & is_correct[:, None], is_member]).astype(float)
    estimate = sample.estimate_by_jackknife(compute_macro_recall, indicators)
    groups_by_class = pd.Series(sample.group_indices).groupby(sample.labels)
    min_group_count = groups_by_class.nunique().min()
    if groups_by_class.size().min() < MIN_PEOPLE or min_group_count < MIN_PEOPLE_PER_CLASS:
        return dataclasses.replace(estimate, positives=min_group_count)  # too few for an interval
    return estimate


def _estimate_accuracy(sample: Sample, rows: pd.DataFrame) -> Estimate:
    return sample.estimate_mean(get_predicted_classes(rows) == sample.labels)


def _estimate_macro_au_roc(sample: Sample, rows: pd.DataFrame) -> Estimate:
    by_class = [variance.estimate_au_roc(*contrast) for contrast in _iterate_one_vs_rest(sample, rows)]
    return variance.average_estimates(by_class)


def _estimate_macro_within_person_au_roc(sample: Sample, rows: pd.DataFrame) -> Estimate:
    """Averages over the classes whose one-vs-rest label changes within at least one person."""
    by_class = [
        variance.estimate_within_person_au_roc(binary_sample, rows["participant"], logits)
        for binary_sample, logits in _iterate_one_vs_rest(sample, rows)
    ]
    return variance.average_estimates([estimate for estimate in by_class if estimate.sample_size] or by_class)


MACRO_RECALL = Metric("recall", "Macro recall", _estimate_macro_recall, Scale.PROPORTION)
ACCURACY = Metric("accuracy", "Accuracy", _estimate_accuracy, Scale.PROPORTION)
MACRO_AU_ROC = Metric("au_roc", "Macro AU-ROC", _estimate_macro_au_roc, Scale.AU_ROC)
MACRO_WITHIN_PERSON_AU_ROC = dataclasses.replace(
    WITHIN_PERSON_AU_ROC, estimate=_estimate_macro_within_person_au_roc
)
