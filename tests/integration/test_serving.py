"""A SavedModel's signatures match training and `predict`, and it is published only after verification."""

import base64
import json
import re
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from scipy import signal, special
from support import ROOT, encode_audio, generate_waveform, read_metrics, read_table
from support.native_audio import load_native_samples
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow.python.eager import context
from tensorflow_serving.apis import predict_pb2, prediction_log_pb2

import asthma_tf
from asthma_tf.audio import resampling, validation
from asthma_tf.config.defaults import resolve_settings
from asthma_tf.encoders.kernels import ScoringKernels
from asthma_tf.errors import RunError
from asthma_tf.model.inference_graph import InferenceGraph
from asthma_tf.model.network import build_network
from asthma_tf.runs import export, loading
from asthma_tf.serving import saved_model, signatures


def load_module(export_directory):
    """Loads an export that scores unfamiliar audio, as `allow_unfamiliar` does."""
    module = tf.saved_model.load(str(export_directory))
    saved_model.disable_novelty_check(module)
    return module


@pytest.fixture(scope="module")
def module(paper_run):
    return load_module(paper_run / "export/1")


def build_request(*items, prefix=""):
    """Batches (samples, rate) pairs. Pads with the tensor's first element, as TF Serving does."""
    max_length = max(len(samples) for samples, _ in items)
    pad_value = items[0][0][0] if len(items[0][0]) else 0
    rows = [
        np.pad(np.float32(samples), (0, max_length - len(samples)), constant_values=pad_value)
        for samples, _ in items
    ]
    lengths, rates = np.int32([len(samples) for samples, _ in items]), np.int32([rate for _, rate in items])
    return {f"{prefix}waveform": np.stack(rows), f"{prefix}length": lengths, f"{prefix}sample_rate": rates}


def call_signature(module, request, signature="serving_default"):
    tensors = module.signatures[signature](**{name: tf.constant(value) for name, value in request.items()})
    outputs = {name: tensor.numpy() for name, tensor in tensors.items()}
    return outputs | {"status": [status.decode() for status in outputs["status"]]}


def test_training_predict_and_both_signatures_agree(paper_run, predictor, module):
    rows = read_table(paper_run / "predictions.csv")
    scores = list(predictor.score_files(rows["path"]))
    results = [
        {name: [getattr(score, name) for score in scores] for name in ("probability", "prediction")},
        call_signature(module, build_request(*map(load_native_samples, rows["path"]))),
        call_signature(module, {"wav": [Path(path).read_bytes() for path in rows["path"]]}, "wav"),
    ]
    assert rows["probability"].std() > 0.01
    for result in results:
        np.testing.assert_allclose(result["probability"], rows["probability"], atol=1e-4)
        np.testing.assert_array_equal(result["prediction"], rows["prediction"])
    np.testing.assert_allclose(results[1]["embedding"], [score.embedding for score in scores], atol=1e-3)
    samples, rate = load_native_samples(rows["path"][0])
    for score in [
        predictor.score_file(rows["path"][0]),
        predictor.score_array(samples, rate),
        predictor.score_array(np.int16(np.stack([samples, samples], 1) * 32768), rate),
    ]:
        assert score.probability == pytest.approx(rows["probability"][0], abs=1e-4)


@pytest.mark.parametrize("rate", [8000, 11_025, 22_050, 32_000, 44_100, 48_000])
def test_signatures_match_predict_on_real_speech(predictor, module, speech_files, tmp_path, rate):
    samples, original_rate = load_native_samples(speech_files[0])
    resampled = signal.resample_poly(samples, rate, original_rate).astype(np.float32)
    path = encode_audio(tmp_path / "a.wav", resampled, rate)
    expected = predictor.score_file(path)
    for result in [
        call_signature(module, build_request(load_native_samples(path))),
        call_signature(module, {"wav": [path.read_bytes()]}, "wav"),
    ]:
        assert result["probability"][0] == pytest.approx(expected.probability, abs=1e-4)
        np.testing.assert_allclose(result["embedding"][0], expected.embedding, atol=1e-3)


