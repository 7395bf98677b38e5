"""Latency, throughput and memory on 10 s clips at 44.1 kHz, for `predict` and each signature."""

import json
import statistics
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import asthma_tf
from asthma_tf import console, runtime
from benchmarks.measurement import generate_noise_corpus, measure_command

CLIP_COUNT, BASELINE_CLIP_COUNT, SIGNATURE_CLIP_COUNT, BATCH_SIZE, RATE_HZ = 1000, 200, 96, 8, 44_100


def measure_latency(function: Callable) -> float:
    """Returns the median seconds of ten calls, after two warm-up calls."""
    return statistics.median(timeit.repeat(function, "gc.enable()", number=1, repeat=12)[2:])


def time_interface(export_directory: Path, clip_directory: Path, interface: str) -> dict[str, float]:
    paths = sorted(clip_directory.glob("*.wav"))
    if interface == "python":
        model = asthma_tf.load_model(export_directory, allow_unfamiliar=True)
        return {"latency": measure_latency(lambda: model.score_file(paths[0]))}
    runtime.load_tensorflow()
    import tensorflow as tf

    from asthma_tf.serving import saved_model

    module = tf.saved_model.load(str(export_directory))
    saved_model.disable_novelty_check(module)

    def build_request(batch_paths: list[Path]) -> dict:
        contents = [path.read_bytes() for path in batch_paths]
        if interface == "wav":
            return {"wav": tf.constant(contents)}
        waveforms = tf.stack([tf.audio.decode_wav(content).audio[:, 0] for content in contents])
        lengths, rates = tf.fill([len(contents)], waveforms.shape[1]), tf.fill([len(contents)], RATE_HZ)
        return {"waveform": waveforms, "length": lengths, "sample_rate": rates}

    signature, single_request = module.signatures[interface], build_request(paths[:1])
    latency = measure_latency(lambda: signature(**single_request))
    start_time = time.perf_counter()
    for start in range(0, SIGNATURE_CLIP_COUNT, BATCH_SIZE):
        outputs = signature(**build_request(paths[start : start + BATCH_SIZE]))
        assert (outputs["status"].numpy() == b"ok").all()
    return {"latency": latency, "throughput": SIGNATURE_CLIP_COUNT / (time.perf_counter() - start_time)}


def format_cells(peak_gb: float, latency: float, throughput: float) -> list[str]:
    return [f"{1000 * latency:.0f}", f"{throughput:.1f}", f"{peak_gb:.2f}"]


def main(directory: Path) -> None:
    clip_directory = generate_noise_corpus(directory / "clips", CLIP_COUNT, 10, RATE_HZ).parent
    manifest = generate_noise_corpus(directory / "corpus", 24, 3, RATE_HZ)
    flags = {"cache_dir": directory, "folds": 0, "weights": "random", "freeze_encoder": True}
    rows = []
    for encoder in ("vggish", "yamnet"):
        measure_command(
            "asthma_tf.train", data=manifest, run_dir=directory / encoder, encoder=encoder, **flags
        )
        export_directory = directory / encoder / "export/1"
        for interface in ("python", "serving_default", "wav"):
            result = measure_command("benchmarks.scoring", export_directory, clip_directory, interface)
            timings = json.loads(result.output)
            if interface == "python":
                result = measure_command(
                    "asthma_tf.predict", clip_directory, model=export_directory, allow_unfamiliar=True
                )
                interface, timings["throughput"] = "predict", result.output.count(",ok,") / result.seconds
            rows.append([encoder, interface, *format_cells(result.peak_gb, **timings)])
    baseline = measure_command("benchmarks.peers", "predict", clip_directory, BASELINE_CLIP_COUNT)
    latency = float(baseline.output) / BASELINE_CLIP_COUNT
    cells = format_cells(baseline.peak_gb, latency, 1 / latency)
    rows.append(["vggish", "librosa and Keras, file by file", *cells])
    print(console.format_table(["Encoder", "Interface", "Latency, ms", "Clips per second", "Peak GB"], rows))


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(time_interface(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])))
    else:
        with tempfile.TemporaryDirectory() as temporary_directory:
            main(Path(temporary_directory))
