"""Frozen YAMNet on test participants: gain invariance, novelty detection and the --sensitivity threshold.

python -m benchmarks.robustness [WHISPER_WEIGHTS [CORPUS ...]]
"""

import functools
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from scipy.signal import resample_poly

import asthma_tf
from asthma_tf import console
from benchmarks import conditions
from benchmarks.measurement import CORPORA, get_data_directory, get_yamnet_flags

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import encode_audio, generate_unfamiliar_sounds  # noqa: E402
from support.native_audio import load_native_samples  # noqa: E402

MAX_RECORDINGS = 80


def crop_around_peak(samples: np.ndarray, rate: int) -> tuple:
    start = np.clip(np.abs(samples).argmax() - rate // 4, 0, max(len(samples) - rate // 2, 0))
    return samples[start : start + rate // 2], rate


def format_unfamiliar_count(scores: list) -> str:
    return f"{sum(score.unfamiliar for score in scores)} of {len(scores)}"


def compare_resamplers(litert_path: Path, model, recordings: list) -> dict[str, str]:
    """Compares 8 kHz audio in the LiteRT model, after SciPy's resampler, with the same audio in `model`."""
    runner = Interpreter(str(litert_path)).get_signature_runner()
    differences = []
    for samples, rate in recordings:
        narrowband = np.float32(resample_poly(samples, 8000, rate))
        outputs = runner(waveform=resample_poly(narrowband, 2, 1))
        if not outputs["status"]:
            expected = model.score_array(narrowband, 8000).probability
            differences.append(abs(outputs["probability"].item() - expected))
    return {
        "Unfamiliar: LiteRT, 8 kHz via SciPy": f"{len(recordings) - len(differences)} of {len(recordings)}",
        "Probability change (median; max): LiteRT": f"{np.median(differences):.3f}; {max(differences):.3f}",
    }


def evaluate_corpus(corpus: str, directory: Path, encoder_flags: dict) -> dict[str, str]:
    flags = encoder_flags | CORPORA[corpus].flags | {"freeze_encoder": True, "split_seed": 1}
    run = asthma_tf.fit(get_data_directory() / CORPORA[corpus].data, directory / corpus, folds=0, **flags)
    model = asthma_tf.load_model(run.path, allow_unfamiliar=True)
    paths = run.predictions.query("split == 'test'")["path"].head(MAX_RECORDINGS)
    recordings = [load_native_samples(path) for path in paths]
    rng = np.random.default_rng(0)

    def score_recordings(transform: Callable) -> list:
        return [model.score_array(*transform(samples, rate)) for samples, rate in recordings]

    def apply_opus(samples: np.ndarray, rate: int) -> tuple:
        resampled = resample_poly(samples, 16_000, rate)
        path = encode_audio(directory / "a.ogg", resampled, 16_000, "ogg", "libopus", bit_rate=16_000)
        return load_native_samples(path)

    def simulate_phone(samples: np.ndarray, rate: int) -> tuple:
        return conditions.simulate_phone(resample_poly(samples, 16_000, rate), rng), 16_000

    baseline_scores = [model.score_array(*recording) for recording in recordings]
    results = {"Unfamiliar: unmodified": format_unfamiliar_count(baseline_scores)}
    for name, transform in {
        "0.5 s crop": crop_around_peak,
        "tiled four times": lambda samples, rate: (np.tile(samples, 4), rate),
        "simulated phone": simulate_phone,
        "8 kHz": lambda samples, rate: (resample_poly(samples, 8000, rate), 8000),
        "Opus at 16 kbit/s": apply_opus,
    }.items():
        results[f"Unfamiliar: {name}"] = format_unfamiliar_count(score_recordings(transform))
    synthetic_scores = [model.score_array(sound, 16_000) for sound in generate_unfamiliar_sounds().values()]
    results["Unfamiliar: tone, hum, noise and tune"] = format_unfamiliar_count(synthetic_scores)
    results |= compare_resamplers(run.export(format="litert"), model, recordings)
    for name, transform in {
        "-12 dB": lambda samples, rate: (samples / 4, rate),
        "-12 dB, 16 bits": lambda samples, rate: (np.int16(np.round(samples * 8191)), rate),
    }.items():
        pairs = zip(baseline_scores, score_recordings(transform), strict=True)
        changes = [abs(score.probability - baseline.probability) for baseline, score in pairs]
        results[f"Probability change (median; max): {name}"] = f"{np.median(changes):.4f}; {max(changes):.4f}"
    return results


def measure_sensitivities(directory: Path) -> list[float]:
    flags = (
        get_yamnet_flags() | CORPORA["svd"].flags | {"freeze_encoder": True, "folds": 5, "final_fit": False}
    )
    fit_run = functools.partial(
        asthma_tf.fit, get_data_directory() / CORPORA["svd"].data, sensitivity=0.9, **flags
    )
    runs = [fit_run(directory / str(seed), split_seed=seed) for seed in (1, 2, 3)]
    return [round(run.metrics["people"]["sensitivity"], 3) for run in runs]


def main(directory: Path, whisper_weights: str | None = None, *corpora: str) -> None:
    encoder_flags = (
        {"encoder": "whisper", "weights": whisper_weights} if whisper_weights else get_yamnet_flags()
    )
    columns = [evaluate_corpus(corpus, directory, encoder_flags) for corpus in corpora or CORPORA]
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    print(console.format_table(["", *(corpora or CORPORA)], rows))
    if not whisper_weights:
        print(f"--sensitivity=0.9 on SVD's test people, by split: {measure_sensitivities(directory)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory), *sys.argv[1:])
