"""AU-ROC, AU-PR and the confusion matrix of weighted scores, and the choice of a threshold."""

import dataclasses
from typing import Any

import numpy as np


class Ranking:
    """The ROC and PR curves, with a level per distinct score, descending. Both classes must have weight."""

    def __init__(self, labels: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> None:
        self._is_positive = labels == 1
        self._levels = np.unique(-scores, return_inverse=True)[1]
        self._positives_by_level = np.bincount(self._levels, weights * self._is_positive)
        self._negatives_by_level = np.bincount(self._levels, weights * ~self._is_positive)
        self.true_positives = np.cumsum(self._positives_by_level)
        self.false_positives = np.cumsum(self._negatives_by_level)
        self.positives, self.negatives = float(self.true_positives[-1]), float(self.false_positives[-1])
        self._predicted_positives = np.maximum(self.true_positives + self.false_positives, 1e-12)
        self.precision = self.true_positives / self._predicted_positives

    @property
    def au_roc(self) -> float:
        positives_above = self.true_positives - self._positives_by_level / 2
        return min(float(self._negatives_by_level @ positives_above) / (self.positives * self.negatives), 1.0)

    @property
    def au_pr(self) -> float:
        """Average precision."""
        return min(float(self._positives_by_level @ self.precision) / self.positives, 1.0)

    def compute_placements(self) -> np.ndarray:
        """Returns [rows] placement values: the fraction of the other class that is ranked concordantly."""
        negatives_below = 1 - (self.false_positives - self._negatives_by_level / 2) / self.negatives
        positives_above = (self.true_positives - self._positives_by_level / 2) / self.positives
        return np.where(self._is_positive, negatives_below[self._levels], positives_above[self._levels])

    def compute_au_roc_gradient(self) -> np.ndarray:
        """Returns the derivative with respect to each row's weight."""
        class_totals = np.where(self._is_positive, self.positives, self.negatives)
        return (self.compute_placements() - self.au_roc) / class_totals

    def compute_au_pr_gradient(self) -> np.ndarray:
        """Returns the derivative by each row's weight, which affects precision at its level and below."""
        fractions = self._positives_by_level / self._predicted_positives
        gains = self.precision - self.au_pr + np.cumsum((fractions * (1 - self.precision))[::-1])[::-1]
        losses = np.cumsum((fractions * self.precision)[::-1])[::-1]
        return np.where(self._is_positive, gains[self._levels], -losses[self._levels]) / self.positives


@dataclasses.dataclass(frozen=True)
class ConfusionMatrix:
    """Each cell is a count or a total weight, as a scalar or an array."""

    true_negative: Any
    false_positive: Any
    false_negative: Any
    true_positive: Any

    @classmethod
    def from_decisions(
        cls, labels: np.ndarray, decisions: np.ndarray, weights: np.ndarray | None = None
    ) -> ConfusionMatrix:
        cells = 2 * np.asarray(labels, int) + np.asarray(decisions, int)
        return cls(*np.bincount(cells, weights, minlength=4).tolist())

    def to_array(self) -> np.ndarray:
        return np.array(list(vars(self).values()), float)

    def compute_scores(self) -> dict[str, Any]:
        """Returns scores by name. PPV is NaN without positive predictions, and NPV without negative ones."""
        true_neg, false_pos, false_neg, true_pos = self.to_array()
        errors = false_neg + false_pos
        with np.errstate(invalid="ignore"):
            sensitivity, specificity = true_pos / (true_pos + false_neg), true_neg / (true_neg + false_pos)
            return {
                "f1": true_pos / (2 * true_pos + errors) + true_neg / (2 * true_neg + errors),
                "recall": (sensitivity + specificity) / 2,
                "sensitivity": sensitivity,
                "specificity": specificity,
                "ppv": true_pos / (true_pos + false_pos),
                "npv": true_neg / (true_neg + false_neg),
            }


def rank_by_fold(
    labels: np.ndarray, scores: np.ndarray, weights: np.ndarray, folds: np.ndarray
) -> list[tuple[np.ndarray, Ranking]]:
    """Returns the row indices and ranking of each fold with both classes. Folds' scores differ in scale."""
    rankings = []
    for fold in np.unique(folds):
        indices = np.flatnonzero((folds == fold) & (weights > 0))
        if 0 < labels[indices].sum() < len(indices):
            rankings.append((indices, Ranking(labels[indices], scores[indices], weights[indices])))
    return rankings


def compute_chance_au_pr(positives: float, total: int) -> float:
    """Returns the expected AU-PR of a random ranking, which in a small sample exceeds the prevalence."""
    harmonic = np.sum(1 / np.arange(1, total + 1))
    return float(harmonic + (positives - 1) / (total - 1) * (total - harmonic)) / total


def find_best_threshold(
    labels: np.ndarray, logits: np.ndarray, weights: np.ndarray | None = None, rule: str = "balanced"
) -> float:
    """Returns the midpoint of two adjacent logits that is best by `rule`, a value of --threshold_rule."""
    values, levels = np.unique(logits, return_inverse=True)
    if len(values) == 1:
        return float(values[0] + 1)
    weights = np.ones(len(labels)) if weights is None else weights
    false_neg = np.cumsum(np.bincount(levels, weights * labels))
    true_neg = np.cumsum(np.bincount(levels, weights * (1 - labels)))
    confusion = ConfusionMatrix(true_neg, true_neg[-1] - true_neg, false_neg, false_neg[-1] - false_neg)
    best_index = np.argmax(confusion.compute_scores()["f1" if rule == "f1" else "recall"][:-1])
    return float(values[best_index : best_index + 2].mean())
