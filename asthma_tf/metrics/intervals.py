"""95% confidence intervals. benchmarks/coverage.py measures the coverage of each kind."""

import dataclasses
import enum
import math
from collections.abc import Mapping, Sequence

import numpy as np
from scipy import optimize, special

from asthma_tf.metrics.ranking import ConfusionMatrix
from asthma_tf.metrics.variance import Estimate, Sample

MIN_PEOPLE = 10  # in the minority class, for an interval
SMALL_SAMPLE_SIZE = 50  # with fewer people in the minority class, intervals are wide
_NORMAL_QUANTILE = 1.96
# An empirical variance is shrunk towards the parametric one, with this prior sample size.
_PRIOR_SAMPLE_SIZE = 4
_MIN_VARIANCE = 1e-20
_EPSILON, _MAX_EXPONENT = 1e-9, 100
_POSTERIOR_DRAWS = 10_000
_SKEWNESS_FACTOR = 5.0  # the smallest that covers 90% for the RMSE of 100 log-normal labels, in simulations


class Scale(enum.Enum):
    """The scale on which an interval is computed, which keeps it within the score's range."""

    LINEAR = enum.auto()
    PROPORTION = enum.auto()  # from 0 to 1
    LOG = enum.auto()  # above 0
    LOG_COMPLEMENT = enum.auto()  # below 1
    FISHER_Z = enum.auto()  # from -1 to 1
    AU_ROC = enum.auto()
    AU_PR = enum.auto()

    @property
    def is_area(self) -> bool:
        return self in (Scale.AU_ROC, Scale.AU_PR)


@dataclasses.dataclass(frozen=True)
class Interval:
    """The bounds are NaN where there are too few people, and then every comparison is false."""

    value: float
    low: float = math.nan
    high: float = math.nan

    @classmethod
    def from_json(cls, stored: Mapping[str, float | None]) -> Interval:
        return cls(**{name: math.nan if number is None else number for name, number in stored.items()})

    @property
    def has_bounds(self) -> bool:
        return not math.isnan(self.low)

    def is_above(self, reference: float) -> bool:
        return self.low > reference

    def is_below(self, reference: float) -> bool:
        return self.high < reference

    def format(self, signed: bool = False, digits: int = 2) -> str:
        """Returns "VALUE (LOW to HIGH)", with more decimals if `digits` would show only zeros."""
        if math.isnan(self.value):
            return "none"
        magnitude = np.nanmax(np.abs([self.value, self.low, self.high]))
        if _EPSILON < magnitude < 10**-digits:  # for example, the error of a small-valued label
            digits = 1 - math.floor(math.log10(magnitude))
        spec = f"+.{digits}f" if signed else f".{digits}f"
        bounds = f" ({self.low:{spec}} to {self.high:{spec}})" if self.has_bounds else ""
        return f"{self.value:{spec}}{bounds}"


def compute_interval(estimate: Estimate, scale: Scale) -> Interval:
    """Returns a score interval for an area, and otherwise Student's interval on `scale`."""
    if scale.is_area:
        return _compute_area_interval(estimate, scale)
    value, variance, size = estimate.value, estimate.variance * estimate.inflation, estimate.sample_size
    if size < MIN_PEOPLE or math.isnan(value + variance):
        return Interval(value)
    quantile = float(special.stdtrit(size - 1, 0.975))
    margin = quantile * math.sqrt(variance)
    if scale is Scale.PROPORTION:
        # Wilson's interval, for the binomial sample size with this variance (Korn and Graubard, 1998).
        trials = value * (1 - value) / variance if variance > _MIN_VARIANCE else size / estimate.inflation
        shrinkage = quantile**2 / trials
        half_width = math.sqrt(shrinkage * max(value * (1 - value), 0) + shrinkage**2 / 4)
        low, high = ((value + shrinkage / 2 + sign * half_width) / (1 + shrinkage) for sign in (-1, 1))
        return Interval(value, min(low, value), max(high, value))
    lower_margin, upper_margin = (
        margin * _compute_tail_factor(sign * estimate.influence, size) for sign in (-1, 1)
    )
    if scale is Scale.LOG and value > 0:
        return Interval(value, value * math.exp(-margin / value), value * math.exp(upper_margin / value))
    if scale is Scale.LOG_COMPLEMENT and value < 1:
        low, high = (
            1 - (1 - value) * math.exp(min(bound / (1 - value), _MAX_EXPONENT))
            for bound in (lower_margin, -margin)
        )
        return Interval(value, low, high)
    if scale is Scale.FISHER_Z and abs(value) < 1:
        low, high = (
            math.tanh(math.atanh(value) + bound / (1 - value**2)) for bound in (-lower_margin, upper_margin)
        )
        return Interval(value, low, high)
    return Interval(value, value - margin, value + margin)


