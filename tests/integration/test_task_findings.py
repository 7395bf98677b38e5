"""The metrics and findings of `asthma_tf.assess` for regression, classes and visits, on simulated scores."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn import metrics
from support.assessments import assess_table, get_severities, select_findings
from support.simulated_scores import simulate_visits

import asthma_tf
from asthma_tf.errors import DataError
from asthma_tf.evaluation.confounding import Kind
from asthma_tf.evaluation.findings import Severity


def simulate_fev1(residual_weight):
    """FEV1 is height plus a residual. The estimate has the height and `residual_weight` of the residual."""
    rng = np.random.default_rng(0)
    height, residual = rng.normal(size=(2, 300))
    labels = 3 + 0.6 * height + 0.4 * residual
    estimates = 3 + 0.6 * height + residual_weight * 0.4 * residual + rng.normal(0, 0.1, 300)
    columns = {"participant": range(300), "label": labels, "estimate": estimates, "height": 170 + 10 * height}
    return pd.DataFrame(columns)


def test_regression_metrics_equal_scikit_learn_and_verdict_reports_audio_gain():
    table = simulate_fev1(residual_weight=1)
    labels, estimates = table["label"], table["estimate"]
    result = asthma_tf.assess(table.assign(estimate_low=estimates - 0.1, estimate_high=estimates + 0.1))
    errors = estimates - labels
    expected = {
        "mae": metrics.mean_absolute_error(labels, estimates),
        "rmse": metrics.root_mean_squared_error(labels, estimates),
        "r2": metrics.r2_score(labels, estimates),
        "pearson": stats.pearsonr(labels, estimates).statistic,
        "coverage": np.mean(abs(errors) <= 0.1),
    }
    assert result.metrics["people"] == pytest.approx(expected)
    agreement = result.metrics["checks"]["agreement"]
    assert agreement["upper_limit"] == pytest.approx(errors.mean() + 1.96 * errors.std())
    assert "Adding the audio to the metadata lowers RMSE" in result.findings[0]
    assert "too narrow" in " ".join(result.findings)


def test_estimate_that_depends_only_on_height_is_confounded():
    result, findings = assess_table(simulate_fev1(residual_weight=0))
    assert get_severities(findings, Kind.CONFOUNDING_COLUMN) == {("height",): Severity.CRITICAL}
    text = " ".join(result.findings)
    assert "better than always guessing" in text
    assert "lowers RMSE" not in text
    assert "confounded by height" in text


def test_class_metrics_equal_scikit_learn_and_confounded_class_is_named():
    rng, names = np.random.default_rng(0), np.array(["asthma", "COPD", "healthy"])
    ages = rng.uniform(20, 80, 600)
    labels = np.where(rng.random(600) < special.expit((ages - 60) / 8), 1, rng.choice([0, 2], 600))
    logits = np.column_stack([rng.normal(3 * (labels == 0)) - 1.5, (ages - 55) / 3, np.zeros(600)])
    probabilities = pd.DataFrame(special.softmax(logits, axis=1), columns=names).add_prefix("probability_")
    table = probabilities.assign(participant=range(600), label=np.char.upper(names[labels]), age=ages)
    result, findings = assess_table(table)
    predictions = logits.argmax(axis=1)
    expected = {
        "recall": metrics.recall_score(labels, predictions, average="macro"),
        "accuracy": metrics.accuracy_score(labels, predictions),
        "au_roc": metrics.roc_auc_score(labels, probabilities, multi_class="ovr"),
    }
    assert result.metrics["people"] == pytest.approx(expected)
    assert result.metrics["checks"]["confusion"] == metrics.confusion_matrix(labels, predictions).tolist()
    copd_findings = [finding for finding in findings if finding.class_name == "COPD"]
    assert get_severities(copd_findings, Kind.CONFOUNDING_COLUMN) == {("age",): Severity.CRITICAL}
    assert any("confounded by age" in sentence for sentence in result.findings if "For COPD" in sentence)
    assert result.people["label"].tolist() == names[labels].tolist()
    with pytest.raises(DataError, match="do not add up to 1"):
        asthma_tf.assess(table.assign(probability_COPD=0.9))


def test_chance_recall_accounts_for_classes_absent_from_test_set():
    labels = np.arange(400) % 2
    logits = np.random.default_rng(0).normal(size=(400, 7)) + 0.9 * np.eye(7)[labels]
    table = pd.DataFrame(special.softmax(logits, axis=1)).add_prefix("probability_")
    result = asthma_tf.assess(table.assign(participant=range(400), label=labels, fold=np.arange(400) // 100))
    assert result.findings[0].startswith("The model is better than chance")
    assert result.metrics["test_folds"] == 4
    assert result.metrics["people"]["recall"] < 0.5
    assert "No test person has 2, 3, 4, 5 and 6" in " ".join(result.findings)


def test_class_with_three_people_gets_no_interval():
    rows = pd.DataFrame({"participant": np.arange(180) % 30, "label": np.arange(180) // 30 % 2})
    rows.loc[rows["participant"] < 3, "label"] = 2
    table = rows.join(pd.DataFrame(0.1 + 0.7 * np.eye(3)[rows["label"]]).add_prefix("probability_"))
    result = asthma_tf.assess(table, unit="visit")
    assert "Do not quote" in result.findings[0]
    assert result.metrics["checks"]["within_person_au_roc"] == 1


def test_score_that_encodes_only_identity_is_at_chance_within_people():
    table = simulate_visits(np.random.default_rng(0))
    result = asthma_tf.assess(table, unit="visit")
    person_au_rocs = [
        metrics.roc_auc_score(rows["label"], rows["probability"])
        for _, rows in table.groupby("participant")
        if rows["label"].nunique() > 1
    ]
    weights = 1 / table.groupby("participant")["label"].transform("size")
    pooled_au_roc = metrics.roc_auc_score(table["label"], table["probability"], sample_weight=weights)
    assert result.metrics["checks"]["within_person_au_roc"] == pytest.approx(np.mean(person_au_rocs))
    assert result.metrics["people"]["au_roc"] == pytest.approx(pooled_au_roc)
    assert pooled_au_roc > 0.7
    assert "is better than chance" not in result.findings[0]
    assert "within people" in result.findings[0]
    assert "only show who is ill more often" in " ".join(result.findings)


def test_changing_labels_add_note_that_suggests_visit_unit():
    result = asthma_tf.assess(simulate_visits(np.random.default_rng(0), 200))
    assert "--unit=visit" in " ".join(result.metrics["notes"])


def test_score_that_encodes_state_outperforms_history_and_false_alarms_are_counted():
    table = simulate_visits(np.random.default_rng(0), state_effect=1.0)
    result, findings = assess_table(table, unit="visit")
    assert result.findings[0].startswith("The model is better than chance")
    assert select_findings(findings, Kind.CONFOUNDING_COLUMN) == []
    text = " ".join(result.findings)
    assert "confounded" not in text
    assert "better than the mean label so far, the last label and time in the study" in text
    false_positive_count = ((table["probability"] >= 0.5) & (table["label"] == 0)).sum()
    false_alarms = result.metrics["checks"]["within_person"]["false_alarms"]
    assert false_alarms["per_person"]["value"] == pytest.approx(false_positive_count / 40)


def test_phone_change_that_correlates_with_label_is_within_person_confounder():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(itertools.product(range(60), range(16)), columns=["participant", "submission"])
    has_new_phone = rows["submission"] >= rng.integers(4, 12, 60)[rows["participant"]]
    rows["phone"] = has_new_phone.map({False: "old", True: "new"})
    rows["label"] = rng.binomial(1, 0.2 + 0.6 * has_new_phone)
    rows["probability"] = special.expit(rng.normal(3 * has_new_phone))
    result, findings = assess_table(rows, unit="visit")
    within_person = [finding for finding in findings if finding.is_within_person]
    assert get_severities(within_person, Kind.CONFOUNDING_COLUMN)[("phone",)] is Severity.CRITICAL
    sentences = [sentence for sentence in result.findings if sentence.startswith("Within people")]
    assert any("confounded by phone" in sentence for sentence in sentences)


def test_pre_post_design_does_not_outperform_time_baseline():
    rows = pd.DataFrame({"participant": np.arange(60) // 2, "submission": np.arange(60) % 2})
    probabilities = special.expit(np.random.default_rng(0).normal(3 * rows["submission"]))
    result = asthma_tf.assess(rows.assign(label=rows["submission"], probability=probabilities), unit="visit")
    text = " ".join(result.findings)
    assert "not clearly better than time in the study" in text
    assert "too few visits to compare" in text
