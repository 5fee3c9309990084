"""Choosing how to find and cross a posterior that PyMC's default samplers cannot."""

from contextlib import suppress
from typing import Any

import numpy as np
import pymc as pm
from pymc.distributions.mixture import _BaseMixtureRV

from pymc_mee._bayes.likelihoods import without_transforms
from pymc_mee._bayes.population import Population, populate
from pymc_mee._bayes.reflection import Reflector
from pymc_mee._bayes.region import Region, moving_bounds
from pymc_mee._bayes.space import Space
from pymc_mee._distributions.points import PointsRV
from pymc_mee._graphs.traversal import random_sources
from pymc_mee._utils.errors import InfeasibleError, ModelError

_INTERVALS = ("interval", "logodds")
_FEW = 6  # parameters, up to which jumps cross a polytope faster than reflections do
_SEVERAL = 50  # parameters, up to which jumps are worth their cost for points and mixtures
_MAX_PARAMETERS, _MAX_LINEAR = 500, 2000  # past which jumps, and reflections, mix too slowly
_SLOW = 300  # moves for each draw, past which other coordinates are worth a try


def has_few_points(model: pm.Model) -> bool:
    """Whether a small model has `Points`, which PyMC would move one at a time."""
    on_points = any(isinstance(rv.owner.op, PointsRV) for rv in model.free_RVs)
    return on_points and 1 < Space(model).size <= _SEVERAL


def as_polytope(model: pm.Model) -> Region | None:
    """Return the region in the parameters' own units, if its walls are flat there."""
    parents = random_sources([x for bounds in moving_bounds(model).values() for x in bounds])
    region = Region(without_transforms(model, parents, (*_INTERVALS, "log")))
    return region if region.is_polytope else None


def explore(
    model: pm.Model, rng: np.random.Generator, may_copy: bool, compile_kwargs: Any = None
) -> Population | Reflector:
    """Find the feasible region, in whichever coordinates it is the easier to cross.

    A transform bends the thin ridges that tight data leave, but removes the walls of a wide box.
    """
    direct = without_transforms(model, model.free_RVs, _INTERVALS) if may_copy else model
    region = Region(direct)
    size = region.space.size
    # Jumps cross between the modes of a mixture, which paths do not.
    has_modes = any(isinstance(rv.owner.op, _BaseMixtureRV) for rv in model.free_RVs)
    if (
        may_copy
        and (_SEVERAL if has_modes else _FEW) < size <= _MAX_LINEAR
        and (flat := as_polytope(model))
    ):
        return Reflector(flat, *flat.polytope(rng), rng, compile_kwargs)
    if size > _MAX_PARAMETERS:
        raise ModelError(
            f"The model has {size:,} parameters, but under bounded noise the posterior can be "
            f"sampled for at most {_MAX_PARAMETERS}, or {_MAX_LINEAR:,} in a linear model. Give "
            "the data smooth noise, such as pm.Normal.dist(0, sigma), for which NUTS is used."
        )
    found = [populate(region, rng)]
    if direct is not model and found[0].memory > _SLOW:
        with suppress(InfeasibleError):
            found.append(populate(Region(model), rng))
    return min(found, key=lambda population: population.memory)
