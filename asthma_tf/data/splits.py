"""Person-disjoint, metadata-stratified partitions and folds, and the checks that each has enough people.

They depend only on the corpus and the split flags, so that every modality and variant has the same split.
"""

import dataclasses
import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd
from iterstrat.ml_stratifiers import IterativeStratification
from numpy.random import RandomState
from sklearn.model_selection import StratifiedGroupKFold

from asthma_tf.config.settings import Settings
from asthma_tf.data import cohort as cohorts
from asthma_tf.data.cohort import Cohort
from asthma_tf.data.metadata import pool_rare_categories
from asthma_tf.errors import DataError
from asthma_tf.metrics.units import Unit
from asthma_tf.tables import table_io
from asthma_tf.tasks.base import Task, compute_label_strata

PARTITIONS = ("train", "dev", "test")
PAPER_MODALITIES = ("speech", "breath", "cough")
_PARTITION_FRACTIONS = (0.5, 0.25, 0.25)
_TRAIN_DEV_FRACTIONS = (0.75, 0.25)
_THINNED_PARTITIONS = {"none": (), "train": ("train",), "all": PARTITIONS}
_NEGATIVES_PER_POSITIVE = 2
_MAX_ATTEMPTS = 20
_MAX_STRATIFIED_COLUMNS = 40  # more could not all be balanced
_AUTO_FOLD_COUNT = 5
_MAX_FOLDS = 30
_MIN_SINGLE_SPLIT_TEST_PEOPLE = 50
_MIN_PEOPLE_PER_CLASS = {"train": 2, "dev": 1, "test": 1}


@dataclasses.dataclass(frozen=True)
class _Groups:
    """The groups of linked participants. An assignment is an array [groups] of partition names."""

    indices: pd.Series  # each recording's group, from 0
    labels: np.ndarray  # [groups]: the class within which each group is split
    features: np.ndarray  # bool [groups, categories] to balance
    user_assignment: np.ndarray | None  # from the manifest's split column


def split_cohort(cohort: Cohort, settings: Settings) -> list[pd.Series]:
    """Returns each usable recording's partition, or "unused", for each fold or for the single split."""
    recordings, fold_count = cohort.recordings, get_fold_count(cohort, settings)
    if fold_count and "split" in recordings:
        raise DataError("--folds conflicts with the manifest's split column. Remove the flag or the column.")
    if settings.complete_only and not set(PAPER_MODALITIES) <= set(recordings["modality"]):
        raise DataError("--complete_only needs speech, breath and cough. Use --nocomplete_only instead.")
    is_complete = find_complete_submissions(recordings)
    groups = _build_groups(cohort, is_complete)
    is_testable = is_complete | (not settings.complete_only)
    test_folds = None
    if isinstance(settings.folds, str):
        values = get_fold_values(cohort, settings.folds).groupby(groups.indices).first()
        test_folds = pd.factorize(values, sort=True)[0]
    modalities = _find_splittable_modalities(recordings, fold_count, cohort.task)

    # In a small corpus, a split can leave a partition without a class of some modality, so retry.
    attempts = []
    for attempt in range(_MAX_ATTEMPTS):
        rng = RandomState([settings.split_seed, attempt])
        assignments = _assign_partitions(groups, fold_count, test_folds, rng)
        thinned = [_thin_negatives(groups, assignment, settings.thin, rng) for assignment in assignments]
        folds = [_expand_to_recordings(groups, assignment, is_testable) for assignment in thinned]
        if groups.user_assignment is not None:
            return folds
        invalid_modality_count = sum(
            any(_describe_invalid_fold(cohort, fold, [name]) for fold in folds) for name in modalities
        )
        # Dev is merged into train only after that count, so that both heads test the same people.
        if not settings.recipe.stops_early:
            for index, assignment in enumerate(assignments):
                merged = np.where(assignment == "test", thinned[index], "train")
                if settings.thin != "none":
                    merged = _thin_negatives(groups, merged, "train", rng)
                folds[index] = _expand_to_recordings(groups, merged, is_testable)
        if not invalid_modality_count:
            return folds
        attempts.append((invalid_modality_count, folds))
    return min(attempts, key=lambda attempt: attempt[0])[1]


