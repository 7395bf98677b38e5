"""All binary checks, on simulated scores with known effect sizes."""

import dataclasses

import numpy as np
import pytest
from scipy import special, stats
from sklearn import linear_model, metrics
from sklearn.metrics import confusion_matrix, f1_score
from support.simulated_reports import (
    get_cross_validation_report,
    get_score_table_report,
    simulate_score_table,
)
from support.simulated_scores import (
    IDENTITY_CALIBRATION,
    build_cross_validation,
    build_evidence,
    check_test_rows,
    render_findings,
    run_binary_checks,
    simulate_holdout,
    simulate_scores,
)

from asthma_tf.evaluation.binary import Kind
from asthma_tf.evaluation.evidence import FoldResult, ScoredExamples
from asthma_tf.evaluation.findings import Remedy
from asthma_tf.metrics.units import Unit


@pytest.mark.parametrize("design", ["holdout", "external", "cross_validation"])
def test_checks_recover_simulated_effects(design):
    if design == "cross_validation":
        checks = run_binary_checks(build_cross_validation(simulate_scores(0, 400, 0.8)))
    else:
        checks = run_binary_checks(simulate_holdout(0.8, external=design == "external"))
    au_rocs = {name: baseline.au_roc.value for name, baseline in checks.baselines.items()}
    expected = {"metadata": 0.85, "recording": 0.76, "background": 0.5, "combined": 0.9}
    assert au_rocs == pytest.approx(expected, abs=0.07)
    assert next(iter(checks.columns)) == "wheezy"
    text = " ".join(render_findings(checks))
    assert "the model is worse. Adding the audio to the metadata improves" in text
    assert checks.probes["sex"] > 0.97
    assert checks.probes["language"] == pytest.approx(0.5, abs=0.15)
    assert [subgroup.answer for subgroup in checks.subgroups if subgroup.au_roc is None] == ["rare"]
    assert checks.calibration.slope == pytest.approx(1, abs=0.25)
    assert checks.calibration.intercept == pytest.approx(0, abs=0.15)
    for balance in checks.matching.balance:
        assert balance.positive_after == pytest.approx(balance.negative_after)


def test_cross_validation_widens_intervals_and_matches_same_people():
    examples = simulate_scores(0, 400, 0.8)
    examples.rows["town"] = np.random.default_rng(0).integers(0, 60, 400).astype(str)
    single_split = check_test_rows(examples.rows, (), ("town",))
    cross_validated = run_binary_checks(build_cross_validation(examples, (), ("town",)))
    for name in ("au_roc", "f1"):
        narrow, wide = single_split.intervals[name], cross_validated.intervals[name]
        assert (wide.high - wide.low) / (narrow.high - narrow.low) == pytest.approx(np.sqrt(2), rel=0.1)
    assert cross_validated.matching.people == single_split.matching.people


@pytest.mark.parametrize("person_count", [2, 3, 12])
@pytest.mark.parametrize("external", [False, True])
def test_insufficient_sample_size_gives_no_verdict(person_count, external):
    checks = run_binary_checks(simulate_holdout(3, person_count, external))
    (finding,) = checks.collect_findings("", {})
    assert finding.kind is Kind.TOO_FEW_PEOPLE
    assert finding.remedy is Remedy.DO_NOT_QUOTE
    (sentence,) = render_findings(checks)
    assert sentence.startswith("Cannot tell")
    assert "Do not quote" in sentence


def test_threshold_table_matches_people_csv():
    report = get_score_table_report()
    people, rows = report.tables["people"], report.metrics["checks"]["thresholds"]
    assert len(rows) == 21
    for row in rows[2:-2]:
        odds = row["threshold"] / (1 - row["threshold"])
        counts = confusion_matrix(people["label"], people["probability"] >= row["threshold"])
        (true_negatives, false_positives), (false_negatives, true_positives) = counts
        expected = {
            "threshold": row["threshold"],
            "sensitivity": true_positives / (true_positives + false_negatives),
            "specificity": true_negatives / (true_negatives + false_positives),
            "ppv": true_positives / (true_positives + false_positives),
            "npv": true_negatives / (true_negatives + false_negatives),
            "net_benefit": (true_positives - false_positives * odds) / 300,
        }
        assert row == pytest.approx(expected)


