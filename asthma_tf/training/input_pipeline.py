"""Samples each epoch's batches, and streams them from the cache through tf.data.

A batch is a dict of
  inputs    a `ModalityInput` for each modality: its unpadded windows, or a frozen encoder's features
  views     two more such tuples, from degraded audio, if an objective needs them
  label     [batch]
  offset    [batch, *raw_shape], the part of the raw score that --adjust_for attributes to its columns
  metadata  [batch, columns]
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from asthma_tf.audio import augmentation
from asthma_tf.data.examples import CachedAudio
from asthma_tf.model import pooling, preprocessing
from asthma_tf.model.network import ModalityInput, Network

VIEW_COUNT = 2
# Above both limits, each epoch draws a new sample of the negative people, so that no person is discarded.
_MIN_NEGATIVE_LIMIT = 2000
_NEGATIVES_PER_POSITIVE = 2

# AutoGraph would spend seconds rewriting code that has no branch on a tensor.
disable_autograph = tf.autograph.experimental.do_not_convert


@dataclasses.dataclass(frozen=True)
class BatchSampler:
    labels: np.ndarray  # [examples]; each distinct value is a class, unless the dtype is float
    person_ids: np.ndarray  # int [examples]
    batch_size: int
    same_class: bool  # each batch holds a single class
    seed: int
    replica_count: int = 1
    by_person: bool = False  # draw equally many examples per person, instead of every example
    batches_per_step: int = 1  # on each replica; with 2, they are same-class batches of different classes

    @property
    def step_size(self) -> int:
        return self.batch_size * self.batches_per_step

    @property
    def epoch_labels(self) -> np.ndarray:
        """The labels that the loss weights must balance. Pairing the batches oversamples small classes."""
        indices = self.sample_epoch(0).ravel() if self.batches_per_step > 1 else self._sample_examples(0)
        return self.labels[indices]

    @property
    def steps_per_epoch(self) -> int:
        counts = self._count_batches()
        return math.ceil(max(sum(counts) / self.batches_per_step, *counts) / self.replica_count)

    @property
    def _classes(self) -> np.ndarray:
        return np.zeros(len(self.labels), int) if self.labels.dtype.kind == "f" else self.labels.astype(int)

    def sample_epoch(self, epoch: int) -> np.ndarray:
        """Returns indices [steps, replicas, step_size] that include each of the epoch's examples."""
        rng = np.random.default_rng([self.seed, epoch])
        counts, is_paired = self._count_batches(), self.batches_per_step > 1
        for _ in range(self.steps_per_epoch * self.replica_count * self.batches_per_step - sum(counts)):
            counts[np.argmin(counts) if is_paired else np.argmax(counts)] += 1
        batches = []
        for pool, batch_count in zip(self._sample_pools(epoch), counts, strict=True):
            indices = rng.permutation(self._oversample_pool(pool, batch_count * self.batch_size, rng))
            if self.same_class and self.batch_size % 2 == 0:
                pairs = self._separate_people(indices.reshape(-1, 2), rng)
                # Row i of a batch's first half is paired with row i of its second half.
                indices = pairs.reshape(batch_count, -1, 2).transpose(0, 2, 1)
            batches.append(indices.reshape(batch_count, self.batch_size))
        if is_paired:
            # No class has over half of the batches, so the two halves of this list differ in every row.
            ordered = np.concatenate([batches[index] for index in rng.permutation(len(batches))])
            batches = [np.hstack(np.split(ordered, 2))]
        return rng.permutation(np.concatenate(batches)).reshape(-1, self.replica_count, self.step_size)

    def _sample_examples(self, epoch: int) -> np.ndarray:
        """Returns the indices of the epoch's examples. Each class has the same count in every epoch."""
        if not self.by_person:
            return np.arange(len(self.labels))
        rng = np.random.default_rng([self.seed, epoch, 2])
        # A stratum is one person's examples of one class. A person's quota is divided among their strata.
        strata = np.unique(np.column_stack([self.person_ids, self._classes]), axis=0, return_inverse=True)[1]
        permutation = rng.permutation(len(strata))
        order = permutation[np.argsort(strata[permutation], kind="stable")]
        _, starts, sizes = np.unique(strata[order], return_index=True, return_counts=True)
        person_sizes = np.bincount(self.person_ids)
        fractions = sizes / person_sizes[self.person_ids[order[starts]]]
        person_quota = np.round(np.median(person_sizes[person_sizes > 0]))
        quotas = np.maximum(np.round(fractions * person_quota), 1).astype(int)

        is_negative = (self.labels[order[starts]] == 0) & (fractions == 1) & (self._classes.max() == 1)
        max_negatives = max(_NEGATIVES_PER_POSITIVE * np.sum(~is_negative), _MIN_NEGATIVE_LIMIT)
        quotas[rng.permutation(np.flatnonzero(is_negative))[max_negatives:]] = 0
        draw_strata = np.repeat(np.arange(len(quotas)), quotas)
        offsets = np.arange(len(draw_strata)) - (np.cumsum(quotas) - quotas)[draw_strata]
        return order[starts[draw_strata] + offsets % sizes[draw_strata]]

    def _sample_pools(self, epoch: int) -> list[np.ndarray]:
        indices = self._sample_examples(epoch)
        if not self.same_class:
            return [indices]
        return [indices[self._classes[indices] == label] for label in np.unique(self._classes)]

    def _count_batches(self) -> list[int]:
        return [math.ceil(len(pool) / self.batch_size) for pool in self._sample_pools(0)]

    def _oversample_pool(self, pool: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
        """Repeats indices evenly up to `size`, skipping any person with at least `size // 2` draws."""
        draw_counts, person_ids = np.ones(len(pool), int), self.person_ids[pool]
        for _ in range(size - len(pool)):
            is_overrepresented = np.bincount(person_ids, draw_counts)[person_ids] >= size // 2
            draw_counts[np.argmin(is_overrepresented * size + draw_counts + rng.random(len(pool)))] += 1
        return np.repeat(pool, draw_counts)

    def _separate_people(self, pairs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Swaps indices between `pairs` [pairs, 2], so that each pair has two people where possible."""
        person_ids = self.person_ids[pairs]
        for row in np.flatnonzero(person_ids[:, 0] == person_ids[:, 1]):
            candidate_rows = np.flatnonzero((person_ids != person_ids[row, 0]).all(axis=1))
            if person_ids[row, 0] == person_ids[row, 1] and len(candidate_rows):
                rows = [row, rng.choice(candidate_rows)]
                pairs[rows, 0], person_ids[rows, 0] = pairs[rows[::-1], 0], person_ids[rows[::-1], 0]
        return pairs


class InputSource(Protocol):
    """One modality of a list of examples."""

    def load_example(self, index: tf.Tensor, seed: tf.Tensor, view: int) -> Any:
        """Returns one example. View 0 is for the supervised loss, and the other views are always degraded."""

    def collate_batch(self, batch: Any) -> ModalityInput:
        """Converts a ragged batch of `load_example` results to the network's input."""


@dataclasses.dataclass(frozen=True)
class WindowSource:
    network: Network
    audio: Sequence[CachedAudio | None]
    crop_seconds: float = 0.0
    use_masks: bool = True
    degraded_fraction: float = 0.0  # of the recordings in view 0

    def load_example(self, index: tf.Tensor, seed: tf.Tensor, view: int) -> tuple[tf.Tensor, tf.Tensor]:
        crop_seed, mask_seed = tf.unstack(tf.random.split(seed, 2))
        waveform = tf.ensure_shape(tf.numpy_function(self._read_samples, [index], tf.float32, False), [None])
        encoder = self.network.encoders[0]

        def compute_windows(samples: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            if self.crop_seconds:
                if self.network.preprocessing.drop_pauses:
                    samples = preprocessing.remove_pauses(
                        samples, drop_beeps=True
                    )  # or a crop could be silent
                samples = preprocessing.crop_randomly(samples, self.crop_seconds, crop_seed)
            if view or self.degraded_fraction:
                degraded_samples = tf.numpy_function(self._degrade_samples, [samples, seed, view], tf.float32)
                samples = tf.ensure_shape(degraded_samples, [None])
            return self.network.compute_windows(samples, mask_seed if self.use_masks and not view else None)

        return tf.cond(
            tf.size(waveform) == 0,
            lambda: (tf.zeros([0, encoder.window_frames, encoder.bands]), tf.zeros([0], tf.int32)),
            lambda: compute_windows(waveform),
        )

    def collate_batch(self, batch: tuple[tf.RaggedTensor, tf.RaggedTensor]) -> ModalityInput:
        windows, real_frames = batch
        return pooling.pack_windows(windows.values, real_frames.values, real_frames.row_lengths())

    def _read_samples(self, index: np.int64) -> np.ndarray:
        audio = self.audio[int(index)]
        return audio.read_samples() if audio else np.zeros(0, np.float32)

    def _degrade_samples(self, samples: np.ndarray, seed: np.ndarray, view: np.int32) -> np.ndarray:
        rng = np.random.default_rng([*seed, view])
        is_degraded = view or rng.random() < self.degraded_fraction
        return augmentation.degrade_audio(samples, rng) if is_degraded else samples


@dataclasses.dataclass(frozen=True)
class FeatureSource:
    """A frozen encoder's precomputed features."""

    read_rows: Callable[[np.ndarray], np.ndarray]  # indices -> [indices, width]
    width: int

    def load_example(self, index: tf.Tensor, seed: tf.Tensor, view: int) -> tf.Tensor:
        return tf.reshape(tf.numpy_function(self.read_rows, [index[None]], tf.float32, False), [self.width])

    def collate_batch(self, batch: tf.Tensor) -> ModalityInput:
        return batch


def build_training_dataset(
    sources: Sequence[InputSource],
    sampler: BatchSampler,
    metadata: np.ndarray,
    first_epoch: int = 0,
    replicas: slice = slice(None),
    with_views: bool = False,
    offsets: np.ndarray | None = None,
) -> tf.data.Dataset:
    """Returns an infinite dataset from `first_epoch` on, with one batch per step for each of `replicas`."""

    def sample_draws(epoch: np.int64) -> np.ndarray:
        """Returns [draws, 2]: each draw's example index and augmentation seed."""
        indices = sampler.sample_epoch(int(epoch))
        seeds = np.random.default_rng([sampler.seed, int(epoch), 1]).integers(2**31, size=indices.shape)
        return np.stack([indices, seeds], axis=-1)[:, replicas].reshape(-1, 2).astype(np.int64)

    @disable_autograph
    def build_epoch_dataset(epoch: tf.Tensor) -> tf.data.Dataset:
        draws = tf.numpy_function(sample_draws, [epoch], tf.int64, stateful=False)
        return tf.data.Dataset.from_tensor_slices(tf.ensure_shape(draws, [None, 2]))

    @disable_autograph
    def load_example(draw: tf.Tensor) -> dict[str, Any]:
        index = draw[0]
        seeded_sources = [(source, tf.stack([draw[1], modality])) for modality, source in enumerate(sources)]
        return {
            "views": tuple(
                tuple(source.load_example(index, seed, view) for source, seed in seeded_sources)
                for view in range(1 + VIEW_COUNT if with_views else 1)
            ),
            "label": tf.gather(sampler.labels.astype(np.float32), index),
            "offset": 0.0 if offsets is None else tf.gather(offsets.astype(np.float32), index),
            "metadata": tf.gather(metadata.astype(np.int32), index),
        }

    @disable_autograph
    def collate_batch(batch: dict[str, Any]) -> dict[str, Any]:
        inputs, *views = (
            tuple(source.collate_batch(tensors) for source, tensors in zip(sources, view, strict=True))
            for view in batch["views"]
        )
        return batch | {"inputs": inputs, "views": tuple(views)}

    # One thread is faster than any encoder, and a fixed buffer keeps memory use predictable.
    options = tf.data.Options()
    options.autotune.enabled = False
    options.threading.max_intra_op_parallelism = 1
    examples = tf.data.Dataset.counter(first_epoch).flat_map(build_epoch_dataset).map(load_example)
    batches = examples.ragged_batch(sampler.step_size, drop_remainder=True)
    return batches.map(collate_batch).prefetch(2).with_options(options)
