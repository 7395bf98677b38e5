"""The readers and the split on the real KAUH and Coswara files."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import load_cohort
from support.manifests import write_manifest

from asthma_tf.audio.cache import AudioCache
from asthma_tf.data import splits
from asthma_tf.data.corpus import get_clips
from asthma_tf.data.readers import coswara
from asthma_tf.errors import DataError
from asthma_tf.runs import prepare


def test_kauh_is_read_and_its_duplicates_are_linked(real_data, cache_dir):
    cohort, _ = load_cohort(real_data / "kauh", AudioCache(cache_dir).load_clips)
    people = cohort.recordings.groupby("participant")[["label", "group_id"]].first()
    assert len(cohort.all_recordings) == 336
    assert len(people) == 112
    assert people["label"].sum() == 33
    assert cohort.modalities == ("chest",)
    assert cohort.metadata.columns == ("age", "sex")
    rejected_files = {Path(path).name.split("_")[0] for path in cohort.rejected["path"]}
    assert rejected_files == {"BP100", "BP101", "DP100", "DP101", "EP76", "EP77", "DP9"}
    group_ids = people["group_id"]
    assert group_ids["100"] == group_ids["101"]
    assert group_ids["76"] == group_ids["77"]
    assert group_ids.nunique() == 110


def test_coswara_sample_is_read(real_data, cache_dir):
    read_audio = AudioCache(cache_dir).load_clips
    cohort, settings = load_cohort(real_data / "coswara", read_audio)
    assert len(cohort.all_recordings) == 228
    assert cohort.corpus.absent_person_count == 2746 - 76
    rejections = read_audio(get_clips(cohort.all_recordings))["rejection"]
    assert rejections.isin(["empty", "silent", "too_short"]).sum() == 25
    with pytest.raises(DataError, match="only 2 positive for asthma have usable speech"):
        prepare.split_dataset(cohort, settings)
    assert pd.to_datetime(cohort.all_recordings["date"], unit="D").between("2020-04-13", "2022-03-01").all()
    rows = load_cohort(real_data / "coswara", read_audio, target="sex=female")[0].recordings
    assert rows.loc[rows["modality"] == "speech", "label"].value_counts().to_dict() == {0: 48, 1: 13}


@pytest.mark.parametrize("seed", range(2))
def test_coswara_metadata_is_balanced_within_two_percentage_points(real_data, tmp_path, seed):
    table = coswara.read_people(real_data / "coswara").drop(columns="excluded")
    path = write_manifest(tmp_path, table.assign(path=table["participant"]))
    cohort, settings = load_cohort(path, folds=0, head="paper", split_seed=seed)
    (fold,) = splits.split_cohort(cohort, settings)
    indicators = pd.get_dummies(cohort.metadata.select(fold.index).categories)
    frequent_indicators = indicators.loc[:, indicators.mean() >= 0.05]
    assert len(fold) == 2746
    assert frequent_indicators.shape[1] > 30
    assert np.ptp(frequent_indicators.groupby(fold).mean().to_numpy(), axis=0).max() <= 0.02
