"""The flat space in which points jump, with lattices for the discrete variables."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.blocking import DictToArrayBijection, RaveledVars
from pymc.pytensorf import find_rng_nodes, reseed_rngs
from pytensor.graph.replace import graph_replace

from pymc_mee._distributions.points import PointsRV, choices_of
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array

_ATTEMPTS = 100  # for each draw from the prior


class Space:
    """Flat coordinates: transformed values, integers, and for `Points` the rank of the point."""

    def __init__(self, model: pm.Model) -> None:
        values, improper = [], {}
        for rv in model.free_RVs:
            transform = model.rvs_to_transforms[rv]
            values.append(rv if transform is None else transform.forward(rv, *rv.owner.inputs))
            if isinstance(getattr(rv.owner.op, "core_op", rv.owner.op), (pm.Flat, pm.HalfFlat)):
                stand_in = pm.HalfCauchy.dist(1, shape=tuple(rv.shape))
                improper[rv] = rv.type.filter_variable(pt.specify_shape(stand_in, rv.type.shape))
        self.transformed = values  # the coordinates, in terms of the free variables
        self._values = graph_replace(values, improper)
        draws = zip(model.value_vars, self._draw(1, np.random.default_rng(0)), strict=True)
        self.example = {x.name: np.asarray(draw[0], x.dtype) for x, draw in draws}
        self._map = DictToArrayBijection.map(self.example).point_map_info

        discrete: list[bool] = []
        self._choices: dict[int, Array] = {}
        for rv, example in zip(model.free_RVs, self.example.values(), strict=True):
            if on_points := isinstance(rv.owner.op, PointsRV):
                self._choices.update(enumerate(choices_of(rv, example.shape), len(discrete)))
            discrete += [on_points or example.dtype.kind != "f"] * example.size
        self.size, self.discrete = len(discrete), np.flatnonzero(discrete)

    @np.errstate(all="ignore")
    def _draw(self, count: int, rng: np.random.Generator) -> list[Array]:
        """Draw from the prior, which has no mass where a law's parameters are out of range."""
        draws: list[list[Array]] = []
        function = pm.compile([], self._values, int(rng.integers(2**31)), mode="FAST_COMPILE")
        for _ in range(_ATTEMPTS * count):
            try:
                draws.append(function())
            except ValueError as error:
                reseed_rngs(find_rng_nodes(self._values), int(rng.integers(2**31)))
                cause = error
            if len(draws) == count:
                return [np.array(values) for values in zip(*draws, strict=True)]
        raise ModelError(
            f"Almost no draw from the priors can be made ({cause}). Narrow them to where the "
            "parameters of every distribution are in their range."
        ) from cause

    def prior_draws(self, count: int, rng: np.random.Generator) -> Array:
        """Return coordinates ``(count, size)`` spread about as the prior."""
        draws = np.hstack([x.reshape(count, -1) for x in self._draw(count, rng)], dtype=float)
        # A draw need not obey a transform, such as an ordering.
        return self.encode(np.where(np.isfinite(draws), draws, rng.standard_normal(draws.shape)))

    def encode(self, values: Array) -> Array:
        """Return the coordinates of flat values."""
        coordinates = values.astype(float)
        for entry, choices in self._choices.items():
            coordinates[..., entry] = np.searchsorted(choices, values[..., entry])
        return coordinates

    def decode(self, coordinates: Array) -> Array:
        """Return the flat values at coordinates. Ranks wrap around, which keeps jumps symmetric."""
        values = coordinates.copy() if self._choices else coordinates
        for entry, choices in self._choices.items():
            values[..., entry] = choices[coordinates[..., entry].astype(int) % len(choices)]
        return values

    def as_point(self, coordinates: Array) -> dict[str, Array]:
        """Return the values at coordinates, by the names of the value variables."""
        return DictToArrayBijection.rmap(RaveledVars(self.decode(coordinates), self._map))

    def run_chain(
        self, step: Any, start: Array, tune: int, count: int, rng: np.random.Generator
    ) -> Array:
        """Tune a PyMC step afresh from `start`, and return its next `count` flat values."""
        point, values = self.as_point(start), []
        step.setup_chain(rng, tune, count)
        step.reset_tuning()
        for at in range(tune + count):
            step.tune = at < tune
            point = step.step(point)[0]
            values.append(DictToArrayBijection.map(point).data)
        return np.array(values[tune:], float)

    def jumps(self, points: Array, count: int, length: float, rng: np.random.Generator) -> Array:
        """Return symmetric jumps: differences of pairs of `points`, scaled by about `length`."""
        first, second = rng.integers(len(points), size=(2, count))
        # Short jumps follow a curved ridge, and whole differences cross between modes.
        lengths = length * np.exp(0.6 * rng.standard_normal(count))
        lengths[rng.random(count) < (0.3 if len(self.discrete) else 0.1)] = 1.0
        jumps = points[first]
        jumps -= points[second]
        jumps *= lengths[:, None]
        if len(self.discrete):
            jumps[:, self.discrete] = jumps[:, self.discrete].round()
            # Single steps reach the values that no point holds.
            alone = np.flatnonzero(rng.random(count) < 0.25)
            jumps[alone] = 0.0
            steps = rng.choice([-1, 1], len(alone)) * rng.geometric(0.7, len(alone))
            jumps[alone, rng.choice(self.discrete, len(alone))] = steps
        return jumps
