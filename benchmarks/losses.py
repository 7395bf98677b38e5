"""Measures the effect of the rr loss with YAMNet and the default settings, on one split of a corpus.

    python -m benchmarks.losses DIRECTORY CORPUS RECIPE [TRIALS]

CORPUS is a key of `CORPORA`, and RECIPE a key of `RECIPES`. Repeat the command to resume or to add trials.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import asthma_tf
from asthma_tf import console
from asthma_tf.evaluation.embeddings import compute_embedding_diagnostics
from asthma_tf.runs.loading import Run
from benchmarks.measurement import get_data_directory, get_yamnet_flags

CORPORA = {"svd": "disorder", "coughs": "covid"}  # the target of each
SPLIT_SEED = 2  # the defaults were tuned under seed 0
SAME_CLASS, RR = {"batching": "same_class"}, {"ssl": "rr", "ssl_weight": 0.1}
# The flags and the variants of each study. The first variant is the baseline.
RECIPES: dict[str, tuple[dict, dict[str, dict]]] = {
    "probe": (
        {},
        {
            "frozen": {"freeze_encoder": True},
            "mixed": {},
            "rr": RR,
            "rr_high_rate": RR | {"learning_rate": 1e-4},
        },
    ),
    "paper": ({"head": "paper"}, {"mixed": {}, "rr": RR}),
    "paper_frozen": (
        {"head": "paper", "freeze_encoder": True},
        {"mixed": {}, "same_class": SAME_CLASS, "rr": RR},
    ),
}


def compute_rr_loss(embeddings: np.ndarray, labels: np.ndarray) -> float:
    """Returns the mean loss over random same-class batches of 8."""
    rng, losses = np.random.default_rng(0), []
    for label in rng.choice(labels, 200):
        half1, half2 = np.split(rng.choice(embeddings[labels == label], 8, replace=False), 2)
        correlation = (half1 / np.linalg.norm(half1, axis=0)).T @ (half2 / np.linalg.norm(half2, axis=0))
        errors = (correlation - np.eye(len(correlation))) ** 2
        losses.append(0.995 * errors.trace() + 0.005 * errors.sum())
    return float(np.mean(losses))


def evaluate_trial(run: Run) -> dict[str, float]:
    labels = run.predictions.query("split == 'test'")["label"].to_numpy()
    with np.load(run.path / "model/scores.npz") as scores:
        embeddings = scores["test0.embeddings"]
    return {
        "AU-ROC": run.metrics["people"]["au_roc"],
        "Matched": run.metrics["checks"]["matched_au_roc"],
        "Best epoch": run.metrics["best_epoch"],
        "Epochs": len(pd.read_csv(run.path / "history.csv")),
        "Centred rr loss": compute_rr_loss(embeddings - embeddings.mean(axis=0), labels),
        **compute_embedding_diagnostics(embeddings),
        **run.metrics["checks"]["probes"],
    }


def main(directory: Path, corpus: str, recipe: str, trial_count: str = "3") -> None:
    flags, variants = RECIPES[recipe]
    flags = flags | {"target": CORPORA[corpus], "split_seed": SPLIT_SEED, "folds": 0, **get_yamnet_flags()}
    manifest, study_directory = (
        get_data_directory() / corpus / "manifest.csv",
        directory / f"{corpus}-{recipe}",
    )
    study = asthma_tf.compare(manifest, variants, study_directory, trials=int(trial_count), **flags)
    means = {name: pd.DataFrame(map(evaluate_trial, runs)).mean() for name, runs in study.runs.items()}
    rows = [[name, *(f"{value:.3f}" for value in values)] for name, values in means.items()]
    print(study.text, console.format_table(["Variant", *means["rr"].index], rows), sep="\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
