"""`study --select`: selects a variant in each fold by its validation scores, and tests that selection."""

import dataclasses
import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pandas as pd

from asthma_tf import storage
from asthma_tf.config.defaults import resolve_settings
from asthma_tf.config.settings import FlagValues
from asthma_tf.data import examples, summary
from asthma_tf.errors import RunError, SettingsError
from asthma_tf.evaluation.evidence import FoldResult, ProbeDiagnostics, ScoredExamples, ValidationSource
from asthma_tf.metrics.intervals import MIN_PEOPLE
from asthma_tf.metrics.units import Unit
from asthma_tf.metrics.variance import Sample
from asthma_tf.runs import loading, prepare, reporting
from asthma_tf.runs.directory import RunDirectory
from asthma_tf.runs.prepare import Dataset
from asthma_tf.runs.reporting import ExportedModel
from asthma_tf.serving import model_card
from asthma_tf.serving.metadata import METADATA_FILE, ModelMetadata, list_versions
from asthma_tf.tasks import Task
from asthma_tf.tasks.base import Calibration
from asthma_tf.training import checkpoints
from asthma_tf.training.adjustment import Adjustment, add_balancing_weights

_SCORES_FILE = "scores.npz"
_DEFAULT_FOLDS, _DEFAULT_VALIDATION_FOLDS = 5, 3
_COPIED_FILES = ["run.json", "run.flags", "history.csv", "recordings.csv", "partitions.md"]


class StoredScores(NamedTuple):
    folds: list[FoldResult]
    exported_validation: ScoredExamples


def save_fold_scores(
    run: RunDirectory, folds: Sequence[FoldResult], exported_validation: ScoredExamples, task: Task
) -> None:
    """Stores each row under its index in the dataset, which the run's fingerprint keeps constant."""
    scores: dict[str, ScoredExamples | None] = {"shipped": exported_validation}
    for index, fold in enumerate(folds):
        scores |= {f"dev{index}": fold.dev, f"test{index}": fold.test, f"probe{index}": fold.starting_probe}
        scores[f"unadjusted{index}"] = fold.unadjusted
        scores |= {f"modality{index}.{name}": scored for name, scored in fold.by_modality.items()}
    diagnostics = msgspec.to_builtins([fold.probe_diagnostics for fold in folds])
    arrays: dict[str, Any] = {"probe_diagnostics": json.dumps(diagnostics)}
    arrays["adjusted_columns"] = json.dumps([fold.adjusted_columns for fold in folds])
    for name, scored in scores.items():
        if scored:
            arrays |= {f"{name}.{column}": scored.rows[column].to_numpy() for column in task.stored_columns}
            arrays[f"{name}.index"] = scored.rows.index.to_numpy(int)
            if name.startswith(("shipped", "dev", "test", "probe")):  # the report reads no other embeddings
                arrays[f"{name}.embeddings"] = scored.embeddings
    note = [(vars(fold.calibration), fold.best_epoch) for fold in folds]
    checkpoints.save_arrays(run.model_directory / _SCORES_FILE, arrays, json.dumps(note))


def load_fold_scores(run: RunDirectory, dataset: Dataset) -> StoredScores:
    """Inverts `save_fold_scores`. Only the validation and test scores are required."""
    path = run.model_directory / _SCORES_FILE
    if not path.exists():
        raise RunError(f"--select needs the validation scores, but {path} is missing. Use a new --study_dir.")
    task, all_rows = dataset.cohort.task, examples.build_examples(dataset.cohort).rows
    arrays = checkpoints.read_arrays(path)

    def read_scores(name: str, split: str, fold_number: int, calibration: Calibration) -> ScoredExamples:
        rows = all_rows.loc[arrays[f"{name}.index"]].assign(split=split, fold=fold_number)
        rows = rows.assign(**{column: arrays[f"{name}.{column}"] for column in task.stored_columns})
        return ScoredExamples(task.restore_outputs(rows, calibration), arrays.get(f"{name}.embeddings"))

    diagnostics_json = json.loads(str(arrays.get("probe_diagnostics", "[]")))
    diagnostics = msgspec.convert(diagnostics_json, list[ProbeDiagnostics | None])
    folds, adjusted_columns = [], json.loads(str(arrays.get("adjusted_columns", "[]")))
    for index, (stored_calibration, best_epoch, *_) in enumerate(json.loads(str(arrays["note"]))):
        calibration = msgspec.convert(stored_calibration, task.calibration_type)
        number, is_training = index + 1, dataset.folds[index][all_rows.index] == "train"
        has_probe = f"probe{index}.index" in arrays
        modalities = [name for name in dataset.cohort.modalities if f"modality{index}.{name}.index" in arrays]
        columns = tuple(adjusted_columns[index]) if adjusted_columns else ()
        fold = FoldResult(
            test=read_scores(f"test{index}", "test", number, calibration),
            dev=read_scores(f"dev{index}", "dev", number, calibration),
            train=all_rows[is_training].assign(split="train", fold=number),
            calibration=calibration,
            starting_probe=read_scores(f"probe{index}", "test", number, calibration) if has_probe else None,
            adjusted_columns=columns,
            unadjusted=read_scores(f"unadjusted{index}", "test", number, calibration) if columns else None,
            best_epoch=best_epoch,
            probe_diagnostics=diagnostics[index] if diagnostics else None,
            by_modality={
                name: read_scores(f"modality{index}.{name}", "test", number, calibration)
                for name in modalities
            },
        )
        folds.append(fold)
    return StoredScores(
        folds, read_scores("shipped", "dev", 0, loading.read_model_metadata(run.model_file).calibration)
    )


