import json

import pytest

from asthma_tf.errors import RunError
from asthma_tf.runs import loading


@pytest.mark.parametrize(
    "corrupt_content",
    [
        lambda content: content.pop("calibration"),
        lambda content: content.update(modalities=None),
        lambda content: content["calibration"].update(scale="x"),
    ],
    ids=["missing_key", "null_value", "wrong_type"],
)
def test_corrupt_metadata_file_is_named(stored_runs, tmp_path, corrupt_content):
    content = json.loads((stored_runs / "paper/model/model.json").read_text())
    corrupt_content(content)
    (tmp_path / "model.json").write_text(json.dumps(content))
    with pytest.raises(RunError, match="model.json is corrupt"):
        loading.read_model_metadata(tmp_path / "model.json")


def test_directory_without_model_is_rejected(tmp_path):
    with pytest.raises(RunError, match="neither a run nor an export"):
        loading.load_model_metadata(tmp_path)


def test_newer_format_version_is_rejected(tmp_path):
    (tmp_path / "model.json").write_text('{"format_version": 99}')
    with pytest.raises(RunError, match="format version 99"):
        loading.read_model_metadata(tmp_path / "model.json")
