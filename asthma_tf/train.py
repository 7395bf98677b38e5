"""Prepares the data, trains, tests, reports and exports.

  python -m asthma_tf.train --ssl=rr --ssl_weight=0.1              # the synthetic demo
  python -m asthma_tf.train --data=recordings.csv --encoder=whisper --freeze_encoder --run_dir=runs/first
  python -m asthma_tf.train --data=CORPUS --flagfile=flags/rr_0.1.flags

Without --data it trains a narrow encoder from random weights, on a short schedule.
Without --run_dir it creates a new directory under runs/. Repeat a command with --run_dir to resume it.
"""

from typing import TYPE_CHECKING, Any

import asthma_tf
from asthma_tf import cli, console
from asthma_tf.config import flags

if TYPE_CHECKING:
    from asthma_tf.runs.loading import Run


def main(flag_values: dict[str, Any]) -> None:
    run = asthma_tf.fit(flag_values.pop("data", None), **flag_values)
    if run.metrics:
        _print_results(run)


def _print_results(run: "Run") -> None:
    from asthma_tf.report import summary
    from asthma_tf.runs.directory import RunDirectory
    from asthma_tf.serving import metadata

    metrics = run.metrics
    model_description = f"epoch {metrics['best_epoch']}" if metrics["best_epoch"] else "the frozen probe"
    if "folds" in metrics:
        model_description += ", fold 1's model" if metrics["exported_fold"] else ", fitted on everyone"
    example_path = run.predictions["path"].iloc[0] if "path" in run.predictions else "MANIFEST.csv"
    next_commands = [console.format_command("asthma_tf.predict", f"--model={run.path}", example_path)]
    if (run.path / "tensorboard").exists():
        next_commands.append(
            console.format_command("tensorboard.main", f"--logdir={run.path / 'tensorboard'}")
        )
    if metrics["synthetic"]:
        arguments = ["--data=YOUR_MANIFEST.csv", "--encoder=whisper", "--freeze_encoder"]
        next_commands.append(console.format_command("asthma_tf.train", *arguments))
    print(f"\n{summary.format_summary(RunDirectory(run.path).read_summary())}\n")
    record = RunDirectory(run.path).read_record()
    if record and record.settings["ssl"] != "none" and (weight := record.settings["ssl_weight"]):
        arguments = [f"--variants={run.path / 'run.flags'}", f"--vary=ssl_weight=0,{weight}"]
        command = console.format_command("asthma_tf.study", *arguments, f"--study_dir={run.path}-study")
        print(f"To measure the effect of --ssl alone, compare the same training without it:\n  {command}\n")
    print(f"Report: {run.path / 'report.html'}")
    print(f"Export: {metadata.find_export(run.path)} ({model_description})")
    print("\n  ".join(["Next:", *next_commands]))


if __name__ == "__main__":
    cli.run_command(main, __doc__, ["run_dir", *flags.SETTINGS_FLAGS])
