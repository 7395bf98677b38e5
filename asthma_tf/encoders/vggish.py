"""VGGish (Hershey et al., 2017), and the paper's ResNet, whose second and third stages are residual."""

import tensorflow as tf

from asthma_tf.encoders.base import Affine, LayerOutput
from asthma_tf.encoders.convolutional import ConvolutionalEncoder
from asthma_tf.encoders.kernels import DEFAULT_KERNELS, Kernels

# Each 3x3 convolution's name and channel count, and whether 2x2 max pooling follows it.
_CONVOLUTIONS = [
    ("conv1", 64, True),
    ("conv2", 128, True),
    ("conv3_1", 256, False),
    ("conv3_2", 256, True),
    ("conv4_1", 512, False),
    ("conv4_2", 512, True),
]
_PIXELS_AFTER_POOLING = 6 * 4
_RESIDUAL_BLOCKS = [("block2", 64, 128), ("block3", 128, 256)]  # name, input channels, output channels


class VGGish(ConvolutionalEncoder):
    pretrained_model = "vggish"
    first_tuned_layer = "conv3_1"
    supports_bfloat16 = True

    def create_layers(self) -> dict[str, Affine]:
        hidden_size = self.scale_channels(4096)
        return self._create_convolutions() | {
            "fc1": Affine(_PIXELS_AFTER_POOLING * self.scale_channels(512), hidden_size),
            "fc2": Affine(hidden_size, hidden_size),
            "embedding": Affine(hidden_size, 128, gain=1.0),
        }

    def layer_outputs(
        self, windows: tf.Tensor, real_frames: tf.Tensor, kernels: Kernels = DEFAULT_KERNELS
    ) -> list[LayerOutput]:
        stages = self._compute_stages(tf.cast(windows, kernels.dtype)[..., None], kernels)
        flattened = tf.reshape(stages[-1], [-1, self.table["fc1"].kernel.shape[0]])
        fc1 = tf.nn.relu(self.table["fc1"].apply_dense(flattened))
        fc2 = tf.nn.relu(self.table["fc2"].apply_dense(fc1))
        vectors = [fc1, fc2, self.table["embedding"].apply_dense(fc2)]
        return [self.over_time(x) for x in [*stages, *(vector[:, None] for vector in vectors)]]

    def _create_convolutions(self) -> dict[str, Affine]:
        layers, input_channels = {}, 1
        for name, output_channels, _ in _CONVOLUTIONS:
            layers[name] = Affine(3, 3, input_channels, self.scale_channels(output_channels))
            input_channels = self.scale_channels(output_channels)
        return layers

    def _compute_stages(self, x: tf.Tensor, kernels: Kernels) -> list[tf.Tensor]:
        """Returns the outputs of the four stages, each of which ends in pooling."""
        stages = []
        for name, _, has_pooling in _CONVOLUTIONS:
            x = self._apply_activation(name, self._apply_kernel(name, x, kernels), has_pooling)
            if has_pooling:
                stages.append(x)
        return stages

    def _apply_kernel(self, name: str, x: tf.Tensor, kernels: Kernels) -> tf.Tensor:
        return kernels.convolve(x, self.table[name].cast_kernel(x.dtype))

    def _apply_activation(self, name: str, x: tf.Tensor, has_pooling: bool) -> tf.Tensor:
        """Pools first: bias and ReLU commute with the maximum, and then process a quarter of the values."""
        if has_pooling:
            x = tf.nn.max_pool2d(x, 2, 2, "VALID")
        return tf.nn.relu(self.table[name].add_bias(x))


class ResNet(VGGish):
    first_tuned_layer = "conv1"
    training_bytes_per_window = 24_000_000

    def _create_convolutions(self) -> dict[str, Affine]:
        layers = {"conv1": Affine(3, 3, 1, self.scale_channels(64))}
        for name, *channel_counts in _RESIDUAL_BLOCKS:
            input_channels, output_channels = map(self.scale_channels, channel_counts)
            layers[f"{name}_1"] = Affine(3, 3, input_channels, output_channels)
            # The two branches are summed, so each is initialised with half of the variance.
            layers[f"{name}_2"] = Affine(3, 3, output_channels, output_channels, gain=1.0)
            layers[f"{name}_shortcut"] = Affine(1, 1, input_channels, output_channels, gain=1.0)
        layers["block4_1"] = Affine(3, 3, self.scale_channels(256), self.scale_channels(512))
        layers["block4_2"] = Affine(3, 3, self.scale_channels(512), self.scale_channels(512))
        return layers

    def _compute_stages(self, x: tf.Tensor, kernels: Kernels) -> list[tf.Tensor]:
        stages = [self._apply_activation("conv1", self._apply_kernel("conv1", x, kernels), has_pooling=True)]
        for name in ("block2", "block3", "block4"):
            x = self._apply_kernel(f"{name}_1", stages[-1], kernels)
            x = self._apply_activation(f"{name}_1", x, has_pooling=False)
            x = self._apply_kernel(f"{name}_2", x, kernels)
            if f"{name}_shortcut" in self.table:
                x += self.table[f"{name}_shortcut"].apply_dense(stages[-1])
            stages.append(self._apply_activation(f"{name}_2", x, has_pooling=True))
        return stages
