"""`assess` on scores whose participants are linked by a secondary id."""

import numpy as np
import pandas as pd
import pytest
from support.simulated_scores import simulate_scores

import asthma_tf


def test_group_counts_as_one_sample_and_leak_is_reported():
    scores = simulate_scores(0, 100, 1).rows[["participant", "label", "probability"]]
    tripled = pd.concat([scores] * 3).rename(columns={"participant": "patient_id"})
    tripled["participant"] = range(300)
    expected, actual = (asthma_tf.assess(rows).metrics["checks"]["intervals"] for rows in (scores, tripled))
    for name in ("au_roc", "sensitivity"):
        assert actual[name] == pytest.approx(expected[name])
    for columns in [{"fold": np.arange(300) // 100}, {"split": ["train"] * 100 + ["test"] * 200}]:
        assert "Do not quote" in asthma_tf.assess(tripled.assign(**columns)).metrics["notices"][0]
