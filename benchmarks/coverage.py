"""Measures the coverage of each 95% interval, and how often an uninformative model is reported above chance.

    python -m benchmarks.coverage [SIMULATIONS]

The true values come from a population with 200,000 positive people. With 15 positives, discrete counts
make coverage discontinuous in the true value, so each simulation draws a new threshold.
"""

import collections
import dataclasses
import sys

import numpy as np
import pandas as pd

from asthma_tf import console
from asthma_tf.evaluation import matching
from asthma_tf.evaluation.matching import Covariates
from asthma_tf.metrics import intervals, variance
from asthma_tf.metrics.intervals import Interval, Scale
from asthma_tf.metrics.ranking import ConfusionMatrix
from asthma_tf.metrics.variance import Estimate, Sample

POPULATION_POSITIVES = 200_000
FOLD_COUNT = 5
FEATURE_COUNT = 20
AREA_ESTIMATORS = {"au_pr": variance.estimate_au_pr, "au_roc": variance.estimate_au_roc}


@dataclasses.dataclass(frozen=True)
class Scenario:
    positive_count: int
    negative_count: int
    separation: float  # between the class means of the latent trait, whose standard deviation is 0.8
    has_skewed_counts: bool = False  # 1 to 500 recordings per person, instead of 1 to 5
    undetectable_fraction: float = 0.0  # of the positives, whose trait is distributed as a negative's
    strata_per_site: int = 1  # within each of the four sites; matching uses these strata


SCENARIOS = {
    "100 + 200": Scenario(100, 200, 0.8),
    "15 + 30": Scenario(15, 30, 0.8),
    "15 + 150": Scenario(15, 150, 0.8),
    "Near 1": Scenario(100, 200, 2.4),
    "Near 1, 15 + 30": Scenario(15, 30, 2.4),
    "Unequal": Scenario(100, 200, 0.8, has_skewed_counts=True),
    "Hidden cases": Scenario(50, 100, 3.0, undetectable_fraction=0.2),
    "Sparse strata": Scenario(33, 79, 0.8, strata_per_site=6),
}


@dataclasses.dataclass(frozen=True)
class Cohort:
    sample: Sample
    strata: np.ndarray
    scores: np.ndarray
    baseline_scores: np.ndarray
    ages: np.ndarray


def create_sample(labels: np.ndarray, fold_count: int = 1) -> Sample:
    """Returns a sample of independent people with equal weights."""
    size, indices = len(labels), np.arange(len(labels))
    design = {"is_cross_validated": fold_count > 1, "is_longitudinal": False}
    return Sample(labels, indices % fold_count, np.ones(size), indices, size, **design)


def simulate_cohort(scenario: Scenario, rng: np.random.Generator, size_factor: int = 1) -> Cohort:
    labels = np.repeat([1, 0], [size_factor * scenario.positive_count, size_factor * scenario.negative_count])
    size = len(labels)
    sites = rng.binomial(3, 0.45 + 0.1 * labels)
    is_detectable = rng.random(size) >= scenario.undetectable_fraction
    traits = rng.normal(scenario.separation * labels * is_detectable + 0.3 * sites, 0.8)
    counts = rng.zipf(1.6, size).clip(max=500) if scenario.has_skewed_counts else rng.integers(1, 6, size)
    # A person's score is the mean over `counts` recordings with independent noise.
    scores = rng.normal(traits, 0.6 / np.sqrt(counts))
    strata = sites * scenario.strata_per_site + rng.integers(scenario.strata_per_site, size=size)
    return Cohort(create_sample(labels), strata, scores, rng.normal(traits, 1), rng.normal(0.7 * labels))


def compute_ranking_intervals(cohort: Cohort) -> dict[str, Interval]:
    """Returns the intervals of the areas, of the adjusted AU-ROCs, and of their paired differences."""
    sample, scales = cohort.sample, {"au_pr": Scale.AU_PR, "au_roc": Scale.AU_ROC}
    areas = {name: estimate(sample, cohort.scores) for name, estimate in AREA_ESTIMATORS.items()}
    matched = matching.estimate_balanced_au_roc(sample, cohort.scores, Covariates.from_strata(cohort.strata))
    # A number that predicts both the label and the score, as age does.
    overlap = matching.estimate_balanced_au_roc(
        sample, cohort.scores + cohort.ages / 2, Covariates.from_numbers(cohort.ages, sample.group_indices)
    )
    results = {name: intervals.compute_interval(area, scales[name]) for name, area in areas.items()}
    results["matched au_roc"] = intervals.compute_interval(matched, Scale.AU_ROC)
    results["au_roc matched on a number"] = intervals.compute_interval(overlap, Scale.AU_ROC)
    results["matching difference"] = intervals.compute_mover_interval(matched, areas["au_roc"], Scale.AU_ROC)
    for name, area in areas.items():
        baseline = AREA_ESTIMATORS[name](sample, cohort.baseline_scores)
        results[f"{name} difference"] = intervals.compute_difference_interval(area, baseline, scales[name])
    return results


