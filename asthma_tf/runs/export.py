"""`export`: builds a SavedModel or a LiteRT model from a run's weights, optionally recalibrated."""

import dataclasses
import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from asthma_tf import runtime
from asthma_tf.data.cohort import require_usable_fraction
from asthma_tf.data.examples import build_examples
from asthma_tf.data.summary import describe_cohort
from asthma_tf.errors import DataError, SettingsError
from asthma_tf.metrics.intervals import MIN_PEOPLE
from asthma_tf.runs import evaluate, loading, overlap, prepare
from asthma_tf.runs.directory import RunDirectory
from asthma_tf.serving import model_card
from asthma_tf.serving.metadata import ModelMetadata, list_versions
from asthma_tf.training import checkpoints

if TYPE_CHECKING:
    from asthma_tf.serving.predictor import Predictor

logger = logging.getLogger(__name__)


def export_run(
    run_dir: Path,
    export_dir: Path | None = None,
    format: str = "saved_model",
    prevalence: float | None = None,
    sensitivity: float | None = None,
    calibrate_on: str | None = None,
    **corpus_flags: Any,
) -> Path:
    """Returns the new version's directory, or model.tflite's path. `corpus_flags` need `calibrate_on`."""
    if corpus_flags and not calibrate_on:
        raise SettingsError(f"--{min(corpus_flags)} has no effect without --calibrate_on.")
    run = RunDirectory(run_dir)
    metadata, default_directory = _read_run_metadata(run, sensitivity), run_dir / "export"
    is_default_directory = (export_dir or default_directory).resolve() == default_directory.resolve()
    is_secondary_export = (format == "litert" or not is_default_directory) and list_versions(
        default_directory
    )
    if is_secondary_export and not (prevalence or sensitivity or calibrate_on):
        metadata = _copy_calibration(loading.load_model_metadata(run_dir), metadata)
        if metadata.local_people:
            logger.info(
                f"The newest version in {default_directory} has a local calibration, which is copied."
            )
    metadata.shift_to_prevalence(prevalence)  # validates `prevalence` before TensorFlow loads

    runtime.load_tensorflow()
    from asthma_tf.encoders.kernels import ScoringKernels
    from asthma_tf.model.inference_graph import InferenceGraph
    from asthma_tf.serving.predictor import Predictor
    from asthma_tf.serving.saved_model import export_saved_model
    from asthma_tf.serving.signatures import ServingModule
    from asthma_tf.training import distribute

    runtime.disable_tf32()
    network = loading.load_network(metadata, checkpoints.read_arrays(run.weights_file), run.encoder_directory)
    with distribute.translate_runtime_errors():
        graph = InferenceGraph(network, ScoringKernels())
        if calibrate_on:
            module = ServingModule(graph, network.encoders[0], metadata)
            predictor = Predictor(module, metadata, allow_unfamiliar=True)
            same_corpus, flags = corpus_flags.pop("same_corpus", None), corpus_flags | {"data": calibrate_on}
            metadata = _recalibrate_model(run, predictor, flags, same_corpus, sensitivity)
        metadata = metadata.shift_to_prevalence(prevalence)
        # A local calibration has its own directory, so that it never becomes the run's default version.
        suffix = f"-local-{metadata.local_people_id[:8]}" if calibrate_on else ""
        if format != "litert":
            return export_saved_model(network, graph, metadata, export_dir or run_dir / f"export{suffix}")
        from asthma_tf.serving.litert import export_litert

        with tempfile.TemporaryDirectory() as temp_directory:
            reference_path = run_dir
            if not list_versions(default_directory):
                reference_path = export_saved_model(network, graph, metadata, Path(temp_directory))
            reference = loading.load_predictor(reference_path)
            return export_litert(
                network, metadata, export_dir or run_dir / f"litert{suffix}", reference, run_dir
            )


def _read_run_metadata(run: RunDirectory, sensitivity: float | None) -> ModelMetadata:
    """Returns model.json with the scores of metrics.json, and with the threshold for any `sensitivity`."""
    summary, metadata = run.read_summary(), loading.read_model_metadata(run.model_file)
    fold_count = len(run.read_metrics().get("folds", []))
    metadata = dataclasses.replace(metadata, metrics=model_card.get_stored_scores(summary), folds=fold_count)
    if sensitivity is None:
        return metadata
    calibration = metadata.get_binary_calibration("sensitivity")
    rows = run.read_calibration_rows(calibration, summary.unit)
    calibration = calibration.fit_threshold(sensitivity, rows, summary.unit)
    return dataclasses.replace(metadata, calibration=calibration, sensitivity=sensitivity)


def _copy_calibration(source: ModelMetadata, metadata: ModelMetadata) -> ModelMetadata:
    """Returns `metadata` with the calibration and threshold of `source`, the version that `predict` uses."""
    names = ("calibration", "sensitivity", "local_people", "local_people_id")
    metrics = metadata.metrics | {"stated_prevalence": source.metrics.get("stated_prevalence")}
    return dataclasses.replace(metadata, **{name: getattr(source, name) for name in names}, metrics=metrics)


def _recalibrate_model(
    run: RunDirectory,
    predictor: "Predictor",
    flags: Mapping[str, Any],
    same_corpus: bool | None,
    sensitivity: float | None,
) -> ModelMetadata:
    """Fits the calibration to the manifest `flags["data"]`, and lists its people in `run` for `evaluate`."""
    metadata = predictor.metadata
    settings = evaluate.resolve_evaluation_settings(metadata, flags)
    cohort = prepare.screen_cohort(prepare.read_cohort(settings, classes=metadata.classes), settings)
    read_audio = prepare.get_audio_reader(settings)
    unseen_cohort, _ = overlap.exclude_listed_people([run.seen_file], cohort, same_corpus, read_audio)
    if seen_people := overlap.get_excluded_people(unseen_cohort):
        raise DataError(
            f"The model was trained on {len(seen_people)} of these people, such as {seen_people[0]!r}, so "
            "their scores would bias the calibration. Remove them from the --calibrate_on manifest."
        )
    logger.info("\n".join(describe_cohort(cohort, has_output_files=False)))
    require_usable_fraction(cohort, settings.max_unusable)
    examples = build_examples(cohort)
    task, class_counts = metadata.label_task, cohort.task.count_by_class(examples.rows)
    if min(class_counts.values()) < MIN_PEOPLE:
        qualifier = " of each class" if len(class_counts) > 1 else ""
        raise DataError(
            f"--calibrate_on needs {MIN_PEOPLE} usable people{qualifier}, and 30 are recommended. The "
            f"manifest has {cohort.task.describe_counts(examples.rows, cohort.unit)}."
        )

    rows = evaluate.score_examples(predictor, examples).rows
    calibration = task.fit_local_calibration(rows, cohort.unit, sensitivity)
    units, metric = task.aggregate_scores(rows, metadata.calibration), task.ranking_metric
    score = task.compute_metrics(units, cohort.unit, (metric,))[metric.name]
    logger.info(f"{metric.title} on these people is {score:.2f}. Calibration cannot change that.")
    if "is_unfamiliar" in rows and (unfamiliar_count := rows["is_unfamiliar"].sum()):
        logger.info(f"{unfamiliar_count} of these recordings are unfamiliar, so predict would reject them.")
    return dataclasses.replace(
        metadata,
        calibration=calibration,
        sensitivity=sensitivity,
        local_people=list(class_counts.values()),
        local_people_id=overlap.write_local_people(run.model_directory, cohort),
    )
