import dataclasses
import itertools
import math

import pytest
from support.simulated_scores import render_findings, run_binary_checks, simulate_holdout

from asthma_tf.evaluation.adjustment import AdjustedScore
from asthma_tf.evaluation.confounding import BaselineComparison, ClassCounts, MatchedScore
from asthma_tf.metrics.intervals import Interval

# AU-ROC intervals.
HIGH, MARGINAL, WIDE = Interval(0.8, 0.7, 0.9), Interval(0.55, 0.52, 0.58), Interval(0.7, 0.4, 0.9)
CHANCE, INVERTED, UNDEFINED = Interval(0.5, 0.45, 0.55), Interval(0.3, 0.2, 0.4), Interval(math.nan)
# Intervals of a difference in AU-ROC.
GAIN, LOSS = Interval(0.1, 0.05, 0.15), Interval(-0.1, -0.15, -0.05)
UNCERTAIN, ZERO = Interval(0.0, -0.1, 0.1), Interval(0.0, -0.01, 0.01)


def create_adjusted_score(au_roc, change=UNCERTAIN):
    return AdjustedScore(au_roc, change, explains_much=change == LOSS, is_confounded=change == LOSS)


CONFOUNDED = create_adjusted_score(CHANCE, LOSS)


@pytest.fixture(scope="module")
def render_text():
    """Returns a function that renders the findings of checks with the specified intervals."""
    checks = run_binary_checks(simulate_holdout(1, 60))

    def render_checks(
        au_roc=HIGH, matched=None, change=UNCERTAIN, matched_count=30, columns=None, **baselines
    ):
        counts = ClassCounts(matched_count, matched_count)
        matching = matched and MatchedScore(
            **vars(create_adjusted_score(matched, change)),
            columns=["age", "sex"],
            people=counts,
            effective_people=4.2,
            balance=[],
        )
        overrides = {
            "au_roc": au_roc,
            "baselines": {
                name: BaselineComparison(score, score, gain, gain)
                for name, (score, gain) in baselines.items()
            },
            "matching": matching,
            "confounders": columns or {},
            "matched_on_baselines": {
                name: create_adjusted_score(HIGH) for name in baselines.keys() & {"recording", "background"}
            },
        }
        return " ".join(render_findings(dataclasses.replace(checks, **overrides)))

    return render_checks


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, "The model is better than chance: AU-ROC 0.80 (0.70 to 0.90) per person."),
        ({"au_roc": MARGINAL}, "better than chance, but by too little"),
        ({"au_roc": WIDE}, "Cannot tell whether the model beats chance"),
        ({"au_roc": CHANCE}, "The model is no better than chance"),
        ({"au_roc": INVERTED}, "The model is worse than chance"),
        ({"au_roc": Interval(0.9)}, "Do not quote"),
        ({}, "There is no metadata"),
        ({}, "There are no columns to match on"),
        ({}, "30 positive and 30 negative: a small sample"),
        ({"metadata": (HIGH, GAIN), "combined": (HIGH, GAIN)}, "the model is better. Adding the audio"),
        ({"metadata": (HIGH, GAIN), "combined": (HIGH, ZERO)}, "the model is better. There are no"),
        (
            {"metadata": (HIGH, LOSS), "combined": (HIGH, GAIN)},
            "worse. Adding the audio to the metadata impr",
        ),
        ({"metadata": (HIGH, UNCERTAIN), "combined": (HIGH, ZERO)}, "gains nothing useful"),
        (
            {"metadata": (HIGH, UNCERTAIN), "combined": (HIGH, UNCERTAIN)},
            "not clearly better. Cannot tell whether",
        ),
        ({"recording": (HIGH, UNCERTAIN)}, "may come from how the recordings were made"),
        ({"background": (HIGH, LOSS)}, "so the model's score may come from the room"),
        ({"background": (HIGH, GAIN)}, "may come from the room or the device. With the classes reweighted"),
        (
            {"matched": UNDEFINED, "matched_count": 4},
            "too few people (4 positive and 4 negative), so confounding cannot",
        ),
        ({"matched": UNDEFINED}, "they count as 4"),
        ({"matched": HIGH}, "sex, the model is still better than chance at 0.80 (0.70 to 0.90)."),
        ({"matched": HIGH, "change": LOSS}, "confounded by age and sex, though only in part"),
        ({"matched": HIGH, "change": Interval(-0.02, -0.03, -0.01)}, "a little of the score comes from age"),
        ({"columns": {"ward": CONFOUNDED}}, "confounded by ward, and nothing useful is left"),
        ({"columns": {"ward": CONFOUNDED}, "matched": HIGH}, "age and sex, AU-ROC is 0.80"),
        ({"columns": dict.fromkeys("abcde", CONFOUNDED)}, "confounded by e, and nothing useful is left"),
        ({"columns": {"ward": create_adjusted_score(HIGH)}}, "from ward, but that explains little"),
        (
            {"columns": {"ward": create_adjusted_score(UNDEFINED)}},
            "share a value of ward to adjust for it",
        ),
        ({"matched": CHANCE, "change": LOSS}, "confounded by age and sex, and nothing useful is left"),
        ({"matched": WIDE, "change": LOSS}, "too wide to tell whether anything is left"),
        ({"matched": CHANCE}, "too low to be useful"),
        ({"matched": WIDE}, "too wide to tell a real signal from confounding"),
        ({"au_roc": WIDE, "matched": WIDE}, "After matching on age and sex, AU-ROC is 0.70"),
    ],
)
def test_sentence_matches_interval(render_text, arguments, expected):
    assert expected in render_text(**arguments)


def test_sentences_are_consistent(render_text):
    au_rocs, gains = [HIGH, MARGINAL, WIDE, CHANCE, INVERTED], [GAIN, LOSS, UNCERTAIN, ZERO]
    for au_roc, baseline_au_roc, gain, change in itertools.product(au_rocs, au_rocs, gains, gains):
        baseline, combined = (baseline_au_roc, gain), (baseline_au_roc, change)
        text = render_text(
            au_roc, baseline_au_roc, change, metadata=baseline, combined=combined, background=baseline
        )
        assert ("no better than chance" in text) == (au_roc == CHANCE)
        if not au_roc.is_above(0.5):
            for claim in ["is better", "still better", "improves", "confounded"]:
                assert claim not in text
        if "the model is better" in text:
            assert "gains nothing" not in text
