"""Decodes a file, a segment or an array into validated 16 kHz mono samples, in chunks of bounded size.

Every public function raises UnusableAudio for a recording that cannot be scored.
"""

import contextlib
import functools
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np

from asthma_tf import runtime
from asthma_tf.audio import (
    SAMPLE_RATE_HZ,
    Chunk,
    Clip,
    Recording,
    channels,
    ffmpeg,
    validation,
    wav,
)
from asthma_tf.audio.validation import StreamValidator
from asthma_tf.audio.wav import ByteRange, WavData
from asthma_tf.errors import UnusableAudio

# A segment's end may have been rounded up, or read from a player that includes codec padding.
_SEGMENT_END_TOLERANCE_SECONDS = 0.1
# A smaller file decodes quickly up to MAX_SECONDS, so its duration is not probed first.
_LARGE_FILE_BYTES = 2**20
_BUFFER_SAMPLES = 2**21
_ARRAY_CHUNK_SAMPLES = 2**20
_RESAMPLER_LOCK = threading.Lock()

# Uncompressed samples, or bytes for FFmpeg. A file has one part unless several files were concatenated.
type FilePart = WavData | ByteRange
# A callable, because a recording whose channels are inverted or differ is decoded again.
type ChunkSource = Callable[[], Iterable[Chunk]]


class Resampler(NamedTuple):
    """The two functions of `resampling`, from this package or from an export."""

    design_filter: Callable[..., Any]  # int32 rate -> taps, hop, radius
    apply_filter: Callable[..., Any]  # waveform, taps, hop, radius -> waveform at 16 kHz


def load_file(clip: Clip, resampler: Resampler | None = None) -> Recording:
    return _load_recording(functools.partial(_decode_clip, clip), resampler, clip.channel)


def load_array(samples: Any, sample_rate: int, resampler: Resampler | None = None) -> Recording:
    """Loads [samples] or [samples, channels] of floats in [-1, 1], or of uint8, int16 or int32 PCM."""
    return _load_recording(_create_array_source(samples, sample_rate), resampler)


def validate_duration(path: Path) -> None:
    """Rejects a file that exceeds MAX_SECONDS, without decoding it."""
    with _open_parts(path) as parts:
        _validate_part_durations(parts)


def get_lossy_encoding(path: Path) -> tuple[str, int] | None:
    """Returns the codec and bit rate of the file's first part, or None if it is lossless."""
    with _open_parts(path) as parts:
        return None if isinstance(parts[0], WavData) else ffmpeg.get_lossy_encoding(parts[0])


def stat_file(path: Path) -> os.stat_result:
    try:
        if path.is_file():
            return path.stat()
    except OSError as error:
        raise UnusableAudio("unreadable") from error
    raise UnusableAudio("missing")


def _load_recording(
    source: ChunkSource, resampler: Resampler | None, channel: int | str | None = None
) -> Recording:
    def read_chunks() -> Iterable[Chunk]:
        return channels.select_channel(source(), channel) if isinstance(channel, int) else source()

    validator, streams, covariance = _downmix_and_validate(read_chunks, resampler)
    if channel is None and covariance.may_hold_different_sounds:
        channels.validate_same_sound(source())
    return validator.build_recording(_concatenate_arrays([stream.get_output() for stream in streams]))


def _create_array_source(samples: Any, sample_rate: int) -> ChunkSource:
    array = np.asarray(samples)
    if array.ndim not in (1, 2) or not (array.dtype.kind == "f" or array.dtype in ("u1", "i2", "i4")):
        expected = "[samples] or [samples, channels] of floats, uint8, int16 or int32"
        raise ValueError(f"samples must be {expected}, not {array.dtype} with shape {array.shape}")
    if array.ndim == 2 and array.shape[1] > array.shape[0] > 0:
        raise ValueError(f"samples has shape {array.shape}; put the channels last")
    frames = array[:, None] if array.ndim == 1 else array
    starts = range(0, len(frames), _ARRAY_CHUNK_SAMPLES)
    return lambda: (Chunk(frames[start : start + _ARRAY_CHUNK_SAMPLES], int(sample_rate)) for start in starts)


def _decode_clip(clip: Clip) -> Iterator[Chunk]:
    start, end = clip.bounds
    if not 0 <= start < end:
        raise UnusableAudio("bad_segment")
    with _open_parts(Path(clip.path)) as parts:
        if not clip.is_segment:
            _validate_part_durations(parts)
        elapsed = 0.0
        for part in parts:
            if elapsed < end:
                decode = wav.decode_range if isinstance(part, WavData) else ffmpeg.decode_range
                elapsed += yield from decode(part, start - elapsed, end - elapsed)  # type: ignore[arg-type]
    exceeds_duration = math.isfinite(end) and end > elapsed + _SEGMENT_END_TOLERANCE_SECONDS
    if elapsed and (start >= elapsed or exceeds_duration):
        raise UnusableAudio("bad_segment", file_seconds=elapsed)


def _validate_part_durations(parts: list[FilePart]) -> None:
    for part in parts:
        if isinstance(part, WavData):
            if part.frame_count > validation.MAX_SECONDS * part.format.rate_hz:
                raise UnusableAudio("too_long")
        elif part.size > _LARGE_FILE_BYTES:
            ffmpeg.validate_duration(part)


