import json
import shutil

import numpy as np
import pytest
from support import limit_views, read_metrics, read_table, run_command, skip_export
from support.releases import unpack_release

import asthma_tf
from asthma_tf import console
from asthma_tf.errors import DataError, RunError, SettingsError

STORED_VARIANTS = {"layers=last": {}, "layers=all": {}}


def run_study(flags, variants, study_directory, **overrides):
    flags = flags | overrides
    return asthma_tf.compare(flags.pop("data"), variants, study_directory, **flags)


def select_single_run(run_directory, study_directory):
    """Returns the metrics that --select writes when a finished run is its only candidate."""
    shutil.copytree(run_directory, study_directory / "candidate/trial1")
    (study_directory / "study.json").write_text('{"format_version": 3}')
    return asthma_tf.compare(None, {"candidate": {}}, study_directory, select=True, trials=1).selected.metrics


@pytest.fixture
def release_directory(tmp_path):
    """A modifiable copy of the stored runs. Its study has two finished probes, with --folds=2."""
    return unpack_release(3, tmp_path)


@pytest.fixture(scope="module")
@skip_export()
def divergent_study(probe_flags, tmp_path_factory):
    """A probe, and a fine-tuned variant of it whose learning rate is far too high."""
    variants = {"divergent": {"ssl": "rr", "epochs": 1, "head_learning_rate": 10.0}, "probe": {}}
    return run_study(probe_flags, variants, tmp_path_factory.mktemp("study"), select=True, trials=1, folds=2)


@skip_export()
def test_study_continues_after_failed_run_and_skips_finished_runs(probe_flags, tmp_path, capsys):
    flag_files = {"base": "", "broken": "--modality=humming", "thin": "--thin=train\n--folds=4"}
    for name, content in flag_files.items():
        (tmp_path / f"{name}.flags").write_text(content)
    flags = probe_flags | {"folds": 2, "final_fit": False}
    variants = "base.flags,broken.flags,thin.flags"
    result = run_command("study", cwd=tmp_path, variants=variants, study_dir="study", trials=1, **flags)
    assert result.returncode == 1
    assert "1 of 3 runs failed: broken/trial1" in result.stderr
    assert "only one trial" in (tmp_path / "study/results.md").read_text()
    assert "--folds=2" in (tmp_path / "study/results.md").read_text()

    with console.log_to_stdout():
        run_study(flags, [tmp_path / "base.flags", tmp_path / "thin.flags"], tmp_path / "study", trials=2)
    assert capsys.readouterr().out.count("already finished") == 2
    results = read_table(tmp_path / "study/results.csv").set_index("variant")
    runs = sorted(tmp_path.glob("study/thin/trial?"))
    for column, metrics_key in [("au_pr", "people"), ("dev_au_pr", "dev_people")]:
        values = [read_metrics(run)[metrics_key]["au_pr"] for run in runs]
        assert results.loc["thin", column] == pytest.approx(np.mean(values))
        assert results.loc["thin", f"{column}_sd"] == pytest.approx(np.std(values, ddof=1))
    assert results.loc["thin", "au_pr_difference"] == pytest.approx(results["au_pr"].diff()["thin"])
    assert [json.loads((run / "run.json").read_text())["settings"]["seed"] for run in runs] == [0, 1]
    assert "probe_sex" in results
    assert (tmp_path / "study/forest.png").read_bytes().startswith(b"\x89PNG")


def test_study_detects_changed_labels_and_missing_manifest(release_directory):
    manifest, study_directory = release_directory / "visit_corpus/people.csv", release_directory / "study"
    read_table(manifest).assign(asthma=lambda rows: 1 - rows["asthma"]).to_csv(manifest, index=False)
    with pytest.raises(RunError, match="the labels changed"):
        asthma_tf.compare(manifest, STORED_VARIANTS, study_directory, trials=1)
    manifest.unlink()
    with pytest.raises(DataError, match="does not exist"):
        asthma_tf.compare(manifest, STORED_VARIANTS, study_directory, trials=1)


@skip_export()
def test_pretrained_probe_runs_one_trial(probe_flags, real_data, tmp_path, monkeypatch):
    limit_views(monkeypatch)
    flags = probe_flags | {"weights": real_data / "yamnet/yamnet.tflite", "width": 1, "layers": "last"}
    study = run_study(flags, {"probe": {}}, tmp_path, trials=2, folds=2, final_fit=False)
    assert len(study.runs["probe"]) == 1
    assert "± 0.0" not in study.text


