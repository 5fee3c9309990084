"""Standard errors of the free variables, or the reasons why there are none."""

from typing import NamedTuple

import numpy as np
import xarray as xr
from scipy.special import ndtri, stdtrit

from pymc_mee._fitting.record import Estimation
from pymc_mee._model.layout import Layout
from pymc_mee._numerics.integration.integrand import even_points
from pymc_mee._numerics.solver import Ensemble
from pymc_mee._results.estimate.nearest import PointEstimate
from pymc_mee._results.uncertainty.sandwich import PRIOR_DOMINATED, TOO_FEW, UNIDENTIFIED, Sandwich
from pymc_mee._results.variables import FreeVariables
from pymc_mee._utils.typing import Array

AT_BOUND = "pressed against a bound"
DISCRETE = "discrete"
FLAT = "flat in the parameters"
SCALE = "a scale set from the data"

_HUGGING = 1.3  # sds from the mean to a bound: 1 for an exponential law and 1.73 for a uniform one
_SHIFTED = 0.25  # that distance, as a share of the prior's


class StandardErrors(NamedTuple):
    """Flat arrays over the free variables."""

    stderr: Array  # NaN where there is a note
    notes: Array
    at_bound: Array

    def dataset(self, layout: Layout, stderr: Array) -> xr.Dataset:
        """Label standard errors, with the reasons for their gaps as attributes."""
        dataset = layout.dataset(stderr)
        for name, notes in layout.split(np.where(np.isnan(stderr), self.notes, "")).items():
            if reasons := "; ".join(sorted(set(notes.flat) - {""})):
                dataset[name].attrs["note"] = dataset.attrs[f"no error for {name}"] = reasons
        return dataset


def standard_errors(
    estimation: Estimation, nearest: PointEstimate, variables: FreeVariables
) -> StandardErrors:
    """Return the sampling error of each free variable's estimate."""
    layout, slopes = variables.layout, variables.slopes(nearest.theta)
    sandwich = Sandwich(estimation, nearest)
    stderr, notes = np.full(layout.size, np.nan), np.full(layout.size, TOO_FEW, object)
    if sandwich.spare > 0:
        for chunk in sandwich.chunks(layout.size):
            measured, _, dof, notes[chunk] = sandwich.spread(slopes[chunk])
            # Widened so that ±1.96 errors is Student's 95% interval.
            stderr[chunk] = np.linalg.norm(measured, axis=1) * stdtrit(dof, 0.975) / ndtri(0.975)

    def involves(flags: Array) -> Array:
        return abs(slopes) @ flags.astype(float) > 0

    # A wide prior's bound may lie close to the estimate and still exert no force.
    pulled = (notes == PRIOR_DOMINATED) | (notes == UNIDENTIFIED) | (sandwich.spare <= 0)
    hugging = involves(_hugs_a_bound(estimation.solution.ensemble))
    at_bound = involves(nearest.at_bound) | (pulled & hugging)
    if sandwich.spare > 0:
        notes[at_bound] = AT_BOUND
    notes[involves(nearest.stepwise)] = DISCRETE
    notes[~involves(np.ones(len(nearest.theta)))] = FLAT
    is_scale = layout.join({name: name in estimation.description.scales for name in layout.shapes})
    notes[is_scale > 0] = SCALE
    return StandardErrors(np.where(notes == "", stderr, np.nan), notes, at_bound)


@np.errstate(all="ignore")
def _hugs_a_bound(ensemble: Ensemble) -> Array:
    """Return whether the tilt has piled each parameter up at an end of its support."""
    curve = ensemble.curve
    lower, center, upper = ranges = np.empty((3, curve.n_parameters))
    laws = [(curve.linear.parameters, curve.linear.law)]
    for factor in curve.factors:
        laws.append((factor.affine, factor.law))
        cube_map, corners = (
            factor.cube_map,
            np.outer([0.0, 1.0], np.ones(factor.cube_map.dimension)),
        )
        values = cube_map(
            np.vstack([corners, cube_map.from_uniform(even_points(cube_map.dimension, 32))])
        )[0]
        ranges[:, factor.nonlinear] = values.min(0), values[2:].mean(0), values.max(0)
    for parameters, law in laws:
        ranges[:, parameters] = law.lower, law.center, law.upper
    room = np.array([ensemble.mean - lower, upper - ensemble.mean])
    limit = np.minimum(
        _HUGGING * ensemble.sd, _SHIFTED * np.array([center - lower, upper - center])
    )
    return np.any(room < limit, axis=0)
