"""Fits a run's models without its report or export, for tests of training alone."""

import pandas as pd

from asthma_tf.config.defaults import resolve_settings
from asthma_tf.runs import cross_validation, prepare
from asthma_tf.training import distribute
from asthma_tf.training.checkpoints import OutputPaths
from asthma_tf.training.recipes import RECIPES
from asthma_tf.training.scoring import Scorer


def load_dataset(flags):
    settings = resolve_settings(flags)
    return prepare.prepare_dataset(prepare.read_cohort(settings), settings, None)


class FoldRunner:
    """Fits and scores a dataset's folds with one engine, as a run does. Folds are indexed from 0."""

    def __init__(self, dataset, scorer=None):
        """Pass the `scorer` of a runner with the same model settings to reuse its traced graphs."""
        self.plan = cross_validation.plan_run(dataset, distribute.connect_cluster("off"))
        self.scorer = scorer or Scorer(self.plan.engine)
        self._recipe = RECIPES[dataset.settings.recipe.name](self.scorer)

    def fit_fold(self, index, output_directory):
        paths = OutputPaths(output_directory / "checkpoints", output_directory / "events", "", lambda _: None)
        return self._recipe.fit(self.plan.fits[index].examples, paths, self.plan.fits[index].prevalence)

    def score_test_set(self, index, model):
        return self.scorer.score_examples(model, self.plan.fits[index].test).rows

    def predict_held_out(self, index, model):
        """Returns the fold's dev and test rows, with the columns of predictions.csv."""
        rows = pd.concat([model.validation.rows, self.score_test_set(index, model)])
        return rows.filter(
            ["participant", "submission", "split", "label", "probability", "prediction", "path"]
        )


def get_weight_arrays(model):
    return {**model.weights.head, **model.weights.encoder}
