"""How a frozen YAMNet model treats audio at a wrong speed, whole sessions, beeps and two speakers' channels.

python -m benchmarks.wrong_audio
"""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import signal

import asthma_tf
from asthma_tf import console
from asthma_tf.audio import Clip
from asthma_tf.audio.decoding import load_file
from asthma_tf.data.readers.demo import write_wav
from benchmarks import conditions
from benchmarks.conditions import RATE_HZ
from benchmarks.duplicate_detection import load_valid_waveforms
from benchmarks.measurement import get_data_directory, get_yamnet_flags

MAX_RECORDINGS = 200
SPLIT_SEED = 4
# The manifest, the label, and the corpora of the sounds before and after the recording in a session.
CORPORA = {
    "SVD": ("svd/manifest.csv", "disorder", "emodb/audio/*", "coswara/Extracted_data/*/*/cough-heavy.wav"),
    "Coughs": ("coughs/manifest.csv", "covid", "emodb/audio/*", "svd/audio/1??.flac"),
    "KAUH": ("kauh", "asthma", "emodb/audio/*", "coswara/Extracted_data/*/*/cough-heavy.wav"),
}


def generate_beep(samples: np.ndarray, seconds: float) -> np.ndarray:
    return np.abs(samples).max() / 2 * np.sin(2 * np.pi * 1000 * np.arange(seconds * RATE_HZ) / RATE_HZ)


def fit_probe(data: Path | pd.DataFrame, run_directory: Path, **flags):
    return asthma_tf.fit(
        data, run_directory, freeze_encoder=True, split_seed=SPLIT_SEED, **get_yamnet_flags(), **flags
    )


def evaluate_corpus(name: str, directory: Path) -> dict[str, str]:
    data, target, *patterns = CORPORA[name]
    run = fit_probe(get_data_directory() / data, directory / name, target=target, folds=0)
    waveforms = list(load_valid_waveforms(run.predictions.query("split == 'test'")["path"][:MAX_RECORDINGS]))
    before, after = (
        list(load_valid_waveforms(sorted(get_data_directory().glob(pattern)))) for pattern in patterns
    )
    rng = np.random.default_rng(0)

    def sample_waveform(candidates: list[np.ndarray]) -> np.ndarray:
        return candidates[rng.integers(len(candidates))]

    def build_session(samples: np.ndarray) -> np.ndarray:
        parts = [sample_waveform(before), samples, sample_waveform(after)]
        return np.concatenate([np.pad(part / np.abs(part).max(), (0, RATE_HZ // 2)) for part in parts])

    def add_speaker(samples: np.ndarray) -> np.ndarray:
        other = sample_waveform([waveform for waveform in waveforms if waveform is not samples])
        return np.column_stack([samples, np.resize(other, len(samples)) * samples.std() / other.std()])

    def record_in_stereo(samples: np.ndarray) -> np.ndarray:
        return np.column_stack(
            [np.roll(conditions.add_room(samples, rng), delay) for delay in (0, rng.integers(8))]
        )

    def score_waveforms(transform: Callable, rate_hz: int = RATE_HZ) -> list:
        return [run.model.score_array(np.float32(transform(samples)), rate_hz) for samples in waveforms]

    results = {}
    for title, transform, rate_hz in [
        ("As recorded", np.copy, RATE_HZ),
        ("Through another phone", lambda samples: conditions.simulate_phone(samples, rng), RATE_HZ),
        ("With two microphones in one room", record_in_stereo, RATE_HZ),
        ("At half speed", np.copy, RATE_HZ // 2),
        ("At two thirds of the speed", np.copy, RATE_HZ * 2 // 3),
        ("At twice the speed", np.copy, RATE_HZ * 2),
        ("Between two other sounds", build_session, RATE_HZ),
        ("With another person on a second channel", add_speaker, RATE_HZ),
    ]:
        statuses = np.array([score.status for score in score_waveforms(transform, rate_hz)])
        results[f"Refused: {title}"] = f"{np.mean(statuses != 'ok'):.1%}"
    expected = [score.prediction for score in score_waveforms(np.copy)]
    for title, transform in {
        "0.3 s beep before": lambda samples: np.append(generate_beep(samples, 0.3), samples),
        "80 ms beep before": lambda samples: np.append(generate_beep(samples, 0.08), samples),
        "0.3 s beep after": lambda samples: np.append(samples, generate_beep(samples, 0.3)),
        "10 ms cut from the start": lambda samples: samples[RATE_HZ // 100 :],
    }.items():
        actual = [score.prediction for score in score_waveforms(transform)]
        results[f"Decisions changed: {title}"] = f"{np.mean(np.array(actual) != np.array(expected)):.1%}"
    return {"Test recordings": str(len(waveforms))} | results


def measure_leaks(directory: Path) -> None:
    """Trains on coin-toss labels of 120 people, where any AU-ROC above 0.5 is false."""
    manifest = pd.read_csv(get_data_directory() / "svd/manifest.csv").drop_duplicates("participant")
    paths, rng = manifest.sample(120, random_state=SPLIT_SEED)["path"], np.random.default_rng(SPLIT_SEED)
    rows: dict[str, list] = {"A beep in the cases only": [], "A faster copy under a second id": []}
    for index, path in enumerate(paths):
        samples, label = load_file(Clip(str(get_data_directory() / "svd" / path))).samples, rng.integers(2)
        with_beep = np.append(generate_beep(samples, 0.08 * label), samples)
        for table, variants in zip(
            rows.values(), [[with_beep], [samples, signal.resample_poly(samples, 20, 21)]], strict=True
        ):
            for variant in variants:
                write_wav(path := directory / f"{index}-{len(table)}-{len(variants)}.wav", variant)
                table.append({"path": path, "participant": len(table), "asthma": label})
    for title, table in rows.items():
        run = fit_probe(pd.DataFrame(table), directory / title, folds=5, final_fit=False)
        print(f"{title}: {run.metrics['checks']['findings'][0]}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        columns = [evaluate_corpus(name, Path(temporary_directory)) for name in CORPORA]
        print(
            console.format_table(
                ["", *CORPORA], [[name, *(column[name] for column in columns)] for name in columns[0]]
            )
        )
        measure_leaks(Path(temporary_directory))