def test_incomparable_variants_are_rejected_before_training(probe_flags, tmp_path):
    with pytest.raises(DataError, match="Too few people to compare.*--folds=5"):
        run_study(probe_flags, {"a": {}, "b": {"layers": "last"}}, tmp_path / "small", folds=0)
    with pytest.raises(SettingsError, match="not be tested on the same people"):
        run_study(probe_flags, None, tmp_path / "other", vary={"folds": [2, 3]})
    with pytest.raises(SettingsError, match="differ in --split_seed"):
        run_study(probe_flags, None, tmp_path / "other", vary="split_seed=1,2")
    assert not list(tmp_path.glob("*/*/trial1"))


def test_each_fold_selects_variant_with_best_validation_score(release_directory):
    study_directory = release_directory / "study"
    shutil.rmtree(study_directory / "selected")
    study = asthma_tf.compare(None, STORED_VARIANTS, study_directory, select=True, trials=1)
    runs = {name: trials[0] for name, trials in study.runs.items()}
    selection = study.selected.metrics["selection"]
    for index, variant in enumerate(selection["by_fold"]):
        dev_scores = {name: run.metrics["folds"][index]["dev"]["au_roc"] for name, run in runs.items()}
        assert dev_scores[variant] == max(dev_scores.values())
        actual = study.selected.predictions.query(f"fold == {index + 1}")
        expected = runs[variant].predictions.query(f"fold == {index + 1}")
        np.testing.assert_allclose(actual["probability"], expected["probability"])
    assert study.results["variant"].tolist() == [*STORED_VARIANTS, "selected"]

    path, model = study.selected.predictions["path"][0], study.selected.model
    expected_score = runs[selection["exported"]].model.score_file(path)
    assert expected_score.status == "ok"
    assert model.score_file(path).probability == expected_score.probability
    assert model.metadata.fitted_on_everyone
    assert model.metadata.metrics["people"] == study.selected.metrics["people"]
    asthma_tf.compare(None, STORED_VARIANTS, study_directory, select=True, trials=1)
    assert [entry.name for entry in study_directory.glob("selected*")] == ["selected"]


def test_fine_tuned_variant_is_ranked_by_its_own_validation_scores(divergent_study):
    """Both variants start from the same probe, so that probe's validation scores would tie."""
    dev_scores = divergent_study.results.set_index("variant")["dev_au_roc"]
    assert dev_scores["divergent"] < dev_scores["probe"] - 0.05
    assert divergent_study.runs["divergent"][0].metrics["validation_source"] == "out-of-fold"
    selection = divergent_study.selected.metrics["selection"]
    assert selection["by_fold"] == ["probe", "probe"]
    assert selection["exported"] == "probe"


def test_selected_run_keeps_learning_curve(probe_run, tmp_path):
    expected = read_metrics(probe_run)["checks"]["learning_curve"]
    assert len(expected) > 1
    assert select_single_run(probe_run, tmp_path)["checks"]["learning_curve"] == expected


def test_selected_run_keeps_score_of_each_modality(multimodal_run, tmp_path):
    expected = read_metrics(multimodal_run)["checks"]["sounds"]
    assert list(expected) == ["speech", "breath", "cough"]
    assert select_single_run(multimodal_run, tmp_path)["checks"]["sounds"] == expected


def test_selected_run_keeps_starting_probe_comparison(divergent_study, tmp_path):
    run = divergent_study.runs["divergent"][0]
    expected, actual = run.metrics, select_single_run(run.path, tmp_path)
    assert expected["checks"]["starting_probe"]["au_roc_gain"]["value"] != 0
    assert actual["checks"]["starting_probe"] == expected["checks"]["starting_probe"]
    assert actual["fine_tuning"] == expected["fine_tuning"]


def test_results_omit_validation_scores_of_starting_probe(release_directory):
    study_directory = release_directory / "study"
    shutil.copytree(release_directory / "tuned", study_directory / "tuned/trial1")
    study = asthma_tf.compare(None, {"tuned": {}, "layers=all": {}}, study_directory, trials=1)
    assert study.results["dev_au_roc"].isna().tolist() == [True, False]
    assert "only with --select or --validation_folds" in study.text
