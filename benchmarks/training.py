"""Times full-width VGGish with rr on Coswara's speech, in `train` and in baselines, on the same batches."""

import importlib.util
import json
import pickle
import tempfile
from pathlib import Path

import pandas as pd

from asthma_tf import console, runtime
from asthma_tf.audio import Clip
from asthma_tf.audio.decoding import load_file
from asthma_tf.training.input_pipeline import BatchSampler
from benchmarks.measurement import get_data_directory, measure_command

BATCH_SIZE = 8
BASELINES = {
    "The paper's recipe (Keras, float32, padded)": ("keras", "padded"),
    "Tuned PyTorch, padded": ("torch", "padded"),
    "Tuned PyTorch, packed": ("torch", "packed"),
}


def write_speech_manifest(directory: Path) -> pd.DataFrame:
    """Writes manifest.csv, and returns its train rows. Dev and test each have one person per class."""
    flags = {"data": get_data_directory() / "coswara", "target": "sex=female"}
    measure_command("asthma_tf.prepare", out=directory / "prepared", cache_dir=directory, **flags)
    rows = pd.read_csv(directory / "prepared/recordings.csv").query("modality == 'speech'")
    rows["split"] = rows.groupby("label").cumcount().map({0: "dev", 1: "test"}).fillna("train")
    manifest = rows.rename(columns={"label": "female"}).filter(["path", "participant", "female", "split"])
    manifest.to_csv(directory / "manifest.csv", index=False)
    return rows.query("split == 'train'")


def load_second_epoch(train_rows: pd.DataFrame) -> list:
    """Returns each batch as the windows of each recording, and the labels."""
    runtime.load_tensorflow()
    from asthma_tf.encoders.vggish import VGGish

    encoder = VGGish(1 / 64)  # only its front end is used
    waveforms = (load_file(Clip(path)).samples for path in train_rows["path"])
    windows = [encoder.to_windows(encoder.frames(waveform))[0].numpy() for waveform in waveforms]
    labels, person_indices = train_rows["label"].to_numpy("float32"), train_rows["participant"].factorize()[0]
    sampler = BatchSampler(labels.astype(int), person_indices, BATCH_SIZE, True, 0)
    return [([windows[index] for index in batch], labels[batch]) for batch in sampler.sample_epoch(1)[:, 0]]


def main(directory: Path) -> None:
    train_rows = write_speech_manifest(directory)
    flags = {"data": directory / "manifest.csv", "target": "female", "weights": "random", "ssl": "rr"}
    flags |= {"unit": "recording", "cache_dir": directory, "epochs": 2, "crop_seconds": 0}
    flags["centre"] = False  # a single batch in each step, as the baselines have
    throughputs, rows = [], []
    for head in ("paper", "probe"):
        peak_gb = measure_command("asthma_tf.train", run_dir=directory / head, head=head, **flags).peak_gb
        throughputs.append(pd.read_csv(directory / head / "history.csv")["recordings_per_second"].iloc[-1])
        rows.append([f"asthma_tf, --head={head}", f"{throughputs[-1]:.2f}", "", "", f"{peak_gb:.1f}"])
    precision = json.loads((directory / "probe/run.json").read_text())["settings"]["precision"]

    batches = load_second_epoch(train_rows)
    (directory / "batches").write_bytes(pickle.dumps(batches))
    window_counts = pd.DataFrame([list(map(len, recordings)) for recordings, _ in batches])
    print(
        f"{len(batches)} batches in {precision}, with a mean of {window_counts.sum(axis=1).mean():.0f} "
        f"windows, or {BATCH_SIZE * window_counts.max(axis=1).mean():.0f} when padded."
    )
    for title, (library, layout) in BASELINES.items():
        if importlib.util.find_spec(library):
            result = measure_command("benchmarks.peers", library, directory / "batches", layout, precision)
            baseline_throughput = window_counts.size / float(result.output)
            speedups = [f"{throughput / baseline_throughput:.2f}x" for throughput in throughputs]
            rows.append([title, f"{baseline_throughput:.2f}", *speedups, f"{result.peak_gb:.1f}"])
    headings = ["Recipe", "Recordings per second", "Speedup, --head=paper", "Speedup, default", "Peak GB"]
    print(console.format_table(headings, rows))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
