"""`study` and `compare`: trains each variant and trial on one split, as an ordinary run."""

import dataclasses
import gc
import itertools
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from asthma_tf import console, storage
from asthma_tf.config import defaults, registry
from asthma_tf.config.defaults import resolve_settings
from asthma_tf.config.flags import (
    DEFAULT_TRIAL_COUNT,
    FLAG_DIRECTORY,
    find_flag_file,
    format_arguments,
    read_flag_file,
)
from asthma_tf.config.settings import FlagValues, Settings
from asthma_tf.config.table_options import TABLE_FLAGS
from asthma_tf.data.readers import manifest
from asthma_tf.errors import DataError, RunError, SettingsError, UserError
from asthma_tf.metrics.intervals import MIN_PEOPLE
from asthma_tf.report.study import Trial, write_study_results
from asthma_tf.runs import migration, prepare, selection, train
from asthma_tf.runs.directory import RunDirectory, lock_output_directory
from asthma_tf.runs.prepare import Dataset

logger = logging.getLogger(__name__)

# In the order of the paper's Table 2.
PAPER_VARIANTS = (
    *("speech", "breath", "cough", "multitask", "gradient_reversal", "resnet"),
    *("same_class", "same_class_multitask", "same_class_all3", "norm_0.1", "rr_0.1", "rr_0.2"),
)
SELECTED_RUN_NAME = "selected"
_SPLIT_FLAGS = (
    "data",
    "target",
    "task",
    *TABLE_FLAGS,
    "metadata",
    "split_seed",
    "complete_only",
    "shuffle_labels",
)
_FORMAT_VERSION = 3
_RECORD_FILE = "study.json"


@dataclasses.dataclass(frozen=True)
class _TrialSpec:
    variant: str
    run: RunDirectory
    flags: FlagValues

    @property
    def name(self) -> str:
        return f"{self.variant}/{self.run.path.name}"


def load_variants(
    definitions: Sequence[str | Path] | Mapping[str, Mapping[str, Any]],
    overrides: FlagValues,
    vary: Mapping[str, Sequence[Any]] | None = None,
    study_directory: Path | None = None,
) -> dict[str, FlagValues]:
    """Returns each variant's validated flags by name. `definitions` are flag files, or flags by name."""
    if isinstance(definitions, Mapping):
        bases = [(name, defaults.parse_values(flags)) for name, flags in definitions.items()]
    else:
        files = [file for name in definitions for file in (PAPER_VARIANTS if name == "paper" else [name])]
        bases = [_read_variant(file, is_demo="data" not in overrides) for file in files]
    vary = vary or {}
    if not bases and not vary:
        raise SettingsError("--variants or --vary is required. See --help.")
    if conflicts := vary.keys() & overrides.keys():
        raise SettingsError(f"--{min(conflicts)} is set both directly and in --vary. Remove one of them.")

    variants: dict[str, FlagValues] = {}
    for (base_name, base_flags), *values in itertools.product(bases or [("", {})], *vary.values()):
        varied_flags = dict(zip(vary, values, strict=True))
        name = _build_variant_name(base_name, varied_flags)
        if name.casefold() in map(str.casefold, [*variants, SELECTED_RUN_NAME]):
            raise SettingsError(f"The variant name {name} is duplicated or reserved. Rename the variant.")
        variants[name] = base_flags | defaults.parse_values(varied_flags) | overrides
        if variants[name].get("encoder") == "resnet":
            variants[name].pop("weights", None)  # --weights applies to the other variants

    # Stored runs list their metadata columns and untrained variants do not, so an omitted flag is skipped.
    sets_metadata = any("metadata" in flags for flags in variants.values())
    split_flags = [flag for flag in _SPLIT_FLAGS if flag != "metadata" or sets_metadata]
    # An override such as --epochs applies only to the variants that use it. If none does, it is an error.
    ignored = {name: defaults.get_ignored_flags(flags) & overrides.keys() for name, flags in variants.items()}
    for name, flags in variants.items():
        for flag in ignored[name] - set.intersection(*ignored.values()):
            del flags[flag]
        if study_directory:
            # All trials of a variant take the stored flags of the first, so that only their seeds differ.
            variants[name] = RunDirectory(study_directory / name / "trial1").merge_stored_flags(flags)
    _require_same_split(variants, split_flags)
    return variants


