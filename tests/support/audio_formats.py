"""Builds audio files byte by byte, including malformed ones, and decodes them."""

import struct

import numpy as np
import pytest
import tensorflow as tf

from asthma_tf.audio import Clip, decoding
from asthma_tf.errors import UnusableAudio
from asthma_tf.serving import wav
from support import generate_waveform

# The added offsets require all 16 bits.
WAVEFORM = generate_waveform(2) + np.float32(2**-15) * (np.arange(32_000) % 3).astype(np.float32)
LIST_CHUNK = b"LIST" + struct.pack("<I", 26) + b"INFOISFT" + struct.pack("<I", 14) + b"A voice memo\0\0"
ID3V1_TAG = b"TAG" + b"A title".ljust(125, b" ")

decode_in_graph = tf.function(wav.decode_wav, input_signature=[tf.TensorSpec([], tf.string)], autograph=False)


def load_recording(path, start=None, end=None):
    return decoding.load_file(Clip(str(path), start, end))


def get_rejection_reason(path, start=None, end=None):
    with pytest.raises(UnusableAudio) as exception_info:
        load_recording(path, start, end)
    return exception_info.value.reason


def write_file(directory, content):
    (directory / "recording").write_bytes(content)
    return directory / "recording"


def assert_decoded_samples(directory, content, expected):
    """Asserts that `content` decodes to `expected`, and that the graph's decoder agrees or rejects it.

    Returns whether the graph's decoder accepted it.
    """
    np.testing.assert_array_equal(load_recording(write_file(directory, content)).samples, expected)
    samples, _, is_readable = decode_in_graph(content)
    if is_readable:
        np.testing.assert_allclose(samples, expected, atol=1e-7)
    return bool(is_readable)


def build_id3v2_tag():
    picture = np.random.default_rng(1).bytes(20_000)
    body = b"APIC" + struct.pack(">IH", len(picture), 0) + picture
    return b"ID3\x03\0\0" + bytes(len(body) >> shift & 0x7F for shift in (21, 14, 7, 0)) + body


def build_ape_tag():
    item = struct.pack("<II", 9000, 2) + b"Cover\0" + np.random.default_rng(2).bytes(9000)
    header = b"APETAGEX" + struct.pack("<III12x", 2000, len(item) + 32, 1)
    return header + item + header


def build_wav(samples, rate=16_000, declared_size=None, magic=b"RIFF", bit_depth=16, trailer=b""):
    """Returns a WAV file's bytes. `declared_size` overrides the data chunk's size field."""
    byte_order = ">" if magic == b"RIFX" else "<"
    channel_count = samples.shape[1] if samples.ndim == 2 else 1
    integers = np.round(samples.astype(float) * 2 ** (bit_depth - 1)).astype("<i4")
    sample_bytes = integers.reshape(-1, 1).view("u1")[:, : bit_depth // 8]
    data = (sample_bytes[:, ::-1] if byte_order == ">" else sample_bytes).tobytes()
    size = len(data) if declared_size is None else declared_size
    block_size = channel_count * bit_depth // 8
    format_fields = (1, channel_count, rate, rate * block_size, block_size, bit_depth)
    chunks = struct.pack(f"{byte_order}4sIHHIIHH", b"fmt ", 16, *format_fields)
    if magic == b"RF64":
        chunks = struct.pack("<4sIQQQI", b"ds64", 28, size + 72, size, size // block_size, 0) + chunks
        size = 0xFFFFFFFF
    header = struct.pack(f"{byte_order}4sI4s", magic, min(size + 36 + len(trailer), 0xFFFFFFFF), b"WAVE")
    return header + chunks + struct.pack(f"{byte_order}4sI", b"data", size) + data + trailer


def write_sparse_wav(path, seconds, rate):
    """Writes one second of audio followed by zeros, which use no disk space."""
    size = 2 * rate * seconds
    with path.open("wb") as file:
        file.write(build_wav(generate_waveform(1, rate), rate, declared_size=size))
        file.truncate(44 + size)
    return path
