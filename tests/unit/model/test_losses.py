import numpy as np
import pytest
import tensorflow as tf
from scipy import optimize, special
from sklearn.metrics import log_loss

from asthma_tf.model import losses
from asthma_tf.tasks import BINARY


def compute_reference_rr_loss(embedding):
    a, b = np.split(embedding, 2)
    loss = 0.0
    for i, j in np.ndindex(embedding.shape[1], embedding.shape[1]):
        correlation = a[:, i] @ b[:, j] / (np.linalg.norm(a[:, i]) * np.linalg.norm(b[:, j]))
        loss += (1 - correlation) ** 2 if i == j else 0.005 * correlation**2
    return loss


def compute_rr_loss_and_gradient(embedding):
    embedding = tf.constant(embedding, tf.float32)
    with tf.GradientTape() as tape:
        tape.watch(embedding)
        step = losses.Step(embedding, tf.ones(len(embedding)), (), 0.005, ())
        loss = losses.compute_rr_loss(step)["loss"]
    return float(loss), tape.gradient(loss, embedding).numpy()


@pytest.mark.parametrize("seed", range(3))
def test_rr_loss_and_gradient_match_numpy(seed):
    embedding = np.random.default_rng(seed).normal(0.5, 1, (8, 6))
    loss, gradient = compute_rr_loss_and_gradient(embedding)
    expected_gradient = optimize.approx_fprime(
        embedding.ravel(), lambda values: compute_reference_rr_loss(values.reshape(embedding.shape))
    )
    assert loss == pytest.approx(compute_reference_rr_loss(embedding), rel=1e-5)
    np.testing.assert_allclose(gradient.ravel(), expected_gradient, atol=1e-4)


def test_rr_loss_is_not_centred():
    loss, _ = compute_rr_loss_and_gradient(np.ones((8, 128)))
    assert loss == pytest.approx(0.005 * 128 * 127, rel=1e-4)


def test_rr_gradient_is_finite_for_zero_column():
    embedding = np.random.default_rng(0).normal(size=(8, 4)) * [1, 0, 1, 1]
    assert np.isfinite(compute_rr_loss_and_gradient(embedding)[1]).all()
    embedding[4:, 1] = 1
    assert np.isfinite(compute_rr_loss_and_gradient(embedding)[1]).all()


def test_binary_loss_weights_positive_class():
    labels, logits = np.float32([1, 0, 0, 1]), np.float32([0.3, -1, 2, -2])
    expected = log_loss(labels, special.expit(logits), sample_weight=1 + 2 * labels, normalize=False) / 4
    assert float(BINARY.compute_loss(labels, logits, 3.0)) == pytest.approx(expected, rel=1e-5)


def test_missing_category_adds_no_metadata_loss():
    logits = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)
    categories = np.array([[0, -1], [-1, -1], [2, 3]])
    log_softmax = special.log_softmax(logits, axis=-1)
    expected = -(log_softmax[0, 0, 0] + log_softmax[0, 2, 2] + log_softmax[1, 2, 3]) / 3 / 2
    assert float(losses.compute_metadata_loss(categories, list(logits))) == pytest.approx(expected, rel=1e-5)
