import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support.simulated_scores import simulate_raw_scores

from asthma_tf.metrics import variance
from asthma_tf.metrics.units import Unit
from asthma_tf.metrics.variance import Sample
from benchmarks.coverage import create_sample


def create_visit_sample(rows):
    return Sample.from_rows(rows.assign(unit_id=rows.index, group_id=rows["participant"], fold=1), Unit.VISIT)


@given(st.integers(0, 10_000))
def test_au_roc_variance_equals_delong(seed):
    labels, scores = simulate_raw_scores(seed)
    concordance = (np.sign(scores[labels == 1, None] - scores[labels == 0]) + 1) / 2
    expected = concordance.mean(axis=1).var(ddof=1) / 20 + concordance.mean(axis=0).var(ddof=1) / 40
    assert variance.estimate_au_roc(create_sample(labels), scores).variance == pytest.approx(expected)


def test_jackknife_of_mean_equals_standard_error_over_people():
    values = np.random.default_rng(0).normal(size=30)
    rows = pd.DataFrame({"participant": np.repeat(range(30), np.arange(30) % 4 + 1), "label": 0})
    estimate = create_visit_sample(rows).estimate_mean(values[rows["participant"]])
    assert estimate.value == pytest.approx(values.mean())
    assert np.sqrt(estimate.variance) == pytest.approx(stats.sem(values))


def test_within_person_au_roc_of_measurement_is_mean_pairwise_concordance():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"participant": rng.integers(12, size=60), "label": rng.integers(5, size=60) / 2})
    labels = rows["label"].to_numpy()
    scores = (labels + rng.normal(size=60)).round()
    person_au_rocs = []
    for indices in rows.groupby("participant").indices.values():
        concordance = [
            (np.sign(scores[high_index] - scores[low_index]) + 1) / 2
            for high_index, low_index in itertools.permutations(indices, 2)
            if labels[high_index] > labels[low_index]
        ]
        if concordance:
            person_au_rocs.append(np.mean(concordance))
    estimate = variance.estimate_within_person_au_roc(create_visit_sample(rows), rows["participant"], scores)
    assert estimate.value == pytest.approx(np.mean(person_au_rocs))
    assert estimate.sample_size == len(person_au_rocs)
