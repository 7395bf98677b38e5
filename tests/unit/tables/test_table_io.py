"""File formats, encodings and malformed tables."""

import io

import numpy as np
import openpyxl
import pandas as pd
import pytest
from support import join_metadata
from support.manifests import (
    HEADER,
    SAMPLE_ROWS,
    format_csv,
    format_csv_with_labels,
    load_manifest,
    write_manifest,
)

from asthma_tf.errors import DataError
from asthma_tf.tables import table_io

SAMPLE_HEADER, *SAMPLE_BODY = SAMPLE_ROWS


def build_sample_workbook(copy_count=0, has_header_only_sheet=False, error_cell=None):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes come first"])
    sheet = workbook.create_sheet()
    body = [[*row[:2], row[2] == "1", *row[3:]] for row in SAMPLE_BODY]
    for row in [["My study"], [], SAMPLE_HEADER, *body]:
        sheet.append(row)
    for _ in range(copy_count):
        workbook.copy_worksheet(sheet)
    if has_header_only_sheet:
        workbook.create_sheet().append(SAMPLE_HEADER)
    if error_cell:
        sheet[error_cell] = "#N/A"
    buffer = io.BytesIO()
    workbook.save(buffer)
    return buffer.getvalue()


def write_site_workbook(directory, sites, merged_ranges=()):
    workbook = openpyxl.Workbook()
    workbook.active.append([*HEADER, "site"])
    for index, site in enumerate(sites):
        workbook.active.append([f"{index}.wav", index, index % 2, site])
    for cell_range in merged_ranges:
        workbook.active.merge_cells(cell_range)
    workbook.save(directory / "manifest.xlsx")
    return directory / "manifest.xlsx"


FORMAT_VARIANTS = {
    "semicolons": format_csv(separator=";"),
    "tabs": format_csv(separator="\t"),
    "byte-order mark": format_csv().encode("utf-8-sig"),
    "utf-16": format_csv(separator="\t").encode("utf-16"),
    "windows-1252": format_csv(separator=";").encode("cp1252"),
    "carriage returns": format_csv().replace("\r\n", "\r"),
    "xlsx": build_sample_workbook(),
    "xlsx with a header-only sheet": build_sample_workbook(has_header_only_sheet=True),
    "sidecar rows": format_csv([*SAMPLE_ROWS, ["a/._1.wav", "._007", "1", "male", "Bern"]]),
    "footnote": format_csv([*SAMPLE_ROWS, ["", "", "", "", "4 people"]]),
    "zero-width characters": format_csv().replace("female", "fe\u200bmale").replace(",1,", ",\u200e1,"),
    "header case": format_csv([[" Path", "PARTICIPANT ", "Asthma", "Sex", "City"], *SAMPLE_BODY]),
    "blank rows": format_csv([[], SAMPLE_HEADER, [""] * 5, *SAMPLE_BODY, [], [" "]]),
    "title": '"Asthma" study, 2026; draft\n\n' + format_csv(separator=";"),
    "repeated header": format_csv([*SAMPLE_ROWS[:3], SAMPLE_HEADER, *SAMPLE_ROWS[3:]]),
    "index column": format_csv([index, *row] for index, row in zip(["", *"0123"], SAMPLE_ROWS, strict=True)),
    "decimal labels": format_csv_with_labels("1.0", "0.0"),
    "yes and no": format_csv_with_labels("Yes", " no"),
    "true and false": format_csv_with_labels("TRUE", "False"),
    "windows paths": format_csv().replace("/", "\\"),
    "sex as letters": format_csv().replace("female", "F").replace("male", "m"),
}


@pytest.mark.parametrize("variant", FORMAT_VARIANTS)
def test_format_variants_give_same_cohort(tmp_path, variant):
    rows = join_metadata(load_manifest(tmp_path, FORMAT_VARIANTS[variant]))
    expected = [
        [str(tmp_path / path), participant, float(label), sex, city.lower()]
        for path, participant, label, sex, city in SAMPLE_BODY
    ]
    assert rows[["path", "participant", "label", "sex", "city"]].to_numpy().tolist() == expected


