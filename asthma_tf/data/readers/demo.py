"""A synthetic corpus of voice-like speech, breath and cough. It is of no medical use.

Positive people tend to be breathier and to wheeze. The two classes overlap, and pitch, level,
background noise, hum and the phone's bandwidth vary more than the planted signal does.
"""

import dataclasses
import wave
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import signal

from asthma_tf import console, storage

_PERSON_COUNT = 320
_VERSION = 1
_RATE_HZ = 16_000
_POSITIVE_FRACTION = 0.3


@dataclasses.dataclass(frozen=True)
class Voice:
    pitch_hz: float
    breathiness: float  # noise in the voice, relative to its harmonics
    wheeze: float  # amplitude of the wheeze tone, relative to the sound
    wheeze_hz: float
    bandwidth_hz: float


def get_manifest_path(cache_dir: Path) -> Path:
    directory = cache_dir / f"demo-v{_VERSION}"
    if not directory.is_dir():
        with storage.create_atomic_directory(directory) as staging_directory:
            generate(staging_directory, _PERSON_COUNT)
    return directory / "synthetic.csv"


def generate(directory: Path, people: int) -> Path:
    rows = []
    for index in console.track_progress("Making the demo corpus", range(people)):
        rng = np.random.default_rng([_VERSION, index])
        is_positive = index % 10 < 10 * _POSITIVE_FRACTION
        person = {
            "participant": f"synthetic{index:03}",
            "asthma": int(is_positive),
            "age": "{0}0-{0}9".format(rng.integers(20, 50) // 10),
            "sex": rng.choice(["female", "male"]),
            "smoking": rng.choice(["no", "yes"], p=[0.85, 0.15]),
            "language": rng.choice(["en", "es"], p=[0.8, 0.2]),
            "platform": rng.choice(["android", "ios"]),
        }
        severity = rng.normal(1.0 if is_positive else 0.0, 0.3)
        voice = Voice(
            pitch_hz=rng.normal(210 if person["sex"] == "female" else 120, 18),
            breathiness=0.03 * 10**severity,
            wheeze=max(0.0, severity - 0.3) * 0.3,
            wheeze_hz=rng.uniform(400, 1200),
            bandwidth_hz=7200 if person["platform"] == "ios" else 5500,
        )
        for submission in range(1, 3 if rng.random() < 0.2 else 2):
            for modality in ("speech", "breath", "cough"):
                if modality != "speech" and rng.random() < 0.05:
                    continue
                name = f"{person['participant']}_{submission}_{modality}.wav"
                write_wav(directory / name, synthesise(modality, voice, rng))
                rows.append({"path": name, "submission": submission, "modality": modality, **person})
    storage.write_csv(directory / "synthetic.csv", pd.DataFrame(rows))
    return directory / "synthetic.csv"


def synthesise(modality: str, voice: Voice, rng: np.random.Generator) -> np.ndarray:
    time = np.arange(round(rng.uniform(1.3, 2.8) * _RATE_HZ)) / _RATE_HZ
    bursts_hz = {"speech": 2.5, "breath": 0.8, "cough": 1.6}[modality] * rng.uniform(0.8, 1.2)
    phase = (time * bursts_hz + rng.random()) % 1
    envelope = np.exp(-7 * phase) if modality == "cough" else np.maximum(np.sin(np.pi * phase / 0.75), 0)

    breath_noise = rng.normal(size=len(time))
    if modality == "breath":
        source = _apply_low_pass(breath_noise, 900) + voice.breathiness * breath_noise
    else:
        cycles = np.cumsum(voice.pitch_hz * (1 + 0.08 * np.sin(4 * time + rng.uniform(0, 6)))) / _RATE_HZ
        harmonics = _apply_low_pass(signal.sawtooth(2 * np.pi * cycles), 1500)
        source = harmonics / harmonics.std() + voice.breathiness * breath_noise
    for low_hz, high_hz in [(350, 850), (1000, 2200), (2400, 3200)]:
        formant_filter = signal.iirpeak(rng.uniform(low_hz, high_hz), 6, _RATE_HZ)
        source = source + 2 * signal.lfilter(*formant_filter, source)

    wheeze_tone = np.sin(2 * np.pi * voice.wheeze_hz * time + 15 * np.sin(9 * time)) * (phase > 0.55)
    hum = rng.exponential(0.02) * np.sin(2 * np.pi * rng.uniform(150, 1500) * time)
    room_noise = 10 ** rng.uniform(-2.6, -1.6) * rng.normal(size=len(time))
    bursts = source * envelope
    sound = bursts / bursts.std() + voice.wheeze * rng.uniform(0.3, 1) * wheeze_tone + hum + room_noise
    return _apply_low_pass(sound, voice.bandwidth_hz) * 10 ** rng.uniform(-1.6, -1.1)


def write_wav(path: Path, samples: np.ndarray) -> None:
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, _RATE_HZ, 0, "NONE", ""))
        file.writeframes(np.round(np.clip(samples, -1, 1) * 32767).astype("<i2").tobytes())


def _apply_low_pass(samples: np.ndarray, cutoff_hz: float) -> np.ndarray:
    return signal.lfilter(*signal.butter(4, cutoff_hz, fs=_RATE_HZ), samples)
