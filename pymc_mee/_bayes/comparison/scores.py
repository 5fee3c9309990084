"""Scores of predictive draws, and their table."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from pymc_mee._utils.typing import Array

SCORES = ("rmse", "crps", "coverage", "width")


def score(observed: Array, mean: Array, draws: Array, ci_prob: float) -> Array:
    """Return the squared error, CRPS, hit and interval width of each row, as ``(4, rows)``."""
    errors, count = np.sort(draws - observed, axis=0), len(draws)
    # Half the mean distance between two different draws, which makes the CRPS unbiased.
    half_distance = (2 * np.arange(count) - count + 1) @ errors / (count * (count - 1))
    lower, upper = np.quantile(errors, [(1 - ci_prob) / 2, (1 + ci_prob) / 2], axis=0)
    crps = np.abs(errors).mean(axis=0) - half_distance
    return np.stack([(observed - mean) ** 2, crps, (lower <= 0) & (upper >= 0), upper - lower])


def tabulate(scores: Mapping[str, Array]) -> pd.DataFrame:
    """Return each method's mean scores, and their paired differences from the first method's."""
    pointwise = np.stack(list(scores.values()))
    means, count = pointwise.mean(axis=2), pointwise.shape[2]
    means[:, 0] **= 0.5
    gaps = pointwise - pointwise[0]
    # a − b = (a² − b²) / (a + b) turns the gaps in squared error into gaps in rmse.
    gaps[:, 0] /= np.maximum(means[:, :1] + means[0, 0], np.finfo(float).tiny)
    errors = gaps.std(axis=2, ddof=1) / np.sqrt(count) if count > 1 else means * np.nan
    columns = dict(zip(SCORES, means.T, strict=True))
    for at, name in enumerate(SCORES):
        columns[f"{name}_diff"], columns[f"{name}_diff_se"] = (
            (means - means[0])[:, at],
            errors[:, at],
        )
    return pd.DataFrame(columns, pd.Index(list(scores), name="method", tupleize_cols=False))
