"""The on-disk cache of validated 16 kHz audio and derived arrays, keyed by each file's content hash.

Entries are written by atomic rename, so neither a killed nor a concurrent process leaves a partial one. A
power failure can, which the checksum detects.

An SQLite index avoids hashing unmodified files. If it is locked, corrupt or read-only, they are hashed again.
"""

import contextlib
import functools
import hashlib
import json
import math
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import xxhash

from asthma_tf import console, runtime, storage
from asthma_tf.audio import Clip, decoding, fingerprint, quality
from asthma_tf.audio.quality import Quality
from asthma_tf.errors import DataError, UnusableAudio

# Increment when a change to decoding, resampling, validation or `AudioMetadata` changes a file's entry.
FORMAT_VERSION = 4
# A file modified more recently could be modified again with no change in its timestamps.
_MIN_FILE_AGE_NS = 2 * 10**9
_LARGE_FILE_BYTES = 2**24  # above this, the duration is validated before the file is hashed
_INDEX_BATCH_SIZE = 4096  # each commit blocks on disk I/O
_INDEX_TIMEOUT_SECONDS = 1.0
_PREFETCH_FILE_COUNT = 256
_MIN_FILES_FOR_PROCESSES = 2000
# An entry is a checksum, the metadata's length in 8 bytes, the padded metadata, and float32 values.
_CHECKSUM_BYTES = 16
_METADATA_OFFSET = _CHECKSUM_BYTES + 8
_ALIGNMENT_BYTES = 64
# Only matching files are ever deleted, because --cache_dir may contain unrelated files.
_ENTRY_GLOB = "audio-v[0-9]*/[0-9a-f][0-9a-f]/" + "[0-9a-f]" * 32 + "*"


class AudioMetadata(NamedTuple):
    """The properties of a clip. If it has a `rejection`, only `seconds` may be set, to the file's length."""

    rejection: str
    entry: str = ""
    audio_id: str | None = None
    seconds: float = math.nan
    sample_rate: int | None = None
    level_db: float = math.nan
    background: tuple[float, ...] | None = None
    fingerprint: str | None = None  # from `fingerprint.encode_fingerprint`
    speed_variants: str | None = None  # in the same encoding
    quality: Quality | None = None

    def to_json(self) -> str:
        return json.dumps(self._asdict())

    @classmethod
    def from_json(cls, text: str) -> AudioMetadata:
        metadata = cls(**json.loads(text))
        if metadata.background is None or metadata.quality is None:
            return metadata
        return metadata._replace(background=tuple(metadata.background), quality=Quality(*metadata.quality))


class CacheEntry(NamedTuple):
    values: np.ndarray
    metadata_json: str


class AudioCache:
    def __init__(self, cache_dir: str | Path) -> None:
        self.directory = storage.make_private_directory(Path(cache_dir) / f"audio-v{FORMAT_VERSION}")
        self._index = CacheIndex(self.directory / "index.sqlite")

    def load_clips(self, clips: Sequence[Clip]) -> pd.DataFrame:
        """Caches `clips`, and returns an `AudioMetadata` row for each. `entry` is a path for `read_audio`."""
        keys = {clip: _get_index_key(clip) for clip in clips}
        rows = self._index.read_rows(filter(None, keys.values()))
        metadata = {clip: AudioMetadata.from_json(rows[key]) for clip, key in keys.items() if key in rows}

        new_clips = [clip for clip in keys if clip not in metadata]
        results = console.track_progress("Reading audio", self._add_clips(new_clips), len(new_clips))
        pending_rows: dict[str, str] = {}
        for clip, clip_metadata in zip(new_clips, results, strict=True):
            metadata[clip] = clip_metadata
            # A read error may be transient, so it is not indexed.
            if (key := keys[clip]) and clip_metadata.rejection not in ("missing", "unreadable"):
                pending_rows[key] = clip_metadata.to_json()
            if len(pending_rows) == _INDEX_BATCH_SIZE:
                self._index.write_rows(pending_rows)
                pending_rows.clear()
        self._index.write_rows(pending_rows)

        table = pd.DataFrame([metadata[clip] for clip in clips], columns=list(AudioMetadata._fields))
        table["entry"] = [self._get_entry_path(name) if name else "" for name in table["entry"]]
        return table

    def _add_clips(self, clips: Sequence[Clip]) -> Iterator[AudioMetadata]:
        if len(clips) >= _MIN_FILES_FOR_PROCESSES and not any(clip.is_segment for clip in clips):
            return runtime.map_in_processes(functools.partial(self._add_clip, hash_file=_hash_file), clips)
        # Memoised, so that a file with many segments is hashed once.
        add_clip = functools.partial(self._add_clip, hash_file=functools.lru_cache(_hash_file))
        return runtime.map_in_threads(add_clip, clips, _PREFETCH_FILE_COUNT)

    def _add_clip(self, clip: Clip, hash_file: Callable[..., str]) -> AudioMetadata:
        path = Path(clip.path)
        try:
            stat = decoding.stat_file(path)
            if stat.st_size > _LARGE_FILE_BYTES and not clip.is_segment:
                decoding.validate_duration(path)
            entry_path = self._get_entry_path(_get_entry_name(hash_file(path, _get_file_state(stat)), clip))
            entry = _read_entry(entry_path) or _create_entry(entry_path, clip, stat)
            return AudioMetadata.from_json(entry.metadata_json)
        except UnusableAudio as error:
            return AudioMetadata(error.reason, seconds=error.file_seconds)

    def _get_entry_path(self, name: str) -> str:
        return f"{self.directory}{os.sep}{name[:2]}{os.sep}{name}"


