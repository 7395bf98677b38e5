"""What the test people's embeddings hold: the traits that a linear model predicts, and their geometry."""

import collections
import enum
import math
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from sklearn.linear_model import RidgeCV
from sklearn.preprocessing import StandardScaler

from asthma_tf.evaluation import baselines
from asthma_tf.evaluation.evidence import Evidence, ScoredExamples
from asthma_tf.evaluation.findings import Finding
from asthma_tf.metrics import intervals, units, variance
from asthma_tf.metrics.intervals import Interval
from asthma_tf.metrics.registry import AU_ROC
from asthma_tf.tables.column_names import get_probed_columns

_MIN_PEOPLE_PER_VALUE = 3
# Larger samples would change a probe's AU-ROC little.
_MAX_TRAIN_PEOPLE = 400
_MAX_TEST_PEOPLE = 5000
_RIDGE_STRENGTHS = np.logspace(-3, 1, 5)  # multiplied by the feature count


class Kind(enum.Enum):
    GRADIENT_REVERSAL = enum.auto()  # columns; estimates: the AU-ROC of each column's probe


def compute_embedding_diagnostics(embeddings: np.ndarray) -> dict[str, float]:
    """Returns statistics that detect a constant offset or a collapse, both of which lower the rr loss."""
    mean = embeddings.mean(axis=0)
    singular_values = np.linalg.svd(embeddings - mean, compute_uv=False) + 1e-12
    fractions = singular_values / singular_values.sum()
    mean_to_spread = np.linalg.norm(mean) * np.sqrt(len(embeddings)) / np.linalg.norm(singular_values)
    effective_rank = np.exp(-np.sum(fractions * np.log(fractions)))
    return {"mean_to_spread": float(mean_to_spread), "effective_rank": float(effective_rank)}


def probe_traits(evidence: Evidence) -> dict[str, float]:
    """Returns the AU-ROC of a probe for each usual trait, such as age and sex."""
    columns = get_probed_columns(evidence.metadata.columns)
    return {name: au_roc.value for name, au_roc in probe_columns(evidence, columns).items()}


def check_gradient_reversal(evidence: Evidence) -> list[Finding]:
    """Returns a finding on whether the columns that training tried to hide are still predictable."""
    if not (au_rocs := probe_columns(evidence, evidence.reversed_columns)):
        return []
    return [Finding(Kind.GRADIENT_REVERSAL, columns=tuple(au_rocs), estimates=au_rocs)]


def probe_columns(evidence: Evidence, columns: Sequence[str]) -> dict[str, Interval]:
    """Returns each column's mean AU-ROC over its values and the folds, or nothing without embeddings."""
    if not columns or evidence.folds[0].test.embeddings is None:
        return {}
    traits = evidence.metadata.categories[list(columns)]
    tables: dict[tuple[str, str], list[pd.DataFrame]] = collections.defaultdict(list)
    for fold, (train, test) in enumerate(_iterate_splits(evidence)):
        for column, value, rows in _score_probes(traits, train, test):
            tables[column, value].append(rows.assign(fold=fold))
    groups, estimates = pd.Index(evidence.units["group_id"].unique()), collections.defaultdict(list)
    for (column, _), value_tables in tables.items():
        rows = pd.concat(value_tables, ignore_index=True)
        sample = variance.Sample.from_rows(rows, units.Unit.PERSON, len(value_tables) > 1, groups)
        estimates[column].append(variance.estimate_au_roc(sample, rows["score"].to_numpy()))
    return dict.fromkeys(columns, Interval(math.nan)) | {
        column: intervals.compute_interval(_average_values(by_value), AU_ROC.scale)
        for column, by_value in estimates.items()
    }


def _average_values(estimates: Sequence[variance.Estimate]) -> variance.Estimate:
    """Omits the values that are too rare for an interval, unless all of them are."""
    common = [estimate for estimate in estimates if estimate.sample_size >= intervals.MIN_PEOPLE]
    return variance.average_estimates(common or estimates)


def _iterate_splits(evidence: Evidence) -> Iterator[tuple[ScoredExamples, ScoredExamples]]:
    """Yields the people that fit a probe and those that test it. Without `dev`, the test people do both."""
    for fold in evidence.folds:
        test = _sample_people(fold.test, _MAX_TEST_PEOPLE)
        if fold.dev and fold.dev.embeddings is not None:
            yield _sample_people(fold.dev, _MAX_TRAIN_PEOPLE), test
            continue
        fold_ids = baselines.assign_baseline_folds(test.rows, evidence.unit)
        for fold_id in np.unique(fold_ids) if fold_ids.any() else ():
            train_indices = np.flatnonzero(fold_ids != fold_id)[:_MAX_TRAIN_PEOPLE]
            yield _select_rows(test, train_indices), _select_rows(test, np.flatnonzero(fold_ids == fold_id))


def _select_rows(scored: ScoredExamples, indices: np.ndarray) -> ScoredExamples:
    assert scored.embeddings is not None
    return ScoredExamples(scored.rows.iloc[indices], scored.embeddings[indices])


def _sample_people(scored: ScoredExamples, max_count: int) -> ScoredExamples:
    """Returns a row and the mean embedding for each of up to `max_count` random people, in random order."""
    assert scored.embeddings is not None
    person_indices = pd.factorize(scored.rows["participant"])[0]
    ranks = np.random.default_rng(0).permutation(person_indices.max() + 1)[person_indices]
    indices = np.argsort(ranks, kind="stable")[: np.count_nonzero(ranks < max_count)]
    embeddings = units.compute_group_means(scored.embeddings[indices], ranks[indices])
    return ScoredExamples(scored.rows.iloc[indices].drop_duplicates("participant"), embeddings)


def _score_probes(
    traits: pd.DataFrame, train: ScoredExamples, test: ScoredExamples
) -> Iterator[tuple[str, str, pd.DataFrame]]:
    """Yields each column and value, and the test rows with the `label` and `score` of a ridge regression."""
    scaler = StandardScaler().fit(train.embeddings)
    train_inputs, test_inputs = scaler.transform(train.embeddings), scaler.transform(test.embeddings)
    for column in traits:
        train_values, test_values = (
            traits.loc[people.rows["unit_id"], column].to_numpy(object) for people in (train, test)
        )
        in_train, in_test = train_values != "", test_values != ""
        values, train_counts = np.unique(train_values[in_train], return_counts=True)
        test_counts = np.count_nonzero(test_values[in_test, None] == values, axis=0)
        is_usable = (train_counts >= _MIN_PEOPLE_PER_VALUE) & (train_counts < in_train.sum())
        values = values[is_usable & (test_counts > 0) & (test_counts < in_test.sum())]
        if not len(values):
            continue
        ridge = RidgeCV(_RIDGE_STRENGTHS * train_inputs.shape[1], alpha_per_target=True)
        ridge.fit(train_inputs[in_train], train_values[in_train, None] == values)
        predictions = ridge.predict(test_inputs[in_test]).reshape(in_test.sum(), -1)
        rows = test.rows.loc[in_test, ["participant", "unit_id", "group_id"]]
        for value, scores in zip(values, predictions.T, strict=True):
            yield column, value, rows.assign(label=(test_values[in_test] == value).astype(int), score=scores)
