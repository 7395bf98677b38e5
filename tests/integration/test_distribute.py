"""Training on two logical devices, and on two worker processes on the loopback interface."""

import json
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
import tensorflow as tf
from support import ENVIRONMENT, read_table
from support.recipe_fits import FoldRunner, load_dataset

import asthma_tf
from asthma_tf.config.flags import format_arguments
from asthma_tf.training.input_pipeline import BatchSampler, WindowSource, build_training_dataset
from asthma_tf.training.recipes import PaperRecipe

# Runs `train`. Saves each local replica's weights when fit() returns, and logs the embedded recordings.
WORKER_SCRIPT = """
import runpy, sys
from asthma_tf import runtime
runtime.load_tensorflow()
import numpy as np, tensorflow as tf
from asthma_tf.training.scoring import FeatureStore
from asthma_tf.training.trainer import EpochCallback

weights_file, device_count = sys.argv.pop(1), int(sys.argv.pop(1))
compute_features = FeatureStore._compute_features

def log_and_compute_features(self, audio):
    with open(weights_file + ".embedded", "a") as file:
        file.writelines(f"{recording.audio_id} {recording.view}\\n" for recording in audio)
    compute_features(self, audio)

def save_replica_weights(self, logs=None):
    strategy, weights = self.model.distribute_strategy, self.model.get_trained_weights()
    copies = [strategy.experimental_local_results(weight.value) for weight in weights]
    np.save(weights_file, [np.concatenate(list(map(np.ravel, replica))) for replica in zip(*copies)])

FeatureStore._compute_features = log_and_compute_features
EpochCallback.on_train_end = save_replica_weights
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * device_count)
runpy.run_module("asthma_tf.train", run_name="__main__")
"""


@pytest.fixture(scope="module")
def flags(tiny_flags):
    # Adam turns a rounding error in a near-zero gradient into a full step, so the comparison needs few steps.
    return tiny_flags | {
        "ssl": "rr",
        "epochs": 3,
        "ssl_warmup": 2,
        "learning_rate": 1e-4,
        "head_learning_rate": 1e-4,
        "unit": "recording",
        "modality": ("speech",),
    }


@pytest.fixture(scope="module")
def reference_weights(flags):
    """The initial and final weights of one process that averages the gradients of two replicas."""
    runner = FoldRunner(load_dataset(flags))
    settings, examples = runner.plan.engine.settings, runner.plan.fits[0].examples
    train = examples.filter(examples.rows["split"] == "train")
    model = runner.plan.engine.get_classifier(PaperRecipe(runner.scorer)._fit_standardisers(train), [])
    model.class_weights.assign(2.0)  # half of each step is positive
    model.optimizer.learning_rate = settings.head_learning_rate
    variables = model.get_trained_weights()
    initial_weights = np.concatenate(list(map(np.ravel, variables)))
    sampler = BatchSampler(
        train.labels,
        train.rows["participant"].factorize()[0],
        8,
        True,
        0,
        replica_count=2,
        batches_per_step=2,
    )
    source = WindowSource(model.network, train.audio[0], settings.crop_seconds)
    batches = iter(build_training_dataset([source], sampler, np.zeros((len(train), 0))))
    for step in range(1, settings.epochs * sampler.steps_per_epoch + 1):
        ssl_weight = 0.1 * min(step / (settings.ssl_warmup * sampler.steps_per_epoch), 1) ** 3
        with tf.GradientTape() as tape:
            by_replica = [model.compute_loss_terms(next(batches)) for _ in range(2)]
            loss = sum(terms["supervised"] + ssl_weight * terms["ssl"] for terms in by_replica) / 2
        model.optimizer.apply(tape.gradient(loss, variables), variables)
    return initial_weights, np.concatenate(list(map(np.ravel, variables)))


def start_process(weights_file, device_count, flags, **environment):
    arguments = [str(weights_file), str(device_count), *format_arguments(flags)]
    return subprocess.Popen([sys.executable, "-c", WORKER_SCRIPT, *arguments], env=ENVIRONMENT | environment)


