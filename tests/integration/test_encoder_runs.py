"""A complete run with each of Whisper, wav2vec 2.0 and a SavedModel as the encoder."""

import json
import shutil

import huggingface_hub
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from support import encoder_checkpoints, read_table, train_run
from support.encoder_checkpoints import WHISPER_TINY_ID

import asthma_tf
from asthma_tf.audio import Clip
from asthma_tf.audio.decoding import load_file
from asthma_tf.errors import RunError
from asthma_tf.runs.directory import RunDirectory


@pytest.fixture(scope="module")
def common_flags(manifest, cache_dir, tmp_path_factory):
    """Flags for a single split of 16 people, with one recording each."""
    rows = read_table(manifest).query("modality == 'speech'").drop_duplicates("participant")[:16]
    rows["path"] = [manifest.parent / name for name in rows["path"]]
    path = tmp_path_factory.mktemp("subset") / "manifest.csv"
    rows.to_csv(path, index=False)
    return {"data": str(path), "cache_dir": str(cache_dir), "folds": 0}


def test_whisper_run_pins_revision_and_resumes_with_it(common_flags, tmp_path):
    flags = common_flags | {"encoder": "whisper", "weights": WHISPER_TINY_ID}
    flags |= {"freeze_encoder": True, "augment": False}
    run = RunDirectory(train_run(tmp_path / "run", flags))
    commit = huggingface_hub.model_info(WHISPER_TINY_ID).sha
    pinned_weights = f"{WHISPER_TINY_ID}@{commit}"
    assert run.read_record().settings["weights"] == pinned_weights
    assert "--depth=2" in (run.path / "run.flags").read_text()
    assert f"--weights={pinned_weights}" in (run.path / "run.flags").read_text()
    page = (run.path / "report.html").read_text()
    assert commit in page
    assert commit not in page.partition('id="methods"')[2].partition("</p>")[0]
    assert run.merge_stored_flags(flags)["weights"] == pinned_weights
    train_run(run.path, flags)
    with pytest.raises(RunError, match="--weights was"):
        train_run(run.path, flags, weights=f"{WHISPER_TINY_ID}@{'0' * 40}")


def test_wav2vec2_is_fine_tuned_and_exported_with_weights_origin(common_flags, tmp_path):
    weights = encoder_checkpoints.write_wav2vec2_checkpoint(tmp_path / "private")
    flags = common_flags | {"encoder": "wav2vec2", "weights": weights, "ssl": "rr", "epochs": 1, "depth": 1}
    run = asthma_tf.load_run(train_run(tmp_path / "run", flags))
    expected = run.predictions.query("split == 'test'").iloc[0]
    run_signature = Interpreter(str(run.export(format="litert"))).get_signature_runner()
    actual = run_signature(waveform=load_file(Clip(expected["path"])).samples)
    assert actual["probability"] == pytest.approx(expected["probability"], abs=1e-3)

    metadata_json = (run.path / "export/1/assets.extra/asthma_tf.json").read_text()
    origin = json.loads(metadata_json)["weights"]
    assert origin["depth"] == 1
    assert len(origin["sha256"]) == 64
    assert "private" not in metadata_json
    for name in ("report.html", "export/1/MODEL_CARD.md", "export/1/NOTICE.txt", "litert/NOTICE.txt"):
        assert origin["sha256"] in (run.path / name).read_text()


def test_saved_model_run_exports_and_scores_after_source_is_deleted(common_flags, tmp_path):
    """The stub contains an XLA op, as HeAR does."""
    compute_outputs = tf.function(encoder_checkpoints.compute_hear_outputs, jit_compile=True)
    weights = encoder_checkpoints.write_saved_model(tmp_path / "hear", compute_outputs=compute_outputs)
    flags = common_flags | {"encoder": "saved_model", "weights": weights, "augment": False}
    run = asthma_tf.load_run(train_run(tmp_path / "run", flags))
    shutil.rmtree(weights)
    test_rows = run.predictions.query("split == 'test'")
    predictor = asthma_tf.load_model(run.export(), allow_unfamiliar=True)
    actual = [score.probability for score in predictor.score_files(test_rows["path"])]
    np.testing.assert_allclose(actual, test_rows["probability"], atol=1e-4)
    assert "--xla_cpu_compilation_enabled" in (run.path / "export/2/assets.extra/XLA.txt").read_text()
