"""Score tables for each task and unit, whose score depends on one known cause."""

import itertools

import numpy as np
import pandas as pd
from scipy import special

from support.assessments import check_table

TASKS, UNITS = ("binary", "regression", "classes"), ("person", "visit")
CONFOUNDERS = ("category", "number", "time", "identity")
CELLS = list(itertools.product(TASKS, UNITS))
_PERSON_COUNTS, _VISIT_COUNT = {"person": 300, "visit": 50}, 8


def simulate_table(task, unit, cause, rng):
    """Returns a table in which the label depends on `cause`, and the score on nothing else.

    If `cause` is "signal", the label depends on every column, and the score only on the label.
    """
    person_count, visit_count = _PERSON_COUNTS[unit], _VISIT_COUNT if unit == "visit" else 1
    participants = np.repeat(np.arange(person_count), visit_count)
    size = len(participants)
    days = (
        rng.integers(360, size=size)
        if unit == "person"
        else 40 * (np.arange(size) % visit_count) + rng.integers(30, size=size)
    )
    # By person, one speaker has three participant ids, which a second id links.
    speakers = participants // 3 if (cause, unit) == ("identity", "person") else participants
    causes = {
        "category": rng.choice([-1, 1], size),
        "number": rng.normal(size=size).round(2),
        "time": (days - days.mean()) / days.std(),
        "identity": rng.normal(size=person_count)[speakers],
    }
    risk = sum(causes.values()) / 2 if cause == "signal" else causes[cause]
    severity = risk + rng.normal(0, 0 if cause == "identity" and unit == "person" else 0.7, size)
    labels = {
        "binary": (severity > 0).astype(int),
        "classes": np.digitize(severity, [-0.6, 0.6]),
        "regression": 10 + severity.round(3),
    }[task]
    scores = (
        rng.normal((labels - labels.mean()) / labels.std(), 1.2)
        if cause == "signal"
        else rng.normal(risk, 0.3)
    )
    table = pd.DataFrame({"participant": participants, "label": labels, "fold": participants % 5 + 1}).assign(
        app=np.where(causes["category"] > 0, "clinic", "public"),
        temperature=15 + 4 * causes["number"],
        date=pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D"),
        age=rng.integers(18, 80, person_count)[speakers],
        sex=rng.choice(["female", "male"], person_count)[speakers],
        nhs_number=1_000_003 + 7919 * speakers,
    )
    if task == "binary":
        return table.assign(probability=special.expit(scores))
    if task == "regression":
        return table.assign(estimate=10 + scores * (0.5 if cause == "signal" else 1))
    probabilities = special.softmax(np.outer(scores, [-1.5, 0, 1.5]) + [0, 0.5, 0], axis=1)
    return table.join(pd.DataFrame(probabilities).add_prefix("probability_"))


def list_causes(table, unit):
    """Returns the cause of each caution on confounding, with "identity" if the score recognises people."""
    assessment, notices = check_table(table, unit=unit)
    cautions = [finding for finding in assessment.findings if finding.is_caution]
    causes = [
        finding.cause or finding.kind.name.lower()
        for finding in cautions
        if finding.remedy.name != "RECALIBRATE"
    ]
    return causes + ["identity" for notice in notices if "may know them" in notice]
