"""Measures a probe's AU-ROC against the number of transformer blocks, on four corpora.

    python -m benchmarks.depth CACHE_DIR ENCODER [DEPTH ...]

The scores are from leave-one-person-out cross-validation, without device-robustness preprocessing.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import asthma_tf
from asthma_tf import console
from asthma_tf.config.defaults import resolve_settings
from asthma_tf.metrics.units import compute_person_weights
from asthma_tf.runs import prepare
from asthma_tf.training import ridge
from benchmarks.measurement import CORPORA, get_data_directory

DEFAULT_DEPTHS = [2, 3, 4, 6, 8, 12]  # both default models have 12 blocks
FIRST_LATE_LAYER, LATE_LAYER_WEIGHT = 10, 0.1  # as in model/pooling.py


def load_recordings(corpus: str, cache_dir: Path) -> pd.DataFrame:
    """Selects the bell mode in KAUH, and happiness and anger in EmoDB."""
    if corpus == "emodb":
        rows = pd.read_csv(get_data_directory() / "emodb/manifest.csv").query(
            "emotion in ['happiness', 'anger']"
        )
        paths = [get_data_directory() / "emodb" / name for name in rows["path"]]
        return rows.assign(path=paths, label=(rows["emotion"] == "anger").astype(int))
    flags = {"data": get_data_directory() / CORPORA[corpus].data, "weights": "random", "cache_dir": cache_dir}
    settings = resolve_settings(flags | CORPORA[corpus].flags)
    rows = prepare.screen_cohort(prepare.read_cohort(settings), settings).selected_recordings
    return rows[[corpus != "kauh" or Path(path).name[0] == "B" for path in rows["path"]]]


def compute_au_roc(layer_features: np.ndarray, rows: pd.DataFrame) -> float:
    """Fits a probe to `layer_features` [recordings, means and deviations, layers, features]."""
    _, _, layer_count, layer_size = layer_features.shape
    read_features = layer_features.reshape(len(rows), -1).__getitem__
    labels = rows["label"].to_numpy(int)
    weights = compute_person_weights(rows.assign(unit_id=rows["participant"]))
    statistics = ridge.compute_feature_statistics(read_features, weights, [layer_size] * 2 * layer_count)
    layer_weights = [LATE_LAYER_WEIGHT if index >= FIRST_LATE_LAYER else 1 for index in range(layer_count)]
    gain = statistics.compute_balanced_gain(2 * layer_weights)
    person_indices = pd.factorize(rows["participant"])[0]
    solution = ridge.fit_ridge(read_features, statistics.mean, gain, labels, person_indices, weights)
    return roc_auc_score(labels, solution.held_out_scores, sample_weight=weights)


def main(cache_dir: Path, encoder: str, depths: list[int]) -> None:
    table = []
    for corpus in [*CORPORA, "emodb"]:
        rows = load_recordings(corpus, cache_dir)
        features = asthma_tf.embed(rows["path"], encoder=encoder, depth=max(depths), cache_dir=cache_dir)
        layer_features = features.reshape(len(rows), 2, max(depths) + 1, -1)
        au_rocs = [compute_au_roc(layer_features[:, :, : depth + 1], rows) for depth in depths]
        table.append([corpus, *(f"{au_roc:.3f}" for au_roc in au_rocs)])
    print(console.format_table([encoder, *(f"{depth} blocks" for depth in depths)], table))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], list(map(int, sys.argv[3:])) or DEFAULT_DEPTHS)
