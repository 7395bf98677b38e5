"""Trains on SVD with a planted confounder, and tests on other people for whom it is independent of the label.

    python -m benchmarks.adjustment DIRECTORY [ROW...]

DIRECTORY stores the simulated recordings. ROW is a key of `ROWS`; the default is all of them.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import asthma_tf
from asthma_tf import console
from asthma_tf.audio import Clip
from asthma_tf.audio.decoding import load_file
from asthma_tf.data.readers.demo import write_wav
from benchmarks import conditions
from benchmarks.measurement import get_data_directory, get_yamnet_flags

SITE_PHONES = (11, 12)  # the seeds of each site's room, microphone and codec
TEST_FRACTION = 0.35


class Row(NamedTuple):
    column: str
    link: float  # the fraction of the training people whose value agrees with their label
    flags: dict[str, Any]


FROZEN = {"freeze_encoder": True}
ROWS = {
    "sites": Row("site", 0.85, FROZEN),
    "sites_95": Row("site", 0.95, FROZEN),
    "sites_unlinked": Row("site", 0.5, FROZEN),
    "sex": Row("sex", 0.85, FROZEN | {"adjust_for": "sex"}),
    "number": Row("site", 0.85, FROZEN | {"task": "regression", "target": "age"}),
    "whisper": Row("site", 0.85, FROZEN | {"encoder": "whisper", "weights": None}),
    "fine_tuned": Row("site", 0.85, {}),
    "paper_head": Row("site", 0.85, FROZEN | {"head": "paper"}),
}


def write_site_recording(path: Path, site: int, directory: Path) -> Path:
    output_path = directory / f"site{site}-{path.stem}.wav"
    if not output_path.exists():
        samples = load_file(Clip(str(path))).samples
        write_wav(
            output_path, conditions.simulate_phone(samples, np.random.default_rng(0), SITE_PHONES[site])
        )
    return output_path


def build_manifest(row: Row, directory: Path) -> pd.DataFrame:
    """Returns a recording per person, with a `split` column."""
    svd_directory, rng = get_data_directory() / "svd", np.random.default_rng(0)
    people = pd.read_csv(svd_directory / "manifest.csv").drop_duplicates("participant").drop(columns="date")
    is_test = rng.random(len(people)) < TEST_FRACTION
    people = people.assign(
        path=[svd_directory / name for name in people["path"]], split=np.where(is_test, "test", "train")
    )
    is_positive = people["age"] > people["age"].median() if "task" in row.flags else people["disorder"] == 1
    draws = rng.random(len(people))
    if row.column == "sex":
        is_concordant = (people["sex"] == people["sex"].max()) == is_positive
        return people[is_test | is_concordant | (draws < (1 - row.link) / row.link)]
    sites = (is_positive == (draws < np.where(is_test, 0.5, row.link))).astype(int)
    paths = [
        write_site_recording(path, site, directory) for path, site in zip(people["path"], sites, strict=True)
    ]
    return people.assign(path=paths, site=sites.map({0: "north", 1: "south"}))


def evaluate_row(row: Row, directory: Path) -> list[str]:
    manifest = build_manifest(row, directory)
    with tempfile.TemporaryDirectory() as run_directory:
        run = asthma_tf.fit(
            manifest, run_directory, **{"target": "disorder", **get_yamnet_flags(), **row.flags}
        )
        people = run.people.query("split == 'test'").merge(
            manifest.astype({"participant": str})[["participant", row.column]]
        )
    detection = roc_auc_score(
        people[row.column] == people[row.column].max(), people.filter(regex="^(probability|estimate)$")
    )
    name = "pearson" if "task" in row.flags else "au_roc"
    score, adjustment = run.metrics["people"][name], run.metrics["checks"]["adjustment"]
    unadjusted = (
        f"{adjustment['unadjusted']['as_collected']['value']:.3f}" if adjustment else "the same model"
    )
    return [unadjusted, f"{score:.3f}", f"{max(detection, 1 - detection):.2f}"]


if __name__ == "__main__":
    output_directory = Path(sys.argv[1]).absolute()
    output_directory.mkdir(exist_ok=True)
    results = [[name, *evaluate_row(ROWS[name], output_directory)] for name in sys.argv[2:] or ROWS]
    print(console.format_table(["", "Unadjusted", "Adjusted", "The score detects the column"], results))
