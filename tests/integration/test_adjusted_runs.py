"""--adjust_for on synthetic audio, in which the site is easier to hear than the label."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from support import encode_audio, skip_export, train_run

import asthma_tf
from asthma_tf.errors import DataError
from asthma_tf.runs.loading import load_model_metadata
from asthma_tf.serving.model_card import render_card

PERSON_COUNT, TRAIN_COUNT = 280, 180


def generate_noise(rng, severity, site):
    """The severity amplifies a band near 1 kHz by a noisy amount, and the site one near 4 kHz."""
    hz = np.arange(8001)
    gains_db = 4 * rng.normal(severity, 0.55) * np.exp(-(((hz - 1000) / 300) ** 2)) + 15 * site * np.exp(
        -(((hz - 4000) / 1500) ** 2)
    )
    noise = np.fft.irfft(np.fft.rfft(rng.normal(size=16_000)) * 10 ** (gains_db / 20))
    return np.float32(0.05 * noise / noise.std() * (1.5 + np.sin(np.arange(16_000) / 1000)))


@pytest.fixture(scope="module")
def confounded_rows(tmp_path_factory):
    """The site equals the label for 90% of the training people, and is independent of it in the test set."""
    directory, rng, indices = (
        tmp_path_factory.mktemp("sites"),
        np.random.default_rng(0),
        np.arange(PERSON_COUNT),
    )
    labels, is_train = indices % 2, indices < TRAIN_COUNT
    sites = np.where(indices // 2 % np.where(is_train, 10, 2), labels, 1 - labels)
    paths = [
        encode_audio(directory / f"{index}.wav", generate_noise(rng, labels[index], sites[index]))
        for index in indices
    ]
    table = pd.DataFrame({"path": paths, "participant": indices.astype(str), "site": sites, "label": labels})
    return table.assign(split=np.where(is_train, "train", "test"))


@pytest.fixture
def fit_run(probe_flags, tmp_path):
    @skip_export()
    def fit_rows(data, **flags):
        return asthma_tf.load_run(
            train_run(tmp_path / "run", probe_flags, data=data, target="label", **flags)
        )

    return fit_rows


def test_auto_adjusts_for_site_and_leads_with_balanced_score(confounded_rows, fit_run):
    run = fit_run(confounded_rows)
    people, check = (
        run.people.query("split == 'test'").merge(confounded_rows[["participant", "site"]]),
        run.metrics["checks"]["adjustment"],
    )
    au_roc = roc_auc_score(people["label"], people["probability"])
    assert check["columns"] == ["site"]
    assert check["adjusted"]["balanced"]["value"] == pytest.approx(au_roc)
    assert au_roc > check["unadjusted"]["balanced"]["value"] + 0.05
    assert roc_auc_score(people["site"], people["probability"]) == pytest.approx(0.5, abs=0.15)
    assert check["unadjusted"]["is_correlated"]
    assert np.ptp(people.groupby("site")["prediction"].mean()) < 0.3
    assert run.metrics["checks"]["findings"][0].startswith("With site balanced")
    assert "**With site balanced" in render_card(load_model_metadata(run.path))


@pytest.mark.parametrize(
    "flags",
    [
        {"task": "regression"},
        {"task": "classes"},
        {"freeze_encoder": False, "head": "probe", "epochs": 1, "precision": "float32"},
    ],
    ids=["regression", "classes", "fine_tune"],
)
def test_named_number_is_removed_from_score(confounded_rows, fit_run, flags):
    rng = np.random.default_rng(1)
    confounded_rows = confounded_rows.assign(humidity=rng.normal(40 + 20 * confounded_rows["site"], 2)).drop(
        columns="site"
    )
    if flags.get("task") == "regression":
        confounded_rows["label"] = rng.normal(confounded_rows["label"], 0.25)
    check = fit_run(confounded_rows, adjust_for="Humidity", **flags).metrics["checks"]["adjustment"]
    assert check["gain"]["value"] > 0.03
    assert check["adjusted"]["correlation"] < check["unadjusted"]["correlation"] - 0.25


def test_confounded_run_prints_flag_for_column_that_auto_ignores(confounded_rows, fit_run):
    run = fit_run(
        confounded_rows[:TRAIN_COUNT].drop(columns="split").rename(columns={"site": "smoker"}),
        folds=2,
        final_fit=False,
    )
    assert run.metrics["checks"]["adjustment"] is None
    assert run.metrics["cautions"][0].endswith("pass --adjust_for=smoker.")


def test_column_that_separates_classes_is_rejected_with_missing_recordings(confounded_rows, fit_run):
    with pytest.raises(DataError, match="positive where ward is a and not positive where ward is b"):
        fit_run(
            confounded_rows.assign(ward=confounded_rows["label"].map({0: "a", 1: "b"})), adjust_for="ward"
        )


def test_selection_prefers_adjusted_variant(confounded_rows, probe_flags, tmp_path):
    flags = {name: value for name, value in probe_flags.items() if name != "data"}
    variants = {"plain": {"adjust_for": "none"}, "adjusted": {"adjust_for": "site"}}
    with skip_export():
        study = asthma_tf.compare(
            confounded_rows, variants, tmp_path, **flags, target="label", trials=1, select=True
        )
    assert study.selected.metrics["selection"]["exported"] == "adjusted"
    assert study.selected.metrics["checks"]["adjustment"]["columns"] == ["site"]


def test_column_that_defines_folds_is_not_called_uncorrelated(confounded_rows, fit_run):
    confounded_rows = confounded_rows[:TRAIN_COUNT].drop(columns="split")
    run = fit_run(
        confounded_rows.assign(site=confounded_rows["site"] * (1 + confounded_rows.index // 20 % 2)),
        folds="site",
        adjust_for="site",
        final_fit=False,
    )
    assert run.metrics["checks"]["adjustment"]["adjusted"]["correlation"] is None
