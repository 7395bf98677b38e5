import numpy as np
import pytest
import tensorflow as tf
from support.model_batches import compute_last_layer, generate_packed_windows

from asthma_tf.config.defaults import resolve_settings
from asthma_tf.encoders.kernels import DEFAULT_KERNELS
from asthma_tf.model.network import Readout, build_averaging_kernel, build_network


def test_missing_modality_is_excluded_from_maximum():
    network = build_network(resolve_settings({"width": 0.0625}), 3)
    inputs = [generate_packed_windows(counts, seed) for seed, counts in enumerate([[1, 1], [1, 0], [0, 0]])]
    speech, breath = (compute_last_layer(network.encoders[index], inputs[index]) for index in (0, 1))
    assert (speech[1] < 0).any()
    expected = [np.maximum(speech[0], breath[0]), speech[1]]
    features = [network.compute_features(index, inputs[index], 2, DEFAULT_KERNELS) for index in range(3)]
    np.testing.assert_allclose(network.embed(inputs, 2), expected, atol=1e-4)
    np.testing.assert_allclose(network.embed(features, 2), expected, atol=1e-4)


@pytest.mark.parametrize("score_count", [1, 3, 20])
def test_every_dimension_is_part_of_linear_score(score_count):
    rng, feature_count = np.random.default_rng(0), 2500
    readout = Readout(feature_count, score_count)
    for weight in (readout.mean, readout.gain, readout.direction):
        weight.assign(rng.random(weight.shape))
    mean, gain, direction = (weight.numpy() for weight in (readout.mean, readout.gain, readout.direction))
    features, kernel = rng.random((6, feature_count), np.float32), build_averaging_kernel(score_count)
    embedding = readout.embed(tf.constant(features)).numpy()
    np.testing.assert_allclose(embedding @ kernel, ((features - mean) * gain) @ direction.T, atol=1e-3)
    assert embedding.std(axis=0).all()
    assert kernel.any(axis=1).all()
