"""The graph of an export, from audio to the task's outputs and a status.

  serving_default  waveform float32 [batch, samples], length int32 [batch], sample_rate int32 [batch]
  wav              wav string [batch]: 16-bit PCM WAV files

Both return status, embedding and the scores from `Calibration.build_output_tensors`.
With several modalities each input is prefixed (speech_waveform, ...), a length of 0
or an empty string means that the modality is missing, and each also has a status output (speech_status).
"""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from asthma_tf.audio import SAMPLE_RATE_HZ, resampling, validation
from asthma_tf.audio.validation import STATUSES
from asthma_tf.encoders.base import Encoder
from asthma_tf.model import preprocessing
from asthma_tf.model.inference_graph import InferenceGraph, trace_function
from asthma_tf.model.pooling import PackedWindows, pack_windows
from asthma_tf.serving import wav
from asthma_tf.serving.metadata import ModelMetadata, get_input_prefixes
from asthma_tf.tasks.base import Calibration

Tensors = dict[str, tf.Tensor]
# An item's index -> its mono samples, its sample rate, and the status code of the request itself.
ItemReader = Callable[[tf.Tensor], tuple[tf.Tensor, ...]]

OK, MISSING, EMPTY, UNFAMILIAR = map(STATUSES.index, ["ok", "missing", "empty", "unfamiliar"])
_BAD_LENGTH, _UNREADABLE = map(STATUSES.index, ["bad_length", "unreadable"])
_WAVEFORM_SPEC, _INTEGER_SPEC = tf.TensorSpec([None]), tf.TensorSpec([], tf.int32)
# TensorFlow's ops under NumPy's names, for `validation.is_silent`.
_TENSOR_OPS = types.SimpleNamespace(
    max=tf.reduce_max,
    sum=tf.reduce_sum,
    minimum=tf.minimum,
    maximum=tf.maximum,
    floor=tf.floor,
    sign=tf.sign,
    pad=tf.pad,
    where=tf.where,
)


class GraphOutputs(NamedTuple):
    """A row per item. Where the status is not OK, an estimate is MISSING_ESTIMATE and other scores are -1."""

    scores: Tensors
    status: tf.Tensor  # indices into STATUSES
    embedding: tf.Tensor
    status_by_modality: list[tf.Tensor]


