"""The Keras model that `fit()` trains, with its `train_step` and its optimizer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from asthma_tf.config.settings import Settings
from asthma_tf.encoders.base import Affine
from asthma_tf.encoders.kernels import DEFAULT_KERNELS, Kernels
from asthma_tf.model import losses
from asthma_tf.model.network import EMBEDDING_SIZE, Network
from asthma_tf.tasks import BINARY, Task


class Classifier(keras.Model):
    """Compiled on construction. `category_counts` has an entry per metadata column that --aux predicts."""

    train_function: Callable[..., dict[str, tf.Tensor]] | None

    def __init__(
        self,
        network: Network,
        settings: Settings,
        category_counts: Sequence[int] = (),
        kernels: Kernels = DEFAULT_KERNELS,
        task: Task = BINARY,
    ) -> None:
        super().__init__()
        self.network = network
        self.settings = settings
        self.kernels = kernels
        self.task = task
        # A variable, so that all folds reuse one traced step. For a binary task, the positive class's weight.
        self.class_weights = self.add_weight(network.raw_shape, "ones", trainable=False)
        # The fraction of --ssl_weight that the gradient uses, which rises during --ssl_warmup.
        self.ssl_fraction = self.add_weight((), "ones", trainable=False)
        self.metadata_outputs = [Affine(network.hidden_size, count, gain=1.0) for count in category_counts]
        layer_count = 2 if "norm" in settings.objectives else 0
        self.pair_projection = [Affine(EMBEDDING_SIZE, EMBEDDING_SIZE, gain=1.0) for _ in range(layer_count)]
        self.built = True

        optimizer = FusedAdam(settings.head_learning_rate, settings.learning_rate, self._get_tuned_weights())
        optimizer.build(self.get_trained_weights())
        # XLA would recompile for each window count, and is far slower on a CPU.
        self.compile(optimizer=optimizer, jit_compile=False, auto_scale_loss=False)

    def get_auxiliary_weights(self) -> list[keras.Variable]:
        """Returns the weights that only the losses use."""
        layers = [*self.metadata_outputs, *self.pair_projection]
        return [weight for layer in layers for weight in layer.weights]

    def get_trained_weights(self) -> list[keras.Variable]:
        head_weights = [weight for weight in self.network.get_head_weights().values() if weight.trainable]
        return [*self._get_tuned_weights(), *head_weights, *self.get_auxiliary_weights()]

    def make_train_function(self, force: bool = False) -> None:
        """Traces the step once, for the iterator's spec. Keras would trace again for a second window count.

        This and the next override also make `fit()` work on several replicas (Keras issues 20329 and 20585).
        """

        def run_step(iterator: Iterator[dict[str, Any]]) -> dict[str, tf.Tensor]:
            strategy = self.distribute_strategy
            terms = strategy.run(self.train_step, (next(iterator),))
            return {name: strategy.reduce("MEAN", term, axis=None) for name, term in terms.items()}

        if force or self.train_function is None:
            self.train_function = tf.function(run_step, autograph=False)

    def _maybe_symbolic_build(self, *_: Any, **__: Any) -> None:
        """Skips Keras's build, which concatenates the replicas' batches, whose shapes differ."""

    def train_step(self, batch: dict[str, Any]) -> dict[str, tf.Tensor]:
        weights = self.get_trained_weights()
        variables = [weight.value for weight in weights]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(variables)
            terms = self.compute_loss_terms(batch)
            loss = terms["loss"] - (1 - self.ssl_fraction) * self.settings.ssl_weight * terms.get("ssl", 0.0)
            # The replicas' gradients are summed.
            loss = self.optimizer.scale_loss(loss / self.distribute_strategy.num_replicas_in_sync)
        self.optimizer.apply(tape.gradient(loss, variables, unconnected_gradients="zero"), weights)
        return terms

    def compute_loss_terms(self, batch: dict[str, Any]) -> dict[str, tf.Tensor]:
        """Returns equation 1 under "loss", and each of its unweighted terms."""
        settings, labels = self.settings, batch["label"]
        embedding, *views = (
            self.network.embed(inputs, tf.size(labels), self.kernels)
            for inputs in (batch["inputs"], *batch.get("views", ()))
        )
        hidden = self.network.compute_hidden(embedding)
        raw_scores = self.network.compute_raw_score(hidden) + batch.get("offset", 0.0)
        total = self.task.compute_loss(labels, raw_scores, tf.convert_to_tensor(self.class_weights))
        terms = {"supervised": total}
        if settings.objectives:
            by_batch = list(map(self._compute_objective_terms, self._split_step(embedding, labels, views)))
            terms |= {name: tf.reduce_mean([row[name] for row in by_batch]) for name in by_batch[0]}
            total += settings.ssl_weight * terms["ssl"]
        if settings.aux != "none":
            features = losses.reverse_gradient(hidden) if settings.aux == "gradient_reversal" else hidden
            logits = [layer.apply_dense(features) for layer in self.metadata_outputs]
            terms["metadata"] = losses.compute_metadata_loss(batch["metadata"], logits)
            total += losses.METADATA_WEIGHT * terms["metadata"]
        return {"loss": total, **terms}

    def _get_tuned_weights(self) -> list[keras.Variable]:
        return [] if self.settings.freeze_encoder else self.network.get_tuned_encoder_weights()

    def _split_step(
        self, embedding: tf.Tensor, labels: tf.Tensor, views: Sequence[tf.Tensor]
    ) -> list[losses.Step]:
        """Returns each batch of a step. Two are centred together, so that no loss depends on a constant."""
        batch_count, embeddings = self.settings.batches_per_step, [embedding, *views]
        if batch_count > 1:
            embeddings = [values - tf.reduce_mean(embedding, axis=0) for values in embeddings]
        batches = zip(*(tf.split(values, batch_count) for values in (labels, *embeddings)), strict=True)
        return [
            losses.Step(
                batch_embedding, batch_labels, batch_views, self.settings.rr_lambda, self.pair_projection
            )
            for batch_labels, batch_embedding, *batch_views in batches
        ]

    def _compute_objective_terms(self, step: losses.Step) -> dict[str, tf.Tensor]:
        """Returns each objective's loss under its name, any terms that it logs, and the sum under "ssl"."""
        terms = {}
        for name in self.settings.objectives:
            loss = losses.get_objective(name)(step)
            logged_terms = dict(loss) if isinstance(loss, Mapping) else {"loss": loss}
            terms[name] = logged_terms.pop("loss")
            terms |= logged_terms
        return terms | {"ssl": sum(terms[name] for name in self.settings.objectives)}


