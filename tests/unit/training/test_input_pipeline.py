import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asthma_tf.training import input_pipeline
from asthma_tf.training.input_pipeline import BatchSampler

RECORDING_COUNTS = st.lists(st.integers(1, 7), min_size=1, max_size=9)  # one count per person


def build_sampler(negative_counts, positive_counts, batch_size, same_class=True, seed=0, **options):
    recording_counts = negative_counts + positive_counts
    person_ids = np.repeat(np.arange(len(recording_counts)), recording_counts)
    labels = (person_ids >= len(negative_counts)).astype(int)
    return BatchSampler(labels, person_ids, batch_size, same_class, seed, **options)


@given(RECORDING_COUNTS, RECORDING_COUNTS, st.integers(1, 12), st.booleans(), st.integers(1, 3))
def test_epoch_includes_every_recording_and_same_class_batches_have_one_class(
    negative_counts, positive_counts, batch_size, same_class, replica_count
):
    sampler = build_sampler(
        negative_counts, positive_counts, batch_size, same_class, replica_count=replica_count
    )
    indices = sampler.sample_epoch(3)
    assert indices.shape == (sampler.steps_per_epoch, replica_count, batch_size)
    assert set(indices.ravel()) == set(range(len(sampler.labels)))
    assert indices.size < len(sampler.labels) + (1 + replica_count) * batch_size
    if same_class:
        assert not np.ptp(sampler.labels[indices], axis=-1).any()


@given(RECORDING_COUNTS, RECORDING_COUNTS, st.sampled_from([4, 8]), st.integers(0, 99))
def test_same_person_pairs_are_minimised(negative_counts, positive_counts, batch_size, seed):
    sampler = build_sampler(negative_counts, positive_counts, batch_size, seed=seed)
    batches = sampler.sample_epoch(0)[:, 0]
    for label, counts in enumerate([negative_counts, positive_counts]):
        person_ids = sampler.person_ids[batches[sampler.labels[batches[:, 0]] == label]]
        pair_count = person_ids.size // 2
        expected = pair_count if len(counts) == 1 else max(0, max(counts) - pair_count)
        assert np.equal(*np.split(person_ids, 2, axis=1)).sum() == expected


@given(st.lists(st.integers(1, 40), min_size=2, max_size=7), st.sampled_from([4, 8]), st.integers(1, 3))
def test_paired_step_has_batches_of_two_different_classes(class_sizes, batch_size, replica_count):
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    sampler = BatchSampler(
        labels, np.arange(len(labels)), batch_size, True, 0, replica_count, batches_per_step=2
    )
    indices = sampler.sample_epoch(3)
    assert indices.shape == (sampler.steps_per_epoch, replica_count, 2 * batch_size)
    assert set(indices.ravel()) == set(range(len(labels)))
    batch_labels = labels[indices].reshape(-1, 2, batch_size)
    assert not np.ptp(batch_labels, axis=2).any()
    assert (batch_labels[:, 0] != batch_labels[:, 1]).all()
    np.testing.assert_array_equal(np.bincount(sampler.epoch_labels), np.bincount(batch_labels.ravel()))


def test_classes_are_interleaved():
    sampler = build_sampler([1] * 160, [1] * 80, 8)
    batch_labels = sampler.labels[sampler.sample_epoch(0)[:, 0, 0]]
    assert batch_labels.sum() == 10
    assert np.count_nonzero(np.diff(batch_labels)) > 5


def test_order_is_determined_by_seed_and_epoch():
    sampler, reseeded_sampler = (build_sampler([1] * 160, [1] * 80, 8, seed=seed) for seed in (0, 1))
    np.testing.assert_array_equal(sampler.sample_epoch(0), sampler.sample_epoch(0))
    assert (sampler.sample_epoch(0) != sampler.sample_epoch(1)).any()
    assert (sampler.sample_epoch(0) != reseeded_sampler.sample_epoch(0)).any()


@given(RECORDING_COUNTS, RECORDING_COUNTS, st.booleans())
def test_by_person_samples_people_equally_and_varies_examples(negative_counts, positive_counts, same_class):
    sampler = build_sampler([*negative_counts, 40], positive_counts, 1, same_class, by_person=True)
    epochs = np.array([sampler.sample_epoch(epoch).ravel() for epoch in range(3)])
    for indices in epochs:
        assert np.ptp(np.bincount(sampler.person_ids[indices])) == 0
    assert len(set(epochs[sampler.person_ids[epochs] == len(negative_counts)])) > 1
    person_count = len(positive_counts) + len(negative_counts) + 1
    assert sampler.epoch_labels.mean() == pytest.approx(len(positive_counts) / person_count)


def test_large_corpus_resamples_negatives_each_epoch_and_covers_every_person(monkeypatch):
    monkeypatch.setattr(input_pipeline, "_MIN_NEGATIVE_LIMIT", 10)
    sampler = build_sampler([1] * 60, [1] * 8, 8, by_person=True)
    assert np.bincount(sampler.labels[sampler.sample_epoch(0).ravel()]).tolist() == [16, 8]
    assert len(np.unique([sampler.sample_epoch(epoch) for epoch in range(30)])) == 68
