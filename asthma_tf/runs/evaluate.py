"""`evaluate` and `assess`: checks and reports a model on another corpus, or another tool's scores."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from asthma_tf import console, storage
from asthma_tf.audio import validation
from asthma_tf.config.defaults import resolve_settings
from asthma_tf.config.settings import FlagValues, Settings
from asthma_tf.config.table_options import TableOptions
from asthma_tf.data import participants, summary
from asthma_tf.data.annotations import read_annotations
from asthma_tf.data.cohort import require_usable_fraction
from asthma_tf.data.corpus import CLIP_COLUMNS, ColumnRole, Corpus
from asthma_tf.data.examples import Examples, build_examples
from asthma_tf.data.visits import read_row_ids
from asthma_tf.errors import DataError, SettingsError
from asthma_tf.evaluation.evidence import Evidence, FoldResult, ScoredExamples
from asthma_tf.metrics.units import Unit
from asthma_tf.report import html, methods
from asthma_tf.report.html import Report, ReportContext
from asthma_tf.runs import loading, overlap, prepare, reporting
from asthma_tf.runs.directory import lock_output_directory
from asthma_tf.serving.metadata import ModelMetadata
from asthma_tf.tables import table_io, value_parsing
from asthma_tf.tasks import TASK_TYPES, Task

if TYPE_CHECKING:
    from asthma_tf.serving.predictor import Predictor

_REQUIRED_COLUMNS = ("participant", "label")
_PASSTHROUGH_COLUMNS = ("path", "submission")
# The columns of a score table that are not metadata, with their explanation in columns.csv.
_RESERVED_COLUMNS = {
    "participant": "It says whose score it is.",
    "prediction": "It is the decision.",
    "logit": "It is the score on another scale.",
    "fold": "It says which model gave the score.",
    "split": "It says which rows are tested.",
    "recordings": "It counts the recordings behind the score.",
    **dict.fromkeys([*_PASSTHROUGH_COLUMNS, *CLIP_COLUMNS], "It names the recording."),
}
# With fewer people of a class in a fold, the variance of the fold's score cannot be estimated.
_MIN_PEOPLE_PER_FOLD = 2


@dataclasses.dataclass(frozen=True)
class AssessedScores:
    report: Report = dataclasses.field(repr=False)
    findings: list[str]
    path: Path | None

    @property
    def metrics(self) -> dict[str, Any]:
        """The content of metrics.json."""
        return self.report.metrics

    @property
    def people(self) -> pd.DataFrame:
        """The content of people.csv."""
        return self.report.tables["people"]

    def _repr_html_(self) -> str:
        return html.embed_in_iframe(self.report.html)


def evaluate_model(
    model_path: Path, output_directory: Path, same_corpus: bool | None, flags: FlagValues
) -> Report:
    """Scores the people in `flags["data"]` who were not used for training, and writes the report."""
    model = loading.load_model_metadata(model_path)
    overlap.find_seen_file(model_path, same_corpus)  # rejects a standalone export before the corpus is read
    settings = resolve_evaluation_settings(model, flags)
    full_cohort = prepare.read_cohort(settings, classes=model.classes)
    if len(full_cohort.modalities) != len(model.modalities):
        raise SettingsError(f"--modality needs one name for each model input: {', '.join(model.modalities)}.")

    with lock_output_directory(output_directory, ignored_files=prepare.SCREENING_FILES):
        full_cohort = prepare.screen_cohort(full_cohort, settings)
        read_audio = prepare.get_audio_reader(settings)
        cohort, overlap_notice = overlap.exclude_seen_people(full_cohort, model_path, same_corpus, read_audio)
        prepare.log_cohort(cohort, output_directory)
        require_usable_fraction(full_cohort, settings.max_unusable)
        examples = build_examples(cohort)
        if examples.rows["label"].nunique() < 2:
            counts = cohort.task.describe_counts(examples.rows, cohort.unit)
            raise DataError(f"Scoring needs labels that differ; {counts} remain. {overlap_notice}")

        notices = [overlap_notice, *(f"From the model's training: {notice}" for notice in model.notices)]
        if (settings.target, list(cohort.modalities)) != (model.target, model.modalities):
            notices.append(
                f"The model was trained for {model.target} on {model.sounds}, "
                f"and is scored here for {settings.target} on {cohort.modality_description}."
            )
        predictor = loading.load_predictor(model_path, settings.prevalence, allow_unfamiliar=True)
        calibration = predictor.metadata.calibration
        folds = [FoldResult(score_examples(predictor, examples), calibration=calibration)]
        evidence = Evidence(
            folds,
            cohort.get_unit_metadata(),
            cohort.roles,
            settings.prevalence,
            cohort.unit,
            task=model.label_task,
        )
        splits = [pd.Series("test", cohort.recordings.index)]
        flow = summary.build_participant_flow(cohort, splits)
        context = ReportContext(
            title=reporting.get_title(cohort),
            calibration=calibration,
            methods=methods.describe_evaluation(_describe_model(model), settings, cohort, flow),
            flow=flow,
            notices=notices,
            notes=cohort.notes,
            is_synthetic=cohort.corpus.kind == "demo",
            target_sensitivity=model.sensitivity,
        )
        expected_scores = model.metrics.get("people") if model.has_tested_threshold else None
        report = reporting.evaluate_and_report(evidence, context, output_directory, expected_scores)
        storage.write_csv(output_directory / "recordings.csv", summary.build_recordings_table(cohort, splits))
        storage.write_json(output_directory / "metrics.json", report.metrics)
    return report


def resolve_evaluation_settings(model: ModelMetadata, flags: Mapping[str, Any]) -> Settings:
    """Returns settings for another corpus, by default with the model's target, modalities and unit."""
    if str(flags.get("task", model.task)) != model.task:
        raise SettingsError(f"--task={flags['task']} differs from the model's {model.task}. Remove --task.")
    model_flags = {"target": model.target, "task": model.task, "modality": model.modalities}
    # The export contains the weights, so "random" only avoids a search for pretrained ones.
    return resolve_settings({**model_flags, "unit": model.metrics["unit"], **flags, "weights": "random"})


