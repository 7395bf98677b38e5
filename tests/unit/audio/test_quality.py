import numpy as np
import pytest
from scipy import signal
from support import encode_audio, generate_waveform
from support.tilted_noise import generate_tilted_noise

from asthma_tf.audio import Clip
from asthma_tf.audio.cache import AudioCache
from asthma_tf.audio.quality import compute_background_spectrum


@pytest.mark.parametrize("hum_hz", [50, 60, 100])
def test_background_spectrum_detects_hum_and_ignores_speech_and_padding(hum_hz):
    noise = np.random.default_rng(0).normal(0, 1e-3, 64_000).astype(np.float32)
    speech = np.pad(generate_waveform(2), 16_000)
    hum = 2e-3 * np.sin(2 * np.pi * hum_hz * np.arange(64_000) / 16_000)
    noise_db = np.array(compute_background_spectrum(noise))
    np.testing.assert_allclose(compute_background_spectrum(np.pad(noise + speech, 9000)), noise_db, atol=6)
    difference_db = compute_background_spectrum(noise + speech + hum) - noise_db
    assert difference_db[:2].max() > 15
    assert np.abs(difference_db[4:]).max() < 6


def test_each_quality_measure_detects_its_degradation(tmp_path):
    clean = generate_tilted_noise(0)
    files = {
        "clean": encode_audio(tmp_path / "a.flac", clean, container="flac", codec="flac"),
        "mp3": encode_audio(tmp_path / "b.mp3", clean, container="mp3", codec="libmp3lame", bit_rate=32_000),
        "narrow": encode_audio(tmp_path / "c.wav", signal.resample_poly(clean, 1, 2), 8000),
        "clipped": encode_audio(tmp_path / "d.wav", np.clip(clean, -0.1, 0.1), 44_100),
        "padded": encode_audio(tmp_path / "e.wav", np.pad(clean, (8000, 0))),
        "pause": encode_audio(tmp_path / "f.wav", np.append(clean, clean / 100)),
    }
    audio_metadata = AudioCache(tmp_path / "cache").load_clips([Clip(str(path)) for path in files.values()])
    quality = dict(zip(files, audio_metadata["quality"], strict=True))
    assert quality["clean"].codec == "lossless"
    assert quality["clean"].bandwidth_hz == 8000
    assert quality["clean"].clipped_share == 0
    assert quality["clean"].digital_silence_seconds == 0
    assert quality["clean"].pause_share == 0
    assert quality["mp3"].codec == "mp3"
    assert quality["mp3"].bit_rate_kbps == 32
    assert 3600 < quality["narrow"].bandwidth_hz < 4400
    assert quality["clipped"].clipped_share == pytest.approx(np.mean(np.abs(clean) >= 0.1), abs=0.002)
    assert quality["padded"].digital_silence_seconds == 0.5
    assert quality["padded"].noise_db > -20
    assert quality["pause"].pause_share == pytest.approx(0.5, abs=0.03)
    assert quality["pause"].noise_db < -30
