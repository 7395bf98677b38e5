"""Calls a recipe's `fit` for each fold and then for all participants, and writes the report and export."""

import dataclasses
import logging
import shutil

import numpy as np
import pandas as pd
import tensorflow as tf

from asthma_tf import storage
from asthma_tf.config.settings import ADJUST_AUTO, ADJUST_NONE, Settings
from asthma_tf.data import splits
from asthma_tf.data.examples import Examples, build_examples
from asthma_tf.errors import DataError
from asthma_tf.evaluation.evidence import FoldResult, ScoredExamples, ValidationSource
from asthma_tf.model.inference_graph import trace_function
from asthma_tf.model.network import Network
from asthma_tf.model.preprocessing import compute_band_spectrum, remove_pauses
from asthma_tf.report.summary import Summary
from asthma_tf.runs import overlap, reporting, selection
from asthma_tf.runs.directory import HistoryWriter, RunDirectory
from asthma_tf.runs.prepare import Dataset
from asthma_tf.runs.reporting import ExportedModel
from asthma_tf.serving import model_card, saved_model
from asthma_tf.serving.metadata import METADATA_FILE, ModelMetadata, list_versions
from asthma_tf.tables import table_io
from asthma_tf.training import adjustment, checkpoints, distribute, novelty, trainer
from asthma_tf.training.distribute import Cluster
from asthma_tf.training.engine import Engine
from asthma_tf.training.recipes import RECIPES
from asthma_tf.training.scoring import FittedModel, Scorer
from asthma_tf.training.tensorboard import TensorBoardLogger

logger = logging.getLogger(__name__)

_MODEL_CARD_SETTINGS = (
    *("ssl", "ssl_weight", "aux", "batching", "freeze_encoder"),
    *("augment", "equalise", "drop_pauses", "seed"),
)
_REFERENCE_RECORDING_COUNT = 64  # per modality


@dataclasses.dataclass(frozen=True)
class FitSpec:
    name: str
    examples: Examples  # with a `split` of train or dev
    test: Examples | None  # None for the final fit, on all participants
    prevalence: float | None  # the calibration target of a binary task


@dataclasses.dataclass(frozen=True)
class RunPlan:
    dataset: Dataset
    engine: Engine
    fits: list[FitSpec]
    named_columns: list[str]  # those that --adjust_for names

    @property
    def exported_fit(self) -> FitSpec:
        return self.fits[-1] if self.fits[-1].test is None else self.fits[0]


def plan_run(dataset: Dataset, cluster: Cluster) -> RunPlan:
    """Builds the engine and validates every fit, so that an invalid run fails before it writes a file."""
    settings, task, fits = dataset.settings, dataset.cohort.task, _build_fit_specs(dataset)
    named_columns = _find_adjusted_columns(dataset)
    for fit in fits:
        train = fit.examples.filter(fit.examples.rows["split"] == "train")
        if named_columns:
            adjustment.validate_adjustment(train, named_columns, task)
        trainer.encode_metadata(train, settings)
        if min(task.count_by_class(train.rows).values()) < 2 * settings.validation_folds:
            flag = f"--validation_folds={settings.validation_folds}"
            raise DataError(f"There are too few training people for {flag}. Lower it, or add people.")
    reference_spectrum = _compute_reference_spectrum(dataset) if settings.equalise else ()
    engine = Engine(settings, cluster, reference_spectrum, task)
    for fit in fits:
        distribute.validate_batch_memory(fit.examples, engine.encoder, settings)
    return RunPlan(dataset, engine, fits, named_columns)


def run_cross_validation(plan: RunPlan, run: RunDirectory) -> None:
    engine, settings = plan.engine, plan.dataset.settings
    notice = " ".join(reporting.get_notices(plan.dataset))
    history = HistoryWriter(run, bool(settings.folds), notice, engine.cluster.is_chief)
    logger.info(_format_start_message(settings))

    scorer = Scorer(engine)
    recipe, folds = RECIPES[settings.recipe.name](scorer), []
    for number, fit in enumerate(plan.fits, 1):
        if settings.folds:
            logger.info(f"Fold {number} of {plan.dataset.fold_count}" if fit.test else "Fitting on everyone")
        model = recipe.fit(
            fit.examples,
            history.get_output_paths(fit.name),
            fit.prevalence,
            plan.named_columns,
            bool(fit.test),
        )
        if fit is plan.exported_fit:
            exported_model = model
        if fit.test:
            folds.append(_score_fold(scorer, model, fit.examples, fit.test))

    weights = novelty.fit_novelty_detector(scorer, exported_model.weights, plan.exported_fit.examples)
    if engine.cluster.is_chief:
        history.flush()
        _write_outputs(plan, run, folds, dataclasses.replace(exported_model, weights=weights))
        if not settings.recipe.stops_early:
            # A run with more epochs restarts the learning rate schedule, so it needs no checkpoints.
            shutil.rmtree(run.checkpoint_directory, ignore_errors=True)
    engine.cluster.synchronise_workers()


