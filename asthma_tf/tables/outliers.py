"""Finds the values of a numeric column that are missing-value codes, typing errors or in another unit.

An outlier lies beyond a gap in the sorted values, on both the linear and the log scale.
`python -m benchmarks.outliers` measures the rule.
"""

import re

import numpy as np

MAX_OUTLIER_VALUES = 6  # distinct values at each end
_MIN_INLIER_VALUES = 3
_MIN_MODE_VALUES, _MIN_MODE_FRACTION = 3, 0.35  # such a cluster is a second population, as children are
# The minimum gap in robust standard deviations is the first plus the second divided by the inlier count.
_MIN_GAP, _SMALL_SAMPLE_GAP = 1.8, 36.0
_MAX_REPEAT_FACTOR = 6.0  # the gap before a value that occurs n times counts sqrt(n) times, up to this
# An extreme measurement is seldom a number such as -1, 77, 998 or 9.99, so its gap counts this many times.
_CODE_PATTERN, _CODE_FACTOR = re.compile(r"-[19]|-?(([6-9])\.?\2\.?\2*|9[9.]*[78])"), 2.5
_MIN_INFLATED_ZERO_FRACTION = 0.3
_MIN_UNIT_RATIO = 10.0
# A single value is in another unit beyond this ratio, or this many standard deviations on the log scale.
_CERTAIN_UNIT_RATIO, _CERTAIN_LOG_GAP = 400.0, 10.0


def find_outliers(values: np.ndarray) -> np.ndarray:
    """Returns the distinct outliers of finite [values], which should be independent measurements."""
    distinct, counts = np.unique(values, return_counts=True)
    is_outlier = _find_other_unit(distinct, counts) | _find_negative_codes(distinct, counts)
    # The zeros of a zero-inflated column are valid, however far they lie from its other values.
    is_tested = (distinct != 0) | (counts < _MIN_INFLATED_ZERO_FRACTION * len(values))
    tested, tested_counts = distinct[is_tested], counts[is_tested]
    is_outlier[is_tested] |= _find_isolated_values(tested, tested_counts, 1)
    is_outlier[is_tested] |= _find_isolated_values(-tested[::-1], tested_counts[::-1], -1)[::-1]
    return distinct[is_outlier]


def _find_isolated_values(distinct: np.ndarray, counts: np.ndarray, sign: int) -> np.ndarray:
    """Returns a mask of the highest of `distinct`, the sorted values times `sign`, if a gap precedes them."""
    max_count = min(MAX_OUTLIER_VALUES, len(distinct) - _MIN_INLIER_VALUES, len(distinct) // 3)
    for start in range(len(distinct) - max_count, len(distinct)):
        values, inlier_counts = distinct[: start + 1], counts[:start]
        if (
            len(distinct) - start >= _MIN_MODE_VALUES
            and counts[start:].sum() > _MIN_MODE_FRACTION * counts.sum()
        ):
            continue
        gaps = [_compute_relative_gap(values, inlier_counts)]
        # The log scale applies to the values on the candidate's side of zero, if they are the majority.
        is_same_sign = values * values[-1] > 0
        if is_same_sign.sum() > max(0.8 * len(values), _MIN_INLIER_VALUES):
            logs = np.sign(values[-1]) * np.log(np.abs(values[is_same_sign]))
            gaps.append(_compute_relative_gap(logs, inlier_counts[is_same_sign[:-1]]))
        factor = (
            np.clip(np.sqrt(counts[start] / inlier_counts.mean()), 1, _MAX_REPEAT_FACTOR) if values[-1] else 1
        )
        factor *= _CODE_FACTOR if _CODE_PATTERN.fullmatch(f"{sign * values[-1]:g}") else 1
        if min(gaps) * factor > _MIN_GAP + _SMALL_SAMPLE_GAP / inlier_counts.sum():
            return np.arange(len(distinct)) >= start
    return np.zeros(len(distinct), bool)


def _compute_relative_gap(values: np.ndarray, inlier_counts: np.ndarray) -> float:
    """Returns the gap before the last of the sorted `values`, in standard deviations of the others."""
    resolution = np.diff(values).min()
    # The distinct values understate the density of a rounded column, and all values overstate that of a code.
    deviations = [
        _estimate_deviation(inliers) for inliers in (values[:-1], np.repeat(values[:-1], inlier_counts))
    ]
    return float(
        (values[-1] - values[-2] - resolution) / np.clip(deviations[1], deviations[0] / 1.5, deviations[0])
    )


def _estimate_deviation(values: np.ndarray) -> float:
    """Returns the standard deviation of a normal distribution with the outer deciles of sorted `values`."""
    low, high = np.interp([0.1, 0.9], np.linspace(0, 1, len(values)), values)
    return float(high - low) / 2.56


def _find_other_unit(distinct: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns a mask of the smaller side of a gap between positive values that is a ratio of two units."""
    is_positive = distinct > 0
    if is_positive.sum() > 0.7 * np.count_nonzero(distinct):
        logs, lower_counts = np.log(distinct[is_positive]), np.cumsum(counts[is_positive])[:-1]
        side_counts = np.minimum(lower_counts, counts[is_positive].sum() - lower_counts)
        # In a sample, the gap after the nth value from either end shrinks in proportion to 1 / n.
        min_gaps = (
            min(np.log(_CERTAIN_UNIT_RATIO), _CERTAIN_LOG_GAP * _estimate_deviation(logs)) / side_counts
        )
        for index in np.flatnonzero(np.diff(logs) > np.maximum(min_gaps, np.log(_MIN_UNIT_RATIO))):
            is_upper = distinct > distinct[is_positive][index]
            return is_positive & (~is_upper if side_counts[index] == lower_counts[index] else is_upper)
    return np.zeros(len(distinct), bool)


def _find_negative_codes(distinct: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns a mask of the negative values, which have no log, if they are a few integers set apart."""
    is_negative = distinct < 0
    codes, valid = distinct[is_negative], distinct[~is_negative]
    if not 0 < len(codes) <= min(MAX_OUTLIER_VALUES, len(valid) / 2) or (codes % 1).any():
        return np.zeros(len(distinct), bool)
    is_repeated = counts[is_negative].max() >= max(3, counts.sum() / 200) and valid.min() - codes[-1] > 1
    return is_negative & bool(is_repeated or (valid % 1).any())
