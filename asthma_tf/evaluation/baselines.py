"""Ridge baselines that predict the label from metadata or recording conditions alone."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
from scipy import optimize, stats
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.model_selection import GroupKFold, cross_val_predict

from asthma_tf.data import splits, visits
from asthma_tf.evaluation.association import Stratification, StratificationSet, stratify_by_value
from asthma_tf.evaluation.evidence import MEASUREMENT_COLUMNS, Evidence, FoldResult, aggregate_traits
from asthma_tf.evaluation.matching import build_spline_terms
from asthma_tf.metrics import intervals
from asthma_tf.metrics.intervals import Interval
from asthma_tf.metrics.registry import Metric
from asthma_tf.metrics.units import Unit, compute_person_weights
from asthma_tf.metrics.variance import Estimate, Sample

_FOLD_COUNT = 5
_PROPERTY_TITLES = {"seconds": "length", "level_db": "level", "sample_rate": "sample rate", "date": "date"}
_RIDGE_STRENGTHS = np.logspace(-2, 3, 8)
_MAX_INDICATORS = 100
_MAX_STRATIFICATIONS = 40
# Irrelevant columns would add noise, so only those that are associated with the target are selected.
_FALSE_DISCOVERY_RATE = 0.1
_SELECTION_ROUNDS = 3
_MAX_INTERACTING_BLOCKS, _MAX_INTERACTING_TERMS = 4, 4


@dataclasses.dataclass(frozen=True)
class Coefficients:
    """One fit of the combined baseline: a linear model of the label on the metadata and the audio."""

    intercept: float
    metadata_score: float  # a ridge regression of the label on the metadata
    metadata_imitation: float  # a ridge regression of the audio's score on the metadata
    audio_score: float  # the model's logit or estimate, clipped to its 1st and 99th percentiles


@dataclasses.dataclass(frozen=True)
class Combination:
    coefficients: list[Coefficients]  # by fit
    scores: pd.DataFrame  # for each test person: their `fit`, the three terms, and `combined`


@dataclasses.dataclass(frozen=True)
class BaselineScores:
    """Every array is in the order of `Evidence.units`."""

    # Any of metadata, all_metadata, recording, background, time and combined, each minus `means`.
    baselines: dict[str, np.ndarray]
    columns: dict[str, np.ndarray]  # from each metadata column alone
    fit_indices: np.ndarray  # the index of the fit that scored each unit; two fits' scores differ in scale
    means: np.ndarray  # the mean label of that fit's training and validation units
    combination: Combination | None


@dataclasses.dataclass(frozen=True)
class _Split:
    """The indices of the `units` that fit the baselines, blend one with the model, and test them."""

    units: pd.DataFrame
    train: np.ndarray
    validation: np.ndarray  # the model's scores of these are out of sample
    test: np.ndarray

    @property
    def person_indices(self) -> np.ndarray:
        return pd.factorize(self.units["participant"])[0]

    @property
    def labels(self) -> np.ndarray:
        return self.units["label"].to_numpy(float)

    @property
    def mean_label(self) -> float:
        fitted_units = self.units.iloc[np.union1d(self.train, self.validation)]
        return float(np.average(fitted_units["label"], weights=compute_person_weights(fitted_units)))


def fit_baselines(evidence: Evidence) -> BaselineScores:
    if evidence.has_training_people:
        fit_splits = [_build_fold_split(fold, evidence) for fold in evidence.folds]
        order = np.arange(len(evidence.units))
    else:
        fit_splits = list(_split_test_set(evidence))
        order = np.argsort(np.concatenate([split.test for split in fit_splits]))

    def concatenate_scores(by_split: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
        return {name: np.concatenate([scores[name] for scores in by_split])[order] for name in by_split[0]}

    fit_indices = np.repeat(np.arange(len(fit_splits)), [len(split.test) for split in fit_splits])[order]
    means = np.array([split.mean_label for split in fit_splits])[fit_indices]
    scores = concatenate_scores([_predict_from_recordings(split, evidence) for split in fit_splits])
    column_scores = concatenate_scores([_predict_from_each_column(split, evidence) for split in fit_splits])
    combination = None
    columns, omitted_columns = evidence.metadata.baseline_columns, evidence.metadata.omitted
    if omitted_columns:
        fits = [_predict_from_metadata(split, evidence, [*columns, *omitted_columns]) for split in fit_splits]
        scores["all_metadata"] = concatenate_scores([fit_scores for fit_scores, _ in fits])["metadata"]
    if columns:
        fits = [_predict_from_metadata(split, evidence, columns) for split in fit_splits]
        terms = concatenate_scores([fit_scores for fit_scores, _ in fits])
        scores = {name: terms.pop(name) for name in ("metadata", "combined") if name in terms} | scores
        if terms:
            table = pd.DataFrame({"fit": fit_indices + 1, **terms, "combined": means + scores["combined"]})
            combination = Combination([coefficients for _, coefficients in fits if coefficients], table)
    return BaselineScores(scores, column_scores, fit_indices, means, combination)


def list_recording_properties(units: pd.DataFrame) -> list[str]:
    """Returns the titles of the inputs of the "recording" baseline."""
    return [title for name, title in _PROPERTY_TITLES.items() if name in units and units[name].notna().any()]


def assign_baseline_folds(units: pd.DataFrame, unit: Unit) -> np.ndarray:
    return splits.assign_folds(units, _FOLD_COUNT, seed=0, unit=unit)


def compare_with_model(
    model_estimates: Mapping[Metric, Estimate], sample: Sample, tables: Mapping[str, pd.DataFrame]
) -> dict[str, dict[str, Interval]]:
    """Returns, for each baseline's table of scores, each metric's interval and the audio's gain (NAME_gain).

    The gain is that of the model over the baseline or, for "combined", of that over the metadata alone.
    """
    comparisons: dict[str, dict[str, Interval]] = {name: {} for name in tables}
    for metric, model_estimate in model_estimates.items():
        estimates = {name: metric.estimate(sample, table) for name, table in tables.items()}
        for name, estimate in estimates.items():
            pair = (estimate, estimates["metadata"]) if name == "combined" else (model_estimate, estimate)
            comparisons[name][metric.name] = intervals.compute_interval(estimate, metric.scale)
            comparisons[name][f"{metric.name}_gain"] = metric.compute_gain(*pair)
    return comparisons


def predict_out_of_sample(
    features: np.ndarray, target: np.ndarray, train: np.ndarray, person_indices: np.ndarray
) -> np.ndarray:
    """Returns [rows] ridge predictions. For a row in `train`, the fit excludes that row's person.

    The training mean is subtracted, so that the folds of a cross-validation can be pooled.
    """
    centred, groups = target[train] - target[train].mean(), person_indices[train]
    if not centred.any() or not features.size:
        return np.zeros(len(target))
    if 1 < (person_count := len(np.unique(groups))) < len(train):
        # Leave-one-out would leak a visit's label through the person's other visits.
        targets = np.tile(centred[:, None], len(_RIDGE_STRENGTHS))
        ridge, splitter = Ridge(_RIDGE_STRENGTHS, solver="svd"), GroupKFold(min(_FOLD_COUNT, person_count))
        held_out = cross_val_predict(ridge, features[train], targets, groups=groups, cv=splitter)
        best_index = np.argmin(np.mean((held_out - targets) ** 2, axis=0))
        ridge = Ridge(_RIDGE_STRENGTHS[best_index]).fit(features[train], centred)
    else:
        ridge = RidgeCV(_RIDGE_STRENGTHS, scoring=_compute_negative_mse, store_cv_results=True)
        held_out = ridge.fit(features[train], centred).cv_results_
        best_index = np.searchsorted(_RIDGE_STRENGTHS, ridge.alpha_)
    predictions = ridge.predict(features)
    predictions[train] = held_out[:, best_index]
    return predictions


def _build_fold_split(fold: FoldResult, evidence: Evidence) -> _Split:
    assert fold.train is not None
    train_units = aggregate_traits(fold.train)
    validation_units = evidence.aggregate_units(fold, fold.dev) if fold.dev else train_units.iloc[:0]
    # Under out-of-fold validation, the validation units repeat the training units.
    fitted_units = pd.concat([validation_units, train_units]).drop_duplicates("unit_id")
    units = pd.concat([fitted_units, evidence.aggregate_units(fold, fold.test)], ignore_index=True)
    train = np.flatnonzero(fitted_units["participant"].isin(train_units["participant"]))
    return _Split(units, train, np.arange(len(validation_units)), np.arange(len(fitted_units), len(units)))


def _split_test_set(evidence: Evidence) -> Iterator[_Split]:
    units, has_folds = evidence.units, len(evidence.folds) > 1
    folds = units["fold"].to_numpy() if has_folds else assign_baseline_folds(units, evidence.unit)
    for fold in np.unique(folds):
        is_test = folds == fold
        train = np.flatnonzero(is_test if is_test.all() else ~is_test)  # only one fold exists
        yield _Split(units, train, train, np.flatnonzero(is_test))


def _predict_from_recordings(split: _Split, evidence: Evidence) -> dict[str, np.ndarray]:
    """Returns the test scores of the "recording", "background" and "time" baselines, where they apply."""
    units, train, features = split.units, split.train, {}
    if list_recording_properties(evidence.units):
        measurements = [units[name].to_numpy(float) for name in MEASUREMENT_COLUMNS if name in units]
        blocks = [build_spline_terms(numbers, train) for numbers in measurements]
        if "sample_rate" in units:
            rate_strata = stratify_by_value(units["sample_rate"].to_numpy())
            blocks.append(_build_indicators(rate_strata, train))
        features["recording"] = np.hstack(blocks)
    if "background" in units:
        features["background"] = _build_spectrum_terms(np.array(units["background"].tolist(), float), train)
    if evidence.unit.is_longitudinal:
        times = [visits.compute_time_in_study(units), units["time"]]
        features["time"] = np.hstack([build_spline_terms(time.to_numpy(), train) for time in times])
    return {
        name: predict_out_of_sample(terms, split.labels, train, split.person_indices)[split.test]
        for name, terms in features.items()
    }


def _predict_from_metadata(
    split: _Split, evidence: Evidence, columns: Sequence[str]
) -> tuple[dict[str, np.ndarray], Coefficients | None]:
    """Returns the test scores of the metadata and combined baselines, with their terms and coefficients.

    A few hundred labels give a noisy estimate of the metadata's effect, so a model that encodes it better
    would show a spurious gain. The baseline therefore also regresses the model's score on the metadata.
    """
    labels, validation, metadata = split.labels, split.validation, evidence.metadata
    candidates = StratificationSet.from_columns(metadata.select(split.units["unit_id"]), columns)
    label_fit = _predict_with_selection(candidates, labels, split.train, split.person_indices)
    if not len(validation):
        return {"metadata": label_fit[split.test]}, None
    logits = split.units[evidence.task.score_columns[0]].to_numpy(float)
    # A few probabilities of 0 or 1 must not dominate a least-squares fit.
    logits = np.nan_to_num(np.clip(logits, *np.quantile(logits[validation], [0.01, 0.99])))
    logit_fit = _predict_with_selection(candidates, logits, validation, split.person_indices)
    scores = {"metadata_score": label_fit, "metadata_imitation": logit_fit, "audio_score": logits}
    predictors = np.column_stack(list(scores.values()))
    metadata_weights, metadata_offset = _fit_blend(predictors[:, :2], labels, validation)
    weights, offset = _fit_blend(predictors, labels, validation)
    scores["metadata"] = predictors[:, :2] @ metadata_weights + metadata_offset
    scores["combined"] = predictors @ weights + offset
    coefficients = Coefficients(split.mean_label + offset, *weights.tolist())
    return {name: values[split.test] for name, values in scores.items()}, coefficients


def _predict_from_each_column(split: _Split, evidence: Evidence) -> dict[str, np.ndarray]:
    """Returns, by column, the mean training label for each test unit's value, minus the overall mean."""
    categories = evidence.metadata.categories.loc[split.units["unit_id"], evidence.metadata.baseline_columns]
    labels, scores = split.labels[split.train], {}
    for name, cells in zip(categories, categories.to_numpy().T, strict=True):
        codes, values = pd.factorize(cells)
        counts = np.bincount(codes[split.train], minlength=len(values))
        means = np.bincount(codes[split.train], labels, len(values)) / np.maximum(counts, 1)
        scores[name] = np.where(counts > 0, means - labels.mean(), 0)[codes[split.test]]
    return scores


