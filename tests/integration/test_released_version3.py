"""Runs, studies and exports that c7868fc stored must open in every later release, with the same scores.

released/version3.tar.xz holds these, from narrow encoders with random weights:
  frozen       a probe on speech and cough with every preprocessing step, on one split
  paper        the paper's head, on one split
  tuned        fine-tuned with rr under two folds, and then on everyone
  regression, classes, visits    a probe for each, under two folds
  study        two frozen variants, with --select
  exported     a bare export of `tuned`, with --sensitivity=0.9
  calibrated   a bare export of `tuned`, with --calibrate_on
  prepared     the output of `prepare`
  predicted_by_NAME.csv    the output of `predict` for the models that were fitted on everyone
"""

import shutil

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from support import skip_export
from support.releases import list_submissions, unpack_release

import asthma_tf
from asthma_tf.model import pooling
from asthma_tf.runs import loading
from asthma_tf.runs.directory import RunDirectory
from asthma_tf.training import checkpoints

FROZEN_FLAGS = {"weights": "random", "width": 0.0625, "encoder": "yamnet", "freeze_encoder": True}


@pytest.fixture(scope="module")
def release_directory(tmp_path_factory):
    return unpack_release(3, tmp_path_factory.mktemp("version3"))


def assert_stored_predictions(release_directory, export_directory, name):
    expected = pd.read_csv(release_directory / f"predicted_by_{name}.csv")
    model = asthma_tf.load_model(export_directory, allow_unfamiliar=True)
    scores = list(model.score_files([release_directory / path for path in expected["path"]]))
    actual = model.build_output_table(scores)[expected.columns[2:]]
    pd.testing.assert_frame_equal(actual, expected.iloc[:, 2:], check_dtype=False, atol=1e-4)


@pytest.mark.parametrize("name", ["tuned", "regression", "classes", "visits", "study/selected"])
def test_stored_and_new_exports_give_stored_predictions(release_directory, name):
    run = asthma_tf.load_run(release_directory / name)
    for export_directory in (run.path / "export/1", run.export()):
        assert_stored_predictions(release_directory, export_directory, run.path.name)


@pytest.mark.parametrize("name", ["tuned", "classes", "frozen", "paper"])
def test_migrated_weights_give_stored_embeddings(release_directory, name):
    run = RunDirectory(release_directory / name)
    weights = checkpoints.read_arrays(run.weights_file)
    network = loading.load_network(
        loading.read_model_metadata(run.model_file), weights, run.encoder_directory
    )
    shape = network.modality_count, 5, pooling.get_feature_count(network.encoders[0])
    features = list(tf.constant(np.random.default_rng(0).random(shape), tf.float32))
    stored_graph = tf.saved_model.load(str(run.path / "export/1")).graph
    for actual, expected in zip(network.compute_scores(features), stored_graph.score(features), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("name", ["exported", "calibrated"])
def test_bare_export_gives_stored_predictions(release_directory, name):
    assert_stored_predictions(release_directory, release_directory / name, name)


def test_two_modality_export_gives_stored_test_scores(release_directory):
    run = asthma_tf.load_run(release_directory / "frozen")
    expected = run.predictions.query("split == 'test'")
    submissions = list_submissions(release_directory, expected, ("speech", "cough"))
    scores = asthma_tf.load_model(run.path, allow_unfamiliar=True).score_files(submissions)
    np.testing.assert_allclose([score.probability for score in scores], expected["probability"], atol=1e-4)


def test_visit_run_exports_with_new_sensitivity(release_directory, tmp_path):
    run = asthma_tf.load_run(release_directory / "visits")
    model = asthma_tf.load_model(run.export(export_dir=tmp_path, sensitivity=0.9))
    validation = pd.read_csv(run.path / "model/calibration.csv").query("label == 1")
    assert (validation["raw"] >= model.metadata.calibration.raw_threshold).mean() == pytest.approx(34 / 36)


@skip_export()
def test_paper_run_resumes_for_more_epochs(release_directory, tmp_path):
    run_directory = shutil.copytree(release_directory / "paper", tmp_path / "paper")
    stored_history = pd.read_csv(run_directory / "history.csv")
    asthma_tf.fit(
        release_directory / "visit_corpus/people.csv",
        run_directory,
        flagfile=run_directory / "run.flags",
        epochs=3,
    )
    history = pd.read_csv(run_directory / "history.csv")
    assert history["epoch"].tolist() == [1, 2, 3]
    pd.testing.assert_frame_equal(history[:2], stored_history)


def test_finished_run_is_reused_without_flags(release_directory, tmp_path):
    run_directory = shutil.copytree(release_directory / "frozen", tmp_path / "frozen")
    modified_time = (run_directory / "metrics.json").stat().st_mtime_ns
    assert (
        asthma_tf.fit(None, run_directory).metrics == asthma_tf.load_run(release_directory / "frozen").metrics
    )
    assert (run_directory / "metrics.json").stat().st_mtime_ns == modified_time


def test_study_gives_stored_results_without_training(release_directory, tmp_path):
    study_directory = shutil.copytree(release_directory / "study", tmp_path / "study")
    expected = pd.read_csv(study_directory / "results.csv")
    weights_file = study_directory / "layers=all/trial1/model/weights.npz"
    modified_time = weights_file.stat().st_mtime_ns
    study = asthma_tf.compare(
        release_directory / "visit_corpus/people.csv",
        study_dir=study_directory,
        vary={"layers": ["all", "last"]},
        select=True,
        folds=2,
        trials=1,
        cache_dir=release_directory / "cache",
        **FROZEN_FLAGS,
    )
    assert weights_file.stat().st_mtime_ns == modified_time
    pd.testing.assert_frame_equal(study.results, expected)
