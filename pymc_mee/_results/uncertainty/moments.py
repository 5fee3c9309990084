"""The errors of moments, from the residuals of the observations that they sum."""

import math
from typing import NamedTuple

import numpy as np
from pytensor.scalar import Mul
from pytensor.tensor.math import Dot
from scipy import sparse, special

from pymc_mee._fitting.record import Estimation
from pymc_mee._graphs.traversal import core_op, is_elementwise, random_sources, sources
from pymc_mee._results.uncertainty.linearization import Linearization
from pymc_mee._utils.matrices import dense, embed
from pymc_mee._utils.typing import Array, Matrix

_UNIDENTIFIED = 1e-9  # the relative singular value of a direction that no moment responds to
# Moments are few, and each sums many records: so many times its own number, and this share of all.
_MOST_MOMENTS, _RECORDS, _FULL = 200, 5, 0.1
_JAGGED = 0.3  # second differences over first: about 1 even in sorted data, and little on a grid


def moment_clusters(estimation: Estimation, clusters: Array | None) -> dict[str, Array | None]:
    """Return the codes of the observations behind each variable's moments."""
    found, start = {}, estimation.description.rows.size
    for name, own in estimation.description.instruments.items():
        found[name] = None if clusters is None else clusters[start : start + len(own.present)]
        start += len(own.present)
    return found


class MomentErrors(NamedTuple):
    """One instrumented variable at the estimate."""

    rows: slice
    scores: Array  # (observations, moments): each one's residual times its instruments
    design: Array  # the slopes of the moments in θ
    n_fitted: float  # the number of parameters that these moments determine

    @staticmethod
    def of(estimation: Estimation, linear: Linearization, name: str) -> "MomentErrors":
        description, theta = estimation.description, np.nan_to_num(linear.estimate.theta)
        residuals, _ = description.instrumented_residuals(name, theta, estimation.scales)
        rows, basis = description.rows.slices[name], description.instruments[name].basis
        n_fitted = basis.shape[1] - float(linear.spare[rows].sum())
        return MomentErrors(rows, basis * residuals[:, None], dense(linear.design[rows]), n_fitted)

    def root(self, n_rows: int, clusters: Array | None, n_groups: int) -> Matrix:
        """Return a root of their covariance on all rows: HC1, or CR1 with a column a group."""
        count = len(self.scores)
        if clusters is None:
            own = np.linalg.qr(self.scores, "r").T * np.sqrt(count / (count - self.n_fitted))
        else:
            correction = n_groups / (n_groups - 1) * (count - 1) / (count - self.n_fitted)
            own = self._by_group(clusters, n_groups).T * np.sqrt(correction)
        return embed(sparse.csr_array(own), np.arange(n_rows)[self.rows], n_rows)

    def _by_group(self, clusters: Array, n_groups: int) -> Array:
        count = len(self.scores)
        members = np.ones(count), (clusters, np.arange(count))
        return sparse.csr_array(members, (n_groups, count)) @ self.scores

    def p_value(self, clusters: Array | None) -> float:
        """Return that of Hansen's J, which tests the moments that no parameter is needed for."""
        lengths = np.linalg.norm(self.design, axis=0)
        slopes = self.design[:, lengths > 0] / lengths[lengths > 0]
        axes, sizes, _ = np.linalg.svd(slopes, full_matrices=slopes.shape[1] < len(slopes))
        scores = self.scores if clusters is None else self._by_group(clusters, clusters.max() + 1)
        spare = scores @ axes[:, np.count_nonzero(sizes > _UNIDENTIFIED) :]
        if not spare.shape[1]:
            return np.nan
        explained = spare @ np.linalg.lstsq(spare, np.ones(len(spare)))[0]
        return float(special.chdtrc(spare.shape[1], explained.sum()))


def looks_like_moments(estimation: Estimation, name: str) -> bool:
    """Whether a variable's rows are written as Zᵀφ, for a Z that holds data on many records.

    A kernel's weights are smooth or few, and those of totals share no record. Data are neither,
    and a curve on them is jagged, unlike a profile that is seen through masks or waves.
    """
    description, observation = estimation.description, estimation.description.observations[name]
    count = observation.values.size
    if observation.likelihood or observation.instruments or not 1 < count <= _MOST_MOMENTS:
        return False
    sizes = {latent.rv: math.prod(latent.shape) for latent in description.latents.values()}
    for node in (x.owner for x in sources([observation.curve]) if x.owner):
        if not (isinstance(core_op(node), Dot) or is_elementwise(node, Mul)):
            continue
        fixed = [x for x in node.inputs if x.ndim == 2 and not random_sources([x])]
        if len(node.inputs) != 2 or len(fixed) != 1:
            continue
        [curve] = (x for x in node.inputs if x is not fixed[0])
        [weights] = description.evaluate(fixed, estimation.scales)
        weights = weights if weights.shape[1] == count else weights.T
        unknowns = sum(sizes.get(rv, 0) for rv in random_sources([curve]))
        is_long = weights.shape[1] == count and len(weights) > _RECORDS * max(count, unknowns)
        if not (isinstance(weights, np.ndarray) and unknowns and is_long):
            continue
        is_rough = np.diff(1.0 * weights, axis=0).var(axis=0) > weights.var(axis=0)
        is_full = np.count_nonzero(weights, axis=0) > _FULL * len(weights)
        if (is_rough & is_full).any() and np.count_nonzero(weights, axis=1).mean() > 1:
            [values] = description.trace([curve], estimation.scales)(estimation.solution.mean[None])
            first, second = (np.linalg.norm(np.diff(values, order)) for order in (1, 2))
            if len(values) == len(weights) and second > _JAGGED * first:
                return True
    return False
