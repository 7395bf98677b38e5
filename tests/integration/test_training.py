"""Runs of the paper recipe: their metrics, reproducibility, TensorBoard events, exports and failures."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from sklearn.metrics import average_precision_score, f1_score, recall_score, roc_auc_score
from support import read_metrics, read_table, read_weights, skip_export, train_run
from support.recipe_fits import FoldRunner, get_weight_arrays, load_dataset

import asthma_tf
from asthma_tf.config.flags import read_flag_file
from asthma_tf.data import summary
from asthma_tf.errors import DataError, RunError, WeightsError
from asthma_tf.runs import export, study


def read_summary_values(directory):
    (events_file,) = map(str, directory.glob("events*"))
    events = (
        tf.compat.v1.Event.FromString(record.numpy()) for record in tf.data.TFRecordDataset(events_file)
    )
    return [value for event in events for value in event.summary.value]


def assert_export_reproduces_prediction(run):
    model = asthma_tf.load_model(run, allow_unfamiliar=True)
    prediction = read_table(run / "predictions.csv").iloc[-1]
    recordings = read_table(run / "recordings.csv").merge(
        prediction[["participant", "submission"]].to_frame().T
    )
    paths = recordings.set_index("modality")["path"][model.metadata.modalities].to_dict()
    assert model.score_file(paths).probability == pytest.approx(prediction["probability"], abs=1e-4)


def test_metrics_match_scikit_learn_with_equal_weight_per_person(paper_run):
    metrics, predictions = read_metrics(paper_run), read_table(paper_run / "predictions.csv")
    test_people = read_table(paper_run / "people.csv").query("split == 'test'")
    for split, rows in [*predictions.groupby("split"), ("people", test_people)]:
        labels, decisions = rows["label"], rows["probability"] >= metrics["threshold"]
        weights = 1 / rows.groupby("participant")["label"].transform("size")
        expected = {
            "au_pr": average_precision_score(labels, rows["probability"], sample_weight=weights),
            "au_roc": roc_auc_score(labels, rows["probability"], sample_weight=weights),
            "f1": f1_score(labels, decisions, average="macro", sample_weight=weights),
            "sensitivity": recall_score(labels, decisions, sample_weight=weights),
        }
        assert {name: metrics[split][name] for name in expected} == pytest.approx(expected)
    assert metrics["dev"]["au_pr"] == pytest.approx(read_table(paper_run / "history.csv")["dev_au_pr"].max())


def test_splits_share_no_person_and_held_out_recordings_are_scored_once(paper_run):
    recordings = read_table(paper_run / "recordings.csv")
    assert recordings.groupby("participant")["split"].nunique().max() == 1
    speech = recordings[recordings["modality"] == "speech"]
    held_out_paths = speech.loc[speech["split"].isin(["dev", "test"]), "path"]
    assert sorted(read_table(paper_run / "predictions.csv")["path"]) == sorted(held_out_paths)
    non_test_people = speech[speech["split"] != "test"].drop_duplicates("participant")
    assert read_metrics(paper_run)["calibrated_prevalence"] == pytest.approx(non_test_people["label"].mean())


@pytest.fixture(scope="module")
@skip_export()
def repeated_run(paper_run, tiny_flags, tmp_path_factory):
    """Repeats `paper_run` from its run.flags, after two rejected starts and with a locked history.csv."""
    run, replace_file = tmp_path_factory.mktemp("repeated"), Path.replace
    with pytest.raises(WeightsError):
        train_run(run, tiny_flags, weights=str(run / "missing.ckpt"), width=1.0)
    with pytest.raises(DataError, match="--aux=multitask needs a metadata column"):
        train_run(run, tiny_flags, aux="multitask", metadata=())

    def replace_unless_locked(source, target):
        """Fails as Windows does while Excel has the file open."""
        if target.name == "history.csv" and target.exists():
            raise PermissionError(13, "in use")
        return replace_file(source, target)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "replace", replace_unless_locked)
        return train_run(run, read_flag_file(paper_run / "run.flags"))


def test_directory_of_rejected_start_is_reusable(repeated_run):
    assert "test" in read_metrics(repeated_run)


def test_locked_history_file_does_not_stop_training(repeated_run):
    assert read_table(repeated_run / "history-complete.csv")["epoch"].tolist() == [1, 2, 3, 4, 5, 6]


def test_run_flags_reproduce_run(repeated_run, paper_run):
    np.testing.assert_array_equal(read_weights(repeated_run), read_weights(paper_run))
    assert (repeated_run / "predictions.csv").read_text() == (paper_run / "predictions.csv").read_text()


def test_seed_changes_weights_but_not_splits(paper_run, tmp_path):
    dataset = load_dataset(read_flag_file(paper_run / "run.flags") | {"seed": 1})
    arrays = get_weight_arrays(FoldRunner(dataset).fit_fold(0, tmp_path))
    with np.load(paper_run / "model/weights.npz") as original_arrays:
        is_changed = np.concatenate([(arrays[name] != original_arrays[name]).ravel() for name in arrays])
    assert is_changed.mean() > 0.9
    summary.write_partitions(dataset.cohort, dataset.folds, tmp_path)
    assert (tmp_path / "recordings.csv").read_text() == (paper_run / "recordings.csv").read_text()


@pytest.mark.parametrize("name", ["paper_binary", "fine_tune_binary"])
def test_tensorboard_has_described_tags_and_several_losses_per_epoch(get_matrix_run, name):
    run = get_matrix_run(name)
    values, history = read_summary_values(run / "tensorboard"), read_table(run / "history.csv")
    plugins = {value.tag: value.metadata.plugin_data.plugin_name for value in values}
    for tag in [
        *("loss/total", "loss/supervised", "loss/off_diagonal", "dev/au_pr", "dev/au_roc"),
        *(
            "representation/effective_rank",
            "representation/mean_to_spread",
            "throughput/recordings_per_second",
        ),
    ]:
        assert plugins[tag] == "scalars"
    assert plugins["pictures/cross_correlation"] == "images"
    assert plugins["pictures/augmented_batch"] == "images"
    assert {"pr_curves", "hparams"} <= set(plugins.values())
    for value in [*values, *read_summary_values(run / "tensorboard/results")]:
        if value.metadata.plugin_data.plugin_name in ("scalars", "images", "pr_curves"):
            description = value.metadata.summary_description
            assert description, value.tag
            assert "registered" not in description, value.tag
    # An epoch of this corpus has fewer than ten steps, so each step is a point.
    points = [tf.make_ndarray(value.tensor) for value in values if value.tag == "loss/on_diagonal"]
    assert len(points) >= 2 * len(history)
    np.testing.assert_allclose(np.reshape(points, (len(history), -1)).mean(1), history["on_diagonal"], 1e-5)


def test_run_that_ends_during_warmup_says_so(get_matrix_run, paper_run):
    assert "full weight only after 5 epochs" in " ".join(
        read_metrics(get_matrix_run("paper_binary"))["notes"]
    )
    assert read_metrics(paper_run)["best_epoch"] == 6
    assert "full weight" not in " ".join(read_metrics(paper_run)["notes"])


def test_tensorboard_has_no_cross_correlation_without_rr(multimodal_run):
    (events_file,) = multimodal_run.glob("tensorboard/events*")
    assert b"cross_correlation" not in events_file.read_bytes()


def test_tensorboard_has_metrics_and_curves_of_probe(probe_run):
    values, metrics = read_summary_values(probe_run / "tensorboard/results"), read_metrics(probe_run)
    tensors = {value.tag: tf.make_ndarray(value.tensor) for value in values if "/" in value.tag}
    assert tensors["test/au_roc"] == pytest.approx(metrics["people"]["au_roc"])
    assert tensors["validation/au_pr"] == pytest.approx(metrics["dev_people"]["au_pr"])
    curve = [tf.make_ndarray(value.tensor) for value in values if value.tag == "test/roc_curve"]
    people = read_table(probe_run / "people.csv")
    assert np.mean(curve) == pytest.approx(roc_auc_score(people["label"], people["probability"]), abs=0.01)
    assert tensors["test/pr_curve/pr_curves"][0, 0] == people["label"].sum()


# The remaining variants differ from these only in flags that the model tests cover.
@pytest.mark.parametrize("name", ["gradient_reversal", "resnet", "norm_0.1"])
def test_paper_variant_trains_exports_and_predicts(name, tiny_flags, tmp_path):
    flags = study.load_variants([name], tiny_flags | {"epochs": 1})[name]
    assert_export_reproduces_prediction(train_run(tmp_path, flags))
    findings = " ".join(read_metrics(tmp_path)["checks"]["findings"])
    assert ("gradient reversal" in findings) == (name == "gradient_reversal")


def test_bfloat16_run_computes_final_scores_in_float32(tiny_flags, tmp_path):
    # The crop limits the time on a CPU that emulates bfloat16.
    run = train_run(tmp_path, tiny_flags, precision="bfloat16", width=0.25, epochs=1, crop_seconds=0.96)
    assert_export_reproduces_prediction(run)


def test_non_finite_loss_stops_run(tiny_flags, tmp_path):
    with pytest.raises(RunError, match="loss is not finite in epoch 1.*lower --learning_rate"):
        train_run(tmp_path, tiny_flags, learning_rate=1e12)
    with pytest.raises(RunError, match="not a finished run"):
        export.export_run(tmp_path)
