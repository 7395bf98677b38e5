"""Builds small manifests, for the tests that need tables and no audio."""

import csv
import io
import re
from pathlib import Path

import numpy as np
import pandas as pd

from asthma_tf.runs import prepare
from support import fake_audio_reader, load_cohort

HEADER = ["path", "participant", "asthma"]
SAMPLE_ROWS = [
    [*HEADER, "sex", "city"],
    ["a/1.wav", "007", "1", "female", "Zürich"],
    ["a/2.wav", "NA", "0", "male", "Besançon"],
    ["a/é.wav", "8", "0", "female", "Zürich"],
    ["a/4.wav", "Zoë", "1", "male", "Besançon"],
]


def format_csv(rows=SAMPLE_ROWS, separator=","):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator).writerows(rows)
    return buffer.getvalue()


def format_csv_with_labels(positive, negative):
    return format_csv().replace(",1,", f",{positive},").replace(",0,", f",{negative},")


def build_manifest(**columns):
    """Returns a DataFrame in which `path` and `participant` default to the row index."""
    table = pd.DataFrame(columns)
    return pd.DataFrame({"path": table.index, "participant": table.index}).assign(**table)


def write_manifest(directory, content):
    """Writes `content`, which is a DataFrame, text or bytes, and returns the path."""
    if isinstance(content, pd.DataFrame):
        content = content.to_csv(index=False)
    path = directory / "manifest.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def load_manifest(directory, content, read_audio=fake_audio_reader, **flags):
    """Writes a manifest, and returns its cohort."""
    return load_cohort(write_manifest(directory, content), read_audio, **flags)[0]


def get_labels(cohort):
    """Returns the label of every recording, with -1 for none."""
    return cohort.all_recordings["label"].fillna(-1).tolist()


def generate_manifest(directory, positive_count, negative_count, modalities=("speech",), **columns):
    """Writes one or two submissions per person. Each of `columns` maps a person's index to a cell."""
    rng = np.random.default_rng(positive_count)
    rows = [
        {"path": f"{person}_{submission}_{modality}", "participant": person, "modality": modality}
        | {"asthma": int(person < positive_count), "sex": "fm"[person % 2], "age": 20 + person * 7 % 60}
        | {name: get_cell(person) for name, get_cell in columns.items()}
        for person in range(positive_count + negative_count)
        for submission in range(rng.integers(1, 3))
        for modality in modalities
        if modality == "speech" or rng.random() < 0.8
    ]
    return write_manifest(directory, pd.DataFrame(rows))


def split_manifest(path, read_audio=fake_audio_reader, **flags):
    """Returns the cohort and its folds. The default is a single split for the paper's head."""
    dataset = prepare.split_dataset(*load_cohort(path, read_audio, **{"folds": 0, "head": "paper", **flags}))
    return dataset.cohort, dataset.folds


def create_duplicating_reader(get_audio_id):
    """Returns a fake audio reader in which files are identical if `get_audio_id(file name)` is equal."""

    def read_audio(clips):
        audio_ids = [get_audio_id(Path(clip.path).name) for clip in clips]
        return fake_audio_reader(clips).assign(audio_id=audio_ids)

    return read_audio


def parse_suggested_flag(raised, name, index=0):
    """Returns a flag that an error message suggests, as a keyword. `index` counts the mentions of `name`."""
    arguments = re.findall(rf"--{name}=('[^']*'|\S*?)(?=\.?(?: |$))", str(raised.value))
    return {name: arguments[index].strip("'")}
