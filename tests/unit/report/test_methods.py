import numpy as np
import pandas as pd
import pytest
from support import load_cohort
from support.simulated_reports import get_cross_validation_report

import asthma_tf
from asthma_tf.data.summary import build_participant_flow
from asthma_tf.report import methods
from asthma_tf.report.binary import BinaryReport


@pytest.fixture
def describe_training(tmp_path):
    """Returns a function from flags to the methods paragraph, for a manifest of the simulated people."""
    evidence = get_cross_validation_report().assessment.evidence

    def build_paragraph(**flags):
        rows = evidence.units[["participant", "label"]]
        if "modality" in flags:
            rows = rows.merge(pd.DataFrame({"modality": flags["modality"]}), how="cross")
        rows.assign(path=np.arange(len(rows))).to_csv(tmp_path / "manifest.csv", index=False)
        cohort, settings = load_cohort(tmp_path / "manifest.csv", target="label", **flags)
        flow = build_participant_flow(cohort, [pd.Series("test", cohort.recordings.index)])
        return methods.describe_training(settings, evidence, BinaryReport(), cohort, flow).text

    return build_paragraph


def test_methods_describe_probe_settings(describe_training):
    text = describe_training(modality=["cough"], encoder="yamnet", freeze_encoder=True, sensitivity=0.9)
    assert "cough recordings of 75 positive and 75 negative people" in text
    assert "all 150 participants by 5-fold" in text
    assert "frozen, pretrained YAMNet" in text
    assert "sensitivity of 0.9" in text
    assert asthma_tf.__version__ in text
    assert "epochs" not in text


def test_methods_describe_fine_tuning_settings(describe_training):
    text = describe_training(ssl="rr", epochs=7)
    assert "7 epochs" in text
    assert "redundancy-reduction loss" in text


def test_methods_name_only_specified_modalities(describe_training):
    assert "speech" not in describe_training()
    assert "speech" in describe_training(modality=["speech"])
    assert "their scores were combined" in describe_training(modality=["speech", "cough"])


def test_methods_omit_unsupported_claims(describe_training):
    assert "pretrained" not in describe_training(encoder="saved_model", weights="custom")
    assert "fine-tuning" not in describe_training(freeze_encoder=True, ssl="rr").lower()
