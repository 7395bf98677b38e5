"""`asthma_tf.assess`, from a table of scores to its report."""

import html

import numpy as np
import pandas as pd
import pytest
from support import read_metrics
from support.simulated_reports import get_cross_validation_report
from support.simulated_scores import simulate_scores

from asthma_tf import assess
from asthma_tf.errors import DataError, RunError
from asthma_tf.report.summary import Summary, format_summary

REQUIRED_COLUMNS = ["participant", "label", "probability"]


@pytest.fixture
def table():
    return simulate_scores(0, 120, 1).rows[[*REQUIRED_COLUMNS, "sex", "wheezy"]]


def test_predictions_csv_reproduces_scores(tmp_path):
    expected, output_directory = get_cross_validation_report(), tmp_path / "output"
    expected.write(tmp_path)
    actual = assess(tmp_path / "predictions.csv", output_directory)
    assert actual.metrics["test"] == pytest.approx(expected.metrics["test"])
    assert not actual.metrics["notices"]
    assert actual.findings[0] == expected.metrics["checks"]["findings"][0]
    assert len(actual.people) == 150
    assert html.escape((output_directory / "report.html").read_text()) in actual._repr_html_()
    with pytest.raises(RunError, match="already holds"):
        assess(tmp_path / "predictions.csv", output_directory)


def test_all_negative_predictions_have_zero_sensitivity_and_no_ppv(tmp_path):
    assess(simulate_scores(0, 60, 1).rows[REQUIRED_COLUMNS].assign(prediction=0), tmp_path)
    text = " ".join(format_summary(Summary.from_json(read_metrics(tmp_path))).split())
    assert "Sensitivity | 0.00 (0.00 to" in text
    assert "PPV | none" in text


def test_dataframe_and_european_csv_use_same_defaults(table, tmp_path):
    result = assess(table)
    assert result.path is None
    assert "the threshold is 0.5" in result.report.html
    assert result.metrics["people"]["sensitivity"] == (table.query("label == 1")["probability"] >= 0.5).mean()
    assert result.metrics["checks"]["matching"]["columns"] == ["sex"]
    spreadsheet = table.assign(label=table["label"].map({0: "No", 1: "Yes"})).rename(columns=str.title)
    spreadsheet.to_csv(tmp_path / "scores.csv", sep=";", decimal=",", index=False, encoding="utf-8-sig")
    assert assess(tmp_path / "scores.csv").findings == result.findings


def test_metadata_argument_selects_baseline_columns(table):
    assert list(assess(table, metadata="sex").metrics["checks"]["columns"]) == ["sex"]


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("probability", 1.5, "row 5: probability is '1.5', which is not a number from 0 to 1"),
        ("probability", None, "row 5: probability is '', which is not a number"),
        ("prediction", "maybe", "row 5: prediction is 'maybe'"),
        ("participant", "0-1", "row 5: participant '0-1' is tested in two folds"),
    ],
)
def test_error_names_invalid_row(table, column, value, message):
    table = table.assign(prediction=1, fold=np.arange(120) % 3).astype(object)
    table.loc[3, column] = value
    with pytest.raises(DataError, match=message):
        assess(table)


def test_train_test_overlap_gives_notice(table):
    rows = pd.concat([table.assign(split="Test"), table[:7].assign(split="train", probability=None)])
    assert assess(rows).metrics["notices"][0].startswith("7 test people also have training")


def test_leave_one_out_folds_are_pooled_with_wider_intervals(table):
    holdout, leave_one_out = assess(table).metrics, assess(table.assign(fold=range(120))).metrics
    assert leave_one_out["people"] == holdout["people"]
    holdout_low = holdout["checks"]["intervals"]["au_roc"]["low"]
    assert leave_one_out["checks"]["intervals"]["au_roc"]["low"] < holdout_low - 0.02


def test_estimated_sample_size_gives_stated_interval_width():
    def run_checks(person_count):
        return assess(simulate_scores(0, person_count, 1).rows[REQUIRED_COLUMNS]).metrics["checks"]

    required_count = next(row["people"] for row in run_checks(200)["sample_sizes"] if row["width"] == 0.05)
    interval = run_checks(required_count)["intervals"]["au_roc"]
    assert interval["high"] - interval["low"] == pytest.approx(0.05, rel=0.15)
