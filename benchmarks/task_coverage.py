"""Measures interval coverage for regression, classes and visits, and the false-positive rate of the verdict.

    python -m benchmarks.task_coverage coverage [SIMULATIONS]
    python -m benchmarks.task_coverage regression [SIMULATIONS]
    python -m benchmarks.task_coverage shuffled [SHUFFLES]

"shuffled" fits the probe to permuted labels over five folds, on YAMNet's last layer of real speech.
"""

import collections
import sys

import numpy as np
import pandas as pd
from scipy import special

import asthma_tf
from asthma_tf import console
from asthma_tf.data.metadata import Metadata
from asthma_tf.evaluation import assessment, binary
from asthma_tf.evaluation.evidence import Evidence, FoldResult, ScoredExamples
from asthma_tf.metrics.intervals import Interval
from asthma_tf.metrics.registry import MAE, PEARSON, R2, RMSE, ThresholdMetric
from asthma_tf.metrics.units import Unit, compute_person_weights
from asthma_tf.metrics.variance import Sample
from asthma_tf.report.findings import render_finding
from asthma_tf.report.html import TASK_REPORTS
from asthma_tf.tasks import BINARY, Task, create_task
from asthma_tf.training import ridge
from benchmarks.measurement import get_data_directory, get_yamnet_flags

REGRESSION, MULTICLASS = create_task("regression"), create_task("classes", ("a", "b", "c"))
DESIGNS = {
    "200 people": (200, Unit.PERSON),
    "45 people": (45, Unit.PERSON),
    "60 by visit": (60, Unit.VISIT),
    "15 by visit": (15, Unit.VISIT),
}
SKEWED_PERSON_COUNTS, CALIBRATION_PERSON_COUNTS = (30, 100, 400), (10, 30, 100)
POPULATION_SIZES = {Unit.PERSON: 40_000, Unit.VISIT: 8_000}
FOLD_COUNT = 5


def create_rows(participants: np.ndarray, unit: Unit) -> pd.DataFrame:
    """Returns the id columns for one fold. Under Unit.VISIT, each row is a visit."""
    rows = pd.DataFrame({"participant": participants, "group_id": participants, "fold": 1})
    if unit.is_longitudinal:
        return rows.assign(unit_id=rows.index, time=rows.index)
    return rows.assign(unit_id=participants)


def build_evidence(folds: list[FoldResult], task: Task, unit: Unit) -> Evidence:
    empty_table = pd.DataFrame(index=pd.concat(fold.test.rows for fold in folds)["unit_id"].unique())
    return Evidence(folds, Metadata(empty_table, empty_table, empty_table, (), ()), unit=unit, task=task)


def simulate_evidence(task: Task, person_count: int, unit: Unit, rng: np.random.Generator) -> Evidence:
    """Gives each person random effects and, under Unit.VISIT, 3 to 20 visits."""
    visit_counts = rng.integers(3, 21, person_count) if unit.is_longitudinal else 1
    participants = np.repeat(np.arange(person_count), visit_counts)
    label_effect, score_effect, slope_effect = rng.normal(size=(3, person_count))[:, participants]
    rows = create_rows(participants, unit)
    noise, separation = rng.normal(size=(len(rows), 3)), 1.2 + 0.4 * slope_effect
    if task is REGRESSION:
        labels = 3 + 0.5 * label_effect + 0.4 * noise[:, 0]
        estimates = 1 + 0.65 * labels + 0.2 * score_effect + 0.3 * noise[:, 1]
        scores = {"estimate": estimates, "estimate_low": estimates - 0.7, "estimate_high": estimates + 0.7}
    elif task is MULTICLASS:
        labels = np.digitize(rng.normal(0.5 * label_effect), [-0.4, 0.5])
        logits = noise + separation[:, None] * np.eye(3)[labels] + 0.4 * np.outer(score_effect, [1, 0, -1])
        scores = dict(zip(task.score_columns, logits.T, strict=True))
    else:
        labels = rng.binomial(1, special.expit(label_effect - 0.5))
        logits = separation * labels + 0.7 * score_effect + noise[:, 0] - 1
        scores = {"logit": logits, "prediction": (logits > 0).astype(int)}
    rows = task.restore_outputs(rows.assign(label=labels, **scores))
    return build_evidence([FoldResult(ScoredExamples(rows))], task, unit)


