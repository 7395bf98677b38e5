import numpy as np
import pytest
from sklearn import metrics
from support.simulated_scores import simulate_raw_scores

from asthma_tf.metrics.ranking import Ranking, compute_chance_au_pr


def test_chance_au_pr_is_mean_over_random_rankings():
    rng, labels = np.random.default_rng(0), np.repeat([1, 0], [6, 16])
    au_prs = [Ranking(labels, rng.random(22), np.ones(22)).au_pr for _ in range(3000)]
    assert compute_chance_au_pr(6, 22) == pytest.approx(np.mean(au_prs), abs=0.007)
    assert compute_chance_au_pr(6, 22) > 6 / 22 + 0.08


def test_au_pr_gradient_matches_finite_differences():
    labels, scores = simulate_raw_scores(0, 24)
    ranking = Ranking(labels, scores, np.ones(24))
    perturbed_au_prs = [
        metrics.average_precision_score(labels, scores, sample_weight=weights)
        for weights in 1 + 1e-6 * np.eye(24)
    ]
    expected = (np.array(perturbed_au_prs) - ranking.au_pr) / 1e-6
    np.testing.assert_allclose(ranking.compute_au_pr_gradient(), expected, atol=1e-6)
