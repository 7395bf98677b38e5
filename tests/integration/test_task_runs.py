"""Regression, classes and visits through training, export, `predict`, `evaluate` and studies."""

import io

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from scipy.io import wavfile
from support import generate_waveform, read_table, run_command, skip_export

import asthma_tf
from asthma_tf.config.defaults import resolve_settings
from asthma_tf.data.readers import demo
from asthma_tf.errors import DataError, SettingsError
from asthma_tf.runs import evaluate, prepare
from asthma_tf.runs.cross_validation import plan_run
from asthma_tf.runs.directory import HistoryWriter, RunDirectory
from asthma_tf.runs.predict import PredictionJob, PredictionRequest
from asthma_tf.training import distribute
from asthma_tf.training.recipes import RECIPES
from asthma_tf.training.scoring import Scorer

CLASS_NAMES = ["low", "=mid", "High"]
ESTIMATE_COLUMNS = ["estimate", "estimate_low", "estimate_high"]
REGRESSION_FLAGS = {"task": "regression", "target": "hz"}
CLASSES_FLAGS = {"task": "classes", "target": "level"}
FINE_TUNING_FLAGS = {"head": "probe", "layers": "all", "epochs": 2, "learning_rate": 1e-5}
PAPER_FLAGS = {"encoder": "vggish", "head": "paper", "layers": "last", "epochs": 6, "learning_rate": 1e-3}


@pytest.fixture(scope="module")
def visits(tmp_path_factory):
    """A manifest of four visits of 36 people. Both labels follow the frequency of narrow-band noise.

    Narrow encoders learn these labels well, unlike those of `get_matrix_run`.
    """
    directory, rng, rows = tmp_path_factory.mktemp("visits"), np.random.default_rng(0), []
    time = np.arange(16_000) / 16_000
    for index in range(144):
        class_index, path = index % 3, directory / f"{index}.wav"
        hz = 500 + 900 * (class_index + rng.random() / 2)
        tones = sum(
            np.sin(2 * np.pi * hz * ratio * time + rng.uniform(0, 6)) for ratio in rng.uniform(0.9, 1.1, 30)
        )
        demo.write_wav(path, 0.02 * tones + rng.normal(0, 0.003, len(time)))
        date = f"2024-03-{rng.integers(1, 7) + 7 * (3 - index % 4):02}"  # the latest visit comes first
        rows.append((str(path), f"p{index // 4}", date, round(hz), CLASS_NAMES[class_index]))
    return pd.DataFrame(rows, columns=["path", "participant", "date", "hz", "level"])


@pytest.fixture(scope="module")
def visit_flags(probe_flags):
    flags = {name: value for name, value in probe_flags.items() if name != "data"}
    return flags | {"unit": "visit", "metadata": ""}