def _find_adjusted_columns(dataset: Dataset) -> list[str]:
    headers, cohort = dataset.settings.adjust_for, dataset.cohort
    if headers in (ADJUST_AUTO, ADJUST_NONE):
        return []
    cells, source = cohort.corpus.cells, cohort.corpus.source
    names = sorted({table_io.find_column(list(cells), header, "--adjust_for", source) for header in headers})
    for role in cohort.roles:
        if role.column in names and role.column not in cohort.metadata.values:
            raise DataError(f"--adjust_for cannot use {role.column}. {role.reason}")
    return names


def _compute_reference_spectrum(dataset: Dataset) -> tuple[float, ...]:
    """Returns the corpus's mean band spectrum, the target of --equalise.

    It uses no labels and no user-defined test set. All folds share it, so each recording is embedded once.
    Cached features depend on it, so it is rounded and the recordings are sampled by their content hash.
    """
    examples, drop_pauses = build_examples(dataset.cohort), dataset.settings.drop_pauses
    if "split" in examples.rows:
        examples = examples.filter(examples.rows["split"].isin(["train", "dev"]))

    def compute_spectrum(samples: tf.Tensor) -> tf.Tensor:
        return compute_band_spectrum(remove_pauses(samples, drop_beeps=True) if drop_pauses else samples)

    traced_function, spectra = trace_function(compute_spectrum, tf.TensorSpec([None])), []
    for modality_audio in examples.audio:
        recordings = sorted(filter(None, modality_audio), key=lambda audio: audio.audio_id)
        for audio in recordings[:_REFERENCE_RECORDING_COUNT]:
            spectra.append(traced_function(audio.read_samples()))
    return tuple(map(float, np.round(np.array(spectra).mean(axis=0))))


def _build_fit_specs(dataset: Dataset) -> list[FitSpec]:
    settings, all_examples = dataset.settings, build_examples(dataset.cohort)

    def select_examples(split: pd.Series, fold_number: int, *partitions: str) -> Examples:
        rows = all_examples.rows.assign(split=split, fold=fold_number)
        return dataclasses.replace(all_examples, rows=rows).filter(rows["split"].isin(partitions))

    def compute_prevalence(examples: Examples) -> float | None:
        if not dataset.cohort.task.has_positive_class:
            return None
        return settings.prevalence or float(np.average(examples.labels, weights=examples.weights))

    # The prevalence is computed before thinning, and never includes test people.
    unthinned_folds = dataset.folds
    if settings.thin != "none" or settings.complete_only:
        unthinned_settings = dataclasses.replace(settings, thin="none", complete_only=False)
        unthinned_folds = splits.split_cohort(dataset.cohort, unthinned_settings)
    fits = []
    for number, (split, unthinned_split) in enumerate(zip(dataset.folds, unthinned_folds, strict=True), 1):
        examples = select_examples(split, number, "train", "dev")
        test = select_examples(split, number, "test")
        prevalence = compute_prevalence(select_examples(unthinned_split, number, "train", "dev"))
        fits.append(FitSpec(f"fold{number}", examples, test, prevalence))
    if settings.folds and settings.final_fit:
        examples = select_examples(splits.get_final_split(dataset.cohort.recordings, settings), 0, "train")
        fits.append(FitSpec("final", examples, None, compute_prevalence(all_examples)))
    return fits


def _score_fold(scorer: Scorer, model: FittedModel, examples: Examples, test: Examples) -> FoldResult:
    return FoldResult(
        test=scorer.score_examples(model, test),
        dev=model.validation,
        train=examples.rows[examples.rows["split"] == "train"],
        calibration=model.calibration,
        starting_probe=scorer.score_examples(model.starting_probe, test) if model.starting_probe else None,
        adjusted_columns=model.adjusted_columns,
        unadjusted=scorer.score_examples(model.unadjusted, test) if model.unadjusted else None,
        best_epoch=model.best_epoch,
        probe_diagnostics=model.probe_diagnostics,
        by_modality=_score_each_modality(scorer, model, test) if len(test.audio) > 1 else {},
    )