class CacheIndex:
    """Maps a key from `_get_index_key` to `AudioMetadata` as JSON."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def read_rows(self, keys: Iterable[str]) -> dict[str, str]:
        rows = {}
        with self._suppress_errors(), self._connect() as database:
            database.execute("BEGIN")  # acquires the lock once for all rows
            for key in keys:
                row = database.execute("SELECT value, checksum FROM entries WHERE key = ?", [key]).fetchone()
                # SQLite does not detect corruption inside a row.
                if row and row[1] == _hash_row(key, row[0]):
                    rows[key] = row[0]
        return rows

    def write_rows(self, rows: Mapping[str, str]) -> None:
        if not rows:
            return
        parameters = [(key, value, _hash_row(key, value)) for key, value in rows.items()]
        with self._suppress_errors(), self._connect() as database:
            database.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?, ?)", parameters)

    @contextlib.contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        database = sqlite3.connect(self._path, timeout=_INDEX_TIMEOUT_SECONDS)
        with contextlib.closing(database), database:
            database.execute("CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, value, checksum)")
            yield database

    @contextlib.contextmanager
    def _suppress_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError:  # locked, read-only or out of disk space
            pass
        except sqlite3.DatabaseError, UnicodeDecodeError:  # corrupt; the next connection recreates it
            with contextlib.suppress(OSError):
                self._path.unlink()


def read_audio(entry_path: str, clip: Clip) -> np.ndarray:
    """Returns the clip's read-only float32 [samples] at 16 kHz. Rebuilds a corrupt or missing entry."""
    if entry := _read_entry(entry_path):
        return entry.values
    path = Path(clip.path)
    message = f"{path} has changed or is missing, so its cache entry cannot be rebuilt. Start a new run."
    try:
        stat = decoding.stat_file(path)
        if _get_entry_name(_hash_file(path), clip) != Path(entry_path).name:
            raise DataError(message)
        return _create_entry(entry_path, clip, stat).values
    except UnusableAudio as error:
        raise DataError(message) from error


def read_array(path: str | Path) -> np.ndarray | None:
    """Returns the values that `write_array` stored, or None if the entry is missing or corrupt."""
    return entry.values if (entry := _read_entry(path)) else None


def write_array(path: str | Path, array: np.ndarray, metadata_json: str = "") -> None:
    """Writes samples or derived values, such as an encoder's features, as an entry of flat float32."""
    metadata = metadata_json.encode()
    metadata += b" " * (-(_METADATA_OFFSET + len(metadata)) % _ALIGNMENT_BYTES)
    header = len(metadata).to_bytes(_METADATA_OFFSET - _CHECKSUM_BYTES, "little") + metadata
    body = np.ascontiguousarray(array, "<f4").reshape(-1).data
    checksum = xxhash.xxh3_128(header)
    checksum.update(body)
    with storage.open_atomic_file(Path(path), sync=False) as file:
        file.writelines([checksum.digest() + header, body])


