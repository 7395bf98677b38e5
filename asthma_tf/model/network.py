"""The stored and exported network, from a waveform to a raw score, with a subclass for each --head."""

import contextlib
import dataclasses
import functools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from asthma_tf.audio.views import DISTORTIONS
from asthma_tf.config import registry
from asthma_tf.config.settings import Settings
from asthma_tf.encoders import saved_model, vggish, wav2vec2, whisper, yamnet
from asthma_tf.encoders.base import Affine, Encoder, get_named_weights
from asthma_tf.encoders.kernels import DEFAULT_KERNELS, Kernels
from asthma_tf.model import pooling
from asthma_tf.model.pooling import PackedWindows
from asthma_tf.model.preprocessing import Preprocessing, apply_spec_augment

EMBEDDING_SIZE = 128
NOVELTY_WEIGHT_PREFIX = "familiarity"  # of the novelty detectors' weight names in runs and exports
# A mean over few frames has a higher variance, so at this duration the novelty limit is sqrt(2) times higher.
_SHORT_RECORDING_SECONDS = 0.5
# A readout first sums its terms into this many groups, since a dense projection of YAMNet's 53,000 features
# to the embedding would be twice the size of YAMNet.
PARTIAL_SUM_COUNT = 1024
_BUILT_IN_ENCODERS: dict[str, type[Encoder]] = {
    "vggish": vggish.VGGish,
    "yamnet": yamnet.YAMNet,
    "resnet": vggish.ResNet,
    "whisper": whisper.Whisper,
    "wav2vec2": wav2vec2.Wav2Vec2,
    "saved_model": saved_model.SavedModelEncoder,
}

# One modality of a batch: its windows, or a frozen encoder's features [examples, features].
type ModalityInput = PackedWindows | tf.Tensor
type EncoderFactory = Callable[[], Encoder]
type Shape = tuple[int, ...]


