"""Orders a report's findings, and merges those that have one cause."""

import dataclasses
from collections.abc import Sequence

from asthma_tf.evaluation.confounding import COLUMN_KINDS, Kind
from asthma_tf.evaluation.findings import Finding, Remedy, Severity

_CALIBRATION_CAUSE = "(calibration)"


def merge_findings(findings: Sequence[Finding]) -> list[Finding]:
    """Returns the verdict, `findings[0]`, and then one finding per cause, the most severe first."""
    verdict, *details = findings
    flagged_findings = [finding for finding in details if finding.cause and finding.severity > Severity.INFO]
    # Two checks may name one cause differently, as the date and the time in the study. The first is kept.
    causes: dict[str, str] = {}
    for finding in flagged_findings:
        names = [finding.cause, *(finding.columns if finding.kind in COLUMN_KINDS else ())]
        first_name = next((causes[name] for name in names if name in causes), finding.cause)
        causes = dict.fromkeys(names, first_name) | causes
    confounders = {finding.columns for finding in flagged_findings if finding.severity is Severity.CRITICAL}
    by_cause: dict[str | int, list[Finding]] = {}
    for index, finding in enumerate(details):
        cause = causes.get(finding.cause)
        if finding.remedy is Remedy.RECALIBRATE:
            # A threshold that fails at one value of a confounder is a consequence of it.
            is_consequence = finding.columns and finding.columns in confounders
            cause = causes.get(finding.columns[0]) if is_consequence else _CALIBRATION_CAUSE
        elif finding.kind is Kind.NON_CONFOUNDING_COLUMNS:
            # A column may be flagged by another check: within people, or in the exported model.
            if not (columns := tuple(name for name in finding.columns if name not in causes)):
                continue
            finding = dataclasses.replace(finding, columns=columns)
        by_cause.setdefault(cause or index, []).append(finding)
    merged = []
    for key, group in by_cause.items():
        first, *related = sorted(
            group, key=lambda finding: (*_get_sort_key(finding), finding.columns != (key,))
        )
        merged.append(dataclasses.replace(first, related=tuple(related)))
    return [verdict, *sorted(merged, key=_get_sort_key)]


def _get_sort_key(finding: Finding) -> tuple[int, bool, bool]:
    return -finding.severity, not finding.is_caution, finding.remedy is Remedy.RECALIBRATE
