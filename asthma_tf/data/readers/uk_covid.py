"""Reads UK COVID-19 Vocal Audio, open edition. Written from its authors' notebooks, not its files.

Its published splits were made for COVID-19, so train_test_splits.csv is not read.
"""

from pathlib import Path

import pandas as pd

from asthma_tf.data.corpus import Corpus, build_public_corpus
from asthma_tf.errors import DataError
from asthma_tf.tables import table_io, value_parsing

MARKER = "participant_metadata.csv"
_ID = "participant_identifier"
_COLUMN_PREFIXES = {"breath": "exhalation", "cough": "cough", "three_cough": "three_cough"}
_COLUMN_NAMES = {
    _ID: "participant",
    "gender": "sex",
    "smoker_status": "smoking",
    "respiratory_condition_asthma": "asthma",
}
_METADATA = {"age", "sex", "smoking", "respiratory_condition_other", "covid_test_result", "wearing_mask"}
_METADATA |= {"recruitment_source"}
_WAV_HEADER_BYTES = 44


def read_corpus(directory: Path, cache_dir: Path) -> Corpus:
    people = table_io.read_cells(directory / MARKER, [_ID, "respiratory_condition_asthma"])
    people = people.rename(columns=_COLUMN_NAMES).drop_duplicates("participant")
    # The checkboxes of a person who declined the question are 0, but they are not negatives.
    conditions = ["asthma", *people.columns[people.columns.str.startswith("respiratory_condition_")]]
    for name in people.columns[people.columns.str.startswith("respiratory_condition_prefer_not")]:
        has_declined = value_parsing.map_unique(people[name], value_parsing.parse_yes_no) == "yes"
        people.loc[has_declined, conditions] = ""
    if not (audio_path := directory / "audio_metadata.csv").is_file():
        raise DataError(f"{directory} lacks {audio_path.name}, which lists the recordings. Download it.")
    columns = [f"{prefix}_{field}" for prefix in _COLUMN_PREFIXES.values() for field in ("file_name", "size")]
    audio = table_io.read_cells(audio_path, [_ID, *columns])

    paths_by_name = {path.name: str(path) for path in directory.glob("audio/**/*.wav")}
    tables = []
    for modality, prefix in _COLUMN_PREFIXES.items():
        names = audio[f"{prefix}_file_name"]
        is_recorded = pd.to_numeric(audio[f"{prefix}_size"], errors="coerce") > _WAV_HEADER_BYTES
        table = {
            "participant": audio[_ID],
            "submission": (audio.groupby(_ID).cumcount() + 1).astype(str),
            "modality": modality,
            "path": [paths_by_name.get(name) or f"{directory}/audio/{name}" for name in names],
            "excluded": is_recorded.map({True: "", False: "not_recorded"}),
            "on_disk": names.isin(paths_by_name),
        }
        tables.append(pd.DataFrame(table))
    rows = pd.concat(tables).merge(people, how="left", on="participant")
    metadata = [name for name in people if name in _METADATA or name.startswith("symptom_")]
    listed_person_count = len({*people["participant"], *audio[_ID]})
    return build_public_corpus("uk_covid", directory, rows, metadata, listed_person_count)