def start_workers(directory, flags, cache_directories=None):
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        addresses = [f"127.0.0.1:{listener.getsockname()[1]}" for listener in (first, second)]
    flags = flags | {"distribute": "multi_worker", "run_dir": directory / "run"}
    processes = []
    for rank, cache_directory in enumerate(cache_directories or [flags["cache_dir"]] * 2):
        tf_config = json.dumps({"cluster": {"worker": addresses}, "task": {"type": "worker", "index": rank}})
        worker_flags = flags | {"cache_dir": cache_directory}
        processes.append(start_process(directory / f"{rank}.npy", 1, worker_flags, TF_CONFIG=tf_config))
    return processes


def wait_for_exit_codes(processes):
    try:
        return [process.wait(240) for process in processes]
    finally:
        for process in processes:
            process.kill()


def assert_export_reproduces_predictions(run, predictions):
    scores = asthma_tf.load_model(run, allow_unfamiliar=True).score_files(predictions["path"])
    np.testing.assert_allclose(predictions["probability"], [score.probability for score in scores], atol=1e-4)


def assert_matches_single_process(run, replica_weights, reference_weights):
    initial, expected = reference_weights
    np.testing.assert_array_equal(replica_weights[0], replica_weights[1])
    assert np.linalg.norm(replica_weights[0] - expected) < 0.01 * np.linalg.norm(expected - initial)
    held_out = read_table(run / "recordings.csv").query("split in ['dev', 'test'] and modality == 'speech'")
    predictions = read_table(run / "predictions.csv")
    assert sorted(predictions["path"]) == sorted(held_out["path"])
    assert_export_reproduces_predictions(run, predictions)


def test_two_logical_devices_match_single_process(flags, reference_weights, tmp_path):
    run, weights_file = tmp_path / "run", tmp_path / "weights.npy"
    process = start_process(weights_file, 2, flags | {"distribute": "mirrored", "run_dir": run})
    assert wait_for_exit_codes([process]) == [0]
    assert_matches_single_process(run, np.load(weights_file), reference_weights)


def test_two_workers_divide_embedding_and_fine_tune_one_probe(flags, tmp_path):
    """The workers have separate caches, so they must exchange features."""
    flags = flags | {"head": "probe", "epochs": 1, "equalise": True}
    workers = start_workers(tmp_path, flags, [tmp_path / "cache0", tmp_path / "cache1"])
    assert wait_for_exit_codes(workers) == [0, 0]
    chief_recordings, worker_recordings = (
        set((tmp_path / f"{rank}.npy.embedded").read_text().splitlines()) for rank in (0, 1)
    )
    assert chief_recordings.isdisjoint(worker_recordings)
    assert abs(len(chief_recordings) - len(worker_recordings)) <= 2
    assert len(chief_recordings) > 2
    np.testing.assert_array_equal(np.load(tmp_path / "0.npy"), np.load(tmp_path / "1.npy"))
    predictions = read_table(tmp_path / "run/predictions.csv").query("split == 'test'")
    assert_export_reproduces_predictions(tmp_path / "run", predictions)


def test_two_workers_resume_after_one_is_killed(flags, reference_weights, tmp_path):
    run = tmp_path / "run"
    chief, worker = start_workers(tmp_path, flags)
    while chief.poll() is None and not (run / "history.csv").exists():
        time.sleep(0.001)
    worker.kill()
    assert 0 not in wait_for_exit_codes([chief, worker])
    assert not (run / "metrics.json").exists()

    assert wait_for_exit_codes(start_workers(tmp_path, flags)) == [0, 0]
    replica_weights = [np.load(tmp_path / f"{rank}.npy")[0] for rank in (0, 1)]
    assert_matches_single_process(run, replica_weights, reference_weights)
    assert [path.name for path in (run / "export").iterdir()] == ["1"]
    assert len(list(run.glob("tensorboard/events*"))) == 2  # one from each start of the chief
