"""The binary task's metrics, aggregation and calibration."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from sklearn import linear_model, metrics
from sklearn.metrics import balanced_accuracy_score, roc_curve
from support.simulated_scores import assign_ids, build_raw_rows, simulate_raw_scores

from asthma_tf.metrics import ranking
from asthma_tf.metrics.units import Unit
from asthma_tf.tasks import BINARY
from asthma_tf.tasks.binary import BinaryCalibration

SEEDS = st.integers(0, 10_000)


def fit_calibration(labels, raw):
    return BINARY.fit_calibration(build_raw_rows(labels, raw), Unit.PERSON)


def compute_logits(probabilities):
    return BINARY.add_scores(pd.DataFrame({"probability": probabilities}))["logit"]


@given(SEEDS, st.sampled_from([Unit.PERSON, Unit.RECORDING]))
def test_metrics_equal_scikit_learn_with_ties_and_weights(seed, unit):
    labels, raw = simulate_raw_scores(seed)
    participants = 2 * np.random.default_rng(seed).integers(0, 12, len(labels)) + labels
    weights = 1 / np.bincount(participants)[participants] if unit is Unit.PERSON else None
    arguments = {"y_true": labels, "y_pred": raw > 0.5, "sample_weight": weights}
    expected = {
        "au_pr": metrics.average_precision_score(labels, raw, sample_weight=weights),
        "au_roc": metrics.roc_auc_score(labels, raw, sample_weight=weights),
        "f1": metrics.f1_score(**arguments, average="macro"),
        "recall": metrics.recall_score(**arguments, average="macro"),
        "sensitivity": metrics.recall_score(**arguments),
        "specificity": metrics.recall_score(**arguments, pos_label=0),
        "ppv": metrics.precision_score(**arguments),
        "npv": metrics.precision_score(**arguments, pos_label=0),
        "prevalence": np.average(labels, weights=weights),
    }
    actual = BINARY.compute_metrics(build_raw_rows(labels, raw, participant=participants), unit)
    assert actual == pytest.approx(expected)


@given(SEEDS)
def test_raw_metrics_use_midpoint_with_best_f1(seed):
    labels, logits = simulate_raw_scores(seed, 12)
    values = np.unique(logits)
    f1_scores = {
        threshold: metrics.f1_score(labels, logits >= threshold, average="macro")
        for threshold in (values[1:] + values[:-1]) / 2
    }
    best_f1 = max(f1_scores.values())
    assert f1_scores[ranking.find_best_threshold(labels, logits, rule="f1")] == pytest.approx(best_f1)
    actual = BINARY.compute_raw_metrics(build_raw_rows(labels, logits), Unit.RECORDING)
    assert actual["f1"] == pytest.approx(best_f1)
    balanced_loss = metrics.log_loss(labels, special.expit(logits), sample_weight=1 + labels)
    assert actual["loss"] == pytest.approx(balanced_loss)


def test_areas_are_averaged_over_folds_and_decisions_are_pooled():
    labels, raw = np.array([0, 1, 0, 1, 1]), np.array([0.1, 0.2, 0.7, 0.8, 0.9])
    actual = BINARY.compute_metrics(build_raw_rows(labels, raw, fold=[1, 1, 2, 2, 2]), Unit.PERSON)
    assert actual["au_roc"] == 1
    assert actual["au_pr"] == 1
    assert actual["recall"] == pytest.approx((1 / 2 + 2 / 3) / 2)


def test_person_prediction_thresholds_mean_logit():
    rows = assign_ids(pd.DataFrame({"participant": list("babab"), "logit": [3.0, 1.0, -1.0, 2.0, 0.4]}))
    calibration = BinaryCalibration(scale=2.0, shift=-1.0, prevalence=0.3, raw_threshold=1.0)
    people = BINARY.aggregate_scores(rows, calibration)
    assert people["participant"].tolist() == ["b", "a"]
    assert people["prediction"].tolist() == [0, 1]
    assert people["recordings"].tolist() == [3, 2]
    np.testing.assert_allclose(people["probability"], special.expit([0.8, 1.5]))


def test_equal_scores_stay_tied_for_any_recording_count():
    rows = pd.DataFrame({"participant": np.repeat(range(30), range(1, 31)), "logit": 0.1, "prediction": 1})
    assert BINARY.aggregate_scores(assign_ids(rows))["logit"].nunique() == 1


def test_probabilities_of_zero_and_one_get_finite_ordered_logits():
    logits = compute_logits([0, 1e-200, 1e-9, 0.5, 1 - 1e-9, 1])
    assert np.isfinite(logits).all()
    assert (np.diff(logits) > 0).all()
    assert compute_logits([0.0, 1.0]).sum() == pytest.approx(0)


def test_person_with_500_recordings_has_negligible_effect_on_metrics_or_calibration():
    def compute_results(rows):
        calibration = BINARY.fit_calibration(rows, Unit.PERSON)
        rows = rows.assign(prediction=BINARY.compute_outputs(rows["raw"], calibration)["prediction"])
        return BINARY.compute_metrics(rows, Unit.PERSON) | calibration.get_operating_point()

    rows = build_raw_rows(*simulate_raw_scores(0, 240, 1.5, decimals=6)).loc[np.repeat(range(240), 2)]
    outlier = build_raw_rows(np.ones(500, int), np.random.default_rng(1).normal(-1, 1, 500), participant=-1)
    assert compute_results(pd.concat([rows, outlier])) == pytest.approx(compute_results(rows), abs=0.05)


def test_calibration_matches_logistic_regression_and_shifts_to_new_prevalence():
    labels, raw = simulate_raw_scores(0, 6000, decimals=6)
    raw = 4 * raw + 3
    calibration = fit_calibration(labels, raw)
    reference = linear_model.LogisticRegression(alpha=0).fit(raw[:, None], labels)
    assert calibration.scale == pytest.approx(reference.coef_.item(), rel=0.02)
    assert calibration.shift == pytest.approx(reference.intercept_.item(), rel=0.02)

    shifted = calibration.shift_to_prevalence(0.05)
    probabilities = shifted.compute_probability(raw)
    mean_probability = np.average(probabilities, weights=np.where(labels, 0.05, 0.95 / 2))
    assert mean_probability == pytest.approx(0.05, abs=0.002)
    expected_decisions = BINARY.compute_outputs(raw, calibration)["prediction"]
    np.testing.assert_array_equal(probabilities >= shifted.threshold, expected_decisions)


@given(SEEDS, st.sampled_from([-2.0, 0.0, 1.0, 40.0]), st.sampled_from([1e-6, 1e3]))
def test_calibration_is_scale_invariant_and_preserves_order_in_float32(seed, separation, scale):
    labels, raw = simulate_raw_scores(seed, 45, separation)
    expected = fit_calibration(labels, raw).compute_probability(raw)
    scaled = fit_calibration(labels, raw * scale)
    np.testing.assert_allclose(scaled.compute_probability(raw * scale), expected, atol=1e-4)
    probabilities = special.expit(scaled.apply(np.float32(np.unique(raw) * scale)))
    assert probabilities.dtype == np.float32
    assert (np.diff(probabilities) > 0).all()


def test_weak_model_calibrated_on_small_sample_has_brier_score_near_constant_model():
    test_labels, test_raw = simulate_raw_scores(0, 3000, separation=0.3, decimals=6)
    brier_scores = []
    for seed in range(1, 41):
        labels, raw = simulate_raw_scores(seed, 30, separation=0.3, decimals=6)
        probabilities = fit_calibration(labels, 3 * raw).compute_probability(3 * test_raw)
        brier_scores.append(np.mean((probabilities - test_labels) ** 2))
    assert np.mean(brier_scores) < test_labels.var() + 0.005


def test_uninformative_model_gives_probabilities_near_prevalence():
    deviations = []
    for seed in range(60):
        labels, raw = simulate_raw_scores(seed, 30, separation=0, decimals=6)
        deviations.append(fit_calibration(labels, raw).compute_probability(raw).std())
    assert np.mean(deviations) < 0.018


def test_constant_model_gives_prevalence():
    calibration = fit_calibration(simulate_raw_scores(0)[0], np.full(60, 0.1))
    outputs = BINARY.compute_outputs(np.array(0.1), calibration)
    assert outputs["probability"] == pytest.approx(1 / 3)
    assert outputs["prediction"] == 0


def test_threshold_reaches_target_sensitivity_on_new_people():
    """Each of 19 positives has four recordings, whose mean has a standard deviation of 0.5."""
    rng, participants = np.random.default_rng(0), np.repeat(np.arange(38), 4)
    sensitivities = []
    for _ in range(300):
        rows = build_raw_rows(participants % 2, rng.normal(participants % 2), participant=participants)
        calibration = BinaryCalibration(1, 0, 0.5, 0).fit_threshold(0.9, rows, Unit.PERSON)
        sensitivities.append(special.ndtr((1 - calibration.raw_threshold) / 0.5))
    assert np.mean(sensitivities) == pytest.approx(0.9, abs=0.012)


def test_balanced_threshold_is_more_sensitive_than_f1_at_low_prevalence():
    rng = np.random.default_rng(0)
    labels = (rng.random(4000) < 0.04).astype(int)
    raw = rng.normal(1.5 * labels)
    rows = assign_ids(pd.DataFrame({"participant": range(4000), "label": labels, "raw": raw}))

    def predict_labels(threshold_rule):
        calibration = BINARY.fit_calibration(rows, Unit.PERSON, threshold_rule=threshold_rule)
        return BINARY.compute_outputs(raw, calibration)["prediction"]

    false_positive_rates, true_positive_rates, _ = roc_curve(labels, raw)
    max_balanced_accuracy = (1 + (true_positive_rates - false_positive_rates).max()) / 2
    balanced_predictions = predict_labels("balanced")
    assert balanced_accuracy_score(labels, balanced_predictions) == pytest.approx(max_balanced_accuracy)
    assert balanced_predictions[labels == 1].mean() > 0.65
    assert predict_labels("f1")[labels == 1].mean() < 0.5
