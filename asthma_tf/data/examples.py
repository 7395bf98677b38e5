"""A model's examples and their views. An example is a recording or, with several modalities, a submission."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from asthma_tf.audio import Clip, cache
from asthma_tf.audio.views import View
from asthma_tf.data.cohort import Cohort
from asthma_tf.data.corpus import CLIP_COLUMNS, get_clips
from asthma_tf.data.metadata import Metadata
from asthma_tf.errors import DataError
from asthma_tf.metrics.units import Unit

SUBMISSION_KEY = ["participant", "submission"]
EXCERPT_SECONDS = 3.0
_MAX_VIEWS_PER_RECORDING = 4


class CachedAudio(NamedTuple):
    entry: str  # in the cache
    clip: Clip  # the source of the entry
    seconds: float  # as recorded
    audio_id: str = ""  # equal for equal samples in any lossless format
    view: View | None = None

    def read_samples(self) -> np.ndarray:
        samples = cache.read_audio(self.entry, self.clip)
        return self.view.create_waveform(samples, int(self.audio_id, 16)) if self.view else samples


@dataclasses.dataclass(frozen=True)
class Examples:
    rows: pd.DataFrame  # the recordings' columns, a row per example
    audio: Sequence[Sequence[CachedAudio | None]]  # by modality, then by example; None where it is missing
    categories: pd.DataFrame  # the metadata that --aux predicts, under the same index as `rows`
    unit: Unit = Unit.PERSON
    metadata: Metadata | None = None  # of all of the cohort's recordings

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def labels(self) -> np.ndarray:
        return self.rows["label"].to_numpy()

    @property
    def groups(self) -> np.ndarray:
        """Each example's group, numbered from 0. A split keeps each group in one partition."""
        return pd.factorize(self.rows["group_id"])[0]

    @property
    def weights(self) -> np.ndarray:
        return self.unit.compute_weights(self.rows)

    def get_metadata(self) -> Metadata:
        assert self.metadata is not None
        return self.metadata.select(self.rows.index)

    def select(self, indices: np.ndarray) -> Examples:
        audio = [[column[index] for index in indices] for column in self.audio]
        return Examples(
            self.rows.iloc[indices], audio, self.categories.iloc[indices], self.unit, self.metadata
        )

    def filter(self, mask: np.ndarray | pd.Series) -> Examples:
        return self.select(np.flatnonzero(mask))

    def has_modality(self, modality_index: int) -> np.ndarray:
        """Returns bool [examples]."""
        return np.array([audio is not None for audio in self.audio[modality_index]])

    def sample_subset(self, max_count: int) -> Examples:
        """Returns a random subset, which is the same on every call."""
        return self.select(np.sort(np.random.default_rng(0).permutation(len(self))[:max_count]))

    def isolate_modality(self, modality_index: int, audio: Sequence[CachedAudio | None]) -> Examples:
        """Returns a copy that has `audio` for one modality, and none for the others."""
        missing = [None] * len(audio)
        columns = [audio if index == modality_index else missing for index in range(len(self.audio))]
        return dataclasses.replace(self, audio=columns)


def index_submissions(recordings: pd.DataFrame, modalities: Sequence[str]) -> np.ndarray:
    """Returns [submissions in order of appearance, modalities] indices into `recordings`, or -1 for none."""
    duplicates = recordings[recordings.duplicated([*SUBMISSION_KEY, "modality"])]
    if len(duplicates):
        participant, submission, modality = duplicates.iloc[0][[*SUBMISSION_KEY, "modality"]]
        raise DataError(
            f"Submission {submission!r} of participant {participant!r} has two {modality} recordings. "
            "To combine modalities, give each visit a distinct value in the submission column."
        )
    submissions = recordings.groupby(SUBMISSION_KEY, sort=False)
    indices = np.full((submissions.ngroups, len(modalities)), -1)
    modality_indices = pd.Index(modalities).get_indexer(recordings["modality"])
    indices[submissions.ngroup(), modality_indices] = np.arange(len(recordings))
    return indices


def build_examples(cohort: Cohort) -> Examples:
    """Builds the examples. A submission that lacks a usable file keeps its other files, as in `predict`."""
    categories = cohort.metadata.categories[list(cohort.metadata.columns)]
    rows = cohort.selected_recordings.astype({"label": cohort.task.label_dtype})
    audio_fields = zip(rows["entry"], get_clips(rows), rows["seconds"], rows["audio_id"], strict=True)
    audio = [CachedAudio(*fields) for fields in audio_fields]
    if len(cohort.modalities) == 1:
        return Examples(rows, [audio], categories.loc[rows.index], cohort.unit, cohort.metadata)

    indices = index_submissions(rows, cohort.modalities)
    submissions = rows.drop_duplicates(SUBMISSION_KEY).drop(columns=["path", "modality", *CLIP_COLUMNS])
    for name in ("seconds", "level_db", "sample_rate"):
        submissions[name] = rows.groupby(SUBMISSION_KEY)[name].transform("mean")
    backgrounds = np.array(rows["background"].tolist())
    submissions["background"] = [tuple(backgrounds[row[row >= 0]].mean(axis=0)) for row in indices]
    audio_by_modality = [[audio[index] if index >= 0 else None for index in column] for column in indices.T]
    return Examples(
        submissions, audio_by_modality, categories.loc[submissions.index], cohort.unit, cohort.metadata
    )


def sample_augmented_views(examples: Examples, modality_index: int, max_count: int) -> Examples:
    """Returns up to `max_count` degraded excerpts of one modality, allocated round-robin across people.

    The order depends only on `audio_id`, so that other folds and later runs find the same views in the cache.
    """
    candidate_rows = [
        (number, audio.audio_id, index)
        for index, audio in enumerate(examples.audio[modality_index])
        if audio
        for number in range(1, _MAX_VIEWS_PER_RECORDING + 1)
    ]
    candidates = pd.DataFrame(candidate_rows, columns=["number", "audio_id", "example_index"])
    candidates = candidates.sort_values(["number", "audio_id"])
    participant_ids = examples.rows["participant"].to_numpy()[candidates["example_index"].to_numpy(int)]
    candidates["rank"] = candidates.groupby(participant_ids).cumcount()
    selected = candidates.sort_values(["rank", "audio_id"]).head(max_count)
    subset = examples.select(selected["example_index"].to_numpy(int))
    views = [
        audio._replace(view=View(min(audio.seconds, EXCERPT_SECONDS), number))
        for audio, number in zip(filter(None, subset.audio[modality_index]), selected["number"], strict=True)
    ]
    return subset.isolate_modality(modality_index, views)


def get_clean_views(augmented: Examples, modality_index: int) -> Examples:
    """Returns the excerpts of `augmented` without their degradation."""
    views = [
        audio._replace(view=View(EXCERPT_SECONDS) if audio.seconds > EXCERPT_SECONDS else None)
        for audio in filter(None, augmented.audio[modality_index])
    ]
    return augmented.isolate_modality(modality_index, views)


def get_views(examples: Examples, modality_index: int, create_view: Callable[[int, float], View]) -> Examples:
    """Returns a view of each recording of one modality, from its index and its duration in seconds."""
    recordings = enumerate(filter(None, examples.audio[modality_index]))
    views = [audio._replace(view=create_view(index, audio.seconds)) for index, audio in recordings]
    return examples.isolate_modality(modality_index, views)
