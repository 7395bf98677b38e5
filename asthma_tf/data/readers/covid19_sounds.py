"""Reads COVID-19 Sounds (Cambridge), the paper's corpus. Written from its authors' loaders, not its files."""

import functools
import os
import re
from pathlib import Path

import pandas as pd

from asthma_tf.data.corpus import Corpus, build_public_corpus
from asthma_tf.errors import DataError
from asthma_tf.tables import table_io, value_parsing

MARKER = "results_raw_*_yamnet_*_noloc.csv"
_AUDIO_ROOT = "covid19_data_0426"
_SOUNDS = {"speech": "voice", "breath": "breath", "cough": "cough"}
_PASSED_CHECKS = ["v", "c", "b"]
_FIELDS = ["age", "sex", "smoking", "language", "covid_tested"]
# For each comma-separated column, the columns that are derived from it and the tokens that mean yes.
_TOKENS = {
    "medhistory": {
        "asthma": {"asthma"},
        "copd": {"copd"},
        "longterm": {"longterm", "long"},
        "lung": {"lung"},
        "pulmonary": {"pulmonary"},
    },
    "symptoms": {
        "drycough": {"drycough", "drycoough"},
        "wetcough": {"wetcough"},
        "sorethroat": {"sorethroat", "runny", "runnyblockednose"},
        "shortbreath": {"shortbreath"},
    },
}
_VALUE_ALIASES = {
    "age": {"16-19": "0-19", "unter 20": "0-19", "90-": "90+"},
    "covid_tested": {"no": "never", "last14": "positivelast14", "over14": "positiveover14"},
}
_DERIVED_COLUMNS = [name for columns in _TOKENS.values() for name in columns]
_METADATA = [*_FIELDS, "platform", *(name for name in _DERIVED_COLUMNS if name != "asthma")]


def read_corpus(directory: Path, cache_dir: Path) -> Corpus:
    table = pd.concat(map(_read_submissions, sorted(directory.glob(MARKER))), ignore_index=True)
    audio_root = _find_audio_root(directory)
    rows = pd.DataFrame({name: value_parsing.normalise_values(table[name]) for name in _FIELDS})
    rows = rows.replace(_VALUE_ALIASES).assign(platform=table["platform"], participant=table["uid"])
    rows = rows.assign(submission=table["folder_name"], date=table["date"])
    for source, columns in _TOKENS.items():
        for name, tokens in columns.items():
            rows[name] = value_parsing.map_unique(table[source], functools.partial(_match_tokens, tokens))

    parents = (f"{audio_root}{os.sep}" + table["uid"] + os.sep + table["folder_name"]).tolist()
    listings, is_web = [_list_files_by_stem(parent) for parent in parents], table["platform"] == "web"
    on_disk = is_web | pd.Series(map(bool, listings))
    tables = []
    for modality, sound in _SOUNDS.items():
        entries = zip(parents, listings, table[f"{sound}_filename"], strict=True)
        paths = [f"{parent}{os.sep}{_resolve_name(name, sound, files)}" for parent, files, name in entries]
        has_passed = table[f"{sound}_check"].isin(_PASSED_CHECKS)
        # All web users have the same id, so they cannot be split by person.
        excluded = pd.Series("failed_check", table.index).mask(has_passed, "").mask(is_web, "web_user")
        tables.append(rows.assign(path=paths, modality=modality, excluded=excluded, on_disk=on_disk))
    listed_person_count = table["uid"].nunique()
    return build_public_corpus("covid19_sounds", directory, pd.concat(tables), _METADATA, listed_person_count)


def _read_submissions(path: Path) -> pd.DataFrame:
    file_columns = [f"{sound}_{field}" for sound in _SOUNDS.values() for field in ("filename", "check")]
    columns = ["uid", "folder_name", *_FIELDS, *_TOKENS, *file_columns]
    platform = path.stem.split("_")[-2]
    table = table_io.read_cells(path, ["uid"] if platform == "web" else columns)
    return table.reindex(columns=[*columns, "date"], fill_value="").assign(platform=platform)


def _match_tokens(positive_tokens: set[str], cell: str) -> str:
    """Returns "yes", "no", or "" if the list has no positive token and was wholly or partly declined."""
    tokens = {token.strip() for token in value_parsing.normalise_value(cell).split(",")} - {""}
    if tokens & positive_tokens:
        return "yes"
    return "no" if tokens and all(map(value_parsing.normalise_value, tokens)) else ""


def _find_audio_root(table_directory: Path) -> Path:
    """Searches upwards, since the tables may be anywhere in the download. The root may be nested twice."""
    for directory in (table_directory, *table_directory.parents[:2]):
        if directory.name == _AUDIO_ROOT or (directory := directory / _AUDIO_ROOT).is_dir():
            return directory / _AUDIO_ROOT if (directory / _AUDIO_ROOT).is_dir() else directory
    raise DataError(f"COVID-19 Sounds: no {_AUDIO_ROOT} directory near {table_directory}. Extract it there.")


def _list_files_by_stem(directory: str) -> dict[str, str]:
    try:
        names = sorted(os.listdir(directory), key=lambda name: (name.endswith(".wav"), name))  # noqa: PTH208
    except FileNotFoundError, NotADirectoryError:
        return {}
    return {re.sub(r"\.\w+$", "", name): name for name in names if not name.startswith(".")}


def _resolve_name(listed_name: str, sound: str, files: dict[str, str]) -> str:
    """Returns the file with the stem of `listed_name` (.wav for .m4a), else the only file of that `sound`."""
    if (stem := listed_name.rpartition(".")[0]) in files:
        return files[stem]
    pattern = r"(?<![a-z])" + ("(voice|read)" if sound == "voice" else sound)
    candidates = [name for name in files.values() if re.search(pattern, name.lower())]
    return candidates[0] if len(candidates) == 1 else listed_name
