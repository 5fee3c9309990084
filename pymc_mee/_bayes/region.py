"""The region where bounded noise lets the likelihood be positive, as batched functions."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.pytensorf import join_nonshared_inputs
from pytensor.gradient import NullTypeGradError
from pytensor.graph.basic import Variable

from pymc_mee._bayes.likelihoods import positional
from pymc_mee._bayes.polytope import Polytope
from pymc_mee._bayes.space import Space
from pymc_mee._distributions.balance import balance_parts
from pymc_mee._distributions.balance_ops import BalanceRV
from pymc_mee._graphs.ranges import support_of
from pymc_mee._graphs.tracing import Trace, evaluate, trace
from pymc_mee._graphs.traversal import plain, random_sources
from pymc_mee._model.layout import Layout
from pymc_mee._utils.axes import Axes
from pymc_mee._utils.errors import InfeasibleError, ModelError
from pymc_mee._utils.matrices import chunks, dense
from pymc_mee._utils.typing import Array

type MovingBounds = dict[Variable, tuple[Any, Any, Any]]  # a mean, and the ends of its noise

_CHUNK = 2**18  # numbers evaluated at a time


def moving_bounds(model: pm.Model) -> MovingBounds:
    """Return the bounds of each observed variable whose support moves with the parameters."""
    bounds: MovingBounds = {}
    for rv in model.observed_RVs:
        mu, noise = (
            balance_parts(rv) if isinstance(rv.owner.op, BalanceRV) else (0.0, positional(rv))
        )
        ends = noise if isinstance(noise, tuple) else support_of(noise)
        if ends is not None and random_sources([mu, *ends]):
            bounds[rv] = (mu, ends[0], ends[1])
    return bounds


class Region:
    """A model as a function of the coordinates of its `space`."""

    def __init__(self, model: pm.Model, space: Space | None = None) -> None:
        self.model, self._bounds = model, moving_bounds(model)
        self.space = space or Space(model)

    def _trace(self, outputs: list[Variable]) -> Trace:
        outputs, flat = join_nonshared_inputs(self.space.example, outputs, self.model.value_vars)
        return trace(plain(outputs), [flat], shapes=[(self.space.size,)], is_log_density=True)

    @cached_property
    def _posterior(self) -> Trace:
        return self._trace([self.model.logp()])

    @cached_property
    def _relaxed(self) -> Trace:
        """The logp of all that is not bounded, then each observation's excess over its bounds."""
        model, excesses = self.model, []
        for rv, (mu, lower, upper) in self._bounds.items():
            value = pt.as_tensor(model.rvs_to_values[rv], allow_xtensor_conversion=True)
            unit = 0.5 * (upper - lower)
            if random_sources([unit]) or np.isinf(evaluate(plain([unit]))[0]).any():
                [data] = evaluate(plain([value]))
                unit = np.ptp(np.nan_to_num(data)) or 1.0
            excess = pt.maximum(mu + lower - value, value - (mu + upper)) / unit
            excesses.append(pt.switch(pt.isnan(value), -1.0, excess))
        smooth = [rv for rv in model.basic_RVs if rv not in self._bounds] + model.potentials
        return self._trace([model.logp(smooth), *model.replace_rvs_by_values(excesses)])

    def values(self, points: Array, names: Iterable[str]) -> Array:
        """Return the flat, untransformed values of these free variables."""
        free = self.model.replace_rvs_by_values([self.model[name] for name in names])
        return self._trace(free)(self.space.decode(points))

    def log_posterior(self, points: Array) -> Array:
        """Return the unnormalised log posterior, which is −inf outside the region."""
        return np.nan_to_num(
            self._posterior(self.space.decode(points))[:, 0], nan=-np.inf, neginf=-np.inf
        )

    @cached_property
    def _smooth_parts(self) -> Trace:
        model = self.model
        smooth = [rv for rv in model.observed_RVs if rv not in self._bounds] + model.potentials
        return self._trace([model.logp(model.free_RVs), model.logp(smooth)])

    def smooth_parts(self, points: Array) -> Array:
        """Return the log prior, and the log likelihood without the bounded noise, as two rows."""
        parts = self._smooth_parts(self.space.decode(points)).T
        return np.where(np.isfinite(parts).all(axis=0), parts, -np.inf)

    @np.errstate(all="ignore")
    def relaxed(self, points: Array) -> tuple[Array, Array]:
        """Return the logp without the bounded noise, and the distance from the region."""
        logp, distance = np.empty((2, len(points)))
        for part in chunks(len(points), self._relaxed.size, _CHUNK):
            values = self._relaxed(self.space.decode(points[part]))
            logp[part], distance[part] = values[:, 0], np.linalg.norm(values[:, 1:].clip(0), axis=1)
        usable = np.isfinite(logp) & np.isfinite(distance)
        return np.where(usable, logp, -np.inf), np.where(usable, distance, np.inf)

    def misses(self, point: Array) -> list[str]:
        """Name the observations that a point leaves outside their bounds, worst first."""
        excess = self._relaxed(self.space.decode(point[None]))[0, 1:]
        if undefined := self._worst(1.0 * np.isnan(excess)):
            raise ModelError(
                f"The mean of {undefined[0]} is not a number. The likely cause is a NaN among its "
                "predictors: fill that, or mark the observation as missing too."
            )
        return self._worst(excess)

    def _worst(self, weights: Array) -> list[str]:
        shapes = dict(zip((rv.name for rv in self._bounds), self._relaxed.shapes[1:], strict=True))
        rows = Layout(shapes, Axes.of(self.model))
        return [rows.label(int(row)) for row in np.argsort(-weights)[:20] if weights[row] > 0]

    @cached_property
    def _slacks(self) -> Trace:
        """How far the bounded variables are above their lower ends, then below their upper ones."""
        model, limits = self.model, []
        for rv, (mu, lower, upper) in self._bounds.items():
            limits.append((model.rvs_to_values[rv], mu + lower, mu + upper))
        for rv in model.free_RVs:
            if model.rvs_to_transforms[rv] is None and (ends := support_of(positional(rv))):
                limits.append((rv, *ends))
        values = [pt.as_tensor(x, allow_xtensor_conversion=True) for x, _, _ in limits]
        above = [x - lower for x, (_, lower, _) in zip(values, limits, strict=True)]
        below = [upper - x for x, (_, _, upper) in zip(values, limits, strict=True)]
        return self._trace(model.replace_rvs_by_values(above + below))

    @property
    def is_polytope(self) -> bool:
        """Whether the walls are flat, and the density between them has a gradient."""
        if len(self.space.discrete) or not self._slacks.is_affine:
            return False
        try:
            self.model.dlogp()
        except (NotImplementedError, NullTypeGradError):
            return False
        return True

    @np.errstate(all="ignore")
    def polytope(self, rng: np.random.Generator) -> tuple[Polytope, Array]:
        """Return the region, if it `is_polytope`, and a point inside it."""
        low, typical, high = np.quantile(self.space.prior_draws(200, rng), [0.16, 0.5, 0.84], 0)
        self.misses(typical)  # refuses a mean that is not a number
        spread = np.where(high > low, (high - low) / 2, 1.0)
        normals = dense(self._slacks.jacobian(typical))
        [offsets] = self._slacks(np.zeros((1, self.space.size)))
        half_widths = np.tile((normals @ typical + offsets).reshape(2, -1).mean(0), 2)
        reach = np.linalg.norm(normals * spread, axis=1)
        units = np.where(np.isfinite(half_widths) & (half_widths > 0), half_widths, reach)
        walls = np.isfinite(offsets) & (reach > 0)
        weights, inside = 1.0 * (~walls & (offsets < 0)), None  # rows that no parameter moves
        polytope = Polytope(
            (normals / units[:, None])[walls], (offsets / units)[walls], typical, spread
        )
        if not weights.any():
            inside, weights[walls] = polytope.deepest()
        if inside is None:
            named = self._worst(weights.reshape(2, -1).sum(0)[: self._relaxed.size - 1])
            raise no_posterior("of the parameters fits", "The conflict involves", named)
        return polytope, inside


def no_posterior(finding: str, lead: str, observations: list[str]) -> InfeasibleError:
    """Return the refusal of data that leave the region empty."""
    named = f" {lead} {', '.join(observations[:5])}." if observations else ""
    return InfeasibleError(
        f"No single value {finding} all the data within the noise bounds, so there is no posterior "
        f"to sample.{named} Widen the noise or the priors. pymc_mee.fit may still have an answer, "
        "since it only has to meet the data on average.",
        observations=observations,
    )
