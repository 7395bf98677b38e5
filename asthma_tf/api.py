"""The public functions of `asthma_tf`. The commands call them, and their keywords are the flag names.

Slow imports are deferred to each call, so that `import asthma_tf` and `--help` are fast.
"""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from asthma_tf import runtime
from asthma_tf.config import defaults, settings
from asthma_tf.config.flags import ASSESS_FLAGS, OPTIONS, read_flag_file
from asthma_tf.config.table_options import TableOptions
from asthma_tf.runs import migration

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

    from asthma_tf.runs.evaluate import AssessedScores
    from asthma_tf.runs.loading import Run, Study
    from asthma_tf.serving.predictor import Predictor

Location = str | PathLike[str]


@runtime.preserve_root_logger()
def fit(data: "Location | pd.DataFrame | None", run_dir: Location | None = None, **flags: Any) -> "Run":
    """Runs `train`. `data` is a corpus, a manifest as a file or a DataFrame, or None for the demo."""
    with _parse_flags(data, flags) as flag_values:
        run_directory = _parse_option("run_dir", run_dir)
        if run_directory is None:
            defaults.resolve_settings(flag_values)  # validates the flags before the slow imports
        from asthma_tf.runs import train
        from asthma_tf.runs.loading import Run

        run_directory, is_chief = train.train_run(flag_values, run_directory)
    # The finished run may be visible only to the chief worker.
    return Run.load(run_directory) if is_chief else Run(run_directory, {})


def load_run(folder: Location) -> "Run":
    from asthma_tf.runs.loading import Run

    return Run.load(settings.expand_path(folder))


@runtime.preserve_root_logger()
def load_model(
    path: Location, prevalence: float | None = None, allow_unfamiliar: bool = False
) -> "Predictor":
    """Loads a run or an export. `prevalence` recalibrates its probabilities for another population."""
    from asthma_tf.runs import loading

    return loading.load_predictor(settings.expand_path(path), prevalence, allow_unfamiliar)


@runtime.preserve_root_logger()
def compare(
    data: "Location | pd.DataFrame | None",
    variants: "Iterable[Location] | Mapping[str, Mapping[str, Any]] | None" = None,
    study_dir: Location | None = None,
    **flags: Any,
) -> "Study":
    """Runs `study`. `variants` lists flag files or the paper's variants, or maps names to dicts of flags."""
    from asthma_tf.runs import directory, study
    from asthma_tf.runs.loading import Run, Study

    options = {name: flags.pop(name, None) for name in ("trials", "baseline", "select", "vary")}
    options, path = defaults.parse_values(options, OPTIONS), _parse_option("study_dir", study_dir)
    with _parse_flags(data, flags) as overrides:
        definitions = variants if isinstance(variants, Mapping) else _parse_option("variants", variants) or ()
        variant_flags = study.load_variants(definitions, overrides, options.pop("vary", None), path)
        path = path or directory.create_timestamped_directory(Path("studies"))
        text = study.run_study(variant_flags, overrides, path, **options)
    return Study(path, text, Run.load(path / study.SELECTED_RUN_NAME) if options.get("select") else None)


@runtime.preserve_root_logger()
def embed(paths: Iterable[Location], **flags: Any) -> "np.ndarray":
    """Returns a pretrained encoder's [recordings, features], with a row of NaN for each unusable file.

    Takes `encoder`, `weights`, `depth`, `width`, `layers`, `normalise_level`, `seed` and `cache_dir`.
    """
    if isinstance(paths, str | PathLike) or hasattr(paths, "columns"):
        raise TypeError('embed takes a list of paths, such as table["path"]')
    names = ("encoder", "weights", "depth", "width", "layers", "normalise_level", "seed", "cache_dir")
    flag_values = defaults.parse_values(flags, {name: OPTIONS[name] for name in names})
    fixed_flags = {"data": ".", "freeze_encoder": True, "modality": "any", "drop_pauses": False}
    settings = defaults.resolve_settings(flag_values | fixed_flags)
    runtime.load_tensorflow()
    from asthma_tf.training import scoring

    return scoring.embed_files([os.fspath(path) for path in paths], settings)


def assess(scores: "Location | pd.DataFrame", out: Location | None = None, **flags: Any) -> "AssessedScores":
    """Checks and reports any tool's scores: a table of participant, label, probability and any metadata.

    Takes `metadata`, `match_on`, `task`, `unit`, `columns`, `missing_values` and `label_range`.
    """
    from asthma_tf.runs.evaluate import assess_scores

    options = {name: OPTIONS[name] for name in ASSESS_FLAGS}
    return assess_scores(scores, out, **defaults.parse_values(flags, options))


def _parse_option(name: str, value: Any) -> Any:
    return defaults.parse_values({name: value}, OPTIONS).get(name)


@contextlib.contextmanager
def _parse_flags(data: Any, flags: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields `flags` merged over any `flagfile`. A DataFrame is saved as a temporary manifest."""
    flag_file = flags.pop("flagfile", None)
    flag_values = read_flag_file(flag_file, migration.migrate_flag_file) if flag_file else {}
    flag_values |= defaults.parse_values(flags)
    if not hasattr(data, "columns"):
        yield flag_values | defaults.parse_values({"data": data})
        return
    from asthma_tf.data.readers import manifest

    with tempfile.TemporaryDirectory() as directory:
        path = manifest.save_dataframe(data, Path(directory), TableOptions.from_flags(flag_values))
        yield flag_values | defaults.parse_values({"data": path})