def test_invalid_items_get_status_and_do_not_affect_batch(predictor, module):
    cases = [
        ("non_finite", np.insert(generate_waveform(), 0, np.nan), 16_000),
        ("non_finite", np.append(generate_waveform(), np.inf), 44_100),
        ("silent", np.zeros(16_000), 16_000),
        ("too_short", generate_waveform(0.2), 16_000),
        ("empty", np.zeros(0), 16_000),
        ("out_of_range", generate_waveform() * 32768, 16_000),
        *(("bad_rate", generate_waveform(), rate) for rate in (0, -8000, 16, 2**31 - 1)),
    ]
    expected_statuses = [status for status, _, _ in cases]
    invalid_items = [(samples, rate) for _, samples, rate in cases]
    assert [predictor.score_array(*item).status for item in invalid_items] == expected_statuses

    valid_item = (generate_waveform(0.5), 16_000)
    request = build_request(*invalid_items, valid_item, *[(generate_waveform(), 16_000)] * 2)
    request["length"][-2:] = [-1, 10**9]
    result = call_signature(module, request)
    assert result["status"] == [*expected_statuses, "ok", "bad_length", "bad_length"]
    expected_probability = predictor.score_array(*valid_item).probability
    assert result["probability"][-3] == pytest.approx(expected_probability, abs=1e-4)
    for name in ("probability", "prediction"):
        assert set(np.delete(result[name], -3)) == {-1}
    assert np.isfinite(result["embedding"]).all()

    result = call_signature(module, build_request(*invalid_items))
    assert result["status"] == expected_statuses
    assert set(result["probability"]) == {-1}
    request = build_request((np.resize(generate_waveform(), 4000 * validation.MAX_SECONDS + 1), 4000))
    assert call_signature(module, request)["status"] == ["too_long"]
    assert call_signature(module, {"wav": tf.constant([], tf.string)}, "wav")["embedding"].shape == (0, 128)


def test_wav_signature_reads_header_variants_and_rejects_other_bytes(module, tmp_path):
    content = encode_audio(tmp_path / "a", generate_waveform()).read_bytes()
    size_offset = content.index(b"data") + 4
    header, data = content[:size_offset], content[size_offset + 4 :]
    readable = [
        content,
        encode_audio(tmp_path / "a", generate_waveform(), channels=6).read_bytes(),
        *(header + struct.pack("<I", size) + data for size in (0, 0xFFFFFFFF)),
        content[:12] + b"junk\x03\0\0\0abc\0" + content[12:] + b"LIST\x04\0\0\0\x7f\x7f\x7f\x7f",
    ]
    unreadable = [
        b"hello",
        b"RIFF",
        content[:30],
        content[:12] + bytes(5000),
        np.random.default_rng(0).bytes(999),
        encode_audio(tmp_path / "a", generate_waveform(), codec="pcm_s24le").read_bytes(),
        content[:22] + b"\0\0" + content[24:],
    ]
    empty = [b"", content[: size_offset + 4]]
    result = call_signature(module, {"wav": readable + unreadable + empty}, "wav")
    assert result["status"] == ["ok"] * len(readable) + ["unreadable"] * len(unreadable) + ["empty"] * 2
    assert np.ptp(result["embedding"][: len(readable)], axis=0).max() < 1e-4


def test_multimodal_submission_is_scored_on_usable_modalities(multimodal_run):
    module = load_module(multimodal_run / "export/1")
    speech, breath, silence = generate_waveform(), generate_waveform(2, seed=1), np.zeros(9000)
    speech_item, missing_item = (speech, 16_000), (np.zeros(0), 0)
    request = (
        build_request(speech_item, speech_item, missing_item, speech_item, prefix="speech_")
        | build_request((breath, 16_000), missing_item, missing_item, (silence, 16_000), prefix="breath_")
        | build_request(*[missing_item] * 4, prefix="cough_")
    )
    result = call_signature(module, request)
    predictor = asthma_tf.load_model(multimodal_run, allow_unfamiliar=True)
    submissions = [
        {"speech": speech, "breath": breath},
        {"speech": speech},
        {},
        {"Speech": speech, "breath": silence},
    ]
    scores = [predictor.score_array(submission, 16_000) for submission in submissions]
    assert result["status"] == ["ok", "ok", "empty", "ok"]
    assert [score.status for score in scores] == result["status"]
    assert result["breath_status"].tolist() == [b"ok", b"missing", b"missing", b"silent"]
    assert scores[3].left_out == {"breath": "silent"}
    assert scores[3].probability == scores[1].probability
    assert predictor.score_array({"breath": silence}, 16_000).status == "silent"
    expected_probabilities = [score.probability or -1 for score in scores]
    np.testing.assert_allclose(result["probability"], expected_probabilities, atol=1e-4)
    content = tf.audio.encode_wav(speech[:, None], 16_000).numpy()
    result = call_signature(module, {"speech_wav": [content], "breath_wav": [b""], "cough_wav": [b""]}, "wav")
    assert result["probability"][0] == pytest.approx(scores[1].probability, abs=1e-4)


