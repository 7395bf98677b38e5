"""Locates all audio in a WAV file, even if its header is wrong, and decodes linear PCM.

An interrupted recorder declares too small a size, a streaming recorder declares 0 or a huge size, and an app
that uploads in chunks concatenates whole files. FFmpeg uses only the first header.
"""

import io
import re
import struct
from collections.abc import Generator, Iterator
from typing import Any, BinaryIO, Literal, NamedTuple

import numpy as np

from asthma_tf.audio import Chunk
from asthma_tf.errors import UnusableAudio

PCM, FLOAT, EXTENSIBLE = 1, 3, 0xFFFE
ID3_TAG = rb"ID3[\x02-\x04]\x00.[\x00-\x7f]{4}"
APE_TAG = rb"APETAGEX"
CHUNK_NAME = rb"[A-Za-z_][A-Za-z0-9_ ]{3}"
# The prefixes of metadata that can follow the audio, and how many trailing bytes are searched for them.
TAG_NAMES = (
    *(b"LIST", b"id3 ", b"ID3 ", b"cue ", b"bext", b"iXML", b"axml", b"smpl", b"inst", b"acid", b"cart"),
    *(b"fact", b"PEAK", b"DISP", b"JUNK", b"junk", b"PAD ", b"FLLR", b"_PMX", b"guan"),
    *(b"ID3\x02", b"ID3\x03", b"ID3\x04", APE_TAG),
)
TAG_SEARCH_BYTES = 2**20
_FILE_HEADER = rb"(?:RIFF|RIFX|RF64|BW64)....WAVE"
_MAX_CHUNKS = 1024
_MAX_PADDING_BYTES = 4096  # a disk sector
_READ_BUFFER_BYTES = 2**21
_SEARCH_BUFFER_BYTES, _MAX_MATCH_BYTES = 2**20, 64

type ByteOrder = Literal["little", "big"]


class ByteRange(io.RawIOBase):
    """A file object for `header` followed by the bytes of `file` from `start` to `end`.

    It has no file name, so FFmpeg detects the format from the content alone.
    """

    def __init__(self, file: BinaryIO, start: int, end: int, header: bytes = b"") -> None:
        self._file, self._start, self._header = file, start, header
        self.size = len(header) + end - start
        self._position = 0

    def get_range(self, start: int, end: int, header: bytes = b"") -> ByteRange:
        return ByteRange(self._file, self._start + start, self._start + end, header)

    def read_at(self, offset: int, count: int) -> bytes:
        """Returns `count` bytes from `offset`, or fewer at the end of the range."""
        count = min(count, self.size - offset)
        if count <= 0 or offset < 0:
            return b""
        header_bytes = self._header[offset : offset + count]
        self._file.seek(self._start + max(offset - len(self._header), 0))
        return header_bytes + self._file.read(count - len(header_bytes))

    def find_all(self, pattern: bytes, start: int) -> Iterator[int]:
        regex = re.compile(pattern, re.DOTALL)
        for offset in range(start, self.size, _SEARCH_BUFFER_BYTES):
            for match in regex.finditer(self.read_at(offset, _SEARCH_BUFFER_BYTES + _MAX_MATCH_BYTES)):
                if match.start() < _SEARCH_BUFFER_BYTES:
                    yield offset + match.start()

    def skip_tag(self, offset: int) -> int:
        """Returns the end of the ID3 or APE tag at `offset`, or `offset` if there is none."""
        header = self.read_at(offset, 16)
        if re.match(ID3_TAG, header, re.DOTALL):
            size = header[6] << 21 | header[7] << 14 | header[8] << 7 | header[9]
            has_footer = header[5] & 0x10
            return offset + size + (20 if has_footer else 10)
        if header.startswith(APE_TAG):
            return offset + 32 + int.from_bytes(header[12:], "little")
        return self.size if header.startswith(b"TAG") and offset + 128 == self.size else offset

    def read(self, size: int = -1) -> bytes:
        content = self.read_at(self._position, self.size if size < 0 else size)
        self._position += len(content)
        return content

    def seek(self, offset: int, whence: Any = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self.size}[whence]
        self._position = origin + offset
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


