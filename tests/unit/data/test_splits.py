import dataclasses
import hashlib

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import fake_audio_reader, join_metadata, load_cohort
from support.manifests import (
    build_manifest,
    create_duplicating_reader,
    generate_manifest,
    split_manifest,
    write_manifest,
)
from support.simulated_scores import assign_ids

from asthma_tf.data import splits
from asthma_tf.errors import DataError
from asthma_tf.metrics.units import Unit, compute_person_weights
from asthma_tf.runs import prepare
from asthma_tf.tasks import BINARY


def count_people(cohort, fold):
    """Returns a table of partitions by labels."""
    return cohort.recordings.groupby([fold, "label"])["participant"].nunique().unstack(fill_value=0)


@settings(max_examples=12)
@given(
    st.integers(6, 25),
    st.integers(6, 70),
    st.sampled_from([0, 2, 3, 5]),
    st.sampled_from(["train", "all", "none"]),
)
def test_partitions_are_person_disjoint(tmp_path_factory, positive_count, negative_count, fold_count, thin):
    path = generate_manifest(tmp_path_factory.mktemp("manifest"), positive_count, negative_count)
    cohort, folds = split_manifest(path, folds=fold_count, thin=thin)
    for fold in folds:
        assert fold.groupby(cohort.recordings["participant"]).nunique().max() == 1
        counts = count_people(cohort, fold)
        assert counts.loc[["train", "dev", "test"]].min().min() >= 1
        assert counts[1].sum() == positive_count
        for partition in {"train": ["train"], "all": ["train", "dev", "test"], "none": []}[thin]:
            assert counts.loc[partition, 0] <= 2 * counts.loc[partition, 1]
    if fold_count and thin != "all":
        assert (sum(fold == "test" for fold in folds) == 1).all()


@pytest.mark.parametrize(
    ("thin", "negative_counts"), [("none", [100, 50, 50]), ("train", [40, 50, 50]), ("all", [40, 20, 20])]
)
def test_partition_sizes_follow_fractions_and_thinning(tmp_path, thin, negative_counts):
    cohort, (fold,) = split_manifest(generate_manifest(tmp_path, 40, 200), thin=thin)
    counts = count_people(cohort, fold).loc[["train", "dev", "test"]]
    assert counts[1].tolist() == [20, 10, 10]
    assert counts[0].tolist() == negative_counts
    train_people = join_metadata(cohort)[fold == "train"].drop_duplicates("participant")
    assert (train_people["sex"] == "male").mean() == pytest.approx(0.5, abs=0.06)


def test_split_depends_on_split_seed_and_not_on_seed_or_modality(tmp_path):
    path = generate_manifest(tmp_path, 20, 40, splits.PAPER_MODALITIES)

    def get_partitions(**flags):
        return split_manifest(path, **flags)[1][0].tolist()

    default_partitions = get_partitions()
    assert get_partitions(seed=5, modality=("cough",)) == default_partitions
    assert get_partitions(split_seed=1) != default_partitions


def test_complete_only_applies_to_dev_and_test(tmp_path):
    path = generate_manifest(tmp_path, 20, 40, splits.PAPER_MODALITIES)
    cohort, (fold,) = split_manifest(path, complete_only=True)
    sizes = cohort.recordings.groupby([fold, "participant", "submission"]).size()
    assert sizes["dev"].min() == 3
    assert sizes["test"].min() == 3
    assert sizes["train"].min() < 3


@pytest.mark.parametrize(
    ("flags", "digest"),
    [
        ({"thin": "train"}, "13fdb8b00a59"),
        ({"thin": "all", "complete_only": True}, "2a6e09639d6c"),
        ({"thin": "train", "folds": 3, "split_seed": 4}, "299b03e26e88"),
    ],
)
def test_paper_flags_reproduce_version_1_split(tmp_path, flags, digest):
    path = generate_manifest(tmp_path, 9, 50, splits.PAPER_MODALITIES)
    _, folds = split_manifest(path, unit="recording", **flags)
    assert hashlib.sha256(str([fold.tolist() for fold in folds]).encode()).hexdigest()[:12] == digest


