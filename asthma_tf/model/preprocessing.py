"""Pause and beep removal, equalisation and level normalisation, and the augmentations of training.

A pause is a low-power segment at either end, or a long interior one. A local peak within a pause, such as a
breath, is kept. A beep is a tone whose spectrum is constant, before the first other sound or after the last.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from asthma_tf.audio import SAMPLE_RATE_HZ
from asthma_tf.encoders.base import HOP_SAMPLES, WINDOW_SAMPLES
from asthma_tf.encoders.kernels import DEFAULT_KERNELS, Kernels

# Stored weights depend on the next four groups of constants, so a change requires a new format version.
_TARGET_RMS = 0.1
# At a lower recording gain, quantisation noise is higher relative to the signal. This floor masks most of
# it; a higher one would also mask quiet detail of speech.
_NOISE_FLOOR_RMS = _TARGET_RMS * 10 ** (-54 / 20)

PAUSE_BLOCK_SAMPLES = 160  # 10 ms, the unit of the _BLOCKS constants
_QUIET_DB = 20.0  # below the recording's reference power
_TRANSIENT_BLOCKS = 7  # a shorter sound does not set the reference power
_MAX_POWER_RATIO = 10.0  # by which transients and low frequencies can raise the reference power
_MARGIN_BLOCKS = 2  # kept on each side of a sound
_MIN_GAP_BLOCKS = 41  # a shorter gap between two sounds is kept
# A breath is prominent within the surrounding second, and has a peak, which a burst of steady noise lacks.
_BREATH_BLOCKS, _BREATH_PROMINENCE_DB = 101, 8.0
_PEAK_BLOCKS, _PEAK_PROMINENCE_DB = 45, 4.0
_MIN_BREATH_DB = -38.0  # relative to the reference power

_BEEP_SEARCH_BLOCKS = 200  # at each end
_MIN_BEEP_HZ, _MIN_BEEP_BAND_FRACTION = 340, 0.97  # a sustained vowel has more of its power below this
# The cosine distance between magnitude spectra 30 ms apart. Breath noise and drift put a wheeze above it.
_BEEP_LAG_BLOCKS, _MAX_BEEP_DISTANCE = 3, 0.003
_FADE_BLOCKS, _MAX_FADE_DISTANCE = 5, 0.05  # between consecutive spectra
# A tone that drifts by more within 30 ms is a wheeze, also where its frequency is briefly constant.
_MAX_BEEP_DRIFT_HZ, _MAX_DRIFT_DISTANCE = 3.0, 0.15
_MIN_DRIFT_BLOCKS, _WHEEZE_BLOCKS = 3, 31
_MIN_REMAINING_BLOCKS = 20

_BAND_COUNT = 14  # few enough to preserve a voice's harmonics and a wheeze
_BAND_CENTRES_HZ = np.geomspace(90, 7000, _BAND_COUNT)
_MAX_CUT_DB, _MAX_BOOST_DB = 25.0, 12.0
_SPECTRUM_FLOOR_RMS = 10 ** (-45 / 20)  # white noise added to the measured spectrum, to mask quantisation
_FRAME_SAMPLES = 512
_FILTER_RADIUS = 256  # in samples
_FILTER_BLOCK_SAMPLES = 128

_TIME_MASK_COUNT, _MAX_TIME_MASK_FRAMES = 2, 24
_MAX_FREQUENCY_MASK_BANDS = 16
_JITTER_STDDEV = 1e-6


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    normalise_level: bool
    drop_pauses: bool = False
    reference_spectrum: tuple[float, ...] = ()  # the equalisation target; empty to disable equalisation
    drop_beeps: bool = False  # applies with `drop_pauses`

    @property
    def noise_floor(self) -> float:
        return _NOISE_FLOOR_RMS if self.normalise_level else 0.0

    def apply(self, waveform: tf.Tensor, kernels: Kernels = DEFAULT_KERNELS) -> tf.Tensor:
        if self.drop_pauses:
            waveform = remove_pauses(waveform, self.drop_beeps, kernels)
        if self.reference_spectrum:
            waveform = equalise_spectrum(waveform, self.reference_spectrum, kernels)
        if self.normalise_level:
            waveform -= tf.reduce_mean(waveform)
            waveform *= _TARGET_RMS * tf.math.rsqrt(_compute_power(waveform))
        return waveform


def remove_pauses(
    waveform: tf.Tensor, drop_beeps: bool = False, kernels: Kernels = DEFAULT_KERNELS
) -> tf.Tensor:
    indices = find_active_blocks(waveform, drop_beeps, kernels)
    return tf.reshape(tf.gather(_split_into_blocks(waveform), indices), [-1])


def find_active_blocks(
    waveform: tf.Tensor, drop_beeps: bool = False, kernels: Kernels = DEFAULT_KERNELS
) -> tf.Tensor:
    """Returns the indices of the blocks outside pauses, for [samples] at 16 kHz. It is never empty."""
    blocks, start = _split_into_blocks(waveform), 0
    if drop_beeps:
        start, stop = _find_bounds_without_beeps(blocks, kernels)
        blocks = blocks[start:stop]
    blocks /= tf.reduce_max(tf.abs(blocks)) + 1e-30
    means = tf.reduce_mean(blocks, axis=1)
    power = tf.reduce_mean(tf.square(blocks - means[:, None]), axis=1) + 1e-12
    decibels = tf.math.log(power / _compute_reference_power(power, means)) * (10 / math.log(10))
    is_active = tf.cast((decibels > -_QUIET_DB) | _is_breath(decibels), tf.float32)

    # Zero padding prevents the morphological closing from filling a gap at either end.
    padded = tf.pad(_compute_sliding_max(is_active, 2 * _MARGIN_BLOCKS + 1), [[_MIN_GAP_BLOCKS] * 2])
    closed = _compute_sliding_min(_compute_sliding_max(padded, _MIN_GAP_BLOCKS), _MIN_GAP_BLOCKS)
    return tf.where(closed[_MIN_GAP_BLOCKS:-_MIN_GAP_BLOCKS] > 0)[:, 0] + tf.cast(start, tf.int64)


def equalise_spectrum(
    waveform: tf.Tensor, reference: Sequence[float], kernels: Kernels = DEFAULT_KERNELS
) -> tf.Tensor:
    """Filters [samples] so that `compute_band_spectrum` approximates `reference`, at unchanged power."""
    waveform -= tf.reduce_mean(waveform)
    spectrum_db, filterbank = compute_band_spectrum(waveform, kernels), _get_filterbank()
    # An empty band contains only resampling artefacts, so a boost is limited to the excess over the floor.
    floor_db = 10 * np.log10(_SPECTRUM_FLOOR_RMS**2 * filterbank.mean(axis=0))
    max_boost_db = tf.clip_by_value(spectrum_db - floor_db, 0, _MAX_BOOST_DB)
    difference_db = tf.constant(list(reference), tf.float32) - spectrum_db
    band_gains_db = tf.maximum(tf.minimum(difference_db, max_boost_db), -_MAX_CUT_DB)
    gains = tf.exp(tf.matmul(band_gains_db[None], filterbank.T) * (math.log(10) / 20))
    filtered = _apply_symmetric_filter(waveform, tf.matmul(gains, _get_filter_design_matrix())[0])
    return filtered * tf.sqrt(_compute_power(waveform) / _compute_power(filtered))


def compute_band_spectrum(waveform: tf.Tensor, kernels: Kernels = DEFAULT_KERNELS) -> tf.Tensor:
    """Returns each band's fraction of the total power, in decibels."""
    waveform -= tf.reduce_mean(waveform)
    padded = tf.pad(waveform * tf.math.rsqrt(_compute_power(waveform)), [[_FRAME_SAMPLES // 2] * 2])
    spectrogram = dataclasses.replace(kernels, noise_floor=_SPECTRUM_FLOOR_RMS).compute_spectrogram(
        padded, _FRAME_SAMPLES, _FRAME_SAMPLES // 2, _FRAME_SAMPLES, lambda power: power @ _get_filterbank()
    )
    band_powers = tf.reduce_sum(spectrogram, axis=0)
    return tf.math.log(band_powers / tf.reduce_sum(band_powers)) * (10 / math.log(10))


def crop_randomly(waveform: tf.Tensor, seconds: float, seed: tf.Tensor) -> tf.Tensor:
    """Returns a segment of whole log-mel frames that starts at a uniformly random frame."""
    length = (round(seconds * SAMPLE_RATE_HZ / HOP_SAMPLES) - 1) * HOP_SAMPLES + WINDOW_SAMPLES
    max_start_frame = tf.maximum(tf.size(waveform) - length, 0) // HOP_SAMPLES
    start = HOP_SAMPLES * tf.random.stateless_uniform([], seed, 0, max_start_frame + 1, tf.int32)
    return waveform[start : start + length]


def apply_spec_augment(log_mel: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Masks [frames, bands] with the recording's mean, since 0 is a high level in this log-mel."""
    time_seed, band_seed, jitter_seed = tf.unstack(tf.random.split(seed, 3))
    shape = tf.shape(log_mel)
    time_mask = _sample_mask(shape[0], _TIME_MASK_COUNT, _MAX_TIME_MASK_FRAMES, time_seed)
    band_mask = _sample_mask(shape[1], 1, _MAX_FREQUENCY_MASK_BANDS, band_seed)
    masked = tf.where(time_mask[:, None] | band_mask[None, :], tf.reduce_mean(log_mel), log_mel)
    return masked + tf.random.stateless_normal(shape, jitter_seed, stddev=_JITTER_STDDEV)


def _split_into_blocks(waveform: tf.Tensor) -> tf.Tensor:
    block_count = tf.size(waveform) // PAUSE_BLOCK_SAMPLES
    return tf.reshape(waveform[: block_count * PAUSE_BLOCK_SAMPLES], [block_count, PAUSE_BLOCK_SAMPLES])


def _find_bounds_without_beeps(blocks: tf.Tensor, kernels: Kernels) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the index of the first block after any leading beep, and that of any trailing beep."""
    blocks /= tf.reduce_max(tf.abs(blocks)) + 1e-30
    blocks -= tf.reduce_mean(blocks)
    count = tf.shape(blocks)[0]
    indices = tf.range(count)
    is_searched = (indices < _BEEP_SEARCH_BLOCKS) | (indices >= count - _BEEP_SEARCH_BLOCKS)
    masks = _detect_beep_blocks(tf.gather(blocks, tf.where(is_searched)[:, 0]), kernels)
    searched_indices = tf.where(indices < _BEEP_SEARCH_BLOCKS, indices, indices - count + tf.shape(masks)[1])
    is_beep, is_near_beep = tf.unstack(tf.gather(masks, tf.maximum(searched_indices, 0), axis=1) > 0, 2)

    power = tf.where(is_near_beep & is_searched, 0.0, tf.reduce_mean(tf.square(blocks), axis=1))
    is_sound = power > tf.reduce_max(power) * 10 ** (-_QUIET_DB / 10)
    first, last = (
        tf.reduce_min(tf.where(is_sound, indices, count)),
        tf.reduce_max(tf.where(is_sound, indices, -1)),
    )
    start = tf.reduce_max(tf.where(is_beep & is_searched & (indices < first), indices + 1, 0))
    stop = tf.reduce_min(tf.where(is_beep & is_searched & (indices > last), indices, count))
    is_long_enough = stop - start >= _MIN_REMAINING_BLOCKS
    return tf.where(is_long_enough, start, 0), tf.where(is_long_enough, stop, count)


def _detect_beep_blocks(blocks: tf.Tensor, kernels: Kernels) -> tf.Tensor:
    """Returns float [2, blocks]: masks of the blocks that overlap a beep, and of those near one."""
    # Frame n covers the blocks n and n + 1.
    waveform = tf.reshape(tf.pad(blocks, [[0, _BEEP_LAG_BLOCKS + 1], [0, 0]]), [-1])
    power = dataclasses.replace(kernels, noise_floor=0.0).compute_spectrogram(
        waveform, 2 * PAUSE_BLOCK_SAMPLES, PAUSE_BLOCK_SAMPLES, _FRAME_SAMPLES, lambda power: power
    )
    fractions = power / (tf.reduce_sum(power, axis=1, keepdims=True) + 1e-9)
    min_bin = round(_MIN_BEEP_HZ / SAMPLE_RATE_HZ * _FRAME_SAMPLES)
    is_high = tf.reduce_sum(fractions[:-_BEEP_LAG_BLOCKS, min_bin:], axis=1) > _MIN_BEEP_BAND_FRACTION
    magnitudes = tf.sqrt(fractions)

    weights = tf.square(fractions)
    bin_hz = np.fft.rfftfreq(_FRAME_SAMPLES, 1 / SAMPLE_RATE_HZ).astype(np.float32)
    peak_hz = tf.reduce_sum(weights * bin_hz, axis=1) / (tf.reduce_sum(weights, axis=1) + 1e-12)

    def find_similar_frames(lag: int, max_distance: float) -> tf.Tensor:
        similarity = tf.reduce_sum(
            magnitudes[:-_BEEP_LAG_BLOCKS] * magnitudes[lag:][: tf.size(is_high)], axis=1
        )
        return is_high & (similarity > 1 - max_distance)

    def convert_to_blocks(is_similar: tf.Tensor, lag: int) -> tf.Tensor:
        """Returns a mask of the blocks in each pair of similar frames, and of one more on each side."""
        shift = (lag + 1) // 2
        return _compute_sliding_max(tf.pad(tf.cast(is_similar, tf.float32), [[shift, 0]])[:-shift], lag + 4)

    drift_hz = tf.abs(peak_hz[_BEEP_LAG_BLOCKS:] - peak_hz[:-_BEEP_LAG_BLOCKS])
    is_drifting = find_similar_frames(_BEEP_LAG_BLOCKS, _MAX_DRIFT_DISTANCE) & (drift_hz > _MAX_BEEP_DRIFT_HZ)
    is_steady = convert_to_blocks(find_similar_frames(_BEEP_LAG_BLOCKS, _MAX_BEEP_DISTANCE), _BEEP_LAG_BLOCKS)
    is_near_beep = _compute_sliding_max(is_steady, 2 * _FADE_BLOCKS + 1)
    is_fading = is_near_beep * convert_to_blocks(find_similar_frames(1, _MAX_FADE_DISTANCE), 1)
    is_wheeze = _compute_sliding_max(
        _compute_sliding_min(tf.cast(is_drifting, tf.float32), _MIN_DRIFT_BLOCKS), _WHEEZE_BLOCKS
    )
    return tf.stack([tf.maximum(is_steady, is_fading), is_near_beep]) * (1 - is_wheeze)


def _is_breath(decibels: tf.Tensor) -> tf.Tensor:
    envelope = _compute_sliding_max(decibels, _TRANSIENT_BLOCKS)  # removes short dropouts
    envelope = _compute_sliding_min(envelope, 2 * _TRANSIENT_BLOCKS + 1)  # removes clicks

    def compute_prominence(width: int) -> tf.Tensor:
        """Returns the top-hat transform: the height of the peaks that are narrower than `width`."""
        return envelope - _compute_sliding_max(_compute_sliding_min(envelope, width), width)

    is_near_peak = _compute_sliding_max(compute_prominence(_PEAK_BLOCKS), _PEAK_BLOCKS) > _PEAK_PROMINENCE_DB
    is_prominent = compute_prominence(_BREATH_BLOCKS) > _BREATH_PROMINENCE_DB
    return is_near_peak & is_prominent & (envelope > _MIN_BREATH_DB)


def _compute_reference_power(power: tf.Tensor, means: tf.Tensor) -> tf.Tensor:
    """Returns the power of the active blocks. Pauses do not change it, and a transient only by its energy."""
    sliding_min = _compute_sliding_min(power, _TRANSIENT_BLOCKS)
    sustained_power = tf.reduce_sum(tf.square(sliding_min)) / tf.reduce_sum(sliding_min)
    is_loud = tf.cast(power > sustained_power * 10 ** (-_QUIET_DB / 10), tf.float32)
    weights = is_loud / tf.reduce_sum(is_loud)
    # Most of a chest sound is too low in frequency to vary within a block, and appears in the block means.
    low_frequency_power = tf.square(means - tf.reduce_sum(weights * means))
    mean_power = tf.reduce_sum(weights * (power + low_frequency_power))
    return tf.maximum(sustained_power, tf.minimum(mean_power, _MAX_POWER_RATIO * sustained_power))


def _compute_sliding_max(values: tf.Tensor, width: int) -> tf.Tensor:
    """Returns the maximum over a centred window of `width` values."""
    # On a CPU, a pooling op would compile a kernel for each new length.
    indices = tf.range(tf.size(values))[:, None] + tf.range(-(width // 2), width // 2 + 1)
    return tf.reduce_max(tf.gather(values, tf.clip_by_value(indices, 0, tf.size(values) - 1)), axis=1)


def _compute_sliding_min(values: tf.Tensor, width: int) -> tf.Tensor:
    return -_compute_sliding_max(-values, width)


def _compute_power(waveform: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(tf.square(waveform)) + 1e-16


def _apply_symmetric_filter(waveform: tf.Tensor, taps: tf.Tensor) -> tf.Tensor:
    """Convolves by blockwise matrix products. `taps` is one side of the filter, and its last value is 0.

    LiteRT has no FFT of arbitrary length, and on a CPU a convolution op compiles a kernel for each length.
    """
    sample_count = tf.size(waveform)
    padded = tf.pad(waveform, [[_FILTER_RADIUS, _FILTER_RADIUS + -sample_count % _FILTER_BLOCK_SAMPLES]])
    blocks = tf.reshape(padded, [-1, _FILTER_BLOCK_SAMPLES])
    block_count = (sample_count + _FILTER_BLOCK_SAMPLES - 1) // _FILTER_BLOCK_SAMPLES
    positions = np.arange(_FILTER_BLOCK_SAMPLES, dtype=np.int32)
    filtered = 0.0
    for index, offset in enumerate(range(-_FILTER_RADIUS, _FILTER_RADIUS + 1, _FILTER_BLOCK_SAMPLES)):
        tap_indices = np.minimum(np.abs(offset + positions[:, None] - positions), _FILTER_RADIUS)
        filtered += tf.matmul(blocks[index : index + block_count], tf.gather(taps, tap_indices))
    return tf.reshape(filtered, [-1])[:sample_count]


@functools.cache
def _get_filterbank() -> np.ndarray:
    """Returns [frequencies, bands]: triangular filters over log frequency, which sum to 1 everywhere."""
    hz = np.maximum(np.fft.rfftfreq(_FRAME_SAMPLES, 1 / SAMPLE_RATE_HZ), 1)
    filters = [np.interp(np.log(hz), np.log(_BAND_CENTRES_HZ), one_hot) for one_hot in np.eye(_BAND_COUNT)]
    return np.column_stack(filters).astype(np.float32)


@functools.cache
def _get_filter_design_matrix() -> np.ndarray:
    """Returns [frequencies, taps], which maps gains to one side of a filter: inverse FFT and Hann window."""
    taps = np.fft.irfft(np.eye(_FRAME_SAMPLES // 2 + 1))[:, : _FILTER_RADIUS + 1]
    return (taps * np.hanning(2 * _FILTER_RADIUS + 1)[_FILTER_RADIUS:]).astype(np.float32)


def _sample_mask(size: tf.Tensor, interval_count: int, max_width: int, seed: tf.Tensor) -> tf.Tensor:
    """Returns bool [size], true inside `interval_count` intervals of random width and position."""
    width_fractions, start_fractions = tf.unstack(tf.random.stateless_uniform([2, interval_count, 1], seed))
    length = tf.cast(size, tf.float32)
    widths = tf.floor(width_fractions * (tf.minimum(float(max_width), length) + 1))
    starts = tf.floor(start_fractions * (length - widths + 1))
    positions = tf.range(length)
    return tf.reduce_any((positions >= starts) & (positions < starts + widths), axis=0)
