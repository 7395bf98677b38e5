"""The data step that `prepare`, `train` and `evaluate` share."""

import dataclasses
import functools
import hashlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import xxhash

from asthma_tf.audio.cache import AudioCache
from asthma_tf.config.settings import Settings
from asthma_tf.data import cohort as cohorts
from asthma_tf.data import readers, splits, summary
from asthma_tf.data.cohort import Cohort
from asthma_tf.runs.directory import lock_output_directory

logger = logging.getLogger(__name__)

# Written before the corpus is validated, so a failed command may leave them in its output directory.
SCREENING_FILES = ("rejected.csv", "columns.csv")
_OUTPUT_FILES = (*SCREENING_FILES, "recordings.csv", "partitions.md")


@dataclasses.dataclass(frozen=True)
class Dataset:
    cohort: Cohort
    folds: list[pd.Series]  # for each fold, each usable recording's partition
    settings: Settings  # with modality, metadata, match_on and folds resolved

    @property
    def fold_count(self) -> int:
        """The number of folds, or 0 for a single test set."""
        return len(self.folds) if self.settings.folds else 0

    @functools.cached_property
    def fold_values(self) -> pd.Series | None:
        """Under --folds=COLUMN, the value that each fold tests, under the column's name."""
        if not isinstance(self.settings.folds, str):
            return None
        return splits.get_fold_values(self.cohort, self.settings.folds).drop_duplicates().sort_values()

    @functools.cached_property
    def fingerprint(self) -> dict[str, str]:
        """A hash of each input on which a stored result depends."""
        recordings = self.cohort.recordings
        metadata = self.cohort.metadata.select(recordings.index)
        inputs = {
            "audio": [recordings["audio_id"]],
            "people": [recordings[name] for name in ("participant", "submission", "modality")],
            "labels": [recordings["label"]],
            "metadata": [metadata.categories[name] for name in metadata.columns],
            "checked columns": [values for _, values in metadata.values.items()],
            "partitions": self.folds,
            "dates": [recordings["date"]],
        }
        return _hash_dependencies(self.settings) | {
            name: hashlib.sha256(json.dumps([column.tolist() for column in columns]).encode()).hexdigest()
            for name, columns in inputs.items()
        }


def read_cohort(settings: Settings, all_modalities: bool = False, classes: Sequence[str] = ()) -> Cohort:
    """Reads the tables but no audio. With `all_modalities`, --modality defaults to all in the corpus."""
    # A manifest without a modality column has the first modality of --modality.
    default_modality = settings.modality[0] if settings.modality else "speech"
    corpus = readers.read_corpus(
        settings.data, Path(settings.cache_dir), default_modality, settings.table_options
    )
    if corpus.kind == "demo":
        logger.info(f"No --data, so this is the demo. {summary.SYNTHETIC_NOTICE}")
    if all_modalities and not settings.modality:
        settings = dataclasses.replace(settings, modality=tuple(corpus.recordings["modality"].unique()))
    return cohorts.label_corpus(corpus, settings, tuple(classes))


def prepare_dataset(cohort: Cohort, settings: Settings, output_directory: Path | None) -> Dataset:
    """Reads the audio and splits the people. Writes `SCREENING_FILES` even if the corpus is invalid."""
    cohort = screen_cohort(cohort, settings)
    log_cohort(cohort, output_directory)
    return split_dataset(cohort, settings)


def write_prepared_dataset(settings: Settings, output_directory: Path) -> Dataset:
    """Runs `prepare`. Without --modality it checks every modality, since they share one split."""
    cohort = read_cohort(settings, all_modalities=True)
    with lock_output_directory(output_directory, ignored_files=SCREENING_FILES):
        dataset = prepare_dataset(cohort, settings, output_directory)
        summary.write_partitions(dataset.cohort, dataset.folds, output_directory)
    logger.info(f"Wrote {', '.join(_OUTPUT_FILES)} in {output_directory}")
    return dataset


def screen_cohort(cohort: Cohort, settings: Settings) -> Cohort:
    return cohorts.screen_audio(cohort, get_audio_reader(settings))


def get_audio_reader(settings: Settings) -> cohorts.AudioReader:
    return AudioCache(Path(settings.cache_dir)).load_clips


def log_cohort(cohort: Cohort, output_directory: Path | None) -> None:
    """Reports the excluded recordings. It precedes validation, so that it can explain a rejected corpus."""
    logger.info("\n".join(summary.describe_cohort(cohort)))
    if output_directory:
        summary.write_screening_tables(cohort, output_directory)


def split_dataset(cohort: Cohort, settings: Settings) -> Dataset:
    """Validates and splits a cohort that `screen_cohort` returned."""
    fold_count = splits.get_fold_count(cohort, settings)
    settings = dataclasses.replace(
        settings,
        modality=cohort.modalities,
        metadata=cohort.metadata.columns,
        match_on=cohort.metadata.match_on,
        folds=settings.folds or fold_count,
    )
    splits.require_min_class_size(cohort, fold_count, settings.target)
    cohorts.require_usable_fraction(cohort, settings.max_unusable)
    if settings.shuffle_labels is not None:
        cohort = cohorts.shuffle_labels(cohort, settings.shuffle_labels)
    folds = splits.split_cohort(cohort, settings)
    needs_dev = settings.recipe.stops_early and "split" not in cohort.all_recordings
    splits.require_every_class(cohort, folds, needs_dev=needs_dev)
    if len(folds) > 1:
        logger.info(f"\nFold 1 of {len(folds)}:")
    logger.info(f"\n{summary.format_partition_table(cohort, folds[0], cohort.modalities)}\n")
    return Dataset(cohort, folds, settings)


def _hash_dependencies(settings: Settings) -> dict[str, str]:
    """Hashes local weights and registered code. Skips deleted weights, so that a finished run loads."""
    digests = {}
    weights = Path(settings.weights)
    if weights.is_absolute() and weights.exists():
        files = sorted(filter(Path.is_file, weights.rglob("*"))) if weights.is_dir() else [weights]
        file_digests = [_hash_file(file) for file in files if not _is_hidden(file.relative_to(weights))]
        digests["weights"] = xxhash.xxh3_128_hexdigest("".join(file_digests).encode())
    if versions := settings.registered_versions:
        digests["registered code"] = json.dumps(versions)
    return digests


def _is_hidden(path: Path) -> bool:
    return any(part.startswith(".") for part in path.parts)


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
