"""Runs variants x trials on one split, and compares them with paired intervals.

  python -m asthma_tf.study --variants=paper --trials=1 --study_dir=studies/demo
  python -m asthma_tf.study --variants=same_class,rr_0.1 --data=CORPUS --study_dir=studies/rr
  python -m asthma_tf.study --vary=ssl=none,rr --select --data=CORPUS --study_dir=studies/best

Any flag of `train` overrides the flag files. Writes results.md, results.csv and forest.png.
"""

from typing import Any

import asthma_tf
from asthma_tf import cli
from asthma_tf.config import flags


def main(flag_values: dict[str, Any]) -> None:
    asthma_tf.compare(flag_values.pop("data", None), **flag_values)


if __name__ == "__main__":
    flag_names = ["variants", "vary", "select", "study_dir", "trials", "baseline", *flags.SETTINGS_FLAGS]
    cli.run_command(main, __doc__, flag_names, required_flags=["study_dir"])
