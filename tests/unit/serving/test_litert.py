import numpy as np
from scipy import signal
from support import generate_waveform

from asthma_tf.serving.litert import LiteRTKernels


def test_spectrogram_matches_numpy_with_noise_floor():
    samples = generate_waveform(0.5)
    frames = np.lib.stride_tricks.sliding_window_view(samples, 400)[::160]
    window = signal.windows.hann(400, sym=False)
    expected = np.abs(np.fft.rfft(frames * window, 512)) ** 2 + 0.1**2 * np.sum(window**2)
    actual = LiteRTKernels(noise_floor=0.1).compute_spectrogram(samples, 400, 160, 512, lambda power: power)
    np.testing.assert_allclose(actual, expected, rtol=1e-4)
