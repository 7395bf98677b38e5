"""Generators of numeric columns, clean or with invalid values. Each takes `rng` and a row count `n`."""

import numpy as np

from asthma_tf.tables.outliers import find_outliers


def mix_columns(fraction, generate_first, generate_second):
    """Takes `fraction` of the rows, and at least one, from `generate_first`."""

    def generate_column(rng, n):
        count = max(round(fraction * n), 1)
        return np.concatenate([generate_first(rng, count), generate_second(rng, n - count)])

    return generate_column


def define_normal(mean, deviation, decimals):
    return lambda rng, n: rng.normal(mean, deviation, n).round(decimals)


def define_log_normal(median, sigma, decimals):
    return lambda rng, n: rng.lognormal(np.log(median), sigma, n).round(decimals)


def define_codes(*codes):
    return lambda rng, n: rng.choice(codes, n).astype(float)


FEV1, PEAK_FLOW, PERCENTAGE = define_normal(3, 0.6, 2), define_normal(400, 80, 0), define_normal(75, 9, 0)
FENO = define_log_normal(25, 0.8, 0)
CLEAN_COLUMNS = {
    "Normal": FEV1,
    "Normal, integers": PEAK_FLOW,
    "Normal, rounded to 10": define_normal(420, 90, -1),
    "Normal, around zero": define_normal(0, 1, 3),
    "Normal, reaching zero": define_normal(50, 20, 0),
    "Log-normal": FENO,
    "Log-normal, sigma 1.5": define_log_normal(1, 1.5, 6),
    "Children and adults, FEV1": mix_columns(0.3, define_normal(1.3, 0.3, 2), define_normal(3.4, 0.6, 2)),
    "Children and adults, age": mix_columns(0.5, define_normal(8, 2, 0), define_normal(50, 10, 0)),
    "Few children, weight": mix_columns(0.1, define_normal(25, 5, 1), define_normal(75, 14, 1)),
    "Zero-inflated log-normal": mix_columns(0.5, define_codes(0), define_log_normal(10, 1, 1)),
    "Zero-inflated exponential": mix_columns(0.3, define_codes(0), lambda rng, n: rng.exponential(5, n)),
    "Zero-inflated counts": mix_columns(
        0.6, define_codes(0), lambda rng, n: 1.0 + rng.negative_binomial(1, 0.3, n)
    ),
    "Scale from -2 to 2": define_codes(-2, -1, 0, 1, 2),
}
INVALID_COLUMNS = {
    "5% of peak flows are 999": mix_columns(0.05, define_codes(999), PEAK_FLOW),
    "One rounded peak flow is 999": mix_columns(0, define_codes(999), define_normal(420, 90, -1)),
    "10% of test scores are 66 to 98": mix_columns(
        0.1, define_codes(66, 77, 88, 97, 98), define_codes(*range(5, 26))
    ),
    "15% of FEV1s are 0": mix_columns(0.15, define_codes(0), define_normal(3.2, 0.5, 2)),
    "30% of FEV1s are 9.99": mix_columns(0.3, define_codes(9.99), FEV1),
    "15% of FEV1s are -1 or -3": mix_columns(0.15, define_codes(-1, -3), FEV1),
    "15% of FeNOs are -9": mix_columns(0.15, define_codes(-9), FENO),
    "10% of FeNOs are 999": mix_columns(0.1, define_codes(999), FENO),
    "10% of a scale to 5 are 99": mix_columns(0.1, define_codes(99), define_codes(1, 2, 3, 4, 5)),
    "One percentage is 620": mix_columns(0, define_codes(620), PERCENTAGE),
    "One percentage is 7.5": mix_columns(0, define_codes(7.5), PERCENTAGE),
    "One FEV1 is 31": mix_columns(0, define_codes(31), FEV1),
    "One is in litres": mix_columns(0, FEV1, define_normal(3000, 800, 0)),
    "40% are fractions": mix_columns(0.4, define_normal(0.75, 0.09, 2), PERCENTAGE),
    "20% are per second": mix_columns(0.2, define_normal(6.7, 1.3, 1), PEAK_FLOW),
}


def measure_rejection_rate(generate_column, row_count, trial_count):
    rng = np.random.default_rng(row_count)
    return np.mean([len(find_outliers(generate_column(rng, row_count))) > 0 for _ in range(trial_count)])
