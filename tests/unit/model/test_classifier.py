import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy.spatial.distance import cdist
from support.model_batches import build_classifier, compute_gradients, generate_batch, generate_packed_windows

from asthma_tf.model.classifier import FusedAdam


def test_frozen_yamnet_trains_only_projection_and_head():
    model = build_classifier(encoder="yamnet", freeze_encoder=True, ssl="rr", head="paper")
    trained_ids = set(map(id, model.get_trained_weights()))
    names = {name for name, weight in model.network.get_stored_weights().items() if id(weight) in trained_ids}
    assert {name.rpartition(".")[0] for name in names} == {"encoder0.projection", "hidden", "output"}
    assert len(trained_ids) == 6


@pytest.mark.parametrize("ssl_weight", [0.1, 0.2])
def test_total_loss_is_supervised_plus_weighted_rr(ssl_weight):
    terms = build_classifier(ssl="rr", ssl_weight=ssl_weight).compute_loss_terms(generate_paired_step())
    rr_loss = terms["on_diagonal"] + 0.005 * terms["off_diagonal"]
    assert float(terms["loss"]) == pytest.approx(float(terms["supervised"] + ssl_weight * rr_loss))


def generate_paired_step():
    inputs = (generate_packed_windows((1, 2, 1, 3, 2, 1, 1, 1)),)
    return {"inputs": inputs, "label": tf.repeat([1.0, 0.0], 4)}


def test_centred_rr_loss_is_mean_over_both_batches():
    model, batch = build_classifier(ssl="rr", batch_size=4, head="probe"), generate_paired_step()
    embedding, losses = model.network.embed(batch["inputs"], 8).numpy(), []
    for first_half, second_half in (embedding - embedding.mean(axis=0)).reshape(2, 2, 2, 128):
        errors = (1 - cdist(first_half.T, second_half.T, "cosine") - np.eye(128)) ** 2
        losses.append(0.995 * errors.trace() + 0.005 * errors.sum())
    assert float(model.compute_loss_terms(batch)["rr"]) == pytest.approx(np.mean(losses), rel=1e-3)


@pytest.mark.parametrize("centre", [True, False])
def test_constant_offset_changes_rr_loss_only_without_centring(centre):
    model = build_classifier(ssl="rr", batch_size=4, encoder="yamnet", head="paper", centre=centre)
    bias, batch = model.network.projections[0].bias, generate_paired_step()
    embedding = model.network.embed(batch["inputs"], 8).numpy()
    bias.assign_sub(embedding.mean(axis=0))
    original_loss = float(model.compute_loss_terms(batch)["rr"])
    bias.assign_add(10 * embedding.std(axis=0))
    assert (float(model.compute_loss_terms(batch)["rr"]) == pytest.approx(original_loss, rel=1e-3)) is centre


def test_warmup_scales_gradient_of_added_loss_but_not_logged_loss():
    def run_step(ssl_weight, ssl_fraction):
        model = build_classifier(ssl="rr", batch_size=4, ssl_weight=ssl_weight)
        model.ssl_fraction.assign(ssl_fraction)
        terms = model.train_step(generate_paired_step())
        assert float(terms["loss"]) == pytest.approx(float(terms["supervised"] + ssl_weight * terms["ssl"]))
        return model.optimizer.get_moments(model.get_trained_weights()[0])[0].numpy()

    expected = run_step(0.025, 1.0)
    np.testing.assert_allclose(run_step(0.1, 0.25), expected, atol=1e-3 * np.abs(expected).max())


def test_barlow_loss_centres_views_and_adds_to_rr():
    model = build_classifier(ssl="rr,barlow", centre=False)
    views = [(generate_packed_windows((1, 2, 1, 3), seed),) for seed in (1, 2)]
    first_embedding, second_embedding = (model.network.embed(view, 4).numpy() for view in views)
    correlation = np.corrcoef(first_embedding.T, second_embedding.T)[:128, 128:]
    errors = (correlation - np.eye(128)) ** 2
    terms = model.compute_loss_terms(generate_batch() | {"views": views})
    assert float(terms["barlow"]) == pytest.approx(0.995 * errors.trace() + 0.005 * errors.sum(), rel=1e-3)
    ssl_loss = float(terms["rr"] + terms["barlow"])
    assert float(terms["loss"] - terms["supervised"]) == pytest.approx(0.1 * ssl_loss)


def test_norm_loss_is_distance_to_trained_projection_of_second_half():
    model, batch = build_classifier(ssl="norm", centre=False), generate_batch()
    first_half, second_half = np.split(model.network.embed(batch["inputs"], 4).numpy(), 2)
    (kernel1, bias1), (kernel2, bias2) = (layer.get_weights() for layer in model.pair_projection)
    projected = np.maximum(second_half @ kernel1 + bias1, 0) @ kernel2 + bias2
    expected = np.sum((first_half - projected) ** 2, axis=1).mean()
    assert float(model.compute_loss_terms(batch)["ssl"]) == pytest.approx(expected, rel=1e-4)
    model.train_step(batch)
    assert (model.pair_projection[0].kernel.numpy() != kernel1).any()


def test_metadata_loss_weights_sum_to_one_fifth():
    model, batch = build_classifier(aux="multitask"), generate_batch()
    hidden = model.network.compute_hidden(model.network.embed(batch["inputs"], 4))
    expected = 0.0
    for index, layer in enumerate(model.metadata_outputs):
        cross_entropy = keras.losses.sparse_categorical_crossentropy(
            batch["metadata"][:, index], layer.apply_dense(hidden), from_logits=True, ignore_class=-1
        )
        expected += 0.1 * np.mean(cross_entropy)
    terms = model.compute_loss_terms(batch)
    assert float(terms["loss"] - terms["supervised"]) == pytest.approx(expected, rel=1e-4)


def test_gradient_reversal_negates_and_scales_only_shared_gradient():
    def compute_metadata_gradients(aux):
        model = build_classifier(aux=aux)
        weights = [model.network.hidden_layer.kernel, model.metadata_outputs[0].kernel]
        return compute_gradients(model, "metadata", weights)

    multitask_gradients, reversal_gradients = map(
        compute_metadata_gradients, ["multitask", "gradient_reversal"]
    )
    assert np.abs(multitask_gradients[0]).max() > 0.01
    np.testing.assert_allclose(reversal_gradients[0], -0.1 * multitask_gradients[0], atol=1e-6)
    np.testing.assert_allclose(reversal_gradients[1], multitask_gradients[1], atol=1e-6)


def test_fused_adam_matches_keras_adam_at_both_learning_rates():
    actual, expected = ([keras.Variable(np.ones(5, np.float32)) for _ in range(2)] for _ in range(2))
    fused_adam = FusedAdam(1e-2, 1e-3, actual[:1])
    keras_optimizers = [keras.optimizers.Adam(rate) for rate in (1e-3, 1e-2)]
    for gradients in tf.constant(np.random.default_rng(0).normal(size=(5, 2, 5)), tf.float32):
        fused_adam.apply(list(gradients), actual)
        for optimizer, gradient, variable in zip(keras_optimizers, gradients, expected, strict=True):
            optimizer.apply([gradient], [variable])
    for actual_variable, expected_variable in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_variable.numpy(), expected_variable.numpy(), atol=1e-6)
