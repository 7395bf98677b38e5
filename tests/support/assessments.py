"""Runs the checks on a table of scores, and gives access to the typed findings."""

import contextlib
from unittest import mock

import asthma_tf
from asthma_tf.data.metadata import Metadata
from asthma_tf.evaluation.evidence import Evidence, FoldResult, ScoredExamples
from asthma_tf.evaluation.findings import Severity
from asthma_tf.report import html
from asthma_tf.tasks import BINARY
from support.simulated_scores import assign_ids


def assess_table(table, **flags):
    """Returns the result of `asthma_tf.assess`, and the typed findings that its sentences render."""
    with mock.patch.object(html, "render_report", wraps=html.render_report) as render_report:
        result = asthma_tf.assess(table, **flags)
    return result, render_report.call_args.args[0].findings


class _ChecksFinished(Exception):
    pass


def check_table(table, **flags):
    """Returns the assessment and the notices of `asthma_tf.assess`, without rendering the report."""
    with (
        mock.patch.object(html, "render_report", side_effect=_ChecksFinished) as render_report,
        contextlib.suppress(_ChecksFinished),
    ):
        asthma_tf.assess(table, **flags)
    assessment, context = render_report.call_args.args
    return assessment, context.notices


def select_findings(findings, kind):
    return [finding for finding in findings if finding.kind is kind]


def get_severities(findings, kind):
    """Returns the severity of each finding of `kind`, by its columns."""
    return {finding.columns: finding.severity for finding in select_findings(findings, kind)}


def list_critical_kinds(findings):
    return [finding.kind for finding in findings if finding.severity is Severity.CRITICAL]


def build_table_evidence(table, baseline_columns, task=BINARY):
    """Returns the evidence for a table with a row per person, for tests that need no parsing and no report.

    Every column but the id, the label and the probabilities is metadata. As in `asthma_tf.assess`, a numeric
    column with more than six distinct values is a measurement.
    """
    scores = table.filter(regex="^(participant|label|probability.*)$")
    rows = task.add_scores(assign_ids(scores.astype({"participant": str})).assign(fold=1))
    if task is BINARY:
        rows["prediction"] = (rows["probability"] >= 0.5).astype(int)
    columns = table.drop(columns=scores.columns).set_axis(rows["unit_id"])
    values, numbers = columns.astype(str), columns.select_dtypes("number").astype(float)
    metadata = Metadata(values, numbers.loc[:, numbers.nunique() > 6], values, tuple(baseline_columns), ())
    return Evidence([FoldResult(ScoredExamples(rows))], metadata, task=task)
