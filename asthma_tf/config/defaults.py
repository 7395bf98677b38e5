"""Resolves flag values into `Settings`: applies dependent defaults, and rejects invalid combinations."""

import difflib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from asthma_tf.config import registry
from asthma_tf.config.registry import CUSTOM_WEIGHTS, RANDOM_WEIGHTS
from asthma_tf.config.settings import OPTIONS, FlagValues, Option, Settings, expand_path, make_absolute
from asthma_tf.errors import SettingsError

LOCAL_WEIGHTS_DIRECTORY = Path("vggish_checkpoint")
DEMO_WIDTH = 0.125
DEMO_SCHEDULE = {"epochs": 25, "patience": 10, "learning_rate": 5e-4, "head_learning_rate": 1e-3}
# Until a random head has separated the classes, the gradient of rr is noise that masks the supervised one.
_SSL_WARMUP_EPOCHS = 5
# The gradient of an added loss dominates the supervised one, so a higher rate degrades the probe's score.
_SSL_RATE_DIVISOR = 40
_AUTO_VALUES = [("folds", "auto"), ("precision", "auto")]  # equivalent to omitting the flag


def parse_values(flag_values: Mapping[str, Any], options: Mapping[str, Option] = OPTIONS) -> dict[str, Any]:
    """Parses each value independently, and omits those that are None."""
    parsed = {}
    for name, value in flag_values.items():
        if name not in options:
            matches = difflib.get_close_matches(name, options, 1)
            suggestion = f" Is it {matches[0]}?" if matches else ""
            raise SettingsError(f"There is no setting {name!r}.{suggestion}")
        if value is not None:
            parser = options[name].parser
            try:
                parsed[name] = parser.parse(value)
            except (ValueError, TypeError) as error:
                raise SettingsError(f"--{name}={value}: expected {parser.syntactic_help}.") from error
    return parsed


def resolve_settings(flag_values: Mapping[str, Any]) -> Settings:
    values = dict(item for item in parse_values(flag_values).items() if item not in _AUTO_VALUES)
    ignored_flags = get_ignored_flags(values)
    settings = apply_defaults({name: value for name, value in values.items() if name not in ignored_flags})
    for name in sorted(ignored_flags & values.keys()):
        if values[name] != getattr(settings, name):
            raise SettingsError(f"--{name} has no effect on {settings.recipe.description}. Remove --{name}.")
    _validate_encoder(settings)
    _validate_objectives(settings)
    _validate_task(settings)
    if not settings.adjust_for:
        raise SettingsError("--adjust_for is empty. Pass auto, none or the names of columns.")
    if settings.modality == ():
        raise SettingsError("--modality is empty. Name a modality, or omit the flag.")
    return settings


def get_ignored_flags(flag_values: Mapping[str, Any]) -> set[str]:
    """Returns the flags that have no effect on the recipe that `flag_values` select."""
    return set(apply_defaults(dict(flag_values)).recipe.ignored_flags)


def apply_defaults(values: FlagValues) -> Settings:
    """Fills in the defaults of omitted flags, and validates no combination. Modifies `values`."""
    is_demo = "data" not in values
    encoder = values.get("encoder", Settings.encoder)
    spec = registry.ENCODERS[encoder]
    if "weights" in values:
        values["weights"] = _resolve_weights(values["weights"], encoder)
    elif is_demo and spec.supports_paper_head:
        values["weights"] = RANDOM_WEIGHTS
    else:
        values["weights"] = _find_default_weights(encoder)
    is_pretrained = values["weights"] != RANDOM_WEIGHTS

    if not spec.supports_fine_tuning:
        values.setdefault("freeze_encoder", True)
    is_from_scratch = not is_pretrained and not values.get("freeze_encoder")
    if is_from_scratch and spec.supports_paper_head and values.get("layers") != "all":
        values.setdefault("head", "paper")
    if is_demo and not is_pretrained:
        values.setdefault("width", DEMO_WIDTH)
    recipe, objectives = Settings(**values).recipe, Settings(**values).objectives
    if any(objective.needs_same_class for objective in objectives.values()):
        values.setdefault("batching", "same_class")
    if objectives and not recipe.starts_from_probe:
        values.setdefault("ssl_warmup", _SSL_WARMUP_EPOCHS)
    if recipe.starts_from_probe:
        values.setdefault("learning_rate", spec.learning_rate / (_SSL_RATE_DIVISOR if objectives else 1))
    elif is_pretrained:
        values.setdefault("learning_rate", spec.paper_learning_rate)
    elif is_demo:
        values = DEMO_SCHEDULE | values
    values = {**recipe.defaults, "equalise": is_pretrained, "drop_pauses": is_pretrained, **values}
    values.setdefault("augment", is_pretrained and _is_augmentable(Settings(**values)))
    if values.get("freeze_encoder") and not Settings(**values).needs_views:
        values["crop_seconds"] = 0.0
    return Settings(**values)


