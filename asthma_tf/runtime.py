"""Process setup and concurrency: TensorFlow's environment, this worker's rank, and worker pools."""

import contextlib
import gc
import json
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from pathlib import Path

import psutil

from asthma_tf.errors import RunError, SettingsError

# For commands and their workers. Importing TensorFlow creates millions of objects, so it saves a second.
GC_THRESHOLD = 100_000
# More threads would only contend for the GIL, and each process loads a separate copy of TensorFlow.
_MAX_WORKERS = 4


@contextlib.contextmanager
def preserve_root_logger() -> Iterator[None]:
    """Prevents absl, which TensorFlow logs through, from configuring a root logger that has no handler."""
    null_handler = logging.NullHandler()
    logging.root.addHandler(null_handler)
    try:
        yield
    finally:
        logging.root.removeHandler(null_handler)


def disable_tf32() -> None:
    """Disables TF32, which on recent GPUs would change cached features and fail the export's score check."""
    import tensorflow as tf

    tf.config.experimental.enable_tensor_float_32_execution(False)


@contextlib.contextmanager
def disable_graph_optimisation() -> Iterator[None]:
    """Disables Grappler for a graph that runs once. Optimising it would take three times as long as that."""
    import tensorflow as tf

    name = "disable_meta_optimizer"
    was_disabled = tf.config.optimizer.get_experimental_options()[name]
    tf.config.optimizer.set_experimental_options({name: True})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({name: was_disabled})


def load_tensorflow() -> None:
    """Sets up TensorFlow, and must precede any import of it. It takes seconds, so validate input first."""
    if "tensorflow" in sys.modules:
        return
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    # cuDNN would autotune again for each new window count, which changes on most steps.
    os.environ.setdefault("TF_CUDNN_USE_AUTOTUNE", "0")
    # TensorFlow enables oneDNN by default only on recent Intel CPUs, but it is also faster on AMD CPUs.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    if os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") != "3":
        return

    with suppress_native_stderr():
        import tensorflow as tf

        tf.config.list_physical_devices()
    tf.get_logger().setLevel("ERROR")


@contextlib.contextmanager
def suppress_native_stderr() -> Iterator[None]:
    """Discards writes to file descriptor 2, where TensorFlow and LiteRT log regardless of the log level."""
    sys.stderr.flush()
    saved_descriptor = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as null_device:
            os.dup2(null_device.fileno(), 2)
        yield
    finally:
        os.dup2(saved_descriptor, 2)
        os.close(saved_descriptor)


def get_worker_rank() -> tuple[int, int]:
    """Returns this worker's rank, which is 0 for the chief, and the worker count."""
    try:
        tf_config = json.loads(os.environ["TF_CONFIG"])
        cluster, task = tf_config["cluster"], tf_config["task"]
        tasks = [(kind, index) for kind in ("chief", "worker") for index in range(len(cluster.get(kind, [])))]
        return tasks.index((task["type"], task["index"])), len(tasks)
    except (KeyError, ValueError, TypeError, AttributeError) as error:
        example = {"cluster": {"worker": ["one:2222", "two:2222"]}, "task": {"type": "worker", "index": 0}}
        raise SettingsError(
            f"--distribute=multi_worker needs a valid TF_CONFIG, such as '{json.dumps(example)}'."
        ) from error


def is_chief(distribute: str) -> bool:
    return distribute != "multi_worker" or get_worker_rank()[0] == 0


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], buffer_size: int = 8
) -> Iterator[Result]:
    """Yields the results in order, and computes at most `buffer_size` of them in advance."""
    with ThreadPoolExecutor(_get_worker_count()) as executor:
        yield from executor.map(function, items, buffersize=buffer_size)


def map_in_processes[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Yields the results, which should be small, in order. Processes start slowly, but avoid the GIL."""
    import joblib
    from joblib.externals.loky import get_reusable_executor

    pool = joblib.Parallel(
        _get_worker_count(), "loky", return_as="generator", batch_size=32, initializer=_initialise_worker
    )
    try:
        yield from pool(map(joblib.delayed(function), items))
    except BrokenExecutor as error:
        raise RunError("An audio worker died, possibly out of memory. Free memory and retry.") from error
    finally:
        # Each idle worker would otherwise keep TensorFlow in memory.
        get_reusable_executor(reuse=True).shutdown(kill_workers=True)


def _get_worker_count() -> int:
    import joblib  # imported lazily, because it imports NumPy, which --help does not need

    return min(joblib.cpu_count(), _MAX_WORKERS)  # joblib respects CPU affinity and cgroup quotas


def _initialise_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent process handles Ctrl-C
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    gc.set_threshold(GC_THRESHOLD)
    os.environ.update(TF_NUM_INTRAOP_THREADS="1", TF_NUM_INTEROP_THREADS="1", CUDA_VISIBLE_DEVICES="-1")


def _exit_with_parent() -> None:
    """Exits when the parent process does, so that a killed run leaves no orphaned worker."""
    if parent := psutil.Process().parent():
        parent.wait()
    os._exit(1)
