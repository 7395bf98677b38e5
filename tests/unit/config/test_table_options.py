import pytest

from asthma_tf.config.defaults import parse_values
from asthma_tf.config.flags import SETTINGS_FLAGS, format_arguments, parse_arguments
from asthma_tf.errors import SettingsError


@pytest.mark.parametrize(
    ("name", "python_value", "text"),
    [
        ("columns", {"start": "Begin, Time", "end": None}, "start:'Begin  Time',end:"),
        ("columns", {"visit": ["date", "period"]}, "visit:date,visit:period"),
        ("missing_values", [999, -3], "999,-3"),
        ("missing_values", [], ""),
        ("label_range", (0.3, None), "0.3:"),
    ],
)
def test_keyword_equals_flag_and_survives_run_flags(name, python_value, text):
    expected = parse_values({name: python_value})
    assert parse_arguments(SETTINGS_FLAGS, [f"--{name}={text}"])[0] == expected
    assert parse_arguments(SETTINGS_FLAGS, format_arguments(expected))[0] == expected


@pytest.mark.parametrize(
    "flags",
    [
        {"columns": "age:years"},
        {"columns": "start"},
        {"columns": "end:a,end:b"},
        {"label_range": "8:1"},
        {"label_range": 8},
    ],
)
def test_invalid_value_is_rejected(flags):
    with pytest.raises(SettingsError, match="expected"):
        parse_values(flags)
