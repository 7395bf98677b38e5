import dataclasses

import pandas as pd
from support import load_cohort

from asthma_tf.data.summary import build_participant_flow


def test_participant_flow_counts_each_person_once(tmp_path):
    lines = ["a,a,1", "b,a,0", "c,c,", "d,d,1", "d,d,1", "e,e,0", ",f,1", "g,g,1"]
    (tmp_path / "manifest.csv").write_text("\n".join(["path,participant,asthma", *lines]))
    cohort, _ = load_cohort(tmp_path / "manifest.csv")
    partitions = (["test", "train", "train"], ["train", "test", "test"])
    flow = build_participant_flow(cohort, [pd.Series(names, cohort.recordings.index) for names in partitions])
    steps = (flow.total, *flow.exclusions, flow.analysed, *flow.partitions)
    counts = [dataclasses.astuple(step)[1:] for step in steps]  # of people, and of recordings
    assert counts == [(6, 7), (1, 0), (1, 2), (1, 1), (0, 1), (3, 3), (3, 3)]
