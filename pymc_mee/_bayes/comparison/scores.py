"""Scores of predictive draws, and their table."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy.special import logsumexp

from pymc_mee._utils.typing import Array

SCORES = ("rmse", "crps", "coverage", "width", "log_score")


def score(observed: Array, mean: Array, draws: Array, ci_prob: float) -> Array:
    """Return the squared error, CRPS, hit and interval width of each row, as ``(4, rows)``."""
    errors, count = np.sort(draws - observed, axis=0), len(draws)
    # Half the mean distance between two different draws, which makes the CRPS unbiased.
    half_distance = (2 * np.arange(count) - count + 1) @ errors / (count * (count - 1))
    lower, upper = np.quantile(errors, [(1 - ci_prob) / 2, (1 + ci_prob) / 2], axis=0)
    crps = np.abs(errors).mean(axis=0) - half_distance
    hit = np.where(np.isnan(lower), np.nan, (lower <= 0) & (upper >= 0))
    return np.stack([(observed - mean) ** 2, crps, hit, upper - lower])


def log_score(logps: Array) -> Array:
    """Return −log of each row's predictive density, given its logp at each draw."""
    return np.log(len(logps)) - logsumexp(logps, axis=0)


@np.errstate(invalid="ignore")
def tabulate(scores: Mapping[str, Array]) -> pd.DataFrame:
    """Return each method's mean scores, and their paired differences from the first method's."""
    pointwise = np.stack(list(scores.values()))
    means, count = pointwise.mean(axis=2), pointwise.shape[2]
    means[:, 0] **= 0.5
    gaps = pointwise - pointwise[0]
    # a − b = (a² − b²) / (a + b) turns the gaps in squared error into gaps in rmse.
    gaps[:, 0] /= np.maximum(means[:, :1] + means[0, 0], np.finfo(float).tiny)
    errors = gaps.std(axis=2, ddof=1) / np.sqrt(count) if count > 1 else means * np.nan
    columns = dict(zip(SCORES, means.T, strict=False))  # the last may be left out
    for at, name in enumerate(list(columns)):
        columns[f"{name}_diff"], columns[f"{name}_diff_se"] = (
            (means - means[0])[:, at],
            errors[:, at],
        )
    return pd.DataFrame(columns, pd.Index(list(scores), name="method", tupleize_cols=False))