class FusedAdam(keras.optimizers.Optimizer):
    """Computes the updates of Keras's Adam in one pass over memory instead of about ten."""

    BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-7

    def __init__(self, head_rate: float, encoder_rate: float, encoder_weights: list[keras.Variable]) -> None:
        super().__init__(learning_rate=head_rate)
        self._encoder_rate_scale = encoder_rate / head_rate
        self._encoder_ids = frozenset(map(id, encoder_weights))

    def build(self, variables: list[keras.Variable]) -> None:
        super().build(variables)
        self._means, self._squares = self.add_optimizer_variables(variables, ["mean", "square"])
        self._rate_scales = [
            self._encoder_rate_scale if id(weight) in self._encoder_ids else 1.0 for weight in variables
        ]

    def get_moments(self, weight: keras.Variable) -> tuple[keras.Variable, keras.Variable]:
        index = self._get_variable_index(weight)
        return self._means[index], self._squares[index]

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: tf.Tensor) -> None:
        index = self._get_variable_index(variable)
        step = tf.cast(self.iterations + 1, tf.float32)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=self._means[index].value.handle,
            v=self._squares[index].value.handle,
            beta1_power=tf.pow(self.BETA_1, step),
            beta2_power=tf.pow(self.BETA_2, step),
            lr=tf.cast(learning_rate, tf.float32) * self._rate_scales[index],
            beta1=self.BETA_1,
            beta2=self.BETA_2,
            epsilon=self.EPSILON,
            grad=gradient,
        )
