"""A polyphase Kaiser-windowed sinc resampler to 16 kHz, as matrix products of built-in TensorFlow ops.

The rate is a tensor, so the export resamples exactly as training and `predict` do.
"""

import math
from typing import NamedTuple

import tensorflow as tf

from asthma_tf.audio import SAMPLE_RATE_HZ

# 90 dB attenuation within 500 Hz of the cutoff: flat up to the top mel band, with no aliasing below it.
_ZERO_CROSSINGS = 48
_KAISER_BETA = 9.0
# Upsampling lowers the cutoff, so that no spectral image appears above the source's Nyquist frequency.
_UPSAMPLING_ROLLOFF = 0.94
# Exact for every standard rate (11,025 Hz needs 640). Any other rate is approximated within 0.1%.
_MAX_PHASES = 2560


class Filter(NamedTuple):
    taps: tf.Tensor  # [hop + 2 * radius, outputs per hop]
    hop: tf.Tensor  # input samples per block of outputs
    radius: tf.Tensor  # input samples required on either side of a block


def design_filter(rate_hz: tf.Tensor) -> Filter:
    ratio = tf.cast(rate_hz, tf.float64) / SAMPLE_RATE_HZ
    cutoff = tf.where(ratio >= 1, 1 / ratio, _UPSAMPLING_ROLLOFF)
    radius = tf.math.ceil(_ZERO_CROSSINGS / cutoff)

    # Selects the smallest block that spans an integer number of input samples, and at least `radius`.
    phase_counts = tf.range(1, _MAX_PHASES + 1, dtype=tf.float64)
    hops = tf.round(phase_counts * ratio)
    ratio_errors = tf.round(tf.abs(hops / phase_counts - ratio) * 1e12)
    is_feasible = (hops >= radius) & (hops * phase_counts <= 2e6)
    best_index = tf.argmin(tf.where(is_feasible, ratio_errors * _MAX_PHASES + phase_counts, math.inf))
    hop, phase_count = hops[best_index], phase_counts[best_index]

    input_offsets = tf.range(-radius, hop + radius)[:, None]
    crossings = tf.cast((input_offsets - tf.range(phase_count) * hop / phase_count) * cutoff, tf.float32)
    taper = 1 - tf.square(crossings / _ZERO_CROSSINGS)
    window = tf.math.bessel_i0(_KAISER_BETA * tf.sqrt(tf.nn.relu(taper))) / tf.math.bessel_i0(_KAISER_BETA)
    angle = math.pi * tf.where(crossings == 0, 1e-10, crossings)
    taps = tf.where(taper > 0, window * tf.sin(angle) / angle, 0.0) * tf.cast(cutoff, tf.float32)
    return Filter(taps, tf.cast(hop, tf.int32), tf.cast(radius, tf.int32))


def apply_filter(waveform: tf.Tensor, polyphase_filter: Filter) -> tf.Tensor:
    """Resamples [samples] to 16 kHz, with zero padding at both ends."""
    taps, hop, radius = polyphase_filter
    length = tf.size(waveform)
    block_count = (length + hop - 1) // hop
    rows = tf.reshape(tf.pad(waveform, [[radius, (block_count + 2) * hop - length - radius]]), [-1, hop])
    # A block's inputs span up to three rows. Multiplying row by row avoids copying the overlaps.
    kernels = [taps[row * hop : (row + 1) * hop] for row in range(3)]
    products = [
        tf.matmul(rows[row : row + block_count, : tf.shape(kernel)[0]], kernel)
        for row, kernel in enumerate(kernels)
    ]
    output_length = tf.cast(length, tf.int64) * tf.shape(taps, tf.int64)[1] // tf.cast(hop, tf.int64)
    return tf.reshape(tf.add_n(products), [-1])[:output_length]


def resample_waveform(waveform: tf.Tensor, rate_hz: tf.Tensor) -> tf.Tensor:
    is_target_rate = rate_hz == SAMPLE_RATE_HZ
    return tf.cond(is_target_rate, lambda: waveform, lambda: apply_filter(waveform, design_filter(rate_hz)))