def compute_difference_interval(
    first: Estimate, second: Estimate, scale: Scale, *extra_variances: tuple[float, int]
) -> Interval:
    """Returns the paired interval of `first - second`. Each extra variance has its degrees of freedom.

    For an area near 1, the symmetric interval undercovers and MOVER overcovers, so the margins are averaged.
    """
    value = first.value - second.value
    mover = compute_mover_interval(first, second, scale)
    if not mover.has_bounds:
        return mover
    deviation = math.sqrt(_compute_paired_variance(first, second) * max(first.inflation, second.inflation))
    if not scale.is_area:
        quantile = float(special.stdtrit(min(first.sample_size, second.sample_size) - 1, 0.975))
        margin = _widen_margin(quantile * deviation, extra_variances)
        return Interval(value, value - margin, value + margin)
    lower_margin = _widen_margin((_NORMAL_QUANTILE * deviation + value - mover.low) / 2, extra_variances)
    upper_margin = _widen_margin((_NORMAL_QUANTILE * deviation + mover.high - value) / 2, extra_variances)
    return Interval(value, max(value - lower_margin, -1.0), min(value + upper_margin, 1.0))


def compute_mover_interval(first: Estimate, second: Estimate, scale: Scale) -> Interval:
    """Returns the interval of `first - second` from their intervals (Zou's MOVER), narrowed by pairing."""
    minuend, subtrahend = compute_interval(first, scale), compute_interval(second, scale)
    value = first.value - second.value
    if not (minuend.has_bounds and subtrahend.has_bounds):
        return Interval(value)
    unpaired = first.variance + second.variance
    ratio = math.sqrt(_compute_paired_variance(first, second) / unpaired) if unpaired > _MIN_VARIANCE else 1.0
    lower_margin = ratio * math.hypot(first.value - minuend.low, subtrahend.high - second.value)
    upper_margin = ratio * math.hypot(minuend.high - first.value, second.value - subtrahend.low)
    return Interval(value, max(value - lower_margin, -1.0), min(value + upper_margin, 1.0))


def compute_posterior_interval(confusion: ConfusionMatrix, name: str, sample: Sample) -> Interval:
    """Returns the interval of the score `name`, from Jeffreys posteriors of sensitivity and specificity."""
    value = float(confusion.compute_scores()[name])
    positives = confusion.true_positive + confusion.false_negative
    negatives = confusion.true_negative + confusion.false_positive
    effective_positives, effective_negatives = sample.compute_effective_sizes(sample.weights)
    if min(effective_positives, effective_negatives) < MIN_PEOPLE or math.isnan(value):
        return Interval(value)
    scales = np.repeat([effective_negatives / negatives, effective_positives / positives], 2)
    posterior = ConfusionMatrix(*(scales * confusion.to_array() / sample.inflation + 0.5))
    rng = np.random.default_rng(0)
    true_positives = positives * rng.beta(posterior.true_positive, posterior.false_negative, _POSTERIOR_DRAWS)
    true_negatives = negatives * rng.beta(posterior.true_negative, posterior.false_positive, _POSTERIOR_DRAWS)
    cells = true_negatives, negatives - true_negatives, positives - true_positives, true_positives
    low, high = np.quantile(ConfusionMatrix(*cells).compute_scores()[name], [0.025, 0.975]).tolist()
    return Interval(value, min(low, value), max(high, value))


