"""An interrupted or extended run equals an uninterrupted run, and a different run is rejected."""

import errno
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support import (
    ENVIRONMENT,
    build_command,
    encode_audio,
    generate_waveform,
    read_table,
    read_weights,
    run_command,
    skip_export,
    train_run,
)
from support.releases import unpack_release

from asthma_tf import storage
from asthma_tf.config.flags import read_flag_file
from asthma_tf.errors import RunError
from asthma_tf.runs.directory import lock_output_directory
from asthma_tf.training.checkpoints import CheckpointManager

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses signals and /dev/full")


@pytest.fixture
def flags(paper_run):
    return read_flag_file(paper_run / "run.flags")


def assert_same_model(actual_run, expected_run):
    np.testing.assert_array_equal(read_weights(actual_run), read_weights(expected_run))
    assert (actual_run / "predictions.csv").read_text() == (expected_run / "predictions.csv").read_text()


def assert_same_run(actual_run, expected_run):
    assert_same_model(actual_run, expected_run)
    actual_history, expected_history = (
        read_table(run / "history.csv").filter(regex="^(?!.*second)") for run in (actual_run, expected_run)
    )
    assert actual_history.equals(expected_history)
    assert len(list(actual_run.glob("checkpoints/*/*"))) == 2
    assert not list(actual_run.rglob("*.partial"))


def interrupt_training(run, flags, signal_number, is_ready, delay_seconds=0.0):
    """Starts `train`, signals it `delay_seconds` after `is_ready()`, and returns its exit code and stderr."""
    command = build_command("train", run_dir=run, **flags)
    process = subprocess.Popen(command, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True)
    while process.poll() is None and not is_ready():
        time.sleep(0.0002)
    time.sleep(delay_seconds)
    process.send_signal(signal_number)
    _, stderr = process.communicate()
    return process.returncode, stderr


def count_finished_epochs(run):
    history_file = run / "history.csv"
    return history_file.read_text().count("\n") - 1 if history_file.exists() else 0


def read_modification_times(run):
    return {path: path.stat().st_mtime_ns for path in run.rglob("[!.]*") if path.is_file()}


def test_sigkill_during_checkpoint_or_export_does_not_change_result(paper_run, flags, tmp_path):
    run = tmp_path / "run"

    def is_writing_checkpoint():
        return count_finished_epochs(run) >= 1 and any(run.glob("checkpoints/*/.*.partial"))

    def is_writing_export():
        return any(run.glob("export/.*.partial"))

    export_delay_seconds = random.Random(0).uniform(0, 0.5)
    for is_ready, delay_seconds in [(is_writing_checkpoint, 0), (is_writing_export, export_delay_seconds)]:
        exit_code, _ = interrupt_training(run, flags, signal.SIGKILL, is_ready, delay_seconds)
        assert exit_code == -signal.SIGKILL
    assert not list(run.glob("export/[0-9]*"))
    assert_same_run(train_run(run, flags), paper_run)


@skip_export()
def test_sigterm_exits_cleanly_and_prints_resume_command(paper_run, flags, tmp_path):
    """SIGTERM has the same handler as Ctrl-C."""
    run = tmp_path / "run"
    exit_code, stderr = interrupt_training(
        run, flags, signal.SIGTERM, lambda: count_finished_epochs(run) >= 1
    )
    assert exit_code == 130, stderr
    assert "Traceback" not in stderr
    assert f"--flagfile={run}/run.flags --run_dir={run}" in stderr
    assert_same_run(train_run(run, read_flag_file(run / "run.flags")), paper_run)


@pytest.mark.parametrize("successful_write_count", [2, 3])
@skip_export()
def test_full_disk_keeps_best_checkpoint_and_run_resumes(
    paper_run, flags, tmp_path, monkeypatch, successful_write_count
):
    run, full_device = tmp_path / "run", tmp_path / "full"
    full_device.symlink_to("/dev/full")
    make_partial_path, write_count = storage.make_partial_path, 0

    def make_failing_partial_path(directory):
        nonlocal write_count
        write_count += directory.name == "fold1"
        return full_device if write_count > successful_write_count else make_partial_path(directory)

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"--flagfile=.*run\.flags") as raised:
        patch.setattr(storage, "make_partial_path", make_failing_partial_path)
        train_run(run, flags)
    assert raised.value.errno == errno.ENOSPC
    assert any(run.glob("checkpoints/fold1/best-*"))
    assert_same_run(train_run(run, flags), paper_run)


