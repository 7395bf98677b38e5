"""The base class of VGGish, the ResNet and YAMNet, and the loaders of their pretrained weights."""

import dataclasses
import http.client
import json
import logging
import struct
import tarfile
import urllib.parse
import zlib
from pathlib import Path
from typing import Self

import keras
import numpy as np
import tensorflow as tf

from asthma_tf import storage
from asthma_tf.config.defaults import is_url
from asthma_tf.config.registry import ENCODERS, RANDOM_WEIGHTS
from asthma_tf.encoders import download
from asthma_tf.encoders.base import Affine, Encoder, get_named_weights
from asthma_tf.encoders.download import WeightsOrigin, get_download_directory
from asthma_tf.errors import WeightsError

logger = logging.getLogger(__name__)

GOLDEN_EMBEDDING_FILE = Path(__file__).with_name("golden_sine_1khz.json")
VGGISH_CHECKPOINT_URL = "https://storage.googleapis.com/audioset/vggish_model.ckpt"
_YAMNET_MIRROR_URL = (
    "https://storage.googleapis.com/mediapipe-assets/yamnet_audio_classifier_with_metadata.tflite"
    "?generation=1661875980774466"
)
_VGGISH_URL, _YAMNET_URL = ENCODERS["vggish"].weights, ENCODERS["yamnet"].weights
_YAMNET_SHA256 = "10c95ea3eb9a7bb4cb8bddf6feb023250381008177ac162ce169694d05c317de"
KNOWN_SHA256 = {
    _YAMNET_URL: _YAMNET_SHA256,
    _YAMNET_MIRROR_URL: _YAMNET_SHA256,
    VGGISH_CHECKPOINT_URL: "0962b1914e3e053922d957c45bc84a78c985765641dc6bceeeb3a7d8dfecfdf6",
}
# Google's mirror of each default URL, used when TF-Hub is unavailable.
MIRROR_URLS = {_VGGISH_URL: VGGISH_CHECKPOINT_URL, _YAMNET_URL: _YAMNET_MIRROR_URL}
_MANUAL_DOWNLOAD_URLS = {"vggish": VGGISH_CHECKPOINT_URL, "yamnet": _YAMNET_URL}
READ_ERRORS = (
    *(OSError, EOFError, ValueError, TypeError, IndexError, AttributeError, struct.error),
    *(tarfile.TarError, http.client.HTTPException, tf.errors.OpError, zlib.error),
)
_VGGISH_LAYERS = [
    *("conv1", "conv2", "conv3/conv3_1", "conv3/conv3_2", "conv4/conv4_1", "conv4/conv4_2"),
    *("fc1/fc1_1", "fc1/fc1_2", "fc2"),
]
_YAMNET_CONVOLUTION_COUNT = 27


class ConvolutionalEncoder(Encoder):
    pretrained_model: str  # "vggish" or "yamnet"
    first_tuned_layer: str  # fine-tuning from a probe freezes the layers before it

    def __init__(self, width: float = 1.0) -> None:
        super().__init__(width=width)
        self.width = width
        self.table = self.create_layers()

    def create_layers(self) -> dict[str, Affine]:
        """Returns the layers by name, in the order of the published checkpoint."""
        raise NotImplementedError

    @classmethod
    def create(cls, weights: str, width: float, cache_dir: Path) -> Self:
        encoder = cls(width)
        if weights != RANDOM_WEIGHTS:
            _load_pretrained_weights(encoder, weights, cache_dir)
        return encoder

    def scale_channels(self, channel_count: int) -> int:
        return max(1, round(channel_count * self.width))

    def stored_weights(self) -> dict[str, keras.Variable]:
        return get_named_weights({str(index): layer for index, layer in enumerate(self.table.values())})

    def tuned_weights(self) -> list[keras.Variable]:
        first_index = list(self.table).index(self.first_tuned_layer)
        return [weight for layer in list(self.table.values())[first_index:] for weight in layer.weights]


