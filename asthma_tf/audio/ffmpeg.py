"""Decodes every format except linear PCM WAV with FFmpeg, and estimates the audio lost to corruption."""

import contextlib
import itertools
import math
import operator
import re
from collections.abc import Generator, Iterator
from typing import Any

import av

from asthma_tf.audio import Chunk, validation
from asthma_tf.audio.wav import APE_TAG, ID3_TAG, ByteRange, get_frame_range
from asthma_tf.errors import UnusableAudio

_CONTAINER_OPTIONS = {
    # FFmpeg would otherwise follow playlists to other files and URLs.
    "format_whitelist": "wav,w64,flac,mp3,aac,mov,ogg,matroska,amr,caf,aiff",
    "protocol_whitelist": "none",
    "max_probe_packets": "1",
    # FFmpeg would otherwise read megabytes to probe parameters that are already in the header.
    "probesize": "32768",
}
# The magic bytes of each format. A second occurrence marks the start of a concatenated file.
_SIGNATURES = (
    rb"fLaC[\x00\x80]\x00\x00\x22",
    rb"OggS\x00\x02\x00{8}",
    rb"\x1a\x45\xdf\xa3.{1,8}\x42[\x82\x86]",  # WebM
    rb"\x00\x00\x00.ftyp",  # M4A and 3GP
    rb"#!AMR(?:-WB)?\n",
    rb"FORM....AIF[FC]",
    rb"caff\x00\x01\x00\x00",
)
_FRAME_SYNC = rb"\xff[\xe0-\xff]"  # MP3 and AAC
# Closer signatures belong to one file: each stream of an Ogg file starts with one.
_MIN_FILE_BYTES = 200
# Tolerates the padding of lossy formats and the timestamp jitter of browsers.
_MAX_LOST_FRACTION, _MAX_LOST_SECONDS = 0.05, 0.15
_CHUNK_SAMPLES = 2**17
_MATROSKA = "matroska,webm"
_ELEMENTARY_STREAMS = ("mp3", "aac")  # consecutive frames, with no container timestamps
_CHUNKED_FORMATS = ("aiff", "caf", "w64")
_MAX_FRAMING_BYTES = 128  # between two Matroska packets
_MAX_PADDING_BYTES = 2**14  # after the last frame


def split_concatenated_files(file: ByteRange) -> list[ByteRange]:
    """Returns a range per file, since FFmpeg stops after the first or fails at the next header."""
    start = file.skip_tag(0)
    header = file.read_at(start, 32)
    for signature in _SIGNATURES:
        if re.match(signature, header, re.DOTALL):
            return _split_at_signature(file, start, signature)
    return _split_at_tags(file, start) if start or re.match(_FRAME_SYNC, header) else [file]


def decode_range(file: ByteRange, start: float, end: float) -> Generator[Chunk, None, float]:
    """Yields the audio from `start` to `end` seconds, and returns the total seconds decoded."""
    with _open_container(file) as (container, stream):
        tracker = PacketLossTracker(file, container, stream)
        elapsed = 0.0
        for samples, rate_hz in _merge_frames(_decode_frames(container, stream, tracker, end)):
            start_frame, end_frame = get_frame_range(start - elapsed, end - elapsed, rate_hz, len(samples))
            yield Chunk(samples[start_frame:end_frame], rate_hz)
            elapsed += len(samples) / rate_hz
        # Loss before a segment also counts, because it would shift the segment.
        tolerance = _MAX_LOST_SECONDS + _MAX_LOST_FRACTION * min(elapsed, end - start)
        if tracker.estimate_lost_seconds(is_at_eof=elapsed < end) > tolerance:
            raise UnusableAudio("unreadable")
        return elapsed


def validate_duration(file: ByteRange) -> None:
    """Rejects a file over MAX_SECONDS by its packet durations, since a header's can be a poor estimate."""
    with _open_container(file) as (container, stream):
        if (container.duration or math.inf) <= validation.MAX_SECONDS * av.time_base:
            return
        # One second of tolerance for codec padding. Decoding counts the samples exactly.
        remaining_ticks = (validation.MAX_SECONDS + 1) / float(stream.time_base)
        max_packet_ticks = 2 / float(stream.time_base)  # a pause can be stored as one long packet
        for packet in container.demux(stream):
            remaining_ticks -= min(packet.duration or 0, max_packet_ticks)
            if remaining_ticks < 0:
                raise UnusableAudio("too_long")


