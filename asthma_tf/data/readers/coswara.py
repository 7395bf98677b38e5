"""Reads Coswara, either as cloned (split archives) or extracted."""

import gzip
import hashlib
import io
import re
import shutil
import tarfile
import zlib
from pathlib import Path
from typing import Any

import pandas as pd

from asthma_tf import console, storage
from asthma_tf.data.corpus import Corpus, build_public_corpus
from asthma_tf.errors import DataError
from asthma_tf.tables import table_io

MARKER = "combined_data.csv"
# Each sound's modality and submission. The vowels are not used.
_SOUNDS = {
    "counting-normal": ("speech", "1"),
    "breathing-deep": ("breath", "1"),
    "cough-heavy": ("cough", "1"),
    "counting-fast": ("speech", "2"),
    "breathing-shallow": ("breath", "2"),
    "cough-shallow": ("cough", "2"),
}
_FIELDS = {"a": "age", "g": "sex", "covid_status": "covid_status", "ep": "english", "um": "wearing_mask"}
# In a checkbox column, blank means no. `smoker` was a checkbox until it became a y/n field in 2021.
_CHECKBOXES = {
    **{name: name for name in ["asthma", "cold", "cough", "fever", "diabetes", "pneumonia", "loss_of_smell"]},
    "smoker": "smoking",
    "bd": "breathing_difficulty",
    "st": "sore_throat",
    "ftg": "fatigue",
    "mp": "muscle_pain",
    "ht": "hypertension",
    "ihd": "heart_disease",
    "cld": "chronic_lung_disease",
    "others_resp": "other_respiratory",
}
_MEMBER_NAME = re.compile(rf"(?:.*/)?(\w+)/({'|'.join(_SOUNDS)})\.wav", re.ASCII)


def read_corpus(directory: Path, cache_dir: Path) -> Corpus:
    people, files = read_people(directory), _find_audio_files(directory, cache_dir)
    person_directories = {person: path.parent for (person, _), path in files.items()}
    downloaded_sounds = {sound for _, sound in files}
    records = [
        (person, str(files.get((person, sound), parent / f"{sound}.wav")), *_SOUNDS[sound], sound)
        for person, parent in sorted(person_directories.items())
        for sound in _SOUNDS
        if sound in downloaded_sounds
    ]
    columns = ["participant", "path", "modality", "submission", "sound"]
    rows = pd.DataFrame(records, columns=columns, dtype=str).merge(people, how="left", on="participant")
    rows.loc[rows["excluded"].isna(), "excluded"] = "not_listed"
    is_rated_bad = (rows["participant"] + "_" + rows.pop("sound")).isin(_read_bad_file_names(directory))
    rows.loc[is_rated_bad & (rows["excluded"] == ""), "excluded"] = "rated_bad"
    metadata = [*_FIELDS.values(), *_CHECKBOXES.values()]
    listed_person_count = len({*people["participant"], *person_directories})
    return build_public_corpus("coswara", directory, rows.assign(on_disk=True), metadata, listed_person_count)


def read_people(directory: Path) -> pd.DataFrame:
    """Returns `participant`, `excluded`, `date` and the metadata of everyone in the corpus."""
    table = table_io.read_cells(directory / MARKER, ["id", "a", "g", "asthma"]).drop_duplicates("id")
    table = table.reindex(columns=["id", "ru", "record_date", *_FIELDS, *_CHECKBOXES], fill_value="")
    people = pd.concat([table[list(_FIELDS)], table[list(_CHECKBOXES)].replace("", "no")], axis=1)
    # A returning user has a new id that cannot be linked to the old id, so they could leak across a split.
    exclusions = table["ru"].str.lower().map({"y": "returning_user"}).fillna("")
    people = people.rename(columns=_FIELDS | _CHECKBOXES)
    return people.assign(participant=table["id"], excluded=exclusions, date=table["record_date"])


def _read_bad_file_names(directory: Path) -> set[str]:
    names: set[str] = set()
    for sound in _SOUNDS:
        if (path := directory / "annotations" / f"{sound}_labels.csv").is_file():
            ratings = table_io.read_cells(path, ["filename", "quality"])
            names.update(ratings.loc[pd.to_numeric(ratings["quality"], errors="coerce") == 0, "filename"])
    return names


def _find_audio_files(directory: Path, cache_dir: Path) -> dict[tuple[str, str], Path]:
    """Returns paths by person and sound. Extracts each day's archive, unless the user already has."""
    days = {day.name: day for day in sorted(directory.glob("Extracted_data/*"))}
    archived_days = sorted({part.parent for part in directory.glob("[0-9]*/*.tar.gz.??")})
    for day in console.track_progress("Unpacking", [day for day in archived_days if day.name not in days]):
        days[day.name] = _extract_archive(sorted(day.glob(f"{day.name}.tar.gz.??")), cache_dir)
    paths = (path for day in days.values() for path in sorted(day.glob("*/*.wav")))
    return {(path.parent.name, path.stem): path for path in paths if path.stem in _SOUNDS}


def _extract_archive(parts: list[Path], cache_dir: Path) -> Path:
    file_stats = ascii([(str(part), part.stat().st_size, part.stat().st_mtime_ns) for part in parts])
    cache_key = hashlib.sha256(file_stats.encode()).hexdigest()[:16]
    output_directory = storage.make_private_directory(cache_dir / "coswara") / cache_key
    if output_directory.is_dir():
        return output_directory
    try:
        with (
            storage.create_atomic_directory(output_directory) as staging_directory,
            gzip.GzipFile(fileobj=io.BufferedReader(_ConcatenatedFile(parts), 2**20)) as stream,
            tarfile.open(fileobj=stream, mode="r|") as archive,
        ):
            for member in archive:
                # The output path is built from the match, which prevents path traversal.
                if member.isfile() and (match := _MEMBER_NAME.fullmatch(member.name)):
                    path = staging_directory / match[1] / f"{match[2]}.wav"
                    path.parent.mkdir(exist_ok=True)
                    with path.open("wb") as file:
                        shutil.copyfileobj(archive.extractfile(member) or io.BytesIO(), file)
            stream.read()  # gzip verifies its checksum only at the end
    except (tarfile.TarError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        suffixes = ", ".join(part.suffix for part in parts)
        raise DataError(
            f"The archive in {parts[0].parent} is incomplete or corrupt ({error}). Found parts: {suffixes}. "
            "Download that directory again, or remove it to continue without that day."
        ) from error
    return output_directory


class _ConcatenatedFile(io.RawIOBase):
    """A stream that reads the parts of a split file in order."""

    def __init__(self, parts: list[Path]) -> None:
        self._parts = list(parts)
        self._offset = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while self._parts:
            with self._parts[0].open("rb") as part:
                part.seek(self._offset)
                if byte_count := part.readinto(buffer):
                    self._offset += byte_count
                    return byte_count
            self._parts, self._offset = self._parts[1:], 0
        return 0
