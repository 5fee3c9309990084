"""Which axes of a cell its error comes from, found without evaluating φ again.

λ·φ is far smoother than its exponential. So it is interpolated to the Gauss nodes of one axis, and
the change of the integrals is that axis's error. Where these do not add up to the cell's error, φ
itself is not resolved, and the last Legendre coefficients along each axis decide.
"""

import numpy as np

from pymc_mee._numerics.integration.cells import Cells
from pymc_mee._numerics.integration.integrator import Focus
from pymc_mee._numerics.integration.nodes import Nodes
from pymc_mee._numerics.integration.rules import Rule
from pymc_mee._numerics.laws.base import Law
from pymc_mee._utils.typing import Array

_DIRECTIONS = 2  # random ones, which stand for all of φ
_EXPLAINED = 0.5, 10.0  # the axes' errors, over the cell's, between which they are believed
_MOST_EXPONENT = 50.0  # over a cell's highest, which only a wild interpolant reaches


def blame_by_axis(rule: Rule, cells: Cells, nodes: Nodes, places: Array, focus: Focus) -> Array:
    """Return for each cell a measure of each continuous axis's error, in a unit of the cell's own.

    `nodes` are those of the cells, and `places` is one tame function of the parameters on them.
    """
    mixing = np.random.default_rng(0).standard_normal((_DIRECTIONS, len(focus.whitener)))
    mixing = mixing @ focus.whitener / np.sqrt(_DIRECTIONS * max(1, focus.typical / 4))
    count, centre = len(cells.lower), mixing @ focus.mean
    log_prior = nodes.log_weight.reshape(count, -1) - rule.fit.log_weights - cells.shift[:, None]
    along = [nodes.project(direction) for direction in (focus.eta, *mixing)]
    smooth = np.column_stack([log_prior.ravel(), places, *along]).reshape(*log_prior.shape, -1)

    integrands = _integrands(smooth, nodes.law, centre)
    whole, errors = np.exp(rule.fit.log_weights) @ integrands, []
    for axis in range(len(rule.axes)):
        moved, weights = rule.with_gauss_axis(smooth, axis)
        errors.append(weights @ _integrands(moved, nodes.law, centre) - whole)
    sizes = np.linalg.norm(errors, axis=2).T

    gaps = cells.fitted - cells.checked
    of_curve = gaps[:, -mixing.shape[1] :] @ mixing.T - gaps[:, :1] * centre
    ratio = sizes.sum(axis=1) / np.hypot(gaps[:, 0], np.linalg.norm(of_curve, axis=1))
    is_measured = (ratio > _EXPLAINED[0]) & (ratio < _EXPLAINED[1])
    return np.where(is_measured[:, None], sizes, rule.marginal_roughness(integrands))


def _integrands(smooth: Array, law: Law, centre: Array) -> Array:
    """Return the density, and its products with the place and with φ along each direction."""
    flat = smooth.reshape(-1, smooth.shape[-1])
    along = flat[:, 2:].reshape(len(flat), 1 + _DIRECTIONS, -1)
    exponent, curves = flat[:, 0] - along[:, 0, 0], along[:, 1:, 0] - centre
    if law.size:
        affine = law.tilt(np.ascontiguousarray(along[:, 0, 1:]))
        exponent += affine.log_mgf.sum(axis=1)
        curves += np.einsum("nkm,nm->nk", along[:, 1:, 1:], affine.mean)
    density = np.exp(np.minimum(exponent, _MOST_EXPONENT))[:, None]
    return np.hstack([density, density * flat[:, 1:2], density * curves]).reshape(
        *smooth.shape[:2], -1
    )
