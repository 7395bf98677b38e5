import numpy as np
from sklearn.metrics import roc_auc_score

from asthma_tf.training import linear_probe


def test_fusion_ignores_uninformative_modalities_and_combines_informative_ones():
    rng = np.random.default_rng(0)
    labels = np.arange(5060) % 2

    def measure_au_roc_gain(effect_sizes):
        """Fits on 60 examples, and returns the test AU-ROC of the fusion minus that of the first modality."""
        scores = rng.normal(np.outer(labels - 0.5, effect_sizes))
        scores /= scores.std(axis=0)
        fused_scores = scores[60:] @ linear_probe.fit_fusion_weights(scores[:60], labels[:60], np.ones(60))
        return roc_auc_score(labels[60:], fused_scores) - roc_auc_score(labels[60:], scores[60:, 0])

    assert np.mean([measure_au_roc_gain([2.6] + [0] * 8) for _ in range(20)]) > -0.005
    assert np.mean([measure_au_roc_gain([1.5, 1.5]) for _ in range(20)]) > 0.05
