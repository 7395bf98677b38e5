"""Each flag parser, from command-line text and from Python values."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from asthma_tf.config import registry
from asthma_tf.config.defaults import parse_values, resolve_settings
from asthma_tf.config.flags import OPTIONS, format_arguments, parse_arguments
from asthma_tf.errors import SettingsError

# (flag, text, expected)
VALID_TEXTS = [
    ("target", "fev1<70", "fev1<70"),
    ("baseline", "", ""),
    ("run_dir", "runs/a", Path("runs/a")),
    ("run_dir", "~/a", Path.home() / "a"),
    ("run_dir", "~no_such_user/a", Path("~no_such_user/a")),
    ("data", "a.csv", str(Path("a.csv").absolute())),
    ("data", "~/a.csv", str(Path.home() / "a.csv")),
    *(("augment", text, True) for text in ("true", "True", "t", "1")),
    *(("augment", text, False) for text in ("false", "FALSE", "f", "0")),
    ("seed", "0", 0),
    ("seed", "010", 10),
    ("seed", "2147483647", 2**31 - 1),
    ("epochs", " 1 ", 1),
    ("learning_rate", "1e-4", 1e-4),
    ("ssl_weight", "0", 0.0),
    ("prevalence", "0.999", 0.999),
    ("width", "1", 1.0),
    ("crop_seconds", "0", 0.0),
    ("crop_seconds", "0.3", 0.3),
    ("encoder", "YAMNet", "yamnet"),
    ("modality", " speech, cough,,", ("speech", "cough")),
    ("metadata", "", ()),
    ("metadata", '"wheeze" today,height (")', ('"wheeze" today', 'height (")')),
    ("metadata", "two\nlines", ("two\nlines",)),
    ("ssl", "Barlow,rr,rr", "rr,barlow"),
    ("ssl", "None,norm", "norm"),
    ("ssl", "", "none"),
    ("folds", "0", 0),
    ("folds", "2", 2),
    ("folds", "AUTO", "auto"),
    ("folds", "Site", "Site"),
    ("validation_folds", "3", 3),
    ("depth", "4", 4),
    ("depth", "All", registry.ALL_BLOCKS),
    ("vary", "ssl=none,rr+barlow", {"ssl": ["none", "rr,barlow"]}),
    ("vary", "ssl_weight=1e+0", {"ssl_weight": ["1e+0"]}),
]
# (flag, invalid texts, the end of the error message)
INVALID_TEXTS = [
    ("target", [""], "text that is not empty"),
    ("weights", [""], "text that is not empty"),
    ("run_dir", [""], "a path that is not empty"),
    ("data", [""], "a path that is not empty"),
    ("seed", ["", "-1", "1.0", "1e3", "nan", "2147483648"], "an integer of at least 0"),
    ("epochs", ["0"], "an integer of at least 1"),
    ("learning_rate", ["", "0", "-1", "nan", "inf", "fast"], "a number above 0"),
    ("ssl_weight", ["-1e-9", "nan", "inf"], "a number of at least 0"),
    ("prevalence", ["0", "1", "8", "8%"], "a fraction between 0 and 1, such as 0.08"),
    ("width", ["0", "1.01"], "a number above 0, up to 1"),
    ("crop_seconds", ["0.29", "-1", "inf"], "at least 0.3, or 0 for no cropping"),
    ("batching", ["", "same-class"], "one of mixed, same_class"),
    ("ssl", ["rr,unknown"], "none, or a list of rr, norm, barlow"),
    ("folds", ["", "1", "-2", "2.5"], "at least 2, 0 for no folds, auto or a column"),
    ("validation_folds", ["1", "site"], "at least 2, or 0 for no folds"),
    ("depth", ["", "-1", "half"], "a number of blocks, or all"),
    ("vary", ["ssl", "ssl=", "ssl=,"], "NAME=VALUE,VALUE, once for each flag"),
]


def parse_keyword(name, value):
    return parse_values({name: value}, OPTIONS)[name]


def parse_flag(name, *arguments):
    flag_values, _ = parse_arguments([name], arguments)
    return flag_values[name]


def assert_equal_value_and_type(actual, expected):
    assert actual == expected
    assert type(actual) is type(expected)


@pytest.mark.parametrize(("name", "text", "expected"), VALID_TEXTS)
def test_valid_text_is_parsed_as_flag_and_as_keyword(name, text, expected):
    assert_equal_value_and_type(parse_flag(name, f"--{name}={text}"), expected)
    assert_equal_value_and_type(parse_keyword(name, text), expected)


@pytest.mark.parametrize(("name", "texts", "message"), INVALID_TEXTS)
def test_invalid_text_is_rejected_as_flag_and_as_keyword(name, texts, message):
    for text in texts:
        with pytest.raises(SettingsError, match=f"^--{name}=.*: expected {message}"):
            parse_flag(name, f"--{name}={text}")
        with pytest.raises(SettingsError, match=f"^--{name}={text}: expected {message}"):
            parse_keyword(name, text)


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("weights", Path("a.ckpt"), "a.ckpt"),
        ("baseline", Path("flags/rr.flags"), "flags/rr.flags"),
        ("run_dir", Path("~/a"), Path.home() / "a"),
        ("data", Path("a.csv"), str(Path("a.csv").absolute())),
        *(("augment", value, True) for value in (True, 1, np.True_, np.array(True))),
        *(("augment", value, False) for value in (False, 0, np.False_)),
        *(("seed", value, 3) for value in (3, np.int64(3), np.uint8(3), np.array(3))),
        *(("learning_rate", value, 0.1) for value in (0.1, np.float32(0.1), np.float64(0.1), np.array(0.1))),
        ("width", 1, 1.0),
        ("encoder", np.str_("yamnet"), "yamnet"),
        *(
            ("metadata", container(["age", " sex", ""]), ("age", "sex"))
            for container in (list, tuple, iter, np.array, pd.Index)
        ),
        ("metadata", ["height, cm"], ("height, cm",)),
        ("metadata", [], ()),
        ("variants", Path("a.flags"), ("a.flags",)),
        ("variants", [Path("a.flags"), "paper"], ("a.flags", "paper")),
        ("ssl", ["barlow", "rr"], "rr,barlow"),
        ("folds", np.int64(5), 5),
        ("validation_folds", 0, 0),
        ("depth", 4, 4),
        ("vary", {"seed": range(2), "layers": "all,last"}, {"seed": [0, 1], "layers": ["all", "last"]}),
    ],
)
def test_valid_python_value_is_converted_to_builtin_type(name, value, expected):
    assert_equal_value_and_type(parse_keyword(name, value), expected)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("target", value) for value in (1, math.nan, ["asthma"])),
        *(("run_dir", value) for value in (False, 1, ["a"])),
        *(("augment", value) for value in (2, 1.0, "", "maybe", [True])),
        *(("seed", value) for value in (True, -1, 2**31, 2.0, np.float32(2), math.nan, [1])),
        *(("learning_rate", value) for value in (True, 0, math.nan, math.inf, np.float32("nan"), [0.1])),
        ("ssl_weight", -math.inf),
        ("prevalence", np.array([0.1, 0.2])),
        ("encoder", ["yamnet"]),
        *(("metadata", value) for value in (False, 1, [1])),
        *(("folds", value) for value in (1, 2.0)),
        ("vary", {"seed": 1}),
        ("vary", ["seed=1", "seed=2"]),
    ],
)
def test_invalid_python_value_is_rejected(name, value):
    with pytest.raises(SettingsError, match=f"^--{name}=.*: expected"):
        parse_keyword(name, value)


def test_parse_values_omits_none():
    assert parse_values({"seed": None}) == {}


def test_boolean_flag_is_parsed_without_value():
    assert parse_flag("augment", "--augment") is True
    assert parse_flag("augment", "--noaugment") is False


def test_vary_flag_may_be_repeated():
    actual = parse_flag("vary", "--vary=seed=1,2", "--vary=layers=last")
    assert actual == {"seed": ["1", "2"], "layers": ["last"]}


def test_choices_include_names_registered_after_import(monkeypatch):
    monkeypatch.setitem(registry.ENCODERS, "custom", registry.EncoderSpec(None))
    monkeypatch.setitem(registry.OBJECTIVES, "custom", registry.ObjectiveSpec())
    assert parse_keyword("encoder", "custom") == "custom"
    assert parse_keyword("ssl", "custom,rr") == "rr,custom"


def test_formatted_arguments_parse_to_same_values():
    expected = {"augment": False, "metadata": ('"a" b', "c"), "match_on": (), "folds": 0, "width": 0.0625}
    actual, _ = parse_arguments(expected, format_arguments(expected))
    assert actual == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"task": "regression", "ssl": "rr"}, "--ssl=rr needs batches of one class"),
        ({"task": "classes", "sensitivity": 0.9}, "--sensitivity=0.9 needs a positive class"),
        ({"task": "regression", "prevalence": 0.1}, "--prevalence=0.1 needs a positive class"),
        ({"unit": "visit", "thin": "train"}, "--thin=train drops negative people"),
    ],
)
def test_flag_incompatible_with_task_or_unit_is_rejected(flags, message):
    with pytest.raises(SettingsError, match=message):
        resolve_settings(flags)
