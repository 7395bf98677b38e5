import pandas as pd
import pytest
import tensorflow as tf

from asthma_tf.config.defaults import resolve_settings
from asthma_tf.data.examples import CachedAudio, Examples
from asthma_tf.encoders.kernels import Kernels
from asthma_tf.encoders.vggish import VGGish
from asthma_tf.errors import RunError
from asthma_tf.training import distribute


def mock_gpu(monkeypatch, compute_capability=(8, 6)):
    details = {"compute_capability": compute_capability}
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda device_type: ["gpu"])
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda device: details)


def test_batch_above_memory_limit_is_rejected_unless_cropped_or_on_gpu(monkeypatch):
    monkeypatch.setattr(distribute, "get_memory_limit_bytes", lambda: 16 * 10**9)
    audio = [CachedAudio("", None, seconds) for seconds in [600] * 3 + [5] * 50]
    examples, encoder = Examples(pd.DataFrame(), [audio], pd.DataFrame()), VGGish(1 / 64)
    uncropped_settings = resolve_settings({"data": "x", "crop_seconds": 0})
    distribute.validate_batch_memory(examples, encoder, resolve_settings({"data": "x"}))
    with pytest.raises(RunError, match="Lower --crop_seconds"):
        distribute.validate_batch_memory(examples, encoder, uncropped_settings)
    mock_gpu(monkeypatch)
    distribute.validate_batch_memory(examples, encoder, uncropped_settings)


@pytest.mark.parametrize(
    ("prefix", "mount", "name"), [("0::", "", "memory.max"), ("4:memory:", "memory", "memory.limit_in_bytes")]
)
def test_memory_limit_is_read_from_parent_cgroup(tmp_path, prefix, mount, name):
    job_directory = tmp_path / "sys/fs/cgroup" / mount / "slurm/job_7"
    (job_directory / "task_0").mkdir(parents=True)
    (job_directory / "task_0" / name).write_text("max\n")
    (job_directory / name).write_text("123456789\n")
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"{prefix}/slurm/job_7/task_0\n")
    assert distribute.get_memory_limit_bytes(tmp_path) == 123_456_789


def test_device_description_reports_unusable_gpu(monkeypatch):
    monkeypatch.setattr(distribute.shutil, "which", lambda name: None)
    assert distribute.describe_device() == "Device: CPU."
    monkeypatch.setattr(distribute.shutil, "which", lambda name: name)
    assert "gpu extra" in distribute.describe_device()


@pytest.mark.parametrize(("compute_capability", "dtype"), [((7, 5), tf.float32), ((8, 6), tf.bfloat16)])
def test_gpu_uses_default_kernels_and_bfloat16_if_supported(monkeypatch, compute_capability, dtype):
    mock_gpu(monkeypatch, compute_capability)
    precision = distribute.resolve_precision(resolve_settings({"data": "x"}))
    assert distribute.get_training_kernels(precision) == Kernels(dtype)


def test_yamnet_uses_float32_on_gpu_with_bfloat16(monkeypatch):
    mock_gpu(monkeypatch)
    assert distribute.resolve_precision(resolve_settings({"data": "x", "encoder": "yamnet"})) == "float32"
