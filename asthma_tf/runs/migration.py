"""Converts the files of earlier releases to the current format on reading. Nothing on disk is modified.

Only this module handles format versions 1 to 3. Slow imports are deferred, since flag parsing imports it.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from asthma_tf import storage
from asthma_tf.config import defaults, flags

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

    from asthma_tf.data.cohort import AudioReader

_REMOVED_FLAGS = ("fallback", "calibration")
# Settings that a version lacked or gave another default, at the values that reproduce its behaviour.
_VERSION2_PREPROCESSING = {"augment": False, "equalise": False, "drop_pauses": False}
_VERSION3_IMPLIED: dict[str, Any] = {"adjust_for": ["none"], "centre": False, "ssl_warmup": 0}
_VERSION2_IMPLIED = _VERSION3_IMPLIED | _VERSION2_PREPROCESSING | {"depth": 0, "threshold_rule": "f1"}
_VERSION1_NETWORK = {"head": "paper", "layers": "last", "normalise_level": False}
_VERSION1_IMPLIED = _VERSION2_IMPLIED | _VERSION1_NETWORK | {"unit": "recording", "final_fit": False}
_IMPLIED_SETTINGS: dict[int, Mapping[str, Any]] = {
    1: _VERSION1_IMPLIED,
    2: _VERSION2_IMPLIED,
    3: _VERSION3_IMPLIED,
}
# These identify a run.flags, since a hand-written flag file is unlikely to set all of them.
_ALWAYS_STORED_FLAGS = {"max_unusable", "complete_only", "width", "rr_lambda", "precision", "distribute"}


def migrate_flag_file(lines: list[str]) -> list[str]:
    """Converts the lines of an earlier release's run.flags. Returns any other flag file unchanged."""
    names = [line.lstrip("-").partition("=")[0] for line in lines]
    if not set(names) >= _ALWAYS_STORED_FLAGS or "adjust_for" in names:
        return lines
    if "validation_folds" in names:
        return lines + flags.format_arguments(_VERSION3_IMPLIED)
    if "head" not in names:
        return lines + flags.format_arguments(_VERSION1_IMPLIED)
    line_by_flag = {name: line for name, line in zip(names, lines, strict=True) if name not in _REMOVED_FLAGS}
    flag_values, _ = flags.parse_arguments(flags.SETTINGS_FLAGS, list(line_by_flag.values()))
    ignored_flags = defaults.get_ignored_flags(flag_values)
    lines = [line for name, line in line_by_flag.items() if name not in ignored_flags]
    return lines + flags.format_arguments(_VERSION2_IMPLIED)


