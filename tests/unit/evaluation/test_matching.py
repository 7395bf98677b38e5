import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from support.assessments import check_table
from support.simulated_scores import simulate_raw_scores

from asthma_tf.evaluation import matching
from asthma_tf.evaluation.adjustment import Contrast
from asthma_tf.evaluation.association import Stratification, StratificationSet
from asthma_tf.evaluation.matching import Covariates
from benchmarks.coverage import create_sample


@given(st.integers(0, 10_000))
def test_overlap_weights_equal_scikit_learn_logistic_regression(seed):
    labels, scores = simulate_raw_scores(seed, 90)
    strata, terms = np.arange(90) // 30, np.column_stack([scores, scores**2])
    design = np.hstack([np.eye(3)[strata], terms])
    model = LogisticRegression(alpha=0, fit_intercept=False, solver="newton-cholesky").fit(design, labels)
    weights = matching.compute_overlap_weights(create_sample(labels), Covariates(strata, terms))
    np.testing.assert_allclose(weights, abs(labels - model.predict_proba(design)[:, 1]), atol=3e-3)


def test_number_that_separates_classes_leaves_too_few_people():
    numbers = np.random.default_rng(0).normal(size=2000)
    sample = create_sample((numbers > 0).astype(int))
    assert (
        matching.estimate_balanced_au_roc(
            sample, numbers, Covariates.from_numbers(numbers, sample.group_indices)
        ).sample_size
        < 10
    )


def test_matching_keeps_old_cases_beside_young_controls_and_removes_age():
    rng, labels = np.random.default_rng(0), np.repeat([1, 0], [120, 240])
    ages = np.where(rng.random(360) < 0.85 - 0.7 * labels, rng.uniform(19, 23, 360), rng.uniform(20, 80, 360))
    table = pd.DataFrame({"participant": range(360), "label": labels, "age": ages.round()})
    table = table.assign(sex=rng.choice(["f", "m"], 360), probability=special.expit((table["age"] - 35) / 9))
    checks = check_table(table)[0].checks
    assert checks.au_roc.value > 0.75
    assert checks.matching.people.positive == 120
    assert checks.matching.effective_people > 30
    assert checks.matching.au_roc.value == pytest.approx(0.5, abs=0.02)


def test_matching_across_folds_is_unbiased_and_invariant_to_fold_offsets():
    rng, au_rocs = np.random.default_rng(0), []
    sample = create_sample(np.repeat([1, 0], [33, 79]), fold_count=5)
    for _ in range(300):
        sites = rng.binomial(11, 0.45 + 0.1 * sample.labels)
        covariates = Covariates.from_strata(sites)
        au_rocs.append(
            matching.estimate_balanced_au_roc(sample, sites + rng.normal(0, 0.3, 112), covariates).value
        )
    assert np.mean(au_rocs) == pytest.approx(0.5, abs=0.01)
    shifted, unshifted = (
        matching.estimate_balanced_au_roc(sample, sites + offset * sample.folds, covariates)
        for offset in (100.0, 0.0)
    )
    assert shifted.value == unshifted.value


def test_association_equals_pearson_chi_squared_test():
    rng = np.random.default_rng(0)
    strata = rng.integers(8, size=500)
    labels = rng.binomial(1, 0.3 + 0.03 * strata)
    stratifications = StratificationSet([Stratification("x", strata)])
    z_score = stratifications.compute_association(np.arange(400), labels[:400, None])
    p_value = stats.chi2_contingency(pd.crosstab(strata[:400], labels[:400])).pvalue
    assert z_score.item() == pytest.approx(stats.norm.isf(p_value), abs=0.03)


def test_overlap_au_roc_equals_scikit_learn_and_has_jackknife_variance():
    rng = np.random.default_rng(0)
    strata = rng.integers(4, size=240)
    labels = rng.binomial(1, 0.15 + 0.2 * strata)
    scores = rng.normal(labels + strata)

    def compute_expected_au_roc(indices):
        prevalences = pd.Series(labels[indices]).groupby(strata[indices]).transform("mean")
        weights = abs(labels[indices] - prevalences)
        return roc_auc_score(labels[indices], scores[indices], sample_weight=weights)

    estimate = matching.estimate_balanced_au_roc(
        create_sample(labels), scores, Covariates.from_strata(strata)
    )
    assert estimate.value == pytest.approx(compute_expected_au_roc(np.arange(240)))
    replicates = [compute_expected_au_roc(np.delete(np.arange(240), index)) for index in range(240)]
    assert estimate.variance == pytest.approx(239 * np.var(replicates), rel=0.1)


def test_matching_on_sparse_strata_seldom_changes_independent_score_significantly():
    rng, significant_count = np.random.default_rng(0), 0
    for _ in range(200):
        sample = create_sample(rng.integers(2, size=200))
        covariates = Covariates(rng.permutation(200) % 70, rng.normal(size=(200, 20)))
        change = Contrast(sample, rng.normal(1.2 * sample.labels)).compute_adjusted_score(covariates).change
        significant_count += change.is_below(0) or change.is_above(0)
    assert significant_count <= 3