class ServingModule(tf.Module):
    """An export's root. `predict` decodes files, and calls `design_filter`, `apply_filter` and `graph`."""

    def __init__(self, graph: InferenceGraph, encoder: Encoder, metadata: ModelMetadata) -> None:
        super().__init__()
        self.graph = graph
        self.design_filter = trace_function(lambda rate: tuple(resampling.design_filter(rate)), _INTEGER_SPEC)
        self.apply_filter = trace_function(
            lambda samples, *design: resampling.apply_filter(samples, resampling.Filter(*design)),
            *(_WAVEFORM_SPEC, tf.TensorSpec([None, None]), _INTEGER_SPEC, _INTEGER_SPEC),
        )
        self.stretches = trace_function(
            lambda: (tf.constant(encoder.segments_per_window), tf.constant(encoder.frames_per_second))
        )
        find_blocks = functools.partial(preprocessing.find_active_blocks, drop_beeps=metadata.drop_beeps)
        self.kept_blocks = (
            trace_function(lambda samples: find_blocks(samples), _WAVEFORM_SPEC)
            if metadata.drop_pauses
            else None
        )
        window_shape = [encoder.window_frames, encoder.bands]
        compute_windows = functools.partial(self._compute_item_windows, window_shape)
        compute_windows = trace_function(compute_windows, _WAVEFORM_SPEC, _INTEGER_SPEC, _INTEGER_SPEC)
        prefixes = get_input_prefixes(metadata.modalities)

        def read_batch(read_item: ItemReader, batch_size: tf.Tensor) -> tuple[PackedWindows, tf.Tensor]:
            windows, real_frames, statuses = tf.map_fn(
                lambda index: compute_windows(*read_item(index)),
                tf.range(batch_size),
                fn_output_signature=(
                    tf.RaggedTensorSpec([None, *window_shape], ragged_rank=0),
                    tf.RaggedTensorSpec([None], tf.int32, ragged_rank=0),
                    tf.int32,
                ),
                parallel_iterations=4,
            )
            flat_windows = tf.reshape(windows.values, [-1, *window_shape])
            return pack_windows(flat_windows, real_frames.values, real_frames.row_lengths()), statuses

        def trace_signature(read_item: Callable[..., Any], **input_types: tuple[list[None], tf.DType]) -> Any:
            specs = {
                prefix + name: tf.TensorSpec(shape, dtype, prefix + name)
                for prefix in prefixes
                for name, (shape, dtype) in input_types.items()
            }

            def handle_request(request: Tensors) -> Tensors:
                batch_size = tf.shape(request[next(iter(specs))])[0]
                readers = [functools.partial(read_item, request, prefix) for prefix in prefixes]
                packed, statuses = zip(*(read_batch(reader, batch_size) for reader in readers), strict=True)
                sums = [graph.sums[index](*windows, batch_size) for index, windows in enumerate(packed)]
                outputs = compute_outputs(graph.judge, metadata.calibration, sums, statuses)
                by_prefix = dict(zip(prefixes, outputs.status_by_modality, strict=True))
                by_prefix[""] = outputs.status
                texts = {f"{prefix}status": tf.gather(STATUSES, code) for prefix, code in by_prefix.items()}
                return texts | outputs.scores | {"embedding": outputs.embedding}

            return trace_function(handle_request, specs)

        integers = ([None], tf.int32)
        self.serving_default = trace_signature(
            _read_waveform_item, waveform=([None, None], tf.float32), length=integers, sample_rate=integers
        )
        self.wav = trace_signature(_read_wav_item, wav=([None], tf.string))

    def _compute_item_windows(
        self, window_shape: list[int], samples: tf.Tensor, rate_hz: tf.Tensor, request_status: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Returns windows, real frame counts and a status code. An unusable item has no windows."""
        status = tf.where(request_status == OK, compute_status_code(samples, rate_hz), request_status)

        def resample_item() -> tf.Tensor:
            return self.apply_filter(samples, *self.design_filter(rate_hz))

        windows, real_frames = tf.cond(
            status == OK,
            lambda: self.graph.windows(tf.cond(rate_hz == SAMPLE_RATE_HZ, lambda: samples, resample_item)),
            lambda: (tf.zeros([0, *window_shape]), tf.zeros([0], tf.int32)),
        )
        return windows, real_frames, status


def compute_outputs(
    score_with_novelty: Callable[..., tuple[tf.Tensor, tf.Tensor, tf.Tensor]],
    calibration: Calibration,
    sums: Sequence[tf.Tensor],
    statuses: Sequence[tf.Tensor],
    allow_unfamiliar: bool = False,
) -> GraphOutputs:
    """Scores a batch. Each modality's `sums` must be zero where its status is not OK."""
    raw, embedding, is_unfamiliar = score_with_novelty(list(sums), tf.constant(allow_unfamiliar))
    is_rejected = is_unfamiliar & (not allow_unfamiliar)
    statuses = [tf.where(is_rejected[:, index], UNFAMILIAR, status) for index, status in enumerate(statuses)]
    status = combine_statuses(statuses, tf.where, ok=OK, omitted=MISSING, empty=EMPTY)
    is_scored = status == OK
    scores = calibration.build_output_tensors(raw, is_scored)
    return GraphOutputs(scores, status, tf.where(is_scored[:, None], embedding, 0.0), statuses)


def combine_statuses(statuses: Any, where: Callable[..., Any], *, ok: Any, omitted: Any, empty: Any) -> Any:
    """Returns `ok` if any modality is usable, as in testing, else the first status not `omitted`, or `empty`.

    Statuses are text with NumPy's `where`, or codes with TensorFlow's.
    """
    combined = empty
    for status in reversed(statuses):
        combined = where(status == omitted, combined, status)
    for status in statuses:
        combined = where(status == ok, status, combined)
    return combined


def compute_status_code(samples: tf.Tensor, rate_hz: tf.Tensor) -> tf.Tensor:
    """Returns an int32 index into STATUSES, for mono float32 [samples] and an int32 sample rate."""
    # The appended zero keeps the reductions defined for an empty recording.
    magnitudes = tf.abs(tf.pad(samples, [[0, 1]]))
    # reduce_max may ignore a NaN, but a NaN fails every comparison.
    is_finite = tf.reduce_all(magnitudes <= tf.float32.max)
    is_silent = validation.is_silent(_compute_block_spans(samples, rate_hz), _TENSOR_OPS)
    peak = tf.reduce_max(magnitudes)
    violations = validation.detect_violations(tf.size(samples), rate_hz, peak, ~is_finite, is_silent)
    code = tf.constant(OK)
    for status, is_violated in reversed(violations.items()):
        code = tf.where(is_violated, STATUSES.index(status), code)
    return code


def _compute_block_spans(samples: tf.Tensor, rate_hz: tf.Tensor) -> tf.Tensor:
    """Returns each complete block's peak-to-peak amplitude. Pads a recording to MIN_SECONDS with zeros."""
    rate_hz = tf.clip_by_value(rate_hz, validation.MIN_RATE_HZ, validation.MAX_RATE_HZ)
    block_size = rate_hz // validation.BLOCKS_PER_SECOND
    min_block_count = int(validation.MIN_SECONDS * validation.BLOCKS_PER_SECOND)
    block_count = tf.maximum(tf.size(samples) // block_size, min_block_count)
    padded = tf.pad(samples, [[0, tf.maximum(block_count * block_size - tf.size(samples), 0)]])
    blocks = tf.reshape(padded[: block_count * block_size], [block_count, block_size])
    return tf.reduce_max(blocks, axis=1) - tf.reduce_min(blocks, axis=1)


def _read_waveform_item(request: Tensors, prefix: str, index: tf.Tensor) -> tuple[tf.Tensor, ...]:
    waveforms, length = request[prefix + "waveform"], request[prefix + "length"][index]
    is_invalid = (length < 0) | (length > tf.shape(waveforms)[1])
    status = tf.where(is_invalid, _BAD_LENGTH, tf.where(length == 0, MISSING, OK))
    # Samples after `length` are padding, which TF Serving does not fill with zeros.
    return waveforms[index, : tf.where(is_invalid, 0, length)], request[prefix + "sample_rate"][index], status


def _read_wav_item(request: Tensors, prefix: str, index: tf.Tensor) -> tuple[tf.Tensor, ...]:
    content = request[prefix + "wav"][index]
    samples, rate_hz, is_readable = wav.decode_wav(content)
    return samples, rate_hz, tf.where(content == "", MISSING, tf.where(is_readable, OK, _UNREADABLE))