def get_fold_count(cohort: Cohort, settings: Settings) -> int:
    """Resolves --folds to a number. `auto` considers all the modalities, since they have the same split."""
    if isinstance(settings.folds, str):
        return get_fold_values(cohort, settings.folds).nunique()
    if settings.folds is not None:
        return settings.folds
    if cohort.corpus.kind == "demo" or "split" in cohort.recordings:
        return 0
    # Every modality that allows a single split must have a group of each class in each test fold.
    rows = cohort.recordings.assign(participant=cohort.recordings["group_id"])
    modalities = _find_splittable_modalities(rows, 0, cohort.task)
    min_count = min((_find_rarest_class(rows, [name], cohort.task)[1] for name in modalities), default=0)
    if settings.complete_only and (is_complete := find_complete_submissions(cohort.recordings)).any():
        complete_count = min(cohort.task.count_by_class(rows[is_complete]).values())
        min_count = min(min_count, max(complete_count, _AUTO_FOLD_COUNT))
    test_count = min_count * _PARTITION_FRACTIONS[-1]
    return 0 if test_count >= _MIN_SINGLE_SPLIT_TEST_PEOPLE else min(_AUTO_FOLD_COUNT, min_count)


def get_fold_values(cohort: Cohort, flag: str) -> pd.Series:
    """Returns each usable recording's value in the column `flag`. Raises DataError unless they form folds."""
    name, values, prefix = table_io.normalise_header(flag), cohort.metadata.values, f"--folds={flag}"
    if name not in values:
        for role in cohort.roles:
            if role.column == name:
                raise DataError(f"{prefix}: that column is not a grouping variable. {role.reason}")
        available = ", ".join(values.columns) or "none"
        raise DataError(f"{prefix} is neither a number nor a column. Valid columns: {available}.")
    rows = cohort.recordings.assign(value=values[name])
    if len(ids := rows.loc[rows["value"] == "", "participant"]):
        raise DataError(f"{prefix}: participant {ids.iloc[0]!r} has no {name}. Set one, such as 'other'.")
    if len(group_ids := rows.loc[rows.groupby("group_id")["value"].transform("nunique") > 1, "group_id"]):
        group = rows[rows["group_id"] == group_ids.iloc[0]]
        raise DataError(
            f"{prefix}: participant {group['participant'].iloc[0]!r}, with any linked ids, has recordings "
            f"under {' and '.join(group['value'].unique())}, so would be in both training and test. "
            f"Keep each person's recordings from one {name}."
        )
    if not 2 <= (value_count := rows["value"].nunique()) <= _MAX_FOLDS:
        raise DataError(f"{prefix} needs 2 to {_MAX_FOLDS} values, and {name} has {value_count}.")
    for value, fold_rows in rows.groupby("value"):
        test_rows = fold_rows[fold_rows["modality"].isin(cohort.modalities)]
        if not min(cohort.task.count_by_class(test_rows).values()):
            raise DataError(
                f"{prefix}: {value!r} has {cohort.task.describe_counts(test_rows, cohort.unit)}, and a score "
                f"needs every class. Merge it with another {name}, or use --folds=5."
            )
    return rows["value"].rename(name)


def assign_round_robin_folds(rows: pd.DataFrame, fold_count: int, seed: int) -> np.ndarray:
    """Returns [rows] fold indices, assigning the shuffled groups of each class to the folds in rotation.

    It balances less well than `assign_folds`, whose running time is O(people * fold_count).
    """
    group_indices = pd.factorize(rows["group_id"], sort=True)[0]
    strata = pd.Series(compute_label_strata(rows["label"].to_numpy())).groupby(group_indices).max()
    shuffled = strata.sample(frac=1, random_state=seed)
    return shuffled.groupby(shuffled).cumcount().sort_index().to_numpy()[group_indices] % fold_count


