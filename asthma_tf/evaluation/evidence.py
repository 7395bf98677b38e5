"""The input of the checks: each fold's scored examples, with the metadata."""

import dataclasses
import enum
import functools
from collections.abc import Callable

import numpy as np
import pandas as pd

from asthma_tf.data.corpus import ColumnRole
from asthma_tf.data.metadata import Metadata, join_values_by_unit
from asthma_tf.metrics.intervals import Interval
from asthma_tf.metrics.units import Unit, aggregate_by_unit, compute_group_means
from asthma_tf.metrics.variance import Sample
from asthma_tf.tasks import BINARY, Task
from asthma_tf.tasks.base import Calibration
from asthma_tf.tasks.binary import compute_prior_shift, shift_predictive_interval

MEASUREMENT_COLUMNS = ("seconds", "level_db", "date")


class ValidationSource(enum.StrEnum):
    DEV = "dev people"  # held out from training
    OUT_OF_FOLD = "out-of-fold"  # the training people, each scored by a fit that excluded them
    STARTING_PROBE = "starting probe"  # out-of-fold scores of the probe that initialised fine-tuning


@dataclasses.dataclass(frozen=True)
class ScoredExamples:
    """`rows` has the three ids, label, split, fold, the task's scores and outputs, and where they are known
    time, label_value, seconds, level_db, sample_rate, date and background.
    """

    rows: pd.DataFrame
    embeddings: np.ndarray | None = None  # [rows, features]


@dataclasses.dataclass(frozen=True)
class LearningPoint:
    people: int  # the probe's training set size
    score: float  # the task's `ranking_metric`, on the held-out training people


@dataclasses.dataclass(frozen=True)
class ProbeDiagnostics:
    modality_weights: dict[str, float]  # they sum to 1
    learning_curve: list[LearningPoint]


