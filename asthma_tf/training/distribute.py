"""The devices, replicas and workers of a run, and the precision and memory that they support."""

import contextlib
import dataclasses
import shutil
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import tensorflow as tf

from asthma_tf.config.settings import Settings
from asthma_tf.data.examples import Examples
from asthma_tf.encoders.base import Encoder
from asthma_tf.encoders.kernels import Kernels, WinogradKernels
from asthma_tf.errors import RunError
from asthma_tf.model import network
from asthma_tf.runtime import get_worker_rank
from asthma_tf.training.input_pipeline import VIEW_COUNT, disable_autograph

_OVERHEAD_BYTES = 2 * 10**9  # the memory that training needs in addition to a batch


@dataclasses.dataclass(frozen=True)
class Cluster:
    strategy: tf.distribute.Strategy
    rank: int = 0  # 0 for the chief
    worker_count: int = 1

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    @property
    def replica_count(self) -> int:
        return int(self.strategy.num_replicas_in_sync)

    @property
    def local_device_count(self) -> int:
        return self.replica_count // self.worker_count

    def map_on_devices(self, function: Callable[..., Any], arguments: Sequence[tuple]) -> Sequence[tf.Tensor]:
        """Calls `function` on each local device with its tuple of `arguments`, and returns the results."""
        per_replica = self.strategy.experimental_distribute_values_from_function(
            lambda replica: arguments[replica.replica_id_in_sync_group % self.local_device_count]
        )
        results = self.strategy.run(disable_autograph(function), per_replica)
        return self.strategy.experimental_local_results(results)

    def gather_values(self, values: np.ndarray) -> np.ndarray:
        """Returns every worker's `values`, with shape [workers, *values.shape]."""
        by_worker = np.zeros((self.worker_count, *values.shape))
        by_worker[self.rank] = values
        return self.sum_over_workers(by_worker)

    def distribute_dataset(self, build_dataset: Callable[[slice], tf.data.Dataset]) -> Any:
        """Calls `build_dataset` with this worker's slice of the replicas. Its batches are never split."""
        replicas = slice(self.rank * self.local_device_count, (self.rank + 1) * self.local_device_count)
        if self.replica_count == 1:
            return build_dataset(replicas)
        return self.strategy.distribute_datasets_from_function(lambda _: build_dataset(replicas))

    def sum_over_workers(self, values: np.ndarray) -> np.ndarray:
        if self.worker_count == 1:
            return values
        first_local_id = self.rank * self.local_device_count
        per_replica = self.strategy.experimental_distribute_values_from_function(
            lambda replica: tf.constant(values * (replica.replica_id_in_sync_group == first_local_id))
        )
        return self.strategy.reduce("SUM", per_replica, axis=None).numpy()

    def is_equal_across_workers(self, text: str) -> bool:
        return not np.ptp(self.gather_values(np.array([zlib.crc32(text.encode(errors="replace"))])))

    def synchronise_workers(self) -> None:
        self.sum_over_workers(np.zeros(1))


def connect_cluster(mode: str) -> Cluster:
    """Blocks until every worker has connected. Call it before any other TensorFlow operation."""
    if mode == "off":
        return Cluster(tf.distribute.get_strategy())
    if mode == "mirrored":
        devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
        return Cluster(tf.distribute.MirroredStrategy(devices))
    rank, worker_count = get_worker_rank()
    return Cluster(tf.distribute.MultiWorkerMirroredStrategy(), rank, worker_count)


@contextlib.contextmanager
def translate_runtime_errors() -> Iterator[None]:
    """Re-raises TensorFlow's network, memory and file system errors as OSError."""
    try:
        yield
    except (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.DeadlineExceededError) as error:
        raise ConnectionError("Lost the connection to another worker. Restart all workers.") from error
    except tf.errors.ResourceExhaustedError as error:
        cause = error.message.strip().splitlines()[-1][:200]
        raise OSError(f"Out of memory or disk space: {cause}") from error
    except tf.errors.NotFoundError as error:
        raise FileNotFoundError("A file was removed during the run. Was --cache_dir cleared?") from error


