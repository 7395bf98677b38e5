"""--target, missing labels, and the filling of blank cells."""

import io

import numpy as np
import pandas as pd
import pytest
from support import join_metadata, load_cohort
from support.manifests import (
    HEADER,
    SAMPLE_ROWS,
    build_manifest,
    format_csv,
    format_csv_with_labels,
    get_labels,
    load_manifest,
    parse_suggested_flag,
)

from asthma_tf.config.defaults import parse_values
from asthma_tf.config.table_options import TableOptions
from asthma_tf.data.readers import manifest
from asthma_tf.errors import DataError


def parse_labels(directory, cells, **flags):
    return get_labels(load_manifest(directory, build_manifest(asthma=list(map(str, cells))), **flags))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (format_csv_with_labels("maybe", "0"), "row 2: asthma is 'maybe'"),
        ("Title\n\n" + format_csv_with_labels("1", "2"), "row 5: asthma is '2'"),
        (format_csv().replace("asthma", "copd"), "no column 'asthma'.*copd"),
        (format_csv_with_labels("1", "1"), "one class only"),
        (format_csv_with_labels("1", ""), "one class only.*blank label is not a negative"),
    ],
)
def test_invalid_label_column_is_rejected(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        load_manifest(tmp_path, content)


def test_blank_declined_and_conflicting_labels_are_excluded(tmp_path):
    rows = [["b", "p1", ""], ["c", "p2", "Prefer not to say"], ["d", "p3", "1"], ["e", "p3", "0"]]
    rejected = load_manifest(tmp_path, format_csv([*SAMPLE_ROWS, *rows])).rejected
    assert rejected["rejection"].tolist() == ["no_label", "no_label", "label_changes", "label_changes"]


def test_target_value_matches_aliases_and_unknown_has_no_label(tmp_path):
    table = build_manifest(asthma=["Yes", "Y", "1", "TRUE", "no", "as a child", "Don't know"])
    cohort = load_manifest(tmp_path, table, target="asthma=yes")
    assert get_labels(cohort) == [1, 1, 1, 1, 0, 0, -1]
    assert cohort.label_description.endswith("Negative: no, as a child. No label: don't know.")
    cohort = load_manifest(tmp_path, build_manifest(grade=list("FNA")), target="grade=F")
    assert get_labels(cohort) == [1, 0, 0]


def test_target_is_never_metadata(tmp_path):
    cohort = load_manifest(tmp_path, format_csv(), target="Sex=F")
    assert get_labels(cohort) == [1, 0, 1, 0]
    assert "sex" not in cohort.metadata.columns
    with pytest.raises(DataError, match="which is the label"):
        load_manifest(tmp_path, format_csv(), target="sex=female", metadata=("sex",))


def test_absent_target_value_is_rejected(tmp_path):
    with pytest.raises(DataError, match="no row has sex = 'woman1'"):
        load_manifest(tmp_path, format_csv(), target="sex=woman1")


def test_column_order_and_value_variants_do_not_change_cohort(tmp_path):
    expected = load_manifest(tmp_path, format_csv(), target="sex=female")
    content = format_csv([row[::-1] for row in SAMPLE_ROWS]).replace(",female,1", ",Ｆemale.,1")
    actual = load_manifest(tmp_path, content, target="sex=female")
    assert actual.metadata.columns == expected.metadata.columns == ("asthma", "city")
    assert actual.all_recordings["label"].equals(expected.all_recordings["label"])


def test_header_may_have_legend(tmp_path):
    content = format_csv().replace("sex", "Sex (M/F)").replace("asthma", "Asthma (1=yes; 0=no)")
    content = content.replace("female", "F")
    cohort = load_manifest(tmp_path, content)
    assert cohort.metadata.match_on == ("sex_m_f",)
    assert join_metadata(cohort)["sex_m_f"].tolist() == ["female", "male"] * 2
    assert load_manifest(tmp_path, content, match_on=("sex",)).metadata.match_on == ("sex_m_f",)
    assert get_labels(load_manifest(tmp_path, content, target="sex=female")) == [1, 0, 1, 0]


@pytest.mark.parametrize(
    "code", ["-99", "-9", "999.0", "88", "UNK", "NASK", "NI", ".", "-", "Refused", "n/d"]
)
def test_missing_value_code_has_no_label(tmp_path, code):
    assert parse_labels(tmp_path, [1, 0, code]) == [1, 0, -1]
    assert parse_labels(tmp_path, [1, 2, "2.0", code], target="asthma=1") == [1, 0, 0, -1]
    assert parse_labels(tmp_path, ["asthma", "copd", "well", code], target="asthma=asthma") == [1, 0, 0, -1]


@pytest.mark.parametrize("cells", [[1, 2, 2, 9], [1, 2, 2, 3], [1, 0, 0, -1], ["yes", "no", "no", "XX"]])
def test_ambiguous_codes_require_explicit_negatives(tmp_path, cells):
    yes, no, _, other = cells
    with pytest.raises(DataError, match=f"Name the negatives, as in --target=asthma={yes}:no={no} "):
        parse_labels(tmp_path, cells, target=f"asthma={yes}")
    assert parse_labels(tmp_path, cells, target=f"asthma={yes}:no={no}") == [1, 0, 0, -1]
    assert parse_labels(tmp_path, cells, target=f"asthma={yes}:no={no}:no={other}") == [1, 0, 0, 0]
    assert parse_labels(tmp_path, cells, target=f"asthma={yes}:yes={other}:no={no}") == [1, 0, 0, 1]


def test_recording_unit_parses_table_like_person_unit(tmp_path):
    with pytest.raises(DataError, match="Name the negatives"):
        parse_labels(tmp_path, [1, 2, 3], target="asthma=1", unit="recording")
    content = format_csv().replace("city", "clinic_id")
    cohort = load_manifest(tmp_path, content, unit="recording")
    assert cohort.roles == load_manifest(tmp_path, content).roles
    assert "clinic_id" in cohort.metadata.match_on


def test_blank_label_is_filled_and_explicit_unknown_is_not(tmp_path):
    table = build_manifest(participant=list("001122"), asthma=["0", "unknown", "1", "unknown", "1", ""])
    cohort = load_manifest(tmp_path, table)
    assert get_labels(cohort) == [0, -1, 1, -1, 1, 1]
    assert cohort.notes == ("1 blank labels were filled from other rows of the same person.",)


def test_blanks_are_filled_by_visit_then_by_person_unless_values_conflict(tmp_path):
    content = """path,participant,asthma,redcap_event_name,sex,cold,split
        ,a,1,first,F,yes,train
        1,a,,first,,,
        ,a,,second,female,no,
        2,a,,second,,,
        3,a,,third,UNK,,
        4,b,0,first,M,no,test
        ,c,1,first,M,no,test
        5,c,0,first,M,no,test
    """
    rows = join_metadata(load_manifest(tmp_path, content))
    assert rows["sex"].tolist()[:3] == ["female", "female", ""]
    assert rows["cold"].tolist()[:3] == ["yes", "no", ""]
    assert rows["split"].tolist()[:3] == ["train"] * 3
    assert rows["label"].tolist()[:3] == [1] * 3
    assert rows["rejection"].tolist() == ["", "", "", "", "label_changes"]


def test_redcap_base_rows_fill_repeating_rows(tmp_path):
    header = [*HEADER, "age", "sex"]
    flat_rows = [header]
    redcap_rows = [[*header, "redcap_repeat_instrument", "redcap_repeat_instance", "voice_complete"]]
    for person in range(16):
        values = [person % 2, 20 + 3 * person, "fm"[person // 2 % 2]]
        redcap_rows.append(["", person, *values, "", "", ""])
        for instance in (1, 2):
            flat_rows.append([f"{person}_{instance}", person, *values])
            redcap_rows.append([f"{person}_{instance}", person, "", "", "", "voice", instance, instance])
    redcap_rows.append(["", "never recorded", 1, 99, "f"])
    expected = join_metadata(load_manifest(tmp_path, format_csv(flat_rows))).reset_index(drop=True)
    cohort = load_manifest(tmp_path, format_csv(redcap_rows))
    assert join_metadata(cohort).reset_index(drop=True)[expected.columns].equals(expected)
    assert cohort.corpus.absent_person_count == 1
    assert "32 blank labels were filled from other rows of the same person." in cohort.notes


def test_unopened_redcap_form_has_no_label(tmp_path):
    header = ["path", "participant", "dx___1", "dx___2", "history_complete"]
    cells = [[1, 0, 2], [0, 0, 2], [0, 1, 0], [0, 0, 0]]
    content = format_csv([header, *([index, index, *row] for index, row in enumerate(cells))])
    assert get_labels(load_manifest(tmp_path, content, target="dx___1")) == [1, 0, 0, -1]
    saved_path = manifest.save_dataframe(pd.read_csv(io.StringIO(content)), tmp_path)
    assert get_labels(load_cohort(saved_path, target="dx___1")[0]) == [1, 0, 0, -1]


def load_labels(directory, cells, task, target="y"):
    return load_manifest(directory, build_manifest(y=cells), task=task, target=target)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["2,5", "3.25", "1,875", "4"], [2.5, 3.25, 1.875, 4]),
        (["2.5 L", "3l", "1.5", "unknown"], [2.5, 3, 1.5, np.nan]),
        (["2.5", "3", "1.5", "-99", "999", "#N/A", ""], [2.5, 3, 1.5, *[np.nan] * 4]),
        (["99%", "88 %", "77%", "120%", "9999"], [99, 88, 77, 120, np.nan]),
        (["-1", "\N{MINUS SIGN}2.5", "0", "1"], [-1, -2.5, 0, 1]),
    ],
)
def test_measurements_are_parsed(tmp_path, cells, expected):
    cohort = load_labels(tmp_path, cells, "regression")
    np.testing.assert_array_equal(cohort.all_recordings["label"], expected)


