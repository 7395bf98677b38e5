"""A fit depends only on its training examples, and a fine-tuned model has its own calibration and metrics."""

import dataclasses

import numpy as np
import pytest
from sklearn.metrics import log_loss
from support import read_metrics, read_table, skip_export, train_run
from support.recipe_fits import FoldRunner, get_weight_arrays, load_dataset

from asthma_tf.training.engine import Weights

FINE_TUNE_FLAGS = {"head": "probe", "encoder": "yamnet", "ssl": "rr", "epochs": 1, "folds": 2}


@pytest.fixture(scope="module")
def fine_tune_runner(tiny_flags):
    return FoldRunner(load_dataset(tiny_flags | FINE_TUNE_FLAGS | {"aux": "multitask"}))


@pytest.fixture
def probe_runner(probe_flags):
    return FoldRunner(load_dataset(probe_flags | {"modality": "speech,cough", "folds": 2}))


@pytest.fixture
def paper_runner(tiny_flags):
    return FoldRunner(load_dataset(tiny_flags | {"folds": 2}))


def test_fold_does_not_depend_on_previous_fine_tuned_fold(fine_tune_runner, tmp_path):
    reused_runner, new_runner = fine_tune_runner, FoldRunner(fine_tune_runner.plan.dataset)
    previous_model = reused_runner.fit_fold(0, tmp_path / "previous")
    previous_scores = reused_runner.score_test_set(0, previous_model)
    actual_model = reused_runner.fit_fold(1, tmp_path / "actual")
    expected_model = new_runner.fit_fold(1, tmp_path / "expected")

    previous_encoder = previous_model.weights.encoder
    assert any(
        (previous_encoder[name] != array).any() for name, array in actual_model.weights.encoder.items()
    )
    for name, expected in get_weight_arrays(expected_model).items():
        np.testing.assert_allclose(get_weight_arrays(actual_model)[name], expected, atol=1e-6)
    actual_logits = reused_runner.score_test_set(1, actual_model)["logit"]
    np.testing.assert_allclose(
        actual_logits, new_runner.score_test_set(1, expected_model)["logit"], atol=1e-4
    )
    assert reused_runner.score_test_set(0, previous_model).equals(previous_scores)


@pytest.mark.parametrize("recipe", ["probe", "fine_tune", "paper"])
def test_flipping_test_labels_of_fold_does_not_change_its_scores(recipe, request, tmp_path):
    runner = request.getfixturevalue(f"{recipe}_runner")
    dataset = runner.plan.dataset
    recordings, split = dataset.cohort.all_recordings, dataset.folds[0]
    is_test = recordings.index.isin(split.index[split == "test"])
    flipped_recordings = recordings.assign(label=recordings["label"].mask(is_test, 1 - recordings["label"]))
    flipped_cohort = dataclasses.replace(dataset.cohort, all_recordings=flipped_recordings)

    flipped_runner = FoldRunner(dataclasses.replace(dataset, cohort=flipped_cohort), runner.scorer)
    expected = runner.score_test_set(0, runner.fit_fold(0, tmp_path / "original"))
    actual = flipped_runner.score_test_set(0, flipped_runner.fit_fold(0, tmp_path / "flipped"))
    assert (actual["label"] != expected["label"]).all()
    assert actual.drop(columns="label").equals(expected.drop(columns="label"))


def test_flipping_test_labels_in_manifest_does_not_change_model(paper_run, tiny_flags, tmp_path):
    def load_manifest(path, recordings):
        recordings.to_csv(path, index=False)
        return load_dataset(tiny_flags | {"data": path, "epochs": 1, "thin": "train"})

    recordings = read_table(paper_run / "recordings.csv").rename(columns={"label": "asthma"})
    flipped_recordings = recordings.assign(asthma=recordings["asthma"] ^ (recordings["split"] == "test"))
    runner = FoldRunner(load_manifest(tmp_path / "original.csv", recordings))
    flipped_runner = FoldRunner(load_manifest(tmp_path / "flipped.csv", flipped_recordings), runner.scorer)
    expected_model = runner.fit_fold(0, tmp_path / "original")
    actual_model = flipped_runner.fit_fold(0, tmp_path / "flipped")

    expected = runner.predict_held_out(0, expected_model)
    actual = flipped_runner.predict_held_out(0, actual_model)
    assert (actual["label"] != expected["label"]).equals(expected["split"] == "test")
    assert actual.drop(columns="label").equals(expected.drop(columns="label"))
    np.testing.assert_equal(get_weight_arrays(actual_model), get_weight_arrays(expected_model))
    assert actual_model.calibration == expected_model.calibration


def test_input_of_paper_head_is_standardised_on_training_examples(paper_runner, tmp_path):
    model, examples = paper_runner.fit_fold(0, tmp_path), paper_runner.plan.fits[0].examples
    train = examples.filter(~examples.rows["participant"].isin(model.validation.rows["participant"]))
    standardiser = {name: array for name, array in model.weights.head.items() if "standardiser" in name}
    embeddings = paper_runner.scorer.compute_outputs(Weights(standardiser), train, "").embeddings
    np.testing.assert_allclose(embeddings.mean(axis=0), 0, atol=1e-3)
    assert embeddings.var(axis=0).mean() == pytest.approx(1, abs=1e-3)


def test_fine_tuned_model_is_recalibrated_to_its_own_scale(tiny_flags, tmp_path):
    flags = tiny_flags | FINE_TUNE_FLAGS | {"epochs": 3, "head_learning_rate": 1e-2, "seed": 1}
    runner = FoldRunner(load_dataset(flags))

    def compute_test_loss(model):
        scores = runner.score_test_set(0, model)
        return log_loss(scores["label"], scores["probability"])

    model = runner.fit_fold(0, tmp_path)
    model_with_probe_calibration = dataclasses.replace(model, calibration=model.starting_probe.calibration)
    assert compute_test_loss(model) < compute_test_loss(model_with_probe_calibration) / 2


@skip_export()
def test_fine_tuned_model_is_kept_and_compared_with_starting_probe(probe_flags, probe_run, tmp_path):
    """An excessive learning rate makes the model worse than its probe, which the report must state."""
    run = train_run(tmp_path, probe_flags, ssl="rr", epochs=1, head_learning_rate=10.0, final_fit=False)
    metrics, probe_au_roc = read_metrics(run), read_metrics(probe_run)["people"]["au_roc"]
    comparison = metrics["checks"]["starting_probe"]
    assert comparison["au_roc"]["value"] == pytest.approx(probe_au_roc)
    assert comparison["au_roc_gain"]["value"] == pytest.approx(metrics["people"]["au_roc"] - probe_au_roc)
    assert metrics["people"]["au_roc"] < probe_au_roc - 0.05
    assert metrics["validation_source"] == "starting probe"
    assert metrics["fine_tuning"][0] in (run / "report.html").read_text().replace("&#39;", "'")
