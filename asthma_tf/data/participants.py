"""Participant identity: canonical ids, ids shared by several people, and groups of linked ids."""

import functools
import os
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse, special

from asthma_tf.audio import fingerprint
from asthma_tf.data.metadata import MAX_CATEGORIES, MetadataColumn, infer_age_units_per_year
from asthma_tf.errors import DataError
from asthma_tf.tables import column_names, dates, table_io, value_parsing
from asthma_tf.tables.table_io import Table
from asthma_tf.tables.value_parsing import normalise_unicode

GROUP_COLUMN = "group"
_EXCEL_QUOTED_TEXT = re.compile(r"'(.+)|=\"(.+)\"")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?!\.000$)([,. ]\d{3})+")  # but 7.000 is 7
_SCIENTIFIC = re.compile(r"[1-9](?:[.,](?P<decimals>\d+))?e(?P<plus>\+?)(?P<exponent>\d\d?)")
_DECIMAL = re.compile(r"(?P<integer>[-+]?\d+)[.,](?P<decimals>\d+)")
_SEPARATORS = re.compile(r"(?<=[^\W_])[\s_\-\u2010-\u2015]+(?=[^\W_])")
_LETTER_DIGIT_SPACE = re.compile(r"(?<=[^\W\d]) (?=\d)|(?<=\d) (?=[^\W\d])")
_LEADING_ZEROS = re.compile(r"(?<!\d)0+(?=\d)")
# Excel displays and saves numbers of twelve or more digits in scientific notation.
_MIN_ROUNDED_EXPONENT = 11
# The allowed range of one person's ages: in addition to the time between their dates, and without dates.
_AGE_TOLERANCE_YEARS, _MAX_STUDY_YEARS = 2, 10
# A few conflicts are typing errors. From this count and this fraction of the ids, they are systematic.
_MIN_CONFLICT_COUNT, _MIN_CONFLICT_FRACTION = 3, 0.1
_ID_COLUMN_NAME = re.compile(
    r"(\w+_)?(patient|participant|subject|subj|person|speaker|user|household|family|record)"
    r"_?(id|identifier|no|nr|num|number|code|name)?|id|pid|uid|mrn|full_name|e_?mail"
)
# An id, as opposed to a measurement or a word: three digits with letters, or six with any separators.
_CODE_VALUE = r"(?=(\D*\d){3})(?=.*[a-z])[\w -]+|(\d[ -]?){6,}(\.0)?"
# Under these names, a shorter number is a code too.
_SHORT_CODE_PATTERNS = {r".*(id|nr)": r"\d+", r"(.*_)?(no|num|number|code|key)": r"\d{4,}"}
_MAX_MEDIAN_SET_SIZE = 4
_MIN_DISTINCT_IDS = 5
# A value that a larger fraction of the people have is a placeholder or a category, not an id.
_MAX_ID_FRACTION, _MAX_IMPLICIT_ID_FRACTION = 0.25, 0.1
# The label's variance within the sets of an implicit id, relative to its variance among all people.
_MAX_IMPLICIT_ID_VARIANCE_RATIO, _MAX_IMPLICIT_ID_P_VALUE = 0.25, 1e-4
_MIN_VARIANCE_RATIO = 0.15  # for the p-value, since with classes a few sets can have no variance by chance


def normalise_id(raw_id: str) -> str:
    """Returns a key that is equal for one person's ids: `0007`, `7` and `7.0`, or `P-007` and `p7`.

    No id is converted to a float, so long numbers stay distinct.
    """
    text = normalise_unicode(raw_id).casefold()
    if match := _EXCEL_QUOTED_TEXT.fullmatch(text):
        text = match[1] or match[2]
    if _THOUSANDS.fullmatch(text):
        text = re.sub(r"\D", "", text)
    elif _SCIENTIFIC.fullmatch(text):
        text = format(Decimal(text.replace(",", ".")), "f")
    if match := _DECIMAL.fullmatch(text):
        integer = _LEADING_ZEROS.sub("", match["integer"])
        # 4.1, 4.01 and 4.10 may be three members of family 4.
        return f"{integer}.{match['decimals']}" if match["decimals"].strip("0") else integer
    text = _LETTER_DIGIT_SPACE.sub("", _SEPARATORS.sub(" ", text))
    return _LEADING_ZEROS.sub("", text)


