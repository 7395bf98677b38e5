import numpy as np

from asthma_tf.audio import Clip
from asthma_tf.serving.attribution import Timeline, draw_timelines


def test_timelines_share_one_scale_and_omit_silent_frequencies():
    samples = np.sin(2000 * np.arange(32_000) / 16_000)
    starts, ends = np.arange(2), np.arange(1, 3)
    timelines = [
        Timeline(Clip("a.wav"), samples, starts, ends, np.array([contribution, 0.1]), "probability 0.80")
        for contribution in (1, -3)
    ]
    spectrogram, first_contributions, _, second_contributions = draw_timelines(timelines).axes
    assert first_contributions.get_ylim() == second_contributions.get_ylim()
    assert spectrogram.get_ylim()[1] < 1500
    assert "0.80" in spectrogram.get_title("left")