def run_study(
    variants: Mapping[str, FlagValues],
    overrides: FlagValues,
    study_directory: Path,
    trials: int = DEFAULT_TRIAL_COUNT,
    baseline: str | None = None,
    select: bool = False,
) -> str:
    """Returns the text of results.md. If any trial fails, raises RunError after all trials have run."""
    baseline = Path(baseline).name.removesuffix(".flags") if baseline else next(iter(variants))
    if baseline not in variants:
        raise SettingsError(f"--baseline={baseline} must be one of the variants: {', '.join(variants)}.")
    record_file = study_directory / _RECORD_FILE
    selected_run = RunDirectory(study_directory / SELECTED_RUN_NAME)
    is_new = not record_file.exists()
    if not is_new:
        storage.read_versioned_json(record_file, _FORMAT_VERSION)
    if select:
        variants = selection.add_selection_flags(variants)
    plan = []
    for index, (name, flags) in itertools.product(range(trials), variants.items()):
        if index == 0 or _is_stochastic(resolve_settings(flags)):
            run = RunDirectory(study_directory / name / f"trial{index + 1}")
            plan.append(_TrialSpec(name, run, flags | {"seed": flags.get("seed", Settings.seed) + index}))
            run.require_same_run(resolve_settings(plan[-1].flags))

    with lock_output_directory(study_directory, _RECORD_FILE):
        datasets, data_errors = _prepare_datasets(variants)
        _require_same_test_people(datasets, needs_intervals=is_new)
        for trial in plan:
            if dataset := datasets.get(trial.variant):
                settings = dataclasses.replace(dataset.settings, seed=trial.flags["seed"])
                trial.run.require_same_run(settings, dataset.fingerprint)
        storage.write_json(record_file, {"format_version": _FORMAT_VERSION, "variants": list(variants)})

        finished_runs: dict[str, list[RunDirectory]] = {name: [] for name in variants}
        errors, notices = {}, []
        for number, trial in enumerate(plan, 1):
            if message := data_errors.get(trial.variant) or _run_trial(trial, f"Run {number} of {len(plan)}"):
                errors[trial.name] = message
            else:
                finished_runs[trial.variant].append(trial.run)
        finished_runs = {name: runs for name, runs in finished_runs.items() if runs}
        if select and not errors:
            notices.append(selection.write_selected_run(finished_runs, datasets, selected_run.path))
            finished_runs[SELECTED_RUN_NAME] = [selected_run]
        if overrides:
            if "data" in overrides:
                overrides = overrides | {"data": manifest.get_source_id(overrides["data"])}
            arguments = " ".join(format_arguments(overrides))
            notices.append(f"In every row, these override the variant's own flags: {arguments}")
        if errors:
            notices.append(f"Failed, and not in the table: {', '.join(errors)}.")
        text = _write_results(study_directory, finished_runs, baseline, notices) if finished_runs else ""
    if errors:
        headline = f"{len(errors)} of {len(plan)} runs failed: {', '.join(errors)}."
        error = RunError(f"{headline} Repeat the command to retry.")
        error.add_note("\n".join(f"{name}: {message}" for name, message in errors.items()))
        raise error
    return text


def _read_variant(name: str | Path, is_demo: bool) -> tuple[str, FlagValues]:
    """Returns the variant name and the flags of a flag file."""
    path = find_flag_file(name)
    if not path.is_file():
        raise SettingsError(
            f"--variants: {name} is not a flag file, nor one of: paper, {', '.join(PAPER_VARIANTS)}."
        )
    flags = read_flag_file(path, migration.migrate_flag_file)
    if is_demo and path.resolve().parent == FLAG_DIRECTORY.resolve():
        # With the paper's learning rate and --patience, the demo's random weights would train for days.
        flags = {flag: value for flag, value in flags.items() if flag not in defaults.DEMO_SCHEDULE}
    return path.name.removesuffix(".flags"), flags


def _build_variant_name(base_name: str, varied_flags: Mapping[str, Any]) -> str:
    """Returns a name such as "rr,seed=1", without the characters that a directory name cannot contain."""
    parts = [base_name, *(f"{flag}={value}" for flag, value in varied_flags.items())]
    return re.sub(r'[\\/:*?"<>|\x00-\x1f]|^\.', "_", ",".join(part for part in parts if part)) or "_"


def _require_same_split(variants: Mapping[str, FlagValues], split_flags: Sequence[str]) -> None:
    variant_settings = {}
    for name, flags in variants.items():
        try:
            settings = resolve_settings(flags)
        except SettingsError as error:
            raise SettingsError(f"Variant {name}: {error}") from error
        variant_settings[name] = dataclasses.replace(settings, data=manifest.get_source_id(settings.data))
    if len({settings.unit == "visit" for settings in variant_settings.values()}) > 1:
        raise SettingsError("--unit=visit changes the labels, so set it for all variants or for none.")
    for flag in split_flags:
        variant_by_value = {getattr(settings, flag): name for name, settings in variant_settings.items()}
        if len(variant_by_value) > 1:
            raise SettingsError(
                f"Variants {' and '.join(variant_by_value.values())} differ in --{flag}, so they would not "
                "share one split. Set it for all of them on the command line."
            )


