import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from support import generate_waveform

from asthma_tf.audio import decoding, resampling

STANDARD_RATES = [4000, 8000, 11_025, 22_050, 24_000, 32_000, 44_100, 48_000, 96_000, 192_000]


@pytest.mark.parametrize("rate", STANDARD_RATES)
def test_passband_is_preserved_and_stopband_is_removed(rate):
    time = np.arange(rate) / rate
    passband_hz = min(7400, 0.42 * rate)
    stopband_tone = np.sin(2 * np.pi * 8600 * time) * (rate > 20_000)
    waveform = np.sin(2 * np.pi * passband_hz * time) + stopband_tone
    actual = resampling.resample_waveform(tf.constant(waveform, tf.float32), tf.constant(rate))
    expected = np.sin(2 * np.pi * passband_hz * np.arange(16_000) / 16_000)
    np.testing.assert_allclose(actual[300:-300], expected[300:-300], atol=3e-4)
    assert len(actual) == 16_000


@given(st.integers(4000, 192_000))
def test_filter_has_accurate_ratio_and_unit_gain_for_any_rate(rate):
    taps, hop, _ = resampling.design_filter(tf.constant(rate))
    assert int(hop) / taps.shape[1] == pytest.approx(rate / 16_000, rel=1e-3)
    np.testing.assert_allclose(np.sum(taps, axis=0), 1, atol=1e-3)


@pytest.mark.parametrize("rate", [8000, 44_100])
def test_streaming_equals_single_pass_resampling(rate, monkeypatch):
    monkeypatch.setattr(decoding, "_BUFFER_SAMPLES", 5000)
    monkeypatch.setattr(decoding, "_ARRAY_CHUNK_SAMPLES", 1237)
    waveform = generate_waveform(3, rate)
    expected = resampling.resample_waveform(tf.constant(waveform), tf.constant(rate))
    np.testing.assert_allclose(decoding.load_array(waveform, rate).samples, expected, atol=1e-6)


def test_saved_resampler_overrides_default(tmp_path):
    scalar_spec = tf.TensorSpec([], tf.int32)
    module = tf.Module()
    module.design_filter = tf.function(
        lambda rate: tuple(resampling.design_filter(rate)), input_signature=[scalar_spec]
    )
    module.apply_filter = tf.function(
        lambda waveform, *fields: 0.5 * resampling.apply_filter(waveform, resampling.Filter(*fields)),
        input_signature=[tf.TensorSpec([None]), tf.TensorSpec([None, None]), scalar_spec, scalar_spec],
    )
    tf.saved_model.save(module, str(tmp_path))
    loaded_module = tf.saved_model.load(str(tmp_path))
    resampler = decoding.Resampler(loaded_module.design_filter, loaded_module.apply_filter)
    waveform = generate_waveform(1, 44_100)
    actual = decoding.load_array(waveform, 44_100, resampler).samples
    np.testing.assert_allclose(actual, 0.5 * decoding.load_array(waveform, 44_100).samples, atol=1e-5)