@pytest.mark.parametrize(
    ("cells", "task", "message"),
    [
        (["2.5 L", "3 L", "2500 mL"], "regression", "row 4: y is '2500 mL', but other rows are in l"),
        (["2.5", "3", "2", "2500"], "regression", "row 5: y is '2500', and the other values run from 2 to 3"),
        (["2.5", "3", "1.5", "-1"], "regression", "row 5: y is '-1'.* --missing_values=-1 "),
        (["950", "1,200", "800"], "regression", "row 3: .* thousands or decimals"),
        (["2.5", "<0.5", "3"], "regression", "row 3: y is '<0.5', which is not a number"),
        (["asthma", "copd", "healthy"], "regression", "--task=classes"),
        (["asthma", "copd", "healthy"], "binary", "--task=classes"),
        (["2.5", "3.1", "1.8"], "binary", "--task=regression, or set a cutoff: --target='y<NUMBER'"),
        ([f"{index / 7:.2f}" for index in range(30)], "classes", "--task=regression"),
        (["0", "1", "1"], "regression", "For two, remove --task"),
    ],
)
def test_ambiguous_label_error_names_row_or_flag(tmp_path, cells, task, message):
    with pytest.raises(DataError, match=message):
        load_labels(tmp_path, cells, task)


@pytest.mark.parametrize(
    ("target", "expected"), [("fev1<70", [1, 0, 0]), ("fev1 >= 70", [0, 1, 1]), ("FEV1 <70", [0, 1, 0, 0, 0])]
)
def test_cutoff_binarises_measurement(tmp_path, target, expected):
    columns = {"FEV1": ["69,5", "70", "99", "", "-99"], "FEV1 <70": ["no", "yes", "no", "no", "no"]}
    cohort = load_manifest(tmp_path, build_manifest(**columns), target=target)
    assert cohort.recordings["label"].tolist() == expected


