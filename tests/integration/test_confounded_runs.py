"""The checks and the report of models that are trained on audio with a known confounder or subtype."""

import os
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from support import read_metrics, skip_export, train_run

import asthma_tf
from asthma_tf.data.readers import demo

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=2</script>'


@skip_export()
def train_on_two_platforms(directory, flags, has_signal):
    """The platform sets the bandwidth, and equals the label for 85%. With `has_signal`, positives wheeze."""
    rng, rows = np.random.default_rng(0), []
    for person in range(480):
        label = person % 2
        is_narrowband = (rng.random() < 0.85) == label
        wheeze, bandwidth_hz = label if has_signal else 0, 3000 if is_narrowband else 7200
        voice = demo.Voice(rng.uniform(100, 220), 0.03, wheeze, 800, bandwidth_hz)
        demo.write_wav(directory / f"{person}.wav", demo.synthesise("speech", voice, rng)[:15_600])
        rows.append((f"{person}.wav", person, label, MARKUP if is_narrowband else "wide"))
    manifest_path = directory / "manifest.csv"
    table = pd.DataFrame(rows, columns=["path", "participant", "asthma", "platform"])
    table.to_csv(manifest_path, index=False)
    return train_run(directory / "run", flags, data=str(manifest_path), metadata=("platform",), epochs=8)


@pytest.fixture(scope="module")
def confounded_run(tmp_path_factory, tiny_flags):
    return train_on_two_platforms(tmp_path_factory.mktemp("confounded"), tiny_flags, has_signal=False)


def test_audible_confounder_is_detected(confounded_run):
    metrics = read_metrics(confounded_run)
    assert metrics["test"]["au_roc"] > 0.78
    matched = metrics["checks"]["matching"]
    assert matched["au_roc"]["low"] < 0.5 < matched["au_roc"]["high"]
    assert matched["au_roc"]["value"] < 0.65
    assert metrics["checks"]["confounders"]["platform"]["is_confounded"]
    assert "the score is confounded" in " ".join(metrics["checks"]["findings"])


def test_true_signal_remains_after_matching(tmp_path, tiny_flags):
    checks = read_metrics(train_on_two_platforms(tmp_path, tiny_flags, has_signal=True))["checks"]
    assert checks["matched_au_roc"] > 0.9
    assert not checks["confounders"]["platform"]["is_confounded"]
    assert "still better than chance" in " ".join(checks["findings"])
    assert "confounded" not in " ".join(checks["findings"])


def test_report_loads_offline_in_browser_and_escapes_markup(confounded_run):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        assert not os.environ.get("CI"), "CI must install Chromium"
        pytest.skip("needs Chromium on the PATH")
    from playwright.sync_api import sync_playwright

    report_url = (confounded_run / "report.html").as_uri()
    request_urls, console_messages = [], []
    with sync_playwright() as driver, driver.chromium.launch(executable_path=chromium) as browser:
        page = browser.new_page()
        page.on("request", lambda request: request_urls.append(request.url))
        page.on("console", lambda message: console_messages.append(message.text))
        page.goto(report_url)
        assert MARKUP in page.text_content("body")
        assert page.title() == "Predicting asthma from audio recordings"
        assert page.locator("script").count() == 0
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 6
        assert "the score is confounded" in page.inner_text("#findings")
    assert [url for url in request_urls if not url.startswith("data:")] == [report_url]
    assert console_messages == []


@skip_export()
def test_each_negative_subtype_is_scored_separately(tmp_path, probe_flags, manifest):
    rows = pd.read_csv(manifest).query("modality == 'speech'")
    subtypes = np.where(rows.groupby("participant").ngroup() % 8 == 1, "COPD", "healthy")
    rows = rows.assign(diagnosis=np.where(rows.pop("asthma"), "asthma", subtypes))
    rows["path"] = [manifest.parent / name for name in rows["path"]]
    flags = probe_flags | {"data": rows, "target": "diagnosis=asthma"}
    run = asthma_tf.fit(run_dir=tmp_path / "run", **flags)
    people = run.people.merge(rows[["participant", "diagnosis"]].drop_duplicates())
    healthy, copd = run.metrics["checks"]["negatives"]
    folds = people.query("diagnosis != 'COPD'").groupby("fold")
    expected = np.mean([roc_auc_score(fold["label"], fold["probability"]) for _, fold in folds])
    assert healthy["au_roc"]["value"] == pytest.approx(expected)
    assert copd["people"] == (people["diagnosis"] == "COPD").sum()
    assert f'are {healthy["people"]} with "healthy" and ' in " ".join(run.metrics["checks"]["findings"])