def measure_coverage(scenario: Scenario, simulation_count: int) -> dict[str, float]:
    """Returns each interval's coverage, over the simulations in which it has bounds."""
    rng = np.random.default_rng(0)
    population = simulate_cohort(scenario, rng, POPULATION_POSITIVES // scenario.positive_count)
    true_values = {name: interval.value for name, interval in compute_ranking_intervals(population).items()}
    negatives, positives = (np.sort(population.scores[population.sample.labels == label]) for label in (0, 1))

    is_covered = collections.defaultdict(list)
    for _ in range(simulation_count):
        cohort = simulate_cohort(scenario, rng)
        results = compute_ranking_intervals(cohort)
        threshold = 0.5 + scenario.separation / 2 + rng.uniform(-0.5, 0.5)
        true_neg, false_neg = np.searchsorted(negatives, threshold), np.searchsorted(positives, threshold)
        cells = true_neg, len(negatives) - true_neg, false_neg, len(positives) - false_neg
        confusion = ConfusionMatrix.from_decisions(cohort.sample.labels, cohort.scores >= threshold)
        for name, true_value in ConfusionMatrix(*cells).compute_scores().items():
            true_values[name] = true_value
            results[name] = intervals.compute_posterior_interval(confusion, name, cohort.sample)
        for name, interval in results.items():
            if interval.has_bounds:
                is_covered[name].append(interval.low <= true_values[name] <= interval.high)
    return {name: float(np.mean(outcomes)) for name, outcomes in is_covered.items()}


def simulate_cross_validation(
    positive_count: int, separation: float, confounding: float, rng: np.random.Generator
) -> tuple[Sample, np.ndarray, np.ndarray]:
    """Returns the sample, a nearest-centroid model's out-of-fold scores, and the site, which is a feature."""
    sample = create_sample(np.repeat([1, 0], [positive_count, 2 * positive_count]), FOLD_COUNT)
    sites = rng.binomial(11, 0.45 + confounding * sample.labels)
    features = rng.normal(size=(sample.group_count, FEATURE_COUNT))
    features[:, 0] += separation * sample.labels
    features[:, 1] += sites / 2
    scores = np.empty(sample.group_count)
    for fold in range(FOLD_COUNT):
        is_test = sample.folds == fold
        centroids = [features[~is_test & (sample.labels == label)].mean(axis=0) for label in (0, 1)]
        scores[is_test] = features[is_test] @ (centroids[1] - centroids[0])
    return sample, scores, sites


def measure_cross_validated_coverage(positive_count: int, simulation_count: int) -> dict[str, str]:
    """Takes the procedure's mean AU-ROC as the true value, which is 0.5 if there is no signal."""
    rng = np.random.default_rng(0)
    estimates: dict[str, list[Estimate]] = collections.defaultdict(list)
    for _ in range(simulation_count):
        for name, separation in [("Useless", 0), ("Informative", 1.5)]:
            sample, scores, _ = simulate_cross_validation(positive_count, separation, 0, rng)
            estimates[name].append(variance.estimate_au_roc(sample, scores))
        sample, scores, sites = simulate_cross_validation(positive_count, 0, 0.1, rng)
        estimates["Confounded, matched"].append(
            matching.estimate_balanced_au_roc(sample, scores, Covariates.from_strata(sites))
        )
        noise = rng.normal(size=sample.group_count)
        estimates["Useless, one split"].append(variance.estimate_au_roc(create_sample(sample.labels), noise))
    results = {}
    for name, au_rocs in estimates.items():
        table = pd.DataFrame(intervals.compute_interval(au_roc, Scale.AU_ROC) for au_roc in au_rocs).dropna()
        true_value = table["value"].mean() if name == "Informative" else 0.5
        coverage = ((table["low"] <= true_value) & (true_value <= table["high"])).mean()
        above_chance = (table["low"] > 0.5).mean()
        results[name] = f"mean {table['value'].mean():.3f}, covered {coverage:.1%}, better {above_chance:.1%}"
    return results


def main(simulation_count: int = 3000) -> None:
    coverage = {name: measure_coverage(scenario, simulation_count) for name, scenario in SCENARIOS.items()}
    table = (100 * pd.DataFrame(coverage)).round(1)
    print(console.format_table(["Covered, in percent", *table], table.itertuples()), end="\n\n")
    sizes = {f"{count} + {2 * count}": count for count in (15, 100)}
    table = pd.DataFrame(
        {title: measure_cross_validated_coverage(count, simulation_count) for title, count in sizes.items()}
    )
    print(console.format_table([f"AU-ROC under {FOLD_COUNT} folds", *table], table.itertuples()))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