def compute_intervals(evidence: Evidence) -> dict[str, Interval]:
    """Omits the threshold metrics, which benchmarks.coverage measures."""
    task = evidence.task
    results = {
        metric.name: metric.compute_interval(evidence.sample, evidence.units)
        for metric in task.get_metrics(evidence.unit)
        if not isinstance(metric, ThresholdMetric)
    }
    if task is BINARY:
        results |= binary.check_calibration(evidence).intervals
    return {f"{task.name}: {name}": interval for name, interval in results.items()}


def is_icc_covered(person_count: int, rng: np.random.Generator) -> bool:
    """Simulates two to four recordings per person, with a true ICC of 0.8."""
    participants = np.repeat(np.arange(person_count), rng.integers(2, 5, person_count))
    estimates = rng.normal(2 * rng.normal(size=person_count)[participants])
    fold = FoldResult(ScoredExamples(create_rows(participants, Unit.PERSON).assign(estimate=estimates)))
    icc = assessment.measure_repeatability(build_evidence([fold], REGRESSION, Unit.PERSON)).icc
    return icc.low <= 0.8 <= icc.high


def measure_coverage(simulation_count: int = 500) -> None:
    rng, table = np.random.default_rng(0), collections.defaultdict(dict)
    for task in (REGRESSION, MULTICLASS, BINARY):
        population_intervals = {
            unit: compute_intervals(simulate_evidence(task, size, unit, rng))
            for unit, size in POPULATION_SIZES.items()
        }
        for title, (person_count, unit) in DESIGNS.items():
            is_covered = collections.defaultdict(list)
            for _ in range(simulation_count):
                evidence = simulate_evidence(task, person_count, unit, rng)
                for name, interval in compute_intervals(evidence).items():
                    if interval.has_bounds:
                        true_value = population_intervals[unit][name].value
                        is_covered[name].append(interval.low <= true_value <= interval.high)
            for name, outcomes in is_covered.items():
                if len(outcomes) > simulation_count / 2:
                    table[title][name] = np.mean(outcomes)
    for title, (person_count, _) in DESIGNS.items():
        table[title]["ICC"] = np.mean([is_icc_covered(person_count, rng) for _ in range(simulation_count)])
    percentages = (100 * pd.DataFrame(table)).round(1).astype(object).fillna("")
    print(console.format_table(["Covered, in percent", *percentages], percentages.itertuples()))


def measure_skewed_coverage(person_count: int, simulation_count: int) -> dict[str, float]:
    """Returns the coverage of each regression metric, for log-normal labels with a sigma of 1."""
    rng = np.random.default_rng(0)

    def simulate_intervals(size: int) -> dict[str, Interval]:
        signal, noise = rng.normal(size=(2, size))
        rows = create_rows(np.arange(size), Unit.PERSON).assign(
            label=np.exp(signal), estimate=1.65 + 0.6 * signal + 0.8 * noise
        )
        sample = Sample.from_rows(rows, Unit.PERSON)
        return {metric.title: metric.compute_interval(sample, rows) for metric in (MAE, RMSE, R2, PEARSON)}

    true_values = {title: interval.value for title, interval in simulate_intervals(1_000_000).items()}
    simulations = [simulate_intervals(person_count) for _ in range(simulation_count)]
    return {
        title: float(
            np.mean([intervals[title].low <= value <= intervals[title].high for intervals in simulations])
        )
        for title, value in true_values.items()
    }


