"""Other sites and devices: codec confounding, --folds=COLUMN, a failing threshold and --calibrate_on."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn.metrics import brier_score_loss, recall_score, roc_auc_score
from support import encode_audio, read_metrics, read_table, run_command, skip_export, train_run
from support.tilted_noise import generate_tilted_corpus, generate_tilted_noise

import asthma_tf
from asthma_tf.errors import DataError
from asthma_tf.runs import evaluate
from asthma_tf.runs.loading import load_model_metadata
from asthma_tf.serving.model_card import render_card


@skip_export()
def test_mp3_only_in_positives_is_reported_as_codec_confounding(probe_flags, tmp_path):
    mp3_encoding = {"container": "mp3", "codec": "libmp3lame"}
    rows = generate_tilted_corpus(tmp_path, range(40), positive_encoding=mp3_encoding)
    run_directory = train_run(tmp_path / "run", probe_flags, data=rows, folds=2, final_fit=False)
    checks = read_metrics(run_directory)["checks"]
    assert "the score is confounded by the audio's" in " ".join(checks["findings"])
    assert checks["confounders"]["the audio's codec"]["is_confounded"]
    recordings = read_table(run_directory / "recordings.csv")
    assert recordings.groupby("label")["codec"].first().tolist() == ["lossless", "mp3"]


@skip_export()
def test_each_site_is_held_out_and_reported(probe_flags, tmp_path):
    rows = generate_tilted_corpus(tmp_path, range(72)).assign(Site=np.repeat(["West", "East", "North"], 24))
    run_directory = train_run(tmp_path / "run", probe_flags, data=rows, folds="Site")
    metrics, people = read_metrics(run_directory), read_table(run_directory / "people.csv").merge(rows)
    assert people.groupby("fold")["Site"].unique().map(list).tolist() == [["East"], ["North"], ["West"]]
    assert [fold["left_out"] for fold in metrics["folds"]] == ["east", "north", "west"]
    validation_rows = read_table(run_directory / "predictions.csv").query("split == 'dev' and fold == 1")
    assert set(validation_rows.merge(rows, on="participant")["Site"]) == {"North", "West"}
    for subgroup, (_, site) in zip(metrics["checks"]["subgroups"], people.groupby("Site"), strict=True):
        labels = site["label"]
        assert subgroup["au_roc"]["value"] == pytest.approx(roc_auc_score(labels, site["probability"]))
        assert subgroup["sensitivity"]["value"] == pytest.approx(recall_score(labels, site["prediction"]))
        assert subgroup["brier"] == pytest.approx(brier_score_loss(labels, site["probability"]))
    assert "Each site was tested by a model that was trained on the others" in " ".join(
        metrics["checks"]["findings"]
    )


@skip_export()
def test_card_of_model_fitted_on_both_sites_says_that_it_is_confounded(probe_flags, tmp_path):
    labels = np.arange(160) % 2
    sites = np.where(np.arange(160) // 2 % 6, labels, 1 - labels)
    # The tilt depends only on the site.
    paths = [
        encode_audio(tmp_path / f"{seed}.wav", generate_tilted_noise(seed, site))
        for seed, site in enumerate(sites)
    ]
    rows = pd.DataFrame({"path": paths, "participant": range(160), "asthma": labels, "site": sites})
    run_directory = train_run(tmp_path / "run", probe_flags, data=rows, folds="site", adjust_for="none")
    top, rest = render_card(load_model_metadata(run_directory)).split("## Scores")
    assert "In the exported model" in top
    assert "confounded by site" in top
    assert "explains little" not in rest


def compute_findings(logit_shift_by_site, seed=0):
    """Returns the findings for calibrated scores of 400 people at two sites, after shifting their logits."""
    rng, participants = np.random.default_rng(seed), np.arange(400)
    labels, sites = participants % 2, np.where(participants // 2 % 2, "b", "a")
    logits = 1.4 * rng.normal(1.4 * labels - 0.7) + pd.Series(sites).map(logit_shift_by_site)
    scores = pd.DataFrame({"participant": participants, "label": labels, "site": sites})
    return asthma_tf.assess(scores.assign(probability=special.expit(logits))).findings


def test_threshold_failure_at_one_site_is_second_finding():
    findings = compute_findings({"a": 0, "b": 2.5})
    assert findings[1].startswith("The threshold fails where site is b: specificity is 0.1")


def test_threshold_and_calibration_failures_are_second_finding():
    finding = compute_findings({"a": 3, "b": 3})[1]
    assert finding.startswith("The threshold fails on these people: specificity")
    assert "worse than a constant's 0.250" in finding
    assert "where 50% are positive" in finding


@pytest.mark.parametrize("seed", range(5))
def test_calibrated_scores_report_no_failure(seed):
    text = " ".join(compute_findings({"a": 0, "b": 0}, seed))
    assert "fails" not in text
    assert "not calibrated" not in text


def test_local_calibration_corrects_threshold_and_excludes_its_people(probe_flags, cache_dir, tmp_path):
    training_rows = generate_tilted_corpus(tmp_path, range(40))
    run = asthma_tf.load_run(train_run(tmp_path / "run", probe_flags, data=training_rows, folds=2))

    site_rows = generate_tilted_corpus(tmp_path / "site", range(100, 170), site_tilt=0.7)
    site_rows.to_csv(tmp_path / "site/all.csv", index=False)
    flag_values = {"data": str(tmp_path / "site/all.csv"), "cache_dir": str(cache_dir)}
    before = evaluate.evaluate_model(run.path, tmp_path / "before", None, flag_values).summary
    assert before.failures[0].startswith("The threshold fails on these people: specificity")

    local_manifest = tmp_path / "site/local.csv"
    site_rows[:30].to_csv(local_manifest, index=False)
    process = run_command("export", run_dir=run.path, calibrate_on=local_manifest, cache_dir=cache_dir)
    assert process.returncode == 0, process.stderr
    local_export = Path(process.stdout.splitlines()[-1])
    assert not load_model_metadata(run.path).local_people
    after = evaluate.evaluate_model(local_export, tmp_path / "after", None, flag_values).summary
    assert sum(after.test_people.values()) == 40
    assert "Left out 30 people" in after.notices[0]
    assert after.people["recall"] > before.people["recall"] + 0.1
    assert after.people["specificity"] > 0.6
    card = (local_export / "MODEL_CARD.md").read_text()
    assert "15 positive and 15 negative local people" in card
    assert "do not apply" in card

    renamed_training_row = generate_tilted_corpus(tmp_path, [7]).assign(participant="someone new")
    with pytest.raises(DataError, match="trained on 1 of these people, such as 'someone new'"):
        run.export(calibrate_on=pd.concat([site_rows[:30], renamed_training_row]), cache_dir=cache_dir)
    with pytest.raises(DataError, match="needs 10 usable people of each class"):
        run.export(calibrate_on=site_rows[:10], cache_dir=cache_dir)
