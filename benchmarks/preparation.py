"""The time to load audio into the cache: python -m benchmarks.preparation [speed] [short]

speed  `prepare` against librosa, on 48 kHz WAV
short  SVD's short FLAC files, with a cold cache and a warm cache
"""

import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from asthma_tf import console
from asthma_tf.audio import Clip
from asthma_tf.audio.cache import AudioCache
from benchmarks.measurement import generate_noise_corpus, get_data_directory, measure_command

CLIP_COUNT, CLIP_SECONDS = 4000, 12


def time_prepare(manifest: Path) -> float:
    paths = {"out": manifest.parent / "prepared", "cache_dir": manifest.parent / "cache"}
    return measure_command("asthma_tf.prepare", data=manifest, **paths).seconds


def compare_with_librosa(directory: Path) -> None:
    startup_seconds = time_prepare(generate_noise_corpus(directory / "small", 24, 1, 48_000))
    manifest = generate_noise_corpus(directory / "large", CLIP_COUNT, CLIP_SECONDS, 48_000)
    prepare_seconds = time_prepare(manifest)
    # Flushing the cache to disk would otherwise slow the baseline.
    shutil.rmtree(manifest.parent / "cache")
    os.sync()
    baseline = measure_command("benchmarks.peers", "prepare", manifest.parent)
    rows = [
        [name, f"{seconds:.1f}", f"{baseline_seconds:.1f}", f"{baseline_seconds / seconds:.2f}x"]
        for name, seconds, baseline_seconds in [
            ("Whole command", prepare_seconds, baseline.seconds),
            ("After start-up", prepare_seconds - startup_seconds, float(baseline.output)),
        ]
    ]
    header = [f"{CLIP_COUNT} files of {CLIP_SECONDS} s", "prepare, s", "librosa, s", "Speedup"]
    print(console.format_table(header, rows))


def time_short_files(directory: Path) -> None:
    clips = [Clip(str(path)) for path in sorted((get_data_directory() / "svd").rglob("*.flac"))]
    rows = []
    for state in ("Empty", "Full"):
        start_time = time.perf_counter()
        AudioCache(directory).load_clips(clips)
        rows.append([state, f"{time.perf_counter() - start_time:.2f}"])
    print(console.format_table(["Cache", f"{len(clips)} files, s"], rows))


if __name__ == "__main__":
    benchmarks = {"speed": compare_with_librosa, "short": time_short_files}
    for name in sys.argv[1:] or benchmarks:
        with tempfile.TemporaryDirectory() as directory:
            benchmarks[name](Path(directory))
