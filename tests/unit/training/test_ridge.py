import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import linear_model, metrics

from asthma_tf.training import ridge


def generate_problem(seed, person_count=24, feature_count=40, effect_size=0.5):
    """Returns the features, labels, person ids and weights of one to three examples per person."""
    rng = np.random.default_rng(seed)
    person_ids = np.repeat(np.arange(person_count), rng.integers(1, 4, person_count))
    labels = person_ids % 2
    features = rng.normal(5, 1, (person_count, feature_count))[person_ids]
    features += rng.normal(effect_size * labels[:, None], 0.3, features.shape)
    return features.astype(np.float32), labels, person_ids, 1 / np.bincount(person_ids)[person_ids]


def solve_problem(features, labels, person_ids, weights):
    """Returns the scaled features and the ridge solution."""
    read_rows = features.__getitem__
    statistics = ridge.compute_feature_statistics(read_rows, weights, [features.shape[1] - 10, 10])
    mean, gain = statistics.mean, statistics.compute_balanced_gain([1, 1])
    return (features - mean) * gain, ridge.fit_ridge(read_rows, mean, gain, labels, person_ids, weights)


@given(st.integers(0, 1000))
def test_direction_and_held_out_scores_match_scikit_learn(seed):
    features, labels, person_ids, weights = generate_problem(seed, 8)
    scaled_features, solution = solve_problem(features, labels, person_ids, weights)
    reference = linear_model.Ridge(solution.alpha).fit(scaled_features, labels, weights)
    np.testing.assert_allclose(solution.direction, reference.coef_, atol=1e-4)
    for person_id in np.unique(person_ids):
        is_train = person_ids != person_id
        reference.fit(scaled_features[is_train], labels[is_train], weights[is_train])
        expected = reference.predict(scaled_features[~is_train])
        expected -= np.average(labels[is_train], weights=weights[is_train])
        np.testing.assert_allclose(solution.held_out_scores[~is_train], expected, atol=1e-4)


def test_balanced_gain_divides_variance_by_block_weight():
    features, _, _, weights = generate_problem(0)
    features[:, 30:] *= 1000
    statistics = ridge.compute_feature_statistics(features.__getitem__, weights, [30, 10])
    scaled_features = (features - statistics.mean) * statistics.compute_balanced_gain([3, 1])
    variances = np.average(scaled_features**2, 0, weights)
    np.testing.assert_allclose([variances[:30].sum(), variances[30:].sum()], [0.75, 0.25], rtol=1e-3)


def test_large_cohort_is_read_in_chunks_and_matches_exact_solution(monkeypatch):
    features, labels, person_ids, weights = generate_problem(0, 400, 30)
    scaled_features, expected = solve_problem(features, labels, person_ids, weights)
    monkeypatch.setattr(ridge, "MAX_BASIS_SIZE", 100)
    monkeypatch.setattr(ridge, "_MATMUL_CHUNK_SIZE", 50)
    chunk_sizes = []

    def read_rows(indices):
        chunk_sizes.append(len(indices))
        return scaled_features[indices].astype(np.float32)

    actual = ridge.fit_ridge(read_rows, np.zeros(30), np.ones(30), labels, person_ids, weights)
    assert max(chunk_sizes) == 50
    np.testing.assert_allclose(actual.held_out_scores, expected.held_out_scores, atol=1e-3)
    np.testing.assert_allclose(actual.direction, expected.direction, atol=1e-3)


def test_held_out_scores_are_at_chance_without_signal_despite_repeated_people():
    au_rocs = []
    for seed in range(40):
        features, labels, person_ids, weights = generate_problem(seed, 40, 500, effect_size=0)
        _, solution = solve_problem(features, labels, person_ids, weights)
        au_rocs.append(metrics.roc_auc_score(labels, solution.held_out_scores))
    assert np.mean(au_rocs) == pytest.approx(0.5, abs=0.05)


def test_duplicated_recordings_do_not_change_direction_under_person_weights():
    features, labels, person_ids, weights = generate_problem(0)
    _, expected = solve_problem(features, labels, person_ids, weights)
    indices = np.concatenate([np.arange(len(features)), np.tile(np.flatnonzero(person_ids == 0), 200)])
    person_ids = person_ids[indices]
    weights = 1 / np.bincount(person_ids)[person_ids]
    _, actual = solve_problem(features[indices], labels[indices], person_ids, weights)
    np.testing.assert_allclose(actual.direction, expected.direction, atol=1e-4)


