"""Baselines in Keras, PyTorch and librosa, which the other benchmarks run as subprocesses.

Each prints its elapsed seconds, excluding imports and one warm-up call.
"""

import pickle
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

STAGE_FILTER_COUNTS = [[64], [128], [256, 256], [512, 512]]


def build_keras_vggish():
    # The baseline uses the same TensorFlow settings, since oneDNN accelerates it too.
    from asthma_tf import runtime

    runtime.load_tensorflow()
    import keras

    layers = [keras.Input((96, 64, 1))]
    for filter_counts in STAGE_FILTER_COUNTS:
        layers += [
            keras.layers.Conv2D(count, 3, padding="same", activation="relu") for count in filter_counts
        ]
        layers.append(keras.layers.MaxPool2D())
    dense = [keras.layers.Dense(4096, "relu"), keras.layers.Dense(4096, "relu"), keras.layers.Dense(128)]
    return keras.Sequential([*layers, keras.layers.Flatten(), *dense])


def pad_recordings(recordings: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Returns windows [batch * max_length, 96, 64], and the matrix that averages the unpadded ones."""
    max_length = max(map(len, recordings))
    padded = [np.pad(windows, [(0, max_length - len(windows)), (0, 0), (0, 0)]) for windows in recordings]
    mask = np.concatenate([np.arange(max_length) < len(windows) for windows in recordings])
    return np.concatenate(padded), _build_pooling_matrix([max_length] * len(recordings), mask)


def pack_recordings(recordings: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    return np.concatenate(recordings), _build_pooling_matrix(list(map(len, recordings)), True)


def _build_pooling_matrix(window_counts: list[int], mask: np.ndarray | bool) -> np.ndarray:
    """Returns [batch, windows], in which each row averages one recording's windows."""
    membership = np.repeat(np.eye(len(window_counts), dtype=np.float32), window_counts, axis=1) * mask
    return membership / membership.sum(axis=1, keepdims=True)


def build_keras_train_step() -> Callable:
    """Implements the paper's recipe with built-in layers and Adam, in float32."""
    encoder = build_keras_vggish()
    import keras
    import tensorflow as tf

    from asthma_tf.model import losses
    from asthma_tf.tasks import BINARY

    head = keras.Sequential([keras.Input((128,)), keras.layers.Dense(96, "relu"), keras.layers.Dense(1)])
    weights = encoder.trainable_weights + head.trainable_weights
    optimizer = keras.optimizers.Adam(1e-5)

    @tf.function(input_signature=[tf.TensorSpec(shape) for shape in ([None, 96, 64], [8, None], [8])])
    def train_step(windows, pooling_matrix, labels):
        with tf.GradientTape() as tape:
            embedding = pooling_matrix @ encoder(windows[..., None])
            rr_loss = losses.compute_rr_loss(losses.Step(embedding, labels, (), 0.005, ()))["loss"]
            loss = BINARY.compute_loss(labels, head(embedding)[:, 0], 3.0) + 0.1 * rr_loss
        optimizer.apply(tape.gradient(loss, weights), weights)
        return loss

    return train_step


def build_torch_train_step(use_bfloat16: bool) -> Callable:
    """Implements the same recipe with PyTorch's optimisations: channels last and fused Adam."""
    import torch
    from torch import nn

    layers, input_channels = [], 1
    for filter_counts in STAGE_FILTER_COUNTS:
        for output_channels in filter_counts:
            layers += [nn.Conv2d(input_channels, output_channels, 3, padding=1), nn.ReLU(inplace=True)]
            input_channels = output_channels
        layers.append(nn.MaxPool2d(2))
    dense = [nn.Linear(12_288, 4096), nn.ReLU(), nn.Linear(4096, 4096), nn.ReLU(), nn.Linear(4096, 128)]
    encoder = nn.Sequential(*layers, nn.Flatten(), *dense).to(memory_format=torch.channels_last)
    head = nn.Sequential(nn.Linear(128, 96), nn.ReLU(), nn.Linear(96, 1))
    optimizer = torch.optim.Adam([*encoder.parameters(), *head.parameters()], 1e-5, fused=True)
    compute_supervised_loss = nn.BCEWithLogitsLoss(pos_weight=torch.tensor(3.0))

    def train_step(*arrays):
        windows, pooling_matrix, labels = map(torch.from_numpy, arrays)
        with torch.autocast("cpu", torch.bfloat16, use_bfloat16):
            features = encoder(windows[:, None].contiguous(memory_format=torch.channels_last))
        embedding = pooling_matrix @ features.float()
        first_half, second_half = (nn.functional.normalize(half, dim=0) for half in embedding.chunk(2))
        errors = (first_half.T @ second_half - torch.eye(128)) ** 2
        rr_loss = 0.995 * errors.trace() + 0.005 * errors.sum()
        loss = compute_supervised_loss(head(embedding)[:, 0], labels) + 0.1 * rr_loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return train_step


def compute_librosa_log_mel(path: Path) -> np.ndarray:
    import librosa

    samples, _ = librosa.load(path, sr=16_000)
    mel_options = {"n_mels": 64, "fmin": 125, "fmax": 7500, "htk": True, "norm": None}
    mel = librosa.feature.melspectrogram(
        y=samples, sr=16_000, n_fft=512, win_length=400, hop_length=160, center=False, power=1, **mel_options
    )
    return np.log(mel.T + 0.01)


def build_workload(name: str, input_path: Path, *options: str) -> tuple[Callable, list]:
    """Returns the function to time, and the items to call it on."""
    if name == "prepare":
        paths = sorted(input_path.glob("*.wav"))
        return lambda path: np.save(path.with_suffix(".npy"), compute_librosa_log_mel(path)), paths
    if name == "predict":
        encoder = build_keras_vggish()

        def embed_file(path: Path) -> np.ndarray:
            frames = compute_librosa_log_mel(path)
            windows = np.pad(frames, [(0, -len(frames) % 96), (0, 0)]).reshape(-1, 96, 64, 1)
            return encoder.predict_on_batch(windows).mean(axis=0)

        return embed_file, sorted(input_path.glob("*.wav"))[: int(options[0])]
    layout, precision = options
    use_bfloat16 = precision == "bfloat16"
    train_step = build_keras_train_step() if name == "keras" else build_torch_train_step(use_bfloat16)
    collate = pad_recordings if layout == "padded" else pack_recordings
    batches = [(*collate(recordings), labels) for recordings, labels in pickle.loads(input_path.read_bytes())]
    return lambda batch: float(train_step(*batch)), batches


if __name__ == "__main__":
    process_item, items = build_workload(sys.argv[1], Path(sys.argv[2]), *sys.argv[3:])
    process_item(items[0])
    start_time = time.perf_counter()
    for item in items:
        process_item(item)
    print(time.perf_counter() - start_time)
