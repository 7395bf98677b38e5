"""The report's tables: scores by recording, person and visit, cohort characteristics, and a checklist.

The checklist is TRIPOD+AI (Collins et al., BMJ 2024;385:e078378). The authors complete its empty items.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from asthma_tf.data import participants
from asthma_tf.data.corpus import get_clip_columns
from asthma_tf.data.metadata import ColumnDisplay
from asthma_tf.data.summary import ParticipantFlow
from asthma_tf.evaluation.baselines import Combination
from asthma_tf.evaluation.evidence import Evidence, aggregate_traits
from asthma_tf.report.methods import Methods
from asthma_tf.report.summary import Summary
from asthma_tf.tables import column_names, dates

MISSING_CATEGORY = "(no answer)"
_MAX_LABELS_TO_CHECK, _MAX_FRACTION_TO_CHECK = 30, 0.1
_CHECKLIST_TOPICS = {
    "1": "A title that names the kind of study, the population and the outcome",
    "2": "The abstract",
    "3a": "The clinical context, and why a model is needed",
    "3b": "Whom the model is for, and who would use it",
    "3c": "Known inequalities in health between groups",
    "4": "The objectives",
    "5a": "Where the data came from",
    "5b": "When they were collected",
    "6a": "The setting and the centres",
    "6b": "Who was eligible",
    "6c": "The treatments that participants had",
    "7": "How the data were checked and prepared",
    "8a": "The outcome, and how it was assessed",
    "8b": "Who assessed the outcome",
    "8c": "Whether they were blinded",
    "9a": "How the predictors were chosen",
    "9b": "The predictors, and how they were measured",
    "9c": "Who assessed the predictors",
    "10": "Why the sample has this size",
    "11": "What was done about missing data",
    "12a": "How the data were divided",
    "12b": "How the predictors were transformed",
    "12c": "The model, its tuning and its internal validation",
    "12d": "How differences between centres were examined",
    "12e": "The measures of performance",
    "12f": "Whether the model was updated",
    "12g": "How an existing model's predictions were computed",
    "13": "What was done about class imbalance",
    "14": "What was done about fairness",
    "15": "The model's output, and any threshold",
    "16": "How the evaluation data differ from the training data",
    "17": "Ethical approval and consent",
    "18a": "Funding",
    "18b": "Conflicts of interest",
    "18c": "The protocol",
    "18d": "Registration",
    "18e": "Access to the data",
    "18f": "Access to the code",
    "19": "How patients and the public were involved",
    "20a": "The flow of participants",
    "20b": "Their characteristics",
    "20c": "Their characteristics beside those of the training data",
    "21": "The numbers in each analysis",
    "22": "The model itself, so that others can use it",
    "23a": "Performance with intervals, also in subgroups",
    "23b": "Performance across centres",
    "24": "The results of any updating",
    "25": "What the results mean",
    "26": "Limitations",
    "27a": "What happens to poor or missing input in use",
    "27b": "What users must do, and know",
    "27c": "Next steps",
}
# A run can complete these items only in part: it has the outcome's name, for example, but not its assessor.
_PARTIAL_ITEMS = {"5b", "7", "8a", "9b", "10", "11", "12d", "14", "18f", "20a", "20b", "22", "26", "27a"}
_DEVELOPMENT_ITEMS = {"9a", "12a", "12b", "12c", "15", "22", "27a", "27b"}
_EVALUATION_ITEMS = {"12f", "12g", "20c", "24"}


def build_predictions_table(evidence: Evidence) -> pd.DataFrame:
    rows = pd.concat([scored.rows for fold in evidence.folds for scored in (fold.dev, fold.test) if scored])

    columns = ["participant", "submission", "split", "label", *evidence.task.output_columns, "path"]
    return _format_rows(evidence, rows, [*columns, *_get_fold_columns(evidence), *get_clip_columns(rows)])


def build_unit_tables(evidence: Evidence, combination: Combination | None) -> dict[str, pd.DataFrame]:
    """Returns tables by file name. A unit that no fold tests has its validation score."""
    by_fold = [*evidence.aggregate_by_fold("dev"), *evidence.aggregate_by_fold("test")]
    units = pd.concat(by_fold).drop_duplicates("unit_id", keep="last", ignore_index=True)
    ids, scores = evidence.unit.id_columns, ["label", *evidence.task.output_columns]
    fold_columns, tables = _get_fold_columns(evidence), {}
    if evidence.unit.is_longitudinal:
        tables["visits"] = _format_rows(evidence, units, [*ids, "split", "fold", *scores, "recordings"])
        tables["people"] = _count_visits_by_person(units, fold_columns)
    else:
        columns = [*ids, "split", *scores, "recordings", *fold_columns]
        tables["people"] = _format_rows(evidence, units, columns)

    disagreement = pd.Series(evidence.task.compute_disagreement(units))
    max_count = min(_MAX_LABELS_TO_CHECK, math.ceil(_MAX_FRACTION_TO_CHECK * len(units)))
    largest_errors = units.loc[disagreement[disagreement > 0].nlargest(max_count).index]
    tables["labels_to_check"] = _format_rows(evidence, largest_errors, [*ids, *scores])
    if combination:
        rows = evidence.units.assign(**combination.scores.set_axis(evidence.units.index))
        tables["combined"] = _format_rows(evidence, rows, [*ids, "label", *combination.scores])
    return tables


def _count_visits_by_person(visits: pd.DataFrame, fold_columns: list[str]) -> pd.DataFrame:
    by_person = visits.groupby("participant", sort=False)
    table = by_person.first().assign(visits=by_person.size(), recordings=by_person["recordings"].sum())
    columns = ["participant", "split", "visits", "recordings", *fold_columns]
    return participants.select_with_group_column(table.reset_index(), columns)


def _format_rows(evidence: Evidence, rows: pd.DataFrame, columns: Sequence[str]) -> pd.DataFrame:
    """Returns the `columns` that `rows` has, with labels and groups in the format of the output files."""
    rows = rows.assign(label=evidence.task.format_labels(rows["label"]))
    return participants.select_with_group_column(rows, [name for name in columns if name in rows])


def _get_fold_columns(evidence: Evidence) -> list[str]:
    return ["fold"] if len(evidence.folds) > 1 else []


def build_cohort_table(evidence: Evidence) -> pd.DataFrame:
    """Returns each characteristic by class and, for a binary task, its standardised difference."""
    units, task = _collect_all_units(evidence), evidence.task
    class_masks = {name: mask for name, mask in task.get_class_masks(units["label"]).items() if mask.any()}
    masks = [mask.to_numpy() for mask in class_masks.values()]
    rows = [[evidence.unit.plural.capitalize(), "n", *(str(mask.sum()) for mask in masks), math.nan]]
    if evidence.unit.is_longitudinal:
        rows.append(["People", "n", *(str(units["participant"][mask].nunique()) for mask in masks), math.nan])
    titles = {} if task.has_classes else {"label": "The label"}
    titles |= {"recordings": f"Recordings per {evidence.unit.noun}", "seconds": "Seconds per recording"}
    for name, title in titles.items():
        if name in units:
            rows += _summarise_numbers(title, units[name].to_numpy(float), masks, _format_number)

    metadata = evidence.metadata.select(units["unit_id"])
    for name, categories in metadata.categories.items():
        display = metadata.displays.get(name, ColumnDisplay(name))
        if name in metadata.numbers and not column_names.is_site_or_device(name):
            format_value = dates.format_day if display.is_date else _format_number
            rows += _summarise_numbers(display.header, metadata.numbers[name].to_numpy(), masks, format_value)
        else:
            values = categories.map(display.format_value).to_numpy()
            for value in sorted(set(values), key=_get_natural_sort_key):
                rows.append(_summarise_category(display.header, value, values == value, masks))
    class_names = list(class_masks) if task.has_classes else ["all"]
    table = pd.DataFrame(rows, columns=["characteristic", "answer", *class_names, "standardised_difference"])
    return table if task.has_positive_class else table.iloc[:, :-1]


def _collect_all_units(evidence: Evidence) -> pd.DataFrame:
    """Returns the test units of every fold, and the validation and training units of the first fold."""
    first_fold, parts = evidence.folds[0], [evidence.units]
    if first_fold.dev:
        parts.append(evidence.aggregate_units(first_fold, first_fold.dev))
    if first_fold.train is not None:
        parts.append(aggregate_traits(first_fold.train))
    return pd.concat(parts, ignore_index=True).drop_duplicates("unit_id")


def _summarise_numbers(
    title: str, values: np.ndarray, masks: list[np.ndarray], format_value: Callable[[float], str]
) -> Iterator[list[Any]]:
    """Yields a row of each class's quartiles and, if `values` has NaN, a row that counts those."""

    def format_quartiles(sample: np.ndarray) -> str:
        low, median, high = map(format_value, np.quantile(sample, [0.25, 0.5, 0.75]))
        return f"{median} ({low} to {high})"

    samples = [values[mask & ~np.isnan(values)] for mask in masks]
    cells = [format_quartiles(sample) if len(sample) else "" for sample in samples]
    yield [title, "median (quartiles)", *cells, _compute_standardised_difference(samples)]
    if np.isnan(values).any():
        yield _summarise_category(title, "", np.isnan(values), masks)


