"""Whisper's front end and encoder in float64 NumPy, for one unpadded clip and a checkpoint's arrays."""

import numpy as np
from scipy import signal, special


def compute_log_mel(samples, band_count):
    def convert_to_hz(mel):
        return 200 * mel / 3 if mel < 15 else 1000 * 6.4 ** ((mel - 15) / 27)

    edges = [convert_to_hz(mel) for mel in np.linspace(0, 15 + 27 * np.log(8) / np.log(6.4), band_count + 2)]
    filters = []
    for band in range(band_count):
        low, peak, high = edges[band : band + 3]
        filters.append(np.interp(np.arange(201) * 40, [low, peak, high], [0, 2 / (high - low), 0]))
    padded = np.pad(samples.astype(float), 200, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, 400)[::160][:-1]
    power = np.abs(np.fft.rfft(frames * signal.get_window("hann", 400))) ** 2
    log_mel = np.log10(np.maximum(power @ np.transpose(filters), 1e-10))
    return (np.maximum(log_mel, log_mel.max() - 8) + 4) / 4


def compute_hidden_states(frames, arrays, config):
    def get_array(key):
        return arrays[f"model.encoder.{key}"].astype(float)

    def apply_gelu(x):
        return x * special.ndtr(x)

    def apply_convolution(x, key, stride):
        patches = np.lib.stride_tricks.sliding_window_view(np.pad(x, [[1, 1], [0, 0]]), 3, axis=0)[::stride]
        return np.tensordot(patches, get_array(f"{key}.weight"), [[1, 2], [1, 2]]) + get_array(f"{key}.bias")

    def apply_norm(x, key):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return x * get_array(f"{key}.weight") + get_array(f"{key}.bias")

    def apply_dense(x, key):
        return x @ get_array(f"{key}.weight").T + (0 if key.endswith("k_proj") else get_array(f"{key}.bias"))

    def apply_attention(x, key):
        head_count = config["encoder_attention_heads"]
        projections = [np.hsplit(apply_dense(x, f"{key}.{name}_proj"), head_count) for name in "qkv"]
        heads = [
            special.softmax(q @ k.T / np.sqrt(q.shape[1]), 1) @ v
            for q, k, v in zip(*projections, strict=True)
        ]
        return apply_dense(np.hstack(heads), f"{key}.out_proj")

    x = apply_gelu(apply_convolution(np.asarray(frames, float), "conv1", 1))
    x = apply_gelu(apply_convolution(x, "conv2", 2))
    x = x + get_array("embed_positions.weight")[: len(x)]
    states = []
    for index in range(config["encoder_layers"]):
        states.append(x)
        block = f"layers.{index}"
        x = x + apply_attention(apply_norm(x, f"{block}.self_attn_layer_norm"), f"{block}.self_attn")
        hidden = apply_gelu(apply_dense(apply_norm(x, f"{block}.final_layer_norm"), f"{block}.fc1"))
        x = x + apply_dense(hidden, f"{block}.fc2")
    return [*states, apply_norm(x, "layer_norm")]
