"""Ridge regression for far more features than examples, with the penalty chosen by leave-one-group-out.

It needs no TensorFlow, and holds the features of at most `MAX_BASIS_SIZE` examples and the view differences.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from scipy import linalg, sparse
from sklearn.linear_model import ridge_regression

# The solution is exact up to this many examples. With more, all of them are fitted in the subspace that a
# sample of this size spans (Nystrom's method).
MAX_BASIS_SIZE = 2048
MAX_DIFFERENCE_COUNT = 768  # halving it lowers the score by 0.003 on clean speech, 0.006 on other phones
_ALPHAS = np.logspace(-1.5, 2, 15)  # the candidate L2 penalties, as multiples of the features' total variance
# This fraction of a block's mean deviation is added to each deviation, to bound a constant feature's gain.
_DEVIATION_FLOOR = 0.1
_JITTER = 1e-7
_MATMUL_CHUNK_SIZE = 256  # in rows
_ELEMENTWISE_CHUNK_SIZE = 16  # in rows, which fit in the CPU cache

FeatureReader = Callable[[np.ndarray], np.ndarray]  # indices -> a new float32 array [indices, features]


@dataclasses.dataclass(frozen=True)
class FeatureStatistics:
    mean: np.ndarray
    deviation: np.ndarray
    block_sizes: Sequence[int]  # each layer has a block of means and a block of deviations

    @property
    def gain(self) -> np.ndarray:
        """The factor that standardises each feature, or 0 for a constant block."""
        scale = self.deviation + _DEVIATION_FLOOR * self._compute_block_means(self.deviation)
        return np.divide(1, scale, out=np.zeros_like(scale), where=scale > 0)

    def compute_balanced_gain(self, block_weights: Sequence[float]) -> np.ndarray:
        """Returns a gain that divides a total variance of 1 among the blocks by `block_weights`."""
        gain, sizes = self.gain, np.repeat(self.block_sizes, self.block_sizes)
        variance = self._compute_block_means((self.deviation * gain) ** 2) * sizes
        target_variance = np.repeat(np.divide(block_weights, sum(block_weights)), self.block_sizes)
        return gain * np.sqrt(target_variance / np.maximum(variance, 1e-12))

    def _compute_block_means(self, values: np.ndarray) -> np.ndarray:
        starts = np.cumsum([0, *self.block_sizes[:-1]])
        return np.repeat(np.add.reduceat(values, starts) / self.block_sizes, self.block_sizes)


@dataclasses.dataclass(frozen=True)
class ViewDifferences:
    """The features of degraded views minus those of clean views, to which a score should be invariant.

    Each difference is an extra, uncentred row with target 0, which is held out together with its group.
    """

    values: np.ndarray  # float32 [up to MAX_DIFFERENCE_COUNT, features]
    group_ids: np.ndarray
    weight: float = 1.0  # of all differences, relative to all examples


@dataclasses.dataclass(frozen=True)
class RidgeSolution:
    """An example's score is `direction @ ((features - mean) * gain)`."""

    direction: np.ndarray  # [features], or [targets, features]
    held_out_scores: np.ndarray  # each example's score from the fit that excludes its group
    alpha: float
    # bool [examples] -> every example's score from a fit on that subset, with the same scaling and alpha
    refit_subset: Callable[[np.ndarray], np.ndarray]


def compute_feature_statistics(
    read_rows: FeatureReader, weights: np.ndarray, block_sizes: Sequence[int]
) -> FeatureStatistics:
    fractions = (weights / weights.sum()).astype(np.float32)
    origin = read_rows(np.arange(1))[0]  # near the mean, which avoids cancellation in the variance
    mean, mean_square = np.zeros((2, len(origin)))
    for indices in _iterate_chunks(np.arange(len(weights)), _ELEMENTWISE_CHUNK_SIZE):
        chunk = read_rows(indices)
        chunk -= origin
        mean += fractions[indices] @ chunk
        mean_square += fractions[indices] @ np.square(chunk, out=chunk)
    return FeatureStatistics(origin + mean, np.sqrt(np.maximum(mean_square - mean**2, 0)), block_sizes)


def allocate_buffer(feature_count: int) -> np.ndarray:
    return np.empty((MAX_BASIS_SIZE + MAX_DIFFERENCE_COUNT, feature_count), np.float32)