def normalise_ids(ids: pd.Series) -> pd.Series:
    return value_parsing.map_unique(ids, normalise_id).astype(str)


def canonicalise_ids(ids: pd.Series) -> pd.Series:
    """Replaces each id with the first id that has the same normalised key."""
    return ids.groupby(normalise_ids(ids)).transform("first")


def read_participants(table: pd.DataFrame, source: Path) -> pd.Series:
    """Validates the `participant` column, and returns it with one canonical id for each person."""
    ids = table["participant"]
    is_empty = normalise_ids(ids) == ""
    table_io.raise_on_invalid_row(is_empty, table, source, "participant", "is empty")
    is_rounded = value_parsing.map_unique(ids, is_rounded_id)
    message = "is a long number that has lost its last digits, so it may not be unique. Store ids as text"
    table_io.raise_on_invalid_row(is_rounded, table, source, "participant", message)
    return canonicalise_ids(ids)


def is_rounded_id(raw_id: str) -> bool:
    """Detects an id such as `1.23457E+15`, to which a spreadsheet rounds many different long ids."""
    match = _SCIENTIFIC.fullmatch(raw_id.casefold())
    if not match or not (match["decimals"] or match["plus"]):
        return False
    exponent = int(match["exponent"])
    return exponent >= _MIN_ROUNDED_EXPONENT and len(match["decimals"] or "") < exponent


def describe_merged_ids(ids: pd.Series) -> tuple[str, ...]:
    """Returns a note with an example, if any id has several variants."""
    canonical_ids = canonicalise_ids(ids)
    merged_rows = ids.index[ids != canonical_ids]
    if merged_rows.empty:
        return ()
    canonical_id, variant = canonical_ids[merged_rows[0]], ids[merged_rows[0]]
    # If the two look identical, escape sequences show the difference.
    quote = ascii if normalise_unicode(canonical_id) == normalise_unicode(variant) else repr
    return (
        f"Ids spelt in several ways were merged for {canonical_ids[merged_rows].nunique()} people, such as "
        f"{quote(canonical_id)} and {quote(variant)}. If those are different people, give them clearly "
        "different ids.",
    )


