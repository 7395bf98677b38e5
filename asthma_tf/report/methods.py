"""Generates a methods paragraph and its references, from a run's settings and checks."""

import dataclasses
from collections.abc import Mapping, Sequence

from asthma_tf._version import __version__
from asthma_tf.config.settings import ADJUST_AUTO, Settings
from asthma_tf.console import format_list
from asthma_tf.data.cohort import Cohort
from asthma_tf.data.summary import ParticipantFlow
from asthma_tf.evaluation.assessment import Assessment
from asthma_tf.evaluation.evidence import Evidence, ValidationSource
from asthma_tf.report import TaskReport, references

_ENCODERS = {
    "vggish": f"VGGish encoder ({references.VGGISH.citation})",
    "yamnet": f"YAMNet encoder (a MobileNet; {references.MOBILENET.citation})",
    "resnet": f"ResNet encoder ({references.RIZOS.citation})",
    "whisper": f"Whisper encoder ({references.WHISPER.citation})",
    "wav2vec2": f"wav2vec 2.0 encoder ({references.WAV2VEC2.citation})",
    "hubert": f"HuBERT encoder ({references.HUBERT.citation})",
    "wavlm": f"WavLM encoder ({references.WAVLM.citation})",
}
_LOSSES = {
    "rr": f"a redundancy-reduction loss on same-class pairs ({references.RIZOS.citation})",
    "norm": f"a loss on the distance within same-class pairs ({references.RIZOS.citation})",
    "barlow": f"the Barlow Twins loss on two degraded copies ({references.BARLOW.citation})",
}
# By --head: the description of the head, and that of its fusion of modalities.
_HEADS = {
    "probe": (
        "A ridge regression model",
        "A separate linear model was fitted to each type of sound, and their scores were combined with "
        "weights that were fitted to out-of-fold scores.",
    ),
    "paper": (
        "A network of two dense layers",
        "Each type of sound had a separate encoder, and the embeddings were "
        "combined by their element-wise maximum.",
    ),
}
_VALIDATION_SETS = {
    None: "the validation scores",
    ValidationSource.DEV: "a validation set of participants who were held out from training",
    ValidationSource.OUT_OF_FOLD: "the out-of-fold scores of the training set",
    ValidationSource.STARTING_PROBE: (
        "the initial linear model's out-of-fold scores, rescaled to the fine-tuned model"
    ),
}
_THRESHOLD_CRITERIA = {"balanced": "the best mean of sensitivity and specificity", "f1": "the best macro F1"}
_AUXILIARY_TASKS = {
    "multitask": "The metadata were predicted as further tasks.",
    "gradient_reversal": "The metadata were predicted through a gradient reversal layer.",
}


@dataclasses.dataclass(frozen=True)
class Methods:
    """Sentences by topic, in the order of the paragraph."""

    outcome: str = ""
    exclusions: str = ""
    design: str = ""
    preparation: str = ""
    model: str = ""
    imbalance: str = ""
    output: str = ""
    analysis: str = ""
    software: str = f"The analysis used asthma_tf {__version__}."

    @property
    def text(self) -> str:
        return _join_sentences(*dataclasses.astuple(self))

    @property
    def references(self) -> list[str]:
        return references.list_cited_entries(self.text)


def describe_training(
    settings: Settings,
    evidence: Evidence,
    task_report: TaskReport,
    cohort: Cohort,
    flow: ParticipantFlow,
    selection_sentences: Sequence[str] = (),
    weights_sentence: str = "",
    encoder_family: str = "",
) -> Methods:
    """Describes a training run, including any selection of its variant and the origin of its weights."""
    model_sentences = _describe_model(settings, len(cohort.modalities), weights_sentence, encoder_family)
    calibration = task_report.describe_calibration(settings, _VALIDATION_SETS[evidence.validation_source])
    return Methods(
        outcome=_describe_outcome(settings, cohort),
        exclusions=_describe_exclusions(settings, flow),
        design=_describe_design(evidence, settings, flow),
        preparation=_join_sentences(*_describe_preprocessing(settings)),
        model=_join_sentences(
            *model_sentences, _describe_adjustment(settings, evidence), *selection_sentences
        ),
        imbalance=_join_sentences(*_describe_imbalance(settings)) if evidence.task.has_classes else "",
        output=_join_sentences(calibration, _describe_prevalence(settings)),
    )


def describe_evaluation(model: str, settings: Settings, cohort: Cohort, flow: ParticipantFlow) -> Methods:
    """Describes the evaluation of a trained model on another corpus. `model` completes "We evaluated"."""
    calibration = "The model was not updated: its weights, calibration and any threshold were fixed."
    return Methods(
        outcome=_describe_outcome(settings, cohort),
        exclusions=_describe_exclusions(settings, flow),
        model=f"We evaluated {model}",
        output=_join_sentences(calibration, _describe_prevalence(settings)),
    )


