"""Pools an encoder's layer outputs into features: their mean and standard deviation over unpadded frames.

`sums` is [groups, 1 + 2 * features]: the unpadded frame count, then the sum of each feature, then the sum
of its square. Sums are additive over the segments of a recording, so any length can be scored in chunks.
"""

from typing import NamedTuple

import tensorflow as tf

from asthma_tf.encoders.base import Encoder, LayerOutput
from asthma_tf.encoders.kernels import DEFAULT_KERNELS, Kernels

# Added to a variance, both as a constant and as a fraction of the squared mean. It keeps the gradient of
# the square root finite, and exceeds the rounding error of a difference of squares.
_VARIANCE_FLOOR = 1e-4
# The last quarter of an encoder is specific to its pretraining task, and retains little acoustic detail.
_LATE_DEPTH_FRACTION, _LATE_LAYER_WEIGHT = 0.75, 0.1


class PackedWindows(NamedTuple):
    """The concatenated windows of several recordings."""

    windows: tf.Tensor  # [windows, frames, bands]
    real_frames: tf.Tensor  # int32 [windows]: the unpadded frame counts
    segment_ids: tf.Tensor  # int32 [windows, segments]: the group index of each segment of a window


def pack_windows(windows: tf.Tensor, real_frames: tf.Tensor, window_counts: tf.Tensor) -> PackedWindows:
    """Assigns the windows to one group per recording. `window_counts` is [recordings]."""
    group_indices = tf.repeat(tf.range(tf.size(window_counts)), window_counts)
    return PackedWindows(windows, real_frames, group_indices[:, None])


def get_feature_count(encoder: Encoder) -> int:
    return sum(get_block_sizes(encoder))


def get_block_sizes(encoder: Encoder) -> tuple[int, ...]:
    """Returns the sizes of the feature blocks: each layer's means, then each layer's deviations."""
    return 2 * encoder.layer_sizes


def get_last_layer_slice(encoder: Encoder) -> slice:
    """Returns the indices of the last layer's means among the features."""
    return slice(sum(encoder.layer_sizes[:-1]), sum(encoder.layer_sizes))


def get_block_weights(encoder: Encoder, layers: str) -> list[float]:
    """Returns the weight of each feature block under --layers."""
    layer_count = len(encoder.layer_sizes)
    if layers == "last":
        return 2 * [float(index == layer_count - 1) for index in range(layer_count)]
    late_depth = _LATE_DEPTH_FRACTION * (layer_count + encoder.unused_layers)
    return 2 * [_LATE_LAYER_WEIGHT if index + 0.5 > late_depth else 1.0 for index in range(layer_count)]


def pad_to_one_window(packed: PackedWindows) -> PackedWindows:
    """Adds a window with no frames if a batch lacks this modality, since convolution fails on empty input."""
    padding = [0, tf.maximum(1 - tf.size(packed.real_frames), 0)]

    def pad_tensor(x: tf.Tensor) -> tf.Tensor:
        return tf.ensure_shape(tf.pad(x, [padding] + [[0, 0]] * (x.shape.rank - 1)), [None, *x.shape[1:]])

    return PackedWindows(*map(pad_tensor, packed))


def compute_sums(
    encoder: Encoder, packed: PackedWindows, group_count: tf.Tensor | int, kernels: Kernels = DEFAULT_KERNELS
) -> tf.Tensor:
    sums, square_sums = [], []
    counts_by_stride: dict[float, tf.Tensor] = {}
    for output in encoder.layer_outputs(packed.windows, packed.real_frames, kernels):
        if output.frames_per_step not in counts_by_stride:
            counts_by_stride[output.frames_per_step] = _count_frames(encoder, output, packed, group_count)
        frame_counts = counts_by_stride[output.frames_per_step]
        values = tf.reshape(tf.cast(output.values, tf.float32), [-1, output.values.shape[-1]])
        sums.append(tf.matmul(frame_counts, values))
        square_sums.append(tf.matmul(frame_counts, tf.square(values)))
    return tf.concat([tf.reduce_sum(frame_counts, axis=1, keepdims=True), *sums, *square_sums], axis=1)


def compute_sums_in_chunks(
    encoder: Encoder, packed: PackedWindows, group_count: tf.Tensor, kernels: Kernels = DEFAULT_KERNELS
) -> tf.Tensor:
    """Returns the result of `compute_sums` in bounded memory, for recordings of any length."""
    window_count = tf.size(packed.real_frames)
    chunk_count = tf.maximum((window_count + encoder.windows_per_chunk - 1) // encoder.windows_per_chunk, 1)
    chunk_size = (window_count + chunk_count - 1) // chunk_count
    column_count = 1 + get_feature_count(encoder)

    def add_chunk(start: tf.Tensor, sums: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        chunk = PackedWindows(*(tensor[start : start + chunk_size] for tensor in packed))
        return start + chunk_size, sums + compute_sums(encoder, chunk, group_count, kernels)

    return tf.while_loop(
        lambda start, _: start < window_count,
        add_chunk,
        (0, tf.zeros([group_count, column_count])),
        shape_invariants=(tf.TensorShape([]), tf.TensorShape([None, column_count])),
        parallel_iterations=1,
    )[1]


def compute_features(sums: tf.Tensor) -> tf.Tensor:
    """Returns [groups, all means then all deviations]. A group with no frames gets zeros."""
    frame_counts = sums[:, :1]
    mean, mean_square = tf.split(sums[:, 1:] / tf.maximum(frame_counts, 1.0), 2, axis=1)
    variance = tf.nn.relu(mean_square - (1 - _VARIANCE_FLOOR) * tf.square(mean)) + _VARIANCE_FLOOR
    return tf.concat([mean, tf.sqrt(variance) * tf.minimum(frame_counts, 1.0)], axis=1)


def is_present(features: tf.Tensor) -> tf.Tensor:
    """Returns bool [groups]. A deviation is zero only for a group with no frames."""
    return features[:, -1] > 0


def _count_frames(
    encoder: Encoder, output: LayerOutput, packed: PackedWindows, group_count: tf.Tensor | int
) -> tf.Tensor:
    """Returns [groups, windows * steps]: the number of unpadded frames of each group in each step."""
    starts = tf.cast(tf.range(tf.shape(output.values)[1]), tf.float32) * output.frames_per_step
    remaining_frames = tf.cast(packed.real_frames, tf.float32)[:, None] - starts
    frame_counts = tf.reshape(tf.clip_by_value(remaining_frames, 0, output.frames_per_step), [1, -1])
    segment_indices = tf.cast(starts, tf.int32) * tf.shape(packed.segment_ids)[1] // encoder.window_frames
    group_indices = tf.reshape(tf.gather(packed.segment_ids, segment_indices, axis=1), [1, -1])
    return tf.cast(group_indices == tf.range(group_count)[:, None], tf.float32) * frame_counts
