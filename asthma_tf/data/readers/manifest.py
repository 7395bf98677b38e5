"""Reads a manifest: the user's table of recordings, with their file paths and segments."""

# ruff: noqa: PTH110, PTH118, PTH208

import dataclasses
import hashlib
import os
import re
import unicodedata
from pathlib import Path

import pandas as pd

from asthma_tf import storage
from asthma_tf.config.table_options import DEFAULT_OPTIONS, TableOptions
from asthma_tf.data import blanks, participants, segments, visits
from asthma_tf.data.corpus import RECORDING_COLUMNS, ColumnRole, Corpus
from asthma_tf.errors import DataError
from asthma_tf.tables import table_io, value_parsing
from asthma_tf.tables.table_io import Table

SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx")
_SAVED_DATAFRAME_NAME = re.compile(r"dataframe-[0-9a-f]{16}\.csv")
_REQUIRED_COLUMNS = ["path", "participant"]
_ROLE_REASONS = {
    "path": "It names the recording's file.",
    "participant": "It says whose recording it is.",
    "submission": "It ties together the recordings of one visit.",
    "modality": "It names the kind of sound.",
    "split": "It sets the partitions.",
}
_SPLIT_ALIASES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["dev", "devel", "development", "val", "valid", "validation"], "dev"),
    **dict.fromkeys(["test", "testing"], "test"),
    "unused": "unused",
}
_MODALITY_ALIASES = {"voice": "speech", "breathing": "breath", "coughing": "cough"}
_WINDOWS_DRIVE = re.compile(r"[A-Za-z]:[\\/]")


def read_manifest(
    path: Path, default_modality: str = "speech", options: TableOptions = DEFAULT_OPTIONS
) -> Corpus:
    table = table_io.read_table(path, _REQUIRED_COLUMNS, options)
    recordings = parse_recordings(table, default_modality)
    # A row with neither a file nor a participant, such as a footnote, holds no data.
    table = table.select_rows((table.cells["participant"] != "") & ~_is_sidecar(table.cells["path"]))
    cells, row_ids = table.cells, visits.read_row_ids(table)
    if "split" in cells:
        recordings["split"] = _parse_splits(cells, row_ids["participant"], recordings.index, path)
    roles = [ColumnRole(name, name, reason) for name, reason in _ROLE_REASONS.items() if name in cells]
    for role, name in segments.find_segment_columns(table).items():
        roles.append(ColumnRole(name, role, "It selects a part of the file."))
    return Corpus(
        kind="manifest",
        source=path,
        recordings=recordings,
        cells=cells.drop(columns=[role.column for role in roles]),
        absent_person_count=row_ids["participant"].nunique() - recordings["participant"].nunique(),
        row_ids=row_ids,
        notes=participants.describe_merged_ids(cells["participant"]),
        headers=table.headers,
        roles=tuple(roles),
        options=options,
    )


def save_dataframe(
    frame: pd.DataFrame, output_directory: Path, options: TableOptions = DEFAULT_OPTIONS
) -> Path:
    """Writes a manifest named by its content hash. Relative paths start from the working directory."""
    table = dataclasses.replace(table_io.convert_dataframe(frame), options=options)
    cells, assigned_cells = table.cells, table_io.apply_options(table, options).cells
    if missing := ", ".join(name for name in _REQUIRED_COLUMNS if name not in assigned_cells):
        raise DataError(f"The DataFrame lacks the column(s) {missing}. It has: {', '.join(cells.columns)}.")
    has_file, (path_column,) = assigned_cells["path"] != "", table.get_assigned_columns("path") or ["path"]
    cells.loc[has_file, path_column] = _resolve_paths(cells.loc[has_file, path_column], Path.cwd())
    digest = hashlib.sha256(cells.to_csv(index=False).encode(errors="surrogateescape")).hexdigest()
    path = output_directory / f"dataframe-{digest[:16]}.csv"
    storage.write_csv(path, cells.rename(columns=table.headers))
    return path


def is_saved_dataframe(path: str | Path | None) -> bool:
    return bool(path and _SAVED_DATAFRAME_NAME.fullmatch(Path(path).name))


def get_source_id(path: str | None) -> str | None:
    """Returns the key by which --data is compared. A saved DataFrame's name is a hash of its content."""
    return Path(path).name if path and is_saved_dataframe(path) else path


