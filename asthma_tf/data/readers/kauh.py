"""Reads KAUH stethoscope recordings: `<B|D|E>P<patient>_<diagnosis>,<sound>,<site>,<age>,<M|F>.wav`.

B, D and E are three filters of one recording. The diagnosis and the sound (such as wheeze) restate
the label, so neither is metadata.
"""

import re
from pathlib import Path

import pandas as pd

from asthma_tf.data.corpus import Corpus, build_public_corpus
from asthma_tf.errors import DataError

MARKER = "[BDE]P[0-9]*_*,*.wav"
_FILE_NAME = re.compile(r"(?i)([BDE])P(\d+)_([^,]+),[^,]*,[^,]*,\s*(\d*)\s*,\s*([MF]?)\s*\.wav")
_DIAGNOSES = ["asthma", "copd", "heart failure", "lung fibrosis", "pneumonia"]


def read_corpus(directory: Path, cache_dir: Path) -> Corpus:
    rows = []
    for path in sorted(directory.glob(MARKER)):
        if not (match := _FILE_NAME.fullmatch(path.name)):
            raise DataError(f"{path} is not a KAUH file name such as 'BP57_COPD,E W,P R L ,42,M.wav'.")
        audio_filter, patient, diagnosis, age, sex = match.groups()
        rows.append(
            {"path": str(path), "participant": patient, "submission": audio_filter, "modality": "chest"}
            | {"excluded": "", "on_disk": True, "age": age, "sex": sex, "diagnosis": diagnosis}
            | {name.replace(" ", "_"): "yes" if name in diagnosis.lower() else "no" for name in _DIAGNOSES}
        )
    table = pd.DataFrame(rows)
    return build_public_corpus("kauh", directory, table, ["age", "sex"], table["participant"].nunique())
