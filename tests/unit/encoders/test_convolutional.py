"""Loading pretrained VGGish and YAMNet weights from local files and from a local HTTP server."""

import functools
import hashlib
import http.server
import json
import os
import shutil
import socket
import sys
import tarfile
import threading
import warnings

import numpy as np
import pytest
import tensorflow as tf
from scipy import signal
from scipy.io import wavfile

from asthma_tf import console
from asthma_tf.config.defaults import resolve_settings
from asthma_tf.config.registry import ENCODERS
from asthma_tf.encoders import convolutional, download
from asthma_tf.encoders.saved_model import SavedModelEncoder
from asthma_tf.encoders.vggish import VGGish
from asthma_tf.encoders.whisper import Whisper
from asthma_tf.encoders.yamnet import YAMNet
from asthma_tf.errors import WeightsError

WIDTH = 0.0625
VGGISH_LAYERS = [
    *("conv1", "conv2", "conv3/conv3_1", "conv3/conv3_2", "conv4/conv4_1", "conv4/conv4_2"),
    *("fc1/fc1_1", "fc1/fc1_2", "fc2"),
]
YAMNET_EMBEDDING_TENSOR_INDEX = 115


@pytest.fixture(scope="module")
def vggish_arrays():
    rng, weights = np.random.default_rng(0), VGGish(WIDTH).stored_weights().values()
    return [rng.normal(0, 0.1, weight.shape).astype(np.float32) for weight in weights]


@pytest.fixture(scope="module")
def release_directory(vggish_arrays, tmp_path_factory):
    """A directory with `vggish_arrays` in each of the published formats."""
    directory = tmp_path_factory.mktemp("release")
    module = tf.Module()
    module._variables = [tf.Variable(array) for array in vggish_arrays]
    tf.saved_model.save(module, str(directory / "hub"))
    (directory / "google/vggish").mkdir(parents=True)
    with tarfile.open(directory / "google/vggish/1", "w:gz") as archive:
        archive.add(directory / "hub", ".")
    shutil.copy(directory / "google/vggish/1", directory / "vggish.tar.gz")
    keys = [f"vggish/{layer}/{suffix}" for layer in VGGISH_LAYERS for suffix in ("weights", "biases")]
    tf.raw_ops.Save(filename=str(directory / "vggish_model.ckpt"), tensor_names=keys, data=vggish_arrays)
    return directory


class RequestHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def copyfile(self, source, destination):
        destination.write(source.read(100 if self.path.endswith("?truncate") else -1))


