"""Gradient descent from initial weights or from a checkpoint."""

import contextlib
import dataclasses
import functools
import logging
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import pandas as pd

from asthma_tf import console
from asthma_tf.config.settings import Settings
from asthma_tf.data.examples import Examples
from asthma_tf.data.metadata import pool_rare_categories
from asthma_tf.errors import DataError, RunError
from asthma_tf.evaluation.embeddings import compute_embedding_diagnostics
from asthma_tf.tasks.base import get_raw_scores
from asthma_tf.training import input_pipeline
from asthma_tf.training.checkpoints import CheckpointManager, HistoryRow, OutputPaths, TrainingState
from asthma_tf.training.engine import Engine, Weights
from asthma_tf.training.input_pipeline import BatchSampler, FeatureSource, InputSource, WindowSource
from asthma_tf.training.scoring import Scorer
from asthma_tf.training.tensorboard import TensorBoardLogger

logger = logging.getLogger(__name__)

_WARMUP_FRACTION = 0.15
_DEGRADED_FRACTION = 0.5
_LOSS_POINTS_PER_EPOCH = 10  # in TensorBoard, at most
_DIAGNOSTIC_SAMPLE_SIZE = 128  # without a dev set, this many training examples give the embedding diagnostics
_SSL_WARMUP_POWER = 3  # at its usual weight, rr's gradient is far larger than the supervised one


@dataclasses.dataclass(frozen=True)
class TrainingOptions:
    patience: int | None  # None for a fixed schedule, which keeps its last epoch
    get_positive_weight: Callable[[float], float]  # from the prevalence in an epoch
    use_masks: bool  # SpecAugment
    offsets: np.ndarray | float = 0.0  # [training examples, *raw_shape], added to the raw scores in the loss
    initial_validation: pd.DataFrame | None = None  # rows with the initial weights' held-out `raw` scores


def train_model(
    scorer: Scorer,
    weights: Weights,
    train: Examples,
    dev: Examples,
    options: TrainingOptions,
    paths: OutputPaths,
) -> tuple[Weights, int]:
    """Returns the best epoch's weights and number. `dev` may be empty if `options.patience` is None."""
    engine = scorer.engine
    settings, cluster, task = engine.settings, engine.cluster, engine.task
    sampler = _build_sampler(train, engine)
    sources = _build_sources(scorer, train, options.use_masks and not settings.freeze_encoder)
    metadata, category_counts = encode_metadata(train, settings)
    offsets = np.broadcast_to(options.offsets, (len(train), *task.raw_shape))
    build_dataset = functools.partial(
        input_pipeline.build_training_dataset,
        sources,
        sampler,
        metadata,
        with_views=settings.needs_views,
        offsets=offsets,
    )
    monitored = dev or train.sample_subset(_DIAGNOSTIC_SAMPLE_SIZE if settings.objectives else 0)
    initial_diagnostics = {}
    if monitored and settings.recipe.starts_from_probe:  # the probe has cached their features
        embeddings = scorer.compute_outputs(weights, monitored, "Scoring").embeddings
        initial_diagnostics = compute_embedding_diagnostics(embeddings)
    model = engine.get_classifier(weights, category_counts)
    model.class_weights.assign(task.get_loss_weights(sampler.epoch_labels, options.get_positive_weight))

    state = TrainingState(settings.epochs, options.patience, warmup_epochs=settings.ssl_warmup)
    checkpoint_manager = CheckpointManager(paths.checkpoint_directory, model)
    checkpoint_manager.restore_last(state)
    if state.history:
        logger.info(f"Resuming after epoch {state.epoch_count}.")
        paths.on_history(state.history)

    def record_validation(step: int, rows: pd.DataFrame) -> HistoryRow:
        metrics = {f"dev_{name}": value for name, value in task.compute_raw_metrics(rows, train.unit).items()}
        if tensorboard:  # only on the chief
            tensorboard.log_scalars(step, metrics)
            tensorboard.log_dev_curve(step, rows["label"].to_numpy(), get_raw_scores(rows))
        return metrics

    def log_scalars(step: int, terms: HistoryRow) -> None:
        if tensorboard:
            tensorboard.log_scalars(step, terms)

    def record_epoch(row: HistoryRow) -> None:
        step = int(row["epoch"]) * sampler.steps_per_epoch
        if monitored:
            outputs = scorer.compute_outputs(
                engine.copy_weights(), monitored, "Scoring", use_training_precision=True
            )
            if dev:
                row |= record_validation(step, dev.rows.assign(raw=outputs.raw.tolist()))
            row |= (diagnostics := compute_embedding_diagnostics(outputs.embeddings))
            log_scalars(step, diagnostics)
            if tensorboard and "rr" in settings.objectives:
                tensorboard.log_cross_correlation(step, monitored.labels, outputs.embeddings)
        state.history.append(row)
        if cluster.is_chief:
            checkpoint_manager.save_epoch(state)
        paths.on_history(state.history)
        logger.info(state.format_last_epoch())

    if not state.is_finished:
        first_epoch, tensorboard = state.epoch_count, None
        if cluster.is_chief:
            tensorboard = TensorBoardLogger(paths.tensorboard_directory, settings, task, paths.notice)
        with tensorboard or contextlib.nullcontext():
            if tensorboard and first_epoch == 0:
                tensorboard.log_first_batch(build_dataset())
                tensorboard.log_scalars(0, initial_diagnostics)
                if options.initial_validation is not None:
                    record_validation(0, options.initial_validation)
            model.fit(
                cluster.distribute_dataset(lambda replicas: build_dataset(first_epoch, replicas)),
                initial_epoch=first_epoch,
                epochs=settings.epochs,
                steps_per_epoch=sampler.steps_per_epoch,
                callbacks=[EpochCallback(settings, state, log_scalars, record_epoch)],
                shuffle=False,
                verbose=0,
            )
    cluster.synchronise_workers()  # wait until the chief has written the best weights
    checkpoint_manager.restore_best(state)
    return engine.copy_weights(), state.best_epoch


