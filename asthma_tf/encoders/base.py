"""The encoder interface, the default log-mel front end, and the affine layer that all encoders use."""

import functools
import math
from pathlib import Path
from typing import Any, NamedTuple, Self

import keras
import numpy as np
import tensorflow as tf

from asthma_tf.audio import SAMPLE_RATE_HZ
from asthma_tf.encoders.download import WeightsOrigin
from asthma_tf.encoders.kernels import DEFAULT_KERNELS, Kernels

WINDOW_SAMPLES, HOP_SAMPLES, _FFT_SAMPLES = 400, 160, 512
_BAND_COUNT, _MIN_HZ, _MAX_HZ = 64, 125.0, 7500.0


class LayerOutput(NamedTuple):
    values: tf.Tensor  # [windows, time steps, features]
    frames_per_step: float


class Encoder(keras.layers.Layer):
    """16 kHz audio -> frames -> windows of frames -> the output of each layer.

    A subclass builds its weights in `__init__` and implements `layer_outputs`. The defaults are VGGish's
    front end and windows of 0.96 s. Users' plug-ins override these methods, so their names are fixed.

    A window's outputs must not depend on the other windows. In particular, batch statistics are not
    allowed: in a same-class batch they leak the label.
    """

    hop_samples = HOP_SAMPLES  # between consecutive frames
    bands = _BAND_COUNT
    window_frames = 96
    segments_per_window = 1  # the number of timeline segments in a window
    log_offset = 0.01
    windows_per_chunk = 64  # the maximum batch size for scoring
    training_bytes_per_window = 16_000_000
    supports_bfloat16 = False
    view_weight = 4.0  # the total weight of the --augment views in a probe, relative to the examples
    needs_projection = False  # whether --head=paper projects the last layer to the embedding size
    unused_layers = 0  # the number of final layers of the published model that are not loaded
    origin = WeightsOrigin()  # set by `create`

    def __init__(self, **shape: Any) -> None:
        """`shape` holds the constructor arguments for `rebuild`. It is stored as JSON."""
        super().__init__()
        self.shape_arguments = tuple(shape.items())  # Keras would track a dict
        self.built = True

    @classmethod
    def pinned(cls, weights: str) -> str:
        """Returns the immutable reference that a run records for `weights`."""
        return weights

    @classmethod
    def create(cls, weights: str, width: float, cache_dir: Path) -> Self:
        """Returns an encoder with `weights` loaded. Raises WeightsError, with no random fallback."""
        return cls()

    @classmethod
    def rebuild(cls, shape: dict[str, Any], directory: Path) -> Self:
        """Returns a run's encoder, before `stored_weights` are restored. `save` wrote to `directory`."""
        return cls(**shape)

    def save(self, directory: Path) -> None:
        """Writes any state that is not in `stored_weights`."""

    def frames(self, waveform: tf.Tensor, kernels: Kernels = DEFAULT_KERNELS) -> tf.Tensor:
        """Applies the front end: [samples] -> [frames, bands]."""
        return compute_log_mel(waveform, self.log_offset, kernels)

    @property
    def silence(self) -> float:
        """The padding value of the last window."""
        return math.log(self.log_offset)

    def layer_outputs(
        self, windows: tf.Tensor, real_frames: tf.Tensor, kernels: Kernels = DEFAULT_KERNELS
    ) -> list[LayerOutput]:
        """Encodes [windows, window_frames, bands]. `real_frames` [windows] counts the unpadded frames."""
        raise NotImplementedError

    def stored_weights(self) -> dict[str, keras.Variable]:
        """Returns the weights by their names in a stored run, which must never change."""
        return {str(index): weight for index, weight in enumerate(self.weights)}

    def tuned_weights(self) -> list[keras.Variable]:
        """Returns the weights that fine-tuning from a probe updates."""
        return list(self.trainable_weights)

    def tracked(self) -> list[Any]:
        """Returns the objects that an export must track in addition to `stored_weights`."""
        return []

    def identity(self) -> bytes:
        """Returns the part of the feature cache key that `stored_weights` does not cover."""
        return type(self).__qualname__.encode()

    @property
    def frames_per_second(self) -> float:
        return SAMPLE_RATE_HZ / self.hop_samples

    @functools.cached_property
    def layer_sizes(self) -> tuple[int, ...]:
        """The number of features in each of `layer_outputs`."""
        with tf.init_scope():
            windows = tf.zeros([1, self.window_frames, self.bands])
            outputs = self.layer_outputs(windows, tf.constant([self.window_frames]))
        return tuple(output.values.shape[-1] for output in outputs)

    def to_windows(self, frames: tf.Tensor, reflect: bool = False) -> tuple[tf.Tensor, tf.Tensor]:
        """Splits [frames, bands] into disjoint windows. Also returns their int32 unpadded frame counts.

        The last window is padded with `silence`, or by reflection: the receptive field of a deep layer
        spans the window, so constant padding would leak the recording's length.
        """
        size, frame_count = self.window_frames, tf.shape(frames)[0]
        window_count = (frame_count + size - 1) // size
        if reflect:
            indices = tf.range(window_count * size) % (2 * frame_count)
            padded = tf.gather(frames, tf.minimum(indices, 2 * frame_count - 1 - indices))
        else:
            padded = tf.pad(frames, [[0, -frame_count % size], [0, 0]], constant_values=self.silence)
        real_frames = tf.minimum(frame_count - size * tf.range(window_count), size)
        return tf.reshape(padded, [-1, size, self.bands]), real_frames

    def over_time(self, x: tf.Tensor) -> LayerOutput:
        """Flattens [windows, steps, ...], frequency included, into features. The steps span the window."""
        steps = x.shape[1]
        return LayerOutput(tf.reshape(x, [-1, steps, math.prod(x.shape[2:])]), self.window_frames / steps)


