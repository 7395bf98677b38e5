import numpy as np
import pandas as pd
import pytest
from support.manifests import build_manifest, get_labels, load_manifest, parse_suggested_flag

from asthma_tf.data import visits
from asthma_tf.data.cohort import require_usable_fraction
from asthma_tf.errors import DataError
from asthma_tf.metrics.units import compute_person_weights

CHANGING_LABELS = build_manifest(
    participant=list("aaaabbcc"),
    submission=[1, 2, 2, 3, 1, 2, 1, 2],
    asthma=[0, 1, None, None, 1, None, 0, 0],
)


def test_error_for_changing_labels_suggests_visit_unit(tmp_path):
    with pytest.raises(DataError, match="--unit=visit"):
        require_usable_fraction(load_manifest(tmp_path, CHANGING_LABELS), 0.34)


def test_label_is_filled_only_within_its_visit(tmp_path):
    cohort = load_manifest(tmp_path, CHANGING_LABELS, unit="visit")
    assert get_labels(cohort) == [0, 1, 1, -1, 1, -1, 0, 0]
    np.testing.assert_allclose(compute_person_weights(cohort.recordings), [0.5, 0.25, 0.25, 1, 0.5, 0.5])


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"date": ["2024-03-01", "2024-01-15", "2024-02-01"]}, [1, 2, 0]),
        ({"submission": ["a", "b", "c"], "date": ["2024-03-01", "2024-01-15", "2024-02-01"]}, [1, 2, 0]),
        ({"submission": ["V-10", "V-2", "V-9"]}, [1, 2, 0]),
        ({"submission": ["2024-03-01", "2023-12-15", "2024-02-01"]}, [1, 2, 0]),
        ({"submission": ["week 2", "month 1", "month 6"]}, [0, 1, 2]),
        ({"visit": ["Week 12", "Week 4", "Baseline"]}, [2, 1, 0]),
        ({}, [0, 1, 2]),
    ],
)
def test_visits_are_sorted_by_date_name_or_row_order(tmp_path, columns, expected):
    table = build_manifest(participant="a", asthma=[0, 1, 0], **columns)
    rows = load_manifest(tmp_path, table, unit="visit").recordings
    assert rows["unit_id"].nunique() == 3
    assert np.argsort(rows["time"].to_numpy()).tolist() == expected


def test_date_identifies_visit_and_must_be_valid(tmp_path):
    table = build_manifest(participant="a", asthma=[1, None, 0], date=[*["2024-03-01"] * 2, "2024-03-02"])
    assert load_manifest(tmp_path, table, unit="visit").recordings["label"].tolist() == [1, 1, 0]
    table.loc[2, "date"] = "soon"
    with pytest.raises(DataError, match="row 4: date is 'soon', which is not a date"):
        load_manifest(tmp_path, table, unit="visit")


SESSION_TIMES = pd.Series(
    pd.to_datetime(
        ["2024-01-15 07:30", "2024-01-15 07:32", "2024-01-15 23:59", "2024-01-16 00:01", "2024-01-16 07:30"]
    )
)
SESSION_SECONDS = (SESSION_TIMES - pd.Timestamp(0)).dt.total_seconds()


def get_visit_indices(directory, table, **flags):
    """Returns each recording's visit, counted in the order of time."""
    rows = load_manifest(directory, table, unit="visit", **flags).all_recordings
    return rows.groupby(["time", "unit_id"]).ngroup().tolist()


@pytest.mark.parametrize(
    "columns",
    [
        {"timestamp": SESSION_TIMES},
        {"timestamp": SESSION_SECONDS},
        {"date": SESSION_TIMES.dt.strftime("%m/%d/%y %I:%M %p")},
        {"date": SESSION_SECONDS / 86_400 + 25_569},
        {"date": SESSION_TIMES.dt.date, "time": SESSION_TIMES.dt.time},
        {"study_day": (SESSION_SECONDS / 86_400 - 19_725).round(3)},
    ],
)
def test_timestamps_are_grouped_into_sessions_in_any_format(tmp_path, columns):
    table = build_manifest(participant="a", asthma=[0, 0, 1, 1, 0], **columns)
    assert get_visit_indices(tmp_path, table) == [0, 0, 1, 1, 2]
    assert get_visit_indices(tmp_path, table[::-1]) == [2, 1, 1, 0, 0]