def assign_folds(rows: pd.DataFrame, fold_count: int, seed: int, unit: Unit = Unit.PERSON) -> np.ndarray:
    """Returns [rows] fold indices, from 0, for cross-validation.

    Linked ids are in one fold, and the folds are stratified by class, however many rows a person has.
    If the largest class has fewer people than `fold_count`, the last folds are empty.
    """
    strata = compute_label_strata(rows["label"].to_numpy())
    # A person with several labels counts under the rarest, so that every fold gets some of that class.
    rarest_first = np.argsort(np.bincount(strata)[strata], kind="stable")
    person_rows = np.sort(rarest_first[~rows["participant"].iloc[rarest_first].duplicated().to_numpy()])
    group_indices, group_ids = pd.factorize(rows["group_id"].iloc[person_rows], sort=True)
    labels = strata[person_rows]
    if np.bincount(labels).max() < fold_count and (unit.is_longitudinal or rows["label"].dtype.kind == "f"):
        labels = np.zeros_like(labels)  # people have no single class, so prefer more folds to balance
    fold_count = min(fold_count, int(np.bincount(labels).max()), len(group_ids))
    group_folds = np.zeros(len(group_ids), int)
    if fold_count > 1:
        # The splitter breaks ties between groups by their numbers, so permuting the numbers shuffles them.
        groups = np.random.default_rng(seed).permutation(len(group_ids))[group_indices]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The least populated class")
            for fold, (_, test) in enumerate(StratifiedGroupKFold(fold_count).split(labels, labels, groups)):
                group_folds[group_indices[test]] = fold
    return group_folds[group_ids.get_indexer(rows["group_id"])]


def get_final_split(recordings: pd.DataFrame, settings: Settings) -> pd.Series:
    """Assigns all rows to train, except the negatives beyond the ratio that --thin keeps in the folds."""
    split = pd.Series("train", recordings.index)
    if settings.thin == "none":
        return split
    groups = recordings.drop_duplicates("group_id")
    negatives = groups.loc[groups["label"] == 0, "group_id"].sample(frac=1, random_state=settings.split_seed)
    excess_negatives = negatives[_NEGATIVES_PER_POSITIVE * int(groups["label"].sum()) :]
    return split.mask(recordings["group_id"].isin(excess_negatives), "unused")


def find_complete_submissions(recordings: pd.DataFrame) -> pd.Series:
    """Returns a mask of the recordings whose submission has all of speech, breath and cough."""
    modalities = recordings["modality"].where(recordings["modality"].isin(PAPER_MODALITIES))
    return modalities.groupby([recordings["participant"], recordings["submission"]]).transform("nunique") == 3


def require_min_class_size(cohort: Cohort, fold_count: int, target: str) -> None:
    cohorts.require_readable_files(cohort)
    recordings, task, min_count = cohort.recordings, cohort.task, _get_min_class_size(fold_count)
    class_name, person_count = _find_rarest_class(recordings, cohort.modalities, task)
    if person_count < min_count:
        rejected = cohort.rejected[cohort.rejected["modality"].isin(cohort.modalities)]
        rejected = rejected[task.get_class_masks(rejected["label"])[class_name] | rejected["label"].isna()]
        advice = " To exclude a class, name the others: --target=COLUMN=A,B,C." if task.classes else ""
        raise DataError(
            f"Too few people to split: only {person_count} {class_name} for {target} have usable "
            f"{' or '.join(cohort.modalities)}, and {min_count} are needed (one for each test set, and three "
            f"to train and validate on).{cohorts.describe_exclusions(rejected)}"
            f"{cohorts.describe_top_exclusion(rejected)}"
            f"{cohorts.describe_label_changes(rejected, cohort.unit)}{advice}"
        )
    rows = recordings.assign(participant=recordings["group_id"])
    class_name, group_count = _find_rarest_class(rows, cohort.modalities, task)
    if group_count < min_count and "split" not in recordings:
        raise DataError(
            f"Too few independent people to split: the {class_name} ids are linked into {group_count} "
            f"group(s), and {min_count} are needed. {' '.join(cohort.notes)}"
        )


