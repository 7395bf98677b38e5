"""The cautions of every task and unit, on scores whose cause is known."""

import numpy as np
import pandas as pd
import pytest
from scipy import special
from support.assessments import check_table, select_findings
from support.confounded_tables import CELLS, CONFOUNDERS, list_causes, simulate_table
from support.simulated_scores import simulate_cohort

import asthma_tf
from asthma_tf.evaluation.confounding import Kind

EXPECTED_CAUSES = {
    "category": {"app"},
    "number": {"temperature"},
    "time": {"date", "time in the study"},
    "identity": {"identity", "nhs_number"},
}


@pytest.mark.parametrize("cause", CONFOUNDERS)
@pytest.mark.parametrize(("task", "unit"), CELLS)
def test_score_that_depends_only_on_confounder_has_one_caution(task, unit, cause):
    causes = list_causes(simulate_table(task, unit, cause, np.random.default_rng(0)), unit)
    assert set(causes) <= EXPECTED_CAUSES[cause]
    assert len(causes) == (2 if (cause, unit) == ("identity", "person") else 1)  # a finding and a notice


@pytest.mark.parametrize(("task", "unit"), CELLS)
def test_real_signal_has_no_caution_beside_columns_that_predict_label(task, unit):
    assert list_causes(simulate_table(task, unit, "signal", np.random.default_rng(0)), unit) == []


def test_effects_of_one_site_are_one_finding_directly_after_verdict():
    rng = np.random.default_rng(0)
    sites = rng.integers(2, size=400)
    columns = {
        "site": sites,
        "noise": rng.normal(4 * sites),
        "app": np.where(rng.random(400) < 0.9, sites, 1 - sites),
    }
    table = simulate_cohort(3.4 * sites - 1.7, rng, **columns, age=rng.integers(18, 80, 400))
    result = asthma_tf.assess(table.assign(probability=table["probability"] + rng.normal(0, 0.02, 400)))
    (caution,) = result.metrics["cautions"]
    assert result.findings[1] == caution
    assert caution.startswith("The column site")
    for phrase in ["app", "noise", "The threshold fails where site", "add recordings"]:
        assert phrase in caution
    assert not any("site" in sentence for sentence in result.findings[2:])


def test_column_that_nearly_determines_number_stays_in_baseline():
    rng = np.random.default_rng(0)
    heights = np.concatenate([rng.normal(130, 10, 100), rng.normal(172, 9, 100)])
    table = pd.DataFrame({"participant": range(200), "height": heights, "sex": rng.choice(["f", "m"], 200)})
    table = table.assign(label=rng.normal(heights / 20 - 5, 0.2), estimate=rng.normal(heights / 20 - 5, 0.02))
    checks = check_table(table)[0].checks
    assert checks.baselines["metadata"].rmse.value < 0.23
    assert not checks.baselines["combined"].rmse_gain.is_above(0)
    # The same model by least squares, with a linear term in place of the spline.
    slopes = [
        np.linalg.lstsq(table[names].assign(one=1), table["estimate"])[0][0]
        for names in (["label", "height"], ["label"])
    ]
    assert checks.halves.confounders["height"].explained.value == pytest.approx(
        1 - slopes[0] / slopes[1], abs=0.01
    )


@pytest.mark.parametrize(("values", "is_restated"), [(["home", "ward"], False), (["", "mild"], True)])
def test_no_gain_is_claimed_if_column_may_or_may_not_restate_label(values, is_restated):
    rng = np.random.default_rng(0)
    table = simulate_cohort(rng.normal(0, 2, 200), rng)
    text = " ".join(asthma_tf.assess(table.assign(label_origin=np.take(values, table["label"]))).findings)
    assert ("the model is better" in text) == is_restated
    assert ("also has label_origin reaches 1.00" in text) != is_restated


def test_metadata_flag_weakens_neither_matching_nor_baselines():
    rng = np.random.default_rng(0)
    ages, weights = rng.uniform(20, 80, 400), rng.normal(size=400)
    table = simulate_cohort(
        (ages - 50) / 20 + 1.5 * weights, rng, age=ages, bmi=25 + 3 * weights, site=np.arange(400) % 2
    )
    default, restricted = (check_table(table, **flags)[0] for flags in ({}, {"metadata": "site"}))
    assert restricted.checks.matching.au_roc == default.checks.matching.au_roc
    assert restricted.checks.columns.keys() == {"age", "sex", "site"}
    (finding,) = select_findings(restricted.findings, Kind.OMITTED_METADATA)
    assert finding.columns == ("bmi",)
    assert finding.estimates["all_metadata"].value == pytest.approx(
        default.checks.get_baseline_au_roc("metadata"), abs=0.01
    )


def test_column_that_defines_folds_is_not_called_harmless():
    rng, sites = np.random.default_rng(0), np.arange(400) % 2
    table = simulate_cohort(3.4 * sites - 1.7, rng, site=sites, fold=sites)
    table["probability"] = special.expit(rng.normal(2 * table["label"] - 1))
    assert "site" not in check_table(table)[0].checks.confounders


def test_number_that_separates_classes_is_untestable_although_some_values_repeat():
    rng, labels = np.random.default_rng(0), np.arange(120) % 2
    levels = np.where(rng.random(120) < 0.5, rng.normal(8 * labels).round(3), rng.normal(8 * labels).round())
    table = pd.DataFrame({"participant": range(120), "label": labels, "level": levels})
    findings = check_table(table.assign(probability=special.expit(rng.normal(levels / 4 - 1))))[0].findings
    assert [finding.columns for finding in select_findings(findings, Kind.UNTESTABLE_COLUMN)] == [("level",)]
