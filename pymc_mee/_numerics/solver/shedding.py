"""Take λ off the spikes of density that new nodes have shown, many at a time.

One spike can hold all the mass, and then hides the others and the rest of P* from Newton's method.
Here the rest keeps its quadratic model from the old nodes, and each spike adds the tangent of its
exponent. That is convex, so tangents stay valid, as in Kelley's method of cutting planes.
"""

from collections.abc import Callable

import numpy as np

from pymc_mee._numerics.dual.dual import DualPoint
from pymc_mee._numerics.dual.factorizations import covariance_root
from pymc_mee._numerics.dual.terms import TermMoments
from pymc_mee._numerics.integration.stack import factor_moments
from pymc_mee._numerics.integration.term import NodeTerm
from pymc_mee._numerics.solver.masses import best_masses
from pymc_mee._utils.typing import Array
from pymc_mee._utils.weights import largest

_MOST_PASSES = 30  # each leaves a quarter of an exponent that is quadratic in λ
_SPIKE = np.log(0.01)  # a node's mass, against that of all old nodes
_NEIGHBOURS = 16  # consecutive nodes, which tend to lie on one spike and get one tangent
_MOST_AT_ONCE = 32  # new tangents of a factor
_SLACK = 1e-12  # the mass of a tangent that no longer holds λ back
_LEVEL = 1.0  # a change of D, or its excess, that is left to Newton's method


def shed_spikes(before: DualPoint, point: DualPoint, tick: Callable[[], None]) -> DualPoint:
    """Return the lowest point found, given the λ of `before` as a `point` on new nodes."""
    hessian, start, best = before.curvature(before.slack), point.position, point
    olds, change = factor_moments(before)[1], np.zeros(len(start.multipliers))
    cuts = [np.zeros((1, 1 + len(change))) for _ in olds]  # a first, level one is for the old nodes
    for _ in range(_MOST_PASSES):
        tick()
        found = [_tangents(*x, change) for x in zip(*factor_moments(point), olds, strict=True)]
        if not any(map(len, found)) or not np.isfinite(np.vstack(found)).all():
            break
        cuts = [np.vstack(pair) for pair in zip(cuts, found, strict=True)]
        levels, slopes = np.hsplit(np.vstack(cuts), [1])
        solved, counts = hessian.solve(slopes.T)[0], np.array([len(own) for own in cuts])
        masses = best_masses(levels[:, 0], covariance_root(slopes @ solved), counts)
        cuts = [x[np.append(True, mass[1:] > _SLACK)] for x, mass in zip(cuts, masses, strict=True)]
        last, change = point.value, solved @ np.concatenate(masses)
        point = point.dual.moved(start, point.dual.lift(change), 1.0)
        best = min(best, point, key=lambda each: each.value)
        if abs(point.value - last) < _LEVEL or point.value < before.value + _LEVEL:
            break
    return best


def _tangents(term: NodeTerm, now: TermMoments, then: TermMoments, change: Array) -> Array:
    """Return rows of a spike's log mass before the `change` of λ, and of its fall with λ."""
    nodes, (_, log_probability, conditional) = term.nodes, now.detail
    old_level = then.log_mgf - then.mean @ (now.eta[: len(then.eta)] - then.eta)
    log_mass = log_probability + now.log_mgf - old_level
    tops = largest(log_mass, _NEIGHBOURS * _MOST_AT_ONCE, above=_SPIKE)
    tops = tops[np.sort(np.unique(tops // _NEIGHBOURS, return_index=True)[1])[:_MOST_AT_ONCE]]
    curves = np.zeros((len(tops), term.design.shape[1]))
    curves[:, : nodes.rank] = nodes.curve_at(conditional.affine.mean[tops], tops)
    curves[:, : len(then.mean)] -= then.mean
    slopes = (term.design @ curves.T).T
    return np.column_stack([log_mass[tops] + slopes @ change, slopes])
