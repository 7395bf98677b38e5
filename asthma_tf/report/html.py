"""Renders a report: the self-contained report.html, and its figures and tables as separate files."""

import base64
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from html import escape
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from asthma_tf import console, storage
from asthma_tf._version import __version__
from asthma_tf.data.summary import ParticipantFlow
from asthma_tf.evaluation import comparison, confounding
from asthma_tf.evaluation.assessment import Assessment
from asthma_tf.evaluation.findings import Finding, Remedy
from asthma_tf.metrics.intervals import Interval
from asthma_tf.report import TaskReport, figures, findings, summary, tables
from asthma_tf.report.binary import BinaryReport
from asthma_tf.report.methods import Methods, describe_analysis
from asthma_tf.report.multiclass import MulticlassReport
from asthma_tf.report.regression import RegressionReport
from asthma_tf.report.summary import Summary
from asthma_tf.tasks.base import Calibration

TASK_REPORTS: dict[str, TaskReport] = {
    "binary": BinaryReport(),
    "regression": RegressionReport(),
    "classes": MulticlassReport(),
}


@dataclasses.dataclass(frozen=True)
class ReportContext:
    """The inputs of a report other than the assessment."""

    title: str
    calibration: Calibration | None  # the exported model's
    methods: Methods = Methods()  # `render_report` adds `analysis`
    flow: ParticipantFlow | None = None
    notices: Sequence[str] = ()
    notes: Sequence[str] = ()
    is_synthetic: bool = False
    target_sensitivity: float | None = None
    weights_description: str = ""  # with the digest or revision, which the methods paragraph omits


@dataclasses.dataclass(frozen=True)
class Report:
    assessment: Assessment
    summary: Summary
    metrics: dict[str, Any]  # the content of metrics.json
    html: str
    figures: dict[str, str]  # SVG by name
    tables: dict[str, pd.DataFrame]  # by name

    def write(self, output_directory: Path) -> None:
        for name, svg in self.figures.items():
            storage.write_text(output_directory / "figures" / f"{name}.svg", svg)
        for name, table in self.tables.items():
            storage.write_csv(output_directory / f"{name}.csv", table)
        storage.write_text(output_directory / "report.html", self.html)


def embed_in_iframe(page: str) -> str:
    """Wraps `page` in an iframe, which isolates its CSS from the notebook's."""
    style = "width: 100%; height: 45rem; border: 0"
    return f'<iframe sandbox="" title="Report" style="{style}" srcdoc="{escape(page)}"></iframe>'


def render_report(assessment: Assessment, context: ReportContext) -> Report:
    evidence = assessment.evidence
    task_report = TASK_REPORTS[evidence.task.name]
    render_finding = functools.partial(findings.render_finding, task_renderers=task_report.renderers)
    run_summary = _build_summary(assessment, context, render_finding)
    verdict, *details = assessment.findings
    other_findings = [render_finding(finding) for finding in details if not finding.is_caution]
    methods = dataclasses.replace(context.methods, analysis=describe_analysis(assessment, task_report))
    svg_figures = _render_figures(assessment, task_report, context.flow)
    report_tables = tables.build_unit_tables(evidence, assessment.combination) | {
        "predictions": tables.build_predictions_table(evidence),
        "cohort": tables.build_cohort_table(evidence),
        "tripod_ai": tables.build_checklist(evidence, run_summary, methods, context.flow),
    }
    template = _get_jinja_environment().get_template(f"{evidence.task.name}.html.jinja")
    page = template.render(
        context=context,
        summary=run_summary,
        assessment=assessment,
        evidence=evidence,
        checks=assessment.checks,
        render_finding=render_finding,
        leading_findings=[render_finding(verdict), *run_summary.cautions],
        other_findings=[*other_findings, *summary.list_supplementary_notes(run_summary)],
        score_columns=summary.format_score_columns(run_summary),
        fold_count=len(evidence.folds),
        tables=report_tables,
        figures=svg_figures,
        methods=methods,
    )
    metrics = summary.build_metrics_json(run_summary, assessment, context.calibration, context.is_synthetic)
    return Report(assessment, run_summary, metrics, page, svg_figures, report_tables)


