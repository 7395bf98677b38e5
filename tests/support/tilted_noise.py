"""Synthetic recordings whose spectral tilt depends on the label and on the site."""

import numpy as np
import pandas as pd

from support import encode_audio


def generate_tilted_noise(seed, label=0, site_tilt=0.0):
    """Returns 1 s of amplitude-modulated noise. `label` and `site_tilt` both attenuate high frequencies."""
    rng, frequencies_hz = np.random.default_rng(seed), np.arange(8001) + 200
    tilt = 0.7 * label + site_tilt + rng.normal(0, 0.05)
    noise = np.fft.irfft(np.fft.rfft(rng.normal(size=16_000)) / frequencies_hz**tilt)
    return np.float32(0.05 * noise / noise.std() * (1.5 + np.sin(np.arange(16_000) / 1000)))


def generate_tilted_corpus(directory, seeds, site_tilt=0.0, positive_encoding=None):
    """Returns a manifest with one person per seed. Odd seeds are positive.

    `positive_encoding` holds the keywords of `encode_audio` for the positives. The default is WAV.
    """
    rows = []
    for seed in seeds:
        label = seed % 2
        encoding = positive_encoding if label and positive_encoding else {}
        samples = generate_tilted_noise(seed, label, site_tilt)
        rows.append((encode_audio(directory / f"{seed}.audio", samples, **encoding), f"n{seed}", label))
    return pd.DataFrame(rows, columns=["path", "participant", "asthma"])
