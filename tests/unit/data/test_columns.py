"""Column roles, and the parsing and binning of metadata."""

import numpy as np
import pandas as pd
import pytest
from support import get_roles, join_metadata
from support.manifests import build_manifest, load_manifest

import asthma_tf
from asthma_tf.data import summary
from asthma_tf.tables import column_names, table_io

PERSON_INDICES = np.arange(80)
IS_POSITIVE = PERSON_INDICES < 30
RNG = np.random.default_rng(0)
AGES = RNG.integers(20, 80, 80)
LABEL_PROXIES = {
    "asthma_severity": np.where(
        IS_POSITIVE & (PERSON_INDICES > 3), RNG.choice(["mild", "severe"], 80), "none"
    ),
    "inhaler": np.where(PERSON_INDICES < 22, "yes", "no"),
    "gruppe": np.where(IS_POSITIVE, "fall", "kontrolle"),
    "onset": np.where(PERSON_INDICES < 12, RNG.choice(["child", "adult"], 80), ""),
    "points": np.round(IS_POSITIVE + RNG.random(80), 2),
    "diagnosis_source": np.where(IS_POSITIVE, "doctor", ""),
    "lfd": 501 + PERSON_INDICES,
    "record_no": RNG.choice(10**6, 80, replace=False),
}


@pytest.fixture
def rng():
    return np.random.default_rng(1)


def build_table(**columns):
    return build_manifest(**{"asthma": IS_POSITIVE.astype(int), "age": AGES} | columns)


@pytest.mark.parametrize("name", LABEL_PROXIES)
def test_label_proxy_is_metadata_only_on_request(tmp_path, name):
    table = build_table(**{name: LABEL_PROXIES[name]})
    cohort = load_manifest(tmp_path, table)
    assert cohort.metadata.columns == ("age",)
    assert get_roles(cohort)[name] == {"lfd": "left out", "record_no": "group"}.get(name, "checked")
    assert name in load_manifest(tmp_path, table, metadata=(name,)).metadata.columns
    assert name in load_manifest(tmp_path, table, match_on=(name,)).metadata.match_on


def test_proxy_for_any_class_is_not_metadata(tmp_path):
    classes, parity = np.resize(["a", "b", "c"], 60), np.arange(60) % 2
    table = build_manifest(y=classes, drug=np.where(classes == "c", 2, parity), tall=parity)
    roles = get_roles(load_manifest(tmp_path, table, target="y", task="classes"))
    assert roles["drug"] == "checked"
    assert roles["tall"] == "metadata"


def test_correlated_columns_remain_metadata(tmp_path, rng):
    columns = {
        "wheeze": np.where((PERSON_INDICES < 27) | (PERSON_INDICES > 74), "yes", "no"),
        "family_asthma": np.where((PERSON_INDICES < 24) | (PERSON_INDICES > 72), "yes", "no"),
        "inhaler": np.where(PERSON_INDICES % 3 == 0, "yes", "no"),
        "pack_years": np.where(PERSON_INDICES % 4 == 0, PERSON_INDICES % 7, np.nan),
        "peak_flow": rng.choice(np.arange(200, 700), 80, replace=False),
        "age": 20 + PERSON_INDICES,
    }
    cohort = load_manifest(tmp_path, build_table(**columns))
    assert cohort.metadata.columns == tuple(sorted(columns))
    assert not cohort.notes