def score_examples(predictor: "Predictor", examples: Examples) -> ScoredExamples:
    """Scores the original files rather than the cached audio, so that the export's resampler is used."""
    modalities = predictor.metadata.modalities
    submissions = [
        {name: audio.clip for name, audio in zip(modalities, submission, strict=True) if audio}
        for submission in zip(*examples.audio, strict=True)
    ]
    scores = list(console.track_progress("Scoring", predictor.score_files(submissions), len(submissions)))
    for submission, score in zip(submissions, scores, strict=True):
        if score.status != validation.OK or score.left_out:
            path = next(iter(submission.values())).path
            raise DataError(f"{path} changed while it was being scored. Repeat the command.")
    rows = examples.rows.assign(split="test", fold=1)
    if predictor.metadata.checks_familiarity:
        rows["is_unfamiliar"] = [score.unfamiliar for score in scores]
    outputs = predictor.build_output_table(scores).set_axis(rows.index)
    rows = rows.assign(**outputs, raw=[np.array(score.raw).tolist() for score in scores])
    return ScoredExamples(rows, np.array([score.embedding for score in scores]))


def assess_scores(
    scores: pd.DataFrame | str | PathLike[str],
    out: str | PathLike[str] | None = None,
    metadata: Sequence[str] | None = None,
    match_on: Sequence[str] | None = None,
    task: str | None = None,
    unit: str = "person",
    **table_flags: Any,
) -> AssessedScores:
    """Checks a table of participant, label, scores and any metadata, fold and split columns.

    No calibration or threshold is fitted to these people. Files are written only if `out` is set.
    """
    table, label_unit = _read_score_table(scores, TableOptions(**table_flags)), Unit(unit)
    cells, source = _select_test_rows(table), table.source
    label_task = _infer_task(table, task)
    corpus = _build_corpus(dataclasses.replace(table, cells=cells))
    annotations = read_annotations(corpus, "label", metadata, match_on, label_task, label_unit)
    passthrough = {name: cells[name] for name in _PASSTHROUGH_COLUMNS if name in cells}
    rows = corpus.recordings.assign(**passthrough).assign(**annotations.rows)
    rows["group_id"] = participants.link_by_ids(rows["participant"], annotations.ids)
    notices = _detect_leakage(table, rows, annotations.ids)

    notes = [*annotations.notes, *_describe_excluded_rows(rows, label_unit)]
    has_label = rows["label"].notna() & ~rows["has_label_conflict"]
    if table.options.missing_values:
        masks = [table.get_column(name).is_missing() for name in label_task.find_score_columns(table)]
        is_unscored = pd.concat(masks, axis=1).any(axis=1)[rows.index]
        if unscored_count := (has_label & is_unscored).sum():
            notes.append(f"Left out {unscored_count} rows whose score is missing.")
        has_label &= ~is_unscored
    rows = rows[has_label].astype({"label": label_task.label_dtype})
    if rows["label"].nunique() < 2:
        counts = label_task.describe_counts(rows, label_unit)
        raise DataError(" ".join([f"Scoring needs labels that differ. {source} has {counts}.", *notes]))

    test_table = dataclasses.replace(table, cells=cells[has_label])
    rows, score_notes = label_task.parse_scores(_add_fold_column(rows, test_table), test_table)
    notes += score_notes
    rows_by_fold = [fold_rows for _, fold_rows in rows.groupby("fold")]
    classes = [name for name, count in label_task.count_by_class(rows).items() if count]
    min_count = min(
        label_task.count_by_class(fold_rows)[name] for fold_rows in rows_by_fold for name in classes
    )
    is_pooled = len(rows_by_fold) > 1 and min_count < _MIN_PEOPLE_PER_FOLD
    if is_pooled:
        rows_by_fold = [rows.assign(fold=1, unpooled_fold=rows["fold"])]
        notes.append("Some folds are too small to score alone, so all were pooled, which can lower AU-ROC.")
    folds = [
        FoldResult(ScoredExamples(fold_rows), calibration=label_task.infer_calibration(fold_rows, test_table))
        for fold_rows in rows_by_fold
    ]
    unit_metadata, roles = annotations.metadata.aggregate_by_unit(rows["unit_id"]), annotations.roles
    evidence = Evidence(folds, unit_metadata, roles, unit=label_unit, is_pooled=is_pooled, task=label_task)

    title = "Scores" if isinstance(scores, pd.DataFrame) else f"Scores in {source.name}"
    calibration = label_task.infer_calibration(rows, test_table)
    context = ReportContext(title, calibration, notices=notices, notes=notes)
    output_directory = None if out is None else Path(out).expanduser()
    with lock_output_directory(output_directory) if output_directory else contextlib.nullcontext():
        report = reporting.evaluate_and_report(evidence, context, output_directory)
        if output_directory:
            summary.write_columns(roles, output_directory)
            storage.write_json(output_directory / "metrics.json", report.metrics)
    return AssessedScores(report, report.summary.findings, output_directory)


