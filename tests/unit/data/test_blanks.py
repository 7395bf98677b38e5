"""A blank is filled from another visit only in a column that describes the person."""

import pytest
from support import join_metadata
from support.manifests import build_manifest, get_labels, load_manifest

VISITS = {"participant": list("aaabbbccc"), "submission": [1, 2, 3] * 3}


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("in_hospital", "-y-y-y---", "-y-y-y---"),
        ("in_hospital", "y--y-----", "y--y-----"),
        ("ward", "-a--b-a--", "-a--b-a--"),
        ("city", "a--b--a--", "aaabbbaaa"),
        ("sex", "-x-zz-x--", "xxxzzzxxx"),
    ],
)
def test_only_baseline_column_is_filled_across_visits(tmp_path, name, cells, expected):
    table = build_manifest(**VISITS, asthma=[0, 1, 0] * 3, **{name: [cell.strip("-") for cell in cells]})
    values = join_metadata(load_manifest(tmp_path, table, unit="visit", metadata=[name]))[name]
    assert "".join(value or "-" for value in values) == expected


def test_label_that_varies_within_people_is_not_filled_from_another_visit(tmp_path):
    table = build_manifest(**VISITS, fev1=[2, 3, None, 3, 4, None, 2.5, None, None])
    assert get_labels(load_manifest(tmp_path, table, task="regression", target="fev1"))[6:] == [2.5, -1, -1]
