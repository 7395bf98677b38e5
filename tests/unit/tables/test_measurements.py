"""Outliers in a numeric label, a cutoff or another tool's estimates, and the flags that settle them."""

import numpy as np
import pandas as pd
import pytest
from support.manifests import build_manifest, get_labels, load_manifest, parse_suggested_flag

import asthma_tf
from asthma_tf.errors import DataError

PEAK_FLOWS = np.random.default_rng(0).normal(420, 80, 60).round()
REGRESSION_FLAGS = {"task": "regression", "target": "pef"}


@pytest.mark.parametrize("codes", [[999, 999, 999], [-10, -30, -10, -10], [4200]])
@pytest.mark.parametrize("flags", [REGRESSION_FLAGS, {"target": "pef<400"}])
def test_outlier_is_rejected_with_flags_that_exclude_or_accept_it(tmp_path, codes, flags):
    table = build_manifest(pef=[*PEAK_FLOWS, *codes])
    with pytest.raises(DataError, match=f"row 62: pef is '{codes[0]}") as raised:
        load_manifest(tmp_path, table, **flags)
    excluded = load_manifest(tmp_path, table, **flags, **parse_suggested_flag(raised, "missing_values"))
    assert excluded.rejected.index.tolist() == list(range(62, 62 + len(codes)))
    assert load_manifest(
        tmp_path, table, **flags, **parse_suggested_flag(raised, "label_range")
    ).rejected.empty


def test_fractions_among_percentages_are_rejected(tmp_path):
    table = build_manifest(ratio=np.where(np.arange(60) % 3 == 1, PEAK_FLOWS / 600, PEAK_FLOWS / 6))
    with pytest.raises(DataError, match="row 3: ratio .* 20. Convert them"):
        load_manifest(tmp_path, table, target="ratio<70")


def test_value_outside_label_range_has_no_label_and_code_inside_is_real(tmp_path):
    table = build_manifest(pef=[1.5, 2, 3, 99, 620])
    cohort = load_manifest(tmp_path, table, label_range=(0.3, 100), **REGRESSION_FLAGS)
    assert get_labels(cohort) == [1.5, 2, 3, 99, -1]
    assert cohort.label_description.endswith("No label: 620.0.")


def test_label_that_one_person_repeats_is_not_a_frequent_code(tmp_path):
    table = build_manifest(participant=[*range(60), *[60] * 30], pef=[*PEAK_FLOWS, *[700] * 30])
    assert load_manifest(tmp_path, table, **REGRESSION_FLAGS).rejected.empty


def test_estimates_are_checked_against_labels():
    scores = pd.DataFrame({"participant": range(60), "label": PEAK_FLOWS, "estimate": PEAK_FLOWS + 10})
    with pytest.raises(DataError, match="row 2: estimate"):
        asthma_tf.assess(scores.assign(estimate=PEAK_FLOWS * 1000))
    with pytest.raises(DataError, match="row 2: estimate"):
        asthma_tf.assess(scores.assign(estimate=PEAK_FLOWS / 60))
    scores.loc[:1, "estimate"] = -999
    with pytest.raises(DataError, match="row 2: estimate is '-999"):
        asthma_tf.assess(scores)
    metrics = asthma_tf.assess(scores, missing_values=[-999]).metrics
    assert metrics["people"]["mae"] == pytest.approx(10)
    assert "Left out 2 rows whose score is missing." in metrics["notes"]