def describe_analysis(assessment: Assessment, task_report: TaskReport) -> str:
    evidence, has_classes = assessment.evidence, assessment.evidence.task.has_classes
    unit = "visit" if evidence.unit.is_longitudinal else "participant"
    sentences = [
        f"The score of a {unit} was the mean of the recordings' {task_report.score_noun}.",
        task_report.metrics_sentence,
    ]
    if evidence.unit.is_longitudinal:
        agreement = f", also for the limits of agreement (cf. {references.REPEATED_AGREEMENT.citation})"
        sentences.append(
            f"Participants were weighted equally{'' if has_classes else agreement}. Concordance (AU-ROC) was "
            "also computed within each participant and averaged. It was compared with predictions from the "
            "time in the study and, where there were enough visits, from the earlier outcomes."
        )
    if len(evidence.folds) > 1:
        sentences.append(
            "Areas under curves were averaged over folds, and decisions were pooled."
            if has_classes
            else "Errors were pooled over folds, and R² and the correlation were computed within folds."
        )
    sentences.append(
        f"Confidence intervals (95%) treated participants as independent. {task_report.intervals_sentence}"
    )
    if evidence.is_cross_validated:
        sentences.append("Variances were doubled, to allow for the overlap between the folds' training sets.")
    if evidence.sample.group_count < evidence.test_recordings["participant"].nunique():
        sentences.append(
            "Participants who shared a group, a second identifier or audio were analysed as one cluster."
        )
    if assessment.repeatability:
        scope = " of scores that were standardised within folds" if len(evidence.folds) > 1 else ""
        sentences.append(
            "Repeatability was measured by the one-way intraclass "
            f"correlation{scope} ({references.ICC.citation})."
        )
    return _join_sentences(*sentences, *_describe_confounding_checks(assessment, task_report))


def describe_encoder(encoder: str, width: float) -> str:
    name = _ENCODERS.get(encoder, f"{encoder} encoder")
    return name if width == 1 else f"{name} at {width:g} of its width"


def describe_subtypes(counts: Mapping[str, int]) -> str:
    """Formats `counts`, the number of people with each value of the target column."""
    return format_list([f'{count} with "{value}"' for value, count in counts.items()])


def describe_threshold_criterion(sensitivity: float | None, threshold_rule: str) -> str:
    return f"a sensitivity of {sensitivity:g}" if sensitivity else _THRESHOLD_CRITERIA[threshold_rule]


def _describe_outcome(settings: Settings, cohort: Cohort) -> str:
    rows, modalities = cohort.selected_recordings, format_list(cohort.modality_description.split(", "))
    unit_counts = cohort.task.describe_counts(rows, cohort.unit)
    recordings = f"{len(rows)} usable {modalities} recordings of {unit_counts}"
    sentences = [f"We predicted {cohort.target_description} from {recordings}."]
    subtypes = rows.loc[(rows["label"] == 0) & ~rows["unit_id"].duplicated(), "label_value"].value_counts()
    if "=" in settings.target and "" not in subtypes and cohort.task.has_positive_class:
        sentences.append(f"The negatives were {describe_subtypes(subtypes.to_dict())}.")
    if cohort.corpus.kind == "demo":
        sentences.append("The recordings were synthetic.")
    if settings.shuffle_labels is not None:
        sentences.append(f"As a negative control, the labels were shuffled between {cohort.unit.plural}.")
    return _join_sentences(*sentences)


def _describe_exclusions(settings: Settings, flow: ParticipantFlow) -> str:
    if not flow.exclusions:
        return "No participant or recording was excluded."
    reasons = [f"{step.exclusion_text} ({step.title})" for step in flow.exclusions]
    sentences = [f"Of {flow.total.count_text}, we excluded {format_list(reasons, len(reasons))}."]
    if settings.complete_only:
        sentences.append("Only submissions with speech, breath and cough were validated and tested on.")
    return _join_sentences(*sentences)


def _describe_design(evidence: Evidence, settings: Settings, flow: ParticipantFlow) -> str:
    if len(evidence.folds) == 1:
        return (
            f"Performance was estimated on {evidence.describe_test_set()}, who were held out from training."
        )
    design = f"{len(evidence.folds)}-fold cross-validation, grouped by participant"
    if isinstance(settings.folds, str):
        design = f"leave-one-{settings.folds}-out cross-validation ({len(evidence.folds)} folds)"
    count = flow.partitions[0].person_count
    scope = f"{'all ' if count == flow.analysed.person_count else ''}{count} participants"
    final_fit = " The final model was then fitted to all participants." if settings.final_fit else ""
    return f"Performance was estimated on {scope} by {design}.{final_fit}"


def _describe_prevalence(settings: Settings) -> str:
    prevalence = settings.prevalence
    return (
        f"Probabilities, predictive values and net benefit were adjusted to a prevalence of {prevalence:g}."
        if prevalence
        else ""
    )


def _describe_preprocessing(settings: Settings) -> list[str]:
    sentences = [
        "Recordings were screened for corruption, silence and duplicates, and resampled to 16 kHz mono."
    ]
    if settings.drop_pauses:
        sentences.append(
            "Leading and trailing silence and beeps, and pauses longer than 0.4 s, were removed."
        )
    if settings.equalise:
        sentences.append("Each recording was equalised to the mean long-term spectrum of the corpus.")
    if settings.normalise_level:
        sentences.append("Recordings were normalised to a common RMS level.")
    return sentences


