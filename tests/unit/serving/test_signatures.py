"""The NumPy validation, `compute_status_code` and its LiteRT conversion all return the expected status."""

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from hypothesis import given
from hypothesis import strategies as st
from support import generate_waveform
from support.native_audio import load_native_samples

from asthma_tf.audio import validation
from asthma_tf.audio.decoding import load_array
from asthma_tf.errors import UnusableAudio
from asthma_tf.serving import signatures


def get_numpy_status(samples, rate):
    try:
        load_array(samples, rate)
    except UnusableAudio as error:
        return error.reason
    return "ok"


@pytest.fixture(scope="module")
def compute_statuses():
    """Returns a function from samples and a rate to the set of the three implementations' statuses."""
    specs = [tf.TensorSpec([None], name="samples"), tf.TensorSpec([], tf.int32, name="rate_hz")]
    module = tf.Module()
    module.status = tf.function(signatures.compute_status_code, input_signature=specs, autograph=False)
    function = module.status.get_concrete_function()
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function], module)
    litert_runner = Interpreter(model_content=converter.convert()).get_signature_runner()

    def compute_status_set(samples, rate=16_000):
        samples, rate = np.asarray(samples, np.float32), np.array(rate, np.int32)
        (litert_code,) = litert_runner(samples=samples, rate_hz=rate).values()
        codes = [module.status(samples, rate), litert_code]
        return {get_numpy_status(samples, rate), *(validation.STATUSES[int(code)] for code in codes)}

    return compute_status_set


def test_each_input_returns_expected_status(compute_statuses):
    cases = [
        ("empty", [], 16_000),
        ("ok", generate_waveform(0.3), 16_000),
        ("ok", generate_waveform(0.3, 11_025), 11_025),
        ("too_short", generate_waveform(0.3)[1:], 16_000),
        ("too_short", [0.5], 16_000),
        ("empty", [], 0),
        ("too_long", np.resize(generate_waveform(), 4000 * validation.MAX_SECONDS + 1), 4000),
        *(("bad_rate", generate_waveform(), rate) for rate in (0, -8000, 3999, 192_001, 2**31 - 1)),
        *(
            ("non_finite", np.insert(generate_waveform(), 77, value), 16_000)
            for value in (np.nan, np.inf, -np.inf)
        ),
        ("out_of_range", generate_waveform() * 32768, 16_000),
        ("silent", np.zeros(16_000), 16_000),
        ("silent", np.full(16_000, 0.2), 16_000),
    ]
    for expected, samples, rate in cases:
        assert compute_statuses(samples, rate) == {expected}


@given(
    bit_depth=st.sampled_from([8, 12, 16, 24]),
    noise_steps=st.sampled_from([0, 0.2, 0.6, 1.5, 4]),
    offset=st.sampled_from([0, 0.01, -0.3]),
    click_count=st.integers(0, 6),
    click_seconds=st.sampled_from([1e-5, 1e-3, 5e-3]),
    padding_seconds=st.sampled_from([0, 3]),
    rate=st.sampled_from([4000, 16_000, 44_100]),
)
def test_muted_microphone_returns_silent_status(
    compute_statuses, bit_depth, noise_steps, offset, click_count, click_seconds, padding_seconds, rate
):
    rng = np.random.default_rng(click_count)
    step = 2.0 ** (1 - bit_depth)
    muted = offset + step * rng.normal(0, min(noise_steps, 1.5) if bit_depth == 8 else noise_steps, 3 * rate)
    time = np.arange(rate // 5) / rate
    for click_index in range(click_count):
        start = int((0.4 * click_index + rng.uniform(0, 0.1)) * rate)
        muted[start : start + len(time)] += (
            0.6 * np.exp(-time / click_seconds) * np.cos(2 * np.pi * 900 * time)
        )
    assert compute_statuses(np.pad(np.round(muted / step) * step, (padding_seconds * rate, 0)), rate) == {
        "silent"
    }


def test_low_amplitude_or_short_signal_is_not_silent(compute_statuses):
    rng = np.random.default_rng(0)
    white_noise = rng.normal(0, 2**-15, 48_000)
    breath = np.pad(rng.normal(0, 6 * 2**-15, 8000), 20_000)
    cough = np.pad(rng.normal(0, 0.2, 1200), 23_400)
    pure_tone = 0.1 * np.sin(np.arange(48_000) / 10)
    for samples in (white_noise + breath, cough, pure_tone / 100, np.round(pure_tone * 128) / 128):
        assert compute_statuses(samples) == {"ok"}


def test_lowest_level_real_recordings_are_valid_after_12_db_attenuation(compute_statuses, real_data):
    for pattern in ("*8o62/counting-normal.wav", "*Yqg1/breathing-deep.wav", "*9DI3/breathing-deep.wav"):
        (path,) = real_data.glob(f"coswara/Extracted_data/*/{pattern}")
        samples, rate = load_native_samples(path)
        for attenuated in (samples, samples / 4, np.round(samples * 8192) / 32768):
            assert compute_statuses(attenuated, rate) == {"ok"}
