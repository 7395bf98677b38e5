"""The self-supervised and auxiliary losses, in float32. Equation numbers refer to the paper."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from asthma_tf.config import registry
from asthma_tf.encoders.base import Affine

METADATA_WEIGHT = 0.2
_REVERSAL_SCALE = 0.1

# A scalar loss, or a mapping with the loss under "loss" and further terms to log.
type Loss = tf.Tensor | Mapping[str, tf.Tensor]


@dataclasses.dataclass(frozen=True)
class Step:
    """The argument of an objective: one encoded batch."""

    embedding: tf.Tensor  # the paper's `h`, [batch, 128]
    labels: tf.Tensor  # float32 [batch]
    views: Sequence[tf.Tensor]  # the embeddings of two augmented views, if the objective requires them
    off_diagonal_weight: float
    pair_projection: Sequence[Affine]  # for --ssl=norm

    @property
    def halves(self) -> list[tf.Tensor]:
        """Two halves of `embedding`. In a same-class batch, their rows i form a same-class pair."""
        return tf.split(self.embedding, 2)


def get_objective(name: str) -> Callable[[Step], Loss]:
    """Returns the loss function of `--ssl=name`."""
    built_in_objectives = {"rr": compute_rr_loss, "norm": compute_norm_loss, "barlow": compute_barlow_loss}
    return registry.OBJECTIVES[name].implementation or built_in_objectives[name]


def compute_rr_loss(step: Step) -> Loss:
    """Returns the redundancy reduction loss of equation 2, and its two terms."""
    on_diagonal, off_diagonal = compute_redundancy_terms(compute_cross_correlation(*step.halves))
    loss = on_diagonal + step.off_diagonal_weight * off_diagonal
    return {"loss": loss, "on_diagonal": on_diagonal, "off_diagonal": off_diagonal}


def compute_barlow_loss(step: Step) -> Loss:
    """Returns the Barlow Twins loss (Zbontar et al., 2021). A pair is one recording, so it is centred."""
    centred_views = [view - tf.reduce_mean(view, axis=0) for view in step.views]
    on_diagonal, off_diagonal = compute_redundancy_terms(compute_cross_correlation(*centred_views))
    return on_diagonal + step.off_diagonal_weight * off_diagonal


def compute_norm_loss(step: Step) -> Loss:
    """Returns the mean squared distance between the first half and a projection of the second."""
    first_half, second_half = step.halves
    hidden_layer, output_layer = step.pair_projection
    projected = output_layer.apply_dense(tf.nn.relu(hidden_layer.apply_dense(second_half)))
    return tf.reduce_mean(tf.reduce_sum(tf.square(first_half - projected), axis=1))


def compute_cross_correlation(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """Returns the matrix C [D, D] of equation 2a, for `a` and `b` of shape [pairs, D].

    The columns are not centred, unlike in Barlow Twins. With random pairs, the centred loss has
    the same expected value for every encoder, so its gradient would be pure noise.
    """
    return tf.matmul(tf.math.l2_normalize(a, axis=0), tf.math.l2_normalize(b, axis=0), transpose_a=True)


def compute_redundancy_terms(correlation: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the on-diagonal and off-diagonal sums of equation 2b."""
    diagonal = tf.linalg.diag_part(correlation)
    off_diagonal = tf.linalg.set_diag(correlation, tf.zeros_like(diagonal))
    return tf.reduce_sum(tf.square(1 - diagonal)), tf.reduce_sum(tf.square(off_diagonal))


def compute_metadata_loss(categories: tf.Tensor, column_logits: Sequence[tf.Tensor]) -> tf.Tensor:
    """Returns the cross-entropy, averaged over columns. `categories` [batch, columns] is -1 if missing."""
    column_losses = []
    for indices, logits in zip(tf.unstack(categories, axis=1), column_logits, strict=True):
        targets = tf.one_hot(indices, logits.shape[1])
        column_losses.append(tf.reduce_mean(tf.reduce_sum(-targets * tf.nn.log_softmax(logits), axis=1)))
    return tf.add_n(column_losses) / len(column_losses)


@tf.custom_gradient
def reverse_gradient(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
    return tf.identity(x), lambda gradient: -_REVERSAL_SCALE * gradient
