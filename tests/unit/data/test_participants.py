"""Canonical ids, id conflicts, and the groups that ids and files link."""

import unicodedata

import numpy as np
import pandas as pd
import pytest
from support import load_cohort
from support.manifests import (
    SAMPLE_ROWS,
    build_manifest,
    format_csv,
    load_manifest,
    parse_suggested_flag,
    write_manifest,
)

from asthma_tf.data import participants, splits, summary
from asthma_tf.errors import DataError


def build_two_site_manifest(age_gap, **second_site_columns):
    """Returns the same 20 ids at sites A and B."""
    first = pd.DataFrame({"participant": range(20), "asthma": [0, 1] * 10, "age": range(20, 40), "site": "A"})
    second = first.assign(age=first["age"] + age_gap, site="B", **second_site_columns)
    return pd.concat([first, second]).assign(path=range(40))


def test_ids_are_case_insensitive(tmp_path):
    content = format_csv([*SAMPLE_ROWS, ["b", "ZOË", "1"], ["c", "na", "1"]])
    rows = load_manifest(tmp_path, content).all_recordings
    assert rows["participant"].tolist()[-2:] == ["Zoë", "NA"]
    assert rows["rejection"].iloc[-1] == "label_changes"


@pytest.mark.parametrize(
    "variants",
    [
        ["0007", "7", "7.0", "7,0", "7.00", "'007", '="007"', "７"],
        ["1234", "1.234", "1,234", "1234.000"],
        ["1000", "1E3", "1.00E+03", "1,000", "1 000"],
        ["P007", "p7", "P 7", "P-07", "P_007", "P7\0", "P\u200b007", "\ufeffP7"],
        ["Zoë B", unicodedata.normalize("NFD", "Zoë B"), "zoë\u00a0 b"],
    ],
)
def test_id_variants_are_merged_and_reported(tmp_path, variants):
    table = build_manifest(participant=[*variants, "other"], asthma=[1] * len(variants) + [0])
    cohort = load_manifest(tmp_path, table)
    assert cohort.recordings["participant"].tolist() == [*[variants[0]] * len(variants), "other"]
    assert "merged for 1 people" in cohort.notes[0]
    assert ascii(variants[1]) in cohort.notes[0]


def test_similar_ids_stay_distinct(tmp_path):
    ids = ["9007199254740992", "9007199254740993", "9007199254740994.0", "4.1", "4.10", "4.01", "41", "5"]
    ids += ["-5", "1-11", "11-1", "111", "P10", "P100", "P1", "0e12", "0e34", "Zoe", "Zoë", "#12", "12"]
    cohort = load_manifest(tmp_path, build_manifest(participant=ids, asthma=np.arange(len(ids)) % 2))
    assert cohort.recordings["participant"].tolist() == ids
    assert not cohort.notes


@pytest.mark.parametrize("second_site_columns", [{"asthma": ""}, {}])
def test_site_local_ids_are_rejected(tmp_path, second_site_columns):
    message = "'0' is aged 20, at site a in row 2 and aged 45, at site b in row 22"
    with pytest.raises(DataError, match=message):
        load_manifest(tmp_path, build_two_site_manifest(age_gap=25, **second_site_columns))


def test_participant_may_change_site(tmp_path):
    cohort = load_manifest(tmp_path, build_two_site_manifest(age_gap=1))
    assert len(cohort.recordings) == 40
    assert "20 ids are at more than one site" in cohort.notes[0]


@pytest.mark.parametrize("header", ["group", "patient_id", "Subject No", "nhs"])
def test_participants_with_same_secondary_id_are_in_one_partition(tmp_path, header):
    patient_indices = np.arange(120) // 2
    labels = np.random.default_rng(0).integers(2, size=60)[patient_indices]
    table = build_manifest(asthma=labels, **{header: [f"H{index}" for index in patient_indices]})
    for fold in splits.split_cohort(*load_cohort(write_manifest(tmp_path, table))):
        assert fold.groupby(patient_indices).nunique().max() == 1