def _build_summary(
    assessment: Assessment, context: ReportContext, render_finding: Callable[[Finding], str]
) -> Summary:
    evidence, checks = assessment.evidence, assessment.checks
    task, recordings = evidence.task, evidence.test_recordings
    unmerged = (
        dataclasses.replace(item, related=())
        for finding in assessment.findings
        for item in (finding, *finding.related)
    )
    failures = [finding for finding in unmerged if finding.remedy is Remedy.RECALIBRATE]
    return Summary(
        task_name=task.name,
        classes=task.classes,
        unit=evidence.unit,
        tested=evidence.describe_test_set(),
        **assessment.scores,
        validation_source=evidence.validation_source,
        target_sensitivity=context.target_sensitivity,
        unfamiliar_share=float(recordings["is_unfamiliar"].mean()) if "is_unfamiliar" in recordings else None,
        repeats=summary.describe_repeatability(assessment),
        fine_tuning=summary.describe_starting_probe(assessment),
        failures=list(map(render_finding, failures)),
        cautions=[render_finding(finding) for finding in assessment.findings[1:] if finding.is_caution],
        balanced_verdict=render_finding(assessment.findings[0])
        * (assessment.findings[0].kind in comparison.Kind),
        stated_prevalence=evidence.stated_prevalence,
        notices=list(context.notices),
        notes=list(context.notes),
        findings=list(map(render_finding, assessment.findings)),
        intervals=checks.intervals,
        test_people=task.count_by_class(evidence.units, "unit_id"),
        too_few_people=not checks.intervals[task.get_metrics(evidence.unit)[0].name].has_bounds,
        matched_au_roc=checks.get_headline_values().get("matched_au_roc", math.nan),
        probes=checks.probes,
    )


def _render_figures(
    assessment: Assessment, task_report: TaskReport, flow: ParticipantFlow | None
) -> dict[str, str]:
    """Returns SVG by file name."""
    evidence, by_name = assessment.evidence, task_report.draw_figures(assessment)
    if points := assessment.learning_curve:
        by_name["learning_curve"] = figures.draw_learning_curve(points, evidence.task.ranking_metric.title)
    if flow:
        by_name["flow"] = figures.draw_flow_diagram(flow)
    svg_by_name = {name: figures.render_svg(figure) for name, figure in by_name.items()}
    if evidence.unit.is_longitudinal:
        trajectories = task_report.build_trajectories(evidence.units, evidence.task)
        for number, figure in enumerate(figures.draw_trajectories(evidence.units, trajectories), 1):
            svg_by_name[f"over_time_{number}"] = figures.render_svg(figure)
    return svg_by_name


@functools.cache
def _get_jinja_environment() -> jinja2.Environment:
    loader = jinja2.PackageLoader("asthma_tf.report")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {
        "format_interval": _format_interval,
        "format_number": _format_number,
        "format_list": console.format_list,
        "format_category": lambda value: value or tables.MISSING_CATEGORY,
        "encode_data_url": lambda svg: "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode(),
    }
    environment.globals |= {
        "VERSION": __version__,
        "HISTORY_TITLES": findings.HISTORY_TITLES,
        "POOLED_TITLES": findings.POOLED_TITLES,
        "collect_confounding_findings": confounding.collect_findings,
    }
    return environment


def _format_interval(interval: Interval, signed: bool = False, digits: int = 2) -> str:
    """Joins the bounds with no-break spaces, so that a line can break only before the brackets."""
    return interval.format(signed, digits).replace(" to ", "\N{NO-BREAK SPACE}to\N{NO-BREAK SPACE}")


def _format_number(value: float, format_spec: str = ".2f", placeholder: str = "none") -> str:
    return placeholder if math.isnan(value) else format(value, format_spec)