class WavFormat(NamedTuple):
    encoding: int
    channel_count: int
    rate_hz: int
    block_bytes: int
    bit_depth: int
    byte_order: ByteOrder
    raw_chunk: bytes

    @property
    def frame_bytes(self) -> int:
        return self.channel_count * self.bit_depth // 8

    @property
    def is_linear_pcm(self) -> bool:
        bit_depths = {PCM: (8, 16, 24, 32), FLOAT: (32, 64)}.get(self.encoding, ())
        # Recorders often write a wrong block size, but above 16 bits a mismatch can mean padded samples.
        return self.bit_depth in bit_depths and (self.bit_depth <= 16 or self.block_bytes == self.frame_bytes)


class WavData(NamedTuple):
    format: WavFormat
    content: ByteRange  # the body of one data chunk

    @property
    def frame_count(self) -> int:
        return self.content.size // self.format.frame_bytes


def has_header_at(file: ByteRange, offset: int) -> bool:
    return re.match(_FILE_HEADER, file.read_at(offset, 12), re.DOTALL) is not None


def find_data_chunks(file: ByteRange) -> list[WavData]:
    """Returns the non-empty data chunks. Raises UnusableAudio if the file has no data chunk at all."""
    chunks: list[WavData] = []
    byte_order: ByteOrder = "little"
    wav_format, rf64_size, offset = None, None, 0
    while offset + 8 <= file.size:
        name, size = _read_chunk_header(file, offset, byte_order)
        body_offset = offset + 8
        if has_header_at(file, offset):
            byte_order = "big" if name == b"RIFX" else "little"
            wav_format, rf64_size = None, None
            offset += 12
        elif name == b"data":
            end, offset = _find_data_end(file, body_offset, rf64_size or size, byte_order)
            # Some writers put the format chunk after the data. At EOF, _parse_format raises UnusableAudio.
            if wav_format is None:
                wav_format = _parse_format(file, next(file.find_all(b"fmt ", end), file.size), byte_order)
            chunks.append(WavData(wav_format, file.get_range(body_offset, end)))
        elif body_offset + size > file.size or name == bytes(4):
            raise UnusableAudio("unreadable")
        else:
            if name == b"fmt ":
                wav_format = _parse_format(file, offset, byte_order)
            elif name == b"ds64":
                rf64_size = int.from_bytes(file.read_at(body_offset + 8, 8), byte_order)
            offset = body_offset + size + size % 2
    if not chunks:
        raise UnusableAudio("unreadable")
    return [data for data in chunks if data.content.size]


def decode_range(data: WavData, start: float, end: float) -> Generator[Chunk, None, float]:
    """Yields the linear PCM from `start` to `end` seconds, and returns the duration of `data`."""
    frame_bytes, rate_hz = data.format.frame_bytes, data.format.rate_hz
    start_frame, end_frame = get_frame_range(start, end, rate_hz, data.frame_count)
    frames_per_read = _READ_BUFFER_BYTES // frame_bytes
    for frame in range(start_frame, end_frame, frames_per_read):
        count = min(frames_per_read, end_frame - frame)
        samples = _decode_pcm(data.content.read_at(frame * frame_bytes, count * frame_bytes), data.format)
        yield Chunk(samples.reshape(count, data.format.channel_count), rate_hz)
    return data.frame_count / rate_hz


def get_frame_range(start: float, end: float, rate_hz: int, frame_count: int) -> list[int]:
    """Converts `start` and `end` from seconds to frame indices, clamped to [0, frame_count]."""
    return [round(min(max(seconds * rate_hz, 0), frame_count)) for seconds in (start, end)]


def rebuild_wav_file(data: WavData) -> ByteRange:
    """Returns `data` with a correct header, for FFmpeg to decode."""
    if data.format.byte_order == "big":
        raise UnusableAudio("unreadable")  # FFmpeg would decode it as little-endian
    size = min(data.content.size, 0xFFFFFFFF)
    header = b"RIFF\xff\xff\xff\xffWAVE" + data.format.raw_chunk + struct.pack("<4sI", b"data", size)
    return data.content.get_range(0, data.content.size, header)