def add_selection_flags(variants: Mapping[str, FlagValues]) -> dict[str, FlagValues]:
    """Returns `variants` with the defaults of --folds and --validation_folds that --select needs."""
    variant_settings = {name: resolve_settings(flags) for name, flags in variants.items()}
    if not all(settings.final_fit for settings in variant_settings.values()):
        raise SettingsError("--select exports the final fit of the best variant. Remove --nofinal_fit.")
    # A fine-tuned variant needs validation folds. For a fair comparison, the probes then get them too.
    needs_refits = any(not settings.recipe.has_validation_scores for settings in variant_settings.values())
    variant_flags = {name: dict(flags) for name, flags in variants.items()}
    for name, settings in variant_settings.items():
        if settings.folds is None and "split" not in prepare.read_cohort(settings).all_recordings:
            variant_flags[name]["folds"] = _DEFAULT_FOLDS  # only a cross-validated run has a final fit
        if needs_refits and "validation_folds" not in settings.recipe.ignored_flags:
            variant_flags[name]["validation_folds"] = settings.validation_folds or _DEFAULT_VALIDATION_FOLDS
    return variant_flags


def choose_best_variant(validations: Mapping[str, Sequence[ScoredExamples]], task: Task, unit: Unit) -> str:
    """Returns the variant with the highest mean validation AU-ROC or correlation. The loss breaks ties.

    Under --unit=visit the metric is computed within people, if enough of their labels change.
    Variants may have different validation people. If enough are common to all, only those are used.
    """
    tables = [scored.rows for trials in validations.values() for scored in trials]
    common_ids = set.intersection(*(set(rows["participant"]) for rows in tables))
    common_counts = task.count_by_class(tables[0][tables[0]["participant"].isin(common_ids)])

    def compute_sort_key(name: str) -> tuple[float, float]:
        trial_rows = [scored.rows for scored in validations[name]]
        if min(common_counts.values()) >= MIN_PEOPLE:
            trial_rows = [rows[rows["participant"].isin(common_ids)] for rows in trial_rows]
        score, loss = np.mean([_compute_score_and_loss(rows, task, unit) for rows in trial_rows], axis=0)
        return round(score, 12), -loss

    return max(validations, key=compute_sort_key)


