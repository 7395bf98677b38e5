"""Renders findings as sentences. This module has the renderers that every task shares.

An inconclusive interval is rendered as "cannot tell", and never as "no better".
"""

import enum
import math
from collections.abc import Callable, Mapping, Sequence

from asthma_tf.audio.quality import QUALITY_TITLES
from asthma_tf.console import format_list
from asthma_tf.evaluation import comparison, confounding, embeddings, longitudinal
from asthma_tf.evaluation.adjustment import MIN_EXPLAINED_FRACTION
from asthma_tf.evaluation.findings import (
    CHANCE_AU_ROC,
    USEFUL_AU_ROC,
    USEFUL_GAIN,
    Finding,
    Remedy,
    Severity,
    is_useful,
)
from asthma_tf.evaluation.longitudinal import TIME_COLUMN
from asthma_tf.metrics.intervals import MIN_PEOPLE, Interval

type Renderers = Mapping[enum.Enum, Callable[[Finding], str]]

HISTORY_TITLES = {"mean_so_far": "the mean label so far", "last_label": "the last label", "time": TIME_COLUMN}
POOLED_TITLES = {"au_roc": "pooled AU-ROC", "rmse": "RMSE"}
_REMEDIES = {
    Remedy.DO_NOT_QUOTE: "Do not quote these scores.",
    Remedy.DO_NOT_QUOTE_WITHIN_PERSON: "Do not quote the score within people.",
    Remedy.RECALIBRATE: "Recalibrate the model before using it on such people.",
    Remedy.BALANCE_DATA: (
        "Report this beside the score, and add recordings that break the label's link to {}."
    ),
    Remedy.ADJUST_TRAINING: "To train a model that ignores {}, pass --adjust_for={}.",
    Remedy.QUOTE_WITHIN_PERSON: "Quote the score within people.",
}
_BASELINE_CAUSES = {"recording": "how the recordings were made", "background": "the room or the device"}


def render_finding(finding: Finding, task_renderers: Renderers) -> str:
    """Returns the finding, a summary of those that were merged into it, and its remedy."""
    renderers = {**_RENDERERS, **task_renderers}
    text = renderers[finding.kind](finding)
    if finding.is_within_person:
        text = f"Within people: {text}"
    if finding.class_name:
        text = f"For {finding.class_name} against the rest: {text}"
    if finding.concerns_export:
        text = f"In the exported model, which was fitted on every fold: {text}"
    sentences = [text]
    if class_names := dict.fromkeys(
        other.class_name for other in finding.related if other.class_name != finding.class_name
    ):
        sentences.append(f"This also affects {format_list(list(class_names))}.")
    names = dict.fromkeys(map(_get_covariate_name, finding.related))
    if other_names := [name for name in names if name not in ("", _get_covariate_name(finding))]:
        sentences.append(f"The same cause shows in {format_list(other_names)}.")
    for other in finding.related:
        if other.remedy is Remedy.RECALIBRATE:
            scope = "In the exported model: " if other.concerns_export else "In the tested models: "
            sentences.append(
                scope * (other.concerns_export != finding.concerns_export) + renderers[other.kind](other)
            )
    if finding.remedy:
        sentences.append(
            _REMEDIES[finding.remedy].format(
                _get_covariate_name(finding) or format_list(finding.columns), finding.subject
            )
        )
    return " ".join(sentences)


def describe_discrimination(au_roc: Interval) -> str:
    """Returns the start of a sentence that compares `au_roc` with chance."""
    if au_roc.is_above(CHANCE_AU_ROC) and au_roc.is_below(USEFUL_AU_ROC):
        return "The model is better than chance, but by too little to be useful"
    if au_roc.is_above(CHANCE_AU_ROC):
        return "The model is better than chance"
    if au_roc.is_below(CHANCE_AU_ROC):
        return "The model is worse than chance"
    if au_roc.is_below(USEFUL_AU_ROC):
        return "The model is no better than chance, or too little to be useful"
    return "Cannot tell whether the model beats chance"


def describe_gain(gain: Interval) -> str:
    """Returns a clause that compares the model with a baseline."""
    if gain.is_below(0):
        return ", and the model is worse"
    return ", and the model is better" if gain.is_above(0) else ", and the model is not clearly better"


def describe_nonsignificant_gain(gain: Interval, useful_gain: float) -> str:
    """Returns a sentence on the `gain` from adding the audio, if its interval is not above 0."""
    if gain.is_below(useful_gain):
        return f"Adding the audio to the metadata gains nothing useful: {gain.format(signed=True)}."
    return f"Cannot tell whether adding the audio to it helps: {gain.format(signed=True)}."