def measure_prediction_coverage(person_count: int, simulation_count: int) -> float:
    """Returns the fraction of new labels within a 90% interval that `person_count` people calibrated."""
    rng, fractions = np.random.default_rng(0), []
    for _ in range(simulation_count):
        raw = rng.normal(size=person_count + 100)
        labels = rng.normal(3 + raw, 0.7)
        rows = create_rows(np.arange(person_count), Unit.PERSON).assign(label=labels[:-100], raw=raw[:-100])
        calibration = REGRESSION.fit_local_calibration(rows, Unit.PERSON, None)
        fractions.append(np.mean(np.abs(calibration.apply(raw[-100:]) - labels[-100:]) <= calibration.margin))
    return float(np.mean(fractions))


def print_regression_coverage(simulation_count: int = 2000) -> None:
    table = pd.DataFrame(
        {count: measure_skewed_coverage(count, simulation_count) for count in SKEWED_PERSON_COUNTS}
    )
    print(
        console.format_table(
            ["Log-normal labels", *(f"{count} people" for count in table)],
            (100 * table).round(1).itertuples(),
        )
    )
    for count in CALIBRATION_PERSON_COUNTS:
        print(
            f"Prediction intervals from {count} people: "
            f"{measure_prediction_coverage(count, simulation_count):.1%}"
        )


def compute_verdict(task: Task, unit: Unit, rows: pd.DataFrame, features: np.ndarray) -> str:
    """Cross-validates a probe on `features`, and returns the first sentence of its report."""
    folds = []
    for fold in range(FOLD_COUNT):
        is_test = (rows["fold"] == fold).to_numpy()
        train, read_features = rows[~is_test], features[~is_test].__getitem__
        weights, targets = compute_person_weights(train), task.get_probe_targets(train["label"].to_numpy())
        statistics = ridge.compute_feature_statistics(read_features, weights, [features.shape[1]])
        gain, person_indices = statistics.compute_balanced_gain([1]), pd.factorize(train["participant"])[0]
        solution = ridge.fit_ridge(read_features, statistics.mean, gain, targets, person_indices, weights)
        calibration = task.fit_calibration(train.assign(raw=solution.held_out_scores.tolist()), unit)
        raw_scores = (features[is_test] - statistics.mean) * gain @ solution.direction.T
        test = ScoredExamples(rows[is_test].assign(**task.compute_outputs(raw_scores, calibration)))
        folds.append(FoldResult(test, None, train, calibration))
    verdict = assessment.assess_evidence(build_evidence(folds, task, unit)).findings[0]
    return render_finding(verdict, TASK_REPORTS[task.name].renderers)


def measure_false_positives(shuffle_count: int = 200) -> None:
    directory = get_data_directory() / "svd"
    svd = pd.read_csv(directory / "manifest.csv").drop_duplicates("participant").sample(150, random_state=0)
    features = asthma_tf.embed(
        [directory / name for name in svd["path"]], layers="last", **get_yamnet_flags()
    )
    cases = {
        "A number (age)": (REGRESSION, Unit.PERSON, 150, svd["age"].to_numpy(float)),
        "Three classes": (MULTICLASS, Unit.PERSON, 150, np.digitize(svd["age"], [23, 40])),
        "Visits, within people": (BINARY, Unit.VISIT, 15, svd["disorder"].to_numpy()),
    }
    rng, table = np.random.default_rng(0), []
    for title, (task, unit, person_count, labels) in cases.items():
        rows = create_rows(np.arange(150) % person_count, unit).assign(fold=np.arange(150) % FOLD_COUNT)
        shuffled_tables = (rows.assign(label=rng.permutation(labels)) for _ in range(shuffle_count))
        verdicts = [compute_verdict(task, unit, shuffled, features) for shuffled in shuffled_tables]
        count = sum(verdict.startswith("The model is better") for verdict in verdicts)
        table.append([title, f"{count} of {shuffle_count}"])
    print(console.format_table(["Shuffled target", "Called better than the baseline"], table))


if __name__ == "__main__":
    commands = {
        "coverage": measure_coverage,
        "regression": print_regression_coverage,
        "shuffled": measure_false_positives,
    }
    commands[sys.argv[1]](*map(int, sys.argv[2:]))
