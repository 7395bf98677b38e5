"""Times `train` end to end, from audio to report and export, against a baseline.

python -m benchmarks.whole_runs [frozen] [tuned] [speech] [workers] [scale]
"""

import json
import math
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

from asthma_tf import console
from asthma_tf.config.flags import format_arguments
from benchmarks.measurement import (
    Measurement,
    generate_noise_corpus,
    get_data_directory,
    get_yamnet_flags,
    measure_command,
)


def measure_training(directory: Path, run_name: str, **flags: object) -> Measurement:
    paths = {"run_dir": directory / run_name, "cache_dir": directory / "cache"}
    return measure_command("asthma_tf.train", **paths | get_yamnet_flags() | flags)


def get_svd_flags() -> dict:
    return {
        "data": get_data_directory() / "svd/manifest.csv",
        "target": "disorder",
        "folds": 5,
        "split_seed": 1,
    }


def time_opensmile(directory: Path, run_name: str) -> float:
    recordings_path = directory / run_name / "recordings.csv"
    return measure_command("benchmarks.smile", recordings_path, directory / "smile.csv").seconds


def format_row(title: str, measurement: Measurement, baseline_seconds: float) -> list[str]:
    times = [f"{measurement.seconds:.1f}", f"{baseline_seconds:.1f}"]
    return [title, *times, f"{baseline_seconds / measurement.seconds:.2f}x", f"{measurement.peak_gb:.1f}"]


def benchmark_frozen_encoder(directory: Path) -> list[list[str]]:
    rows = []
    for name, flags in [("SVD", get_svd_flags()), ("KAUH", {"data": get_data_directory() / "kauh"})]:
        cold_run = measure_training(directory, f"{name}-cold", freeze_encoder=True, **flags)
        warm_run = measure_training(directory, f"{name}-warm", freeze_encoder=True, **flags)
        baseline_seconds = time_opensmile(directory, f"{name}-cold")
        rows.append(format_row(f"{name}, frozen, empty cache", cold_run, baseline_seconds))
        rows.append(format_row(f"{name}, frozen, warm cache", warm_run, baseline_seconds))
    return rows


def benchmark_fine_tuning(directory: Path) -> list[list[str]]:
    measurement = measure_training(directory, "run", **get_svd_flags())
    return [format_row("SVD, fine-tuned", measurement, time_opensmile(directory, "run"))]


def benchmark_speech_encoders(directory: Path) -> list[list[str]]:
    rows, flags = [], get_svd_flags() | {"weights": None, "freeze_encoder": True}
    for encoder in ("whisper", "wav2vec2"):
        measurement = measure_training(directory, encoder, encoder=encoder, **flags)
        rows.append(format_row(f"SVD, frozen {encoder}", measurement, time_opensmile(directory, encoder)))
    return rows


def benchmark_workers(directory: Path) -> list[list[str]]:
    """Times frozen Whisper on SVD, with one core and one cache per worker. The baseline is one worker."""
    with socket.create_server(("127.0.0.1", 0)) as server0, socket.create_server(("127.0.0.1", 0)) as server1:
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in (server0, server1)]}

    def start_worker(run_name: str, core: int, **flags: object) -> subprocess.Popen:
        flags |= get_svd_flags() | {"encoder": "whisper", "freeze_encoder": True}
        flags |= {"run_dir": directory / run_name, "cache_dir": directory / f"{run_name}-cache{core}"}
        tf_config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": core}})
        arguments = format_arguments(flags)
        command = ["taskset", "-c", str(core), sys.executable, "-m", "asthma_tf.train", *arguments]
        return subprocess.Popen(command, env=os.environ | {"TF_CONFIG": tf_config}, stdout=subprocess.DEVNULL)

    seconds = {}
    for run_name, worker_count, distribute in [("single", 1, "off"), ("distributed", 2, "multi_worker")]:
        start_time = time.perf_counter()
        processes = [start_worker(run_name, core, distribute=distribute) for core in range(worker_count)]
        assert not any(process.wait() for process in processes)
        seconds[run_name] = time.perf_counter() - start_time
    single, distributed = (pd.read_csv(directory / name / "predictions.csv") for name in seconds)
    max_difference = (single["probability"] - distributed["probability"]).abs().max()
    title = f"Two workers, whose probabilities differ by {max_difference:.0e}"
    return [format_row(title, Measurement(seconds["distributed"], math.nan, ""), seconds["single"])]


def benchmark_corpus_size(directory: Path) -> list[list[str]]:
    rows = []
    for recording_count in (5000, 50_000):
        with tempfile.TemporaryDirectory(dir=directory) as case_directory:
            manifest = generate_noise_corpus(Path(case_directory, "corpus"), recording_count, 0.9, 16_000)
            measurement = measure_training(Path(case_directory), "run", data=manifest, freeze_encoder=True)
        title = f"{recording_count} recordings of 0.9 s, frozen"
        rows.append([title, f"{measurement.seconds:.1f}", "", "", f"{measurement.peak_gb:.1f}"])
    return rows


BENCHMARKS = {
    "frozen": benchmark_frozen_encoder,
    "tuned": benchmark_fine_tuning,
    "speech": benchmark_speech_encoders,
    "workers": benchmark_workers,
    "scale": benchmark_corpus_size,
}

if __name__ == "__main__":
    table = []
    for benchmark_name in sys.argv[1:] or BENCHMARKS:
        with tempfile.TemporaryDirectory() as temporary_directory:
            table += BENCHMARKS[benchmark_name](Path(temporary_directory))
    print(console.format_table(["Work", "Ours, s", "Peer, s", "Our speed", "Peak GB"], table))
