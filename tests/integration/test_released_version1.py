"""Runs, studies and exports of format version 1 must open in every later release, with the same scores.

released/version1.tar.xz holds two runs, a study and their cache, which 08b50c3 created in /stored.
"""

import shutil

import numpy as np
import pytest
from scipy import special
from support import read_table, run_command, skip_export
from support.releases import assert_stored_test_scores, list_submissions, unpack_release

import asthma_tf
from asthma_tf import console

MANIFEST = "corpus/manifest.csv"
FLAGS = {"cache_dir": "cache", "weights": "random", "width": 0.015625, "precision": "float32"}


@pytest.fixture
def release_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return unpack_release(1, tmp_path)


def assert_same_ranking(actual_file, expected_file):
    """Requires equal decisions, and logits that differ by at most a scale and a shift in each fold."""
    actual, expected = read_table(actual_file), read_table(expected_file)
    columns = ["participant", "split", "label", "prediction"]
    assert actual[columns].equals(expected[columns])
    for _, fold_rows in actual.groupby(actual.get("fold", np.zeros(len(actual)))):
        logits = special.logit([fold_rows["probability"], expected["probability"][fold_rows.index]])
        assert np.corrcoef(logits)[0, 1] > 0.9999


@pytest.mark.parametrize("name", ["run", "folds"])
def test_stored_and_new_exports_give_stored_predictions(release_directory, name):
    run = asthma_tf.load_run(release_directory / name)
    expected = read_table(run.path / "predictions.csv")
    expected = expected[expected["fold"] == 1] if "fold" in expected else expected
    run.export()
    for version in ("1", "2"):
        model = asthma_tf.load_model(run.path / "export" / version)
        scores = model.score_files(list_submissions(release_directory, expected, model.metadata.modalities))
        np.testing.assert_allclose(
            [score.probability for score in scores], expected["probability"], atol=1e-4
        )


def test_evaluate_command_excludes_seen_people(release_directory):
    result = run_command("evaluate", model="run", data=MANIFEST, cache_dir="cache", out="out")
    assert result.returncode == 0, result.stderr
    assert_stored_test_scores(release_directory / "out", release_directory / "run")


@skip_export()
def test_original_flags_extend_run(release_directory):
    asthma_tf.fit(MANIFEST, "run", ssl="rr", batch_size=4, epochs=4, **FLAGS)
    assert_same_ranking("run/predictions.csv", "predictions_after_4_epochs.csv")


def test_train_command_reproduces_run_from_stored_flags_and_cache(release_directory):
    result = run_command("train", flagfile="folds/run.flags", run_dir="repeated")
    assert result.returncode == 0, result.stderr
    assert_same_ranking("repeated/predictions.csv", "folds/predictions.csv")


@skip_export()
def test_study_retrains_deleted_run_and_gives_stored_results(release_directory, capsys):
    expected = read_table("study/results.csv")
    shutil.move("study/same", "deleted")
    # A deleted run has no stored flags, so its flag file must state the defaults of version 1.
    shutil.copy("deleted/trial1/run.flags", "same.flags")
    with console.log_to_stdout():
        study = asthma_tf.compare(
            MANIFEST, ["mixed.flags", "same.flags"], "study", epochs=1, trials=1, **FLAGS
        )
    assert capsys.readouterr().out.count("already finished") == 1
    assert_same_ranking("study/same/trial1/predictions.csv", "deleted/trial1/predictions.csv")
    columns = ["au_pr", "au_roc", "f1", "recall", "au_roc_difference"]
    np.testing.assert_allclose(study.results[columns], expected[columns])
