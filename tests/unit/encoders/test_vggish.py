import keras
import numpy as np
import pytest
from support.model_batches import build_random_network, compute_last_layer, generate_packed_windows

from asthma_tf.encoders.vggish import ResNet, VGGish


def run_keras_reference(encoder, x):
    """Applies the weights of `encoder` with built-in Keras layers, pooling after the bias and the ReLU."""
    affine_layers, is_residual = iter(encoder.table.values()), isinstance(encoder, ResNet)

    def apply_next_layer(x, activation="relu"):
        affine = next(affine_layers)
        *size, _, units = affine.kernel.shape
        layer = keras.layers.Conv2D(units, size, padding="same") if size else keras.layers.Dense(units)
        layer.build(x.shape)
        layer.set_weights(affine.get_weights())
        return keras.activations.get(activation)(layer(x))

    for stage, depth in enumerate([1, 2, 2, 2] if is_residual else [1, 1, 2, 2]):
        if is_residual and stage in (1, 2):
            x = keras.ops.relu(apply_next_layer(apply_next_layer(x), None) + apply_next_layer(x, None))
        else:
            for _ in range(depth):
                x = apply_next_layer(x)
        x = keras.layers.MaxPool2D()(x)
    return apply_next_layer(apply_next_layer(apply_next_layer(keras.layers.Flatten()(x))), None)


@pytest.mark.parametrize("encoder_name", ["vggish", "resnet"])
def test_encoder_matches_built_in_keras_layers(encoder_name):
    encoder, packed = build_random_network(encoder=encoder_name).encoders[0], generate_packed_windows([3])
    expected = run_keras_reference(encoder, packed.windows[..., None])
    np.testing.assert_allclose(compute_last_layer(encoder, packed), expected, atol=2e-4)


def test_full_width_has_published_shapes():
    assert VGGish().count_params() == 72_141_184
    kernel_shapes = [tuple(layer.kernel.shape) for layer in ResNet().table.values()]
    assert [(shape[0], shape[-1]) for shape in kernel_shapes] == [
        *[(3, 64), (3, 128), (3, 128), (1, 128), (3, 256), (3, 256), (1, 256), (3, 512), (3, 512)],
        *[(12_288, 4096), (4096, 4096), (4096, 128)],
    ]
