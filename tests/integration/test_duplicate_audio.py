"""Copies of a recording under a second id, which audio fingerprints detect."""

import numpy as np
import pandas as pd
import pytest
from scipy import signal
from support import encode_audio, load_cohort, train_run
from support.manifests import build_manifest, load_manifest, write_manifest

from asthma_tf.audio.cache import AudioCache
from asthma_tf.data.readers import demo
from asthma_tf.runs import evaluate

COPY_WRITERS = {
    "trimmed": lambda path, samples: encode_audio(path, samples[160:]),
    "cropped at both ends": lambda path, samples: encode_audio(path, samples[7_001:-7_000]),
    "padded and attenuated": lambda path, samples: encode_audio(path, np.pad(samples / 10, 3_333)),
    "resampled": lambda path, samples: encode_audio(path, signal.resample_poly(samples, 1, 2), 8_000),
    "10% slower": lambda path, samples: encode_audio(path, signal.resample_poly(samples, 10, 9)),
    "5% faster": lambda path, samples: encode_audio(path, signal.resample_poly(samples, 20, 21)),
    "mp3": lambda path, samples: encode_audio(path, samples, 16_000, "mp3", "libmp3lame", bit_rate=32_000),
    "aac": lambda path, samples: encode_audio(path, samples, container="mp4", codec="aac"),
}


def synthesise_speech(seed):
    rng = np.random.default_rng(seed)
    utterances = [
        demo.synthesise("speech", demo.Voice(rng.uniform(100, 220), 0.03, 0, 800, 7200), rng)
        for _ in range(2)
    ]
    return np.concatenate(utterances).astype(np.float32)


def write_originals(directory):
    return [encode_audio(directory / str(seed), synthesise_speech(seed)) for seed in range(12)]


@pytest.mark.parametrize("variant", COPY_WRITERS)
def test_only_duplicates_are_linked(tmp_path, variant):
    copies = [COPY_WRITERS[variant](tmp_path / f"copy{seed}", synthesise_speech(seed)) for seed in range(4)]
    table = build_manifest(path=[*write_originals(tmp_path), *copies], asthma=[0, 1] * 8)
    cohort = load_manifest(tmp_path, table, AudioCache(tmp_path / "cache").load_clips)
    assert pd.factorize(cohort.all_recordings["group_id"])[0].tolist() == [*range(12), *range(4)]
    assert "8 ids share a sound" in cohort.notes[0]


def test_speakers_of_same_sentence_are_not_linked(real_data, cache_dir):
    path = next((real_data / "svd").glob("*.csv"))
    cohort, _ = load_cohort(path, AudioCache(cache_dir).load_clips, target="disorder")
    assert cohort.recordings["group_id"].nunique() == cohort.recordings["participant"].nunique() == 964


def test_evaluate_excludes_copies_of_training_audio(tmp_path, probe_flags):
    training_table = build_manifest(path=write_originals(tmp_path), asthma=[0, 1] * 6)
    run_directory = train_run(tmp_path / "run", probe_flags, data=training_table, folds=2)
    paths = [COPY_WRITERS["mp3"](tmp_path / f"new/{seed}", synthesise_speech(seed)) for seed in range(9, 16)]
    table = build_manifest(path=paths, participant=list("abcdefg"), asthma=np.arange(7) % 2)
    flags = {"data": str(write_manifest(tmp_path / "new", table)), "cache_dir": probe_flags["cache_dir"]}
    report = evaluate.evaluate_model(run_directory, tmp_path / "out", None, flags)
    assert pd.read_csv(tmp_path / "out/people.csv")["participant"].tolist() == list("defg")
    assert "Left out 3 people" in report.summary.notices[0]
    html = (tmp_path / "out/report.html").read_text()
    assert "speech" not in html
    assert "YAMNet encoder" in html
    assert "6 positive and 6 negative people" in html
    assert "of 2 positive and 2 negative people" in html