def parse_recordings(table: Table, default_modality: str) -> pd.DataFrame:
    """Returns RECORDING_COLUMNS for the rows that name a file. `participant` is empty if `table` lacks it."""
    table = table.select_rows(~_is_sidecar(table.cells["path"]))
    cells, path = table.cells, table.source
    has_file = cells["path"] != ""
    if not has_file.any():
        raise DataError(f"{path} names no recording: its path column is empty.")
    rows = cells[has_file]
    for name in ("participant", "modality", "submission"):
        if name in rows:
            table_io.raise_on_invalid_row(rows[name] == "", rows, path, name, "is empty")

    modality = normalise_modality(default_modality)
    recordings = pd.DataFrame({"participant": "", "modality": modality}, cells.index)
    if "participant" in cells:
        recordings["participant"] = participants.read_participants(cells[cells["participant"] != ""], path)
    if "modality" in cells:
        recordings["modality"] = value_parsing.map_unique(cells["modality"], normalise_modality)
        is_invalid = has_file & ~recordings["modality"].str.fullmatch("[a-z][a-z0-9_]*")
        message = "is not a name of letters a-z and digits"
        table_io.raise_on_invalid_row(is_invalid, cells, path, "modality", message)
    recordings["submission"] = _assign_submissions(cells, recordings, has_file)
    recordings = recordings[has_file].assign(path=_resolve_paths(rows["path"], path.parent), excluded="")
    return recordings.join(segments.parse_segments(table.select_rows(has_file)))[RECORDING_COLUMNS]


def normalise_modality(text: str) -> str:
    """Returns the canonical name of a modality in a manifest, flag or keyword: `vowel_a` for `Vowel-A`."""
    name = table_io.normalise_header(text)
    return _MODALITY_ALIASES.get(name, name)


def _assign_submissions(cells: pd.DataFrame, recordings: pd.DataFrame, has_file: pd.Series) -> pd.Series:
    """Returns each row's submission. By default, a person's nth recording of a modality is submission n."""
    if "submission" in cells:
        keys = [recordings["participant"], participants.normalise_ids(cells["submission"])]
        return cells["submission"].groupby(keys).transform("first")
    # A row with a modality and no file is also numbered, so that later submissions stay aligned.
    numbered_rows = recordings if "modality" in cells else recordings[has_file]
    return (numbered_rows.groupby(["participant", "modality"]).cumcount() + 1).astype(str)


def _parse_splits(cells: pd.DataFrame, ids: pd.Series, recording_index: pd.Index, path: Path) -> pd.Series:
    splits = value_parsing.normalise_values(cells["split"]).replace(_SPLIT_ALIASES)
    splits = blanks.fill_blanks(splits, ids)
    splits = splits[(splits != "") | splits.index.isin(recording_index)]
    message = "is not train, dev, test or unused"
    table_io.raise_on_invalid_row(~splits.isin(_SPLIT_ALIASES), cells, path, "split", message)
    used_splits = splits[splits != "unused"]
    first_splits = used_splits.groupby(ids).transform("first")
    if (is_conflicting := used_splits != first_splits).any():
        row = is_conflicting.idxmax()
        raw_id = cells["participant"][row]
        alias = f" (as {ids[row]!r})" if raw_id != ids[row] else ""
        raise DataError(
            f"{path}, row {row}: participant {raw_id!r} is in {splits[row]} here and in {first_splits[row]} "
            f"above{alias}. That is a leak: keep each person in one split, or remove the split column."
        )
    return splits[recording_index]


def _is_sidecar(paths: pd.Series) -> pd.Series:
    """Returns a mask of the `._name` files that macOS creates beside each file that it copies."""
    return paths.str.contains(r"(?:^|[\\/])\._[^\\/]*$")


def _resolve_paths(cells: pd.Series, directory: Path) -> list[str]:
    listings: dict[str, dict[str, str]] = {}
    paths = []
    for cell in cells:
        path = cell if _WINDOWS_DRIVE.match(cell) else os.path.join(directory, cell.replace("\\", os.sep))
        paths.append(_match_unicode_form(path, listings))
    return paths


def _match_unicode_form(path: str, listings: dict[str, dict[str, str]]) -> str:
    """Returns `path` with each component in its Unicode form on disk, where `é` may be NFC or NFD."""
    parent, name = os.path.split(path)
    if path.isascii() or not name or os.path.exists(path):
        return path
    parent = _match_unicode_form(parent, listings)
    if parent not in listings:
        listings[parent] = _list_files_by_nfc_name(parent or os.curdir)
    return os.path.join(parent, listings[parent].get(unicodedata.normalize("NFC", name), name))


def _list_files_by_nfc_name(directory: str) -> dict[str, str]:
    try:
        return {unicodedata.normalize("NFC", name): name for name in os.listdir(directory)}
    except OSError, ValueError:
        return {}
