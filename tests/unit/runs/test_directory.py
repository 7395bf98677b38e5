import dataclasses

import pytest
from support.releases import unpack_release

import asthma_tf
from asthma_tf.config.defaults import resolve_settings
from asthma_tf.config.flags import read_flag_file
from asthma_tf.errors import RunError, SettingsError
from asthma_tf.runs import migration, study
from asthma_tf.runs.directory import RunDirectory, create_timestamped_directory


def test_timestamped_directories_are_unique(tmp_path):
    assert create_timestamped_directory(tmp_path / "runs") != create_timestamped_directory(tmp_path / "runs")


STORED_RUN_NAMES = {
    1: ["run", "folds"],
    2: ["frozen", "paper", "tuned", "from_frame"],
    3: ["frozen", "paper", "tuned", "regression", "classes", "visits"],
}
# The flag in which the variants of each version's study differ, and its value by variant.
STORED_VARIANTS = {
    1: ("batching", {"mixed": "mixed", "same": "same_class"}),
    2: ("layers", {"layers=all": "all", "layers=last": "last"}),
    3: ("layers", {"layers=all": "all", "layers=last": "last"}),
}


@pytest.fixture(scope="module")
def releases(stored_runs, tmp_path_factory):
    """The directory of stored runs, by format version."""
    old_releases = {
        version: unpack_release(version, tmp_path_factory.mktemp("release")) for version in (1, 2)
    }
    return old_releases | {3: stored_runs}


def read_stored_settings(run_directory):
    return resolve_settings(read_flag_file(run_directory / "run.flags", migration.migrate_flag_file))


def test_new_directory_leaves_flags_unchanged(tmp_path):
    assert RunDirectory(tmp_path).merge_stored_flags({"epochs": 3}) == {"epochs": 3}


@pytest.mark.parametrize(
    ("version", "name"), [(version, name) for version, names in STORED_RUN_NAMES.items() for name in names]
)
def test_omitted_flags_take_stored_values(releases, version, name):
    run = RunDirectory(releases[version] / name)
    assert resolve_settings(run.merge_stored_flags({})) == read_stored_settings(run.path)


@pytest.mark.parametrize(
    ("version", "name", "expected"),
    [
        (1, "folds", {"head": "paper", "unit": "recording", "final_fit": False, "normalise_level": False}),
        (2, "tuned", {"augment": False, "equalise": False, "drop_pauses": False, "threshold_rule": "f1"}),
        (3, "frozen", {"augment": True, "equalise": True, "modality": ("speech", "cough"), "width": 0.0625}),
    ],
)
def test_stored_values_override_current_defaults(releases, version, name, expected):
    actual = RunDirectory(releases[version] / name).merge_stored_flags({})
    assert {flag: actual[flag] for flag in expected} == expected


def test_compatible_flags_override_stored_values(stored_runs, tmp_path):
    run = RunDirectory(stored_runs / "paper")
    flags = {"epochs": 5, "patience": 20, "cache_dir": str(tmp_path), "encoder": "yamnet"}
    expected = dataclasses.replace(read_stored_settings(run.path), **flags)
    assert resolve_settings(run.merge_stored_flags(flags)) == expected


@pytest.mark.parametrize(
    ("version", "name", "flags", "message"),
    [
        (1, "run", {"unit": "person"}, "--unit was recording and is now person"),
        (2, "tuned", {"equalise": True}, "--equalise was False and is now True"),
        (3, "tuned", {"ssl_weight": 0.2}, "--ssl_weight was 0.1 and is now 0.2"),
        (3, "paper", {"epochs": 1}, "--epochs was 2 and is now 1"),
        (3, "frozen", {"weights": "/y.tflite"}, "--weights was random and is now /y.tflite"),
    ],
)
def test_fit_names_only_the_conflicting_flag(releases, version, name, flags, message):
    with pytest.raises(RunError, match=f"holds a different run: {message}\\. "):
        asthma_tf.fit(None, releases[version] / name, **flags)


@pytest.mark.parametrize("version", STORED_VARIANTS)
def test_each_variant_takes_its_own_stored_values(releases, version):
    study_directory, (flag, expected) = releases[version] / "study", STORED_VARIANTS[version]
    variants = study.load_variants({name: {} for name in expected}, {}, study_directory=study_directory)
    assert {name: flags[flag] for name, flags in variants.items()} == expected
    for name, flags in variants.items():
        assert resolve_settings(flags) == read_stored_settings(study_directory / name / "trial1")


@pytest.mark.parametrize("version", STORED_VARIANTS)
def test_study_names_the_conflicting_flag_and_variant(releases, version):
    names = list(STORED_VARIANTS[version][1])
    with pytest.raises(RunError, match=f"{names[0]}.trial1 .*: --split_seed was 0 and is now 1\\. "):
        asthma_tf.compare(None, {name: {} for name in names}, releases[version] / "study", split_seed=1)


def test_new_variant_joins_stored_variants_without_their_flags(stored_runs):
    """A stored run lists its --metadata columns, which must not conflict with a new variant's default."""
    overrides = {"data": str(stored_runs / "visit_corpus/people.csv")}
    definitions = {"layers=all": {}, "new": {"layers": "last"}}
    variants = study.load_variants(definitions, overrides, study_directory=stored_runs / "study")
    assert variants["new"] == {"layers": "last"} | overrides

    definitions["new"]["metadata"] = "age"
    with pytest.raises(SettingsError, match="differ in --metadata"):
        study.load_variants(definitions, overrides, study_directory=stored_runs / "study")
