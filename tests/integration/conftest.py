"""Runs that several test modules share. Each is trained once; copy one before modifying it."""

import pytest
from support import train_run
from support.releases import generate_visit_corpus
from support.run_matrix import COMMON_FLAGS, RUN_FLAGS

import asthma_tf


@pytest.fixture(scope="session")
def probe_run(build_once, probe_flags):
    return build_once("probe_run", lambda directory: train_run(directory, probe_flags))


@pytest.fixture(scope="session")
def paper_run(build_once, tiny_flags):
    return build_once("paper_run", lambda directory: train_run(directory, tiny_flags, ssl="rr", epochs=6))


@pytest.fixture(scope="session")
def multimodal_run(build_once, tiny_flags):
    flags = tiny_flags | {"modality": ("speech", "breath", "cough"), "batching": "same_class"}
    return build_once("multimodal_run", lambda directory: train_run(directory, flags))


@pytest.fixture(scope="session")
def predictor(paper_run):
    return asthma_tf.load_model(paper_run, allow_unfamiliar=True)


@pytest.fixture(scope="session")
def visit_corpus(build_once):
    return build_once("visit_corpus", generate_visit_corpus)


@pytest.fixture(scope="session")
def get_matrix_run(build_once, visit_corpus, cache_dir):
    """Returns a function from a key of `RUN_FLAGS` to the directory of that run."""

    def get_run_directory(name):
        flags = COMMON_FLAGS | RUN_FLAGS[name] | {"cache_dir": cache_dir}
        flags["data"] = visit_corpus / flags["data"]
        return build_once(name, lambda directory: train_run(directory, flags))

    return get_run_directory
