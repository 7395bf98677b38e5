import json

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from support import generate_waveform

from asthma_tf.encoders import convolutional
from asthma_tf.encoders.base import compute_log_mel
from asthma_tf.encoders.vggish import VGGish


@pytest.fixture(scope="module")
def encoder():
    return VGGish(1 / 64)


def compute_reference_mel(samples):
    frames = np.lib.stride_tricks.sliding_window_view(samples.astype(float), 400)[::160]
    magnitude = np.abs(np.fft.rfft(frames * np.hanning(401)[:-1], 512))
    edges = np.linspace(*1127 * np.log1p(np.array([125, 7500]) / 700), 66)
    bins = 1127 * np.log1p(np.linspace(0, 8000, 257) / 700)
    return magnitude @ np.array([np.interp(bins, edges[i : i + 3], [0, 1, 0]) for i in range(64)]).T


def test_log_mel_of_tone_matches_golden_values():
    expected = json.loads(convolutional.GOLDEN_EMBEDDING_FILE.read_text())
    tone = np.sin(2 * np.pi * 1000 * np.arange(48_000) / 16_000).astype(np.float32)
    first_frame = compute_log_mel(tf.constant(tone), 0.01)[0]
    np.testing.assert_allclose(first_frame[:3], expected["logmel_frame0_first3"], atol=1e-3)
    np.testing.assert_allclose(first_frame[-3:], expected["logmel_frame0_last3"], atol=1e-3)


@pytest.mark.parametrize("sample_count", [4800, 15_600, 320_240, 320_400, 700_001])
def test_mel_matches_numpy_across_chunk_boundaries(sample_count):
    waveform = generate_waveform(sample_count / 16_000)
    actual = np.exp(compute_log_mel(tf.constant(waveform), 1.0)) - 1
    np.testing.assert_allclose(actual, compute_reference_mel(waveform), atol=1e-3)


@given(frame_count=st.integers(1, 500))
def test_to_windows_keeps_all_frames_and_pads_with_silence_or_reflection(encoder, frame_count):
    frames = np.random.default_rng(frame_count).normal(size=(frame_count, 64)).astype(np.float32)
    padding = [(0, -frame_count % 96), (0, 0)]
    silence_padded = np.pad(frames, padding, constant_values=np.log(0.01))
    for reflect, expected in [(False, silence_padded), (True, np.pad(frames, padding, "symmetric"))]:
        windows, real_frames = encoder.to_windows(tf.constant(frames), reflect)
        np.testing.assert_allclose(windows.numpy().reshape(-1, 64), expected, rtol=1e-6)
        np.testing.assert_array_equal(real_frames, np.bincount(np.arange(frame_count) // 96))
