"""Compares the outputs and the speed of the Whisper and wav2vec 2.0 encoders with transformers on PyTorch.

    python -m benchmarks.transformer_peers compare ENCODER WEIGHTS FILE...   # each layer's maximum difference
    python -m benchmarks.transformer_peers speed [whisper] [wav2vec2]
    python -m benchmarks.transformer_peers fixture    # writes tests/support/wav2vec2_reference.npz

For `speed`, both libraries compute each layer's mean and deviation from samples in memory, in float32.
transformers runs all layers, on unpadded batches of clips of similar length. asthma_tf uses its defaults:
the first blocks only, with pause removal and equalisation.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from asthma_tf import console, runtime
from asthma_tf.audio import SAMPLE_RATE_HZ, Clip
from asthma_tf.audio.decoding import load_file
from asthma_tf.config import registry
from asthma_tf.config.defaults import resolve_settings
from benchmarks.measurement import get_data_directory, measure_command

STEP_SAMPLES = 320
OVERLAP_SAMPLES = 80  # a wav2vec 2.0 frame's length minus STEP_SAMPLES
BATCH_SECONDS = 32
TINY_CONFIG = {"conv_dim": [6] * 7, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
TINY_CONFIG |= {"intermediate_size": 12, "num_conv_pos_embeddings": 32, "num_conv_pos_embedding_groups": 2}
LARGE_OVERRIDES = {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True}


class ReferenceEncoder:
    def __init__(self, weights: str) -> None:
        import torch
        import transformers

        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
        self.torch = torch
        self.extractor = transformers.AutoFeatureExtractor.from_pretrained(weights)
        self.model = transformers.AutoModel.from_pretrained(weights, dtype=torch.float32).eval()
        is_whisper = self.model.config.model_type == "whisper"
        self.positions = self.model.encoder.embed_positions if is_whisper else None

    def compute_states(self, clips: list[np.ndarray]) -> list:
        """Returns each layer's [clips, steps, features]. The clips must have equal lengths."""
        inputs = self.extractor(clips, sampling_rate=SAMPLE_RATE_HZ, padding=False, return_tensors="pt")
        with self.torch.inference_mode():
            if self.positions is None:
                outputs = self.model(inputs.input_values, output_hidden_states=True)
                return [*outputs.hidden_states[:-1], outputs.last_hidden_state]
            # transformers requires 30 s of input, so the position table is truncated to the clips' length.
            encoder, steps = self.model.encoder, inputs.input_features.shape[2] // 2
            encoder.embed_positions = self.torch.nn.Embedding.from_pretrained(self.positions.weight[:steps])
            encoder.config.max_source_positions = steps
            return encoder(inputs.input_features, output_hidden_states=True).hidden_states


def compute_states(encoder_name: str, weights: str, samples: np.ndarray) -> list[np.ndarray]:
    runtime.load_tensorflow()
    from asthma_tf.model.network import get_encoder_class

    encoder = get_encoder_class(encoder_name).create(weights, 1.0, Path(tempfile.gettempdir()))
    outputs = encoder.layer_outputs(*encoder.to_windows(encoder.frames(samples)))
    return [output.values[0].numpy() for output in outputs]


