"""Declares each setting of a run once, with the absl parser for both its flag and its Python keyword.

`parse` raises ValueError or TypeError, and `syntactic_help` names the values that are valid.
"""

import dataclasses
import math
import os
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import platformdirs
from absl import flags

from asthma_tf.config import registry
from asthma_tf.config.registry import RANDOM_WEIGHTS
from asthma_tf.config.table_options import (
    TABLE_FLAGS,
    ColumnRolesParser,
    MissingValuesParser,
    RangeParser,
    TableOptions,
)

_ON_IF_PRETRAINED = " Default: on, unless the weights are random."
CORPUS_SETTINGS = ("data", "target", "task", *TABLE_FLAGS, "metadata", "max_unusable", "cache_dir")
SPLIT_SETTINGS = ("split_seed", "thin", "complete_only", "folds", "shuffle_labels", "unit")

ADJUST_AUTO, ADJUST_NONE = ("auto",), ("none",)

FlagValues = dict[str, Any]


def expand_path(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises on an unknown user)


def make_absolute(path: str | os.PathLike[str]) -> str:
    return str(expand_path(path).absolute())


class TextParser(flags.ArgumentParser):
    """Parses text or a path object, and passes it through `convert`."""

    def __init__(self, syntactic_help: str, convert: Callable = str, allow_empty: bool = False) -> None:
        self.syntactic_help, self._convert, self._allow_empty = syntactic_help, convert, allow_empty

    def parse(self, argument: Any) -> Any:
        if not (os.fspath(argument) or self._allow_empty):
            raise ValueError(argument)
        return self._convert(os.fspath(argument))


class _ScalarParser(flags.ArgumentParser):
    """A mixin that parses a Python or NumPy scalar as its text, so that a keyword behaves like its flag."""

    def parse(self, argument: Any) -> Any:
        return super().parse(str(argument))


class _CountParser(_ScalarParser, TextParser):
    """Parses a count, or a word such as `auto`, with `convert`."""


class BooleanParser(_ScalarParser, flags.BooleanParser):
    syntactic_help = "true or false"


class IntegerParser(_ScalarParser, flags.IntegerParser):
    def __init__(self, minimum: int) -> None:
        super().__init__(minimum, 2**31 - 1)
        self.syntactic_help = f"an integer of at least {minimum}"


class FloatParser(_ScalarParser, flags.FloatParser):
    """Adds open ranges to absl's parser, and rejects NaN and infinity."""

    def __init__(self, syntactic_help: str, is_valid: Callable[[float], bool]) -> None:
        super().__init__()
        self.syntactic_help, self._is_valid = syntactic_help, is_valid

    def is_outside_bounds(self, value: float) -> bool:
        return not (math.isfinite(value) and self._is_valid(value))


class ChoiceParser(flags.ArgumentParser):
    """Applies absl's EnumParser to `choices`, which may be a registry that is extended after import."""

    def __init__(self, choices: Collection[str]) -> None:
        self.choices = choices

    @property
    def syntactic_help(self) -> str:  # type: ignore[override]
        return f"one of {', '.join(self.choices)}"

    def parse(self, argument: Any) -> str:
        return flags.EnumParser(self.choices, case_sensitive=False).parse(str(argument))


class NameListParser(flags.BaseListParser):
    """Splits at every comma. absl's ListParser reads CSV, which would alter a column name with quotes."""

    def parse(self, argument: Any) -> Any:
        names = super().parse(os.fspath(argument)) if isinstance(argument, str | os.PathLike) else argument
        return tuple(filter(None, (os.fspath(name).strip() for name in names)))


class VariationParser(flags.ArgumentParser):
    """Parses lists by setting, or texts such as `ssl=none,rr+barlow`, where + denotes a comma."""

    syntactic_help = "NAME=VALUE,VALUE, once for each flag"

    def parse(self, argument: Any) -> dict[str, list[Any]]:
        if isinstance(argument, Mapping):
            return {
                name: list(NAMES.parse(values) if isinstance(values, str) else values)
                for name, values in argument.items()
            }
        variations: dict[str, list[Any]] = {}
        for variation in [argument] if isinstance(argument, str) else argument:
            name, _, values = variation.partition("=")
            if not NAMES.parse(values) or name in variations:
                raise ValueError(variation)
            variations[name] = [re.sub(r"\+(?=[a-z])", ",", value) for value in NAMES.parse(values)]
        return variations