def _describe_model(model: ModelMetadata) -> str:
    class_counts = np.sum([counts for name, counts in model.people.items() if name != "test"], axis=0)
    named_counts = zip(class_counts, model.label_task.get_class_masks(pd.Series()), strict=True)
    training_set = console.format_list([f"{count} {name}" for count, name in named_counts])
    encoder = methods.describe_encoder(model.encoder_shape.get("family", model.encoder), model.width)
    return (
        f"a model with a {encoder}, which had been fitted to {model.target} from {model.sounds} on "
        f"{training_set} people. {model.weights.format_description(include_version=False)}"
    ).strip()


def _describe_excluded_rows(rows: pd.DataFrame, unit: Unit) -> list[str]:
    notes = []
    if conflict_count := rows[rows["has_label_conflict"]]["unit_id"].nunique():
        if unit.is_longitudinal:
            notes.append(f"Left out {conflict_count} visits whose rows differ in their label.")
        else:
            remedy = "If a label belongs to a visit, add --unit=visit."
            notes.append(f"Left out {conflict_count} people who have both labels. {remedy}")
    if unlabelled_count := int((rows["label"].isna() & ~rows["has_label_conflict"]).sum()):
        notes.append(f"Left out {unlabelled_count} rows without a label.")
    return notes


def _read_score_table(scores: pd.DataFrame | str | PathLike[str], options: TableOptions) -> table_io.Table:
    expected_columns = f"{', '.join(_REQUIRED_COLUMNS)} and probability"
    if isinstance(scores, pd.DataFrame):
        table = table_io.apply_options(table_io.convert_dataframe(scores), options)
        if missing_columns := [name for name in _REQUIRED_COLUMNS if name not in table.cells]:
            raise DataError(f"The DataFrame has no column {missing_columns[0]}. It needs {expected_columns}.")
        return table
    path = Path(scores).expanduser()
    if not path.is_file():
        raise DataError(f"{path} is not a file. Pass a table with the columns {expected_columns}.")
    return table_io.read_table(path, _REQUIRED_COLUMNS, options)


