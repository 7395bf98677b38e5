from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

from asthma_tf.audio import augmentation, views

WHITE_NOISE = np.random.default_rng(0).normal(0, 0.1, 32_000).astype(np.float32)


def degrade_audio(samples, seed):
    return augmentation.degrade_audio(samples, np.random.default_rng(seed))


def set_single_effect(monkeypatch, effect):
    monkeypatch.setattr(augmentation, "EFFECTS", [(effect, 1.0)])


@given(st.integers(4_800, 32_000), st.integers(0, 2**32), st.sampled_from([1e-4, 1.0]))
def test_degradation_changes_samples_and_keeps_shape_dtype_and_level(sample_count, seed, gain):
    samples = WHITE_NOISE[:sample_count] * gain
    samples.flags.writeable = False
    degraded = degrade_audio(samples, seed)
    assert degraded.shape == samples.shape
    assert degraded.dtype == np.float32
    assert np.linalg.norm(degraded) == pytest.approx(np.linalg.norm(samples), rel=1e-4)
    assert np.linalg.norm(degraded - samples) > 0.01 * np.linalg.norm(samples)


def test_degradation_is_determined_by_seed_across_threads():
    expected = [degrade_audio(WHITE_NOISE, seed).tobytes() for seed in range(32)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda seed: degrade_audio(WHITE_NOISE, seed).tobytes(), range(32))) == expected
    assert len(set(expected)) == 32


def test_silence_stays_silent():
    assert not any(degrade_audio(np.zeros(4_800, np.float32), seed).any() for seed in range(10))


def test_noise_is_added_at_sampled_snr(monkeypatch):
    set_single_effect(monkeypatch, augmentation.add_noise)
    monkeypatch.setattr(augmentation, "SIGNAL_TO_NOISE_DB", (20.0, 20.0))
    samples = WHITE_NOISE[:8_000]
    ratio = np.linalg.norm(samples) / np.linalg.norm(degrade_audio(samples, 0) - samples)
    assert 20 * np.log10(ratio) == pytest.approx(20, abs=0.5)


def test_band_limit_has_butterworth_response(monkeypatch):
    set_single_effect(monkeypatch, augmentation.limit_bandwidth)
    monkeypatch.setattr(augmentation, "LOW_CUT_HZ", (300.0, 300.0))
    monkeypatch.setattr(augmentation, "HIGH_CUT_HZ", (3400.0, 3400.0))
    frequencies_hz = np.array([100, 300, 1000, 3400, 6000])
    _, high_pass = signal.freqs(*signal.butter(2, 300, "high", analog=True), frequencies_hz)
    _, low_pass = signal.freqs(*signal.butter(8, 3400, analog=True), frequencies_hz)
    expected = np.abs(high_pass * low_pass)
    impulse = signal.unit_impulse(16_000, "mid", np.float32)
    actual = np.abs(np.fft.rfft(degrade_audio(impulse, 0)))[frequencies_hz]
    np.testing.assert_allclose(actual / actual[2], expected / expected[2], rtol=0.01)


def test_reverberation_is_causal_and_decays(monkeypatch):
    set_single_effect(monkeypatch, augmentation.add_reverberation)
    monkeypatch.setattr(augmentation, "ECHO_DENSITY_DECADES", (0, 0))
    monkeypatch.setattr(augmentation, "REVERBERATION_SECONDS", (0.6, 0.6))
    response = degrade_audio(signal.unit_impulse(16_000, 12_000, np.float32), 0)
    assert np.abs(response[:12_000]).max() < 1e-6  # a circular convolution would fail this
    decay_ratio = response[12_001:12_801].std() / response[15_200:].std()
    assert 20 * np.log10(decay_ratio) == pytest.approx(20, abs=2)  # in 0.2 s


def test_noise_suppression_attenuates_noise_and_preserves_signal():
    tone = np.sin(np.arange(32_000) / 3, dtype=np.float32) * (np.arange(32_000) > 20_000)
    denoised = augmentation.suppress_noise(tone + WHITE_NOISE / 10, np.random.default_rng(0))
    assert denoised[:16_000].std() < 0.6 * WHITE_NOISE.std() / 10
    np.testing.assert_allclose(denoised[22_000:31_000], tone[22_000:31_000], atol=0.05)


def test_clean_and_degraded_excerpts_contain_same_sound(monkeypatch):
    set_single_effect(monkeypatch, augmentation.apply_clipping)
    padded_burst = np.pad(WHITE_NOISE[:8000], (200_000, 100_000))
    for seed in range(10):
        excerpt = views.View(3.0).create_waveform(padded_burst, seed)
        degraded = views.View(3.0, 1).create_waveform(padded_burst, seed)
        assert len(excerpt) == 48_000
        assert np.count_nonzero(excerpt) == 8000
        assert np.corrcoef(excerpt, degraded[:48_000])[0, 1] > 0.95
