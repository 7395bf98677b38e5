"""The fraction of simulated numeric columns that the outlier rule rejects, with and without invalid values.

python -m benchmarks.outliers
"""

import sys
from pathlib import Path

from asthma_tf import console

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.simulated_columns import CLEAN_COLUMNS, INVALID_COLUMNS, measure_rejection_rate  # noqa: E402

ROW_COUNTS = (20, 60, 200, 2000)
TRIAL_COUNT = 500

if __name__ == "__main__":
    for title, generators in [("Clean", CLEAN_COLUMNS), ("Invalid", INVALID_COLUMNS)]:
        rows = [
            [name, *(f"{measure_rejection_rate(generate, count, TRIAL_COUNT):.1%}" for count in ROW_COUNTS)]
            for name, generate in generators.items()
        ]
        print(console.format_table([title, *(f"{count} rows" for count in ROW_COUNTS)], rows))
