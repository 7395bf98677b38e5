"""Size, single-core latency and memory of LiteRT models: python -m benchmarks.phone MODEL.tflite ..."""

import statistics
import sys
import timeit
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from asthma_tf import console
from asthma_tf.audio import SAMPLE_RATE_HZ
from benchmarks.measurement import measure_command


def measure_latency(model_path: str, audio_seconds: int, call_count: int) -> float:
    """Returns the median seconds per call on noise. The encoder's cost does not depend on the status."""
    runner = Interpreter(model_path, num_threads=1).get_signature_runner("serving_default")
    noise = 0.1 * np.random.default_rng(0).standard_normal(audio_seconds * SAMPLE_RATE_HZ, np.float32)
    request = dict.fromkeys(runner.get_input_details(), noise)
    return statistics.median(timeit.repeat(lambda: runner(**request), number=1, repeat=call_count))


def benchmark_model(model_path: str) -> list[str]:
    results = [
        measure_command("benchmarks.phone", "--one", model_path, audio_seconds, call_count)
        for audio_seconds, call_count in [(10, 11), (60, 1), (300, 1)]
    ]
    file_mb, latency_ms = Path(model_path).stat().st_size / 1e6, 1000 * float(results[0].output)
    memory_cells = [f"{1000 * result.peak_gb:.0f} MB" for result in results]
    return [model_path, f"{file_mb:.1f} MB", f"{latency_ms:.0f} ms", *memory_cells]


if __name__ == "__main__":
    if len(sys.argv) == 1:
        sys.exit(__doc__)
    if sys.argv[1] == "--one":
        print(measure_latency(sys.argv[2], int(sys.argv[3]), int(sys.argv[4])))
    else:
        header = ["Model", "File", "10 s takes", "Memory for 10 s", "1 minute", "5 minutes"]
        print(console.format_table(header, map(benchmark_model, sys.argv[1:])))
