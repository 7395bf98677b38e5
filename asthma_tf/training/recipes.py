"""The three recipes that fit a model to training examples. `fit` never receives a test example."""

import abc
import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np
import pandas as pd

from asthma_tf.config.settings import ADJUST_AUTO
from asthma_tf.data import splits
from asthma_tf.data.examples import Examples
from asthma_tf.evaluation.evidence import ScoredExamples, ValidationSource
from asthma_tf.metrics.units import compute_person_weights
from asthma_tf.model import pooling
from asthma_tf.tasks.base import compute_label_strata, get_raw_scores
from asthma_tf.training import linear_probe, ridge
from asthma_tf.training.adjustment import (
    Adjustment,
    add_balancing_weights,
    balance_examples,
    find_candidate_columns,
)
from asthma_tf.training.checkpoints import OutputPaths
from asthma_tf.training.engine import Weights
from asthma_tf.training.scoring import FittedModel, ModelOutputs, Scorer
from asthma_tf.training.trainer import TrainingOptions, train_model

logger = logging.getLogger(__name__)

_STANDARDISER_SAMPLE_SIZE = 256
_DEV_FOLD_COUNT = 4  # without dev examples, the paper recipe holds out one fold for early stopping


class _FitInputs(NamedTuple):
    train: Examples
    dev: Examples  # may be empty; otherwise it is not trained on, and sets the threshold
    paths: OutputPaths
    prevalence: float | None
    adjustment: Adjustment | None = None


