"""Renders the model card and the licence notice of an export."""

from collections.abc import Mapping
from typing import Any

from asthma_tf import console
from asthma_tf.audio import validation
from asthma_tf.console import escape_markdown
from asthma_tf.metrics.intervals import Interval
from asthma_tf.metrics.registry import WITHIN_PERSON_AU_ROC
from asthma_tf.metrics.units import Unit
from asthma_tf.report import methods
from asthma_tf.report.html import TASK_REPORTS
from asthma_tf.report.summary import Summary
from asthma_tf.serving.metadata import ModelMetadata, get_waveform_input_names
from asthma_tf.tasks.binary import compute_prior_shift, shift_predictive_interval

CARD_FILE, NOTICE_FILE = "MODEL_CARD.md", "NOTICE.txt"
_LICENCE_NOTE = f" {NOTICE_FILE} has what is known of their licence. Keep it with any copy of this model."
_RANKING_METRICS = (WITHIN_PERSON_AU_ROC.name, "au_roc", "au_pr", "pearson")
_CALIBRATION_NOTE = "The model was calibrated again at export, so the run's other scores do not apply to it."
_COLUMNS_NOTE = (
    "This model scores one recording at a time (with several sounds, one submission), so expect the first "
    "column. The second holds for the mean of a {unit}'s scores, over as many recordings as were tested."
)
_THRESHOLD_NOTE = (
    "The threshold was changed at export, so the sensitivity, specificity, PPV and NPV that the run "
    "measured do not apply to this model."
)


def get_stored_scores(summary: Summary) -> dict[str, Any]:
    """Returns the aggregates that an export stores as `ModelMetadata.metrics`."""
    names = (
        "people",
        "test",
        "unit",
        "target_sensitivity",
        "intervals",
        "test_people",
        "tested",
        "balanced_verdict",
    )
    stored = {name: getattr(summary, name) for name in names}
    stored["intervals"] = {name: vars(interval) for name, interval in summary.intervals.items()}
    # An export can change `stated_prevalence`, whereas `ppv_prevalence` remains that of the stored scores.
    return stored | dict.fromkeys(["stated_prevalence", "ppv_prevalence"], summary.stated_prevalence)


def get_result_fields(summary: Summary) -> dict[str, Any]:
    """Returns the fields of `ModelMetadata` that come from a run's report."""
    return {
        "scores": summary.test,
        "findings": [*summary.findings, *summary.repeats, *summary.fine_tuning],
        "failures": summary.failures,
        "cautions": summary.cautions,
        "notices": summary.notices,
        "metrics": get_stored_scores(summary),
    }


def render_card(model: ModelMetadata, litert: bool = False) -> str:
    headings = [f"{name[:1].upper()}{name[1:]} people" for name in model.metrics["test_people"]]
    partition_rows = [[name, *counts] for name, counts in model.people.items()]
    balanced_verdict = model.metrics.get("balanced_verdict", "")
    leading_findings = [balanced_verdict, *(model.cautions or model.failures)]
    findings = [finding for finding in model.findings if finding not in leading_findings]
    training = ", ".join(f"{name}={value}" for name, value in model.training.items())
    paragraphs = [
        escape_markdown(f"# Model card: {model.target} from {model.sounds}"),
        "A research model made with asthma_tf. It is not a medical device, and must not guide anyone's care.",
        *map(escape_markdown, model.notices),
        *_render_cautions(model),
        "## Scores",
        *(
            [f"**{escape_markdown(balanced_verdict)}**", "The scores below are for the data as collected."]
            if balanced_verdict
            else []
        ),
        *_render_scores(model),
        "What the run's checks found:",
        "\n".join(f"- {escape_markdown(finding)}" for finding in findings),
        "## Data",
        f"Corpus: {escape_markdown(model.corpus)}. No participant id was both trained and tested on. "
        "Someone who recorded again under a second id would not be noticed.",
        console.format_table(["Partition", *headings], partition_rows),
        "## Model",
        escape_markdown(f"Encoder: {model.encoder}, width {model.width:g}. {training}."),
        *_render_weights(model),
        "## Output",
        _render_output(model),
        *(_render_signature(model) if litert else []),
        "## Limits",
        _render_limits(model, litert),
    ]
    return "\n\n".join(paragraphs) + "\n"


def render_text_files(model: ModelMetadata, litert: bool = False) -> dict[str, str]:
    """Returns the content of each text file of an export, by file name."""
    texts = {CARD_FILE: render_card(model, litert)}
    if model.weights.notice:
        change = "They were not retrained." if model.training["freeze_encoder"] else "They were fine-tuned."
        texts[NOTICE_FILE] = f"{model.weights.format_description()} {change}\n\n{model.weights.notice}"
    return texts


def _render_weights(model: ModelMetadata) -> list[str]:
    licence_note = _LICENCE_NOTE if model.weights.notice else ""
    description = escape_markdown(model.weights.format_description())
    return [description + licence_note] if model.weights.source else []