TEXT = TextParser("text that is not empty")
PATH = TextParser("a path that is not empty", expand_path)
ABSOLUTE_PATH = TextParser(PATH.syntactic_help, make_absolute)
BOOLEAN = BooleanParser()
NAMES = NameListParser(",", "comma")
VARIATIONS = VariationParser()
POSITIVE = FloatParser("a number above 0", lambda value: value > 0)
NON_NEGATIVE = FloatParser("a number of at least 0", lambda value: value >= 0)
FRACTION = FloatParser("a fraction between 0 and 1, such as 0.08", lambda value: 0 < value < 1)


@dataclasses.dataclass(frozen=True)
class Option:
    parser: flags.ArgumentParser
    help: str


def _define_flag(default: Any, parser: flags.ArgumentParser, description: str) -> Any:
    """Returns a dataclass field. `{}` in `description` is replaced with `default`."""
    option = Option(parser, description.replace("{}", str(default)))
    return dataclasses.field(default=default, metadata={"option": option})


def _parse_fold_count(text: str) -> int:
    if not text.isdecimal() or int(text) == 1:
        raise ValueError(text)
    return int(text)


def _parse_folds(text: str) -> int | str:
    if not any(character.isalpha() for character in text):
        return _parse_fold_count(text)
    return "auto" if text.lower() == "auto" else text


def _parse_depth(text: str) -> int:
    return registry.ALL_BLOCKS if text.lower() == "all" else IntegerParser(0).parse(text)


class _ObjectivesParser(ChoiceParser):
    """Parses a list of objectives into sorted, comma-separated text."""

    @property
    def syntactic_help(self) -> str:  # type: ignore[override]
        return f"none, or a list of {', '.join(self.choices)}"

    def parse(self, argument: Any) -> str:
        names = {name.lower() for name in NAMES.parse(argument)} - {"none"}
        return ",".join(sorted(map(super().parse, names), reverse=True)) or "none"


