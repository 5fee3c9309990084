"""Normalise, rank and resample weighted points."""

import numpy as np
from scipy import optimize

from pymc_mee._utils.typing import Array


def normalized(log_weight: Array) -> tuple[float, Array, Array]:
    """Return the log of the total weight, and the probabilities with their finite logs."""
    log_total, probability, log_probability = normalized_rows(log_weight)
    return float(log_total), probability, log_probability


def normalized_rows(log_weight: Array) -> tuple[Array, Array, Array]:
    """Return the same for each run along the last axis."""
    top = log_weight.max(axis=-1, keepdims=True)
    shifted = np.maximum(log_weight - top, -1e300)
    # The floor avoids subnormal numbers, on which arithmetic is a hundred times slower.
    probability = np.exp(np.maximum(shifted, -600.0))
    total = probability.sum(axis=-1, keepdims=True)
    probability /= total
    log_total = np.log(total)
    return (top + log_total)[..., 0], probability, shifted - log_total


def largest(values: Array, count: int, above: float | None = None) -> Array:
    """Return the indices of the `count` largest values, largest first, or of fewer `above`."""
    if above is not None:
        count = min(count, int(np.count_nonzero(values > above)))
    if count >= len(values):
        return np.argsort(-values)
    index = np.argpartition(-values, count)[:count]
    return index[np.argsort(-values[index])]


def effective_size(probability: Array) -> float:
    """Return Kish's effective sample size."""
    return float(1 / (probability @ probability))


def tempered(log_weight: Array, least_size: float) -> Array:
    """Return probabilities, flattened by a power if they rest on too few points."""

    def shortfall(log_power: float) -> float:
        return effective_size(normalized(np.exp(log_power) * log_weight)[1]) - least_size

    log_weight = np.clip(log_weight - log_weight.max(), -1e30, 0)
    flatten = shortfall(0.0) < 0 < shortfall(-75.0)
    log_power = optimize.brentq(shortfall, -75.0, 0.0, xtol=0.05) if flatten else 0.0
    return normalized(np.exp(log_power) * log_weight)[1]


def resampled(probability: Array, count: int, rng: np.random.Generator) -> Array:
    """Return `count` indices in proportion to their probabilities, with the least randomness."""
    positions = (np.arange(count) + rng.random()) / count
    return np.searchsorted(np.cumsum(probability)[:-1], positions, side="right")
