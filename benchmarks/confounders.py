"""Measures the confounder checks' false-positive and detection rates, and their run time on a wide table.

    python -m benchmarks.confounders [COHORTS]

Each cohort has 200 simulated people, and is passed to `asthma_tf.assess`.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import special

import asthma_tf
from asthma_tf import console
from asthma_tf.evaluation.findings import Severity

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.assessments import check_table  # noqa: E402

PERSON_COUNT = 200
HEADINGS = ["A column predicts", "Confounded", "Beats or adds", "Gain over metadata", "Gain added to it"]

# Each returns the true log odds, which are also the score: the worst case for the metadata baseline.
RISK_FUNCTIONS: dict[str, Callable[[pd.DataFrame], pd.Series]] = {
    "Age": lambda people: (people["age"] - 50) / 12,
    "Age, weakly": lambda people: (people["age"] - 50) / 30,
    "The young and the old": lambda people: ((people["age"] - 50) / 16) ** 2 - 1.3,
    "Over 62": lambda people: 3.0 * (people["age"] > 62) - 1.2,
    "Age, sex and smoking": lambda people: (
        (people["age"] - 50) / 20 + (people["sex"] == "male") + 1.5 * (people["smoker"] == "yes") - 1
    ),
    "Age in one sex only": lambda people: (people["age"] - 50) / 8 * (people["sex"] == "male"),
    "One of 40 practices": lambda people: 2.5 * np.sin(people["practice"] * 7.0),
}


def simulate_metadata(
    rng: np.random.Generator, noise_column_count: int, person_count: int = PERSON_COUNT
) -> pd.DataFrame:
    noise_generators = [
        lambda: rng.choice(["yes", "no"], person_count, p=[0.1, 0.9]),
        lambda: rng.normal(size=person_count).round(2),
        lambda: rng.choice(list("abcde"), person_count),
        lambda: rng.integers(40, size=person_count),
    ]
    columns = {
        "participant": range(person_count),
        "age": rng.integers(18, 83, person_count),
        "sex": rng.choice(["female", "male"], person_count),
        "smoker": rng.choice(["yes", "no"], person_count, p=[0.3, 0.7]),
        "practice": rng.integers(40, size=person_count),
    }
    for index in range(noise_column_count):
        columns[f"q{index}"] = noise_generators[index % len(noise_generators)]()
    return pd.DataFrame(columns)


def add_labels_and_scores(people: pd.DataFrame, logits: np.ndarray, rng: np.random.Generator) -> pd.DataFrame:
    probability = special.expit(logits)
    return people.assign(label=rng.binomial(1, probability), probability=probability)


def summarise_checks(tables: list[pd.DataFrame]) -> list[str]:
    """Returns the cells under HEADINGS: three rates and two mean gains."""
    results = []
    for table in tables:
        assessment, _ = check_table(table)
        gains = [assessment.checks.baselines[name].au_roc_gain for name in ("metadata", "combined")]
        is_confounded = any(
            finding.cause and finding.severity is Severity.CRITICAL for finding in assessment.findings
        )
        outcomes = [
            bool(assessment.checks.confounders),
            is_confounded,
            any(gain.is_above(0) for gain in gains),
        ]
        results.append([*outcomes, *(gain.value for gain in gains)])
    means = np.mean(results, axis=0)
    return [*(f"{rate:.1%}" for rate in means[:3]), *(f"{gain:+.3f}" for gain in means[3:])]


def main(cohort_count: int = 200) -> None:
    rng, rows = np.random.default_rng(1), []
    for name, compute_risk in RISK_FUNCTIONS.items():
        cohorts = [simulate_metadata(rng, 10) for _ in range(cohort_count)]
        tables = [add_labels_and_scores(people, compute_risk(people), rng) for people in cohorts]
        rows.append([name, *summarise_checks(tables)])
    for name, prevalence in [("Real signal", 0.5), ("Real signal, a fifth positive", 0.2)]:
        cohort_logits = rng.normal(1.3 * special.logit(prevalence), 1.5, (cohort_count, PERSON_COUNT))
        tables = [add_labels_and_scores(simulate_metadata(rng, 96), logits, rng) for logits in cohort_logits]
        rows.append([name, *summarise_checks(tables)])
    print(console.format_table(["The score is", *HEADINGS], rows))

    for person_count in (200, 2000):
        people = simulate_metadata(rng, 1996, person_count)
        table = add_labels_and_scores(people, rng.normal(0, 1.5, person_count), rng)
        start = time.perf_counter()
        asthma_tf.assess(table)
        print(f"2,000 columns of {person_count} people: {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
