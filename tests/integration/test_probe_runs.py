"""The probe recipe from end to end: folds, the final fit, the feature cache and the export."""

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from scipy import signal, special
from sklearn.metrics import roc_auc_score
from support import encode_audio, generate_unfamiliar_sounds, read_metrics, read_table, skip_export, train_run
from support.recipe_fits import FoldRunner, load_dataset

import asthma_tf
from asthma_tf.audio import Clip
from asthma_tf.audio.decoding import load_file
from asthma_tf.audio.validation import STATUSES
from asthma_tf.errors import DataError
from asthma_tf.runs import evaluate
from asthma_tf.runs.predict import PredictionJob, PredictionRequest
from asthma_tf.training.engine import FeatureExtractor


def test_small_cohort_is_cross_validated_and_each_fold_uses_every_person(probe_run):
    predictions, metrics = read_table(probe_run / "predictions.csv"), read_metrics(probe_run)
    test_predictions = predictions[predictions["split"] == "test"]
    assert test_predictions["participant"].nunique() == 40
    assert test_predictions["path"].is_unique
    assert len(metrics["folds"]) == 5
    split_counts = predictions.groupby(["fold", "participant"])["split"].nunique()
    assert split_counts.max() == 1
    assert len(split_counts) == 5 * 40
    folds = read_table(probe_run / "people.csv").groupby("fold")
    mean_au_roc = np.mean([roc_auc_score(rows["label"], rows["probability"]) for _, rows in folds])
    assert metrics["people"]["au_roc"] == pytest.approx(mean_au_roc)
    assert mean_au_roc > 0.7


def test_export_is_fitted_on_all_people_and_evaluate_excludes_them(probe_run, probe_flags, tmp_path):
    metadata = asthma_tf.load_model(probe_run).metadata
    assert metadata.fitted_on_everyone
    assert metadata.people == {"train": [12, 28]}
    au_roc = read_metrics(probe_run)["people"]["au_roc"]
    assert f"{au_roc:.2f} (" in (probe_run / "export/1/MODEL_CARD.md").read_text()
    corpus_flags = {name: probe_flags[name] for name in ("data", "cache_dir")}
    with pytest.raises(DataError, match="0 positive and 0 negative"):
        evaluate.evaluate_model(probe_run, tmp_path, None, corpus_flags)


@skip_export()
def test_modalities_share_encoder_and_each_recording_is_embedded_once(probe_flags, tmp_path, monkeypatch):
    embedded_audio, extract_features = [], FeatureExtractor.extract_features

    def record_and_extract_features(extractor, modality, audio):
        embedded_audio.extend(audio)
        return extract_features(extractor, modality, audio)

    monkeypatch.setattr(FeatureExtractor, "extract_features", record_and_extract_features)
    flags = probe_flags | {"modality": "speech,breath,cough", "cache_dir": tmp_path / "cache", "folds": 2}
    run = train_run(tmp_path / "run", flags)
    assert len(embedded_audio) == len(set(embedded_audio))
    assert sum(not audio.view for audio in embedded_audio) == len(read_table(run / "recordings.csv"))
    with np.load(run / "model/weights.npz") as arrays:
        assert {name.split(".")[0] for name in arrays if name.startswith("encoder")} == {"encoder0"}

    # Corrupt one recording's cached features and samples. Only that recording is embedded again.
    features_file = min((tmp_path / "cache").glob("audio-*/??/*.*"))
    for path in (features_file, features_file.with_suffix("")):
        path.write_bytes(bytes(path.stat().st_size))
    embedded_audio.clear()
    runner = FoldRunner(load_dataset(flags))
    actual = pd.concat(runner.predict_held_out(fold, runner.fit_fold(fold, tmp_path)) for fold in (0, 1))
    assert len(embedded_audio) == 1
    expected = read_table(run / "predictions.csv")
    np.testing.assert_allclose(actual["probability"], expected["probability"], atol=1e-4)


def test_export_sets_sensitivity_threshold_from_out_of_fold_scores(probe_run, tmp_path):
    positives = read_table(probe_run / "model/calibration.csv").query("label == 1")
    person_scores = positives.groupby("participant")["raw"].mean()
    export_directory = asthma_tf.load_run(probe_run).export(export_dir=tmp_path, sensitivity=0.75)
    threshold = asthma_tf.load_model(export_directory).metadata.calibration.raw_threshold
    assert (person_scores >= threshold - 1e-9).sum() == 10  # the expected false negative rate is 3/13


