"""`predict --timeline`: each segment's contribution to a recording's score, as a table and as figures."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import tensorflow as tf
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from asthma_tf import storage
from asthma_tf.audio import SAMPLE_RATE_HZ, Clip
from asthma_tf.errors import SettingsError
from asthma_tf.model.inference_graph import InferenceGraph, Windows, compute_recording_sums, compute_windows
from asthma_tf.model.preprocessing import PAUSE_BLOCK_SAMPLES
from asthma_tf.report.figures import BLUE, ORANGE, REFERENCE_LINE, format_label
from asthma_tf.serving.predictor import Predictor

_WINDOWS_PER_BATCH = 16
_TIMELINES_PER_FIGURE = 8
_MAX_SPECTROGRAM_FRAMES = 2000
_FRAME_SAMPLES = 400
_DYNAMIC_RANGE_DB = 60
_FREQUENCIES_HZ = np.fft.rfftfreq(_FRAME_SAMPLES, 1 / SAMPLE_RATE_HZ)


@dataclasses.dataclass(frozen=True)
class Timeline:
    """The segments of one recording. Times are in seconds from the start of the file.

    A contribution is in logits, or in the unit of an estimate. Those of a submission sum to its score
    minus the baseline score: the logit of the prevalence, or the mean label.
    """

    clip: Clip
    samples: np.ndarray  # at 16 kHz
    starts: np.ndarray
    ends: np.ndarray
    contributions: np.ndarray
    score_text: str  # the submission's, formatted for a title


def compute_timelines(predictor: Predictor, clips: Mapping[str, Clip]) -> list[Timeline]:
    """Returns a timeline for each of `clips`, the usable recordings of one submission by modality.

    A segment's contribution is the decrease in the score when it is omitted, plus a fraction of the residual
    in proportion to its length. For a model that is linear in its mean features, this is exactly its term.
    """
    graph, metadata = predictor.module.graph, predictor.metadata
    segments_per_window, frames_per_second = (value.numpy().item() for value in predictor.module.stretches())
    samples = {name: predictor.read_samples(clip) for name, clip in clips.items()}
    windows = {name: compute_windows(graph, waveform) for name, waveform in samples.items()}
    total_sums = [
        compute_recording_sums(graph, index, [windows.get(name)])
        for index, name in enumerate(metadata.modalities)
    ]

    def compute_scores(sums: list[tf.Tensor]) -> np.ndarray:
        return metadata.calibration.apply(graph.judge(sums, tf.constant(True))[0].numpy().astype(float))

    score = compute_scores(total_sums)[0]
    frame_counts, decreases = {}, {}
    for name in clips:
        index = metadata.modalities.index(name)
        batch_counts, ablated_scores = [], []
        for segment_sums in _iterate_segment_sums(graph, index, windows[name], segments_per_window):
            ablated_sums = [tf.repeat(sums, len(segment_sums), axis=0) for sums in total_sums]
            ablated_sums[index] -= segment_sums
            batch_counts.append(segment_sums[:, 0])
            ablated_scores.append(compute_scores(ablated_sums))
        frame_counts[name] = counts = np.concatenate(batch_counts)
        decreases[name] = (score - np.concatenate(ablated_scores)) * (1 - counts / counts.sum())

    residual = score - metadata.calibration.baseline_score - sum(map(np.sum, decreases.values()))
    total_frame_count = sum(map(np.sum, frame_counts.values()))
    score_text, timelines = metadata.label_task.format_score(score), []
    for name, clip in clips.items():
        durations = frame_counts[name] / frames_per_second
        starts, ends = _compute_segment_times(predictor, samples[name], durations) + (clip.start or 0)
        contributions = decreases[name] + residual * frame_counts[name] / total_frame_count
        timelines.append(Timeline(clip, samples[name], starts, ends, contributions, score_text))
    return timelines


def _compute_segment_times(predictor: Predictor, samples: np.ndarray, durations: np.ndarray) -> np.ndarray:
    """Returns the start and end times in the recording, [2, segments]. `durations` exclude dropped pauses."""
    edges = np.append(0, np.cumsum(durations, dtype=float))
    if not predictor.metadata.drop_pauses:
        edges[-1] = len(samples) / SAMPLE_RATE_HZ
        return np.array([edges[:-1], edges[1:]])
    blocks = predictor.module.kept_blocks(tf.constant(samples)).numpy()
    start_indices = np.round(edges[:-1] * SAMPLE_RATE_HZ / PAUSE_BLOCK_SAMPLES).astype(int)
    start_indices = np.minimum(start_indices, len(blocks) - 1)
    end_indices = np.append(start_indices[1:], len(blocks)) - 1
    return np.array([blocks[start_indices], blocks[end_indices] + 1]) * PAUSE_BLOCK_SAMPLES / SAMPLE_RATE_HZ


def _iterate_segment_sums(
    graph: InferenceGraph, modality: int, windows: Windows, segments_per_window: int
) -> Iterator[np.ndarray]:
    """Yields the sums of non-empty segments in batches, since a long recording's need gigabytes."""
    for start in range(0, len(windows.values), _WINDOWS_PER_BATCH):
        values, real_frames = (array[start : start + _WINDOWS_PER_BATCH] for array in windows)
        segment_ids = np.arange(len(values) * segments_per_window, dtype=np.int32).reshape(len(values), -1)
        inputs = map(tf.constant, (values, real_frames, segment_ids, segment_ids.size))
        sums = graph.sums[modality](*inputs).numpy()
        yield sums[sums[:, 0] > 0]


