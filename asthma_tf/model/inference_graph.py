"""A network as traced functions, and the batching of their inputs.

An export contains the `InferenceGraph`, so `predict` runs the exported front end, not the installed one.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from asthma_tf import runtime
from asthma_tf.encoders.kernels import Kernels
from asthma_tf.model import pooling
from asthma_tf.model.network import Network

# Large enough for the encoder's throughput, and small enough to stream results with low latency.
_TARGET_BATCH_WINDOWS = 128
_MAX_BATCH_ITEMS = 16


class Windows(NamedTuple):
    """The front end's output for one recording."""

    values: np.ndarray  # [windows, frames, bands]
    real_frames: np.ndarray  # [windows]: the unpadded frame counts


class InferenceGraph(tf.Module):
    """Stored exports are called through these attributes, so their names must never change:

    windows(waveform)                                                 -> windows, real_frames
    sums[modality](windows, real_frames, group_indices, group_count)  -> sums, as in `pooling`
    features(sums)                                                    -> features
    score([features of each modality])                                -> raw score, embedding
    judge([sums of each modality], allow_unfamiliar)                  -> raw score, embedding, is_unfamiliar
    """

    def __init__(self, network: Network, kernels: Kernels) -> None:
        super().__init__()
        # TF Serving cannot find the variables of a tracked Keras model, so only tf.Variables are tracked.
        self.weights = {name: weight.value for name, weight in network.get_stored_weights().items()}
        self.carried = [trackable for encoder in network.encoders for trackable in encoder.tracked()]

        def compute_windows_on_cpu(waveform: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            # On a GPU, TF32 would change a log-mel value by up to 1.
            with tf.device("/CPU:0"):
                return network.compute_windows(waveform)

        def compute_sums(encoder_index: int, *arguments: tf.Tensor) -> tf.Tensor:
            packed, group_count = pooling.PackedWindows(*arguments[:-1]), arguments[-1]
            return pooling.compute_sums_in_chunks(encoders[encoder_index], packed, group_count, kernels)

        encoders, modality_count = network.encoders, network.modality_count
        window_shape = [encoders[0].window_frames, encoders[0].bands]
        feature_count = pooling.get_feature_count(encoders[0])
        feature_spec, sum_spec = (tf.TensorSpec([None, size]) for size in (feature_count, 1 + feature_count))
        specs = [tf.TensorSpec([None, *window_shape])]
        specs += [tf.TensorSpec(shape, tf.int32) for shape in ([None], [None, None], [])]
        functions = [trace_function(functools.partial(compute_sums, i), *specs) for i in range(len(encoders))]

        self.windows = trace_function(compute_windows_on_cpu, tf.TensorSpec([None]))
        self.sums = [functions[network.get_encoder_index(index)] for index in range(modality_count)]
        self.features = trace_function(pooling.compute_features, sum_spec)
        self.score = trace_function(
            lambda features: network.compute_scores(features), [feature_spec] * modality_count
        )
        self.judge = trace_function(
            lambda sums, allow_unfamiliar: network.score_with_novelty(sums, allow_unfamiliar),
            [sum_spec] * modality_count,
            tf.TensorSpec([], tf.bool),
        )
        self.window_shape = trace_function(lambda: tf.constant(window_shape))


def trace_function(function: Callable[..., Any], *specs: Any) -> Any:
    return tf.function(function, input_signature=specs, autograph=False)


def compute_windows(graph: InferenceGraph, samples: np.ndarray) -> Windows:
    return Windows(*(tensor.numpy() for tensor in graph.windows(tf.constant(samples))))


def pack_recordings(graph: InferenceGraph, recordings: Sequence[Windows | None]) -> tuple[tf.Tensor, ...]:
    """Returns the arguments of `InferenceGraph.sums`."""
    if present_recordings := [recording for recording in recordings if recording is not None]:
        values, real_frames = (np.concatenate(arrays) for arrays in zip(*present_recordings, strict=True))
    else:
        values, real_frames = np.zeros([0, *graph.window_shape().numpy()], np.float32), np.zeros(0, np.int32)
    window_counts = np.array([count_windows(recording) for recording in recordings], int)
    group_indices = np.repeat(np.arange(len(recordings), dtype=np.int32), window_counts)[:, None]
    return tuple(map(tf.constant, (values, real_frames, group_indices, len(recordings))))


def compute_recording_sums(
    graph: InferenceGraph, modality: int, recordings: Sequence[Windows | None]
) -> tf.Tensor:
    """Returns a row of sums per recording, with zeros for None."""
    return graph.sums[modality](*pack_recordings(graph, recordings))


def compute_recording_features(
    graph: InferenceGraph, modality: int, recordings: Sequence[Windows | None]
) -> np.ndarray:
    return graph.features(compute_recording_sums(graph, modality, recordings)).numpy()


def stream_features(
    graph: InferenceGraph, modality: int, recordings: Iterable[Windows | None]
) -> Iterator[np.ndarray]:
    """Yields a row per recording. Batches run concurrently, since one leaves a core idle between ops."""
    batches = batch_by_window_count(recordings, count_windows)
    compute_batch = functools.partial(compute_recording_features, graph, modality)
    for rows in runtime.map_in_threads(compute_batch, batches, buffer_size=4):
        yield from rows


def batch_by_window_count[T](items: Iterable[T], get_window_count: Callable[[T], int]) -> Iterator[list[T]]:
    batch: list[T] = []
    window_count = 0
    for item in items:
        batch.append(item)
        window_count += get_window_count(item)
        if window_count >= _TARGET_BATCH_WINDOWS or len(batch) == _MAX_BATCH_ITEMS:
            yield batch
            batch, window_count = [], 0
    if batch:
        yield batch


def count_windows(recording: Windows | None) -> int:
    return len(recording.real_frames) if recording else 0
