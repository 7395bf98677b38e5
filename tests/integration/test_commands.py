"""Starts the commands in a new process: the demo, --help, and an installed wheel."""

import shutil
import subprocess
import sys

import pytest
from support import ENVIRONMENT, ROOT, build_command, read_metrics, run_command

COMMANDS = ["train", "prepare", "predict", "evaluate", "export", "study"]
SLOW_MODULES = {"tensorflow", "pandas", "numpy"}


def run_with_import_log(name, flag):
    """Runs a command with -X importtime, which lists every imported module on stderr."""
    command = [sys.executable, "-X", "importtime", *build_command(name, flag)[1:]]
    return subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT)


def test_demo_learns_and_marks_outputs_as_synthetic(tmp_path):
    result = run_command("train", cwd=tmp_path, ssl="rr", ssl_weight=0.1, cache_dir=tmp_path / "cache")
    assert result.stderr == ""
    assert result.returncode == 0
    (run_directory,) = (tmp_path / "runs").iterdir()
    assert read_metrics(run_directory)["test"]["au_roc"] >= 0.85
    # The synthetic symptom slightly changes the noise and the bandwidth, which is not confounding.
    assert "confounded" not in result.stdout
    file_names = ["metrics.json", "report.html", "partitions.md", "export/1/MODEL_CARD.md"]
    for text in [result.stdout, *((run_directory / name).read_text() for name in file_names)]:
        assert "synthetic" in text
        assert "no medical use" in text


@pytest.mark.parametrize("name", COMMANDS)
def test_help_imports_no_slow_module(name):
    result = run_with_import_log(name, "--help")
    assert result.returncode == 0
    assert "Traceback" not in result.stderr
    assert f"python -m asthma_tf.{name}" in result.stdout
    assert not SLOW_MODULES & set(result.stderr.split())


@pytest.mark.parametrize("name", COMMANDS)
def test_unknown_flag_imports_no_slow_module(name):
    result = run_with_import_log(name, "--epoch=3")
    assert result.returncode == 2
    assert "Traceback" not in result.stderr
    assert "'epoch'" in result.stderr
    assert not SLOW_MODULES & set(result.stderr.split())


def test_wheel_trains_outside_checkout(tiny_flags, tmp_path):
    def list_ignored_names(directory, names):
        output_patterns = ["runs", "studies", "build"] if directory == str(ROOT) else []  # not asthma_tf/runs
        return shutil.ignore_patterns(".*", "*.egg-info", "*venv*", *output_patterns)(directory, names)

    source_directory = shutil.copytree(ROOT, tmp_path / "source", ignore=list_ignored_names)
    pip_options = ["--quiet", "--no-deps", "--no-build-isolation", "--target", tmp_path / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *pip_options, source_directory], check=True)
    assert (tmp_path / "site/asthma_tf/encoders/golden_sine_1khz.json").exists()
    assert len(list(tmp_path.glob("site/asthma_tf/flags/*.flags"))) == 12
    flags = tiny_flags | {"epochs": 1, "run_dir": "out"}
    command = build_command("train", "--flagfile=flags/speech.flags", **flags)
    subprocess.run(
        command, cwd=tmp_path, env=ENVIRONMENT | {"PYTHONPATH": str(tmp_path / "site")}, check=True
    )
    assert (tmp_path / "out/report.html").exists()
