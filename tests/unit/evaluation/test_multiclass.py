import numpy as np
import pandas as pd
from scipy import special
from support.assessments import build_table_evidence, select_findings

from asthma_tf.evaluation import confounding
from asthma_tf.evaluation.assessment import assess_evidence
from asthma_tf.evaluation.findings import Severity
from asthma_tf.tasks import create_task


def test_column_that_nearly_determines_class_is_untestable_for_that_class():
    task, rng = create_task("classes", ["asthma", "copd", "healthy"]), np.random.default_rng(0)
    labels = np.arange(180) % 3
    # Only three people at the hospital do not have COPD. The other two classes have the same sources.
    sources = np.where(labels == 1, "hospital", rng.choice(["clinic", "web"], 180))
    sources[[0, 2, 3]] = "hospital"
    probabilities = special.softmax(rng.normal(2 * np.eye(3)[labels]), axis=1)
    table = pd.DataFrame(probabilities, columns=task.probability_columns)
    table = table.assign(participant=range(180), label=labels, source=sources)

    findings = assess_evidence(build_table_evidence(table, ["source"], task)).findings

    (finding,) = select_findings(findings, confounding.Kind.UNTESTABLE_COLUMN)
    assert finding.class_name == "copd"
    assert finding.columns == ("source",)
    assert finding.severity is Severity.WARNING
