"""A manifest's paths, segments and splits, from a file or a DataFrame."""

import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import load_cohort
from support.manifests import HEADER, format_csv, load_manifest

from asthma_tf.data import readers
from asthma_tf.data.corpus import get_clips
from asthma_tf.data.readers import manifest
from asthma_tf.errors import DataError
from asthma_tf.tables import table_io


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (format_csv().replace("NA", ""), "row 3: participant is empty"),
        (format_csv().replace("NA", "#N/A"), "row 3: participant is empty"),
        (format_csv().replace("NA", "1.23457E+15"), "row 3: participant .* lost its last digits"),
        ("path,participant,asthma\n,p,1\n", "names no recording"),
        ("path,participant,asthma,start,end\na,p,1,3,2\n", "row 2: end '2' is not after the start"),
        ("path,participant,asthma,start,end\na,p,1,-1,2\n", "row 2: start '-1' is not a time"),
        ("path,participant,asthma,split\na,p,1,holdout\n", "row 2: split 'holdout'"),
        ("path,participant,asthma,split\na,007,1,train\nb,7.0,1,test\n", "'7.0' is in test.*as '007'"),
        (
            "path,participant,asthma,split\na,p,1,train\nb,q,0,dev\nc,P,1,Test\n",
            "row 4.*'P' is in test.*train",
        ),
    ],
)
def test_invalid_row_is_rejected(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        load_manifest(tmp_path, content)


def test_start_and_end_select_segment(tmp_path):
    times = [("", ""), ("1,5", "2.25"), ("1:02", ""), ("", "0:01:30,5"), ("0 days 00:00:02.500000", "3 s")]
    rows = [[index, index, index % 2, *pair] for index, pair in enumerate(times)]
    cohort = load_manifest(tmp_path, format_csv([[*HEADER, "Start (s)", "end"], *rows]))
    expected = [(None, None), (1.5, 2.25), (62, None), (None, 90.5), (2.5, 3)]
    assert [clip[1:3] for clip in get_clips(cohort.recordings)] == expected
    assert cohort.metadata.columns == ()


def test_start_and_end_timestamps_select_no_segment(tmp_path):
    content = "path,participant,asthma,start,end\na,a,1,2024-03-01T10:00,2024-03-01T10:05\nb,b,0,,\n"
    assert not any(clip.is_segment for clip in get_clips(load_manifest(tmp_path, content).recordings))


@pytest.mark.parametrize(("table_form", "disk_form"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_path_in_other_unicode_form_is_resolved(tmp_path, table_form, disk_form):
    directory = tmp_path / unicodedata.normalize(disk_form, "Zürich") / unicodedata.normalize(table_form, "é")
    directory.mkdir(parents=True)
    (directory / "é.wav").touch()
    content = format_csv().replace("a/é.wav", unicodedata.normalize(table_form, "Zürich/é/é.wav"))
    assert Path(load_manifest(tmp_path, content).all_recordings["path"].iloc[2]).samefile(directory / "é.wav")


def test_directory_with_one_manifest_and_sidecar_files_is_read(tmp_path):
    for name in ("manifest.csv", "._manifest.csv", "~$manifest.xlsx"):
        (tmp_path / name).write_bytes(format_csv().encode())
    assert readers.read_corpus(str(tmp_path), tmp_path).source == tmp_path / "manifest.csv"


def test_dataframe_is_equivalent_to_csv(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame(
        {
            "Participant": ["-5", "5", "=x", "@b", "NA"],
            "path": [Path("a/1.wav"), "2, ü.wav", tmp_path / "3.wav", "-4.wav", None],
            "asthma": pd.array([True, False, None, True, False], "boolean"),
            "shift": [-1.5, np.nan, 2, 2, 2],
            "sex": pd.Categorical(["f", "m", None, "f", "m"]),
            "date": pd.to_datetime(["2024-03-01", None, "1990-01-02", "2024-03-01", None]),
            "start": pd.to_timedelta([1.5, None, 0, 0, 0], "s"),
            "end": pd.to_timedelta([2, None, None, None, None], "s"),
        }
    )
    frame.to_csv("plain.csv", index=False)
    saved_path = manifest.save_dataframe(frame.set_index("Participant"), tmp_path / "saved")
    actual = load_cohort(saved_path)[0].all_recordings
    assert actual.equals(load_cohort("plain.csv")[0].all_recordings)
    assert actual["participant"].tolist() == ["-5", "5", "=x", "@b"]
    assert actual["date"].iloc[2] == 7306
    assert table_io.convert_dataframe(frame).cells.equals(table_io.read_cells(Path("plain.csv"), ["path"]))
    assert manifest.save_dataframe(frame, saved_path.parent) == saved_path
    assert manifest.save_dataframe(frame[:3], saved_path.parent) != saved_path
    with pytest.raises(DataError, match="The DataFrame lacks the column.* path"):
        manifest.save_dataframe(frame.drop(columns="path"), tmp_path)


def test_prediction_table_needs_only_paths(tmp_path):
    frame = pd.DataFrame({"path": [None, "a.wav"], "modality": [None, "Vowel-A"], "age": 3})
    cells = table_io.convert_dataframe(frame).cells
    rows = manifest.parse_recordings(table_io.Table(cells, {}, tmp_path / "manifest.csv"), "speech")
    expected = [[str(tmp_path / "a.wav"), "", "vowel_a"]]
    assert rows[["path", "participant", "modality"]].to_numpy().tolist() == expected