def get_lossy_encoding(file: ByteRange) -> tuple[str, int] | None:
    """Returns the codec name and bits per second, or None for a lossless codec."""
    with _open_container(file) as (container, stream):
        decoder = stream.codec_context
        bit_rate = decoder.bit_rate or container.bit_rate or 0
        return (decoder.codec.canonical_name, bit_rate) if decoder.codec.lossy else None


def _split_at_signature(file: ByteRange, first_offset: int, signature: bytes) -> list[ByteRange]:
    offsets = [first_offset]
    for offset in file.find_all(signature, first_offset + 1):
        if offset >= offsets[-1] + _MIN_FILE_BYTES:
            offsets.append(offset)
    return [file.get_range(start, end) for start, end in itertools.pairwise([*offsets, file.size])]


def _split_at_tags(file: ByteRange, start: int) -> list[ByteRange]:
    """Returns the ranges between ID3 or APE tags, whose images could otherwise be decoded as audio."""
    parts = []
    for offset in sorted([*file.find_all(ID3_TAG, start), *file.find_all(APE_TAG, start)]):
        if offset >= start:
            parts.append(file.get_range(start, offset))
            start = file.skip_tag(offset)
    parts.append(file.get_range(start, file.size))
    return [part for part in parts if part.size >= _MIN_FILE_BYTES] or [file]


@contextlib.contextmanager
def _open_container(file: ByteRange) -> Iterator[tuple[Any, Any]]:
    file.seek(0)
    with av.open(file, "r", container_options=_CONTAINER_OPTIONS, buffer_size=2**18) as container:
        if not container.streams.audio or container.streams.audio[0].codec_context is None:
            raise UnusableAudio("unreadable")
        yield container, container.streams.audio[0]


def _decode_frames(container: Any, stream: Any, tracker: PacketLossTracker, end: float) -> Iterator[Any]:
    decoder = stream.codec_context
    decode_packet: Any = av.Packet.decode
    if decoder.name == "flac":
        # Without the CRC check, a corrupt frame decodes to noise.
        decoder.options = {"err_detect": "crccheck+explode"}
    elif decoder.name == "opus":
        # FFmpeg's own decoder turns some valid streams into noise. libopus is the reference implementation.
        libopus = av.CodecContext.create("libopus", "r")
        libopus.extradata, libopus.options = decoder.extradata, {"request_sample_fmt": "flt"}
        decode_packet = libopus.decode
    for packet in container.demux():
        tracker.record_packet(packet)
        if packet.stream is not stream:
            continue
        try:
            frames = decode_packet(packet)
        except av.FFmpegError:
            frames = None
        tracker.record_frames(packet, frames)
        yield from frames or []
        if tracker.decoded_seconds > end:
            return


def _merge_frames(frames: Iterator[Any]) -> Iterator[Chunk]:
    """Merges consecutive frames of one format into large chunks, to amortise NumPy's call overhead."""
    get_format = operator.attrgetter("sample_rate", "layout.name", "format.name")
    for _, group in itertools.groupby(frames, get_format):
        fifo = av.AudioFifo()
        for frame in group:
            frame.pts = None  # AudioFifo would otherwise require contiguous timestamps
            fifo.write(frame)
            if fifo.samples >= _CHUNK_SAMPLES:
                yield _convert_frame(fifo.read())
        if fifo.samples:
            yield _convert_frame(fifo.read())


def _convert_frame(frame: Any) -> Chunk:
    array = frame.to_ndarray()
    return Chunk(array.T if frame.format.is_planar else array.reshape(frame.samples, -1), frame.sample_rate)