@pytest.mark.parametrize("task", ["regression", "classes"])
@pytest.mark.parametrize(
    ("header", "template"),
    [("nhs_number", "1{:03}"), ("hospital_number", "N1{:03}"), ("USUBJID", "AB-01-{:03}"), ("alias", "{}")],
)
def test_secondary_id_links_participants_for_every_task(tmp_path, task, header, template):
    rng, patient_indices = np.random.default_rng(0), np.arange(120) // 2
    values = rng.normal(3, 0.6, 60)[patient_indices]
    labels = values + rng.normal(0, 0.1, 120) if task == "regression" else np.digitize(values, [2.7, 3.3])
    table = build_manifest(y=labels, **{header: list(map(template.format, patient_indices))})
    group_ids = load_manifest(tmp_path, table, task=task, target="y").all_recordings["group_id"]
    assert pd.factorize(group_ids)[0].tolist() == list(patient_indices)


@pytest.mark.parametrize("prevalence", [0.05, 0.2, 0.5])
def test_chance_ties_of_measurement_are_not_implicit_ids(prevalence):
    rng = np.random.default_rng(0)
    for _ in range(200):
        values = rng.integers(300, 300 + rng.choice([40, 300]), 60).astype(str)
        assert not participants.is_implicit_id(values, (rng.random((60, 1)) < prevalence).astype(float))


@pytest.mark.parametrize(
    ("header", "template"), [("body_mass_index", "{}"), ("pill_number", "{}"), ("weight", "{} pounds")]
)
def test_measurement_with_ties_is_not_a_code(tmp_path, header, template):
    values = np.random.default_rng(0).integers(15, 60, 80)
    table = build_manifest(asthma=np.arange(80) % 2, **{header: list(map(template.format, values))})
    assert load_manifest(tmp_path, table).metadata.columns == (header,)


def test_measurement_that_follows_label_creates_no_link(tmp_path):
    heights = np.random.default_rng(0).normal(170, 12, 120).round()
    table = build_manifest(y=heights / 50, height=heights)
    assert load_manifest(tmp_path, table, task="regression", target="y").ids.columns.empty


@pytest.mark.parametrize(
    ("header", "flags"), [("clinic", {}), ("clinic", {"unit": "visit"}), ("country", {})]
)
def test_ids_that_restart_at_each_site_are_not_merged(tmp_path, header, flags):
    labels = np.random.default_rng(0).normal(3, 0.6, 40)
    table = build_manifest(participant=np.arange(40) % 20, y=labels, **{header: np.repeat(["a", "b"], 20)})
    flags = flags | {"task": "regression", "target": "y"}
    with pytest.raises(DataError, match="at site a in row 2 and at site b in row 22") as raised:
        load_manifest(tmp_path, table, **flags)
    for index, expected in enumerate([40, 20]):
        cohort = load_manifest(tmp_path, table, **flags, **parse_suggested_flag(raised, "columns", index))
        assert cohort.recordings["participant"].nunique() == expected
        assert header in cohort.corpus.cells


def test_placeholder_or_class_name_creates_no_link(tmp_path):
    labels = np.arange(40) % 2
    ids = np.roll([*range(20), *["0000"] * 12, *["unknown"] * 4, *[""] * 4], 1)[::-1]
    table = build_manifest(asthma=labels, patient_id=ids, group=np.where(labels, "case", "control"))
    assert load_manifest(tmp_path, table).all_recordings["group_id"].nunique() == 40


def test_too_few_groups_are_rejected(tmp_path):
    with pytest.raises(DataError, match="2 groups are too few"):
        load_manifest(tmp_path, build_manifest(asthma=np.arange(40) % 2, group=np.arange(40) // 20))


def test_segments_of_one_file_are_linked(tmp_path):
    file_indices, starts = np.arange(40) // 2, np.resize([0, 3], 40)
    table = build_manifest(path=file_indices, asthma=file_indices % 2, start=starts, end=starts + 2)
    group_ids = load_manifest(tmp_path, table).all_recordings["group_id"]
    assert pd.factorize(group_ids)[0].tolist() == list(file_indices)


def test_adjacent_segments_of_compilation_are_not_linked(tmp_path):
    cohort = load_manifest(tmp_path, "path,participant,asthma,start,end\na,p,1,0,2\na,q,0,2,4\na,r,0,3,\n")
    assert cohort.all_recordings["group_id"].tolist() == [0, 1, 1]
    assert "2 ids share a file" in cohort.notes[0]
    assert summary.build_recordings_table(cohort, ["train"])["start"].tolist() == [0, 2, 3]
