"""Simulated phones, rooms and pauses for the benchmarks, independent of the training augmentation.

The room noise comes from pauses in Coswara's recordings, and the codecs are FFmpeg's.
"""

import functools
import io

import av
import numpy as np
from scipy import signal
from scipy.io import wavfile

from benchmarks.measurement import get_data_directory

RATE_HZ = 16_000
# Container, codec, sample rate and bit rate.
CODECS = [
    ("wav", "pcm_s16le", 16_000, 0),
    ("wav", "pcm_mulaw", 8_000, 0),
    ("mp3", "libmp3lame", 16_000, 32_000),
    ("ipod", "aac", 16_000, 32_000),
    ("ipod", "aac", 44_100, 96_000),
    ("ogg", "libopus", 16_000, 16_000),
    ("ogg", "libopus", 48_000, 32_000),
]


def simulate_phone(samples: np.ndarray, rng: np.random.Generator, phone: int | None = None) -> np.ndarray:
    """Applies a random room, microphone and codec. If `phone` is set, it seeds all three."""
    device_rng = rng if phone is None else np.random.default_rng(phone)
    output = add_room(samples, device_rng)

    high_pass = signal.butter(2, device_rng.uniform(80, 300), "high", fs=RATE_HZ, output="sos")
    output = signal.sosfilt(high_pass, output)
    for centre_hz in np.exp(device_rng.uniform(np.log(300), np.log(6500), 3)):
        resonance = signal.lfilter(*signal.iirpeak(centre_hz, device_rng.uniform(1, 3), RATE_HZ), output)
        output += resonance * (10 ** (device_rng.uniform(-9, 9) / 20) - 1)
    output *= rng.uniform(0.2, 0.9) / np.abs(output).max()
    return apply_codec(output, *CODECS[device_rng.integers(len(CODECS))])


def add_room(samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Adds sparse echoes and real room noise."""
    impulse_response = np.zeros(RATE_HZ // 4)
    delays = rng.integers(40, len(impulse_response), 60) * rng.random(60) ** 2 + 30
    gains = rng.normal(0, 1, 60) * 60 / delays**0.8
    impulse_response[delays.astype(int).clip(max=len(impulse_response) - 1)] = gains
    impulse_response *= rng.uniform(0.2, 0.7) / np.linalg.norm(impulse_response)
    impulse_response[0] = 1
    output = signal.fftconvolve(samples, impulse_response)[: len(samples)]
    noise = sample_room_noise(len(output), rng)
    return output + noise * output.std() * 10 ** (-rng.uniform(22, 40) / 20)


def insert_pauses(samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Inserts one to three pauses of 0.5 to 2 s, of zeros or room noise, at the start, end or any index."""
    indices = rng.choice([0, rng.integers(len(samples)), len(samples)], rng.integers(1, 4), replace=False)
    noise_std = rng.choice([0, samples.std() * 10 ** (-rng.uniform(22, 40) / 20)])
    for index in sorted(indices, reverse=True):
        pause = sample_room_noise(round(rng.uniform(0.5, 2) * RATE_HZ), rng) * noise_std
        samples = np.insert(samples, index, pause)
    return samples


def apply_codec(samples: np.ndarray, container: str, codec: str, rate_hz: int, bit_rate: int) -> np.ndarray:
    file = io.BytesIO()
    with av.open(file, "w", format=container) as output:
        stream = output.add_stream(codec, rate=rate_hz, layout="mono")
        stream.bit_rate = bit_rate
        frame = av.AudioFrame.from_ndarray(samples.astype(np.float32)[None], "flt", "mono")
        frame.sample_rate, frame.pts = RATE_HZ, 0
        output.mux([*stream.encode(frame), *stream.encode(None)])
    resampler = av.AudioResampler("flt", "mono", RATE_HZ)
    with av.open(io.BytesIO(file.getvalue())) as source:
        frames = [part for frame in [*source.decode(audio=0), None] for part in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])


def sample_room_noise(length: int, rng: np.random.Generator) -> np.ndarray:
    """Returns [length] noise with unit variance, from one excerpt tiled forwards and backwards."""
    excerpts = _load_noise_excerpts()
    excerpt = excerpts[rng.integers(len(excerpts))]
    return np.resize(np.concatenate([excerpt, excerpt[::-1]]), length)


@functools.cache
def _load_noise_excerpts() -> list[np.ndarray]:
    """Returns the quietest 0.5 s of each recording, unless it is muted or non-stationary."""
    excerpts = []
    for path in sorted(get_data_directory().glob("coswara/Extracted_data/*/*/*.wav")):
        rate_hz, samples = wavfile.read(path)
        if rate_hz != RATE_HZ or samples.ndim > 1 or len(samples) < 2 * RATE_HZ:
            continue
        windows = samples[: len(samples) // 8000 * 8000].reshape(-1, 8000).astype(np.float32)
        excerpt = windows[windows.std(axis=1).argmin()]
        frame_stds = excerpt.reshape(10, -1).std(axis=1)
        if frame_stds.min() > max(3, frame_stds.max() / 3):
            excerpts.append((excerpt - excerpt.mean()) / excerpt.std())
    return excerpts