def _is_stochastic(settings: Settings) -> bool:
    """Returns False for a probe on a pretrained encoder, whose closed-form solution ignores the seed."""
    return settings.recipe is not registry.PROBE or settings.weights_origin != "pretrained"


def _prepare_datasets(variants: Mapping[str, FlagValues]) -> tuple[dict[str, Dataset], dict[str, str]]:
    """Returns the datasets by variant, and the error message of each variant whose data are unusable."""
    datasets, errors = {}, {}
    for name, flags in variants.items():
        settings = resolve_settings(flags)
        try:
            with console.set_log_level(logging.WARNING):
                datasets[name] = prepare.prepare_dataset(prepare.read_cohort(settings), settings, None)
        except DataError as error:
            errors[name] = error
    if not datasets:
        raise next(iter(errors.values()))
    return datasets, {name: str(error) for name, error in errors.items()}


def _require_same_test_people(datasets: Mapping[str, Dataset], needs_intervals: bool) -> None:
    """Requires equal test sets, and with `needs_intervals` enough people. Training sets may differ."""
    first_name, first_dataset = next(iter(datasets.items()))
    expected_masks = pd.concat(first_dataset.folds, axis=1, ignore_index=True) == "test"
    common_ids = set(first_dataset.cohort.recordings["participant"])
    for name, dataset in datasets.items():
        cohort, test_masks = dataset.cohort, pd.concat(dataset.folds, axis=1, ignore_index=True) == "test"
        has_same_people = dataset.fingerprint["people"] == first_dataset.fingerprint["people"]
        if not (has_same_people and test_masks.equals(expected_masks)):
            raise SettingsError(
                f"Variants {first_name} and {name} would not be tested on the same people. Use the "
                "same --folds and --unit, --thin=all for both or neither, and one --modality if the "
                "manifest has no such column."
            )
        rows = cohort.recordings[test_masks.any(axis=1)]
        common_ids &= set(rows.loc[rows["modality"].isin(cohort.modalities), "participant"])
        rows = rows[rows["participant"].isin(common_ids)]
        class_counts = cohort.task.count_by_class(rows, "unit_id")
        if needs_intervals and min(*class_counts.values(), rows["participant"].nunique()) < MIN_PEOPLE:
            remedy = "Add people." if dataset.settings.folds else "Use --folds=5, or add people."
            raise DataError(
                f"Too few people to compare variants: with {name}, the common test set has "
                f"{cohort.task.describe_counts(rows, cohort.unit)}, and an interval needs {MIN_PEOPLE} "
                f"per class. {remedy}"
            )


def _run_trial(trial: _TrialSpec, title: str) -> str:
    """Trains `trial` unless it is finished. Returns the error message, which is empty on success."""
    if trial.run.is_finished(resolve_settings(trial.flags)):
        logger.info(f"\n== {title}: {trial.name}, already finished ==")
        return ""
    logger.info(f"\n== {title}: {trial.name} ==")
    try:
        train.train_run(trial.flags, trial.run.path)
    except (UserError, OSError) as error:
        logger.info(f"Failed: {error}")
        return str(error) or type(error).__name__
    except KeyboardInterrupt as interrupt:
        interrupt.__notes__ = ["Repeat the study's command to resume."]
        raise
    finally:
        gc.collect()  # a Keras model is in reference cycles, and holds up to a gigabyte
    return ""


def _write_results(
    directory: Path, runs: Mapping[str, list[RunDirectory]], baseline: str, notices: list[str]
) -> str:
    study = {name: [_load_trial(run) for run in trials] for name, trials in runs.items()}
    summaries = [trials[0].summary for trials in study.values()]
    run_notices = dict.fromkeys(notice for summary in summaries for notice in summary.notices)
    unit = min((summary.unit for summary in summaries), key=lambda unit: unit == "recording")
    text = write_study_results(directory, study, baseline, [*run_notices, *notices], unit)
    logger.info(f"\n{text}\n\nSaved in {directory / 'results.md'}")
    return text


def _load_trial(run: RunDirectory) -> Trial:
    rows = storage.read_csv(run.path / "predictions.csv")
    summary, rows = run.read_summary(), rows[rows["split"] == "test"]
    participants = rows["participant"]
    rows = rows.assign(
        label=summary.task.parse_formatted_labels(rows["label"]),
        unit_id=participants + "\n" + rows["submission"] if summary.unit.is_longitudinal else participants,
        group_id=rows.get("group", participants),
    )
    return Trial(summary, rows.assign(fold=rows.get("fold", 1)))
