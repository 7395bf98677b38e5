import subprocess
import sys

import pytest
from support import ENVIRONMENT, build_command
from support.audio_formats import write_sparse_wav

from asthma_tf.audio.validation import MAX_SECONDS


@pytest.mark.skipif(sys.platform != "linux", reason="prlimit requires Linux")
def test_maximum_duration_is_scored_and_longer_is_rejected_under_memory_limit(tmp_path, paper_run):
    """As float32 at its native rate, the shorter file alone would use 1.4 GB."""
    paths = [write_sparse_wav(tmp_path / f"{factor}.wav", factor * MAX_SECONDS, 192_000) for factor in (1, 5)]
    command = ["prlimit", f"--data={2 * 10**9}", *build_command("predict", *paths, model=paper_run)]
    threads = {"TF_NUM_INTRAOP_THREADS": "2", "TF_NUM_INTEROP_THREADS": "2", "OPENBLAS_NUM_THREADS": "1"}
    result = subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT | threads)
    statuses = [line.split(",")[1] for line in result.stdout.splitlines()]
    assert statuses == ["status", "ok", "too_long"], result.stderr
