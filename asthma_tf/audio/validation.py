"""The limits on audio that can be scored, and streaming validation of a recording against them.

`detect_violations` and `is_silent` also run in the export, so they use only operations that tensors support.
"""

import collections
import math
from typing import Any

import numpy as np
import xxhash

from asthma_tf.audio import Recording
from asthma_tf.errors import UnusableAudio

OK = "ok"
# The statuses that a graph can return. A LiteRT model returns an index into this tuple, so only append to it.
STATUSES = (
    OK,
    "empty",
    "bad_rate",
    "too_short",
    "too_long",
    "non_finite",
    "out_of_range",
    "silent",
    "missing",
    "unreadable",
    "bad_length",
    "unfamiliar",
)
MIN_SECONDS, MAX_SECONDS = 0.3, 30 * 60
MIN_RATE_HZ, MAX_RATE_HZ = 4_000, 192_000
# Lossy codecs overshoot 1 slightly. A much larger amplitude indicates unscaled integer samples.
MAX_AMPLITUDE = 16.0


# Silence detection uses the peak-to-peak amplitude of each 10 ms block.
BLOCKS_PER_SECOND = 100
# A signal is sustained near its peak for _SUSTAIN_BLOCKS. A click is not, although a lossy codec spreads it
# at low amplitude over _NEIGHBOUR_BLOCKS.
_SUSTAIN_BLOCKS, _NEIGHBOUR_BLOCKS = 4, 12
_MAX_PEAK_TO_SUSTAIN_RATIO = 8.0
# In quantisation steps. An amplitude below the first is quantisation noise, and above the second is signal.
_NOISE_STEPS, _SIGNAL_STEPS = 6.0, 48.0
# Caps the signal threshold, because at 8 bits _SIGNAL_STEPS is the amplitude of loud speech.
_MAX_SIGNAL_THRESHOLD = 0.1
# Between the two thresholds, a signal exceeds the mean amplitude by this ratio, and noise does not.
_MIN_SIGNAL_TO_MEAN_RATIO = 2.5
# Silent blocks added to that mean, so that an isolated low-level signal among zeros exceeds it.
_PRIOR_SILENT_BLOCKS = 20.0
_CLIPPING_PEAK_FRACTION = 0.9995
_MIN_CLIPPED_SAMPLES = 8  # an unclipped peak has fewer samples above _CLIPPING_PEAK_FRACTION


def detect_violations(length: Any, rate_hz: Any, peak: Any, non_finite: Any, silent: Any) -> dict[str, Any]:
    """Returns whether each status applies, in order of precedence. `length` is an integer sample count."""
    return {
        "empty": length == 0,
        "bad_rate": (rate_hz < MIN_RATE_HZ) | (rate_hz > MAX_RATE_HZ),
        "too_short": length < round(1000 * MIN_SECONDS) * rate_hz // 1000,
        "too_long": length > MAX_SECONDS * rate_hz,
        "non_finite": non_finite,
        "out_of_range": peak > MAX_AMPLITUDE,
        "silent": silent,
    }


def is_silent(amplitudes: Any, ops: Any) -> Any:
    """Returns whether [blocks] `amplitudes` are only noise and clicks. `ops` is NumPy or has its API."""
    step = _infer_quantisation_step(amplitudes, ops)
    threshold = ops.minimum(_SIGNAL_STEPS * step, _MAX_SIGNAL_THRESHOLD)
    nonzero_count = ops.sum(ops.sign(amplitudes))  # digital silence is padding rather than noise
    mean_amplitude = ops.sum(ops.minimum(amplitudes, threshold)) / (nonzero_count + _PRIOR_SILENT_BLOCKS)
    sustained = _compute_max_sustained_amplitude(amplitudes, ops)
    exceeds_mean = sustained >= _MIN_SIGNAL_TO_MEAN_RATIO * mean_amplitude
    return ~(((sustained >= _NOISE_STEPS * step) & exceeds_mean) | (sustained >= threshold))


