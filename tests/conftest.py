import gc
import os
import signal
from pathlib import Path

import filelock
import pytest
from hypothesis import settings

from asthma_tf import runtime

# Two workers share two cores, where threads that spin while they wait would slow each other.
os.environ.update(TF_NUM_INTRAOP_THREADS="1", OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1")
gc.set_threshold(runtime.GC_THRESHOLD)  # as the commands do
runtime.load_tensorflow()
gc.freeze()
# A background job ignores SIGINT, and the commands that the tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--update-snapshots", action="store_true", help="Rewrite integration/snapshots/.")


@pytest.fixture(scope="session")
def build_once(tmp_path_factory, worker_id):
    """Returns a function that calls `build(directory)` once per name, for all workers, and returns that path.

    Tests must copy such a directory before they modify it.
    """
    base_directory = tmp_path_factory.getbasetemp()
    root = (base_directory if worker_id == "master" else base_directory.parent) / "shared"
    root.mkdir(exist_ok=True)

    def get_directory(name, build):
        marker = root / f"{name}.done"
        with filelock.FileLock(root / f"{name}.lock"):
            if not marker.exists():
                build(root / name)
                marker.touch()
        return root / name

    return get_directory


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("ASTHMA_TF_TEST_DATA"):
        assert not os.environ.get("CI"), "CI needs the real data: set ASTHMA_TF_TEST_DATA"
        pytest.skip("ASTHMA_TF_TEST_DATA is not set; docs/development.md says what it holds")
    return Path(os.environ["ASTHMA_TF_TEST_DATA"])


@pytest.fixture(scope="session")
def speech_files(real_data):
    return sorted(real_data.glob("coswara/Extracted_data/*/[01]*/counting-normal.wav"))[:3]


@pytest.fixture(scope="session")
def cache_dir(build_once):
    return build_once("cache", Path.mkdir)


@pytest.fixture(scope="session")
def manifest(build_once):
    """The manifest of forty synthetic people with three modalities, some of them missing."""
    from asthma_tf.data.readers import demo

    def generate_corpus(directory):
        directory.mkdir()
        demo.generate(directory, 40)

    return build_once("corpus", generate_corpus) / "synthetic.csv"


@pytest.fixture(scope="session")
def tiny_flags(manifest, cache_dir):
    """Flags that train the paper's head on a narrow VGGish in a few seconds."""
    return {
        "data": str(manifest),
        "cache_dir": str(cache_dir),
        "weights": "random",
        "width": 0.0625,
        "epochs": 2,
        "learning_rate": 5e-4,
        "head_learning_rate": 5e-4,
        "precision": "float32",
        "folds": 0,
    }


@pytest.fixture(scope="session")
def probe_flags(manifest, cache_dir):
    """Flags for a probe on a narrow YAMNet with random weights."""
    paths = {"data": str(manifest), "cache_dir": str(cache_dir)}
    return paths | {"encoder": "yamnet", "weights": "random", "width": 0.0625, "freeze_encoder": True}


@pytest.fixture(scope="session")
def stored_runs(build_once):
    """The finished runs, study and exports of format version 3, for tests that need no training.

    integration/test_released_version3.py lists them.
    """
    from support.releases import unpack_release

    return build_once("stored_runs", lambda directory: unpack_release(3, directory))
