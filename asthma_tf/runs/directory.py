"""A run's directory: its files, its lock, and the checks that prevent its reuse by a different run."""

import contextlib
import dataclasses
import itertools
import logging
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import msgspec
import pandas as pd

from asthma_tf import storage
from asthma_tf.config import defaults
from asthma_tf.config.flags import format_arguments
from asthma_tf.config.settings import FlagValues, Settings
from asthma_tf.data.readers import manifest
from asthma_tf.errors import RunError
from asthma_tf.metrics.units import Unit
from asthma_tf.report.summary import Summary
from asthma_tf.runs import migration
from asthma_tf.tasks.binary import BinaryCalibration
from asthma_tf.training import checkpoints
from asthma_tf.training.checkpoints import HistoryRow, OutputPaths

logger = logging.getLogger(__name__)

FORMAT_VERSION = 4
_LOCK_FILE = ".lock"
_EXTENDABLE_FLAGS = ("epochs", "patience")
_DATA_DEPENDENT_FLAGS = ("modality", "metadata", "match_on", "folds")


@dataclasses.dataclass(frozen=True)
class RunRecord:
    """run.json, which is written before training starts."""

    format_version: int
    settings: dict[str, Any]
    data: dict[str, str]  # the dataset's fingerprint


@dataclasses.dataclass(frozen=True)
class RunDirectory:
    path: Path

    @property
    def record_file(self) -> Path:
        return self.path / "run.json"

    @property
    def metrics_file(self) -> Path:
        """Written last, so that it marks a finished run."""
        return self.path / "metrics.json"

    @property
    def model_directory(self) -> Path:
        return self.path / "model"

    @property
    def weights_file(self) -> Path:
        return self.model_directory / "weights.npz"

    @property
    def model_file(self) -> Path:
        return self.model_directory / "model.json"

    @property
    def seen_file(self) -> Path:
        return self.model_directory / "seen.json"

    @property
    def encoder_directory(self) -> Path:
        return self.model_directory / "encoder"

    @property
    def checkpoint_directory(self) -> Path:
        return self.path / "checkpoints"

    @property
    def tensorboard_directory(self) -> Path:
        return self.path / "tensorboard"

    def read_record(self) -> RunRecord | None:
        if not self.record_file.exists():
            return None
        content = storage.read_versioned_json(self.record_file, FORMAT_VERSION, "settings", "data")
        try:
            settings = migration.migrate_run_settings(content)
            Settings(**settings)  # raises TypeError on an unknown name
            return msgspec.convert(content | {"settings": settings}, RunRecord)
        except (TypeError, AttributeError, ValueError) as error:
            raise RunError(f"{self.record_file} is corrupt. Restore it from a backup.") from error

    def read_metrics(self) -> dict[str, Any]:
        if self.read_record() is None or not self.metrics_file.exists():
            raise RunError(f"{self.path} is not a finished run. Check the path, or resume the run.")
        return storage.read_json(self.metrics_file, "test", "checks", "notices")

    def read_summary(self) -> Summary:
        metrics, settings = self.read_metrics(), storage.read_json(self.record_file)["settings"]
        try:
            return Summary.from_json(migration.migrate_metrics(metrics, settings, self.path))
        except (KeyError, TypeError, ValueError) as error:
            raise RunError(f"{self.metrics_file} is corrupt. Restore it from a backup.") from error

    def write_calibration_rows(self, rows: pd.DataFrame, unit: Unit) -> None:
        """Writes the scores to which the exported threshold was fitted. `unit_id` is stored as `visit`."""
        rows = rows.rename(columns={"unit_id": "visit"})
        if not unit.is_longitudinal:
            rows = rows.drop(columns="visit")  # it equals `participant`
        storage.write_csv(self.model_directory / "calibration.csv", rows)

    def read_calibration_rows(self, calibration: BinaryCalibration, unit: Unit) -> pd.DataFrame:
        rows = migration.read_calibration_rows(self.path, calibration.scale, calibration.shift)
        return rows.assign(unit_id=rows["visit" if unit.is_longitudinal else "participant"])

    def merge_stored_flags(self, flag_values: Mapping[str, Any]) -> FlagValues:
        """Fills each omitted flag with its stored value. Raises RunError if `flag_values` conflict."""
        if (record := self.read_record()) is None:
            return dict(flag_values)
        stored_values = defaults.parse_values(record.settings)
        settings = defaults.apply_defaults(stored_values | dict(flag_values))
        self.require_same_run(settings)
        logger.info(f"Omitted flags take their values from {self.path / 'run.flags'}.")
        for name in settings.recipe.ignored_flags:
            stored_values.pop(name, None)
        # The stored weights include the revision of the Hugging Face model that the run started with.
        return stored_values | dict(flag_values) | {"weights": stored_values["weights"]}

    def require_same_run(self, settings: Settings, fingerprint: dict[str, str] | None = None) -> None:
        """Raises RunError if a different run is stored here.

        Before the corpus is read there is no `fingerprint`, and flags that depend on the data are skipped.
        """
        if (record := self.read_record()) is None:
            return
        if unversioned := [name for name, version in settings.registered_versions.items() if not version]:
            raise RunError(
                f"{self.path} already holds a run, and {unversioned[0]} may have changed since. Use a new "
                "directory. A directory is reused only if the code was registered with a version."
            )
        skipped_flags = ["cache_dir", *settings.recipe.ignored_flags]
        if fingerprint is None:
            skipped_flags += _DATA_DEPENDENT_FLAGS
        changes = []
        for name, value in _serialise_settings(settings).items():
            stored_value = record.settings.get(name, value)  # the run may be older than the setting
            if name not in skipped_flags and not _is_compatible(name, stored_value, value):
                changes.append(f"--{name} was {_format_flag(stored_value)} and is now {_format_flag(value)}")
        if fingerprint and not changes:
            stored_digests = fingerprint | record.data  # the run may be older than a key
            changes = [f"the {key} changed" for key in fingerprint if stored_digests[key] != fingerprint[key]]
        if changes:
            raise RunError(
                f"{self.path} holds a different run: {'; '.join(changes)}. Only --epochs and --patience "
                "can be increased for an existing run. Use a new directory."
            )

    def is_finished(self, settings: Settings) -> bool:
        if (record := self.read_record()) is None or not self.metrics_file.exists():
            return False
        names = [name for name in _EXTENDABLE_FLAGS if name not in settings.recipe.ignored_flags]
        return all(record.settings[name] == getattr(settings, name) for name in names)

    def write_record(self, settings: Settings, fingerprint: dict[str, str], fit_names: list[str]) -> None:
        """Writes run.json and run.flags. A finished run is reopened only if all its fits can resume."""
        previous = self.read_record()
        if previous and self.metrics_file.exists():
            if settings.recipe.stops_early:
                for name in fit_names:
                    checkpoints.validate_checkpoint(self.checkpoint_directory / name, settings.ssl_warmup)
            backup_name = "metrics-epochs{epochs}-patience{patience}.json".format(**previous.settings)
            self.metrics_file.replace(self.path / backup_name)
        format_version = previous.format_version if previous else FORMAT_VERSION
        record = RunRecord(format_version, _serialise_settings(settings), fingerprint)
        storage.write_json(self.record_file, dataclasses.asdict(record))
        arguments = format_arguments(dataclasses.asdict(settings))
        storage.write_text(self.path / "run.flags", "\n".join(arguments) + "\n")


