import shutil
from pathlib import Path

import pandas as pd
import pytest
from support import fake_audio_reader, load_cohort

from asthma_tf import storage
from asthma_tf.errors import RunError, SettingsError
from asthma_tf.runs import overlap
from asthma_tf.serving.metadata import METADATA_FILE

METADATA = {"people": {"train": [2, 2]}, "target": "asthma", "modalities": ["speech"], "encoder": "vggish"}


def read_audio(clips):
    """Treats files with the same name as identical audio."""
    return fake_audio_reader(clips).assign(audio_id=[Path(clip.path).name for clip in clips])


def create_cohort(manifest, file_names, participants, **columns):
    labels = [index % 2 for index in range(len(participants))]
    rows = pd.DataFrame({"path": list(file_names), "participant": list(participants), "asthma": labels})
    storage.write_csv(manifest, rows.assign(**columns))
    return load_cohort(manifest, read_audio)[0]


def write_export(directory, seed=0, best_epoch=1):
    training = {"seed": seed, "best_epoch": best_epoch}
    storage.write_json(directory / METADATA_FILE, METADATA | {"training": training})


def get_remaining_people(cohort, model_path, same_corpus=None):
    cohort, _ = overlap.exclude_seen_people(cohort, model_path, same_corpus, read_audio)
    return cohort.recordings["participant"].tolist()


@pytest.fixture
def run_directory(tmp_path):
    """An extended run that was trained on participants 0001 to 0004, but not 0005."""
    directory = tmp_path / "run"
    cohort = create_cohort(tmp_path / "first/m.csv", "abcde", ["0001", "0002", "0003", "0004", "0005"])
    overlap.write_seen_people(directory / "model/seen.json", cohort, {"0001", "0002", "0003", "0004"})
    write_export(directory / "export/1")
    write_export(directory / "export/2", best_epoch=7)
    shutil.copy(directory / "export/2" / METADATA_FILE, directory / "model/model.json")
    return directory


@pytest.mark.parametrize("model_path", [".", "export", "export/1", "export/2"])
def test_seen_ids_in_another_directory_require_same_corpus_flag(run_directory, tmp_path, model_path):
    cohort = create_cohort(tmp_path / "second/m.csv", "wxyz", ["1", "2.0", "5", "6"])
    with pytest.raises(SettingsError, match="2 people here, such as '1'.*--same_corpus.*--nosame_corpus"):
        get_remaining_people(cohort, run_directory / model_path)
    assert get_remaining_people(cohort, run_directory / model_path, True) == ["5", "6"]
    assert get_remaining_people(cohort, run_directory / model_path, False) == ["1", "2.0", "5", "6"]


@pytest.mark.parametrize(
    ("manifest_path", "file_names", "participants", "expected"),
    [
        pytest.param("new/m.csv", "xy", "89", ["8", "9"], id="no_seen_id"),
        pytest.param("first/later.csv", "xy", "19", ["9"], id="same_directory"),
        pytest.param("moved/m.csv", "axy", "129", ["9"], id="same_audio_and_id"),
    ],
)
def test_same_corpus_is_inferred(run_directory, tmp_path, manifest_path, file_names, participants, expected):
    cohort = create_cohort(tmp_path / manifest_path, file_names, participants)
    assert get_remaining_people(cohort, run_directory) == expected


@pytest.mark.parametrize("same_corpus", [None, False])
def test_seen_audio_excludes_participant_under_any_id(run_directory, tmp_path, same_corpus):
    cohort = create_cohort(tmp_path / "renamed/m.csv", "axy", ["ann", "bob", "ann"])
    assert get_remaining_people(cohort, run_directory, same_corpus) == ["bob"]


def test_seen_secondary_id_requires_same_corpus_flag(run_directory, tmp_path):
    training_cohort = create_cohort(tmp_path / "first/m.csv", "abcdef", "ABCDEF", patient_id=range(6))
    overlap.write_seen_people(run_directory / "model/seen.json", training_cohort, list("ABCDEF"))
    cohort = create_cohort(tmp_path / "later/m.csv", "uvwxyz", "UVWXYZ", patient_id=range(4, 10))
    with pytest.raises(SettingsError, match="2 people here, such as 'U'"):
        get_remaining_people(cohort, run_directory)
    assert get_remaining_people(cohort, run_directory, True) == list("WXYZ")


@pytest.mark.parametrize("export_path", ["standalone/1", "run/export/3"])
def test_export_without_matching_run_requires_nosame_corpus(run_directory, tmp_path, export_path):
    write_export(tmp_path / export_path, seed=5)
    cohort = create_cohort(tmp_path / "new/m.csv", "xy", "89")
    for same_corpus in (None, True):
        with pytest.raises(SettingsError, match="bare export.*--nosame_corpus"):
            get_remaining_people(cohort, tmp_path / export_path, same_corpus)
    assert get_remaining_people(cohort, tmp_path / export_path, False) == ["8", "9"]


def test_corrupt_seen_file_is_named(run_directory, tmp_path):
    (run_directory / "model/seen.json").write_text('{"format_version": 1}')
    with pytest.raises(RunError, match="seen.json is corrupt"):
        get_remaining_people(create_cohort(tmp_path / "new/m.csv", "xy", "89"), run_directory)
