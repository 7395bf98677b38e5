"""Asthma prediction from speech, breath and cough. A research tool, not a medical device.

import asthma_tf
run = asthma_tf.fit("recordings.csv", encoder="yamnet", freeze_encoder=True)
print(run.metrics["people"]["au_roc"], run.model.score_file("recording.m4a").probability)
"""

from asthma_tf._version import __version__
from asthma_tf.api import assess, compare, embed, fit, load_model, load_run
from asthma_tf.config.registry import register_encoder, register_objective

__all__ = [
    "__version__",
    "assess",
    "compare",
    "embed",
    "fit",
    "load_model",
    "load_run",
    "register_encoder",
    "register_objective",
]