def fit_ridge(
    read_rows: FeatureReader,
    mean: np.ndarray,
    gain: np.ndarray,
    labels: np.ndarray,
    group_ids: np.ndarray,
    weights: np.ndarray,
    differences: ViewDifferences | None = None,
    buffer: np.ndarray | None = None,
    covariates: np.ndarray | None = None,
) -> RidgeSolution:
    """Fits `labels` [examples], or [examples, targets] with one alpha for all targets.

    `mean` must be the features' mean under `weights`. `group_ids` is int [examples].
    Pass a `buffer` from `allocate_buffer` to reuse its memory across fits.
    `covariates` [examples, terms] are fitted without a penalty, and are omitted from every score.
    """
    buffer = allocate_buffer(len(mean)) if buffer is None else buffer
    differences = differences or ViewDifferences(np.zeros((0, len(mean)), np.float32), group_ids[:0])
    example_count, view_count, sqrt_weights = len(labels), len(differences.values), np.sqrt(weights)
    mean, gain = mean.astype(np.float32), gain.astype(np.float32)
    view_gain = gain * np.float32(np.sqrt(differences.weight * weights.sum() / max(view_count, 1)))

    def read_weighted_rows(indices: np.ndarray) -> np.ndarray:
        """Reads examples, and then differences, whose indices start at `example_count` and must be last."""
        example_indices = indices[indices < example_count]
        chunk = read_rows(example_indices)
        for row, sqrt_weight in zip(chunk, sqrt_weights[example_indices].astype(np.float32), strict=True):
            row -= mean
            row *= gain * sqrt_weight
        if len(chunk) == len(indices):
            return chunk
        return np.vstack([chunk, differences.values[indices[len(chunk) :] - example_count] * view_gain])

    row_group_ids = np.concatenate([group_ids, differences.group_ids])
    basis_indices = np.concatenate([_sample_basis_indices(weights), example_count + np.arange(view_count)])
    basis = buffer[: len(basis_indices)]
    for indices in _iterate_chunks(np.arange(len(basis)), _ELEMENTWISE_CHUNK_SIZE):
        basis[indices] = read_weighted_rows(basis_indices[indices])
    projection, coordinates, variances = _fit_principal_axes(basis, read_weighted_rows, len(row_group_ids))

    label_matrix = labels.reshape(example_count, -1)
    centred_labels = label_matrix - np.average(label_matrix, axis=0, weights=weights)
    targets = np.pad(sqrt_weights[:, None] * centred_labels, [(0, view_count), (0, 0)])
    # An orthonormal basis of the unpenalised terms, which are projected out of the targets and features.
    terms = (
        np.ones((example_count, 1))
        if covariates is None
        else np.column_stack([np.ones(example_count), covariates])
    )
    fixed_basis = np.pad(linalg.orth(sqrt_weights[:, None] * terms, 1e-8), [(0, view_count), (0, 0)])
    design = coordinates
    if covariates is not None:
        targets = targets - fixed_basis @ (fixed_basis.T @ targets)
        design = coordinates - fixed_basis @ (fixed_basis.T @ coordinates)
        variances, rotation = np.linalg.eigh(design.T @ design)
        projection, coordinates, design = (matrix @ rotation for matrix in (projection, coordinates, design))
    inverses = 1 / (variances[:, None] + _ALPHAS)  # [axes, alphas]
    coefficients = inverses[..., None] * (design.T @ targets.astype(design.dtype))[:, None]
    errors = _compute_held_out_errors(design, inverses, coefficients, targets, fixed_basis, row_group_ids)
    # The expected error on a degraded recording is the error on the clean recording plus the score's shift.
    squared_errors = np.sum(errors**2, axis=2)
    best_index = np.argmin(
        squared_errors[:example_count].sum(0) + squared_errors[example_count:].sum(0) / differences.weight
    )

    held_out = (
        _compute_held_out_scores(
            coordinates,
            design * inverses[:, best_index],
            coefficients[:, best_index],
            errors[:, best_index],
            row_group_ids,
        )[:example_count]
        / sqrt_weights[:, None]
    )
    # A fit without a group centres the features on the mean of the other groups.
    group_sums = np.column_stack([np.bincount(group_ids, weights * column) for column in held_out.T])
    held_out += (group_sums / (weights.sum() - np.bincount(group_ids, weights))[:, None])[group_ids]
    direction = (projection @ coefficients[:, best_index]).T.astype(np.float32) @ basis
    direction, alpha = direction.reshape(*labels.shape[1:], -1), float(_ALPHAS[best_index])

    def refit_subset(is_train: np.ndarray) -> np.ndarray:
        is_train_row = np.isin(row_group_ids, group_ids[is_train])
        design_matrix = design[is_train_row].astype(float)
        if not design_matrix.size:  # the subset lacks this modality, or the features are constant
            return np.zeros(labels.shape)
        subset_coefficients = np.atleast_2d(ridge_regression(design_matrix, targets[is_train_row], alpha))
        scores = coordinates[:example_count] @ subset_coefficients.T.astype(coordinates.dtype)
        return (scores / sqrt_weights[:, None]).reshape(labels.shape)

    return RidgeSolution(direction, held_out.reshape(labels.shape), alpha, refit_subset)


