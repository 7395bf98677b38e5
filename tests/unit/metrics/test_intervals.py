import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support.simulated_scores import build_raw_rows, simulate_raw_scores

from asthma_tf.evaluation import matching
from asthma_tf.metrics import intervals, variance
from asthma_tf.metrics.intervals import Scale
from asthma_tf.metrics.ranking import ConfusionMatrix
from asthma_tf.metrics.registry import AU_ROC
from asthma_tf.metrics.units import Unit
from asthma_tf.metrics.variance import Sample
from benchmarks.coverage import create_sample


def compute_au_roc_interval(labels, scores, recordings_per_person=1):
    rows = pd.concat([build_raw_rows(labels, scores)] * recordings_per_person)
    return AU_ROC.compute_interval(Sample.from_rows(rows, Unit.PERSON), rows)


def compute_posterior_interval(confusion, name):
    labels = np.repeat([0, 0, 1, 1], confusion.to_array().astype(int))
    return intervals.compute_posterior_interval(confusion, name, create_sample(labels))


def test_repeated_recordings_do_not_narrow_interval():
    base_interval = compute_au_roc_interval(*simulate_raw_scores(0, 90))
    repeated_interval = compute_au_roc_interval(*simulate_raw_scores(0, 90), recordings_per_person=5)
    assert repeated_interval.low == pytest.approx(base_interval.low)
    assert repeated_interval.high == pytest.approx(base_interval.high)
    large_interval = compute_au_roc_interval(*simulate_raw_scores(0, 450))
    assert base_interval.high - base_interval.low > 1.8 * (large_interval.high - large_interval.low)


def test_perfect_au_roc_has_nonzero_interval_width():
    assert 0.85 < compute_au_roc_interval(*simulate_raw_scores(0, separation=50)).low < 0.99


def test_interval_requires_ten_people_in_minority_class():
    assert not compute_au_roc_interval(*simulate_raw_scores(0, 27)).has_bounds
    assert compute_au_roc_interval(*simulate_raw_scores(0, 30)).has_bounds


@given(st.integers(0, 10_000), st.sampled_from([-50, -2, 0, 3, 50]), st.sampled_from([1, 5]))
def test_intervals_contain_their_value_and_stay_in_range(seed, separation, fold_count):
    labels, model_scores = simulate_raw_scores(seed, separation=separation)
    sample, score_arrays = create_sample(labels, fold_count), (model_scores, np.zeros(60))
    model, constant = (variance.estimate_au_roc(sample, scores) for scores in score_arrays)
    matched = matching.estimate_balanced_au_roc(
        sample, model_scores, matching.Covariates.from_strata(np.arange(60) % 2)
    )
    estimates = [(au_roc, Scale.AU_ROC) for au_roc in (model, constant, matched)]
    estimates += [(variance.estimate_au_pr(sample, scores), Scale.AU_PR) for scores in score_arrays]
    for estimate, scale in estimates:
        interval = intervals.compute_interval(estimate, scale)
        assert 0 <= interval.low <= interval.value <= interval.high <= 1
        assert interval.low < interval.high
    gain = intervals.compute_difference_interval(model, constant, Scale.AU_ROC)
    assert -1 <= gain.low <= gain.value <= gain.high <= 1


def test_sensitivity_has_jeffreys_interval():
    interval = compute_posterior_interval(ConfusionMatrix(40, 5, 8, 6), "sensitivity")
    assert (interval.low, interval.high) == pytest.approx(stats.beta.interval(0.95, 6.5, 8.5), abs=0.01)


def test_no_positive_predictions_give_zero_sensitivity_and_no_ppv():
    confusion = ConfusionMatrix(45, 0, 14, 0)
    assert compute_posterior_interval(confusion, "sensitivity").low == 0
    assert compute_posterior_interval(confusion, "ppv").format() == "none"
