"""The network and its traced graphs, which every fit of a run shares.

Each caller loads its weights before it uses the network, so no result depends on an earlier call.
"""

import dataclasses
import functools
import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from asthma_tf import runtime
from asthma_tf.config.settings import Settings
from asthma_tf.data.examples import CachedAudio
from asthma_tf.encoders.kernels import Kernels, ScoringKernels
from asthma_tf.model import inference_graph, pooling
from asthma_tf.model.classifier import Classifier
from asthma_tf.model.network import Network, build_network, use_random_seed
from asthma_tf.tasks import Task
from asthma_tf.training.distribute import Cluster, get_training_kernels


@dataclasses.dataclass(frozen=True)
class Weights:
    """Arrays by their stored names. A missing name defaults to the network's initial value."""

    head: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict, repr=False)
    encoder: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict, repr=False)


class Engine:
    def __init__(
        self, settings: Settings, cluster: Cluster, reference_spectrum: tuple[float, ...], task: Task
    ) -> None:
        self.settings, self.cluster, self.task = settings, cluster, task
        modality_count = len(settings.modality or ())
        with cluster.strategy.scope(), use_random_seed(settings.seed):
            self._network = build_network(settings, modality_count, reference_spectrum, task.raw_shape)
            self._random_state = random.getstate()
        self.encoder = self._network.encoders[0]  # for its shapes
        self.extractor = FeatureExtractor(self._network, ScoringKernels(), cluster)
        self.graph = self.extractor.graph
        self._kernels = get_training_kernels(settings.precision)
        self._initial_weights = self.copy_weights()
        # The last classifier and its initial auxiliary weights, by its category counts.
        self._classifiers: dict[tuple[int, ...], tuple[Classifier, list[np.ndarray]]] = {}

    @functools.cached_property
    def training_extractor(self) -> FeatureExtractor:
        """An extractor in the training precision, which may be faster and less exact than float32."""
        if self._kernels.dtype == "float32":
            return self.extractor
        return FeatureExtractor(self._network, self._kernels, self.cluster)

    def load_weights(self, weights: Weights) -> Network:
        """Returns the network. It and `graph` hold `weights` until the next call to the engine."""
        variables = self._network.get_stored_weights()
        initial_arrays = {**self._initial_weights.head, **self._initial_weights.encoder}
        for name, values in {**initial_arrays, **weights.head, **weights.encoder}.items():
            variables[name].assign(values)
        return self._network

    def copy_weights(self) -> Weights:
        """Returns the network's current weights, without those of a frozen encoder."""
        variables, encoder = self._network.get_stored_weights(), self._network.get_encoder_weights()
        head = {name: weight.value.numpy() for name, weight in variables.items() if name not in encoder}
        if self.settings.freeze_encoder:
            return Weights(head)
        return Weights(head, {name: weight.value.numpy() for name, weight in encoder.items()})

    def get_classifier(self, initial_weights: Weights, category_counts: Sequence[int]) -> Classifier:
        """Returns a classifier with `initial_weights` and a reset optimizer. Its traced step is reused."""
        network, key = self.load_weights(initial_weights), tuple(category_counts)
        if key not in self._classifiers:
            with self.cluster.strategy.scope(), use_random_seed(self.settings.seed):
                random.setstate(self._random_state)  # auxiliary layers continue the network's random sequence
                model = Classifier(network, self.settings, key, self._kernels, self.task)
            auxiliary_arrays = [weight.value.numpy() for weight in model.get_auxiliary_weights()]
            self._classifiers = {key: (model, auxiliary_arrays)}
        model, auxiliary_arrays = self._classifiers[key]
        for weight, values in zip(model.get_auxiliary_weights(), auxiliary_arrays, strict=True):
            weight.assign(values)
        for variable in model.optimizer.variables:
            variable.assign(keras.ops.zeros_like(variable))
        return model


class FeatureExtractor:
    """Runs an encoder over recordings, on each of this worker's devices."""

    def __init__(self, network: Network, kernels: Kernels, cluster: Cluster) -> None:
        self.network, self.cluster = network, cluster
        self.graph = inference_graph.InferenceGraph(network, kernels)
        self._get_replicated_function = functools.cache(self._trace_replicated_function)

    def extract_features(self, modality: int, audio: Sequence[CachedAudio | None]) -> Iterator[np.ndarray]:
        """Yields each recording's features under the current weights, in order, and zeros for None."""

        def compute_windows(recording: CachedAudio | None) -> inference_graph.Windows | None:
            if recording is None:
                return None
            return inference_graph.compute_windows(self.graph, recording.read_samples())

        windows = runtime.map_in_threads(compute_windows, audio, buffer_size=32)
        device_count = self.cluster.local_device_count
        if device_count == 1:
            yield from inference_graph.stream_features(self.graph, modality, windows)
            return
        batches = inference_graph.batch_by_window_count(windows, inference_graph.count_windows)
        for step_batches in itertools.batched(batches, device_count, strict=False):
            padded_batches = [*step_batches, *[[]] * (device_count - len(step_batches))]
            packed_batches = [inference_graph.pack_recordings(self.graph, batch) for batch in padded_batches]
            for features in self._get_replicated_function(modality)(packed_batches):
                yield from features.numpy()

    def _trace_replicated_function(self, modality: int) -> Callable[..., Sequence[tf.Tensor]]:
        compute_sums = self.graph.sums[modality]

        def compute_features(*packed_batch: tf.Tensor) -> tf.Tensor:
            return pooling.compute_features(compute_sums.python_function(*packed_batch))

        specs = [tuple(compute_sums.input_signature)] * self.cluster.local_device_count
        return inference_graph.trace_function(
            lambda batches: self.cluster.map_on_devices(compute_features, batches), specs
        )