class HistoryWriter:
    """Collects the epochs of every fit in history.csv. Only the chief worker writes the file."""

    def __init__(self, run: RunDirectory, has_folds: bool, notice: str, is_chief: bool) -> None:
        self._run, self._has_folds, self._notice, self._is_chief = run, has_folds, notice, is_chief
        self._history_by_fit: dict[str, pd.DataFrame] = {}

    def get_output_paths(self, fit_name: str) -> OutputPaths:
        fold_column = {"fold": fit_name.removeprefix("fold")} if self._has_folds else {}

        def update_history(rows: list[HistoryRow]) -> None:
            self._history_by_fit[fit_name] = pd.DataFrame(rows).assign(**fold_column)
            # Windows cannot replace a file that Excel has open. The next epoch retries.
            with contextlib.suppress(PermissionError):
                self._write_csv("history.csv")

        log_directory = self._run.tensorboard_directory / (fit_name if self._has_folds else "")
        checkpoint_directory = self._run.checkpoint_directory / fit_name
        return OutputPaths(checkpoint_directory, log_directory, self._notice, update_history)

    def flush(self) -> None:
        try:
            self._write_csv("history.csv")
        except PermissionError:
            self._write_csv("history-complete.csv")
            logger.info("history.csv is open in another program. See history-complete.csv for all epochs.")

    def _write_csv(self, file_name: str) -> None:
        if self._is_chief:
            tables = list(self._history_by_fit.values()) or [pd.DataFrame(columns=["epoch"])]
            storage.write_csv(self._run.path / file_name, pd.concat(tables))


def create_timestamped_directory(parent: Path) -> Path:
    timestamp = time.strftime("%Y%m%d-%H%M%S")
    for attempt in itertools.count(1):
        path = parent / (timestamp if attempt == 1 else f"{timestamp}-{attempt}")
        with contextlib.suppress(FileExistsError):
            path.mkdir(parents=True)
            break
    return path


@contextlib.contextmanager
def lock_output_directory(
    path: Path, marker_file: str | None = None, ignored_files: tuple[str, ...] = ()
) -> Iterator[None]:
    """Locks a directory that contains `marker_file`, or that is empty apart from `ignored_files`."""
    path.mkdir(parents=True, exist_ok=True)
    names = [entry.name for entry in path.iterdir() if entry.suffix != storage.PARTIAL_SUFFIX]
    unexpected = [name for name in names if name not in (_LOCK_FILE, ".DS_Store", *ignored_files)]
    if unexpected and marker_file not in names:
        raise RunError(f"{path} already holds other files, such as {unexpected[0]}. Use a new directory.")
    try:
        lock = filelock.FileLock(path / _LOCK_FILE).acquire(blocking=False)
    except filelock.Timeout as error:
        raise RunError(f"Another process has locked {path}. Wait for it, or use a new directory.") from error
    with lock:
        yield


def remove_partial_files(path: Path) -> None:
    """Deletes the incomplete files of a killed process. The caller must hold the lock on `path`."""
    for partial_path in list(path.rglob(f".*{storage.PARTIAL_SUFFIX}")):
        if partial_path.is_dir():
            shutil.rmtree(partial_path)
        else:
            partial_path.unlink(missing_ok=True)


def _is_compatible(name: str, stored_value: Any, value: Any) -> bool:
    """Returns whether a run that stored `stored_value` for the flag `name` can continue with `value`."""
    if stored_value == value or (name, value) in [("precision", "auto"), ("depth", None)]:
        return True
    if name == "data":
        return manifest.get_source_id(stored_value) == manifest.get_source_id(value)
    if name == "weights":
        return stored_value.rpartition("@")[0] == value
    return name in _EXTENDABLE_FLAGS and value > stored_value


def _serialise_settings(settings: Settings) -> dict[str, Any]:
    values = dataclasses.asdict(settings)
    return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


def _format_flag(value: object) -> str:
    return "unset" if value is None else ",".join(value) if isinstance(value, list) else str(value)
