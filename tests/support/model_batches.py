"""Classifiers with random weights, and random batches for them."""

import keras
import numpy as np
import tensorflow as tf

from asthma_tf.config.defaults import resolve_settings
from asthma_tf.encoders.kernels import DEFAULT_KERNELS
from asthma_tf.model.classifier import Classifier
from asthma_tf.model.network import build_network
from asthma_tf.model.pooling import pack_windows


def generate_packed_windows(window_counts, seed=0):
    windows = np.random.default_rng(seed).normal(-2, 2, (sum(window_counts), 96, 64)).astype(np.float32)
    return pack_windows(tf.constant(windows), tf.fill([len(windows)], 96), tf.constant(window_counts))


def generate_batch(window_counts=(1, 2, 1, 3)):
    categories = tf.constant([[0, 2], [1, -1], [1, 0], [0, 1]])
    return {"inputs": (generate_packed_windows(window_counts),), "label": tf.ones(4), "metadata": categories}


def build_random_network(**flags):
    """Also randomises the weights that are initialised to zero."""
    keras.utils.set_random_seed(0)
    network = build_network(resolve_settings(flags), 1)
    for name, weight in network.get_scoring_weights().items():
        if name.endswith(("bias", "gain", "direction")) and not name.startswith("standardiser"):
            weight.assign(np.random.normal(0, 0.1, weight.shape))
    return network


def build_classifier(kernels=DEFAULT_KERNELS, **flags):
    category_counts = [2, 3] if "aux" in flags else []
    return Classifier(build_random_network(**flags), resolve_settings(flags), category_counts, kernels)


def compute_last_layer(encoder, packed):
    return encoder.layer_outputs(packed.windows, packed.real_frames)[-1].values[:, 0].numpy()


def compute_gradients(model, term="loss", weights=None):
    with tf.GradientTape() as tape:
        loss = model.compute_loss_terms(generate_batch())[term]
    return [gradient.numpy() for gradient in tape.gradient(loss, weights or model.get_trained_weights())]