def write_selected_run(
    runs: Mapping[str, Sequence[RunDirectory]], datasets: Mapping[str, Dataset], output_directory: Path
) -> str:
    """Writes a finished run from the first trial of each selected variant. Returns a notice naming them."""
    validation_sources = {run.read_summary().validation_source for trials in runs.values() for run in trials}
    if ValidationSource.STARTING_PROBE in validation_sources:
        raise SettingsError(
            "A fine-tuned variant has no validation scores of its own. Use a new --study_dir."
        )
    scores = {
        name: [load_fold_scores(run, datasets[name]) for run in trials] for name, trials in runs.items()
    }
    first_dataset = next(iter(datasets.values()))
    task, unit = first_dataset.cohort.task, first_dataset.cohort.unit
    fold_variants = []
    for index in range(len(first_dataset.folds)):
        folds = {name: [trial.folds[index] for trial in trials] for name, trials in scores.items()}
        validations = {name: [fold.dev for fold in trials if fold.dev] for name, trials in folds.items()}
        columns = {name for trials in folds.values() for fold in trials for name in fold.adjusted_columns}
        fold_variants.append(
            choose_best_variant(_balance_validations(validations, datasets, columns), task, unit)
        )
    selected_folds = [scores[name][0].folds[index] for index, name in enumerate(fold_variants)]
    validations = {name: [trial.exported_validation for trial in trials] for name, trials in scores.items()}
    models = [loading.read_model_metadata(run.model_file) for trials in runs.values() for run in trials]
    columns = {name for model in models for name in model.training.get("adjusted_for", ())}
    exported_variant = choose_best_variant(_balance_validations(validations, datasets, columns), task, unit)
    source, dataset = runs[exported_variant][0], datasets[exported_variant]
    notice = (
        f"The variant was selected among {len(runs)} by the training people alone, and its scores are those "
        f"of that procedure. The folds chose {'; '.join(fold_variants)}. "
        f"The exported model is {exported_variant}."
    )
    if not dataset.settings.folds:
        notice += (
            " Without folds it is fitted on the training people only; --folds=5 would fit it on everyone."
        )

    metadata, best_epoch = loading.read_model_metadata(source.model_file), source.read_metrics()["best_epoch"]
    validation_source = source.read_summary().validation_source
    exported_model = ExportedModel(
        metadata.calibration,
        validations[exported_variant][0],
        validation_source,
        best_epoch,
        metadata.weights,
        metadata.encoder_shape,
        tuple(metadata.training.get("adjusted_for", ())),
    )
    with storage.create_staging_directory(output_directory.parent) as staging_directory:
        staged_run = RunDirectory(staging_directory)
        report = reporting.report_run(dataset, selected_folds, exported_model, staged_run.path, [notice])
        results = model_card.get_result_fields(report.summary)
        results["findings"].append(f"It was selected among {len(runs)} variants; the scores allow for that.")
        summary.write_screening_tables(dataset.cohort, staged_run.path)
        _copy_model(source, staged_run, dataclasses.replace(metadata, **results))
        selection = {"variants": list(runs), "by_fold": fold_variants, "exported": exported_variant}
        storage.write_json(staged_run.metrics_file, report.metrics | {"selection": selection})
        _publish_run(staged_run, output_directory)
    return notice


def _balance_validations(
    validations: Mapping[str, list[ScoredExamples]], datasets: Mapping[str, Dataset], columns: set[str]
) -> Mapping[str, list[ScoredExamples]]:
    """Balances the `columns` that any variant adjusts for, so that no other variant wins by using them."""
    if not columns:
        return validations

    def balance_scores(scored: ScoredExamples, dataset: Dataset) -> ScoredExamples:
        subset = examples.Examples(
            scored.rows, [], scored.rows[[]], dataset.cohort.unit, dataset.cohort.metadata
        )
        return ScoredExamples(
            add_balancing_weights(scored.rows, Adjustment.from_examples(subset, sorted(columns)))
        )

    return {
        name: [balance_scores(scored, datasets[name]) for scored in trials]
        for name, trials in validations.items()
    }


def _compute_score_and_loss(rows: pd.DataFrame, task: Task, unit: Unit) -> tuple[float, float]:
    metrics = task.compute_raw_metrics(rows.assign(raw=task.get_scores(rows).tolist()), Unit.PERSON)
    if unit.is_longitudinal:
        visits = task.aggregate_scores(rows)
        estimate = task.within_person_metric.estimate(Sample.from_rows(visits, unit), visits)
        if estimate.sample_size >= MIN_PEOPLE:
            return estimate.value, metrics["loss"]
    return metrics[task.ranking_metric.name], metrics["loss"]


def _copy_model(source: RunDirectory, target: RunDirectory, metadata: ModelMetadata) -> None:
    for name in _COPIED_FILES:
        shutil.copy(source.path / name, target.path)
    ignore_scores = shutil.ignore_patterns(_SCORES_FILE)
    shutil.copytree(source.model_directory, target.model_directory, ignore=ignore_scores)
    metadata.write(target.model_file)
    # Only a version that matches model.json is copied, since a later one may have another threshold.
    export_directory, expected = source.path / "export", source.model_file.read_bytes()
    versions = [export_directory / str(number) for number in list_versions(export_directory)]
    matches = [version for version in versions if (version / METADATA_FILE).read_bytes() == expected]
    if not matches:
        raise SettingsError(f"The export of {source.path} is missing. Run python -m asthma_tf.export on it.")
    version_directory = shutil.copytree(matches[-1], target.path / "export" / "1")
    metadata.write(version_directory / METADATA_FILE)
    storage.write_text(version_directory / model_card.CARD_FILE, model_card.render_card(metadata))


def _publish_run(staged_run: RunDirectory, path: Path) -> None:
    """Renames `staged_run` to `path`. A different earlier selection is kept as selected-1, selected-2..."""
    if path.exists():
        if RunDirectory(path).model_file.read_bytes() == staged_run.model_file.read_bytes():
            return
        backup_count = len(list(path.parent.glob(f"{path.name}-[0-9]*")))
        path.rename(path.with_name(f"{path.name}-{backup_count + 1}"))
    staged_run.path.rename(path)
