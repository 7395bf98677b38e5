"""Loads a stored model, run or study."""

import dataclasses
import functools
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from asthma_tf import runtime, storage
from asthma_tf.config import defaults, registry
from asthma_tf.config.flags import EXPORT_FLAGS, OPTIONS
from asthma_tf.config.table_options import TABLE_FLAGS, TableOptions
from asthma_tf.data.readers import manifest
from asthma_tf.errors import RunError
from asthma_tf.runs import migration
from asthma_tf.runs.directory import RunDirectory
from asthma_tf.serving.metadata import FORMAT_VERSION, METADATA_FILE, ModelMetadata, find_export

if TYPE_CHECKING:
    from asthma_tf.model.network import Network
    from asthma_tf.serving.predictor import Predictor


def read_model_metadata(path: Path) -> ModelMetadata:
    content = storage.read_versioned_json(path, FORMAT_VERSION)
    try:
        return ModelMetadata.from_json(migration.migrate_model_metadata(content))
    except (KeyError, TypeError, ValueError) as error:
        raise RunError(f"{path} is corrupt. Restore it from a backup, or export the run again.") from error


def load_model_metadata(directory: Path) -> ModelMetadata:
    """Reads the metadata of a run or an export, without loading TensorFlow."""
    return read_model_metadata(find_export(directory) / METADATA_FILE)


def load_network(metadata: ModelMetadata, weights: Mapping[str, np.ndarray], directory: Path) -> "Network":
    """Rebuilds a network and assigns `weights`. `directory` contains any files that the encoder saved."""
    if metadata.encoder not in registry.ENCODERS:
        raise RunError(
            f"This run uses the custom encoder {metadata.encoder}. To export it again, register that "
            "encoder and call the run's export() in Python."
        )
    from asthma_tf.model.network import HEADS, get_encoder_class, use_random_seed
    from asthma_tf.model.preprocessing import Preprocessing

    encoder_class, weights = get_encoder_class(metadata.encoder), migration.migrate_weights(weights)
    directions = weights.get("readout0.direction")
    with use_random_seed(0):
        network = HEADS[metadata.head](
            lambda: encoder_class.rebuild(metadata.encoder_shape, directory),
            len(metadata.modalities),
            Preprocessing(
                metadata.normalise_level,
                metadata.drop_pauses,
                tuple(metadata.reference_spectrum),
                metadata.drop_beeps,
            ),
            metadata.label_task.raw_shape,
            **({} if directions is None else {"direction_count": len(directions)}),
        )
    variables = network.get_stored_weights() if metadata.checks_familiarity else network.get_scoring_weights()
    for name, variable in variables.items():
        if name not in weights or weights[name].shape != variable.shape:
            raise RunError(f"The stored weights are corrupt ({name}). Restore a backup, or train again.")
        variable.assign(weights[name])
    return network


def load_predictor(
    path: Path, prevalence: float | None = None, allow_unfamiliar: bool = False
) -> "Predictor":
    export_path = find_export(path)
    metadata = load_model_metadata(export_path).shift_to_prevalence(prevalence)
    runtime.load_tensorflow()
    runtime.disable_tf32()
    import tensorflow as tf

    from asthma_tf.encoders.kernels import ScoringKernels
    from asthma_tf.model.inference_graph import InferenceGraph
    from asthma_tf.serving.predictor import Predictor
    from asthma_tf.serving.signatures import ServingModule

    try:
        weights = migration.read_legacy_weights(export_path, metadata.format_version)
        if weights is None:
            return Predictor(tf.saved_model.load(str(export_path)), metadata, allow_unfamiliar)
    except (OSError, ValueError, IndexError, KeyError, tf.errors.OpError) as error:
        raise RunError(f"{export_path} is corrupt or incomplete. Export the run again.") from error
    network = load_network(metadata, weights, export_path)
    module = ServingModule(InferenceGraph(network, ScoringKernels()), network.encoders[0], metadata)
    return Predictor(module, metadata, allow_unfamiliar)


@dataclasses.dataclass(frozen=True)
class Run:
    path: Path
    metrics: dict[str, Any] = dataclasses.field(repr=False)  # the content of metrics.json

    @classmethod
    def load(cls, directory: Path) -> "Run":
        return cls(directory, RunDirectory(directory).read_metrics())

    @functools.cached_property
    def predictions(self) -> pd.DataFrame:
        return storage.read_csv(self.path / "predictions.csv")

    @functools.cached_property
    def people(self) -> pd.DataFrame:
        return migration.read_people(self.path)

    @functools.cached_property
    def visits(self) -> pd.DataFrame:
        if not (self.path / "visits.csv").exists():
            raise RunError(f"{self.path} has no visits, since it was not trained with --unit=visit.")
        return storage.read_csv(self.path / "visits.csv")

    @functools.cached_property
    @runtime.preserve_root_logger()
    def model(self) -> "Predictor":
        return load_predictor(self.path)

    @runtime.preserve_root_logger()
    def export(self, **flags: Any) -> Path:
        """Runs the `export` command, with its flags as keywords. `calibrate_on` may be a DataFrame."""
        from asthma_tf.runs import export

        options = {name: OPTIONS[name] for name in EXPORT_FLAGS}
        table_flags = defaults.parse_values({name: flags.get(name) for name in TABLE_FLAGS})
        with tempfile.TemporaryDirectory() as temporary_directory:
            if isinstance(table := flags.get("calibrate_on"), pd.DataFrame):
                flags["calibrate_on"] = manifest.save_dataframe(
                    table, Path(temporary_directory), TableOptions(**table_flags)
                )
            return export.export_run(self.path, **defaults.parse_values(flags, options))

    def _repr_html_(self) -> str:
        from asthma_tf.report import html

        return html.embed_in_iframe((self.path / "report.html").read_text(encoding="utf-8", errors="replace"))


@dataclasses.dataclass(frozen=True)
class Study:
    path: Path
    text: str = dataclasses.field(repr=False)  # the content of results.md
    selected: Run | None

    @functools.cached_property
    def results(self) -> pd.DataFrame:
        return storage.read_csv(self.path / "results.csv")

    @functools.cached_property
    def runs(self) -> dict[str, list[Run]]:
        """Each variant's finished trials."""
        trial_counts = self.results.set_index("variant")["trials"].drop("selected", errors="ignore")
        return {
            name: [Run.load(self.path / name / f"trial{index + 1}") for index in range(trial_count)]
            for name, trial_count in trial_counts.items()
        }

    def _repr_markdown_(self) -> str:
        return self.text