@dataclasses.dataclass(frozen=True)
class FoldResult:
    """`dev` holds validation scores: of held-out people, or out-of-fold scores of the training people.

    On another corpus there is no `train` or `dev`, and the baselines are cross-validated on `test`.
    """

    test: ScoredExamples
    dev: ScoredExamples | None = None
    train: pd.DataFrame | None = None
    calibration: Calibration | None = None
    starting_probe: ScoredExamples | None = None  # its scores of `test`
    adjusted_columns: tuple[str, ...] = ()
    unadjusted: ScoredExamples | None = None  # the scores of `test` from a model without that adjustment
    best_epoch: int = 0
    probe_diagnostics: ProbeDiagnostics | None = None
    # The scores of `test` from each modality alone.
    by_modality: dict[str, ScoredExamples] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Evidence:
    folds: list[FoldResult]
    metadata: Metadata  # by unit_id
    roles: tuple[ColumnRole, ...] = ()
    # The prevalence of the probabilities, PPV and NPV, if it is not the test set's.
    stated_prevalence: float | None = None
    unit: Unit = Unit.PERSON
    # Set if one FoldResult pools the folds of a cross-validation, which were too small to score separately.
    is_pooled: bool = False
    validation_source: ValidationSource | None = None
    fold_column: str = ""  # the column of --folds=COLUMN, or empty
    task: Task = BINARY
    # Under --folds=COLUMN, the validation scores of the exported model, which was fitted on every value.
    exported_fit: FoldResult | None = None
    exported_columns: tuple[str, ...] = ()  # those that the exported model was adjusted for
    reversed_columns: tuple[str, ...] = ()  # those that --aux=gradient_reversal tried to hide

    def aggregate_units(self, fold: FoldResult, scored: ScoredExamples) -> pd.DataFrame:
        """Returns a row for each unit in `scored`, with its scores and the properties of its recordings."""
        scores = self.task.aggregate_scores(scored.rows, fold.calibration)
        traits = aggregate_traits(scored.rows)
        return scores.join(traits[traits.columns.difference(scores.columns)])

    def aggregate_by_fold(self, split: str) -> list[pd.DataFrame]:
        """Returns each fold's units in `dev` or `test`, with decisions at that fold's threshold."""
        folds = [fold for fold in self.folds if getattr(fold, split)]
        return [self.task.aggregate_scores(getattr(fold, split).rows, fold.calibration) for fold in folds]

    def convert_to_binary(self, convert: Callable[[pd.DataFrame], pd.DataFrame]) -> Evidence:
        """Applies `convert`, which gives units a label of 0 or 1 and any scores of a binary task."""
        folds = [
            FoldResult(
                ScoredExamples(convert(self.aggregate_units(fold, fold.test))),
                fold.dev and ScoredExamples(convert(self.aggregate_units(fold, fold.dev))),
                None if fold.train is None else convert(aggregate_traits(fold.train)),
            )
            for fold in self.folds
        ]
        return dataclasses.replace(self, folds=folds, task=BINARY)

    def compute_metrics(self) -> dict[str, dict[str, float]]:
        """Returns metrics of recordings (`test`, `dev`) and of units (`people`, `dev_people`)."""
        task, unit, metrics = self.task, self.unit, {}
        if validation_units := self.aggregate_by_fold("dev"):
            validation_rows = pd.concat(fold.dev.rows for fold in self.folds if fold.dev)
            metrics["dev"] = task.compute_metrics(validation_rows, unit)
            metrics["dev_people"] = task.compute_metrics(pd.concat(validation_units), unit)
        metrics["test"] = task.compute_metrics(self.test_recordings, unit)
        metrics["people"] = task.compute_metrics(self.units, unit, task.get_metrics(unit))
        if prevalence := self.stated_prevalence:
            for scores in metrics.values():
                shift = compute_prior_shift(scores["prevalence"], prevalence)
                scores |= {
                    name: shift_predictive_interval(name, Interval(scores[name]), shift).value
                    for name in scores
                }
        return metrics

    def compute_intervals(self) -> dict[str, Interval]:
        metrics = self.task.get_metrics(self.unit)
        intervals = {metric.name: metric.compute_interval(self.sample, self.units) for metric in metrics}
        return {
            name: shift_predictive_interval(name, intervals[name], self.prior_shift) for name in intervals
        }

    def create_sample(self, units: pd.DataFrame) -> Sample:
        return Sample.from_rows(units, self.unit, self.is_cross_validated)

    def describe_test_set(self) -> str:
        return self.task.describe_counts(self.units, self.unit)

    @functools.cached_property
    def prior_shift(self) -> float:
        """The log odds of any `stated_prevalence` minus those of the test set's prevalence."""
        if not self.stated_prevalence:
            return 0.0
        return compute_prior_shift(
            self.sample.estimate_mean(self.sample.labels).value, self.stated_prevalence
        )

    @property
    def has_training_people(self) -> bool:
        return self.folds[0].train is not None

    @property
    def is_cross_validated(self) -> bool:
        """Whether each test person is also in the training sets of the other folds."""
        return self.is_pooled or len(self.folds) > 1

    @functools.cached_property
    def test_recordings(self) -> pd.DataFrame:
        """The test recordings, in fold order."""
        return pd.concat([fold.test.rows for fold in self.folds], ignore_index=True)

    @functools.cached_property
    def units(self) -> pd.DataFrame:
        """The test people or visits, in fold order."""
        return pd.concat([self.aggregate_units(fold, fold.test) for fold in self.folds], ignore_index=True)

    @functools.cached_property
    def sample(self) -> Sample:
        return self.create_sample(self.units)

    @property
    def baseline_sample(self) -> Sample:
        """`sample` for the baselines, which without training people are cross-validated on the test set."""
        is_cross_validated = self.is_cross_validated or not self.has_training_people
        return dataclasses.replace(self.sample, is_cross_validated=is_cross_validated)

    @functools.cached_property
    def categories(self) -> pd.DataFrame:
        """The metadata of `units`, under the same index."""
        return self.metadata.categories.loc[self.units["unit_id"]].reset_index(drop=True)


def aggregate_traits(rows: pd.DataFrame) -> pd.DataFrame:
    """Returns each unit's label, label value and sample rate, and its mean measurements and background."""
    unit_indices = pd.factorize(rows["unit_id"])[0]
    table = aggregate_by_unit(rows, ["label"] if rows["label"].dtype == float else [])
    columns = {name: rows[name].groupby(unit_indices).mean() for name in MEASUREMENT_COLUMNS if name in rows}
    if "background" in rows:
        spectra = np.array(rows["background"].tolist(), np.float32)
        columns["background"] = list(compute_group_means(spectra, unit_indices))
    texts = rows[rows.columns.intersection(["sample_rate", "label_value"])].astype(str)
    for name, values in join_values_by_unit(texts, rows["unit_id"]).items():
        columns[name] = values.to_numpy()
    return table.drop(columns=["split", "fold"], errors="ignore").assign(**columns)
