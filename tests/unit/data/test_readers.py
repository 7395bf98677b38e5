"""The readers of public corpora, on generated directories."""

import io
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import join_metadata, load_cohort

from asthma_tf.data import readers, summary
from asthma_tf.errors import DataError

ARCHIVE_SUFFIXES = ["aa", "ab", "ac"]


def write_stub_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"audio")


def get_outcomes(cohort, modality):
    """Returns each submission's rejection reason, or else its label."""
    rows = cohort.all_recordings[cohort.all_recordings["modality"] == modality]
    return {(row.participant, row.submission): row.rejection or int(row.label) for row in rows.itertuples()}


@pytest.fixture
def coswara_clone(tmp_path):
    directory = tmp_path / "download" / "Coswara-Data"
    (directory / "annotations").mkdir(parents=True)
    (directory / "combined_data.csv").write_text(
        "id,a,g,rU,smoker,asthma\nann,34,female,n,True,True\nbob,61,male,,n,\n"
        "cy,20,male,y,y,\nabsent,20,male,n,,\n"
    )
    (directory / "annotations/counting-fast_labels.csv").write_text(
        "FILENAME, QUALITY\nbob_counting-fast,0\n"
    )
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        sounds = ("counting-normal", "counting-fast", "vowel-a", "._counting-fast")
        names = [f"20200413/{person}/{sound}.wav" for person in ("ann", "bob", "cy") for sound in sounds]
        for name in [*names, "../../cough-heavy.wav", str(tmp_path / "outside.wav")]:
            member = tarfile.TarInfo(name)
            member.size = 3000
            archive.addfile(member, io.BytesIO(np.random.default_rng(len(name)).bytes(3000)))
        symlink = tarfile.TarInfo("20200413/ann/cough-heavy.wav")
        symlink.type, symlink.linkname = tarfile.SYMTYPE, str(directory / "combined_data.csv")
        archive.addfile(symlink)
    (directory / "20200413").mkdir()
    parts = np.array_split(np.frombuffer(buffer.getvalue(), "u1"), 3)
    for suffix, part in zip(ARCHIVE_SUFFIXES, parts, strict=True):
        part.tofile(directory / f"20200413/20200413.tar.gz.{suffix}")
    return directory


def test_coswara_is_read_from_clone(coswara_clone, tmp_path):
    initial_paths = set(tmp_path.rglob("*"))
    cohort, _ = load_cohort(coswara_clone.parent, cache_dir=str(tmp_path / "a/cache"))
    assert get_outcomes(cohort, "speech") == {
        **{("ann", "1"): 1, ("ann", "2"): 1, ("bob", "1"): 0, ("bob", "2"): "rated_bad"},
        **{("cy", "1"): "returning_user", ("cy", "2"): "returning_user"},
    }
    values = cohort.metadata.values.loc[cohort.recordings.index, ["age", "smoking"]]
    assert values.to_numpy().tolist()[1:] == [["34", "yes"], ["61", "no"]]
    new_files = {path for path in set(tmp_path.rglob("*")) - initial_paths if not path.is_dir()}
    assert new_files == set(map(Path, cohort.all_recordings["path"]))
    assert {path.stat().st_size for path in new_files} == {3000}
    assert "Left out 1 people who are returning users." in summary.describe_cohort(cohort)
    assert cohort.corpus.absent_person_count == 1


@pytest.mark.parametrize("suffix", ARCHIVE_SUFFIXES)
def test_missing_archive_part_is_reported(coswara_clone, tmp_path, suffix):
    (coswara_clone / f"20200413/20200413.tar.gz.{suffix}").unlink()
    with pytest.raises(DataError, match="20200413 is incomplete"):
        readers.read_corpus(str(coswara_clone), tmp_path / "cache")
    assert not list((tmp_path / "cache/coswara").iterdir())


def write_covid19_sounds(table_directory, audio_root):
    declined = 'LocalizedStringKey(key: "Prefer not to say", hasFormatting: false, arguments: [])'
    defaults = {"Age": "20-29", "Sex": "Female", "Medhistory": "None", "Smoking": "never", "Language": "en"}
    defaults |= {"Date": "2020-05-01", "Folder Name": "day1", "Symptoms": "None", "Covid-Tested": "never"}
    sounds = ("Voice", "Cough", "Breath")
    for sound in sounds:
        defaults |= {f"{sound} filename": f"{sound}.m4a", f"{sound} check": sound[0].lower()}
    rows_by_platform = {
        "android": [
            {"Uid": "case", "Medhistory": ",asthma,long,", "Age": "Unter 20", "Symptoms": "drycoough,"}
            | {"Covid-Tested": "last14"},
            {"Uid": "case", "Medhistory": "asthma", "Folder Name": "day2", "Voice check": "n"},
            {"Uid": "control", "Medhistory": "copd,hbp,", "Symptoms": "runnyblockednose", "Language": "None"}
            | {"Voice filename": "audio_file_read.m4a", "Sex": "ptns", "Age": "90-", "Covid-Tested": "no"},
            {"Uid": "conflict", "Medhistory": "asthma"},
            {"Uid": "conflict", "Folder Name": "day2"},
            {"Uid": "absent"},
        ],
        "ios": [
            {"Uid": "pnts", "Medhistory": "pnts,"},
            {"Uid": "swift", "Medhistory": declined},
            {"Uid": "blank", "Medhistory": "", "Symptoms": "runny,", "Cough filename": "other_name.m4a"},
            {"Uid": "teen", "Age": "16-19", "Smoking": declined, "Symptoms": "pnts"},
        ],
        "web": [{"Uid": "form-app-users"}],
    }
    table_directory.mkdir()
    for shift, (platform, rows) in enumerate(rows_by_platform.items()):
        table = pd.DataFrame([defaults | row for row in rows])
        path = table_directory / f"results_raw_20210426_lan_yamnet_{platform}_noloc.csv"
        table[np.roll(table.columns, shift)].to_csv(path, sep=";")
        for uid, day in table.loc[table["Uid"] != "absent", ["Uid", "Folder Name"]].to_numpy():
            for sound in sounds:
                write_stub_file(audio_root / uid / day / f"{sound}.wav")
                write_stub_file(audio_root / uid / day / f"._{sound}.wav")