def add_fm_tone(waveform):
    """Adds the marker of the positive class: a frequency-modulated tone at 2.5 kHz."""
    time = np.arange(len(waveform)) / 16_000
    tone = np.sin(2 * np.pi * 2500 * time + 9 * np.sin(40 * time))
    return (0.8 * waveform + 0.15 * waveform.std() * tone).astype(np.float32)


@pytest.fixture(scope="module")
def svd_waveforms(real_data):
    """One real recording from each of 220 people."""
    recordings = read_table(real_data / "svd/manifest.csv").drop_duplicates("participant")
    paths = recordings.sample(220, random_state=0)["path"]
    return [load_file(Clip(str(real_data / "svd" / path))).samples for path in paths]


@pytest.fixture(scope="module")
def held_out_waveforms(svd_waveforms):
    return svd_waveforms[160:]


@pytest.fixture(scope="module")
def speech_run(svd_waveforms, real_data, cache_dir, tmp_path_factory):
    """A probe on pretrained YAMNet for the first 160 people, half of whom have the FM tone."""
    directory = tmp_path_factory.mktemp("speech")
    paths = [
        encode_audio(directory / f"{index}.wav", add_fm_tone(waveform) if index % 2 else waveform)
        for index, waveform in enumerate(svd_waveforms[:160])
    ]
    manifest = pd.DataFrame({"path": paths, "participant": range(160), "asthma": np.arange(160) % 2})
    flags = {"encoder": "yamnet", "weights": real_data / "yamnet/yamnet.tflite", "freeze_encoder": True}
    return asthma_tf.fit(manifest, directory / "run", folds=0, cache_dir=cache_dir, **flags)


def compute_logits(run, waveforms):
    return np.array([run.model.score_array(waveform, 16_000).logit for waveform in waveforms])


def test_gain_does_not_change_score(speech_run, held_out_waveforms):
    # Compare logits, because these probabilities are so close to 0 that a change would be within tolerance.
    waveforms = held_out_waveforms[:20]
    expected = compute_logits(speech_run, waveforms)
    attenuated = [waveform / 4 for waveform in waveforms]
    quantised = [np.int16(np.round(waveform * 8192)) for waveform in waveforms]
    np.testing.assert_allclose(compute_logits(speech_run, attenuated), expected, atol=1e-3)
    np.testing.assert_allclose(compute_logits(speech_run, quantised), expected, atol=0.04)


def test_score_is_robust_to_pauses_and_microphone_response(speech_run, held_out_waveforms):
    rng, low_pass_filter = np.random.default_rng(0), signal.butter(1, 1500, fs=16_000)
    waveforms = [
        variant for waveform in held_out_waveforms[:10] for variant in (waveform, add_fm_tone(waveform))
    ]
    expected = compute_logits(speech_run, waveforms)
    for transform in (
        lambda waveform: np.pad(waveform, 24_000),
        lambda waveform: np.insert(waveform, 15_000, rng.normal(0, waveform.std() / 30, 20_000)),
        lambda waveform: signal.lfilter(*low_pass_filter, waveform),
    ):
        actual = compute_logits(speech_run, [np.float32(transform(waveform)) for waveform in waveforms])
        assert np.abs(actual - expected).mean() < 0.1 * expected.std()


@pytest.fixture(scope="module")
def run_signature(speech_run):
    return Interpreter(str(speech_run.export(format="litert"))).get_signature_runner()


def test_litert_drops_beep_and_rejects_wrong_speed(speech_run, run_signature, held_out_waveforms):
    samples = np.append(np.float32(0.3 * np.sin(np.arange(4800) * 0.4)), held_out_waveforms[0])
    expected = speech_run.model.score_array(samples, 16_000).probability
    assert run_signature(waveform=samples)["probability"] == pytest.approx(expected, rel=0.01)
    status = run_signature(waveform=signal.resample_poly(held_out_waveforms[0], 1, 2))["status"]
    assert STATUSES[status.item()] == "unfamiliar"