def compute_proportion_interval(is_correct: np.ndarray, sample: Sample) -> Interval:
    """Returns the Jeffreys interval of the mean of `is_correct`, for a `sample` of one class."""
    if (sample_size := max(sample.compute_effective_sizes(sample.weights))) < MIN_PEOPLE:
        return Interval(math.nan)
    value = float(np.average(is_correct, weights=sample.weights))
    return Interval(value, *compute_jeffreys_bounds(value, sample_size / sample.inflation))


def compute_jeffreys_bounds(proportion: float, sample_size: float) -> tuple[float, float]:
    successes, failures = proportion * sample_size, (1 - proportion) * sample_size
    low, high = special.betaincinv(successes + 0.5, failures + 0.5, [0.025, 0.975]).tolist()
    return min(low, proportion), max(high, proportion)


def _compute_area_interval(estimate: Estimate, scale: Scale) -> Interval:
    """Returns the true values of AU-PR or AU-ROC that a score test does not reject, as in Wilson's method.

    A parametric model gives the variance as a function of the area, and `estimate.influence` scales it.
    An area of 1, whose empirical variance is 0, therefore also has an interval.
    """
    value = estimate.value
    if estimate.sample_size < MIN_PEOPLE or math.isnan(value):
        return Interval(value)
    dispersion, squares = 1.0, estimate.influence**2
    if estimate.variance > _MIN_VARIANCE and _EPSILON < value < 1 - _EPSILON:
        effective_size = estimate.variance**2 / (squares @ squares)
        ratio = estimate.variance / _compute_parametric_variance(value, estimate, scale)
        dispersion = (effective_size * ratio + _PRIOR_SAMPLE_SIZE) / (effective_size + _PRIOR_SAMPLE_SIZE)
    quantile = special.stdtrit(estimate.positives + estimate.negatives - 2, 0.975)
    critical_value = quantile**2 * dispersion * estimate.inflation

    def compute_excess(area: float) -> float:
        return (value - area) ** 2 - critical_value * _compute_parametric_variance(area, estimate, scale)

    # The parametric variance is 0 at 0 and 1, so the root search starts inside the open interval.
    start = min(max(value, _EPSILON), 1 - _EPSILON)
    low = optimize.brentq(compute_excess, 0, start) if value > _EPSILON else 0.0
    high = optimize.brentq(compute_excess, start, 1) if value < 1 - _EPSILON else 1.0
    return Interval(value, min(low, value), max(high, value))


def _compute_parametric_variance(area: float, estimate: Estimate, scale: Scale) -> float:
    """Returns the variance at the true value `area`. AU-ROC's is binormal, with equal class variances."""
    positives, negatives = estimate.positives, estimate.negatives
    if scale is Scale.AU_PR:  # binomial among the positives, but simulations show a faster decay towards 1
        return area * (1 - area) ** 1.25 / positives
    pair_variance = area * (1 - area)
    # The covariance of two positive-negative pairs that have one person in common.
    pair_covariance = max(pair_variance - 2 * special.owens_t(special.ndtri(area), 3**-0.5), 0)
    return (pair_variance + (positives + negatives - 2) * pair_covariance) / (positives * negatives)


def _compute_tail_factor(influence: np.ndarray, sample_size: float) -> float:
    """Widens the margin on the side of a heavy tail, whose largest values a sample usually lacks."""
    skewness = np.sum(influence**3) / max(influence @ influence, _MIN_VARIANCE) ** 1.5  # of the estimate
    return 1 + _SKEWNESS_FACTOR * max(float(skewness) - 1 / math.sqrt(sample_size), 0)


def _compute_paired_variance(first: Estimate, second: Estimate) -> float:
    return float(np.sum((first.influence - second.influence) ** 2))


def _widen_margin(margin: float, extra_variances: Sequence[tuple[float, int]]) -> float:
    """Adds variances that were estimated from few values, with Welch-Satterthwaite degrees of freedom."""
    total = (margin / _NORMAL_QUANTILE) ** 2 + sum(variance for variance, _ in extra_variances)
    denominator = sum(variance**2 / dof for variance, dof in extra_variances)
    return float(special.stdtrit(total**2 / denominator, 0.975)) * math.sqrt(total) if denominator else margin
