"""Runs the commands and the Python examples of the documentation unmodified."""

import json
import re
import runpy
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import ROOT, limit_views, read_metrics, read_table, run_command, skip_export

from asthma_tf.config import defaults, registry
from asthma_tf.data import splits
from asthma_tf.errors import RunError


@pytest.fixture(autouse=True)
def working_directory(real_data, cache_dir, tmp_path, monkeypatch):
    """Provides YAMNet's weights and the tests' cache. For speed, limits the views and the automatic folds."""
    (tmp_path / "vggish_checkpoint").mkdir()
    (tmp_path / "vggish_checkpoint/yamnet.tflite").symlink_to(real_data / "yamnet/yamnet.tflite")
    monkeypatch.chdir(tmp_path)
    apply_defaults, get_fold_count = defaults.apply_defaults, splits.get_fold_count

    def apply_test_defaults(flags):
        return apply_defaults({"cache_dir": str(cache_dir)} | flags)

    def get_limited_fold_count(cohort, settings):
        fold_count = get_fold_count(cohort, settings)
        return min(fold_count, 2) if settings.folds is None else fold_count

    monkeypatch.setattr(defaults, "apply_defaults", apply_test_defaults)
    monkeypatch.setattr(splits, "get_fold_count", get_limited_fold_count)
    monkeypatch.setattr("asthma_tf.runs.selection._DEFAULT_FOLDS", 2)
    limit_views(monkeypatch)
    yield
    registry.ENCODERS.pop("two_convolutions", None)
    registry.OBJECTIVES.pop("closeness", None)


@pytest.fixture
def corpus_subsets(real_data, tmp_path):
    (tmp_path / "kauh").mkdir()
    for number in range(1, 19):
        for path in (real_data / "kauh").glob(f"?P{number}_*"):
            (tmp_path / "kauh" / path.name).symlink_to(path)
    for corpus, key_columns in [("svd", ["age"]), ("emodb", ["participant", "emotion"])]:
        (tmp_path / corpus).mkdir()
        (tmp_path / corpus / "audio").symlink_to(real_data / corpus / "audio")
        rows = pd.read_csv(real_data / corpus / "manifest.csv", dtype=str)
        rows.groupby(key_columns).head(1).to_csv(tmp_path / corpus / "manifest.csv", index=False)


@pytest.fixture
def run_page(corpus_subsets, monkeypatch, capfd):
    """Returns a function that runs a page's shell blocks, and returns each Python command's stdout.

    The Python commands run in this process, which has already loaded TensorFlow.
    """
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run_shell_blocks(page_name):
        outputs = []
        for block in read_code_blocks(page_name, "sh"):
            for line in block.splitlines():
                program, _, module, *arguments = shlex.split(line.partition(" > ")[0])
                if program != "python":
                    subprocess.run(line, shell=True, check=True)
                    continue
                monkeypatch.setattr("sys.argv", [module, *arguments])
                runpy.run_module(module, run_name="__main__")
                outputs.append(capfd.readouterr().out)
        return outputs

    return run_shell_blocks


def read_code_blocks(page_name, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page_name).read_text(), re.S)


def test_tutorial_page(run_page):
    _, train_output, predict_output, _ = run_page("tutorial.md")
    assert "Report: runs/kauh/report.html" in train_output
    assert predict_output.count("new/") == 3
    assert "2" not in set(read_table("runs/kauh/people.csv")["participant"])
    for path in ("prepared/rejected.csv", "timeline.png", "phone/model.tflite", "phone/MODEL_CARD.md"):
        assert Path(path).exists()


def test_targets_page(run_page):
    _, predict_output, _ = run_page("targets.md")
    assert predict_output.startswith("path,status,estimate,estimate_low,estimate_high")
    assert read_metrics(Path("runs/age"))["people"]["pearson"] > 0.35
    assert read_metrics(Path("runs/states"))["people"]["recall"] > 0.3


def test_confounders_page(run_page, real_data):
    pd.read_csv(real_data / "svd/manifest.csv").sample(120, random_state=0).to_csv(
        "svd/manifest.csv", index=False
    )
    with skip_export():
        (output,) = run_page("confounders.md")
    assert "With age balanced across the labels" in output


def test_monitoring_page(run_page):
    _, predict_output = run_page("monitoring.md")
    assert predict_output.startswith("participant,submission,status,probability,prediction,recordings,change")
    assert "within people" in read_metrics(Path("runs/anger"))["checks"]["findings"][0]


def test_python_page(manifest):
    rows = read_table(manifest).query("modality == 'speech'")
    rows.assign(path=[manifest.parent / name for name in rows["path"]]).to_csv("recordings.csv", index=False)
    examples, namespace = read_code_blocks("python.md", "python"), {}
    for example in examples:
        exec(example, namespace)
    assert namespace["run"].metrics["people"]["au_roc"] > 0.8
    assert namespace["features"].shape == (len(rows), 55_296)
    assert len(examples[-1].splitlines()) < 40
    assert "closeness" in read_table("runs/own/history.csv")

    # A new process has not registered the custom encoder, and must still be able to score.
    custom_run = namespace["own"]
    expected = custom_run.predictions.query("split == 'test'")
    result = run_command("predict", *expected["path"], model="runs/own", allow_unfamiliar=True)
    actual = [float(line.split(",")[2]) for line in result.stdout.splitlines()[1:]]
    np.testing.assert_allclose(actual, expected["probability"], atol=1e-4)
    assert custom_run.export().name == "2"
    del registry.ENCODERS["two_convolutions"]
    with pytest.raises(RunError, match="register that encoder"):
        custom_run.export()


def test_notebook():
    namespace = {}
    for cell in json.loads((ROOT / "docs/from_dataframe_to_report.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), namespace)
    assert "better than chance" in namespace["run"]._repr_html_()
    assert namespace["score"].prediction == 1