def test_finished_run_is_extended_only_from_intact_checkpoints(paper_run, flags, tmp_path, capsys):
    run, backup_directory = train_run(tmp_path / "run", flags, epochs=2), tmp_path / "backup"
    original_metrics = (run / "metrics.json").read_text()
    (run / "checkpoints").rename(backup_directory)
    with pytest.raises(RunError, match=r"Cannot resume: checkpoint .*last\.npz not found"):
        train_run(run, flags)
    for name in ("last", "best"):
        shutil.copytree(backup_directory, run / "checkpoints")
        (checkpoint,) = run.glob(f"checkpoints/fold1/{name}*")
        content = checkpoint.read_bytes()
        checkpoint.write_bytes(content[:50_000] + bytes(100) + content[50_100:])
        with pytest.raises(RunError, match=f"{name}.* is corrupt"):
            train_run(run, flags)
        assert (run / "metrics.json").read_text() == original_metrics
        shutil.rmtree(run / "checkpoints")

    backup_directory.rename(run / "checkpoints")
    assert_same_run(train_run(run, flags), paper_run)
    assert (run / "metrics-epochs2-patience15.json").read_text() == original_metrics

    expected_times = read_modification_times(run)
    train_run(run, flags)
    assert "already finished" in capsys.readouterr().out
    assert read_modification_times(run) == expected_times


@skip_export()
def test_extended_fine_tuning_restarts_schedule_and_resumes_exactly(tiny_flags, tmp_path, monkeypatch):
    flags = tiny_flags | {"head": "probe", "encoder": "yamnet", "ssl": "rr", "folds": 2, "final_fit": False}
    uninterrupted_run = train_run(tmp_path / "uninterrupted", flags)
    run = train_run(tmp_path / "run", flags, epochs=1)
    assert not np.array_equal(read_weights(run), read_weights(uninterrupted_run))
    save_epoch = CheckpointManager.save_epoch

    def save_and_interrupt_fold2(manager, state):
        save_epoch(manager, state)
        if manager._directory.parent.name == "fold2":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CheckpointManager, "save_epoch", save_and_interrupt_fold2)
        train_run(run, flags)
    assert_same_model(train_run(run, flags), uninterrupted_run)


def test_changed_flags_are_rejected_by_name(paper_run, flags, tmp_path):
    run = shutil.copytree(paper_run, tmp_path / "run")
    with pytest.raises(RunError, match="--ssl_weight was 0.1 and is now 0.2; --epochs was 6 and is now 3"):
        train_run(run, flags, ssl_weight=0.2, epochs=3)
    with pytest.raises(RunError, match="--modality was speech and is now cough"):
        train_run(run, flags, modality=("cough",))


def test_changed_audio_is_rejected(tmp_path):
    run = unpack_release(3, tmp_path) / "paper"
    flags = read_flag_file(run / "run.flags")
    encode_audio(Path(read_table(run / "recordings.csv")["path"][0]), generate_waveform())
    with pytest.raises(RunError, match="the audio changed"):
        train_run(run, flags, epochs=flags["epochs"] + 1)
    assert (run / "metrics.json").exists()


def test_locked_directory_is_rejected(tiny_flags, tmp_path):
    with lock_output_directory(tmp_path):
        result = run_command("train", run_dir=tmp_path, **tiny_flags)
    assert result.returncode == 1
    assert "Another process" in result.stderr


def test_directory_with_unrelated_files_is_rejected(tiny_flags, tmp_path):
    (tmp_path / "thesis.txt").write_text("unrelated")
    with pytest.raises(RunError, match="already holds other files"):
        train_run(tmp_path, tiny_flags)
