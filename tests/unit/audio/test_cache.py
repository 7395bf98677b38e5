import contextlib
import errno
import os
import sqlite3
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import encode_audio, generate_waveform
from support.audio_formats import load_recording

from asthma_tf import storage
from asthma_tf.audio import Clip, cache, decoding
from asthma_tf.errors import DataError


@pytest.fixture
def audio_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_MIN_FILE_AGE_NS", 0)
    return cache.AudioCache(tmp_path / "cache")


@pytest.fixture
def wav_path(tmp_path):
    return encode_audio(tmp_path / "a.wav", generate_waveform())


@pytest.fixture
def clip(wav_path):
    return Clip(str(wav_path))


def get_entry_path(audio_cache, clip):
    return Path(audio_cache.load_clips([clip])["entry"].item())


def read_cached_samples(audio_cache, clip):
    return cache.read_audio(str(get_entry_path(audio_cache, clip)), clip)


def fill_with_zeros(path):
    path.write_bytes(bytes(path.stat().st_size))


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def modify_index_row(path):
    assert b'"seconds": 1.0' in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b'"seconds": 1.0', b'"seconds": 9.0'))


CORRUPTIONS = [
    Path.unlink,
    pytest.param(lambda path: os.truncate(path, 1000), id="truncate"),
    pytest.param(lambda path: os.truncate(path, 0), id="truncate_to_zero"),
    fill_with_zeros,
    flip_bit,
]


def test_copy_is_not_decoded_and_indexed_file_is_not_hashed(audio_cache, wav_path, clip, monkeypatch):
    expected = audio_cache.load_clips([clip])
    monkeypatch.setattr(decoding, "load_file", lambda _: pytest.fail("the file was decoded again"))
    copy_path = wav_path.copy(wav_path.with_name("copy.wav"))
    pd.testing.assert_frame_equal(audio_cache.load_clips([Clip(str(copy_path))]), expected)
    monkeypatch.setattr(cache, "_hash_file", lambda *_: pytest.fail("the file was hashed again"))
    pd.testing.assert_frame_equal(audio_cache.load_clips([clip]), expected)


def test_modified_file_with_same_size_and_mtime_is_reloaded(audio_cache, wav_path, clip):
    read_cached_samples(audio_cache, clip)
    original_stat = wav_path.stat()
    time.sleep(0.02)
    encode_audio(wav_path, generate_waveform(seed=1))
    os.utime(wav_path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert wav_path.stat().st_size == original_stat.st_size
    np.testing.assert_array_equal(read_cached_samples(audio_cache, clip), load_recording(wav_path).samples)


@pytest.mark.parametrize("corrupt_file", CORRUPTIONS)
def test_corrupt_entry_is_rebuilt(audio_cache, clip, corrupt_file):
    entry_path = get_entry_path(audio_cache, clip)
    expected = entry_path.read_bytes()
    corrupt_file(entry_path)
    np.testing.assert_array_equal(read_cached_samples(audio_cache, clip), generate_waveform())
    assert entry_path.read_bytes() == expected


def test_corrupt_entry_is_not_rebuilt_from_modified_file(audio_cache, wav_path, clip):
    entry_path = get_entry_path(audio_cache, clip)
    fill_with_zeros(entry_path)
    encode_audio(wav_path, generate_waveform(seed=1))
    with pytest.raises(DataError, match="a.wav has changed"):
        cache.read_audio(str(entry_path), clip)


@pytest.mark.parametrize("corrupt_file", CORRUPTIONS)
def test_corrupt_array_is_read_as_none(tmp_path, corrupt_file):
    cache.write_array(tmp_path / "array", generate_waveform())
    np.testing.assert_array_equal(cache.read_array(tmp_path / "array"), generate_waveform())
    corrupt_file(tmp_path / "array")
    assert cache.read_array(tmp_path / "array") is None


@pytest.mark.parametrize("corrupt_file", [*CORRUPTIONS, modify_index_row])
def test_corrupt_index_is_rebuilt(audio_cache, clip, corrupt_file, monkeypatch):
    expected = audio_cache.load_clips([clip])
    corrupt_file(audio_cache.directory / "index.sqlite")
    pd.testing.assert_frame_equal(audio_cache.load_clips([clip]), expected)
    monkeypatch.setattr(cache, "_hash_file", lambda *_: pytest.fail("the file was hashed again"))
    pd.testing.assert_frame_equal(audio_cache.load_clips([clip]), expected)


def test_locked_index_does_not_change_result(audio_cache, clip, monkeypatch):
    monkeypatch.setattr(cache, "_INDEX_TIMEOUT_SECONDS", 0.05)
    expected = audio_cache.load_clips([clip])
    with contextlib.closing(sqlite3.connect(audio_cache.directory / "index.sqlite")) as connection:
        connection.execute("BEGIN EXCLUSIVE")
        pd.testing.assert_frame_equal(audio_cache.load_clips([clip]), expected)


def test_each_segment_has_separate_entry(tmp_path, audio_cache):
    path = str(encode_audio(tmp_path / "a.wav", generate_waveform(3)))
    clips = [Clip(path), Clip(path, 0, 1), Clip(path, 1.0, None), Clip(path, 5, 6), Clip("nonexistent.wav")]
    for _ in ("from the files", "from the index"):
        table = audio_cache.load_clips(clips)
        assert list(table["rejection"]) == ["", "", "", "bad_segment", "missing"]
        assert list(table["seconds"][:3]) == [3, 1, 2]
        entry_path = table["entry"][2]
        np.testing.assert_array_equal(cache.read_audio(entry_path, clips[2]), generate_waveform(3)[16_000:])
        Path(entry_path).unlink(missing_ok=True)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="requires /dev/full")
def test_full_disk_raises_error_and_does_not_reject_file(tmp_path, audio_cache, clip, monkeypatch):
    (tmp_path / "full").symlink_to("/dev/full")
    with monkeypatch.context() as patch:
        patch.setattr(storage, "make_partial_path", lambda _: tmp_path / "full")
        with pytest.raises(OSError) as exception_info:
            audio_cache.load_clips([clip])
    assert exception_info.value.errno == errno.ENOSPC
    np.testing.assert_array_equal(read_cached_samples(audio_cache, clip), load_recording(clip.path).samples)


def test_entry_is_accessible_only_to_owner(tmp_path, audio_cache, clip):
    parents = get_entry_path(audio_cache, clip).parents
    directories = [directory for directory in parents if directory.is_relative_to(tmp_path / "cache")]
    assert any(directory.stat().st_mode & 0o077 == 0 for directory in directories)