def require_every_class(cohort: Cohort, folds: Sequence[pd.Series], needs_dev: bool) -> None:
    has_user_split = "split" in cohort.all_recordings
    advice = "Change the split column" if has_user_split else "Try fewer --folds or --thin=none"
    for fold in folds:
        if message := _describe_invalid_fold(
            cohort, fold, cohort.modalities, needs_dev or (fold == "dev").any()
        ):
            raise DataError(f"{message} {advice}, or add people.")


def _build_groups(cohort: Cohort, is_complete: pd.Series) -> _Groups:
    recordings, metadata = cohort.recordings, cohort.metadata
    user_assignment = None
    if "split" in recordings:
        # The user may have marked only some of a person's rows as unused, so those form a separate group.
        # Stored runs were thinned in the sort order of this text.
        indices, _ = pd.factorize(recordings["group_id"].astype(str) + recordings["split"], sort=True)
        user_assignment = recordings["split"].groupby(indices).first().to_numpy(dtype=object)
    else:
        indices, _ = pd.factorize(recordings["group_id"], sort=True)
    strata = pd.Series(compute_label_strata(recordings["label"].to_numpy(cohort.task.label_dtype)))
    labels = strata.groupby(indices).max().to_numpy()
    features = [pd.get_dummies(recordings["modality"]).assign(_complete=is_complete).groupby(indices).any()]
    names = metadata.columns
    if len(names) > _MAX_STRATIFIED_COLUMNS:
        names = tuple(dict.fromkeys([*metadata.match_on, *names]))[:_MAX_STRATIFIED_COLUMNS]
    categories = metadata.categories.loc[recordings.index, list(names)].groupby(indices).first()
    features += [pd.get_dummies(pool_rare_categories(categories[name])) for name in names]
    if cohort.unit.is_longitudinal or not cohort.task.has_classes:
        # A person then has no single class, so the labels are balanced like any other feature.
        features.append(pd.get_dummies(strata).groupby(indices).any())
        labels = np.zeros_like(labels)
    return _Groups(pd.Series(indices, recordings.index), labels, np.hstack(features), user_assignment)


def _assign_partitions(
    groups: _Groups, fold_count: int, test_folds: np.ndarray | None, rng: RandomState
) -> list[np.ndarray]:
    """Returns an assignment for each fold. `test_folds` [groups] can fix the fold that tests each group."""
    if groups.user_assignment is not None:
        return [groups.user_assignment]
    names, features, labels = np.array(PARTITIONS, object), groups.features, groups.labels
    if not fold_count:
        return [names[_split_by_class(features, labels, _PARTITION_FRACTIONS, rng)]]
    if test_folds is None:
        test_folds = _split_by_class(features, labels, [1 / fold_count] * fold_count, rng)
    assignments = [np.full(len(labels), "test", object) for _ in range(fold_count)]
    for fold, assignment in enumerate(assignments):
        mask = test_folds != fold
        assignment[mask] = names[_split_by_class(features[mask], labels[mask], _TRAIN_DEV_FRACTIONS, rng)]
    return assignments


def _thin_negatives(groups: _Groups, assignment: np.ndarray, thin: str, rng: RandomState) -> np.ndarray:
    """Keeps _NEGATIVES_PER_POSITIVE negative groups per positive, in the partitions that `thin` selects."""
    thinned = assignment.copy()
    for partition in _THINNED_PARTITIONS[thin]:
        negatives = np.flatnonzero((assignment == partition) & (groups.labels == 0))
        keep_count = _NEGATIVES_PER_POSITIVE * np.sum((assignment == partition) & (groups.labels == 1))
        if 0 < keep_count < len(negatives):
            fraction = keep_count / len(negatives)
            is_dropped = _split_stratified(groups.features[negatives], [fraction, 1 - fraction], rng) == 1
            thinned[negatives[is_dropped]] = "unused"
    return thinned


