"""Steps for groups that share a nonlinear parameter, with the nodes' masses as unknowns too.

A node's exponent is then a sum over the groups, so log Σ exp(exponent) is nearly a maximum, and
Newton's steps shorten as the groups grow in number. Here each exponent is expanded instead, and the
log of their sum is kept whole. That is sequential quadratic programming: the masses are its
multipliers, and the number of steps hardly depends on that of the groups.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import linalg

from pymc_mee._numerics.dual.dual import Dual, DualPoint
from pymc_mee._numerics.dual.factorizations import covariance_root
from pymc_mee._numerics.dual.line_search import line_search
from pymc_mee._numerics.dual.newton import retreat
from pymc_mee._numerics.integration.cubature import Cubature
from pymc_mee._numerics.integration.integrator import Integrator
from pymc_mee._numerics.integration.stack import Stack
from pymc_mee._utils.typing import Array
from pymc_mee._utils.weights import normalized, tempered

_MOST_STEPS = 100  # most take a dozen, and a φ of hundreds of times the data takes 60
_SETTLED = 1e-2  # a decrement and a KL divergence from which Newton's method needs 2 or 3 steps
_KEPT = 0.1  # of the last masses, in the curvature: a node that has lost its mass may regain it
_ASTRAY = 1e4  # a decrement, over the dual's least value, at which the steps have lost their way
_FEWEST_NODES = 4  # among which the first masses are spread, since a spike may hold them all
_MOST_SPREAD = 0.9  # the largest share of the nodes among which a guess's masses are spread
_COOLING, _MOST_INNER_STEPS = 8.0, 50  # of the temperature of `best_masses`, and steps at each
_ROUGH, _UNMEASURED = 0.1, 1e-6  # decrements at which it is lowered, and a full step is trusted
_FINE = 1e-12  # the error that the masses may put in the decrement of the step for λ
_LENGTHS = 0.5 ** np.arange(12)


def can_settle(integrator: Integrator) -> bool:
    """Say whether a packed factor's nodes can follow λ however far it moves.

    Particles cannot, nor can any nodes if a tilt may leave the affine law's domain between them.
    """
    law = integrator.integrand.factor.law
    return isinstance(integrator, Cubature) and not law.has_exponential_tail.any()


def settle(
    point: DualPoint, packed: Sequence[int], tick: Callable[[], None], is_guess: bool
) -> tuple[DualPoint | None, int]:
    """Return a point next to the minimum, or else the lowest one reached, and the steps taken.

    Steps go astray on too few nodes, and can resume on more. None leaves it to Newton's method.
    `packed` says which terms of the point's stack have their masses set apart. The point
    `is_guess` if it comes from the solution of another problem, whose nodes these are.
    """
    if point.value > 0:  # worse than λ = 0, as when it was found on far too few nodes
        point = retreat(point.dual.at(point.dual.origin()), point)
    # A poor guess says less of where the mass belongs than the crowding of the nodes does.
    share = _MOST_SPREAD * min(point.imbalance.max(), 1) if is_guess else 0
    logs = [point.terms[-1].detail.moments[at].detail.log_probability for at in packed]
    masses = [tempered(own, max(_FEWEST_NODES, share * len(own))) for own in logs]
    decrement, first, lowest = np.inf, point, point
    for steps in range(1, _MOST_STEPS + 1):
        tick()
        pairs = zip(packed, masses, strict=True)
        wary = [_with_barrier(own, _levels(point, at), min(decrement, 1)) for at, own in pairs]
        change, best = _step(_holding(point, packed, wary), packed)
        start = _holding(point, packed, best)
        if not 0 < (decrement := -float(start.gradient @ change)) < np.inf:
            break
        trial = line_search(start, start.dual.lift(change), decrement, None)
        point = _holding(trial.point, packed, [None] * len(packed))
        if decrement < _SETTLED and _divergence(point, packed, best) < _SETTLED:
            return point, steps
        if point.dual.margin(point.position, point) < -1:  # these nodes cannot reach the data
            return None, steps
        lowest = min(lowest, point, key=lambda each: each.value)
        if not trial.length or decrement > _ASTRAY * (1 + abs(lowest.value)):
            break
        # The masses go no further than λ did, or they may swing between two sets of nodes.
        kept = 1 - (1 - min(_KEPT, decrement)) * min(trial.length, 1)
        masses = [kept * old + (1 - kept) * new for old, new in zip(masses, best, strict=True)]
    return None if lowest is first else lowest, steps


def _levels(point: DualPoint, at: int) -> Array:
    """Return the log of the mass that λ alone gives each node of a term, but for a constant."""
    stacked = point.terms[-1].detail
    return stacked.terms[at].nodes.log_weight + stacked.moments[at].detail.conditional.exponent


def _with_barrier(masses: Array, levels: Array, strength: float) -> Array:
    """Add the masses of a logarithmic barrier, so that a step foresees nodes that it would raise.

    Without them, it leaps past the bend in the exponent of a node where φ is large.
    """
    masses = masses + strength / len(masses) / (levels.max() - levels + 1)
    return masses / masses.sum()


def _divergence(point: DualPoint, packed: Sequence[int], masses: Sequence[Array]) -> float:
    """Return the KL divergence of some masses from those that λ gives."""
    pairs = zip(packed, masses, strict=True)
    return sum(
        own @ (np.log(own) - np.fmax(normalized(_levels(point, at))[2], -600)) for at, own in pairs
    )


def _holding(point: DualPoint, packed: Sequence[int], masses: Sequence[Array | None]) -> DualPoint:
    """Return the point on a dual in which these masses are fixed, or free again."""
    *others, stack = point.dual.terms
    assert isinstance(stack, Stack)
    stack, moments = stack.holding(point.terms[-1], dict(zip(packed, masses, strict=True)))
    dual = Dual(point.dual.balances, [*others, stack])
    return DualPoint(dual, [*point.terms[:-1], moments], point.noise)


def _step(point: DualPoint, packed: Sequence[int]) -> tuple[Array, list[Array]]:
    """Return the change of λ that minimises the model about held masses, and the masses there."""
    stack, stacked = point.dual.terms[-1], point.terms[-1].detail
    assert isinstance(stack, Stack)
    levels, mixings, directions = [_levels(point, at) for at in packed], [], []
    for at in packed:
        mixing, curves = stacked.terms[at].principal_curves(stacked.moments[at])
        mixings.append(mixing)
        directions.append(stack.on_rows(at, curves.T))
    # A change δ of λ lowers the nodes' levels by mixing @ directionsᵀ δ, but for a constant.
    mixing, causes = linalg.block_diag(*mixings), np.column_stack([-point.gradient, *directions])
    solved = point.curvature(np.zeros(0, int)).solve(causes)[0]
    forms = causes[:, 1:].T @ solved
    best = best_masses(
        np.concatenate(levels) - mixing @ forms[:, 0],
        mixing @ covariance_root(forms[:, 1:]),
        np.array([len(level) for level in levels]),
    )
    return solved @ np.append(1, np.concatenate(best) @ mixing), best


def best_masses(levels: Array, slopes: Array, counts: Array) -> list[Array]:
    """Minimise |z|²/2 plus log Σ exp(levels − slopes @ z) over each run of nodes.

    Returns each run's probabilities. At first a temperature smooths the sums, and it falls to 1.
    """
    starts = np.cumsum(counts) - counts

    def softened(exponents: Array) -> tuple[Array, Array]:
        tops = np.maximum.reduceat(exponents, starts, axis=-1)
        weights = np.exp(np.fmax(exponents - tops.repeat(counts, axis=-1), -600.0))
        totals = np.add.reduceat(weights, starts, axis=-1)
        return (tops + np.log(totals)).sum(axis=-1), weights / totals.repeat(counts, axis=-1)

    z, identity = np.zeros(slopes.shape[1]), np.eye(slopes.shape[1])
    temperature = max(1.0, float(levels.max() - np.median(levels[levels > -np.inf])))
    for stage in range(int(np.ceil(np.log(temperature) / np.log(_COOLING))), -1, -1):
        temperature = _COOLING**stage
        masses = softened(exponents := (levels - slopes @ z) / temperature)[1]
        for _ in range(_MOST_INNER_STEPS):
            means = np.add.reduceat(masses[:, None] * slopes, starts)
            centred = (slopes - means.repeat(counts, axis=0)) * np.sqrt(masses)[:, None]
            root = covariance_root(identity + centred.T @ centred / temperature)
            pull = means.sum(axis=0) - z  # empty while the curve is the same on all nodes
            step = linalg.cho_solve((root, True), pull, check_finite=False)
            decrement = pull @ step / temperature
            if not (decrement > _ROUGH if stage else pull @ pull > _FINE):
                break
            tried = z + _LENGTHS[:, None] * step
            moved = exponents - _LENGTHS[:, None] * (slopes @ step / temperature)
            sums, found = softened(moved)
            costs = sums + np.sum(tried**2, axis=1) / (2 * temperature)
            best = costs.argmin() if decrement > _UNMEASURED else 0
            z, exponents, masses = tried[best], moved[best], found[best]
    return np.split(masses, starts[1:])
