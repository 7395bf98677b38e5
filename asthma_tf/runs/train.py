"""`train` and `fit`: locks a run directory, prepares the data, and starts, resumes or rejects the run."""

import contextlib
import dataclasses
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from asthma_tf import console, runtime, storage
from asthma_tf.config import registry
from asthma_tf.config.defaults import resolve_settings
from asthma_tf.config.settings import Settings
from asthma_tf.data import summary
from asthma_tf.data.cohort import Cohort
from asthma_tf.data.readers import manifest
from asthma_tf.errors import RunError, SettingsError
from asthma_tf.runs import directory, prepare
from asthma_tf.runs.directory import RunDirectory, lock_output_directory

logger = logging.getLogger(__name__)


def train_run(flags: Mapping[str, Any], run_dir: Path | None) -> tuple[Path, bool]:
    """Returns the run's directory, by default a new one under runs/, and whether this worker is the chief."""
    settings = resolve_settings(RunDirectory(run_dir).merge_stored_flags(flags) if run_dir else flags)
    if settings.distribute == "multi_worker" and not run_dir:
        raise SettingsError("--distribute=multi_worker needs a --run_dir that every worker can read.")
    is_chief = runtime.is_chief(settings.distribute)
    cohort = prepare.read_cohort(settings)

    run = RunDirectory(run_dir or directory.create_timestamped_directory(Path("runs")))
    with contextlib.ExitStack() as stack:
        if is_chief:
            stack.enter_context(
                lock_output_directory(run.path, run.record_file.name, prepare.SCREENING_FILES)
            )
            directory.remove_partial_files(run.path)
        logger.info(f"Run directory: {run.path}")
        try:
            _start_or_resume_run(run, cohort, settings)
        except (KeyboardInterrupt, OSError) as error:
            if run.record_file.exists():
                arguments = [f"--flagfile={run.path / 'run.flags'}", f"--run_dir={run.path}"]
                resume_command = console.format_command("asthma_tf.train", *arguments)
                error.add_note(f"Every finished epoch is saved. To resume:\n  {resume_command}")
            raise
    return run.path, is_chief


def _start_or_resume_run(run: RunDirectory, cohort: Cohort, settings: Settings) -> None:
    runtime.load_tensorflow()
    from asthma_tf.runs import cross_validation
    from asthma_tf.training import distribute

    runtime.disable_tf32()
    cluster = distribute.connect_cluster(settings.distribute)
    is_new = cluster.is_chief and run.read_record() is None
    dataset = prepare.prepare_dataset(cohort, settings, run.path if is_new else None)
    settings = dataclasses.replace(dataset.settings, precision=distribute.resolve_precision(settings))
    if run.read_record() is None:
        settings = _pin_encoder(settings)
    source = dataset.cohort.corpus.source
    if manifest.is_saved_dataframe(source):
        settings = dataclasses.replace(settings, data=str(run.path.absolute() / source.name))
    dataset = dataclasses.replace(dataset, settings=settings)
    run.require_same_run(settings, dataset.fingerprint)
    if run.is_finished(settings):
        hint = " Increase --epochs to continue it." if settings.recipe.has_epochs else ""
        logger.info(f"This run has already finished.{hint}")
        return

    with distribute.translate_runtime_errors():
        shared_settings = dataclasses.replace(settings, data="", cache_dir="")
        if not cluster.is_equal_across_workers(json.dumps(dataset.fingerprint) + repr(shared_settings)):
            raise RunError("The workers differ in their flags or their data. Use the same on every worker.")
        plan = cross_validation.plan_run(dataset, cluster)
        if cluster.is_chief:
            run.write_record(settings, dataset.fingerprint, [fit.name for fit in plan.fits])
            if manifest.is_saved_dataframe(source):
                with storage.open_atomic_file(run.path / source.name) as file:
                    file.write(source.read_bytes())
            summary.write_screening_tables(dataset.cohort, run.path)
            summary.write_partitions(dataset.cohort, dataset.folds, run.path)
        logger.info(distribute.describe_device())
        cross_validation.run_cross_validation(plan, run)


def _pin_encoder(settings: Settings) -> Settings:
    """Resolves the revision of --weights and the default --depth, so that run.flags fixes the network."""
    from asthma_tf.model import network

    encoder_class: Any = network.get_encoder_class(settings.encoder)
    settings = dataclasses.replace(settings, weights=encoder_class.pinned(settings.weights))
    if registry.ENCODERS[settings.encoder].supports_depth and settings.depth is None:
        return dataclasses.replace(settings, depth=encoder_class.get_default_depth(settings.weights))
    return settings