def _expand_to_recordings(groups: _Groups, assignment: np.ndarray, is_testable: pd.Series) -> pd.Series:
    partitions = pd.Series(assignment[groups.indices], groups.indices.index, dtype=str)
    return partitions.where((partitions == "train") | is_testable, "unused")


def _split_by_class(
    features: np.ndarray, labels: np.ndarray, fractions: Sequence[float], rng: RandomState
) -> np.ndarray:
    subsets = np.zeros(len(labels), int)
    for label in np.unique(labels):
        subsets[labels == label] = _split_stratified(features[labels == label], fractions, rng)
    return subsets


def _split_stratified(features: np.ndarray, fractions: Sequence[float], rng: RandomState) -> np.ndarray:
    """Returns [groups] indices into `fractions`. `features` is bool [groups, categories]."""
    order = rng.permutation(len(features))
    features = features[order]
    subsets = IterativeStratification(features, np.array(fractions), rng)

    # iterstrat's subset sizes are inexact. Correct them by moving the groups that best improve the balance.
    target_sizes = np.multiply(fractions, len(subsets))
    feature_counts = np.array([features[subsets == subset].sum(axis=0) for subset in range(len(fractions))])
    feature_excess = feature_counts - np.outer(fractions, features.sum(axis=0))
    while np.ptp(size_excess := np.bincount(subsets, minlength=len(fractions)) - target_sizes) > 1.001:
        source, destination = size_excess.argmax(), size_excess.argmin()
        members = np.flatnonzero(subsets == source)
        gains = features[members] @ (feature_excess[source] - feature_excess[destination] - 1)
        best_member = members[np.argmax(gains)]
        subsets[best_member] = destination
        feature_excess[source] -= features[best_member]
        feature_excess[destination] += features[best_member]
    return subsets[np.argsort(order)]


def _find_rarest_class(rows: pd.DataFrame, modalities: Sequence[str], task: Task) -> tuple[str, int]:
    """Returns the name of the class with the fewest participants in `modalities`, and their count."""
    counts = task.count_by_class(rows[rows["modality"].isin(modalities)])
    return min(counts.items(), key=lambda item: item[1])


def _find_splittable_modalities(rows: pd.DataFrame, fold_count: int, task: Task) -> list[str]:
    names, min_count = rows["modality"].unique(), _get_min_class_size(fold_count)
    return [name for name in names if _find_rarest_class(rows, [name], task)[1] >= min_count]


def _describe_invalid_fold(
    cohort: Cohort, fold: pd.Series, modalities: Sequence[str], needs_dev: bool = True
) -> str:
    """Returns a sentence on the class or modality that a partition of `fold` lacks, or "" if none does."""
    rows = cohort.all_recordings.loc[fold.index, ["participant", "modality", "label"]]
    for partition, min_count in _MIN_PEOPLE_PER_CLASS.items():
        class_name, person_count = _find_rarest_class(rows[fold == partition], modalities, cohort.task)
        if person_count < min_count and (needs_dev or partition != "dev"):
            return (
                f"The {partition} partition has {person_count} {class_name} people with "
                f"{' or '.join(modalities)}, and needs {min_count}."
            )
    if missing_modalities := set(modalities) - set(rows.loc[fold == "train", "modality"]):
        return f"The train partition has no {min(missing_modalities)}."
    return ""


def _get_min_class_size(fold_count: int) -> int:
    """Returns the minimum number of people per class: one per test fold, and three for train and dev."""
    return 6 if fold_count == 2 else max(fold_count, 4)
