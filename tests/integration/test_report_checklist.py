"""The TRIPOD+AI checklist and the references in a trained run's report."""

import pandas as pd


def test_checklist_completes_only_known_items(probe_run):
    checklist = pd.read_csv(probe_run / "tripod_ai.csv", index_col="item")
    assert len(checklist) == 52
    assert "cross-validation" in checklist["answer"]["12a"]
    assert checklist["status"]["17"] == "for the authors"
    assert pd.isna(checklist["answer"]["17"])
    assert list(checklist.index[checklist["status"] == "not applicable"]) == ["12f", "12g", "20c", "24"]
    assert checklist["status"]["11"] == "in part"
    assert "cross-validation" in checklist["answer"]["12c"]
    assert checklist["answer"]["21"].count(" positive and ") == 6  # five training sets, and the test set


def test_report_lists_only_cited_references(probe_run):
    page = (probe_run / "report.html").read_text()
    assert "(Vickers and Elkin, 2006)" in page
    assert "Vickers AJ" in page
    assert "Zbontar" not in page


def test_report_omits_internal_names(probe_run):
    page = (probe_run / "report.html").read_text()
    assert "ssl=" not in page
    assert "(manifest)" not in page
