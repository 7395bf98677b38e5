"""A study's tables and forest plot: scores over trials, and paired differences from a baseline variant."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from asthma_tf import console, storage
from asthma_tf.evaluation.evidence import ValidationSource
from asthma_tf.metrics import intervals, variance
from asthma_tf.metrics.intervals import MIN_PEOPLE, Interval
from asthma_tf.metrics.registry import Metric
from asthma_tf.metrics.units import Unit
from asthma_tf.metrics.variance import Estimate, Sample
from asthma_tf.report.figures import BLUE, REFERENCE_LINE, format_label
from asthma_tf.report.summary import Summary
from asthma_tf.tasks import Task

_DIGITS = 3
_MAX_LABEL_LENGTH = 60
_SCORES_NOTE = (
    "Scores per {unit}: the mean over trials, ± their standard deviation if there are several. They are "
    "test scores, unless marked. The best of several test scores is optimistic, so choose a variant "
    "with --select."
)
_NO_VALIDATION_NOTE = (
    "A fine-tuned variant has validation scores of its own only with --select or --validation_folds."
)
_PROBES_NOTE = "A probe's AU-ROC says how well that trait can be read from the embedding."
_TOO_FEW_NOTE = f"Do not quote the marked rows: they have under {MIN_PEOPLE} test people in a class."
_MULTI_TRIAL_NOTE = "Paired 95% intervals, covering the sampling of people and the spread between trials."
_SINGLE_TRIAL_NOTE = (
    "Paired 95% intervals. With only one trial, they cover the sampling of people "
    "but not the spread between trials."
)


@dataclasses.dataclass(frozen=True)
class Trial:
    summary: Summary
    test_recordings: pd.DataFrame  # with the ids, label, fold and the task's outputs


type Study = Mapping[str, Sequence[Trial]]


def compare_variants(
    predictions: Mapping[str, Sequence[pd.DataFrame]],
    baseline: str,
    task: Task,
    unit: Unit,
    metrics: Sequence[Metric],
) -> dict[str, dict[str, Interval]]:
    """Returns paired differences from `baseline`, by variant and metric. Trials add their own variance.

    `predictions` has each trial's test recordings.
    """
    all_rows = pd.concat([rows for trials in predictions.values() for rows in trials])
    group_ids = all_rows.drop_duplicates("participant").set_index("participant")["group_id"]

    def estimate_metrics(recordings: pd.DataFrame) -> list[Estimate]:
        rows = _aggregate_recordings(recordings, task, unit)
        rows = rows.assign(group_id=rows["participant"].map(group_ids))
        sample = Sample.from_rows(rows, unit, rows["fold"].nunique() > 1, pd.Index(group_ids.unique()))
        return [metric.estimate(sample, rows) for metric in metrics]

    def compute_difference(metric: Metric, *variants: Sequence[Estimate]) -> Interval:
        trial_variances = [
            (float(np.var([trial.value for trial in trials], ddof=1)) / len(trials), len(trials) - 1)
            for trials in variants
            if len(trials) > 1
        ]
        first, second = map(variance.average_estimates, variants)
        return intervals.compute_difference_interval(first, second, metric.scale, *trial_variances)

    # By variant, then by metric, then by trial.
    estimates = {
        name: list(zip(*map(estimate_metrics, trials), strict=True)) for name, trials in predictions.items()
    }
    return {
        name: {
            metric.name: compute_difference(metric, estimates[name][index], estimates[baseline][index])
            for index, metric in enumerate(metrics)
        }
        for name in predictions
        if name != baseline
    }


def write_study_results(
    output_directory: Path, study: Study, baseline: str, notices: Sequence[str], unit: Unit
) -> str:
    """Writes results.md, results.csv and forest.png, and returns the Markdown."""
    study, restriction_notices = _restrict_to_common_participants(study)
    predictions = {name: [trial.test_recordings for trial in trials] for name, trials in study.items()}
    task = next(iter(study.values()))[0].summary.task
    metrics = [*([task.within_person_metric] if unit.is_longitudinal else []), *task.compared_metrics]
    differences = compare_variants(predictions, baseline, task, unit, metrics) if baseline in study else {}
    table = pd.DataFrame([_build_row(name, study[name], differences.get(name, {}), unit) for name in study])
    storage.write_csv(output_directory / "results.csv", table)

    parts = ["# Results", *map(console.escape_markdown, [*notices, *restriction_notices])]
    if table["do_not_quote"].any():
        parts.append(_TOO_FEW_NOTE)
    compared_names = {metric.name for metric in metrics}
    titles = {metric.name: metric.title for metric in task.get_metrics(unit) if metric.name in compared_names}
    parts += [_SCORES_NOTE.format(unit=unit), *_format_score_tables(table, task, unit, titles)]
    if traits := [trait for trials in study.values() for trait in trials[0].summary.probes]:
        parts += [_PROBES_NOTE, _format_table(table, {f"probe_{name}": f"{name} probe" for name in traits})]

    plot_path = output_directory / "forest.png"
    plot_path.unlink(missing_ok=True)
    if differences:
        note = _SINGLE_TRIAL_NOTE if max(map(len, study.values())) == 1 else _MULTI_TRIAL_NOTE
        parts += [f"## Difference from {console.escape_markdown(baseline)}", note]
        parts.append(_format_differences(differences, titles))
        with storage.open_atomic_file(plot_path) as file:
            draw_forest_plot(differences, titles, baseline).savefig(file, format="png", dpi=300)
    text, link = "\n\n".join(parts), "\n![Forest plot](forest.png)\n" if differences else ""
    storage.write_text(output_directory / "results.md", f"{text}\n{link}")
    return text


def draw_forest_plot(
    differences: Mapping[str, Mapping[str, Interval]], titles: Mapping[str, str], baseline: str
) -> Figure:
    """Draws a panel for each metric in `titles`. `differences` is by variant, then by metric."""
    labels = [format_label(name, _MAX_LABEL_LENGTH) for name in differences]
    width = 0.6 + 0.085 * max(map(len, labels)) + 3.2 * len(titles)
    figure = Figure(figsize=(width, 1.3 + 0.33 * len(labels)), layout="constrained")
    y = -np.arange(len(labels))
    for axes, metric in zip(figure.subplots(1, len(titles), sharey=True), titles, strict=True):
        points = pd.DataFrame([by_metric[metric] for by_metric in differences.values()])
        value, low, high = points["value"], points["low"], points["high"]
        axes.errorbar(value, y, xerr=[value - low, high - value], fmt="o", color=BLUE, capsize=3)
        axes.axvline(0, **REFERENCE_LINE)
        axes.set_yticks(y, labels, parse_math=False)
        axes.set(title=titles[metric], ylim=(0.5 - len(labels), 0.5))
        axes.locator_params("x", nbins=4)
        axes.spines[["top", "right"]].set_visible(False)
    x_label = f"Difference from {format_label(baseline, _MAX_LABEL_LENGTH)} (95% interval)"
    figure.supxlabel(x_label, fontsize=10, parse_math=False)
    return figure


def _restrict_to_common_participants(study: Study) -> tuple[Study, list[str]]:
    """Keeps the participants in every test set, since modalities can be missing. Also returns any notice."""
    test_sets = [set(trial.test_recordings["participant"]) for trials in study.values() for trial in trials]
    common_ids, max_count = set.intersection(*test_sets), max(map(len, test_sets))
    if len(common_ids) == max_count:
        return study, []

    def restrict_trial(trial: Trial) -> Trial:
        summary = msgspec.structs.replace(trial.summary, test={}, people={})  # these cover the full test set
        return Trial(summary, trial.test_recordings[trial.test_recordings["participant"].isin(common_ids)])

    notice = (
        f"The variants tested up to {max_count} people, since not everyone has every sound. The test scores "
        f"here are of the {len(common_ids)} whom all tested. Matched scores and probes are each run's own."
    )
    return {name: list(map(restrict_trial, trials)) for name, trials in study.items()}, [notice]


def _aggregate_recordings(recordings: pd.DataFrame, task: Task, unit: Unit) -> pd.DataFrame:
    rows = task.add_scores(recordings.assign(prediction=recordings.get("prediction", 0)))
    if unit == Unit.RECORDING:
        return rows
    return pd.concat([task.aggregate_scores(fold) for _, fold in rows.groupby("fold")], ignore_index=True)


def _collect_scores(trial: Trial, unit: Unit) -> dict[str, float | None]:
    summary, task = trial.summary, trial.summary.task
    metrics = task.get_metrics(unit)
    test_scores = summary.test if unit == Unit.RECORDING else summary.people
    dev_scores = summary.dev if unit == Unit.RECORDING else summary.dev_people
    if not test_scores:
        rows = _aggregate_recordings(trial.test_recordings, task, unit)
        test_scores = task.compute_metrics(rows, unit, metrics)
    if summary.validation_source == ValidationSource.STARTING_PROBE:
        dev_scores = {}  # these are the starting probe's scores
    return {
        **{metric.name: test_scores[metric.name] for metric in (*task.compared_metrics, *metrics)},
        "matched_au_roc": summary.matched_au_roc,
        **{f"dev_{metric.name}": dev_scores.get(metric.name) for metric in task.metrics},
        **{f"probe_{trait}": au_roc for trait, au_roc in summary.probes.items()},
    }


def _build_row(
    variant: str, trials: Sequence[Trial], differences: Mapping[str, Interval], unit: Unit
) -> dict[str, Any]:
    row: dict[str, Any] = {"variant": variant, "trials": len(trials)}
    for name, values in pd.DataFrame([_collect_scores(trial, unit) for trial in trials], dtype=float).items():
        row |= {name: values.mean(), f"{name}_sd": values.std()}
    for name, interval in differences.items():
        row[f"{name}_difference"] = interval.value
        row |= {f"{name}_low": interval.low, f"{name}_high": interval.high}
    return row | {"do_not_quote": any(map(_has_too_few_people, trials))}


def _has_too_few_people(trial: Trial) -> bool:
    counts = trial.summary.task.count_by_class(trial.test_recordings, "unit_id")
    return trial.summary.too_few_people or min(counts.values()) < MIN_PEOPLE


def _format_score_tables(table: pd.DataFrame, task: Task, unit: Unit, titles: dict[str, str]) -> list[str]:
    """Returns a table of the metrics in `titles` with their validation scores, and one of the remainder."""
    dev_metrics = [metric for metric in task.metrics if metric.name in titles]
    dev_titles = {f"dev_{metric.name}": f"Validation {metric.title}" for metric in dev_metrics}
    matched = {"matched_au_roc": "Matched AU-ROC"} if table["matched_au_roc"].notna().any() else {}
    remaining = {metric.name: metric.title for metric in task.get_metrics(unit) if metric.name not in titles}
    parts = [_format_table(table, titles | dev_titles | matched), _format_table(table, remaining)]
    return [*parts, _NO_VALIDATION_NOTE] if table[list(dev_titles)].isna().any(axis=None) else parts


def _format_table(table: pd.DataFrame, titles: Mapping[str, str]) -> str:
    rows = []
    for _, row in table.iterrows():
        variant = f"{row['variant']} (do not quote)" if row["do_not_quote"] else row["variant"]
        cells = [_format_mean(row[name], row[f"{name}_sd"]) for name in titles]
        rows.append([variant, row["trials"], *cells])
    return console.format_table(["Variant", "Trials", *titles.values()], rows)


def _format_mean(mean: float, deviation: float) -> str:
    if np.isnan(mean):
        return "none"
    return f"{mean:.{_DIGITS}f} ± {deviation:.{_DIGITS}f}" if deviation > 0 else f"{mean:.{_DIGITS}f}"


def _format_differences(differences: Mapping[str, Mapping[str, Interval]], titles: Mapping[str, str]) -> str:
    def format_cell(interval: Interval) -> str:
        text = interval.format(signed=True, digits=_DIGITS)
        return text if interval.has_bounds else f"{text} (too few people)"

    rows = [[variant, *(format_cell(row[name]) for name in titles)] for variant, row in differences.items()]
    return console.format_table(["Variant", *titles.values()], rows)
