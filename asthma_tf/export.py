"""Exports a finished run: the next numbered SavedModel version for TF Serving, or a model for a phone.

python -m asthma_tf.export --run_dir=runs/first --export_dir=/srv/models/asthma
python -m asthma_tf.export --run_dir=runs/first --format=litert --export_dir=phone
python -m asthma_tf.export --run_dir=runs/first --prevalence=0.08 --sensitivity=0.9
python -m asthma_tf.export --run_dir=runs/first --calibrate_on=local.csv
"""

from typing import Any

import asthma_tf
from asthma_tf import cli
from asthma_tf.config import flags


def main(flag_values: dict[str, Any]) -> None:
    print(asthma_tf.load_run(flag_values.pop("run_dir")).export(**flag_values))


if __name__ == "__main__":
    cli.run_command(main, __doc__, ["run_dir", *flags.EXPORT_FLAGS], required_flags=["run_dir"])