@pytest.fixture(scope="module", params=[REGRESSION_FLAGS, CLASSES_FLAGS], ids=lambda flags: flags["task"])
def run(request, visits, visit_flags, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp(request.param["task"]) / "run"
    return asthma_tf.fit(visits[:96], run_directory, folds=0, **visit_flags, **request.param)


def test_probe_learns_task_and_writes_its_columns(run):
    scores, columns = run.metrics["people"], list(run.visits)
    assert scores["within_person_au_roc"] > 0.8
    assert columns[:5] == ["participant", "submission", "split", "fold", "label"]
    if run.metrics["task"] == "regression":
        assert scores["r2"] > 0.7
        assert columns[5:8] == ESTIMATE_COLUMNS
    else:
        assert scores["recall"] > 0.8
        probability_columns = [f"probability_{name}" for name in sorted(CLASS_NAMES, key=str.lower)]
        assert columns[5:9] == ["prediction", *probability_columns]


def test_assess_reproduces_run_metrics(run):
    metrics = asthma_tf.assess(run.path / "predictions.csv", unit="visit").metrics
    assert metrics["people"] == pytest.approx(run.metrics["people"])


@pytest.mark.parametrize("name", ["fine_tune_regression", "fine_tune_classes"])
def test_predictor_signature_and_litert_match_run_predictions(get_matrix_run, tmp_path, name):
    run = asthma_tf.load_run(get_matrix_run(name))
    row = run.predictions.query("split == 'test'").head(1)
    path, expected = row["path"].item(), row.filter(regex="^(estimate|probability)").to_numpy(float)[0]
    score = run.model.score_file(path)
    rate, samples = wavfile.read(path)
    module = tf.saved_model.load(str(run.path / "export/1"))
    serving_outputs = module.signatures["wav"](wav=tf.stack([tf.io.read_file(path), b"?"]))
    runner = Interpreter(str(run.export(format="litert", export_dir=tmp_path))).get_signature_runner()
    graph_outputs = [serving_outputs, runner(waveform=np.float32(samples / 32768))]
    if run.metrics["task"] == "classes":
        actual = [list(score.probabilities.values())]
        actual += [outputs["probabilities"][0] for outputs in graph_outputs]
        assert run.metrics["classes"][serving_outputs["prediction"][0]] == score.prediction
        assert serving_outputs["prediction"][1] == -1
    else:
        actual = [[getattr(score, column) for column in ESTIMATE_COLUMNS]]
        actual += [[outputs[column][0] for column in ESTIMATE_COLUMNS] for outputs in graph_outputs]
        assert [serving_outputs[column][1] for column in ESTIMATE_COLUMNS] == [np.float32(-1e30)] * 3
        assert score.probability is None
    np.testing.assert_allclose(np.array(actual, float), [expected] * 3, rtol=1e-3, atol=1e-3)
    assert run.model.score_array(generate_waveform()[:100], rate).status == "too_short"


def test_visit_change_depends_only_on_earlier_visits(run, visits, tmp_path):
    def predict_visits(rows):
        manifest = tmp_path / "manifest.csv"
        rows.to_csv(manifest, index=False)
        job = PredictionJob(PredictionRequest(run.path, [str(manifest)], by="visit", allow_unfamiliar=True))
        return pd.DataFrame(job.iterate_rows(), columns=job.columns)

    all_visits, earlier_visits = predict_visits(visits[96:104]), predict_visits(visits[97:100])
    changes = all_visits.filter(like="change")
    assert changes.iloc[:, 0].isna().tolist() == [False, False, False, True] * 2
    np.testing.assert_allclose(changes[1:4], earlier_visits.filter(like="change"), rtol=1e-3, atol=1e-3)
    if "estimate" in all_visits:
        estimates = all_visits["estimate"]
        assert all_visits["change"][0] == pytest.approx(estimates[0] - estimates[1:4].mean())


def test_new_people_are_evaluated_and_used_for_calibration(run, visits, cache_dir, tmp_path):
    visits[80:].to_csv(tmp_path / "new.csv", index=False)
    flag_values = {"data": str(tmp_path / "new.csv"), "cache_dir": str(cache_dir)}
    summary = evaluate.evaluate_model(run.path, tmp_path / "out", None, flag_values).summary
    evaluated_people = set(read_table(tmp_path / "out/visits.csv")["participant"])
    assert summary.people["within_person_au_roc"] > 0.8
    assert not evaluated_people & set(run.people.query("split != 'test'")["participant"])
    with pytest.raises(SettingsError, match="--sensitivity needs a positive class"):
        run.export(sensitivity=0.9)
    if run.metrics["task"] == "classes":
        visits[96:].replace("High", "other").to_csv(tmp_path / "new.csv", index=False)
        with pytest.raises(DataError, match="the model's classes are"):
            evaluate.evaluate_model(run.path, tmp_path / "other", None, flag_values)
        return
    shifted = visits[96:].assign(hz=lambda rows: rows["hz"] + 1000)
    version = run.export(calibrate_on=shifted, export_dir=tmp_path / "export", cache_dir=cache_dir)
    process = run_command("predict", *shifted["path"], model=version, allow_unfamiliar=True)
    predictions = pd.read_csv(io.StringIO(process.stdout))
    assert predictions["estimate"].mean() == pytest.approx(shifted["hz"].mean(), rel=0.01)


def train_and_score(flags, output_directory):
    """Trains on one split, with no report or export. Returns the test metrics by unit, and the history."""
    settings = resolve_settings(flags | {"folds": 0, "precision": "float32"})
    dataset = prepare.prepare_dataset(prepare.read_cohort(settings), settings, None)
    plan = plan_run(dataset, distribute.connect_cluster("off"))
    (fit,) = plan.fits
    scorer, history = Scorer(plan.engine), HistoryWriter(RunDirectory(output_directory), False, "", True)
    recipe = RECIPES[settings.recipe.name](scorer)
    model = recipe.fit(fit.examples, history.get_output_paths(fit.name), fit.prevalence)
    task, unit = dataset.cohort.task, dataset.cohort.unit
    units = task.aggregate_scores(scorer.score_examples(model, fit.test).rows, model.calibration)
    return task.compute_metrics(units, unit), read_table(output_directory / "history.csv")


@pytest.mark.parametrize(
    ("flags", "metric", "minimum"),
    [
        (REGRESSION_FLAGS | FINE_TUNING_FLAGS, "r2", 0.6),
        (CLASSES_FLAGS | FINE_TUNING_FLAGS | {"ssl": "rr"}, "recall", 0.8),
        (REGRESSION_FLAGS | PAPER_FLAGS, "pearson", 0.6),
    ],
)
def test_gradient_descent_learns_each_task(visits, visit_flags, tmp_path, flags, metric, minimum):
    visits.to_csv(tmp_path / "manifest.csv", index=False)
    flags = visit_flags | flags | {"data": tmp_path / "manifest.csv", "freeze_encoder": False}
    metrics, history = train_and_score(flags, tmp_path)
    assert metrics[metric] > minimum
    assert history["supervised"].iloc[-1] < 0.4


@pytest.mark.parametrize(
    "flags",
    [REGRESSION_FLAGS, CLASSES_FLAGS | {"select": True}, {"target": "hz>1300"}],
    ids=["regression", "classes", "binary"],
)
@skip_export()
def test_study_compares_and_selects_variants(visits, visit_flags, tmp_path, flags):
    variants = {"last": {"layers": "last"}, "all": {}}
    study = asthma_tf.compare(
        visits[:64], variants, tmp_path / "study", trials=1, folds=2, **visit_flags, **flags
    )
    results = study.results.set_index("variant")
    expected = results["within_person_au_roc"]["all"] - results["within_person_au_roc"]["last"]
    assert results["within_person_au_roc_difference"]["all"] == pytest.approx(expected)
    if flags.get("select"):
        assert study.selected.metrics["people"] == pytest.approx(study.runs["all"][0].metrics["people"])
