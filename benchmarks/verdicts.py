"""How often the verdict has a caution, for each task and unit, when the score depends on one known cause.

python -m benchmarks.verdicts [SIMULATIONS]
"""

import sys
from pathlib import Path

import numpy as np

from asthma_tf import console

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.confounded_tables import CELLS, CONFOUNDERS, list_causes, simulate_table  # noqa: E402


def measure_caution_rate(task: str, unit: str, cause: str, simulation_count: int) -> float:
    rng = np.random.default_rng(1)
    return float(
        np.mean(
            [bool(list_causes(simulate_table(task, unit, cause, rng), unit)) for _ in range(simulation_count)]
        )
    )


if __name__ == "__main__":
    simulation_count = int(sys.argv[1]) if sys.argv[1:] else 60
    # A rate near 0 needs more simulations than a rate of 100%.
    counts = dict.fromkeys(CONFOUNDERS, simulation_count // 5) | {"signal": simulation_count}
    rows = [
        [f"{task}, by {unit}", *(f"{measure_caution_rate(task, unit, *item):.0%}" for item in counts.items())]
        for task, unit in CELLS
    ]
    print(console.format_table(["The score depends on", *counts], rows))
