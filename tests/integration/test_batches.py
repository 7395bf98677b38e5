"""The tf.data pipeline, from cached audio to packed batches."""

import numpy as np
import pytest
from support import encode_audio, generate_waveform

from asthma_tf.audio import Clip, cache
from asthma_tf.config.defaults import resolve_settings
from asthma_tf.data.examples import CachedAudio
from asthma_tf.model.network import build_network
from asthma_tf.training import input_pipeline
from asthma_tf.training.input_pipeline import BatchSampler


@pytest.fixture(scope="module")
def audio(tmp_path_factory):
    """Eight recordings, each with `index + 1` windows."""
    directory = tmp_path_factory.mktemp("batches")
    waveforms = [generate_waveform(0.5 + 0.96 * index, seed=index) for index in range(8)]
    clips = [Clip(str(encode_audio(directory / f"{index}.wav", waveforms[index]))) for index in range(8)]
    entries = cache.AudioCache(directory).load_clips(clips)["entry"]
    return [CachedAudio(entry, clip, 0) for entry, clip in zip(entries, clips, strict=True)]


def build_dataset(audio, crop_seconds=0.0, replica_count=1, **options):
    """Returns a dataset whose metadata column is the example's index."""
    sampler = BatchSampler(np.arange(8) % 2, np.arange(8), 4, True, 0, replica_count)
    network = build_network(resolve_settings({"width": 1 / 64}), 1)
    source = input_pipeline.WindowSource(network, audio, crop_seconds)
    return input_pipeline.build_training_dataset([source], sampler, np.arange(8)[:, None], **options)


def test_batches_contain_no_padding_windows(audio):
    for batch in build_dataset([None, *audio[1:]]).take(2).as_numpy_iterator():
        packed_windows, indices = batch["inputs"][0], batch["metadata"][:, 0]
        window_counts = np.bincount(packed_windows.segment_ids[:, 0], minlength=4)
        frame_counts = np.bincount(packed_windows.segment_ids[:, 0], packed_windows.real_frames, 4)
        np.testing.assert_array_equal(window_counts, (indices + 1) * (indices > 0))
        np.testing.assert_array_equal(frame_counts, (48 + 96 * indices) * (indices > 0))
        np.testing.assert_array_equal(batch["label"], indices % 2)


def test_crop_limits_window_count(audio):
    batch = next(build_dataset(audio, crop_seconds=1.92).as_numpy_iterator())
    assert np.bincount(batch["inputs"][0].segment_ids[:, 0]).max() == 2


def test_first_epoch_reproduces_batches_and_views_of_that_epoch(audio):
    def get_view_windows(batch):
        return [view[0].windows for view in (batch["inputs"], *batch["views"])]

    expected = get_view_windows(list(build_dataset(audio, with_views=True).take(3).as_numpy_iterator())[2])
    actual = get_view_windows(next(build_dataset(audio, first_epoch=1, with_views=True).as_numpy_iterator()))
    np.testing.assert_array_equal(actual, expected)
    assert np.abs(actual[1] - actual[2]).mean() > 0.05


def test_workers_read_disjoint_batches(audio):
    expected = [batch["metadata"] for batch in build_dataset(audio, replica_count=2).take(2)]
    for rank in (0, 1):
        worker_dataset = build_dataset(audio, replica_count=2, replicas=slice(rank, rank + 1))
        np.testing.assert_array_equal(next(iter(worker_dataset))["metadata"], expected[rank])
    assert sorted(np.ravel(expected)) == list(range(8))
