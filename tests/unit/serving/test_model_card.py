import dataclasses

import pytest
from support.simulated_reports import get_cross_validation_report

from asthma_tf.runs.loading import load_model_metadata
from asthma_tf.serving.model_card import get_stored_scores, render_card


@pytest.fixture(scope="module")
def metadata(stored_runs):
    """The metadata of a cross-validated model, with the scores of the simulated report."""
    scores = get_stored_scores(get_cross_validation_report().summary)
    stored_metadata = load_model_metadata(stored_runs / "tuned")
    return dataclasses.replace(stored_metadata, metrics=scores, sensitivity=0.9, fitted_on_everyone=False)


def test_card_has_scores_per_person_and_per_recording(metadata):
    text, metrics = render_card(metadata), get_cross_validation_report().metrics
    assert (
        "**{value:.2f} ({low:.2f} to {high:.2f})**".format(**metrics["checks"]["intervals"]["au_roc"]) in text
    )
    assert "fold 1's model" in text
    assert "| Specificity" in text
    assert "serving_default" not in text
    per_recording, per_person = metrics["test"]["sensitivity"], metrics["people"]["sensitivity"]
    assert per_recording != per_person
    assert f"Sensitivity | {per_recording:.2f} | {per_person:.2f} (" in " ".join(text.split())


def test_card_omits_unfamiliar_status_without_novelty_detector(metadata):
    assert "unfamiliar" not in render_card(dataclasses.replace(metadata, checks_familiarity=False))


def test_litert_card_omits_scores_that_new_threshold_invalidates(metadata):
    modified_metadata = dataclasses.replace(
        metadata, sensitivity=0.8, fitted_on_everyone=True, checks_familiarity=True
    )
    text = render_card(modified_metadata, litert=True)
    assert "do not apply" in text
    assert "| Specificity" not in text
    assert "fitted on all people" in text
    assert "| 0      | ok" in text
    assert "the status `unfamiliar`" in text


def test_card_has_predictive_value_at_prevalence_of_export(metadata):
    scores = get_cross_validation_report().metrics["people"]
    true_positives, false_positives = 0.05 * scores["sensitivity"], 0.95 * (1 - scores["specificity"])
    text = render_card(metadata.shift_to_prevalence(0.05))
    assert f"| {true_positives / (true_positives + false_positives):.2f} (" in next(
        line for line in text.splitlines() if line.startswith("| PPV")
    )
    assert "PPV and NPV hold where 5.0% are positive" in text