def check_id_conflicts(
    table: Table, rows: pd.DataFrame, columns: Mapping[str, MetadataColumn], is_longitudinal: bool
) -> list[str]:
    """Raises DataError if an id would merge different people or copy a label between them. Returns notes.

    `rows` has `participant`, `unit_id`, `day`, `label` and `is_filled` for each row of `table`.
    """
    ids, site_column = rows["participant"], None
    traits = pd.DataFrame(index=ids.index)
    for name in column_names.get_matching_columns(list(columns)):
        column, trait = columns[name], column_names.infer_trait(name)
        if trait in ("sex", "site") and trait not in traits:
            traits[trait] = pd.Series(column.valid_values, ids.index).mask(column.valid_values == "")
            site_column = name if trait == "site" else site_column
        elif trait == "age" and column.numbers is not None:
            traits[trait] = column.numbers / infer_age_units_per_year(column.numbers)
    if site_column is None and not is_longitudinal and (site_column := _find_block_column(table, ids)):
        traits["site"] = table.cells[site_column].mask(table.cells[site_column] == "")
    all_traits = traits.reindex(columns=["sex", "site", "age"]).assign(day=rows["day"])
    by_id, sites = all_traits.groupby(ids), all_traits["site"]

    elapsed_years = (by_id["day"].max() - by_id["day"].min()) / 365
    max_age_range = (elapsed_years + _AGE_TOLERANCE_YEARS).where(by_id["day"].count() > 1, _MAX_STUDY_YEARS)
    has_sex_conflict = by_id["sex"].nunique() > 1
    has_conflict = has_sex_conflict | (by_id["age"].max() - by_id["age"].min() > max_age_range)
    is_multi_site = by_id["site"].nunique() > 1
    has_filled_label = rows["is_filled"].groupby(ids).any() & (not is_longitudinal)
    has_equal_ages = by_id["age"].max() - by_id["age"].min() <= elapsed_years.fillna(0) + _AGE_TOLERANCE_YEARS
    is_confirmed = (by_id["age"].count() == by_id.size()) & has_equal_ages & ~has_conflict

    is_ambiguous = has_conflict & (is_multi_site | has_filled_label)
    if is_longitudinal:
        # A person may change sites between visits, but then the table is not a block of rows for each site.
        is_sorted_by_site = (sites.dropna() != sites.dropna().shift()).sum() == sites.nunique()
        visit_spans_sites = sites.groupby(rows["unit_id"]).transform("nunique") > 1
        is_suspect = visit_spans_sites.groupby(ids).any() | is_sorted_by_site
    else:
        is_suspect = has_filled_label | (rows["label"].groupby(ids).nunique() > 1)
    is_ambiguous |= is_multi_site & is_suspect & ~is_confirmed
    if has_sex_conflict.sum() >= max(_MIN_CONFLICT_COUNT, _MIN_CONFLICT_FRACTION * (by_id.size() > 1).sum()):
        is_ambiguous |= has_sex_conflict
    if is_ambiguous.any() and table.options.get_headers("id_scope") != []:
        format_flag = functools.partial(table.options.format_columns_flag, "id_scope")
        is_contradictory = is_ambiguous & has_conflict
        example = (is_contradictory if is_contradictory.any() else is_ambiguous).idxmax()
        raise DataError(
            f"{table.source}: {is_ambiguous.sum()} ids may each identify several people. Participant "
            f"{example!r} is {_describe_conflict(traits[ids == example])}. If ids are only unique within a "
            f"site, pass {format_flag(site_column or 'SITE')}. If each id is one person, pass "
            f"{format_flag()}."
        )
    is_multi_site &= column_names.is_site_or_device(site_column or "")
    masks = {"are at more than one site": is_multi_site, "have rows that differ in sex or age": has_conflict}
    return [
        f"{mask.sum()} ids {description}, such as {mask.idxmax()!r}. Each is taken as one person."
        for description, mask in masks.items()
        if mask.any()
    ]


def parse_id_keys(cells: pd.Series) -> pd.Series:
    """Returns each cell's normalised id, or "" for a word such as "none" or "unknown"."""

    def parse_key(cell: str) -> str:
        value = value_parsing.normalise_value(cell)
        is_missing = value in ("none", "no") or value_parsing.is_missing_label(value)
        return "" if is_missing and not any(map(str.isdigit, value)) else normalise_id(cell)

    return value_parsing.map_unique(cells, parse_key).astype(str)


def is_id_column_name(name: str) -> bool:
    return name == GROUP_COLUMN or bool(_ID_COLUMN_NAME.fullmatch(name))


def has_id_values(name: str, cells: pd.Series, participant_ids: pd.Series) -> bool:
    """Returns whether a column is a second id, whatever the label: codes of which a few people share some."""
    distinct = [cell for cell in cells.unique() if cell]
    if len(distinct) < participant_ids.nunique() / 10:
        return False
    # `hospital_number` names a site if it has few values, and a person if it has many.
    if column_names.is_site_or_device(name) and len(distinct) < participant_ids.nunique() / 3:
        return False
    if re.search("date|time|birth|dob", name) or dates.is_date_column(distinct):
        return False
    if np.mean([_is_code(name, cell) for cell in distinct]) <= 0.8:
        return False
    pairs = pd.DataFrame({"key": parse_id_keys(cells), "person": participant_ids}).drop_duplicates()
    pairs = pairs[pairs["key"] != ""]
    sizes, is_per_person = pairs["key"].value_counts(), pairs["person"].duplicated().mean() < 0.1
    return bool(is_per_person and sizes.max() > 1 and sizes.median() <= _MAX_MEDIAN_SET_SIZE)


