import shutil

import numpy as np
import pandas as pd
import pytest
from support import encode_audio, generate_waveform, read_metrics, read_table, train_run

from asthma_tf.errors import DataError, SettingsError
from asthma_tf.runs.evaluate import evaluate_model


@pytest.fixture
def run_evaluation(cache_dir):
    """Returns a function that evaluates a model, and returns its predictions and its joined notices."""

    def evaluate_and_read(model_path, manifest, output_directory, same_corpus=None, **flags):
        flags |= {"data": str(manifest), "cache_dir": str(cache_dir)}
        evaluate_model(model_path, output_directory, same_corpus, flags)
        notices = " ".join(read_metrics(output_directory)["notices"])
        return read_table(output_directory / "predictions.csv"), notices

    return evaluate_and_read


def test_seen_people_are_excluded(paper_run, manifest, run_evaluation, tmp_path):
    rows, _ = run_evaluation(paper_run, manifest, tmp_path / "by_run")
    unseen_recordings = read_table(paper_run / "recordings.csv").query("split in ['test', 'unused']")
    assert set(rows["participant"]) == set(unseen_recordings["participant"])
    merged = rows.merge(read_table(paper_run / "predictions.csv"), on="path")
    np.testing.assert_allclose(merged["probability_x"], merged["probability_y"], atol=1e-4)
    assert read_metrics(tmp_path / "by_run")["threshold"] == read_metrics(paper_run)["threshold"]
    assert "(seen in training)" in (tmp_path / "by_run/report.html").read_text()

    version_rows, _ = run_evaluation(paper_run / "export/1", manifest, tmp_path / "by_version")
    assert version_rows.equals(rows)


def test_bare_export_requires_nosame_corpus(paper_run, manifest, run_evaluation, tmp_path):
    export_directory = shutil.copytree(paper_run / "export/1", tmp_path / "export")
    with pytest.raises(SettingsError, match="--nosame_corpus"):
        run_evaluation(export_directory, manifest, tmp_path / "out")
    rows, notices = run_evaluation(export_directory, manifest, tmp_path / "out", same_corpus=False)
    assert rows["participant"].nunique() == 40
    assert "could not be checked" in notices


def test_notices_report_shuffled_labels_and_changed_modality(tiny_flags, manifest, run_evaluation, tmp_path):
    control_run = train_run(tmp_path / "run", tiny_flags, epochs=1, shuffle_labels=1)
    _, notices = run_evaluation(control_run, manifest, tmp_path / "out", modality=("cough",))
    assert "labels were shuffled" in notices
    assert "on speech, and is scored here for asthma on cough" in notices


def test_ids_match_within_a_corpus_and_audio_matches_across_corpora(paper_run, run_evaluation, tmp_path):
    recordings = read_table(paper_run / "recordings.csv")
    seen_rows = recordings[recordings["split"] == "train"].drop_duplicates("participant")[:8]
    rows = [
        (encode_audio(tmp_path / f"{index}.wav", generate_waveform(seed=index)), participant, index % 2)
        for index, participant in enumerate(seen_rows["participant"])
    ]
    rows.append((seen_rows["path"].iloc[0], "renamed", 1))
    rows.append((encode_audio(tmp_path / "new.wav", generate_waveform(seed=99)), "renamed", 1))
    manifest = tmp_path / "other.csv"
    pd.DataFrame(rows, columns=["path", "participant", "asthma"]).to_csv(manifest, index=False)

    with pytest.raises(SettingsError, match="--same_corpus"):
        run_evaluation(paper_run, manifest, tmp_path / "other_corpus")
    predictions, notices = run_evaluation(paper_run, manifest, tmp_path / "other_corpus", same_corpus=False)
    assert set(predictions["participant"]) == set(seen_rows["participant"])
    assert "8 others have an id" in notices
    with pytest.raises(DataError, match="0 positive and 0 negative"):
        run_evaluation(paper_run, manifest, tmp_path / "same_corpus", same_corpus=True)
