"""The subgroups of the test people."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from asthma_tf.evaluation.evidence import Evidence
from asthma_tf.tables.column_names import get_probed_columns


def iterate_subgroups(evidence: Evidence) -> Iterator[tuple[str, str, np.ndarray]]:
    """Yields each subgroup's column, its value, and its indices in `evidence.units`."""
    metadata = evidence.metadata
    names = [*metadata.match_on, *get_probed_columns(metadata.columns)]
    columns = {name: evidence.categories[name] for name in names if name != evidence.fold_column}
    if name := evidence.fold_column:
        columns = {name: pd.Series(metadata.values.loc[evidence.units["unit_id"], name].to_numpy())} | columns
    for column, values in columns.items():
        for value, indices in sorted(values.groupby(values).indices.items()):
            yield column, value, indices
