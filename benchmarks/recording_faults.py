"""Tests whether the report detects confounding when only the cases are compressed, clipped or denoised.

    python -m benchmarks.recording_faults

The participants are 120 of SVD's healthy speakers, with random labels. The encoder is frozen YAMNet.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import signal

import asthma_tf
from asthma_tf import console
from asthma_tf.audio import Clip
from asthma_tf.audio.decoding import load_file
from benchmarks.conditions import RATE_HZ, apply_codec
from benchmarks.measurement import get_data_directory, get_yamnet_flags

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import encode_audio  # noqa: E402


def apply_spectral_gate(samples: np.ndarray) -> np.ndarray:
    """Attenuates by 20 dB each STFT bin that is near its frequency's noise floor."""
    spectra = signal.stft(samples, nperseg=400)[2]
    noise_floor = np.quantile(np.abs(spectra), 0.15, axis=1, keepdims=True)
    return signal.istft(spectra * np.where(np.abs(spectra) > 3 * noise_floor, 1, 0.1))[1][: len(samples)]


def clip_and_restore_level(samples: np.ndarray) -> np.ndarray:
    clipped = np.clip(samples, -2 * samples.std(), 2 * samples.std())
    return clipped * samples.std() / clipped.std()


WAV = ("wav", "pcm_s16le", 0)
# Each transform, and the container, codec and bit rate that its output is written with.
DEGRADATIONS = {
    "Nothing": (np.copy, WAV),
    "MP3 at 32 kbit/s": (np.copy, ("mp3", "libmp3lame", 32_000)),
    "MP3 at 128 kbit/s": (np.copy, ("mp3", "libmp3lame", 128_000)),
    "AAC": (np.copy, ("ipod", "aac", 48_000)),
    "MP3 at 32 kbit/s, saved again as WAV": (
        lambda samples: apply_codec(samples, "mp3", "libmp3lame", RATE_HZ, 32_000),
        WAV,
    ),
    "Noise suppression": (apply_spectral_gate, WAV),
    "Clipping at equal level": (clip_and_restore_level, WAV),
    "The first 0.1 s is zeros": (lambda samples: samples * (np.arange(len(samples)) >= RATE_HZ // 10), WAV),
}


def evaluate_degradation(degradation: str, directory: Path) -> list[str]:
    people = pd.read_csv(get_data_directory() / "svd/manifest.csv").drop_duplicates("participant")
    healthy = people[people["disorder"].astype(str).str.lower().isin(["0", "no"])].sample(120, random_state=1)
    labels = np.random.default_rng(1).integers(2, size=len(healthy))
    paths = [directory / degradation / f"{index}.audio" for index in range(len(healthy))]
    for source_path, path, label in zip(healthy["path"], paths, labels, strict=True):
        transform, (container, codec, bit_rate) = DEGRADATIONS[degradation if label else "Nothing"]
        samples = np.float32(
            transform(load_file(Clip(str(get_data_directory() / "svd" / source_path))).samples)
        )
        encode_audio(path, samples, RATE_HZ, container, codec, bit_rate=bit_rate)
    manifest = pd.DataFrame({"path": paths, "participant": range(len(paths)), "asthma": labels})
    flags = get_yamnet_flags() | {
        "freeze_encoder": True,
        "final_fit": False,
        "cache_dir": directory / "cache",
    }
    checks = asthma_tf.fit(manifest, directory / degradation / "run", **flags).metrics["checks"]
    confounders = [name for name, check in checks["confounders"].items() if check["is_confounded"]]
    au_roc = "{value:.2f} ({low:.2f} to {high:.2f})".format(**checks["intervals"]["au_roc"])
    return [degradation, au_roc, ", ".join(confounders)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        rows = [evaluate_degradation(name, Path(directory)) for name in sys.argv[1:] or DEGRADATIONS]
    print(console.format_table(["The cases have", "AU-ROC", "Confounded by"], rows))