def drop_placeholder_ids(keys: pd.Series, participant_ids: pd.Series) -> pd.Series | None:
    """Blanks the keys that many people have. Returns None if too few remain, as in a yes/no column."""
    person_counts = participant_ids.groupby(keys).transform("nunique")
    keys = keys.mask(person_counts > max(_MAX_ID_FRACTION * participant_ids.nunique(), 1), "")
    return keys if keys[keys != ""].nunique() >= _MIN_DISTINCT_IDS else None


def is_implicit_id(values: np.ndarray, targets: np.ndarray) -> bool:
    """Returns whether many small sets of people have one value and similar `targets` [people, columns].

    It is a one-way analysis of variance, pooled over the columns.
    """
    codes, rows = pd.factorize(values[values != ""])[0], pd.DataFrame(targets[values != ""])
    sizes = np.bincount(codes)
    degrees_of_freedom = len(codes) - len(sizes)
    if not degrees_of_freedom or sizes.max() > _MAX_IMPLICIT_ID_FRACTION * len(targets):
        return False
    within_squares = np.square(rows - rows.groupby(codes).transform("mean")).sum(axis=None)
    ratio = within_squares / degrees_of_freedom / (rows.var().sum() or np.nan)
    # With a rare class, a set is only informative if it has a member of that class.
    kurtosis = max(float(np.nan_to_num(rows.kurt().max())), 0) + 2
    effective_count = 2 * degrees_of_freedom / kurtosis
    p_value = special.chdtr(effective_count, max(ratio, _MIN_VARIANCE_RATIO) * effective_count)
    return bool(ratio <= _MAX_IMPLICIT_ID_VARIANCE_RATIO and p_value < _MAX_IMPLICIT_ID_P_VALUE)


def link_recordings(recordings: pd.DataFrame, ids: pd.DataFrame) -> tuple[pd.Series, list[str]]:
    """Returns each recording's group, numbered from 0, and a note for each type of link that occurs.

    `recordings` has the audio metadata. `ids` has the keys of each id column, for a superset of its rows.
    """
    person_indices, people = pd.factorize(recordings["participant"], sort=True)
    paths, links, notes = recordings["path"].to_numpy(), [], []

    def add_links(row_pairs: np.ndarray, description: str) -> None:
        links.append(person_indices[row_pairs])
        if count := len(np.unique(links[-1])):
            notes.append(f"{count} ids {description}. Linked ids are never split between training and test.")

    for name, keys in ids.loc[recordings.index].items():
        add_links(_find_linked_rows(keys, person_indices), f"share their {name} with another id")
    pairs = _find_linked_rows(_get_file_keys(recordings), person_indices)
    add_links(pairs, f"share a file with another id, such as {''.join(paths[pairs[:1, 0]])}")
    fingerprints, variants = (
        list(map(fingerprint.decode_fingerprint, recordings[name]))
        for name in ("fingerprint", "speed_variants")
    )
    matches = fingerprint.find_duplicates(fingerprints, person_indices, variants)
    near_duplicates = np.array(matches, int).reshape(-1, 2)
    pairs = np.concatenate([_find_linked_rows(recordings["audio_id"], person_indices), near_duplicates])
    add_links(pairs, f"share a sound with another id, such as {' and '.join(paths[pairs[:1].ravel()])}")
    return pd.Series(find_connected_components(len(people), links)[person_indices], recordings.index), notes


def link_by_ids(participant_ids: pd.Series, ids: pd.DataFrame) -> pd.Series:
    """Returns each row's group as `link_recordings` does, but from `ids` alone, without audio."""
    person_indices, people = pd.factorize(participant_ids, sort=True)
    ids = ids.loc[participant_ids.index]
    links = [person_indices[_find_linked_rows(keys, person_indices)] for _, keys in ids.items()]
    return pd.Series(find_connected_components(len(people), links)[person_indices], participant_ids.index)


