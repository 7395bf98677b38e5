"""Views of a recording: excerpts that may be degraded, or distorted so that a model should not score them.

A distortion is a wrong speed, or another sound beside the recording. Distorted views train the novelty
detector. A corpus may hold only one kind of sound, so the others are synthesised.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import fft

from asthma_tf.audio import SAMPLE_RATE_HZ
from asthma_tf.audio.augmentation import compute_stft, degrade_audio, invert_stft, simulate_8_khz_channel

_SPEED_RATIO = (1.45, 2.1)  # as when a header states 16 or 48 kHz for 24 kHz
_VOICE_SPEED_RATIO, _VOICE_SECONDS = (0.82, 1.22), (0.55, 4.0)

# A transformer's features depend on the input length, so some degraded views are also tiled.
_TILING_PROBABILITY, _MAX_TILED_SECONDS = 0.06, 10
_SPEECH_FORMANT_HZ = ((250, 800), (900, 2300), (2300, 3100), (3300, 4000))
_COUGH_FORMANT_HZ = ((300, 900), (900, 2300), (2300, 3500), (3500, 6500))


class View(NamedTuple):
    """A recording cropped or tiled to `seconds`, and optionally distorted and degraded."""

    seconds: float
    degradation: int = 0  # index of the random degradation, or 0 for none
    distortion: str = ""  # a key of DISTORTIONS or of CONTROLS

    def create_waveform(self, samples: np.ndarray, seed: int) -> np.ndarray:
        """Returns the view. Its crop depends only on `seconds` and `seed`, and favours high amplitudes."""
        length = round(self.seconds * SAMPLE_RATE_HZ)
        if length < len(samples):
            amplitude_sums = np.cumsum(np.abs(samples - samples.mean()), dtype=float)
            quantile = np.random.default_rng(seed).random()
            centre = np.searchsorted(amplitude_sums, quantile * amplitude_sums[-1])
            samples = samples[np.clip(centre - length // 2, 0, len(samples) - length) :]
        excerpt = np.resize(samples, length)
        rng = np.random.default_rng([seed, self.degradation])
        if self.distortion:
            excerpt = (DISTORTIONS | CONTROLS)[self.distortion](excerpt, rng).astype(np.float32)
        if not self.degradation:
            return excerpt
        if rng.random() < _TILING_PROBABILITY and not self.distortion:
            excerpt = np.resize(excerpt, rng.integers(length, _MAX_TILED_SECONDS * SAMPLE_RATE_HZ))
        return degrade_audio(excerpt, rng)


def change_voice(samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Changes the speed and the duration by no more than they vary between people."""
    changed = fft.irfft(fft.rfft(samples), round(len(samples) / rng.uniform(*_VOICE_SPEED_RATIO)))
    return np.resize(changed, round(rng.uniform(*_VOICE_SECONDS) * SAMPLE_RATE_HZ))


def change_speed(samples: np.ndarray, rng: np.random.Generator, exponent: int) -> np.ndarray:
    """Speeds up for an `exponent` of 1, and slows down for -1. The pitch changes too."""
    length = round(len(samples) / rng.uniform(*_SPEED_RATIO) ** exponent)
    return fft.irfft(fft.rfft(samples), length)


