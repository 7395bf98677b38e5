import dataclasses

import numpy as np
import pandas as pd
import pytest
from support.assessments import build_table_evidence

from asthma_tf.evaluation import embeddings
from asthma_tf.evaluation.evidence import FoldResult
from asthma_tf.report.findings import render_finding


def test_embedding_diagnostics_measure_offset_and_collapse():
    noise = np.random.default_rng(0).normal(size=(2000, 8))
    offset_diagnostics = embeddings.compute_embedding_diagnostics(noise + 3)
    assert offset_diagnostics == pytest.approx({"mean_to_spread": 3, "effective_rank": 8}, rel=0.03)
    collapsed_diagnostics = embeddings.compute_embedding_diagnostics(noise[:, :1] * np.ones(8))
    assert collapsed_diagnostics["effective_rank"] == pytest.approx(1)


def check_reversal(person_count):
    """The embedding reveals the site, with an AU-ROC of 0.92, and is independent of the clinic."""
    rng = np.random.default_rng(0)
    site, clinic, labels = rng.integers(2, size=(3, person_count))
    table = pd.DataFrame({"participant": range(person_count), "label": labels, "probability": 0.5})
    evidence = build_table_evidence(table.assign(site=site, clinic=clinic), ["site", "clinic"])
    values = rng.normal(size=(person_count, 8)) + np.outer(site, [2] + [0] * 7)
    fold = FoldResult(dataclasses.replace(evidence.folds[0].test, embeddings=values))
    assert not embeddings.check_gradient_reversal(dataclasses.replace(evidence, folds=[fold]))
    evidence = dataclasses.replace(evidence, folds=[fold], reversed_columns=("site", "clinic"))
    (finding,) = embeddings.check_gradient_reversal(evidence)
    return finding


def test_reversal_finding_separates_readable_and_hidden_columns():
    finding = check_reversal(2000)
    assert finding.estimates["site"].value == pytest.approx(0.92, abs=0.02)
    text = render_finding(finding, {})
    assert "still reads site (" in text
    assert "cannot usefully read clinic (" in text


def test_small_sample_is_not_evidence_that_column_is_hidden():
    assert "Cannot tell whether gradient reversal has removed clinic" in render_finding(
        check_reversal(60), {}
    )
