"""Reads 16-bit PCM WAV bytes in the graph.

tf.audio.decode_wav fails the whole request on one invalid item, and rejects the extensible header and
the sizes that streaming recorders write. `decode_wav` never fails: it returns a readability flag.
A file that `predict` would repair (a wrong size, concatenated files, an inverted channel) or reject for
its different channels is unreadable here.
"""

import types
from collections.abc import Callable

import tensorflow as tf

from asthma_tf.audio import channels, wav

_MAX_CHUNKS = 64
_MAX_CHANNELS = 64
_ID3V1_BYTES = 128
# TensorFlow's ops under NumPy's names, for `channels`.
_TENSOR_OPS = types.SimpleNamespace(
    **{name: getattr(tf, name) for name in ("shape", "reshape", "einsum")},
    **{name: getattr(tf, f"reduce_{name}") for name in ("mean", "max", "any")},
    conj=tf.math.conj,
    diagonal=tf.linalg.diag_part,
    rfft=tf.signal.rfft,
    irfft=tf.signal.irfft,
)


def decode_wav(content: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Returns mono float32 [samples], the sample rate in Hz, and whether `content` is readable."""
    file = _ByteReader(content)
    header_start, has_header = file.find_chunk("fmt ")
    data_start, has_data = file.find_chunk("data")
    encoding = file.read_uint(header_start, 2)
    encoding = tf.where(encoding == wav.EXTENSIBLE, file.read_uint(header_start + 24, 2), encoding)
    channel_count = file.read_uint(header_start + 2, 2)
    rate_hz = tf.cast(tf.minimum(file.read_uint(header_start + 4, 4), tf.int32.max), tf.int32)
    is_wav = (file.read_bytes(0) == "RIFF") & (file.read_bytes(8) == "WAVE") & has_header & has_data
    is_16_bit = (encoding == wav.PCM) & (file.read_uint(header_start + 14, 2) == 16)
    data_size, is_exact = _find_data_size(file, data_start)
    is_readable = is_wav & is_16_bit & is_exact & (channel_count > 0) & (channel_count <= _MAX_CHANNELS)

    channel_count = tf.clip_by_value(channel_count, 1, _MAX_CHANNELS)
    frame_count = tf.where(is_readable, data_size // (2 * channel_count), 0)
    pcm = tf.io.decode_raw(file.read_bytes(data_start, frame_count * channel_count * 2), tf.int16)
    by_channel = tf.reshape(tf.cast(pcm, tf.float32), tf.stack([frame_count, channel_count])) / 32768
    is_readable &= ~_has_inverted_polarity(by_channel)
    is_readable &= ~tf.cond(
        channel_count > 1, lambda: _has_different_sounds(by_channel), lambda: tf.constant(False)
    )
    return tf.reduce_mean(by_channel, axis=1), rate_hz, is_readable


class _ByteReader:
    """Reads from a string tensor. A read past the end returns an empty string or 0, and never fails."""

    def __init__(self, content: tf.Tensor) -> None:
        self._content = content
        self.size = tf.cast(tf.strings.length(content), tf.int64)

    def read_bytes(self, start: tf.Tensor | int, length: tf.Tensor | int = 4) -> tf.Tensor:
        offset = tf.clip_by_value(tf.cast(start, tf.int64), 0, self.size)
        return tf.strings.substr(self._content, offset, tf.cast(length, tf.int64))

    def read_uint(self, start: tf.Tensor, length: int) -> tf.Tensor:
        little_endian = tf.strings.substr(tf.strings.join([self.read_bytes(start, length), b"\0" * 8]), 0, 8)
        return tf.io.decode_raw(little_endian, tf.int64)[0]

    def find_chunk(self, name: str) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the offset of the chunk's body, and whether the chunk exists."""
        start = self.skip_chunks(tf.constant(12, tf.int64), lambda chunk_name: chunk_name != name)
        return start + 8, (self.read_bytes(start) == name) & (start + 8 <= self.size)

    def skip_chunks(self, start: tf.Tensor, is_skipped: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
        def skip_chunk(offset: tf.Tensor) -> list[tf.Tensor]:
            # An 8-byte header and a body padded to an even size. Written as a sum of three, Grappler
            # would give it a temporary variable, which fails nondeterministically inside a loop.
            return [offset + (self.read_uint(offset + 4, 4) + 9) // 2 * 2]

        def is_at_skipped_chunk(offset: tf.Tensor) -> tf.Tensor:
            return (offset < self.size) & is_skipped(self.read_bytes(offset))

        return tf.while_loop(is_at_skipped_chunk, skip_chunk, [start], maximum_iterations=_MAX_CHUNKS)[0]


def _find_data_size(file: _ByteReader, data_start: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the audio's size in bytes, and whether that range is certain to be exactly the audio."""
    stated_size = file.read_uint(data_start - 4, 4)
    remaining_size = file.size - data_start

    def use_stated_size() -> tuple[tf.Tensor, tf.Tensor]:
        end = file.skip_chunks(data_start + (stated_size + 1) // 2 * 2, _is_metadata)
        # The last chunk may lack its pad byte.
        return stated_size, (end == file.size) | (end == file.size + 1)

    def use_remaining_size() -> tuple[tf.Tensor, tf.Tensor]:
        is_concatenated = _has_substring(file.read_bytes(data_start, remaining_size), b"WAVE")
        tail = file.read_bytes(tf.maximum(data_start, file.size - wav.TAG_SEARCH_BYTES), wav.TAG_SEARCH_BYTES)
        has_tag = tf.reduce_any([_has_substring(tail, name) for name in wav.TAG_NAMES])
        has_id3v1_tag = file.read_bytes(file.size - _ID3V1_BYTES, 3) == "TAG"
        return remaining_size, ~(is_concatenated | has_tag | has_id3v1_tag)

    # A streaming recorder leaves the size at 0 or too large.
    return tf.cond((stated_size == 0) | (stated_size > remaining_size), use_remaining_size, use_stated_size)


def _is_metadata(name: tf.Tensor) -> tf.Tensor:
    is_audio_chunk = tf.strings.regex_full_match(name, "data|RIFF|RIFX|RF64|BW64")
    return tf.strings.regex_full_match(name, wav.CHUNK_NAME) & ~is_audio_chunk


def _has_substring(text: tf.Tensor, substring: bytes) -> tf.Tensor:
    return tf.size(tf.raw_ops.StringSplitV2(input=[text], sep=substring, maxsplit=1).values) > 1


def _has_different_sounds(by_channel: tf.Tensor) -> tf.Tensor:
    products = channels.compute_channel_products(by_channel, tf.shape(by_channel)[1], _TENSOR_OPS)
    return channels.has_different_sounds(*products, _TENSOR_OPS)


def _has_inverted_polarity(by_channel: tf.Tensor) -> tf.Tensor:
    centred = by_channel - tf.reduce_mean(by_channel, axis=0)
    covariance = tf.matmul(centred, centred, transpose_a=True)
    deviations = tf.sqrt(tf.linalg.diag_part(covariance))
    return tf.reduce_any(
        covariance < channels.INVERTED_POLARITY_CORRELATION * deviations * deviations[:, None]
    )
