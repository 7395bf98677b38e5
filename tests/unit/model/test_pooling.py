import numpy as np
import tensorflow as tf
from support.model_batches import build_random_network, generate_packed_windows

from asthma_tf.model import pooling


def test_features_are_mean_and_deviation_over_unpadded_frames():
    encoder = build_random_network(encoder="yamnet").encoders[0]
    packed = generate_packed_windows([2, 1])._replace(real_frames=tf.constant([96, 37, 96]))
    features = pooling.compute_features(pooling.compute_sums(encoder, packed, 3)).numpy()
    layer_values = [
        np.repeat(values[:2], round(frames_per_step), axis=1).reshape(192, -1)[: 96 + 37]
        for values, frames_per_step in encoder.layer_outputs(packed.windows, packed.real_frames)
    ]
    frame_values = np.hstack(layer_values).astype(float)
    mean = frame_values.mean(axis=0)
    deviation = np.sqrt(frame_values.var(axis=0) + 1e-4 * (1 + mean**2))
    np.testing.assert_allclose(features[0], np.append(mean, deviation), atol=1e-4)
    assert len(layer_values) == 14
    assert pooling.is_present(features).tolist() == [True, True, False]
