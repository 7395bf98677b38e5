"""The audio cache with several processes, and the `cache` command."""

import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support import ENVIRONMENT, build_command, encode_audio, generate_waveform, run_command
from support.audio_formats import load_recording

from asthma_tf import runtime
from asthma_tf.audio import Clip, cache


def write_clips(directory, rate):
    waveforms = {directory / f"{seed}.wav": generate_waveform(1, rate, seed) for seed in range(3)}
    return [Clip(str(encode_audio(path, waveform, rate))) for path, waveform in waveforms.items()]


def test_script_without_main_guard_populates_cache_without_tensorflow(tmp_path):
    encode_audio(tmp_path / "a.flac", generate_waveform(), container="flac", codec="flac")
    (tmp_path / "script.py").write_text(
        "import signal, sys\n"
        "from asthma_tf.audio.cache import AudioCache, Clip\n"
        "signal.signal(signal.SIGINT, print)\n"
        "print(AudioCache('cache').load_clips([Clip('a.flac')]).seconds[0], 'tensorflow' in sys.modules)\n"
        "assert signal.getsignal(signal.SIGINT) is print\n"
    )
    result = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, env=ENVIRONMENT, capture_output=True)
    assert result.stderr == b""
    assert result.stdout.split() == [b"1.0", b"False"]


def test_concurrent_commands_share_cache_when_one_is_killed(tmp_path, manifest):
    cache_dir = tmp_path / "cache"
    commands = [
        build_command("prepare", data=manifest, cache_dir=cache_dir, out=tmp_path / name) for name in "abc"
    ]
    processes = [subprocess.Popen(command, env=ENVIRONMENT) for command in commands]
    while processes[0].poll() is None and not any(cache_dir.glob("*/??/*")):
        time.sleep(0.005)
    processes[0].kill()
    assert [process.wait() for process in processes][1:] == [0, 0]
    assert (tmp_path / "b/recordings.csv").read_text() == (tmp_path / "c/recordings.csv").read_text()
    clips = [Clip(str(path)) for path in sorted(manifest.parent.glob("*.wav"))]
    for clip, entry_path in zip(clips, cache.AudioCache(cache_dir).load_clips(clips)["entry"], strict=True):
        np.testing.assert_allclose(cache.read_array(entry_path), load_recording(clip.path).samples, atol=1e-5)


def test_process_pool_matches_thread_pool_and_shuts_down(tmp_path, monkeypatch, capfd):
    clips = [*write_clips(tmp_path, 48_000), Clip("nonexistent.wav")]
    expected = cache.AudioCache(tmp_path / "threads").load_clips(clips)
    monkeypatch.setattr(cache, "_MIN_FILES_FOR_PROCESSES", 1)
    monkeypatch.setattr(runtime, "map_in_threads", lambda *_: pytest.fail("threads were used"))
    actual = cache.AudioCache(tmp_path / "processes").load_clips(clips)
    assert actual[["rejection", "audio_id"]].equals(expected[["rejection", "audio_id"]])
    for index, clip in enumerate(clips[:3]):
        actual_samples = cache.read_audio(actual["entry"][index], clip)
        expected_samples = cache.read_audio(expected["entry"][index], clip)
        np.testing.assert_allclose(actual_samples, expected_samples, atol=1e-6)
    assert capfd.readouterr().err == ""
    assert not multiprocessing.active_children()


def test_trimming_evicts_least_recently_used_entries_and_no_other_files(tmp_path):
    clips = write_clips(tmp_path, 16_000)
    entry_paths = list(map(Path, cache.AudioCache(tmp_path).load_clips(clips)["entry"]))
    os.utime(entry_paths[1], (0, 0))
    usage_bytes = cache.get_usage_bytes(tmp_path)["Audio"]
    assert usage_bytes == sum(path.stat().st_size for path in entry_paths)
    cache.trim_cache(tmp_path, usage_bytes - 1)
    assert [path.exists() for path in entry_paths] == [True, False, True]
    assert "Deleted" in run_command("cache", cache_dir=tmp_path, keep_gb=0).stdout
    assert not any(map(Path.exists, entry_paths))
    np.testing.assert_array_equal(cache.read_audio(str(entry_paths[1]), clips[1]), generate_waveform(seed=1))
