"""wav2vec 2.0 (Baevski et al., 2020), HuBERT and WavLM, on unpadded windows of up to 10 s."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from asthma_tf.config.registry import ALL_BLOCKS
from asthma_tf.encoders import checkpoints, transformer
from asthma_tf.encoders.base import Affine, LayerOutput, get_named_weights
from asthma_tf.encoders.checkpoints import HubCheckpoint, NamedArrays, read_dense_arrays, read_norm_arrays
from asthma_tf.encoders.kernels import DEFAULT_KERNELS, Kernels
from asthma_tf.encoders.transformer import WINDOW_STEPS, LayerNorm, PackedLayout, PositionConvolution

_HOP_SAMPLES, _FRAME_SAMPLES = 320, 400  # a frame is the receptive field of one step
_OVERLAP_SAMPLES = _FRAME_SAMPLES - _HOP_SAMPLES
_WAVEFORM_EPSILON, _TIME_NORM_EPSILON = 1e-7, 1e-5
_CONVOLUTIONS = [(10, 5), (3, 2), (3, 2), (3, 2), (3, 2), (2, 2), (2, 2)]  # width and stride
# Every published base and large model has these values in config.json. No others are supported.
_REQUIRED_CONFIG = {
    "conv_kernel": [width for width, _ in _CONVOLUTIONS],
    "conv_stride": [stride for _, stride in _CONVOLUTIONS],
    "feat_extract_activation": "gelu",
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-5,
    "feat_proj_layer_norm": True,
    "conv_pos_batch_norm": False,
    "adapter_attn_dim": None,
}
# These map the names in this package to the keys in a checkpoint.
_SIZE_KEYS = {
    "features": "hidden_size",
    "blocks": "num_hidden_layers",
    "heads": "num_attention_heads",
    "hidden": "intermediate_size",
    "position_width": "num_conv_pos_embeddings",
    "position_groups": "num_conv_pos_embedding_groups",
}
_BLOCK_NORM_KEYS = {"attention_norm": "layer_norm", "dense_norm": "final_layer_norm"}
_BLOCK_DENSE_KEYS = {
    "attention_output": "attention.out_proj",
    "expand": "feed_forward.intermediate_dense",
    "contract": "feed_forward.output_dense",
}


@dataclasses.dataclass(frozen=True)
class Wav2Vec2Config:
    """The field names are stored in exports, as the keys of `shape_arguments`."""

    family: str  # "wav2vec2", "hubert" or "wavlm"
    features: int
    blocks: int
    heads: int
    hidden: int
    position_width: int
    position_groups: int
    channels: Sequence[int]  # of each convolution
    has_conv_bias: bool
    # A large model normalises every convolution over its channels, and a base model the first over time.
    normalises_channels: bool
    normalises_first: bool  # whether the blocks are pre-norm
    normalises_samples: bool
    buckets: int  # the bucket count of WavLM's relative positions
    reach: int  # their maximum distance, in steps


class Wav2Vec2(transformer.TransformerEncoder):
    """A frame holds the raw samples of one step."""

    registry_name, title = "wav2vec2", "wav2vec 2.0"
    default_depth_fraction = 1 / 3
    hop_samples, bands, window_frames = _HOP_SAMPLES, _FRAME_SAMPLES, WINDOW_STEPS
    silence = 0.0
    windows_per_chunk = 4

    def __init__(self, depth: int = ALL_BLOCKS, **shape: Any) -> None:
        super().__init__(depth=depth, **shape)
        self.config = config = Wav2Vec2Config(**shape)
        features, heads, channels = config.features, config.heads, config.channels
        sizes = zip(_CONVOLUTIONS, [1, *channels[:-1]], channels, strict=True)
        self.convolutions = [Affine(width * inputs, outputs) for (width, _), inputs, outputs in sizes]
        norm_sizes = channels if config.normalises_channels else channels[:1]
        self.conv_norms = [LayerNorm(size) for size in norm_sizes]
        self.projection_norm = LayerNorm(channels[-1])
        self.projection = Affine(channels[-1], features)
        self.positions = PositionConvolution(features, config.position_width, config.position_groups)
        self.norm = LayerNorm(features)
        self.blocks = [
            transformer.TransformerBlock(features, heads, config.hidden, config.normalises_first)
            for _ in range(self.depth)
        ]
        self.position_bias, self.gates = None, []
        if config.family == "wavlm":
            self.position_bias = transformer.RelativePositionBias(config.buckets, config.reach, heads)
            self.gates = [transformer.PositionBiasGate(features, heads) for _ in range(self.depth)]
        first_conv_size = WINDOW_STEPS * (_HOP_SAMPLES // _CONVOLUTIONS[0][1]) * channels[0]
        self.training_bytes_per_window += 4 * 3 * first_conv_size

    @staticmethod
    def read_shape(checkpoint: HubCheckpoint) -> dict[str, Any]:
        config = checkpoint.read_config()
        if (family := config.get("model_type")) not in ("wav2vec2", "hubert", "wavlm"):
            raise ValueError(f"model_type in config.json is {family}, not wav2vec2, hubert or wavlm")
        for key, value in _REQUIRED_CONFIG.items():
            if config.get(key, value) != value:
                raise ValueError(f"{key} in config.json is {config[key]}, and only {value} is supported")
        sizes = checkpoints.read_config_sizes(config, _SIZE_KEYS)
        shape = Wav2Vec2Config(
            family=family,
            **sizes,
            channels=config.get("conv_dim", [512] * len(_CONVOLUTIONS)),
            has_conv_bias=config.get("conv_bias", False),
            normalises_channels=config.get("feat_extract_norm") == "layer",
            normalises_first=config.get("do_stable_layer_norm", False),
            normalises_samples=checkpoint.read_feature_extractor_config().get("do_normalize", True),
            buckets=config.get("num_buckets", 320),
            reach=config.get("max_bucket_distance", 800),
        )
        return dataclasses.asdict(shape)

    def read_arrays(self, checkpoint: HubCheckpoint) -> NamedArrays:
        with checkpoint.open_arrays(prefix=f"{self.config.family}.") as read_array:
            for index, channels in enumerate(self.config.channels):
                key = f"feature_extractor.conv_layers.{index}"
                yield f"conv{index}.kernel", read_array(f"{key}.conv.weight").T.reshape(-1, channels)
                bias = read_array(f"{key}.conv.bias") if self.config.has_conv_bias else np.zeros(channels)
                yield f"conv{index}.bias", bias
                if index < len(self.conv_norms):
                    yield from read_norm_arrays(read_array, f"conv_norm{index}", f"{key}.layer_norm")
            yield from read_norm_arrays(read_array, "projection_norm", "feature_projection.layer_norm")
            yield from read_dense_arrays(read_array, "projection", "feature_projection.projection")
            yield "positions.kernel", _read_position_kernel(read_array, self.config.position_groups)
            yield "positions.bias", read_array("encoder.pos_conv_embed.conv.bias")
            yield from read_norm_arrays(read_array, "norm", "encoder.layer_norm")
            for index in range(self.depth):
                yield from _read_block_arrays(read_array, index, self.config.family)

    def frames(self, waveform: tf.Tensor, kernels: Kernels = DEFAULT_KERNELS) -> tf.Tensor:
        hop_count = tf.maximum((tf.size(waveform) - _FRAME_SAMPLES) // _HOP_SAMPLES + 1, 1) + 1
        padded = tf.pad(waveform, [[0, 2 * _HOP_SAMPLES]])
        hops = tf.reshape(padded[: hop_count * _HOP_SAMPLES], [hop_count, _HOP_SAMPLES])
        return tf.concat([hops[:-1], hops[1:, :_OVERLAP_SAMPLES]], axis=1)

    def layer_outputs(
        self, windows: tf.Tensor, real_frames: tf.Tensor, kernels: Kernels = DEFAULT_KERNELS
    ) -> list[LayerOutput]:
        step_counts = tf.maximum(real_frames, 1)  # attention needs at least one key, even in an empty window
        layout = PackedLayout(step_counts)
        x = self._extract_features(windows, step_counts, kernels.dtype)
        x = self.projection.apply_dense(self.projection_norm.normalise(x))
        x += tf.nn.gelu(self.positions.convolve(x, layout))
        states = [x if self.config.normalises_first else self.norm.normalise(x)]
        bias = self.position_bias.compute_bias(layout.max_steps) if self.position_bias else None
        for index, block in enumerate(self.blocks):
            get_bias = functools.partial(self.gates[index].scale_bias, bias, layout) if self.gates else None
            states.append(block.apply(states[-1], layout, kernels.dtype, get_bias))
        if self.config.normalises_first and not self.unused_layers:
            states[-1] = self.norm.normalise(states[-1])
        return [LayerOutput(layout.unpack(state), 1) for state in states]

    def stored_weights(self) -> dict[str, keras.Variable]:
        layers: dict[str, keras.layers.Layer] = {"projection_norm": self.projection_norm, "norm": self.norm}
        layers |= {"projection": self.projection, "positions": self.positions}
        layers |= {f"conv{index}": layer for index, layer in enumerate(self.convolutions)}
        layers |= {f"conv_norm{index}": layer for index, layer in enumerate(self.conv_norms)}
        layers |= {f"gate{index}": layer for index, layer in enumerate(self.gates)}
        layers |= self._get_block_layers()
        return get_named_weights(layers | ({"distances": self.position_bias} if self.position_bias else {}))

    def tuned_weights(self) -> list[keras.Variable]:
        """Returns only the blocks' weights, as is conventional. That also skips most of the backward pass."""
        return [weight for block in self.blocks for weight in block.weights]

    def _extract_features(self, windows: tf.Tensor, step_counts: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
        """Returns [unpadded steps, channels]. It convolves the concatenated windows, in rows of one hop.

        Each window has an extra tail row, with the end of its last frame. No receptive field extends past
        that, so the windows stay independent. The outputs for the tail rows are dropped.
        """
        window_indices, row_indices = tf.unstack(PackedLayout(step_counts + 1).indices, axis=1)
        is_tail = (row_indices == tf.gather(step_counts, window_indices))[:, None]
        frame_indices = row_indices - tf.cast(is_tail[:, 0], tf.int32)
        frames = tf.gather_nd(windows, tf.stack([window_indices, frame_indices], axis=1))
        tails = tf.pad(frames[:, _HOP_SAMPLES:], [[0, 0], [0, _HOP_SAMPLES - _OVERLAP_SAMPLES]])
        membership = tf.cast(window_indices == tf.range(tf.size(step_counts))[:, None], tf.float32)

        def standardise_windows(x: tf.Tensor, tail_length: int, epsilon: float) -> tf.Tensor:
            """Standardises `x` [rows, positions in a row, channels] over the time axis of each window."""
            mask = tf.cast(~is_tail | (tf.range(x.shape[1]) < tail_length), tf.float32)[:, None]

            def compute_mean(values: tf.Tensor) -> tf.Tensor:
                means = membership @ tf.matmul(mask, values)[:, 0] / (membership @ tf.reduce_sum(mask, 2))
                return tf.gather(means, window_indices)[:, None]

            centred = x - compute_mean(x)
            return centred * tf.math.rsqrt(compute_mean(tf.square(centred)) + epsilon)

        x = tf.where(is_tail, tails, frames[:, :_HOP_SAMPLES])[:, :, None]
        if self.config.normalises_samples:
            x = standardise_windows(x, _OVERLAP_SAMPLES, _WAVEFORM_EPSILON)
        x = tf.reshape(x, [-1, 1])
        for index, (layer, (width, stride)) in enumerate(zip(self.convolutions, _CONVOLUTIONS, strict=True)):
            x = layer.apply_dense(_extract_patches(tf.cast(x, dtype) if index else x, width, stride))
            if self.config.normalises_channels:
                x = self.conv_norms[index].normalise(tf.cast(x, tf.float32))
            elif index == 0:
                rows = tf.reshape(x, [-1, _HOP_SAMPLES // stride, x.shape[1]])
                rows = standardise_windows(rows, (_OVERLAP_SAMPLES - width) // stride + 1, _TIME_NORM_EPSILON)
                x = tf.reshape(rows, [-1, x.shape[1]]) * self.conv_norms[0].scale + self.conv_norms[0].bias
            x = tf.nn.gelu(x)
        return tf.gather(tf.cast(x, tf.float32), tf.where(~is_tail[:, 0])[:, 0])


def _extract_patches(x: tf.Tensor, width: int, stride: int) -> tf.Tensor:
    """Returns the input of each convolution output: [length, channels] -> [length / stride, patch size]."""
    rows = tf.reshape(x, [-1, stride * x.shape[1]])
    if width == stride:
        return rows
    overlaps = rows[1:, : (width - stride) * x.shape[1]]
    return tf.concat([rows, tf.pad(overlaps, [[0, 1], [0, 0]])], axis=1)


def _read_position_kernel(read_array: checkpoints.ArrayReader, group_count: int) -> np.ndarray:
    """Returns [groups, width, inputs, outputs], from the stored direction and the norm of each tap."""
    direction, norm = (read_array(f"encoder.pos_conv_embed.conv.weight_{suffix}") for suffix in "vg")
    kernel = direction * norm / np.sqrt(np.square(direction, dtype=float).sum(axis=(0, 1), keepdims=True))
    return kernel.reshape(group_count, -1, *kernel.shape[1:]).transpose(0, 3, 2, 1)


def _read_block_arrays(read_array: checkpoints.ArrayReader, index: int, family: str) -> NamedArrays:
    block_name, block_key = f"block{index}", f"encoder.layers.{index}"
    for name, key in _BLOCK_NORM_KEYS.items():
        yield from read_norm_arrays(read_array, f"{block_name}.{name}", f"{block_key}.{key}")
    for name, key in _BLOCK_DENSE_KEYS.items():
        yield from read_dense_arrays(read_array, f"{block_name}.{name}", f"{block_key}.{key}")
    for name, key in [("kernel", "weight"), ("bias", "bias")]:
        arrays = [read_array(f"{block_key}.attention.{projection}_proj.{key}") for projection in "qkv"]
        yield f"{block_name}.query_key_value.{name}", np.concatenate(arrays).T
    if family == "wavlm":
        yield from read_dense_arrays(read_array, f"gate{index}", f"{block_key}.attention.gru_rel_pos_linear")
        yield f"gate{index}.strength", read_array(f"{block_key}.attention.gru_rel_pos_const").ravel()
        if index == 0:
            yield "distances.table", read_array(f"{block_key}.attention.rel_attn_embed.weight")
