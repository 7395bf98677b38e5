"""The text of report.html and of the console's summary."""

from xml.etree import ElementTree

import pytest
from support import read_metrics
from support.simulated_reports import get_cross_validation_report

from asthma_tf import storage
from asthma_tf.report.summary import Summary, format_summary


@pytest.fixture(scope="module")
def report_directory(tmp_path_factory):
    report, directory = get_cross_validation_report(), tmp_path_factory.mktemp("report")
    report.write(directory)
    storage.write_json(directory / "metrics.json", report.metrics)
    return directory


@pytest.fixture(scope="module")
def page(report_directory):
    return (report_directory / "report.html").read_text()


@pytest.fixture(scope="module")
def console_text(report_directory):
    return format_summary(Summary.from_json(read_metrics(report_directory)))


@pytest.mark.parametrize("expected", ["sensitivity of 0.9", "A note.", "Macro recall", "NPV"])
def test_page_and_console_contain_metrics_and_notes(page, console_text, expected):
    assert expected in page
    assert expected in console_text


def test_page_and_console_have_unfamiliar_fraction(page, console_text):
    fraction = get_cross_validation_report().assessment.evidence.test_recordings["is_unfamiliar"].mean()
    assert fraction == pytest.approx(0.25, abs=0.005)
    assert f"{fraction:.1%} of the recordings are unlike" in page
    assert f"{fraction:.1%} of the recordings are unlike" in console_text


def test_page_escapes_notices(page):
    assert "A &lt;b&gt;notice" in page


def test_page_has_methods_and_confusion_matrix(page):
    assert "The methods." in page
    assert "Called positive" in page


def test_console_lists_people_before_recordings(console_text):
    assert console_text.index("Test people") < console_text.index("Test recordings")


def test_figures_are_written_as_svg_with_text(report_directory):
    for name in ("roc", "precision_recall", "reliability", "distributions", "decision_curve"):
        assert ElementTree.parse(report_directory / "figures" / f"{name}.svg").findall(".//{*}text")
