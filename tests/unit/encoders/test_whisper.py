import json

import huggingface_hub
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file
from support import whisper_reference
from support.encoder_checkpoints import (
    WHISPER_CONFIG,
    WHISPER_TINY_ID,
    WHISPER_WINDOWS,
    generate_voiced_waveform,
    generate_whisper_arrays,
    write_whisper_checkpoint,
)

from asthma_tf.encoders.whisper import Whisper
from asthma_tf.errors import WeightsError
from asthma_tf.model import pooling

ARRAYS = generate_whisper_arrays()


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return load_whisper(write_whisper_checkpoint(tmp_path_factory.mktemp("whisper")))


def load_whisper(directory):
    return Whisper.create(str(directory), 1.0, directory / "cache")


def compute_features(encoder, waveform):
    windows, real_frames = encoder.to_windows(encoder.frames(waveform))
    packed = pooling.PackedWindows(windows, real_frames, tf.zeros_like(real_frames)[:, None])
    return pooling.compute_features(pooling.compute_sums(encoder, packed, 1))


@pytest.mark.parametrize(("sample_count", "band_count"), [(4_800, 80), (16_159, 128), (330_001, 80)])
def test_front_end_matches_numpy(sample_count, band_count):
    waveform = generate_voiced_waveform(sample_count)
    actual = Whisper(band_count, features=12, blocks=1, heads=3, hidden=20).frames(waveform)
    np.testing.assert_allclose(actual, whisper_reference.compute_log_mel(waveform, band_count), atol=2e-4)


@pytest.mark.parametrize("sample_count", [0, 1, 200])
def test_waveform_shorter_than_reflect_padding_gives_one_silent_frame(encoder, sample_count):
    np.testing.assert_allclose(encoder.frames(tf.zeros(sample_count)), np.full((1, 128), encoder.silence))


@settings(max_examples=12)
@given(st.lists(st.sampled_from([1, 2, 3, 31, 200, 999, 1000]), min_size=1, max_size=3))
def test_window_output_is_independent_of_batch_and_padding(encoder, frame_counts):
    outputs = encoder.layer_outputs(WHISPER_WINDOWS[: len(frame_counts)], tf.constant(frame_counts))
    assert outputs[0].values.shape[1] == (max(frame_counts) + 1) // 2
    for row, frame_count in enumerate(frame_counts):
        frames = WHISPER_WINDOWS[row, :frame_count]
        expected_states = whisper_reference.compute_hidden_states(frames, ARRAYS, WHISPER_CONFIG)
        for output, expected in zip(outputs, expected_states, strict=True):
            np.testing.assert_allclose(output.values[row, : len(expected)], expected, atol=2e-4)


def test_only_position_embedding_is_frozen(encoder):
    assert len(encoder.tuned_weights()) == len(encoder.stored_weights()) - 1
    assert not any(weight is encoder.positions for weight in encoder.tuned_weights())


def test_rebuild_from_stored_shape_and_weights_gives_same_features(encoder, tmp_path):
    rebuilt = Whisper.rebuild(json.loads(json.dumps(dict(encoder.shape_arguments))), tmp_path)
    for name, weight in encoder.stored_weights().items():
        rebuilt.stored_weights()[name].assign(weight)
    waveform = generate_voiced_waveform(8_000)
    np.testing.assert_array_equal(compute_features(rebuilt, waveform), compute_features(encoder, waveform))
    assert rebuilt.identity() == encoder.identity()
    assert Whisper(128, 12, 2, 2, 20).identity() != encoder.identity()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_shards_without_prefix_load(encoder, tmp_path, dtype):
    (tmp_path / "config.json").write_text(json.dumps(WHISPER_CONFIG))
    arrays = {key.removeprefix("model."): array.astype(dtype) for key, array in ARRAYS.items()}
    shard_by_key = {key: f"part{index % 2}.safetensors" for index, key in enumerate(arrays)}
    for shard in set(shard_by_key.values()):
        save_file({key: arrays[key] for key in arrays if shard_by_key[key] == shard}, tmp_path / shard)
    shard_by_key["decoder.layers.0.encoder_attn.q_proj.weight"] = "unused.safetensors"
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_by_key}))
    for name, weight in load_whisper(tmp_path).stored_weights().items():
        expected = encoder.stored_weights()[name].numpy().astype(dtype).astype(np.float32)
        np.testing.assert_array_equal(weight, expected)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model_type": "wav2vec2"}, "model_type in config.json is wav2vec2, not whisper"),
        ({"activation_function": "relu"}, "activation_function in config.json is relu"),
        ({"d_model": None}, "d_model in config.json is None"),
        ({"encoder_attention_heads": 5}, "5 attention heads"),
        ({"encoder_layers": 3}, "no tensor encoder.layers.2"),
        ({"num_mel_bins": 80}, "shapes"),
    ],
)
def test_invalid_config_raises_with_cause(tmp_path, overrides, message):
    with pytest.raises(WeightsError, match=message):
        load_whisper(write_whisper_checkpoint(tmp_path, **overrides))


def test_missing_or_corrupt_files_raise_with_cause(tmp_path):
    with pytest.raises(WeightsError, match="no config.json"):
        load_whisper(tmp_path)
    with pytest.raises(WeightsError, match="no such directory"):
        load_whisper(tmp_path / "missing")
    tensor_path = write_whisper_checkpoint(tmp_path) / "model.safetensors"
    with pytest.raises(WeightsError, match="takes the directory"):
        load_whisper(tensor_path)
    tensor_path.write_bytes(tensor_path.read_bytes()[:-100])
    with pytest.raises(WeightsError, match="Could not load Whisper"):
        load_whisper(tmp_path)
    tensor_path.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(WeightsError, match="no model.safetensors.*\n.*\n.*save_pretrained"):
        load_whisper(tmp_path)


def test_offline_cache_miss_raises_with_download_command(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(WeightsError, match=f"hf download {WHISPER_TINY_ID} .*--weights=model"):
        Whisper.create(WHISPER_TINY_ID, 1.0, tmp_path)


def test_file_cached_as_missing_is_retried_and_xet_error_has_remedy(tmp_path, monkeypatch):
    def raise_xet_error(*_, **__):
        raise RuntimeError("CAS service error")

    missing_marker = huggingface_hub._CACHED_NO_EXIST
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: missing_marker)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_xet_error)
    with pytest.raises(WeightsError, match="HF_HUB_DISABLE_XET=1"):
        Whisper.create(WHISPER_TINY_ID, 1.0, tmp_path)
