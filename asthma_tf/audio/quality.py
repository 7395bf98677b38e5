"""Measures of recording quality and background noise. Each is checked for confounding."""

import math
from typing import NamedTuple

import numpy as np
from scipy import fft

from asthma_tf.audio import SAMPLE_RATE_HZ, Recording

# Report titles. They contain spaces and a user's column names do not, so the two cannot collide.
QUALITY_TITLES = {
    "codec": "the audio's codec",
    "bit_rate_kbps": "the audio's bit rate",
    "bandwidth_hz": "the audio's bandwidth",
    "clipped_share": "the audio's clipping",
    "digital_silence_seconds": "the audio's digital silence",
    "pause_share": "the audio's share of pauses",
    "noise_db": "the audio's noise level",
}
_FRAME_SAMPLES, _MAX_FRAMES = 512, 128
_QUALITY_WINDOW = np.blackman(_FRAME_SAMPLES).astype(np.float32)
_REFERENCE_QUANTILE, _EMPTY_BIN_DB = 0.9, 55  # a bin is empty this far below that quantile of all bins
_PAUSE_DB = 20  # below the recording's level
_NOISE_QUANTILE = 0.1
_BACKGROUND_FRACTION = 0.05
_BACKGROUND_WINDOW = np.hanning(_FRAME_SAMPLES)
# Narrow bands for mains hum and its first harmonics, then approximately the mel scale.
_EDGES_HZ = (30, 80, 140, 210, 330, 480, 680, 930, 1250, 1650, 2150, 2800, 3600, 4500, 5500, 6700, 8000)
_EDGE_BINS = np.searchsorted(np.fft.rfftfreq(_FRAME_SAMPLES, 1 / SAMPLE_RATE_HZ), _EDGES_HZ)


class Quality(NamedTuple):
    """The fields are columns of recordings.csv."""

    codec: str  # "lossless" for PCM WAV, FLAC and other formats that decode to identical samples
    bit_rate_kbps: float  # NaN if lossless
    bandwidth_hz: float  # at most 8,000
    clipped_share: float
    digital_silence_seconds: float
    pause_share: float
    noise_db: float  # stationary noise relative to mean power, averaged over frequency bins


def measure_quality(recording: Recording, lossy_encoding: tuple[str, int] | None) -> Quality:
    """Computes each measure with equal weights per frequency bin, so that a tonal wheeze affects none."""
    codec, bit_rate = lossy_encoding or ("lossless", math.nan)
    frames = _split_frames(recording.samples)
    frames = frames[:: math.ceil(len(frames) / _MAX_FRAMES)]
    centred_frames = frames - frames.mean(axis=1, keepdims=True)
    power = np.square(np.abs(fft.rfft(centred_frames * _QUALITY_WINDOW))) + 1e-20
    mean_power = power.mean(axis=0)
    min_power = np.quantile(mean_power, _REFERENCE_QUANTILE) * 10 ** (-_EMPTY_BIN_DB / 10)
    max_bin = np.flatnonzero(mean_power >= min_power)[-1]
    relative_power = (power / mean_power)[:, : max_bin + 1]

    is_audible = np.ptp(frames, axis=1) > 0  # digital silence has no information about the noise
    audible_power = relative_power[is_audible] if is_audible.any() else relative_power
    # Noise power in one bin is exponentially distributed, so a low quantile determines its mean.
    noise_power = np.quantile(audible_power, _NOISE_QUANTILE, axis=0) / -math.log(1 - _NOISE_QUANTILE)
    return Quality(
        codec=codec,
        bit_rate_kbps=round(bit_rate / 1000, 0),
        bandwidth_hz=float(round(max_bin * SAMPLE_RATE_HZ / _FRAME_SAMPLES)),
        clipped_share=round(recording.clipped_fraction, 5),
        digital_silence_seconds=recording.digital_silence_seconds,
        pause_share=round(float(np.mean(np.median(relative_power, axis=1) < 10 ** (-_PAUSE_DB / 10))), 2),
        noise_db=round(float(10 * np.log10(noise_power).mean()), 1),
    )


def compute_background_spectrum(samples: np.ndarray) -> tuple[float, ...]:
    """Returns the power in dB of each band, over the quietest 5% of the frames of 16 kHz `samples`."""
    frames = _split_frames(samples)
    energy = np.einsum("ij,ij->i", frames, frames)
    # Digital silence is padding rather than background. Adjacent frames may be partly padding.
    is_near_padding = np.convolve(energy < 1e-12, [1, 1, 1], "same") > 0
    indices = np.arange(len(frames)) if is_near_padding.all() else np.flatnonzero(~is_near_padding)
    frame_count = max(1, round(_BACKGROUND_FRACTION * len(indices)))
    quiet_frames = frames[indices[np.argsort(energy[indices])[:frame_count]]]
    centred_frames = quiet_frames - quiet_frames.mean(axis=1, keepdims=True)
    power = np.square(np.abs(np.fft.rfft(centred_frames * _BACKGROUND_WINDOW))).mean(axis=0)
    return tuple(np.round(10 * np.log10(np.add.reduceat(power, _EDGE_BINS[:-1]) + 1e-12), 2).tolist())


def _split_frames(samples: np.ndarray) -> np.ndarray:
    return samples[: len(samples) // _FRAME_SAMPLES * _FRAME_SAMPLES].reshape(-1, _FRAME_SAMPLES)
