"""The metadata stored in an export, and the lookup of an export's directory. Needs no TensorFlow."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from asthma_tf import storage
from asthma_tf.encoders.download import WeightsOrigin
from asthma_tf.errors import RunError, SettingsError
from asthma_tf.metrics.units import Unit
from asthma_tf.tasks import TASK_TYPES, Task, create_task
from asthma_tf.tasks.base import Calibration
from asthma_tf.tasks.binary import BinaryCalibration

FORMAT_VERSION = 4
METADATA_FILE = Path("assets.extra", "asthma_tf.json")


@dataclasses.dataclass(frozen=True)
class ModelMetadata:
    """Distributed with the model, so it holds no participant's data and no local path."""

    target: str
    task: str
    classes: list[str]  # in the order of the outputs; empty unless the task is classes
    modalities: Annotated[list[str], msgspec.Meta(min_length=1)]
    encoder: str
    width: float
    calibration: Calibration
    corpus: str
    training: dict[str, Any]  # the variant's flags
    people: dict[str, list[int]]  # by partition, in the order of the task's `get_class_masks`
    scores: dict[str, float | None]  # the run's test scores, per recording
    findings: list[str]
    notices: list[str]  # warnings that the model is invalid, for synthetic data or shuffled labels
    metrics: dict[str, Any]  # see `model_card.get_stored_scores`
    folds: int
    fitted_on_everyone: bool
    sensitivity: float | None  # the threshold's target
    threshold_rule: str  # applies if `sensitivity` is None
    checks_familiarity: bool
    head: str
    layers: str
    normalise_level: bool
    drop_pauses: bool
    drop_beeps: bool
    reference_spectrum: list[float]  # the target of --equalise; empty without that flag
    encoder_shape: dict[str, Any]  # the arguments of Encoder.rebuild
    weights: WeightsOrigin
    sounds: str  # a description of `modalities`, for the card
    failures: list[str]  # findings that the threshold or the calibration fails on the test set
    # After --calibrate_on: the number of people per class, and the id of their list in the run.
    local_people: list[int] = dataclasses.field(default_factory=list)
    local_people_id: str = ""
    cautions: list[str] = dataclasses.field(default_factory=list)  # the findings that qualify the verdict
    format_version: int = FORMAT_VERSION

    def write(self, path: Path) -> None:
        storage.write_json(path, dataclasses.asdict(self) | {"format_version": FORMAT_VERSION})

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> ModelMetadata:
        """Raises KeyError, TypeError or ValueError if `stored` is invalid."""
        calibration = msgspec.convert(stored["calibration"], TASK_TYPES[stored["task"]].calibration_type)
        if not np.isfinite(np.hstack(list(vars(calibration).values()))).all():
            raise ValueError("calibration is not finite")
        return msgspec.convert(stored | {"calibration": calibration}, cls)

    @property
    def label_task(self) -> Task:
        return create_task(self.task, self.classes)

    @property
    def unit(self) -> Unit:
        return Unit(self.metrics["unit"])

    def get_binary_calibration(self, flag: str) -> BinaryCalibration:
        """Returns the calibration. Raises SettingsError, naming `flag`, unless the task is binary."""
        if not isinstance(self.calibration, BinaryCalibration):
            raise SettingsError(f"--{flag} needs a positive class, and --task={self.task} has none.")
        return self.calibration

    @property
    def has_tested_threshold(self) -> bool:
        return not self.local_people and self.sensitivity == self.metrics["target_sensitivity"]

    def shift_to_prevalence(self, prevalence: float | None) -> ModelMetadata:
        if prevalence is None:
            return self
        if not 0 < prevalence < 1:
            raise SettingsError(f"prevalence must be between 0 and 1, not {prevalence}")
        calibration = self.get_binary_calibration("prevalence").shift_to_prevalence(prevalence)
        metrics = self.metrics | {"stated_prevalence": prevalence}
        return dataclasses.replace(self, calibration=calibration, metrics=metrics)


def get_input_prefixes(modalities: Sequence[str]) -> list[str]:
    """Returns the prefix of each modality's input names, in every export format."""
    return [""] if len(modalities) == 1 else [f"{modality}_" for modality in modalities]


def get_waveform_input_names(modalities: Sequence[str]) -> list[str]:
    return [f"{prefix}waveform" for prefix in get_input_prefixes(modalities)]


def list_versions(directory: Path) -> list[int]:
    return sorted(int(entry.name) for entry in directory.glob("[0-9]*") if entry.name.isdecimal())


def find_export(directory: Path) -> Path:
    """Returns `directory` if it is an export, else the newest version in it or in its export/."""
    for base in (directory, directory / "export"):
        for candidate in [base, *(base / str(version) for version in reversed(list_versions(base)))]:
            if (candidate / METADATA_FILE).is_file():
                return candidate
    if (directory / "run.json").exists():
        raise RunError(f"{directory} has no export. Finish the run, or use python -m asthma_tf.export.")
    raise RunError(f"{directory} is neither a run nor an export of asthma_tf.")