class Recipe(abc.ABC):
    start_message: ClassVar[str]  # a format string with `{encoder}` and `{options}`

    def __init__(self, scorer: Scorer) -> None:
        self.scorer, self.settings, self.task = scorer, scorer.engine.settings, scorer.engine.task
        # By the training examples' index and the adjusted columns. Choosing an adjustment fits both probes.
        self._probes: dict[tuple, linear_probe.FittedProbe] = {}

    def fit(
        self,
        examples: Examples,
        paths: OutputPaths,
        prevalence: float | None,
        named_columns: Sequence[str] = (),
        has_test_set: bool = False,
    ) -> FittedModel:
        """Fits `examples`, whose `split` is train or dev. A binary task is calibrated to `prevalence`.

        `named_columns` are those of --adjust_for. With `has_test_set`, an unadjusted model is fitted too.
        """
        is_dev = examples.rows["split"] == "dev"
        inputs = _FitInputs(examples.filter(~is_dev), examples.filter(is_dev), paths, prevalence)
        self._probes.clear()
        # Under --folds=COLUMN with two values, that column is constant in each training set.
        if named_columns := [
            name for name in named_columns if inputs.train.get_metadata().values[name].nunique() > 1
        ]:
            inputs = inputs._replace(adjustment=Adjustment.from_examples(examples, named_columns))
        elif self.settings.adjust_for == ADJUST_AUTO:
            inputs = inputs._replace(adjustment=self._choose_adjustment(examples, inputs.train))
        if inputs.adjustment:
            logger.info(f"Adjusting for {', '.join(inputs.adjustment.columns)}.")
        model = self._fit_model(inputs)
        if inputs.adjustment and has_test_set:
            logger.info("Fitting without the adjustment, for comparison.")
            unadjusted = self._fit_model(
                inputs._replace(adjustment=None, paths=paths.derive_paths("unadjusted"))
            )
            model = dataclasses.replace(model, unadjusted=unadjusted)
        if not self.settings.validation_folds or inputs.dev:
            return model
        scored = ScoredExamples(self._score_out_of_fold(inputs), model.validation.embeddings)
        return dataclasses.replace(model, validation=scored, validation_source=ValidationSource.OUT_OF_FOLD)

    @functools.cached_property
    def _ridge_buffer(self) -> np.ndarray:
        """A float32 buffer that every fit reuses, since page faults take longer than writing to it."""
        return ridge.allocate_buffer(pooling.get_feature_count(self.scorer.engine.encoder))

    def _fit_probe(self, train: Examples, adjustment: Adjustment | None) -> linear_probe.FittedProbe:
        key = (*train.rows.index, adjustment.columns if adjustment else ())
        if key not in self._probes:
            self._probes[key] = linear_probe.fit_probe(self.scorer, train, self._ridge_buffer, adjustment)
        return self._probes[key]

    def _choose_adjustment(self, examples: Examples, train: Examples) -> Adjustment | None:
        """Returns the adjustment for the candidates, if it improves a probe's balanced out-of-fold score."""
        if not (columns := find_candidate_columns(train)):
            return None
        if not (adjustment := Adjustment.from_examples(examples, columns)).is_identified:
            adjustment = Adjustment.from_examples(examples, columns[:1])
        rows, scores = add_balancing_weights(train.rows, adjustment), []
        for candidate in (adjustment, None):
            raw = self._fit_probe(train, candidate).out_of_fold_scores
            scores.append(
                self.task.compute_raw_metrics(rows.assign(raw=raw.tolist()), train.unit)[
                    self.task.ranking_metric.name
                ]
            )
        return adjustment if scores[0] > scores[1] else None

    def _compute_offsets(self, train: Examples, adjustment: Adjustment | None) -> np.ndarray | float:
        if adjustment is None:
            return 0.0
        probe_scores = (
            None if self.task.has_classes else self._fit_probe(train, adjustment).out_of_fold_scores
        )
        return adjustment.compute_offsets(train, self.task, probe_scores)

    @abc.abstractmethod
    def _fit_model(self, inputs: _FitInputs) -> FittedModel: ...

    def _calibrate_model(
        self, weights: Weights, inputs: _FitInputs, outputs: ModelOutputs, source: ValidationSource
    ) -> FittedModel:
        """Calibrates on `outputs`, which are those of `inputs.dev`, or of `inputs.train` if that is empty."""
        settings, examples = self.settings, inputs.dev or inputs.train
        rows = examples.rows.filter(["participant", "unit_id", "label"]).assign(raw=outputs.raw.tolist())
        rows = add_balancing_weights(rows, inputs.adjustment)
        calibration = self.task.fit_calibration(
            rows, examples.unit, settings.sensitivity, settings.threshold_rule
        )
        if inputs.prevalence:
            calibration = calibration.shift_to_prevalence(inputs.prevalence)
        scored = self.scorer.calibrate_outputs(examples, outputs, calibration)
        return FittedModel(
            weights=weights,
            calibration=calibration,
            calibration_rows=rows,
            seen_participants=frozenset([*inputs.train.rows["participant"], *rows["participant"]]),
            validation=ScoredExamples(scored.rows.assign(split="dev"), scored.embeddings),
            validation_source=source,
            adjusted_columns=inputs.adjustment.columns if inputs.adjustment else (),
        )

    def _calibrate_on_dev(self, weights: Weights, inputs: _FitInputs) -> FittedModel:
        outputs = self.scorer.compute_outputs(weights, inputs.dev, "Scoring dev")
        return self._calibrate_model(weights, inputs, outputs, ValidationSource.DEV)

    def _score_out_of_fold(self, inputs: _FitInputs) -> pd.DataFrame:
        """Returns the rows of `inputs.train`, each scored by a model that was fitted without its fold."""
        train, settings, scored_rows = inputs.train, self.settings, []
        folds = splits.assign_folds(train.rows, settings.validation_folds, settings.split_seed, train.unit)
        for fold in np.unique(folds):
            logger.info(f"Validation fold {fold + 1} of {folds.max() + 1}")
            paths = inputs.paths.derive_paths(f"validation{fold + 1}")
            model = self._fit_model(inputs._replace(train=train.filter(folds != fold), paths=paths))
            scored_rows.append(self.scorer.score_examples(model, train.filter(folds == fold)).rows)
        return pd.concat(scored_rows).loc[train.rows.index].assign(split="dev")


class ProbeRecipe(Recipe):
    """A linear model on the frozen encoder, in closed form."""

    start_message = "Fitting a linear probe on {encoder}."

    def _fit_model(self, inputs: _FitInputs) -> FittedModel:
        probe = self._fit_probe(inputs.train, inputs.adjustment)
        if inputs.dev:
            model = self._calibrate_on_dev(probe.weights, inputs)
        else:
            embeddings = self.scorer.compute_outputs(probe.weights, inputs.train, "Scoring").embeddings
            outputs = ModelOutputs(probe.out_of_fold_scores, embeddings)
            model = self._calibrate_model(probe.weights, inputs, outputs, ValidationSource.OUT_OF_FOLD)
        return dataclasses.replace(model, probe_diagnostics=probe.diagnostics)