def compare_states(encoder_name: str, weights: str, *paths: str) -> None:
    """Compares the first 10 s of each file. Each library uses its own front end."""
    reference, differences = ReferenceEncoder(weights), []
    overlap = OVERLAP_SAMPLES if encoder_name == "wav2vec2" else 0
    for path in paths:
        samples = load_file(Clip(path)).samples[: 10 * SAMPLE_RATE_HZ]
        samples = samples[: (len(samples) // STEP_SAMPLES - 1) * STEP_SAMPLES + overlap]
        actual_states = compute_states(encoder_name, weights, samples)
        pairs = zip(actual_states, reference.compute_states([samples]), strict=True)
        differences.append([np.abs(actual - expected[0].numpy()).max() for actual, expected in pairs])
    for index, difference in enumerate(np.max(differences, axis=0)):
        print(f"layer {index}: {difference:.1e}")


def write_fixture() -> None:
    """Writes small models with random weights, a waveform, and its hidden states in transformers."""
    import torch
    import transformers

    sample_count = 24 * STEP_SAMPLES + OVERLAP_SAMPLES
    samples = np.random.default_rng(0).normal(0.02, 0.1, sample_count).astype(np.float32)
    arrays = {"samples": samples}
    for name, family, overrides in [
        ("wav2vec2", "wav2vec2", {}),
        ("hubert-large", "hubert", LARGE_OVERRIDES),
        ("wavlm", "wavlm", {"num_buckets": 16, "max_bucket_distance": 20}),
        ("wavlm-large", "wavlm", LARGE_OVERRIDES),
    ]:
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **TINY_CONFIG | overrides)
        model = transformers.AutoModel.from_config(config)
        for weight in model.parameters():
            torch.nn.init.normal_(weight, std=0.4)
        with tempfile.TemporaryDirectory() as directory:
            model.save_pretrained(directory)
            transformers.Wav2Vec2FeatureExtractor().save_pretrained(directory)
            arrays[f"{name}/states"] = np.concatenate(ReferenceEncoder(directory).compute_states([samples]))
            arrays[f"{name}/model.safetensors"] = np.fromfile(f"{directory}/model.safetensors", np.uint8)
            config_json = json.dumps(json.loads(Path(directory, "config.json").read_text()))
            arrays[f"{name}/config.json"] = np.frombuffer(config_json.encode(), np.uint8)
    np.savez_compressed(Path(__file__).parents[1] / "tests/support/wav2vec2_reference.npz", **arrays)


def load_clips(length: str) -> list[np.ndarray]:
    """Returns 160 s of SVD's sentences: separately if `length` is "short", or else in clips of 10 s."""
    paths = sorted((get_data_directory() / "svd/audio").glob("*.flac"))[:80]
    sentences = [load_file(Clip(str(path))).samples for path in paths]
    if length == "short":
        return sorted(sentences, key=len)
    return list(np.resize(np.concatenate(sentences), (16, 10 * SAMPLE_RATE_HZ)))


def time_transformers(encoder_name: str, clips: list[np.ndarray]) -> float:
    reference = ReferenceEncoder(registry.ENCODERS[encoder_name].weights)
    reference.compute_states([clips[0][: 50 * STEP_SAMPLES]])
    batch_size = BATCH_SECONDS * SAMPLE_RATE_HZ // len(clips[len(clips) // 2])
    start_time = time.perf_counter()
    for start in range(0, len(clips), batch_size):
        batch = clips[start : start + batch_size]
        # Resizing to the mean length excludes the cost of padding.
        step_count = round(np.mean([len(clip) for clip in batch]) / STEP_SAMPLES)
        for state in reference.compute_states([np.resize(clip, step_count * STEP_SAMPLES) for clip in batch]):
            state.mean(1), state.std(1)
    return time.perf_counter() - start_time


def time_asthma_tf(encoder_name: str, clips: list[np.ndarray]) -> float:
    runtime.load_tensorflow()
    from asthma_tf.encoders.kernels import ScoringKernels
    from asthma_tf.model import inference_graph, preprocessing
    from asthma_tf.model.network import build_network

    reference_spectrum = tuple(preprocessing.compute_band_spectrum(clips[0]).numpy().tolist())
    network = build_network(resolve_settings({"data": ".", "encoder": encoder_name}), 1, reference_spectrum)
    graph = inference_graph.InferenceGraph(network, ScoringKernels())
    inference_graph.compute_recording_features(graph, 0, [inference_graph.compute_windows(graph, clips[0])])
    start_time = time.perf_counter()
    windows = runtime.map_in_threads(lambda clip: inference_graph.compute_windows(graph, clip), clips, 32)
    list(inference_graph.stream_features(graph, 0, windows))
    return time.perf_counter() - start_time


TIMERS = {"asthma_tf": time_asthma_tf, "transformers": time_transformers}


def print_elapsed_seconds(library: str, encoder_name: str, length: str) -> None:
    print(TIMERS[library](encoder_name, load_clips(length)))


def compare_speed(*encoder_names: str) -> None:
    rows = []
    for name in encoder_names or ("whisper", "wav2vec2"):
        for length in ("short", "long"):
            seconds, baseline_seconds = (
                float(
                    measure_command("benchmarks.transformer_peers", "time_one", library, name, length).output
                )
                for library in TIMERS
            )
            speedup = baseline_seconds / seconds
            rows.append([name, length, f"{seconds:.1f}", f"{baseline_seconds:.1f}", f"{speedup:.2f}x"])
    print(console.format_table(["Encoder", "Clips", "asthma_tf, s", "PyTorch, s", "Speedup"], rows))


COMMANDS = {
    "compare": compare_states,
    "speed": compare_speed,
    "fixture": write_fixture,
    "time_one": print_elapsed_seconds,  # the subprocess of `speed`
}

if __name__ == "__main__":
    COMMANDS[sys.argv[1]](*sys.argv[2:])
