"""Parses cell values: yes and no, numbers and missing-value codes."""

import re
import unicodedata
from collections.abc import Callable, Iterable

import numpy as np
import pandas as pd

from asthma_tf.tables.column_names import infer_trait, is_site_or_device

NUMBER_WITH_UNIT = re.compile(r"([-+]?\d*[.,]?\d+) ?([^\W\d_][\w/%]*|%)")
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+(e[-+]?\d+)?")
_YES = re.compile(r"1([.,]0+)?|y|yes|t|true|positive")
_NO = re.compile(r"0([.,]0+)?|n|no|f|false|negative")
_MAX_YES_NO_VALUES = 20
_SEX_ALIASES = {"f": "female", "woman": "female", "m": "male", "man": "male"}
_NO_RESPONSE = re.compile(
    r"#?n[/.]?a|#[a-z/0]+[!?]|nan|nat|null|pnts|ptns|prefer not to (say|answer)|declined"
    r"|localizedstringkey\(.*"
)
# An empty cell as R, pandas and databases write it.
_BLANK = re.compile(r"|NA|<NA>|NaN|NaT|nan|NULL|null")
# The codes of REDCap and HL7 for a missing value, SAS's and Stata's dots, and a dash.
_MISSING_WORD = re.compile(r"unk|nask|asku|navu|msk|<na>|\.[a-z]|[-\u2013\u2014]+")
_MISSING_NUMBER = re.compile(r"-9|-?(9+[6-9]|88+|77+)|-66+|-?99+\.9+")
# These are valid values in some columns (NI and ND are regions), but never a negative label.
_UNKNOWN_VALUE = re.compile(
    r"\?+|unknown|unkn|unsure|uncertain|unclear|undetermined|indeterminate|inconclusive|missing|blank|pending"
    r"|refused?|skipped|withheld|unanswered|unavailable|unspecified|(i )?(don.?t|do not) (know|remember)"
    r"|not[ _](sure|known|asked|applicable|available|recorded|reported|stated|done|tested|assessed|answered"
    r"|specified|collected|provided|given)|no[ _](answer|response|data|information|info)"
    r"|asked,? but unknown|masked|invalid|ni|inv|nav|np|n[/.]?[dkr]|dk|dnk|tb[cd]"
)


def normalise_unicode(text: str) -> str:
    """Returns `text` in NFKC form, with single spaces and without control or format characters."""
    if not text.isprintable():
        invisible = ("Cf", "Cc")
        text = "".join(char for char in text if char.isspace() or unicodedata.category(char) not in invisible)
    return " ".join(unicodedata.normalize("NFKC", text).split())


def map_unique(values: pd.Series, convert: Callable[[str], object]) -> pd.Series:
    return values.map({value: convert(value) for value in values.unique()})


def normalise_value(cell: str) -> str:
    """Returns `cell` in lower case with single spaces, or "" for no response. `none` is a valid value."""
    value = normalise_unicode(cell).lower().removesuffix(".")
    return "" if _NO_RESPONSE.fullmatch(value) else value


def normalise_values(cells: pd.Series) -> pd.Series:
    return map_unique(cells, normalise_value).astype(str)


def is_blank(cell: str) -> bool:
    """Returns False for "unknown" and "declined", which are explicit values."""
    return bool(_BLANK.fullmatch(normalise_unicode(cell)))


def parse_yes_no(cell: str) -> str:
    """Returns "yes", "no", or else the normalised value."""
    value = normalise_value(cell)
    if _YES.fullmatch(value):
        return "yes"
    return "no" if _NO.fullmatch(value) else value


def parse_number(value: str) -> float:
    """Parses a normalised `value` with a decimal point or comma. Returns NaN if it is not a number."""
    return float(value.replace(",", ".")) if _NUMBER.fullmatch(value) else np.nan


def parse_numbers(values: pd.Series) -> pd.Series:
    return map_unique(values, parse_number).astype(float)


def normalise_number(value: str) -> str:
    """Maps `2.0` and `02` to `2`. Other text is unchanged."""
    number = parse_number(value)
    return value if np.isnan(number) else f"{number:.15g}"


def canonicalise_value(cell: str) -> str:
    """Returns a key that is equal for every spelling of one word or number."""
    return normalise_number(normalise_value(cell))


def normalise_column(name: str, cells: Iterable[str]) -> list[str]:
    """Returns the canonical value of each cell of the column `name`."""
    values = list(map(canonicalise_value, cells))
    if infer_trait(name) == "sex":
        values = [_SEX_ALIASES.get(value, value) for value in values]
    distinct = set(values) - {""}
    if len(distinct) <= _MAX_YES_NO_VALUES:
        parsed = {value: parse_yes_no(value) for value in distinct - find_missing_codes(name, distinct)}
        if set(parsed.values()) == {"yes", "no"}:
            return [parsed.get(value, value) for value in values]
    return values


def is_missing_label(value: str) -> bool:
    """Returns whether a normalised `value` is empty, a missing-value code, or a word such as "unknown"."""
    text = normalise_number(value)
    patterns = (_MISSING_WORD, _MISSING_NUMBER, _UNKNOWN_VALUE)
    return not text or any(pattern.fullmatch(text) for pattern in patterns)


def format_values(cells: pd.Series, max_count: int = 12) -> str:
    """Lists the distinct values for a message, the most frequent first."""
    values = [value for value in normalise_values(cells).value_counts().index if value]
    return ", ".join(values[:max_count]) + (" and more" if len(values) > max_count else "")


def find_missing_codes(name: str, values: set[str]) -> set[str]:
    """Returns the canonical `values` of the column `name` that mean missing, such as `unk`, -99 and 999."""
    codes = set(filter(_MISSING_WORD.fullmatch, values))
    if is_site_or_device(name) or infer_trait(name) == "age":
        codes.update(value for value in values if parse_number(value) < 0)
    if is_site_or_device(name):
        return codes  # NI and ND may be regions, and 88 and 99 two clinics
    return codes | _find_numeric_codes(values) | set(filter(_UNKNOWN_VALUE.fullmatch, values))


def _find_numeric_codes(values: set[str]) -> set[str]:
    """Returns only codes that lie far from the other `values`: 99 may be a weight, and -9 a temperature."""
    candidates = {value for value in values if value == "9" or _MISSING_NUMBER.fullmatch(value)}
    small_negatives = {value for value in values if re.fullmatch(r"-[1-8]", value)}
    if not candidates and not small_negatives:
        return set()
    numbers = list(map(parse_number, filter(_NUMBER.fullmatch, values - candidates - small_negatives)))
    if numbers and min(numbers) >= 10:
        candidates |= small_negatives
    else:
        numbers += map(parse_number, small_negatives)
    upper_bound = 2 * max(map(abs, numbers), default=0)
    lower_bound = -upper_bound if min(numbers, default=0) < 0 else 0
    return {value for value in candidates if not lower_bound <= parse_number(value) <= upper_bound}
