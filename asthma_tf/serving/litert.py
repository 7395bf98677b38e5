"""Exports model.tflite, after verifying it against `predict`. Its graph has no loops, branches or strings."""

import contextlib
import dataclasses
import functools
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from scipy import signal
from tensorflow.lite.python.convert_phase import ConverterError

from asthma_tf import runtime, storage
from asthma_tf.audio import SAMPLE_RATE_HZ, decoding, validation
from asthma_tf.data.corpus import get_clips
from asthma_tf.encoders.kernels import Kernels
from asthma_tf.errors import RunError, UnusableAudio
from asthma_tf.model import pooling
from asthma_tf.model.inference_graph import trace_function
from asthma_tf.model.network import Network
from asthma_tf.serving import model_card, signatures
from asthma_tf.serving.metadata import ModelMetadata, get_waveform_input_names
from asthma_tf.serving.predictor import Predictor, Score
from asthma_tf.tasks.base import Calibration

MODEL_FILE = "model.tflite"
_TOLERANCE = 1e-3
_MIN_SAMPLES = round(validation.MIN_SECONDS * SAMPLE_RATE_HZ)
_RECORDINGS_PER_MODALITY = 6
_MAX_RECORDING_SECONDS = 20
# The minimum duration, a non-integer number of windows, and more than any built-in encoder's window.
_CHIRP_SECONDS = (validation.MIN_SECONDS, 1.3, 10.7)
# Within this distance of 0 or 1, an incorrect score could give the same probability.
_SATURATION_MARGIN = 0.01

Submission = dict[str, np.ndarray]  # samples at 16 kHz, by modality
Converter = Callable[[Calibration, bool], bytes]  # (calibration, allow_unfamiliar) -> serialised model


def export_litert(
    network: Network, metadata: ModelMetadata, export_dir: Path, reference: Predictor, run_directory: Path
) -> Path:
    """Writes model.tflite and returns its path. `reference` runs a SavedModel with the same weights."""
    texts = model_card.render_text_files(metadata, litert=True)
    contents = {name: text.encode(errors="surrogateescape") for name, text in texts.items()}
    for name, content in contents.items():
        _raise_on_conflict(export_dir / name, content)
    convert = functools.partial(convert_to_litert, network, metadata)
    with runtime.preserve_root_logger(), runtime.suppress_native_stderr():
        model = convert(metadata.calibration)
        _raise_on_conflict(export_dir / MODEL_FILE, model)
        verify_litert_model(model, metadata.calibration, convert, reference, run_directory)
    # The model is written last, so that it never exists without its card.
    for name, content in [*contents.items(), (MODEL_FILE, model)]:
        with storage.open_atomic_file(export_dir / name) as file:
            file.write(content)
    return export_dir / MODEL_FILE


def convert_to_litert(
    network: Network, metadata: ModelMetadata, calibration: Calibration, allow_unfamiliar: bool = False
) -> bytes:
    """Returns a serialised float32 model that uses only built-in ops."""
    module = LiteRTModule(network, metadata.modalities, calibration, allow_unfamiliar)
    with tempfile.TemporaryDirectory() as directory:
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        tf.saved_model.save(module, directory, {"serving_default": module.serving_default}, options)
        try:
            return tf.lite.TFLiteConverter.from_saved_model(directory).convert()
        except ConverterError as error:
            raise RunError(
                f"The {metadata.encoder} encoder of this run cannot be converted to LiteRT's built-in "
                "ops. Export it with --format=saved_model, or train with --encoder=yamnet."
            ) from error


def _raise_on_conflict(path: Path, content: bytes) -> None:
    if path.exists() and path.read_bytes() != content:
        raise RunError(
            f"{path.parent} already holds a different {path.name}. Choose another --export_dir, "
            f"or remove {MODEL_FILE} and its text files."
        )


@dataclasses.dataclass(frozen=True)
class LiteRTKernels(Kernels):
    """Computes the Fourier transform as a strided convolution with windowed cosines and sines."""

    def compute_spectrogram(
        self,
        waveform: tf.Tensor,
        window_samples: int,
        hop_samples: int,
        fft_samples: int,
        to_bands: Callable[[tf.Tensor], tf.Tensor],
    ) -> tf.Tensor:
        window = signal.get_window("hann", window_samples)
        basis = np.fft.rfft(np.diag(window), fft_samples)  # [window_samples, frequencies]
        image = tf.reshape(waveform, [1, 1, -1, 1])

        def apply_kernel(kernel: np.ndarray) -> tf.Tensor:
            filters = kernel[None, :, None].astype(np.float32)
            output = tf.nn.conv2d(image, filters, [1, 1, hop_samples, 1], "VALID")
            return tf.reshape(output, [-1, kernel.shape[1]])

        power = tf.square(apply_kernel(basis.real)) + tf.square(apply_kernel(basis.imag))
        return to_bands(power + self.compute_floor_power(window_samples))