class Network(keras.layers.Layer):
    """The base class of the heads. `encoders` has an entry per modality, or one shared entry."""

    hidden_size: int
    output_layer: Affine
    uses_reflect_padding: bool  # for the last window

    def __init__(
        self, encoders: Sequence[Encoder], modality_count: int, preprocessing: Preprocessing, raw_shape: Shape
    ) -> None:
        """`raw_shape` is the shape of one example's raw score: (), or (classes,)."""
        super().__init__()
        self.raw_shape = raw_shape
        self.encoders = list(encoders)
        self.modality_count = modality_count
        self.preprocessing = preprocessing
        feature_count = pooling.get_feature_count(encoders[0])
        self.novelty_detectors = [NoveltyDetector(feature_count) for _ in range(modality_count)]
        self.built = True

    def get_encoder_index(self, modality: int) -> int:
        return modality % len(self.encoders)

    def get_encoder(self, modality: int) -> Encoder:
        return self.encoders[self.get_encoder_index(modality)]

    def compute_windows(
        self, waveform: tf.Tensor, mask_seed: tf.Tensor | None = None, kernels: Kernels = DEFAULT_KERNELS
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Applies the front end that training and all exports share. `mask_seed` enables SpecAugment."""
        floored_kernels = dataclasses.replace(kernels, noise_floor=self.preprocessing.noise_floor)
        frames = self.encoders[0].frames(self.preprocessing.apply(waveform, kernels), floored_kernels)
        if mask_seed is not None:
            frames = apply_spec_augment(frames, mask_seed)
        return self.encoders[0].to_windows(frames, self.uses_reflect_padding)

    def compute_features(
        self, modality: int, inputs: ModalityInput, batch_size: tf.Tensor, kernels: Kernels
    ) -> tf.Tensor:
        if not isinstance(inputs, PackedWindows):
            return inputs
        packed = pooling.pad_to_one_window(inputs)
        sums = pooling.compute_sums(self.get_encoder(modality), packed, batch_size, kernels)
        return pooling.compute_features(sums)

    def embed(
        self, inputs: Sequence[ModalityInput], batch_size: tf.Tensor, kernels: Kernels = DEFAULT_KERNELS
    ) -> tf.Tensor:
        """Returns the embedding [examples, 128], from the modalities that are present in each example."""
        raise NotImplementedError

    def compute_hidden(self, embedding: tf.Tensor) -> tf.Tensor:
        """Returns the input of `output_layer`, [examples, hidden_size]."""
        return embedding

    def compute_raw_score(self, hidden: tf.Tensor) -> tf.Tensor:
        return tf.reshape(self.output_layer.apply_dense(hidden), [-1, *self.raw_shape])

    def get_head_weights(self) -> dict[str, keras.Variable]:
        raise NotImplementedError

    def get_tuned_encoder_weights(self) -> list[keras.Variable]:
        raise NotImplementedError

    def compute_scores(self, features: Sequence[tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        """Maps each modality's features to raw scores [examples, ...] and embeddings [examples, 128]."""
        embedding = self.embed(features, tf.shape(features[0])[0])
        return self.compute_raw_score(self.compute_hidden(embedding)), embedding

    def score_with_novelty(
        self, modality_sums: Sequence[tf.Tensor], allow_unfamiliar: tf.Tensor | bool
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Returns the outputs of `compute_scores`, and a mask [examples, modalities] of unfamiliar inputs.

        Unless `allow_unfamiliar` is true, an unfamiliar input is treated as missing.
        """
        masked_features, masks = [], []
        for sums, detector in zip(modality_sums, self.novelty_detectors, strict=True):
            features = pooling.compute_features(sums)
            masks.append(detector.is_unfamiliar(features, sums[:, 0] / self.encoders[0].frames_per_second))
            masked_features.append(features * tf.cast(~masks[-1] | allow_unfamiliar, tf.float32)[:, None])
        return *self.compute_scores(masked_features), tf.stack(masks, axis=1)

    def get_encoder_weights(self) -> dict[str, keras.Variable]:
        return {
            f"encoder{index}.{name}": weight
            for index, encoder in enumerate(self.encoders)
            for name, weight in encoder.stored_weights().items()
        }

    def get_scoring_weights(self) -> dict[str, keras.Variable]:
        """Returns every weight that a score depends on, by its stored name, which must never change."""
        return self.get_head_weights() | self.get_encoder_weights()

    def get_stored_weights(self) -> dict[str, keras.Variable]:
        layers = {
            f"{NOVELTY_WEIGHT_PREFIX}{index}": layer for index, layer in enumerate(self.novelty_detectors)
        }
        return self.get_scoring_weights() | get_named_weights(layers)


class ProbeNetwork(Network):
    """Each dimension of the embedding is a partial sum of the probe's score, or of one class's score.

    The output layer adds them up, so a loss on any dimension acts on the score.
    """

    hidden_size = EMBEDDING_SIZE
    uses_reflect_padding = True

    def __init__(
        self,
        factory: EncoderFactory,
        modality_count: int,
        preprocessing: Preprocessing,
        raw_shape: Shape,
        direction_count: int | None = None,
    ) -> None:
        """`direction_count` is that of stored weights. By default there is one direction per score."""
        super().__init__([factory()], modality_count, preprocessing, raw_shape)
        feature_count, score_count = pooling.get_feature_count(self.encoders[0]), math.prod(raw_shape)
        self.readouts = [
            Readout(feature_count, direction_count or score_count) for _ in range(modality_count)
        ]
        self.output_layer = Affine(EMBEDDING_SIZE, score_count, gain=0.0)

    def embed(
        self, inputs: Sequence[ModalityInput], batch_size: tf.Tensor, kernels: Kernels = DEFAULT_KERNELS
    ) -> tf.Tensor:
        embeddings = [
            self.readouts[modality].embed(self.compute_features(modality, batch, batch_size, kernels))
            for modality, batch in enumerate(inputs)
        ]
        return tf.reduce_sum(embeddings, axis=0)

    def get_head_weights(self) -> dict[str, keras.Variable]:
        readouts = {f"readout{index}": layer for index, layer in enumerate(self.readouts)}
        return get_named_weights({"output": self.output_layer, **readouts})

    def get_tuned_encoder_weights(self) -> list[keras.Variable]:
        return self.encoders[0].tuned_weights()


class PaperNetwork(Network):
    hidden_size = 96
    uses_reflect_padding = False

    def __init__(
        self,
        factory: EncoderFactory,
        modality_count: int,
        preprocessing: Preprocessing,
        raw_shape: Shape = (),
    ) -> None:
        # The construction order of the layers determines their initial weights under a seed.
        encoders, projections = [], []
        for _ in range(modality_count):
            encoders.append(factory())
            if encoders[-1].needs_projection:
                projections.append(Affine(encoders[-1].layer_sizes[-1], EMBEDDING_SIZE, gain=1.0))
        super().__init__(encoders, modality_count, preprocessing, raw_shape)
        self.standardisers = [Standardiser(encoder.layer_sizes[-1]) for encoder in encoders]
        self.projections = projections
        self.hidden_layer = Affine(EMBEDDING_SIZE, self.hidden_size, gain=1.0)
        self.output_layer = Affine(self.hidden_size, math.prod(raw_shape), gain=1.0)

    def embed(
        self, inputs: Sequence[ModalityInput], batch_size: tf.Tensor, kernels: Kernels = DEFAULT_KERNELS
    ) -> tf.Tensor:
        embeddings = []
        for modality, batch in enumerate(inputs):
            embedding, is_present = _pool_last_layer(self.encoders[modality], batch, batch_size, kernels)
            embedding = self.standardisers[modality].standardise_features(embedding)
            if self.projections:
                embedding = self.projections[modality].apply_dense(embedding)
            embeddings.append(tf.where(is_present[:, None], embedding, tf.float32.min))
        maximum = tf.reduce_max(embeddings, axis=0)
        return tf.where(maximum == tf.float32.min, 0.0, maximum)

    def compute_hidden(self, embedding: tf.Tensor) -> tf.Tensor:
        return tf.nn.relu(self.hidden_layer.apply_dense(embedding))

    def get_head_weights(self) -> dict[str, keras.Variable]:
        layers = {"hidden": self.hidden_layer, "output": self.output_layer}
        layers |= {f"encoder{index}.projection": layer for index, layer in enumerate(self.projections)}
        layers |= {f"standardiser{index}": layer for index, layer in enumerate(self.standardisers)}
        return get_named_weights(layers)

    def get_tuned_encoder_weights(self) -> list[keras.Variable]:
        return [weight for encoder in self.encoders for weight in encoder.trainable_weights]


HEADS: dict[str, Callable[..., Network]] = {"paper": PaperNetwork, "probe": ProbeNetwork}


class Readout(keras.layers.Layer):
    """One modality's term of a probe's embedding. `gain` scales the features to a total variance of 1."""

    def __init__(self, feature_count: int, direction_count: int) -> None:
        super().__init__()
        add_buffer = functools.partial(self.add_weight, initializer="zeros", trainable=False)
        self.mean = add_buffer((feature_count,), name="mean")
        self.gain = add_buffer((feature_count,), name="gain")
        self.direction = add_buffer((direction_count, feature_count), name="direction")
        self.projection = Affine(direction_count * PARTIAL_SUM_COUNT, EMBEDDING_SIZE, gain=0.0)
        self.projection.kernel.assign(_assign_partial_sums(direction_count))
        self.projection.bias.trainable = False  # a constant would lower the rr loss, and change no ranking
        self.built = True

    def embed(self, features: tf.Tensor) -> tf.Tensor:
        direction_count, feature_count = self.direction.shape
        terms = (features - self.mean)[:, None] * (self.gain * self.direction)
        if padding := -feature_count % PARTIAL_SUM_COUNT:
            terms = tf.pad(terms, [[0, 0], [0, 0], [0, padding]])
        groups = tf.reshape(terms, [-1, terms.shape[2] // PARTIAL_SUM_COUNT, PARTIAL_SUM_COUNT])
        sums = tf.reshape(tf.reduce_sum(groups, axis=1), [-1, direction_count * PARTIAL_SUM_COUNT])
        # This factor gives each dimension the scale of the whole score.
        embedding = self.projection.apply_dense(sums * EMBEDDING_SIZE)
        return embedding * tf.cast(pooling.is_present(features), tf.float32)[:, None]


class Standardiser(keras.layers.Layer):
    """Subtracts a fixed mean, and multiplies by a fixed scalar. It is the identity until it is fitted."""

    def __init__(self, feature_count: int) -> None:
        super().__init__()
        self.mean = self.add_weight((feature_count,), "zeros", trainable=False, name="mean")
        self.gain = self.add_weight((), "ones", trainable=False, name="gain")
        self.built = True

    def standardise_features(self, features: tf.Tensor) -> tf.Tensor:
        return (features - self.mean) * self.gain


class NoveltyDetector(keras.layers.Layer):
    """Flags features whose distance from `mean`, overall or along one of `directions`, exceeds `limit`.

    Each direction detects one distortion. `limit` is infinite until the detector is fitted.
    """

    def __init__(self, feature_count: int) -> None:
        super().__init__()
        self.mean = self.add_weight((feature_count,), "zeros", trainable=False, name="mean")
        self.gain = self.add_weight((feature_count,), "zeros", trainable=False, name="gain")
        self.directions = self.add_weight(
            (len(DISTORTIONS), feature_count), "zeros", trainable=False, name="directions"
        )
        self.limit = self.add_weight((), keras.initializers.Constant(math.inf), trainable=False, name="limit")
        self.built = True

    def is_unfamiliar(self, features: tf.Tensor, seconds: tf.Tensor) -> tf.Tensor:
        distance = compute_novelty_distance(features, seconds, self.mean, self.gain)
        distortion = tf.reduce_max(tf.matmul(features - self.mean, self.directions, transpose_b=True), axis=1)
        return (tf.maximum(distance, distortion) > self.limit) & (seconds > 0)

    @property
    def is_fitted(self) -> bool:
        return math.isfinite(self.limit.numpy())


def build_network(
    settings: Settings, modality_count: int, reference_spectrum: tuple[float, ...] = (), raw_shape: Shape = ()
) -> Network:
    encoder_class = get_encoder_class(settings.encoder)
    options = {"depth": settings.depth} if registry.ENCODERS[settings.encoder].supports_depth else {}
    return HEADS[settings.head](
        lambda: encoder_class.create(settings.weights, settings.width, Path(settings.cache_dir), **options),
        modality_count,
        Preprocessing(
            settings.normalise_level,
            settings.drop_pauses,
            reference_spectrum,
            drop_beeps=settings.drop_pauses,
        ),
        raw_shape,
    )


def get_encoder_class(name: str) -> type[Encoder]:
    return registry.ENCODERS[name].implementation or _BUILT_IN_ENCODERS[name]


@contextlib.contextmanager
def use_random_seed(seed: int) -> Iterator[None]:
    """Seeds the global generators, from which Keras draws initial weights, and restores them on exit."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    keras.utils.set_random_seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def compute_novelty_distance(
    features: tf.Tensor, seconds: tf.Tensor, mean: tf.Tensor, gain: tf.Tensor
) -> tf.Tensor:
    """Returns the root mean square of the standardised features, scaled down for short recordings."""
    mean_square = tf.reduce_mean(tf.square((features - mean) * gain), axis=1)
    return tf.sqrt(mean_square * seconds / (seconds + _SHORT_RECORDING_SECONDS))


def build_averaging_kernel(score_count: int) -> np.ndarray:
    """Returns the kernel [128, scores] that recovers a probe's scores from its initial embedding."""
    return np.eye(score_count)[np.arange(EMBEDDING_SIZE) % score_count] / EMBEDDING_SIZE


def _assign_partial_sums(score_count: int) -> np.ndarray:
    """Returns a 0/1 kernel that spreads score i's partial sums over the dimensions i, i + score_count, ..."""
    dimensions = [
        np.resize(np.arange(index, EMBEDDING_SIZE, score_count), PARTIAL_SUM_COUNT)
        for index in range(score_count)
    ]
    return np.eye(EMBEDDING_SIZE)[np.concatenate(dimensions)]


def _pool_last_layer(
    encoder: Encoder, inputs: ModalityInput, batch_size: tf.Tensor, kernels: Kernels
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns each example's mean over its windows, weighted by unpadded frames, and whether it has any."""
    if not isinstance(inputs, PackedWindows):
        return inputs[:, pooling.get_last_layer_slice(encoder)], pooling.is_present(inputs)
    windows, real_frames, group_indices = pooling.pad_to_one_window(inputs)
    outputs = tf.cast(encoder.layer_outputs(windows, real_frames, kernels)[-1].values[:, 0], tf.float32)
    frame_counts, example_indices = tf.cast(real_frames, tf.float32), group_indices[:, 0]
    totals = tf.math.unsorted_segment_sum(frame_counts, example_indices, batch_size)
    weights = tf.math.divide_no_nan(frame_counts, tf.gather(totals, example_indices))
    return tf.math.unsorted_segment_sum(outputs * weights[:, None], example_indices, batch_size), totals > 0