def find_connected_components(node_count: int, edges: Sequence[np.ndarray]) -> np.ndarray:
    """Returns [node_count] component indices. Each array in `edges` has shape [pairs, 2]."""
    sources, targets = np.concatenate([np.empty((0, 2), int), *edges]).T
    graph = sparse.coo_array((np.ones(len(sources)), (sources, targets)), (node_count, node_count))
    return sparse.csgraph.connected_components(graph, directed=False)[1]


def select_with_group_column(rows: pd.DataFrame, columns: Sequence[str]) -> pd.DataFrame:
    """Returns `columns` for an output file and, if any ids are linked, `group`: its lowest participant id."""
    table = rows[list(columns)]
    if rows["group_id"].nunique() == rows["participant"].nunique():
        return table
    return table.assign(group=rows.groupby("group_id")["participant"].transform("min").to_numpy())


def _is_code(name: str, cell: str) -> bool:
    if value_parsing.NUMBER_WITH_UNIT.fullmatch(cell):
        return False
    patterns = [pattern for names, pattern in _SHORT_CODE_PATTERNS.items() if re.fullmatch(names, name)]
    return any(re.fullmatch(pattern, cell.lower()) for pattern in [_CODE_VALUE, *patterns])


def _find_block_column(table: Table, ids: pd.Series) -> str | None:
    """Returns a column by which the table is sorted, and in whose blocks of rows the ids recur."""
    for name, cells in table.cells.items():
        block_count = (cells != cells.shift()).sum()
        is_sorted = block_count <= min(len(cells) / 4, MAX_CATEGORIES) and block_count == cells.nunique()
        if is_sorted and not dates.has_visit_word(name) and (cells.groupby(ids).nunique() > 1).mean() > 0.5:
            return str(name)
    return None


def _describe_conflict(traits: pd.DataFrame) -> str:
    """Describes two of one participant's rows that differ in `traits`."""
    descriptions = traits.round().astype(object).apply(_describe_traits, axis=1)
    distinct = descriptions[descriptions != ""].drop_duplicates()
    return " and ".join(f"{text} in row {row_number}" for row_number, text in distinct.iloc[[0, -1]].items())


def _describe_traits(row: pd.Series) -> str:
    templates = {"sex": "{}", "age": "aged {:.0f}", "site": "at site {}"}
    return ", ".join(templates[trait].format(value) for trait, value in row.dropna().items())


def _find_linked_rows(keys: pd.Series, person_indices: np.ndarray) -> np.ndarray:
    """Returns [pairs, 2] row indices: the first row with a key, and each such row of a different person."""
    codes = pd.factorize(keys)[0]
    first_rows = np.unique(codes, return_index=True)[1][codes]
    rows = np.flatnonzero((person_indices != person_indices[first_rows]) & (keys != ""))
    return np.column_stack([first_rows[rows], rows])


def _get_file_keys(recordings: pd.DataFrame) -> pd.Series:
    """Returns a key that is equal for the segments of one file.

    A file with both classes and much of the cohort is a compilation, where only overlapping segments match.
    """
    files = recordings["path"].map(os.path.normpath)
    by_file, max_people = recordings.groupby(files), _MAX_ID_FRACTION * recordings["participant"].nunique()
    has_many_people = by_file["participant"].transform("nunique") > max_people
    is_compilation = has_many_people & (by_file["label"].transform("nunique") > 1)
    return files.mask(is_compilation, _find_overlap_groups(recordings, files).astype(str))


def _find_overlap_groups(rows: pd.DataFrame, files: pd.Series) -> pd.Series:
    """Returns a number that is equal for segments of one file that overlap, directly or transitively."""
    segments = rows[["start", "end"]].fillna({"start": 0, "end": np.inf}).assign(file=files)
    segments = segments.sort_values(["file", "start"])
    previous_ends = segments.groupby("file")["end"].cummax().groupby(segments["file"]).shift()
    is_group_start = ~(segments["start"] < previous_ends)
    return is_group_start.cumsum().reindex(rows.index)