class LiteRTModule(tf.Module):
    """`serving_default` takes a waveform for each modality, and returns outputs with a batch size of 1."""

    def __init__(
        self, network: Network, modalities: list[str], calibration: Calibration, allow_unfamiliar: bool
    ) -> None:
        super().__init__()
        self.weights = [weight.value for weight in network.get_stored_weights().values()]
        self.trackables = [trackable for encoder in network.encoders for trackable in encoder.tracked()]
        specs = {name: tf.TensorSpec([None], name=name) for name in get_waveform_input_names(modalities)}

        def handle_request(request: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
            encoded = [_encode_waveform(network, index, request[name]) for index, name in enumerate(specs)]
            sums, statuses = zip(*encoded, strict=True)
            outputs = signatures.compute_outputs(
                network.score_with_novelty, calibration, sums, statuses, allow_unfamiliar
            )
            return outputs.scores | {"status": outputs.status}

        self.serving_default = trace_function(handle_request, specs)


def _encode_waveform(network: Network, modality: int, samples: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns one modality's sums and status code, each with a batch size of 1."""
    sample_count = tf.size(samples)
    status = signatures.compute_status_code(samples, tf.constant(SAMPLE_RATE_HZ))
    status = tf.where(sample_count == 0, signatures.MISSING, status)
    is_usable = status == signatures.OK

    # The encoder always runs. Unusable audio is replaced with _MIN_SAMPLES zeros, whose sums are discarded.
    padded = tf.pad(samples, [[0, tf.maximum(_MIN_SAMPLES - sample_count, 0)]])
    waveform = tf.where(is_usable, padded[: tf.where(is_usable, sample_count, _MIN_SAMPLES)], 0.0)

    kernels = LiteRTKernels()
    windows, real_frames = network.compute_windows(waveform, None, kernels)
    packed = pooling.PackedWindows(windows, real_frames, tf.zeros_like(real_frames)[:, None])
    sums = pooling.compute_sums(network.get_encoder(modality), packed, 1, kernels)
    return tf.where(is_usable, sums, 0.0), status[None]


def verify_litert_model(
    model: bytes, calibration: Calibration, convert: Converter, predictor: Predictor, run_directory: Path
) -> None:
    """Raises RunError unless the outputs of `model` match those of `predictor` with `calibration`."""
    modalities = predictor.metadata.modalities
    synthetic = _build_submissions({modality: _generate_test_waveforms() for modality in modalities})
    submissions = _build_submissions(_sample_recordings(run_directory, modalities)) + synthetic
    scores = _compare_outputs(model, calibration, predictor, submissions)
    if _get_verified_modalities(submissions, scores) == set(modalities):
        return

    # The recordings are missing and chirps are unfamiliar, or every probability is saturated. So also verify
    # a variant of the model that scores unfamiliar audio, with a scale that avoids saturation.
    predictor.allow_unfamiliar = True
    raw_scores = [predictor.score_array(submission, SAMPLE_RATE_HZ).raw for submission in synthetic]
    max_magnitude = max(np.abs(raw).max() for raw in raw_scores if raw is not None)
    rescaled = calibration.replace_scale(2 / max(float(max_magnitude), 1e-3))
    _compare_outputs(convert(rescaled, True), rescaled, predictor, synthetic)


def _compare_outputs(
    model: bytes, calibration: Calibration, predictor: Predictor, submissions: Sequence[Submission]
) -> list[Score]:
    """Returns the scores of `predictor`. Raises RunError if the outputs of `model` differ from them."""
    predictor.metadata = dataclasses.replace(predictor.metadata, calibration=calibration)
    outputs = _run_interpreter(model, predictor.metadata.modalities, submissions)
    scores = []
    for submission, actual in zip(submissions, outputs, strict=True):
        # The LiteRT model treats an empty waveform as a missing modality.
        non_empty = {modality: samples for modality, samples in submission.items() if len(samples)}
        expected = predictor.score_array(non_empty, SAMPLE_RATE_HZ)
        _raise_on_mismatch(actual, expected, calibration)
        scores.append(expected)
    return scores


def _run_interpreter(
    model: bytes, modalities: list[str], submissions: Sequence[Submission]
) -> list[dict[str, np.ndarray]]:
    inputs = dict(zip(get_waveform_input_names(modalities), modalities, strict=True))
    empty_waveform = np.zeros(0, np.float32)
    try:
        runner = Interpreter(model_content=model).get_signature_runner("serving_default")
        return [
            runner(**{name: submission.get(modality, empty_waveform) for name, modality in inputs.items()})
            for submission in submissions
        ]
    except (RuntimeError, ValueError) as error:
        raise RunError(
            f"LiteRT cannot run this model's encoder ({' '.join(str(error).split())[:200]}). "
            "Export it with --format=saved_model."
        ) from error


def _raise_on_mismatch(actual: dict[str, np.ndarray], expected: Score, calibration: Calibration) -> None:
    def make_error(name: str, actual_value: object, expected_value: object) -> RunError:
        difference = f"gives the {name} {actual_value} where predict gives {expected_value}"
        return RunError(f"The LiteRT model {difference}; not published. Export with --format=saved_model.")

    status = validation.STATUSES[actual["status"].item()]
    if status != expected.status:
        raise make_error("status", status, expected.status)
    if expected.raw is None:
        return
    reference = calibration.compute_reference_output(expected.raw)
    if not reference.compute_relative_error(actual) <= _TOLERANCE:
        raise make_error(reference.name, actual[reference.name][0].round(4), reference.values.round(4))
    threshold = calibration.get_operating_point().get("threshold")
    is_far_from_threshold = threshold is not None and abs(reference.values - threshold) > _TOLERANCE
    if is_far_from_threshold and actual["prediction"].item() != expected.prediction:
        raise make_error("prediction", actual["prediction"].item(), expected.prediction)


def _get_verified_modalities(submissions: Sequence[Submission], scores: Sequence[Score]) -> set[str]:
    """Returns the modalities that, as the only input, gave an estimate or an unsaturated probability."""
    modalities: set[str] = set()
    for submission, score in zip(submissions, scores, strict=True):
        probabilities = [score.probability] if score.probability else (score.probabilities or {}).values()
        is_unsaturated = any(_SATURATION_MARGIN < value < 1 - _SATURATION_MARGIN for value in probabilities)
        if len(submission) == 1 and (score.estimate is not None or is_unsaturated):
            modalities.update(submission)
    return modalities


def _build_submissions(by_modality: dict[str, list[np.ndarray]]) -> list[Submission]:
    """Returns each waveform alone and, for several modalities, combinations with a different offset each."""
    submissions = [{name: samples} for name, waveforms in by_modality.items() for samples in waveforms]
    if len(by_modality) > 1:
        rotated = [items[offset:] + items[:offset] for offset, items in enumerate(by_modality.values())]
        submissions += [dict(zip(by_modality, row, strict=True)) for row in zip(*rotated, strict=False)]
    return submissions


def _sample_recordings(run_directory: Path, modalities: Sequence[str]) -> dict[str, list[np.ndarray]]:
    """Returns a random sample of the run's recordings by modality, and skips any that is unreadable."""
    waveforms: dict[str, list[np.ndarray]] = {modality: [] for modality in modalities}
    if not (table_file := run_directory / "recordings.csv").is_file():
        return waveforms
    table = storage.read_csv(table_file).sample(frac=1, random_state=0)
    for modality in modalities:
        for clip in get_clips(table[table["modality"].astype(str) == modality][:_RECORDINGS_PER_MODALITY]):
            with contextlib.suppress(UnusableAudio):
                samples = decoding.load_file(clip).samples
                waveforms[modality].append(samples[: _MAX_RECORDING_SECONDS * SAMPLE_RATE_HZ])
    return waveforms


def _generate_test_waveforms() -> list[np.ndarray]:
    """Returns chirps in noise, and then an empty, a too short, a silent and a non-finite waveform."""
    rng = np.random.default_rng(0)
    chirps = []
    for seconds in _CHIRP_SECONDS:
        time = np.arange(round(seconds * SAMPLE_RATE_HZ)) / SAMPLE_RATE_HZ
        chirp = 0.1 * np.sin(2 * np.pi * 1500 * time**2 / seconds) + rng.normal(0, 0.01, len(time))
        chirps.append(chirp.astype(np.float32))
    shortest, non_finite = chirps[0], np.append(chirps[0], np.float32("nan"))
    return [*chirps, shortest[:0], shortest[:-1], np.zeros_like(shortest), non_finite]
