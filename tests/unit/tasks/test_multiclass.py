import dataclasses

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from scipy import special
from sklearn.metrics import recall_score
from support.simulated_scores import assign_ids

from asthma_tf.metrics.units import Unit
from asthma_tf.tasks.multiclass import MulticlassTask


def test_calibration_recovers_true_class_probabilities():
    task, rng = MulticlassTask(("a", "b", "c")), np.random.default_rng(0)
    raw = rng.normal(size=(4000, 3))
    expected = special.softmax(2 * raw + [1, 0, -1], axis=1)
    labels = rng.multinomial(1, expected).argmax(axis=1)
    rows = assign_ids(pd.DataFrame({"participant": range(4000), "label": labels, "raw": raw.tolist()}))
    outputs = task.compute_outputs(raw, task.fit_calibration(rows, Unit.PERSON))
    actual = pd.DataFrame(outputs)[task.probability_columns]
    np.testing.assert_allclose(actual, expected, atol=0.05)
    np.testing.assert_allclose(actual.sum(axis=1), 1)


def test_decisions_weight_classes_equally_unless_calibration_is_older():
    task, rng = MulticlassTask(("a", "b", "c")), np.random.default_rng(0)
    labels = rng.choice(3, 3000, p=[0.85, 0.1, 0.05])
    raw = rng.normal(np.eye(3)[labels])
    rows = assign_ids(
        pd.DataFrame({"participant": range(3000), "label": labels, "fold": 1, "raw": raw.tolist()})
    )
    calibration = task.fit_calibration(rows, Unit.PERSON)
    scored = rows.assign(**task.compute_outputs(raw, calibration))
    # The argmax of the raw scores is the Bayes rule for equal priors.
    expected = recall_score(labels, raw.argmax(axis=1), average="macro")
    for table in (scored, task.aggregate_scores(scored, calibration), task.aggregate_scores(scored)):
        assert task.compute_metrics(table, Unit.PERSON)["recall"] == pytest.approx(expected, abs=0.015)
    exported = calibration.build_output_tensors(tf.constant(raw, tf.float32), tf.ones(3000, tf.bool))
    assert np.take(task.classes, exported["prediction"]).tolist() == scored["prediction"].tolist()
    older = task.compute_outputs(raw, dataclasses.replace(calibration, is_balanced=False))["prediction"]
    assert (
        older.tolist()
        == np.take(task.classes, scored[task.probability_columns].to_numpy().argmax(axis=1)).tolist()
    )


def test_decision_of_several_recordings_is_inferred_from_their_predictions():
    task, rng = MulticlassTask(("a", "b", "c")), np.random.default_rng(0)
    labels = np.repeat(rng.choice(3, 500, p=[0.8, 0.1, 0.1]), 3)
    raw = rng.normal(np.eye(3)[labels])
    rows = assign_ids(
        pd.DataFrame({"participant": np.arange(1500) // 3, "label": labels, "raw": raw.tolist()})
    )
    calibration = task.fit_calibration(rows, Unit.PERSON)
    scored = rows.assign(**task.compute_outputs(raw, calibration))
    expected, actual = (task.aggregate_scores(scored, rule)["prediction"] for rule in (calibration, None))
    assert (actual == expected).mean() > 0.99