def _describe_model(
    settings: Settings, modality_count: int, weights_sentence: str, encoder_family: str
) -> list[str]:
    origin = f"frozen, {settings.weights_origin}" if settings.freeze_encoder else settings.weights_origin
    layers = "every layer" if settings.layers == "all" else "the last layer"
    head, fusion = _HEADS[settings.head]
    encoder = describe_encoder(encoder_family or settings.encoder, settings.width)
    sentences = [
        f"{head} was fitted to time-pooled features from {layers} of a {origin} {encoder}.",
        weights_sentence,
    ]
    if settings.recipe.starts_from_probe:
        sentences.append(
            "The ridge penalty was selected by leave-one-participant-out "
            "cross-validation within the training set."
        )
    elif settings.centre:
        sentences.append("The features were centred and scaled on the training set.")
    if modality_count > 1:
        sentences.append(fusion)
    if settings.augment:
        sentences.append(
            "Training data were augmented with simulated microphones, reverberation, noise and codecs."
        )
    if settings.unit != "recording":
        sentences.append(
            "Participants were weighted equally in training, irrespective of their number of recordings."
        )
    if not settings.recipe.has_epochs:
        return sentences

    batches = f"{settings.batching.replace('_', '-')} batches of {settings.batch_size}"
    if settings.batches_per_step > 1:
        batches += " (two per step, of different classes, oversampling the smaller classes)"
    encoder_rate = f"({settings.learning_rate:g} for the encoder)"
    rates = f"a learning rate of {settings.head_learning_rate:g} "
    rates += "after the encoder" if settings.freeze_encoder else encoder_rate
    schedule = f"continued from that model for {settings.epochs} epochs"
    if settings.recipe.stops_early:
        schedule = f"ran for up to {settings.epochs} epochs (early stopping, patience {settings.patience})"
    sentences.append(f"Training {schedule}, with Adam, {batches}, {rates} and seed {settings.seed}.")
    if settings.objectives:
        losses = format_list([_LOSSES.get(name, f"the {name} loss") for name in settings.objectives])
        warmup = f", reached over {settings.ssl_warmup} warm-up epochs" * bool(settings.ssl_warmup)
        sentences.append(f"We added {losses}, with a weight of {settings.ssl_weight:g}{warmup}.")
        if settings.batches_per_step > 1:
            sentences.append("For that loss, the embeddings were centred on the mean of each step.")
    return [*sentences, _AUXILIARY_TASKS.get(settings.aux, "")]


def _describe_adjustment(settings: Settings, evidence: Evidence) -> str:
    by_fit = [evidence.exported_columns, *(fold.adjusted_columns for fold in evidence.folds)]
    if not (columns := sorted({name for names in by_fit for name in names})):
        return ""
    condition = (
        ", where that improved the balanced out-of-fold score" if settings.adjust_for == ADJUST_AUTO else ""
    )
    return (
        f"Training was adjusted for {format_list(columns)}{condition}. Covariates entered the linear model "
        "without a penalty, or gradient descent as offsets, and were omitted at prediction. Calibration, any "
        f"threshold and the balanced test score used overlap weights on them ({references.OVERLAP.citation})."
    )


def _describe_imbalance(settings: Settings) -> list[str]:
    sentences = []
    if settings.thin != "none":
        partitions = "training" if settings.thin == "train" else "every partition"
        sentences.append(f"In {partitions}, negatives were undersampled to at most about two per positive.")
    if settings.recipe.has_epochs:
        sentences.append("During gradient descent, the loss weighted each class by its inverse frequency.")
    return sentences or ["The classes were neither resampled nor reweighted in training."]


def _describe_confounding_checks(assessment: Assessment, task_report: TaskReport) -> list[str]:
    checks = task_report.get_confounding_checks(assessment.checks)
    sentences, inputs = [], []
    if checks.columns:
        inputs.append(f"the metadata ({format_list(sorted(checks.columns))})")
    if checks.recording_facts:
        inputs.append(f"the recordings' {format_list(checks.recording_facts)}")
    if "background" in checks.baselines:
        inputs.append("the spectrum of their quietest frames")
    if inputs:
        sentences.append(f"The model was compared with ridge regressions on {'; on '.join(inputs)}.")
    if checks.checked_columns:
        measures = " and each measure of audio quality" if "background" in checks.baselines else ""
        sentences.append(
            f"Each recorded variable{measures} was tested for association with the outcome by a permutation "
            "test that controls the family-wise error rate. For each associated variable, AU-ROC was "
            f"re-estimated with overlap weights ({references.OVERLAP.citation})."
        )
    if checks.matching:
        sentences.append(
            f"The test set was also balanced jointly on {format_list(checks.matching.columns)} with overlap "
            "weights from a logistic propensity model, with strata for categorical variables and linear "
            "splines for continuous ones."
        )
    return [*sentences, task_report.confounding_sentence]


def _join_sentences(*sentences: str) -> str:
    return " ".join(filter(None, sentences))