def get_usage_bytes(cache_dir: Path) -> dict[str, int]:
    entry_paths = list(cache_dir.glob(_ENTRY_GLOB))
    paths_by_kind = {
        "Audio": [path for path in entry_paths if not path.suffix],
        "Features": [path for path in entry_paths if path.suffix],
        "Downloaded weights": list(filter(Path.is_file, cache_dir.glob("weights/**/*"))),
    }
    return {kind: sum(path.stat().st_size for path in paths) for kind, paths in paths_by_kind.items()}


def trim_cache(cache_dir: Path, max_bytes: float) -> int:
    """Evicts the least recently used entries down to `max_bytes`, and returns the bytes deleted."""
    stats = {path: path.stat() for path in cache_dir.glob(_ENTRY_GLOB)}
    total_bytes = deleted_bytes = 0
    for path in sorted(stats, key=lambda path: -max(stats[path].st_atime, stats[path].st_mtime)):
        total_bytes += stats[path].st_size
        if total_bytes > max_bytes:
            path.unlink()
            deleted_bytes += stats[path].st_size
    return deleted_bytes


def _read_entry(path: str | Path) -> CacheEntry | None:
    try:
        content = Path(path).read_bytes()
    except OSError:
        return None
    if xxhash.xxh3_128_digest(memoryview(content)[_CHECKSUM_BYTES:]) != content[:_CHECKSUM_BYTES]:
        return None
    values_offset = _METADATA_OFFSET + int.from_bytes(content[_CHECKSUM_BYTES:_METADATA_OFFSET], "little")
    metadata_json = content[_METADATA_OFFSET:values_offset].decode().rstrip()
    return CacheEntry(np.frombuffer(content, "<f4", offset=values_offset), metadata_json)


def _create_entry(entry_path: str, clip: Clip, expected_stat: os.stat_result) -> CacheEntry:
    """Decodes and stores `clip`. Raises UnusableAudio if its file was modified after `expected_stat`."""
    recording = decoding.load_file(clip)
    if _get_file_state(decoding.stat_file(Path(clip.path))) != _get_file_state(expected_stat):
        raise UnusableAudio("unreadable")
    peaks = fingerprint.compute_fingerprint(recording.samples)
    metadata_json = AudioMetadata(
        rejection="",
        entry=Path(entry_path).name,
        audio_id=recording.audio_id,
        seconds=recording.seconds,
        sample_rate=recording.sample_rate,
        level_db=recording.level_db,
        background=quality.compute_background_spectrum(recording.samples),
        fingerprint=fingerprint.encode_fingerprint(peaks),
        speed_variants=fingerprint.encode_fingerprint(
            fingerprint.compute_speed_variants(recording.samples, peaks)
        ),
        quality=quality.measure_quality(recording, decoding.get_lossy_encoding(Path(clip.path))),
    ).to_json()
    write_array(entry_path, recording.samples, metadata_json)
    return CacheEntry(recording.samples, metadata_json)


def _get_entry_name(file_hash: str, clip: Clip) -> str:
    return xxhash.xxh3_128_hexdigest(ascii((file_hash, *clip.bounds, clip.channel)).encode())


def _hash_file(path: Path, _file_state: object = None) -> str:
    """Returns the content hash. `_file_state` only extends the key of a memoised call."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    except OSError as error:
        raise UnusableAudio("unreadable") from error


def _hash_row(key: str, value: object) -> str:
    return xxhash.xxh3_64_hexdigest(ascii((key, value)).encode())


def _get_file_state(stat: os.stat_result) -> tuple[int, ...]:
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _get_index_key(clip: Clip) -> str | None:
    """Returns a key for the clip and its file's state, or None if only a hash can detect a modification.

    No program can reset st_ctime, but on Windows it is the creation time.
    """
    try:
        stat = os.stat(clip.path)  # noqa: PTH116 (once per recording)
    except OSError, ValueError:
        return None
    if os.name == "nt" or time.time_ns() - stat.st_ctime_ns < _MIN_FILE_AGE_NS:
        return None
    return ascii((clip.path, *clip.bounds, clip.channel, *_get_file_state(stat)))