def describe_omitted_columns(columns: Sequence[str], score: str) -> str:
    return (
        f"A baseline that also has {format_list(columns)} reaches {score}, so no gain from the audio is "
        "claimed. If such a column only restates the label, remove it from the table."
    )


def render_test_set(finding: Finding) -> str:
    return f"The test has {finding.subject}{': a small sample' if finding.severity > Severity.INFO else ''}."


def _get_covariate_name(finding: Finding) -> str:
    """Returns the column or the baseline that `finding` concerns, or "" if it concerns neither."""
    if finding.kind is confounding.Kind.RECORDING_BASELINE:
        return f"the recordings' {format_list(finding.columns)}" if finding.columns else "the background"
    return finding.columns[0] if finding.kind in confounding.COLUMN_KINDS else ""


def _describe_adjustment(finding: Finding, covariate: str, cause: str) -> str:
    """Returns a sentence on the score after adjustment for `covariate`, which represents `cause`."""
    if (explained := finding.estimates["explained"]).has_bounds:
        return f"With {covariate} held constant, {_describe_attenuation(explained, finding.severity, cause)}"
    if not finding.estimates["adjusted"].has_bounds:
        return (
            f"Too few people are alike in {covariate} to adjust for it, so confounding cannot be ruled out."
        )
    method = (
        f"Among visits that are alike in {covariate}"
        if finding.is_within_person
        else f"With the classes reweighted to be alike in {covariate}"
    )
    return f"{method}, {_describe_adjusted_score(finding, cause)}"


def _describe_attenuation(explained: Interval, severity: Severity, cause: str) -> str:
    remaining = (f"{round(100 * (1 - value))}%" for value in (explained.value, explained.high, explained.low))
    clause = "the estimates keep {} ({} to {}) of their slope on the label".format(*remaining)
    if severity is not Severity.CRITICAL:
        return f"{clause}." if severity is Severity.INFO else f"{clause}, so confounding cannot be ruled out."
    clause += f": the score is confounded by {cause}"
    if explained.is_above(1 - MIN_EXPLAINED_FRACTION):
        return f"{clause}, and nothing useful is left."
    return (
        f"{clause}, though only in part."
        if explained.is_below(1)
        else f"{clause}, and perhaps nothing is left."
    )


def _describe_adjusted_score(finding: Finding, cause: str) -> str:
    adjusted = finding.estimates["adjusted"]
    if finding.severity is Severity.CRITICAL:
        clause = f"AU-ROC falls to {adjusted.format()}: the score is confounded by {cause}"
        if is_useful(adjusted):
            return f"{clause}, though only in part."
        if adjusted.is_below(USEFUL_AU_ROC):
            return f"{clause}, and nothing useful is left."
        if adjusted.is_above(CHANCE_AU_ROC):
            return f"{clause}, and little is left."
        return f"{clause}, and the interval is too wide to tell whether anything is left."
    if adjusted.is_above(CHANCE_AU_ROC):
        clause = f"the model is still better than chance at {adjusted.format()}"
        if finding.severity is Severity.INFO and finding.estimates["change"].is_below(0):
            return f"{clause}, though clearly lower: a little of the score comes from {cause}."
        return f"{clause}."
    if adjusted.is_below(USEFUL_AU_ROC):
        return f"AU-ROC is {adjusted.format()}, too low to be useful."
    return f"the interval is too wide to tell a real signal from confounding: {adjusted.format()}."


def _render_confounding_column(finding: Finding) -> str:
    (name,) = finding.columns
    subject = name.capitalize() if name in [*QUALITY_TITLES.values(), TIME_COLUMN] else f"The column {name}"
    if finding.estimates["adjusted"].has_bounds or finding.estimates["explained"].has_bounds:
        return f"{subject} predicts the label. {_describe_adjustment(finding, name, name)}"
    return (
        f"{subject} alone tells the cases from the controls, so the score is confounded by {name}. "
        "Too few people are alike in it to tell whether anything is left."
    )


def _render_metadata_baseline(finding: Finding) -> str:
    gain, combined_gain = finding.estimates.get("gain"), finding.estimates.get("combined_gain")
    comparison = describe_gain(gain) if gain else ""
    sentence = f"The metadata alone reaches {finding.estimates['baseline'].format()}{comparison}."
    if not (gain and combined_gain):
        return sentence
    if combined_gain.is_above(0):
        improvement = combined_gain.format(signed=True)
        return f"{sentence} Adding the audio to the metadata improves on it: {improvement}."
    if gain.is_above(0):
        return sentence  # the audio alone is better, so the combined model is a poor fit
    return f"{sentence} {describe_nonsignificant_gain(combined_gain, USEFUL_GAIN)}"


