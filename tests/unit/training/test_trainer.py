import numpy as np
import pytest

from asthma_tf.training.trainer import build_rate_schedule


@pytest.mark.parametrize("step_count", [1, 7, 40])
def test_rate_schedule_is_linear_warmup_then_half_cosine(step_count):
    peak_rate, steps = 3e-4, np.arange(0, step_count + 0.5, 0.5)  # training evaluates each step's midpoint
    progress = steps / step_count
    decay = (1 + np.cos(np.pi * (progress - 0.15) / 0.85)) / 2
    expected = peak_rate * np.where(progress < 0.15, progress / 0.15, decay)

    schedule = build_rate_schedule(peak_rate, step_count)
    actual = [float(schedule(step)) for step in steps.tolist()]
    np.testing.assert_allclose(actual, expected, atol=1e-6 * peak_rate)
