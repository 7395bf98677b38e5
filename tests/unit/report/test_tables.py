"""The report's CSV files, compared with independent calculations."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn.metrics import roc_auc_score
from support.simulated_reports import (
    get_cross_validation_report,
    get_score_table_report,
    simulate_score_table,
)
from support.simulated_scores import IDENTITY_CALIBRATION

from asthma_tf.evaluation.evidence import ScoredExamples
from asthma_tf.report import tables


def test_people_csv_aggregates_predictions_csv_and_reproduces_metrics(tmp_path):
    report = get_cross_validation_report()
    report.write(tmp_path)
    recordings = pd.read_csv(tmp_path / "predictions.csv").query("split == 'test'")
    people = pd.read_csv(tmp_path / "people.csv").set_index("participant").sort_index()
    logits = special.logit(recordings["probability"]).groupby(recordings["participant"])
    assert list(people) == ["split", "label", "probability", "prediction", "recordings", "fold"]
    np.testing.assert_allclose(people["probability"], special.expit(logits.mean()))
    assert people["recordings"].tolist() == logits.size().tolist()

    metrics = report.metrics
    au_rocs = [roc_auc_score(fold["label"], fold["probability"]) for _, fold in people.groupby("fold")]
    assert metrics["people"]["au_roc"] == pytest.approx(np.mean(au_rocs))
    point_estimates = {name: interval["value"] for name, interval in metrics["checks"]["intervals"].items()}
    assert point_estimates | {"prevalence": 0.5} == pytest.approx(metrics["people"])
    assert metrics["people"].keys() == metrics["test"].keys() == metrics["dev"].keys()


def test_predictions_use_each_folds_threshold():
    evidence = get_cross_validation_report().assessment.evidence
    folds = [
        dataclasses.replace(
            fold,
            test=ScoredExamples(fold.test.rows.drop(columns="prediction")),
            calibration=dataclasses.replace(IDENTITY_CALIBRATION, raw_threshold=number - 3.0),
        )
        for number, fold in enumerate(evidence.folds, 1)
    ]
    people = tables.build_unit_tables(dataclasses.replace(evidence, folds=folds), None)["people"]
    assert (people["prediction"] == (people["probability"] >= special.expit(people["fold"] - 3))).all()


def test_cohort_table_counts_people_not_recordings(tmp_path):
    report = get_cross_validation_report()
    report.write(tmp_path)
    table = pd.read_csv(tmp_path / "cohort.csv").set_index(["characteristic", "answer"])
    recordings = report.assessment.evidence.test_recordings
    wheezy_count = recordings.query("label == 1 and wheezy == 'yes'")["participant"].nunique()
    assert table.loc[("People", "n"), "positive"] == "75"
    assert table.loc[("wheezy", "yes"), "positive"] == f"{wheezy_count} ({wheezy_count / 75:.0%})"


def test_cohort_table_has_quartiles_and_original_spellings(tmp_path):
    get_score_table_report().write(tmp_path)
    table = pd.read_csv(tmp_path / "cohort.csv").set_index("characteristic")
    ages = simulate_score_table().query("label == 1").groupby("participant")["Age (years)"].mean()
    low, median, high = ages.quantile([0.25, 0.5, 0.75])
    assert table.loc["Age (years)", "positive"] == f"{median:.3g} ({low:.3g} to {high:.3g})"
    assert table.loc["Site", "answer"].tolist() == ["Site 9", "Site 10"]


def test_combination_coefficients_reproduce_combined_csv(tmp_path):
    report = get_score_table_report()
    report.write(tmp_path)
    rows, checks = pd.read_csv(tmp_path / "combined.csv"), report.metrics["checks"]
    coefficients = pd.DataFrame(checks["combination"]).iloc[rows["fit"] - 1].reset_index(drop=True)
    terms = rows.assign(intercept=1)[list(coefficients)]
    np.testing.assert_allclose((coefficients * terms).sum(axis=1), rows["combined"])
    au_rocs = [roc_auc_score(fit["label"], fit["combined"]) for _, fit in rows.groupby("fit")]
    assert np.mean(au_rocs) == pytest.approx(checks["baselines"]["combined"]["au_roc"]["value"])


def test_labels_to_check_have_largest_errors(tmp_path):
    report = get_score_table_report()
    report.write(tmp_path)
    people = report.tables["people"]
    expected = people["participant"][(people["probability"] - people["label"]).abs().nlargest(30).index]
    actual = pd.read_csv(tmp_path / "labels_to_check.csv", dtype=str)["participant"]
    assert actual.tolist() == expected.tolist()
    assert "Do not drop them" in report.html
