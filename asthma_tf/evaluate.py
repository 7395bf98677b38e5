"""Checks a trained model on another corpus, or another tool's scores, and writes the report.

  python -m asthma_tf.evaluate --model=runs/first --data=OTHER_CORPUS --out=evaluations/other
  python -m asthma_tf.evaluate --scores=their_scores.csv --out=evaluations/theirs

People and audio that the run used for training or validation are excluded. --target and --modality
default to the model's.
"""

from typing import Any

import asthma_tf
from asthma_tf import cli
from asthma_tf.config.flags import ASSESS_FLAGS
from asthma_tf.config.settings import CORPUS_SETTINGS
from asthma_tf.errors import SettingsError

_EVALUATION_FLAGS = [*CORPUS_SETTINGS, "modality", "match_on", "unit", "prevalence", "same_corpus"]


def main(flag_values: dict[str, Any]) -> None:
    output_directory = flag_values.pop("out")
    if "scores" in flag_values:
        if unused_flags := flag_values.keys() - {"scores", *ASSESS_FLAGS}:
            raise SettingsError(f"--{min(unused_flags)} has no effect with --scores. Remove it.")
        report = asthma_tf.assess(out=output_directory, **flag_values).report
    elif {"model", "data"} <= flag_values.keys():
        from asthma_tf.runs import evaluate

        model_path, same_corpus = flag_values.pop("model"), flag_values.pop("same_corpus", None)
        report = evaluate.evaluate_model(model_path, output_directory, same_corpus, flag_values)
    else:
        raise SettingsError("Pass --model and --data, or --scores. See --help.")
    from asthma_tf.report import summary

    print(f"\n{summary.format_summary(report.summary)}\n\nReport: {output_directory / 'report.html'}")


if __name__ == "__main__":
    cli.run_command(main, __doc__, ["model", "scores", "out", *_EVALUATION_FLAGS], required_flags=["out"])