def _summarise_category(title: str, value: str, is_match: np.ndarray, masks: list[np.ndarray]) -> list[Any]:
    samples = [is_match[mask] for mask in masks]
    cells = [f"{sample.sum()} ({sample.mean():.0%})" for sample in samples]
    return [title, value or MISSING_CATEGORY, *cells, _compute_standardised_difference(samples)]


def _compute_standardised_difference(samples: list[np.ndarray]) -> float:
    if len(samples) != 2 or not all(map(len, samples)):
        return math.nan
    first, second = samples
    deviation = math.sqrt((first.var() + second.var()) / 2)
    return round((first.mean() - second.mean()) / deviation, 2) if deviation > 1e-9 else math.nan


def _format_number(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _get_natural_sort_key(value: str) -> tuple[bool, list[Any]]:
    """Returns a key that sorts "site 9" before "site 10", and the empty string last."""
    parts = re.split(r"([0-9]+)", value.casefold())
    return not value, [int(part) if index % 2 else part for index, part in enumerate(parts)]


def build_checklist(
    evidence: Evidence, summary: Summary, methods: Methods, flow: ParticipantFlow | None
) -> pd.DataFrame:
    """Returns a row for each TRIPOD+AI item. Another tool's scores may come from either kind of study."""
    texts, rows = _describe_items(evidence, summary, methods, flow), []
    excluded_items = (
        _EVALUATION_ITEMS if evidence.has_training_people else _DEVELOPMENT_ITEMS if flow else set()
    )
    for item, topic in _CHECKLIST_TOPICS.items():
        text = "" if item in excluded_items else texts.get(item, "")
        status = "for the authors" if not text else "in part" if item in _PARTIAL_ITEMS else "filled in"
        rows.append((item, topic, "not applicable" if item in excluded_items else status, text))
    return pd.DataFrame(rows, columns=["item", "topic", "status", "answer"])


def _describe_items(
    evidence: Evidence, summary: Summary, methods: Methods, flow: ParticipantFlow | None
) -> dict[str, str]:
    """Returns text by item number."""
    test_set = f"The test has {summary.tested}."
    texts = {
        "7": methods.preparation,
        "8a": methods.outcome,
        "10": test_set,
        "11": (
            f"{methods.exclusions} A blank outcome or covariate was filled only from the same participant's "
            "rows. No other value was imputed, and a missing covariate formed its own category."
        ).strip(),
        "12a": methods.design,
        "12c": f"{methods.model} {methods.design}".strip(),
        "12e": methods.analysis,
        "13": methods.imbalance,
        "15": methods.output,
        "18f": methods.software,
        "20b": "See Table 1, which is in cohort.csv.",
        "23a": f"{summary.findings[0]} metrics.json has every score, with its interval.",
        "26": " ".join([*summary.notices, *summary.cautions]),
    }
    name, title = next(iter(summary.metric_titles.items()))
    if (interval := summary.intervals[name]).has_bounds:
        texts["10"] += f" The 95% interval of {title} is {interval.high - interval.low:.2g} wide."
    days = evidence.test_recordings.get("date")
    if days is not None and days.min() >= dates.MIN_DAY:  # smaller values are study days
        first_date, last_date = dates.format_day(days.min()), dates.format_day(days.max())
        texts["5b"] = f"The test recordings date from {first_date} to {last_date}."
    if evidence.metadata.match_on:
        texts["14"] = f"Performance is reported by {', '.join(evidence.metadata.match_on)}."
    if column := evidence.fold_column:
        texts |= {"12d": methods.design, "23b": f"The table of subgroups has the scores for each {column}."}
    if flow:
        texts["20a"] = (
            f"Of {flow.total.person_count} people, {flow.analysed.person_count} were analysed: "
            f"{flow.class_description}. See figures/flow.svg."
        )
        fits = [
            (f" of fold {number}" * (len(evidence.folds) > 1), fold.train)
            for number, fold in enumerate(evidence.folds, 1)
        ]
        training_sets = [
            f"The training set{name} has {evidence.task.describe_counts(rows, evidence.unit)}."
            for name, rows in fits
            if rows is not None
        ]
        texts["21"] = " ".join([*training_sets, test_set])
        texts["9b"] = "The model's only input was the audio."
        texts["27a"] = "A recording that is unreadable, silent or too short gets a status and no score."
    if evidence.has_training_people:
        texts["9a"] = "The encoder's features were all used, with no selection."
        texts["12b"] = methods.preparation
        texts["22"] = "The run's export directory holds the model and its card, and no participant's data."
    elif flow:
        texts |= {"12f": methods.output, "12g": methods.model, "24": "The model was not updated."}
    return texts
