"""Runs, studies and exports that 19bbfad stored must open in every later release, with the same scores.

released/version2.tar.xz holds these, from narrow encoders with random weights:
  frozen       a probe on speech and cough, on one split
  tuned        fine-tuned with rr under two folds, and then on everyone
  paper        the paper's head
  from_frame   a probe that `fit` trained on a DataFrame
  study        two frozen variants, with --select
  exported     a bare export of `tuned`, with --sensitivity=0.9
  predicted_by_NAME.csv    the output of `predict` for the models that were fitted on everyone
"""

import numpy as np
import pytest
from support import read_metrics, read_table
from support.releases import assert_stored_test_scores, list_submissions, unpack_release

import asthma_tf
from asthma_tf import console
from asthma_tf.config.defaults import resolve_settings
from asthma_tf.config.flags import read_flag_file
from asthma_tf.runs import migration
from asthma_tf.runs.directory import RunDirectory
from asthma_tf.runs.evaluate import evaluate_model

CORPUS_FLAGS = {"data": "corpus/manifest.csv", "cache_dir": "cache"}
FROZEN_FLAGS = {"weights": "random", "width": 0.0625, "encoder": "yamnet", "freeze_encoder": True}


@pytest.fixture
def release_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return unpack_release(2, tmp_path)


def assert_predictions(release_directory, export_directory, expected):
    model = asthma_tf.load_model(export_directory, allow_unfamiliar=True)
    scores = list(model.score_files(list_submissions(release_directory, expected, model.metadata.modalities)))
    assert np.ptp(expected["probability"]) > 0.05
    np.testing.assert_allclose([score.probability for score in scores], expected["probability"], atol=1e-4)
    assert [score.prediction for score in scores] == expected["prediction"].tolist()


@pytest.mark.parametrize("name", ["frozen", "paper", "tuned", "study/selected"])
def test_stored_and_new_exports_give_stored_predictions(release_directory, name):
    run = asthma_tf.load_run(release_directory / name)
    assert run.metrics["people"] == read_metrics(run.path)["people"]
    assert run.people.equals(read_table(run.path / "people.csv"))
    if "folds" in run.metrics:
        expected = read_table(f"predicted_by_{run.path.name}.csv")
    else:
        expected = run.predictions.query("split == 'test'")
    for export_directory in (run.path / "export/1", run.export()):
        assert_predictions(release_directory, export_directory, expected)


def test_new_export_reproduces_threshold_of_bare_export(release_directory):
    new_export = asthma_tf.load_run(release_directory / "tuned").export(sensitivity=0.9)
    for export_directory in (release_directory / "exported", new_export):
        assert_predictions(release_directory, export_directory, read_table("predicted_by_exported.csv"))


@pytest.mark.parametrize("name", ["frozen", "from_frame"])
def test_evaluate_excludes_seen_people(release_directory, name):
    evaluate_model(release_directory / name, release_directory / "out", None, CORPUS_FLAGS)
    assert_stored_test_scores(release_directory / "out", release_directory / name)


def test_study_gives_stored_results_without_training(release_directory, capsys):
    expected = read_table("study/results.csv")
    flags = CORPUS_FLAGS | FROZEN_FLAGS | {"precision": "float32", "folds": 2}
    with console.log_to_stdout():
        study = asthma_tf.compare(study_dir="study", vary="layers=all,last", select=True, trials=1, **flags)
    assert capsys.readouterr().out.count("already finished") == 2
    columns = ["au_pr", "au_roc", "f1", "recall", "dev_au_roc", "au_roc_difference"]
    np.testing.assert_allclose(study.results[columns], expected[columns], atol=1e-9)


def test_stored_flags_disable_preprocessing_added_in_version3(release_directory):
    """Uses pretrained weights, for which the current defaults enable it."""
    path = release_directory / "tuned/run.flags"
    path.write_text(path.read_text().replace("weights=random", "weights=y.tflite").replace("0.0625", "1.0"))
    settings = resolve_settings(read_flag_file(path, migration.migrate_flag_file))
    assert not settings.augment
    assert not settings.equalise
    assert not settings.drop_pauses
    assert RunDirectory(path.parent).merge_stored_flags({})["equalise"] is False
