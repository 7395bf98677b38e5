import numpy as np
import pytest
import tensorflow as tf
from scipy.io import wavfile

from asthma_tf.audio import Clip, cache
from asthma_tf.audio.decoding import load_file
from asthma_tf.serving.wav import decode_wav


def generate_bursts(seed):
    rng = np.random.default_rng(seed)
    return np.int16(rng.normal(0, 3000, 32_000) * np.repeat(rng.random(20) ** 3, 1600))


def write_stereo(path, *channels):
    wavfile.write(path, 16_000, np.column_stack(channels))
    return str(path)


def is_readable_in_graph(path):
    return bool(decode_wav(tf.io.read_file(path))[2])


def test_different_sounds_are_rejected_unless_channel_is_named(tmp_path):
    left, right = generate_bursts(0), generate_bursts(1)
    path = write_stereo(tmp_path / "a.wav", left, right)
    assert not is_readable_in_graph(path)
    clips = [Clip(path, channel=channel) for channel in (None, 2, 0, 1, "mean")]
    rows = cache.AudioCache(tmp_path).load_clips(clips)
    assert rows["rejection"].tolist() == ["different_channels", "bad_channel", "", "", ""]
    for entry, clip, expected in zip(
        rows["entry"][2:], clips[2:], [left, right, left / 2 + right / 2], strict=True
    ):
        np.testing.assert_array_equal(cache.read_audio(entry, clip) * 32768, expected)


@pytest.mark.parametrize(
    "right", [np.roll(generate_bursts(0), 9), generate_bursts(1) // 30], ids=["delayed", "unused"]
)
def test_channels_of_one_sound_are_averaged(tmp_path, right):
    path = write_stereo(tmp_path / "a.wav", generate_bursts(0), right)
    np.testing.assert_array_equal(load_file(Clip(path)).samples * 32768, generate_bursts(0) / 2 + right / 2)
    assert is_readable_in_graph(path)


@pytest.mark.parametrize("sample_count", [0, 100])
def test_stereo_file_shorter_than_one_frame_does_not_fail_graph(tmp_path, sample_count):
    samples = generate_bursts(0)[:sample_count]
    assert is_readable_in_graph(write_stereo(tmp_path / "a.wav", samples, samples))