def _read_chunk_header(file: ByteRange, offset: int, byte_order: ByteOrder) -> tuple[bytes, int]:
    return file.read_at(offset, 4), int.from_bytes(file.read_at(offset + 4, 4), byte_order)


def _parse_format(file: ByteRange, offset: int, byte_order: ByteOrder) -> WavFormat:
    _, size = _read_chunk_header(file, offset, byte_order)
    chunk = file.read_at(offset, 8 + size + size % 2)

    def read_field(field_offset: int, length: int = 2) -> int:
        return int.from_bytes(chunk[8 + field_offset : 8 + field_offset + length], byte_order)

    encoding = read_field(24) if read_field(0) == EXTENSIBLE else read_field(0)
    channel_count, rate_hz = read_field(2), read_field(4, length=4)
    if not 0 < channel_count <= 512:
        raise UnusableAudio("unreadable")
    return WavFormat(encoding, channel_count, rate_hz, read_field(12), read_field(14), byte_order, chunk)


def _find_data_end(file: ByteRange, start: int, declared_size: int, byte_order: ByteOrder) -> tuple[int, int]:
    """Returns the end of the audio at `start`, and the offset at which to resume parsing.

    `declared_size` is used only if the bytes after it are not audio.
    """
    end = start + declared_size
    if end <= file.size:
        for padded_end in (end + declared_size % 2, end):  # some writers omit an odd chunk's pad byte
            if (next_offset := _skip_metadata(file, padded_end, byte_order)) is not None:
                return end, next_offset
        if declared_size and _is_padding(file, end):
            return end, file.size

    next_file_offset = next(file.find_all(_FILE_HEADER, start), file.size)
    tail_offset = max(start, next_file_offset - TAG_SEARCH_BYTES)
    tail = file.get_range(tail_offset, next_file_offset)
    for offset in tail.find_all(b"|".join([*TAG_NAMES, b"TAG(?=.{125}\\Z)"]), 0):
        if _skip_metadata(tail, offset, byte_order) == tail.size:
            return tail_offset + offset, next_file_offset
    return next_file_offset, next_file_offset


def _skip_metadata(file: ByteRange, offset: int, byte_order: ByteOrder) -> int | None:
    """Returns the offset of the next data chunk, file header or EOF, or None if non-metadata precedes it."""
    for chunk_index in range(_MAX_CHUNKS):
        name, size = _read_chunk_header(file, offset, byte_order)
        if offset >= file.size or (chunk_index and _is_padding(file, offset)):
            return file.size
        if name == b"data" or has_header_at(file, offset):
            return offset
        end = offset + 8 + size
        if (tag_end := file.skip_tag(offset)) > offset:
            offset = tag_end
        elif re.match(CHUNK_NAME, name) and end <= file.size:
            offset = end + 1 if size % 2 and file.read_at(end, 1) == b"\0" else end
        elif name in TAG_NAMES and size < TAG_SEARCH_BYTES:  # a truncated tag
            return file.size
        else:
            return None
    return None


def _is_padding(file: ByteRange, offset: int) -> bool:
    return file.size - offset <= _MAX_PADDING_BYTES and not any(file.read_at(offset, _MAX_PADDING_BYTES))


def _decode_pcm(content: bytes, wav_format: WavFormat) -> np.ndarray:
    byte_order = "<" if wav_format.byte_order == "little" else ">"
    if wav_format.bit_depth == 8:
        return np.frombuffer(content, np.uint8)
    if wav_format.bit_depth == 24:  # NumPy has no int24, so each sample fills the high bytes of an int32
        int32_bytes = np.zeros((len(content) // 3, 4), np.uint8)
        high_bytes = slice(1, 4) if byte_order == "<" else slice(0, 3)
        int32_bytes[:, high_bytes] = np.frombuffer(content, np.uint8).reshape(-1, 3)
        return int32_bytes.view(f"{byte_order}i4")
    kind = "f" if wav_format.encoding == FLOAT else "i"
    return np.frombuffer(content, f"{byte_order}{kind}{wav_format.bit_depth // 8}")
