"""YAMNet: MobileNet v1, with its batch norm folded in."""

import tensorflow as tf

from asthma_tf.encoders.base import Affine, LayerOutput
from asthma_tf.encoders.convolutional import ConvolutionalEncoder
from asthma_tf.encoders.kernels import DEFAULT_KERNELS, Kernels

# Each block's name, the stride of its depthwise convolution, and the channel count of its pointwise one.
_BLOCKS = [
    ("block1", 1, 64),
    ("block2", 2, 128),
    ("block3", 1, 128),
    ("block4", 2, 256),
    ("block5", 1, 256),
    ("block6", 2, 512),
    ("block7", 1, 512),
    ("block8", 1, 512),
    ("block9", 1, 512),
    ("block10", 1, 512),
    ("block11", 1, 512),
    ("block12", 2, 1024),
    ("block13", 1, 1024),
]


class YAMNet(ConvolutionalEncoder):
    pretrained_model = "yamnet"
    first_tuned_layer = "block4_depthwise"
    log_offset = 0.001
    training_bytes_per_window = 6_000_000
    needs_projection = True

    def create_layers(self) -> dict[str, Affine]:
        input_channels = self.scale_channels(32)
        layers = {"stem": Affine(3, 3, 1, input_channels)}
        for name, _, output_channels in _BLOCKS:
            layers[f"{name}_depthwise"] = Affine(3, 3, input_channels, 1, depthwise=True)
            layers[f"{name}_pointwise"] = Affine(1, 1, input_channels, self.scale_channels(output_channels))
            input_channels = self.scale_channels(output_channels)
        return layers

    def layer_outputs(
        self, windows: tf.Tensor, real_frames: tf.Tensor, kernels: Kernels = DEFAULT_KERNELS
    ) -> list[LayerOutput]:
        stem = self.table["stem"]
        x = tf.cast(windows, kernels.dtype)[..., None]
        x = tf.nn.relu6(stem.add_bias(tf.nn.conv2d(x, stem.cast_kernel(x.dtype), 2, "SAME")))
        outputs = []
        for name, stride, _ in _BLOCKS:
            depthwise, pointwise = self.table[f"{name}_depthwise"], self.table[f"{name}_pointwise"]
            # On a CPU, the bfloat16 gradient of a strided depthwise convolution is over 20 times slower.
            x = tf.cast(x, kernels.dtype if stride == 1 else tf.float32)
            x = tf.nn.depthwise_conv2d(x, depthwise.cast_kernel(x.dtype), [1, stride, stride, 1], "SAME")
            x = tf.cast(tf.nn.relu6(depthwise.add_bias(x)), kernels.dtype)
            x = tf.nn.relu6(pointwise.apply_dense(x))
            outputs.append(self.over_time(x))
        embedding = tf.reduce_mean(tf.cast(x, tf.float32), axis=[1, 2])
        return [*outputs, self.over_time(embedding[:, None])]
