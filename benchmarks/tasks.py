"""Compares regression, multiclass and per-visit models with openSMILE, on real speech and the same folds.

    python -m benchmarks.tasks DIRECTORY [age states anger who] [TRAIN'S FLAGS]

The default encoder is YAMNet. Runs are stored in DIRECTORY, so repeating the command resumes it.
EmoDB has acted emotions, which are only a proxy for a patient's changing state.
"who" is a negative control: each label is random, with a probability that depends only on the actor.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import linear_model, metrics, model_selection, pipeline, preprocessing

import asthma_tf
from asthma_tf import console
from asthma_tf.config.flags import SETTINGS_FLAGS, parse_arguments
from asthma_tf.runs.loading import Run
from benchmarks import smile
from benchmarks.measurement import get_data_directory, get_yamnet_flags

CASES = {
    "age": {"task": "regression", "target": "age"},
    "states": {"task": "classes", "target": "emotion", "unit": "visit"},
    "anger": {"target": "emotion=anger:no=happiness", "unit": "visit"},
    "who": {"target": "by_chance", "unit": "visit"},
}
METRIC_NAMES = ("within_person_au_roc", "au_roc", "recall", "mae", "coverage")


def read_manifest(case: str) -> pd.DataFrame:
    corpus_directory = get_data_directory() / ("svd" if case == "age" else "emodb")
    rows = pd.read_csv(corpus_directory / "manifest.csv", dtype={"participant": str})
    if case == "who":
        probabilities = rows["sex"].map({"male": 0.2, "female": 0.8})  # predictable for an unseen speaker
        rows["by_chance"] = np.random.default_rng(0).binomial(1, probabilities)
    return rows.assign(path=[str(corpus_directory / name) for name in rows["path"]])


def evaluate_opensmile(run: Run) -> str:
    rows, is_regression = run.predictions.query("split == 'test'"), run.metrics["task"] == "regression"
    ridge = (linear_model.RidgeCV if is_regression else linear_model.RidgeClassifierCV)(np.logspace(2, 6, 9))
    predictions = model_selection.cross_val_predict(
        pipeline.make_pipeline(preprocessing.StandardScaler(), ridge),
        smile.extract_features(rows["path"].tolist()),
        rows["label"],
        cv=model_selection.PredefinedSplit(rows["fold"]),
    )
    if is_regression:
        people = rows.assign(estimate=predictions).groupby("participant")[["label", "estimate"]].mean()
        return f"mae {metrics.mean_absolute_error(people['label'], people['estimate']):.3f}"
    weights = 1 / rows.groupby("participant")["label"].transform("size")
    return f"recall {metrics.balanced_accuracy_score(rows['label'], predictions, sample_weight=weights):.3f}"


def main(arguments: list[str]) -> None:
    overrides, (output_directory, *cases) = parse_arguments(SETTINGS_FLAGS, arguments)
    flags: dict = {"freeze_encoder": True, "folds": 5, "split_seed": 1, "final_fit": False}
    flags |= ({} if "encoder" in overrides else get_yamnet_flags()) | overrides
    rows = []
    for case in cases or CASES:
        run_dir = Path(output_directory, f"{case}-{flags['encoder']}-{flags['split_seed']}")
        run = asthma_tf.fit(read_manifest(case), run_dir, **CASES[case] | flags)
        intervals = run.metrics["checks"]["intervals"]
        scores = [f"{name} {intervals[name]['value']:.3f}" for name in METRIC_NAMES if name in intervals]
        has_baseline = case in ("age", "states") and flags["encoder"] == "yamnet"
        rows.append([case, ", ".join(scores), evaluate_opensmile(run) if has_baseline else ""])
        print(case, *run.metrics["checks"]["findings"], sep="\n  ", file=sys.stderr)
    print(console.format_table(["Case", "Ours", "openSMILE"], rows))


if __name__ == "__main__":
    main(sys.argv[1:])
