import dataclasses

import numpy as np
import pandas as pd
import pytest
from sklearn import linear_model
from support.assessments import build_table_evidence
from support.simulated_scores import (
    assign_ids,
    build_cross_validation,
    build_evidence,
    run_binary_checks,
    simulate_cohort,
    simulate_holdout,
    simulate_scores,
)

from asthma_tf.evaluation import baselines, confounding
from asthma_tf.evaluation.evidence import ScoredExamples


def test_training_rows_get_leave_one_out_predictions():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(40, 3))
    target = features[:, 0] + rng.normal(size=40) + 5
    actual = baselines.predict_out_of_sample(features, target, np.arange(30), np.arange(40))
    alpha = linear_model.RidgeCV(np.logspace(-2, 3, 8)).fit(features[:30], target[:30]).alpha_
    for index in (0, 17, 35):
        train = np.setdiff1d(np.arange(30), index)
        expected = linear_model.Ridge(alpha).fit(features[train], target[train]).predict(features[[index]])
        assert actual[index] + target[:30].mean() == pytest.approx(expected[0])


def test_visit_is_not_predicted_from_other_visits_of_same_person():
    person_indices = np.repeat(range(30), 8)
    features, target = np.eye(30)[person_indices], np.random.default_rng(0).normal(size=30)[person_indices]
    predictions = baselines.predict_out_of_sample(features, target, np.arange(240), person_indices)
    assert np.corrcoef(predictions, target)[0, 1] < 0.2


def test_baselines_do_not_depend_on_test_labels():
    evidence = build_cross_validation(simulate_scores(0, 100, 1))
    fold = evidence.folds[0]
    flipped_test = ScoredExamples(fold.test.rows.assign(label=1 - fold.test.rows["label"]))
    expected, actual = (
        baselines.fit_baselines(dataclasses.replace(evidence, folds=[dataclasses.replace(fold, test=test)]))
        for test in (fold.test, flipped_test)
    )
    np.testing.assert_equal(actual.baselines, expected.baselines)
    np.testing.assert_equal(actual.columns, expected.columns)


def test_noise_columns_do_not_degrade_combined_baseline():
    examples = simulate_scores(0, 300, 1.5)
    noise = {f"q{seed}": np.random.default_rng(seed).integers(0, 20, 300).astype(str) for seed in range(12)}
    examples = ScoredExamples(examples.rows.assign(**noise), examples.embeddings)
    checks = run_binary_checks(build_cross_validation(examples, tuple(noise), ()))
    assert checks.baselines["combined"].au_roc.value > checks.intervals["au_roc"].value - 0.03


def test_person_with_500_recordings_has_negligible_effect_on_metadata_baseline():
    evidence = simulate_holdout(0.8, 120)
    fold = evidence.folds[0]
    outlier = assign_ids(fold.train.iloc[[1] * 500].assign(participant="outlier", wheezy="no"))
    outlier_evidence = build_evidence([dataclasses.replace(fold, train=pd.concat([fold.train, outlier]))])
    expected = run_binary_checks(evidence).get_baseline_au_roc("metadata")
    actual = run_binary_checks(outlier_evidence).get_baseline_au_roc("metadata")
    assert actual == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(
    "compute_risk",
    [
        pytest.param(lambda age, smokes: (age - 50) / 12, id="linear"),
        pytest.param(lambda age, smokes: ((age - 50) / 16) ** 2 - 1.3, id="quadratic"),
        pytest.param(lambda age, smokes: (age - 50) / 8 * smokes, id="interaction"),
    ],
)
def test_function_of_metadata_has_no_gain_over_metadata(compute_risk):
    rng, gains = np.random.default_rng(0), []
    for _ in range(10):
        age, smokes = rng.integers(18, 83, 200), rng.integers(2, size=200)
        table = simulate_cohort(compute_risk(age, smokes), rng, age=age, smokes=smokes)
        evidence = build_table_evidence(table, ["age", "smokes", "sex"])
        checks = confounding.check_confounding(evidence, baselines.fit_baselines(evidence))
        gains += [checks.baselines[name].au_roc_gain for name in ("metadata", "combined")]
    assert np.mean([gain.value for gain in gains]) < 0.01
    assert all(gain.low <= 0 for gain in gains)