def migrate_run_settings(record: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings in `record`, the content of run.json."""
    settings = {name: value for name, value in record["settings"].items() if name not in _REMOVED_FLAGS}
    return {**_IMPLIED_SETTINGS.get(record["format_version"], {}), **settings}


def migrate_metrics(metrics: dict[str, Any], settings: Mapping[str, Any], run_path: Path) -> dict[str, Any]:
    """Converts the content of metrics.json. `settings` are those of run.json, not migrated."""
    if "task" not in metrics:
        test_set = "{positive} positive and {negative} negative people".format(**metrics["checks"]["people"])
        metrics = metrics | {"task": "binary", "classes": [], "repeats": [], "tested": test_set}
    if "validation_source" in metrics:
        return metrics
    has_dev = "dev" in set(storage.read_csv(run_path / "recordings.csv")["split"])
    is_unvalidated = metrics["best_epoch"] and not settings.get("fallback", True)
    source = "dev people" if has_dev else "starting probe" if is_unvalidated else "out-of-fold"
    added = {"validation_source": source, "fine_tuning": [], "failures": [], "notes": [], "unit": "recording"}
    metrics = added | {"target_sensitivity": None, "unfamiliar_share": None} | metrics
    if "people" in metrics:
        return metrics

    recording_metrics = _compute_test_metrics(storage.read_csv(run_path / "predictions.csv"))
    person_metrics = _compute_test_metrics(read_people(run_path))
    intervals = {name: {"value": value} for name, value in person_metrics.items()}
    checks = metrics["checks"] | {"intervals": intervals}
    return metrics | {"test": recording_metrics, "people": person_metrics, "checks": checks}


def read_people(run_path: Path) -> "pd.DataFrame":
    """Reads people.csv. For version 1, which did not write it, aggregates predictions.csv."""
    if (run_path / "people.csv").exists():
        return storage.read_csv(run_path / "people.csv")
    import pandas as pd

    from asthma_tf.tasks import BINARY

    rows = BINARY.add_scores(storage.read_csv(run_path / "predictions.csv"))
    group_columns = [name for name in ("split", "fold") if name in rows]
    groups = rows.assign(unit_id=rows["participant"]).groupby(group_columns)
    people = pd.concat([BINARY.aggregate_scores(group_rows) for _, group_rows in groups])
    people = people.drop_duplicates("participant", keep="last")
    return people.drop(columns=["logit", "unit_id", "submission"]).reset_index(drop=True)


def read_calibration_rows(run_path: Path, scale: float, shift: float) -> "pd.DataFrame":
    """Reads model/calibration.csv. For version 1, recovers the raw scores from predictions.csv."""
    if (run_path / "model/calibration.csv").exists():
        return storage.read_csv(run_path / "model/calibration.csv")
    from asthma_tf.tasks import BINARY

    rows = storage.read_csv(run_path / "predictions.csv")
    rows = rows[(rows["split"] == "dev") & (rows.get("fold", 1) == 1)]
    return rows.assign(raw=(BINARY.add_scores(rows)["logit"] - shift) / scale)


def migrate_seen_people(content: dict[str, Any], run_path: Path, read_audio: "AudioReader") -> dict[str, Any]:
    """Converts seen.json. Computes missing fingerprints from the recordings that are unchanged on disk."""
    if "fingerprints" in content:
        return content
    from asthma_tf.data.corpus import get_clips

    participants, audio_ids = zip(*content["recordings"], strict=True)
    rows = storage.read_csv(run_path / "recordings.csv")
    rows = rows[rows["participant"].isin(participants)]
    fingerprint_by_id = read_audio(get_clips(rows)).set_index("audio_id")["fingerprint"].to_dict()
    fingerprints = [fingerprint_by_id[audio_id] for audio_id in audio_ids if audio_id in fingerprint_by_id]
    return content | {"ids": {}, "fingerprints": fingerprints}


def migrate_model_metadata(content: dict[str, Any]) -> dict[str, Any]:
    """Converts an export's asthma_tf.json, or a run's model.json."""
    added: dict[str, Any] = {"sounds": ", ".join(content["modalities"])}
    added |= {"drop_pauses": False, "drop_beeps": False, "reference_spectrum": []}
    added |= {"failures": [], "weights": {}}
    added |= {"task": "binary", "classes": [], "threshold_rule": "f1"}
    if content["format_version"] == 1:
        added |= _VERSION1_NETWORK | {"encoder_shape": {"width": content["width"]}}
        added |= {"checks_familiarity": False, "folds": 0, "fitted_on_everyone": False, "sensitivity": None}
        added["metrics"] = {"unit": "recording", "target_sensitivity": None}
    return added | content


def migrate_weights(weights: "Mapping[str, np.ndarray]") -> "dict[str, np.ndarray]":
    """Converts a network from before version 4 to one with the same scores and embeddings."""
    import numpy as np

    from asthma_tf.audio.views import DISTORTIONS
    from asthma_tf.model.network import EMBEDDING_SIZE

    added: dict[str, np.ndarray] = {}
    converted: dict[str, np.ndarray] = {}
    for name, array in weights.items():
        if re.fullmatch(r"familiarity\d+\.mean", name):  # zero directions detect no distortion
            added[name.replace("mean", "directions")] = np.zeros((len(DISTORTIONS), len(array)), np.float32)
        elif name.endswith(".signs"):
            converted |= _migrate_readout(weights, name.removesuffix(".signs"))
        elif "hidden.kernel" in weights and (match := re.match(r"encoder(\d+)", name)):
            feature_count = len(weights.get(f"{match[0]}.projection.kernel", range(EMBEDDING_SIZE)))
            added[f"standardiser{match[1]}.mean"] = np.zeros(feature_count, np.float32)
            added[f"standardiser{match[1]}.gain"] = np.ones((), np.float32)
    return added | dict(weights) | converted


def _migrate_readout(weights: "Mapping[str, np.ndarray]", prefix: str) -> "dict[str, np.ndarray]":
    """Its embedding was the scores, and then a projection of the partial sums along the direction `signs`."""
    import numpy as np

    from asthma_tf.model.network import EMBEDDING_SIZE, PARTIAL_SUM_COUNT

    directions = np.atleast_2d(weights[f"{prefix}.direction"])
    kernel, bias = (weights[f"{prefix}.{name}"] for name in ("kernel", "bias"))
    score_rows = np.repeat(np.eye(len(directions), EMBEDDING_SIZE), PARTIAL_SUM_COUNT, axis=0)
    projection_rows = np.pad(kernel, [(0, 0), (len(directions), 0)]) * PARTIAL_SUM_COUNT**0.5
    return {
        f"{prefix}.direction": np.vstack([directions, weights[f"{prefix}.signs"]]),
        f"{prefix}.kernel": np.vstack([score_rows, projection_rows]) / EMBEDDING_SIZE,
        f"{prefix}.bias": np.pad(bias, (len(directions), 0)),
    }


def read_legacy_weights(export_path: Path, format_version: int) -> "dict[str, np.ndarray] | None":
    """Returns the weights of a version 1 export, whose graph `predict` cannot call and must rebuild."""
    if format_version > 1:
        return None
    import tensorflow as tf

    checkpoint = tf.train.load_checkpoint(str(export_path / "variables" / "variables"))
    keys = [key for key in checkpoint.get_variable_to_shape_map() if key.startswith("weights/")]
    return {key.split("/")[1].replace("..", "."): checkpoint.get_tensor(key) for key in keys}


def _compute_test_metrics(rows: "pd.DataFrame") -> dict[str, float]:
    from asthma_tf.metrics.units import Unit
    from asthma_tf.tasks import BINARY

    rows = rows.assign(unit_id=rows["participant"], group_id=rows["participant"], fold=rows.get("fold", 1))
    return BINARY.compute_metrics(rows[rows["split"] == "test"], Unit.RECORDING)
