"""`predict`: finds the recordings to score, and yields a row for each recording, person or visit."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from asthma_tf import runtime, storage
from asthma_tf.audio import Clip, validation
from asthma_tf.config.table_options import DEFAULT_OPTIONS, TableOptions
from asthma_tf.data.corpus import get_clip_columns, get_clips
from asthma_tf.data.examples import SUBMISSION_KEY, index_submissions
from asthma_tf.data.participants import canonicalise_ids
from asthma_tf.data.readers import manifest
from asthma_tf.data.visits import compute_prior_mean, find_visits, read_row_ids
from asthma_tf.errors import DataError, SettingsError
from asthma_tf.runs import loading
from asthma_tf.serving.metadata import find_export
from asthma_tf.tables import dates, table_io

if TYPE_CHECKING:
    from asthma_tf.serving.predictor import Predictor, Score

# Skipped inside a directory. Every other file is decoded, since a suffix does not determine the format.
_DOCUMENT_SUFFIXES = {*manifest.SUFFIXES, ".json", ".md", ".html", ".pdf", ".png", ".jpg", ".ini", ".db"}

type _OutputRow = tuple[dict[str, object], np.ndarray | None]  # the cells by column, and the embedding


@dataclasses.dataclass(frozen=True)
class _InputItem:
    """A recording, or a submission of several modalities."""

    clips: dict[str, Clip]  # by modality
    participant: str = ""
    submission: str = ""
    visit: str = ""  # with --by=visit, the `unit_id` of `Visits.rows`
    time: float = math.nan
    is_unreadable_directory: bool = False

    @property
    def path(self) -> str:
        return ";".join(clip.path for clip in self.clips.values())


@dataclasses.dataclass(frozen=True)
class PredictionRequest:
    model: Path
    paths: Sequence[str]
    by: str = "recording"
    prevalence: float | None = None
    allow_unfamiliar: bool = False
    embeddings: Path | None = None
    timeline: Path | None = None
    table_options: TableOptions = DEFAULT_OPTIONS


class PredictionJob:
    """Scores a request. The constructor validates it before TensorFlow loads."""

    def __init__(self, request: PredictionRequest) -> None:
        if not request.paths:
            raise SettingsError("Pass the files, directories or manifest to score. See --help.")
        if request.embeddings and request.embeddings.exists():
            raise SettingsError(f"--embeddings: {request.embeddings} exists. Choose a new file.")
        if request.embeddings and request.embeddings == request.timeline:
            raise SettingsError(f"--embeddings and --timeline are both {request.timeline}. Choose two files.")
        self._request = request
        self.export_path = find_export(request.model)
        self.metadata = loading.load_model_metadata(self.export_path).shift_to_prevalence(request.prevalence)
        modalities = self.metadata.modalities

        if request.by == "visit" and len(request.paths) > 1:
            raise SettingsError("--by=visit takes one manifest, in order to sort each person's visits.")
        self.notes: list[str] = []
        all_items = [item for path in request.paths for item in self._find_items(path)]
        self._items = [item for item in all_items if item.clips.keys() <= set(modalities)]
        self.skipped_count = len(all_items) - len(self._items)  # recordings of other modalities
        self.status_counts: collections.Counter[str] = collections.Counter()
        if not self._items:
            raise DataError(
                f"There are no {' or '.join(modalities)} recordings in {', '.join(request.paths)}."
            )
        items_without_id = [item for item in self._items if not item.participant]
        if request.by != "recording" and items_without_id:
            raise DataError(
                f"--by={request.by} needs a manifest that names the participant of every recording, and "
                f"{items_without_id[0].path} has none."
            )
        self._timeline_writer = None
        if request.timeline:
            if self.metadata.label_task.raw_shape:
                raise SettingsError(
                    f"--timeline does not support --task={self.metadata.task}. Remove --timeline."
                )
            runtime.load_tensorflow()
            from asthma_tf.serving.attribution import TimelineWriter

            self._timeline_writer = TimelineWriter(request.timeline)

    @property
    def columns(self) -> list[str]:
        task = self.metadata.label_task
        score_columns = ["status", *task.output_columns]
        if self._request.by == "participant":
            return ["participant", *score_columns, "recordings"]
        if self._request.by == "visit":
            return ["participant", "submission", *score_columns, "recordings", *task.change_columns]
        columns = ["path", *score_columns]
        if len(self.metadata.modalities) > 1:
            return [*columns, "participant", "submission", "left_out"]
        if any(item.participant for item in self._items):
            columns.append("participant")
        clips = [clip for item in self._items for clip in item.clips.values()]
        return columns + get_clip_columns(pd.DataFrame(clips))

    def iterate_rows(self, track_progress: Any = iter) -> Iterator[list[object]]:
        """Yields the values of `columns` for each row. `track_progress` wraps the list of inputs."""
        request, columns = self._request, self.columns
        predictor = loading.load_predictor(self.export_path, request.prevalence, request.allow_unfamiliar)
        from asthma_tf.model.network import EMBEDDING_SIZE

        scored_items = zip(track_progress(self._items), self._score_items(predictor), strict=True)
        if request.by == "recording":
            rows: Iterator[_OutputRow] = (_build_recording_row(item, score) for item, score in scored_items)
            row_count = len(self._items)
        else:
            ids = self._build_id_table()
            rows, row_count = self._aggregate_by_unit(ids, scored_items, predictor), ids["unit_id"].nunique()
        with _open_atomic_array(request.embeddings, (row_count, EMBEDDING_SIZE)) as embeddings:
            for index, (cells, embedding) in enumerate(rows):
                if embeddings is not None:
                    embeddings[index] = np.nan if embedding is None else embedding
                yield [cells.get(name) for name in columns]
        if self._timeline_writer:
            self._timeline_writer.write_outputs()

    def _find_items(self, argument: str) -> Iterator[_InputItem]:
        """Yields the items in a file, directory or manifest, including rows of other modalities."""
        path, modalities = Path(argument), self.metadata.modalities
        if path.suffix.lower() in manifest.SUFFIXES and path.is_file():
            yield from _build_items(self._read_manifest(path), modalities)
        elif len(modalities) > 1:
            raise DataError(
                f"This model combines {', '.join(modalities)}, so it needs a manifest with the columns path, "
                f"participant, submission and modality, and {argument} is not one."
            )
        elif _is_directory(path):
            yield from _walk_directory(path, modalities[0], set())
        else:
            yield _InputItem({modalities[0]: Clip(argument)})

    def _read_manifest(self, path: Path) -> pd.DataFrame:
        """Returns the recordings with `visit` and `time`, which are empty without --by=visit."""
        is_multimodal, by_visit = len(self.metadata.modalities) > 1, self._request.by == "visit"
        required_columns = ["path"]
        if by_visit or is_multimodal:
            required_columns.append("participant")
        if is_multimodal:
            required_columns.append("modality")
        table = table_io.read_table(path, required_columns, self._request.table_options)
        cells, raw_ids = table.cells, table.cells.get("participant")
        if not (by_visit or is_multimodal):
            # Empty ids are valid unless the scores are aggregated by participant.
            has_all_ids = raw_ids is not None and (raw_ids[cells["path"] != ""] != "").all()
            unused_columns = ["submission"] if has_all_ids else ["submission", "participant"]
            table = dataclasses.replace(table, cells=cells.drop(columns=unused_columns, errors="ignore"))
        rows = manifest.parse_recordings(table, self.metadata.modalities[0])
        if raw_ids is not None and "participant" not in table.cells:
            rows["participant"] = raw_ids
        if not by_visit:
            return rows.assign(visit="", time=math.nan)
        table = table.select_rows(cells["participant"] != "")
        visits = find_visits(
            table, read_row_ids(table), dates.read_recording_times(table), rows["submission"]
        )
        self.notes.append(visits.note)
        return rows.assign(**visits.rows.rename(columns={"unit_id": "visit"}))

    def _score_items(self, predictor: "Predictor") -> Iterator["Score"]:
        from asthma_tf.serving import attribution

        scores = predictor.score_files(item.clips for item in self._items)
        for item, score in zip(self._items, scores, strict=True):
            if item.is_unreadable_directory:
                score = dataclasses.replace(score, status="unreadable")
            self.status_counts[score.status] += 1
            if self._timeline_writer and score.status == validation.OK:
                usable_clips = {name: clip for name, clip in item.clips.items() if name not in score.left_out}
                for timeline in attribution.compute_timelines(predictor, usable_clips):
                    self._timeline_writer.add_timeline(timeline)
            yield score

    def _build_id_table(self) -> pd.DataFrame:
        """Returns the submission, time, participant and unit_id of each item."""
        rows = pd.DataFrame([vars(item) for item in self._items])
        participants = canonicalise_ids(rows["participant"].astype(str))
        unit_ids = rows["visit"] if self._request.by == "visit" else participants
        return rows[["submission", "time"]].assign(participant=participants, unit_id=unit_ids)

    def _aggregate_by_unit(
        self, ids: pd.DataFrame, scored_items: Iterator[tuple[_InputItem, "Score"]], predictor: "Predictor"
    ) -> Iterator[_OutputRow]:
        """Yields a row per person or visit. A unit with no usable recording gets its first item's status."""
        task, scores = self.metadata.label_task, [score for _, score in scored_items]
        rows = ids.assign(status=[score.status for score in scores])
        usable = rows[rows["status"] == validation.OK]
        cells_by_unit: dict[str, dict[str, object]] = {}
        if len(usable):
            outputs = predictor.build_output_table([scores[index] for index in usable.index])
            usable = usable.assign(**outputs.set_axis(usable.index))
            units = task.aggregate_scores(usable, self.metadata.calibration)
            if self._request.by == "visit":
                for change_column, column in zip(task.change_columns, task.score_columns, strict=True):
                    units[change_column] = units[column] - compute_prior_mean(units[column], units)
            cells_by_unit = units.assign(status=validation.OK).set_index(units["unit_id"]).to_dict("index")
        embeddings = {
            unit_id: np.mean([scores[index].embedding for index in unit_rows.index], axis=0)
            for unit_id, unit_rows in usable.groupby("unit_id")
        }
        for first_row in rows.drop_duplicates("unit_id").to_dict("records"):
            unit_id = first_row["unit_id"]
            yield cells_by_unit.get(unit_id, first_row | {"recordings": 0}), embeddings.get(unit_id)


