"""The standard baseline: openSMILE's 6,373 ComParE features, extracted on every core, and scikit-learn.

    python -m benchmarks.smile RECORDINGS.csv OUT.csv

RECORDINGS.csv is a cross-validated run's recordings.csv, which supplies the folds.
Like `train`, the command ends with a fit on all recordings.
"""

import sys
from pathlib import Path

import joblib
import numpy as np
import opensmile
import pandas as pd
from sklearn import linear_model, pipeline, preprocessing


def extract_features(paths: list[str]) -> np.ndarray:
    def extract_chunk(chunk: np.ndarray) -> np.ndarray:
        smile = opensmile.Smile(opensmile.FeatureSet.ComParE_2016, opensmile.FeatureLevel.Functionals)
        return np.concatenate([smile.process_file(str(path)).to_numpy() for path in chunk])

    chunks = np.array_split(paths, joblib.cpu_count())
    return np.nan_to_num(np.concatenate(joblib.Parallel(-1)(map(joblib.delayed(extract_chunk), chunks))))


def fit_classifier(features: np.ndarray, labels: pd.Series) -> pipeline.Pipeline:
    ridge = linear_model.RidgeClassifierCV(np.logspace(2, 6, 9))
    return pipeline.make_pipeline(preprocessing.StandardScaler(), ridge).fit(features, labels)


def cross_validate_classifier(rows: pd.DataFrame, features: np.ndarray) -> pd.DataFrame:
    """Returns a row per person with label, fold and `probability`, which is an uncalibrated score."""
    scores = np.zeros(len(rows))
    for fold in rows["fold"].unique():
        is_test = (rows["fold"] == fold).to_numpy()
        classifier = fit_classifier(features[~is_test], rows["label"][~is_test])
        scores[is_test] = classifier.decision_function(features[is_test])
    people = rows.assign(probability=scores).groupby(["participant", "label", "fold"])["probability"].mean()
    return people.reset_index()


if __name__ == "__main__":
    recordings = pd.read_csv(sys.argv[1])
    recording_features = extract_features(recordings["path"].tolist())
    cross_validate_classifier(recordings, recording_features).to_csv(Path(sys.argv[2]), index=False)
    fit_classifier(recording_features, recordings["label"])
