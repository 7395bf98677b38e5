"""Compares the defaults with openSMILE and scikit-learn, per person, on the same five folds.

    python -m benchmarks.accuracy DIRECTORY [CORPUS:RECIPE ...]

Runs are stored in DIRECTORY, so repeating the command resumes it. The defaults were selected on split seeds
>= 100, and this benchmark uses seeds from 1. Macro recall evaluates the threshold. The Brier score and the
calibration slope evaluate the probabilities, where a fine-tuned model should equal the frozen probe.
"""

import functools
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import recall_score, roc_auc_score

import asthma_tf
from asthma_tf import console
from asthma_tf.runs.loading import Run
from benchmarks import smile
from benchmarks.measurement import CORPORA, compute_svd_matched_au_roc, get_data_directory, get_yamnet_flags

RECIPES: dict[str, dict] = {
    "frozen": {"freeze_encoder": True},
    "last_layer": {"freeze_encoder": True, "layers": "last"},
    "tuned": {},
    "rr": {"ssl": "rr", "ssl_weight": 0.1},
    "whisper": {"freeze_encoder": True, "encoder": "whisper", "weights": "openai/whisper-small"},
    "wav2vec2": {"freeze_encoder": True, "encoder": "wav2vec2", "weights": "facebook/wav2vec2-base-960h"},
    "undefended": {"freeze_encoder": True, "augment": False, "equalise": False, "drop_pauses": False},
    "shuffled": {"freeze_encoder": True},
    "opensmile": {"freeze_encoder": True},  # the run only supplies the folds
}


def load_or_fit_run(output_directory: Path, corpus: str, recipe: str, seed: int) -> Run:
    flags = get_yamnet_flags() | CORPORA[corpus].flags | RECIPES[recipe]
    if recipe == "shuffled":
        flags["shuffle_labels"] = seed
    run_dir = output_directory / f"{corpus}-{'frozen' if recipe == 'opensmile' else recipe}-{seed}"
    if (run_dir / "metrics.json").exists():
        return asthma_tf.load_run(run_dir)
    data_path = get_data_directory() / CORPORA[corpus].data
    # The final fit does not affect the scores.
    return asthma_tf.fit(data_path, run_dir, folds=5, split_seed=seed, final_fit=False, **flags)


@functools.cache
def get_smile_features(paths: tuple[str, ...]) -> np.ndarray:
    return smile.extract_features(list(paths))


def compute_metrics(output_directory: Path, corpus: str, recipe: str, seed: int) -> dict[str, float]:
    run = load_or_fit_run(output_directory, corpus, recipe, seed)
    people, metrics = run.people, {}
    if recipe == "opensmile":
        rows = run.predictions.query("split == 'test'").sort_values("path")
        people = smile.cross_validate_classifier(rows, get_smile_features(tuple(rows["path"])))
    else:
        metrics["Brier"] = np.mean((people["probability"] - people["label"]) ** 2)
        metrics["A constant's"] = people["label"].var(ddof=0)
        metrics["Macro recall"] = recall_score(people["label"], people["prediction"], average="macro")
        metrics["Slope"] = run.metrics["checks"]["calibration"]["slope"]
    fold_au_rocs = [roc_auc_score(fold["label"], fold["probability"]) for _, fold in people.groupby("fold")]
    matched_au_roc = compute_svd_matched_au_roc(people) if corpus == "svd" else np.nan
    return {"AU-ROC": np.mean(fold_au_rocs), "Matched": matched_au_roc} | metrics


def main(output_directory: Path, cases: list[str]) -> None:
    """Runs each CORPUS:RECIPE in `cases`. An optional third field is the split count, as in svd:tuned:1."""
    columns = ["AU-ROC", "Matched", "Brier", "A constant's", "Macro recall", "Slope"]
    rows = []
    for case in cases or [f"{corpus}:{recipe}" for corpus in CORPORA for recipe in RECIPES]:
        corpus, recipe, *split_count = case.split(":")
        seeds = range(1, 1 + int(split_count[0] if split_count else CORPORA[corpus].splits))
        results = [compute_metrics(output_directory, corpus, recipe, seed) for seed in seeds]
        table = pd.DataFrame(results, columns=columns)
        au_rocs = " ".join(f"{au_roc:.3f}" for au_roc in table["AU-ROC"])
        rows.append([corpus, recipe, *(f"{mean:.3f}".replace("nan", "") for mean in table.mean()), au_rocs])
        print(*rows[-1], file=sys.stderr)
    print(console.format_table(["Corpus", "Recipe", *columns, "AU-ROC of each split"], rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
