"""The encoder of Whisper (Radford et al., 2022) and its front end, on unpadded windows of up to 10 s."""

import functools
import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from asthma_tf.audio import SAMPLE_RATE_HZ
from asthma_tf.config.registry import ALL_BLOCKS
from asthma_tf.encoders import checkpoints, download, transformer
from asthma_tf.encoders.base import HOP_SAMPLES, WINDOW_SAMPLES, Affine, LayerOutput, get_named_weights
from asthma_tf.encoders.checkpoints import HubCheckpoint, NamedArrays, read_dense_arrays, read_norm_arrays
from asthma_tf.encoders.kernels import DEFAULT_KERNELS, Kernels
from asthma_tf.encoders.transformer import WINDOW_STEPS, PackedLayout, TransformerEncoder

_FRAMES_PER_STEP = 2
_MIN_POWER = 1e-10
_DYNAMIC_RANGE_DECADES = 8.0
# Slaney's mel scale is linear up to 1 kHz, which is 15 mel, and logarithmic above.
_BREAK_HZ, _BREAK_MEL = 1000.0, 15.0
_LOG_HZ_PER_MEL = math.log(6.4) / 27
# These map the names in this package to the keys in a checkpoint.
_SIZE_KEYS = {
    "bands": "num_mel_bins",
    "features": "d_model",
    "blocks": "encoder_layers",
    "heads": "encoder_attention_heads",
    "hidden": "encoder_ffn_dim",
}
_BLOCK_NORM_KEYS = {"attention_norm": "self_attn_layer_norm", "dense_norm": "final_layer_norm"}
_BLOCK_DENSE_KEYS = {"attention_output": "self_attn.out_proj", "expand": "fc1", "contract": "fc2"}


