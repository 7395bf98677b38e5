"""The guarantees of the Python API. test_docs.py runs its documented examples."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from sklearn.metrics import f1_score
from support import (
    ENVIRONMENT,
    encode_audio,
    generate_waveform,
    limit_views,
    read_table,
    run_command,
    skip_export,
)

import asthma_tf
from asthma_tf.config import registry
from asthma_tf.errors import RunError

FIT_TWICE_SCRIPT = """
import json, logging, signal, sys
import pandas as pd
import asthma_tf

def get_process_state():
    signal_handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return signal_handlers, list(logging.root.handlers), logging.root.level

flags = json.loads(sys.argv[1])
rows = pd.read_csv(flags.pop("data")).replace({"modality": {"speech": "vowel-a"}})
initial_state = get_process_state()
for name in ("first", "second"):
    run = asthma_tf.fit(rows, f"{sys.argv[2]}/{name}", modality="vowel-a", **flags)
assert run.model.score_file({"vowel-a": rows["path"][0]}).status == "ok"
assert get_process_state() == initial_state
"""


@pytest.fixture(scope="module")
def speech_rows(manifest):
    rows = read_table(manifest).query("modality == 'speech'")
    return rows.assign(path=[manifest.parent / name for name in rows["path"]])


@pytest.fixture(scope="module")
def dataframe_flags(probe_flags, speech_rows, tmp_path_factory):
    """Flags whose `data` is a DataFrame with a split column, and whose cache no other test uses."""
    split = speech_rows.groupby("participant").ngroup().mod(3).map({0: "train", 1: "dev", 2: "test"})
    return probe_flags | {
        "data": speech_rows.assign(split=split),
        "cache_dir": tmp_path_factory.mktemp("cache"),
    }


@pytest.fixture(scope="module")
@skip_export()
def dataframe_run(dataframe_flags, tmp_path_factory):
    return asthma_tf.fit(run_dir=tmp_path_factory.mktemp("dataframe_run"), **dataframe_flags)


def test_fit_is_deterministic_silent_and_preserves_process_state(probe_flags, manifest, tmp_path):
    """Uses a new process, since pytest installs its own logging handlers."""
    command = [sys.executable, "-c", FIT_TWICE_SCRIPT, json.dumps(probe_flags | {"folds": 2}), tmp_path]
    result = subprocess.run(command, cwd=manifest.parent, env=ENVIRONMENT, capture_output=True, text=True)
    assert result.stderr == ""
    assert result.stdout == ""
    assert result.returncode == 0
    first, second = ((tmp_path / name / "predictions.csv").read_text() for name in ("first", "second"))
    assert first == second


def test_train_command_matches_fit(probe_flags, probe_run, tmp_path):
    assert run_command("train", run_dir=tmp_path, **probe_flags).returncode == 0
    assert (tmp_path / "predictions.csv").read_text() == (probe_run / "predictions.csv").read_text()


def test_embed_returns_nan_for_missing_file(tmp_path):
    paths = [encode_audio(tmp_path / "a.wav", generate_waveform()), tmp_path / "missing.wav"]
    features = asthma_tf.embed(paths, weights="random", width=1 / 64, layers="last", cache_dir=tmp_path)
    assert features.shape == (2, 256)
    assert np.isfinite(features[0]).all()
    assert np.isnan(features[1]).all()


def test_whisper_trains_with_both_losses_and_exports_its_frontend(
    speech_rows, cache_dir, tmp_path, monkeypatch
):
    limit_views(monkeypatch)
    rows = speech_rows.drop_duplicates("participant")[:16]
    flags = {"encoder": "whisper", "weights": "openai/whisper-tiny", "ssl": "rr,barlow", "epochs": 1}
    run = asthma_tf.fit(rows, tmp_path, folds=0, cache_dir=cache_dir, **flags)
    expected = run.predictions.query("split == 'test'")
    model = asthma_tf.load_model(run.export(), allow_unfamiliar=True)
    actual = [model.score_file(path).probability for path in expected["path"]]
    np.testing.assert_allclose(actual, expected["probability"], atol=1e-4)
    assert run.metrics["best_epoch"] == 1


@skip_export()
def test_finished_run_is_reused_unless_dates_or_code_changed(probe_flags, manifest, tmp_path, monkeypatch):
    monkeypatch.setitem(registry.OBJECTIVES, "custom", None)  # removes the entry after the test
    rows = read_table(manifest).replace({"modality": {"speech": "vowel-a"}}).assign(date="2026-01-05")
    rows["path"] = [manifest.parent / name for name in rows["path"]]
    rows.to_csv(tmp_path / "m.csv")
    flags = probe_flags | {"data": tmp_path / "m.csv", "run_dir": tmp_path / "run", "modality": "vowel-a"}
    flags |= {"metadata": "Age", "ssl": "custom", "folds": 0, "epochs": 1}
    asthma_tf.register_objective("custom", lambda step: 1 * step.embedding[0, 1], version=1)
    run = asthma_tf.fit(**flags)
    assert asthma_tf.fit(**flags) == run

    asthma_tf.register_objective("custom", lambda step: 2 * step.embedding[0, 1])
    with pytest.raises(RunError, match="custom may have changed since"):
        asthma_tf.fit(**flags)

    asthma_tf.register_objective("custom", lambda step: 2 * step.embedding[0, 1], version=2)
    rows.assign(date=[f"2026-0{1 + label}-15" for label in rows["asthma"]]).to_csv(tmp_path / "m.csv")
    with pytest.raises(RunError, match="the registered code changed;.* the dates changed"):
        asthma_tf.fit(**flags)


def test_dataframe_run_is_reused_only_for_equal_dataframe(dataframe_run, dataframe_flags):
    assert asthma_tf.fit(run_dir=dataframe_run.path, **dataframe_flags) == dataframe_run
    with pytest.raises(RunError, match="--data was"):
        asthma_tf.fit(run_dir=dataframe_run.path, **dataframe_flags | {"data": dataframe_flags["data"][1:]})


def test_dataframe_study_is_repeatable_without_its_dataframe(dataframe_run, dataframe_flags, tmp_path):
    variants = {"first": {}, "second": {}}
    for name in variants:
        shutil.copytree(dataframe_run.path, tmp_path / name / "trial1")
        record = tmp_path / name / "trial1/run.json"
        record.write_text(record.read_text().replace(str(dataframe_run.path), str(record.parent)))
    (tmp_path / "study.json").write_text('{"format_version": 3}')
    study = asthma_tf.compare(None, variants, tmp_path, trials=1)
    assert study.results["au_roc"].tolist() == [pytest.approx(dataframe_run.metrics["people"]["au_roc"])] * 2


@skip_export()
def test_dataframe_run_is_reproducible_without_cache(dataframe_run, dataframe_flags, tmp_path):
    shutil.rmtree(dataframe_flags["cache_dir"])
    repeated_run = asthma_tf.fit(None, tmp_path, flagfile=dataframe_run.path / "run.flags")
    assert repeated_run.predictions.equals(dataframe_run.predictions)


def test_threshold_is_fitted_only_on_manifest_dev_split(dataframe_run):
    dev = dataframe_run.people.query("split == 'dev'")
    labels, probabilities = dev["label"], dev["probability"]
    best_f1 = max(
        f1_score(labels, probabilities >= threshold, average="macro") for threshold in probabilities
    )
    assert dataframe_run.metrics["dev_people"]["f1"] == pytest.approx(best_f1)
    calibration_rows = read_table(dataframe_run.path / "model/calibration.csv")
    assert set(calibration_rows["participant"]) == set(dev["participant"])


def test_dataframe_is_rejected_as_list_of_paths(predictor, speech_rows):
    for function in (predictor.score_files, asthma_tf.embed):
        with pytest.raises(TypeError, match="list of paths"):
            function(speech_rows)
