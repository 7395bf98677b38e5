"""Training history, and the .npz checkpoints from which training resumes exactly. Needs no TensorFlow.

`last.npz` holds the trained weights, the optimizer state and the history, which identifies the best epoch.
It is replaced atomically, after that epoch's `best-N.npz` is written and before the previous one is removed.
The data order and augmentation derive from the seed and the epoch, so they are not saved.
"""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zipfile import BadZipFile

import numpy as np

from asthma_tf import storage
from asthma_tf.errors import RunError

if TYPE_CHECKING:
    from asthma_tf.model.classifier import Classifier

HistoryRow = dict[str, float]
_LAST_CHECKPOINT = "last.npz"
_DEV_TITLES = {"dev_au_pr": "dev AU-PR", "dev_au_roc": "AU-ROC", "dev_pearson": "dev correlation"}


@dataclasses.dataclass(frozen=True)
class OutputPaths:
    """The destinations of one fit's checkpoints, TensorBoard events and history."""

    checkpoint_directory: Path
    tensorboard_directory: Path
    notice: str  # text for TensorBoard
    on_history: Callable[[list[HistoryRow]], None]

    def derive_paths(self, name: str) -> OutputPaths:
        """Returns subdirectories for an auxiliary fit, whose history is discarded."""
        directories = self.checkpoint_directory / name, self.tensorboard_directory / name
        return OutputPaths(*directories, self.notice, lambda _: None)


@dataclasses.dataclass
class TrainingState:
    max_epochs: int
    patience: int | None  # None for a fixed schedule, which keeps its last epoch
    history: list[HistoryRow] = dataclasses.field(default_factory=list)
    warmup_epochs: int = 0  # of --ssl_warmup; none of them is kept once there is a later epoch

    @property
    def has_early_stopping(self) -> bool:
        return self.patience is not None

    @property
    def epoch_count(self) -> int:
        return len(self.history)

    @property
    def best_epoch(self) -> int:
        """The epoch to keep. Ties, which are common on a small dev set, are broken by the lower dev loss."""
        if not self.has_early_stopping:
            return self.epoch_count
        candidates = self.history[self.warmup_epochs :] or self.history
        return int(max(candidates, key=lambda row: (_get_monitored_metric(row), -row["dev_loss"]))["epoch"])

    @property
    def is_finished(self) -> bool:
        if self.patience is None or self.epoch_count <= self.warmup_epochs:
            return self.epoch_count >= self.max_epochs
        first_best_epoch = max(self.history[self.warmup_epochs :], key=_get_monitored_metric)["epoch"]
        return self.epoch_count >= self.max_epochs or self.epoch_count - first_best_epoch >= self.patience

    def format_last_epoch(self) -> str:
        row = self.history[-1]
        parts = [f"epoch {row['epoch']:3}"]
        parts += [f"{name} {row[name]:.3f}" for name in ("supervised", "ssl", "metadata") if name in row]
        parts += [f"{title} {row[name]:.3f}" for name, title in _DEV_TITLES.items() if name in row]
        parts.append(f"{row['train_seconds']:.1f} s")
        if self.has_early_stopping and self.best_epoch == row["epoch"]:
            parts.append("*")
        return "  ".join(parts)


class CheckpointManager:
    def __init__(self, directory: Path, model: "Classifier") -> None:
        self._directory, self._last_path = directory, directory / _LAST_CHECKPOINT
        trained_ids = set(map(id, model.get_trained_weights()))
        scoring_weights = model.network.get_scoring_weights()
        self._weights = {name: value for name, value in scoring_weights.items() if id(value) in trained_ids}
        self._all_variables = self._weights | {
            f"auxiliary.{index}": weight for index, weight in enumerate(model.get_auxiliary_weights())
        }
        for name, weight in list(self._all_variables.items()):
            mean, square = model.optimizer.get_moments(weight)
            self._all_variables |= {f"adam.mean.{name}": mean, f"adam.square.{name}": square}
        self._all_variables["adam.steps"] = model.optimizer.iterations

    def restore_last(self, state: TrainingState) -> None:
        """Loads the variables and `state.history` from `last.npz`, if it exists."""
        if self._last_path.exists():
            state.history = _read_history(self._last_path)
            _restore_variables(self._last_path, self._select_variables(state))

    def restore_best(self, state: TrainingState) -> None:
        if state.has_early_stopping:
            _restore_variables(_get_best_path(self._directory, state), self._weights)

    def save_epoch(self, state: TrainingState) -> None:
        best_path = _get_best_path(self._directory, state)
        if state.has_early_stopping and state.best_epoch == state.epoch_count:
            save_arrays(best_path, self._weights)
        save_arrays(self._last_path, self._select_variables(state), json.dumps(state.history))
        for stale_path in set(self._directory.glob("best-*.npz")) - {best_path}:
            stale_path.unlink()

    def _select_variables(self, state: TrainingState) -> Mapping[str, Any]:
        """Omits the optimizer state after a fixed schedule has finished, because it cannot be extended."""
        return self._weights if state.is_finished and not state.has_early_stopping else self._all_variables


def save_arrays(path: Path, variables: Mapping[str, Any], note: str = "") -> None:
    # NumPy converts each variable just before writing it, so only one copy exists at a time.
    with storage.open_atomic_file(path) as file:
        np.savez(file, note=np.array(note), **variables)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    with _open_archive(path) as archive:
        return dict(archive)


def validate_checkpoint(directory: Path, warmup_epochs: int) -> None:
    """Reads every array that resuming from `directory` needs, which verifies the checksums."""
    last_path = directory / _LAST_CHECKPOINT
    if not last_path.exists():
        raise RunError(f"Cannot resume: checkpoint {last_path} not found. Use a new --run_dir.")
    state = TrainingState(
        max_epochs=0, patience=0, history=_read_history(last_path), warmup_epochs=warmup_epochs
    )
    for path in (last_path, _get_best_path(directory, state)):
        read_arrays(path)


def _get_monitored_metric(row: HistoryRow) -> float:
    """Returns the dev AU-PR, or the dev correlation for regression."""
    return round(row["dev_au_pr"] if "dev_au_pr" in row else row["dev_pearson"], 12)


def _get_best_path(directory: Path, state: TrainingState) -> Path:
    return directory / f"best-{state.best_epoch}.npz"


def _restore_variables(path: Path, variables: Mapping[str, Any]) -> None:
    with _open_archive(path) as archive:
        for name, variable in variables.items():
            variable.assign(archive[name])


def _read_history(path: Path) -> list[HistoryRow]:
    with _open_archive(path) as archive:
        return json.loads(str(archive["note"]))


@contextlib.contextmanager
def _open_archive(path: Path) -> Iterator[Any]:
    try:
        with np.load(path) as archive:
            yield archive
    except (BadZipFile, KeyError, ValueError, EOFError, FileNotFoundError, NotImplementedError) as error:
        raise RunError(f"{path} is corrupt ({error}). Restore it from a copy, or train again.") from error