def _load_pretrained_weights(encoder: ConvolutionalEncoder, location: str, cache_dir: Path) -> None:
    """Assigns `stored_weights` and `origin` from a path or a URL. Raises WeightsError."""
    name, path, is_remote = encoder.pretrained_model, Path(location), is_url(location)
    if is_remote:
        location, path = _download_with_fallback(name, location, cache_dir)
    if not path.exists():
        raise _create_load_error(name, location, "no such file or directory")
    read_arrays = {"vggish": _read_vggish_arrays, "yamnet": _read_yamnet_arrays}[name]
    try:
        arrays = read_arrays(_extract_if_archive(path, cache_dir))
    except READ_ERRORS as error:
        source = f"{location} (cached as {path}; delete that to retry)" if is_remote else location
        raise _create_load_error(name, source, download.summarise_error(error)) from error

    weights = list(encoder.stored_weights().values())
    if [array.shape for array in arrays] != [tuple(weight.shape) for weight in weights]:
        raise _create_load_error(name, location, f"the array shapes do not match {name}'s layers")
    for weight, array in zip(weights, arrays, strict=True):
        weight.assign(array)
    if location in (_VGGISH_URL, VGGISH_CHECKPOINT_URL):
        _check_golden_embedding(encoder, path)
    files = [file for file in path.rglob("[!.]*") if file.is_file()] if path.is_dir() else [path]
    origin = WeightsOrigin.from_files(files)
    notice = download.format_licence_notice(f"{type(encoder).__name__}: Copyright Google LLC.", "Apache-2.0")
    source = _redact_url(location) if is_remote else origin.source
    encoder.origin = dataclasses.replace(origin, source=source, notice=notice)


def _redact_url(url: str) -> str:
    """Removes the credentials and the query, which is secret in a signed URL, since an export is public."""
    parts = urllib.parse.urlsplit(url)
    return url if url in KNOWN_SHA256 else f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _download_with_fallback(name: str, url: str, cache_dir: Path) -> tuple[str, Path]:
    """Returns the URL used and the local path. A cached mirror is preferred, to avoid a timeout on `url`."""
    mirror_url, directory = MIRROR_URLS.get(url), get_download_directory(cache_dir)
    if mirror_url and download.get_cached_path(mirror_url, directory).exists():
        return mirror_url, _download_weights(name, mirror_url, directory)
    try:
        return url, _download_weights(name, url, directory)
    except WeightsError:
        if not mirror_url:
            raise
        logger.info("The download failed. Trying Google's mirror.")
        return mirror_url, _download_weights(name, mirror_url, directory)


def _download_weights(name: str, url: str, directory: Path) -> Path:
    try:
        is_file = urllib.parse.urlsplit(url).path.endswith((".ckpt", ".tflite", ".tar.gz", ".tgz", ".tar"))
        if name == "vggish" and not is_file and url not in KNOWN_SHA256:
            return download.download_tf_hub_model(url, directory)
        return download.download_url(url, directory, KNOWN_SHA256.get(url))
    except READ_ERRORS as error:
        raise _create_load_error(name, url, download.summarise_error(error)) from error


def _create_load_error(name: str, location: str, cause: str) -> WeightsError:
    return WeightsError(
        f"Could not load {name}'s pretrained weights from {location}: {cause}\n"
        f"Download {_MANUAL_DOWNLOAD_URLS[name]} on any machine, then put the file in vggish_checkpoint/ or "
        "pass --weights=PATH. To train from random weights instead, pass --weights=random."
    )


def _check_golden_embedding(encoder: Encoder, path: Path) -> None:
    tone = tf.constant(np.sin(2 * np.pi * 1000 * np.arange(48_000) / 16_000), tf.float32)
    actual = encoder.layer_outputs(*encoder.to_windows(encoder.frames(tone)))[-1].values.numpy()[0, 0]
    expected = np.array(json.loads(GOLDEN_EMBEDDING_FILE.read_bytes())["embedding_pre_relu"])
    cosine = actual @ expected / (np.linalg.norm(actual) * np.linalg.norm(expected))
    if not cosine > 0.99:
        raise WeightsError(
            f"The download does not give VGGish's reference embedding of a 1 kHz tone (cosine {cosine:.3f}). "
            f"Delete {path} to download it again, or pass it as --weights to skip this check."
        )


