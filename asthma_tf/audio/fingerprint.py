"""Audio fingerprints, and duplicate detection from them in near-linear time.

A fingerprint describes the spectrum around each energy peak. Frames are aligned to the peaks, so they are
invariant to a time shift. The bits are those of Haitsma and Kalker (ISMIR 2002): whether the difference
between two adjacent bands increases from one frame to the next.

The bits tolerate a change of speed of about 1%. For larger changes, a recording also has speed variants: the
fingerprints that its central peaks would have at other speeds.

Runs store fingerprints, so a change to `compute_fingerprint` requires a new format version of seen.json.
"""

import base64
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, ndimage

from asthma_tf.audio import SAMPLE_RATE_HZ

BITS_PER_PEAK = 128
# A fingerprint is a time-ordered array of this dtype, with about eight peaks per second.
PEAK_DTYPE = np.dtype([("milliseconds", "<i4"), ("bits", "<u8", BITS_PER_PEAK // 64)])

_RATE_HZ = 4000
_SAMPLES_PER_MS = _RATE_HZ // 1000
# Codecs remove the rumble and hum below this band. A 4 kHz recording has no content above it.
_LOW_HZ, _HIGH_HZ = 100, 1500
_BLOCK_SECONDS = 60  # bounds the memory use for a long recording
_SMOOTHING_WINDOW = np.hanning(41)  # in milliseconds: several periods of the lowest voice pitch
_PEAK_RADIUS_MS = 30
# A peak below this fraction of a neighbour's energy is background, which a codec discards.
_MIN_ENERGY_FRACTION, _NEIGHBOUR_RADIUS_MS = 10 ** (-35 / 10), 1000
_FRAME_COUNT, _FRAME_SAMPLES, _FRAME_HOP = 3, 1024, 320
_WINDOW = np.hanning(_FRAME_SAMPLES).astype(np.float32)
_BAND_COUNT = BITS_PER_PEAK // (_FRAME_COUNT - 1) + 1
_EDGES_HZ = np.geomspace(2 * _LOW_HZ, _HIGH_HZ + _LOW_HZ, _BAND_COUNT + 1) - _LOW_HZ
_EDGE_BINS = np.round(_EDGES_HZ / _RATE_HZ * _FRAME_SAMPLES).astype(int)

_VARIANT_SPEEDS = np.exp(0.02 * np.r_[-5:0, 1:6])  # from 0.9 to 1.1
_VARIANT_PEAK_COUNT = 16
_PEAK_CONTEXT_MS = 300  # covers the frames on each side of a peak

# Locality-sensitive hashing: each pass sorts the peaks by a random subset of their bits, and compares each
# with its next neighbours. More passes raise the probability that a degraded copy is next to its original.
_SORT_PASS_COUNT, _NEIGHBOUR_COUNT = 24, 2
# Unrelated peaks have a Hamming distance of 64 ± 6. A distance below _MATCH_DISTANCE is a match.
_CANDIDATE_DISTANCE, _MATCH_DISTANCE = 36, 48
_TIME_TOLERANCE_MS = 12
# The minimum sum of (_MATCH_DISTANCE - distance) over the matching peaks. Two exact matches reach it, and
# different speakers of the same sentence reach about half of it.
_MIN_TOTAL_MARGIN = 90
# Most of the overlap must match, and the match must be longer than an app's beep at the start or end.
_MIN_OVERLAP_FRACTION = 0.5
_MIN_SHORTER_CLIP_FRACTION, _SUFFICIENT_MATCH_COUNT = 0.3, 10


def compute_fingerprint(samples: np.ndarray) -> np.ndarray:
    """Returns PEAK_DTYPE [peaks] for float32 [samples] at 16 kHz."""
    block_samples = _BLOCK_SECONDS * SAMPLE_RATE_HZ
    blocks = []
    for start in range(0, len(samples), block_samples):
        filtered = _apply_band_pass(samples[start : start + block_samples])
        times_ms = _find_peak_times_ms(filtered)
        peaks = np.empty(len(times_ms), PEAK_DTYPE)
        peaks["milliseconds"] = times_ms + 1000 * start // SAMPLE_RATE_HZ
        peaks["bits"] = _compute_bits(
            np.add.reduceat(
                _compute_spectra(filtered, times_ms)[..., : _EDGE_BINS[-1]], _EDGE_BINS[:-1], axis=2
            )
        )
        blocks.append(peaks)
    return np.concatenate(blocks)


def compute_speed_variants(samples: np.ndarray, fingerprint: np.ndarray) -> np.ndarray:
    """Returns PEAK_DTYPE [speeds * peaks], from the spectra at the original speed in rescaled bands."""
    first_peak = max(len(fingerprint) - _VARIANT_PEAK_COUNT, 0) // 2
    times_ms = fingerprint["milliseconds"][first_peak : first_peak + _VARIANT_PEAK_COUNT]
    if not len(times_ms):
        return fingerprint
    start_ms, end_ms = max(times_ms[0] - _PEAK_CONTEXT_MS, 0), times_ms[-1] + _PEAK_CONTEXT_MS
    start, end = (time_ms * (SAMPLE_RATE_HZ // 1000) for time_ms in (start_ms, end_ms))
    excerpt = np.pad(
        samples[start:end], (0, max(end - max(len(samples), start), 0))
    )  # a peak may lie in the padding
    spectra = _compute_spectra(_apply_band_pass(excerpt), times_ms - start_ms)
    # Each edge is interpolated in the cumulative power. Bin n covers n - 0.5 to n + 0.5.
    edges = (_EDGE_BINS - 0.5) / _VARIANT_SPEEDS[:, None] + 0.5
    bins = edges.astype(int)
    cumulative = np.cumsum(spectra, axis=2, dtype=float)[..., bins - 1] + spectra[..., bins] * (edges - bins)
    band_powers = np.moveaxis(np.diff(cumulative).clip(0), 2, 0).reshape(-1, _FRAME_COUNT, _BAND_COUNT)
    variants = np.empty(len(band_powers), PEAK_DTYPE)
    variants["milliseconds"] = (times_ms / _VARIANT_SPEEDS[:, None]).round().ravel()
    variants["bits"] = _compute_bits(band_powers)
    return variants


def encode_fingerprint(fingerprint: np.ndarray) -> str:
    return base64.b64encode(fingerprint.tobytes()).decode()


def decode_fingerprint(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text, validate=True), PEAK_DTYPE)


def find_duplicates(
    fingerprints: Sequence[np.ndarray], group_ids: np.ndarray, speed_variants: Sequence[np.ndarray] = ()
) -> list[tuple[int, int]]:
    """Returns index pairs of recordings with common audio, as a spanning forest over their groups.

    `group_ids` has an integer for each recording. Recordings in the same group are not compared.
    `speed_variants` are those of the first recordings, or of all.
    """
    from scipy.cluster.hierarchy import DisjointSet  # slow to import, and not needed to read audio

    speed_count = len(_VARIANT_SPEEDS)
    sequences = [
        *fingerprints,
        *(row for peaks in speed_variants for row in peaks.reshape(speed_count, len(peaks) // speed_count)),
    ]
    recording_indices = np.r_[: len(fingerprints), np.repeat(np.arange(len(speed_variants)), speed_count)]
    peaks = np.concatenate([np.empty(0, PEAK_DTYPE), *sequences])
    sequence_indices = np.repeat(np.arange(len(sequences)), list(map(len, sequences)))
    sequence_groups, components = group_ids[recording_indices], DisjointSet(group_ids)
    original_peak_count, pairs = sum(map(len, fingerprints)), []
    for left_peak, right_peak in _find_candidate_pairs(peaks, sequence_groups[sequence_indices]):
        if left_peak >= original_peak_count:
            break  # the remaining pairs are of two variants
        left, right = sequence_indices[left_peak], sequence_indices[right_peak]
        if components.connected(sequence_groups[left], sequence_groups[right]):
            continue
        delay_ms = peaks["milliseconds"][right_peak] - peaks["milliseconds"][left_peak]
        if _is_duplicate(sequences[left], sequences[right], delay_ms):
            components.merge(sequence_groups[left], sequence_groups[right])
            pairs.append((int(recording_indices[left]), int(recording_indices[right])))
    return pairs


def _apply_band_pass(samples: np.ndarray) -> np.ndarray:
    """Returns the filtered samples at _RATE_HZ, padded with at least one frame of silence."""
    decimation = SAMPLE_RATE_HZ // _RATE_HZ
    size = fft.next_fast_len(len(samples) // decimation + _FRAME_SAMPLES, real=True)
    spectrum = fft.rfft(samples, size * decimation)[: size // 2 + 1]
    corners_hz = [_LOW_HZ / 2, 1.5 * _LOW_HZ, _HIGH_HZ, _HIGH_HZ + 2 * _LOW_HZ]
    spectrum *= np.interp(fft.rfftfreq(size, 1 / _RATE_HZ), corners_hz, [0, 1, 1, 0])
    return fft.irfft(spectrum, size)


def _find_peak_times_ms(samples: np.ndarray) -> np.ndarray:
    frames = samples[: len(samples) // _SAMPLES_PER_MS * _SAMPLES_PER_MS].reshape(-1, _SAMPLES_PER_MS)
    energy = np.convolve(np.einsum("ij,ij->i", frames, frames), _SMOOTHING_WINDOW, "same")
    is_local_max = energy == ndimage.maximum_filter1d(energy, 2 * _PEAK_RADIUS_MS + 1)
    neighbour_energy = ndimage.maximum_filter1d(energy, 2 * _NEIGHBOUR_RADIUS_MS + 1)
    threshold = _MIN_ENERGY_FRACTION * np.maximum(neighbour_energy, _MIN_ENERGY_FRACTION * energy.max())
    return np.flatnonzero(is_local_max & (energy > threshold))


def _compute_spectra(samples: np.ndarray, times_ms: np.ndarray) -> np.ndarray:
    """Returns the power [peaks, frames, bins]."""
    padded = np.pad(samples, (_FRAME_SAMPLES + (_FRAME_COUNT - 1) * _FRAME_HOP) // 2)
    starts = times_ms[:, None] * _SAMPLES_PER_MS + np.arange(_FRAME_COUNT) * _FRAME_HOP
    spectra = fft.rfft(sliding_window_view(padded, _FRAME_SAMPLES)[starts] * _WINDOW)
    return spectra.real**2 + spectra.imag**2


def _compute_bits(band_powers: np.ndarray) -> np.ndarray:
    """Converts [peaks, frames, bands] to uint64 [peaks, 2]."""
    band_differences = np.diff(np.log(band_powers + 1e-20), axis=2)
    is_increasing = np.diff(band_differences, axis=1) > 0
    return np.packbits(is_increasing.reshape(len(band_powers), BITS_PER_PEAK), axis=1).view("<u8")


def _find_candidate_pairs(peaks: np.ndarray, group_ids: np.ndarray) -> np.ndarray:
    """Returns sorted [pairs, 2] indices of similar peaks in different groups whose next peaks also match."""
    bits = np.ascontiguousarray(peaks["bits"])
    intervals_ms = np.diff(peaks["milliseconds"])
    key_bit_count = len(peaks).bit_length()  # as many keys as peaks, so that collisions are rare
    rng = np.random.default_rng(0)
    pairs = []
    for pass_index in range(_SORT_PASS_COUNT):
        mask = np.uint64(sum(1 << int(bit) for bit in rng.choice(64, key_bit_count, replace=False)))
        order = np.argsort(bits[:-1, pass_index % (BITS_PER_PEAK // 64)] & mask)
        sorted_bits = bits.take(order, axis=0)
        for offset in range(1, _NEIGHBOUR_COUNT + 1):
            distances = _compute_hamming_distance(sorted_bits[:-offset], sorted_bits[offset:])
            ranks = np.flatnonzero(distances <= _CANDIDATE_DISTANCE)
            left, right = order[ranks], order[ranks + offset]
            is_match = np.abs(intervals_ms[left] - intervals_ms[right]) <= _TIME_TOLERANCE_MS
            is_match &= _compute_hamming_distance(bits[left + 1], bits[right + 1]) < _MATCH_DISTANCE
            pairs.append(np.column_stack([left, right])[is_match & (group_ids[left] != group_ids[right])])
    return np.unique(np.sort(np.concatenate(pairs), axis=1), axis=0)


def _is_duplicate(left: np.ndarray, right: np.ndarray, delay_ms: int) -> bool:
    """Returns whether fingerprint `left`, delayed by `delay_ms`, matches fingerprint `right`."""
    left_times, right_times = left["milliseconds"] + delay_ms, right["milliseconds"]
    nearest_indices = np.searchsorted((right_times[:-1] + right_times[1:]) / 2, left_times)
    is_aligned = np.abs(right_times[nearest_indices] - left_times) <= _TIME_TOLERANCE_MS
    distances = _compute_hamming_distance(left["bits"], right["bits"][nearest_indices])[is_aligned]
    margins = _MATCH_DISTANCE - distances[distances < _MATCH_DISTANCE]

    start = max(left_times[0], right_times[0]) - _TIME_TOLERANCE_MS
    end = min(left_times[-1], right_times[-1]) + _TIME_TOLERANCE_MS
    overlap = min(np.count_nonzero((start <= times) & (times <= end)) for times in (left_times, right_times))
    min_match_count = min(_MIN_SHORTER_CLIP_FRACTION * min(len(left), len(right)), _SUFFICIENT_MATCH_COUNT)
    min_match_count = max(_MIN_OVERLAP_FRACTION * overlap, min_match_count)
    return bool(margins.sum() >= _MIN_TOTAL_MARGIN and len(margins) >= min_match_count)


def _compute_hamming_distance(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    bit_counts = np.bitwise_count(left ^ right)
    return bit_counts[:, 0].astype(np.int16) + bit_counts[:, 1]