def _sample_basis_indices(weights: np.ndarray) -> np.ndarray:
    if len(weights) <= MAX_BASIS_SIZE:
        return np.arange(len(weights))
    rng = np.random.default_rng(0)
    return rng.choice(len(weights), MAX_BASIS_SIZE, replace=False, p=weights / weights.sum())


def _fit_principal_axes(
    basis: np.ndarray, read_rows: FeatureReader, row_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the projection [basis rows, axes], the coordinates [row_count, axes] and the axis variances."""
    variances, eigenvectors = np.linalg.eigh((basis @ basis.T).astype(float))
    is_nonzero = variances > 1e-6 * max(variances[-1], 1e-12)
    variances, eigenvectors = variances[is_nonzero], eigenvectors[:, is_nonzero]
    projection = eigenvectors / np.sqrt(variances)
    if len(basis) == row_count:
        return projection, eigenvectors * np.sqrt(variances), variances

    coordinates = np.empty((row_count, len(variances)), np.float32)
    for indices in _iterate_chunks(np.arange(row_count), _MATMUL_CHUNK_SIZE):
        coordinates[indices] = (read_rows(indices) @ basis.T) @ projection
    variances, rotation = np.linalg.eigh((coordinates.T @ coordinates).astype(float))
    for indices in _iterate_chunks(np.arange(row_count), _MATMUL_CHUNK_SIZE):
        coordinates[indices] = coordinates[indices] @ rotation
    return projection @ rotation, coordinates, variances


def _compute_held_out_errors(
    coordinates: np.ndarray,
    inverses: np.ndarray,
    coefficients: np.ndarray,
    targets: np.ndarray,
    fixed_basis: np.ndarray,
    group_ids: np.ndarray,
) -> np.ndarray:
    """Returns the leave-one-group-out errors [rows, alphas, targets] without refitting.

    A group's errors are (I - H)^-1 times its residuals, where H is its block of the hat matrix.
    """
    errors = np.empty((len(targets), len(_ALPHAS), targets.shape[1]))
    order = np.argsort(group_ids, kind="stable")
    _, starts, group_sizes = np.unique(group_ids[order], return_index=True, return_counts=True)
    for size in np.unique(group_sizes):
        for chunk_starts in _iterate_chunks(starts[group_sizes == size], max(1, _MATMUL_CHUNK_SIZE // size)):
            indices = order[chunk_starts[:, None] + np.arange(size)]  # [groups, size]
            group_rows = coordinates[indices].astype(float)
            residuals = targets[indices][:, :, None] - np.tensordot(group_rows, coefficients, 1)
            # The jitter keeps a block regular if its group alone has some value of a covariate.
            centring_matrix = (1 + _JITTER) * np.eye(size) - fixed_basis[indices] @ fixed_basis[indices].mT
            for alpha_index, inverse in enumerate(inverses.T):
                block = centring_matrix - (group_rows * inverse) @ group_rows.transpose(0, 2, 1)
                errors[indices, alpha_index] = np.linalg.solve(block, residuals[:, :, alpha_index])
    return errors


def _compute_held_out_scores(
    coordinates: np.ndarray,
    leverages: np.ndarray,
    coefficients: np.ndarray,
    errors: np.ndarray,
    group_ids: np.ndarray,
) -> np.ndarray:
    """Returns [rows, targets]. Excluding a group subtracts `errors @ leverages` from `coefficients`."""
    scores = coordinates @ coefficients
    for index, column in enumerate(errors.T):
        changes = sparse.csr_array((column, (group_ids, np.arange(len(column))))) @ leverages
        scores[:, index] -= np.einsum("ij,ij->i", coordinates, changes[group_ids])
    return scores


def _iterate_chunks(values: np.ndarray, size: int) -> Iterator[np.ndarray]:
    return (values[start : start + size] for start in range(0, len(values), size))