def _render_omitted_metadata(finding: Finding) -> str:
    baseline = finding.estimates.get("baseline")
    sentence = (
        f"The metadata alone reaches {baseline.format()}." if baseline else "There is no other metadata."
    )
    return (
        f"{sentence} {describe_omitted_columns(finding.columns, finding.estimates['all_metadata'].format())}"
    )


def _render_recording_baseline(finding: Finding) -> str:
    source, cause = _get_covariate_name(finding), _BASELINE_CAUSES[finding.subject]
    source += "" if finding.columns else " (each recording's quietest moments)"
    sentence = f"A baseline on {source} alone reaches {finding.estimates['baseline'].format()}"
    if "adjusted" not in finding.estimates:
        return f"{sentence}."
    return (
        f"{sentence}, so the model's score may come from {cause}. "
        f"{_describe_adjustment(finding, 'that baseline', cause)}"
    )


def _render_too_few_matched(finding: Finding) -> str:
    template = "{positive} positive and {negative} negative"
    if min(finding.counts["positive"], finding.counts["negative"]) >= MIN_PEOPLE:
        template += ", so unevenly matched that they count as {effective} in a class"
    columns, counts = format_list(finding.columns), template.format(**finding.counts)
    return f"Matching on {columns} leaves too few people ({counts}), so confounding cannot be ruled out."


def _render_matched_score(finding: Finding) -> str:
    columns = format_list(finding.columns)
    if "change" not in finding.estimates:
        return f"After matching on {columns}, AU-ROC is {finding.estimates['adjusted'].format()}."
    if finding.estimates["explained"].has_bounds:
        return _describe_adjustment(finding, columns, columns)
    return f"After matching on {columns}, {_describe_adjusted_score(finding, columns)}"


def _render_adjustment(finding: Finding) -> str:
    estimates, columns, counts = finding.estimates, format_list(finding.columns), finding.counts
    values = {name: Interval(estimate.value).format() for name, estimate in estimates.items()}
    verdict = "better" if estimates["balanced"].is_above(estimates["chance"].value) else "not clearly better"
    scope = " in {adjusted} of {folds} folds".format(**counts) * (counts["adjusted"] < counts["folds"])
    outcome = "still follows" if finding.kind is comparison.Kind.CORRELATED else "does not clearly follow"
    correlation = (
        f"Among people with the same label, the score {outcome} {columns}: their correlation is "
        f"{values['correlation']}, and was {values['unadjusted_correlation']}."
    )
    if math.isnan(estimates["correlation"].value):
        correlation = f"These folds cannot show whether the score still follows {columns}."
    return (
        f"With {columns} balanced across the labels, the model is {verdict} than chance: {finding.subject} "
        f"{estimates['balanced'].format()}. Training adjusted for {columns}{scope}. Without that, the same "
        f"people give {values['unadjusted_balanced']}, so the gain is "
        f"{estimates['gain'].format(signed=True)}. "
        f"On the unbalanced data, the scores are {values['collected']} with the adjustment and "
        f"{values['unadjusted_collected']} without it. {correlation}"
    )


def _render_gradient_reversal(finding: Finding) -> str:
    by_template: dict[str, list[str]] = {}
    for column, au_roc in sorted(finding.estimates.items(), key=lambda item: not is_useful(item[1])):
        if is_useful(au_roc):
            template = "Despite gradient reversal, a linear model still reads {} from the embedding."
        elif au_roc.is_below(USEFUL_AU_ROC):
            template = "After gradient reversal, a linear model cannot usefully read {} from the embedding."
        else:
            template = "Cannot tell whether gradient reversal has removed {} from the embedding."
        figure = f"AU-ROC {au_roc.value:.2f}" if math.isfinite(au_roc.value) else "too few people"
        by_template.setdefault(template, []).append(f"{column} ({figure})")
    sentences = [template.format(format_list(names)) for template, names in by_template.items()]
    if any(map(is_useful, finding.estimates.values())):
        sentences.append("To train a score that ignores a column, name it in --adjust_for.")
    return " ".join(sentences)


def _render_identity_effect(finding: Finding) -> str:
    pooled, within_person = (finding.estimates[name].format() for name in ("pooled", "within_person"))
    return (
        f"AU-ROC is {pooled} pooled over people, but {within_person} within people. The pooled scores may "
        "only show who is ill more often, and not when: a model can reach them by recognising the person."
    )


