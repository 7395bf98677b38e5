"""Recall, false positives and running time of duplicate detection on degraded copies.

python -m benchmarks.duplicate_detection
"""

import contextlib
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from scipy import signal

from asthma_tf import console
from asthma_tf.audio import Clip
from asthma_tf.audio.decoding import load_file
from asthma_tf.audio.fingerprint import (
    PEAK_DTYPE,
    compute_fingerprint,
    compute_speed_variants,
    find_duplicates,
)
from asthma_tf.errors import UnusableAudio
from benchmarks.measurement import get_data_directory

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import encode_audio  # noqa: E402

COPY_COUNT = 60
CORPUS_GLOBS = {
    "SVD": "svd/audio/*.flac",
    "Counting": "coswara/Extracted_data/*/*/counting-normal.wav",
    "Cough": "coughs/audio/*.ogg",
    "Breath": "coswara/Extracted_data/*/*/breathing-deep.wav",
    "Chest": "kauh/D*.wav",
}
# Each transforms 16 kHz samples, which `encode_audio` then writes with these keyword arguments.
DEGRADATIONS: dict[str, tuple[Callable, dict]] = {
    "Less its first 10 ms": (lambda samples: samples[160:], {}),
    "Its middle half": (lambda samples: samples[len(samples) // 4 : -len(samples) // 4], {}),
    "At 8 kHz and 20 dB quieter": (lambda samples: signal.resample_poly(samples, 1, 2) / 10, {"rate": 8000}),
    "10% slower": (lambda samples: signal.resample_poly(samples, 10, 9), {}),
    "5% faster": (lambda samples: signal.resample_poly(samples, 20, 21), {}),
    "10% faster": (lambda samples: signal.resample_poly(samples, 10, 11), {}),
    "MP3 at 32 kbit/s": (np.copy, {"container": "mp3", "codec": "libmp3lame", "bit_rate": 32_000}),
    "AAC at 24 kbit/s": (np.copy, {"container": "mp4", "codec": "aac", "bit_rate": 24_000}),
    "Opus at 16 kbit/s": (np.copy, {"container": "ogg", "codec": "libopus", "bit_rate": 16_000}),
}


def load_valid_waveforms(paths: Iterable[Path]) -> Iterator[np.ndarray]:
    for path in paths:
        with contextlib.suppress(UnusableAudio):
            yield load_file(Clip(str(path))).samples


def compute_fingerprints(waveforms: Sequence[np.ndarray]) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Returns the fingerprints and the speed variants."""
    fingerprints = list(map(compute_fingerprint, waveforms))
    return fingerprints, list(map(compute_speed_variants, waveforms, fingerprints, strict=True))


def count_duplicates(pattern: str, copy_path: Path) -> dict[str, str]:
    waveforms = list(load_valid_waveforms(sorted(get_data_directory().glob(pattern))))
    originals, variants = compute_fingerprints(waveforms)
    link_count = len(find_duplicates(originals, np.arange(len(originals)), variants))
    counts = {"Links among the originals": f"{link_count} in {len(originals)}"}
    for name, (transform, options) in DEGRADATIONS.items():
        paths = (encode_audio(copy_path, transform(samples), **options) for samples in waveforms[:COPY_COUNT])
        copies, copy_variants = compute_fingerprints(list(load_valid_waveforms(paths)))
        # The originals form one group, so that only pairs with a copy are counted.
        group_ids = np.r_[np.zeros(len(originals), int), 1 + np.arange(len(copies))]
        pairs = find_duplicates(originals + copies, group_ids, variants + copy_variants)
        counts[name] = f"{len(pairs)} of {len(copies)}"
    return counts


def time_detection(recording_count: int) -> float:
    """Returns the seconds taken for random fingerprints, each with the peak count of 10 s of speech."""
    rng = np.random.default_rng(0)
    peaks = np.empty((recording_count, 80 + 160), PEAK_DTYPE)  # the fingerprint and the speed variants
    peaks["milliseconds"] = rng.integers(30, 220, peaks.shape).cumsum(axis=1)
    peaks["bits"] = rng.integers(2**64, size=(*peaks.shape, 2), dtype=np.uint64)
    start_time = time.perf_counter()
    find_duplicates(list(peaks[:, :80]), np.arange(recording_count), list(peaks[:, 80:]))
    return time.perf_counter() - start_time


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        columns = [count_duplicates(pattern, Path(directory, "copy")) for pattern in CORPUS_GLOBS.values()]
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    print(console.format_table(["", *CORPUS_GLOBS], rows))
    for recording_count in (5_000, 50_000):
        print(f"{recording_count:,} recordings: {time_detection(recording_count):.1f} s")
