"""Selects or averages channels, and detects those that are inverted or that hold different sounds."""

import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from asthma_tf.audio import Chunk
from asthma_tf.errors import UnusableAudio

# Two channels with a correlation below this would cancel when averaged.
INVERTED_POLARITY_CORRELATION = -0.4
# Two microphones in one room exceed one of these. Two speakers of one sentence seldom do.
_MIN_CORRELATION, _MIN_ENVELOPE_SIMILARITY = 0.55, 0.92
_MIN_RELATIVE_POWER = 0.01  # a quieter channel, such as an unused input, has little effect on the average
_FRAME_SAMPLES = 1024
_ARRAY_OPS = types.SimpleNamespace(**vars(np), rfft=np.fft.rfft, irfft=np.fft.irfft)

# Maps a channel count, which can change within a file, to a sign of 1 or -1 for each channel.
type ChannelSigns = dict[int, np.ndarray]


def downmix_to_mono(samples: np.ndarray, signs: np.ndarray | None) -> np.ndarray:
    """Converts [samples, channels] of any PCM dtype to float32 [samples], with full scale at 1."""
    channel_count = samples.shape[1]
    full_scale = 1.0 if samples.dtype.kind == "f" else 2.0 ** (8 * samples.dtype.itemsize - 1)
    if samples.dtype.kind == "u":
        samples = samples.astype(np.float32) - full_scale
    mono = samples[:, 0]
    if channel_count > 1:
        mono = mono.astype(np.float64)  # so that the mean of identical channels is exact
        for channel in range(1, channel_count):
            accumulate = np.subtract if signs is not None and signs[channel] < 0 else np.add
            accumulate(mono, samples[:, channel], out=mono)
        mono /= channel_count
    mono = mono.astype(np.float32)
    if full_scale == 1:
        mono += 0  # converts -0.0 to 0.0, because audio_id hashes the bytes
    else:
        mono *= 1 / full_scale
    return mono


class ChannelCovariance:
    """Accumulates the covariance of a recording's channels over its chunks."""

    def __init__(self) -> None:
        self._covariances: dict[int, np.ndarray] = {}

    def add_samples(self, samples: np.ndarray) -> None:
        channel_count = samples.shape[1]
        if channel_count > 1:
            channels = np.array(samples.T, np.float64, order="C")
            channels -= channels.mean(axis=1, keepdims=True)
            covariance = np.einsum("in,jn->ij", channels, channels)
            self._covariances[channel_count] = self._covariances.get(channel_count, 0) + covariance

    def get_signs(self) -> ChannelSigns:
        """Returns signs only for the channel counts that have an inverted channel."""
        return {len(signs): signs for signs in map(_infer_signs, self._covariances.values()) if -1 in signs}

    @property
    def may_hold_different_sounds(self) -> bool:
        return any(
            _find_uncorrelated_pairs(matrix, np.diag(matrix), np).any()
            for matrix in self._covariances.values()
        )


def select_channel(chunks: Iterable[Chunk], index: int) -> Iterator[Chunk]:
    for samples, rate_hz in chunks:
        if index >= samples.shape[1]:
            raise UnusableAudio("bad_channel")
        yield Chunk(samples[:, index : index + 1], rate_hz)


def validate_same_sound(chunks: Iterable[Chunk]) -> None:
    """Raises UnusableAudio if two channels hold different sounds, such as two speakers."""
    totals: dict[int, tuple[Any, Any]] = {}
    for samples, _ in chunks:
        channel_count = samples.shape[1]
        correlation, products = compute_channel_products(samples.astype(float), channel_count, _ARRAY_OPS)
        total_correlation, total_products = totals.get(channel_count, (0, 0))
        totals[channel_count] = total_correlation + correlation, total_products + products
    if any(has_different_sounds(*sums, _ARRAY_OPS) for sums in totals.values()):
        raise UnusableAudio("different_channels")


def compute_channel_products(samples: Any, channel_count: Any, ops: Any) -> tuple[Any, Any]:
    """Returns two sums over the frames of [samples, channels]. `ops` has NumPy's API, for arrays or tensors.

    They are the cross-correlation [channels, channels, lags] and the power products [channels, channels].
    """
    frame_count = ops.shape(samples)[0] // _FRAME_SAMPLES
    frames = ops.reshape(
        samples[: frame_count * _FRAME_SAMPLES], [frame_count, _FRAME_SAMPLES, channel_count]
    )
    frames = ops.einsum("nsc->cns", frames - ops.mean(frames, axis=1)[:, None])
    spectra, powers = ops.rfft(frames), ops.mean(frames * frames, axis=2)
    cross_spectra = ops.einsum("cnf,dnf->cdf", spectra, ops.conj(spectra))
    return ops.irfft(cross_spectra), ops.einsum("cn,dn->cd", powers, powers)


def has_different_sounds(cross_correlation: Any, power_products: Any, ops: Any) -> Any:
    """Returns whether two audible channels differ in their waveform at every lag, and in their envelope."""
    peaks, squares = ops.max(abs(cross_correlation), axis=2), ops.diagonal(power_products)
    is_unlike = power_products**2 < _MIN_ENVELOPE_SIMILARITY**2 * squares * squares[:, None]
    return ops.any(_find_uncorrelated_pairs(peaks, ops.diagonal(peaks), ops) & is_unlike)


def _find_uncorrelated_pairs(covariance: Any, powers: Any, ops: Any) -> Any:
    is_audible = powers > _MIN_RELATIVE_POWER * ops.max(powers)
    is_uncorrelated = covariance**2 < _MIN_CORRELATION**2 * powers * powers[:, None]
    return is_uncorrelated & is_audible & is_audible[:, None]


def _infer_signs(covariance: np.ndarray) -> np.ndarray:
    """Returns [channels] signs that align each channel with its most correlated preceding channel."""
    deviations = np.sqrt(np.diag(covariance)) + 1e-30
    correlation = covariance / np.outer(deviations, deviations)
    signs = np.ones(len(covariance))
    for channel in range(1, len(signs)):
        signed_correlations = correlation[channel, :channel] * signs[:channel]
        if signed_correlations[np.abs(signed_correlations).argmax()] < INVERTED_POLARITY_CORRELATION:
            signs[channel] = -1
    return signs