@pytest.mark.parametrize(
    "columns",
    [{"Visit No": [1, 1, 2, 3]}, {"redcap_event_name": "home", "redcap_repeat_instance": [1, 1, 2, 3]}],
)
def test_visit_or_repeat_instance_column_identifies_visits(tmp_path, columns):
    table = build_manifest(participant="a", asthma=[1, None, None, 0], **columns)
    assert get_labels(load_manifest(tmp_path, table, unit="visit")) == [1, 1, -1, 0]


@pytest.mark.parametrize(
    ("labels", "columns", "message", "first_result", "second_result"),
    [
        ([0, 0, 1, 1], {"session": [1, 1, 2, 2]}, "row 3: session", [0, 0, 1, 1], [0, 1, 2, 3]),
        ([0, 0, 1, 1], {"date": "2024-03-01", "slot": list("aabb")}, "row 4: slot", [0, 0, 1, 1], [0] * 4),
        ([0, 0, 1, 0], {"date": [1, 1, 2, 2]}, "row 4: date .* different labels", [0, 0, 1, 1], [0, 1, 2, 3]),
        (
            [0, 0, 1, 1],
            {"visit": [1, 1, 2, 2], "date": [1, 1, 5, 9]},
            "row 5: date .* earlier",
            [0, 0, 1, 2],
            [0, 0, 1, 1],
        ),
        (
            [0, 0, 1, 1],
            {"test_date": [f"2024-03-0{day}" for day in "4321"]},
            "row 3: test_date",
            [3, 2, 1, 0],
            [0, 1, 2, 3],
        ),
        ([0, 0, 1, 1], {"week": [4, 3, 2, 1]}, "row 3: week", [3, 2, 1, 0], [0, 1, 2, 3]),
    ],
)
def test_ambiguous_visits_are_rejected_with_flag_for_each_reading(
    tmp_path, labels, columns, message, first_result, second_result
):
    table = pd.concat(
        [
            build_manifest(participant="a", asthma=labels, **columns),
            build_manifest(
                participant=["b", "c"],
                asthma=[0, 1],
                **{name: pd.Series(values).iloc[0] for name, values in columns.items()},
            ),
        ]
    ).assign(path=range(6))
    with pytest.raises(DataError, match=message) as raised:
        load_manifest(tmp_path, table, unit="visit")
    for index, expected in enumerate([first_result, second_result]):
        rows = load_manifest(
            tmp_path, table, unit="visit", **parse_suggested_flag(raised, "columns", index)
        ).all_recordings
        assert rows[:4].groupby(["time", "unit_id"]).ngroup().tolist() == expected


@pytest.mark.parametrize("columns", [{"date": "2024-03-01"}, {"visit": 1}])
def test_label_is_not_copied_between_rows_that_another_column_separates(tmp_path, columns):
    table = build_manifest(
        participant=list("aabb"), asthma=[1, None, 0, None], slot=["am", "pm"] * 2, **columns
    )
    with pytest.raises(DataError, match="row 3: slot") as raised:
        load_manifest(tmp_path, table, unit="visit")
    assert get_labels(
        load_manifest(tmp_path, table, unit="visit", **parse_suggested_flag(raised, "columns"))
    ) == [1, -1, 0, -1]


def test_column_within_which_label_is_constant_may_identify_visits(tmp_path):
    table = build_manifest(
        participant=list("aaaabbbb"), spirometry_no=[1, 1, 2, 2] * 2, asthma=[0, 0, 1, 1, 1, 1, 0, 0]
    )
    with pytest.raises(DataError, match="--columns=visit:spirometry_no"):
        load_manifest(tmp_path, table, unit="visit")


def test_prior_values_use_only_earlier_visits_of_same_person():
    rng = np.random.default_rng(0)
    ids, times = rng.choice(list("abc"), 40), rng.choice([1, 2, 3, 5, 8, np.nan], 40)
    rows, values = pd.DataFrame({"participant": ids, "time": times}), pd.Series(rng.normal(size=40))
    histories = [rows["time"][(ids == person) & (times < time)] for person, time in rows.to_numpy()]
    expected = [values[history.index].mean() for history in histories]
    np.testing.assert_allclose(visits.compute_prior_mean(values, rows), expected)
    expected = [values[history.index[history == history.max()]].mean() for history in histories]
    np.testing.assert_allclose(visits.get_previous_value(values, rows), expected)
