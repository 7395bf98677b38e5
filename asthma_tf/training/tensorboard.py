"""TensorBoard summaries. Its UI expands the alphabetically first tag groups, here `dev` and `loss`."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
import tensorflow as tf
from scipy.special import expit
from sklearn.metrics import roc_curve
from tensorboard.plugins.hparams import api as hparams
from tensorboard.plugins.pr_curve import summary as pr_curve

from asthma_tf.config.settings import Settings
from asthma_tf.model import losses
from asthma_tf.tasks import Task
from asthma_tf.training.checkpoints import HistoryRow

# The tag and the description of each column of history.csv. A user's objective is logged under loss/.
_SCALARS = {
    "loss": ("loss/total", "The supervised loss plus each added loss at its full weight."),
    "supervised": ("loss/supervised", "The loss on the label: weighted cross-entropy, or squared error."),
    "ssl": ("loss/ssl", "The sum of the --ssl losses, before --ssl_weight."),
    "rr": ("loss/rr", "The redundancy-reduction loss. It is about 180 for noise, and 81 for equal rows."),
    "on_diagonal": ("loss/on_diagonal", "The term of rr that falls as people of one class become alike."),
    "off_diagonal": ("loss/off_diagonal", "The term of rr that rises as dimensions repeat each other."),
    "norm": ("loss/norm", "The mean squared distance within same-class pairs."),
    "barlow": ("loss/barlow", "The Barlow Twins loss between two degraded views of each recording."),
    "metadata": ("loss/metadata", "The cross-entropy of the --aux outputs."),
    "dev_loss": ("dev/loss", "The validation cross-entropy with balanced classes, or unexplained variance."),
    "dev_au_pr": ("dev/au_pr", "The validation AU-PR, by which --head=paper selects its epoch."),
    "dev_f1": ("dev/f1", "The validation macro F1, at its best threshold."),
    "dev_recall": ("dev/recall", "The validation macro recall, at the threshold with the best macro F1."),
    "dev_au_roc": ("dev/au_roc", "The validation AU-ROC."),
    "dev_pearson": ("dev/pearson", "The validation correlation, by which --head=paper selects its epoch."),
    "recordings_per_second": ("throughput/recordings_per_second", "The training speed, on all replicas."),
    "mean_to_spread": (
        "representation/mean_to_spread",
        "The norm of the mean embedding over its spread. A constant offset raises it.",
    ),
    "effective_rank": (
        "representation/effective_rank",
        "The number of dimensions that the embeddings use, of 128. A collapse lowers it.",
    ),
}
_CURVE_POINT_COUNT = 127
_MAX_IMAGE_FRAMES = 1000


class TensorBoardLogger:
    """In a training log, the horizontal axis counts the optimizer's steps."""

    def __init__(self, directory: Path, settings: Settings, task: Task, notice: str) -> None:
        self._writer = tf.summary.create_file_writer(str(directory))
        self._settings, self._task = settings, task
        hyperparameters = {
            name: value if isinstance(value, int | float) else str(value)
            for name, value in dataclasses.asdict(settings).items()
        }
        with self._writer.as_default(0):
            hparams.hparams(hyperparameters)
            if notice:
                tf.summary.text("notice", notice)

    def __enter__(self) -> TensorBoardLogger:
        return self

    def __exit__(self, *_: object) -> None:
        self._writer.close()

    def log_first_batch(self, dataset: tf.data.Dataset) -> None:
        """Writes an image with one spectrogram per row. Time increases to the right, and frequency upward."""
        if self._settings.freeze_encoder:
            return
        windows, _, segment_ids = (tensor.numpy() for tensor in next(iter(dataset))["inputs"][0])
        recordings = (windows[segment_ids[:, 0] == index] for index in np.unique(segment_ids))
        rows = [np.concatenate(recording)[:_MAX_IMAGE_FRAMES].T[::-1] for recording in recordings]
        if not rows:
            return
        width, minimum, value_range = max(row.shape[1] for row in rows), windows.min(), np.ptp(windows)
        rows = [np.pad((row - minimum) / value_range, [(0, 2), (0, width - row.shape[1])]) for row in rows]
        with self._writer.as_default(0):
            image = np.concatenate(rows)[None, ..., None]
            description = "The encoder's input in the first step, with a recording in each row."
            tf.summary.image("pictures/augmented_batch", image, description=description)

    def log_scalars(self, step: int, row: HistoryRow) -> None:
        with self._writer.as_default(step):
            for name, value in row.items():
                default = (f"loss/{name}", "A term of a registered objective.")
                tag, description = _SCALARS.get(name, default)
                tf.summary.scalar(tag, value, description=description)
        self._writer.flush()

    def log_dev_curve(self, step: int, labels: np.ndarray, raw_scores: np.ndarray) -> None:
        if self._task.has_positive_class:
            with self._writer.as_default(step):
                _log_pr_curve("dev", labels, expit(raw_scores))

    def log_cross_correlation(self, step: int, labels: np.ndarray, embeddings: np.ndarray) -> None:
        """Writes the matrix of one batch of the first class, as the rr loss computes it."""
        if self._settings.centre:
            class_means = [embeddings[labels == label].mean(axis=0) for label in np.unique(labels)]
            embeddings = embeddings - np.mean(class_means, axis=0)
        embeddings = embeddings[labels == labels.min()]
        if pair_count := min(len(embeddings), self._settings.batch_size) // 2:
            correlation = losses.compute_cross_correlation(*np.split(embeddings[: 2 * pair_count], 2))
            image = (correlation[None, ..., None] + 1) / 2
            description = "The matrix of rr for one batch. Its target is a white diagonal on grey."
            with self._writer.as_default(step):
                tf.summary.image("pictures/cross_correlation", image, description=description)

    def log_results(self, scores: Mapping[str, Mapping[str, float]], test_units: pd.DataFrame) -> None:
        """Writes `scores`, keyed by split and then by metric, and a binary task's curves for `test_units`."""
        with self._writer.as_default(0):
            for split, metrics in scores.items():
                for name, value in metrics.items():
                    description = f"The finished model's {name} on the {split} people, as in metrics.json."
                    tf.summary.scalar(f"{split}/{name}", value, description=description)
            if self._task.has_positive_class:
                _log_test_curves(test_units["label"].to_numpy(), test_units["probability"].to_numpy())


def _log_test_curves(labels: np.ndarray, probabilities: np.ndarray) -> None:
    """Writes the PR curve and the ROC curve, whose step is the false positive rate in percent."""
    _log_pr_curve("test", labels, probabilities)
    false_positive_rates, sensitivities, _ = roc_curve(labels, probabilities)
    description = "The test sensitivity, against the false positive rate in percent."
    for step in range(101):
        sensitivity = np.interp(step / 100, false_positive_rates, sensitivities)
        tf.summary.scalar("test/roc_curve", sensitivity, step, description)


def _log_pr_curve(split: str, labels: np.ndarray, probabilities: np.ndarray) -> None:
    description = f"Precision against recall on the {split} set."
    curve = pr_curve.pb(
        f"{split}/pr_curve", labels.astype(bool), probabilities, _CURVE_POINT_COUNT, description=description
    )
    tf.summary.experimental.write_raw_pb(curve.SerializeToString())
