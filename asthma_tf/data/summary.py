"""Summarises a cohort: recordings.csv, rejected.csv, columns.csv, partitions.md and the participant flow."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from asthma_tf import console, storage
from asthma_tf.data import cohort as cohorts
from asthma_tf.data import participants, splits
from asthma_tf.data.cohort import Cohort
from asthma_tf.data.columns import CHECKED, LEFT_OUT
from asthma_tf.data.corpus import ColumnRole, get_clip_columns
from asthma_tf.data.examples import SUBMISSION_KEY

SYNTHETIC_NOTICE = "The data are synthetic, and a model trained on them is of no medical use."
_MAX_LISTED_COLUMNS = 30
_REASON_TITLES = {
    "no_label": "no label",
    "label_changes": "labels that disagree",
    "duplicate": "a copy of another recording",
    "linked_across_splits": "linked to someone in another partition",
    "seen_in_training": "seen in training",
    "missing": "a missing file",
    "unreadable": "an unreadable file",
    "empty": "an empty file",
    "silent": "silence",
    "too_short": "too short a recording",
    "too_long": "too long a recording",
    "returning_user": "a returning user",
    "unused": "thinned out, incomplete or marked as unused",
}


@dataclasses.dataclass(frozen=True)
class FlowStep:
    title: str
    # For an exclusion: the people with no recording left, for whom it is the most frequent reason.
    person_count: int
    recording_count: int

    @property
    def count_text(self) -> str:
        return f"{self._people_text} with {self._recordings_text}"

    @property
    def exclusion_text(self) -> str:
        """The counts of an exclusion, whose recordings may also belong to people who remain."""
        if not (self.person_count and self.recording_count):
            return self._people_text if self.person_count else self._recordings_text
        return f"{self._recordings_text} and so {self._people_text}"

    @property
    def _people_text(self) -> str:
        return "1 person" if self.person_count == 1 else f"{self.person_count} people"

    @property
    def _recordings_text(self) -> str:
        return "1 recording" if self.recording_count == 1 else f"{self.recording_count} recordings"


@dataclasses.dataclass(frozen=True)
class ParticipantFlow:
    """The counts from all participants, through each exclusion, to the partitions."""

    total: FlowStep
    exclusions: list[FlowStep]
    analysed: FlowStep
    class_description: str  # the class counts of `analysed`, in words
    partitions: list[FlowStep]  # by partition


def write_screening_tables(cohort: Cohort, output_directory: Path) -> None:
    """Writes rejected.csv and columns.csv, which do not depend on the split."""
    write_columns(cohort.roles, output_directory)
    rejected = cohort.rejected.rename(columns={"rejection": "reason"})
    columns = ["path", "reason", "twin", *get_clip_columns(cohort.all_recordings)]
    storage.write_csv(output_directory / "rejected.csv", rejected[columns])


def write_columns(roles: Sequence[ColumnRole], output_directory: Path) -> None:
    storage.write_csv(output_directory / "columns.csv", pd.DataFrame(roles))


def build_recordings_table(cohort: Cohort, folds: Sequence[pd.Series]) -> pd.DataFrame:
    """Builds recordings.csv. With several `folds`, `split` is that of fold 1, and `fold` is the test fold."""
    recordings = cohort.recordings
    table = recordings.assign(split=folds[0], label=cohort.task.format_labels(recordings["label"]))
    columns = ["path", *SUBMISSION_KEY, "modality", "label", "split", "seconds"]
    if len(folds) > 1:
        table["fold"] = ""
        for fold_number, fold in enumerate(folds, 1):
            table.loc[fold == "test", "fold"] = str(fold_number)
        columns.append("fold")
    table = participants.select_with_group_column(table, [*columns, *get_clip_columns(cohort.all_recordings)])
    table = table.join(cohorts.get_quality_table(recordings))
    categories = cohort.metadata.categories.loc[table.index]
    return pd.concat([table, categories.rename(columns={name: f"{name}_answer" for name in table})], axis=1)


def write_partitions(cohort: Cohort, folds: Sequence[pd.Series], output_directory: Path) -> None:
    storage.write_csv(output_directory / "recordings.csv", build_recordings_table(cohort, folds))
    paragraphs = ["# Partitions"]
    if cohort.corpus.kind == "demo":
        paragraphs.append(SYNTHETIC_NOTICE)
    paragraphs += map(console.escape_markdown, describe_cohort(cohort))
    modalities = sorted(cohort.recordings["modality"].unique())
    for fold_number, fold in enumerate(folds, 1):
        if len(folds) > 1:
            paragraphs.append(f"## Fold {fold_number}")
        paragraphs.append(format_partition_table(cohort, fold, modalities))
    storage.write_text(output_directory / "partitions.md", "\n\n".join(paragraphs) + "\n")


def describe_cohort(cohort: Cohort, has_output_files: bool = True) -> list[str]:
    """Returns summary lines, which refer to rejected.csv and columns.csv if `has_output_files`."""
    usable, rejected = cohort.recordings, cohort.rejected
    lines = [
        f"Found {len(cohort.all_recordings)} recordings ({cohort.corpus.kind}): "
        f"{len(usable)} usable recordings from {usable['participant'].nunique()} people."
    ]
    exclusions = cohorts.describe_exclusions(rejected)
    if not has_output_files:
        lines[0] += exclusions + cohorts.describe_top_exclusion(rejected)
        return [*lines, cohort.label_description, *cohort.notes]
    if cohort.corpus.absent_person_count:
        lines.append(f"Absent: {cohort.corpus.absent_person_count} listed people have no audio on disk.")
    if len(rejected):
        lines.append(f"{len(rejected)} are listed in rejected.csv.{exclusions}")
    if unit_count := rejected.loc[rejected["rejection"] == "label_changes", "unit_id"].nunique():
        advice = cohorts.describe_label_changes(rejected, cohort.unit)
        lines.append(f"Left out {unit_count} {cohort.unit.plural} whose rows have different labels.{advice}")
    if person_count := rejected.loc[rejected["rejection"] == "returning_user", "participant"].nunique():
        lines.append(f"Left out {person_count} people who are returning users.")
    lines += [cohort.label_description, f"Metadata: {_format_columns(cohort.metadata.columns) or 'none'}."]
    for role_name, title in [(CHECKED, "Only checked for confounding"), (LEFT_OUT, "Columns left out")]:
        if names := [role.column for role in cohort.roles if role.role == role_name]:
            lines.append(f"{title}: {_format_columns(names)}. columns.csv says why.")
    return [*lines, *cohort.notes]


def format_partition_table(cohort: Cohort, fold: pd.Series, modalities: Sequence[str]) -> str:
    """Formats a table like the paper's Table 1, with the numbers of people added."""
    recordings = cohort.recordings
    masks = {name: recordings["modality"] == name for name in modalities}
    if set(splits.PAPER_MODALITIES) <= set(modalities):
        masks = {"all three": splits.find_complete_submissions(recordings) & masks["speech"], **masks}
    rows = []
    for partition in (*splits.PARTITIONS, "unused"):
        for name, mask in masks.items():
            subset = recordings.loc[mask & (fold == partition), ["participant", "label"]]
            if len(subset):
                rows.append({"Partition": partition, "Modality": name} | cohort.task.count_partition(subset))
    return console.format_table(list(rows[0]), [list(row.values()) for row in rows])