@pytest.mark.parametrize(
    ("header", "cell"),
    [
        # charset_normalizer 3.5 detects the first three as Windows-1252.
        ("ANNéE", "1"),
        ("ANNüE", "1"),
        ("participant", "ZoŹ"),
        ("Âge", "1"),
        ("participant", "Zoë"),
    ],
)
def test_short_utf8_table_with_one_accented_character_is_decoded(tmp_path, header, cell):
    table = table_io.read_table(write_manifest(tmp_path, f"path,{header}\na,{cell}\n"), ["path"])
    assert list(table.headers.values()) == ["path", header]
    assert table.cells.to_numpy().tolist() == [["a", cell]]


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(b"\x81\x8d\x00\xd8\x9d" * 21, id="binary"),
        # UnicodeDammit alone would guess an encoding for these, and turn Zürich into ZÅrich.
        pytest.param(format_csv().encode("cp850"), id="cp850"),
        pytest.param(
            "path,participant,asthma,city\na.wav,1,1,東京、大阪\n".encode("shift_jis"), id="shift_jis"
        ),
        pytest.param(format_csv().encode("utf-16")[:-1], id="truncated utf-16"),
    ],
)
def test_undecodable_bytes_are_rejected(tmp_path, content):
    with pytest.raises(DataError, match=r"manifest\.csv is not UTF-8, UTF-16 or Windows-1252 text\. Save it"):
        load_manifest(tmp_path, content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (format_csv().replace("participant", "who"), "lacks the column.* participant.*holds: path, who"),
        (format_csv().replace("city", "SEX"), "two columns named 'sex'"),
        (format_csv().replace("Zoë", "Zoë, B"), "row 5: more cells"),
        (format_csv().replace("NA", '"NA'), "row 3: a quotation mark"),
        (format_csv([SAMPLE_HEADER]), "no rows"),
        ("", "lacks the column"),
        pytest.param(build_sample_workbook(copy_count=1), "has 2 sheets", id="two sheets"),
    ],
)
def test_malformed_table_is_rejected(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        load_manifest(tmp_path, content)


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("closing_row", [3, 9])
def test_stray_quotes_are_rejected_and_multiline_cell_is_accepted(tmp_path, separator, closing_row):
    header = [*HEADER, "notes"]
    rows = [[f"{index}.wav", str(index), str(index % 2), "ok"] for index in range(12)]
    rows[2][3], rows[closing_row][3] = '"cut off', "height 5'11\""
    with pytest.raises(DataError, match=f"row 4: a quotation mark .* {closing_row - 1} lines"):
        load_manifest(tmp_path, "\n".join(map(separator.join, [header, *rows])))
    rows[2][3] = "coughed, twice\nthen stopped; later, well"
    assert len(load_manifest(tmp_path, format_csv([header, *rows], separator)).all_recordings) == 12


def test_merged_cell_applies_to_all_its_rows(tmp_path):
    path = write_site_workbook(tmp_path, ["North", None, None, "South", None, None], ["D2:D4", "D5:D6"])
    assert table_io.read_cells(path, ["path"])["site"].tolist() == ["North"] * 3 + ["South"] * 2 + [""]


def test_formula_without_stored_value_is_rejected(tmp_path):
    path = write_site_workbook(tmp_path, ["North", '=IF(B3>1,"North","South")'])
    with pytest.raises(DataError, match="row 3: site is a formula with no stored value"):
        table_io.read_cells(path, ["path"])


def test_spreadsheet_error_cell_is_blank(tmp_path):
    cohort = load_manifest(tmp_path, format_csv().replace("0,male", "0,#REF!"), target="sex=female")
    assert cohort.all_recordings["rejection"].tolist() == ["", "no_label", "", ""]
    cohort = load_manifest(tmp_path, build_sample_workbook(error_cell="D5"))
    assert join_metadata(cohort)["sex"].tolist() == ["female", "", "female", "male"]


def test_column_without_header_is_kept(tmp_path):
    path = write_manifest(tmp_path, "path,,\na,North,\n")
    assert list(table_io.read_cells(path, ["path"])) == ["path", "unnamed_column_2"]


def test_too_many_columns_are_rejected():
    with pytest.raises(DataError, match="more than 5000 columns"):
        table_io.convert_dataframe(pd.DataFrame(np.zeros((1, 5001))))


def test_headers_that_differ_only_in_symbols_are_distinct_columns():
    table = table_io.convert_dataframe(
        pd.DataFrame([[1, 2, 3, 4]], columns=["IgE+", "IgE-", "FEV1", "FEV1 (%)"])
    )
    names = [
        table_io.find_column(list(table.cells), header, "", table.source)
        for header in ("ige-", "IGE+", "fev1 (%)", "fev1")
    ]
    assert table.cells[names].to_numpy().tolist() == [["2", "1", "4", "3"]]
