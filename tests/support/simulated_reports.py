"""Reports of simulated scores. Each is rendered once per process, so tests must not modify it."""

import functools

import numpy as np
import pandas as pd
from scipy import special

import asthma_tf
from asthma_tf.evaluation.assessment import assess_evidence
from asthma_tf.evaluation.evidence import ScoredExamples
from asthma_tf.report.html import ReportContext, render_report
from asthma_tf.report.methods import Methods
from support.simulated_scores import (
    IDENTITY_CALIBRATION,
    assign_logit,
    build_cross_validation,
    simulate_scores,
)


@functools.cache
def get_cross_validation_report():
    """Returns the report of 150 people in five folds, with one to four recordings each."""
    rng, people = np.random.default_rng(0), simulate_scores(0, 150, 1.2)
    indices = np.repeat(np.arange(150), rng.integers(1, 5, 150))
    rows = people.rows.iloc[indices].reset_index(drop=True)
    rows = assign_logit(rows, rng.normal(rows["logit"])).assign(is_unfamiliar=rows.index % 4 == 0)
    evidence = build_cross_validation(ScoredExamples(rows, people.embeddings[indices]))
    context = ReportContext(
        title="A title",
        calibration=IDENTITY_CALIBRATION,
        methods=Methods("The methods."),
        notices=["A <b>notice"],
        notes=["A note."],
        target_sensitivity=0.9,
    )
    return render_report(assess_evidence(evidence), context)


def simulate_score_table():
    """Returns another tool's scores for 300 people, with two recordings each, a year apart in age."""
    rng = np.random.default_rng(0)
    ages, risks = rng.integers(1, 80, 300), rng.normal(size=300)
    sites = rng.choice(["Site 10", "Site 9"], 300)
    people = pd.DataFrame({"participant": range(300), "Age (years)": ages, "Site": sites})
    people["label"] = rng.binomial(1, special.expit(1.5 * risks + (ages - 60) / 30))
    rows = pd.concat([people, people.assign(**{"Age (years)": ages + 1})])
    return rows.assign(probability=special.expit(np.tile(1.5 * risks - 0.7, 2) + rng.normal(size=600)))


@functools.cache
def get_score_table_report():
    """Returns the report of `simulate_score_table`."""
    return asthma_tf.assess(simulate_score_table()).report