def is_url(location: str) -> bool:
    return re.match("https?://", location) is not None


def _is_augmentable(settings: Settings) -> bool:
    """Returns whether there is a probe or a trainable encoder, the only consumers of augmented views."""
    return settings.recipe.starts_from_probe or not settings.freeze_encoder


def _resolve_weights(weights: str, encoder: str) -> str:
    """Makes a local path absolute, so that a stored run does not depend on the working directory."""
    if weights in (RANDOM_WEIGHTS, CUSTOM_WEIGHTS) or is_url(weights):
        return weights
    requires_path = bool(registry.ENCODERS[encoder].weight_patterns)  # other encoders also take a model ID
    return make_absolute(weights) if requires_path or expand_path(weights).exists() else weights


def _find_default_weights(encoder: str) -> str:
    spec = registry.ENCODERS[encoder]
    for pattern in spec.weight_patterns:
        for path in sorted(LOCAL_WEIGHTS_DIRECTORY.glob(pattern)):
            return make_absolute(path.parent if path.name == "saved_model.pb" else path)
    if spec.weights is None:
        raise SettingsError(f"--encoder={encoder} needs --weights=DIRECTORY.")
    return spec.weights


def _validate_encoder(settings: Settings) -> None:
    spec, flag = registry.ENCODERS[settings.encoder], f"--encoder={settings.encoder}"
    is_pretrained = settings.weights != RANDOM_WEIGHTS
    if is_pretrained and spec.weights == RANDOM_WEIGHTS:
        raise SettingsError(f"{flag} has no pretrained weights. Remove --weights.")
    if settings.depth and not spec.supports_depth:
        raise SettingsError(f"--depth counts a transformer's blocks, and {flag} has none. Remove --depth.")
    if is_pretrained and settings.width != 1:
        raise SettingsError(f"Pretrained weights need --width=1, not {settings.width}. Add --weights=random.")
    if not is_pretrained and not spec.supports_random_weights:
        raise SettingsError(f"{flag} takes its shape from --weights, so they cannot be random.")
    if not settings.freeze_encoder and not spec.supports_fine_tuning:
        raise SettingsError(f"{flag} cannot be fine-tuned. Remove --nofreeze_encoder.")
    if not settings.recipe.starts_from_probe and not spec.supports_paper_head:
        raise SettingsError(f"{flag} does not support --head=paper. Add --head=probe.")
    if settings.augment and not _is_augmentable(settings):
        raise SettingsError("--augment has no effect with --head=paper --freeze_encoder. Remove --augment.")
    if not settings.recipe.starts_from_probe and settings.layers == "all":
        raise SettingsError("--head=paper reads the last layer only. Add --head=probe for --layers=all.")


def _validate_objectives(settings: Settings) -> None:
    objectives, flag = settings.objectives, f"--ssl={settings.ssl}"
    if any(objective.needs_same_class for objective in objectives.values()):
        if settings.batching == "mixed":
            raise SettingsError(f"{flag} pairs recordings of one class, so it cannot use --batching=mixed.")
        if settings.batch_size < 4 or settings.batch_size % 2 == 1:
            raise SettingsError(f"{flag} halves each batch, so --batch_size must be even and at least 4.")
    if settings.needs_views and settings.batch_size < 4:
        raise SettingsError(f"{flag} compares views across a batch, so --batch_size must be at least 4.")
    if objectives and settings.freeze_encoder and settings.head == "paper" and settings.encoder != "yamnet":
        raise SettingsError(
            f"{flag} acts on the embedding, and with --head=paper a frozen {settings.encoder} has "
            "nothing trainable before it. Remove --freeze_encoder, or add --head=probe."
        )
    if not objectives and settings.ssl_weight not in (0, Settings.ssl_weight):
        raise SettingsError("--ssl_weight has no effect without --ssl.")
    if not {"rr", "barlow"} & set(objectives) and settings.rr_lambda != Settings.rr_lambda:
        raise SettingsError("--rr_lambda has no effect without --ssl=rr or --ssl=barlow.")


def _validate_task(settings: Settings) -> None:
    spec, task_flag = registry.TASKS[settings.task], f"--task={settings.task}"
    if not spec.has_positive_class:
        for name in ("prevalence", "sensitivity", "threshold_rule", "thin"):
            if (value := getattr(settings, name)) != getattr(Settings, name):
                raise SettingsError(
                    f"--{name}={value} needs a positive class, and {task_flag} has none. Remove --{name}."
                )
    if settings.thin != "none" and settings.unit == "visit":
        raise SettingsError(
            f"--thin={settings.thin} drops negative people, and --unit=visit labels visits. Use --thin=none."
        )
    if not spec.has_classes and settings.batching == "same_class":
        flag = "--batching=same_class" if settings.ssl == "none" else f"--ssl={settings.ssl}"
        raise SettingsError(f"{flag} needs batches of one class, and {task_flag} has no classes.")
