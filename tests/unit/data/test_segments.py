import pytest
from support.manifests import build_manifest, load_manifest, parse_suggested_flag

from asthma_tf.data.corpus import get_clips
from asthma_tf.errors import DataError


def read_first_clip(directory, cells, **flags):
    """Returns `start`, `end` and `channel`."""
    cohort = load_manifest(directory, build_manifest(asthma=[0, 1], **cells), **flags)
    return get_clips(cohort.recordings)[0][1:]


@pytest.mark.parametrize(
    "columns",
    [
        {"Begin Time (s)": 1.5, "End Time (s)": 4},
        {"offset": 1.5, "duration": 2.5},
        {"onset": 1.5, "offset": 4},
        {"start": 1.5, "end": 4, "duration": 60},
        {"start_ms": 1500, "end_ms": 4000},
        {"start": "0 days 00:00:01.500000", "Duration (s)": "2500 ms"},
    ],
)
def test_bounds_are_read(tmp_path, columns):
    assert read_first_clip(tmp_path, columns) == (1.5, 4, None)


def test_timedeltas_of_zero_and_nat_select_whole_file(tmp_path):
    assert read_first_clip(tmp_path, {"start": "0 days", "end": "NaT"}) == (0, None, None)


def test_age_at_onset_selects_no_segment(tmp_path):
    assert read_first_clip(tmp_path, {"onset": 12}) == (None, None, None)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("start", (2, None, None)), ("end", (None, 2, None)), ("duration", (None, 2, None))],
)
def test_single_bound_is_rejected_with_flags_that_settle_it(tmp_path, name, expected):
    with pytest.raises(DataError, match=f"row 2: {name} is '2', and no column") as raised:
        read_first_clip(tmp_path, {name: 2})
    assert read_first_clip(tmp_path, {name: 2}, **parse_suggested_flag(raised, "columns", 1)) == expected
    assert read_first_clip(tmp_path, {name: 2}, **parse_suggested_flag(raised, "columns", 2)) == (None,) * 3


def test_columns_flag_overrides_inferred_bound(tmp_path):
    columns = {"start": 0.5, "Cut From": 1, "end": 4}
    assert read_first_clip(tmp_path, columns, columns="start:'Cut From'") == (1, 4, None)


@pytest.mark.parametrize(
    ("cell", "expected"), [("0", 0), ("1.0", 1), ("Right", 1), ("mean", "mean"), ("", None)]
)
def test_channel_is_read(tmp_path, cell, expected):
    assert read_first_clip(tmp_path, {"channel": cell}) == (None, None, expected)


def test_channel_with_another_meaning_is_rejected(tmp_path):
    with pytest.raises(DataError, match="row 2: channel 'web' .* --columns=channel:"):
        read_first_clip(tmp_path, {"channel": "web"})


def test_pair_of_unrecognised_bounds_is_rejected_with_flags_that_settle_it(tmp_path):
    cells = {"cough_start": 1, "cough_end": 2}
    with pytest.raises(DataError, match="row 2: cough_start") as raised:
        read_first_clip(tmp_path, cells)
    assert read_first_clip(tmp_path, cells, **parse_suggested_flag(raised, "columns")) == (1, 2, None)
    assert read_first_clip(tmp_path, cells, **parse_suggested_flag(raised, "columns", 1)) == (None,) * 3