class TimelineWriter:
    """Writes FILE.csv, and the figures FILE.png, FILE-2.png and so on."""

    def __init__(self, table_file: Path) -> None:
        self._table_file = table_file
        self._rows: list[tuple[str, float, float, float]] = []
        self._pending: list[Timeline] = []
        self._figure_count = 0
        numbered_files = table_file.parent.glob("*-[0-9]*.png")
        figure_files = [path for path in numbered_files if path.stem.rpartition("-")[0] == table_file.stem]
        for path in [table_file, self._get_figure_file(1), *figure_files]:
            if path.exists() or table_file.suffix.lower() == ".png":
                raise SettingsError(f"--timeline: {path} exists or names a figure. Choose a new .csv file.")

    def add_timeline(self, timeline: Timeline) -> None:
        segments = zip(timeline.starts, timeline.ends, timeline.contributions, strict=True)
        for start, end, contribution in segments:
            self._rows.append((timeline.clip.path, round(start, 3), round(end, 3), contribution))
        self._pending.append(timeline)
        if len(self._pending) == _TIMELINES_PER_FIGURE:
            self._write_figure()

    def write_outputs(self) -> None:
        if self._pending:
            self._write_figure()
        table = pd.DataFrame(self._rows, columns=["path", "start", "end", "contribution"])
        storage.write_csv(self._table_file, table)

    def _get_figure_file(self, number: int) -> Path:
        suffix = ".png" if number == 1 else f"-{number}.png"
        return self._table_file.with_name(self._table_file.stem + suffix)

    def _write_figure(self) -> None:
        figure = draw_timelines(self._pending)
        self._figure_count += 1
        with storage.open_atomic_file(self._get_figure_file(self._figure_count)) as file:
            figure.savefig(file, format="png", dpi=150)
        self._pending = []


def draw_timelines(timelines: Sequence[Timeline]) -> Figure:
    """Draws each recording's spectrogram above its contributions, with the same y limits for all."""
    figure = Figure(figsize=(10, 0.3 + 2.6 * len(timelines)), layout="constrained")
    spectrograms = [_compute_spectrogram(timeline.samples) for timeline in timelines]
    mean_spectra = [decibels.mean(axis=1) for decibels in spectrograms]
    max_hz = max(_FREQUENCIES_HZ[levels > levels.max() - _DYNAMIC_RANGE_DB][-1] for levels in mean_spectra)
    y_limit = 1.1 * max(np.abs(timeline.contributions).max() for timeline in timelines) + 1e-9
    panels = figure.subplots(2 * len(timelines), height_ratios=[3, 2] * len(timelines)).reshape(-1, 2)
    for (image_axes, bar_axes), timeline, decibels in zip(panels, timelines, spectrograms, strict=True):
        start = timeline.clip.start or 0
        time_range = (start, start + len(timeline.samples) / SAMPLE_RATE_HZ)
        extent, min_db = (*time_range, 0, _FREQUENCIES_HZ[-1]), decibels.max() - _DYNAMIC_RANGE_DB
        image_axes.imshow(decibels, "Greys", origin="lower", aspect="auto", extent=extent, vmin=min_db)
        image_axes.set(ylabel="Hz", ylim=(0, max(max_hz, _FREQUENCIES_HZ[10])), xticks=[])
        name = format_label(Path(timeline.clip.path).name, 80)
        image_axes.set_title(f"{name}: {timeline.score_text}", fontsize=10, loc="left", parse_math=False)
        _draw_contributions(bar_axes, timeline)
        bar_axes.set(xlim=time_range, ylim=(-y_limit, y_limit))
    return figure


def _compute_spectrogram(samples: np.ndarray) -> np.ndarray:
    """Returns [frequencies, frames], in decibels."""
    hop = max(_FRAME_SAMPLES // 4, len(samples) // _MAX_SPECTROGRAM_FRAMES)
    frames = np.lib.stride_tricks.sliding_window_view(samples, _FRAME_SAMPLES)[::hop]
    return 20 * np.log10(np.abs(np.fft.rfft(frames * np.hanning(_FRAME_SAMPLES))).T + 1e-9)


def _draw_contributions(axes: Axes, timeline: Timeline) -> None:
    colours, widths = np.where(timeline.contributions > 0, ORANGE, BLUE), timeline.ends - timeline.starts
    axes.bar(timeline.starts, timeline.contributions, widths, align="edge", color=colours, edgecolor="white")
    axes.axhline(0, **REFERENCE_LINE)
    axes.set(xlabel="Seconds", ylabel="Added to\nthe score")
    axes.spines[["top", "right"]].set_visible(False)