def test_view_differences_are_zero_target_rows_held_out_with_their_person():
    features, labels, person_ids, weights = generate_problem(3, 12)
    feature_count, read_rows = features.shape[1], features.__getitem__
    values = np.random.default_rng(0).normal(0.5, 1, (30, feature_count)).astype(np.float32)
    differences = ridge.ViewDifferences(values, np.arange(30) % 12, weight=4)
    statistics = ridge.compute_feature_statistics(read_rows, weights, [feature_count])
    gain = statistics.compute_balanced_gain([1])
    solution = ridge.fit_ridge(read_rows, statistics.mean, gain, labels, person_ids, weights, differences)

    # The rows of the equivalent least-squares problem: the examples, and then the differences.
    scaled_features = (features - statistics.mean) * gain
    design_matrix = np.vstack([scaled_features, values * gain])
    row_person_ids = np.r_[person_ids, differences.group_ids]
    row_weights = np.r_[weights, np.full(30, 4 * weights.sum() / 30)]

    def solve_normal_equations(matrix, example_targets, is_train_row, penalties):
        weighted_transpose = matrix.T * (row_weights * is_train_row)
        targets = np.r_[example_targets, np.zeros(30)]
        return np.linalg.solve(weighted_transpose @ matrix + np.diag(penalties), weighted_transpose @ targets)

    def fit_with_intercept(is_train_row):
        """Returns the coefficients, and then an unpenalised intercept that applies only to the examples."""
        matrix = np.c_[design_matrix, np.r_[np.ones(len(labels)), np.zeros(30)]]
        return solve_normal_equations(matrix, labels, is_train_row, [solution.alpha] * feature_count + [0])

    np.testing.assert_allclose(solution.direction, fit_with_intercept(row_person_ids >= 0)[:-1], atol=1e-4)
    for person_id in range(12):
        is_held_out = person_ids == person_id
        *coefficients, intercept = fit_with_intercept(row_person_ids != person_id)
        label_mean = np.average(labels, weights=weights * ~is_held_out)
        expected = scaled_features[is_held_out] @ coefficients + intercept - label_mean
        np.testing.assert_allclose(solution.held_out_scores[is_held_out], expected, atol=1e-4)

    # The learning curve's fit on a subset keeps the full set's centring, so it has no intercept.
    centred_labels = labels - np.average(labels, weights=weights)
    penalties = [solution.alpha] * feature_count
    coefficients = solve_normal_equations(design_matrix, centred_labels, row_person_ids < 5, penalties)
    expected = scaled_features @ coefficients
    np.testing.assert_allclose(solution.refit_subset(person_ids < 5), expected, atol=1e-4)
    assert not solution.refit_subset(person_ids < 0).any()


@given(st.integers(0, 1000))
def test_covariates_have_no_penalty_and_are_omitted_from_held_out_scores(seed):
    features, labels, person_ids, weights = generate_problem(seed, 12)
    covariates = np.column_stack([np.random.default_rng(seed).normal(labels), person_ids == 3])
    mean, gain = np.average(features, 0, weights), np.full(40, 0.1)
    solution = ridge.fit_ridge(
        features.__getitem__, mean, gain, labels, person_ids, weights, covariates=covariates
    )
    scaled_features = (features - mean) * gain

    def fit_reference(mask):
        """A large scale removes a column's penalty."""
        design = np.hstack([scaled_features, 1e4 * covariates])[mask]
        return linear_model.Ridge(solution.alpha).fit(design, labels[mask], weights[mask]).coef_[:40]

    np.testing.assert_allclose(solution.direction, fit_reference(person_ids >= 0), atol=1e-4)
    for person_id in range(12):
        is_train = person_ids != person_id
        centred = scaled_features[~is_train] - np.average(scaled_features[is_train], 0, weights[is_train])
        np.testing.assert_allclose(
            solution.held_out_scores[~is_train], centred @ fit_reference(is_train), atol=1e-3
        )
