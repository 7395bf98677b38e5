"""Scores files and arrays with an export. `predict`, `evaluate` and the Python API all use this."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import tensorflow as tf

from asthma_tf import runtime
from asthma_tf.audio import Clip, decoding
from asthma_tf.audio.validation import OK
from asthma_tf.data.readers.manifest import normalise_modality
from asthma_tf.errors import SettingsError, UnusableAudio
from asthma_tf.model import inference_graph
from asthma_tf.serving import signatures
from asthma_tf.serving.metadata import ModelMetadata

File = str | os.PathLike[str] | Clip
_OMITTED = ""  # the status of a modality that is not in the submission


class Waveform(NamedTuple):
    samples: Any
    rate_hz: int


@dataclasses.dataclass(frozen=True)
class Score:
    """A numeric field is None unless `status` is "ok" and the field belongs to the model's task."""

    status: str
    probability: float | None = None
    prediction: int | str | None = None  # 0 or 1, or the name of a class
    embedding: np.ndarray | None = dataclasses.field(default=None, repr=False)
    logit: float | None = dataclasses.field(default=None, repr=False)
    unfamiliar: bool = False  # also set with `allow_unfamiliar`
    left_out: Mapping[str, str] = dataclasses.field(default_factory=dict)  # status by unusable modality
    estimate: float | None = None
    estimate_low: float | None = None
    estimate_high: float | None = None
    probabilities: Mapping[str, float] | None = None  # by class
    raw: np.ndarray | None = dataclasses.field(default=None, repr=False)  # before calibration


class _Submission(NamedTuple):
    """The output of the front end, with one item per modality."""

    windows: list[inference_graph.Windows | None]
    statuses: list[str]

    def count_windows(self) -> int:
        return sum(map(inference_graph.count_windows, self.windows))


def _make_clip(file: File) -> Clip:
    return file if isinstance(file, Clip) else Clip(os.fspath(file))


class Predictor:
    """Scores audio. A model of several modalities takes a dict by modality instead of one file or array."""

    def __init__(self, module: Any, metadata: ModelMetadata, allow_unfamiliar: bool = False) -> None:
        """`module` is a `ServingModule`, usually loaded from an export. Only decoding runs outside it."""
        self.module, self.metadata, self.allow_unfamiliar = module, metadata, allow_unfamiliar

    def read_samples(self, recording: Clip | Waveform) -> np.ndarray:
        """Returns mono samples at 16 kHz. Raises UnusableAudio."""
        resampler = decoding.Resampler(self.module.design_filter, self.module.apply_filter)
        if isinstance(recording, Clip):
            return decoding.load_file(recording, resampler).samples
        return decoding.load_array(*recording, resampler).samples

    def score_file(self, file: File | Mapping[str, File]) -> Score:
        return self._score_batch([self._read_submission(file)])[0]

    def score_files(self, files: Iterable[File | Mapping[str, File]]) -> Iterator[Score]:
        """Yields scores lazily and in order. An unusable file gets a status, and raises no error."""
        if isinstance(files, str | os.PathLike | Mapping | Clip):
            raise TypeError("score_files takes a list; use score_file for one recording")
        if hasattr(files, "columns"):
            raise TypeError('score_files takes a list of paths, such as table["path"], and not the table')
        submissions = runtime.map_in_threads(self._read_submission, files, buffer_size=16)
        batches = inference_graph.batch_by_window_count(submissions, _Submission.count_windows)
        return (score for batch in batches for score in self._score_batch(batch))

    def score_array(self, samples: np.ndarray | Mapping[str, np.ndarray], sample_rate: int) -> Score:
        """Scores [samples] or [samples, channels]: floats in [-1, 1], or uint8, int16 or int32 PCM."""
        submission = self._read_submission(samples, lambda array: Waveform(array, sample_rate))
        return self._score_batch([submission])[0]

    def build_output_table(self, scores: Sequence[Score]) -> pd.DataFrame:
        """Returns the task's output columns, with a row for each of `scores`. Every status must be "ok"."""
        task = self.metadata.label_task
        raw = np.reshape([score.raw for score in scores], (len(scores), *task.raw_shape))
        return pd.DataFrame(task.compute_outputs(raw, self.metadata.calibration))

    def _read_submission(
        self, inputs: Any, make_recording: Callable[[Any], Clip | Waveform] = _make_clip
    ) -> _Submission:
        modalities = self.metadata.modalities
        if not isinstance(inputs, Mapping) and len(modalities) == 1:
            inputs = {modalities[0]: inputs}
        names = list(map(normalise_modality, inputs)) if isinstance(inputs, Mapping) else None
        if names is None or not set(names) <= set(modalities) or len(set(names)) < len(names):
            raise SettingsError(f"this model takes a dict with any of the keys {modalities}")

        submission = _Submission([None] * len(modalities), [_OMITTED] * len(modalities))
        for index, source in zip(map(modalities.index, names), inputs.values(), strict=True):
            try:
                samples = self.read_samples(make_recording(source))
                submission.windows[index] = inference_graph.compute_windows(self.module.graph, samples)
                submission.statuses[index] = OK
            except UnusableAudio as error:
                submission.statuses[index] = error.reason
        return submission

    def _score_batch(self, batch: Sequence[_Submission]) -> list[Score]:
        by_modality = zip(*(submission.windows for submission in batch), strict=True)
        sums = [
            inference_graph.compute_recording_sums(self.module.graph, modality, windows)
            for modality, windows in enumerate(by_modality)
        ]
        outputs = self.module.graph.judge(sums, tf.constant(self.allow_unfamiliar))
        rows = zip(batch, *(output.numpy() for output in outputs), strict=True)
        return [self._build_score(*row) for row in rows]

    def _build_score(
        self, submission: _Submission, raw: np.ndarray, embedding: np.ndarray, is_unfamiliar: np.ndarray
    ) -> Score:
        statuses = np.where(is_unfamiliar & (not self.allow_unfamiliar), "unfamiliar", submission.statuses)
        status = str(signatures.combine_statuses(statuses, np.where, ok=OK, omitted=_OMITTED, empty="empty"))
        unfamiliar = bool(is_unfamiliar.any())
        if status != OK:
            return Score(status, unfamiliar=unfamiliar)
        task, raw = self.metadata.label_task, np.asarray(raw, float)
        columns = task.compute_outputs(raw[None], self.metadata.calibration)
        fields = task.get_score_fields({name: column.tolist()[0] for name, column in columns.items()})
        by_modality = zip(self.metadata.modalities, statuses.tolist(), strict=True)
        left_out = {name: reason for name, reason in by_modality if reason not in (OK, _OMITTED)}
        return Score(status, **fields, embedding=embedding, raw=raw, unfamiliar=unfamiliar, left_out=left_out)
