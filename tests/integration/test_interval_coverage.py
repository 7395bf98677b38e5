import numpy as np
import pytest

from benchmarks import coverage


@pytest.mark.parametrize("scenario", ["15 + 30", "Near 1"])
def test_intervals_have_nominal_coverage_in_short_simulation(scenario, monkeypatch):
    monkeypatch.setattr(coverage, "POPULATION_POSITIVES", 20_000)
    rates = list(coverage.measure_coverage(coverage.SCENARIOS[scenario], 150).values())
    assert min(rates) > 0.88
    assert 0.93 < np.mean(rates) < 0.97
