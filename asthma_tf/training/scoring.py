"""Scores examples. An untrained encoder's features are cached for every fold, trial and later run."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import tensorflow as tf
import xxhash

from asthma_tf import console, runtime
from asthma_tf.audio import SAMPLE_RATE_HZ, Clip, cache
from asthma_tf.audio.views import CONTROLS, DISTORTIONS, View
from asthma_tf.config.settings import Settings
from asthma_tf.data.examples import CachedAudio, Examples
from asthma_tf.encoders.kernels import ScoringKernels
from asthma_tf.errors import RunError
from asthma_tf.evaluation.evidence import ProbeDiagnostics, ScoredExamples, ValidationSource
from asthma_tf.model import inference_graph, pooling
from asthma_tf.model.network import EMBEDDING_SIZE, build_network, use_random_seed
from asthma_tf.tasks.base import Calibration
from asthma_tf.training.distribute import connect_cluster
from asthma_tf.training.engine import Engine, FeatureExtractor, Weights

_SCORING_BATCH_SIZE = 64
_TRANSFER_BATCH_SIZE = 64  # rows per message between workers
_MAX_IN_MEMORY_BYTES = 2**29  # further features are read from disk on demand
_FINGERPRINT_VIEW_COUNT = 24  # enough to include every augmentation effect


class ModelOutputs(NamedTuple):
    raw: np.ndarray  # [examples], or [examples, classes]
    embeddings: np.ndarray  # [examples, 128]


@dataclasses.dataclass(frozen=True)
class FittedModel:
    weights: Weights
    calibration: Calibration
    calibration_rows: pd.DataFrame  # participant, unit_id, label and raw
    seen_participants: frozenset[str]  # those used for training or model selection
    validation: ScoredExamples
    validation_source: ValidationSource
    best_epoch: int = 0  # 0 for a probe
    starting_probe: FittedModel | None = None
    adjusted_columns: tuple[str, ...] = ()
    unadjusted: FittedModel | None = None  # the same recipe without that adjustment, if the model is tested
    probe_diagnostics: ProbeDiagnostics | None = None  # of this probe, or of `starting_probe`


class Scorer:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.feature_cache = engine, FeatureCache(engine)

    def compute_features(self, weights: Weights, examples: Examples, modality: int) -> np.ndarray:
        """Returns [examples, features]."""
        return np.stack(list(self._stream_features(weights, examples, self.engine.extractor)[modality]))

    def compute_outputs(
        self, weights: Weights, examples: Examples, title: str, use_training_precision: bool = False
    ) -> ModelOutputs:
        """Scores whole recordings, divided among the workers, by default with the export's float32 ops."""
        engine, cluster, raw_shape = self.engine, self.engine.cluster, self.engine.task.raw_shape
        results = np.zeros((len(examples), math.prod(raw_shape) + EMBEDDING_SIZE))
        worker_indices = np.arange(cluster.rank, len(examples), cluster.worker_count)
        if not weights.encoder:
            self.feature_cache.get_tables(examples)  # a collective call, which fills every worker's cache
        extractor = engine.training_extractor if use_training_precision else engine.extractor
        streams = self._stream_features(weights, examples.select(worker_indices), extractor)
        for start in console.track_progress(title, range(0, len(worker_indices), _SCORING_BATCH_SIZE)):
            indices = worker_indices[start : start + _SCORING_BATCH_SIZE]
            batch = [tf.constant(np.stack([next(stream) for _ in indices])) for stream in streams]
            results[indices] = np.column_stack(extractor.graph.score(batch))
        results = cluster.sum_over_workers(results)
        if not np.isfinite(results).all():
            raise RunError("The model's outputs are not finite. Lower --learning_rate in a new run.")
        raw, embeddings = np.hsplit(results, [-EMBEDDING_SIZE])
        return ModelOutputs(raw.reshape(-1, *raw_shape), embeddings.astype(np.float32))

    def score_examples(self, model: FittedModel, examples: Examples) -> ScoredExamples:
        outputs = self.compute_outputs(model.weights, examples, "Testing")
        return self.calibrate_outputs(examples, outputs, model.calibration)

    def calibrate_outputs(
        self, examples: Examples, outputs: ModelOutputs, calibration: Calibration
    ) -> ScoredExamples:
        columns = self.engine.task.compute_outputs(outputs.raw, calibration)
        return ScoredExamples(examples.rows.assign(**columns), outputs.embeddings)

    def _stream_features(
        self, weights: Weights, examples: Examples, extractor: FeatureExtractor
    ) -> list[Iterator[np.ndarray]]:
        """Returns a lazy iterator for each modality. Consume them before the engine loads other weights."""
        if weights.encoder:
            streams = list(itertools.starmap(extractor.extract_features, enumerate(examples.audio)))
        else:
            streams = list(map(iter, self.feature_cache.get_tables(examples)))
        self.engine.load_weights(weights)
        return streams


