"""The linear probe: a ridge regression for each modality, and the weights that fuse their scores."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy import optimize

from asthma_tf.data import examples, splits
from asthma_tf.data.examples import Examples
from asthma_tf.evaluation.evidence import LearningPoint, ProbeDiagnostics
from asthma_tf.model import pooling
from asthma_tf.model.network import build_averaging_kernel
from asthma_tf.tasks import Task
from asthma_tf.training import ridge
from asthma_tf.training.adjustment import Adjustment, balance_examples
from asthma_tf.training.engine import Weights
from asthma_tf.training.scoring import FeatureTable, Scorer

# Every modality has a positive weight, so that a submission with only the weakest modality is still ranked.
_MIN_FUSION_WEIGHT = 0.01
_FUSION_FOLD_COUNT = 10
# Each point of the learning curve is fitted on the first few folds, and scored on the remaining folds.
_MIN_CURVE_FOLD_COUNT, _MAX_CURVE_FOLD_SIZE, _CURVE_TRAIN_FOLD_COUNTS = 8, 256, (1, 2, 4, 6)


@dataclasses.dataclass(frozen=True)
class FittedProbe:
    weights: Weights
    out_of_fold_scores: np.ndarray  # each example's raw score, from a probe that was fitted without its group
    diagnostics: ProbeDiagnostics


@dataclasses.dataclass(frozen=True)
class _Readout:
    """One modality's regression. Its scores have unit variance, and are 0 where the modality is missing."""

    weights: dict[str, np.ndarray]
    out_of_fold_scores: np.ndarray
    refit_subset: Callable[[np.ndarray], np.ndarray]  # as `RidgeSolution.refit_subset`


def fit_probe(
    scorer: Scorer, train: Examples, buffer: np.ndarray, adjustment: Adjustment | None = None
) -> FittedProbe:
    """Fits and fuses the readouts of all modalities. `buffer` is scratch memory for `ridge.fit_ridge`."""
    task, modalities = scorer.engine.task, scorer.engine.settings.modality or ()
    targets = task.get_probe_targets(train.labels)
    tables = scorer.feature_cache.get_tables(train)
    readouts = [
        _fit_readout(scorer, train, modality, table, buffer, adjustment)
        for modality, table in enumerate(tables)
    ]
    train = balance_examples(train, adjustment)
    modality_scores = np.stack([readout.out_of_fold_scores for readout in readouts], axis=-1)
    fusion_weights, head = fit_fusion_weights(modality_scores, targets, train.weights), {}
    for modality, (readout, weight) in enumerate(zip(readouts, fusion_weights, strict=True)):
        for name, values in readout.weights.items():
            head[f"readout{modality}.{name}"] = values * weight if name == "direction" else values
    fused_scores = _fuse_out_of_fold_scores(modality_scores, targets, train)

    # Use the scale that minimises the supervised loss, so that fine-tuning does not have to learn it.
    scale, shift = task.fit_loss_scale(train.rows.assign(raw=fused_scores.tolist()), train.unit)
    head["output.kernel"] = build_averaging_kernel(math.prod(task.raw_shape)) * scale
    head["output.bias"] = np.atleast_1d(shift)
    weights = Weights({name: values.astype(np.float32) for name, values in head.items()})
    fractions = dict(zip(modalities, (fusion_weights / fusion_weights.sum()).tolist(), strict=True))
    learning_curve = _compute_learning_curve(task, train, readouts, fusion_weights, fused_scores)
    return FittedProbe(weights, scale * fused_scores + shift, ProbeDiagnostics(fractions, learning_curve))


def fit_fusion_weights(scores: np.ndarray, labels: np.ndarray, sample_weights: np.ndarray) -> np.ndarray:
    """Returns unit-norm weights for out-of-fold `scores` [examples, ..., modalities], with 0 where missing.

    Each weight is shrunk by one standard error, so that an uninformative modality cannot dominate by chance.
    """
    sqrt_weights = np.repeat(np.sqrt(sample_weights), labels[0].size)  # one row per example and class
    targets = sqrt_weights * (labels - np.average(labels, axis=0, weights=sample_weights)).ravel()
    design_matrix = sqrt_weights[:, None] * scores.reshape(len(sqrt_weights), -1)
    coefficients, residual_norm = optimize.nnls(design_matrix, targets)
    column_norms = np.maximum(np.linalg.norm(design_matrix, axis=0), 1e-12)
    coefficients = np.maximum(coefficients - residual_norm / np.linalg.norm(sqrt_weights) / column_norms, 0)
    if not coefficients.any():
        coefficients[np.argmax(targets @ design_matrix / column_norms)] = 1
    coefficients = np.maximum(coefficients, _MIN_FUSION_WEIGHT * coefficients.max())
    return coefficients / np.linalg.norm(coefficients)


