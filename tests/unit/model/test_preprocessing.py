"""--drop_pauses, --equalise and the augmentations, on signals with known expected results."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

from asthma_tf.audio import SAMPLE_RATE_HZ, Clip
from asthma_tf.audio.decoding import load_file
from asthma_tf.model import preprocessing


def generate_noise(seconds, level_db, seed=0):
    sample_count = round(seconds * SAMPLE_RATE_HZ)
    return np.random.default_rng(seed).normal(0, 0.1 * 10 ** (level_db / 20), sample_count)


def measure_active_seconds(*segments):
    waveform = tf.constant(np.concatenate(segments), tf.float32)
    return len(preprocessing.remove_pauses(waveform)) / SAMPLE_RATE_HZ


def compute_third_octave_levels(samples):
    frequencies_hz, power = signal.welch(samples, SAMPLE_RATE_HZ, nperseg=1024)
    edges = np.searchsorted(frequencies_hz, np.geomspace(150, 6500, 17))
    return 10 * np.log10(np.add.reduceat(power, edges)[:-1] / power.sum())


@given(
    seconds=st.floats(0.5, 2),
    pause_db=st.sampled_from([-np.inf, -60, -40, -25]),
    index=st.sampled_from([0, 1, 2]),
    gain_db=st.floats(-60, 10),
)
def test_pause_is_removed_at_any_position_and_gain(seconds, pause_db, index, gain_db):
    segments = [generate_noise(0.8, gain_db), generate_noise(0.7, gain_db, 1)]
    segments.insert(index, generate_noise(seconds, gain_db + pause_db, 2))
    assert measure_active_seconds(*segments) == pytest.approx(1.5, abs=0.07)


def test_short_pause_between_words_is_kept():
    assert measure_active_seconds(generate_noise(1, 0), generate_noise(0.4, -50), generate_noise(1, 0)) == 2.4


@pytest.mark.parametrize("seconds", [0.3, 0.6, 0.9])
def test_breath_in_long_pause_is_kept(seconds):
    breath = generate_noise(seconds, -25, 1) * signal.windows.hann(round(seconds * SAMPLE_RATE_HZ))
    word, pause = generate_noise(1, 0), generate_noise(0.6, -55)
    samples = np.concatenate([word, pause, breath + generate_noise(seconds, -55), pause, word])
    active_blocks = preprocessing.find_active_blocks(tf.constant(samples, tf.float32)).numpy()
    breath_energies = np.square(breath).reshape(-1, 160).sum(axis=1)
    is_active = np.isin(160 + np.arange(len(breath_energies)), active_blocks)
    assert breath_energies[is_active].sum() > 0.9 * breath_energies.sum()
    assert len(active_blocks) < len(samples) / 160 - 80


def test_high_energy_transient_does_not_mark_active_blocks_as_pause():
    segments = [generate_noise(3, -30), generate_noise(0.03, 5), generate_noise(3, -30, 1)]
    assert measure_active_seconds(*segments) > 6


def test_real_auscultation_recordings_are_kept(real_data):
    waveforms = [load_file(Clip(str(path))).samples for path in sorted(real_data.glob("kauh/*.wav"))[::12]]
    fractions = [measure_active_seconds(samples) * SAMPLE_RATE_HZ / len(samples) for samples in waveforms]
    assert np.mean(fractions) > 0.95


def test_single_impulse_keeps_at_least_one_frame():
    for index in (0, 8000, 15_999):
        assert measure_active_seconds(signal.unit_impulse(SAMPLE_RATE_HZ, index)) >= 0.025


def test_equalisation_removes_microphone_response_and_preserves_level():
    source = signal.lfilter([1], [1, -0.9], generate_noise(4, 0)).astype(np.float32)
    reference = preprocessing.compute_band_spectrum(tf.constant(source)).numpy().tolist()
    filtered = source + 1.5 * signal.lfilter(*signal.iirpeak(2500, 1, SAMPLE_RATE_HZ), source)
    filtered = signal.lfilter(*signal.butter(1, 250, "high", fs=SAMPLE_RATE_HZ), filtered).astype(np.float32)
    equalised = preprocessing.equalise_spectrum(tf.constant(filtered), reference).numpy()
    expected_levels = compute_third_octave_levels(source)
    assert np.abs(compute_third_octave_levels(filtered) - expected_levels).max() > 6
    np.testing.assert_allclose(compute_third_octave_levels(equalised), expected_levels, atol=1.5)
    assert equalised.std() == pytest.approx(filtered.std(), rel=1e-3)
    equalised_source = preprocessing.equalise_spectrum(tf.constant(source), reference)
    np.testing.assert_allclose(equalised_source, source - source.mean(), atol=1e-3)


def test_band_without_signal_is_not_amplified():
    white_noise = tf.constant(generate_noise(2, 0), tf.float32)
    reference = preprocessing.compute_band_spectrum(white_noise).numpy().tolist()
    narrowband = signal.resample(generate_noise(1, 0), 2 * SAMPLE_RATE_HZ) + generate_noise(2, -70, 1)
    equalised = preprocessing.equalise_spectrum(tf.constant(narrowband, tf.float32), reference).numpy()
    input_power, output_power = (
        signal.welch(samples, SAMPLE_RATE_HZ)[1][-12:].sum() for samples in (narrowband, equalised)
    )
    assert output_power < 2 * input_power


@given(sample_count=st.integers(400, 3000))
def test_symmetric_filter_matches_numpy_convolution(sample_count):
    samples = np.float32(generate_noise(sample_count / SAMPLE_RATE_HZ, 0))
    taps = np.float32(np.append(generate_noise(256 / SAMPLE_RATE_HZ, 0, 1), 0))
    expected = np.convolve(samples, np.r_[taps[:0:-1], taps])[256:-256]
    actual = preprocessing._apply_symmetric_filter(tf.constant(samples), tf.constant(taps))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_spec_augment_masks_have_mean_value_and_uniform_widths():
    frames = tf.constant(np.random.default_rng(0).choice([-4.0, 2.0], (200, 64)), tf.float32)
    augmented = np.array([preprocessing.apply_spec_augment(frames, [seed, 1]) for seed in range(150)])
    is_masked = np.isclose(augmented, np.mean(frames), atol=1e-4)
    frame_counts, band_counts = is_masked.all(axis=2).sum(axis=1), is_masked.all(axis=1).sum(axis=1)
    assert band_counts.min() == 0
    assert band_counts.max() == 16
    assert 24 < frame_counts.max() <= 48
    assert frame_counts.mean() == pytest.approx(2 * 12, abs=3)  # slightly lower, since the masks can overlap
    assert band_counts.mean() == pytest.approx(8, abs=1)
    jitter = (augmented[0] - frames.numpy())[~is_masked[0]]
    assert jitter.std() == pytest.approx(1e-6, rel=0.1)


def test_random_crop_is_frame_aligned_and_covers_every_start():
    samples = tf.range(400 + 31 * 160)  # 32 frames
    crops = [preprocessing.crop_randomly(samples, 0.3, [seed, 0]).numpy() for seed in range(40)]
    assert {(crop[0], len(crop)) for crop in crops} == {(160 * start, 400 + 29 * 160) for start in range(3)}
    assert len(preprocessing.crop_randomly(samples, 5, [0, 0])) == len(samples)


def generate_tone(seconds, hz, modulation=0.0):
    time = np.arange(round(seconds * SAMPLE_RATE_HZ)) / SAMPLE_RATE_HZ
    return 0.3 * np.sin(2 * np.pi * np.cumsum(hz * (1 + modulation * np.sin(20 * time))) / SAMPLE_RATE_HZ)


def find_kept_range(*parts):
    """Returns the first kept block and the one after the last."""
    blocks = preprocessing.find_active_blocks(tf.constant(np.concatenate(parts), tf.float32), drop_beeps=True)
    return blocks[0].numpy(), blocks[-1].numpy() + 1


@pytest.mark.parametrize(("seconds", "hz"), [(0.3, 1000), (0.08, 440), (1.0, 2730)])
@pytest.mark.parametrize("sound_seconds", [1, 6])
def test_beep_at_either_end_is_dropped(seconds, hz, sound_seconds):
    beep, sound = generate_tone(seconds, hz), generate_noise(sound_seconds, 0)
    start, stop = find_kept_range(beep, sound, beep)
    assert 0 <= start - 100 * seconds <= 1
    assert 0 <= 100 * (seconds + sound_seconds) - stop <= 1


@pytest.mark.parametrize(
    "parts",
    [
        [generate_tone(0.5, 600, modulation=0.03), generate_noise(1.5, 0)],
        [generate_tone(0.5, 600) + generate_noise(0.5, -4), generate_noise(1.5, 0)],
        [generate_noise(0.5, 0), generate_tone(1, 600), generate_noise(0.5, 0)],
        [generate_tone(2, 600)],
    ],
    ids=["gliding", "in breath noise", "between sounds", "alone"],
)
def test_wheeze_is_kept(parts):
    assert find_kept_range(*parts) == (0, 200)
