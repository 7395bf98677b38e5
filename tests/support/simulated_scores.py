"""Scored people with a known structure, for testing the checks and the report without a model."""

import numpy as np
import pandas as pd
from scipy import special

from asthma_tf.data.metadata import Metadata
from asthma_tf.evaluation import baselines, binary
from asthma_tf.evaluation.evidence import Evidence, FoldResult, ScoredExamples
from asthma_tf.report.binary import BinaryReport
from asthma_tf.report.findings import render_finding
from asthma_tf.tasks.binary import BinaryCalibration

IDENTITY_CALIBRATION = BinaryCalibration(scale=1.0, shift=0.0, prevalence=0.5, raw_threshold=0.0)
METADATA = ("sex", "language", "wheezy")


def run_binary_checks(evidence):
    return binary.run_checks(evidence, baselines.fit_baselines(evidence))


def check_test_rows(rows, metadata=(), match_on=()):
    """Runs the binary checks on `rows` as a test set without training people."""
    fold = FoldResult(ScoredExamples(rows), calibration=IDENTITY_CALIBRATION)
    return run_binary_checks(build_evidence([fold], metadata, match_on))


def render_findings(checks):
    return [render_finding(finding, BinaryReport.renderers) for finding in checks.collect_findings("", {})]


def assign_logit(rows, logit):
    return rows.assign(logit=logit, probability=special.expit(logit), prediction=(logit >= 0).astype(int))


def assign_ids(rows):
    """Makes each participant a separate unit and group."""
    return rows.assign(unit_id=rows["participant"], group_id=rows["participant"])


def simulate_raw_scores(seed, size=60, separation=1.0, decimals=1):
    """Returns labels, of which a third are positive, and normal scores that are rounded to create ties."""
    labels = (np.arange(size) % 3 == 0).astype(int)
    return labels, np.random.default_rng(seed).normal(separation * labels).round(decimals)


def build_raw_rows(labels, raw, **columns):
    """Returns one fold's rows, by default one per person, with `raw` also as the probability."""
    rows = pd.DataFrame({"participant": np.arange(len(labels)), "label": labels, "fold": 1, "raw": raw})
    return assign_ids(rows.assign(probability=raw, prediction=(raw > 0.5).astype(int)).assign(**columns))


def simulate_visits(rng, person_count=40, state_effect=0.0):
    """The logit is each person's propensity to be positive, plus `state_effect` times the label."""
    participants = np.repeat(range(person_count), rng.integers(6, 20, person_count))
    propensities = rng.normal(0, 1.5, person_count)[participants]
    labels = rng.binomial(1, special.expit(propensities))
    logits = propensities + state_effect * labels + rng.normal(0, 0.5, len(participants))
    rows = pd.DataFrame({"participant": participants, "label": labels, "probability": special.expit(logits)})
    return rows.assign(submission=rows.groupby("participant").cumcount() + 1)


def simulate_cohort(logits, rng, **columns):
    """Returns a table for `asthma_tf.assess` whose scores are the true probabilities."""
    probability = special.expit(logits)
    table = pd.DataFrame({"label": rng.binomial(1, probability), "probability": probability, **columns})
    return table.assign(participant=table.index, sex=rng.choice(["female", "male"], len(table)))


def simulate_scores(seed, person_count, signal, split="test"):
    """`wheezy` predicts the label strongly and `seconds` weakly. The embedding holds sex but not language."""
    rng = np.random.default_rng(seed)
    label = np.arange(person_count) % 2
    participants = [f"{seed}-{index}" for index in range(person_count)]
    rows = pd.DataFrame({"participant": participants, "label": label}).assign(
        submission="1",
        split=split,
        fold=1,
        seconds=rng.normal(10 + label),
        level_db=-20.0,
        sample_rate=16_000,
        date=np.nan,
        background=list(
            map(tuple, rng.normal(size=(person_count, 16)) + rng.normal(0, 5, (person_count, 1)))
        ),
        sex=rng.choice(["female", "male"], person_count),
        language=rng.choice(["en", "es", "rare"], person_count, p=[0.6, 0.38, 0.02]),
        wheezy=np.where(rng.random(person_count) < 0.1 + 0.7 * label, "yes", "no"),
    )
    logit = signal * (rng.normal(signal * label) - signal / 2) + rng.normal(0, 1e-3, person_count)
    embeddings = rng.normal(size=(person_count, 16)) + (rows[["sex"]] == "male").to_numpy()
    return ScoredExamples(assign_logit(assign_ids(rows), logit), embeddings)


def build_evidence(folds, columns=METADATA, match_on=("sex", "language")):
    """The rows of `folds` also hold the metadata."""
    scored_rows = [scored.rows for fold in folds for scored in (fold.test, fold.dev) if scored]
    rows = pd.concat([*(fold.train for fold in folds), *scored_rows], ignore_index=True)
    values = rows[list(dict.fromkeys([*columns, *match_on]))]
    metadata = Metadata(values, rows[[]], values, tuple(columns), tuple(match_on))
    return Evidence(folds, metadata.aggregate_by_unit(rows["unit_id"]))


def simulate_holdout(signal, person_count=400, external=False):
    test, dev, train = (
        simulate_scores(seed, person_count, signal, split)
        for seed, split in enumerate(["test", "dev", "train"])
    )
    fold = FoldResult(test, *((None, None) if external else (dev, train.rows)), IDENTITY_CALIBRATION)
    return build_evidence([fold])


def build_cross_validation(scored, metadata=METADATA, match_on=("sex", "language"), fold_count=5):
    """As under the default recipe, each fold's validation scores are those of its training people."""
    fold_numbers = pd.factorize(scored.rows["participant"])[0] % fold_count + 1

    def select_rows(mask, split, number):
        return ScoredExamples(scored.rows[mask].assign(split=split, fold=number), scored.embeddings[mask])

    folds = []
    for number in range(1, fold_count + 1):
        test, dev = (
            select_rows(fold_numbers == number, "test", number),
            select_rows(fold_numbers != number, "dev", number),
        )
        train = dev.rows.drop(columns=["logit", "probability", "prediction"]).assign(split="train")
        folds.append(FoldResult(test, dev, train, IDENTITY_CALIBRATION))
    return build_evidence(folds, metadata, match_on)