@pytest.mark.parametrize("fold_count", [0, 3])
@pytest.mark.parametrize("thin", ["none", "train", "all"])
def test_probe_has_same_test_set_and_merges_dev_into_train(tmp_path, fold_count, thin):
    # So few people have a cough that some splits are retried.
    path = generate_manifest(tmp_path, 6, 30, ("speech", "cough"))
    _, paper_folds = split_manifest(path, folds=fold_count, thin=thin)
    cohort, probe_folds = split_manifest(path, folds=fold_count, thin=thin, head="probe")
    for paper_fold, probe_fold in zip(paper_folds, probe_folds, strict=True):
        assert (probe_fold == "test").equals(paper_fold == "test")
        assert not (probe_fold == "dev").any()
        counts = count_people(cohort, probe_fold)
        assert counts.loc["train", 1] + counts.loc["test", 1] == 6
        if thin == "none":
            assert set(probe_fold) == {"train", "test"}
        else:
            assert counts.loc["train", 0] == 2 * counts.loc["train", 1]


@pytest.mark.parametrize(("positive_count", "expected"), [(3, 0), (4, 4), (5, 5), (199, 5), (200, 0)])
def test_small_cohort_is_cross_validated(tmp_path, positive_count, expected):
    assert splits.get_fold_count(*load_cohort(generate_manifest(tmp_path, positive_count, 210))) == expected


@pytest.mark.parametrize("positive_count", [4, 5])
@pytest.mark.parametrize("head", ["paper", "probe"])
def test_smallest_cohort_is_split_by_default(tmp_path, positive_count, head):
    dataset = prepare.split_dataset(*load_cohort(generate_manifest(tmp_path, positive_count, 9), head=head))
    assert len(dataset.folds) == dataset.settings.folds == positive_count


def test_one_small_modality_enables_folds_for_all(tmp_path):
    path = generate_manifest(tmp_path, 200, 200, ("speech", "cough"))
    cohort, cough_settings = load_cohort(path, modality=("cough",))
    assert min(BINARY.count_by_class(cohort.recordings.query("modality == 'cough'")).values()) < 200
    assert splits.get_fold_count(cohort, cough_settings) == 5
    assert splits.get_fold_count(*load_cohort(path)) == 5


def test_assign_folds_keeps_groups_intact_and_ignores_row_counts():
    ids = [f"p{index}" for index in range(60)]
    rows = pd.DataFrame({"participant": ids, "unit_id": ids, "label": [1] * 12 + [0] * 48})
    rows["group_id"] = [index - index % 2 if index >= 52 else index for index in range(60)]
    folds = splits.assign_folds(rows, 4, seed=0)
    assert pd.crosstab(folds, rows["label"]).to_numpy().tolist() == [[12, 3]] * 4
    assert pd.Series(folds).groupby(rows["group_id"]).nunique().max() == 1
    assert (splits.assign_folds(rows, 4, seed=1) != folds).any()
    assert sorted(splits.assign_folds(rows[10:14], 5, seed=0)) == [0, 0, 1, 1]
    repeated_rows = pd.concat([rows, *[rows[:1]] * 200]).sample(frac=1, random_state=0)
    assert (splits.assign_folds(repeated_rows, 4, seed=0) == folds[repeated_rows.index]).all()
    assert BINARY.count_by_class(repeated_rows) == {"positive": 12, "negative": 48}
    weights = pd.Series(compute_person_weights(repeated_rows))
    assert weights.groupby(repeated_rows.index).sum().to_numpy() == pytest.approx(1)