def _score_each_modality(scorer: Scorer, model: FittedModel, test: Examples) -> dict[str, ScoredExamples]:
    """Scores `test` with one modality at a time as the input of `model`."""
    scores = {}
    for index, name in enumerate(scorer.engine.settings.modality or ()):
        if subset := test.filter(test.has_modality(index)):
            subset = subset.isolate_modality(index, subset.audio[index])
            scores[name] = scorer.score_examples(model, subset)
    return scores


def _write_outputs(plan: RunPlan, run: RunDirectory, folds: list[FoldResult], model: FittedModel) -> None:
    """Writes the report, the model, the export and last metrics.json, which marks a finished run."""
    settings, cohort, origin = plan.dataset.settings, plan.dataset.cohort, plan.engine.encoder.origin
    exported_model = ExportedModel(
        model.calibration,
        model.validation,
        model.validation_source,
        model.best_epoch,
        origin,
        dict(plan.engine.encoder.shape_arguments),
        model.adjusted_columns,
    )
    report = reporting.report_run(plan.dataset, folds, exported_model, run.path)
    summary, scores = report.summary, {"test": report.summary.people}
    if summary.validation_source != ValidationSource.STARTING_PROBE:
        scores["validation"] = summary.dev_people
    log_directory = run.tensorboard_directory / "results"
    shutil.rmtree(log_directory, ignore_errors=True)  # an extended run has earlier results
    with TensorBoardLogger(log_directory, settings, cohort.task, " ".join(summary.notices)) as tensorboard:
        tensorboard.log_results(scores, report.assessment.evidence.units)

    network = plan.engine.load_weights(model.weights)
    selection.save_fold_scores(run, folds, model.validation, cohort.task)
    checkpoints.save_arrays(run.weights_file, network.get_stored_weights())
    network.encoders[0].save(run.encoder_directory)
    run.write_calibration_rows(model.calibration_rows, cohort.unit)
    overlap.write_seen_people(run.seen_file, cohort, model.seen_participants)
    metadata = _build_model_metadata(plan, model, summary, network)
    metadata.write(run.model_file)

    export_directory = run.path / "export"
    # A resumed run may already have exported this model.
    latest_file = export_directory / str(max(list_versions(export_directory), default=0)) / METADATA_FILE
    if not latest_file.exists() or latest_file.read_bytes() != run.model_file.read_bytes():
        logger.info("Exporting and checking the SavedModel.")
        saved_model.export_saved_model(network, plan.engine.graph, metadata, export_directory)
    storage.write_json(run.metrics_file, report.metrics)


def _build_model_metadata(
    plan: RunPlan, model: FittedModel, summary: Summary, network: Network
) -> ModelMetadata:
    settings, cohort, fit = plan.dataset.settings, plan.dataset.cohort, plan.exported_fit
    rows = pd.concat([fit.examples.rows, fit.test.rows]) if fit.test else fit.examples.rows
    training = {name: getattr(settings, name) for name in _MODEL_CARD_SETTINGS}
    training["adjusted_for"] = list(model.adjusted_columns)
    training |= {"pretrained": settings.weights_origin == "pretrained", "best_epoch": model.best_epoch}
    return ModelMetadata(
        target=settings.target,
        task=settings.task,
        classes=list(cohort.task.classes),
        modalities=list(cohort.modalities),
        encoder=settings.encoder,
        width=settings.width,
        calibration=model.calibration,
        corpus=cohort.corpus.kind,
        training=training,
        people={
            name: list(cohort.task.count_by_class(partition_rows).values())
            for name in splits.PARTITIONS
            if len(partition_rows := rows[rows["split"] == name])
        },
        **model_card.get_result_fields(summary),
        folds=plan.dataset.fold_count,
        fitted_on_everyone=fit.test is None,
        sensitivity=settings.sensitivity,
        threshold_rule=settings.threshold_rule,
        checks_familiarity=any(detector.is_fitted for detector in network.novelty_detectors),
        head=settings.head,
        layers=settings.layers,
        normalise_level=settings.normalise_level,
        drop_pauses=settings.drop_pauses,
        drop_beeps=network.preprocessing.drop_beeps,
        reference_spectrum=list(network.preprocessing.reference_spectrum),
        encoder_shape=dict(plan.engine.encoder.shape_arguments),
        weights=plan.engine.encoder.origin,
        sounds=cohort.modality_description,
    )


def _format_start_message(settings: Settings) -> str:
    prefix = "frozen " if settings.freeze_encoder else ""
    encoder = f"{prefix}{settings.encoder} (width {settings.width:g}, {settings.weights_origin} weights)"
    options = f"in {settings.precision}: {settings.batching} batches, ssl {settings.ssl}, aux {settings.aux}"
    return RECIPES[settings.recipe.name].start_message.format(encoder=encoder, options=options)
