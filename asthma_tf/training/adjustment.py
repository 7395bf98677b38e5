"""--adjust_for: the covariates, weights and offsets with which training removes the effect of a column.

The column predicts the label during training and is dropped for scoring, so the audio need not reveal it.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd

from asthma_tf import console
from asthma_tf.data.examples import Examples
from asthma_tf.errors import DataError
from asthma_tf.evaluation import matching
from asthma_tf.evaluation.association import StratificationSet
from asthma_tf.evaluation.matching import Covariates
from asthma_tf.metrics.units import BALANCING_WEIGHT
from asthma_tf.tables import column_names
from asthma_tf.tasks import Task
from asthma_tf.tasks.base import compute_label_strata

_MIN_OVERLAP = 3.0  # the expected number of people whose label the columns would predict incorrectly
_MIN_Z_SCORE = 2.33  # of a column's association with the label, for `auto` to consider it


@dataclasses.dataclass(frozen=True)
class Adjustment:
    """Its arrays have a row for each entry of `index`. A method takes any subset of those examples."""

    columns: tuple[str, ...]
    index: pd.Index
    covariates: Covariates
    probabilities: np.ndarray  # [examples, label strata], from the columns alone
    balancing_weights: np.ndarray
    is_identified: bool  # False if the columns separate the labels

    @classmethod
    def from_examples(cls, examples: Examples, columns: Sequence[str]) -> Adjustment:
        strata, weights = compute_label_strata(examples.labels), examples.weights
        covariates = Covariates.from_columns(examples.get_metadata(), columns, examples.groups)
        probabilities = covariates.fit_class_probabilities(strata, weights)
        overlap = weights @ (1 - probabilities[np.arange(len(strata)), strata])
        balancing_weights = matching.compute_balancing_weights(strata, probabilities, weights)
        arrays = covariates, probabilities, balancing_weights
        return cls(tuple(columns), examples.rows.index, *arrays, bool(overlap >= _MIN_OVERLAP))

    def get_design_matrix(self, examples: Examples) -> np.ndarray:
        """Returns [examples, covariates]."""
        return self._select_covariates(examples).build_design_matrix()

    def compute_offsets(self, examples: Examples, task: Task, probe_scores: np.ndarray | None) -> np.ndarray:
        """Returns [examples, *raw_shape] terms to add to the raw scores in the loss.

        For classes, Bayes' rule gives them. For a number, they are fitted beside out-of-fold `probe_scores`.
        """
        if not task.has_classes:
            assert probe_scores is not None
            labels, covariates = task.get_loss_labels(examples.labels), self._select_covariates(examples)
            return covariates.fit_least_squares(labels - probe_scores, examples.weights)
        probabilities = self.probabilities[self.index.get_indexer(examples.rows.index)]
        probabilities = probabilities.clip(matching.MIN_PROBABILITY)
        log_ratios = np.log(probabilities / np.average(probabilities, axis=0, weights=examples.weights))
        return log_ratios if task.raw_shape else log_ratios[:, 1] - log_ratios[:, 0]

    def _select_covariates(self, examples: Examples) -> Covariates:
        indices = self.index.get_indexer(examples.rows.index)
        return Covariates(pd.factorize(self.covariates.strata[indices])[0], self.covariates.terms[indices])


def add_balancing_weights(rows: pd.DataFrame, adjustment: Adjustment | None) -> pd.DataFrame:
    """Returns `rows`, weighted so that a metric or a calibration cannot gain from the adjusted columns."""
    if adjustment is None:
        return rows
    weights = adjustment.balancing_weights[adjustment.index.get_indexer(rows.index)]
    return rows.assign(**{BALANCING_WEIGHT: weights})


def balance_examples(examples: Examples, adjustment: Adjustment | None) -> Examples:
    return dataclasses.replace(examples, rows=add_balancing_weights(examples.rows, adjustment))


def find_candidate_columns(examples: Examples) -> list[str]:
    """Returns the columns that describe how a recording was made, and that predict the label."""
    metadata, candidates = examples.get_metadata(), []
    labels = compute_label_strata(examples.labels)
    indices = np.flatnonzero(~examples.rows["unit_id"].duplicated())
    for name in column_names.get_recording_columns(list(metadata.values)):
        stratifications = StratificationSet.from_columns(metadata, [name])
        if not stratifications.items:
            continue
        z_scores = stratifications.compute_association(indices, np.eye(labels.max() + 1)[labels[indices]])
        if z_scores.max() > _MIN_Z_SCORE and Adjustment.from_examples(examples, [name]).is_identified:
            candidates.append(name)
    return candidates


def validate_adjustment(examples: Examples, columns: Sequence[str], task: Task) -> None:
    """Raises DataError if `columns` separate the labels, and names the recordings that are missing."""
    if Adjustment.from_examples(examples, columns).is_identified:
        return
    metadata, missing = examples.get_metadata(), []
    for name in (name for name in columns if name not in metadata.numbers):
        for label, mask in task.get_contrasts(examples.rows["label"]).items():
            for value, fraction in mask.groupby(metadata.values[name]).mean().items():
                if fraction in (0, 1):
                    missing.append(f"{'not ' if fraction else ''}{label} where {name} is {value}")
    examples_text = f": people who are {console.format_list(missing, 6)}" if missing else ""
    raise DataError(
        f"--adjust_for={','.join(columns)} separates the labels of the training people, so its effect is not "
        f"identifiable. Remove --adjust_for, or add recordings of the missing combinations{examples_text}."
    )