def _predict_with_selection(
    candidates: StratificationSet, target: np.ndarray, train: np.ndarray, person_indices: np.ndarray
) -> np.ndarray:
    """Calls `predict_out_of_sample` in rounds, adding the `candidates` that correlate with the residuals."""
    selected: list[int] = []
    predictions = np.zeros(len(target))
    for _ in range(_SELECTION_ROUNDS if candidates.items else 0):
        residuals = target - target[train].mean() - predictions
        # The product detects a column that only interacts with the selected ones, as in Tukey's test.
        targets = np.column_stack([residuals, residuals * predictions])[train]
        significant = _select_significant(candidates.compute_association(train, targets).max(axis=1))
        additions = [index for index in significant if index not in selected]
        if not additions or len(selected) == _MAX_STRATIFICATIONS:
            break
        selected = [*selected, *additions][:_MAX_STRATIFICATIONS]
        blocks = [_build_terms(candidates.items[index], train) for index in selected]
        features = np.hstack([*blocks, *_build_interactions(blocks)])
        predictions = predict_out_of_sample(features, target, train, person_indices)
    return predictions


def _select_significant(z_scores: np.ndarray) -> list[int]:
    """Returns the indices that the Benjamini-Hochberg procedure selects, by descending z-score."""
    order = np.argsort(-z_scores, kind="stable")
    adjusted_p_values = stats.false_discovery_control(stats.norm.sf(z_scores[order]))
    return order[adjusted_p_values <= _FALSE_DISCOVERY_RATE].tolist()


