"""Audio decoding, validation, resampling, fingerprinting, augmentation and caching."""

import math
from typing import NamedTuple

import numpy as np

SAMPLE_RATE_HZ = 16_000
MEAN_CHANNEL = "mean"


class Clip(NamedTuple):
    """An audio file, or a segment or a channel of one."""

    path: str
    start: float | None = None  # seconds; None is the start of the file
    end: float | None = None  # seconds; None is the end of the file
    channel: int | str | None = None  # an index or MEAN_CHANNEL; None averages channels of one sound only

    @property
    def is_segment(self) -> bool:
        return self.start is not None or self.end is not None

    @property
    def bounds(self) -> tuple[float, float]:
        """`start` and `end` as floats, with infinity for the end of the file."""
        return float(self.start or 0), math.inf if self.end is None else float(self.end)


class Chunk(NamedTuple):
    samples: np.ndarray  # [samples, channels], in the source's PCM dtype
    rate_hz: int


class Recording(NamedTuple):
    samples: np.ndarray  # mono float32 at 16 kHz
    audio_id: str  # equal for the same samples in any lossless format
    seconds: float
    sample_rate: int  # of the source
    level_db: float
    clipped_fraction: float  # of the samples that are flat at the peak, whatever its level
    digital_silence_seconds: float
