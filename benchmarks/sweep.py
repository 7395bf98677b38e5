"""Times `train` at full width on short and long clips, small and large batches, and each kind of variant.

Arguments select cases by name. The first step, which traces the graph, is excluded.
"""

import json
import math
import sys
import tempfile
from pathlib import Path

import numpy as np

from asthma_tf import console
from benchmarks.measurement import generate_noise_corpus, measure_command

ALL_MODALITIES = ("speech", "breath", "cough")
COMMON_FLAGS = {"weights": "random", "head": "probe", "crop_seconds": 30, "folds": 0, "centre": False}
# Seconds per clip, and flags.
CASES: dict[str, tuple[float, dict]] = {
    "vggish": (10, {"ssl": "rr"}),
    "1s-batch4": (1, {"ssl": "rr", "batch_size": 4}),
    "1s-batch64": (1, {"ssl": "rr", "batch_size": 64}),
    "10s-batch64": (10, {"ssl": "rr", "batch_size": 64}),
    "10min": (600, {"ssl": "rr"}),
    "three-modalities": (10, {"modality": ALL_MODALITIES}),
    "norm-multitask": (10, {"ssl": "norm", "aux": "multitask"}),
    "resnet": (10, {"encoder": "resnet"}),
    "yamnet": (10, {"encoder": "yamnet", "ssl": "rr"}),
    "yamnet-1s-batch4": (1, {"encoder": "yamnet", "batch_size": 4}),
    "yamnet-10min": (600, {"encoder": "yamnet"}),
}


def run_case(directory: Path, seconds: float, flags: dict) -> list[str]:
    batch_size, modalities = flags.get("batch_size", 8), flags.get("modality", ("speech",))
    patch_count = batch_size * len(modalities) * math.ceil(min(100 * seconds - 2, 3000) / 96)
    step_count = 2 + min(8, 250 // patch_count)
    manifest = generate_noise_corpus(
        directory / "corpus", 2 * step_count * batch_size, seconds, 16_000, modalities
    )
    paths = {"data": manifest, "run_dir": directory / "run", "cache_dir": directory}
    measurement = measure_command("benchmarks.instrumented", step_count, **COMMON_FLAGS | paths | flags)
    times = json.loads(measurement.output.splitlines()[-1])
    step_seconds = np.subtract(times["step_ends"], times["step_starts"])[1:].mean()
    throughput, wait_fraction = (
        patch_count / step_seconds,
        np.mean(times["input_wait_seconds"][1:]) / step_seconds,
    )
    return [f"{step_seconds:.2f}", f"{throughput:.0f}", f"{wait_fraction:.1%}", f"{measurement.peak_gb:.1f}"]


if __name__ == "__main__":
    rows = []
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as temporary_directory:
            rows.append([name, *run_case(Path(temporary_directory), *CASES[name])])
    headings = ["Case", "Seconds a step", "Patches a second", "Waiting for tf.data", "Peak GB"]
    print(console.format_table(headings, rows))