def _select_test_rows(table: table_io.Table) -> pd.DataFrame:
    if "split" not in table.cells:
        return table.cells
    is_test = value_parsing.map_unique(table.cells["split"], value_parsing.normalise_value) == "test"
    if not is_test.any():
        raise DataError(f"{table.source} has a split column, but no row in which it is test.")
    return table.cells[is_test]


def _infer_task(table: table_io.Table, task_name: str | None) -> Task:
    """Returns the task that `task_name` names or, without one, the only task whose columns `table` has."""
    candidates = [TASK_TYPES[task_name]] if task_name else list(TASK_TYPES.values())
    matches = [task_type for task_type in candidates if task_type.find_score_columns(table)]
    if len(matches) > 1:
        raise DataError(f"{table.source} has the scores of more than one task. Choose one with --task.")
    if not matches:
        expected = ", or ".join(task_type.score_table_columns for task_type in candidates)
        raise DataError(f"{table.source} has no column {expected}. It has: {', '.join(table.cells)}.")
    return matches[0].from_score_table(table)


def _build_corpus(table: table_io.Table) -> Corpus:
    """Wraps a score table as a corpus, so that its labels and metadata are parsed like a manifest's."""
    cells, row_ids = table.cells, read_row_ids(table)
    score_columns = [name for task in TASK_TYPES.values() for name in task.find_score_columns(table)]
    reasons = _RESERVED_COLUMNS | dict.fromkeys(score_columns, "It is the score.")
    roles = tuple(ColumnRole(name, name, reason) for name, reason in reasons.items() if name in cells)
    submissions = (row_ids.groupby("participant").cumcount() + 1).astype(str)
    return Corpus(
        kind="scores",
        source=table.source,
        recordings=row_ids[["participant"]].assign(submission=submissions),
        cells=cells.drop(columns=[role.column for role in roles]),
        row_ids=row_ids,
        notes=participants.describe_merged_ids(cells["participant"]),
        headers=table.headers,
        roles=roles,
        options=table.options,
    )


def _detect_leakage(table: table_io.Table, test_rows: pd.DataFrame, ids: pd.DataFrame) -> list[str]:
    """Returns a notice for each way in which test people leak into training. `table` has every split."""
    cells, folds, notices = table.cells, _parse_folds(table.cells), []
    if "split" in cells:
        participant_ids = participants.read_participants(cells, table.source)
        keys = pd.DataFrame(index=cells.index)
        for name, test_keys in ids.items():
            all_keys = participants.parse_id_keys(cells[name])
            keys[name] = all_keys.where(all_keys.isin(test_keys), "")  # excludes placeholder ids
        group_ids = participants.link_by_ids(participant_ids, keys)
        splits = value_parsing.map_unique(cells["split"], value_parsing.normalise_value)
        is_seen = splits.str.match("train|dev|val").groupby([group_ids, folds]).transform("any")
        if leaked_count := test_rows.loc[is_seen[test_rows.index], "participant"].nunique():
            notices.append(
                f"{leaked_count} test people also have training or validation rows, under their own id or a "
                "linked one, so the model may know them. Do not quote these scores."
            )
    spans_folds = folds[test_rows.index].groupby(test_rows["group_id"]).transform("nunique") > 1
    if leaked_count := test_rows.loc[spans_folds, "participant"].nunique():
        notices.append(
            f"{leaked_count} test people share their {' or '.join(ids.columns)} with someone in another "
            "fold, so the model may know them. Do not quote these scores."
        )
    return notices


def _parse_folds(cells: pd.DataFrame) -> pd.Series:
    if "fold" not in cells:
        return pd.Series(1, cells.index)
    numbers = pd.to_numeric(cells["fold"], errors="coerce")
    return numbers.astype(int) if (numbers % 1 == 0).all() else cells["fold"].str.strip()


def _add_fold_column(rows: pd.DataFrame, table: table_io.Table) -> pd.DataFrame:
    folds = _parse_folds(table.cells)
    table_io.raise_on_invalid_row(folds == "", table.cells, table.source, "fold", "is empty")
    is_in_second_fold = folds != folds.groupby(rows["participant"]).transform("first")
    message = "is tested in two folds. Split by person, and pass one repetition of cross-validation"
    table_io.raise_on_invalid_row(is_in_second_fold, table.cells, table.source, "participant", message)
    return rows.assign(split="test", fold=folds)
