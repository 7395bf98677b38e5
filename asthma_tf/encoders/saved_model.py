"""Wraps a frozen SavedModel that maps fixed-length clips to features, such as Google's HeAR."""

import dataclasses
import functools
import logging
import shutil
from pathlib import Path
from typing import Any, Self

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from asthma_tf import storage
from asthma_tf.audio import SAMPLE_RATE_HZ
from asthma_tf.encoders import convolutional
from asthma_tf.encoders.base import Encoder, LayerOutput
from asthma_tf.encoders.download import WeightsOrigin, summarise_error
from asthma_tf.encoders.kernels import DEFAULT_KERNELS, Kernels
from asthma_tf.errors import WeightsError

logger = logging.getLogger(__name__)

COPY_DIRECTORY_NAME = "encoder_saved_model"
_MODEL_FILE_PATTERNS = ("saved_model.pb", "fingerprint.pb", "variables/*", "assets/**/*")
_LICENCE_FILE_PATTERNS = ("LICEN[CS]E*", "NOTICE*", "TERMS*")
_SAMPLES_PER_CHUNK = 32 * SAMPLE_RATE_HZ
_LOAD_ERRORS = (*convolutional.READ_ERRORS, KeyError, RuntimeError, DecodeError)


class SavedModelEncoder(Encoder):
    """A frame is one sample, a window is one clip, and each float output is a layer."""

    silence = 0.0
    hop_samples = 1
    bands = 1

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self.directory = directory.resolve()
        if not (directory / "saved_model.pb").is_file():
            raise ValueError("the path is not a directory that contains saved_model.pb")
        self.model = tf.saved_model.load(str(directory))
        self.signature = _select_signature(self.model.signatures)
        self.input_name, input_spec = _get_waveform_input(self.signature)
        self.is_unbatched = input_spec.shape[0] == 1
        self.window_frames = input_spec.shape[1]
        self.windows_per_chunk = max(1, _SAMPLES_PER_CHUNK // self.window_frames)
        self.output_shapes = self._infer_output_shapes()

    @classmethod
    def create(cls, weights: str, width: float, cache_dir: Path) -> Self:
        try:
            encoder = cls(Path(weights))
            encoder._check_batch_independence()
        except _LOAD_ERRORS as error:
            raise WeightsError(
                f"Could not use {weights} as an encoder: {summarise_error(error)}\n"
                "--encoder=saved_model needs a SavedModel whose signature takes float32 [clips, N] "
                "at 16 kHz, with N fixed, and returns [clips, features]."
            ) from error
        logger.info(
            f"Assuming that the SavedModel takes 16 kHz audio, so its window of {encoder.window_frames} "
            f"samples is {encoder.window_frames / SAMPLE_RATE_HZ:g} s. If not, its features are invalid."
        )
        return encoder

    @classmethod
    def rebuild(cls, shape: dict[str, Any], directory: Path) -> Self:
        path = directory / COPY_DIRECTORY_NAME
        try:
            return cls(path)
        except _LOAD_ERRORS as error:
            message = f"The run's encoder, {path}, is corrupt: {summarise_error(error)}"
            raise WeightsError(f"{message}\nRestore it from a backup, or train again.") from error

    def save(self, directory: Path) -> None:
        destination = directory / COPY_DIRECTORY_NAME
        if destination.resolve() == self.directory:
            return
        with storage.create_staging_directory(directory) as staging_directory:
            for path in self._list_model_files():
                staged_path = staging_directory / path.relative_to(self.directory)
                staged_path.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, staged_path)
            shutil.rmtree(destination, ignore_errors=True)
            staging_directory.rename(destination)

    def frames(self, waveform: tf.Tensor, kernels: Kernels = DEFAULT_KERNELS) -> tf.Tensor:
        return waveform[:, None]

    def layer_outputs(
        self, windows: tf.Tensor, real_frames: tf.Tensor, kernels: Kernels = DEFAULT_KERNELS
    ) -> list[LayerOutput]:
        clips = tf.reshape(windows, [-1, self.window_frames])
        if self.is_unbatched:
            dtypes = [tf.float32] * len(self.output_shapes)
            outputs = tf.map_fn(lambda clip: self._run_model(clip[None]), clips, fn_output_signature=dtypes)
        else:
            outputs = self._run_model(clips)
        return [
            self.over_time(tf.stop_gradient(tf.reshape(output, [-1, *shape])))
            for output, (_, shape) in zip(outputs, self.output_shapes, strict=True)
        ]

    def tracked(self) -> list[Any]:
        return [self.model]

    @functools.cached_property
    def origin(self) -> WeightsOrigin:  # type: ignore[override]
        licence_paths = self._find_files(_LICENCE_FILE_PATTERNS)
        notice = "\n\n".join(path.read_text(encoding="utf-8", errors="replace") for path in licence_paths)
        return dataclasses.replace(WeightsOrigin.from_files(self._list_model_files()), notice=notice)

    def identity(self) -> bytes:
        return self.origin.sha256.encode()

    def _find_files(self, patterns: tuple[str, ...]) -> list[Path]:
        paths = [path for pattern in patterns for path in sorted(self.directory.glob(pattern))]
        return [path for path in paths if path.is_file()]

    def _list_model_files(self) -> list[Path]:
        """Returns the files of the SavedModel, excluding any others in its directory."""
        if not (paths := self._find_files(_MODEL_FILE_PATTERNS)):
            raise WeightsError(f"The encoder's directory {self.directory} was moved or deleted. Restore it.")
        return paths

    def _run_model(self, clips: tf.Tensor) -> list[tf.Tensor]:
        outputs = self.signature(**{self.input_name: clips})
        return [tf.cast(outputs[name], tf.float32) for name, _ in self.output_shapes]

    def _infer_output_shapes(self) -> tuple[tuple[str, tuple[int, int]], ...]:
        """Returns each usable output's name and (steps, features), which a signature often leaves dynamic."""
        batch_size = 1 if self.is_unbatched else 2
        outputs = self.signature(**{self.input_name: tf.zeros([batch_size, self.window_frames])})
        shapes = []
        for name, output in sorted(outputs.items()):
            if output.dtype.is_floating and output.shape.rank >= 2 and output.shape[0] == batch_size:
                step_count = output.shape[1] if output.shape.rank > 2 else 1
                shapes.append((name, (step_count, output.shape[1:].num_elements() // step_count)))
        if not shapes:
            raise ValueError("the signature has no float output with a row for each clip")
        return tuple(shapes)

    def _check_batch_independence(self) -> None:
        """Rejects non-finite or batch-dependent outputs. Either makes a score depend on its batch."""
        noise = np.random.default_rng(0).normal(0, 0.1, (1, self.window_frames, 1)).astype(np.float32)
        real_frames = tf.fill([3], self.window_frames)
        single_outputs = self.layer_outputs(noise, real_frames[:1])
        # Silence changes a batch's minimum and mean, and a full-scale tone changes its maximum.
        tone = np.sin(np.arange(self.window_frames, dtype=np.float32) / 3).reshape(noise.shape)
        batch_outputs = self.layer_outputs(np.concatenate([noise, np.zeros_like(noise), tone]), real_frames)
        for (single, _), (batched, _) in zip(single_outputs, batch_outputs, strict=True):
            if not np.isfinite(batched).all():
                raise ValueError("the model returns NaN or infinity for silence, which occurs in recordings")
            if np.linalg.norm(single[0] - batched[0]) > 0.01 * np.linalg.norm(single[0]):
                raise ValueError("outputs are random or depend on the other clips. Export in inference mode")


def _select_signature(signatures: Any) -> Any:
    if "serving_default" in signatures:
        return signatures["serving_default"]
    if len(signatures) != 1:
        raise ValueError(f"no signature serving_default (available: {', '.join(signatures) or 'none'})")
    return next(iter(signatures.values()))


def _get_waveform_input(signature: Any) -> tuple[str, tf.TensorSpec]:
    _, inputs = signature.structured_input_signature
    if len(inputs) != 1:
        raise ValueError(f"the signature takes {len(inputs)} inputs ({', '.join(sorted(inputs))})")
    [(name, spec)] = inputs.items()
    description = f"the input {name} is {spec.dtype.name} {spec.shape}"
    if spec.shape.rank is None or (spec.shape.rank > 0 and spec.shape[-1] is None):
        raise ValueError(f"{description}, which has no fixed window")
    if spec.dtype != tf.float32 or spec.shape.rank != 2 or spec.shape[0] not in (None, 1):
        raise ValueError(description)
    return name, spec
