"""Measures robustness to unseen phones, rooms and pauses, under five-fold cross-validation.

    python -m benchmarks.devices DIRECTORY [svd kauh cough modes] [TRAIN'S FLAGS]

The default is frozen YAMNet on split seed 1. DIRECTORY stores the transformed recordings and the cache.
"modes" trains on KAUH's bell recordings, and tests on the stethoscope's two other modes.
"""

import dataclasses
import functools
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.io import wavfile
from sklearn.metrics import recall_score, roc_auc_score

from asthma_tf import console, runtime
from asthma_tf.audio import Clip
from asthma_tf.audio.cache import AudioCache
from asthma_tf.config.defaults import resolve_settings
from asthma_tf.config.flags import SETTINGS_FLAGS, parse_arguments
from asthma_tf.data.examples import CachedAudio, Examples
from asthma_tf.metrics.units import Unit
from asthma_tf.runs import prepare
from asthma_tf.tasks import BINARY
from benchmarks import conditions
from benchmarks.measurement import CORPORA, get_data_directory, get_yamnet_flags

AS_RECORDED, PHONES, PAUSES, ONE_PHONE = "As recorded", "Assorted phones", "Pauses", "One new phone"
TRANSFORMS: dict[str, Callable] = {
    PHONES: conditions.simulate_phone,
    f"{PHONES}, again": conditions.simulate_phone,
    PAUSES: conditions.insert_pauses,
    ONE_PHONE: functools.partial(conditions.simulate_phone, phone=1),
}
CONDITIONS = {
    "svd": [PHONES, f"{PHONES}, again", PAUSES, ONE_PHONE],  # two draws differ by 0.015 in AU-ROC
    "kauh": [PAUSES],
    "cough": [PHONES, PAUSES],
    "modes": ["Diaphragm", "Extended"],
}
CALIBRATION_PEOPLE_PER_CLASS = 30


def prepare_audio_file(audio: CachedAudio, condition: str, directory: Path) -> str:
    """Returns the path of `audio` under `condition`, and writes the file if it needs a transform."""
    if condition not in TRANSFORMS:  # a KAUH file name starts with the initial of its stethoscope mode
        source_path = Path(audio.clip.path)
        return str(source_path.with_name(condition[0] + source_path.name[1:]))
    path = directory / condition / f"{audio.audio_id}.wav"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        rng = np.random.default_rng([int(audio.audio_id, 16), *condition.encode()])
        samples = TRANSFORMS[condition](audio.read_samples(), rng)
        wavfile.write(path, conditions.RATE_HZ, samples.astype(np.float32))
    return str(path)


def apply_condition(examples: Examples, condition: str, directory: Path, cache: AudioCache) -> Examples:
    if condition == AS_RECORDED:
        return examples
    clips = [Clip(prepare_audio_file(audio, condition, directory)) for audio in examples.audio[0] if audio]
    metadata = cache.load_clips(clips)
    audio = list(map(CachedAudio, metadata["entry"], clips, metadata["seconds"], strict=True))
    return dataclasses.replace(examples, audio=[audio])


def prepare_corpus(corpus: str, directory: Path) -> dict:
    """Returns the flags that select `corpus`. For "modes", writes a manifest of the bell recordings."""
    if corpus != "modes":
        return {"data": get_data_directory() / CORPORA[corpus].data, **CORPORA[corpus].flags}
    settings = resolve_settings({"data": get_data_directory() / "kauh", "weights": "random"})
    rows = prepare.read_cohort(settings).recordings
    bell_rows = rows[[Path(path).name.startswith("B") for path in rows["path"]]]
    manifest = bell_rows[["path", "participant"]].assign(asthma=bell_rows["label"].astype(int))
    manifest.to_csv(directory / "bell.csv", index=False)
    return {"data": directory / "bell.csv"}


