"""A sample of a factor's nodes, on which λ is found while it, or they, are still rough.

A node is drawn with a chance in proportion to its leverage, its mass times its squared influence,
and its weight is divided by that chance (Horvitz and Thompson). The sample only grows: a node that
a later λ gives mass joins it, as a violated constraint joins a working set.
"""

from collections.abc import Callable, Sequence

import numpy as np

from pymc_mee._numerics.dual.dual import DualPoint
from pymc_mee._numerics.dual.newton import Descent, Status
from pymc_mee._numerics.dual.terms import TermMoments
from pymc_mee._numerics.integration.integrator import Focus, Integrator
from pymc_mee._numerics.integration.nodes import Nodes
from pymc_mee._numerics.integration.stack import factor_moments
from pymc_mee._utils.indexing import once_each

_NODES_A_DIRECTION = 50  # that the data pin; λ then errs by a decrement of about its inverse
_FEWEST = 2048  # below which a step's time is that of its calls
_EVEN_SHARE = 0.5  # drawn regardless of mass, since nodes crowd where a tilt may put some
_WORTH_THINNING = 3  # nodes for each one in the sample
_MOST_SAMPLES = 8  # each with the nodes that the last one's λ overshot
_FAITHFUL = 0.1  # a rise in D from a sample to all nodes, up to which the sample's λ serves


def _sample_size(focus: Focus) -> float:
    return max(_NODES_A_DIRECTION * focus.typical, _FEWEST)


def is_worth_thinning(integrator: Integrator, focus: Focus) -> bool:
    return len(integrator.nodes) > _WORTH_THINNING * _sample_size(focus)


class Thinning:
    """The chances of an integrator's nodes."""

    def __init__(self, integrator: Integrator, focus: Focus) -> None:
        self._nodes, size = integrator.nodes, _sample_size(focus)
        count = len(self._nodes)
        self._draws = np.random.default_rng(count).random(count)
        self._chance = np.full(count, _EVEN_SHARE * size / count)
        self._rate = size / focus.typical * focus.on(integrator.basis).influence(self._nodes) ** 2

    def sample(self, now: TermMoments, then: TermMoments) -> Nodes:
        """Return a sample that suits the tilt `now` on all nodes, and each earlier one."""
        # One spike may dwarf the normaliser, so masses are measured against that on other nodes.
        log_mass = now.detail.log_probability + now.log_mgf - then.log_mgf
        self._chance = np.fmax(self._chance, self._rate * np.exp(np.clip(log_mass, -600, 0)))
        taken = np.flatnonzero(self._draws < self._chance)
        return self._nodes[taken].weighted(-np.log(np.minimum(self._chance[taken], 1)))


def descend_on_samples(
    point: DualPoint,
    before: DualPoint,
    thinnings: Sequence[Thinning],
    carry: Callable[[DualPoint, list[Nodes]], DualPoint],
    descend: Callable[[DualPoint], Descent],
) -> Descent | None:
    """Return a point near the minimum or as far as the nodes are trusted, unless samples fail.

    `point` is the λ of `before` on new nodes, and `carry` takes a λ safely to a sample of them.
    """
    steps, may_move = 0, True
    for _ in range(_MOST_SAMPLES):
        moments = factor_moments(point)[1], factor_moments(before)[1]
        before = carry(before, once_each(Thinning.sample, thinnings, *moments))
        if may_move:
            descent = descend(before)
            if descent.status not in (Status.CONVERGED, Status.MOVED):
                return None
            before, steps = descent.point, steps + descent.iterations
            may_move = descent.status is Status.CONVERGED
        point = point.dual.at(before.position)
        if point.value < before.value + _FAITHFUL:
            return descent._replace(point=point, iterations=steps)
    return None