@dataclasses.dataclass(frozen=True)
class Settings:
    """Create it with `defaults.resolve_settings`, which applies dependent defaults and validates it."""

    data: str | None = _define_flag(
        None, ABSOLUTE_PATH, "A corpus directory or a manifest (.csv, .tsv, .xlsx)."
    )
    target: str = _define_flag(
        "asthma",
        TEXT,
        "The label: a column, or COLUMN=VALUE such as sex=female or asthma=1:no=2, or a threshold on "
        "a number, such as 'fev1<70'. Default: {}.",
    )
    task: str = _define_flag("binary", ChoiceParser(registry.TASKS), "The type of the label. Default: {}.")
    columns: tuple[str, ...] | None = _define_flag(
        None,
        ColumnRolesParser(),
        "The columns that have our roles, such as start:'Begin Time',visit:spirometry_no. "
        "ROLE: with no column means that none has the role. Default: inferred from the headers.",
    )
    missing_values: tuple[str, ...] | None = _define_flag(
        None,
        MissingValuesParser(),
        "Further codes that mean no value, such as 999,-3. If it is empty, only blank labels are missing. "
        "Default: the usual codes, such as unknown, TBC and -99.",
    )
    label_range: str | None = _define_flag(
        None,
        RangeParser(),
        "The range of a numeric label's real values, such as 0.3:8. Any other value is no label. "
        "Default: an outlier stops the command.",
    )
    modality: tuple[str, ...] | None = _define_flag(
        None, NAMES, "One or more, such as speech,breath,cough. Default: speech, or the only one."
    )
    metadata: tuple[str, ...] | None = _define_flag(
        None,
        NAMES,
        "Columns to stratify and run --aux on, and of the first baseline. Default: categories and numbers.",
    )
    match_on: tuple[str, ...] | None = _define_flag(
        None,
        NAMES,
        "Columns that the matched test set balances. "
        "Default: age, sex, smoking, language, and the site or device, where present.",
    )
    max_unusable: float = _define_flag(
        0.34, FRACTION, "Maximum unusable fraction of the audio, or of a class. Default: {}."
    )
    split_seed: int = _define_flag(0, IntegerParser(0), "Seed of the partitions. Default: {}.")
    thin: str = _define_flag(
        "none",
        ChoiceParser(["none", "train", "all"]),
        "Partitions to undersample to two negatives per positive. Default: {}.",
    )
    complete_only: bool = _define_flag(
        False, BOOLEAN, "Validate and test only on submissions with speech, breath and cough."
    )
    folds: int | str | None = _define_flag(
        None,
        _CountParser("at least 2, 0 for no folds, auto or a column", _parse_folds),
        "Cross-validate over this many folds of people, or 0 for one test set. A column, such as site, "
        "leaves each of its values out in turn. "
        "Default: auto, which is 5 where one test set would hold under 50 people of a class.",
    )
    final_fit: bool = _define_flag(
        True, BOOLEAN, "Export a model fitted on all people, instead of fold 1's. Default: on."
    )
    shuffle_labels: int | None = _define_flag(
        None, IntegerParser(0), "Seed for shuffling labels between people or visits, as a negative control."
    )
    unit: str = _define_flag(
        "person",
        ChoiceParser(["person", "visit", "recording"]),
        "The unit of a label and a score. With visit, a person's label may change over time, and people "
        "still have equal weight. With recording, recordings have equal weight. Default: {}.",
    )
    encoder: str = _define_flag("vggish", ChoiceParser(registry.ENCODERS), "Default: {}.")
    width: float = _define_flag(
        1.0,
        FloatParser("a number above 0, up to 1", lambda width: 0 < width <= 1),
        "Scales the encoder's channels; below 1 needs --weights=random. Default: {}.",
    )
    weights: str = _define_flag(
        RANDOM_WEIGHTS,
        TEXT,
        "A path, a URL, a Hugging Face ID or ID@REVISION for whisper and wav2vec2, or 'random'. "
        "Default: the weights in vggish_checkpoint/, else the publisher's.",
    )
    depth: int | None = _define_flag(
        None,
        _CountParser("a number of blocks, or all", _parse_depth),
        "Number of transformer blocks to load and use, or 'all'. "
        "Default: half for whisper, and a third for wav2vec2.",
    )
    freeze_encoder: bool = _define_flag(False, BOOLEAN, "Embed each recording once; fit only the head.")
    head: str = _define_flag(
        "probe",
        ChoiceParser(["probe", "paper"]),
        "A regularised linear model that fine-tuning starts from, or the paper's two dense layers "
        "with random initial weights. Default: probe, unless the encoder trains from scratch.",
    )
    layers: str = _define_flag(
        "all", ChoiceParser(["all", "last"]), "Encoder layers to pool. Default: {}; last for --head=paper."
    )
    normalise_level: bool = _define_flag(
        True, BOOLEAN, "Normalise the level, so that scores are invariant to gain. Default: on."
    )
    augment: bool = _define_flag(
        False, BOOLEAN, "Also train on views that simulate other phones and rooms." + _ON_IF_PRETRAINED
    )
    equalise: bool = _define_flag(
        False, BOOLEAN, "Remove the device's frequency response from each recording." + _ON_IF_PRETRAINED
    )
    drop_pauses: bool = _define_flag(
        False,
        BOOLEAN,
        "Remove silence, and an app's beep at either end, so that neither affects the score."
        + _ON_IF_PRETRAINED,
    )
    adjust_for: tuple[str, ...] = _define_flag(
        ADJUST_AUTO,
        NAMES,
        "Columns whose effect training removes, or none. They are never "
        "needed to score. Default: auto, which "
        "adjusts for the site, device or platform where that improves the balanced out-of-fold score.",
    )
    aux: str = _define_flag(
        "none",
        ChoiceParser(["none", "multitask", "gradient_reversal"]),
        "Auxiliary metadata outputs. Default: {}.",
    )
    ssl: str = _define_flag(
        "none",
        _ObjectivesParser(registry.OBJECTIVES),
        "Added losses: rr (the paper's), norm, barlow, or rr,barlow. Default: {}.",
    )
    ssl_weight: float = _define_flag(0.1, NON_NEGATIVE, "Weight of the --ssl losses. Default: {}.")
    ssl_warmup: int = _define_flag(
        0,
        IntegerParser(0),
        "Epochs over which that weight rises from 0. Early stopping starts after them. "
        "Default: {}; 5 under --head=paper.",
    )
    rr_lambda: float = _define_flag(
        0.005, NON_NEGATIVE, "Weight of the off-diagonal term of rr and barlow. Default: {}."
    )
    batching: str = _define_flag(
        "mixed", ChoiceParser(["mixed", "same_class"]), "Default: same_class if a loss needs it, else {}."
    )
    centre: bool = _define_flag(
        False,
        BOOLEAN,
        "Centre the input of the paper's head. With same-class batches, also take two batches of different "
        "classes in each step, and subtract their mean embedding in the --ssl losses. Default: on.",
    )
    batch_size: int = _define_flag(8, IntegerParser(1), "Recordings per batch, on each replica. Default: {}.")
    epochs: int = _define_flag(
        2, IntegerParser(1), "Epochs of fine-tuning. Default: {}; with --head=paper, at most 100."
    )
    patience: int = _define_flag(
        15, IntegerParser(1), "With --head=paper, the early-stopping patience in epochs. Default: {}."
    )
    validation_folds: int = _define_flag(
        0,
        _CountParser("at least 2, or 0 for no folds", _parse_fold_count),
        "Number of inner cross-validation folds of the training people, which give validation scores. "
        "Default: 0, and then a fine-tuned model has only those of its starting probe.",
    )
    learning_rate: float = _define_flag(
        1e-4,
        POSITIVE,
        "The encoder's learning rate. Default: 4e-4 for yamnet and 3e-5 for the others, or a fortieth of "
        "that with --ssl. Under --head=paper: 1e-5, or {} for yamnet and for random weights.",
    )
    head_learning_rate: float = _define_flag(
        1e-4, POSITIVE, "The head's learning rate. Default: {}; 3e-4 under --head=paper."
    )
    crop_seconds: float = _define_flag(
        4.8,
        FloatParser("at least 0.3, or 0 for no cropping", lambda seconds: seconds == 0 or seconds >= 0.3),
        "Length of the random training crop; 0 for whole recordings. Default: {}; 30 under --head=paper.",
    )
    seed: int = _define_flag(
        0, IntegerParser(0), "Seed of the initial weights, batches and masks. Default: {}."
    )
    prevalence: float | None = _define_flag(
        None, FRACTION, "Fraction of positives to calibrate to. Default: that of the training set."
    )
    sensitivity: float | None = _define_flag(
        None, FRACTION, "Target sensitivity of the threshold. Default: by --threshold_rule."
    )
    threshold_rule: str = _define_flag(
        "balanced",
        ChoiceParser(["balanced", "f1"]),
        "The threshold weighs sensitivity and specificity equally, or has the best macro F1, as in the "
        "paper. Default: {}.",
    )
    precision: str = _define_flag(
        "auto",
        ChoiceParser(["auto", "float32", "bfloat16"]),
        "Default: {}, bfloat16 where the hardware has it.",
    )
    distribute: str = _define_flag(
        "off", ChoiceParser(["off", "mirrored", "multi_worker"]), "Use several GPUs or machines. Default: {}."
    )
    cache_dir: str = _define_flag(
        platformdirs.user_cache_dir("asthma_tf"),
        ABSOLUTE_PATH,
        "Caches audio, features and downloads. Default: the user's cache directory.",
    )

    @property
    def table_options(self) -> TableOptions:
        return TableOptions.from_flags(vars(self))

    @property
    def objectives(self) -> dict[str, registry.ObjectiveSpec]:
        return {name: registry.OBJECTIVES[name] for name in self.ssl.split(",") if name != "none"}

    @property
    def registered_versions(self) -> dict[str, str]:
        """The versions of the user-registered encoder and objectives, by name. A version may be empty."""
        specs: list[tuple] = [(self.encoder, registry.ENCODERS[self.encoder]), *self.objectives.items()]
        return {name: spec.version for name, spec in specs if spec.implementation}

    @property
    def weights_origin(self) -> str:
        """A phrase for reports. The origin of a user-registered encoder's weights is unknown."""
        if self.weights == RANDOM_WEIGHTS:
            return "randomly initialised"
        return "pretrained" if registry.ENCODERS[self.encoder].is_pretrained else "user-supplied"

    @property
    def needs_views(self) -> bool:
        return any(objective.needs_views for objective in self.objectives.values())

    @property
    def batches_per_step(self) -> int:
        """On each replica. The mean embedding of a single class would contain the class difference."""
        return 2 if self.centre and self.batching == "same_class" else 1

    @property
    def recipe(self) -> registry.RecipeSpec:
        if self.head == "paper":
            return registry.PAPER
        is_probe_only = self.freeze_encoder and self.ssl == "none" and self.aux == "none"
        return registry.PROBE if is_probe_only else registry.FINE_TUNE


OPTIONS: Mapping[str, Option] = {
    field.name: field.metadata["option"] for field in dataclasses.fields(Settings)
}
