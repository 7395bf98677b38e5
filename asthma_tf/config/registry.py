"""The encoders, objectives, tasks and recipes, with the properties that `Settings` validation reads.

The built-in implementations are looked up by the same names, in `model.network`, `model.losses`, `tasks`
and `training.recipes`.
"""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

from asthma_tf.errors import SettingsError

RANDOM_WEIGHTS = "random"
CUSTOM_WEIGHTS = "own"
ALL_BLOCKS = 0  # as a value of --depth


@dataclasses.dataclass(frozen=True)
class EncoderSpec:
    weights: str | None  # the default of --weights; None if the flag is required
    weight_patterns: tuple[str, ...] = ()  # glob patterns in vggish_checkpoint/, which override the default
    supports_random_weights: bool = True
    supports_fine_tuning: bool = True
    supports_paper_head: bool = False
    supports_depth: bool = False
    learning_rate: float = 3e-5  # the default of --learning_rate when fine-tuning starts from a probe
    paper_learning_rate: float = 1e-5  # the default under --head=paper, with pretrained weights
    is_pretrained: bool = False  # whether weights that are not random are known to be pretrained
    implementation: type | None = None  # with `version`, set by `register_encoder`
    version: str = ""


@dataclasses.dataclass(frozen=True)
class ObjectiveSpec:
    needs_same_class: bool = False  # it pairs the two halves of a single-class batch
    needs_views: bool = False  # it needs two degraded views of each recording
    implementation: Callable[..., Any] | None = None  # with `version`, set by `register_objective`
    version: str = ""


@dataclasses.dataclass(frozen=True)
class TaskSpec:
    has_classes: bool  # required by same-class batches
    has_positive_class: bool  # required by --prevalence, --sensitivity, --threshold_rule and --thin


@dataclasses.dataclass(frozen=True)
class RecipeSpec:
    name: str
    description: str  # for error messages
    defaults: Mapping[str, Any]
    ignored_flags: tuple[str, ...]  # they have no effect, and are rejected
    stops_early: bool = False  # a validation set selects the epoch, and a finished run can be extended
    starts_from_probe: bool = True
    has_validation_scores: bool = True  # whether one fit gives validation scores of the model itself

    @property
    def has_epochs(self) -> bool:
        return "epochs" not in self.ignored_flags


ENCODERS = {
    "vggish": EncoderSpec(
        "https://tfhub.dev/google/vggish/1",
        ("*.ckpt", "*vggish*.tar*", "**/saved_model.pb"),
        supports_paper_head=True,
        is_pretrained=True,
    ),
    "yamnet": EncoderSpec(
        "https://tfhub.dev/google/lite-model/yamnet/classification/tflite/1?lite-format=tflite",
        ("*.tflite", "*yamnet*.tar*"),
        supports_paper_head=True,
        learning_rate=4e-4,  # its weights are large, because batch normalisation is folded into them
        paper_learning_rate=1e-4,
        is_pretrained=True,
    ),
    "resnet": EncoderSpec(RANDOM_WEIGHTS, supports_paper_head=True),
    "whisper": EncoderSpec(
        "openai/whisper-small", supports_random_weights=False, supports_depth=True, is_pretrained=True
    ),
    "wav2vec2": EncoderSpec(
        "facebook/wav2vec2-base-960h", supports_random_weights=False, supports_depth=True, is_pretrained=True
    ),
    "saved_model": EncoderSpec(None, supports_random_weights=False, supports_fine_tuning=False),
}
OBJECTIVES = {
    "rr": ObjectiveSpec(needs_same_class=True),
    "norm": ObjectiveSpec(needs_same_class=True),
    "barlow": ObjectiveSpec(needs_views=True),
}
TASKS = {
    "binary": TaskSpec(has_classes=True, has_positive_class=True),
    "regression": TaskSpec(has_classes=False, has_positive_class=False),
    "classes": TaskSpec(has_classes=True, has_positive_class=False),
}
PROBE = RecipeSpec(
    name="probe",
    description="a frozen probe, which is solved in closed form",
    defaults={"precision": "float32"},
    ignored_flags=(
        *("epochs", "patience", "batch_size", "batching", "centre", "crop_seconds"),
        *("learning_rate", "head_learning_rate", "precision"),
    ),
)
FINE_TUNE = RecipeSpec(
    name="fine_tune",
    description="fine-tuning from a probe, which runs for exactly --epochs (only --head=paper stops early)",
    defaults={"centre": True},
    ignored_flags=("patience",),
    has_validation_scores=False,
)
PAPER = RecipeSpec(
    name="paper",
    description="the paper's head, which has its own validation set",
    defaults={
        "layers": "last",
        "epochs": 100,
        "head_learning_rate": 3e-4,
        "crop_seconds": 30.0,
        "centre": True,
    },
    ignored_flags=("validation_folds",),
    stops_early=True,
    starts_from_probe=False,
)
_RESERVED_NAMES = frozenset([*ENCODERS, *OBJECTIVES, "none", "loss", "supervised", "ssl", "metadata"])


def register_encoder(
    name: str, encoder: type, weights: str = CUSTOM_WEIGHTS, version: str | int = ""
) -> None:
    """Makes a subclass of `asthma_tf.encoders.base.Encoder` available as `encoder=name`.

    `weights` is the default argument of its `create`. A run directory is reused only under the same
    `version`, so change it whenever the encoder changes.
    """
    _validate_name(name)
    ENCODERS[name] = EncoderSpec(weights, implementation=encoder, version=str(version))


def register_objective(
    name: str,
    objective: Callable[..., Any],
    same_class: bool = False,
    views: bool = False,
    version: str | int = "",
) -> None:
    """Makes a loss available as `ssl=name`. `objective` takes a `Step` and returns a scalar tensor.

    `same_class` requests batches of one class, and `views` two degraded views of each recording.
    `version` is as for `register_encoder`.
    """
    _validate_name(name)
    OBJECTIVES[name] = ObjectiveSpec(same_class, views, objective, str(version))


def _validate_name(name: str) -> None:
    if name in _RESERVED_NAMES:
        raise SettingsError(f"The name {name!r} is reserved by asthma_tf. Choose another.")
    if not re.fullmatch("[a-z][a-z0-9_]*", name):
        raise SettingsError(f"The name {name!r} must consist of lower-case letters, digits and underscores.")
