"""Data augmentation that simulates other microphones, rooms and codecs.

audiomentations has such effects, but uses global random generators, so a run could not resume exactly.
"""

from collections.abc import Callable

import numpy as np
from scipy import fft

from asthma_tf.audio import SAMPLE_RATE_HZ

RESPONSE_STD_DB = 5.0  # standard deviation of a microphone's gain at each of _RESPONSE_HZ
REVERBERATION_SECONDS = (0.1, 0.6)  # RT60
DIRECT_TO_REVERBERANT_DB = (0.0, 12.0)
ECHO_DENSITY_DECADES = (-2.5, -0.5)  # log10 of the fraction of samples that contain an echo
SIGNAL_TO_NOISE_DB = (15.0, 40.0)
NOISE_SLOPE = (0.0, 2.0)  # power is 1 / frequency ** slope: 0 is white, 1 pink and 2 brown
LOW_CUT_HZ = (50.0, 400.0)
HIGH_CUT_HZ = (3000.0, 7500.0)
CLIPPED_FRACTION = (0.001, 0.05)
_RESPONSE_HZ = np.geomspace(80, 8000, 12)
_NOISE_CORNER_HZ = 100.0  # flat below this, or most of brown noise's power would be inaudible
_FRAME_SAMPLES, _BINS_PER_BAND = 512, 8
_WINDOW = np.sin(np.pi * np.arange(_FRAME_SAMPLES, dtype=np.float32) / _FRAME_SAMPLES)

type Effect = Callable[[np.ndarray, np.random.Generator], np.ndarray]
type FrequencyResponse = Callable[[np.ndarray], np.ndarray]  # frequencies in Hz -> linear gains


