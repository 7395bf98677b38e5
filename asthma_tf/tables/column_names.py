"""Infers a column's trait from its name, and selects the columns that the checks use by default."""

import functools
import re
from collections.abc import Sequence

# Symptoms are not matched on, since that would remove real signal.
_MATCHED_TRAITS = ("age", "sex", "smoking", "language", "platform", "recruitment_source", "site", "device")
_RECORDING_TRAITS = ("site", "device", "platform", "recruitment_source")
_PROBED_TRAITS = ("sex", "age", "language", "platform", "site", "device")

# The list of values that ends a header such as `Sex (M/F)` or `Asthma (1=yes, 0=no)`.
_LEGEND = re.compile(r"(_(\d*(m|f|w|d|o|x|male|female|other|y|n|yes|no|true|false)|\d)){2,}$")
_AFFIXES = re.compile(r"^(participant|patient|subject)_|_((in_)?years|yrs|y|group|band|status|at_birth)$")
_TRAIT_ALIASES = {"smoker": "smoking"}
_SEX_WORDS = {"sex", "gender", "biological", "bio", "birth", "assigned", "legal", "identity", "self"}
_SEX_WORDS |= {"reported", "demo", "demographics", "baseline", "pt", "child", "speaker", "user"}
_SITE_WORDS = {"site", "clinic", "hospital", "centre", "center", "institution", "facility", "practice"}
_SITE_WORDS |= {"ward", "room", "lab", "laboratory"}
_DEVICE_WORDS = {"device", "microphone", "mic", "phone", "smartphone", "handset", "recorder", "stethoscope"}
_DEVICE_WORDS |= {"equipment", "hardware"}
_QUALIFIERS = {"id", "name", "code", "no", "nr", "number", "type", "model", "make", "brand", "manufacturer"}
_QUALIFIERS |= {"recording", "recruitment", "recruiting", "collection", "enrolment", "enrollment", "study"}
_QUALIFIERS |= {"trial", "clinical", "medical", "health", "gp", "audio", "mobile", "used", "of", "data"}
_QUALIFIERS |= {"location"}
# An age whose name matches this is not the participant's age at the recording.
_OTHER_AGES = re.compile(r"onset|diagnos|start|first|stop|quit|gestation|mother|father|parent|aternal|lung")


def strip_legend(name: str) -> str:
    return _LEGEND.sub("", name)


@functools.cache
def infer_trait(name: str) -> str:
    """Maps `age_years` to age, `sex_m_f` and `gender` to sex, `clinic_id` to site, and so on."""
    if name.endswith("data_access_group"):  # REDCap's name for a site
        return "site"
    stem = _AFFIXES.sub("", strip_legend(name))
    words = set(stem.split("_")) - _QUALIFIERS
    if words and words <= _SITE_WORDS:
        return "site"
    if words and words <= _SITE_WORDS | _DEVICE_WORDS:
        return "device"
    if "age" in words and not _OTHER_AGES.search(stem):
        return "age"
    if words & {"sex", "gender"} and words <= _SEX_WORDS:
        return "sex"
    return _TRAIT_ALIASES.get(stem, stem)


def is_site_or_device(name: str) -> bool:
    return infer_trait(name) in ("site", "device")


def get_matching_columns(names: Sequence[str]) -> tuple[str, ...]:
    """Returns the columns that are matched on, unless --match_on names others."""
    candidates = _select_by_trait(names, _MATCHED_TRAITS)
    # A second age, such as that at enrolment, would only make the strata smaller.
    redundant_ages = sorted(_select_by_trait(candidates, ["age"]), key=len)[1:]
    return tuple(name for name in candidates if name not in redundant_ages)


def get_recording_columns(names: Sequence[str]) -> tuple[str, ...]:
    """Returns the columns that describe how a recording was made, which --adjust_for=auto considers."""
    return _select_by_trait(names, _RECORDING_TRAITS)


def get_probed_columns(names: Sequence[str]) -> tuple[str, ...]:
    """Returns the columns that the report tries to predict from the embedding."""
    return _select_by_trait(names, _PROBED_TRAITS)


def _select_by_trait(names: Sequence[str], traits: Sequence[str]) -> tuple[str, ...]:
    return tuple(name for trait in traits for name in names if infer_trait(name) == trait)
