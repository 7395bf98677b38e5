import numpy as np
import pytest
from support.simulated_scores import build_raw_rows

from asthma_tf.metrics.units import Unit
from asthma_tf.tasks.regression import RegressionTask


def test_prediction_intervals_cover_90_percent_and_uninformative_model_predicts_mean():
    task, rng, coverages = RegressionTask(), np.random.default_rng(0), []
    for _ in range(40):
        raw = rng.normal(size=560)
        rows = build_raw_rows(50 + 8 * raw + 5 * rng.standard_t(5, 560), raw)
        outputs = task.compute_outputs(raw[60:], task.fit_calibration(rows[:60], Unit.PERSON))
        coverages.append(rows["label"][60:].between(outputs["estimate_low"], outputs["estimate_high"]).mean())
    assert np.mean(coverages) == pytest.approx(0.9, abs=0.02)

    uninformative = task.fit_calibration(rows.assign(raw=rng.normal(size=560)), Unit.PERSON)
    estimate = task.compute_outputs(np.array([2.0]), uninformative)["estimate"]
    assert estimate == pytest.approx(rows["label"].mean(), abs=0.7)