def add_coughs(samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Adds bursts of noise with a fast attack, most of which end in a voiced phase."""
    bursts = []
    for _ in range(rng.integers(2, 6)):
        time = np.arange(round(rng.uniform(0.25, 0.5) * SAMPLE_RATE_HZ)) / SAMPLE_RATE_HZ
        noise = rng.normal(size=len(time)) * np.exp(-time / rng.uniform(0.04, 0.2))
        voicing = np.exp(-(((time - 0.7 * time[-1]) / 0.04) ** 2)) * rng.uniform(0, 0.6)
        pitch_hz = rng.uniform(150, 400) * np.linspace(1, rng.uniform(0.8, 1.15), len(time))
        burst = (noise + voicing * _generate_sawtooth(pitch_hz)) * np.minimum(time / 0.01, 1)
        bursts.append(_apply_formants(burst, rng, bandwidth_hz=rng.uniform(200, 900)))
    return _join_sounds(samples, np.concatenate(bursts), rng, 1.0)


def add_speech(samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Adds vowels and fricatives, from a source and a filter whose pitch and formants glide."""
    length = round(rng.uniform(1.5, 3) * SAMPLE_RATE_HZ)

    def sample_contour(low: float, high: float, step_seconds: float, count: int = length) -> np.ndarray:
        knots = rng.uniform(low, high, int(length / SAMPLE_RATE_HZ / step_seconds) + 2)
        return np.interp(np.linspace(0, len(knots) - 1, count), np.arange(len(knots)), knots)

    pitch_hz = rng.uniform(90, 250) * sample_contour(0.8, 1.25, 0.25) * sample_contour(0.985, 1.015, 0.01)
    voicing = sample_contour(-0.6, 1.6, 0.08).clip(0, 1)
    spectra = compute_stft(_generate_sawtooth(pitch_hz) * voicing + rng.normal(0, 0.03, length))
    hz = np.linspace(0, SAMPLE_RATE_HZ / 2, spectra.shape[1])
    for bounds in _SPEECH_FORMANT_HZ:
        centres_hz = sample_contour(*bounds, 0.1, len(spectra))[:, None]
        spectra /= np.abs(1 - (hz / centres_hz) ** 2 + 1j * hz * (100 + centres_hz / 20) / centres_hz**2)
    vowels = invert_stft(spectra * (1 + (hz / rng.uniform(2000, 3500)) ** 4), length)
    frication = sample_contour(-2, 1, 0.08).clip(0) * (1 - voicing) * vowels.std() * rng.uniform(0.1, 0.8)
    return _join_sounds(samples, vowels + frication * np.diff(rng.normal(size=length + 1)), rng, 0.3)


DISTORTIONS: dict[str, Callable[..., np.ndarray]] = {
    "slow": functools.partial(change_speed, exponent=-1),
    "fast": functools.partial(change_speed, exponent=1),
    "cough": add_coughs,
    "speech": add_speech,
}
# Valid recordings that resemble a distortion. Slowed audio has an empty upper band, as audio at 8 kHz has.
CONTROLS: dict[str, Callable[..., np.ndarray]] = {"voice": change_voice, "narrowband": simulate_8_khz_channel}


def _generate_sawtooth(pitch_hz: np.ndarray) -> np.ndarray:
    """Returns [samples] with unit variance, for a pitch at each sample."""
    return (np.cumsum(pitch_hz) / SAMPLE_RATE_HZ % 1 - 0.5) * 12**0.5


def _apply_formants(source: np.ndarray, rng: np.random.Generator, bandwidth_hz: float) -> np.ndarray:
    size = fft.next_fast_len(len(source), real=True)
    hz = fft.rfftfreq(size, 1 / SAMPLE_RATE_HZ)
    resonances = [
        rng.uniform(0.2, 1) / (1 + 2j * (hz - rng.uniform(*bounds)) / bandwidth_hz)
        for bounds in _COUGH_FORMANT_HZ
    ]
    return fft.irfft(fft.rfft(source, size) * sum(resonances), size)[: len(source)]


def _join_sounds(
    samples: np.ndarray, other: np.ndarray, rng: np.random.Generator, degradation_probability: float
) -> np.ndarray:
    """Concatenates the two, in random order, with peaks within 6 dB of each other."""
    if rng.random() < degradation_probability:
        other = degrade_audio(other.astype(np.float32), rng)  # hides the regularity of synthesis
    gain = np.abs(samples).max() / np.abs(other).max() * 2 ** rng.uniform(-1, 1)
    return np.concatenate([samples, gain * other][:: rng.choice([-1, 1])])
