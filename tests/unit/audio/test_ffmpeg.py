"""A file that FFmpeg decodes is either fully decoded or rejected."""

import fractions
import struct
from typing import NamedTuple

import av
import numpy as np
import pytest
from support import encode_audio, generate_waveform
from support.audio_formats import (
    ID3V1_TAG,
    LIST_CHUNK,
    WAVEFORM,
    assert_decoded_samples,
    build_ape_tag,
    build_id3v2_tag,
    build_wav,
    decode_in_graph,
    get_rejection_reason,
    load_recording,
    write_file,
)

from asthma_tf.audio import Clip, decoding, validation
from asthma_tf.errors import UnusableAudio

FORMATS = [
    ("mp3", "libmp3lame"),
    ("adts", "aac"),
    ("ipod", "aac"),
    ("ogg", "libopus"),
    ("webm", "libopus"),
    ("flac", "flac"),
]
LOSSY_FORMATS = [
    ("mp3", "libmp3lame", 44_100),
    ("ipod", "aac", 44_100),
    ("adts", "aac", 48_000),
    ("3gp", "aac", 16_000),
    ("ogg", "libopus", 48_000),
    ("webm", "libopus", 48_000),
]


class EncodedFile(NamedTuple):
    container: str
    content: bytes


@pytest.fixture(scope="module", params=FORMATS, ids=lambda audio_format: audio_format[0])
def encoded_file(request, tmp_path_factory):
    """Six seconds of audio. The M4A file has its index first, so that it still opens when truncated."""
    container, codec = request.param
    path = tmp_path_factory.mktemp("encoded") / container
    options = {"movflags": "faststart"} if container == "ipod" else {}
    with av.open(str(path), "w", format=container, options=options) as output:
        output.mux(encode_packets(output, codec, 6))
    return EncodedFile(container, path.read_bytes())


def encode_packets(output, codec, seconds):
    stream = output.add_stream(codec, rate=16_000, layout="mono", bit_rate=32_000)
    frame = av.AudioFrame.from_ndarray(generate_waveform(seconds)[None], "flt", "mono")
    frame.sample_rate, frame.pts, frame.time_base = 16_000, 0, fractions.Fraction(1, 16_000)
    return stream.encode(frame) + stream.encode(None)


@pytest.mark.parametrize(("container", "codec", "rate"), LOSSY_FORMATS)
def test_lossy_formats_preserve_duration_level_and_pitch(tmp_path, container, codec, rate):
    waveform = generate_waveform(2, rate)
    path = encode_audio(tmp_path / "misnamed.wav", waveform, rate, container, codec, bit_rate=64_000)
    actual = load_recording(path)
    expected = load_recording(encode_audio(tmp_path / "original.wav", waveform, rate))
    assert actual.seconds == pytest.approx(2, abs=0.15)
    assert actual.level_db == pytest.approx(expected.level_db, abs=2)
    peak_hz = np.abs(np.fft.rfft(actual.samples, 16_000)).argmax()
    assert peak_hz == pytest.approx(440, abs=3)


def test_raw_amr_and_3gp_decode_identically(tmp_path):
    """PyAV has no AMR encoder, but any bits form a valid 20 ms frame."""
    rng = np.random.default_rng(0)
    raw_path, muxed_path = tmp_path / "raw", tmp_path / "muxed"
    raw_path.write_bytes(b"#!AMR\n" + b"".join(b"\x3c" + rng.bytes(31) for _ in range(50)))
    with av.open(str(raw_path)) as source, av.open(str(muxed_path), "w", format="3gp") as output:
        stream = output.add_stream_from_template(source.streams.audio[0], opaque=True)
        for packet in source.demux():
            packet.stream = stream
            output.mux([packet] if packet.size else [])
    recording = load_recording(raw_path)
    assert recording.seconds == 1
    assert recording.sample_rate == 8000
    assert recording.audio_id == load_recording(muxed_path).audio_id


def test_aiff_with_too_small_declared_size_is_rejected(tmp_path):
    path = encode_audio(tmp_path / "original", WAVEFORM, container="aiff", codec="pcm_s16be")
    content = bytearray(path.read_bytes())
    assert_decoded_samples(tmp_path, bytes(content), WAVEFORM)
    struct.pack_into(">I", content, content.index(b"SSND") + 4, 20_008)
    assert get_rejection_reason(write_file(tmp_path, content)) == "unreadable"


def test_concatenated_files_are_fully_decoded(tmp_path, encoded_file):
    container, content = encoded_file
    separator = build_id3v2_tag() if container in ("mp3", "adts") else b""
    expected = np.tile(load_recording(write_file(tmp_path, content)).samples, 2)
    actual = load_recording(write_file(tmp_path, content + separator + content)).samples
    assert len(actual) == len(expected)
    # The resampling filter spans the boundary, which changes a few samples.
    assert np.sum(np.abs(actual - expected) > 1e-6) < 100