def describe_device() -> str:
    if gpus := _get_gpu_details():
        return f"Device: {', '.join(gpu.get('device_name', 'GPU') for gpu in gpus)}."
    if shutil.which("nvidia-smi"):
        return (
            "Device: CPU. NVIDIA's driver is installed, but TensorFlow can use no GPU. Install the gpu extra "
            "(pip install '.[gpu]'), and check CUDA_VISIBLE_DEVICES. TF_CPP_MIN_LOG_LEVEL=0 shows the cause."
        )
    return "Device: CPU."


def has_bfloat16() -> bool:
    if gpus := _get_gpu_details():
        return all(gpu.get("compute_capability", (0, 0)) >= (8, 0) for gpu in gpus)
    with contextlib.suppress(OSError):
        return bool({"amx_bf16", "avx512_bf16"} & set(Path("/proc/cpuinfo").read_text().split()))
    return False


def resolve_precision(settings: Settings) -> str:
    if settings.precision != "auto":
        return settings.precision
    encoder_class = network.get_encoder_class(settings.encoder)
    # A probe is fitted to float32 features, from which some encoders' bfloat16 features differ too much.
    is_compatible = encoder_class.supports_bfloat16 or not settings.recipe.starts_from_probe
    return "bfloat16" if is_compatible and has_bfloat16() else "float32"


def get_training_kernels(precision: str) -> Kernels:
    kernels_class = Kernels if tf.config.get_visible_devices("GPU") else WinogradKernels
    return kernels_class(tf.bfloat16 if precision == "bfloat16" else tf.float32)


def validate_batch_memory(train: Examples, encoder: Encoder, settings: Settings) -> None:
    """Raises RunError if a batch of the longest examples exceeds main memory. A GPU has separate memory."""
    if settings.freeze_encoder or tf.config.get_visible_devices("GPU"):
        return
    seconds = np.array([[audio.seconds if audio else 0 for audio in column] for column in train.audio])
    seconds = np.minimum(seconds, settings.crop_seconds or np.inf)
    windows_per_example = np.ceil(seconds * encoder.frames_per_second / encoder.window_frames).sum(axis=0)
    step_size = settings.batch_size * settings.batches_per_step
    window_count = np.resize(np.sort(windows_per_example)[::-1], step_size).sum()
    if settings.needs_views:
        window_count *= 1 + VIEW_COUNT
    peak_bytes = _OVERHEAD_BYTES + window_count * encoder.training_bytes_per_window * settings.width
    if peak_bytes > (limit_bytes := get_memory_limit_bytes()):
        raise RunError(
            f"A batch of the longest recordings ({window_count:.0f} windows) needs about "
            f"{peak_bytes / 1e9:.0f} GB, and the memory limit is {limit_bytes / 1e9:.0f} GB. "
            "Lower --crop_seconds or --batch_size."
        )


def get_memory_limit_bytes(root: Path = Path("/")) -> int:
    """Returns the minimum of total memory and the limits of this cgroup and its parents, which SLURM sets."""
    limits = [psutil.virtual_memory().total]
    cgroup_file = root / "proc/self/cgroup"
    for line in cgroup_file.read_text().splitlines() if cgroup_file.exists() else []:
        _, controllers, cgroup = line.split(":", 2)
        is_version1 = "memory" in controllers.split(",")
        mount, name = ("memory", "memory.limit_in_bytes") if is_version1 else ("", "memory.max")
        for directory in [Path(cgroup), *Path(cgroup).parents]:
            limit_file = root / "sys/fs/cgroup" / mount / directory.relative_to("/") / name
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                limits.append(int(limit_file.read_text()))
    return min(limits)


def _get_gpu_details() -> list[dict[str, Any]]:
    return list(map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU")))