@pytest.fixture
def server(release_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("TFHUB_CACHE_DIR", str(tmp_path / "hub_cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(RequestHandler, directory=release_directory)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as http_server:
        threading.Thread(target=http_server.serve_forever, args=[0.01], daemon=True).start()
        http_server.url = f"http://127.0.0.1:{http_server.server_port}/"
        yield http_server
        http_server.shutdown()


def load_vggish(location, cache_dir):
    return VGGish.create(str(location), WIDTH, cache_dir)


def compute_embedding(encoder, waveform):
    return encoder.layer_outputs(*encoder.to_windows(encoder.frames(waveform)))[-1].values.numpy()[0, 0]


def assert_weights_equal(encoder, arrays):
    for weight, array in zip(encoder.stored_weights().values(), arrays, strict=True):
        np.testing.assert_array_equal(weight.numpy(), array)


@pytest.mark.parametrize("name", ["hub", "vggish.tar.gz", "vggish_model.ckpt"])
def test_local_format_loads(release_directory, vggish_arrays, tmp_path, name):
    assert_weights_equal(load_vggish(release_directory / name, tmp_path), vggish_arrays)


@pytest.mark.parametrize("name", ["google/vggish/1", "vggish.tar.gz", "vggish_model.ckpt"])
def test_download_is_cached(vggish_arrays, server, tmp_path, name):
    assert_weights_equal(load_vggish(server.url + name, tmp_path), vggish_arrays)
    server.shutdown()
    server.server_close()
    assert_weights_equal(load_vggish(server.url + name, tmp_path), vggish_arrays)


@pytest.mark.parametrize("name", ["google/vggish/1", "vggish_model.ckpt"])
def test_unresponsive_server_times_out(server, tmp_path, monkeypatch, name):
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(WeightsError, match="timed out"):
        load_vggish(f"http://127.0.0.1:{listener.getsockname()[1]}/{name}", tmp_path)


def test_missing_or_invalid_weights_raise_with_remedy(server, release_directory, tmp_path):
    html_path = tmp_path / "page.ckpt"
    html_path.write_text("<html>Sign in</html>")
    missing_urls = [server.url + "missing.ckpt", server.url + "missing/1"]
    for location in [*missing_urls, tmp_path / "missing", html_path, tmp_path]:
        with pytest.raises(WeightsError, match="vggish_checkpoint/.*--weights=random"):
            load_vggish(location, tmp_path / "cache")
    with pytest.raises(WeightsError, match="shapes"):
        VGGish.create(str(release_directory / "hub"), 0.125, tmp_path)
    with pytest.raises(WeightsError, match="not a TFLite model"):
        YAMNet.create(str(html_path), WIDTH, tmp_path)


def test_official_download_must_match_golden_embedding(server, tmp_path, monkeypatch):
    url = server.url + "vggish_model.ckpt"
    tone = tf.sin(2 * np.pi * tf.range(15_600.0) / 16)
    embedding = compute_embedding(load_vggish(url, tmp_path), tone)
    monkeypatch.setattr(convolutional, "VGGISH_CHECKPOINT_URL", url)
    with pytest.raises(WeightsError, match="1 kHz tone"):
        load_vggish(url, tmp_path)
    (tmp_path / "golden.json").write_text(json.dumps({"embedding_pre_relu": embedding.tolist()}))
    monkeypatch.setattr(convolutional, "GOLDEN_EMBEDDING_FILE", tmp_path / "golden.json")
    load_vggish(url, tmp_path)


def test_mirror_is_used_as_fallback_if_digest_matches(release_directory, server, tmp_path, monkeypatch):
    primary_url, mirror_url = server.url + "missing.ckpt", server.url + "vggish_model.ckpt"
    monkeypatch.setitem(convolutional.MIRROR_URLS, primary_url, mirror_url)
    monkeypatch.setitem(convolutional.KNOWN_SHA256, mirror_url, "0" * 64)
    with pytest.raises(WeightsError, match="SHA256"):
        load_vggish(primary_url, tmp_path)
    digest = hashlib.sha256((release_directory / "vggish_model.ckpt").read_bytes()).hexdigest()
    monkeypatch.setitem(convolutional.KNOWN_SHA256, mirror_url, digest)
    origin = load_vggish(primary_url, tmp_path).origin
    assert origin.source == mirror_url
    assert origin.sha256 == digest
    assert "Apache License" in origin.notice
    assert load_vggish(mirror_url + "?token=secret", tmp_path).origin.source == mirror_url


def test_default_weights_are_local_file_or_else_official_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert resolve_settings({"data": "x"}).weights == "https://tfhub.dev/google/vggish/1"
    local_path = tmp_path / "vggish_checkpoint/vggish_model.ckpt"
    local_path.parent.mkdir()
    local_path.touch()
    assert resolve_settings({"data": "x"}).weights == str(local_path)


def test_download_shows_progress_only_after_delay(server, tmp_path, monkeypatch, capfd):
    import pooch

    log_records = []
    monkeypatch.setattr(pooch.get_logger().handlers[0], "emit", log_records.append)
    download.download_url(server.url + "vggish_model.ckpt", tmp_path / "fast")
    stdout, stderr = capfd.readouterr()
    assert stdout == ""
    assert stderr == ""
    assert log_records == []

    monkeypatch.setattr(console, "_NON_TTY_DELAY_SECONDS", 1e-9)
    size = download.download_url(server.url + "vggish_model.ckpt", tmp_path / "slow").stat().st_size
    stdout, stderr = capfd.readouterr()
    assert stdout == ""
    assert "Downloading" in stderr
    assert f"/{size / 1e6:.2f}M" in stderr


def test_tf_hub_shows_progress_in_terminal(server, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    download.download_tf_hub_model(server.url + "google/vggish/1", tmp_path)
    stdout, stderr = capsys.readouterr()
    assert stdout == ""
    assert "Downloading" in stderr


def test_truncated_download_is_not_cached(server, tmp_path):
    with pytest.raises(WeightsError, match="IncompleteRead"):
        load_vggish(server.url + "vggish_model.ckpt?truncate", tmp_path)
    assert not list((tmp_path / "weights").iterdir())


def test_cache_of_first_release_loads_without_importing_pooch(
    release_directory, vggish_arrays, server, tmp_path, monkeypatch
):
    url = server.url + "missing.ckpt"
    (tmp_path / "weights").mkdir()
    cached_path = tmp_path / "weights" / hashlib.sha256(url.encode()).hexdigest()[:16]
    shutil.copy(release_directory / "vggish_model.ckpt", cached_path)
    monkeypatch.setitem(sys.modules, "pooch", None)
    assert_weights_equal(load_vggish(url, tmp_path), vggish_arrays)


def test_digest_mismatch_rejects_download_and_replaces_cached_file(
    release_directory, vggish_arrays, server, tmp_path, monkeypatch
):
    url, content = server.url + "vggish_model.ckpt", (release_directory / "vggish_model.ckpt").read_bytes()
    monkeypatch.setitem(convolutional.KNOWN_SHA256, url, "0" * 64)
    with pytest.raises(WeightsError, match="SHA256"):
        load_vggish(url, tmp_path)
    monkeypatch.setitem(convolutional.KNOWN_SHA256, url, hashlib.sha256(content).hexdigest())
    load_vggish(url, tmp_path)
    [cached_path] = (tmp_path / "weights").iterdir()
    cached_path.write_bytes(bytes(len(content)))
    assert_weights_equal(load_vggish(url, tmp_path), vggish_arrays)


@pytest.mark.parametrize("encoder_class", [YAMNet, Whisper, SavedModelEncoder])
@pytest.mark.parametrize("name", ["hub", "vggish.tar.gz", "vggish_model.ckpt"])
def test_non_vggish_encoders_reject_vggish_weights(release_directory, tmp_path, encoder_class, name):
    with pytest.raises(WeightsError, match=name):
        encoder_class.create(str(release_directory / name), WIDTH, tmp_path)


def test_kaggle_archive_is_used_only_for_yamnet(real_data, release_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tflite_path, local_directory = real_data / "yamnet/yamnet.tflite", tmp_path / "vggish_checkpoint"
    local_directory.mkdir()
    kaggle_path = local_directory / "yamnet-tflite-classification-tflite-v1.tar.gz"
    with tarfile.open(kaggle_path, "w:gz", compresslevel=1, dereference=True) as archive:
        archive.addfile(tarfile.TarInfo("._1.tflite"))
        archive.add(tflite_path, "1.tflite")
    assert resolve_settings({"data": "x"}).weights == ENCODERS["vggish"].weights
    vggish_path = shutil.copy(release_directory / "vggish.tar.gz", local_directory)
    assert resolve_settings({"data": "x"}).weights == str(vggish_path)
    assert resolve_settings({"data": "x", "encoder": "yamnet"}).weights == str(kaggle_path)

    expected = YAMNet.create(str(tflite_path), 1.0, tmp_path).stored_weights().values()
    assert_weights_equal(YAMNet.create(str(kaggle_path), 1.0, tmp_path), expected)
    for path in (kaggle_path, tflite_path):
        with pytest.raises(WeightsError, match="Could not load vggish's"):
            load_vggish(path, tmp_path)


def test_yamnet_from_url_matches_tflite_interpreter(
    real_data, speech_files, release_directory, server, tmp_path, monkeypatch
):
    tflite_path = shutil.copy(real_data / "yamnet/yamnet.tflite", release_directory)
    url, digest = server.url + "yamnet.tflite", convolutional.KNOWN_SHA256[ENCODERS["yamnet"].weights]
    monkeypatch.setitem(convolutional.KNOWN_SHA256, url, digest)
    encoder = YAMNet.create(url, 1.0, tmp_path)

    with warnings.catch_warnings(action="ignore"):
        interpreter = tf.lite.Interpreter(str(tflite_path), experimental_preserve_all_tensors=True)
    interpreter.allocate_tensors()
    quantisation = {tensor["index"]: tensor["quantization"] for tensor in interpreter.get_tensor_details()}
    _, zero_point = quantisation[YAMNET_EMBEDDING_TENSOR_INDEX]
    assert speech_files
    for path in speech_files:
        rate, samples = wavfile.read(path)
        waveform = signal.resample_poly(samples / 32_768, 16_000, rate)[16_000:31_600].astype(np.float32)
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], waveform)
        interpreter.invoke()
        expected = interpreter.get_tensor(YAMNET_EMBEDDING_TENSOR_INDEX).ravel().astype(float) - zero_point
        actual = compute_embedding(encoder, waveform)
        assert actual @ expected / np.linalg.norm(actual) / np.linalg.norm(expected) > 0.99