def parse_rest_body(text):
    """Converts a REST body in the row format to a PredictRequest, as TF Serving does."""

    def decode_value(value):
        if isinstance(value, dict):
            return base64.b64decode(value["b64"])
        return np.float32(value) if isinstance(value, list) else value

    body = json.loads(text)
    columns = {name: [decode_value(row[name]) for row in body["instances"]] for name in body["instances"][0]}
    inputs = {name: tf.make_tensor_proto(tf.constant(values)) for name, values in columns.items()}
    request = predict_pb2.PredictRequest(inputs=inputs)
    request.model_spec.signature_name = body.get("signature_name", "")
    return request


def test_documented_requests_run_in_serving_runtime(paper_run, predictor, manifest, tmp_path):
    speech, _ = load_native_samples(manifest.with_name("synthetic000_1_speech.wav"))
    path = encode_audio(tmp_path / "recording.wav", signal.resample_poly(speech, 441, 160), 44_100)
    page = (ROOT / "docs/serving.md").read_text()
    body_command = re.search(r"^(printf .*?)\s*\|\s*curl", page, re.M | re.S)[1]
    request_code = re.search(r"```python\n(import grpc.*?)\nchannel =", page, re.S)[1]
    namespace = {}
    exec(request_code.replace("recording.wav", str(path)), namespace)
    requests = [
        parse_rest_body(subprocess.check_output(["sh", "-c", body_command], cwd=tmp_path)),
        namespace["request"],
        parse_rest_body(re.search(r'```json\n(\{"instances".*?)```', page, re.S)[1]),
    ]
    with tf.io.TFRecordWriter(str(tmp_path / "requests")) as writer:
        for request in requests:
            log = prediction_log_pb2.PredictionLog(predict_log={"request": request})
            writer.write(log.SerializeToString())
    command = [sys.executable, "-I", ROOT / "tests/support/serving_runtime.py"]
    subprocess.run([*command, paper_run / "export/1", "requests", "responses"], cwd=tmp_path, check=True)

    records = tf.data.TFRecordDataset(str(tmp_path / "responses"))
    responses = [predict_pb2.PredictResponse.FromString(record.numpy()) for record in records]
    statuses = [list(response.outputs["status"].string_val) for response in responses]
    for warmup_statuses in statuses[:2]:
        assert len(warmup_statuses) == 2
        assert set(warmup_statuses) <= {b"ok", b"unfamiliar"}
    assert statuses[2:] == [[b"ok"], [b"ok"], [b"too_short"]]
    for response in responses[2:4]:
        actual = tf.make_ndarray(response.outputs["probability"])
        np.testing.assert_allclose(actual, [predictor.score_file(path).probability], atol=1e-4)


def test_export_has_only_standard_ops_and_no_half_precision(paper_run):
    model = saved_model_pb2.SavedModel.FromString((paper_run / "export/1/saved_model.pb").read_bytes())
    functions = model.meta_graphs[0].graph_def.library.function
    nodes = [node for function in functions for node in function.node_def]
    assert not [node.op for node in nodes if re.search("PyFunc|Xla|>|Mkl", node.op)]
    dtypes = {tf.as_dtype(value.type) for node in nodes for value in node.attr.values() if value.type}
    assert not {tf.bfloat16, tf.float16} & dtypes


def test_export_stores_each_weight_once(paper_run):
    variables = tf.train.list_variables(str(paper_run / "export/1/variables/variables"))
    parameter_count = sum(np.prod(shape) for name, shape in variables if "VARIABLE" in name)
    with np.load(paper_run / "model/weights.npz") as weights:
        assert parameter_count == sum(weights[name].size for name in weights if name != "note")


