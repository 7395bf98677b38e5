"""The base class of Whisper and wav2vec 2.0, and their layers."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from asthma_tf.config.registry import ALL_BLOCKS, ENCODERS
from asthma_tf.encoders.base import Affine, Encoder
from asthma_tf.encoders.checkpoints import HubCheckpoint, NamedArrays, translate_checkpoint_errors
from asthma_tf.errors import SettingsError

WINDOW_STEPS = 500  # 10 s
_MIN_DEFAULT_DEPTH = 2
_NORM_EPSILON = 1e-5
_MASKED_SCORE = -1e9
_MAX_TAPS_PER_SEGMENT = 16

# Maps attention's input [steps, features] to a bias on its scores [windows, heads, queries, keys].
type BiasFunction = Callable[[tf.Tensor], tf.Tensor] | None


class TransformerEncoder(Encoder):
    """Its layer outputs are the input of each loaded block, and the output of the last one."""

    registry_name: str  # the value of --encoder
    title: str
    default_depth_fraction: float  # later blocks are specific to pretraining, and do not improve a probe
    blocks: list[TransformerBlock]
    segments_per_window = 10
    supports_bfloat16 = True
    view_weight = 0.25  # the features are nearly device-invariant, so a higher weight only lowers accuracy

    def __init__(self, features: int, blocks: int, heads: int, hidden: int, depth: int, **shape: Any) -> None:
        """The parameter names are stored in exports, as the keys of `shape_arguments`."""
        super().__init__(features=features, blocks=blocks, heads=heads, hidden=hidden, depth=depth, **shape)
        if features % heads:
            raise ValueError(f"in config.json, {heads} attention heads do not divide {features} features")
        self.feature_count, self.depth = features, depth or blocks
        self.unused_layers = blocks - self.depth
        activations_per_step = 14 * features + 4 * hidden + 2 * heads * WINDOW_STEPS
        self.training_bytes_per_window = 4 * WINDOW_STEPS * self.depth * activations_per_step

    @staticmethod
    def read_shape(checkpoint: HubCheckpoint) -> dict[str, Any]:
        """Returns the arguments of `__init__` except `depth`. Raises ValueError for an unsupported model."""
        raise NotImplementedError

    def read_arrays(self, checkpoint: HubCheckpoint) -> NamedArrays:
        """Yields the array for each of `stored_weights`, one at a time."""
        raise NotImplementedError

    def format_licence_notice(self, checkpoint_notice: str) -> str:
        return checkpoint_notice

    @classmethod
    def pinned(cls, weights: str) -> str:
        with cls._translate_errors(weights):
            return HubCheckpoint(weights).resolve_revision()

    @classmethod
    def get_default_depth(cls, weights: str) -> int:
        with cls._translate_errors(weights):
            block_count = cls.read_shape(HubCheckpoint(weights))["blocks"]
        return min(max(round(block_count * cls.default_depth_fraction), _MIN_DEFAULT_DEPTH), block_count)

    @classmethod
    def create(cls, weights: str, width: float, cache_dir: Path, depth: int | None = ALL_BLOCKS) -> Self:
        """Loads the first `depth` blocks, or `get_default_depth` blocks if `depth` is None."""
        checkpoint, depth = HubCheckpoint(weights), cls.get_default_depth(weights) if depth is None else depth
        with cls._translate_errors(weights):
            shape = cls.read_shape(checkpoint)
        if depth > shape["blocks"]:
            raise SettingsError(f"--depth={depth} is more than the {shape['blocks']} blocks of {weights}.")
        with cls._translate_errors(weights):
            encoder = cls(**shape, depth=depth)
            variables = encoder.stored_weights()
            for name, array in encoder.read_arrays(checkpoint):
                if array.shape != variables[name].shape:
                    raise ValueError(f"the array shapes do not match config.json: {name} is {array.shape}")
                variables[name].assign(array)
            origin, notice = checkpoint.get_origin(), checkpoint.read_licence_notice()
        encoder.origin = dataclasses.replace(
            origin, depth=encoder.depth, notice=encoder.format_licence_notice(notice)
        )
        return encoder

    @functools.cached_property
    def layer_sizes(self) -> tuple[int, ...]:
        return (self.feature_count,) * (self.depth + 1)

    def identity(self) -> bytes:
        """Adds `shape_arguments`, since the weights determine neither the head count nor the layer order."""
        return super().identity() + repr(self.shape_arguments).encode()

    def _get_block_layers(self) -> dict[str, keras.layers.Layer]:
        return {
            f"block{index}.{name}": layer
            for index, block in enumerate(self.blocks)
            for name, layer in block.table.items()
        }

    @classmethod
    def _translate_errors(cls, weights: str) -> contextlib.AbstractContextManager[None]:
        return translate_checkpoint_errors(weights, cls.title, str(ENCODERS[cls.registry_name].weights))


class PackedLayout:
    """Converts between padded [windows, max_steps, features] and packed [unpadded steps, features]."""

    def __init__(self, step_counts: tf.Tensor) -> None:
        self.window_count, self.max_steps = tf.size(step_counts), tf.reduce_max(step_counts)
        is_valid = tf.range(self.max_steps) < step_counts[:, None]
        self.indices = tf.cast(tf.where(is_valid), tf.int32)  # [steps, 2]: window index, step index
        mask = tf.where(is_valid, 0.0, _MASKED_SCORE)
        self.key_mask = tf.reshape(mask, [self.window_count, 1, 1, self.max_steps])

    def pack(self, x: tf.Tensor) -> tf.Tensor:
        return tf.gather_nd(x, self.indices)

    def unpack(self, x: tf.Tensor) -> tf.Tensor:
        """Pads with zeros."""
        windows = tf.scatter_nd(self.indices, x, [self.window_count, self.max_steps, x.shape[-1]])
        return tf.ensure_shape(windows, [None, None, x.shape[-1]])


class LayerNorm(keras.layers.Layer):
    def __init__(self, feature_count: int) -> None:
        super().__init__()
        self.scale = self.add_weight((feature_count,), "ones", name="scale")
        self.bias = self.add_weight((feature_count,), "zeros", name="bias")
        self.built = True

    def normalise(self, x: tf.Tensor) -> tf.Tensor:
        centred = x - tf.reduce_mean(x, -1, keepdims=True)
        variance = tf.reduce_mean(tf.square(centred), -1, keepdims=True)
        return centred * tf.math.rsqrt(variance + _NORM_EPSILON) * self.scale + self.bias


class TransformerBlock(keras.layers.Layer):
    """Residual self-attention and feed-forward sublayers, with pre-norm or post-norm."""

    def __init__(self, feature_count: int, head_count: int, hidden_size: int, pre_norm: bool = True) -> None:
        super().__init__()
        self.feature_count, self.head_count, self.pre_norm = feature_count, head_count, pre_norm
        self.table: dict[str, keras.layers.Layer] = {
            "attention_norm": LayerNorm(feature_count),
            "query_key_value": Affine(feature_count, 3 * feature_count),
            "attention_output": Affine(feature_count, feature_count),
            "dense_norm": LayerNorm(feature_count),
            "expand": Affine(feature_count, hidden_size),
            "contract": Affine(hidden_size, feature_count),
        }
        self.built = True

    def apply(
        self, x: tf.Tensor, layout: PackedLayout, dtype: tf.DType, bias: BiasFunction = None
    ) -> tf.Tensor:
        """Transforms [steps, features]. Matrix products use `dtype`; residuals and norms stay float32."""
        sublayers: list[tuple[LayerNorm, Callable[[tf.Tensor], tf.Tensor]]] = [
            (self.table["attention_norm"], lambda inputs: self._apply_attention(inputs, layout, bias)),
            (self.table["dense_norm"], self._apply_feed_forward),
        ]
        for norm, apply_sublayer in sublayers:
            inputs = norm.normalise(x) if self.pre_norm else x
            x += tf.cast(apply_sublayer(tf.cast(inputs, dtype)), tf.float32)
            x = x if self.pre_norm else norm.normalise(x)
        return x

    def _apply_attention(self, x: tf.Tensor, layout: PackedLayout, bias: BiasFunction) -> tf.Tensor:
        head_size = self.feature_count // self.head_count
        projected = layout.unpack(self.table["query_key_value"].apply_dense(x))
        heads = tf.reshape(projected, [layout.window_count, layout.max_steps, 3 * self.head_count, head_size])
        query, key, value = tf.split(tf.transpose(heads, [0, 2, 1, 3]), 3, axis=1)
        scores = tf.cast(tf.matmul(query * head_size**-0.5, key, transpose_b=True), tf.float32)
        if bias:
            scores += bias(x)
        attention_weights = tf.cast(tf.nn.softmax(scores + layout.key_mask), x.dtype)
        context = tf.transpose(tf.matmul(attention_weights, value), [0, 2, 1, 3])
        context = tf.reshape(context, [layout.window_count, layout.max_steps, self.feature_count])
        return self.table["attention_output"].apply_dense(layout.pack(context))

    def _apply_feed_forward(self, x: tf.Tensor) -> tf.Tensor:
        return self.table["contract"].apply_dense(tf.nn.gelu(self.table["expand"].apply_dense(x)))


class PositionConvolution(keras.layers.Layer):
    """A wide, grouped convolution over time, as matrix products, since there is no fast CPU op for it."""

    def __init__(self, feature_count: int, width: int, group_count: int) -> None:
        super().__init__()
        group_size = feature_count // group_count
        self.kernel = self.add_weight((group_count, width, group_size, group_size), "zeros", name="kernel")
        self.bias = self.add_weight((feature_count,), "zeros", name="bias")
        self.built = True

    def convolve(self, x: tf.Tensor, layout: PackedLayout) -> tf.Tensor:
        """Convolves [steps, features], with zero padding at both ends of each window."""
        groups, width, channels, _ = self.kernel.shape
        taps = math.gcd(width, _MAX_TAPS_PER_SEGMENT)
        segment_count, patch_count = width // taps, layout.max_steps + width - taps
        padded = tf.pad(layout.unpack(x), [[0, 0], [width // 2, (width - 1) // 2], [0, 0]])
        grouped = tf.transpose(tf.reshape(padded, [layout.window_count, -1, groups, channels]), [2, 0, 1, 3])
        # Multiplies each patch of `taps` steps by each kernel segment, then shifts and sums the products.
        patches = tf.concat([grouped[:, :, tap : tap + patch_count] for tap in range(taps)], axis=3)
        kernel = tf.reshape(self.kernel, [groups, segment_count, taps * channels, channels])
        kernel = tf.reshape(tf.transpose(kernel, [0, 2, 1, 3]), [groups, taps * channels, -1])
        products = tf.matmul(tf.reshape(patches, [groups, -1, taps * channels]), kernel)
        products = tf.reshape(products, [groups, layout.window_count, patch_count, segment_count * channels])
        total = sum(
            products[:, :, i * taps : i * taps + layout.max_steps, i * channels : (i + 1) * channels]
            for i in range(segment_count)
        )
        output_shape = [layout.window_count, layout.max_steps, groups * channels]
        return layout.pack(tf.reshape(tf.transpose(total, [1, 2, 0, 3]), output_shape)) + self.bias


class RelativePositionBias(keras.layers.Layer):
    """WavLM's attention bias, for each head and each offset between a query and a key."""

    def __init__(self, bucket_count: int, max_distance: int, head_count: int) -> None:
        super().__init__()
        self.table = self.add_weight((bucket_count, head_count), "zeros", name="table")
        # Each direction has half of the buckets. Half of those are exact, and the rest grow logarithmically.
        half_count, exact_count = bucket_count // 2, bucket_count // 4
        offsets = np.arange(-WINDOW_STEPS, WINDOW_STEPS + 1)
        distances = np.abs(offsets)
        log_fractions = np.log(np.maximum(distances, 1) / exact_count) / np.log(max_distance / exact_count)
        log_buckets = exact_count + log_fractions * (half_count - exact_count)
        buckets = np.where(distances < exact_count, distances, np.minimum(log_buckets, half_count - 1))
        self._buckets = (buckets + half_count * (offsets > 0)).astype(np.int32)
        self.built = True

    def compute_bias(self, step_count: tf.Tensor) -> tf.Tensor:
        """Returns [heads, queries, keys]."""
        indices = tf.range(step_count) - tf.range(step_count)[:, None] + WINDOW_STEPS
        return tf.gather(tf.transpose(tf.gather(self.table, self._buckets)), indices, axis=1)


class PositionBiasGate(keras.layers.Layer):
    """Scales the `RelativePositionBias` for each query of one WavLM block."""

    def __init__(self, feature_count: int, head_count: int) -> None:
        super().__init__()
        self.projection = Affine(feature_count // head_count, 8)
        self.strength = self.add_weight((head_count,), "ones", name="strength")
        self.built = True

    def scale_bias(self, bias: tf.Tensor, layout: PackedLayout, x: tf.Tensor) -> tf.Tensor:
        """Returns [windows, heads, queries, keys], gated by attention's input `x` [steps, features]."""
        head_count = self.strength.shape[0]
        heads = tf.reshape(tf.cast(x, tf.float32), [-1, x.shape[1] // head_count])
        logits = tf.reduce_sum(tf.reshape(self.projection.apply_dense(heads), [-1, head_count, 2, 4]), 3)
        outer_gate, inner_gate = tf.unstack(tf.sigmoid(logits), axis=2)
        scales = layout.unpack(outer_gate * (inner_gate * self.strength - 1) + 2)
        return tf.expand_dims(tf.transpose(scales, [0, 2, 1]), 3) * bias