class Whisper(TransformerEncoder):
    registry_name, title = "whisper", "Whisper"
    default_depth_fraction = 1 / 2
    window_frames = WINDOW_STEPS * _FRAMES_PER_STEP
    silence = -1.5  # the log-mel value of _MIN_POWER
    windows_per_chunk = 8

    def __init__(
        self, bands: int, features: int, blocks: int, heads: int, hidden: int, depth: int = ALL_BLOCKS
    ) -> None:
        super().__init__(features, blocks, heads, hidden, depth, bands=bands)
        self.bands = bands
        # Each convolution is a dense layer on three concatenated frames.
        self.conv1 = Affine(3 * bands, features)
        self.conv2 = Affine(3 * features, features)
        self.positions = self.add_weight((WINDOW_STEPS, features), "zeros", trainable=False, name="positions")
        self.blocks = [transformer.TransformerBlock(features, heads, hidden) for _ in range(self.depth)]
        self.final_norm = transformer.LayerNorm(features)

    @staticmethod
    def read_shape(checkpoint: HubCheckpoint) -> dict[str, Any]:
        config = checkpoint.read_config()
        if (model_type := config.get("model_type")) != "whisper":
            raise ValueError(f"model_type in config.json is {model_type}, not whisper")
        if (activation := config.get("activation_function", "gelu")) != "gelu":
            raise ValueError(f"activation_function in config.json is {activation}, not gelu")
        return checkpoints.read_config_sizes(config, _SIZE_KEYS)

    def read_arrays(self, checkpoint: HubCheckpoint) -> NamedArrays:
        with checkpoint.open_arrays(prefix="model.") as read_array:
            yield "positions", read_array("encoder.embed_positions.weight")[:WINDOW_STEPS]
            for name in ("conv1", "conv2"):
                kernel = read_array(f"encoder.{name}.weight").T  # [frames, inputs, outputs]
                yield f"{name}.kernel", kernel.reshape(-1, kernel.shape[-1])
                yield f"{name}.bias", read_array(f"encoder.{name}.bias")
            for index in range(self.depth):
                yield from _read_block_arrays(read_array, f"block{index}", f"encoder.layers.{index}")
            yield from read_norm_arrays(read_array, "final_norm", "encoder.layer_norm")

    def format_licence_notice(self, checkpoint_notice: str) -> str:
        attribution = (
            "They derive from Whisper, whose licence requires this notice. Copyright (c) 2022 OpenAI."
        )
        return f"{checkpoint_notice}\n{download.format_licence_notice(attribution, 'MIT')}"

    def frames(self, waveform: tf.Tensor, kernels: Kernels = DEFAULT_KERNELS) -> tf.Tensor:
        """Returns the log-mel [samples // 160, bands], clamped at 80 dB below the recording's maximum."""
        half_window = WINDOW_SAMPLES // 2
        # Reflection needs more than `half_window` samples. Frames are centred, and Whisper drops the last.
        padded = tf.pad(waveform, [[0, tf.maximum(half_window + 1 - tf.size(waveform), 0)]])
        padded = tf.pad(padded, [[half_window, half_window - HOP_SAMPLES]], "REFLECT")
        filterbank = _get_mel_filterbank(self.bands)
        mel = kernels.compute_spectrogram(
            padded, WINDOW_SAMPLES, HOP_SAMPLES, WINDOW_SAMPLES, lambda power: power @ filterbank
        )
        log_mel = tf.math.log(tf.maximum(mel, _MIN_POWER)) / math.log(10)
        return (tf.maximum(log_mel, tf.reduce_max(log_mel) - _DYNAMIC_RANGE_DECADES) + 4) / 4

    def layer_outputs(
        self, windows: tf.Tensor, real_frames: tf.Tensor, kernels: Kernels = DEFAULT_KERNELS
    ) -> list[LayerOutput]:
        # Attention needs at least one key, even in an empty window.
        layout = PackedLayout(tf.maximum((real_frames + 1) // _FRAMES_PER_STEP, 1))
        states = [self._embed_frames(windows, real_frames, layout, kernels.dtype)]
        for block in self.blocks:
            states.append(block.apply(states[-1], layout, kernels.dtype))
        if not self.unused_layers:
            states[-1] = self.final_norm.normalise(states[-1])
        return [LayerOutput(layout.unpack(state), _FRAMES_PER_STEP) for state in states]

    def stored_weights(self) -> dict[str, keras.Variable]:
        layers = {"conv1": self.conv1, "conv2": self.conv2, **self._get_block_layers()}
        return {"positions": self.positions} | get_named_weights(layers | {"final_norm": self.final_norm})

    def _embed_frames(
        self, windows: tf.Tensor, real_frames: tf.Tensor, layout: PackedLayout, dtype: tf.DType
    ) -> tf.Tensor:
        """Returns [unpadded steps, features]. Each convolution's input is zero after `real_frames`."""
        frame_count = layout.max_steps * _FRAMES_PER_STEP
        mask = tf.expand_dims(tf.cast(tf.range(frame_count) < real_frames[:, None], dtype), 2)
        x = tf.cast(windows[:, :frame_count], dtype) * mask
        x = tf.nn.gelu(self.conv1.apply_dense(tf.reshape(_extract_patches(x, 1), [-1, 3 * self.bands])))
        x = tf.reshape(x, [layout.window_count, frame_count, self.feature_count]) * mask
        x = tf.nn.gelu(self.conv2.apply_dense(layout.pack(_extract_patches(x, _FRAMES_PER_STEP))))
        return tf.cast(x, tf.float32) + tf.gather(tf.stop_gradient(self.positions), layout.indices[:, 1])


def _extract_patches(x: tf.Tensor, stride: int) -> tf.Tensor:
    """Concatenates every `stride`th frame of [windows, frames, features] with its zero-padded neighbours."""
    padded = tf.pad(x, [[0, 0], [1, 1], [0, 0]])
    return tf.concat([padded[:, :-2:stride], padded[:, 1:-1:stride], padded[:, 2::stride]], axis=2)


@functools.cache
def _get_mel_filterbank(band_count: int) -> np.ndarray:
    """Returns [frequencies, bands]: triangular filters of unit area."""
    max_mel = _BREAK_MEL + math.log(SAMPLE_RATE_HZ / 2 / _BREAK_HZ) / _LOG_HZ_PER_MEL
    mel = np.linspace(0, max_mel, band_count + 2)
    ratios = np.where(mel < _BREAK_MEL, mel / _BREAK_MEL, np.exp((mel - _BREAK_MEL) * _LOG_HZ_PER_MEL))
    edges = _BREAK_HZ * ratios
    low, peak, high = edges[:-2], edges[1:-1], edges[2:]
    hz = np.fft.rfftfreq(WINDOW_SAMPLES, 1 / SAMPLE_RATE_HZ)[:, None]
    filters = np.maximum(0, np.minimum((hz - low) / (peak - low), (high - hz) / (high - peak)))
    return (filters * 2 / (high - low)).astype(np.float32)


def _read_block_arrays(read_array: checkpoints.ArrayReader, block_name: str, block_key: str) -> NamedArrays:
    for name, key in _BLOCK_NORM_KEYS.items():
        yield from read_norm_arrays(read_array, f"{block_name}.{name}", f"{block_key}.{key}")
    for name, key in _BLOCK_DENSE_KEYS.items():
        yield from read_dense_arrays(read_array, f"{block_name}.{name}", f"{block_key}.{key}")
    kernels = [read_array(f"{block_key}.self_attn.{projection}_proj.weight") for projection in "qkv"]
    yield f"{block_name}.query_key_value.kernel", np.concatenate(kernels).T
    query, value = (read_array(f"{block_key}.self_attn.{projection}_proj.bias") for projection in "qv")
    yield f"{block_name}.query_key_value.bias", np.concatenate([query, np.zeros_like(query), value])
