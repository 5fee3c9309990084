"""Cube maps for the entries of any scalar PyMC distribution, from its log density alone."""

from collections.abc import Callable
from functools import cache

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import support_point
from pymc.distributions.mixture import _BaseMixtureRV
from pytensor.graph.basic import Constant, Variable
from pytensor.tensor import TensorType

from pymc_mee._distributions.closed_forms import Evaluate
from pymc_mee._graphs.ranges import support_of
from pymc_mee._graphs.tracing import evaluate, trace
from pymc_mee._graphs.traversal import is_distribution
from pymc_mee._numerics.laws import CubeMap
from pymc_mee._numerics.laws.atoms import with_atoms
from pymc_mee._numerics.laws.bulk import find_bulk
from pymc_mee._numerics.laws.cube_maps import CubeMapError, MixtureMap, PointMap
from pymc_mee._numerics.laws.discrete_maps import CountMap
from pymc_mee._utils.axes import Shape
from pymc_mee._utils.typing import Array

_MASS_TOLERANCE = 0.01  # of a coarse rule, which only has to show that nothing is missing


def freeze(rv: Variable, evaluate: Evaluate) -> Variable:
    """Return the same distribution with constants for its parameters."""

    def frozen(x: Variable) -> Variable:
        if is_distribution(x):
            return freeze(x, evaluate)
        if isinstance(x, Constant) or not isinstance(x.type, TensorType):
            return x
        return x.type.filter_variable(pt.constant(evaluate([x])[0].astype(x.dtype)))

    node = rv.owner
    return node.op.make_node(*map(frozen, node.inputs)).outputs[rv.index]


def log_density_of(rv: Variable, value: Variable) -> Variable:
    """Return the log density of a frozen distribution."""
    try:
        return pm.logp(rv, value, warn_rvs=False)
    except NotImplementedError:
        raise CubeMapError("PyMC has no logp for it. Use a distribution that has one.") from None


def _is_identical(rv: Variable) -> bool:
    """Whether a frozen distribution has one value for each parameter, and so for every entry."""
    for x in rv.owner.inputs:
        if isinstance(x, Constant) and isinstance(x.type, TensorType):
            if x.data.size and (x.data != x.data.flat[0]).any():
                return False
        elif is_distribution(x) and not _is_identical(x):
            return False
    return True


def entry_maps(rv: Variable, shape: Shape) -> Callable[[int], CubeMap]:
    """Return the cube map of each flat entry of a frozen scalar law, broadcast to `shape`."""
    is_discrete = not rv.dtype.startswith("float")
    if isinstance(rv.owner.op, _BaseMixtureRV) and not is_discrete:
        return _mixture_maps(rv, shape)
    [own_shape] = evaluate([rv.shape])
    entries = np.arange(own_shape.prod()).reshape(own_shape)
    value = pt.scalar(dtype="float64")
    # A count stays a float here, which holds the far larger counts that tails are probed at.
    log_density = log_density_of(rv, pt.full(own_shape, value)).ravel()
    limits = rv.owner.inputs[1:] if isinstance(rv.owner.op, pm.Censored) else ()
    start, lower, upper, *censored = (
        np.broadcast_to(x, own_shape).ravel().astype(float)
        for x in evaluate([support_point(rv), *(support_of(rv) or (-np.inf, np.inf)), *limits])
    )

    @cache
    def cube_map(entry: int) -> CubeMap:
        traced = trace([log_density[entry]], [value], shapes=[()], is_log_density=True)

        def at(x: Array) -> Array:
            return traced(x[:, None])[:, 0]

        result: CubeMap
        if is_discrete:
            result = CountMap(at, -np.inf, np.inf, start[[entry]])
            mass = result.mass
        else:
            bulk = find_bulk(at, lower[entry], upper[entry], start[entry])
            result, mass = with_atoms(at, *bulk, np.array([x[entry] for x in censored]))
        if not abs(mass - 1) < _MASS_TOLERANCE:
            raise CubeMapError(
                f"its density integrates to {mass:.3g}, not 1, so it is improper, or has point "
                "masses or modes far apart. Use a proper law, or pm.Mixture for those."
            )
        return result

    own_entry = np.broadcast_to(0 if _is_identical(rv) else entries, shape)
    return lambda entry: cube_map(int(own_entry.flat[entry]))


def _component_maps(rv: Variable, shape: Shape) -> Callable[[int], CubeMap]:
    if not isinstance(rv.owner.op, pm.DiracDelta):
        return entry_maps(rv, shape)
    values = np.broadcast_to(evaluate(rv.owner.op.dist_params(rv.owner))[0], shape)
    return lambda entry: PointMap(float(values.flat[entry]))


def _mixture_maps(rv: Variable, shape: Shape) -> Callable[[int], CubeMap]:
    _, weights, *components = rv.owner.inputs
    count = weights.data.shape[-1]
    shares = np.broadcast_to(weights.data, (*shape, count)).reshape(-1, count)
    stacked = len(components) == 1
    cube_maps = [_component_maps(x, (*shape, count) if stacked else shape) for x in components]

    def cube_map(entry: int) -> CubeMap:
        parts = [
            cube_maps[0](entry * count + k) if stacked else cube_maps[k](entry)
            for k in range(count)
        ]
        weights, leaves = [], []
        for share, part in zip(shares[entry], parts, strict=True):
            weights += list(share * part.weights) if isinstance(part, MixtureMap) else [share]
            leaves += part.components if isinstance(part, MixtureMap) else [part]
        bulks = [leaf.bulk() for leaf in leaves]
        return MixtureMap(np.array(weights), leaves, np.array([np.ptp(bulks) or 1.0]))

    return cube_map
