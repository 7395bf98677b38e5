"""Shared helpers. Run one benchmark at a time, from the repository root: python -m benchmarks.NAME"""

import contextlib
import dataclasses
import os
import subprocess
import sys
import threading
import time
import wave
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

from asthma_tf.config.flags import format_arguments


@dataclasses.dataclass(frozen=True)
class Corpus:
    data: str
    flags: dict
    splits: int


CORPORA = {
    "svd": Corpus("svd/manifest.csv", {"target": "disorder"}, 3),
    "kauh": Corpus("kauh", {}, 5),
    "cough": Corpus("coswara", {"target": "sex=female", "modality": "cough"}, 5),
}


@dataclasses.dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_gb: float
    output: str


def measure_command(module: str, *arguments: object, **flags: object) -> Measurement:
    """Runs `module` in a subprocess, which isolates its memory and threads, and measures it."""
    command = [sys.executable, "-m", module, *map(str, arguments), *format_arguments(flags)]
    start_time = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        pss_samples = []
        threading.Thread(target=_sample_memory, args=(process.pid, pss_samples), daemon=True).start()
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"Failed: {' '.join(command)}")
    peak_bytes = max([usage.ru_maxrss * 1024, *pss_samples])
    return Measurement(time.perf_counter() - start_time, peak_bytes / 1e9, output)


def _sample_memory(pid: int, pss_samples: list[int]) -> None:
    """Appends the total PSS of `pid` and its workers, because ru_maxrss covers only one process."""
    while psutil.pid_exists(pid):
        with contextlib.suppress(psutil.Error):
            parent = psutil.Process(pid)
            if workers := parent.children():
                pss_samples.append(sum(process.memory_full_info().pss for process in [parent, *workers]))
        time.sleep(2)


def get_data_directory() -> Path:
    if "ASTHMA_TF_TEST_DATA" not in os.environ:
        sys.exit("Set ASTHMA_TF_TEST_DATA; see docs/development.md.")
    return Path(os.environ["ASTHMA_TF_TEST_DATA"])


def get_yamnet_flags() -> dict:
    return {"encoder": "yamnet", "weights": get_data_directory() / "yamnet/yamnet.tflite"}


def compute_svd_matched_au_roc(people: pd.DataFrame) -> float:
    """Returns the AU-ROC over case-control pairs with the same fold, sex and decade of age."""
    manifest = pd.read_csv(get_data_directory() / "svd/manifest.csv", dtype={"participant": str})
    people = people.merge(manifest.drop_duplicates("participant")[["participant", "age", "sex"]])
    people = people.assign(decade=people["age"] // 10, fold=people.get("fold", 1))
    pairs = people.query("label == 1").merge(people.query("label == 0"), on=["fold", "sex", "decade"])
    return float(np.mean(np.sign(pairs["probability_x"] - pairs["probability_y"]) + 1) / 2)


def generate_noise_corpus(
    directory: Path, count: int, seconds: float, rate_hz: int, modalities: tuple = ("speech",)
) -> Path:
    """Writes distinct 16-bit WAV files, with two submissions per person, and returns their manifest."""
    directory.mkdir(parents=True)
    rng = np.random.default_rng(0)
    length = round(seconds * rate_hz)
    lines = ["path,participant,modality,asthma,age,sex,smoking"]
    for index in range(count * len(modalities)):
        with wave.open(str(directory / f"{index}.wav"), "wb") as file:
            file.setparams((1, 2, rate_hz, 0, "NONE", ""))
            file.writeframes(rng.integers(-5000, 5000, length, np.int16).tobytes())
        person, modality = index // (2 * len(modalities)), modalities[index % len(modalities)]
        metadata = f"{int(person % 3 == 0)},{20 + person % 59},{'fm'[person % 2]},{int(person % 7 == 0)}"
        lines.append(f"{index}.wav,p{person},{modality},{metadata}")
    (directory / "manifest.csv").write_text("\n".join(lines) + "\n")
    os.sync()  # flushing to disk would otherwise slow the first measurement
    return directory / "manifest.csv"