def score_conditions(corpus: str, directory: Path, flags: dict) -> dict[str, pd.DataFrame]:
    """Returns the test people's scores by condition."""
    # These import TensorFlow, which `runtime.load_tensorflow` must configure first.
    from asthma_tf.runs import cross_validation
    from asthma_tf.training import distribute
    from asthma_tf.training.checkpoints import OutputPaths
    from asthma_tf.training.recipes import RECIPES
    from asthma_tf.training.scoring import Scorer

    settings = resolve_settings(prepare_corpus(corpus, directory) | flags)
    settings = dataclasses.replace(settings, precision=distribute.resolve_precision(settings))
    dataset = prepare.prepare_dataset(prepare.read_cohort(settings), settings, None)
    plan = cross_validation.plan_run(dataset, distribute.connect_cluster("off"))
    scorer, cache = Scorer(plan.engine), AudioCache(settings.cache_dir)
    recipe = RECIPES[dataset.settings.recipe.name](scorer)
    scores: dict[str, list[pd.DataFrame]] = {name: [] for name in [AS_RECORDED, *CONDITIONS[corpus]]}
    for fit in plan.fits:
        if fit.test is None:  # the final fit
            continue
        with tempfile.TemporaryDirectory() as root:
            paths = OutputPaths(Path(root, "checkpoints"), Path(root, "tensorboard"), "", lambda _: None)
            model = recipe.fit(fit.examples, paths, fit.prevalence)
        for condition, tables in scores.items():
            rows = scorer.score_examples(model, apply_condition(fit.test, condition, directory, cache)).rows
            tables.append(dataset.cohort.task.aggregate_scores(rows, model.calibration))
    return {condition: pd.concat(tables, ignore_index=True) for condition, tables in scores.items()}


def recalibrate_predictions(people: pd.DataFrame) -> pd.DataFrame:
    """Simulates --calibrate_on: 20 times per fold, a random sample sets the threshold for the remainder."""
    tables = []
    for _, fold in people.assign(raw=people["logit"]).groupby("fold"):
        for seed in range(20):
            sample = fold.groupby("label").sample(CALIBRATION_PEOPLE_PER_CLASS, random_state=seed)
            calibration = BINARY.fit_local_calibration(sample, Unit.PERSON, None)
            held_out = fold.drop(sample.index)
            outputs = BINARY.compute_outputs(held_out["raw"].to_numpy(), calibration)
            tables.append(held_out.assign(prediction=outputs["prediction"]))
    return pd.concat(tables)


def format_metrics(people: pd.DataFrame, unmodified_people: pd.DataFrame) -> list[str]:
    au_roc = np.mean([roc_auc_score(fold["label"], fold["logit"]) for _, fold in people.groupby("fold")])
    specificity, sensitivity = recall_score(people["label"], people["prediction"], average=None)
    flip_rate = np.mean(people["prediction"] != unmodified_people["prediction"].reindex(people.index))
    brier = np.mean((people["probability"] - people["label"]) ** 2)
    return [f"{au_roc:.3f}", f"{sensitivity:.2f}", f"{specificity:.2f}", f"{flip_rate:.1%}", f"{brier:.3f}"]


def main(arguments: list[str]) -> None:
    overrides, (path, *corpora) = parse_arguments(SETTINGS_FLAGS, arguments)
    directory = Path(path).absolute()
    directory.mkdir(parents=True, exist_ok=True)
    flags: dict = {"freeze_encoder": True, "split_seed": 1, "folds": 5, "final_fit": False}
    flags |= (
        {"cache_dir": directory / "cache"}
        | ({} if "encoder" in overrides else get_yamnet_flags())
        | overrides
    )
    runtime.load_tensorflow()
    rows = []
    for corpus in corpora or CONDITIONS:
        scores = score_conditions(corpus, directory, flags)
        if ONE_PHONE in scores:
            scores[f"{ONE_PHONE}, recalibrated"] = recalibrate_predictions(scores[ONE_PHONE])
        for condition, people in scores.items():
            rows.append([corpus, condition, *format_metrics(people, scores[AS_RECORDED])])
    headings = ["Corpus", "Test", "AU-ROC", "Sensitivity", "Specificity", "Decisions changed", "Brier"]
    print(console.format_table(headings, rows))


if __name__ == "__main__":
    main(sys.argv[1:])
