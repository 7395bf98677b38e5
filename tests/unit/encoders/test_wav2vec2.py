import numpy as np
import pytest
import tensorflow as tf
from support.encoder_checkpoints import WAV2VEC2_REFERENCE, write_wav2vec2_checkpoint

from asthma_tf.encoders.checkpoints import HubCheckpoint
from asthma_tf.encoders.wav2vec2 import Wav2Vec2
from asthma_tf.errors import SettingsError, WeightsError

SAMPLES = WAV2VEC2_REFERENCE["samples"]


def compute_layer_outputs(encoder, *waveforms):
    inputs = [encoder.to_windows(encoder.frames(waveform), reflect=True) for waveform in waveforms]
    windows, real_frames = (tf.concat(tensors, 0) for tensors in zip(*inputs, strict=True))
    return [output.values.numpy() for output in encoder.layer_outputs(windows, real_frames)]


@pytest.mark.parametrize("name", ["wav2vec2", "hubert-large", "wavlm", "wavlm-large"])
def test_every_layer_matches_transformers_independently_of_batch(tmp_path, name):
    encoder = Wav2Vec2.create(write_wav2vec2_checkpoint(tmp_path, name), 1.0, tmp_path)
    long_scaled_waveform, short_waveform = 9 * np.tile(SAMPLES, 2) + 1, SAMPLES[:400]
    outputs = compute_layer_outputs(encoder, long_scaled_waveform, SAMPLES, short_waveform)
    for actual, expected in zip(outputs, WAV2VEC2_REFERENCE[f"{name}/states"], strict=True):
        np.testing.assert_allclose(actual[1, : len(expected)], expected, atol=1e-4)


def test_depth_loads_only_first_blocks(tmp_path):
    directory = write_wav2vec2_checkpoint(tmp_path, "hubert-large")
    encoder = Wav2Vec2.create(directory, 1.0, tmp_path, depth=1)
    actual = np.concatenate(compute_layer_outputs(encoder, SAMPLES))
    np.testing.assert_allclose(actual, WAV2VEC2_REFERENCE["hubert-large/states"][:2], atol=1e-4)
    assert not any(name.startswith("block1") for name in encoder.stored_weights())
    with pytest.raises(SettingsError, match="more than the 2 blocks"):
        Wav2Vec2.create(directory, 1.0, tmp_path, depth=3)
    assert Wav2Vec2.get_default_depth(write_wav2vec2_checkpoint(tmp_path, num_hidden_layers=24)) == 8


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model_type": "whisper"}, "model_type in config.json is whisper, not wav2vec2"),
        ({"conv_pos_batch_norm": True}, "only False is supported"),
    ],
)
def test_unsupported_config_is_rejected(tmp_path, overrides, message):
    with pytest.raises(WeightsError, match=message):
        Wav2Vec2.create(write_wav2vec2_checkpoint(tmp_path, **overrides), 1.0, tmp_path)


def test_do_normalize_is_read_in_order_of_transformers_and_never_guessed(tmp_path):
    checkpoint = HubCheckpoint(write_wav2vec2_checkpoint(tmp_path))
    (tmp_path / "processor_config.json").write_text('{"feature_extractor": {"do_normalize": false}}')
    assert not Wav2Vec2.read_shape(checkpoint)["normalises_samples"]
    (tmp_path / "processor_config.json").write_text('{"processor_class": "Wav2Vec2Processor"}')
    assert Wav2Vec2.read_shape(checkpoint)["normalises_samples"]
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(WeightsError, match="do_normalize"):
        Wav2Vec2.create(str(tmp_path), 1.0, tmp_path)


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        ("---\nlicense: cc-by-nc-sa-4.0\n---\n# A model", "the licence cc-by-nc-sa-4.0"),
        ("---\nlicense: apache-2.0\n---\n", "Apache License"),
        ("# A model", "licence is unknown"),
        ("---\nlicense: [\n---\n", "licence is unknown"),
    ],
)
def test_notice_has_licence_of_model_card(tmp_path, card, expected):
    (tmp_path / "README.md").write_text(card)
    notice = Wav2Vec2.create(write_wav2vec2_checkpoint(tmp_path, "wav2vec2"), 1.0, tmp_path).origin.notice
    assert expected in notice
    assert ("Apache" in notice) == ("apache" in card)