def _read_vggish_arrays(path: Path) -> list[np.ndarray]:
    """Reads the original checkpoint, or a directory that contains it or the TF-Hub model."""
    if path.is_dir():
        if index_path := next(path.glob("**/variables/variables.index"), None):
            reader = tf.train.load_checkpoint(str(index_path.with_suffix("")))
            indices = range(2 * len(_VGGISH_LAYERS))
            return [reader.get_tensor(f"_variables/{index}/.ATTRIBUTES/VARIABLE_VALUE") for index in indices]
        path = _find_first_file(path, ".ckpt", "it contains neither a TF-Hub model nor a .ckpt file")
    reader = tf.train.load_checkpoint(str(path))
    keys = [f"vggish/{layer}/{suffix}" for layer in _VGGISH_LAYERS for suffix in ("weights", "biases")]
    return [reader.get_tensor(key) for key in keys]


def _read_yamnet_arrays(path: Path) -> list[np.ndarray]:
    """Dequantises the convolutions of the TFLite release, from its file or a directory that contains it."""
    from tensorflow.lite.python import schema_py_generated as schema

    if path.is_dir():
        path = _find_first_file(path, ".tflite", "it contains no .tflite file")
    content = path.read_bytes()
    if content[4:8] != b"TFL3":
        raise ValueError("the file is not a TFLite model")
    model = schema.ModelT.InitFromPackedBuf(content)
    graph = model.subgraphs[0]

    def dequantise_tensor(index: int) -> np.ndarray:
        tensor = graph.tensors[index]
        dtype = {schema.TensorType.INT8: np.int8, schema.TensorType.INT32: np.int32}.get(tensor.type)
        if dtype is None:
            raise ValueError("the TFLite model is not the int8 classification release")
        values = np.frombuffer(model.buffers[tensor.buffer].data, dtype).reshape(tensor.shape)
        broadcast_axes = np.delete(np.arange(values.ndim), tensor.quantization.quantizedDimension)
        return values.astype(np.float32) * np.expand_dims(tensor.quantization.scale, tuple(broadcast_axes))

    arrays = []
    for operator in graph.operators:
        operator_code = model.operatorCodes[operator.opcodeIndex]
        builtin_code = max(operator_code.builtinCode, operator_code.deprecatedBuiltinCode)
        if builtin_code in (schema.BuiltinOperator.CONV_2D, schema.BuiltinOperator.DEPTHWISE_CONV_2D):
            _, kernel_index, bias_index = operator.inputs
            # In both kernel types, TFLite's first axis is TensorFlow's last.
            arrays += [np.moveaxis(dequantise_tensor(kernel_index), 0, -1), dequantise_tensor(bias_index)]
    if len(arrays) != 2 * _YAMNET_CONVOLUTION_COUNT:
        raise ValueError(f"the TFLite model is not YAMNet: it has {len(arrays) // 2} convolutions")
    return arrays


def _extract_if_archive(path: Path, cache_dir: Path) -> Path:
    """Returns the extracted directory of a tar archive, such as TF-Hub's or Kaggle's, or else `path`."""
    if not (path.is_file() and tarfile.is_tarfile(path)):
        return path
    directory = get_download_directory(cache_dir) / f"unpacked-{download.compute_sha256(path)[:16]}"
    if not directory.is_dir():
        with storage.create_atomic_directory(directory) as staging_directory, tarfile.open(path) as archive:
            archive.extractall(staging_directory, filter="data")
    return directory


def _find_first_file(directory: Path, suffix: str, error_message: str) -> Path:
    """Searches `directory`, then its subdirectories. Skips hidden files, which macOS adds when it copies."""
    paths = sorted(directory.glob(f"[!.]*{suffix}")) + sorted(directory.glob(f"*/[!.]*{suffix}"))
    if not paths:
        raise ValueError(error_message)
    return paths[0]
