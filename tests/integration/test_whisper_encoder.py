"""The Whisper encoder with published weights, in a traced gradient, and in LiteRT."""

import json

import numpy as np
import pytest
import tensorflow as tf
from safetensors.numpy import load_file
from support import encoder_checkpoints, whisper_reference
from support.encoder_checkpoints import WHISPER_TINY_ID, WHISPER_WINDOWS
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from asthma_tf.encoders import download
from asthma_tf.encoders.kernels import Kernels
from asthma_tf.encoders.whisper import Whisper
from asthma_tf.model import pooling


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    directory = encoder_checkpoints.write_whisper_checkpoint(tmp_path_factory.mktemp("whisper"))
    return Whisper.create(str(directory), 1.0, directory / "cache")


def test_published_model_matches_numpy_in_every_layer(tmp_path):
    encoder = Whisper.create(WHISPER_TINY_ID, 1.0, tmp_path)
    config = json.loads(download.download_hugging_face_file(WHISPER_TINY_ID, "config.json").read_text())
    arrays = load_file(download.download_hugging_face_file(WHISPER_TINY_ID, "model.safetensors"))
    waveform = encoder_checkpoints.generate_voiced_waveform(20_000)
    frames = whisper_reference.compute_log_mel(waveform, 80)
    expected_states = whisper_reference.compute_hidden_states(frames, arrays, config)
    outputs = encoder.layer_outputs(*encoder.to_windows(encoder.frames(waveform)))
    assert encoder.layer_sizes == (384,) * 5
    assert tuple(state.shape[1] for state in expected_states) == encoder.layer_sizes
    for output, expected in zip(outputs, expected_states, strict=True):
        np.testing.assert_allclose(output.values[0], expected, atol=1e-3, rtol=0)


def test_gradients_are_zero_for_empty_windows_and_close_in_bfloat16(encoder):
    specs = [tf.TensorSpec([None, 1000, 128]), tf.TensorSpec([None], tf.int32)]

    def trace_gradients(dtype):
        @tf.function(input_signature=specs, autograph=False)
        def compute_gradients(windows, real_frames):
            with tf.GradientTape() as tape:
                packed = pooling.pack_windows(windows, real_frames, tf.ones_like(real_frames))
                sums = pooling.compute_sums(encoder, packed, 3, Kernels(dtype))
                loss = tf.reduce_sum(pooling.compute_features(sums))
            gradients = tape.gradient(loss, encoder.tuned_weights())
            return tf.concat([tf.reshape(gradient, [-1]) for gradient in gradients], 0)

        return compute_gradients

    functions = [trace_gradients(tf.bfloat16), trace_gradients(tf.float32)]
    for function in functions:
        np.testing.assert_array_equal(function(WHISPER_WINDOWS, [0, 0, 0]), 0)
    actual, expected = (function(WHISPER_WINDOWS, [0, 77, 200]).numpy() for function in functions)
    assert 0 < np.linalg.norm(actual - expected) < 0.1 * np.linalg.norm(expected)


def test_layers_convert_to_litert_with_built_in_ops_and_dynamic_length(encoder):
    litert = pytest.importorskip("ai_edge_litert.interpreter")

    @tf.function(input_signature=[tf.TensorSpec([None, 128])], autograph=False)
    def compute_last_layer(frames):
        return encoder.layer_outputs(*encoder.to_windows(frames))[-1].values

    frozen_function = convert_variables_to_constants_v2(compute_last_layer.get_concrete_function())
    model_content = tf.lite.TFLiteConverter.from_concrete_functions([frozen_function]).convert()
    interpreter = litert.Interpreter(model_content=model_content)
    for frame_count in (31, 1200):
        frames = WHISPER_WINDOWS.reshape(-1, 128)[:frame_count]
        interpreter.resize_tensor_input(0, frames.shape)
        interpreter.allocate_tensors()
        interpreter.set_tensor(0, frames)
        interpreter.invoke()
        actual = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
        np.testing.assert_allclose(actual, compute_last_layer(frames), atol=1e-4)
