"""The cube map of a density that may have point masses at its ends, as a censored law has.

PyMC's logp is a log density inside the support and a log probability on an atom. However small an
atom is, a tilt can pile all the mass on it. It shows as a jump of the logp at an end, or, where
the two happen to agree as they do in an exponential tail, as just that much missing mass.
"""

from collections.abc import Callable
from itertools import product

import numpy as np

from pymc_mee._numerics.laws.base import CubeMap
from pymc_mee._numerics.laws.cube_maps import MixtureMap, PointMap
from pymc_mee._numerics.laws.line_map import WHOLE_POWER, LineMap
from pymc_mee._utils.typing import Array

_CELLS = 4096  # of a two-point Gauss rule, which errs by 1e-8 on a kink
_JUMP = 1e-3  # of the logp over the last few floats, more than any density's slope gives
_MISSING = 1e-12  # the least missing mass that is not rounding
_EXPLAINED = 0.01  # the share of the missing mass that atoms may leave unexplained


@np.errstate(all="ignore")
def with_atoms(
    logp: Callable[[Array], Array], lower: float, upper: float, typical: Array, censored: Array
) -> tuple[CubeMap, float]:
    """Return the cube map of a law between these ends, and the mass that it has found.

    `censored` holds any values at which the law is known to be censored.
    """
    line = LineMap(logp, lower, upper, typical)
    ends = np.array([lower, upper])
    at_ends = logp(ends)
    possible = np.isfinite(ends) & np.isfinite(at_ends) & (at_ends <= 0)
    if not possible.any():
        return line, line.mass
    nodes = (np.arange(_CELLS)[:, None] + 0.5 + np.array([-1, 1]) / np.sqrt(12)) / _CELLS
    inside = np.exp(line(nodes.reshape(-1, 1))[1]).mean()
    masses, missing = np.where(possible, np.exp(at_ends), 0.0), 1 - inside
    # A density that is not level at an end changes there by itself.
    jumps = (np.abs(at_ends - logp(line.inner)) > _JUMP) & (np.abs(line.powers) < WHOLE_POWER)
    atoms = possible & (jumps | np.isin(ends, censored))
    for more in product([False, True], repeat=2):
        unexplained = abs(missing - masses[atoms | more].sum())
        if missing > _MISSING and unexplained < _EXPLAINED * missing:
            atoms |= more & possible
            break
    if not atoms.any():
        return line, line.mass
    rest = LineMap(lambda x: logp(x) - np.log(inside), lower, upper, typical)
    shares = np.append(masses[atoms], inside)
    return MixtureMap(shares, [*map(PointMap, ends[atoms]), rest], line.scale), shares.sum()
