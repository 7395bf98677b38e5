import pytest
from support.simulated_scores import build_cross_validation, run_binary_checks, simulate_scores

from asthma_tf.evaluation import baselines
from asthma_tf.report import binary


@pytest.fixture(scope="module")
def evidence():
    return build_cross_validation(simulate_scores(0, 300, 1))


@pytest.fixture(scope="module")
def checks(evidence):
    return run_binary_checks(evidence)


def test_curves_have_reported_areas(evidence, checks):
    scores = evidence.units["probability"].to_numpy()
    roc_curve = binary.compute_roc_curve(evidence.sample, scores)
    precision_curve = binary.compute_precision_curve(evidence.sample, scores)
    assert roc_curve.mean() == pytest.approx(checks.au_roc.value, abs=0.003)
    assert precision_curve.mean() == pytest.approx(checks.intervals["au_pr"].value, abs=0.003)


def test_roc_band_has_expected_width(evidence):
    low, high = binary.compute_roc_band(evidence.sample, evidence.units["probability"].to_numpy())
    assert 0.15 < (high - low)[100] < 0.5


def test_precision_recall_figure_has_reported_chance_level(evidence, checks):
    (axes,) = binary.draw_precision_recall_curve(evidence, checks).axes
    assert axes.lines[1].get_ydata()[0] == checks.chance_au_pr


def test_roc_legend_has_reported_areas(evidence, checks):
    (axes,) = binary.draw_roc_curve(evidence, checks, baselines.fit_baselines(evidence)).axes
    labels = [text.get_text() for text in axes.get_legend().get_texts()]
    assert labels[0] == f"Model {checks.au_roc.format()}"
    assert labels[1] == f"Metadata {checks.get_baseline_au_roc('metadata'):.2f}"
