import numpy as np
import pandas as pd
import pytest
from support.manifests import build_manifest, load_manifest

from asthma_tf.tables import dates
from asthma_tf.tables.table_io import convert_dataframe

PERSON_INDICES = np.arange(80)
LABELS = (PERSON_INDICES < 30).astype(int)


@pytest.mark.parametrize(
    "cells",
    [
        ["2024-03-31", "2024-04-01T09:30:00+02:00"],
        ["31/03/2024", "1/4/24 09:30"],
        ["3/31/2024", "04/01/2024"],
        ["31.03.2024", "01.04.2024"],
        ["31-Mar-24", "April 1, 2024"],
        ["20240331", "2024/4/1"],
        ["45382", "45383,4"],
        ["1711843200", "1711963800000"],
        ["13931222400", "13931343000"],
    ],
)
def test_date_formats_are_parsed(cells):
    table = pd.DataFrame({"date_of_birth": "1980-01-01", "recording_date": [*cells, ""]})
    _, times, notes = dates.read_recording_times(convert_dataframe(table))
    days = np.floor(times)
    first_day = np.datetime64("2024-03-31").astype(int)
    assert days.fillna(-1).tolist() == [first_day, first_day + 1, -1]
    assert not notes


@pytest.mark.parametrize(
    "columns",
    [
        {"date": "2024-03-31 19:30"},
        {"date": "2024-03-31T21:30:00.000+02:00"},
        {"date": "20240331T193000Z"},
        {"date": "3/31/24 7:30:00 PM"},
        {"date": "31.03.2024, 19.30"},
        {"date": "2024/03/31 8:30:00 PM GMT+1"},
        {"date": "31/03/2024 at 19:30"},
        {"date": "2024-03-31 19:30:00 +0000 UTC"},
        {"date": "31 Mar 2024 19:30"},
        {"date": "45382.8125"},
        {"timestamp": "1711913400"},
        {"date": "2024-03-31", "time": "7:30 p.m."},
        {"date": "45382", "Time of day": "0,8125"},
    ],
)
def test_time_of_day_is_parsed(columns):
    (time,) = dates.read_recording_times(convert_dataframe(pd.DataFrame([columns]))).times
    assert time * 86_400 == pytest.approx(pd.Timestamp("2024-03-31 19:30").timestamp(), abs=0.01)


@pytest.mark.parametrize(
    "cell", ["1900-01-01", "1970-01-01", "2084-03-01", "9999-12-31", "999999999999999999999"]
)
def test_implausible_date_is_no_date(cell):
    _, times, notes = dates.read_recording_times(
        convert_dataframe(pd.DataFrame({"date": ["2024-03-31", cell]}))
    )
    assert times.isna().tolist() == [False, True]
    assert cell in notes[0]


def test_day_numbers_are_dates(tmp_path):
    days = PERSON_INDICES % 30 - 3
    cohort = load_manifest(tmp_path, build_manifest(asthma=LABELS, recording_date=days))
    assert cohort.all_recordings["date"].tolist() == list(days)


def test_ambiguous_date_is_not_parsed(tmp_path):
    table = build_manifest(asthma=LABELS, date=np.where(LABELS, "01/02/2024", "03/04/2024"))
    cohort = load_manifest(tmp_path, table)
    assert cohort.all_recordings["date"].isna().all()
    assert "'01/02/2024'" in cohort.notes[0]


def test_birth_and_diagnosis_dates_are_not_recording_dates(tmp_path):
    table = build_manifest(asthma=LABELS, birth_date="1980-01-31", diagnosis_date="2001-01-31")
    assert load_manifest(tmp_path, table).all_recordings["date"].isna().all()


def test_month_and_year_is_not_a_study_day():
    _, times, notes = dates.read_recording_times(
        convert_dataframe(pd.DataFrame({"date": ["11.2023", "1.2024"]}))
    )
    assert times.isna().all()
    assert "2 cells of date are not used" in notes[0]
