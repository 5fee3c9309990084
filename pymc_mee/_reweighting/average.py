"""Weighted means, with errors that count the calibration.

The weights hold the means of the balanced columns, so only what those columns do not predict of a
value still varies from one sample to the next (Deville and Särndal's residual technique). With β
the regression of the value on the columns, ridged by their noise, the variance is that of the
weighted residuals, plus βᵀ Cov(noise) β from the targets themselves.

Bounds, or an entropy that weighs more than by default, hold the means back from noisy targets: a
bias. The error then counts the distance to the means at the default weight and without bounds.
"""

from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pymc_mee._numerics.dual.dual import Balances, Dual
from pymc_mee._numerics.dual.newton import Status
from pymc_mee._numerics.dual.terms import sparse_root
from pymc_mee._reweighting.bounded import BoundedTerm, WeightBounds
from pymc_mee._reweighting.predictions import Predictions, Rows
from pymc_mee._reweighting.solve import descents
from pymc_mee._reweighting.table import DrawTable
from pymc_mee._reweighting.term import DrawTerm
from pymc_mee._utils.errors import ConvergenceError, ModelError
from pymc_mee._utils.matrices import chunks
from pymc_mee._utils.typing import Array
from pymc_mee._utils.user_data import as_array, as_floats, in_memory
from pymc_mee._utils.weights import effective_size

_UNCHANGED = 1e-7  # in the balances' units: the means of a table that nobody has edited
_ROUGHLY = 1e-4  # the residual of the weights that nothing holds back, which serve only an error
_HELD_NUMBERS = 2**23  # of the values at one time


@dataclass(frozen=True)
class Solved:
    """What rebuilds the dual at its solution."""

    table: DrawTable
    balances: Balances
    multipliers: Array
    bounds: WeightBounds | None
    mean: Array  # as it was, from the table's origin


@np.errstate(all="ignore")
def weighted_means(
    solved: Solved, weights: Array, rows: Rows, values: Any, cluster: Any
) -> pd.DataFrame:
    """Return the weighted mean of each column of `values`, and its standard error."""
    source = Predictions(values, None, "The values")
    order, groups = rows.order_in(source.rows, "The values"), _groups(cluster, rows, weights)
    table, own_balances = solved.table, solved.balances
    balances = copy(own_balances)
    balances.weights = np.maximum(own_balances.weights, 1)
    plain = DrawTerm(table)
    term = plain if solved.bounds is None else BoundedTerm(plain, solved.bounds)
    dual = Dual(balances, [term])
    point = dual.at(dual.lift(solved.multipliers))
    if not np.all(np.abs(point.terms[0].mean - solved.mean) <= _UNCHANGED * dual.unit):
        raise ModelError(
            "The predictions have been edited since they were reweighted, and a large table is not "
            "copied. Call `reweight` again, on a copy if you must edit them."
        )
    curvature, bending = point.curvature(point.slack), term.bending(point.terms[0])
    noise_root = sparse_root(balances.noise, solved.multipliers / balances.weights)
    unheld = weights
    if np.any(((own_balances.weights < 1) | bool(solved.bounds)) & (balances.noise.scale > 0)):
        unheld = _unheld_weights(balances, plain)
    # Residuals are smaller than errors, by the degrees of freedom that the balances took.
    size, count = effective_size(weights), len(np.unique(groups[weights > 0]))
    fitted = min(curvature.leverage().sum(), np.count_nonzero(solved.multipliers))
    inflation = count / np.float64(count - 1) * max(size - 1, 1) / max(size - 1 - fitted, 1)

    found = np.empty((source.columns.count, 2))
    for chunk in chunks(len(found), len(weights), _HELD_NUMBERS):
        index = np.arange(chunk.start, chunk.stop)
        own = as_floats(in_memory(source.numbers(index)), "The values")[order]
        own = np.where(weights[:, None] > 0, own, 0)
        if (broken := ~np.isfinite(own)).any():
            row, column = np.argwhere(broken)[0]
            raise ModelError(
                f"In the values, {source.columns.label(int(index[column]))} is NaN or infinite for "
                f"the draw in row {row}. Fill it in, or reweight without such rows."
            )
        means = weights @ own
        own -= means
        bias = unheld @ own
        pulls = table.weighted_sums(bending[:, None] * (own - bending @ own / bending.sum()))
        slopes = curvature.solve(pulls.T)[0]
        own -= table.times(slopes) - solved.mean @ slopes
        variance = [np.sum(np.bincount(groups, weights * x) ** 2) for x in own.T]
        variance = inflation * np.array(variance) + np.sum((noise_root.T @ slopes) ** 2, axis=0)
        found[chunk] = np.transpose([means, np.sqrt(variance + bias**2)])
    return pd.DataFrame(found, source.names, ["estimate", "stderr"])


def _unheld_weights(balances: Balances, term: DrawTerm) -> Array:
    """Return the weights that meet the balances without bounds."""
    for descent, weights in descents(Dual(balances, [term]), term, _ROUGHLY):
        if descent.status is Status.CONVERGED:
            return weights
    raise ConvergenceError(
        "The errors need the weights at the default `entropy_weight` and without `bounds`, which "
        "did not converge. Try wider noise. The means alone are `weights @ values`."
    )


def _groups(cluster: Any, rows: Rows, weights: Array) -> Array:
    """Return a code for the cluster of each draw."""
    if cluster is None:
        return np.arange(len(weights))
    labels = as_array(rows.paired(cluster, "The clusters"), "The clusters")
    if labels.ndim == len(rows.shape) > 1 and all(np.isin(labels.shape, (1, *rows.shape))):
        labels = np.broadcast_to(labels, rows.shape)  # as from the coord ``chain``
    if labels.shape not in (rows.shape, weights.shape):
        raise ModelError(
            f"`cluster` has shape {labels.shape}. Give a label for each of the {len(weights):,} "
            "draws."
        )
    codes = pd.factorize(labels.ravel())[0]
    if (unlabelled := (codes < 0) & (weights > 0)).any():
        raise ModelError(f"`cluster` has no label in row {unlabelled.argmax()}. Label every draw.")
    if np.ptp(codes[weights > 0]) == 0:
        raise ModelError("`cluster` must part the draws into at least two groups.")
    return np.maximum(codes, 0)
