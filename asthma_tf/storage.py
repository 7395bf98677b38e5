"""Atomic writes, versioned JSON, and CSV that is escaped against formula injection."""

import contextlib
import csv
import io
import json
import math
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from asthma_tf.errors import RunError

if TYPE_CHECKING:
    import pandas as pd

PARTIAL_SUFFIX = ".partial"


def make_partial_path(directory: Path) -> Path:
    """The name is short, since Windows limits a path to 260 characters and a SavedModel's are long."""
    return directory / f".{secrets.token_hex(4)}{PARTIAL_SUFFIX}"


def make_private_directory(path: Path) -> Path:
    """Creates a directory with mode 0o700. A missing parent is created with the same mode."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    path.mkdir(0o700, exist_ok=True)
    if path.stat().st_mode & 0o077:
        path.chmod(0o700)
    return path


@contextlib.contextmanager
def open_atomic_file(path: Path, sync: bool = True) -> Iterator[BinaryIO]:
    """Yields a file that replaces `path` on success. With `sync=False`, a power failure can corrupt it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = make_partial_path(path.parent)
    try:
        with partial_path.open("wb") as file:
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


@contextlib.contextmanager
def create_staging_directory(parent: Path) -> Iterator[Path]:
    """Yields a hidden directory to populate and rename. Removes it on exit if it was not renamed."""
    staging_directory = make_partial_path(parent)
    staging_directory.mkdir(parents=True)
    try:
        yield staging_directory
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


@contextlib.contextmanager
def create_atomic_directory(path: Path) -> Iterator[Path]:
    """Yields a directory that is renamed to `path` on success, unless another process creates it first."""
    with create_staging_directory(path.parent) as staging_directory:
        yield staging_directory
        try:
            staging_directory.rename(path)
        except OSError:
            if not path.is_dir():
                raise


def write_text(path: Path, text: str) -> None:
    with open_atomic_file(path) as file:
        file.write(text.encode(errors="surrogateescape"))


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Writes `content` atomically, with null for NaN and infinity, which JSON cannot represent."""
    strict_content = json.loads(json.dumps(content), parse_constant=lambda _: None)
    write_text(path, json.dumps(strict_content, indent=2) + "\n")


def read_json(path: Path, *required_keys: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        content = json.loads(path.read_bytes())
        if isinstance(content, dict) and content.keys() >= set(required_keys):
            return content
    raise RunError(f"{path} is corrupt, or was not written by asthma_tf. Check the path, or restore it.")


def read_versioned_json(path: Path, max_version: int, *required_keys: str) -> dict[str, Any]:
    """Validates the format version before `required_keys`, which a later version may have renamed."""
    version = read_json(path, "format_version")["format_version"]
    if version not in range(1, max_version + 1):
        message = f"{path} has format version {version}; this release reads {max_version}."
        raise RunError(f"{message} Upgrade asthma_tf.")
    return read_json(path, *required_keys)


def escape_spreadsheet_cell(value: object) -> object:
    if isinstance(value, str):
        # The csv module would not quote a lone carriage return, and a spreadsheet starts a row there.
        text = value.replace("\r", "\n")
        return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text
    return "" if isinstance(value, float) and math.isnan(value) else value


def read_csv(path: Path) -> "pd.DataFrame":
    """Reads a table that `write_csv` wrote, with ids and paths as unescaped strings."""
    import pandas as pd

    string_columns = ["participant", "submission", "path", "variant", "group", "visit"]
    try:
        table = pd.read_csv(
            path,
            dtype=dict.fromkeys(string_columns, str),
            keep_default_na=False,
            na_values=[""],
            encoding_errors="surrogateescape",
        )
    except ValueError as error:
        raise RunError(f"{path} is corrupt ({error}). Restore it from a backup.") from error
    for column in table.columns.intersection(string_columns):
        table[column] = table[column].str.replace(r"^'(?=\s*[-=+@])", "", regex=True)
    return table


def write_csv(path: Path, table: "pd.DataFrame") -> None:
    buffer = io.StringIO()
    rows = [table.columns, *table.itertuples(index=False)]
    csv.writer(buffer, lineterminator="\n").writerows(map(escape_spreadsheet_cell, row) for row in rows)
    write_text(path, buffer.getvalue())
