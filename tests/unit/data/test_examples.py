import dataclasses

import pandas as pd
import pytest
from support import load_cohort
from support.manifests import generate_manifest

from asthma_tf.data import examples
from asthma_tf.data.examples import CachedAudio, Examples
from asthma_tf.data.splits import PAPER_MODALITIES
from asthma_tf.errors import DataError


def test_submission_with_duplicate_modality_is_rejected(tmp_path):
    cohort, _ = load_cohort(generate_manifest(tmp_path, 8, 8, PAPER_MODALITIES, submission=lambda _: "only"))
    with pytest.raises(DataError, match="has two speech recordings"):
        examples.build_examples(dataclasses.replace(cohort, modalities=PAPER_MODALITIES))


def test_augmented_views_are_bounded_and_allocated_round_robin():
    rows = pd.DataFrame({"participant": ["frequent"] * 500 + [f"p{index}" for index in range(30)]})
    audio = [CachedAudio("", None, 600.0, f"{index:x}") for index in range(len(rows))]
    views = examples.sample_augmented_views(Examples(rows, [audio], rows[[]]), 0, max_count=62)
    assert set(views.rows["participant"].value_counts()) == {2}
    assert len(set(views.audio[0])) == 62
    assert {cached_audio.view.seconds for cached_audio in views.audio[0]} == {3.0}