def degrade_audio(samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Applies the `EFFECTS` that `rng` selects to float32 [samples] at 16 kHz, preserving their energy."""
    degraded = samples
    for effect, probability in EFFECTS:
        if rng.random() < probability:
            degraded = effect(degraded, rng)
    return _scale_to_energy(degraded, _compute_energy(samples)).astype(np.float32)


def add_reverberation(samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Convolves with a direct path and exponentially decaying echoes, which range from sparse to diffuse."""
    length = round(rng.uniform(*REVERBERATION_SECONDS) * SAMPLE_RATE_HZ)
    decay_db = np.arange(length, dtype=np.float32) * (-60 / length)
    echoes = rng.standard_normal(length, np.float32) * 10 ** (decay_db / 20)
    echoes *= rng.random(length) < 10 ** rng.uniform(*ECHO_DENSITY_DECADES)
    impulse_response = _scale_to_energy(echoes, 1 / 10 ** (rng.uniform(*DIRECT_TO_REVERBERANT_DB) / 10))
    impulse_response[0] = 1
    # A product of spectra is a circular convolution, so zero padding prevents wraparound.
    size = fft.next_fast_len(len(samples) + length, real=True)
    return fft.irfft(fft.rfft(samples, size) * fft.rfft(impulse_response, size), size)[: len(samples)]


def add_noise(samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    slope, response = rng.uniform(*NOISE_SLOPE), _sample_frequency_response(rng)
    noise = rng.standard_normal(len(samples), np.float32)
    noise = _apply_filter(noise, lambda hz: response(hz) * np.maximum(hz, _NOISE_CORNER_HZ) ** (-slope / 2))
    noise_energy = _compute_energy(samples) / 10 ** (rng.uniform(*SIGNAL_TO_NOISE_DB) / 10)
    return samples + _scale_to_energy(noise, noise_energy)


def apply_frequency_response(samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return _apply_filter(samples, _sample_frequency_response(rng))


def limit_bandwidth(samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Applies the magnitude responses of a Butterworth high-pass of order 2 and low-pass of order 8."""
    low_hz, high_hz = rng.uniform(*LOW_CUT_HZ), rng.uniform(*HIGH_CUT_HZ)

    def compute_gain(hz: np.ndarray) -> np.ndarray:
        low_ratio, high_ratio = np.square(hz / low_hz), (hz / high_hz) ** 8
        return low_ratio / np.sqrt(1 + np.square(low_ratio)) / np.sqrt(1 + np.square(high_ratio))

    return _apply_filter(samples, compute_gain)


def simulate_8_khz_channel(samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Downsamples to 8 kHz and upsamples, with a random filter that leaves spectral images above 4 kHz."""
    order, cutoff_hz = rng.choice([12, 24, 100]), rng.uniform(3600, 4000)
    stopband_gain = 10 ** (-rng.uniform(45, 90) / 20)

    def compute_gain(hz: np.ndarray) -> np.ndarray:
        return 1 / (1 + (hz.astype(float) / cutoff_hz) ** order) + stopband_gain

    narrowband = _apply_filter(samples, compute_gain)
    narrowband[1::2] = 0
    return _apply_filter(narrowband, compute_gain)


def apply_clipping(samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    limit = np.quantile(np.abs(samples), 1 - np.exp(rng.uniform(*np.log(CLIPPED_FRACTION))))
    return np.clip(samples, -limit, limit) if limit else samples


def suppress_noise(samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Applies spectral subtraction, estimating each bin's noise from a low quantile of its magnitudes."""
    spectra = compute_stft(samples)
    magnitudes = np.abs(spectra) + 1e-12
    noise = np.quantile(magnitudes[::4], 0.2, axis=0) * rng.uniform(1, 3)
    return invert_stft(spectra * np.maximum(1 - noise / magnitudes, rng.uniform(0.03, 0.3)), len(samples))


def simulate_codec(samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Quantises each band with a step proportional to its RMS, which zeroes the masked bands."""
    spectra = compute_stft(samples)
    bands = spectra[:, :-1].copy().view(np.float32).reshape(len(spectra), -1, 2 * _BINS_PER_BAND)
    band_rms = np.sqrt(np.mean(np.square(bands), axis=2, keepdims=True))
    masking_threshold = band_rms.max(axis=1, keepdims=True) * 10 ** (-rng.uniform(30, 60) / 20)
    step = np.maximum(band_rms * rng.uniform(0.3, 1.5), masking_threshold) + 1e-12
    spectra[:, :-1] = (np.round(bands / step) * step).reshape(len(spectra), -1).view(np.complex64)
    return invert_stft(spectra, len(samples))


# Each effect and its probability, in the order of the signal chain.
EFFECTS: list[tuple[Effect, float]] = [
    (add_reverberation, 0.9),
    (add_noise, 0.9),
    (apply_frequency_response, 1.0),
    (apply_clipping, 0.15),
    (suppress_noise, 0.2),
    (limit_bandwidth, 0.3),
    (simulate_8_khz_channel, 0.2),
    (simulate_codec, 0.4),
]


def _sample_frequency_response(rng: np.random.Generator) -> FrequencyResponse:
    gains = 10 ** (rng.normal(0, RESPONSE_STD_DB, len(_RESPONSE_HZ)) / 20)
    return lambda hz: np.interp(hz, _RESPONSE_HZ, gains)


def _apply_filter(samples: np.ndarray, response: FrequencyResponse) -> np.ndarray:
    size = fft.next_fast_len(len(samples) + _FRAME_SAMPLES, real=True)
    hz = np.arange(size // 2 + 1, dtype=np.float32) * (SAMPLE_RATE_HZ / size)
    return fft.irfft(fft.rfft(samples, size) * response(hz).astype(np.float32), size)[: len(samples)]


def compute_stft(samples: np.ndarray) -> np.ndarray:
    """Returns [frames, bins] with 50% overlap. SciPy's ShortTimeFFT takes ten times as long."""
    hop = _FRAME_SAMPLES // 2
    half_frames = np.pad(samples.astype(np.float32), (hop, hop + -len(samples) % hop)).reshape(-1, hop)
    return fft.rfft(np.hstack([half_frames[:-1], half_frames[1:]]) * _WINDOW)


def invert_stft(spectra: np.ndarray, length: int) -> np.ndarray:
    first_halves, second_halves = np.hsplit(fft.irfft(spectra) * _WINDOW, 2)
    return (second_halves[:-1] + first_halves[1:]).ravel()[:length]


def _compute_energy(samples: np.ndarray) -> float:
    # Not a dot product: BLAS would start threads, and its rounding depends on the thread count.
    return float(np.square(samples).sum())


def _scale_to_energy(samples: np.ndarray, target_energy: float) -> np.ndarray:
    energy = _compute_energy(samples)
    return samples * (target_energy / energy) ** 0.5 if energy > 0 else samples