def test_litert_matches_predict_on_8_khz_audio_from_another_resampler(
    speech_run, run_signature, held_out_waveforms
):
    for waveform in held_out_waveforms[:10]:
        narrowband = np.pad(signal.resample_poly(waveform, 1, 2), 6000)
        outputs = run_signature(waveform=signal.resample_poly(narrowband, 2, 1))
        expected = speech_run.model.score_array(narrowband, 8000).probability
        assert outputs["status"] == 0
        assert outputs["probability"] == pytest.approx(expected, abs=0.1)


def test_non_speech_sounds_are_unfamiliar(speech_run):
    module = tf.saved_model.load(str(speech_run.path / "export/1"))
    for name, samples in generate_unfamiliar_sounds().items():
        score = speech_run.model.score_array(samples, 16_000)
        assert score.status == "unfamiliar", name
        assert score.probability is None, name
        request = {"waveform": samples[None], "length": [len(samples)], "sample_rate": [16_000]}
        outputs = module.signatures["serving_default"](**{key: tf.constant(request[key]) for key in request})
        assert outputs["status"][0] == "unfamiliar", name
        assert outputs["probability"][0] == -1, name


def test_wrong_speed_and_session_with_coughs_are_unfamiliar(speech_run, held_out_waveforms, real_data):
    waveforms, model = held_out_waveforms[:10], speech_run.model
    coughs = [load_file(Clip(str(path))).samples for path in sorted(real_data.glob("coughs/audio/*"))[:10]]
    sessions = [
        np.concatenate([part / np.abs(part).max() for part in pair])
        for pair in zip(waveforms, coughs, strict=True)
    ]
    for inputs, rate_hz in [(waveforms, 8000), (waveforms, 32_000), (sessions, 16_000)]:
        assert sum(model.score_array(samples, rate_hz).status == "unfamiliar" for samples in inputs) >= 9


def test_beep_does_not_change_score(speech_run, held_out_waveforms):
    beep = np.float32(0.3 * np.sin(np.arange(4800) * 0.4))
    waveforms = [np.pad(waveform, 320) for waveform in held_out_waveforms[:10]]
    actual = compute_logits(
        speech_run, [np.concatenate([beep, waveform, beep[:1280]]) for waveform in waveforms]
    )
    np.testing.assert_allclose(actual, compute_logits(speech_run, waveforms), atol=0.3)


def test_cropped_resampled_repeated_and_compressed_speech_is_accepted(
    speech_run, held_out_waveforms, tmp_path
):
    paths = []
    for index, waveform in enumerate(held_out_waveforms[:30]):
        paths += [
            encode_audio(tmp_path / f"{index}.wav", waveform),
            encode_audio(tmp_path / f"{index}-cropped.wav", waveform[4000:12_000]),
            encode_audio(tmp_path / f"{index}-resampled.wav", signal.resample_poly(waveform, 1, 2), 8000),
            encode_audio(tmp_path / f"{index}-repeated.wav", np.tile(waveform, 4)),
            encode_audio(tmp_path / f"{index}.ogg", waveform, 16_000, "ogg", "libopus", bit_rate=16_000),
        ]
    assert {score.status for score in speech_run.model.score_files(paths)} == {"ok"}


def test_timeline_locates_tone_and_sums_to_score(speech_run, held_out_waveforms, tmp_path):
    samples = np.concatenate([waveform / waveform.std() for waveform in held_out_waveforms[:6]])
    samples = samples[: 8 * 16_000] * np.float32(0.05)
    samples[80_000:92_000] = add_fm_tone(samples[80_000:92_000])
    path = encode_audio(tmp_path / "long.wav", np.pad(samples, (32_000, 16_000)))
    request = PredictionRequest(speech_run.path, [str(path)], timeline=tmp_path / "timeline.csv")
    ((_, _, probability, _),) = PredictionJob(request).iterate_rows()

    timeline = read_table(tmp_path / "timeline.csv")
    assert list(timeline.columns) == ["path", "start", "end", "contribution"]
    assert timeline["start"].iloc[0] == pytest.approx(2, abs=0.15)
    assert timeline["end"].iloc[-1] > 9.8
    start, end = timeline.loc[timeline["contribution"].idxmax(), ["start", "end"]]
    assert start < 7.4 < end
    assert end < start + 1.1
    expected = special.logit(probability) - special.logit(speech_run.metrics["calibrated_prevalence"])
    assert timeline["contribution"].sum() == pytest.approx(expected, abs=1e-3)
    assert (tmp_path / "timeline.png").read_bytes().startswith(b"\x89PNG")