@pytest.mark.parametrize(
    "header", ["site", "Clinic ID", "recording_device", "phone_model", "redcap_data_access_group"]
)
def test_site_or_device_is_matched_even_if_it_separates_classes(tmp_path, header):
    cohort = load_manifest(tmp_path, build_table(**{header: 1 + PERSON_INDICES // 10}))
    name = table_io.normalise_header(header)
    assert cohort.metadata.match_on == ("age", name)
    assert column_names.get_probed_columns(cohort.metadata.columns) == ("age", name)
    assert join_metadata(cohort)[name].nunique() == 8


def test_labels_of_user_test_set_do_not_affect_column_selection(tmp_path):
    table = build_table(gruppe=LABEL_PROXIES["gruppe"], split=np.where(PERSON_INDICES % 2, "test", "train"))
    flipped_table = table.assign(asthma=table["asthma"] ^ (PERSON_INDICES % 2))
    assert load_manifest(tmp_path, table).metadata.columns == ("age",)
    assert load_manifest(tmp_path, flipped_table).metadata.columns == ("age",)


def test_default_metadata_is_binned_and_excludes_ids_dates_and_free_text(tmp_path):
    indices = range(60)
    table = build_manifest(
        asthma=[0, 1] * 30,
        Age=range(15, 75),
        BMI=[f"{18 + index / 7:.2f}".replace(".", ",") for index in indices],
        smoker=["Y", "no", "", "TRUE"] * 15,
        record_id=indices,
        visit=[f"2026-01-0{1 + index % 3}" for index in indices],
        comment=[f"said {index} things" for index in indices],
        site="one",
    )
    cohort = load_manifest(tmp_path, table.to_csv(sep=";", index=False))
    assert cohort.metadata.columns == ("age", "bmi", "smoker")
    assert cohort.metadata.match_on == ("age", "smoker")
    rows = join_metadata(cohort)
    assert rows["age"].iloc[[0, 5, 59]].tolist() == ["10-19", "20-29", "70-79"]
    assert rows["bmi"].value_counts().tolist() == [15] * 4
    assert set(rows["smoker"]) == {"yes", "no", ""}


def test_traits_are_matched_under_aliases_and_with_many_values(tmp_path):
    columns = {
        "asthma": [0, 1] * 200,
        "Age (years)": 4 + np.arange(400) % 14,
        "Smoking status": ["never", "former"] * 200,
        "language": [f"language {index % 40}" for index in range(400)],
        "os": ["14.2.1"] * 200 + ["15.0.2"] * 200,
    }
    cohort = load_manifest(tmp_path, build_manifest(**columns))
    assert cohort.metadata.match_on == ("age_years", "smoking_status", "language")
    assert "os" in cohort.metadata.columns
    assert set(join_metadata(cohort)["age_years"]) == {f"{age}-{age + 1}" for age in range(4, 18, 2)}


def test_missing_value_codes_are_blanks(tmp_path, rng):
    weights = np.array([99, *rng.integers(50, 95, 79)], object)
    smokers, temperatures = np.where(PERSON_INDICES % 2, "1", "0"), PERSON_INDICES % 12 - 9
    blank_table = build_table(weight=weights, smoker=smokers, temperature=temperatures).astype(object)
    coded_table = blank_table.copy()
    codes = {
        "age": [-99, 999, "UNK", -1],
        "weight": [999.9, "-99,0", "NI", -1],
        "smoker": [9, -9, "NASK", "?"],
    }
    for name, cells in codes.items():
        coded_table.loc[1:4, name], blank_table.loc[1:4, name] = cells, ""
    actual = join_metadata(load_manifest(tmp_path, coded_table))
    assert actual.equals(join_metadata(load_manifest(tmp_path, blank_table)))
    assert actual["weight"].iloc[0].startswith("over")
    assert (actual["temperature"] != "").all()


def test_person_with_many_recordings_does_not_shift_bands(tmp_path, rng):
    languages = [f"l{index % 10}" for index in PERSON_INDICES]
    table = build_table(bmi=np.round(rng.uniform(18, 35, 80), 1), language=languages)
    imbalanced_table = pd.concat([table, *[table[:1]] * 300]).assign(path=range(380))
    columns = ["age", "bmi", "language"]
    expected = join_metadata(load_manifest(tmp_path, table))[columns]
    assert join_metadata(load_manifest(tmp_path, imbalanced_table))[columns][:80].equals(expected)


def test_age_in_months_gets_same_bands_as_in_years(tmp_path):
    in_months = load_manifest(tmp_path, build_table(age=12 * AGES).rename(columns={"age": "age_months"}))
    in_years = load_manifest(tmp_path, build_table())
    assert in_months.metadata.match_on == ("age_months",)
    actual = pd.factorize(in_months.metadata.categories["age_months"])[0]
    np.testing.assert_array_equal(actual, pd.factorize(in_years.metadata.categories["age"])[0])


def test_user_columns_do_not_collide_with_internal_columns(tmp_path):
    names = ["background", "label", "reason", "rejection", "seconds", "twin"]
    table = build_table(**dict.fromkeys(names, np.where(PERSON_INDICES % 2, "a", "b")))
    cohort = load_manifest(tmp_path, table)
    assert cohort.metadata.columns == ("age", *names)
    assert cohort.all_recordings.equals(load_manifest(tmp_path, build_table()).all_recordings)
    summary.write_screening_tables(cohort, tmp_path)
    assert list(pd.read_csv(tmp_path / "rejected.csv")) == ["path", "reason", "twin"]
    recordings = summary.build_recordings_table(cohort, ["train"])
    assert set(recordings["label"]) == {0, 1}
    assert set(recordings["label_answer"]) == {"a", "b"}
    assert set(recordings["reason"]) == {"a", "b"}


def test_every_column_has_role_and_only_non_confounders_are_excluded(tmp_path, rng):
    user_agents = [f"Mozilla/5.0 (Linux; Android {index % 5}) AppleWebKit/537.36" for index in range(80)]
    practices = [f"The practice at number {index % 40}, High Street" for index in range(80)]
    columns = {
        "practice_name": ("matched", practices),
        "biological_sex": ("matched", rng.choice(["f", "m"], 80)),
        "user_agent": ("metadata", user_agents),
        "batch_id": ("metadata", PERSON_INDICES % 4),
        "operator_id": ("metadata", [f"op{index % 7}" for index in range(80)]),
        "ethnic_group": ("metadata", rng.choice(list("abc"), 80)),
        "location": ("metadata", rng.choice(["anterior", "posterior"], 80)),
        "comment": ("left out", [f"said {index} things" for index in range(80)]),
        "country": ("left out", "UK"),
        "visit_date": ("date", [f"2024-03-{10 + index % 9}" for index in range(80)]),
    }
    table = build_table(**{name: cells for name, (_, cells) in columns.items()})
    summary.write_screening_tables(
        load_manifest(tmp_path, table.rename(columns={"age": "Age at visit"})), tmp_path
    )
    actual = pd.read_csv(tmp_path / "columns.csv", index_col="column")
    expected = {"path": "path", "participant": "participant", "asthma": "label", "age_at_visit": "matched"}
    assert actual["role"].to_dict() == expected | {name: role for name, (role, _) in columns.items()}
    assert actual["reason"].notna().all()
    assert "'Age at visit'" in actual.loc["age_at_visit", "reason"]


def test_score_table_is_parsed_like_manifest(tmp_path, rng):
    table = build_table(site=PERSON_INDICES % 3, inhaler=LABEL_PROXIES["inhaler"], date="2024-03-31")
    extra_rows = pd.DataFrame({"path": ["x", "y"], "participant": ["007", "79.0"], "asthma": [None, 1]})
    table = pd.concat([table.astype(object), extra_rows])
    cohort = load_manifest(tmp_path, table)
    scores = table.drop(columns="path").rename(columns={"asthma": "label"}).assign(probability=rng.random(82))
    assessment = asthma_tf.assess(scores, tmp_path / "out")
    roles = pd.read_csv(tmp_path / "out/columns.csv", index_col="column")["role"]
    for name in ("age", "site", "inhaler", "date"):
        assert roles[name] == get_roles(cohort)[name]
    assert assessment.people["participant"].tolist() == cohort.recordings["participant"].unique().tolist()
    *common_notes, exclusion_note, _ = assessment.metrics["notes"]
    assert common_notes == list(cohort.notes)
    assert exclusion_note.startswith("Left out 1 people who have both labels.")
