"""The LiteRT model matches `predict`, and is published only if it does."""

import dataclasses
import re
import shutil
import subprocess
import sys
import tarfile
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from support import ROOT, encode_audio, generate_waveform, read_table, skip_export

import asthma_tf
from asthma_tf.audio import Clip, validation
from asthma_tf.audio.decoding import load_file
from asthma_tf.encoders.whisper import Whisper
from asthma_tf.encoders.yamnet import YAMNet
from asthma_tf.errors import RunError
from asthma_tf.model import pooling
from asthma_tf.model.network import PaperNetwork, use_random_seed
from asthma_tf.model.preprocessing import Preprocessing
from asthma_tf.runs import loading
from asthma_tf.serving import litert
from asthma_tf.serving.litert import LiteRTKernels
from asthma_tf.training import checkpoints

EMPTY_WAVEFORM = np.zeros(0, np.float32)


def load_litert_model(**interpreter_arguments):
    """Returns a function from named waveforms to scalar outputs, with the status as text."""
    runner = Interpreter(**interpreter_arguments).get_signature_runner("serving_default")

    def run_model(**inputs):
        outputs = {name: value.item() for name, value in runner(**inputs).items()}
        return outputs | {"status": validation.STATUSES[outputs["status"]]}

    return run_model


def assert_same_score(actual, expected):
    assert actual["status"] == "ok"
    assert expected.status == "ok"
    assert actual["probability"] == pytest.approx(expected.probability, abs=1e-3)
    assert actual["prediction"] == expected.prediction


def read_recordings(run, modality="speech"):
    paths = read_table(run.path / "recordings.csv").query("modality == @modality")["path"]
    return [load_file(Clip(path)).samples for path in paths[:10]]


@pytest.fixture(scope="module")
def run(probe_run, tmp_path_factory):
    return asthma_tf.load_run(shutil.copytree(probe_run, tmp_path_factory.mktemp("litert") / "run"))


@pytest.fixture(scope="module")
def model_file(run):
    return run.export(format="litert")


@pytest.fixture(scope="module")
def run_model(model_file):
    return load_litert_model(model_path=model_file)


@pytest.fixture
def moved_run(run, tmp_path):
    """A copy of the run without its recordings and exports."""
    directory = tmp_path / "moved"
    shutil.copytree(run.path, directory, ignore=shutil.ignore_patterns("litert", "export"))
    recordings = read_table(directory / "recordings.csv").assign(path=tmp_path / "missing.wav")
    recordings.to_csv(directory / "recordings.csv")
    return asthma_tf.load_run(directory)


def test_scores_match_predict_at_any_length(run, run_model):
    waveforms = read_recordings(run)
    waveforms += [np.resize(waveforms[0], length) for length in (15_599, 15_600, 15_760, 120 * 16_000)]
    for samples in waveforms:
        assert_same_score(run_model(waveform=samples), run.model.score_array(samples, 16_000))


def test_invalid_audio_gets_status_and_does_not_affect_later_calls(run, run_model):
    valid_samples = read_recordings(run)[0]
    expected = run_model(waveform=valid_samples)
    for status, samples in [
        ("empty", EMPTY_WAVEFORM),
        ("too_short", valid_samples[:1]),
        ("too_short", valid_samples[:4799]),
        ("silent", valid_samples * 0),
        ("non_finite", np.append(valid_samples, np.float32("nan"))),
        ("non_finite", np.append(valid_samples, np.float32("inf"))),
        ("out_of_range", valid_samples * 32768),
    ]:
        assert run_model(waveform=samples) == {"probability": -1, "prediction": -1, "status": status}
    assert run_model(waveform=valid_samples) == expected


def test_documented_example_runs_without_tensorflow(run, model_file, tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/phone.md").read_text(), re.DOTALL)
    shutil.copytree(model_file.parent, tmp_path / "phone")
    expected = run.model.score_file(encode_audio(tmp_path / "recording.wav", read_recordings(run)[0]))
    code = "import sys; sys.modules['tensorflow'] = None\n" + code
    process = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    probability, prediction = map(float, process.stdout.split())
    assert probability == pytest.approx(expected.probability, abs=1e-3)
    assert prediction == expected.prediction


def test_only_identical_export_may_overwrite_files(run, model_file, tmp_path, capfd):
    original_content = model_file.read_bytes()
    assert model_file == run.path / "litert" / "model.tflite"
    assert run.export(format="litert") == model_file
    assert capfd.readouterr() == ("", "")
    with pytest.raises(RunError, match="already holds a different MODEL_CARD.md"):
        run.export(format="litert", prevalence=0.05)
    assert model_file.read_bytes() == original_content

    (tmp_path / "model.tflite").write_bytes(b"another")
    with pytest.raises(RunError, match="already holds a different model.tflite"):
        run.export(format="litert", export_dir=tmp_path)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"another"]


def test_prevalence_may_differ_from_reference_export(run, tmp_path):
    model_file = run.export(format="litert", prevalence=0.05, export_dir=tmp_path)
    samples = read_recordings(run)[0]
    expected = asthma_tf.load_model(run.path, prevalence=0.05).score_array(samples, 16_000)
    assert_same_score(load_litert_model(model_path=model_file)(waveform=samples), expected)


def assert_incorrect_conversion_is_rejected(run, monkeypatch, export_directory):
    original = LiteRTKernels.compute_spectrogram
    monkeypatch.setattr(LiteRTKernels, "compute_spectrogram", lambda *arguments: 1.05 * original(*arguments))
    with pytest.raises(RunError, match="gives the probability .* not published"):
        run.export(format="litert", export_dir=export_directory)
    assert not export_directory.exists()


