"""Whole networks give consistent gradients and embeddings across kernels, precisions and batches."""

import numpy as np
import pytest
import tensorflow as tf
from support import model_batches
from support.model_batches import build_classifier, compute_gradients, generate_batch

from asthma_tf.encoders.kernels import DEFAULT_KERNELS, ScoringKernels, WinogradKernels
from asthma_tf.model.inference_graph import InferenceGraph
from asthma_tf.model.pooling import pack_windows


@pytest.mark.parametrize("encoder", ["vggish", "resnet"])
def test_winograd_gradients_match_default_kernels(encoder):
    actual_gradients, expected_gradients = (
        compute_gradients(build_classifier(kernels, encoder=encoder, ssl="rr", centre=False, width=0.25))
        for kernels in (WinogradKernels(), DEFAULT_KERNELS)
    )
    # Rounding can flip a ReLU or an argmax, which changes a gradient by more than the rounding error.
    for actual, expected in zip(actual_gradients, expected_gradients, strict=True):
        assert np.linalg.norm(actual - expected) < 5e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize("encoder", ["vggish", "resnet", "yamnet"])
def test_bfloat16_gradients_are_float32_with_same_direction(encoder):
    actual, expected = (
        np.concatenate(compute_gradients(build_classifier(kernels, encoder=encoder, width=0.25)), axis=None)
        for kernels in (WinogradKernels(tf.bfloat16), DEFAULT_KERNELS)
    )
    assert actual.dtype == np.float32
    assert (actual != expected).any()
    assert actual @ expected / np.linalg.norm(actual) / np.linalg.norm(expected) > 0.98


@pytest.mark.parametrize(
    ("encoder", "head"), [("vggish", "paper"), ("resnet", "probe"), ("yamnet", "paper"), ("yamnet", "probe")]
)
def test_embedding_is_independent_of_batch_and_equal_in_training_and_inference(encoder, head):
    network = model_batches.build_random_network(encoder=encoder, head=head)
    graph = InferenceGraph(network, ScoringKernels())
    batch = model_batches.generate_packed_windows([2, 70, 3])
    last_recording = pack_windows(batch.windows[-3:], batch.real_frames[-3:], tf.constant([3]))
    _, expected = graph.score([graph.features(graph.sums[0](*batch, 3))])
    np.testing.assert_allclose(network.embed([last_recording], 1), expected[2:], atol=2e-3, rtol=1e-4)
    np.testing.assert_allclose(network.embed([batch], 3), expected, atol=2e-3, rtol=1e-4)


def test_train_step_updates_first_convolution_and_is_not_retraced_for_new_lengths():
    model = build_classifier(ssl="rr")
    kernel = model.network.encoders[0].table["conv1"].kernel
    initial_kernel = kernel.numpy().copy()
    traced_batches, train_step = [], model.train_step
    model.train_step = lambda batch: traced_batches.append(batch) or train_step(batch)
    specs = tf.nest.map_structure(lambda x: tf.TensorSpec([None, *x.shape[1:]], x.dtype), generate_batch())
    batches = tf.data.Dataset.from_generator(
        lambda: (generate_batch((count, 1, 1, 1)) for count in range(1, 9)), output_signature=specs
    )
    model.fit(batches, steps_per_epoch=1, verbose=0, shuffle=False)
    assert (kernel.numpy() != initial_kernel).mean() > 0.9
    model.fit(batches, steps_per_epoch=8, verbose=0, shuffle=False)
    assert len(traced_batches) == 1