def _walk_directory(directory: Path, modality: str, visited: set[Path]) -> Iterator[_InputItem]:
    """Yields the files under `directory`. Follows symbolic links, and visits each directory once."""
    if directory.resolve() in visited:
        return
    visited.add(directory.resolve())
    try:
        entries = sorted(entry for entry in directory.iterdir() if not entry.name.startswith("."))
    except OSError:
        yield _InputItem({modality: Clip(str(directory))}, is_unreadable_directory=True)
        return
    for entry in entries:
        if not _is_directory(entry) and entry.suffix.lower() not in _DOCUMENT_SUFFIXES:
            yield _InputItem({modality: Clip(str(entry))})
    for subdirectory in filter(_is_directory, entries):
        yield from _walk_directory(subdirectory, modality, visited)


def _is_directory(path: Path) -> bool:
    try:
        return path.is_dir()
    except OSError:  # decoding it as a file gives it a status
        return False


def _build_items(rows: pd.DataFrame, modalities: Sequence[str]) -> Iterator[_InputItem]:
    """Yields an item per submission of a multimodal model's `modalities`, and one per remaining row."""
    is_combined = rows["modality"].isin(modalities) & (len(modalities) > 1)
    combined_rows, single_rows = rows[is_combined], rows[~is_combined]
    if len(combined_rows):
        clips, clip_indices = get_clips(combined_rows), index_submissions(combined_rows, modalities)
        submissions = combined_rows.drop_duplicates(SUBMISSION_KEY)
        for row, indices in zip(submissions.itertuples(), clip_indices, strict=True):
            by_modality = {
                name: clips[index] for name, index in zip(modalities, indices, strict=True) if index >= 0
            }
            yield _InputItem(by_modality, row.participant, row.submission, row.visit, row.time)
    for clip, row in zip(get_clips(single_rows), single_rows.itertuples(), strict=True):
        yield _InputItem({row.modality: clip}, row.participant, row.submission, row.visit, row.time)


def _build_recording_row(item: _InputItem, score: "Score") -> _OutputRow:
    first_clip = next(iter(item.clips.values()))
    cells: dict[str, object] = {
        f"probability_{name}": value for name, value in (score.probabilities or {}).items()
    }
    cells |= vars(score) | first_clip._asdict() | {"path": item.path}
    cells |= {"participant": item.participant, "submission": item.submission}
    cells["left_out"] = ";".join(f"{name}: {status}" for name, status in score.left_out.items())
    return cells, score.embedding


@contextlib.contextmanager
def _open_atomic_array(path: Path | None, shape: tuple[int, int]) -> Iterator[np.ndarray | None]:
    """Yields a memory-mapped float32 array, which is renamed to `path` once it is complete."""
    if path is None:
        yield None
        return
    with storage.create_staging_directory(path.parent) as staging_directory:
        array = np.lib.format.open_memmap(staging_directory / "array", "w+", np.float32, shape)
        yield array
        array.flush()
        array._mmap.close()  # type: ignore[attr-defined]  # Windows cannot move an open file
        (staging_directory / "array").replace(path)