def encode_metadata(train: Examples, settings: Settings) -> tuple[np.ndarray, list[int]]:
    """Returns the category codes for --aux [examples, columns], -1 if missing, and each column's count."""
    if settings.aux == "none":
        return np.zeros((len(train), 0), int), []
    columns = [pool_rare_categories(values) for _, values in train.categories.items()]
    factorised = [pd.factorize(values.mask(values == ""), sort=True) for values in columns]
    non_constant = [(codes, len(categories)) for codes, categories in factorised if len(categories) > 1]
    if not non_constant:
        raise DataError(
            f"--aux={settings.aux} needs a metadata column with at least two values in the training set. "
            "Name one in --metadata, or drop --aux."
        )
    return np.column_stack([codes for codes, _ in non_constant]), [count for _, count in non_constant]


def build_rate_schedule(peak_rate: float, step_count: int) -> Callable[[float], Any]:
    """Returns a linear warm-up, which keeps early updates to the probe small, and then a cosine decay."""
    warmup_steps: Any = _WARMUP_FRACTION * step_count  # Keras computes with it as a float
    return keras.optimizers.schedules.CosineDecay(
        0.0, step_count - warmup_steps, warmup_target=peak_rate, warmup_steps=warmup_steps
    )


class EpochCallback(keras.callbacks.Callback):
    """Replaces Keras's EarlyStopping and ModelCheckpoint, which lose their best value on a restart.

    `log_scalars` receives a step count and the means since its last call. `record_epoch` receives each
    epoch's row, and must append it to `state.history`.
    """

    def __init__(
        self,
        settings: Settings,
        state: TrainingState,
        log_scalars: Callable[[int, HistoryRow], None],
        record_epoch: Callable[[HistoryRow], None],
    ) -> None:
        super().__init__()
        self._settings, self._state = settings, state
        self._log_scalars, self._record_epoch = log_scalars, record_epoch

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch + 1
        self._step_terms: list[HistoryRow] = []
        title = f"Epoch {self._epoch}/{self._state.max_epochs}"
        self._progress_bar = console.track_progress(title, total=self.params["steps"])
        self._start_time = time.perf_counter()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        step_count, rate = self.params["steps"], self._settings.head_learning_rate
        if not self._state.has_early_stopping:
            schedule = build_rate_schedule(rate, self._state.max_epochs * step_count)
            # Evaluate at the step's midpoint, so that the first rate is above 0.
            rate = schedule((self._epoch - 1) * step_count + batch + 0.5)
        self.model.optimizer.learning_rate = rate
        if warmup_epochs := self._state.warmup_epochs:
            progress = (self._epoch - 1 + (batch + 1) / step_count) / warmup_epochs
            self.model.ssl_fraction.assign(min(progress, 1) ** _SSL_WARMUP_POWER)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        terms = {name: np.asarray(value).item() for name, value in logs.items()}
        if non_finite := [f"{name} = {value}" for name, value in terms.items() if not math.isfinite(value)]:
            self._progress_bar.close()
            raise RunError(
                f"The loss is not finite in epoch {self._epoch}, step {batch + 1} ({', '.join(non_finite)}). "
                "The audio was validated, so the weights diverged: lower --learning_rate or --ssl_weight in "
                "a new run."
            )
        self._step_terms.append(terms)
        step_count = self.params["steps"]
        interval = math.ceil(step_count / _LOSS_POINTS_PER_EPOCH)
        if (batch + 1) % interval == 0 or batch + 1 == step_count:
            means = _average_rows(self._step_terms[batch - batch % interval :])
            self._log_scalars((self._epoch - 1) * step_count + batch + 1, means)
        self._progress_bar.update()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        seconds, step_count = time.perf_counter() - self._start_time, self.params["steps"]
        self._progress_bar.close()
        batch_count = self._settings.batches_per_step * self.model.distribute_strategy.num_replicas_in_sync
        throughput = step_count * batch_count * self._settings.batch_size / seconds
        speed = {"recordings_per_second": throughput}
        self._log_scalars(self._epoch * step_count, speed)
        row = {"epoch": self._epoch, "train_seconds": seconds, **speed}
        self._record_epoch(row | _average_rows(self._step_terms))
        self.model.stop_training = self._state.is_finished


def _average_rows(rows: list[HistoryRow]) -> HistoryRow:
    return {name: statistics.fmean(row[name] for row in rows) for name in rows[0]}


def _build_sampler(train: Examples, engine: Engine) -> BatchSampler:
    return BatchSampler(
        engine.task.get_loss_labels(train.labels),
        pd.factorize(train.rows["participant"])[0],
        engine.settings.batch_size,
        same_class=engine.settings.batching == "same_class",
        seed=engine.settings.seed,
        replica_count=engine.cluster.replica_count,
        by_person=engine.settings.unit != "recording",
        batches_per_step=engine.settings.batches_per_step,
    )


def _build_sources(scorer: Scorer, train: Examples, use_masks: bool) -> list[InputSource]:
    settings = scorer.engine.settings
    if settings.freeze_encoder and not settings.needs_views:
        tables = scorer.feature_cache.get_tables(train)
        return [FeatureSource(table.read_rows, table.store.feature_count) for table in tables]
    network = scorer.engine.load_weights(Weights())  # only its front end is used, which has no weights
    fraction = _DEGRADED_FRACTION if settings.augment else 0.0
    return [WindowSource(network, audio, settings.crop_seconds, use_masks, fraction) for audio in train.audio]
