import pytest
from support.simulated_columns import CLEAN_COLUMNS, INVALID_COLUMNS, measure_rejection_rate


@pytest.mark.parametrize("name", CLEAN_COLUMNS)
def test_at_most_2_percent_of_clean_columns_are_rejected(name):
    assert measure_rejection_rate(CLEAN_COLUMNS[name], 60, 200) <= 0.02


@pytest.mark.parametrize("name", INVALID_COLUMNS)
def test_column_with_invalid_values_is_rejected(name):
    assert measure_rejection_rate(INVALID_COLUMNS[name], 60, 50) >= 0.9


def test_children_among_20_people_are_not_outliers():
    assert measure_rejection_rate(CLEAN_COLUMNS["Children and adults, age"], 20, 500) <= 0.02