class FeatureCache:
    """The features of an engine's encoders under their initial weights."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._stores: dict[int, FeatureStore] = {}

    def get_tables(self, examples: Examples) -> list[FeatureTable]:
        """Returns a table for each modality. Loads the initial weights, and computes any missing features."""
        network = self._engine.load_weights(Weights())
        tables = []
        for modality, audio in enumerate(examples.audio):
            index = network.get_encoder_index(modality)
            if index not in self._stores:
                self._stores[index] = FeatureStore(self._engine.extractor, modality)
            tables.append(self._stores[index].get_table(audio))
        return tables


class FeatureStore:
    """One encoder's cached features. The constructor and `get_table` need its initial weights loaded."""

    def __init__(self, extractor: FeatureExtractor, modality: int) -> None:
        self._extractor, self._cluster, self._modality = extractor, extractor.cluster, modality
        self.feature_count = pooling.get_feature_count(extractor.network.get_encoder(modality))
        self._fingerprint = self._compute_fingerprint()
        self._verified_paths: set[str] = set()
        self._in_memory: dict[str, np.ndarray] = {}

    def get_table(self, audio: Sequence[CachedAudio | None]) -> FeatureTable:
        """Divides the missing features among the workers, so each must pass the same new recordings."""
        audio_by_path = {self._get_path(recording): recording for recording in audio if recording}
        new_audio = [audio_by_path[path] for path in audio_by_path if path not in self._verified_paths]
        if new_audio:
            # Batching recordings of similar length minimises the padding in an encoder with long windows.
            new_audio.sort(key=lambda recording: (recording.view or recording).seconds)
            missing_audio = list(itertools.compress(new_audio, ~self._gather_cache_hits(new_audio).any(0)))
            self._compute_features(missing_audio[self._cluster.rank :: self._cluster.worker_count])
            self._cluster.synchronise_workers()
            self._exchange_features(new_audio)
        return FeatureTable(self, audio)

    def read_features(self, recording: CachedAudio | None) -> np.ndarray:
        """Returns [features], which are zeros for None."""
        if recording is None:
            return np.zeros(self.feature_count, np.float32)
        path = self._get_path(recording)
        features = self._in_memory[path] if path in self._in_memory else cache.read_array(path)
        if features is None:
            raise RunError(f"Cache file {path} was removed or corrupt during the run. Restart the run.")
        return features

    def _gather_cache_hits(self, audio: Sequence[CachedAudio]) -> np.ndarray:
        """Returns bool [workers, recordings]: whether that worker has that recording's features."""
        paths = list(map(self._get_path, audio))
        for path in paths:
            if path not in self._verified_paths and (features := cache.read_array(path)) is not None:
                self._register_features(path, features)
        return self._cluster.gather_values(np.array([path in self._verified_paths for path in paths])) > 0

    def _compute_features(self, audio: Sequence[CachedAudio]) -> None:
        """Writes each result immediately, so that a killed worker loses only the batches in progress."""
        stream = self._extractor.extract_features(self._modality, audio)
        progress = console.track_progress("Embedding", stream, len(audio))
        for recording, features in zip(audio, progress, strict=True):
            if not np.isfinite(features).all():
                raise RunError(f"Encoder output for {recording.clip.path} is not finite. Check --weights.")
            self._write_features(recording, features)

    def _exchange_features(self, audio: Sequence[CachedAudio]) -> None:
        """Sends each worker the features that it lacks. With a shared cache, nothing is sent."""
        is_cached, rank = self._gather_cache_hits(audio), self._cluster.rank
        missing_indices = np.flatnonzero(~is_cached.all(axis=0)).tolist()
        for indices in itertools.batched(missing_indices, _TRANSFER_BATCH_SIZE, strict=False):
            outgoing = [audio[index] if is_cached[:, index].argmax() == rank else None for index in indices]
            rows = self._cluster.sum_over_workers(np.stack(list(map(self.read_features, outgoing))))
            for index, row in zip(indices, rows, strict=True):
                if not is_cached[rank, index]:
                    self._write_features(audio[index], row)

    def _write_features(self, recording: CachedAudio, features: np.ndarray) -> None:
        cache.write_array(self._get_path(recording), features)
        self._register_features(self._get_path(recording), features)

    def _register_features(self, path: str, features: np.ndarray) -> None:
        self._verified_paths.add(path)
        if len(self._in_memory) * features.nbytes < _MAX_IN_MEMORY_BYTES:
            self._in_memory[path] = features

    def _get_path(self, recording: CachedAudio) -> str:
        view_suffix = "-{:g}s-{}{}".format(*recording.view) if recording.view else ""
        return f"{recording.entry}.{self._fingerprint}{view_suffix}"

    def _compute_fingerprint(self) -> str:
        """Hashes the weights, and the features and views of a chirp with a pause, to detect code changes."""
        network, graph = self._extractor.network, self._extractor.graph
        encoder = network.get_encoder(self._modality)
        digest = xxhash.xxh3_64(encoder.identity() + repr(network.preprocessing).encode())
        for weight in encoder.stored_weights().values():
            digest.update(np.ascontiguousarray(weight.value.numpy()).data)
        time = np.arange(2 * SAMPLE_RATE_HZ) / SAMPLE_RATE_HZ
        chirp = (0.1 * np.sin(2 * np.pi * 1900 * time**2) * np.minimum(time, 1) ** 4).astype(np.float32)
        windows = inference_graph.compute_windows(graph, chirp)
        digest.update(inference_graph.compute_recording_features(graph, self._modality, [windows]).data)
        for degradation in range(_FINGERPRINT_VIEW_COUNT):
            digest.update(View(0.3, degradation).create_waveform(chirp, seed=0).data)
        for distortion in DISTORTIONS | CONTROLS:
            digest.update(View(0.3, distortion=distortion).create_waveform(chirp, seed=0).data)
        return digest.hexdigest()


