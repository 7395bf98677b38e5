"""All of a WAV file's audio is decoded, even if its header is wrong."""

import struct
import wave

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import encode_audio, generate_waveform
from support.audio_formats import (
    ID3V1_TAG,
    LIST_CHUNK,
    WAVEFORM,
    assert_decoded_samples,
    build_ape_tag,
    build_id3v2_tag,
    build_wav,
    load_recording,
    write_file,
)

from asthma_tf.audio.decoding import load_array

ID3V2_TAG = build_id3v2_tag()
ID3_CHUNK = b"id3 " + struct.pack("<I", len(ID3V2_TAG)) + ID3V2_TAG
TRAILERS = [
    b"",
    LIST_CHUNK,
    LIST_CHUNK + ID3_CHUNK,
    ID3V1_TAG,
    ID3V2_TAG,
    build_ape_tag() + ID3V1_TAG,
    LIST_CHUNK[:-5],
]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Module-scoped, because Hypothesis rejects the function-scoped `tmp_path`."""
    return tmp_path_factory.mktemp("wav")


@given(
    st.integers(0, 64_000) | st.integers(63_980, 64_000) | st.sampled_from([0x7FFFFFFF, 0xFFFFFFFF]),
    st.sampled_from(TRAILERS),
    st.sampled_from([b"RIFF", b"RF64"]),
)
def test_all_samples_are_decoded_for_any_declared_size(directory, size, trailer, magic):
    content = build_wav(WAVEFORM, declared_size=size // 2 * 2, trailer=trailer, magic=magic)
    assert_decoded_samples(directory, content, WAVEFORM)


@pytest.mark.parametrize("size", [0, 0x7FFFFFFF, 0xFFFFFFFF])
def test_placeholder_sizes_of_streaming_recorders_are_accepted(tmp_path, size):
    original_path = encode_audio(tmp_path / "original.wav", generate_waveform())
    content = bytearray(original_path.read_bytes())
    for offset in (4, content.index(b"data") + 4):
        struct.pack_into("<I", content, offset, size)
    assert load_recording(write_file(tmp_path, content)).audio_id == load_recording(original_path).audio_id


@pytest.mark.parametrize("codec", ["pcm_mulaw", "adpcm_ima_wav"])
def test_compressed_wav_with_too_small_declared_size_is_fully_decoded(tmp_path, codec):
    original_path = encode_audio(tmp_path / "original.wav", WAVEFORM, codec=codec)
    content = bytearray(original_path.read_bytes())
    struct.pack_into("<I", content, content.index(b"data") + 4, 8192)
    assert load_recording(write_file(tmp_path, content)).audio_id == load_recording(original_path).audio_id


@pytest.mark.parametrize("trailer", [*TRAILERS, bytes(468), b"abcd\x03\0\0\0xyz"], ids=len)
def test_trailer_is_not_decoded_as_audio(tmp_path, trailer):
    for size in (None, 0) if trailer in TRAILERS else (None,):
        assert_decoded_samples(tmp_path, build_wav(WAVEFORM, declared_size=size, trailer=trailer), WAVEFORM)


def test_non_utf8_tag_is_ignored(tmp_path):
    original_path = encode_audio(tmp_path / "original.wav", generate_waveform())
    content = original_path.read_bytes()
    assert b"Lavf" in content
    tagged_path = write_file(tmp_path, content.replace(b"Lavf", b"Zo\xeb\xff"))
    assert load_recording(tagged_path).audio_id == load_recording(original_path).audio_id


def test_graph_decoder_accepts_common_headers(tmp_path):
    for size, trailer in [(None, b""), (None, LIST_CHUNK + ID3_CHUNK), (0, b""), (0xFFFFFFFF, b"")]:
        content = build_wav(np.stack([WAVEFORM] * 2, 1), declared_size=size, trailer=trailer)
        is_readable_in_graph = assert_decoded_samples(tmp_path, content, WAVEFORM)
        assert is_readable_in_graph


@given(st.lists(st.integers(1, 31_999), min_size=1, max_size=4, unique=True), st.randoms())
def test_concatenated_files_are_fully_decoded(directory, split_indices, rng):
    content = b""
    for part in np.split(WAVEFORM, sorted(split_indices)):
        content += build_wav(
            np.stack([part] * rng.choice([1, 2]), 1),
            declared_size=rng.choice([None, 0, 0xFFFFFFFF]),
            bit_depth=rng.choice([16, 32]),
            trailer=rng.choice([b"", LIST_CHUNK]),
        )
    is_readable_in_graph = assert_decoded_samples(directory, content, WAVEFORM)
    assert not is_readable_in_graph


def test_concatenated_files_with_different_rates_are_resampled(tmp_path):
    path = write_file(tmp_path, build_wav(generate_waveform(1, 8000), 8000) + build_wav(WAVEFORM))
    expected = np.concatenate([load_array(generate_waveform(1, 8000), 8000).samples, WAVEFORM])
    np.testing.assert_array_equal(load_recording(path).samples, expected)
    assert load_recording(path).seconds == 3


@pytest.mark.parametrize("bit_depth", [16, 24, 32])
def test_big_endian_file_is_decoded(tmp_path, bit_depth):
    content = build_wav(WAVEFORM, magic=b"RIFX", bit_depth=bit_depth)
    is_readable_in_graph = assert_decoded_samples(tmp_path, content, WAVEFORM)
    assert not is_readable_in_graph


@pytest.mark.parametrize("channel_count", [3, 9, 24])
def test_any_channel_count_is_decoded(tmp_path, channel_count):
    with wave.open(str(tmp_path / "multichannel.wav"), "wb") as file:
        file.setparams((channel_count, 2, 16_000, 0, "NONE", ""))
        file.writeframes(np.repeat((generate_waveform() * 32768).astype("<i2"), channel_count).tobytes())
    expected = load_recording(encode_audio(tmp_path / "mono.wav", generate_waveform()))
    assert load_recording(tmp_path / "multichannel.wav").audio_id == expected.audio_id
