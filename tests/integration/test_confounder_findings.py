"""The findings of `asthma_tf.assess` on scores whose cause is known."""

import numpy as np
import pandas as pd
import pytest
from support.assessments import assess_table, build_table_evidence, get_severities, list_critical_kinds
from support.simulated_scores import simulate_cohort

from asthma_tf.evaluation import baselines, confounding
from asthma_tf.evaluation.confounding import Kind
from asthma_tf.evaluation.findings import Severity

HOSPITALS = np.array([f"Department of Respiratory Medicine, {name} Hospital" for name in ("North", "South")])
START_DATE = pd.Timestamp("2024-01-01")


@pytest.mark.parametrize(
    ("column", "format_sites"),
    [
        ("site", lambda sites: np.where(sites % 2, "North", "South")),
        ("site", lambda sites: HOSPITALS[sites % 2]),
        ("batch_id", lambda sites: sites % 2),
        ("x", lambda sites: sites),
        ("x", lambda sites: [f"Mozilla/5.0 (Linux; Android {site}) AppleWebKit/537.36" for site in sites]),
        ("taken_on", lambda sites: START_DATE + pd.to_timedelta(sites + 99 * (sites % 2), "D")),
    ],
)
def test_score_that_depends_only_on_site_is_confounded_for_any_column_name(column, format_sites):
    rng = np.random.default_rng(0)
    sites = rng.integers(40, size=400)
    table = simulate_cohort(3.4 * (sites % 2 - 0.5), rng, **{column: format_sites(sites)})
    table["probability"] += rng.normal(0, 0.02, 400)
    for flags in [{}, {"metadata": "sex"}]:
        result, findings = assess_table(table, **flags)
        assert get_severities(findings, Kind.CONFOUNDING_COLUMN) == {(column,): Severity.CRITICAL}
        text = " ".join(result.findings)
        assert f"confounded by {column}" in text
        for claim in ["still better", "the model is better", "improves"]:
            assert claim not in text


def test_column_that_separates_classes_gives_only_warning():
    table = simulate_cohort(np.random.default_rng(0).normal(0, 2, 200), np.random.default_rng(1))
    result, findings = assess_table(table.assign(room=table["label"].map({0: "home", 1: "ward"})))
    assert get_severities(findings, Kind.UNTESTABLE_COLUMN) == {("room",): Severity.WARNING}
    assert list_critical_kinds(findings) == []
    text = " ".join(result.findings)
    assert "a value of room" in text
    assert "cannot be ruled out" in text
    assert "confounded" not in text


def test_symptom_that_does_not_affect_score_is_not_confounder():
    rng = np.random.default_rng(0)
    table = simulate_cohort(rng.normal(0, 2, 400), rng)
    result, findings = assess_table(table.assign(wheezy=rng.binomial(1, 0.2 + 0.6 * table["label"])))
    assert get_severities(findings, Kind.NON_CONFOUNDING_COLUMNS) == {("wheezy",): Severity.INFO}
    assert list_critical_kinds(findings) == []
    text = " ".join(result.findings)
    assert "predicted from wheezy, but" in text
    assert "confounded" not in text


def test_noise_columns_cause_few_false_positives_and_do_not_mask_confounder():
    def check_table(table):
        evidence = build_table_evidence(table, ["sex"])
        return confounding.check_confounding(evidence, baselines.fit_baselines(evidence))

    rng, false_positive_count = np.random.default_rng(0), 0
    for _ in range(12):
        noise = {f"q{index}": rng.integers(2 + index % 30, size=150) for index in range(100)}
        checks = check_table(simulate_cohort(rng.normal(0, 2, 150), rng, **noise))
        false_positive_count += bool(checks.confounders)
    assert false_positive_count <= 2  # without the multiplicity correction, nearly every cohort has one

    result, findings = assess_table(simulate_cohort(3.0 * noise["q0"] - 1.5, rng, **noise))
    assert get_severities(findings, Kind.CONFOUNDING_COLUMN)[("q0",)] is Severity.CRITICAL
    assert "confounded by q0" in " ".join(result.findings)