@dataclasses.dataclass(frozen=True)
class FeatureTable:
    """A lazy [examples, features] matrix, which may be too large for memory."""

    store: FeatureStore
    audio: Sequence[CachedAudio | None]

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.store.read_features, self.audio)

    def read_rows(self, indices: np.ndarray) -> np.ndarray:
        rows = np.empty((len(indices), self.store.feature_count), np.float32)
        for row, index in zip(rows, indices, strict=True):
            row[:] = self.store.read_features(self.audio[index])
        return rows


def embed_files(paths: Sequence[str], settings: Settings) -> np.ndarray:
    """Returns [paths, features]: the means and then the deviations over time, without equalisation."""
    runtime.disable_tf32()
    with use_random_seed(settings.seed):
        network = build_network(settings, modality_count=1)
    clips = list(map(Clip, paths))
    clip_metadata = cache.AudioCache(settings.cache_dir).load_clips(clips)
    audio = [
        None if row.rejection else CachedAudio(row.entry, clip, row.seconds)
        for clip, row in zip(clips, clip_metadata.itertuples(), strict=True)
    ]
    extractor = FeatureExtractor(network, ScoringKernels(), connect_cluster("off"))
    features = FeatureStore(extractor, modality=0).get_table(audio).read_rows(np.arange(len(audio)))
    features[[recording is None for recording in audio]] = np.nan
    block_weights = pooling.get_block_weights(network.encoders[0], settings.layers)
    is_used = np.repeat(block_weights, pooling.get_block_sizes(network.encoders[0])) > 0
    return features if is_used.all() else features[:, is_used]