@pytest.mark.parametrize("audio_root", ["covid19_data_0426", "covid19_data_0426/covid19_data_0426"])
def test_covid19_sounds_is_read(tmp_path, audio_root):
    write_covid19_sounds(tmp_path / "tables", tmp_path / audio_root)
    cohort, _ = load_cohort(tmp_path)
    assert get_outcomes(cohort, "speech") == {
        **{("case", "day1"): 1, ("case", "day2"): "failed_check"},
        **{(uid, "day1"): 0 for uid in ("control", "teen")},
        **{("conflict", day): "label_changes" for day in ("day1", "day2")},
        **{(uid, "day1"): "no_label" for uid in ("pnts", "swift", "blank")},
        ("form-app-users", "day1"): "web_user",
    }
    assert get_outcomes(cohort, "cough")["case", "day2"] == 1
    assert all(Path(path).exists() for path in cohort.recordings["path"])
    assert (cohort.recordings["date"] == (pd.Timestamp("2020-05-01") - pd.Timestamp(0)).days).all()
    assert len(cohort.metadata.columns) == 14
    assert cohort.corpus.absent_person_count == 1
    rows = join_metadata(cohort)
    assert set(rows.query("sorethroat == 'yes'")["participant"]) == {"control", "blank"}
    people = rows.query("rejection == ''").drop_duplicates("participant").set_index("participant")
    expected = {
        "case": {"age": "0-19", "longterm": "yes", "drycough": "yes", "covid_tested": "positivelast14"},
        "control": {"age": "90+", "sex": "", "language": "none", "copd": "yes", "covid_tested": "never"},
        "teen": {"age": "0-19", "smoking": "", "drycough": "", "platform": "ios"},
    }
    assert list(people.index) == list(expected)
    for uid, values in expected.items():
        assert people.loc[uid, list(values)].to_dict() == values


def write_uk_covid(directory):
    ids = ["a", "b", "c", "d", "absent"]
    audio_table = pd.DataFrame({"participant_identifier": ids})
    people = audio_table.assign(
        respiratory_condition_asthma=["1.0", "0", "", "0.0", "1"],
        respiratory_condition_prefer_not_to_say=[0, 0, 0, 1, 0],
        age="18-44",
        gender="Female",
        smoker_status="Prefer not to say",
        symptom_cough_any=[1, 0, 0, 0, 0],
        recruitment_source=list("RRTTT"),
    )
    people.to_csv(directory / "participant_metadata.csv", index=False)
    audio_table.assign(splits="train").to_csv(directory / "train_test_splits.csv")
    for sound in ("exhalation", "cough", "three_cough"):
        audio_table[f"{sound}_file_name"] = [f"{person}_{sound}.wav" for person in ids]
        audio_table[f"{sound}_size"] = ["44.0", "", "900", "900", "900"] if sound == "cough" else "900.0"
        for name in audio_table[f"{sound}_file_name"][:4]:
            write_stub_file(directory / "audio" / name)
    audio_table[::-1].to_csv(directory / "audio_metadata.csv", index=False)


def test_uk_covid_is_read(tmp_path):
    write_uk_covid(tmp_path)
    cohort, _ = load_cohort(tmp_path, modality=("breath",))
    expected = {("a", "1"): 1, ("b", "1"): 0, ("c", "1"): "no_label", ("d", "1"): "no_label"}
    assert get_outcomes(cohort, "breath") == expected
    assert get_outcomes(cohort, "cough")["a", "1"] == "not_recorded"
    assert get_outcomes(cohort, "cough")["b", "1"] == "not_recorded"
    assert cohort.metadata.match_on == ("recruitment_source",)  # the other columns are constant
    assert "split" not in cohort.all_recordings
    row = join_metadata(cohort).query("participant == 'a'").iloc[0]
    assert row[["sex", "smoking", "symptom_cough_any"]].tolist() == ["female", "", "yes"]
    assert cohort.corpus.absent_person_count == 1
    with pytest.raises(DataError, match="no speech.*breath, cough, three_cough"):
        load_cohort(tmp_path)
    shutil.rmtree(tmp_path / "audio")
    with pytest.raises(DataError, match="none of its audio"):
        load_cohort(tmp_path)


def test_unrecognised_directory_is_rejected(tmp_path):
    with pytest.raises(DataError, match="path, participant and asthma"):
        readers.read_corpus(str(tmp_path), tmp_path)
