import numpy as np
import pytest
import tensorflow as tf

from asthma_tf.encoders.kernels import DEFAULT_KERNELS, Kernels, WinogradKernels


def test_noise_floor_equals_power_of_white_noise():
    noise = np.random.default_rng(0).normal(0, 0.01, 160_000).astype(np.float32)
    noise_power = Kernels().compute_spectrogram(tf.constant(noise), 400, 160, 512, tf.identity)
    floor_power = Kernels(noise_floor=0.01).compute_spectrogram(tf.zeros(4000), 400, 160, 512, tf.identity)
    np.testing.assert_allclose(floor_power, np.mean(noise_power), rtol=0.02)


@pytest.mark.parametrize(("dtype", "tolerance"), [(tf.float32, 1e-5), (tf.bfloat16, 0.04)])
@pytest.mark.parametrize("shape", [(1, 4, 4, 128), (3, 12, 8, 128)])
def test_winograd_matches_built_in_convolution(dtype, tolerance, shape):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=size) for size in (shape, (3, 3, 128, 5), (*shape[:-1], 5))]

    def compute_output_and_gradients(kernels):
        x, kernel, output_gradient = (tf.constant(array, kernels.dtype) for array in arrays)
        with tf.GradientTape() as tape:
            tape.watch([x, kernel])
            y = kernels.convolve(x, kernel)
        gradients = tape.gradient(y, [x, kernel], output_gradient)
        return [tf.cast(tensor, tf.float32).numpy() for tensor in (y, *gradients)]

    results = map(compute_output_and_gradients, [WinogradKernels(dtype), DEFAULT_KERNELS])
    for actual, expected in zip(*results, strict=True):
        assert 0 < np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)
