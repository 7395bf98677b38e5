import numpy as np
from scipy import special
from support.assessments import get_severities, select_findings
from support.simulated_scores import assign_logit, check_test_rows, render_findings, simulate_scores

from asthma_tf.evaluation import confounding
from asthma_tf.evaluation.confounding import Kind
from asthma_tf.evaluation.findings import Severity


def test_baselines_detect_narrowband_noise_and_recruitment_date():
    rows = simulate_scores(0, 300, 1).rows
    spectra = np.array(rows["background"].tolist()) + np.outer(2.5 * rows["label"], np.arange(16) == 3)
    # The positives were recruited in the middle of the study, so the date has no linear effect.
    dates = np.where(rows["label"], 19_500, 19_000 + 1000 * (np.arange(300) % 4 == 0)) + rows["seconds"]
    checks = check_test_rows(rows.assign(background=list(map(tuple, spectra)), date=dates))
    assert checks.get_baseline_au_roc("background") > 0.9
    assert checks.get_baseline_au_roc("recording") > 0.95
    findings = select_findings(confounding.collect_findings(checks), Kind.RECORDING_BASELINE)
    assert [finding.subject for finding in findings] == ["recording", "background"]
    text = " ".join(render_findings(checks))
    assert "may come from the room" in text
    assert "sample rate and date alone" in text


def test_model_that_outperforms_background_baseline_can_be_confounded_by_it():
    rng, rows = np.random.default_rng(0), simulate_scores(0, 600, 0).rows.assign(seconds=5.0)
    noise_levels = rng.normal(1.2 * rows["label"])
    rows["background"] = list(map(tuple, np.column_stack([rng.normal(size=(600, 3)), 5 * noise_levels])))
    checks = check_test_rows(assign_logit(rows, noise_levels + rng.normal(0.7 * rows["label"], 0.6)))
    assert checks.baselines["background"].au_roc_gain.is_above(0)
    (finding,) = select_findings(confounding.collect_findings(checks), Kind.RECORDING_BASELINE)
    assert finding.subject == "background"
    assert finding.severity is Severity.CRITICAL
    text = " ".join(render_findings(checks))
    assert "may come from the room" in text
    assert "confounded by the room or the device, though only in" in text


def test_score_that_depends_only_on_age_is_confounded():
    rng = np.random.default_rng(0)
    ages = rng.uniform(4, 18, 1000)
    rows = assign_logit(simulate_scores(0, 1000, 0).rows, (ages - 11) / 4)
    rows = rows.assign(label=rng.binomial(1, special.expit(rows["logit"])), age=(ages // 2).astype(str))
    checks = check_test_rows(rows, ("age",), ("age",))
    severities = get_severities(confounding.collect_findings(checks), Kind.CONFOUNDING_COLUMN)
    assert severities == {("age",): Severity.CRITICAL}
    assert "confounded by age, and nothing useful is left" in " ".join(render_findings(checks))


def test_matched_score_is_omitted_for_effective_sample_size_of_six():
    rows = simulate_scores(0, 120, 2).rows
    sites = np.where(rows["label"] == 1, "clinic", "online")
    sites[[0, 2, 4, 6]], sites[1] = "clinic", "online"
    checks = check_test_rows(rows.assign(site=sites), ("site",), ("site",))
    assert checks.matching.people.minority_count == 60
    assert np.isnan(checks.matching.au_roc.value)
    (finding,) = select_findings(confounding.collect_findings(checks), Kind.TOO_FEW_MATCHED)
    assert finding.counts["effective"] == 6
    assert "they count as 6" in " ".join(render_findings(checks))