class FineTuneRecipe(ProbeRecipe):
    """A short, fixed schedule of gradient descent, from the probe."""

    start_message = "Training {encoder} from a linear probe, {options}."

    def _fit_model(self, inputs: _FitInputs) -> FittedModel:
        probe, train = super()._fit_model(inputs), inputs.train
        # The learning rates depend on --epochs, so each value has separate checkpoints.
        directory = inputs.paths.checkpoint_directory / f"schedule-{self.settings.epochs}-epochs"
        paths = dataclasses.replace(inputs.paths, checkpoint_directory=directory)
        # The probe's logit assumes balanced classes. SpecAugment would shift the feature distribution.
        options = TrainingOptions(
            patience=None,
            get_positive_weight=lambda prevalence: (1 - prevalence) / prevalence,
            use_masks=False,
            offsets=self._compute_offsets(train, inputs.adjustment),
            initial_validation=probe.calibration_rows,
        )
        weights, best_epoch = train_model(
            self.scorer,
            probe.weights,
            train,
            balance_examples(inputs.dev, inputs.adjustment),
            options,
            paths,
        )
        if inputs.dev:
            model = self._calibrate_on_dev(weights, inputs)
        else:
            probe_outputs = self.scorer.compute_outputs(probe.weights, train, "Scoring")
            tuned_outputs = self.scorer.compute_outputs(weights, train, "Scoring")
            raw = _rescale_out_of_fold_scores(probe.calibration_rows, probe_outputs.raw, tuned_outputs.raw)
            outputs = ModelOutputs(raw, tuned_outputs.embeddings)
            model = self._calibrate_model(weights, inputs, outputs, ValidationSource.STARTING_PROBE)
        return dataclasses.replace(
            model, best_epoch=best_epoch, starting_probe=probe, probe_diagnostics=probe.probe_diagnostics
        )


class PaperRecipe(Recipe):
    """Two randomly initialised dense layers, with early stopping on the dev set."""

    start_message = "Training {encoder} {options}. A star marks the best epoch so far."

    def _fit_model(self, inputs: _FitInputs) -> FittedModel:
        train, dev, paths, _, adjustment = inputs
        if not dev:
            folds = splits.assign_folds(train.rows, _DEV_FOLD_COUNT, self.settings.split_seed, train.unit)
            train, dev = train.filter(folds != 0), train.filter(folds == 0)
        # The paper's code weights positives slightly more than class balance requires.
        options = TrainingOptions(
            self.settings.patience,
            lambda prevalence: 1 / prevalence,
            use_masks=True,
            offsets=self._compute_offsets(train, adjustment),
        )
        initial_weights = self._fit_standardisers(train) if self.settings.centre else Weights()
        weights, best_epoch = train_model(
            self.scorer, initial_weights, train, balance_examples(dev, adjustment), options, paths
        )
        model = self._calibrate_on_dev(weights, inputs._replace(train=train, dev=dev))
        return dataclasses.replace(model, best_epoch=best_epoch)

    def _fit_standardisers(self, train: Examples) -> Weights:
        """Gives the head's input a mean of 0 and a mean variance of 1, under the initial encoder."""
        head, last_layer = {}, pooling.get_last_layer_slice(self.scorer.engine.encoder)
        for modality in range(len(train.audio)):
            if present := train.filter(train.has_modality(modality)):
                sample = present.sample_subset(_STANDARDISER_SAMPLE_SIZE)
                features = self.scorer.compute_features(Weights(), sample, modality)[:, last_layer]
                head[f"standardiser{modality}.mean"] = features.mean(axis=0)
                head[f"standardiser{modality}.gain"] = np.array(
                    1 / (np.sqrt(features.var(axis=0).mean()) or 1)
                )
        return Weights(head)


RECIPES: dict[str, type[Recipe]] = {"probe": ProbeRecipe, "fine_tune": FineTuneRecipe, "paper": PaperRecipe}


def _rescale_out_of_fold_scores(
    rows: pd.DataFrame, probe_scores: np.ndarray, tuned_scores: np.ndarray
) -> np.ndarray:
    """Applies the shift and scale from `probe_scores` to `tuned_scores` to the raw scores in `rows`.

    Only the probe has an out-of-fold score for every person. Overfitting inflates the variance of the
    training scores, but has little effect on the midpoint between the classes.
    """
    weights, strata = compute_person_weights(rows), compute_label_strata(rows["label"].to_numpy())

    def compute_midpoint(raw: np.ndarray) -> np.ndarray:
        means = [np.average(raw, 0, weights * (strata == stratum)) for stratum in np.unique(strata)]
        return np.mean(means, axis=0)

    scale = np.std(tuned_scores, axis=0) / np.maximum(np.std(probe_scores, axis=0), 1e-9)
    return compute_midpoint(tuned_scores) + scale * (get_raw_scores(rows) - compute_midpoint(probe_scores))
