import csv

import pandas as pd

from asthma_tf import storage


def test_write_csv_escapes_formulas(tmp_path):
    cells = ["=1+1", "+x", "-x", "@SUM(A1)", "\t=1", "a\r=1", "plain"]
    storage.write_csv(tmp_path / "out.csv", pd.DataFrame({"=name": cells, "number": -1.5}))
    with (tmp_path / "out.csv").open(newline="") as file:
        names, numbers = zip(*csv.reader(file), strict=True)
    assert names == ("'=name", "'=1+1", "'+x", "'-x", "'@SUM(A1)", "'\t=1", "a\n=1", "plain")
    assert numbers[1] == "-1.5"


def test_staging_name_is_short_enough_for_windows(tmp_path):
    with storage.create_staging_directory(tmp_path) as directory:
        assert len(directory.name) <= 17
