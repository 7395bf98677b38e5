"""The common output of the corpus readers."""

import dataclasses
import math
from pathlib import Path

import pandas as pd

from asthma_tf.audio import MEAN_CHANNEL, Clip
from asthma_tf.config.table_options import DEFAULT_OPTIONS, TableOptions

CLIP_COLUMNS = ["start", "end", "channel"]
RECORDING_COLUMNS = ["path", "participant", "submission", "modality", "excluded", *CLIP_COLUMNS]


@dataclasses.dataclass(frozen=True)
class ColumnRole:
    column: str
    role: str
    reason: str


@dataclasses.dataclass(frozen=True)
class Corpus:
    """`recordings` has RECORDING_COLUMNS, and `split` if the user chose the partitions. `excluded` is
    the reason if a rule of the corpus excludes the recording, else empty. `start` and `end` are in
    seconds, or NaN for the start or end of the file. `channel` is that of a `Clip` as text, or NaN.

    `cells` has every column that could be a label or metadata, as text, under the same index.
    A user's table may also have rows without a recording, so `row_ids` has the `participant`
    and `visit` of each row of its `cells`. Its default metadata is inferred later.
    """

    kind: str  # the reader: "coswara", "manifest", ...
    source: Path
    recordings: pd.DataFrame
    cells: pd.DataFrame
    default_metadata: tuple[str, ...] = ()
    absent_person_count: int = 0  # listed by the corpus, with no file on disk
    row_ids: pd.DataFrame | None = None
    notes: tuple[str, ...] = ()
    headers: dict[str, str] = dataclasses.field(default_factory=dict)  # of a user's table, by column name
    roles: tuple[ColumnRole, ...] = ()  # of its columns that are not in `cells`
    options: TableOptions = DEFAULT_OPTIONS

    @property
    def is_user_table(self) -> bool:
        return self.row_ids is not None

    def get_row_ids(self) -> pd.DataFrame:
        """Returns `row_ids` or, for a public corpus, the same columns with its submissions as visits."""
        if self.row_ids is not None:
            return self.row_ids
        submissions = self.recordings["submission"]
        return self.recordings[["participant"]].assign(visit=submissions, visit_name=submissions)

    def get_header(self, column: str) -> str:
        return self.headers.get(column, column).strip()


def build_public_corpus(
    kind: str, source: Path, rows: pd.DataFrame, default_metadata: list[str], listed_person_count: int
) -> Corpus:
    """Drops and counts the people with no file on disk, since a partial download is normal.

    `rows` has RECORDING_COLUMNS except CLIP_COLUMNS, `on_disk`, and the corpus-specific columns.
    """
    rows = rows[rows["participant"].isin(rows.loc[rows["on_disk"].astype(bool), "participant"])]
    rows = rows.reset_index(drop=True).fillna("").assign(**dict.fromkeys(CLIP_COLUMNS, math.nan))
    cells = rows.drop(columns=[*RECORDING_COLUMNS, "on_disk"])
    absent_person_count = listed_person_count - rows["participant"].nunique()
    return Corpus(kind, source, rows[RECORDING_COLUMNS], cells, tuple(default_metadata), absent_person_count)


def get_clips(rows: pd.DataFrame) -> list[Clip]:
    """`rows` has `path` and any of CLIP_COLUMNS, as in `Corpus.recordings` or as read from recordings.csv."""
    table = rows.reindex(columns=["path", *CLIP_COLUMNS]).astype(object)
    return [
        Clip(path, start, end, channel if channel in (None, MEAN_CHANNEL) else int(float(channel)))
        for path, start, end, channel in table.where(table.notna(), None).to_numpy()
    ]


def get_clip_columns(rows: pd.DataFrame) -> list[str]:
    """Returns the CLIP_COLUMNS that an output table needs to identify the recordings in `rows`."""
    has_values = rows.reindex(columns=CLIP_COLUMNS).notna().any()
    return ["start", "end"] * bool(has_values["start"] or has_values["end"]) + ["channel"] * bool(
        has_values["channel"]
    )
