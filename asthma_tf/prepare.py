"""Runs only the data step: checks the audio, fills the cache, and assigns the partitions.

  python -m asthma_tf.prepare --data=CORPUS --out=prepared

Writes recordings.csv, rejected.csv, columns.csv and partitions.md, as `train` does with these flags.
"""

from typing import Any

from asthma_tf import cli
from asthma_tf.config.defaults import resolve_settings
from asthma_tf.config.settings import CORPUS_SETTINGS, SPLIT_SETTINGS


def main(flag_values: dict[str, Any]) -> None:
    output_directory = flag_values.pop("out")
    settings = resolve_settings(flag_values)
    from asthma_tf.runs import prepare

    prepare.write_prepared_dataset(settings, output_directory)


if __name__ == "__main__":
    flag_names = ["out", *CORPUS_SETTINGS, "modality", *SPLIT_SETTINGS, "head"]
    cli.run_command(main, __doc__, flag_names, required_flags=["out"])