def _render_within_person_discrimination(finding: Finding) -> str:
    au_roc = finding.estimates["au_roc"]
    return (
        f"{describe_discrimination(au_roc)}: AU-ROC {au_roc.format()} within people. That compares a "
        f"person's own visits with each other, in the {finding.counts['people']} people whose label changes."
    )


def _render_history_baselines(finding: Finding) -> str:
    def format_titles(names: list[str]) -> str:
        return format_list([HISTORY_TITLES[name] for name in names])

    estimates = finding.estimates
    baselines = [name for name in HISTORY_TITLES if name in estimates]
    bounded = [name for name in baselines if estimates[name].has_bounds]
    best = max(bounded, key=lambda name: estimates[name].value)
    text = (
        f"Without audio, the best predictor within people is {HISTORY_TITLES[best]}, with an AU-ROC of "
        f"{estimates[best].format()}."
    )
    if f"{best}_gain" in estimates:
        if not_outperformed := [name for name in bounded if not estimates[f"{name}_gain"].is_above(0)]:
            text += f" The model is not clearly better than {format_titles(not_outperformed)}."
        else:
            text += f" The model is better than {format_titles(bounded)}."
    if unbounded := [name for name in HISTORY_TITLES if name not in bounded]:
        text += f" People have too few visits to compare it with {format_titles(unbounded)}."
    if superior_baselines := [name for name in baselines if estimates[f"{name}_pooled_gain"].is_below(0)]:
        text += f" By {POOLED_TITLES[finding.subject]}, it is worse than {format_titles(superior_baselines)}."
    return text


def _render_personal_reference(finding: Finding) -> str:
    gain = finding.estimates["gain"]
    if gain.is_above(0):
        verdict = "A personal reference helps"
    elif gain.is_below(0):
        verdict = "A personal reference does harm"
    else:
        verdict = "Cannot tell whether a personal reference helps"
    offset = ", added to their earlier labels," if finding.subject == "rmse" else ""
    return (
        f"{verdict}. Each visit's change from the person's earlier scores{offset} takes "
        f"{POOLED_TITLES[finding.subject]} from {finding.estimates['without'].value:.2f} to "
        f"{finding.estimates['with'].value:.2f}, a gain of {gain.format(signed=True)}."
    )


_RENDERERS: Renderers = {
    **dict.fromkeys(comparison.Kind, _render_adjustment),
    embeddings.Kind.GRADIENT_REVERSAL: _render_gradient_reversal,
    confounding.Kind.CONFOUNDING_COLUMN: _render_confounding_column,
    confounding.Kind.UNTESTABLE_COLUMN: lambda finding: (
        f"Too few people with different labels share a value of {finding.columns[0]} to adjust for it. "
        "Unless it only restates the label, confounding cannot be ruled out."
    ),
    confounding.Kind.OMITTED_METADATA: _render_omitted_metadata,
    confounding.Kind.NON_CONFOUNDING_COLUMNS: lambda finding: (
        f"The label can also be predicted from {format_list(finding.columns)}, but that explains little of "
        "the score."
    ),
    confounding.Kind.NO_METADATA: lambda _: (
        "There is no metadata, such as age or sex, to compare the model with."
    ),
    confounding.Kind.METADATA_BASELINE: _render_metadata_baseline,
    confounding.Kind.RECORDING_BASELINE: _render_recording_baseline,
    confounding.Kind.NO_MATCHING: lambda _: (
        "There are no columns to match on, such as age or site, so there is no matched test set."
    ),
    confounding.Kind.TOO_FEW_MATCHED: _render_too_few_matched,
    confounding.Kind.MATCHED_SCORE: _render_matched_score,
    longitudinal.Kind.TOO_FEW_PEOPLE: lambda finding: (
        "Cannot tell whether the model follows a person over time: the label changes in "
        f"{finding.counts['people']} test people, and an interval needs {MIN_PEOPLE}."
    ),
    longitudinal.Kind.DISCRIMINATION: _render_within_person_discrimination,
    longitudinal.Kind.IDENTITY: _render_identity_effect,
    longitudinal.Kind.HISTORY_BASELINES: _render_history_baselines,
    longitudinal.Kind.PERSONAL_REFERENCE: _render_personal_reference,
    longitudinal.Kind.FALSE_POSITIVES: lambda finding: (
        "At its threshold the model gives "
        f"{finding.estimates['per_person'].format(digits=1)} false positives "
        f"per person, and finds {finding.estimates['sensitivity'].value:.0%} of the positive visits."
    ),
}