def build_participant_flow(cohort: Cohort, folds: list[pd.Series]) -> ParticipantFlow:
    """Counts the cohort's `modalities` only. `folds` has each usable recording's partition in each fold."""
    rows = cohort.all_recordings[cohort.all_recordings["modality"].isin(cohort.modalities)]
    partitions = pd.concat(folds, axis=1).reindex(rows.index)
    reasons = rows["rejection"].mask((partitions == "unused").all(axis=1), "unused")
    analysed_rows = rows[reasons == ""]
    is_excluded_person = ~rows["participant"].isin(analysed_rows["participant"])
    by_person = reasons[is_excluded_person].groupby(rows["participant"])
    person_counts = by_person.agg(lambda person_reasons: person_reasons.mode()[0]).value_counts()

    exclusions = [
        FlowStep(_REASON_TITLES.get(reason, reason.replace("_", " ")), person_counts.get(reason, 0), count)
        for reason, count in reasons[reasons != ""].value_counts().items()
    ]
    if absent_count := cohort.corpus.absent_person_count:
        exclusions.insert(0, FlowStep("no recording", absent_count, 0))
    titles = {"train": "Trained on", "dev": "Validated on", "test": "Tested"}
    if len(folds) > 1:
        titles = {"test": f"Tested, each in one of {len(folds)} folds"}
    steps = [_build_step(title, rows[(partitions == name).any(axis=1)]) for name, title in titles.items()]
    return ParticipantFlow(
        total=FlowStep("Found", rows["participant"].nunique() + absent_count, len(rows)),
        exclusions=exclusions,
        analysed=_build_step("Analysed", analysed_rows),
        class_description=cohort.task.describe_counts(analysed_rows, cohort.unit),
        partitions=[step for step in steps if step.person_count],
    )


def _build_step(title: str, rows: pd.DataFrame) -> FlowStep:
    return FlowStep(title, rows["participant"].nunique(), len(rows))


def _format_columns(names: Sequence[str]) -> str:
    extra_count = len(names) - _MAX_LISTED_COLUMNS
    return ", ".join(names[:_MAX_LISTED_COLUMNS]) + (f" and {extra_count} more" if extra_count > 0 else "")