class StreamValidator:
    """Measures a recording chunk by chunk, and raises UnusableAudio as soon as a violation is certain."""

    def __init__(self) -> None:
        self.rate_hz = 0  # of the first chunk
        self._lengths_by_rate = collections.Counter[int]()
        self._energy = 0.0
        self._peak, self._peak_count = 0.0, 0
        self._hash = xxhash.xxh3_128()
        self._amplitudes: list[np.ndarray] = []
        self._partial_block = np.zeros(0, np.float32)

    def add_samples(self, samples: np.ndarray, rate_hz: int) -> None:
        self.rate_hz = self.rate_hz or rate_hz
        self._lengths_by_rate[rate_hz] += len(samples)
        peak = float(np.maximum(samples.max(), -samples.min()))
        length = self._get_length(rate_hz)
        violations = detect_violations(length, rate_hz, peak, not math.isfinite(peak), False)
        _raise_first_violation(violations | {"too_short": False})  # more chunks may follow
        self._hash.update(samples.data)
        self._energy += float(np.einsum("i,i", samples, samples))
        self._count_peak_samples(samples, peak)
        self._add_block_amplitudes(samples, rate_hz // BLOCKS_PER_SECOND)

    def validate_recording(self) -> None:
        """Applies the checks that require the whole recording."""
        length = self._get_length(self.rate_hz)
        _raise_first_violation(detect_violations(length, self.rate_hz, 0.0, False, False))
        if is_silent(np.concatenate(self._amplitudes), np):
            raise UnusableAudio("silent")

    def build_recording(self, resampled: np.ndarray) -> Recording:
        """Returns the 16 kHz samples with the measurements, which are made before resampling."""
        length = self._lengths_by_rate.total()
        silent_block_count = np.count_nonzero(np.concatenate(self._amplitudes) == 0)
        return Recording(
            samples=resampled,
            audio_id=self._hash.hexdigest(),
            seconds=sum(count / rate_hz for rate_hz, count in self._lengths_by_rate.items()),
            sample_rate=self.rate_hz,
            level_db=10 * math.log10(self._energy / length),
            clipped_fraction=self._peak_count / length if self._peak_count >= _MIN_CLIPPED_SAMPLES else 0.0,
            digital_silence_seconds=silent_block_count / BLOCKS_PER_SECOND,
        )

    def _get_length(self, rate_hz: int) -> int:
        """Returns the sample count so far, converted to `rate_hz`."""
        lengths = self._lengths_by_rate.items()
        return sum(length if rate == rate_hz else length * rate_hz // rate for rate, length in lengths)

    def _count_peak_samples(self, samples: np.ndarray, peak: float) -> None:
        if peak * _CLIPPING_PEAK_FRACTION > self._peak:
            self._peak, self._peak_count = peak, 0
        if peak >= (limit := self._peak * _CLIPPING_PEAK_FRACTION):
            self._peak_count += int(np.count_nonzero(samples >= limit) + np.count_nonzero(samples <= -limit))

    def _add_block_amplitudes(self, samples: np.ndarray, block_size: int) -> None:
        if len(self._partial_block):
            samples = np.concatenate([self._partial_block, samples])
        blocks, self._partial_block = np.split(samples, [len(samples) // block_size * block_size])
        starts = np.arange(0, len(blocks), block_size)
        self._amplitudes.append(np.maximum.reduceat(blocks, starts) - np.minimum.reduceat(blocks, starts))


def _infer_quantisation_step(amplitudes: Any, ops: Any) -> Any:
    """Returns the step of the lowest bit depth, from 16 down to 8, that represents `amplitudes` exactly."""
    step = 2.0**-15
    for bit_depth in range(15, 7, -1):
        step_counts = amplitudes * 2.0 ** (bit_depth - 1)
        is_exact = ops.max(step_counts - ops.floor(step_counts)) == 0
        step = ops.where(is_exact, 2.0 ** (1 - bit_depth), step)
    return step


def _compute_max_sustained_amplitude(amplitudes: Any, ops: Any) -> Any:
    padding = _NEIGHBOUR_BLOCKS + 1
    padded = ops.pad(amplitudes, [[padding, padding]])
    sustained = peak = amplitudes
    for shift in range(1, _SUSTAIN_BLOCKS):
        sustained = ops.minimum(sustained, padded[padding + shift : shift - padding])
    for shift in range(-_NEIGHBOUR_BLOCKS, _NEIGHBOUR_BLOCKS + 1):
        peak = ops.maximum(peak, padded[padding + shift : shift - padding])
    return ops.max(ops.where(peak <= _MAX_PEAK_TO_SUSTAIN_RATIO * sustained, sustained, 0.0))


def _raise_first_violation(violations: dict[str, bool]) -> None:
    for status, is_violated in violations.items():
        if is_violated:
            raise UnusableAudio(status)
