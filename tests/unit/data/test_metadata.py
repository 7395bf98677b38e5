import pandas as pd

from asthma_tf.data.metadata import join_values_by_unit


def test_distinct_values_of_one_person_are_joined():
    rows = pd.DataFrame({"participant": list("aaabb"), "phone": ["y", "x", "y", "", "x"]})
    assert join_values_by_unit(rows[["phone"]], rows["participant"])["phone"].tolist() == ["x + y", "x"]
