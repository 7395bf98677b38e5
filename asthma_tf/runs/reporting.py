"""Evaluates scores and writes their report, for `train`, `study --select`, `evaluate` and `assess`."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from asthma_tf.config.settings import Settings
from asthma_tf.data import summary
from asthma_tf.data.cohort import Cohort
from asthma_tf.encoders.download import WeightsOrigin
from asthma_tf.evaluation.assessment import assess_evidence
from asthma_tf.evaluation.evidence import Evidence, FoldResult, ScoredExamples, ValidationSource
from asthma_tf.report import html, methods
from asthma_tf.report.html import Report, ReportContext
from asthma_tf.runs.prepare import Dataset
from asthma_tf.tasks.base import Calibration


@dataclasses.dataclass(frozen=True)
class ExportedModel:
    """The properties of a run's exported model that its report states."""

    calibration: Calibration
    validation: ScoredExamples
    validation_source: ValidationSource | None
    best_epoch: int
    weights_origin: WeightsOrigin
    encoder_shape: Mapping[str, Any]
    adjusted_columns: tuple[str, ...]


def evaluate_and_report(
    evidence: Evidence,
    context: ReportContext,
    output_directory: Path | None,
    expected_scores: Mapping[str, float] | None = None,
) -> Report:
    """Runs the checks, renders the report, and writes it to any `output_directory`.

    The caller writes `Report.metrics` to metrics.json after its other files, since that marks completion.
    """
    report = html.render_report(assess_evidence(evidence, expected_scores), context)
    if output_directory:
        report.write(output_directory)
    return report


def report_run(
    dataset: Dataset,
    folds: list[FoldResult],
    model: ExportedModel,
    output_directory: Path,
    selection: Sequence[str] = (),
) -> Report:
    """Calls `evaluate_and_report` for a trained model. `selection` has the notices of --select."""
    settings, cohort = dataset.settings, dataset.cohort
    stated_prevalence = None
    if settings.thin == "all" or settings.prevalence:
        stated_prevalence = model.calibration.get_operating_point()["calibrated_prevalence"]
    exported_fit = None
    if dataset.fold_values is not None and settings.final_fit:
        exported_fit = FoldResult(
            ScoredExamples(model.validation.rows.assign(fold=1)), calibration=model.calibration
        )
    evidence = Evidence(
        folds,
        cohort.get_unit_metadata(),
        cohort.roles,
        stated_prevalence=stated_prevalence,
        unit=cohort.unit,
        validation_source=model.validation_source,
        fold_column="" if dataset.fold_values is None else str(dataset.fold_values.name),
        task=cohort.task,
        exported_fit=exported_fit,
        exported_columns=model.adjusted_columns,
        reversed_columns=tuple(cohort.metadata.columns) if settings.aux == "gradient_reversal" else (),
    )
    flow = summary.build_participant_flow(cohort, dataset.folds)
    task_report = html.TASK_REPORTS[cohort.task.name]
    weights = model.weights_origin.format_description(include_version=False)
    adjustment_notes = []
    if any(fold.adjusted_columns != model.adjusted_columns for fold in folds):
        columns = ", ".join(model.adjusted_columns) or "no column"
        adjustment_notes = [f"The fits differ in their adjustment. The export is adjusted for {columns}."]
    context = ReportContext(
        title=get_title(cohort),
        calibration=model.calibration,
        methods=methods.describe_training(
            settings,
            evidence,
            task_report,
            cohort,
            flow,
            selection,
            weights,
            model.encoder_shape.get("family", ""),
        ),
        flow=flow,
        notices=get_notices(dataset),
        notes=[
            *selection,
            *adjustment_notes,
            *_describe_unfinished_warmup(settings, model.best_epoch),
            *cohort.notes,
        ],
        is_synthetic=cohort.corpus.kind == "demo",
        target_sensitivity=settings.sensitivity,
        weights_description=model.weights_origin.format_description(),
    )
    report = evaluate_and_report(evidence, context, output_directory)
    report.metrics["best_epoch"] = model.best_epoch
    if dataset.fold_count:
        report.metrics["exported_fold"] = None if settings.final_fit else 1
        report.metrics["folds"] = [_summarise_fold(evidence, index, dataset) for index in range(len(folds))]
    return report


def get_notices(dataset: Dataset) -> list[str]:
    """Returns the reasons, if any, why the model must not be used."""
    notices = [summary.SYNTHETIC_NOTICE] if dataset.cohort.corpus.kind == "demo" else []
    if dataset.settings.shuffle_labels is not None:
        notices.append("The labels were shuffled: this is a negative control.")
    return notices


def get_title(cohort: Cohort) -> str:
    return f"Predicting {cohort.target_description} from {cohort.modality_description} recordings"


def _describe_unfinished_warmup(settings: Settings, best_epoch: int) -> list[str]:
    if not settings.objectives or best_epoch >= settings.ssl_warmup:
        return []
    return [
        f"This model is from epoch {best_epoch}, but the added loss reaches its full weight only after "
        f"{settings.ssl_warmup} epochs. Raise --epochs, or lower --ssl_warmup in a new run."
    ]


def _summarise_fold(evidence: Evidence, index: int, dataset: Dataset) -> dict[str, object]:
    fold = evidence.folds[index]
    entry: dict[str, object] = {"best_epoch": fold.best_epoch}
    if fold.calibration and (operating_point := fold.calibration.get_operating_point()):
        entry["threshold"] = operating_point["threshold"]
    entry |= dataclasses.replace(evidence, folds=[fold]).compute_metrics()
    if dataset.fold_values is not None:
        entry["left_out"] = dataset.fold_values.tolist()[index]
    return entry