def test_classes_keep_their_case_and_exclude_missing_codes(tmp_path):
    cells = ["COPD", "copd ", "COPD", "Asthma", "healthy", "unknown", "-99", ""]
    cohort = load_labels(tmp_path, cells, "classes")
    assert cohort.task.classes == ("Asthma", "COPD", "healthy")
    assert get_labels(cohort) == [1, 1, 1, 0, 2, -1, -1, -1]
    assert load_labels(tmp_path, cells, "classes", "y=copd,asthma").task.classes == ("Asthma", "COPD")


@pytest.mark.parametrize("cell", ["asthma copd", "COPD; Asthma", "copd_asthma", "asthma?", "asthmatic"])
def test_cell_with_several_answers_is_not_negative(tmp_path, cell):
    table = build_manifest(dx=["asthma", "no asthma", "copd", cell])
    with pytest.raises(DataError, match="row 5: dx is .* a positive answer") as raised:
        load_manifest(tmp_path, table, target="dx=asthma")
    assert get_labels(load_manifest(tmp_path, table, **parse_suggested_flag(raised, "target"))) == [
        1,
        0,
        0,
        1,
    ]


def test_named_class_or_empty_missing_values_makes_code_a_class(tmp_path):
    table = build_manifest(y=["TBC", "asthma", "healthy", ""])
    assert get_labels(load_manifest(tmp_path, table, task="classes", target="y")) == [-1, 0, 1, -1]
    for flags in ({"target": "y=TBC,asthma,healthy"}, {"target": "y", "missing_values": ""}):
        assert get_labels(load_manifest(tmp_path, table, task="classes", **flags)) == [2, 0, 1, -1]


def test_missing_values_add_to_usual_codes_in_label_and_metadata(tmp_path):
    table = build_manifest(dx=["asthma", "copd", "ZZ", "unknown"], city=["a", "zz", "a", "b"])
    cohort = load_manifest(tmp_path, table, target="dx=asthma", missing_values="zz")
    assert get_labels(cohort) == [1, 0, -1, -1]
    assert join_metadata(cohort)["city"].tolist() == ["a", "", "a", "b"]


def test_columns_flag_assigns_path_and_participant_in_file_and_dataframe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame({"File": ["a", "b"], "Who": ["x", "y"], "participant": "adult", "asthma": [0, 1]})
    flags = parse_values({"columns": "path:file,participant:who"})
    saved_path = manifest.save_dataframe(frame, tmp_path / "saved", TableOptions(**flags))
    for cohort in (load_manifest(tmp_path, frame, **flags), load_cohort(saved_path, **flags)[0]):
        rows = cohort.recordings[["path", "participant"]].to_numpy().tolist()
        assert rows == [[str(tmp_path / "a"), "x"], [str(tmp_path / "b"), "y"]]
