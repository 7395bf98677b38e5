"""Selects the usable recordings of a corpus, and records a rejection reason for each of the others."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from asthma_tf import console
from asthma_tf.audio import Clip
from asthma_tf.audio.quality import QUALITY_TITLES, Quality
from asthma_tf.config.settings import Settings
from asthma_tf.data import participants
from asthma_tf.data.annotations import read_annotations
from asthma_tf.data.corpus import ColumnRole, Corpus, get_clips
from asthma_tf.data.metadata import Metadata
from asthma_tf.data.readers import manifest
from asthma_tf.errors import DataError
from asthma_tf.metrics.units import Unit
from asthma_tf.tasks import Task, create_task

AudioReader = Callable[[Sequence[Clip]], pd.DataFrame]


@dataclasses.dataclass(frozen=True)
class Cohort:
    """`all_recordings` has the columns of `Corpus.recordings` and `Annotations.rows`, and `rejection` (empty
    if usable). `screen_audio` adds the audio metadata, `twin` (the path of a duplicate's other copy) and
    `group_id` (shared by the participants who must be in the same partition).
    """

    corpus: Corpus
    all_recordings: pd.DataFrame
    task: Task
    unit: Unit
    modalities: tuple[str, ...]
    metadata: Metadata
    ids: pd.DataFrame  # by recording, the keys in each column that links participants into groups
    roles: tuple[ColumnRole, ...]
    label_description: str  # a sentence
    target_description: str  # the target in words
    notes: tuple[str, ...] = ()  # sentences about ids that were merged or linked, and cells that were filled

    @property
    def recordings(self) -> pd.DataFrame:
        return self.all_recordings[self.all_recordings["rejection"] == ""]

    @property
    def rejected(self) -> pd.DataFrame:
        return self.all_recordings[self.all_recordings["rejection"] != ""]

    @property
    def modality_description(self) -> str:
        """The modalities for use in a sentence, or "audio" where speech is only the manifest's default."""
        is_unnamed = self.corpus.is_user_table and "modality" not in self.corpus.headers
        return "audio" if is_unnamed and self.modalities == ("speech",) else ", ".join(self.modalities)

    @property
    def selected_recordings(self) -> pd.DataFrame:
        """The usable recordings of `modalities`."""
        return self.recordings[self.recordings["modality"].isin(self.modalities)]

    def get_unit_metadata(self) -> Metadata:
        """Returns the metadata by unit. It includes audio quality, which is thus checked for confounding."""
        quality = get_quality_table(self.selected_recordings).rename(columns=QUALITY_TITLES)
        values = self.metadata.values.join(quality.map(str))
        numbers = self.metadata.numbers.join(quality.select_dtypes("number"))
        metadata = dataclasses.replace(self.metadata, values=values, numbers=numbers)
        return metadata.aggregate_by_unit(self.selected_recordings["unit_id"])


def get_quality_table(usable_rows: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(usable_rows["quality"].tolist(), usable_rows.index, Quality._fields)


def label_corpus(corpus: Corpus, settings: Settings, classes: tuple[str, ...] = ()) -> Cohort:
    """Builds the cohort without reading audio, so that an error in a table or a flag is reported early.

    `classes` are those of a trained model. Without them, --task=classes infers the classes from the labels.
    """
    task, unit = create_task(settings.task, classes), Unit(settings.unit)
    annotations = read_annotations(corpus, settings.target, settings.metadata, settings.match_on, task, unit)
    task, rows = annotations.task, corpus.recordings.assign(**annotations.rows)
    # If the labels of a unit conflict, none of them is reliable.
    reasons = np.select([rows["label"].isna(), rows["has_label_conflict"]], ["no_label", "label_changes"], "")
    rows["rejection"] = rows["excluded"].where(rows["excluded"] != "", reasons)

    labels = rows.loc[rows["rejection"] == "", "label"]
    if labels.nunique() < 2:
        counts = [f"{mask.sum()} {name}" for name, mask in task.get_class_masks(labels).items()]
        message = f"{settings.target} has one class only: {console.format_list(counts)} recordings."
        message += describe_exclusions(rows) + describe_label_changes(rows, unit)
        if rows["label"].isna().any():
            message += " A blank label is not a negative."
        raise DataError(" ".join([message, *annotations.notes]))
    return Cohort(
        corpus,
        rows,
        task,
        unit,
        _resolve_modalities(rows, settings.modality),
        annotations.metadata,
        annotations.ids,
        annotations.roles,
        annotations.label_description,
        annotations.target_description,
        annotations.notes,
    )


def screen_audio(cohort: Cohort, read_audio: AudioReader) -> Cohort:
    """Rejects unusable and duplicate audio, and assigns each usable recording its `group_id`."""
    audio_metadata = read_audio(get_clips(cohort.recordings)).set_index(cohort.recordings.index)
    rows = cohort.all_recordings.join(audio_metadata.drop(columns="rejection"))
    rows.loc[audio_metadata.index, "rejection"] = audio_metadata["rejection"]

    readable_rows = rows[rows["rejection"] == ""]
    duplicate_paths = _find_duplicate_paths(readable_rows)
    rows["twin"] = duplicate_paths.reindex(rows.index, fill_value="")
    rows.loc[duplicate_paths.index, "rejection"] = "duplicate"

    rows["group_id"], link_notes = participants.link_recordings(readable_rows, cohort.ids)
    if "split" in rows:
        # Linked ids may be one person, so those that the user put in a later partition would leak.
        usable_rows = rows[rows["rejection"] == ""]
        order = usable_rows["split"].map({"train": 0, "dev": 1, "test": 2}).astype(float)
        is_later = order > order.groupby(usable_rows["group_id"]).transform("min")
        rows.loc[usable_rows.index[is_later], "rejection"] = "linked_across_splits"
    return dataclasses.replace(cohort, all_recordings=rows, notes=(*cohort.notes, *link_notes))


def require_readable_files(cohort: Cohort) -> None:
    """Raises DataError if no file exists, or the table selects an invalid part of most files."""
    rows = cohort.all_recordings
    missing_paths = rows.loc[rows["rejection"] == "missing", "path"]
    is_unread = (rows["excluded"] != "") | rows["rejection"].isin(["missing", "no_label", "label_changes"])
    if len(missing_paths) and is_unread.all():
        raise DataError(
            f"No file was found: all {len(missing_paths)} recordings are missing. The first is "
            f"{missing_paths.iloc[0]}. A path must be absolute, or relative to the manifest's directory."
        )
    invalid_rows = rows[rows["rejection"].isin(["bad_segment", "bad_channel", "different_channels"])]
    if len(invalid_rows) > len(cohort.recordings):
        raise DataError(
            f"{len(invalid_rows)} of the {len(rows)} recordings are unusable."
            f"{describe_top_exclusion(invalid_rows)}"
        )


def require_usable_fraction(cohort: Cohort, max_unusable: float) -> None:
    """Checks the rejected fraction of each modality and class, ignoring `excluded` and unlabelled rows."""
    require_readable_files(cohort)
    rows = cohort.all_recordings
    eligible_rows = rows[(rows["excluded"] == "") & rows["label"].notna()]
    for modality in cohort.modalities:
        rows = eligible_rows[eligible_rows["modality"] == modality]
        masks = cohort.task.get_class_masks(rows["label"])
        subsets = {modality: rows} | {f"{name} {modality}": rows[mask] for name, mask in masks.items()}
        for name, subset in subsets.items():
            rejected = subset[subset["rejection"] != ""]
            if len(rejected) > max_unusable * len(subset):
                advice = describe_label_changes(rejected, cohort.unit)
                raise DataError(
                    f"{len(rejected)} of the {len(subset)} {name} recordings are unusable."
                    f"{describe_exclusions(rejected)}{describe_top_exclusion(rejected)} The rest may not "
                    f"represent the corpus.{advice or ' Repair the files, or raise --max_unusable.'}"
                )


def describe_exclusions(rows: pd.DataFrame) -> str:
    """Returns a sentence to append that counts the rejection reasons, or "" if all `rows` are usable."""
    reason_counts = rows.loc[rows["rejection"] != "", "rejection"].value_counts()
    return f" Left out: {console.format_counts(reason_counts.to_dict())}." if len(reason_counts) else ""


def describe_label_changes(rows: pd.DataFrame, unit: Unit) -> str:
    """Returns a sentence to append if people were rejected because their label changes, else ""."""
    if unit.is_longitudinal or not (rows["rejection"] == "label_changes").any():
        return ""
    return " If the label belongs to a visit and not to the person, add --unit=visit."


def describe_top_exclusion(rejected: pd.DataFrame) -> str:
    """Returns a sentence to append with an example of the most frequent reason, or "" for no rows."""
    if rejected.empty:
        return ""
    reason = rejected["rejection"].value_counts().index[0]
    example = rejected[rejected["rejection"] == reason].iloc[0]
    suffix = f", which repeats {example['twin']}" if example["twin"] else ""
    if reason == "bad_segment" and example["seconds"] > 0:
        bound = np.fmax(example["start"], example["end"])
        suffix = f", which is {example['seconds']:.3g} s long and has no sound at {bound:g} s"
        suffix += ". Give times in seconds, or name the columns start_ms and end_ms"
    elif reason in ("different_channels", "bad_channel"):
        suffix = ". Add a column named channel, with each file's channel from 0, or with mean to average them"
    return f" The commonest cause is {reason}, as with {example['path']}{suffix}."


def shuffle_labels(cohort: Cohort, seed: int) -> Cohort:
    """Permutes the labels between units, so that the recordings of a unit keep a common label."""
    rows, labels = cohort.all_recordings, cohort.recordings.groupby("unit_id")["label"].first()
    shuffled = pd.Series(np.random.default_rng(seed).permutation(labels.to_numpy()), labels.index)
    rows = rows.assign(label=rows["unit_id"].map(shuffled).fillna(rows["label"]), label_value="")
    return dataclasses.replace(cohort, all_recordings=rows)


def _resolve_modalities(rows: pd.DataFrame, modality_flag: tuple[str, ...] | None) -> tuple[str, ...]:
    available = sorted(rows["modality"].unique())
    default = available if len(available) == 1 else ["speech"]
    modalities = tuple(dict.fromkeys(map(manifest.normalise_modality, modality_flag or default)))
    if missing := [name for name in modalities if name not in available]:
        raise DataError(f"The corpus has no {missing[0]}. Choose --modality from: {', '.join(available)}.")
    return modalities


def _find_duplicate_paths(rows: pd.DataFrame) -> pd.Series:
    """Returns the path of another copy, for each recording that must be rejected as a duplicate."""
    by_audio = rows.groupby("audio_id")
    has_label_conflict = by_audio["label"].transform("nunique") > 1
    # The same file under two modalities of one person is not a leak, and each modality needs a copy.
    first_participants = by_audio["participant"].transform("first")
    is_repeated = rows.duplicated(["audio_id", "modality"]) | (rows["participant"] != first_participants)
    is_first = ~rows.duplicated("audio_id")
    other_paths = by_audio["path"].transform("first").mask(is_first, by_audio["path"].transform("last"))
    return other_paths[has_label_conflict | is_repeated].astype(str)