@contextlib.contextmanager
def _open_parts(path: Path) -> Iterator[list[FilePart]]:
    size = stat_file(path).st_size
    if size == 0:
        raise UnusableAudio("empty")
    try:
        with path.open("rb") as file:
            yield _split_file(ByteRange(file, 0, size))
    except (av.FFmpegError, OSError, ValueError) as error:
        raise UnusableAudio("unreadable") from error


def _split_file(file: ByteRange) -> list[FilePart]:
    start = file.skip_tag(0)
    if not wav.has_header_at(file, start):
        return list(ffmpeg.split_concatenated_files(file))
    parts: list[FilePart] = []
    for data in wav.find_data_chunks(file.get_range(start, file.size)):
        if not validation.MIN_RATE_HZ <= data.format.rate_hz <= validation.MAX_RATE_HZ:
            raise UnusableAudio("bad_rate")
        parts.append(data if data.format.is_linear_pcm else wav.rebuild_wav_file(data))
    return parts


def _downmix_and_validate(
    source: ChunkSource, resampler: Resampler | None, signs: channels.ChannelSigns | None = None
) -> tuple[StreamValidator, list[StreamResampler], channels.ChannelCovariance]:
    """Returns a validator, a filled resampler for each run of chunks with one rate, and the covariance."""
    validator, covariance = StreamValidator(), channels.ChannelCovariance()
    streams: list[StreamResampler] = []
    previous_rate_hz = None
    for samples, rate_hz in source():
        if not samples.size:
            continue
        with np.errstate(over="ignore", invalid="ignore"):  # the validator reports non-finite samples
            mono = channels.downmix_to_mono(samples, signs.get(samples.shape[1]) if signs else None)
            validator.add_samples(mono, rate_hz)
            covariance.add_samples(samples)
        if rate_hz != previous_rate_hz:
            streams.append(StreamResampler(rate_hz, resampler))
            previous_rate_hz = rate_hz
        streams[-1].add_samples(mono)
    if signs is None and (signs := covariance.get_signs()):
        streams.clear()
        return _downmix_and_validate(source, resampler, signs)
    validator.validate_recording()
    return validator, streams, covariance


class StreamResampler:
    """Resamples in buffers that overlap by one block, which equals resampling the whole recording."""

    def __init__(self, rate_hz: int, resampler: Resampler | None) -> None:
        self._rate_hz, self._resampler = rate_hz, resampler
        self._inputs: list[np.ndarray] = []
        self._input_sample_count = 0
        self._outputs: list[np.ndarray] = []

    def add_samples(self, samples: np.ndarray) -> None:
        self._inputs.append(samples)
        self._input_sample_count += len(samples)
        if self._input_sample_count >= _BUFFER_SAMPLES and self._rate_hz != SAMPLE_RATE_HZ:
            self._flush_buffer(is_final=False)

    def get_output(self) -> np.ndarray:
        """Returns all samples at 16 kHz. Call it once, after the last `add_samples`."""
        if self._rate_hz == SAMPLE_RATE_HZ:
            return _concatenate_arrays(self._inputs)
        self._flush_buffer(is_final=True)
        return _concatenate_arrays(self._outputs)

    def _flush_buffer(self, is_final: bool) -> None:
        with _RESAMPLER_LOCK:
            resampler = self._resampler or _load_default_resampler()
            taps, hop, radius = _design_filter(resampler, self._rate_hz)
        buffer = _concatenate_arrays(self._inputs)
        resampled = _call_on_cpu(resampler.apply_filter, buffer, taps, hop, radius).numpy()
        inputs_per_block, outputs_per_block = int(hop), taps.shape[1]
        complete_block_count = len(buffer) // inputs_per_block - 1
        start = outputs_per_block if self._outputs else 0
        end = len(resampled) if is_final else complete_block_count * outputs_per_block
        self._outputs.append(resampled[start:end])
        self._inputs = [buffer[(complete_block_count - 1) * inputs_per_block :]]
        self._input_sample_count = len(self._inputs[0])


def _concatenate_arrays(arrays: list[np.ndarray]) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)  # avoids a copy in the common case


def _call_on_cpu(function: Callable[..., Any], array: np.ndarray, *arguments: Any) -> Any:
    """Calls `function` on the CPU, because TF32 products on a GPU would make the samples device-dependent."""
    import tensorflow as tf

    with tf.device("/CPU:0"):
        return function(tf.constant(array), *arguments)


@functools.lru_cache(maxsize=16)
def _design_filter(resampler: Resampler, rate_hz: int) -> tuple[Any, ...]:
    return tuple(_call_on_cpu(resampler.design_filter, np.array(rate_hz, np.int32)))


@functools.cache
def _load_default_resampler() -> Resampler:
    runtime.load_tensorflow()
    import tensorflow as tf

    from asthma_tf.audio import resampling

    def apply_filter(waveform: tf.Tensor, taps: tf.Tensor, hop: tf.Tensor, radius: tf.Tensor) -> tf.Tensor:
        return resampling.apply_filter(waveform, resampling.Filter(taps, hop, radius))

    scalar_spec = tf.TensorSpec([], tf.int32)
    input_specs = [tf.TensorSpec([None]), tf.TensorSpec([None, None]), scalar_spec, scalar_spec]
    traced_function = tf.function(apply_filter, autograph=False).get_concrete_function(*input_specs)
    return Resampler(resampling.design_filter, traced_function)
