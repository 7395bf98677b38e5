import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn.metrics import roc_auc_score
from support.simulated_reports import get_cross_validation_report
from support.simulated_scores import simulate_scores

from asthma_tf.evaluation import matching
from asthma_tf.metrics.intervals import Interval, Scale
from asthma_tf.metrics.registry import AU_ROC, Metric
from asthma_tf.metrics.units import Unit
from asthma_tf.report.study import Trial, compare_variants, draw_forest_plot, write_study_results
from asthma_tf.tasks import BINARY


def test_difference_is_paired_and_includes_trial_variance():
    people = simulate_scores(0, 300, 0).rows.drop(columns="prediction")
    labels, noise = people["label"], np.random.default_rng(0).normal(size=300)

    def simulate_trials(*effects):
        trials = [people.assign(probability=special.expit(noise + effect * labels)) for effect in effects]
        return [trial.sample(frac=1, random_state=0) for trial in trials]

    def estimate_matched_au_roc(sample, rows):
        covariates = matching.Covariates.from_strata(
            people.set_index("participant")["sex"][rows["participant"]].to_numpy()
        )
        return matching.estimate_balanced_au_roc(sample, rows["probability"].to_numpy(), covariates)

    predictions = {
        "baseline": simulate_trials(1, 1, 1),
        "stable": simulate_trials(1.2, 1.2, 1.2),
        "unstable": simulate_trials(0.7, 1.2, 1.8),
    }
    metrics = [AU_ROC, Metric("matched_au_roc", "Matched AU-ROC", estimate_matched_au_roc, Scale.AU_ROC)]
    differences = compare_variants(predictions, "baseline", BINARY, Unit.PERSON, metrics)
    stable, unstable = differences["stable"]["au_roc"], differences["unstable"]["au_roc"]
    expected = roc_auc_score(labels, noise + 1.2 * labels) - roc_auc_score(labels, noise + labels)
    assert stable.value == pytest.approx(expected)
    assert stable.value - 0.02 < stable.low < stable.value
    assert unstable.low < 0 < stable.value + 0.1 < unstable.high
    assert differences["stable"]["matched_au_roc"].value == pytest.approx(stable.value, abs=0.01)


def test_results_have_validation_and_test_scores(tmp_path):
    report = get_cross_validation_report()
    trial = Trial(report.summary, report.assessment.evidence.test_recordings)
    text = write_study_results(tmp_path, {"baseline": [trial], "copy": [trial]}, "baseline", [], Unit.PERSON)
    table = pd.read_csv(tmp_path / "results.csv", index_col="variant")
    assert "Validation AU-ROC" in text
    assert "do not quote" not in text
    assert table.loc["baseline", "dev_au_roc"] == pytest.approx(report.metrics["dev_people"]["au_roc"])
    assert table.loc["copy", "au_roc_difference"] == 0
    assert (tmp_path / "forest.png").exists()


@pytest.mark.parametrize("person_count", [120, 12])
def test_variants_are_scored_on_common_participants(tmp_path, person_count):
    report = get_cross_validation_report()
    recordings = report.assessment.evidence.test_recordings
    subset = recordings[recordings["participant"].isin([f"0-{index}" for index in range(person_count)])]
    study = {"full": [Trial(report.summary, recordings)], "subset": [Trial(report.summary, subset)]}
    text = write_study_results(tmp_path, study, "full", [], Unit.PERSON)
    table = pd.read_csv(tmp_path / "results.csv", index_col="variant")
    assert table.loc["full", "au_roc"] == table.loc["subset", "au_roc"]
    assert table.loc["subset", "au_roc"] != report.metrics["people"]["au_roc"]
    assert table.loc["subset", "au_roc_difference"] == 0
    assert f"of the {person_count} whom all tested" in text
    assert ("full (do not quote)" in text) == (person_count == 12)


def test_forest_plot_draws_intervals_horizontally():
    titles = {"au_pr": "AU-PR", "au_roc": "AU-ROC"}
    differences = {"rr": dict.fromkeys(titles, Interval(0.02, -0.05, 0.11))}
    for axes in draw_forest_plot(differences, titles, "mixed").axes:
        (segment,) = axes.collections[0].get_segments()
        np.testing.assert_allclose(segment, [[-0.05, 0], [0.11, 0]])