class Affine(keras.layers.Layer):
    """A kernel and a bias. The network and its `Kernels` select the op that applies them."""

    def __init__(self, *shape: int, depthwise: bool = False, gain: float = 2.0) -> None:
        super().__init__()
        fan_in = math.prod(shape[:2] if depthwise else shape[:-1])
        bound = math.sqrt(3 * gain / fan_in)
        self.kernel = self.add_weight(shape, keras.initializers.RandomUniform(-bound, bound), name="kernel")
        self.bias = self.add_weight((shape[2] if depthwise else shape[-1],), "zeros", name="bias")
        self.built = True

    def cast_kernel(self, dtype: tf.DType) -> tf.Tensor:
        return tf.cast(tf.convert_to_tensor(self.kernel), dtype)

    def add_bias(self, x: tf.Tensor) -> tf.Tensor:
        return tf.nn.bias_add(x, tf.cast(self.bias, x.dtype))

    def apply_dense(self, x: tf.Tensor) -> tf.Tensor:
        """Transforms the last axis, which is also a 1x1 convolution. Only axis 0 may have a dynamic size."""
        input_size, output_size = self.kernel.shape[-2:]
        y = tf.reshape(x, [-1, input_size]) @ tf.reshape(self.cast_kernel(x.dtype), [input_size, output_size])
        # The added axis prevents fusing the bias into the product. oneDNN's fused op is much slower.
        return tf.reshape(self.add_bias(y[None]), [*(size or -1 for size in x.shape[:-1]), output_size])


def get_named_weights(layers: dict[str, keras.layers.Layer]) -> dict[str, keras.Variable]:
    return {f"{name}.{weight.name}": weight for name, layer in layers.items() for weight in layer.weights}


def compute_log_mel(waveform: tf.Tensor, offset: float, kernels: Kernels = DEFAULT_KERNELS) -> tf.Tensor:
    """Returns ln(mel magnitude + `offset`): [samples] -> [frames, 64]."""
    filterbank = _get_mel_filterbank()
    mel = kernels.compute_spectrogram(
        waveform, WINDOW_SAMPLES, HOP_SAMPLES, _FFT_SAMPLES, lambda power: tf.sqrt(power) @ filterbank
    )
    return tf.math.log(mel + offset)


@functools.cache
def _get_mel_filterbank() -> np.ndarray:
    with tf.init_scope():
        filterbank = tf.signal.linear_to_mel_weight_matrix(
            _BAND_COUNT, _FFT_SAMPLES // 2 + 1, SAMPLE_RATE_HZ, _MIN_HZ, _MAX_HZ, tf.float64
        )
        return filterbank.numpy().astype(np.float32)
