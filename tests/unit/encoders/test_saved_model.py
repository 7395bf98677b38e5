import shutil

import numpy as np
import pytest
import tensorflow as tf
from support.encoder_checkpoints import SAVED_MODEL_KERNEL, compute_hear_outputs, write_saved_model

from asthma_tf.encoders.saved_model import COPY_DIRECTORY_NAME, SavedModelEncoder
from asthma_tf.errors import WeightsError
from asthma_tf.model import pooling

WAVEFORM = np.random.default_rng(1).normal(0, 0.1, 40_000).astype(np.float32)
EXPECTED_STEPS = np.tanh(np.pad(WAVEFORM, [0, 24_000]).reshape(2, 80, 400) @ SAVED_MODEL_KERNEL)


def load_encoder(directory):
    return SavedModelEncoder.create(str(directory), 1.0, directory.parent / "cache")


def compute_layer_outputs(encoder):
    return encoder.layer_outputs(*encoder.to_windows(encoder.frames(WAVEFORM)))


@pytest.mark.parametrize("batch_size", [None, 1])
def test_export_embeds_model_and_runs_in_tf_serving_runtime(tmp_path, batch_size):
    encoder = load_encoder(write_saved_model(tmp_path / "source", (batch_size, 32_000)))
    assert encoder.window_frames == 32_000
    assert encoder.layer_sizes == (512,)
    assert encoder.stored_weights() == {}

    @tf.function(input_signature=[tf.TensorSpec([None], name="waveform")], autograph=False)
    def compute_features(waveform):
        windows, real_frames = encoder.to_windows(encoder.frames(waveform))
        packed = pooling.pack_windows(windows, real_frames, tf.size(real_frames)[None])
        return {"features": pooling.compute_features(pooling.compute_sums_in_chunks(encoder, packed, 1))}

    module = tf.Module()
    module.tracked_objects = encoder.tracked()
    tf.saved_model.save(module, str(tmp_path / "export"), compute_features)
    shutil.rmtree(tmp_path / "source")
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        meta_graph = tf.compat.v1.saved_model.load(session, ["serve"], str(tmp_path / "export"))
        signature = meta_graph.signature_def["serving_default"]
        feed = {signature.inputs["waveform"].name: WAVEFORM}
        actual = session.run(signature.outputs["features"].name, feed)
    expected = np.average(EXPECTED_STEPS.mean(1), axis=0, weights=[32_000, 8_000])
    np.testing.assert_allclose(actual[0, :512], expected, atol=1e-5)


@pytest.mark.parametrize("batch_size", [None, 1])
def test_each_float_output_is_layer_with_its_time_axis(tmp_path, batch_size):
    def compute_outputs(steps):
        ignored_outputs = {"class": tf.argmax(steps, 2), "version": tf.constant(1.0)}
        return {"sequence": steps[..., :8], "embedding": tf.cast(steps[:, 0], tf.float64)} | ignored_outputs

    write_saved_model(tmp_path, (batch_size, 32_000), compute_outputs, signature="embed")
    embedding, sequence = compute_layer_outputs(load_encoder(tmp_path))
    assert embedding.frames_per_step == 32_000
    assert sequence.frames_per_step == 400
    np.testing.assert_allclose(embedding.values, EXPECTED_STEPS[:, :1], atol=1e-5)
    np.testing.assert_allclose(sequence.values, EXPECTED_STEPS[..., :8], atol=1e-5)


def test_saved_copy_has_same_outputs_and_identity(tmp_path):
    source_directory, run_directory = write_saved_model(tmp_path / "source"), tmp_path / "run"
    (source_directory / "notes.txt").touch()
    encoder = load_encoder(source_directory)
    other_encoder = load_encoder(write_saved_model(tmp_path / "other", kernel=-SAVED_MODEL_KERNEL))
    other_encoder.save(run_directory)
    encoder.save(run_directory)
    identity = encoder.identity()
    shutil.rmtree(source_directory)

    SavedModelEncoder.rebuild(dict(encoder.shape_arguments), run_directory).save(run_directory)
    rebuilt = SavedModelEncoder.rebuild({}, run_directory)
    expected = compute_layer_outputs(encoder)[0].values
    np.testing.assert_array_equal(compute_layer_outputs(rebuilt)[0].values, expected)
    assert rebuilt.identity() == identity
    assert other_encoder.identity() != identity
    assert not list(run_directory.glob("**/notes.txt"))
    (run_directory / COPY_DIRECTORY_NAME / "saved_model.pb").write_bytes(b"truncated")
    with pytest.raises(WeightsError, match="is corrupt"):
        SavedModelEncoder.rebuild({}, run_directory)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"shape": (None, None)}, "no fixed window"),
        ({"shape": (None,)}, "no fixed window"),
        ({"shape": (None, 80, 400)}, r"input x is float32 \(None, 80, 400\)"),
        ({"signature": None}, "no signature"),
        ({"compute_outputs": lambda x: {"class": tf.argmax(x, 2)}}, "no float output"),
        ({"compute_outputs": lambda x: compute_hear_outputs(x / tf.abs(x))}, "NaN or infinity for silence"),
        (
            {"compute_outputs": lambda x: compute_hear_outputs(x - tf.reduce_mean(x, 0))},
            "depend on the other clips",
        ),
        (
            {
                "compute_outputs": lambda x: compute_hear_outputs(x / tf.reduce_max(x)),
                "kernel": SAVED_MODEL_KERNEL / 10,
            },
            "depend on the other clips",
        ),
    ],
)
def test_unsupported_model_raises_with_cause(tmp_path, overrides, message):
    with pytest.raises(WeightsError, match=message):
        load_encoder(write_saved_model(tmp_path, **overrides))


def test_directory_without_model_is_rejected(tmp_path):
    with pytest.raises(WeightsError, match="not a directory that contains saved_model.pb"):
        load_encoder(tmp_path)
