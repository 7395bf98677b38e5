"""Writes the next numbered SavedModel version, after reloading and verifying it."""

import logging
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow_serving.apis import prediction_log_pb2

from asthma_tf import runtime, storage
from asthma_tf.audio import resampling
from asthma_tf.errors import RunError
from asthma_tf.model import pooling
from asthma_tf.model.inference_graph import InferenceGraph
from asthma_tf.model.network import NOVELTY_WEIGHT_PREFIX, Network
from asthma_tf.serving import model_card, signatures
from asthma_tf.serving.metadata import METADATA_FILE, ModelMetadata, get_input_prefixes, list_versions
from asthma_tf.tasks.base import ReferenceOutput

logger = logging.getLogger(__name__)

_TOLERANCE = 1e-4
_TEST_RATES_HZ = (16_000, 44_100)
_XLA_NOTICE = "This model holds XLA ops. Start TF Serving with --xla_cpu_compilation_enabled=true."
BATCHING_FILE = Path("assets.extra", "batching.config")
_BATCHING_CONFIG = """\
# A request may hold up to 1,024 items. Each is run by itself: if two clients' items shared a batch,
# one empty waveform would fail both requests.
max_batch_size { value: 1024 }
enable_large_batch_splitting { value: true }
max_execution_batch_size { value: 1 }
batch_timeout_micros { value: 0 }
num_batch_threads { value: 2 }
max_enqueued_batches { value: 4096 }
pad_variable_length_inputs: true
"""


def export_saved_model(
    network: Network, graph: InferenceGraph, metadata: ModelMetadata, export_dir: Path
) -> Path:
    """Returns the new version directory. Its rename is atomic, so a server never polls a partial one."""
    with storage.create_staging_directory(export_dir) as staging:
        module = signatures.ServingModule(graph, network.encoders[0], metadata)
        functions = {"serving_default": module.serving_default, "wav": module.wav}
        options = tf.saved_model.SaveOptions(namespace_whitelist=[], experimental_custom_gradients=False)
        tf.saved_model.save(module, str(staging), functions, options)
        if _has_xla_ops(staging):
            logger.info(_XLA_NOTICE)
            storage.write_text(staging / "assets.extra" / "XLA.txt", _XLA_NOTICE + "\n")
        metadata.write(staging / METADATA_FILE)
        for name, text in model_card.render_text_files(metadata).items():
            storage.write_text(staging / name, text)
        storage.write_text(staging / BATCHING_FILE, _BATCHING_CONFIG)
        signals = _generate_test_signals()
        requests = _build_requests(signals, metadata.modalities)
        _write_warmup_requests(requests, staging / "assets.extra" / "tf_serving_warmup_requests")
        _verify_export(staging, requests, *_compute_expected_outputs(network, signals, metadata))
        while True:
            version = export_dir / str(max(list_versions(export_dir), default=0) + 1)
            try:
                return staging.rename(version)
            except OSError:
                if not version.exists():  # otherwise a concurrent export created this version
                    raise


def disable_novelty_check(reloaded: signatures.ServingModule) -> None:
    """Makes a loaded export score unfamiliar audio, such as test chirps. Its files are not modified."""
    for name, variable in reloaded.graph.weights.items():
        if name.startswith(NOVELTY_WEIGHT_PREFIX) and name.endswith("limit"):
            variable.assign(np.inf)


def _has_xla_ops(directory: Path) -> bool:
    saved_model = saved_model_pb2.SavedModel.FromString((directory / "saved_model.pb").read_bytes())
    functions = saved_model.meta_graphs[0].graph_def.library.function
    nodes = (node for function in functions for node in function.node_def)
    return any(node.op.startswith("Xla") or node.attr["_XlaMustCompile"].b for node in nodes)


def _generate_test_signals() -> list[tuple[np.ndarray, int]]:
    """Returns chirps in noise and their rates, quantised to 16 bits so that WAV stores them exactly."""
    rng = np.random.default_rng(0)
    signals = []
    for rate_hz in _TEST_RATES_HZ:
        time = np.arange(int(1.3 * rate_hz)) / rate_hz
        chirp = 0.1 * np.sin(2 * np.pi * 900 * time**2) + rng.normal(0, 0.01, len(time))
        signals.append(((np.round(chirp * 32768) / 32768).astype(np.float32), rate_hz))
    return signals


def _build_requests(signals: list[tuple[np.ndarray, int]], modalities: list[str]) -> dict[str, dict]:
    """Returns the inputs of each signature, with `signals` as one batch for every modality."""
    lengths = [len(samples) for samples, _ in signals]
    padded = tf.stack([np.pad(samples, (0, max(lengths) - len(samples))) for samples, _ in signals])
    rates_hz = tf.constant([rate_hz for _, rate_hz in signals])
    wav_files = tf.stack([tf.audio.encode_wav(samples[:, None], rate_hz) for samples, rate_hz in signals])
    inputs = {
        "serving_default": {"waveform": padded, "length": tf.constant(lengths), "sample_rate": rates_hz},
        "wav": {"wav": wav_files},
    }
    prefixes = get_input_prefixes(modalities)
    return {
        signature: {prefix + name: tensor for prefix in prefixes for name, tensor in tensors.items()}
        for signature, tensors in inputs.items()
    }


def _write_warmup_requests(requests: dict[str, dict], path: Path) -> None:
    with tf.io.TFRecordWriter(str(path)) as writer:
        for signature, inputs in requests.items():
            log = prediction_log_pb2.PredictionLog()
            log.predict_log.request.model_spec.signature_name = signature
            for name, tensor in inputs.items():
                log.predict_log.request.inputs[name].CopyFrom(tf.make_tensor_proto(tensor))
            writer.write(log.SerializeToString())


def _compute_expected_outputs(
    network: Network, signals: list[tuple[np.ndarray, int]], metadata: ModelMetadata
) -> tuple[ReferenceOutput, np.ndarray]:
    """Returns the network's scores and embeddings, computed eagerly and without the export's graphs."""
    waveforms = [resampling.resample_waveform(*map(tf.constant, signal)) for signal in signals]
    windows, real_frames = zip(*map(network.compute_windows, waveforms), strict=True)
    window_counts = tf.constant(list(map(len, windows)))
    packed = pooling.pack_windows(tf.concat(windows, 0), tf.concat(real_frames, 0), window_counts)
    embedding = network.embed([packed] * network.modality_count, tf.constant(len(signals)))
    raw = network.compute_raw_score(network.compute_hidden(embedding)).numpy()
    return metadata.calibration.compute_reference_output(raw), embedding.numpy()


def _verify_export(
    directory: Path, requests: dict[str, dict], scores: ReferenceOutput, embedding: np.ndarray
) -> None:
    reloaded = tf.saved_model.load(str(directory))
    disable_novelty_check(reloaded)
    with runtime.disable_graph_optimisation():
        responses = list(
            runtime.map_in_threads(lambda name: reloaded.signatures[name](**requests[name]), requests)
        )
    for signature, response in zip(requests, responses, strict=True):
        # The embedding is also compared, since a saturated probability would hide a difference.
        embedding_error = np.abs(response["embedding"] - embedding).max()
        embedding_error /= 10 * np.abs(embedding).max() + 1e-9
        error = np.max([scores.compute_relative_error(response), embedding_error])
        if not error <= _TOLERANCE:
            raise RunError(f"The export's {signature} differs from the model by {error:.2g}; not published.")