def test_round_robin_folds_keep_groups_intact_and_first_fold_has_rare_class():
    rows = pd.DataFrame({"group_id": np.arange(4000) // 2, "label": (np.arange(4000) >= 3980).astype(int)})
    folds = pd.Series(splits.assign_round_robin_folds(rows, 40, seed=0))
    assert folds.groupby(rows["group_id"]).nunique().max() == 1
    assert np.ptp(folds.value_counts()) <= 4
    assert rows["label"][folds == 0].sum() == 2


@pytest.mark.parametrize("task", ["binary", "regression", "classes"])
def test_visits_of_person_are_in_one_partition_and_tested_once(tmp_path, task):
    rng = np.random.default_rng(0)
    labels = {
        "binary": rng.integers(2, size=120),
        "regression": rng.normal(size=120),
        "classes": rng.integers(4, size=120),
    }
    path = write_manifest(tmp_path, build_manifest(participant=np.arange(120) % 15, y=labels[task]))
    cohort, visit_settings = load_cohort(path, target="y", task=task, unit="visit")
    folds = splits.split_cohort(cohort, visit_settings)
    assert len(folds) == 5
    assert (sum(fold == "test" for fold in folds) == 1).all()
    for fold in folds:
        assert fold.groupby(cohort.recordings["participant"]).nunique().max() == 1


@pytest.mark.parametrize("head", ["paper", "probe"])
def test_user_split_is_preserved(tmp_path, head):
    path = generate_manifest(
        tmp_path, 8, 72, split=lambda index: ["Train", "train", "val", "test"][index % 4]
    )
    dataset = prepare.split_dataset(*load_cohort(path, head=head))
    ids = dataset.cohort.recordings["participant"].astype(int)
    expected = [["train", "train", "dev", "test"][index % 4] for index in ids]
    assert [fold.tolist() for fold in dataset.folds] == [expected]
    cohort, (thinned_fold,) = split_manifest(path, head=head, thin="train")
    assert count_people(cohort, thinned_fold).loc["train"].tolist() == [8, 4]


def test_user_split_needs_no_dev_partition(tmp_path):
    path = generate_manifest(tmp_path, 8, 8, split=lambda index: ["train", "test"][index % 2])
    assert set(split_manifest(path, head="probe")[1][0]) == {"train", "test"}
    assert set(split_manifest(path)[1][0]) == {"train", "test"}


def test_user_dev_partition_needs_every_class(tmp_path):
    partitions = ["dev", *["test", "train"] * 8]
    with pytest.raises(DataError, match="dev partition has 0"):
        split_manifest(generate_manifest(tmp_path, 8, 8, split=lambda index: partitions[index]))


@pytest.mark.parametrize("link_type", ["copied file", "overlapping segments"])
def test_ids_with_shared_audio_are_in_one_partition(tmp_path, link_type):
    people = pd.DataFrame({"participant": range(32), "asthma": [1] * 16 + [0] * 16})
    unique_rows = people.assign(path=[f"unique{index}" for index in range(32)])
    if link_type == "copied file":
        shared_rows = people.assign(path=[f"pair{index // 2}.{index}" for index in range(32)])
        read_audio = create_duplicating_reader(lambda name: name.split(".")[0])
    else:
        paths = [f"pair{index // 2}" for index in range(32)]
        shared_rows = people.assign(path=paths, start=[0, 1] * 16, end=[2, 3] * 16)
        read_audio = fake_audio_reader
    path = write_manifest(tmp_path, pd.concat([unique_rows, shared_rows]))
    cohort, default_settings = load_cohort(path, read_audio)
    ids = cohort.recordings["participant"].astype(int)
    assert ids.nunique() == 32
    for fold_count in (0, 3):
        for fold in splits.split_cohort(cohort, dataclasses.replace(default_settings, folds=fold_count)):
            assert fold.groupby(ids // 2).nunique().max() == 1


def test_distinct_integer_measurements_fill_every_fold():
    rows = assign_ids(pd.DataFrame({"participant": range(14), "label": np.arange(14.0)}))
    assert len(set(splits.assign_folds(rows, 5, seed=0))) == 5


def test_every_fold_gets_positive_visit():
    participants = np.arange(60) // 3
    rows = pd.DataFrame({"participant": participants, "group_id": participants, "unit_id": range(60)})
    rows["label"] = ((rows["participant"] < 5) & (rows["unit_id"] % 3 == 2)).astype(int)
    for seed in range(20):
        assert rows["label"].groupby(splits.assign_folds(rows, 4, seed, Unit.VISIT)).max().min() == 1


ROW_INDICES = np.arange(40)
PERSON_INDICES = ROW_INDICES // 2


@pytest.mark.parametrize(
    ("sites", "column", "message"),
    [
        (ROW_INDICES // 20, "clinic", "neither a number nor a column.*site"),
        ((ROW_INDICES + 1) // 20, "site", "participant 'p9'.* under 0 and 1"),
        (ROW_INDICES % 2, "site", "is not a grouping variable"),
        (np.where(ROW_INDICES < 2, "", ROW_INDICES // 20), "site", "'p0' has no site"),
        (np.where(np.isin(PERSON_INDICES, [0, 2]), "a", "b"), "site", "'a' has 0 positive and 2 negative"),
    ],
)
def test_invalid_fold_column_is_rejected(tmp_path, sites, column, message):
    participants = [f"p{index}" for index in PERSON_INDICES]
    rows = {"path": ROW_INDICES, "participant": participants, "asthma": PERSON_INDICES % 2, "site": sites}
    pd.DataFrame(rows).to_csv(tmp_path / "manifest.csv", index=False)
    with pytest.raises(DataError, match=message):
        splits.split_cohort(*load_cohort(tmp_path / "manifest.csv", folds=column))
