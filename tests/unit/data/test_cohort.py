"""Rejected recordings, and the errors for a cohort with too few usable recordings."""

from pathlib import Path

import pandas as pd
import pytest
from support import encode_audio, fake_audio_reader, generate_waveform, load_cohort
from support.manifests import (
    build_manifest,
    create_duplicating_reader,
    generate_manifest,
    load_manifest,
    split_manifest,
    write_manifest,
)

from asthma_tf.audio.cache import AudioCache
from asthma_tf.data import summary
from asthma_tf.data.cohort import shuffle_labels
from asthma_tf.errors import DataError


def create_rejecting_reader(rejected_count, reason):
    def read_audio(clips):
        rejections = [reason if index < rejected_count else "" for index in range(len(clips))]
        return fake_audio_reader(clips).assign(rejection=rejections)

    return read_audio


def test_duplicate_lists_other_copy_and_label_conflict_rejects_both(tmp_path):
    originals = {"1_0_speech": "0_0_speech", "20_0_speech": "2_0_speech"}
    read_audio = create_duplicating_reader(lambda name: originals.get(name, name))
    cohort, _ = load_cohort(generate_manifest(tmp_path, 12, 12), read_audio)
    summary.write_screening_tables(cohort, tmp_path)
    rejected = pd.read_csv(tmp_path / "rejected.csv")
    assert [(Path(row.path).name, row.reason, Path(row.twin).name) for row in rejected.itertuples()] == [
        ("1_0_speech", "duplicate", "0_0_speech"),
        ("2_0_speech", "duplicate", "20_0_speech"),
        ("20_0_speech", "duplicate", "2_0_speech"),
    ]


def test_linked_id_in_later_user_partition_is_rejected(tmp_path):
    content = "path,participant,asthma,split\na,ann,1,train\nb,anne,1,test\nc,anne,1,test\nd,bob,0,test\n"
    cohort = load_manifest(tmp_path, content, create_duplicating_reader(lambda name: name.replace("b", "a")))
    assert cohort.all_recordings["rejection"].tolist() == ["", "duplicate", "linked_across_splits", ""]


def test_too_few_people_are_reported(tmp_path):
    with pytest.raises(DataError, match="Too few people to split: only 3 positive"):
        split_manifest(generate_manifest(tmp_path, 3, 30))


@pytest.mark.parametrize(
    ("rejected_count", "reason", "message"),
    [
        (15, "silent", "15 of the .* positive speech recordings are unusable.*15 silent"),
        (60, "silent", "Too few people.*commonest cause is silent, as with .*0_0_speech"),
        (1000, "missing", "No file was found.*The first is .*0_0_speech"),
    ],
)
def test_unusable_fraction_above_limit_is_reported_with_reason(tmp_path, rejected_count, reason, message):
    with pytest.raises(DataError, match=message):
        split_manifest(generate_manifest(tmp_path, 20, 80), create_rejecting_reader(rejected_count, reason))


def test_labels_are_shuffled_between_people(tmp_path):
    cohort, _ = load_cohort(generate_manifest(tmp_path, 20, 40))
    shuffled_rows = shuffle_labels(cohort, 0).recordings
    labels_by_person = shuffled_rows.groupby("participant")["label"]
    assert labels_by_person.nunique().max() == 1
    assert labels_by_person.first().sum() == 20
    assert (shuffled_rows["label"] != cohort.recordings["label"]).mean() > 0.2


def test_recordings_table_omits_start_without_segments(tmp_path):
    cohort, _ = load_cohort(generate_manifest(tmp_path, 4, 4))
    assert "start" not in summary.build_recordings_table(cohort, ["train"])


def test_segments_in_milliseconds_are_rejected_with_length_of_file(tmp_path):
    paths = [encode_audio(tmp_path / f"{seed}.wav", generate_waveform(2, seed=seed)) for seed in range(2)]
    table = build_manifest(path=paths, asthma=[0, 1], start=500, end=1500)
    with pytest.raises(DataError, match="0.wav, which is 2 s long and has no sound at 1500 s"):
        split_manifest(write_manifest(tmp_path, table), AudioCache(tmp_path).load_clips)