@pytest.mark.parametrize("trailer", [ID3V1_TAG, build_id3v2_tag(), build_ape_tag(), bytes(30_000)], ids=len)
def test_trailing_tag_or_padding_is_ignored(tmp_path, encoded_file, trailer):
    path = write_file(tmp_path, encoded_file.content + trailer)
    assert load_recording(path).seconds == pytest.approx(6, abs=0.15)


def test_single_corrupt_packet_is_tolerated(tmp_path, encoded_file):
    container, content = encoded_file
    if container == "ogg":
        pytest.skip("Ogg drops a whole page, which holds one second")
    with av.open(str(write_file(tmp_path, content))) as file:
        packet = bytes(list(file.demux())[40])
    overwritten = content.replace(packet, packet[:7] + b"\xfe" * (len(packet) - 7))
    for corrupt_content in (overwritten, content[:-100]):
        assert load_recording(write_file(tmp_path, corrupt_content)).seconds == pytest.approx(6, abs=0.25)


@pytest.mark.parametrize("corruption", ["zeros", "noise", "truncation"])
def test_file_with_lost_audio_is_unreadable(tmp_path, encoded_file, corruption):
    container, content = encoded_file
    if corruption == "truncation" and container in ("adts", "ogg"):
        pytest.skip("ADTS and Ogg declare no duration, so truncation is undetectable")
    byte_count = len(content) // 3
    replacement = bytes(byte_count) if corruption == "zeros" else np.random.default_rng(0).bytes(byte_count)
    suffix = b"" if corruption == "truncation" else replacement + content[2 * byte_count :]
    assert get_rejection_reason(write_file(tmp_path, content[:byte_count] + suffix)) == "unreadable"


@pytest.mark.parametrize(("container", "codec"), [("ipod", "aac"), ("webm", "libopus"), ("ogg", "libopus")])
def test_timestamp_gap_is_not_counted_as_loss(tmp_path, container, codec):
    with av.open(str(tmp_path / "paused"), "w", format=container) as output:
        packets = encode_packets(output, codec, 4)
        for packet in packets[len(packets) // 2 :]:
            packet.pts = packet.dts = packet.pts + int(5 / packet.time_base)
        output.mux(packets)
    assert load_recording(tmp_path / "paused").seconds == pytest.approx(4, abs=0.15)


@pytest.mark.parametrize(("container", "codec"), [("mp3", "libmp3lame"), ("adts", "aac"), ("ogg", "flac")])
@pytest.mark.parametrize("second_layout", [(48_000, 1), (44_100, 2)], ids=["rate", "channels"])
def test_rate_or_channel_count_can_change_within_file(tmp_path, container, codec, second_layout):
    content = b""
    for rate, channel_count in [(44_100, 1), second_layout]:
        waveform = generate_waveform(1, rate)
        part = encode_audio(tmp_path / "part", waveform, rate, container, codec, channel_count).read_bytes()
        content += part[part.index(b"\xff") :] if container == "mp3" else part
    samples = load_recording(write_file(tmp_path, content)).samples
    assert len(samples) == pytest.approx(32_000, abs=2400)
    for half in (samples[:16_000], samples[-16_000:]):
        assert np.abs(np.fft.rfft(half)).argmax() == pytest.approx(440, abs=3)


def test_corrupt_header_gives_finite_samples_or_status(tmp_path, encoded_file):
    rng = np.random.default_rng(0)
    for content in (encoded_file.content[:6000], build_wav(WAVEFORM[:6000], trailer=LIST_CHUNK)):
        for _ in range(15):
            corrupt_bytes = np.frombuffer(content, np.uint8).copy()
            corrupt_bytes[rng.integers(0, 80, 2)] = rng.integers(0, 256, 2)
            decode_in_graph(corrupt_bytes.tobytes())
            try:
                assert np.isfinite(load_recording(write_file(tmp_path, corrupt_bytes)).samples).all()
            except UnusableAudio as error:
                assert error.reason in validation.STATUSES


@pytest.mark.parametrize(("container", "codec"), FORMATS)
def test_loud_click_is_silent_in_any_codec(tmp_path, container, codec):
    click = np.zeros(32_000, np.float32)
    click[15_000] = 0.8
    assert get_rejection_reason(encode_audio(tmp_path / "click", click, 16_000, container, codec)) == "silent"


def test_opus_that_ffmpegs_own_decoder_corrupts_is_decoded(real_data):
    samples = decoding.load_file(Clip(str(real_data / "faults/valid_opus.ogg"))).samples
    assert np.abs(samples).max() == pytest.approx(0.5, abs=0.02)
