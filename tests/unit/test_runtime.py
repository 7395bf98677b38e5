import json
import time

import pytest

from asthma_tf import runtime
from asthma_tf.errors import SettingsError


def test_map_in_threads_preserves_order_and_bounds_prefetching(recwarn):
    started_items = []

    def compute_square(item):
        started_items.append(item)
        return item * item

    results = runtime.map_in_threads(compute_square, range(10_000), buffer_size=4)
    assert [next(results) for _ in range(6)] == [0, 1, 4, 9, 16, 25]
    time.sleep(0.1)
    assert len(started_items) <= 12
    results.close()
    assert not recwarn.list


def test_chief_is_ranked_before_workers(monkeypatch):
    cluster = {"worker": ["a:1", "b:1"], "chief": ["c:1"]}
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": {"type": "worker", "index": 0}}))
    assert runtime.get_worker_rank() == (1, 3)


def test_empty_tf_config_is_rejected(monkeypatch):
    monkeypatch.setenv("TF_CONFIG", "{}")
    with pytest.raises(SettingsError, match="TF_CONFIG"):
        runtime.get_worker_rank()