def test_export_has_no_local_path_or_participant_id(paper_run, manifest):
    for path in filter(Path.is_file, (paper_run / "export/1").rglob("*")):
        for private_text in (paper_run.parent, manifest.parent, ROOT, "synthetic0"):
            assert str(private_text).encode() not in path.read_bytes(), (path, private_text)


def test_model_card_states_threshold(paper_run):
    card = (paper_run / "export/1/MODEL_CARD.md").read_text()
    assert f"{read_metrics(paper_run)['threshold']:.4f}" in card


def test_new_version_applies_new_prevalence(paper_run, predictor, tmp_path):
    (tmp_path / "9").mkdir()
    assert export.export_run(paper_run, tmp_path, prevalence=0.02) == tmp_path / "10"
    item = (generate_waveform(), 16_000)
    original = predictor.score_array(*item)
    shift = special.logit(0.02) - special.logit(predictor.metadata.calibration.prevalence)
    expected = special.expit(special.logit(original.probability) + shift)
    result = call_signature(load_module(tmp_path / "10"), build_request(item))
    assert result["probability"][0] == pytest.approx(expected, rel=1e-3)
    assert result["prediction"][0] == original.prediction
    shifted_predictor = asthma_tf.load_model(paper_run, prevalence=0.02, allow_unfamiliar=True)
    assert shifted_predictor.score_array(*item).probability == pytest.approx(expected)


def test_export_that_differs_from_network_is_not_published(paper_run, tmp_path, monkeypatch):
    write_warmup_requests = saved_model._write_warmup_requests

    def assert_unpublished_and_write(*arguments):
        assert not list(tmp_path.glob("[0-9]*"))
        write_warmup_requests(*arguments)

    monkeypatch.setattr(saved_model, "_write_warmup_requests", assert_unpublished_and_write)
    monkeypatch.setattr(resampling, "resample_waveform", lambda samples, rate: samples)
    with pytest.raises(RunError, match="differs from the model"):
        export.export_run(paper_run, tmp_path)
    assert not list(tmp_path.iterdir())


def test_full_size_graph_has_no_temporary_variables(paper_run, tmp_path):
    """Above about 200 MB, Grappler adds one for a sum of three terms. In a loop, it fails at random."""
    metadata = loading.read_model_metadata(paper_run / "model/model.json")
    network = build_network(resolve_settings({"width": 1, "head": "probe"}), 1)
    graph = InferenceGraph(network, ScoringKernels())
    module = signatures.ServingModule(graph, network.encoders[0], metadata)
    requests = {
        module.wav: {"wav": [encode_audio(tmp_path / "a.wav", generate_waveform()).read_bytes()]},
        module.serving_default: build_request((generate_waveform(), 16_000)),
    }
    for signature, request in requests.items():
        context.enable_run_metadata()
        signature({name: tf.constant(value) for name, value in request.items()})
        functions = context.export_run_metadata().function_graphs
        context.disable_run_metadata()
        ops = {node.op for function in functions for node in function.post_optimization_graph.node}
        assert "RFFT" in ops
        assert "TemporaryVariable" not in ops


def test_predict_uses_exported_front_end(paper_run, predictor, tmp_path, monkeypatch):
    path = encode_audio(tmp_path / "a.wav", generate_waveform(1, 37_800), 37_800)
    expected = predictor.score_file(path).probability
    for function_name in [
        "audio.resampling.design_filter",
        "audio.resampling.apply_filter",
        "encoders.base.compute_log_mel",
        "model.pooling.compute_sums",
    ]:
        monkeypatch.setattr(f"asthma_tf.{function_name}", lambda *_: pytest.fail("the installed code ran"))
    assert asthma_tf.load_model(paper_run, allow_unfamiliar=True).score_file(path).probability == expected


def test_batching_config_accepts_large_requests_and_isolates_clients(paper_run):
    text = (paper_run / "export/1" / saved_model.BATCHING_FILE).read_text()
    parameters = {name: int(value) for name, value in re.findall(r"^(\w+) { value: (\d+) }$", text, re.M)}
    assert "enable_large_batch_splitting { value: true }" in text
    assert parameters["max_execution_batch_size"] == 1
    assert parameters["max_enqueued_batches"] >= parameters["max_batch_size"] > 8
    assert saved_model.BATCHING_FILE.as_posix() in (ROOT / "docs/serving.md").read_text()
