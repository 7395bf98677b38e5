"""Helpers that many test modules share."""

import collections
import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import av
import numpy as np
import pandas as pd

import asthma_tf
from asthma_tf import console
from asthma_tf.audio.quality import Quality
from asthma_tf.config.defaults import resolve_settings
from asthma_tf.config.flags import format_arguments
from asthma_tf.data import readers
from asthma_tf.data.cohort import label_corpus, screen_audio
from asthma_tf.serving.metadata import METADATA_FILE

ROOT = Path(__file__).parents[2]
# Without the variables that this process has set for its own TensorFlow.
ENVIRONMENT = {
    name: value for name, value in os.environ.items() if not name.startswith("TF_") or "THREADS" in name
}
ENVIRONMENT["PYTHONPATH"] = str(ROOT)


def build_command(module, *arguments, **flags):
    return [sys.executable, "-m", f"asthma_tf.{module}", *map(str, arguments), *format_arguments(flags)]


def run_command(module, *arguments, cwd=None, **flags):
    command = build_command(module, *arguments, **flags)
    return subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT, cwd=cwd, timeout=600)


def train_run(run_directory, flags, **overrides):
    flags = flags | overrides
    with console.log_to_stdout():
        asthma_tf.fit(flags.pop("data"), run_directory, **flags)
    return run_directory


@contextlib.contextmanager
def skip_export():
    """Makes an export contain only its metadata, for a run whose SavedModel no test reads.

    Tracing and verifying a SavedModel takes half the time of a small run.
    """

    def write_metadata(network, graph, metadata, export_dir):
        metadata.write(export_dir / "1" / METADATA_FILE)

    with mock.patch("asthma_tf.serving.saved_model.export_saved_model", write_metadata):
        yield


def limit_views(monkeypatch):
    """Makes a run with pretrained weights embed few views, for a test that does not measure robustness."""
    monkeypatch.setattr("asthma_tf.training.ridge.MAX_DIFFERENCE_COUNT", 16)
    monkeypatch.setattr("asthma_tf.training.novelty._MAX_VIEW_COUNT", 16)
    monkeypatch.setattr("asthma_tf.training.novelty._VIEW_SIZES", collections.defaultdict(lambda: (4, 2.5)))


def read_table(path):
    return pd.read_csv(path, dtype={"participant": str, "submission": str})


def read_metrics(run_directory):
    return json.loads((run_directory / "metrics.json").read_text())


def read_weights(run_directory):
    with np.load(run_directory / "model" / "weights.npz") as arrays:
        return np.concatenate([arrays[name].ravel() for name in sorted(arrays) if name != "note"])


def generate_waveform(seconds=1.0, rate=16_000, seed=0):
    """Returns tones in noise, quantised to 8 bits so that every lossless format holds them exactly."""
    rng = np.random.default_rng(seed)
    time = np.arange(round(seconds * rate)) / rate
    waveform = 0.3 * np.sin(2 * np.pi * 440 * time) * np.sin(7 * time) + rng.normal(0, 0.03, len(time))
    return (np.round(waveform * 128) / 128).astype(np.float32)


def generate_unfamiliar_sounds():
    """Returns three seconds of each of four non-human sounds, at 16 kHz."""
    time = np.arange(48_000) / 16_000
    waveforms = {
        "tone": np.sin(2 * np.pi * 400 * time),
        "hum": sum(np.sin(2 * np.pi * 50 * harmonic * time) / harmonic for harmonic in range(1, 6)),
        "noise": np.random.default_rng(0).normal(size=len(time)),
        "tune": sum(np.sin(2 * np.pi * hz * 2 ** (time * 3 // 1 / 6) * time) for hz in (262, 330, 392)),
    }
    return {name: np.float32(0.1 * waveform) for name, waveform in waveforms.items()}


def encode_audio(path, samples, rate=16_000, container="wav", codec="pcm_s16le", channels=1, **options):
    layout = {1: "mono", 2: "stereo", 6: "5.1"}[channels]
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", format=container) as output:
        stream = output.add_stream(codec, rate=rate, layout=layout, **options)
        frame = av.AudioFrame.from_ndarray(np.repeat(samples, channels)[None], "flt", layout)
        frame.sample_rate, frame.pts = rate, 0
        output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return path


def fake_audio_reader(clips):
    """Replaces the cache where only the tables matter: every clip is usable and distinct."""
    ids = [
        clip.path if clip.start is clip.end is None else f"{clip.path}@{clip.start}-{clip.end}"
        for clip in clips
    ]
    columns = {"rejection": "", "entry": ids, "audio_id": ids, "seconds": 2.0, "sample_rate": 16_000}
    columns["quality"] = [Quality("lossless", np.nan, 8000, 0.0, 0.0, 0.0, -30)] * len(clips)
    return pd.DataFrame(
        columns | {"level_db": -20.0, "background": None, "fingerprint": "", "speed_variants": ""}
    )


def load_cohort(data, read_audio=fake_audio_reader, **flags):
    settings = resolve_settings({"data": str(data), **flags})
    corpus = readers.read_corpus(settings.data, Path(settings.cache_dir), options=settings.table_options)
    return screen_audio(label_corpus(corpus, settings), read_audio), settings


def join_metadata(cohort):
    """Returns every recording, with its metadata's categories."""
    return cohort.all_recordings.join(cohort.metadata.categories)


def get_roles(cohort):
    return {role.column: role.role for role in cohort.roles}
