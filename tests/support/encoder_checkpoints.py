"""Small checkpoints with random weights, in the published formats of Whisper, wav2vec 2.0 and HeAR.

wav2vec2_reference.npz holds the wav2vec 2.0 checkpoints, a waveform, and its hidden states in transformers.
`python -m benchmarks.transformer_peers fixture` writes it.
"""

import json
from pathlib import Path

import numpy as np
import tensorflow as tf
from safetensors.numpy import save_file

WHISPER_TINY_ID = "openai/whisper-tiny"
WHISPER_CONFIG = {
    "model_type": "whisper",
    "num_mel_bins": 128,
    "d_model": 12,
    "encoder_layers": 2,
    "encoder_attention_heads": 3,
    "encoder_ffn_dim": 20,
}
WHISPER_WINDOWS = np.random.default_rng(1).normal(size=(3, 1000, 128)).astype(np.float32)
WAV2VEC2_REFERENCE = dict(np.load(Path(__file__).with_name("wav2vec2_reference.npz")))
SAVED_MODEL_KERNEL = np.random.default_rng(0).normal(0, 0.2, (400, 512)).astype(np.float32)


def generate_voiced_waveform(sample_count):
    """Returns a harmonic chirp in low-level noise, so that some of Whisper's bands reach its floor."""
    time = np.arange(sample_count) / 16_000
    chirp = sum(
        np.sin(2 * np.pi * harmonic * (120 + 20 * time) * time) / harmonic for harmonic in range(1, 9)
    )
    return (0.2 * chirp + np.random.default_rng(0).normal(0, 3e-4, sample_count)).astype(np.float32)


def generate_whisper_arrays():
    """Returns the arrays of a checkpoint with `WHISPER_CONFIG`, by key."""
    weight_shapes = {"conv1": (12, 128, 3), "conv2": (12, 12, 3), "layer_norm": (12,)}
    for block in ("layers.0", "layers.1"):
        weight_shapes |= {f"{block}.self_attn.{name}_proj": (12, 12) for name in ("q", "k", "v", "out")}
        weight_shapes |= {f"{block}.{name}_layer_norm": (12,) for name in ("self_attn", "final")}
        weight_shapes |= {f"{block}.fc1": (20, 12), f"{block}.fc2": (12, 20)}
    shapes = {f"{key}.weight": shape for key, shape in weight_shapes.items()}
    shapes |= {f"{key}.bias": shape[:1] for key, shape in weight_shapes.items() if "k_proj" not in key}
    shapes["embed_positions.weight"] = (1500, 12)
    rng = np.random.default_rng(0)
    return {
        f"model.encoder.{key}": rng.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype(np.float32)
        for key, shape in shapes.items()
    }


def write_whisper_checkpoint(directory, **config_overrides):
    (directory / "config.json").write_text(json.dumps(WHISPER_CONFIG | config_overrides))
    save_file(generate_whisper_arrays(), directory / "model.safetensors")
    return directory


def write_wav2vec2_checkpoint(directory, name="wavlm", **config_overrides):
    directory.mkdir(exist_ok=True)
    WAV2VEC2_REFERENCE[f"{name}/model.safetensors"].tofile(directory / "model.safetensors")
    config = json.loads(WAV2VEC2_REFERENCE[f"{name}/config.json"].tobytes())
    (directory / "config.json").write_text(json.dumps(config | config_overrides))
    (directory / "preprocessor_config.json").write_text('{"do_normalize": true}')
    return str(directory)


def compute_hear_outputs(steps):
    return {"output_0": tf.reduce_mean(steps, 1)}


def write_saved_model(
    directory,
    shape=(None, 32_000),
    compute_outputs=compute_hear_outputs,
    kernel=SAVED_MODEL_KERNEL,
    signature="serving_default",
):
    """Writes a stub encoder, by default with HeAR's signature."""
    module = tf.Module()
    module.kernel = tf.Variable(kernel)

    @tf.function(input_signature=[tf.TensorSpec(shape, name="x")], autograph=False)
    def encode_clips(x):
        return compute_outputs(tf.tanh(tf.reshape(x, [-1, 80, 400]) @ module.kernel))

    tf.saved_model.save(module, str(directory), {signature: encode_clips} if signature else {})
    return directory
