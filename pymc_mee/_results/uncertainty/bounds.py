"""The box that the priors give θ, and whether the data press a parameter against it."""

from typing import NamedTuple

import numpy as np

from pymc_mee._numerics.integration.integrand import prior_points
from pymc_mee._numerics.laws import CubeMap
from pymc_mee._numerics.solver import Ensemble
from pymc_mee._utils.typing import Array

_HUGGING = 1.3  # sds from the mean to a bound: 1 for an exponential law and 1.73 for a uniform one
_SHIFTED = 0.25  # that distance, as a share of the prior's


class Bounds(NamedTuple):
    """The least, a typical and the greatest value of each entry of θ."""

    lower: Array
    center: Array
    upper: Array

    @staticmethod
    def of(ensemble: Ensemble) -> "Bounds":
        curve = ensemble.curve
        ranges = np.empty((3, curve.n_parameters))
        laws = [(curve.linear.parameters, curve.linear.law)]
        for index, factor in enumerate(curve.factors):
            laws.append((factor.affine, factor.law))
            ranges[:, factor.nonlinear] = _range_of(factor.cube_map, *ensemble.unit_bounds(index).T)
        for parameters, law in laws:
            ranges[:, parameters] = law.lower, law.center, law.upper
        return Bounds(*ranges)

    @np.errstate(all="ignore")
    def hugged_by(self, ensemble: Ensemble) -> Array:
        """Return whether the tilt has piled each parameter up at an end of its support."""
        room = np.array([ensemble.mean - self.lower, self.upper - ensemble.mean])
        before = np.array([self.center - self.lower, self.upper - self.center])
        return np.any(room < np.minimum(_HUGGING * ensemble.sd, _SHIFTED * before), axis=0)


@np.errstate(all="ignore")
def _range_of(cube_map: CubeMap, low: Array, high: Array) -> tuple[Array, Array, Array]:
    """Search the corners at which a monotone map, or a broken stick, has its extremes."""
    inside = prior_points(cube_map, 32)
    single = np.eye(1 + cube_map.dimension, cube_map.dimension, -1)
    ends = np.where(cube_map.levels == 0, np.round(inside), inside)  # in each part of a mixture
    values = cube_map(
        np.vstack([inside, low + (high - low) * np.vstack([ends, single, 1 - single])])
    )[0]
    return np.nanmin(values, 0), values[: len(inside)].mean(0), np.nanmax(values, 0)