def _render_cautions(model: ModelMetadata) -> list[str]:
    if not (cautions := model.cautions or model.failures):
        return []
    qualifier = ", before it was calibrated again" if model.local_people else ""
    return [
        f"**Cautions from the run's checks{qualifier}:**",
        "\n".join(f"- {escape_markdown(caution)}" for caution in cautions),
    ]


def _format_score(model: ModelMetadata, name: str, stored: Mapping[str, float | None], scope: str) -> str:
    """Formats a stored interval of `scope`, test or people. PPV and NPV are for any stated prevalence."""
    interval, shift = Interval.from_json(stored), 0.0
    if prevalence := model.metrics.get("stated_prevalence"):
        shift = compute_prior_shift(
            model.metrics.get("ppv_prevalence") or model.metrics[scope]["prevalence"], prevalence
        )
    return shift_predictive_interval(name, interval, shift).format()


def _render_scores(model: ModelMetadata) -> list[str]:
    intervals = {name: Interval.from_json(stored) for name, stored in model.metrics["intervals"].items()}
    protocol = f"cross-validated over {model.folds} folds" if model.folds else "on a test set"
    protocol += f" of {escape_markdown(model.metrics['tested'])}"
    if model.fitted_on_everyone:
        scope = (
            "This model was then fitted on all people by the same recipe, so it has no test set of its own."
        )
    elif model.folds:
        scope = "This is fold 1's model. The scores are those of all the folds' models together."
    else:
        scope = "The scores are this model's own."
    titles = {metric.name: metric.title for metric in model.label_task.get_metrics(model.unit)}
    unit = model.unit.noun
    primary = next(iter(titles))
    heading = titles[primary] if primary == WITHIN_PERSON_AU_ROC.name else f"{titles[primary]} per {unit}"
    headline = f"{heading}: **{intervals[primary].format()}**, {protocol}. {scope}"

    notes = [_COLUMNS_NOTE.format(unit=unit)]
    if not model.has_tested_threshold:
        titles = {name: title for name, title in titles.items() if name in _RANKING_METRICS}
        notes.append(_THRESHOLD_NOTE if model.label_task.has_positive_class else _CALIBRATION_NOTE)
    elif prevalence := model.metrics.get("stated_prevalence"):
        notes.append(f"PPV and NPV hold where {prevalence:.1%} are positive, as the probabilities assume.")
    elif prevalence := model.metrics["people"].get("prevalence"):
        notes.append(f"PPV and NPV hold where {prevalence:.1%} are positive, as in the test.")
    rows = [
        [
            title,
            _format_score(model, name, {"value": model.metrics["test"].get(name)}, "test"),
            _format_score(model, name, model.metrics["intervals"][name], "people"),
        ]
        for name, title in titles.items()
    ]
    return [headline, console.format_table(["", "Per recording", f"Per {unit} (95% interval)"], rows), *notes]


def _render_output(model: ModelMetadata) -> str:
    source = "validation scores"
    if model.local_people:
        counts = zip(model.local_people, model.metrics["test_people"], strict=True)
        class_counts = console.format_list([f"{count} {name}" for count, name in counts])
        source = escape_markdown(f"{class_counts} local people")
    criterion = "for " + methods.describe_threshold_criterion(model.sensitivity, model.threshold_rule)
    if model.unit is not Unit.RECORDING:
        criterion += f" per {model.unit.noun}"
    if model.local_people and not model.sensitivity:
        criterion = "midway between the classes"
    report = TASK_REPORTS[model.task]
    return report.describe_outputs(model.calibration, model.label_task, model.unit, source, criterion)


def _render_signature(model: ModelMetadata) -> list[str]:
    inputs = ", ".join(f"`{escape_markdown(name)}`" for name in get_waveform_input_names(model.modalities))
    paragraphs = [
        "## Signature",
        f"`serving_default` in `model.tflite` takes {inputs}: float32 `[samples]` of any length, mono, "
        "at 16 kHz, from -1 to 1. It gives the outputs above and `status`, each as a batch of one. "
        "`prediction` and `status` are int32, and the others float32.",
        console.format_table(["Status", "Meaning"], list(enumerate(validation.STATUSES))),
    ]
    if len(model.modalities) > 1:
        paragraphs.append(
            "Give a missing sound as no samples, or as one zero. The score comes from the usable sounds."
        )
    return paragraphs


def _render_limits(model: ModelMetadata, litert: bool) -> str:
    if model.checks_familiarity:
        note = "A sound unlike those that it was trained on gets the status `unfamiliar`, and no score."
    else:
        note = "It does not check the kind of sound: any sound that is not silent gets a score."
    durations = f"{validation.MIN_SECONDS} s to {validation.MAX_SECONDS // 60} minutes"
    rates = "16" if litert else f"{validation.MIN_RATE_HZ // 1000} to {validation.MAX_RATE_HZ // 1000}"
    return (
        f"- It scores {durations} of audio at {rates} kHz.\n"
        f"- {note}\n"
        "- The scores hold for people, devices and rooms like the corpus's. Measure again on any others."
    )
