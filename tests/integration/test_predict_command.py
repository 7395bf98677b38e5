import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.io import wavfile
from support import encode_audio, generate_waveform, read_table, run_command

from asthma_tf.errors import DataError, SettingsError
from asthma_tf.runs.predict import PredictionJob, PredictionRequest


def predict_table(model_path, *paths, **options):
    job = PredictionJob(PredictionRequest(model_path, list(map(str, paths)), **options))
    return pd.DataFrame(job.iterate_rows(), columns=job.columns)


def test_every_file_gets_a_row(paper_run, predictor, tmp_path):
    encode_audio(tmp_path / "in/a.m4a", generate_waveform(), container="ipod", codec="aac")
    encode_audio(tmp_path / "linked/b.wav", generate_waveform() * 0)
    (tmp_path / "in/sub").symlink_to(tmp_path / "linked")
    (tmp_path / "linked/loop").symlink_to(tmp_path / "in")
    (tmp_path / "in/c.wav").write_text("not audio")
    (tmp_path / "in/notes.json").write_text("{}")
    (tmp_path / "list.csv").write_text("Path;Modality\nin\\a.m4a;Speech\nin/a.m4a;cough\n")
    flags = {"model": paper_run, "embeddings": "embeddings.npy", "allow_unfamiliar": True}
    result = run_command("predict", "in", "=missing.wav", "list.csv", cwd=tmp_path, **flags)
    assert result.returncode == 0
    assert result.stderr.count("\n") == 1
    assert "1 of other modalities skipped" in result.stderr
    assert "calibrated for a prevalence of" in result.stderr

    rows = pd.read_csv(io.StringIO(result.stdout))
    assert list(rows.columns) == ["path", "status", "probability", "prediction"]
    assert rows["status"].tolist() == ["ok", "unreadable", "silent", "missing", "ok"]
    assert rows["path"][3] == "'=missing.wav"
    assert rows["probability"].notna().equals(rows["status"] == "ok")
    expected = predictor.score_file(tmp_path / "in/a.m4a")
    assert rows["probability"][4] == pytest.approx(expected.probability, abs=1e-4)
    embeddings = np.load(tmp_path / "embeddings.npy")
    np.testing.assert_allclose(embeddings[4], expected.embedding, atol=1e-4)
    assert np.isnan(embeddings).all(axis=1).tolist() == (rows["status"] != "ok").tolist()


def test_multimodal_model_scores_manifest_submissions(multimodal_run, manifest):
    assert "needs a manifest" in run_command("predict", "a.wav", model=multimodal_run).stderr
    actual = predict_table(multimodal_run, manifest, allow_unfamiliar=True)
    expected = read_table(multimodal_run / "predictions.csv")
    merged = expected.merge(actual, on=["participant", "submission"], how="left")
    np.testing.assert_allclose(merged["probability_x"], merged["probability_y"], atol=1e-4)
    recordings = read_table(multimodal_run / "recordings.csv").query("split in ['dev', 'test']")
    modality_counts = recordings.groupby(["participant", "submission"]).size()
    assert modality_counts.min() < 3
    assert len(merged) == len(modality_counts)


def test_by_participant_matches_people_csv(paper_run, manifest, tmp_path):
    rows = read_table(manifest)
    rows["path"] = f"{manifest.parent}/" + rows["path"]
    rows.loc[len(rows), ["path", "participant", "modality"]] = ["missing.wav", "no_audio", "speech"]
    rows.to_csv(tmp_path / "m.csv", index=False)
    assert set(predict_table(paper_run, tmp_path / "m.csv")["participant"]) == set(rows["participant"])

    actual = predict_table(paper_run, tmp_path / "m.csv", by="participant", allow_unfamiliar=True)
    actual, expected = actual.set_index("participant"), read_table(paper_run / "people.csv")
    expected = expected.set_index("participant")[["probability", "prediction", "recordings"]]
    np.testing.assert_allclose(actual.loc[expected.index, expected.columns], expected, atol=1e-4)
    assert expected["recordings"].max() == 2
    assert actual.loc["no_audio", "status"] == "missing"


def test_by_participant_requires_participant_ids(paper_run):
    with pytest.raises(DataError, match="names the participant"):
        predict_table(paper_run, "a.wav", by="participant")


def test_unreadable_subdirectory_gets_a_status(paper_run, tmp_path, monkeypatch):
    for name in ("denied", "readable"):
        encode_audio(tmp_path / name / "a.wav", generate_waveform())
    original_iterdir = Path.iterdir

    def list_directory(directory):
        if directory.name == "denied":
            raise PermissionError(13, "Permission denied")
        return original_iterdir(directory)

    monkeypatch.setattr(Path, "iterdir", list_directory)
    rows = predict_table(paper_run, tmp_path, allow_unfamiliar=True)
    assert rows["status"].tolist() == ["unreadable", "ok"]


def test_embeddings_and_timeline_need_different_paths(stored_runs, tmp_path):
    request = PredictionRequest(
        stored_runs / "tuned", ["a.wav"], embeddings=tmp_path / "x", timeline=tmp_path / "x"
    )
    with pytest.raises(SettingsError, match="Choose two files"):
        PredictionJob(request)


def test_manifest_selects_segment_and_channel_through_columns_flag(paper_run, predictor, tmp_path):
    first, second = (generate_waveform(2, seed=seed) for seed in (0, 1))
    noise = np.random.default_rng(0).normal(0, 0.1, len(first)).astype(np.float32)
    wavfile.write(
        tmp_path / "a.wav", 16_000, np.column_stack([noise, np.append(first[:16_000], second[16_000:])])
    )
    (tmp_path / "list.csv").write_text("file,from,duration,channel\na.wav,1,1,1\na.wav,1,1,\n")
    flags = {"model": paper_run, "columns": "path:file,start:from", "allow_unfamiliar": True}
    rows = pd.read_csv(io.StringIO(run_command("predict", tmp_path / "list.csv", **flags).stdout))
    assert rows.iloc[0][["start", "end", "channel"]].tolist() == [1, 2, 1]
    assert rows["probability"][0] == pytest.approx(predictor.score_array(second[16_000:], 16_000).probability)
    assert rows["status"].tolist() == ["ok", "different_channels"]
