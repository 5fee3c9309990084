"""Cube maps for the priors that have no closed form."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import _default_transform
from pytensor.graph.basic import Variable
from scipy.special import betaln, log_expit, xlog1py, xlogy

from pymc_mee._distributions.closed_forms import Evaluate
from pymc_mee._distributions.entry_maps import entry_maps, freeze, log_density_of
from pymc_mee._graphs.tracing import evaluate, trace
from pymc_mee._numerics.laws import CubeMap, ProductMap
from pymc_mee._numerics.laws.base import BULK
from pymc_mee._numerics.laws.blocks import compositions
from pymc_mee._numerics.laws.cube_maps import ComposedMap, CubeMapError, affine_map
from pymc_mee._numerics.laws.discrete_maps import DiscreteMap
from pymc_mee._numerics.laws.line_map import LineMap
from pymc_mee._utils.axes import Shape
from pymc_mee._utils.indexing import group_by
from pymc_mee._utils.typing import Array

_DRAWS = 200


def read_maps(
    rv: Variable, shape: Shape, evaluate: Evaluate
) -> tuple[list[Array], Callable[[Array], CubeMap]]:
    """Return the groups of dependent entries, and the function that maps any whole groups."""
    rv, size = freeze(rv, evaluate), math.prod(shape)
    op = rv.owner.op
    if not op.ndim_supp:
        length, block_map = 1, entry_maps(rv, shape)
    elif isinstance(op, pm.Dirichlet):
        rows = np.broadcast_to(op.dist_params(rv.owner)[0].data, shape).reshape(-1, shape[-1])
        length, block_map = shape[-1], lambda block: _dirichlet(rows[block].astype(float))
    elif isinstance(op, pm.DirichletMultinomial):
        length, block_map = shape[-1], partial(_dirichlet_multinomial, rv, shape)
    elif rv.dtype.startswith("float"):
        length, block_map = size, lambda _: _transformed(rv)
    else:
        raise CubeMapError("it is discrete with dependent entries. Write it from independent ones.")

    def cube_map(index: Array) -> CubeMap:
        blocks, within = np.divmod(np.asarray(index, dtype=np.intp), length)
        if length == 1:
            return ProductMap([(np.array([at]), block_map(x)) for at, x in enumerate(blocks)])
        return ProductMap(
            [(at[np.argsort(within[at])], block_map(block)) for block, at in group_by(blocks)]
        )

    return list(np.arange(size).reshape(-1, length)) if length > 1 else [], cube_map


def _beta_log_density(a: float, b: float, x: Array) -> Array:
    return xlogy(a - 1, x) + xlog1py(b - 1, -x) - betaln(a, b)


def _dirichlet(a: Array) -> CubeMap:
    """Break a stick: each entry takes an independent beta share of what is left."""
    if not (np.isfinite(a) & (a > 0)).all():
        raise CubeMapError("its concentrations must be positive and finite.")
    rng, parts = np.random.default_rng(0), []
    for entry, (own, later) in enumerate(zip(a[:-1], np.cumsum(a[::-1])[-2::-1], strict=True)):
        share = LineMap(
            partial(_beta_log_density, own, later), 0.0, 1.0, rng.beta(own, later, _DRAWS)
        )
        parts.append((np.array([entry]), share))

    def entries(shares: Array) -> tuple[Array, float]:
        ones = np.ones((len(shares), 1))
        return np.hstack([shares, ones]) * np.hstack([ones, np.cumprod(1 - shares, axis=1)]), 0.0

    sd = np.sqrt(a * (a.sum() - a) / (a.sum() + 1)) / a.sum()
    return ComposedMap(ProductMap(parts), entries, np.minimum(1.0, 6 * sd), np.arange(len(a) - 1))


def _dirichlet_multinomial(rv: Variable, shape: Shape, block: int) -> CubeMap:
    n, a = (x.data for x in rv.owner.op.dist_params(rv.owner))
    n, a = np.broadcast_to(n, shape[:-1]).flat[block], np.broadcast_to(a, shape)
    counts = compositions(int(n), shape[-1])
    own = pm.DirichletMultinomial.dist(n, a.reshape(-1, shape[-1])[block])
    return DiscreteMap(counts, evaluate([log_density_of(own, pt.constant(counts))])[0])


def _logistic_log_density(z: Array) -> Array:
    return log_expit(z) + log_expit(-z)


def _student_log_density(z: Array) -> Array:
    return np.log(2 / (np.pi * np.sqrt(3))) - 2 * np.log1p(z * z / 3)


def _transformed(rv: Variable) -> CubeMap:
    """Map any continuous vector in the unconstrained space of its default transform.

    Each axis follows a reference law with wide tails, and the density makes up the difference.
    """
    transform, inputs = _default_transform(rv.owner.op, rv), rv.owner.inputs
    free = rv if transform is None else transform.forward(rv, *inputs)
    try:
        draws, typical = pm.draw([rv, free], _DRAWS, random_seed=0, mode="FAST_COMPILE")
    except NotImplementedError:
        raise CubeMapError("it cannot be drawn from. Use a proper distribution.") from None
    value = x = pt.tensor(dtype="float64", shape=typical.shape[1:])
    log_jacobian = 0.0
    if transform is not None:
        x, log_jacobian = (
            transform.backward(value, *inputs),
            transform.log_jac_det(value, *inputs).sum(),
        )
    traced = trace([x, log_density_of(rv, x).sum() + log_jacobian], [value], is_log_density=True)

    # Transforms leave exponential tails, and would overflow far out on heavier ones.
    reference = _student_log_density if transform is None else _logistic_log_density
    low, middle, high = np.quantile(typical.reshape(_DRAWS, -1), [0.16, 0.5, 0.84], axis=0)
    width, axes = 0.5 * (high - low), np.arange(len(middle))
    line = LineMap(reference, -np.inf, np.inf, np.array([-1.5, 0.0, 1.5]))
    base = affine_map(ProductMap([(axis, line) for axis in axes[:, None]]), middle, width)

    def entries(y: Array) -> tuple[Array, Array]:
        result = traced(y)
        log_reference = (reference((y - middle) / width) - np.log(width)).sum(1)
        return result[:, :-1], np.where(
            np.isnan(result[:, -1]), -np.inf, result[:, -1]
        ) - log_reference

    scale = np.ptp(np.quantile(draws.reshape(_DRAWS, -1), BULK, axis=0), axis=0)
    return ComposedMap(
        base, entries, np.where(scale > 0, scale, 1.0), np.minimum(axes, len(scale) - 1)
    )
