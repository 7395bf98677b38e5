"""Fits the novelty detector: a distance from the training recordings, and a readout for each distortion."""

import numpy as np

from asthma_tf.audio.views import CONTROLS, DISTORTIONS, View
from asthma_tf.config.registry import RANDOM_WEIGHTS
from asthma_tf.data import examples
from asthma_tf.data.examples import Examples
from asthma_tf.model import network, pooling
from asthma_tf.training import ridge
from asthma_tf.training.engine import Weights
from asthma_tf.training.scoring import Scorer

_MAX_PERSON_COUNT = 256
_MAX_VIEW_COUNT = 96
_RESIZED_SECONDS = (0.6, 1.2, 5.0, 10.0) * 6
_VIEW_WEIGHT = 0.5  # of all degraded and resized views, relative to all original recordings
_FOLD_COUNT = 4
# Held-out people's distances are about 1 or less, and below 1.9 after a codec. Tones, hum and music exceed 2.
_MIN_DISTANCE_LIMIT = 2.0
_MARGIN = 1.5  # the limit is at least this multiple of the held-out distances' 99th percentile

# By control or distortion: the number of views, and the longest excerpt in seconds.
_VIEW_SIZES = {
    "voice": (64, 4.0),
    "narrowband": (48, 4.0),
    "slow": (64, 2.5),
    "fast": (64, 6.0),
    "cough": (32, 2.5),
    "speech": (32, 6.0),
}
# The bounds of a readout's limit, as fractions of the held-out distorted views' median score. Real coughs and
# speech score far lower than the synthetic ones.
_MIN_LIMIT_FRACTIONS = {"slow": 0.5, "fast": 0.55, "cough": 0.27, "speech": 0.27}
_MAX_LIMIT_FRACTION = 0.65


def fit_novelty_detector(scorer: Scorer, weights: Weights, train: Examples) -> Weights:
    """Returns `weights` plus a detector per modality. One recording per person gives people equal weight."""
    shuffled = train.select(np.random.default_rng(0).permutation(len(train)))
    block_sizes, head = pooling.get_block_sizes(scorer.engine.encoder), dict(weights.head)

    def fit_scaling(features: np.ndarray, sample_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        statistics = ridge.compute_feature_statistics(features.__getitem__, sample_weights, block_sizes)
        return statistics.mean.astype(np.float32), statistics.gain.astype(np.float32)

    for modality in range(len(shuffled.audio)):
        present = shuffled.filter(shuffled.has_modality(modality))
        sample = present.select(np.flatnonzero(~present.rows["participant"].duplicated())[:_MAX_PERSON_COUNT])
        if len(sample) < _FOLD_COUNT:
            continue
        degraded = examples.sample_augmented_views(present, modality, min(2 * len(sample), _MAX_VIEW_COUNT))
        resized = sample.select(np.arange(min(len(sample) // 4 + 3, len(_RESIZED_SECONDS))))
        resized = examples.get_views(resized, modality, lambda index, _: View(_RESIZED_SECONDS[index]))
        subsets = sample, degraded, resized
        features = np.vstack([scorer.compute_features(weights, subset, modality) for subset in subsets])
        seconds = np.array([audio.seconds for audio in sample.audio[modality] if audio], np.float32)
        view_count = len(features) - len(sample)
        sample_weights = np.repeat([1 / len(sample), _VIEW_WEIGHT / view_count], [len(sample), view_count])
        distances = []
        for fold in np.array_split(np.arange(len(sample)), _FOLD_COUNT):
            mean, gain = fit_scaling(np.delete(features, fold, axis=0), np.delete(sample_weights, fold))
            fold_distances = network.compute_novelty_distance(features[fold], seconds[fold], mean, gain)
            distances.extend(fold_distances.numpy())
        limit = np.array(max(_MIN_DISTANCE_LIMIT, _MARGIN * np.quantile(distances, 0.99)), np.float32)
        mean, gain = fit_scaling(features, sample_weights)
        prefix = f"{network.NOVELTY_WEIGHT_PREFIX}{modality}"
        head |= {f"{prefix}.mean": mean, f"{prefix}.gain": gain, f"{prefix}.limit": limit}
        # The features of a random encoder do not generalise from synthetic sounds to real ones.
        if scorer.engine.settings.weights != RANDOM_WEIGHTS:
            valid_ids = np.concatenate([subset.rows["participant"] for subset in subsets])
            head[f"{prefix}.directions"] = limit * _fit_readouts(
                scorer, weights, modality, sample, features, valid_ids, mean
            )
    return Weights(head, weights.encoder)


def _fit_readouts(
    scorer: Scorer,
    weights: Weights,
    modality: int,
    sample: Examples,
    valid_features: np.ndarray,
    valid_ids: np.ndarray,
    origin: np.ndarray,
) -> np.ndarray:
    """Returns [distortions, features]. Along its direction, a distorted recording is over 1 from `origin`."""

    def compute_view_features(name: str) -> np.ndarray:
        """Uses the first recordings of `sample`, and degrades every second view."""
        count, max_seconds = _VIEW_SIZES[name]
        subset = sample.select(np.arange(min(count, len(sample))))
        views = examples.get_views(
            subset, modality, lambda index, seconds: View(min(seconds, max_seconds), index % 2, name)
        )
        return scorer.compute_features(weights, views, modality)

    ids, block_sizes = sample.rows["participant"].to_numpy(), pooling.get_block_sizes(scorer.engine.encoder)
    controls = list(map(compute_view_features, CONTROLS))
    valid_features = np.vstack([valid_features, *controls])
    valid_ids = np.concatenate([valid_ids, *(ids[: len(features)] for features in controls)])
    statistics = ridge.compute_feature_statistics(
        valid_features.__getitem__, np.ones(len(valid_ids)), block_sizes
    )
    gain = statistics.compute_balanced_gain(block_sizes)
    directions = np.zeros((len(DISTORTIONS), len(gain)), np.float32)
    for index, distortion in enumerate(DISTORTIONS):
        if distortion in (scorer.engine.settings.modality or ())[modality : modality + 1]:
            continue  # more of the model's own sound is valid
        distorted = compute_view_features(distortion)
        features = np.vstack([valid_features, distorted])
        mean, labels = features.mean(axis=0), np.repeat([0.0, 1.0], [len(valid_ids), len(distorted)])
        group_ids = np.unique(np.append(valid_ids, ids[: len(distorted)]), return_inverse=True)[1]
        solution = ridge.fit_ridge(features.__getitem__, mean, gain, labels, group_ids, np.ones(len(labels)))
        direction = solution.direction * gain
        scores = solution.held_out_scores - direction @ (origin - mean)
        bounds = np.median(scores[labels == 1]) * np.array(
            [_MIN_LIMIT_FRACTIONS[distortion], _MAX_LIMIT_FRACTION]
        )
        high_score, min_limit = np.quantile(scores[labels == 0], [0.98, 0.985])
        limit = max(np.clip(_MARGIN * high_score, *bounds), min_limit)
        directions[index] = direction / limit if limit > 0 else 0
    return directions
