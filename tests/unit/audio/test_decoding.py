"""Lossless formats, downmixing, rejection reasons, duration limits and segments."""

import io
import wave

import numpy as np
import pytest
from support import encode_audio, generate_waveform
from support.audio_formats import (
    assert_decoded_samples,
    build_wav,
    decode_in_graph,
    get_rejection_reason,
    load_recording,
    write_file,
    write_sparse_wav,
)

from asthma_tf.audio import decoding, validation

LOSSLESS_FORMATS = [
    *(("wav", codec, 1) for codec in ["pcm_u8", "pcm_s24le", "pcm_s32le", "pcm_f32le", "pcm_f64le"]),
    ("wav", "pcm_s16le", 2),
    ("wav", "pcm_s24le", 6),
    ("flac", "flac", 2),
    ("caf", "pcm_s16be", 1),
    ("ipod", "alac", 1),
]


@pytest.mark.parametrize(("container", "codec", "channel_count"), LOSSLESS_FORMATS)
def test_lossless_formats_decode_identically(tmp_path, container, codec, channel_count):
    waveform = generate_waveform(1, 44_100)
    expected = load_recording(encode_audio(tmp_path / "original.wav", waveform, 44_100))
    path = encode_audio(tmp_path / "misnamed.mp3", waveform, 44_100, container, codec, channel_count)
    actual = load_recording(path)
    assert actual.audio_id == expected.audio_id
    np.testing.assert_array_equal(actual.samples, expected.samples)


@pytest.mark.parametrize("gains", [(1, -1), (1, -0.5), (0.25, -1), (1, -1, 1, -1), (0, 1, -1), (1, 1, -1)])
def test_inverted_channels_do_not_cancel(tmp_path, gains):
    samples = generate_waveform()[:, None] * np.float32(gains)
    expected = np.abs(gains).mean() * generate_waveform()
    path = write_file(tmp_path, build_wav(samples))
    np.testing.assert_allclose(load_recording(path).samples, expected, atol=1e-7)
    np.testing.assert_allclose(decoding.load_array(samples, 16_000).samples, expected, atol=1e-7)
    _, _, is_readable_in_graph = decode_in_graph(path.read_bytes())
    assert not is_readable_in_graph


def test_uncorrelated_channels_with_opposite_dc_offsets_are_averaged(tmp_path):
    samples = np.random.default_rng(0).integers(-99, 99, (16_000, 2)) / 32768 + [0.25, -0.25]
    is_readable_in_graph = assert_decoded_samples(tmp_path, build_wav(samples), samples.mean(axis=1))
    assert is_readable_in_graph


def test_invalid_content_is_rejected_with_reason(tmp_path):
    header_only = io.BytesIO()
    with wave.open(header_only, "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
    flac_path = encode_audio(tmp_path / "original.flac", generate_waveform(3), container="flac", codec="flac")
    corrupt_flac = bytearray(flac_path.read_bytes())
    corrupt_flac[20_000:28_000] = np.random.default_rng(0).bytes(8000)
    encode_audio(tmp_path / "valid.wav", generate_waveform())
    for expected, content in [
        ("empty", b""),
        ("empty", header_only.getvalue()),
        ("unreadable", b"not audio\n" * 500),
        ("unreadable", np.random.default_rng(0).bytes(50_000)),
        ("unreadable", bytes(corrupt_flac)),
        ("unreadable", b"ffconcat version 1.0\nfile valid.wav\n"),
        ("unreadable", b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nvalid.wav\n#EXT-X-ENDLIST\n"),
    ]:
        (tmp_path / "invalid.wav").write_bytes(content)
        assert get_rejection_reason(tmp_path / "invalid.wav") == expected, content[:30]


@pytest.mark.parametrize(
    ("expected", "samples"),
    [
        ("silent", np.zeros(16_000)),
        ("silent", np.full(16_000, 0.2)),
        ("too_short", generate_waveform(0.29)),
        ("non_finite", np.append(generate_waveform(), np.nan)),
        ("non_finite", np.append(generate_waveform(), -np.inf)),
        ("out_of_range", generate_waveform() * 32768),
    ],
)
def test_invalid_samples_are_rejected_with_reason(tmp_path, expected, samples):
    path = encode_audio(tmp_path / "invalid.wav", samples.astype(np.float32), codec="pcm_f32le")
    assert get_rejection_reason(path) == expected


def test_rate_below_minimum_is_rejected(tmp_path):
    path = encode_audio(tmp_path / "invalid.wav", generate_waveform(1, 2000), 2000)
    assert get_rejection_reason(path) == "bad_rate"


def test_nonexistent_path_and_directory_are_missing(tmp_path):
    assert get_rejection_reason(tmp_path / "nonexistent.wav") == "missing"
    assert get_rejection_reason(tmp_path) == "missing"


@pytest.mark.parametrize("rate", [4000, 11_025, 16_000, 192_000])
def test_minimum_duration_is_accepted(tmp_path, rate):
    path = encode_audio(tmp_path / "short.wav", generate_waveform(0.3, rate), rate)
    assert len(load_recording(path).samples) == pytest.approx(4800, abs=1)


def test_too_long_file_is_rejected_without_decoding(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding.channels, "downmix_to_mono", lambda *_: pytest.fail("the file was decoded"))
    path = write_sparse_wav(tmp_path / "long.wav", 10 * validation.MAX_SECONDS, 16_000)
    assert get_rejection_reason(path) == "too_long"


def test_segment_of_too_long_file_is_decoded(tmp_path):
    path = write_sparse_wav(tmp_path / "long.wav", 10 * validation.MAX_SECONDS, 16_000)
    np.testing.assert_array_equal(load_recording(path, 0.5, 1).samples, generate_waveform()[8000:])
    assert get_rejection_reason(path, 17_000, 17_001) == "silent"


@pytest.mark.parametrize(("container", "codec"), [("wav", "pcm_s16le"), ("flac", "flac"), ("ipod", "aac")])
def test_segment_equals_slice_of_file(tmp_path, container, codec):
    path = encode_audio(tmp_path / "file", generate_waveform(10), 16_000, container, codec)
    path.write_bytes(2 * path.read_bytes())
    samples = load_recording(path).samples
    for start, end in [(0, 1), (None, 2.5), (7.9, 8.4), (9, 12), (15.25, None), (19, 20.08)]:
        expected = samples[round(16_000 * (start or 0)) : end and round(16_000 * end)]
        np.testing.assert_array_equal(load_recording(path, start, end).samples, expected)
    for start, end in [(-1, 2), (3, 3), (4, 2), (21, None), (21, 22), (19, 22), (np.nan, 2)]:
        assert get_rejection_reason(path, start, end) == "bad_segment"
    assert get_rejection_reason(path, 1, 1.1) == "too_short"
