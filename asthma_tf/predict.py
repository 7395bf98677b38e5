"""Scores files, directories or a manifest, and prints each recording's path, status and scores.

  python -m asthma_tf.predict --model=runs/first voice.m4a recordings/ > scores.csv
  python -m asthma_tf.predict --model=runs/first manifest.csv --by=participant
  python -m asthma_tf.predict --model=runs/first manifest.csv --by=visit
  python -m asthma_tf.predict --model=runs/first voice.m4a --timeline=timeline.csv

A file that cannot be scored has the reason as its status. A model of several modalities needs a manifest.
"""

import csv
import sys
from functools import partial
from typing import Any

from asthma_tf import cli, console, storage
from asthma_tf.config.table_options import TABLE_FLAGS, TableOptions

_FLAGS = ["model", "by", "embeddings", "timeline", "prevalence", "allow_unfamiliar", *TABLE_FLAGS]


def main(flag_values: dict[str, Any]) -> None:
    from asthma_tf.runs.predict import PredictionJob, PredictionRequest

    table_options = TableOptions(**{name: flag_values.pop(name, None) for name in TABLE_FLAGS})
    job = PredictionJob(PredictionRequest(**flag_values, table_options=table_options))
    for notice in job.metadata.notices:
        print(f"From the model's training: {notice}", file=sys.stderr)

    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape", line_buffering=True)  # type: ignore[union-attr]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(job.columns)
    # Rows that stream to a terminal already show progress, and a progress bar would overwrite them.
    is_streaming = sys.stdout.isatty() and flag_values.get("by", "recording") == "recording"
    for row in job.iterate_rows(iter if is_streaming else partial(console.track_progress, "Scoring")):
        writer.writerow(map(storage.escape_spreadsheet_cell, row))

    counts = console.format_counts(job.status_counts)
    if job.skipped_count:
        counts += f"; {job.skipped_count} of other modalities skipped"
    model_description = str(job.export_path)
    if prevalence := job.metadata.calibration.get_operating_point().get("calibrated_prevalence"):
        model_description += f", calibrated for a prevalence of {prevalence:.1%}"
    print(*job.notes, f"{counts} (model: {model_description})", sep="\n", file=sys.stderr)


if __name__ == "__main__":
    cli.run_command(main, __doc__, _FLAGS, required_flags=["model"], takes_paths=True)