def _fuse_out_of_fold_scores(scores: np.ndarray, labels: np.ndarray, train: Examples) -> np.ndarray:
    """Returns each example's fused score, with fusion weights that were fitted on other groups."""
    fused_scores = np.zeros(labels.shape)
    folds, sample_weights = train.groups % _FUSION_FOLD_COUNT, train.weights
    for fold in np.unique(folds):
        is_train = folds != fold
        fusion_weights = fit_fusion_weights(scores[is_train], labels[is_train], sample_weights[is_train])
        fused_scores[~is_train] = scores[~is_train] @ fusion_weights
    return fused_scores


def _fit_readout(
    scorer: Scorer,
    all_examples: Examples,
    modality: int,
    table: FeatureTable,
    buffer: np.ndarray,
    adjustment: Adjustment | None,
) -> _Readout:
    encoder, settings = scorer.engine.encoder, scorer.engine.settings
    targets = scorer.engine.task.get_probe_targets(all_examples.labels)
    is_present = all_examples.has_modality(modality)
    train = all_examples.filter(is_present)
    if len(np.unique(train.labels)) < 2:
        return _Readout({}, np.zeros(targets.shape), lambda _: np.zeros(targets.shape))

    read_rows = FeatureTable(table.store, train.audio[modality]).read_rows
    statistics = ridge.compute_feature_statistics(read_rows, train.weights, pooling.get_block_sizes(encoder))
    mean = statistics.mean
    gain = statistics.compute_balanced_gain(pooling.get_block_weights(encoder, settings.layers))
    differences = _compute_view_differences(scorer, train, modality) if settings.augment else None
    covariates = adjustment.get_design_matrix(train) if adjustment else None
    solution = ridge.fit_ridge(
        read_rows,
        mean,
        gain,
        targets[is_present],
        train.groups,
        train.weights,
        differences,
        buffer,
        covariates,
    )
    score_rms = max(
        np.sqrt(np.average(solution.held_out_scores**2, axis=0, weights=train.weights).mean()), 1e-6
    )

    def scatter_scores(scores: np.ndarray) -> np.ndarray:
        all_scores = np.zeros(targets.shape)
        all_scores[is_present] = scores / score_rms
        return all_scores

    return _Readout(
        {"mean": mean, "gain": gain, "direction": np.atleast_2d(solution.direction) / score_rms},
        scatter_scores(solution.held_out_scores),
        lambda is_train: scatter_scores(solution.refit_subset(is_train[is_present])),
    )


def _compute_view_differences(scorer: Scorer, train: Examples, modality: int) -> ridge.ViewDifferences:
    views = examples.sample_augmented_views(train, modality, ridge.MAX_DIFFERENCE_COUNT)
    differences = scorer.compute_features(Weights(), views, modality)
    differences -= scorer.compute_features(Weights(), examples.get_clean_views(views, modality), modality)
    group_ids = train.groups[train.rows.index.get_indexer(views.rows.index)]
    return ridge.ViewDifferences(differences, group_ids, scorer.engine.encoder.view_weight)


def _compute_learning_curve(
    task: Task, train: Examples, readouts: Sequence[_Readout], fusion_weights: np.ndarray, scores: np.ndarray
) -> list[LearningPoint]:
    """Returns points that end with the leave-one-person-out `scores`, or none if a subset lacks a class."""
    rows, fold_count = train.rows, max(_MIN_CURVE_FOLD_COUNT, len(train) // _MAX_CURVE_FOLD_SIZE)
    folds = splits.assign_round_robin_folds(rows, fold_count, seed=0)
    smallest_subsets = rows[folds < _CURVE_TRAIN_FOLD_COUNTS[0]], rows[folds >= _CURVE_TRAIN_FOLD_COUNTS[-1]]
    if any(0 in task.count_by_class(subset).values() for subset in smallest_subsets):
        return []

    def compute_point(is_train: np.ndarray, is_scored: np.ndarray, raw: np.ndarray) -> LearningPoint:
        metrics = task.compute_raw_metrics(rows[is_scored].assign(raw=raw[is_scored].tolist()), train.unit)
        return LearningPoint(rows["participant"][is_train].nunique(), metrics[task.ranking_metric.name])

    points = []
    for train_fold_count in _CURVE_TRAIN_FOLD_COUNTS:
        is_train = folds < train_fold_count
        raw = np.stack([readout.refit_subset(is_train) for readout in readouts], axis=-1) @ fusion_weights
        points.append(compute_point(is_train, ~is_train, raw))
    full_mask = np.ones(len(train), bool)
    return [*points, compute_point(full_mask, full_mask, scores)]