def test_calibration_intervals_match_logistic_regression():
    report = get_score_table_report()
    labels, probabilities = report.tables["people"]["label"], report.tables["people"]["probability"]
    design = np.column_stack([special.logit(probabilities), np.ones(300)])
    model = linear_model.LogisticRegression(alpha=0, fit_intercept=False).fit(design, labels)
    information = (design.T * model.predict_proba(design).prod(axis=1)) @ design
    standard_error = np.sqrt(np.linalg.inv(information)[0, 0])
    intervals = report.metrics["checks"]["calibration"]["intervals"]
    expected_slope = model.coef_[0, 0] + np.array([0, -1.96, 1.96]) * standard_error
    assert list(intervals["slope"].values()) == pytest.approx(expected_slope, abs=0.04)
    brier, expected_margin = intervals["brier"], 1.96 * stats.sem((probabilities - labels) ** 2)
    assert np.log(brier["value"] / brier["low"]) == pytest.approx(expected_margin / brier["value"], rel=0.01)
    assert 1 < (brier["high"] - brier["value"]) / expected_margin < 1.25  # the errors are skewed


def test_repeatability_has_one_way_icc_and_discordant_pairs():
    report = get_score_table_report()
    repeatability = report.metrics["checks"]["repeatability"]
    pairs = special.logit(simulate_score_table()["probability"].to_numpy()).reshape(2, 300).T
    f_statistic = stats.f_oneway(*pairs).statistic
    discordant_count = np.sum((pairs[:, 0] > 0) != (pairs[:, 1] > 0))
    assert repeatability["icc"]["value"] == pytest.approx((f_statistic - 1) / (f_statistic + 1))
    assert repeatability["icc"]["low"] < 2.25 / 3.25 < repeatability["icc"]["high"]
    assert repeatability["differing_pairs"] == pytest.approx(discordant_count / 300)
    assert f"happened in {discordant_count} of" in report.html


def test_recording_unit_gives_unweighted_scores():
    evidence = get_cross_validation_report().assessment.evidence
    recording_metrics = dataclasses.replace(evidence, unit=Unit.RECORDING).compute_metrics()
    person_metrics = dataclasses.replace(evidence, unit=Unit.PERSON).compute_metrics()
    rows = evidence.test_recordings
    unweighted_f1 = f1_score(rows["label"], rows["prediction"], average="macro")
    assert recording_metrics["test"]["f1"] == pytest.approx(unweighted_f1)
    assert person_metrics["test"]["f1"] != pytest.approx(unweighted_f1)
    assert recording_metrics["people"] == person_metrics["people"]


def test_stated_prevalence_applies_to_thresholds_and_predictive_values():
    rows = simulate_scores(0, 400, 1.5).rows
    rows = rows.assign(
        logit=rows["logit"] + special.logit(0.05),
        probability=special.expit(rows["logit"] + special.logit(0.05)),
    )
    calibration = IDENTITY_CALIBRATION.shift_to_prevalence(0.05)
    evidence = dataclasses.replace(
        build_evidence([FoldResult(ScoredExamples(rows), calibration=calibration)]), stated_prevalence=0.05
    )
    checks, weights = run_binary_checks(evidence), np.where(rows["label"], 0.05, 0.95)
    (row,) = (row for row in checks.thresholds if row.threshold == 0.2)
    true_neg, false_pos, false_neg, true_pos = metrics.confusion_matrix(
        rows["label"], rows["probability"] >= 0.2, sample_weight=weights, normalize="all"
    ).ravel()
    expected = [
        true_pos / 0.05,
        true_pos / (true_pos + false_pos),
        true_neg / (true_neg + false_neg),
        true_pos - false_pos / 4,
    ]
    assert [row.sensitivity, row.ppv, row.npv, row.net_benefit] == pytest.approx(expected)
    for name, label in [("ppv", 1), ("npv", 0)]:
        expected = metrics.precision_score(
            rows["label"], rows["prediction"], pos_label=label, sample_weight=weights
        )
        assert evidence.compute_metrics()["people"][name] == pytest.approx(expected)
        assert checks.intervals[name].value == pytest.approx(expected)
        assert checks.intervals[name].low < expected < checks.intervals[name].high