def _fit_blend(predictors: np.ndarray, labels: np.ndarray, train: np.ndarray) -> tuple[np.ndarray, float]:
    """Returns the non-negative least-squares weights and the offset for `predictors` [rows, predictors].

    Each predictor must be out of sample at `train`. The blend predicts the label minus its training mean.
    """
    means = predictors[train].mean(axis=0)
    weights = optimize.nnls(predictors[train] - means, labels[train] - labels[train].mean())[0]
    return weights, -float(means @ weights)


def _build_terms(stratification: Stratification, train: np.ndarray) -> np.ndarray:
    """Returns [rows, terms], the most important first."""
    if stratification.numbers is None:
        return _build_indicators(stratification.strata, train)
    return build_spline_terms(stratification.numbers, train)


def _build_indicators(strata: np.ndarray, train: np.ndarray) -> np.ndarray:
    most_frequent = np.argsort(-np.bincount(strata[train]), kind="stable")[:_MAX_INDICATORS]
    return (strata[:, None] == most_frequent).astype(float)


def _build_spectrum_terms(bands: np.ndarray, train: np.ndarray) -> np.ndarray:
    """Separates a log spectrum's level from its shape, so that the level does not mask a narrowband tone."""
    level = bands.mean(axis=1, keepdims=True)
    terms = np.nan_to_num(np.hstack([level, bands - level]))
    return (terms - terms[train].mean(axis=0)) / np.maximum(terms[train].std(axis=0), 1e-6)


def _build_interactions(blocks: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    """Yields products among the first terms of the first `blocks`, for interactions such as age by sex."""
    leading = [block[:, :_MAX_INTERACTING_TERMS] for block in blocks[:_MAX_INTERACTING_BLOCKS]]
    for first, second in itertools.combinations([block - block.mean(axis=0) for block in leading], 2):
        yield np.einsum("pi,pj->pij", first, second).reshape(len(first), -1) / 2


def _compute_negative_mse(identity: RidgeCV, held_out: np.ndarray, target: np.ndarray) -> float:
    """Serves as RidgeCV's scorer, with which it stores leave-one-out predictions instead of their errors."""
    return -float(np.mean((identity.predict(held_out) - target) ** 2))
