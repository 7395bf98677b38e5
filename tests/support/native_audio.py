"""Decodes a file without resampling it, as a client of an export would."""

from pathlib import Path

import numpy as np

from asthma_tf.audio import Clip, channels, decoding


def load_native_samples(path: str | Path) -> tuple[np.ndarray, int]:
    """Returns the mono samples of a file that has one sample rate, and that rate."""
    chunks = list(decoding._decode_clip(Clip(str(path))))
    (rate_hz,) = {rate_hz for _, rate_hz in chunks}
    return np.concatenate([channels.downmix_to_mono(samples, None) for samples, _ in chunks]), rate_hz
