"""Compares one run of each recipe and task with its snapshot: JSON keys, CSV headers and predictions.

After an intended change, rewrite the snapshots with `pytest --update-snapshots` and review their diff.
"""

import json
from pathlib import Path

import pandas as pd
import pytest
from support.run_matrix import RUN_FLAGS

import asthma_tf

SNAPSHOT_DIRECTORY = Path(__file__).parent / "snapshots"


def list_key_paths(value, prefix=""):
    """Returns the dotted path of each leaf in a JSON value. The items of a list share one path."""
    if isinstance(value, dict) and value:
        return {path for key, item in value.items() for path in list_key_paths(item, f"{prefix}.{key}")}
    if isinstance(value, list) and value:
        return {path for item in value for path in list_key_paths(item, prefix)}
    return {prefix.removeprefix(".")}


def read_schema(run_directory):
    schema = {}
    for path in sorted(run_directory.rglob("*")):
        name = path.relative_to(run_directory).as_posix()
        if name.startswith("export/"):
            continue  # its metadata equals model/model.json
        if path.suffix == ".json":
            schema[name] = " ".join(sorted(list_key_paths(json.loads(path.read_text()))))
        elif path.suffix == ".csv":
            schema[name] = path.read_text().partition("\n")[0]
    return schema


@pytest.mark.parametrize("name", RUN_FLAGS)
def test_run_matches_snapshot(name, get_matrix_run, request):
    run = asthma_tf.load_run(get_matrix_run(name))
    schema = read_schema(run.path)
    predictions = run.predictions.query("split == 'test'").drop(columns="path").reset_index(drop=True)

    schema_file, predictions_file = (SNAPSHOT_DIRECTORY / f"{name}.{suffix}" for suffix in ("json", "csv"))
    if request.config.getoption("--update-snapshots"):
        schema_file.write_text(json.dumps(schema, indent=2) + "\n")
        predictions.to_csv(predictions_file, index=False, float_format="%.7g")
    assert schema == json.loads(schema_file.read_text())
    expected = pd.read_csv(predictions_file, dtype={"submission": str})
    # The tolerance covers the rounding differences between CPUs.
    pd.testing.assert_frame_equal(predictions, expected, check_dtype=False, rtol=2e-3, atol=2e-3)