def test_incorrect_conversion_is_not_published(run, monkeypatch, tmp_path):
    assert_incorrect_conversion_is_rejected(run, monkeypatch, tmp_path / "litert")


def test_incorrect_conversion_is_detected_when_all_audio_is_unfamiliar(moved_run, monkeypatch, tmp_path):
    weights_file = moved_run.path / "model" / "weights.npz"
    np.savez(weights_file, **checkpoints.read_arrays(weights_file) | {"familiarity0.limit": np.float32(0)})
    verify_spy = mock.Mock(wraps=litert.verify_litert_model)
    monkeypatch.setattr(litert, "verify_litert_model", verify_spy)
    assert_incorrect_conversion_is_rejected(moved_run, monkeypatch, tmp_path / "litert")
    actual = load_litert_model(model_content=verify_spy.call_args.args[0])(waveform=generate_waveform())
    assert actual == {"probability": -1, "prediction": -1, "status": "unfamiliar"}


def test_conversion_error_names_encoder(run, monkeypatch, tmp_path):
    def apply_unsupported_op(encoder, samples, kernels):
        return tf.math.bessel_i0e(tf.reshape(samples, [-1, encoder.bands]))

    monkeypatch.setattr(YAMNet, "frames", apply_unsupported_op)
    with pytest.raises(RunError, match="The yamnet encoder of this run cannot be converted"):
        run.export(format="litert", export_dir=tmp_path / "litert")


def test_model_that_interpreter_rejects_is_not_published(run, monkeypatch, tmp_path):
    monkeypatch.setattr(litert, "convert_to_litert", lambda *_: b"not a model")
    with pytest.raises(RunError, match="LiteRT cannot run"):
        run.export(format="litert", export_dir=tmp_path / "litert")
    assert not (tmp_path / "litert").exists()


def test_modalities_share_encoder_and_may_be_missing(stored_runs, tmp_path):
    run = asthma_tf.load_run(stored_runs / "frozen")
    model_file = run.export(format="litert", export_dir=tmp_path)
    run_model = load_litert_model(model_path=model_file)
    speech, cough = read_recordings(run)[0], read_recordings(run, "cough")[0]
    actual = run_model(speech_waveform=speech, cough_waveform=cough)
    assert_same_score(actual, run.model.score_array({"speech": speech, "cough": cough}, 16_000))
    for unusable_samples in (EMPTY_WAVEFORM, np.zeros(1, np.float32), speech * np.nan):
        actual = run_model(speech_waveform=unusable_samples, cough_waveform=cough)
        assert_same_score(actual, run.model.score_array({"cough": cough}, 16_000))
    assert run_model(speech_waveform=EMPTY_WAVEFORM, cough_waveform=EMPTY_WAVEFORM)["status"] == "empty"

    card = (tmp_path / "MODEL_CARD.md").read_text()
    assert "`speech_waveform`" in card
    assert "`cough_waveform`" in card
    with np.load(run.path / "model" / "weights.npz") as weights:
        last_kernel = weights["encoder0.26.kernel"][0, 0]
    assert model_file.read_bytes().count(last_kernel.T.tobytes()) == 1


def test_version1_run_converts(tmp_path):
    with tarfile.open(ROOT / "tests/released/version1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    run = asthma_tf.load_run(tmp_path / "folds")
    run_model = load_litert_model(model_path=run.export(format="litert"))
    modalities = run.model.metadata.modalities
    submission = {modality: generate_waveform(1.5, seed=seed) for seed, modality in enumerate(modalities)}
    actual = run_model(**{f"{modality}_waveform": samples for modality, samples in submission.items()})
    assert_same_score(actual, run.model.score_array(submission, 16_000))


def test_whisper_converts_for_audio_shorter_and_longer_than_its_window(run):
    with use_random_seed(0):
        network = PaperNetwork(lambda: Whisper(80, 128, 1, 2, 16), 1, Preprocessing(normalise_level=True))
    metadata = loading.load_model_metadata(run.path)
    calibration = dataclasses.replace(metadata.calibration, scale=1.0, shift=0.0)
    run_model = load_litert_model(model_content=litert.convert_to_litert(network, metadata, calibration))
    for seconds in (0.3, 1, 10, 10.01, 23):
        windows, real_frames = network.compute_windows(tf.constant(generate_waveform(seconds)))
        packed = pooling.pack_windows(windows, real_frames, tf.constant([len(windows)]))
        features = pooling.compute_features(pooling.compute_sums(network.encoders[0], packed, 1))
        raw, _ = network.compute_scores([features])
        actual = run_model(waveform=generate_waveform(seconds))["probability"]
        assert 0.01 < actual < 0.99
        assert actual == pytest.approx(calibration.compute_probability(raw)[0], abs=1e-4)


def test_phone_model_has_calibration_of_newest_version(run, tmp_path):
    copied_run = asthma_tf.load_run(shutil.copytree(run.path, tmp_path / "run"))
    with skip_export():
        copied_run.export(prevalence=0.05, sensitivity=0.95)
    with mock.patch.object(litert, "export_litert") as export_litert:
        copied_run.export(format="litert")
    calibration = export_litert.call_args.args[1].calibration
    assert calibration == loading.load_model_metadata(copied_run.path).calibration
    assert calibration.prevalence == 0.05
