import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import r2_score
from support.assessments import check_table

from benchmarks import task_coverage


def simulate_sites(rng):
    """Returns 150 people in three folds, whose mean labels differ."""
    folds = np.arange(150) % 3
    return pd.DataFrame({"participant": range(150), "fold": folds, "label": rng.normal(2 + folds, 0.4)})


def test_constant_does_not_outperform_mean_if_folds_differ():
    table = simulate_sites(np.random.default_rng(0)).assign(estimate=3.0)
    baseline = check_table(table)[0].checks.baselines["mean"]
    assert baseline.rmse.value == pytest.approx(table["label"].std(ddof=0))
    assert not baseline.rmse_gain.is_above(0)


def test_metadata_baseline_keeps_its_accuracy_if_folds_differ_in_metadata():
    rng, folds = np.random.default_rng(0), np.arange(300) % 2
    heights = rng.normal(160 + 14 * folds, 9)
    labels = rng.normal(heights / 20 - 5, 0.2)
    table = pd.DataFrame({"participant": range(300), "fold": folds, "height": heights, "label": labels})
    baseline = check_table(table.assign(estimate=rng.normal(labels, 0.28)))[0].checks.baselines["metadata"]
    assert baseline.rmse.value < 0.25


def test_icc_ignores_offsets_of_folds_that_are_too_small_to_score():
    rng, participants = np.random.default_rng(0), np.arange(200) // 2
    labels = (participants < 40) & ((participants % 5 > 0) | (participants == 0))
    rows = pd.DataFrame({"participant": participants, "fold": participants % 5, "label": labels.astype(int)})
    assessment = check_table(rows.assign(probability=rng.normal(0.2 + 0.1 * rows["fold"], 1e-3)))[0]
    assert assessment.evidence.is_pooled
    assert assessment.repeatability.icc.low < 0 < assessment.repeatability.icc.high


def test_r2_and_correlation_give_no_credit_for_differences_between_folds():
    rng = np.random.default_rng(0)
    table = simulate_sites(rng)
    table["estimate"] = rng.normal(2 + table["fold"], 0.1)
    scores = check_table(table)[0].scores["people"]
    labels, estimates = (
        table[name] - table.groupby("fold")[name].transform("mean") for name in ("label", "estimate")
    )
    assert scores["pearson"] == pytest.approx(stats.pearsonr(labels, estimates).statistic)
    assert scores["r2"] == pytest.approx(r2_score(labels, labels + table["estimate"] - table["label"]))
    assert scores["r2"] < 0


@pytest.mark.parametrize("expected_icc", [0, 0.8])
def test_icc_ignores_offset_and_scale_of_each_fold(expected_icc):
    rng = np.random.default_rng(0)
    rows = pd.concat([simulate_sites(rng)] * 2)
    scores = rng.normal(np.tile(rng.normal(0, expected_icc**0.5, 150), 2), (1 - expected_icc) ** 0.5)
    rows["estimate"] = 3 + 0.1 * rows["fold"] + scores * 1e-3 * (1 + rows["fold"])
    icc = check_table(rows)[0].repeatability.icc
    assert icc.value == pytest.approx(stats.pearsonr(scores[:150], scores[150:]).statistic, abs=0.02)
    assert icc.low < expected_icc < icc.high


def test_error_intervals_cover_90_percent_for_log_normal_labels():
    assert min(task_coverage.measure_skewed_coverage(100, 400).values()) >= 0.9


def test_prediction_interval_from_10_people_covers_90_percent():
    assert task_coverage.measure_prediction_coverage(10, 400) == pytest.approx(0.9, abs=0.02)