class PacketLossTracker:
    """Estimates lost audio from every packet of a container and the frames of each audio packet."""

    def __init__(self, file: ByteRange, container: Any, stream: Any) -> None:
        self._file, self._container, self._stream = file, container, stream
        self._format = container.format.name
        self.decoded_seconds = self._end_time = 0.0
        self._packet_count = self._invalid_packet_count = self._valid_bytes = self._start_offset = 0
        self._last_valid_packet: Any = None
        self._start_time: float | None = None
        self._end_offset: int | None = None
        self._ogg_page: int | None = None
        # Timestamps also jump where a recording was paused. A jump is a loss only if bytes were skipped too.
        self._has_skipped_bytes = self._format == "flac"

    def record_packet(self, packet: Any) -> None:
        if packet.pos is None:
            return
        if self._end_offset is None:
            self._start_offset = packet.pos
        gap = 0 if self._end_offset is None else packet.pos - self._end_offset
        if self._format == "ogg":
            page = int.from_bytes(self._file.read_at(packet.pos + 18, 4), "little")
            self._has_skipped_bytes |= self._ogg_page is not None and page > self._ogg_page + 1
            self._ogg_page = page
        elif self._format == _MATROSKA:
            self._has_skipped_bytes |= gap > _MAX_FRAMING_BYTES
        # Matroska packets in the same block have the same offset.
        self._end_offset = packet.pos - min(gap, 0) + packet.size

    def record_frames(self, packet: Any, frames: list[Any] | None) -> None:
        """Records the decoder's output for `packet`. `frames` is None if decoding failed."""
        for frame in frames or []:
            duration = frame.samples / frame.sample_rate
            self.decoded_seconds += duration
            time = self._end_time if frame.time is None else frame.time
            self._start_time = time if self._start_time is None else self._start_time
            self._end_time = time + duration
        if not packet.size:
            return
        self._packet_count += 1
        self._invalid_packet_count += frames is None
        # The MP3 decoder skips zero bytes before a frame, whose first byte is 0xFF.
        follows_gap = self._format in _ELEMENTARY_STREAMS and memoryview(packet)[0] != 0xFF
        if frames is not None and not follows_gap:
            self._valid_bytes += packet.size
            self._last_valid_packet = packet

    def estimate_lost_seconds(self, is_at_eof: bool) -> float:
        if not self._valid_bytes:
            return math.inf if self._packet_count else 0.0
        if self._format in _ELEMENTARY_STREAMS:
            losses = [self._count_gap_bytes(is_at_eof) * self.decoded_seconds / self._valid_bytes]
        else:
            valid_packet_count = self._packet_count - self._invalid_packet_count
            losses = [self._invalid_packet_count * self.decoded_seconds / valid_packet_count]
        timestamp_span = self._end_time - (self._start_time or 0.0)
        if self._has_skipped_bytes:
            losses.append(timestamp_span - self.decoded_seconds)
        if is_at_eof:
            actual_seconds = self.decoded_seconds if self._format in ("flac", "mp3") else timestamp_span
            losses.append(self._get_declared_seconds() - actual_seconds)
            losses.append(self._count_undeclared_bytes() * self.decoded_seconds / self._valid_bytes)
        return max(losses)

    def _count_gap_bytes(self, is_at_eof: bool) -> int:
        """Returns how far the last valid packet lies beyond its offset in a file without gaps."""
        packet = bytes(self._last_valid_packet)
        expected_offset = self._start_offset + self._valid_bytes - len(packet)
        actual_offset = next(self._file.find_all(re.escape(packet[:32]), expected_offset), expected_offset)
        gap_bytes = actual_offset - expected_offset
        if self._format == "mp3" and is_at_eof and not self._read_mp3_frame_count():
            gap_bytes += max(self._file.size - actual_offset - _MAX_PADDING_BYTES, 0)
        return gap_bytes

    def _get_declared_seconds(self) -> float:
        """Returns the header's duration, or 0 if that may be an estimate, a placeholder or a video's."""
        container, stream = self._container, self._stream
        seconds = float((stream.duration or 0) * stream.time_base)
        has_missing_packets = self._format.startswith("mov") and self._packet_count < stream.frames
        if self._format == "flac" or has_missing_packets:
            return seconds
        if self._format == "mp3":
            # FFmpeg's duration excludes the padding, but is an estimate if bytes were appended to the file.
            return min(seconds, self._read_mp3_frame_count() * self.decoded_seconds / self._packet_count)
        if self._format == _MATROSKA and len(container.streams) == 1:
            return float(((container.duration or 0) - (container.start_time or 0)) / av.time_base)
        return 0.0

    def _read_mp3_frame_count(self) -> int:
        """Returns the frame count in the Xing or Info header, or 0 if there is none."""
        header = re.search(rb"(?:Xing|Info)\0\0\0[\x01-\x0f](....)", self._file.read_at(0, 64), re.DOTALL)
        return int.from_bytes(header[1], "big") if header else 0

    def _count_undeclared_bytes(self) -> int:
        """Returns the bytes after the last packet, unless they are another chunk rather than more audio."""
        if self._format not in _CHUNKED_FORMATS or self._end_offset is None:
            return 0
        is_chunk_or_eof = re.match(rb"\0*([ -~]{4}|\Z)", self._file.read_at(self._end_offset, 12))
        return 0 if is_chunk_or_eof else self._file.size - self._end_offset
